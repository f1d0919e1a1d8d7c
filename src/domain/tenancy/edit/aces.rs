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

impl<'a> DirectoryEditor<'a> {
    /// Creates an entry, or changes its level. `task` is the task that the entry's scope names, if any.
    pub fn set_ace(&mut self, ace: Ace, task: Option<&TaskIdentity>) -> Result<Ace> {
        let ace = self.check_ace_to_set(ace, task)?;
        if task.is_some() && self.stored_ace(&ace).is_none() {
            let shares = self.directory.shares_with_principal(ace.user_and_group()).count();
            check_below_limit(shares, MAX_SHARES_PER_PRINCIPAL, "tasks shared with one user or group")?;
        }
        self.put_ace(ace)
    }

    /// Gives each of a sweep's `jobs` an entry with the principal and the level of `ace`.
    pub fn set_ace_on_jobs(&mut self, ace: &Ace, jobs: &[TaskIdentity]) -> Result<()> {
        let mut shares = self.directory.shares_with_principal(ace.user_and_group()).count();
        for job in jobs {
            let ace = self.check_ace_to_set(ace.clone(), Some(job))?;
            shares += usize::from(self.stored_ace(&ace).is_none());
            if shares > MAX_SHARES_PER_PRINCIPAL {
                return Err(Error::ResourceExhausted(format!(
                    "the sweep's {} jobs would exceed the limit of {MAX_SHARES_PER_PRINCIPAL} tasks shared with one \
                     user or group; revoke other shares, or grant the level on the virtual cluster",
                    jobs.len()
                )));
            }
            self.put_ace(ace)?;
        }
        Ok(())
    }

