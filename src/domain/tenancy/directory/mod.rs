//! Holds the directory in memory: the users, groups, tokens, access-control entries, virtual clusters, storages,
//! templates, notification channels and node restrictions. Unlike the tasks, the directory is small enough to keep in
//! memory, so no access check needs the database.
//!
//! An access-control entry (`Ace`) gives a principal, which is a user or a group, a level (user, collaborator or admin)
//! on one scope. An entry on the cluster or on a virtual cluster is called a grant, and an entry on a task is called a
//! share.

mod entries;
mod table;

use std::collections::BTreeSet;

use prost::Name;

pub use self::entries::{ChannelSecret, DirectoryRow, KeyedMessage, RefreshToken};
use self::table::DirectoryTable;
use super::{storage::StorageLocation, vc::Vc};
use crate::{
    domain::base::id::VcId,
    proto::{
        Ace, Channel, Group, Level, NodeRestriction, Principal, Scope, Secret, SshKey, Storage, Template, Token, User,
        VirtualCluster,
    },
};

/// A snapshot of the directory. A clone is cheap, because it shares everything that it does not change.
///
/// The tables from `tokens_by_user` on are indexes, which `apply_row` keeps in step with the tables before them.
#[derive(Debug, Clone, Default)]
pub struct Directory {
    revision: i64,
    pub(crate) users: DirectoryTable<User>,
    pub(crate) groups: DirectoryTable<Group>,
    pub(crate) tokens: DirectoryTable<Token>,
    pub(crate) refresh_tokens: DirectoryTable<RefreshToken>,
    pub(crate) secrets: DirectoryTable<Secret>,
    pub(crate) ssh_keys: DirectoryTable<SshKey>,
    pub(crate) aces: DirectoryTable<Ace>,
    pub(crate) vcs: DirectoryTable<Vc>,
    pub(crate) storages: DirectoryTable<Storage>,
    pub(crate) templates: DirectoryTable<Template>,
    pub(crate) node_restrictions: DirectoryTable<NodeRestriction>,
    /// The notification channels, keyed by the parts of `Channel::key_parts`.
    pub(crate) channels: DirectoryTable<Channel>,
    pub(crate) channel_secrets: DirectoryTable<ChannelSecret>,
    /// The tokens, keyed by user and id.
    pub(crate) tokens_by_user: DirectoryTable<Token>,
    /// For each storage that holds users' home folders, the name of its virtual cluster and its location.
    home_storages: DirectoryTable<(String, StorageLocation)>,
    /// The names of groups, keyed by member and group.
    groups_by_member: DirectoryTable<String>,
    /// The access-control entries on the cluster and on virtual clusters, keyed by user, group, virtual cluster and an
    /// empty task.
    grants_by_principal: DirectoryTable<Ace>,
    /// The access-control entries on tasks, keyed by user, group, an empty virtual cluster and task.
    shares_by_principal: DirectoryTable<Ace>,
    /// The names of virtual clusters, keyed by uid.
    vc_names_by_uid: DirectoryTable<String>,
}

impl Directory {
    pub fn has_token(&self, id: &str) -> bool {
        self.tokens.get(&[id]).is_some()
    }

    /// A number that grows with each edit of the directory.
    pub fn revision(&self) -> i64 {
        self.revision
    }

    /// Applies a row that edit number `revision` wrote. A damaged row is an error and counts as deleted, so that a
    /// damaged token or access-control entry gives no access.
    pub fn apply_row(&mut self, revision: i64, row: &DirectoryRow) -> Result<(), String> {
        self.revision = self.revision.max(revision);
        let result = self.set_row(row);
        if result.is_err() {
            let _ = self.set_row(&DirectoryRow { body: None, ..row.clone() });
        }
        result
    }

