//! The states of a task, and where each request leads from each of them.

use crate::proto::{Reason, Task, TaskState};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum LifecycleState {
    Unapproved,
    Queued,
    Starting,
    Running,
    Stopping(NextState),
    Paused,
    Ended(FinalState),
}

/// What follows once nothing of the attempt is left.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum NextState {
    Requeue,
    Pause,
    End(FinalState),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum FinalState {
    Succeeded,
    Failed,
    Killed,
}

use LifecycleState::*;

impl LifecycleState {
    pub fn from_task(task: &Task) -> Self {
        Self::from_proto(task.state(), task.next_state())
    }

    pub fn from_proto(state: TaskState, next: TaskState) -> Self {
        match state {
            TaskState::Unapproved => Unapproved,
            TaskState::Queued => Queued,
            TaskState::Starting => Starting,
            TaskState::Running => Running,
            TaskState::Stopping => Stopping(match Self::from_proto(next, TaskState::Unspecified) {
                Paused => NextState::Pause,
                Ended(end) => NextState::End(end),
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

    /// The state once nothing runs any more, if that is all the task waits for.
    pub fn after_release(self) -> Option<Self> {
        match self {
            Stopping(NextState::Requeue) => Some(Queued),
            Stopping(NextState::Pause) => Some(Paused),
            Stopping(NextState::End(end)) => Some(Ended(end)),
            _ => None,
        }
    }

    /// Quota stays held while pods exist, so only a task that launched nothing skips `Stopping`.
    pub fn after_pause(self) -> Option<Self> {
        match self {
            Unapproved | Queued => Some(Paused),
            Starting | Running | Stopping(NextState::Requeue) => Some(Stopping(NextState::Pause)),
            Paused | Stopping(NextState::Pause | NextState::End(_)) | Ended(_) => None,
        }
    }

    /// An outcome that is already decided stands.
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
    pub const LIVE: [Self; 3] = [Self::Starting, Self::Running, Self::Stopping];

    /// Whether a task in this state has a live attempt, and so holds its resources.
    pub fn is_live(self) -> bool {
        Self::LIVE.contains(&self)
    }

    /// Whether a task in this state counts towards its owner's quota. One that waits for another must not, or it could
    /// keep that from being approved. A task with the reason EXCEEDS_CAPACITY does not count either.
    pub fn counts_towards_user_quota(self, reason: Reason) -> bool {
        (self == Self::Queued && !reason.waits_for_other_tasks() && reason != Reason::ExceedsCapacity) || self.is_live()
    }

    pub fn has_ended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Killed)
    }

    /// As people read it: `RUNNING`.
    pub fn as_str(self) -> &'static str {
        self.as_str_name().trim_start_matches("TASK_STATE_")
    }
}