    /// Returns the stored entry that has the principal and the scope of `ace`.
    fn stored_ace(&self, ace: &Ace) -> Option<&'a Ace> {
        self.directory.aces.get(&[ace.vc_and_task(), ace.user_and_group()].concat())
    }

    /// Checks that the caller may set `ace`, and returns the entry with its scope in the stored form.
    fn check_ace_to_set(&self, ace: Ace, task: Option<&TaskIdentity>) -> Result<Ace> {
        let ace = self.authorize_ace_scope(ace, task).map_err(|error| error.under_field("ace"))?;
        if ace.level() == Level::Unspecified {
            return Err(Error::invalid("ace.level", "give USER, COLLABORATOR or ADMIN"));
        }
        if task.is_some() && ace.user_and_group() == [self.caller.user(), ""] {
            return Err(Error::invalid("ace.principal.user", "you cannot share a task with yourself"));
        }
        check_principal_exists(self.directory, ace.user_and_group())
            .map_err(|error| error.under_field("ace.principal"))?;
        Ok(ace)
    }

    /// Stores an entry that `check_ace_to_set` has returned, unless the same entry is stored already.
    fn put_ace(&mut self, ace: Ace) -> Result<Ace> {
        let [_, task] = ace.vc_and_task();
        match self.stored_ace(&ace) {
            Some(stored) if stored.level == ace.level => return Ok(stored.clone()),
            None if !task.is_empty() => {
                let aces_on_task = self.directory.aces.values_under(&ace.vc_and_task()).count();
                check_below_limit(aces_on_task, MAX_ACES_PER_TASK, "entries on one task")?;
            }
            _ => {}
        }
        Ok(self.edit.put(Ace { updated_by: self.caller.user().to_owned(), update_time: self.edit.timestamp(), ..ace }))
    }

    /// Deletes the entry with the principal and scope of `ace`, and returns it. If `ace` has a level, the stored entry
    /// must have the same level.
    pub fn delete_ace(&mut self, ace: Ace, task: Option<&TaskIdentity>) -> Result<Ace> {
        let ace = self.authorize_ace_scope(ace, task)?;
        let Some(stored) = self.stored_ace(&ace) else {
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

    /// Deletes the entries that the principal of `ace` has on a sweep's `jobs`, and returns their number. If `ace` has
    /// a level, the entries with another level stay.
    pub fn delete_ace_from_jobs(&mut self, ace: &Ace, jobs: &[TaskIdentity]) -> Result<usize> {
        let has_wanted_level = |stored: &&Ace| ace.level == i32::from(Level::Unspecified) || stored.level == ace.level;
        let mut entries = Vec::new();
        for job in jobs {
            let ace_on_job = self.authorize_ace_scope(ace.clone(), Some(job))?;
            entries.extend(self.stored_ace(&ace_on_job).filter(has_wanted_level));
        }
        if entries.is_empty() {
            return Err(Error::NotFound(format!(
                "{} has no such entry on any job of the sweep; `yard acl list --task JOB` shows one job's entries",
                ace.describe_principal()
            )));
        }
        self.edit.remove(entries.iter().copied());
        Ok(entries.len())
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

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{
        domain::{
            base::id::TaskId,
            fixtures::{DirectoryFixture, message_from_json},
            tenancy::vc::DEFAULT_VC,
        },
        proto::TaskKind,
    };

    /// Returns a directory in which ana, ben and cleo are collaborators, and `count` jobs of ana.
    fn directory_and_jobs(count: usize) -> (DirectoryFixture, Vec<TaskIdentity>) {
        let mut fixture = DirectoryFixture::default();
        for user in ["ana", "ben", "cleo"] {
            fixture.grant(user, "COLLABORATOR", DEFAULT_VC);
        }
        let vc = fixture.directory.vc(DEFAULT_VC).unwrap().id();
        let job = |number| TaskIdentity {
            id: TaskId(uuid::Uuid::from_u128(number as u128)),
            kind: TaskKind::Job,
            owner: "ana".into(),
            vc,
        };
        (fixture, (0..count).map(job).collect())
    }

    fn ace_for_ben(level: &str) -> Ace {
        message_from_json(json!({"principal": {"user": "ben"}, "level": format!("LEVEL_{level}")}))
    }

    #[test]
    fn a_sweep_is_shared_up_to_the_limit_and_jobs_that_are_shared_already_count_once() {
        let (mut fixture, jobs) = directory_and_jobs(MAX_SHARES_PER_PRINCIPAL + 1);
        let mut share = |jobs| fixture.edit("ana", |editor| editor.set_ace_on_jobs(&ace_for_ben("ADMIN"), jobs));
        share(&jobs[..2]).unwrap();
        assert!(matches!(share(&jobs), Err(Error::ResourceExhausted(_))));
        share(&jobs[..MAX_SHARES_PER_PRINCIPAL]).unwrap();
        assert_eq!(fixture.directory.shares_with_principal(["ben", ""]).count(), MAX_SHARES_PER_PRINCIPAL);
    }

    #[test]
    fn only_an_admin_of_the_jobs_changes_their_entries_and_a_level_limits_which_are_deleted() {
        let (mut fixture, jobs) = directory_and_jobs(3);
        let admin = ace_for_ben("ADMIN");
        let refused = fixture.edit("cleo", |editor| editor.set_ace_on_jobs(&admin, &jobs));
        assert!(matches!(refused, Err(Error::PermissionDenied(_))));
        fixture.edit("ana", |editor| editor.set_ace_on_jobs(&admin, &jobs)).unwrap();
        fixture.edit("ana", |editor| editor.set_ace_on_jobs(&ace_for_ben("COLLABORATOR"), &jobs[..1])).unwrap();

        let mut revoke =
            |user, level| fixture.edit(user, |editor| editor.delete_ace_from_jobs(&ace_for_ben(level), &jobs));
        assert!(matches!(revoke("cleo", "ADMIN"), Err(Error::PermissionDenied(_))));
        assert_eq!(revoke("ana", "ADMIN").unwrap(), 2);
        assert_eq!(revoke("ana", "UNSPECIFIED").unwrap(), 1);
        assert!(matches!(revoke("ana", "UNSPECIFIED"), Err(Error::NotFound(_))));
    }
}
