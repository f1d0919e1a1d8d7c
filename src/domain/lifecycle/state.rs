//! Defines the states of a task, and the state that follows each of them after a pause, a kill or the end of an
//! attempt. An attempt is one try at running the task.

use self::LifecycleState::*;
use crate::proto::{Reason, Task, TaskState};

/// The state of a task. It joins the stored fields `state` and `next_state`, so that only valid pairs exist.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LifecycleState {
    /// The task would exceed its owner's per-user quota, and waits for an admin or for the owner's use to drop.
    Unapproved,
    Queued,
    /// The task has an attempt, and not all of the attempt's replicas have started.
    Starting,
    Running,
    /// The attempt's replicas are being removed. The task holds its resources until they are gone.
    Stopping(NextState),
    Paused,
    Ended(FinalState),
}

/// Where a stopping task goes once nothing of its attempt is left.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NextState {
    Requeue,
    Pause,
    End(FinalState),
}

/// How a task has ended. A task never leaves a final state.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FinalState {
    Succeeded,
    Failed,
    Killed,
}

impl LifecycleState {
    pub fn from_task(task: &Task) -> Self {
        Self::from_proto(task.state(), task.next_state())
    }

    /// Joins a task's `state` and `next_state`. `next` matters only if `state` is STOPPING.
    pub fn from_proto(state: TaskState, next: TaskState) -> Self {
        match state {
            TaskState::Unapproved => Unapproved,
            TaskState::Queued => Queued,
            TaskState::Starting => Starting,
            TaskState::Running => Running,
            TaskState::Stopping => Stopping(match Self::from_proto(next, TaskState::Unspecified) {
                Paused => NextState::Pause,
                Ended(final_state) => NextState::End(final_state),
                _ => NextState::Requeue,
            }),
            TaskState::Paused => Paused,
            TaskState::Succeeded => Ended(FinalState::Succeeded),
            TaskState::Failed | TaskState::Unspecified => Ended(FinalState::Failed),
            TaskState::Killed => Ended(FinalState::Killed),
        }
    }

    pub fn to_proto(self) -> TaskState {
        match self {
            Unapproved => TaskState::Unapproved,
            Queued => TaskState::Queued,
            Starting => TaskState::Starting,
            Running => TaskState::Running,
            Stopping(_) => TaskState::Stopping,
            Paused => TaskState::Paused,
            Ended(FinalState::Succeeded) => TaskState::Succeeded,
            Ended(FinalState::Failed) => TaskState::Failed,
            Ended(FinalState::Killed) => TaskState::Killed,
        }
    }

    /// The state that a stopping task enters once its replicas are gone. `None` if the task is not stopping.
    pub fn after_release(self) -> Option<Self> {
        match self {
            Stopping(NextState::Requeue) => Some(Queued),
            Stopping(NextState::Pause) => Some(Paused),
            Stopping(NextState::End(final_state)) => Some(Ended(final_state)),
            _ => None,
        }
    }

    /// The state that a pause leads to, or `None` if the task cannot be paused.
    ///
    /// A task holds its resources for as long as its pods exist, so only a task that has launched nothing skips
    /// `Stopping`.
    pub fn after_pause(self) -> Option<Self> {
        match self {
            Unapproved | Queued => Some(Paused),
            Starting | Running | Stopping(NextState::Requeue) => Some(Stopping(NextState::Pause)),
            Paused | Stopping(NextState::Pause | NextState::End(_)) | Ended(_) => None,
        }
    }

    /// The state that a kill leads to. A task whose final state is already decided keeps that state.
    pub fn after_kill(self) -> Self {
        match self {
            Unapproved | Queued | Paused => Ended(FinalState::Killed),
            Starting | Running | Stopping(NextState::Requeue | NextState::Pause) => {
                Stopping(NextState::End(FinalState::Killed))
            }
            Stopping(NextState::End(_)) | Ended(_) => self,
        }
    }
}

impl TaskState {
    /// The states in which a task has a live attempt, which means that its replicas may exist.
    pub const LIVE: [Self; 3] = [Self::Starting, Self::Running, Self::Stopping];

    /// Whether a task in this state has a live attempt, and so holds its resources.
    pub fn is_live(self) -> bool {
        Self::LIVE.contains(&self)
    }

    /// Whether a task with this state and reason counts towards its owner's quota.
    ///
    /// A task that waits for another task must not count, because it could otherwise keep the awaited task from being
    /// approved. A task that could not start even if nothing else ran does not count either.
    pub fn counts_towards_user_quota(self, reason: Reason) -> bool {
        (self == Self::Queued && !reason.waits_for_other_tasks() && !reason.exceeds_capacity()) || self.is_live()
    }

    pub fn has_ended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Killed)
    }

    /// The state's name as users see it, such as `RUNNING`.
    pub fn as_str(self) -> &'static str {
        self.as_str_name().trim_start_matches("TASK_STATE_")
    }
}
