//! What the directory is made of, and the key that each thing has.

use super::table::join_key;
use crate::proto::{
    Ace, Group, Node, Secret, SshKey, Storage, Template, TemplateScope, Token, UsageRecord, User, VirtualCluster,
};

/// One entry as it is stored.
#[derive(Debug, Clone, PartialEq)]
pub struct DirectoryRow {
    /// The name of its message.
    pub kind: String,
    pub key: String,
    /// `None` if it was deleted.
    pub body: Option<Vec<u8>>,
}

pub trait DirectoryEntry: prost::Name + Clone {
    /// Tells it from the others of its kind, and orders lists of them.
    fn key(&self) -> String;
}

macro_rules! keys {
    ($($kind:ty: |$it:ident| $parts:expr;)*) => {$(
        impl DirectoryEntry for $kind {
            fn key(&self) -> String {
                let $it = self;
                join_key(&$parts)
            }
        }
    )*};
}

keys! {
    User: |user| [&user.name];
    Group: |group| [&group.name];
    Token: |token| [&token.id];
    Secret: |secret| [&secret.user, &secret.name];
    SshKey: |key| [&key.user, &key.fingerprint];
    Ace: |ace| [ace.vc_and_task(), ace.user_and_group()].concat();
    VirtualCluster: |vc| [&vc.name];
    Storage: |storage| [&storage.virtual_cluster, &storage.name];
    Template: |template| [template.scope().as_str(), template.owner_name(), &template.name];
    // Only listed, never stored.
    Node: |node| [&node.name];
    UsageRecord: |row| [&row.virtual_cluster, if row.virtual_cluster_deleted { "1" } else { "0" }, &row.user, &row.gpu_type];
}

impl Template {
    /// The user or the virtual cluster that it belongs to.
    pub fn owner_name(&self) -> &str {
        if self.scope() == TemplateScope::User { &self.updated_by } else { &self.virtual_cluster }
    }
}

impl TemplateScope {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Unspecified => "",
            Self::User => "user",
            Self::VirtualCluster => "virtual cluster",
            Self::Cluster => "cluster",
        }
    }
}
