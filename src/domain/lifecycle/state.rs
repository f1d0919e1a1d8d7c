//! The states of a task, and where each request leads from each of them.

use crate::proto::{Reason, Task, TaskState};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum State {
    Unapproved,
    Queued,
    Starting,
    Running,
    Stopping(Then),
    Paused,
    Ended(End),
}

/// What follows once nothing of the attempt is left.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Then {
    Requeue,
    Pause,
    End(End),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum End {
    Succeeded,
    Failed,
    Killed,
}

use State::*;

impl State {
    pub fn of(task: &Task) -> Self {
        Self::from_proto(task.state(), task.next_state())
    }

    pub fn from_proto(state: TaskState, next: TaskState) -> Self {
        match state {
            TaskState::Unapproved => Unapproved,
            TaskState::Queued => Queued,
            TaskState::Starting => Starting,
            TaskState::Running => Running,
            TaskState::Stopping => Stopping(match Self::from_proto(next, TaskState::Unspecified) {
                Paused => Then::Pause,
                Ended(end) => Then::End(end),
                _ => Then::Requeue,
            }),
            TaskState::Paused => Paused,
            TaskState::Succeeded => Ended(End::Succeeded),
            TaskState::Failed | TaskState::Unspecified => Ended(End::Failed),
            TaskState::Killed => Ended(End::Killed),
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
            Ended(End::Succeeded) => TaskState::Succeeded,
            Ended(End::Failed) => TaskState::Failed,
            Ended(End::Killed) => TaskState::Killed,
        }
    }

    /// The state once nothing runs any more, if that is all the task waits for.
    pub fn released(self) -> Option<Self> {
        match self {
            Stopping(Then::Requeue) => Some(Queued),
            Stopping(Then::Pause) => Some(Paused),
            Stopping(Then::End(end)) => Some(Ended(end)),
            _ => None,
        }
    }

    /// Quota stays held while pods exist, so only a task that launched nothing skips `Stopping`.
    pub fn paused(self) -> Option<Self> {
        match self {
            Unapproved | Queued => Some(Paused),
            Starting | Running | Stopping(Then::Requeue) => Some(Stopping(Then::Pause)),
            Paused | Stopping(Then::Pause | Then::End(_)) | Ended(_) => None,
        }
    }

    /// An outcome that is already decided stands.
    pub fn killed(self) -> Self {
        match self {
            Unapproved | Queued | Paused => Ended(End::Killed),
            Starting | Running | Stopping(Then::Requeue | Then::Pause) => Stopping(Then::End(End::Killed)),
            Stopping(Then::End(_)) | Ended(_) => self,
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
    pub fn is_charged(self, reason: Reason) -> bool {
        (self == Self::Queued && !reason.awaits_others() && reason != Reason::ExceedsCapacity) || self.is_live()
    }

    pub fn has_ended(self) -> bool {
        matches!(self, Self::Succeeded | Self::Failed | Self::Killed)
    }

    /// As people read it: `RUNNING`.
    pub fn word(self) -> &'static str {
        self.as_str_name().trim_start_matches("TASK_STATE_")
    }
}
