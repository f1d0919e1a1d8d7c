//! Describes why a task or a replica waits or has stopped. `retry.rs` decides whether a reason uses up one of the
//! task's retries.

use crate::{domain::excerpt, proto::Reason};

/// The length to which a cause's message is cut. A cluster's messages can be long, and a task's record must stay small.
const MAX_MESSAGE_CHARS: usize = 1500;

/// Why a task or a replica waits or has stopped: a typed reason for programs, and a message for people.
#[derive(Debug, Clone, PartialEq)]
pub struct Cause {
    pub reason: Reason,
    pub message: String,
}

impl Cause {
    pub fn new(reason: Reason, message: impl AsRef<str>) -> Self {
        Self { reason, message: excerpt(message.as_ref().trim(), MAX_MESSAGE_CHARS) }
    }

    /// The cause for a program that exited by itself. The message is worded to follow the replica's name.
    pub fn from_exit_code(code: i32) -> Self {
        match code {
            0 => Self::new(Reason::Completed, "exited with code 0"),
            137 => Self::new(
                Reason::Sigkill,
                "exited with code 137: it got SIGKILL for an unknown reason. Lack of memory is the usual cause",
            ),
            _ => Self::new(Reason::NonzeroExit, format!("exited with code {code}")),
        }
    }

    /// The cause for a replica whose `setup` script exited with `code`, which is not 0.
    pub fn from_setup_exit_code(code: i32) -> Self {
        Self::new(Reason::SetupFailed, format!("failed in set-up: its `setup` script exited with code {code}"))
    }
}

impl Reason {
    /// The reason's name as users see it, such as `NODE_LOST`.
    pub fn as_str(self) -> &'static str {
        self.as_str_name().trim_start_matches("REASON_")
    }

    /// Whether a queued task with this reason waits for other tasks, and so is not in the scheduler's queue yet.
    pub fn waits_for_other_tasks(self) -> bool {
        matches!(self, Self::AwaitingJob | Self::AwaitingDependency | Self::AwaitingSweep)
    }

    /// Whether a queued task with this reason is set aside: it cannot start until the cluster or the settings change,
    /// and so it blocks no task behind it in the queue.
    pub fn is_set_aside(self) -> bool {
        self.exceeds_capacity() || matches!(self, Self::Drained | Self::NotAllowed)
    }

    /// Whether a queued task with this reason waits for a change that the scheduler does not track: in what the owner
    /// is allowed, or in the namespace's ResourceQuota.
    pub fn waits_outside_scheduler(self) -> bool {
        self == Self::NotAllowed || self.waits_for_namespace_quota()
    }

    pub fn waits_for_namespace_quota(self) -> bool {
        matches!(self, Self::NamespaceQuota | Self::ExceedsNamespaceQuota)
    }

    /// Whether a queued task with this reason could not start even if nothing else ran.
    pub fn exceeds_capacity(self) -> bool {
        matches!(self, Self::ExceedsCapacity | Self::ExceedsNamespaceQuota)
    }
}

/// Ends `first` with a single full stop and appends `second`, which may be empty.
pub(super) fn join_sentences(first: &str, second: &str) -> String {
    format!("{}. {second}", first.trim_end_matches('.')).trim_end().to_owned()
}
