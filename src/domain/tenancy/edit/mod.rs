//! Changes to the directory. Each rule checks the caller's right and then the values, and says which rows follow.
//! The store runs a rule under its write lock, on the newest directory, so no two edits break an invariant together.

mod aces;
mod secrets;
mod ssh_keys;
mod storages;
mod templates;
mod tokens;
mod users_and_groups;
mod vcs;

use std::sync::Arc;

use jiff::Timestamp;

use super::{
    access::Caller,
    directory::{Directory, DirectoryEntry, DirectoryRow},
    vc::{DEFAULT_VC, VcId},
};
use crate::{
    domain::{Error, Result, base::error::require},
    proto::{Ace, Level, Principal, Scope, Token, Toleration, User, VirtualCluster},
};

/// The user that the first start creates.
pub const ADMIN_USER: &str = "admin";
/// Stands for whoever has the database, in entries and audit records. No user can have this name.
pub const OPERATOR_USER: &str = "(operator)";

/// The rows of one edit. Only the rules in this module can add to them.
pub struct DirectoryEdit {
    /// As it was before the edit.
    directory: Arc<Directory>,
    now: Timestamp,
    rows: Vec<DirectoryRow>,
    deleted_vc: Option<VcId>,
    audit_target: Option<String>,
}

impl DirectoryEdit {
    pub fn new(directory: Arc<Directory>, now: Timestamp) -> Self {
        Self { directory, now, rows: Vec::new(), deleted_vc: None, audit_target: None }
    }

    pub fn directory(&self) -> &Arc<Directory> {
        &self.directory
    }

    /// A virtual cluster that the edit deletes, and that so must have no active task.
    pub fn deleted_vc(&self) -> Option<VcId> {
        self.deleted_vc
    }

    fn put<E: DirectoryEntry>(&mut self, entry: E) -> E {
        self.rows.push(DirectoryRow { kind: E::NAME.into(), key: entry.key(), body: Some(entry.encode_to_vec()) });
        entry
    }

    fn remove<'a, E: DirectoryEntry + 'a>(&mut self, entries: impl IntoIterator<Item = &'a E>) {
        self.rows.extend(entries.into_iter().map(|entry| DirectoryRow {
            kind: E::NAME.into(),
            key: entry.key(),
            body: None,
        }));
    }

    fn timestamp(&self) -> Option<prost_types::Timestamp> {
        Some(crate::domain::base::time::to_proto(self.now))
    }

    /// What the audit log should say that it was about, if the rule knows that better than the request.
    pub fn audit_target(&self) -> Option<&str> {
        self.audit_target.as_deref()
    }

    fn resulting_directory(&self) -> Result<Directory> {
        let mut after = Directory::clone(&self.directory);
        for row in &self.rows {
            after.apply_row(self.directory.revision() + 1, row).map_err(Error::Internal)?;
        }
        Ok(after)
    }

    /// The rows, and the directory that they lead to.
    pub fn finish(self) -> Result<(Vec<DirectoryRow>, Directory)> {
        let after = self.resulting_directory()?;
        if self.directory.has_cluster_admin() && !after.has_cluster_admin() {
            return Err(Error::refused("that would leave no cluster admin; make another first"));
        }
        Ok((self.rows, after))
    }

    /// For the operator: makes `user` an enabled cluster admin with this token. An empty directory also gets the
    /// virtual cluster `default`.
    pub fn bootstrap_admin(&mut self, user: &str, token_id: String, note: &str) -> Result<()> {
        tokens::check_user_is_internal(user)?;
        let known = self.directory.user(user).cloned();
        self.put(users_and_groups::validate_user(User {
            name: user.to_owned(),
            disabled: false,
            ..known.unwrap_or_default()
        })?);
        if Level::from_ace(self.directory.highest_grant(user, "")) < Level::Admin {
            let principal = Some(Principal { user: user.to_owned(), group: String::new() });
            let (level, updated_by, update_time) = (Level::Admin.into(), OPERATOR_USER.into(), self.timestamp());
            let scope = Some(Scope { cluster: true, ..Scope::default() });
            self.put(Ace { principal, scope, level, updated_by, update_time });
        }
        let (user, note, create_time) = (user.to_owned(), note.to_owned(), self.timestamp());
        self.put(Token { id: token_id, user, note, create_time, ..Token::default() });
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

    /// For the server, once the task is deleted.
    pub fn remove_task_shares(&mut self, task: &str) {
        self.remove(self.directory.clone().aces.values_under(&["", task]));
    }
}

/// An edit that a caller asks for.
pub struct DirectoryEditor<'a> {
    caller: &'a Caller,
    /// The caller's, and the edit's.
    directory: &'a Directory,
    edit: &'a mut DirectoryEdit,
}

impl<'a> DirectoryEditor<'a> {
    /// Runs `rule` for the caller as the edit's directory knows them.
    pub fn run<T>(
        caller: &Caller,
        edit: &mut DirectoryEdit,
        rule: impl FnOnce(&mut DirectoryEditor) -> Result<T>,
    ) -> Result<T> {
        let caller = caller.revalidate(edit.directory.clone(), edit.now)?;
        rule(&mut DirectoryEditor { caller: &caller, directory: caller.directory(), edit })
    }
}

fn check_below_limit(count: usize, limit: usize, what: &str) -> Result<()> {
    require(count < limit, || format!("the limit of {limit} {what} is reached; delete one first"))
        .map_err(Error::ResourceExhausted)
}

fn check_name_is_free<T>(existing: Option<T>, what: &str, name: &str) -> Result<()> {
    existing.map_or(Ok(()), |_| Err(Error::AlreadyExists(format!("there is already a {what} {name}"))))
}
