//! Finds the channels that are told about an event, and checks that nobody is told what they may not read.

use std::sync::Arc;

use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            time,
        },
        quoted,
        spec::notify_field::NotifiedEvent,
        tenancy::{
            access::{Caller, Permit, TaskIdentity},
            directory::{ChannelSecret, Directory, KeyedMessage},
            external_identity::is_external_name,
        },
    },
    proto::{Channel, ChannelType, Event, Level, Notify},
};

/// The name of the channel that a user has without any set-up if the user's name is an email address.
const IMPLICIT_CHANNEL: &str = "email";

/// The subject of a permit to see the deliveries of some channels. The string is the channels' `Channel::owner_key`.
pub struct DeliveryListAccess(pub String);

/// Returns the text that stands in the store for the virtual cluster `vc`, or for `user` if `vc` is empty, as the owner
/// of channels. A virtual cluster goes by its id, so that a later one of the same name inherits no deliveries.
fn channel_owner_key(directory: &Directory, vc: &str, user: &str) -> String {
    directory.vc(vc).map_or_else(|| format!("user {user}"), |vc| format!("vc {}", vc.id().0))
}

impl Channel {
    /// The text that stands for the channel's user or virtual cluster in the store.
    pub fn owner_key(&self, directory: &Directory) -> String {
        channel_owner_key(directory, &self.virtual_cluster, &self.user)
    }

    /// Whether the channel's user may read `task` now, or is a cluster admin if there is no task.
    pub fn may_be_told_about(&self, directory: &Arc<Directory>, task: Option<&TaskIdentity>) -> bool {
        Caller::from_user_name(directory.clone(), &self.user).is_ok_and(|user| match task {
            Some(task) => user.authorize_read(task).is_ok(),
            None => directory.is_cluster_admin(&self.user),
        })
    }

    /// Whether the channel existed when `event` happened. Events may be read again after a restart, and a channel that
    /// was made since must not get them.
    pub fn existed_at(&self, event: &Event) -> bool {
        time::from_proto(self.create_time) <= time::from_proto(event.time)
    }
}

/// Checks that a virtual cluster's channel still acts for a user who may read all of that virtual cluster's tasks.
pub fn check_channel_user(
    directory: &Arc<Directory>,
    Channel { name, user, virtual_cluster, .. }: &Channel,
) -> Result<()> {
    let may_read_tasks = |user: Caller| user.level_on(virtual_cluster) >= Level::Collaborator;
    let is_told =
        virtual_cluster.is_empty() || Caller::from_user_name(directory.clone(), user).is_ok_and(may_read_tasks);
    require(is_told, || {
        format!(
            "the channel acts for {user}, who may no longer read the virtual cluster's tasks; take it over with `yard \
             notify on {name} EVENTS --vc {virtual_cluster}`"
        )
    })
    .map_err(Error::refused)
}

/// Returns the channel to the address that is the user's name, such as `ana@example.com` or
/// `oidc:corp:ana@example.com`. It is told about no event unless a spec asks for it.
fn implicit_channel(user: &str) -> Option<Channel> {
    let address = if is_external_name(user) { user.rsplit(':').next()? } else { user };
    address.contains('@').then(|| Channel {
        name: IMPLICIT_CHANNEL.into(),
        user: user.to_owned(),
        r#type: ChannelType::Email.into(),
        address: address.to_owned(),
        ..Channel::default()
    })
}

impl Directory {
    /// The user's own channels, sorted by name.
    pub fn channels_of_user(&self, user: &str) -> Vec<Channel> {
        let mut channels = Vec::from_iter(self.channels.values_under(&["", user]).cloned());
        if let Err(position) = channels.binary_search_by(|channel| channel.name.as_str().cmp(IMPLICIT_CHANNEL)) {
            channels.splice(position..position, implicit_channel(user));
        }
        channels
    }

