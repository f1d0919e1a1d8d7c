//! Everything about teams, in memory: users, groups, tokens, access-control entries, virtual clusters, storages and
//! templates. It is small beside the tasks, so no check needs the database. A copy shares all that it does not change.

mod entries;
mod table;

use std::collections::BTreeSet;

use prost::{Message, Name};

pub use self::entries::{DirectoryEntry, DirectoryRow};
use self::table::DirectoryTable;
use super::{
    storage::StorageLocation,
    vc::{Vc, VcId},
};
use crate::proto::{
    Ace, Group, Level, Principal, Scope, Secret, SshKey, Storage, Template, Token, User, VirtualCluster,
};

#[derive(Debug, Clone, Default)]
pub struct Directory {
    revision: i64,
    pub(crate) users: DirectoryTable<User>,
    pub(crate) groups: DirectoryTable<Group>,
    pub(crate) tokens: DirectoryTable<Token>,
    pub(crate) secrets: DirectoryTable<Secret>,
    pub(crate) ssh_keys: DirectoryTable<SshKey>,
    pub(crate) aces: DirectoryTable<Ace>,
    pub(crate) vcs: DirectoryTable<Vc>,
    pub(crate) storages: DirectoryTable<Storage>,
    pub(crate) templates: DirectoryTable<Template>,
    /// Tokens, by user.
    pub(crate) tokens_by_user: DirectoryTable<Token>,
    /// The storages that hold homes, each with the name of its virtual cluster.
    home_storages: DirectoryTable<(String, StorageLocation)>,
    /// Groups' names, by member.
    groups_by_member: DirectoryTable<String>,
    /// Entries on the cluster and on virtual clusters, by principal.
    grants_by_principal: DirectoryTable<Ace>,
    /// Entries on tasks, by principal.
    shares_by_principal: DirectoryTable<Ace>,
    /// Virtual clusters' names, by uid.
    vc_names_by_uid: DirectoryTable<String>,
}

impl Directory {
    pub fn has_token(&self, id: &str) -> bool {
        self.tokens.get(&[id]).is_some()
    }

    /// How many edits it has had.
    pub fn revision(&self) -> i64 {
        self.revision
    }

    /// Takes in a row of edit number `revision`. A damaged row counts as deleted, so it allows nothing.
    pub fn apply_row(&mut self, revision: i64, row: &DirectoryRow) -> Result<(), String> {
        self.revision = self.revision.max(revision);
        self.set_row(row).inspect_err(|_| _ = self.set_row(&DirectoryRow { body: None, ..row.clone() }))
    }

    fn set_row(&mut self, row: &DirectoryRow) -> Result<(), String> {
        match row.kind.as_str() {
            User::NAME => self.users.set(&row.key, decode_row(row)?),
            Token::NAME => self.set_token(&row.key, decode_row(row)?),
            Secret::NAME => self.secrets.set(&row.key, decode_row(row)?),
            SshKey::NAME => self.ssh_keys.set(&row.key, decode_row(row)?),
            Storage::NAME => {
                let storage: Option<Storage> = decode_row(row)?;
                let homes = storage.as_ref().filter(|storage| storage.holds_homes);
                self.home_storages.set(
                    &row.key,
                    homes.and_then(|homes| {
                        Some((homes.virtual_cluster.clone(), StorageLocation::from_storage(homes).ok()?))
                    }),
                );
                self.storages.set(&row.key, storage);
            }
            Template::NAME => self.templates.set(&row.key, decode_row(row)?),
            Group::NAME => self.set_group(&row.key, decode_row(row)?),
            Ace::NAME => self.set_ace(&row.key, decode_row(row)?),
            VirtualCluster::NAME => {
                let vc = decode_row(row)?.map(Vc::parse).transpose().map_err(|error| error.to_string())?;
                self.set_vc(&row.key, vc);
            }
            other => return Err(format!("this version knows no {other}")),
        }
        Ok(())
    }

