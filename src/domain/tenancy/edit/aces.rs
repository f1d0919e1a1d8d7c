//! Sets and deletes access-control entries, each of which gives a user or a group a level on one scope.

use super::{DirectoryEditor, check_below_limit, users_and_groups::check_principal_exists};
use crate::{
    domain::{Error, Result, tenancy::access::TaskIdentity},
    proto::{Ace, Level, Scope},
};

const MAX_ACES_PER_TASK: usize = 100;
/// How many tasks can be shared with one principal, which is a user or a group. A share is an entry on one task. The
/// limit exists because listing tasks reads all of the caller's shares.
pub(super) const MAX_SHARES_PER_PRINCIPAL: usize = 10_000;

pub(super) fn check_single_principal(ace: &Ace) -> Result<()> {
    if ace.user_and_group().iter().filter(|name| name.is_empty()).count() != 1 {
        return Err(Error::invalid("principal", "name either a user or a group"));
    }
    Ok(())
}

impl DirectoryEditor<'_> {
    /// Creates an entry, or changes its level. `task` is the task that the entry's scope names, if any.
    pub fn set_ace(&mut self, ace: Ace, task: Option<&TaskIdentity>) -> Result<Ace> {
        let ace = self.authorize_ace_scope(ace, task).map_err(|error| error.under_field("ace"))?;
        if ace.level() == Level::Unspecified {
            return Err(Error::invalid("ace.level", "give USER, COLLABORATOR or ADMIN"));
        }
        if task.is_some() && ace.user_and_group() == [self.caller.user(), ""] {
            return Err(Error::invalid("ace.principal.user", "you cannot share a task with yourself"));
        }
        check_principal_exists(self.directory, ace.user_and_group())
            .map_err(|error| error.under_field("ace.principal"))?;

        match self.directory.aces.get(&[ace.vc_and_task(), ace.user_and_group()].concat()) {
            Some(stored) if stored.level == ace.level => return Ok(stored.clone()),
            None if task.is_some() => {
                let aces_on_task = self.directory.aces.values_under(&ace.vc_and_task()).count();
                check_below_limit(aces_on_task, MAX_ACES_PER_TASK, "entries on one task")?;
                let shares = self.directory.shares_with_principal(ace.user_and_group()).count();
                check_below_limit(shares, MAX_SHARES_PER_PRINCIPAL, "tasks shared with one user or group")?;
            }
            _ => {}
        }
        Ok(self.edit.put(Ace { updated_by: self.caller.user().to_owned(), update_time: self.edit.timestamp(), ..ace }))
    }

    /// Deletes the entry with the principal and scope of `ace`, and returns it. If `ace` has a level, the stored entry
    /// must have the same level.
    pub fn delete_ace(&mut self, ace: Ace, task: Option<&TaskIdentity>) -> Result<Ace> {
        let ace = self.authorize_ace_scope(ace, task)?;
        let Some(stored) = self.directory.aces.get(&[ace.vc_and_task(), ace.user_and_group()].concat()) else {
            let principal = ace.describe_principal();
            let scope = ace.describe_scope();
            return Err(Error::NotFound(format!(
                "{principal} has no entry of its own on {scope}; `yard acl check` shows which entry applies"
            )));
        };
        if ace.level != i32::from(Level::Unspecified) && ace.level != stored.level {
            return Err(Error::refused(format!("the entry has another level: {}", stored.describe())));
        }

        self.edit.remove([stored]);
        self.edit.audit_target = Some(stored.audit_target());
        Ok(stored.clone())
    }

    /// Checks that the caller is an admin of the entry's scope. Returns the entry with its scope in the stored form,
    /// which has exactly one field set, and a task's id in full.
    fn authorize_ace_scope(&self, ace: Ace, task: Option<&TaskIdentity>) -> Result<Ace> {
        self.caller.require_scope_admin(ace.vc_name(), task, "change who has access to")?;
        check_single_principal(&ace)?;

        let scope = match (task, ace.vc_name()) {
            (Some(task), _) => Scope { task_id: task.id.to_string(), ..Scope::default() },
            (None, "") => Scope { cluster: true, ..Scope::default() },
            (None, vc) => Scope { virtual_cluster: vc.to_owned(), ..Scope::default() },
        };
        Ok(Ace { scope: Some(scope), ..ace })
    }
}
