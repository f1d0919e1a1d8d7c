//! Decides when a task must wait for approval because of its owner's per-user GPU quota.
//!
//! A task that would take its owner past `gpus_per_user` waits as UNAPPROVED. The quota is checked whenever a task
//! begins to count towards it: when the task is submitted, resumes, or no longer exceeds the cluster's capacity. The
//! store counts the owner's GPUs under its write lock, and passes the resulting `Approval` to these functions.

use super::{Approval, TaskChange};
use crate::proto::{Task, TaskState};

impl Task {
    /// Returns how many of this task's GPUs count towards the owner's quota now, or `None` once the task has ended.
    /// `quota_gpus` is the number that counts while the task is in the scheduler's queue, starting, running or
    /// stopping.
    pub fn gpus_charged_now(&self, quota_gpus: u64) -> Option<u64> {
        if self.state().has_ended() {
            None
        } else if self.state().counts_towards_user_quota(self.reason()) {
            Some(quota_gpus)
        } else {
            Some(0)
        }
    }

    /// Returns the change that must be applied in place of `change`, if `change` would let this task bypass the quota.
    ///
    /// A queued task that is too large for the cluster does not count towards the quota. Such a task begins to count
    /// when it is admitted, preempts other tasks, or waits for any other reason. Only in those cases is
    /// `decide_approval` called, to check the quota again.
    pub fn change_to_await_approval(
        &self,
        change: &TaskChange,
        decide_approval: impl FnOnce() -> Approval,
    ) -> Option<TaskChange> {
        let starts_counting = match change {
            TaskChange::SetWaitReason(cause) => cause.as_ref().is_none_or(|cause| !cause.reason.exceeds_capacity()),
            TaskChange::Admit { .. } | TaskChange::AwaitPreemption { .. } => true,
            _ => false,
        };
        match (starts_counting && self.exceeds_capacity()).then(decide_approval)? {
            Approval::Given => None,
            needed => Some(TaskChange::FitsCapacityAgain(needed)),
        }
    }

    /// Returns the change that approves this task without an admin, if the task waits for approval and its owner is
    /// within the quota now.
    pub fn automatic_approval(&self, approval: &Approval) -> Option<TaskChange> {
        let is_due = self.state() == TaskState::Unapproved && *approval == Approval::Given;
        is_due.then_some(TaskChange::Approve { by: None })
    }
}
