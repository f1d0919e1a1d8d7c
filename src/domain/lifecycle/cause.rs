//! Why something stopped, and who pays for it.

use crate::{domain::excerpt, proto::Reason};

/// Clusters can say a great deal; this keeps a task's record small.
const MAX_MESSAGE_CHARS: usize = 1500;

#[derive(Debug, Clone, PartialEq)]
pub struct Cause {
    pub reason: Reason,
    pub message: String,
}

impl Cause {
    pub fn new(reason: Reason, message: impl AsRef<str>) -> Self {
        Self { reason, message: excerpt(message.as_ref().trim(), MAX_MESSAGE_CHARS) }
    }

    /// What a replica's own exit means, worded to follow its name.
    pub fn from_exit_code(code: i32) -> Self {
        match code {
            0 => Self::new(Reason::Completed, "exited with code 0"),
            137 => Self::new(
                Reason::Sigkill,
                "exited with code 137: it got SIGKILL, and nothing says why. Lack of memory is the usual cause",
            ),
            _ => Self::new(Reason::NonzeroExit, format!("exited with code {code}")),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum StopCategory {
    Success,
    /// Spends `max_retries`.
    Program,
    /// Spends the budget for faults.
    Infrastructure,
    /// Spends nothing: the scheduler or the cluster has asked for the room.
    Scheduler,
    /// Spends nothing either: other work may hold the room for days.
    NamespaceQuota,
    /// Another attempt would end the same way.
    NotRetryable,
}

/// No obstacle may be the infrastructure's here, since a replica keeps such a reason as its verdict.
pub(super) fn categorize_reason(reason: Reason) -> StopCategory {
    use Reason::*;
    match reason {
        Completed => StopCategory::Success,
        NonzeroExit | OutOfMemory | Sigkill | StorageLimitExceeded => StopCategory::Program,
        Evicted | RejectedByNode | ReplicaLost | NodeLost | Stopped | PeerUnreachable | CheckpointsUnreadable => {
            StopCategory::Infrastructure
        }
        Preempted | Misplaced => StopCategory::Scheduler,
        NamespaceQuota => StopCategory::NamespaceQuota,
        CommandNotStarted | RunTimeExceeded | ImageUnavailable | Unschedulable | VolumeProblem | StartDeadline
        | ApiRefused | LauncherUnavailable | Internal | Unreadable => StopCategory::NotRetryable,
        Unspecified | AwaitingApproval | AwaitingCapacity | ExceedsCapacity | Drained | NotAllowed | Paused
        | Killed | Idle | AwaitingJob | AwaitingDependency | AwaitingSweep | DependencyFailed | MakingRoom
        | Reserved | Restored => StopCategory::NotRetryable,
    }
}

impl Reason {
    /// Whether a queued task with this reason waits for other tasks, and so is not yet in any line.
    pub fn waits_for_other_tasks(self) -> bool {
        matches!(self, Self::AwaitingJob | Self::AwaitingDependency | Self::AwaitingSweep)
    }

    /// Whether a queued task with this reason is out of the line, and so holds up nobody.
    pub fn is_set_aside(self) -> bool {
        matches!(self, Self::ExceedsCapacity | Self::Drained | Self::NotAllowed)
    }

    /// Whether a queued task with this reason waits for a change that the scheduler knows nothing of.
    pub fn waits_outside_scheduler(self) -> bool {
        matches!(self, Self::NotAllowed | Self::NamespaceQuota)
    }
}

/// Joins a phrase and what follows it into sentences.
pub(super) fn join_sentences(first: &str, second: &str) -> String {
    format!("{}. {second}", first.trim_end_matches('.')).trim_end().to_owned()
}