    fn set_row(&mut self, row: &DirectoryRow) -> Result<(), String> {
        match row.kind.as_str() {
            User::NAME => self.users.set(&row.key, decode_row(row)?),
            Token::NAME => self.set_token(&row.key, decode_row(row)?),
            RefreshToken::NAME => self.refresh_tokens.set(&row.key, decode_row(row)?),
            Secret::NAME => self.secrets.set(&row.key, decode_row(row)?),
            SshKey::NAME => self.ssh_keys.set(&row.key, decode_row(row)?),
            Storage::NAME => self.set_storage(&row.key, decode_row(row)?),
            Template::NAME => self.templates.set(&row.key, decode_row(row)?),
            NodeRestriction::NAME => self.node_restrictions.set(&row.key, decode_row(row)?),
            Channel::NAME => self.channels.set(&row.key, decode_row(row)?),
            ChannelSecret::NAME => self.channel_secrets.set(&row.key, decode_row(row)?),
            Group::NAME => self.set_group(&row.key, decode_row(row)?),
            Ace::NAME => self.set_ace(&row.key, decode_row(row)?),
            VirtualCluster::NAME => {
                let vc = decode_row(row)?.map(Vc::parse).transpose().map_err(|error| error.to_string())?;
                self.set_vc(&row.key, vc);
            }
            other => return Err(format!("this version does not know directory entries of the kind {other}")),
        }
        Ok(())
    }

    fn set_storage(&mut self, key: &str, storage: Option<Storage>) {
        let home_storage = storage.as_ref().filter(|storage| storage.holds_homes).and_then(|storage| {
            let location = StorageLocation::from_storage(storage).ok()?;
            Some((storage.virtual_cluster.clone(), location))
        });
        self.home_storages.set(key, home_storage);
        self.storages.set(key, storage);
    }

    fn set_group(&mut self, key: &str, group: Option<Group>) {
        if let Some(old) = self.groups.get_by_key(key) {
            for member in &old.members {
                self.groups_by_member.set(&table::join_key(&[member, &old.name]), None);
            }
        }
        if let Some(new) = &group {
            for member in &new.members {
                self.groups_by_member.set(&table::join_key(&[member, &new.name]), Some(new.name.clone()));
            }
        }
        self.groups.set(key, group);
    }

    fn set_token(&mut self, key: &str, token: Option<Token>) {
        // For a deletion, the key in the index comes from the stored token.
        if let Some(entry) = token.as_ref().or(self.tokens.get_by_key(key)) {
            self.tokens_by_user.set(&table::join_key(&[&entry.user, &entry.id]), token.clone());
        }
        self.tokens.set(key, token);
    }

    fn set_ace(&mut self, key: &str, ace: Option<Ace>) {
        // For a deletion, the key in the index comes from the stored entry.
        if let Some(entry) = ace.as_ref().or(self.aces.get_by_key(key)) {
            let [user, group] = entry.user_and_group();
            let [vc, task] = entry.vc_and_task();
            let index = if task.is_empty() { &mut self.grants_by_principal } else { &mut self.shares_by_principal };
            index.set(&table::join_key(&[user, group, vc, task]), ace.clone());
        }
        self.aces.set(key, ace);
    }

    fn set_vc(&mut self, key: &str, vc: Option<Vc>) {
        let uid_key = |vc: &Vc| table::join_key(&[&vc.id().0.to_string()]);
        if let Some(old) = self.vcs.get_by_key(key) {
            self.vc_names_by_uid.set(&uid_key(old), None);
        }
        if let Some(new) = &vc {
            self.vc_names_by_uid.set(&uid_key(new), Some(new.name().to_owned()));
        }
        self.vcs.set(key, vc);
    }

    pub fn user(&self, name: &str) -> Option<&User> {
        self.users.get(&[name])
    }

    pub fn vc(&self, name: &str) -> Option<&Vc> {
        self.vcs.get(&[name])
    }

    /// Finds a virtual cluster by its id. Returns `None` once it is deleted, even if a new virtual cluster has its
    /// name.
    pub fn vc_by_id(&self, id: VcId) -> Option<&Vc> {
        self.vc(self.vc_names_by_uid.get(&[&id.0.to_string()])?)
    }

    pub fn all_users(&self) -> impl Iterator<Item = &User> {
        self.users.values_under(&[])
    }

    pub fn all_vcs(&self) -> impl Iterator<Item = &Vc> {
        self.vcs.values_under(&[])
    }