    /// The channels of the virtual cluster `vc`, sorted by name.
    pub fn channels_of_vc(&self, vc: &str) -> impl Iterator<Item = &Channel> + use<'_> {
        let exists = self.vc(vc).is_some();
        self.channels.values_under(&[vc, ""]).filter(move |_| exists)
    }

    /// Finds a channel by its `KeyedMessage::key`.
    pub fn channel_by_key(&self, key: &str) -> Option<Channel> {
        let implicit = || implicit_channel(key.lines().nth(1)?).filter(|channel| channel.key() == key);
        self.channels.get_by_key(key).cloned().or_else(implicit)
    }

    pub fn channel_secret(&self, channel: &Channel) -> Option<&ChannelSecret> {
        self.channel_secrets.get(&channel.key_parts())
    }

    /// Whether any user or virtual cluster has a channel. If none has, the event log need not be read at all.
    pub fn has_any_channel(&self) -> bool {
        self.channels.values_under(&[]).next().is_some() || self.all_users().any(|user| user.name.contains('@'))
    }

    /// Whether any channel could be told about `task`. This check spares reading most tasks.
    pub fn has_channels_for(&self, task: &TaskIdentity) -> bool {
        let vc = self.vc_by_id(task.vc).map_or("", |vc| vc.name());
        self.channels_of_vc(vc).next().is_some() || !self.channels_of_user(&task.owner).is_empty()
    }

    /// The channels that have asked to be told about any of `events` for `task`, whose spec has `request` as its
    /// `notify`.
    pub fn channels_for(
        &self,
        task: &TaskIdentity,
        request: Option<&Notify>,
        events: &[NotifiedEvent],
    ) -> Vec<Channel> {
        let is_subscribed = |channel: &Channel| events.iter().any(|event| event.is_listed_in(&channel.on));
        let mut channels = self.channels_of_user(&task.owner);
        channels.retain(|channel| match request {
            Some(request) => {
                let is_named = request.to.is_empty() || request.to.contains(&channel.name);
                is_named && events.iter().any(|event| request.includes(*event))
            }
            None => is_subscribed(channel),
        });
        let vc = self.vc_by_id(task.vc).map_or("", |vc| vc.name());
        channels.extend(self.channels_of_vc(vc).filter(|channel| is_subscribed(channel)).cloned());
        channels
    }

    /// The users' channels that have asked to be told when a node is quarantined.
    pub fn channels_for_quarantine(&self) -> impl Iterator<Item = &Channel> {
        self.channels.values_under(&[""]).filter(|channel| NotifiedEvent::NodeQuarantined.is_listed_in(&channel.on))
    }
}

impl Caller {
    /// Lists the channels of the virtual cluster `vc` for one of its admins, or the caller's own if `vc` is empty.
    pub fn list_channels(&self, vc: &str) -> Result<Vec<Channel>> {
        if vc.is_empty() {
            return Ok(self.directory().channels_of_user(self.user()));
        }
        let vc = self.require_vc_admin(vc, "manage its notification channels")?;
        Ok(self.directory().channels_of_vc(vc.name()).cloned().collect())
    }

    /// Finds one of the channels that `list_channels` returns.
    pub fn find_channel(&self, vc: &str, name: &str) -> Result<Channel> {
        let found = self.list_channels(vc)?.into_iter().find(|channel| channel.name == name);
        found.ok_or_else(|| Error::not_found("channel", name))
    }

    /// Lets the caller see the deliveries of the channels that `list_channels` returns.
    pub fn authorize_delivery_list(&self, vc: &str) -> Result<Permit<DeliveryListAccess>> {
        self.list_channels(vc)?;
        Ok(self.issue_permit(DeliveryListAccess(channel_owner_key(self.directory(), vc, self.user()))))
    }

    /// Checks that the `notify` which the caller has written would reach the caller.
    pub(crate) fn check_notified_channels(&self, request: &Notify) -> Result<()> {
        let channels = self.directory().channels_of_user(self.user());
        let missing = request.to.iter().find(|name| channels.iter().all(|channel| channel.name != **name));
        let wants_messages = NotifiedEvent::OF_TASKS.into_iter().any(|event| request.includes(event));
        let problem = match missing {
            Some(name) => format!("you have no channel {}; make it with `yard notify add`", quoted(name)),
            None if channels.is_empty() && wants_messages => {
                "you have no channel; make one with `yard notify add`".into()
            }
            None => return Ok(()),
        };
        Err(problem).at_field("notify.to")
    }
}
