//! Who may do what. The store takes only the proofs made here, so no handler can forget a check.

use super::{Error, Result, id::TaskId};

/// A user whose credentials were verified.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Caller {
    pub user: String,
    pub is_admin: bool,
}

/// Proof that `user` may act on `subject`.
#[derive(Debug, Clone)]
pub struct Permit<T> {
    user: String,
    subject: T,
}

impl<T> Permit<T> {
    pub fn user(&self) -> &str {
        &self.user
    }

    pub fn subject(&self) -> &T {
        &self.subject
    }
}

/// The subject of a permit to submit.
#[derive(Debug, Clone)]
pub struct NewTasks;

/// The subject of a permit to search: the tasks of one owner, or everyone's.
#[derive(Debug, Clone)]
pub struct Visible {
    pub owner: Option<String>,
}

impl Caller {
    fn permit<T>(&self, subject: T) -> Permit<T> {
        Permit { user: self.user.clone(), subject }
    }

    pub fn may_submit(&self) -> Permit<NewTasks> {
        self.permit(NewTasks)
    }

    pub fn may_see(&self) -> Permit<Visible> {
        self.permit(Visible { owner: (!self.is_admin).then(|| self.user.clone()) })
    }

    /// A task is open to its owner and to admins. To anyone else it does not exist.
    pub fn may_use(&self, task: TaskId, owner: &str) -> Result<Permit<TaskId>> {
        if self.is_admin || self.user == owner { Ok(self.permit(task)) } else { Err(Error::no_task(task)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_owner_and_admins_get_a_permit() {
        let task = TaskId(uuid::Uuid::nil());
        for (user, is_admin, allowed) in [("ana", false, true), ("an", false, false), ("root", true, true)] {
            let permit = Caller { user: user.into(), is_admin }.may_use(task, "ana");
            assert_eq!(permit.err(), (!allowed).then(|| Error::no_task(task)), "{user}");
        }
    }
}