    /// The records of the nodes that are cordoned or quarantined, sorted by node.
    pub fn node_restrictions(&self) -> impl Iterator<Item = &NodeRestriction> {
        self.node_restrictions.values_under(&[])
    }

    pub fn is_cluster_admin(&self, user: &str) -> bool {
        Level::from_ace(self.highest_grant(user, "")) == Level::Admin
    }

    /// The virtual clusters that have no quota while others are promised GPUs. Their tasks only borrow GPUs, and are
    /// scheduled as preemptible, so that a virtual cluster within its quota gets the GPUs that it was promised.
    pub fn borrowing_vcs(&self) -> BTreeSet<VcId> {
        let has_gpu_quotas = self.all_vcs().any(|vc| vc.quota.total_gpus() > 0);
        self.all_vcs().filter(|vc| has_gpu_quotas && vc.quota.is_unlimited()).map(Vc::id).collect()
    }

    /// The tokens from a restored backup that no admin has confirmed, sorted by user.
    pub fn unconfirmed_tokens(&self) -> impl Iterator<Item = &Token> {
        self.tokens_by_user.values_under(&[]).filter(|token| token.unconfirmed)
    }

    pub fn all_storages(&self) -> impl Iterator<Item = &Storage> {
        self.storages.values_under(&[])
    }

    /// The location of every storage that holds users' homes, with the storage's virtual cluster.
    pub(crate) fn home_locations(&self) -> impl Iterator<Item = (&Vc, &StorageLocation)> {
        self.home_storages.values_under(&[]).filter_map(|(vc, location)| Some((self.vc(vc)?, location)))
    }

    /// Whether the task with this id has any access-control entry of its own.
    pub fn is_task_shared(&self, task: &str) -> bool {
        self.aces.values_under(&["", task]).next().is_some()
    }

    /// The groups that the user is a member of, followed by the groups that the user's credentials from another
    /// identity system list.
    pub(crate) fn groups_of(&self, user: &str) -> impl Iterator<Item = &str> + use<'_> {
        let claimed_groups = self.user(user).into_iter().flat_map(|user| &user.claimed_groups);
        self.groups_by_member.values_under(&[user]).chain(claimed_groups).map(String::as_str)
    }

    /// The user and each of their groups, in the form that [`Ace::user_and_group`] returns.
    fn principals_of<'a>(&'a self, user: &'a str) -> impl Iterator<Item = [&'a str; 2]> {
        [[user, ""]].into_iter().chain(self.groups_of(user).map(|group| ["", group]))
    }

    /// The entries on the cluster and on virtual clusters that name exactly this principal, which is `[user, ""]` or
    /// `["", group]`.
    pub(crate) fn grants_to_principal(&self, principal: [&str; 2]) -> impl Iterator<Item = &Ace> + use<'_> {
        self.grants_by_principal.values_under(&principal)
    }

    /// The entries on tasks that name exactly this principal, which is `[user, ""]` or `["", group]`.
    pub(crate) fn shares_with_principal(&self, principal: [&str; 2]) -> impl Iterator<Item = &Ace> + use<'_> {
        self.shares_by_principal.values_under(&principal)
    }

    /// The entries on the cluster and on virtual clusters that apply to the user, directly or through a group.
    pub(crate) fn grants_for_user<'a>(&'a self, user: &'a str) -> impl Iterator<Item = &'a Ace> {
        self.principals_of(user).flat_map(|principal| self.grants_to_principal(principal))
    }

    /// The entries on tasks that apply to the user, directly or through a group. Entries that the user set themselves
    /// do not count. Otherwise an owner could share a task with their own group, and keep access after leaving the
    /// task's virtual cluster.
    pub(crate) fn shares_for_user<'a>(&'a self, user: &'a str) -> impl Iterator<Item = &'a Ace> {
        self.principals_of(user)
            .flat_map(|principal| self.shares_with_principal(principal))
            .filter(move |ace| ace.updated_by != user)
    }

    /// The entry that gives the user the highest level on the virtual cluster `vc`, or on the cluster if `vc` is empty.
    /// Of two entries with the same level, an entry on the cluster wins.
    pub(crate) fn highest_grant<'a>(&'a self, user: &'a str, vc: &str) -> Option<&'a Ace> {
        let grants_on = |vc| {
            self.principals_of(user)
                .filter_map(move |[user, group]| self.grants_by_principal.get(&[user, group, vc, ""]))
        };
        grants_on(vc).chain(grants_on("")).max_by_key(|ace| ace.level)
    }

    /// The entry on this task that gives the user the highest level. As in [`Self::shares_for_user`], entries that the
    /// user set themselves do not count.
    pub(crate) fn highest_share<'a>(&'a self, user: &'a str, task: &str) -> Option<&'a Ace> {
        let entries =
            self.principals_of(user).filter_map(|[user, group]| self.shares_by_principal.get(&[user, group, "", task]));
        entries.filter(|ace| ace.updated_by != user).max_by_key(|ace| ace.level)
    }

    /// Whether some enabled user is a cluster admin, directly or as a stored member of a group.
    pub(crate) fn has_cluster_admin(&self) -> bool {
        let is_enabled = |user: &str| self.user(user).is_some_and(|user| !user.disabled);
        self.aces.values_under(&["", ""]).filter(|ace| ace.level() == Level::Admin).any(|ace| {
            let [user, group] = ace.user_and_group();
            is_enabled(user)
                || self.groups.get(&[group]).is_some_and(|group| group.members.iter().any(|user| is_enabled(user)))
        })
    }
}

