//! Lists everything that can happen to a task, as the input of the state machine in `lifecycle::apply`.

use jiff::Timestamp;

use super::{Cause, MonitorFinding, ReplicaObservation};
use crate::{
    domain::{
        base::id::TaskId,
        health::stall_report::StallReport,
        spec::{dependency::DependencyOutcome, ports::PortChange, update::SpecUpdate},
    },
    proto::{Assignment, Attempt, Task},
};

/// Whether a task may join the scheduler's queue, given its owner's per-user GPU quota.
#[derive(Debug, Clone, PartialEq)]
pub enum Approval {
    Given,
    /// The task must wait as UNAPPROVED. The message tells the owner why, and gives their use and their quota.
    Needed(String),
}

/// Something that happens to a task. A field `by` names the user who asked for the change.
///
/// A change with an `attempt` number does nothing unless that attempt is live, which means starting, running or
/// stopping. So a late report is harmless. A change that carries an [`Approval`] applies it when the task joins the
/// scheduler's queue.
#[derive(Debug, Clone)]
pub enum TaskChange {
    /// Lets an UNAPPROVED task join the queue. `by` is the admin, or `None` if the owner's use of GPUs has dropped.
    Approve {
        by: Option<String>,
    },
    Pause {
        by: String,
    },
    /// Queues a PAUSED task again.
    Resume(Approval),
    /// Lets a job go on to the scheduler's queue, because its sweep (the set of jobs that it was submitted with) now
    /// runs fewer than `max_parallel` jobs.
    TakeSweepTurn(Approval),
    Kill {
        by: String,
    },
    SetPriority {
        priority: i32,
        by: String,
    },
    UpdateSpec {
        update: Box<SpecUpdate>,
        by: String,
    },
    /// Ends a trial that has lost a comparison with the other trials of its search.
    StopEarly {
        message: String,
    },
    /// Says why a queued task waits. `None` restores the usual reason, AWAITING_CAPACITY, for a task that was found
    /// unable to start or that waited for a preemption.
    SetWaitReason(Option<Cause>),
    /// Returns a task that no longer exceeds the capacity to the queue, or to waiting for approval.
    FitsCapacityAgain(Approval),
    /// Records that `victim_count` tasks are being preempted for this queued task, which will start at `assignment`.
    AwaitPreemption {
        assignment: Assignment,
        victim_count: usize,
    },
    /// Fails a queued task that cannot be launched.
    Reject(Cause),
    /// Makes the task STARTING, and stores `attempt` as the attempt to launch. Each of the `warnings` becomes an event.
    Admit {
        attempt: Box<Attempt>,
        warnings: Vec<String>,
    },
    /// Reports what the launcher has observed. Each observation comes with its replica's position in the attempt.
    Observe {
        attempt: i32,
        observations: Vec<(usize, ReplicaObservation)>,
    },
    /// Stops an attempt because a deadline has passed or the task is preempted.
    Interrupt {
        attempt: i32,
        cause: Cause,
    },
    /// Stops a running attempt that has made no progress for its `stall_timeout`. `has_later_checkpoint` says whether
    /// the attempt has reported a checkpoint of a later step than the step that it started from.
    Stall {
        attempt: i32,
        report: Box<StallReport>,
        has_later_checkpoint: bool,
    },
    /// Reports a probe's result, idleness or the owner's loss of access, for an attempt that is RUNNING.
    RecordFinding {
        attempt: i32,
        finding: MonitorFinding,
    },
    /// Tells the TensorBoard that was created for a job's `log_dir` about that job's present state.
    FollowJob(Box<Task>),
    /// Adds or removes an endpoint of a task that has not ended.
    ChangePort(PortChange),
    /// Reports the outcome of a job or a sweep in the spec's `after`. `approval` applies if the task has no other
    /// dependency left to wait for.
    ResolveDependency {
        dependency: TaskId,
        outcome: DependencyOutcome,
        approval: Approval,
    },
    /// Records the checkpoint that a starting attempt resumes from. `checkpoint` is empty if there is none.
    SetStartCheckpoint {
        attempt: i32,
        checkpoint: String,
        warning: Option<String>,
    },
    /// Adds warnings about a replica, even if it has exited. Each distinct warning is reported once, up to
    /// `MAX_WARNINGS_PER_REPLICA`.
    AddReplicaWarnings {
        attempt: i32,
        replica: String,
        warnings: Vec<String>,
    },
    /// Reports that a replica's program has failed, and that `keep_on_failure` keeps the replica alive.
    KeepFailedReplica {
        attempt: i32,
        replica: String,
        exit_code: i32,
    },
    /// Pauses a task from a restored backup, since it may have run after that backup was made.
    PauseAfterRestore,
    /// Gives a task that is paused after a restore an attempt that began after the backup, and whose replicas exist.
    AdoptAttempt(Box<Attempt>),
    /// Reports that nothing of a stopping attempt is left, so the task frees its resources and enters its next state.
    /// `checkpoint_time` is when the attempt last reported a checkpoint.
    ReleaseAttempt {
        attempt: i32,
        checkpoint_time: Option<Timestamp>,
    },
}
