//! Setting and deleting access-control entries.

use super::{Editor, people::check_name, within_limit};
use crate::{
    domain::{Error, Result, access::TaskHead, external::is_external},
    proto::{Ace, Level, Scope},
};

const MAX_PER_TASK: usize = 100;
/// Every search reads all that is shared with its caller.
const MAX_SHARES: usize = 10_000;

impl Editor<'_> {
    /// `task` is the one that the entry's scope names.
    pub fn set_ace(&mut self, ace: Ace, task: Option<&TaskHead>) -> Result<Ace> {
        let ace = self.scoped(ace, task).map_err(|error| error.within("ace"))?;
        if ace.level() == Level::Unspecified {
            return Err(Error::invalid("ace.level", "give USER, COLLABORATOR or ADMIN"));
        }
        match ace.who() {
            [user, ""] if task.is_some() && user == self.caller.user() => {
                return Err(Error::invalid("ace.principal.user", "a task cannot be shared with oneself"));
            }
            // Nobody creates these, and they get their access before their first call.
            [name, ""] | ["", name] if is_external(name) => {
                check_name(name).map_err(|error| error.within("ace.principal"))
            }
            [user, ""] => self.directory.user(user).map(drop).ok_or_else(|| Error::no_user(user)),
            [_, group] => self.directory.groups.get(&[group]).map(drop).ok_or_else(|| Error::missing("group", group)),
        }?;
        match self.directory.aces.get(&[ace.on(), ace.who()].concat()) {
            Some(same) if same.level == ace.level => return Ok(same.clone()),
            None if task.is_some() => {
                within_limit(self.directory.aces.under(&ace.on()).count(), MAX_PER_TASK, "entries on one task")?;
                within_limit(
                    self.directory.shares_with(ace.who()).count(),
                    MAX_SHARES,
                    "tasks shared with one user or group",
                )?;
            }
            _ => {}
        }
        Ok(self.edit.put(Ace { updated_by: self.caller.user().to_owned(), update_time: self.edit.timestamp(), ..ace }))
    }

    /// If `ace` has a level, the entry must have it too.
    pub fn delete_ace(&mut self, ace: Ace, task: Option<&TaskHead>) -> Result<Ace> {
        let ace = self.scoped(ace, task)?;
        let Some(stored) = self.directory.aces.get(&[ace.on(), ace.who()].concat()) else {
            let (principal, scope) = (ace.principal_words(), ace.scope_words());
            return Err(Error::NotFound(format!(
                "{principal} has no entry of its own on {scope}; `yard acl check` tells which one counts"
            )));
        };
        if ![0, stored.level].contains(&ace.level) {
            return Err(Error::refused(format!("the entry has another level: {}", stored.words())));
        }
        self.edit.remove([stored]);
        self.edit.target = Some(stored.words());
        Ok(stored.clone())
    }

    /// Checks the caller's right to the scope, and writes that as it is stored: with one field, and a task's id in
    /// full.
    fn scoped(&self, ace: Ace, task: Option<&TaskHead>) -> Result<Ace> {
        self.caller.administer(ace.on()[0], task, "change who has access to")?;
        if ace.who().iter().filter(|name| name.is_empty()).count() != 1 {
            return Err(Error::invalid("principal", "name either a user or a group"));
        }
        let scope = match (task, ace.on()[0]) {
            (Some(task), _) => Scope { task_id: task.id.to_string(), ..Scope::default() },
            (None, "") => Scope { cluster: true, ..Scope::default() },
            (None, vc) => Scope { virtual_cluster: vc.to_owned(), ..Scope::default() },
        };
        Ok(Ace { scope: Some(scope), ..ace })
    }
}
