//! Changes the directory of users, groups, tokens, access-control entries, virtual clusters, storages and templates.
//!
//! Each kind of change is a rule: a method that checks the caller's right, checks the values, and adds rows to a
//! [`DirectoryEdit`]. The store runs a rule under its write lock, on the newest directory, so two edits cannot break an
//! invariant together. For example, if the last two cluster admins disable each other at the same moment, the second
//! edit sees the first and is refused.

mod aces;
mod channels;
mod nodes;
mod offboarding;
mod secrets;
mod sessions;
mod setup;
mod ssh_keys;
mod storages;
mod templates;
mod tokens;
mod users_and_groups;
mod vcs;

use std::sync::Arc;

use jiff::Timestamp;

pub use self::{
    offboarding::UnfinishedTask,
    sessions::{NewSession, ProviderGrant, SessionRenewal},
};
use super::{
    access::Caller,
    directory::{Directory, DirectoryRow, KeyedMessage},
    vc::DEFAULT_VC,
};
use crate::{
    domain::{
        Error, Result,
        base::{error::require, id::VcId, time},
    },
    proto::{Ace, Level, Principal, Scope, Storage, Token, Toleration, User, VirtualCluster},
};

/// The user that the server's first start creates.
pub const ADMIN_USER: &str = "admin";
/// The name, in access-control entries and audit records, of whoever has direct access to the database. No user can
/// have this name.
pub const OPERATOR_USER: &str = "(operator)";

/// The rows that one edit writes. Only the rules in this module can add rows.
pub struct DirectoryEdit {
    /// The directory as it was before the edit.
    directory: Arc<Directory>,
    now: Timestamp,
    rows: Vec<DirectoryRow>,
    /// How many virtual clusters the edit creates.
    new_vc_count: i64,
    deleted_vcs: Vec<VcId>,
    pruned_storages: Vec<Storage>,
    audit_target: Option<String>,
    audit_detail: Option<String>,
    audit_details_by_vc: Vec<(String, String)>,
}

impl DirectoryEdit {
    pub fn new(directory: Arc<Directory>, now: Timestamp) -> Self {
        Self {
            directory,
            now,
            rows: Vec::new(),
            new_vc_count: 0,
            deleted_vcs: Vec::new(),
            pruned_storages: Vec::new(),
            audit_target: None,
            audit_detail: None,
            audit_details_by_vc: Vec::new(),
        }
    }

    pub fn directory(&self) -> &Arc<Directory> {
        &self.directory
    }

    /// The virtual clusters that the edit deletes. The store must check that they have no unfinished task.
    pub fn deleted_vcs(&self) -> &[VcId] {
        &self.deleted_vcs
    }

    /// The storages that the edit deletes because a set-up lacks them. The store must check that no unfinished task
    /// uses them.
    pub fn pruned_storages(&self) -> &[Storage] {
        &self.pruned_storages
    }

    /// Returns the uid for a new virtual cluster. The uid is the directory's next revision. An edit that creates N
    /// virtual clusters advances the revision by N, so no uid is used twice.
    fn new_vc_uid(&mut self) -> i64 {
        self.new_vc_count += 1;
        self.directory.revision() + self.new_vc_count
    }

    /// Adds a row that creates or replaces `entry`, and returns the entry with its new etag.
    fn put<E: KeyedMessage>(&mut self, entry: E) -> E {
        let body = entry.to_row_body();
        let entry = entry.with_etag_of(&body);
        self.rows.push(DirectoryRow { kind: E::NAME.into(), key: entry.key(), body: Some(body) });
        entry
    }

    /// Adds rows for those of `entries` that differ from what `find_stored` returns for their keys.
    fn put_changed<'a, E: KeyedMessage + 'a>(&mut self, entries: &[E], find_stored: impl Fn(&str) -> Option<&'a E>) {
        for entry in entries {
            if find_stored(&entry.key()).map(E::to_row_body) != Some(entry.to_row_body()) {
                self.put(entry.clone());
            }
        }
    }

    /// Adds rows that delete `entries`.
    fn remove<'a, E: KeyedMessage + 'a>(&mut self, entries: impl IntoIterator<Item = &'a E>) {
        for entry in entries {
            self.rows.push(DirectoryRow { kind: E::NAME.into(), key: entry.key(), body: None });
        }
    }

