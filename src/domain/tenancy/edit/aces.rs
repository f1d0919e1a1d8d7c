//! Setting and deleting access-control entries.

use super::{DirectoryEditor, check_below_limit, users_and_groups::check_principal_name};
use crate::{
    domain::{
        Error, Result,
        tenancy::{access::TaskIdentity, external_identity::is_external_name},
    },
    proto::{Ace, Level, Scope},
};

const MAX_ACES_PER_TASK: usize = 100;
/// Every search reads all that is shared with its caller.
const MAX_SHARES_PER_PRINCIPAL: usize = 10_000;

impl DirectoryEditor<'_> {
    /// `task` is the one that the entry's scope names.
    pub fn set_ace(&mut self, ace: Ace, task: Option<&TaskIdentity>) -> Result<Ace> {
        let ace = self.authorize_ace_scope(ace, task).map_err(|error| error.under_field("ace"))?;
        if ace.level() == Level::Unspecified {
            return Err(Error::invalid("ace.level", "give USER, COLLABORATOR or ADMIN"));
        }
        match ace.user_and_group() {
            [user, ""] if task.is_some() && user == self.caller.user() => {
                return Err(Error::invalid("ace.principal.user", "a task cannot be shared with oneself"));
            }
            // Nobody creates these, and they get their access before their first call.
            [name, ""] | ["", name] if is_external_name(name) => {
                check_principal_name(name).map_err(|error| error.under_field("ace.principal"))
            }
            [user, ""] => self.directory.user(user).map(drop).ok_or_else(|| Error::user_not_found(user)),
            [_, group] => self.directory.groups.get(&[group]).map(drop).ok_or_else(|| Error::not_found("group", group)),
        }?;
        match self.directory.aces.get(&[ace.vc_and_task(), ace.user_and_group()].concat()) {
            Some(same) if same.level == ace.level => return Ok(same.clone()),
            None if task.is_some() => {
                check_below_limit(
                    self.directory.aces.values_under(&ace.vc_and_task()).count(),
                    MAX_ACES_PER_TASK,
                    "entries on one task",
                )?;
                check_below_limit(
                    self.directory.shares_with_principal(ace.user_and_group()).count(),
                    MAX_SHARES_PER_PRINCIPAL,
                    "tasks shared with one user or group",
                )?;
            }
            _ => {}
        }
        Ok(self.edit.put(Ace { updated_by: self.caller.user().to_owned(), update_time: self.edit.timestamp(), ..ace }))
    }

    /// If `ace` has a level, the entry must have it too.
    pub fn delete_ace(&mut self, ace: Ace, task: Option<&TaskIdentity>) -> Result<Ace> {
        let ace = self.authorize_ace_scope(ace, task)?;
        let Some(stored) = self.directory.aces.get(&[ace.vc_and_task(), ace.user_and_group()].concat()) else {
            let (principal, scope) = (ace.describe_principal(), ace.describe_scope());
            return Err(Error::NotFound(format!(
                "{principal} has no entry of its own on {scope}; `yard acl check` tells which one counts"
            )));
        };
        if ![0, stored.level].contains(&ace.level) {
            return Err(Error::refused(format!("the entry has another level: {}", stored.describe())));
        }
        self.edit.remove([stored]);
        self.edit.audit_target = Some(stored.describe());
        Ok(stored.clone())
    }

    /// Checks the caller's right to the scope, and writes that as it is stored: with one field, and a task's id in
    /// full.
    fn authorize_ace_scope(&self, ace: Ace, task: Option<&TaskIdentity>) -> Result<Ace> {
        self.caller.require_scope_admin(ace.vc_and_task()[0], task, "change who has access to")?;
        if ace.user_and_group().iter().filter(|name| name.is_empty()).count() != 1 {
            return Err(Error::invalid("principal", "name either a user or a group"));
        }
        let scope = match (task, ace.vc_and_task()[0]) {
            (Some(task), _) => Scope { task_id: task.id.to_string(), ..Scope::default() },
            (None, "") => Scope { cluster: true, ..Scope::default() },
            (None, vc) => Scope { virtual_cluster: vc.to_owned(), ..Scope::default() },
        };
        Ok(Ace { scope: Some(scope), ..ace })
    }
}