    fn set_group(&mut self, key: &str, group: Option<Group>) {
        for (group, stays) in [(self.groups.get_by_key(key), false), (group.as_ref(), true)] {
            for (member, name) in group.iter().flat_map(|group| group.members.iter().map(|user| (user, &group.name))) {
                self.groups_by_member.set(&table::join_key(&[member, name]), stays.then(|| name.clone()));
            }
        }
        self.groups.set(key, group);
    }

    fn set_token(&mut self, key: &str, token: Option<Token>) {
        if let Some(either) = token.as_ref().or(self.tokens.get_by_key(key)) {
            self.tokens_by_user.set(&table::join_key(&[&either.user, &either.id]), token.clone());
        }
        self.tokens.set(key, token);
    }

    fn set_ace(&mut self, key: &str, ace: Option<Ace>) {
        if let Some(either) = ace.as_ref().or(self.aces.get_by_key(key)) {
            let ([user, group], [vc, task]) = (either.user_and_group(), either.vc_and_task());
            let index = if task.is_empty() { &mut self.grants_by_principal } else { &mut self.shares_by_principal };
            index.set(&table::join_key(&[user, group, vc, task]), ace.clone());
        }
        self.aces.set(key, ace);
    }

    fn set_vc(&mut self, key: &str, vc: Option<Vc>) {
        for (vc, stays) in [(self.vcs.get_by_key(key), false), (vc.as_ref(), true)] {
            if let Some(vc) = vc {
                self.vc_names_by_uid
                    .set(&table::join_key(&[&vc.id().0.to_string()]), stays.then(|| vc.name().to_owned()));
            }
        }
        self.vcs.set(key, vc);
    }

    pub fn user(&self, name: &str) -> Option<&User> {
        self.users.get(&[name])
    }

    pub fn vc(&self, name: &str) -> Option<&Vc> {
        self.vcs.get(&[name])
    }

    /// `None` once it is deleted, even if another has its name.
    pub fn vc_by_id(&self, id: VcId) -> Option<&Vc> {
        self.vc(self.vc_names_by_uid.get(&[&id.0.to_string()])?)
    }

    pub fn all_users(&self) -> impl Iterator<Item = &User> {
        self.users.values_under(&[])
    }

    pub fn all_vcs(&self) -> impl Iterator<Item = &Vc> {
        self.vcs.values_under(&[])
    }

    pub fn is_cluster_admin(&self, user: &str) -> bool {
        Level::from_ace(self.highest_grant(user, "")) == Level::Admin
    }

    /// The virtual clusters that have no quota while others are promised GPUs. Their tasks only borrow GPUs, and are
    /// scheduled as preemptible, so that a team within its quota gets what it was promised.
    pub fn borrowing_vcs(&self) -> BTreeSet<VcId> {
        let has_promises = self.all_vcs().any(|vc| vc.quota.total_gpus() > 0);
        self.all_vcs().filter(|vc| has_promises && vc.quota.is_unlimited()).map(Vc::id).collect()
    }

    /// The tokens from a restored backup that no admin has confirmed, by user.
    pub fn unconfirmed_tokens(&self) -> impl Iterator<Item = &Token> {
        self.tokens_by_user.values_under(&[]).filter(|token| token.unconfirmed)
    }

    pub fn all_storages(&self) -> impl Iterator<Item = &Storage> {
        self.storages.values_under(&[])
    }

    pub(crate) fn home_locations(&self) -> impl Iterator<Item = (&Vc, &StorageLocation)> {
        self.home_storages.values_under(&[]).filter_map(|(vc, location)| Some((self.vc(vc)?, location)))
    }

    pub fn is_task_shared(&self, task: &str) -> bool {
        self.aces.values_under(&["", task]).next().is_some()
    }