    /// Adds rows that delete `tokens`, and the refresh tokens of those that are sessions.
    fn remove_tokens<'a>(&mut self, tokens: impl IntoIterator<Item = &'a Token>) {
        let directory = self.directory.clone();
        for token in tokens {
            self.remove([token]);
            self.remove(directory.refresh_tokens.get(&[&token.id]));
        }
    }

    /// The time of the edit, in the form that a message's field takes.
    fn timestamp(&self) -> Option<prost_types::Timestamp> {
        Some(time::to_proto(self.now))
    }

    /// The target for the audit log, if the rule can describe it more exactly than the request does.
    pub fn audit_target(&self) -> Option<&str> {
        self.audit_target.as_deref()
    }

    /// The detail for the audit log, as JSON, if the rule can describe its changes better than the request does.
    pub fn audit_detail(&self) -> Option<&str> {
        self.audit_detail.as_deref()
    }

    /// For an edit that changes several virtual clusters, the name of each with the detail of its own changes. Each
    /// pair becomes a further audit record, which that virtual cluster's admins may read.
    pub fn audit_details_by_vc(&self) -> &[(String, String)] {
        &self.audit_details_by_vc
    }

    /// The directory as it would be with the rows that have been added so far.
    fn resulting_directory(&self) -> Result<Directory> {
        let mut after = Directory::clone(&self.directory);
        for row in &self.rows {
            after.apply_row(self.directory.revision() + self.new_vc_count.max(1), row).map_err(Error::Internal)?;
        }
        Ok(after)
    }

    /// Returns the rows and the directory that they lead to. Refuses an edit that removes the last cluster admin.
    pub fn finish(self) -> Result<(Vec<DirectoryRow>, Directory)> {
        let after = self.resulting_directory()?;
        if self.directory.has_cluster_admin() && !after.has_cluster_admin() {
            return Err(Error::refused("that would leave no cluster admin; make another user a cluster admin first"));
        }
        Ok((self.rows, after))
    }

    /// Makes `user` an enabled cluster admin, and gives them the token with the id `token_id`. An empty directory also
    /// gets the virtual cluster `default`. This checks no rights, and is only for the operator, who has direct access
    /// to the database.
    pub fn bootstrap_admin(&mut self, user: &str, token_id: String, note: &str) -> Result<()> {
        tokens::check_user_is_internal(user)?;
        let stored = self.directory.user(user).cloned().unwrap_or_default();
        self.put(users_and_groups::validate_user(User { name: user.to_owned(), disabled: false, ..stored })?);

        if Level::from_ace(self.directory.highest_grant(user, "")) < Level::Admin {
            self.put(Ace {
                principal: Some(Principal { user: user.to_owned(), group: String::new() }),
                scope: Some(Scope { cluster: true, ..Scope::default() }),
                level: Level::Admin.into(),
                updated_by: OPERATOR_USER.into(),
                update_time: self.timestamp(),
            });
        }
        self.put(Token {
            id: token_id,
            user: user.to_owned(),
            note: note.to_owned(),
            create_time: self.timestamp(),
            ..Token::default()
        });

        if self.directory.revision() == 0 {
            self.put(VirtualCluster {
                name: DEFAULT_VC.into(),
                uid: 1,
                allowed_tolerations: vec![Toleration { operator: Some("Exists".into()), ..Toleration::default() }],
                allow_pod_affinity: true,
                ..VirtualCluster::default()
            });
        }
        Ok(())
    }

    /// Deletes the access-control entries on a task that has been deleted. This checks no rights, and is only for the
    /// server itself.
    pub fn remove_task_shares(&mut self, task: &str) {
        self.remove(self.directory.clone().aces.values_under(&["", task]));
    }
}

/// An edit on behalf of a caller. Its methods are the rules that check the caller's rights.
pub struct DirectoryEditor<'a> {
    caller: &'a Caller,
    /// The directory before the edit. The caller's rights are checked against the same directory.
    directory: &'a Directory,
    edit: &'a mut DirectoryEdit,
}

impl<'a> DirectoryEditor<'a> {
    /// Runs `rule` for `caller`, after checking their credentials again against the edit's directory.
    pub fn run<T>(
        caller: &Caller,
        edit: &mut DirectoryEdit,
        rule: impl FnOnce(&mut DirectoryEditor) -> Result<T>,
    ) -> Result<T> {
        let caller = caller.revalidate(edit.directory.clone(), edit.now)?;
        rule(&mut DirectoryEditor { caller: &caller, directory: caller.directory(), edit })
    }
}

/// Checks that one more entry can be added to the `count` that exist. `noun` names the entries, in the plural.
fn check_below_limit(count: usize, limit: usize, noun: &str) -> Result<()> {
    require(count < limit, || format!("the limit of {limit} {noun} is reached; delete one first"))
        .map_err(Error::ResourceExhausted)
}

/// Refuses an update that was prepared from an older version of an entry. `sent` is the etag in the request, which may
/// be empty, and `before` and `after` are the entry's etags. An update that changes nothing is accepted, so that a
/// client can repeat a call whose reply it lost.
fn check_etag(sent: &str, before: &str, after: &str, entry: impl std::fmt::Display) -> Result<()> {
    if sent.is_empty() || sent == before || before == after { Ok(()) } else { Err(Error::StaleEtag(entry.to_string())) }
}

/// Fails if there is an `existing` entry with this name. `noun` names the kind of entry.
fn check_name_is_free<T>(existing: Option<T>, noun: &str, name: &str) -> Result<()> {
    match existing {
        Some(_) => Err(Error::AlreadyExists(format!("there is already a {noun} {name}"))),
        None => Ok(()),
    }
}