fn decode_row<M: KeyedMessage + Default>(row: &DirectoryRow) -> Result<Option<M>, String> {
    let decode = |body| M::decode(body).map(|entry| entry.with_etag_of(body));
    row.body.as_deref().map(decode).transpose().map_err(|error| error.to_string())
}

impl Ace {
    /// The user and the group that the entry is for. One of the two is empty.
    pub fn user_and_group(&self) -> [&str; 2] {
        self.principal.as_ref().map_or(["", ""], |Principal { user, group }| [user, group])
    }

    /// The virtual cluster and the task that the entry is on. At least one of the two is empty. Both are empty for an
    /// entry on the whole cluster.
    pub fn vc_and_task(&self) -> [&str; 2] {
        self.scope.as_ref().map_or(["", ""], |Scope { virtual_cluster, task_id, .. }| [virtual_cluster, task_id])
    }

    /// The virtual cluster that the entry is on, or `""` for an entry on the cluster or on a task.
    pub(super) fn vc_name(&self) -> &str {
        self.vc_and_task()[0]
    }

    /// The task that the entry is on, or `""` for an entry on the cluster or on a virtual cluster.
    pub(super) fn task_id(&self) -> &str {
        self.vc_and_task()[1]
    }

    pub fn describe_principal(&self) -> String {
        match self.user_and_group() {
            [user, ""] => format!("user {user}"),
            [_, group] => format!("group {group}"),
        }
    }

    pub fn describe_scope(&self) -> String {
        match self.vc_and_task() {
            ["", ""] => "the cluster".to_owned(),
            [vc, ""] => format!("virtual cluster {vc}"),
            [_, task] => format!("task {task}"),
        }
    }

    /// Describes the entry in words, such as `the level admin for group leads on the cluster`.
    pub fn describe(&self) -> String {
        format!("the level {}", self.audit_target())
    }

    /// Names the entry as the audit log does, such as `admin for group leads on the cluster`.
    pub fn audit_target(&self) -> String {
        format!("{} on {}", self.describe_level_and_principal(), self.describe_scope())
    }

    /// Returns words such as `admin for group leads`. A request to delete an entry may have no level, and then the
    /// words are `access for group leads`.
    pub fn describe_level_and_principal(&self) -> String {
        let level = if self.level() == Level::Unspecified { "access" } else { self.level().as_str() };
        format!("{level} for {}", self.describe_principal())
    }
}

impl Level {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Unspecified => "no level",
            Self::User => "user",
            Self::Collaborator => "collaborator",
            Self::Admin => "admin",
        }
    }

    /// The level that an entry gives. `None` gives `Unspecified`, which is lower than every other level.
    pub(crate) fn from_ace(ace: Option<&Ace>) -> Self {
        ace.map_or(Self::Unspecified, Ace::level)
    }
}
