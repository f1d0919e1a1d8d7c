//! Creates, changes and deletes the notification channels of users and of virtual clusters.

use super::{DirectoryEditor, check_below_limit};
use crate::{
    domain::{
        Error, Result,
        base::error::{AtField, require},
        spec::{
            check_simple_name,
            notify_field::{NotifiedEvent, check_event_names},
        },
        tenancy::directory::{ChannelSecret, KeyedMessage},
    },
    proto::{Channel, ChannelType},
};

const MAX_CHANNELS_PER_OWNER: usize = 20;

impl DirectoryEditor<'_> {
    /// Stores `channel`, whose address has been checked and has no secret in it. `secret` has the URL of a channel that
    /// is not for email. A channel without an address keeps its stored address.
    pub fn put_channel(&mut self, channel: Channel, secret: Option<ChannelSecret>) -> Result<Channel> {
        let vc = &channel.virtual_cluster;
        let (same_name, others): (Vec<_>, Vec<_>) =
            self.caller.list_channels(vc)?.into_iter().partition(|other| other.name == channel.name);
        check_simple_name(&channel.name).at_field("channel.name")?;
        check_below_limit(others.len(), MAX_CHANNELS_PER_OWNER, "channels")?;
        let may_hear_of_nodes = vc.is_empty() && self.directory.is_cluster_admin(self.caller.user());
        let mut allowed_events = NotifiedEvent::OF_TASKS.to_vec();
        allowed_events.extend(may_hear_of_nodes.then_some(NotifiedEvent::NodeQuarantined));
        check_event_names(&channel.on, &allowed_events).at_field("channel.on")?;

        let stored = same_name.into_iter().next();
        let create_time = stored.as_ref().and_then(|stored| stored.create_time).or(self.edit.timestamp());
        let mut channel = Channel { user: self.caller.user().to_owned(), create_time, ..channel };
        if channel.address.is_empty() {
            require(channel.r#type() == ChannelType::Unspecified, || "is empty".into()).at_field("channel.address")?;
            let stored = stored.ok_or_else(|| Error::not_found("channel", &channel.name))?;
            channel = Channel { r#type: stored.r#type, address: stored.address, ..channel };
        } else if let Some(secret) = secret {
            self.edit.put(ChannelSecret { channel_key: channel.key(), ..secret });
        } else {
            self.edit.remove(self.directory.channel_secret(&channel));
        }
        Ok(self.edit.put(channel))
    }

    pub fn delete_channel(&mut self, vc: &str, name: &str) -> Result<()> {
        let channel = self.caller.find_channel(vc, name)?;
        require(channel.create_time.is_some(), || {
            format!("channel {name} is built in for your email address, and cannot be deleted; it is silent by default")
        })
        .map_err(Error::refused)?;
        self.edit.remove([&channel]);
        self.edit.remove(self.directory.channel_secret(&channel));
        Ok(())
    }
}
