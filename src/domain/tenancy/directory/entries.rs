//! Defines the kinds of entry that the directory (the in-memory copy of users, permissions and settings) holds, the key
//! of each kind, and the row in which an entry is stored.

use sha2::{Digest, Sha256};

use super::table::join_key;
use crate::proto::{
    Ace, Channel, Group, Node, NodeRestriction, Secret, SshKey, Storage, Template, TemplateScope, Token, UsageRecord,
    User, VirtualCluster,
};

/// One entry of the directory, as the database stores it.
#[derive(Debug, Clone, PartialEq)]
pub struct DirectoryRow {
    /// The name of the entry's protobuf message, such as `User`.
    pub kind: String,
    pub key: String,
    /// The encoded message, or `None` if the entry was deleted.
    pub body: Option<Vec<u8>>,
}

/// The secret with which the server renews a session at its OpenID Connect provider. It is not part of the API's
/// `Token`, so that no reply can contain it.
#[derive(Clone, prost::Message)]
#[prost(skip_debug)]
pub struct RefreshToken {
    /// The id of the session's token.
    #[prost(string, tag = "1")]
    pub token_id: String,
    #[prost(string, tag = "2")]
    pub secret: String,
}

impl std::fmt::Debug for RefreshToken {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("RefreshToken").field("token_id", &self.token_id).finish_non_exhaustive()
    }
}

impl prost::Name for RefreshToken {
    const NAME: &'static str = "RefreshToken";
    const PACKAGE: &'static str = "marshalyard.store";
}

/// The URL of a notification channel, and the key that signs a webhook's messages. They are not part of the stored
/// `Channel`, so that no reply can contain them.
#[derive(Clone, prost::Message)]
#[prost(skip_debug)]
pub struct ChannelSecret {
    /// The key of the channel in the directory.
    #[prost(string, tag = "1")]
    pub channel_key: String,
    #[prost(string, tag = "2")]
    pub url: String,
    #[prost(bytes, tag = "3")]
    pub signing_key: Vec<u8>,
}

impl std::fmt::Debug for ChannelSecret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("ChannelSecret").field("channel_key", &self.channel_key).finish_non_exhaustive()
    }
}

impl prost::Name for ChannelSecret {
    const NAME: &'static str = "ChannelSecret";
    const PACKAGE: &'static str = "marshalyard.store";
}

impl KeyedMessage for ChannelSecret {
    fn key(&self) -> String {
        self.channel_key.clone()
    }
}

impl Channel {
    /// The virtual cluster that the channel belongs to, the user that it belongs to, and its name. One of the first two
    /// is empty.
    pub fn key_parts(&self) -> [&str; 3] {
        [&self.virtual_cluster, if self.virtual_cluster.is_empty() { &self.user } else { "" }, &self.name]
    }
}

/// A protobuf message that has a key, either because the directory stores it or because the API lists it in pages.
pub trait KeyedMessage: prost::Name + Clone {
    /// The key that identifies the entry among those of its kind. Lists are sorted by this key.
    fn key(&self) -> String;

    /// The message's `etag` field, if it has one.
    fn etag_mut(&mut self) -> Option<&mut String> {
        None
    }

    /// Returns the bytes that are stored for the entry. They do not include the etag, which is their hash.
    fn to_row_body(&self) -> Vec<u8> {
        let mut entry = self.clone();
        entry.etag_mut().into_iter().for_each(String::clear);
        entry.encode_to_vec()
    }

    /// Sets the entry's etag from `body`, the bytes that are stored for the entry.
    fn with_etag_of(mut self, body: &[u8]) -> Self {
        if let Some(etag) = self.etag_mut() {
            *etag = hex::encode(&Sha256::digest(body)[..8]);
        }
        self
    }
}

/// Implements [`KeyedMessage`] for each message, given the parts that its key is made of and any field for an etag.
macro_rules! impl_keyed_message {
    ($($kind:ty: |$entry:ident| $parts:expr $(, $etag:ident)?;)*) => {$(
        impl KeyedMessage for $kind {
            fn key(&self) -> String {
                let $entry = self;
                join_key(&$parts)
            }

            $(fn etag_mut(&mut self) -> Option<&mut String> {
                Some(&mut self.$etag)
            })?
        }
    )*};
}

impl_keyed_message! {
    User: |user| [&user.name], etag;
    Group: |group| [&group.name];
    Token: |token| [&token.id];
    RefreshToken: |token| [&token.token_id];
    Secret: |secret| [&secret.user, &secret.name];
    SshKey: |key| [&key.user, &key.fingerprint];
    Ace: |ace| [ace.vc_and_task(), ace.user_and_group()].concat();
    VirtualCluster: |vc| [&vc.name], etag;
    Storage: |storage| [&storage.virtual_cluster, &storage.name], etag;
    Template: |template| [template.scope().as_str(), template.owner_name(), &template.name], etag;
    NodeRestriction: |restriction| [&restriction.node];
    Channel: |channel| channel.key_parts();
    // These two have keys only so that lists of them can be paged. They are never stored in the directory.
    Node: |node| [&node.name];
    UsageRecord: |record| [
        &record.virtual_cluster,
        if record.virtual_cluster_deleted { "1" } else { "0" },
        &record.user,
        &record.gpu_type,
        &serde_json::json!(record.labels).to_string(),
    ];
}

impl Template {
    /// The user or the virtual cluster that the template belongs to. Empty for a template of the cluster.
    pub fn owner_name(&self) -> &str {
        if self.scope() == TemplateScope::User { &self.updated_by } else { &self.virtual_cluster }
    }
}

impl TemplateScope {
    /// The scope's name in messages. It is also part of a template's stored key, so it must not change.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Unspecified => "",
            Self::User => "user",
            Self::VirtualCluster => "virtual cluster",
            Self::Cluster => "cluster",
        }
    }
}