    pub(crate) fn groups_of(&self, user: &str) -> impl Iterator<Item = &str> + use<'_> {
        let claimed = self.user(user).into_iter().flat_map(|user| &user.claimed_groups);
        self.groups_by_member.values_under(&[user]).chain(claimed).map(String::as_str)
    }

    /// The user and each of their groups, as `Ace::who` gives them.
    fn principals_of<'a>(&'a self, user: &'a str) -> impl Iterator<Item = [&'a str; 2]> {
        [[user, ""]].into_iter().chain(self.groups_of(user).map(|group| ["", group]))
    }

    pub(crate) fn grants_to_principal(&self, principal: [&str; 2]) -> impl Iterator<Item = &Ace> + use<'_> {
        self.grants_by_principal.values_under(&principal)
    }

    pub(crate) fn shares_with_principal(&self, principal: [&str; 2]) -> impl Iterator<Item = &Ace> + use<'_> {
        self.shares_by_principal.values_under(&principal)
    }

    /// The entries on the cluster and on virtual clusters that reach the user.
    pub(crate) fn grants_for_user<'a>(&'a self, user: &'a str) -> impl Iterator<Item = &'a Ace> {
        self.principals_of(user).flat_map(|principal| self.grants_to_principal(principal))
    }

    /// The entries on tasks that reach the user. Those that they set themselves do not count, or an owner could
    /// keep a task after leaving its virtual cluster.
    pub(crate) fn shares_for_user<'a>(&'a self, user: &'a str) -> impl Iterator<Item = &'a Ace> {
        self.principals_of(user)
            .flat_map(|principal| self.shares_with_principal(principal))
            .filter(move |ace| ace.updated_by != user)
    }

    /// The entry that gives the user most on a virtual cluster, or with `""` on the cluster. Of equals, the widest.
    pub(crate) fn highest_grant<'a>(&'a self, user: &'a str, vc: &str) -> Option<&'a Ace> {
        let on = |vc| {
            self.principals_of(user)
                .filter_map(move |[user, group]| self.grants_by_principal.get(&[user, group, vc, ""]))
        };
        on(vc).chain(on("")).max_by_key(|ace| ace.level)
    }

    pub(crate) fn highest_share<'a>(&'a self, user: &'a str, task: &str) -> Option<&'a Ace> {
        let entries =
            self.principals_of(user).filter_map(|[user, group]| self.shares_by_principal.get(&[user, group, "", task]));
        entries.filter(|ace| ace.updated_by != user).max_by_key(|ace| ace.level)
    }

    pub(crate) fn has_cluster_admin(&self) -> bool {
        let enabled = |user: &str| self.user(user).is_some_and(|user| !user.disabled);
        self.aces.values_under(&["", ""]).filter(|ace| ace.level() == Level::Admin).any(|ace| {
            let [user, group] = ace.user_and_group();
            enabled(user)
                || self.groups.get(&[group]).is_some_and(|group| group.members.iter().any(|user| enabled(user)))
        })
    }
}

fn decode_row<M: Message + Default>(row: &DirectoryRow) -> Result<Option<M>, String> {
    row.body.as_deref().map(M::decode).transpose().map_err(|error| error.to_string())
}

impl Ace {
    /// Its user and its group, of which one is empty.
    pub fn user_and_group(&self) -> [&str; 2] {
        self.principal.as_ref().map_or(["", ""], |Principal { user, group }| [user, group])
    }

    /// Its virtual cluster and its task, of which at least one is empty.
    pub fn vc_and_task(&self) -> [&str; 2] {
        self.scope.as_ref().map_or(["", ""], |Scope { virtual_cluster, task_id, .. }| [virtual_cluster, task_id])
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

    /// Such as `admin for group leads on the cluster`.
    pub fn describe(&self) -> String {
        format!("{} for {} on {}", self.level().as_str(), self.describe_principal(), self.describe_scope())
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

    pub(crate) fn from_ace(ace: Option<&Ace>) -> Self {
        ace.map_or(Self::Unspecified, Ace::level)
    }
}
