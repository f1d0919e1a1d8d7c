//! All that can happen to a task.

use super::{Cause, MonitorFinding, ReplicaObservation};
use crate::{
    domain::{base::id::TaskId, spec::dependency::DependencyOutcome},
    proto::{Assignment, Attempt, Port, Reason, Task},
};

#[derive(Debug, Clone, PartialEq)]
pub enum Approval {
    Given,
    /// Says why, with the numbers.
    Needed(String),
}

/// A change that names an attempt does nothing unless that attempt is live, so late news is harmless.
#[derive(Debug, Clone)]
pub enum TaskChange {
    /// By an admin, or with `None` because its owner's use has dropped.
    Approve {
        by: Option<String>,
    },
    Pause {
        by: String,
    },
    Resume(Approval),
    /// Its sweep has room for it.
    TakeSweepTurn(Approval),
    Kill {
        by: String,
    },
    SetPriority {
        priority: i32,
        by: String,
    },
    /// Says why a queued task waits; `None` is the usual reason.
    SetWaitReason(Option<Cause>),
    /// Returns a task that no longer exceeds the capacity to the queue, or to waiting for approval.
    FitsCapacityAgain(Approval),
    /// So many tasks are evicted for a queued one, which is to start there.
    AwaitPreemption {
        assignment: Assignment,
        victim_count: usize,
    },
    /// Fails a queued task that cannot be launched.
    Reject(Cause),
    /// Stores the intent to launch `attempt`. `notes` become warnings.
    Admit {
        attempt: Box<Attempt>,
        warnings: Vec<String>,
    },
    /// What the launcher saw, by the replica's position in the attempt.
    Observe {
        attempt: i32,
        observations: Vec<(usize, ReplicaObservation)>,
    },
    /// Stops an attempt: a deadline passed, or it is preempted.
    Interrupt {
        attempt: i32,
        cause: Cause,
    },
    /// About an attempt that is RUNNING.
    RecordFinding {
        attempt: i32,
        finding: MonitorFinding,
    },
    /// For a job's own TensorBoard: that job as it is now.
    FollowJob(Box<Task>),
    AddPort(Port),
    /// What has become of a job or a sweep in `after`. The approval is for when that was the last.
    ResolveDependency {
        dependency: TaskId,
        outcome: DependencyOutcome,
        approval: Approval,
    },
    /// The checkpoint that a starting attempt goes on from; empty for none.
    SetStartCheckpoint {
        attempt: i32,
        checkpoint: String,
        warning: Option<String>,
    },
    /// About a replica, also one that has exited. Each is told once, and only the first few are.
    AddReplicaWarnings {
        attempt: i32,
        replica: String,
        warnings: Vec<String>,
    },
    /// Pauses a task from a restored backup, since it may have run after that backup was made.
    PauseAfterRestore,
    /// Gives a task that is paused after a restore the later attempt whose replicas exist.
    AdoptAttempt(Box<Attempt>),
    /// Nothing of a stopping attempt is left.
    ReleaseAttempt {
        attempt: i32,
    },
}

impl TaskChange {
    /// Whether this change may make an EXCEEDS_CAPACITY task count towards its owner's quota again.
    pub fn may_need_approval_again(&self) -> bool {
        match self {
            Self::SetWaitReason(cause) => cause.as_ref().is_none_or(|cause| cause.reason != Reason::ExceedsCapacity),
            Self::Admit { .. } => true,
            _ => false,
        }
    }
}
