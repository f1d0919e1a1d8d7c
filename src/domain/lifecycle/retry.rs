//! Decides when a failure spends a retry, and whether a task runs again after its attempt stops.
//!
//! A user should pay only for the failures of their own program, but a task must not restart for ever on a broken
//! cluster either. So a task has two budgets. A failure of the program spends one of the spec's `max_retries`. A
//! failure of the infrastructure, called a fault, spends one of the server's `max_faults` instead.
//!
//! | Why the attempt stopped | What it spends | What follows |
//! |---|---|---|
//! | The program failed: a non-zero exit, out of memory | a retry | requeued after a backoff; FAILED if none is left |
//! | A fault: a lost node, an eviction | a fault | requeued after a backoff; FAILED if none is left |
//! | The job made no progress for its `stall_timeout` | one of the server's `max_stalls` | as after a fault |
//! | A preemption, or an announced disruption such as a drain | nothing | requeued at once |
//! | The attempt reached `max_run_time` | one of `max_requeues` | requeued at once; FAILED if none is left |
//! | The namespace's ResourceQuota is full | nothing | requeued after a backoff |
//! | Another attempt would end the same way: a missing image | nothing | FAILED |
//!
//! For example, a job with `max_retries: 1` loses its node, is preempted, and then exits with code 1 twice. The lost
//! node spends a fault, the preemption is free, the first exit spends the only retry, and the second exit fails the
//! job.
//!
//! Spending is undone in three cases. A retry is given back if the program turns out to have failed because another
//! replica lost its node. The count of faults is reset once an attempt has run for `fault_reset_after`, and the count
//! of stalls once an attempt has saved a later checkpoint.
//!
//! An attempt that ran for [`HEALTHY_RUN_TIME`] is retried without a backoff. A job with several replicas keeps its
//! nodes during a short backoff.
//!
//! [`categorize_reason`] sorts the reasons into the rows above, and `stop_attempt` spends the budgets.

use std::time::Duration;

use jiff::Timestamp;

use super::{Cause, FinalState, LifecycleState, NextState, TaskTransition, join_sentences};
use crate::{
    domain::base::time,
    proto::{Assignment, Attempt, Reason, Replica},
};

const MAX_BACKOFF: Duration = Duration::from_secs(300);
const MAX_NAMESPACE_QUOTA_BACKOFF: Duration = Duration::from_secs(60);
/// An attempt that fails after this long is not part of a loop of failures, so its retry needs no backoff.
const HEALTHY_RUN_TIME: Duration = Duration::from_secs(10 * 60);
/// The longest backoff during which a failed gang keeps its nodes, whose GPUs are idle meanwhile.
const MAX_BACKOFF_WITH_KEPT_NODES: Duration = Duration::from_secs(30);

/// The server's settings for retries. The limit for a program's own failures, `max_retries`, is in each task's spec.
#[derive(Debug, Clone, Copy)]
pub struct RetryPolicy {
    /// How many faults of the infrastructure a task survives. The next fault fails the task.
    pub max_faults: u16,
    /// How many stalls in a row a job survives.
    pub max_stalls: u16,
    /// The wait before the first retry. The wait doubles with each further failure or fault.
    pub initial_backoff: Duration,
    /// After an attempt has run for this long, the count of faults starts again.
    pub fault_reset_after: Duration,
}

/// The kinds of reason for which an attempt stops. The kind decides which budget is spent, and what follows.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum StopCategory {
    Success,
    /// The user's program failed. This spends one of the spec's `max_retries`.
    Program,
    /// The cluster had a fault. This spends one of the server's `max_faults`.
    Infrastructure,
    /// The job made no progress, which may be the fault of its program or of the cluster. This spends one of the
    /// server's `max_stalls`.
    Stall,
    /// The scheduler or the cluster wants the task off its nodes. This spends nothing.
    Scheduler,
    /// The attempt has reached its `max_run_time`. This spends one of the spec's `max_requeues`.
    TimeLimit,
    /// The namespace's ResourceQuota is full. This spends nothing, because other work may hold the quota for days.
    NamespaceQuota,
    /// Another attempt would end the same way, so the task fails.
    NotRetryable,
}

impl StopCategory {
    /// Whether the attempt was stopped although nothing had failed, so that the next attempt needs no backoff.
    pub(super) fn is_planned(self) -> bool {
        matches!(self, Self::Scheduler | Self::TimeLimit)
    }
}

/// Returns the category that a reason has by itself. `categorize_for_attempt` adds two exceptions.
///
/// A start obstacle is a problem that delays a replica's start and may yet pass, such as an image that cannot be
/// pulled. Its reason must never be `Infrastructure` here. A replica with such a reason counts as having ended (see
/// `Replica::has_end_cause`), and would keep the reason after the obstacle had passed.
pub(super) fn categorize_reason(reason: Reason) -> StopCategory {
    use Reason::*;
    match reason {
        Completed => StopCategory::Success,
        NonzeroExit | SetupFailed | OutOfMemory | Sigkill | StorageLimitExceeded => StopCategory::Program,
        Evicted | RejectedByNode | ReplicaLost | NodeLost | Stopped | PeerUnreachable | CheckpointsUnreadable => {
            StopCategory::Infrastructure
        }
        Stalled => StopCategory::Stall,
        Preempted | Misplaced => StopCategory::Scheduler,
        NamespaceQuota => StopCategory::NamespaceQuota,
        RunTimeExceeded => StopCategory::TimeLimit,
        CommandNotStarted | ImageUnavailable | Unschedulable | VolumeProblem | StartDeadline | ApiRefused
        | LauncherUnavailable | Internal | Unreadable => StopCategory::NotRetryable,
        // These reasons describe a wait or a deliberate stop, and not the failure of an attempt.
        Unspecified
        | AwaitingApproval
        | AwaitingCapacity
        | ExceedsCapacity
        | Drained
        | NotAllowed
        | Paused
        | Killed
        | Idle
        | GpusIdle
        | AwaitingJob
        | AwaitingDependency
        | AwaitingSweep
        | DependencyFailed
        | MakingRoom
        | Reserved
        | Restored
        | StoppedEarly
        | KeptAfterFailure
        | ExceedsNamespaceQuota => StopCategory::NotRetryable,
    }
}

impl Reason {
    /// Whether an attempt that stops for this reason has failed in a way that another attempt may not.
    pub fn is_retryable_failure(self) -> bool {
        matches!(categorize_reason(self), StopCategory::Program | StopCategory::Infrastructure)
    }
}

impl Attempt {
    /// The attempt's GPU type, and the node that each replica runs on or, until that is known, was assigned to.
    pub fn actual_assignment(&self) -> Assignment {
        let node_of =
            |replica: &Replica| if replica.node.is_empty() { &replica.assigned_node } else { &replica.node }.clone();
        Assignment {
            gpu_type: self.gpu_type.clone(),
            nodes: self.replicas.iter().map(node_of).collect(),
            domains: None,
        }
    }

    /// Whether this attempt is forgotten once the task gets another. However often a ResourceQuota refuses a task, only
    /// its first and its latest such attempt are kept, so that the task's record does not grow.
    pub fn is_superseded_by_next_attempt(&self) -> bool {
        self.reason() == Reason::NamespaceQuota && self.start_time.is_none() && self.number > 1
    }
}

impl TaskTransition<'_> {
    /// Returns the category of `reason` for the latest attempt, which differs from [`categorize_reason`] in two cases.
    fn categorize_for_attempt(&self, reason: Reason) -> StopCategory {
        let attempt = self.task.attempts.last();
        let category = categorize_reason(reason);

        // A disruption that the cluster announced, such as a drain, spends nothing, like a preemption.
        let was_announced = attempt.is_some_and(|attempt| attempt.announced_disruption);
        if was_announced && category == StopCategory::Infrastructure {
            return StopCategory::Scheduler;
        }

        // Two start obstacles may still pass after the start deadline, and so count as faults. An unavailable launcher
        // may come back, and other tasks may free enough room for a gang, whose replicas must all start together.
        let is_gang = attempt.is_some_and(|attempt| attempt.replicas.len() > 1);
        let may_pass = reason == Reason::LauncherUnavailable || (is_gang && reason == Reason::Unschedulable);
        if may_pass { StopCategory::Infrastructure } else { category }
    }

    /// Stops the attempt for a cause that no replica has reported, such as a deadline or a preemption. A job that is
    /// complete because its chief (its first replica) has succeeded ends as a success anyway. A job that
    /// `keep_on_failure` keeps alive ends with its program's failure.
    pub(super) fn interrupt_attempt(&mut self, cause: &Cause, policy: RetryPolicy) {
        if self.task.has_chief_succeeded() {
            return self.stop_as_succeeded(&join_sentences("The chief exited with code 0", &cause.message));
        }
        if let Some((failure, exit_code)) = self.task.kept_failure() {
            return self.stop_attempt(&failure, Some(exit_code), policy);
        }
        self.reset_faults_after_long_run(self.now, policy);
        self.stop_attempt(cause, None, policy);
    }

    /// Makes the task STOPPING, on its way to SUCCEEDED.
    pub(super) fn stop_as_succeeded(&mut self, message: &str) {
        self.task.exit_code = Some(0);
        self.enter_state(
            LifecycleState::Stopping(NextState::End(FinalState::Succeeded)),
            Reason::Completed,
            message.to_owned(),
        );
    }

    /// Resets the count of faults if the attempt ran for at least `fault_reset_after` before `end`. The count exists
    /// only to end tasks that make no progress.
    pub(super) fn reset_faults_after_long_run(&mut self, end: Timestamp, policy: RetryPolicy) {
        let start = time::from_proto(self.task.attempts.last().and_then(|attempt| attempt.start_time));
        if start.is_some_and(|start| time::duration_until(end, start) >= policy.fault_reset_after) {
            self.task.faults = 0;
        }
    }

    /// Gives back the retry that `stop_attempt` spent on a program's failure, because a fault of the cluster has turned
    /// out to be the real cause. Also clears the attempt's reason, so that the fault can replace it.
    pub(super) fn withdraw_program_failure(&mut self) {
        if LifecycleState::from_task(self.task) == LifecycleState::Stopping(NextState::Requeue) {
            self.task.retries -= 1;
        }
        if let Some(attempt) = self.task.attempts.last_mut() {
            attempt.set_reason(Reason::Unspecified);
        }
    }

    /// Makes the task STOPPING, decides whether it will run again, and spends a retry or a fault if `cause` costs one.
    pub(super) fn stop_attempt(&mut self, cause: &Cause, exit_code: Option<i32>, policy: RetryPolicy) {
        let max_retries = self.task.spec.as_ref().map_or(0, |spec| spec.max_retries());
        let max_requeues = self.task.spec.as_ref().map_or(0, |spec| spec.max_requeues());
        let max_faults = i32::from(policy.max_faults);
        let failed = NextState::End(FinalState::Failed);

        let (next, explanation) = match self.categorize_for_attempt(cause.reason) {
            StopCategory::Success => (NextState::End(FinalState::Succeeded), String::new()),
            StopCategory::NotRetryable => (failed, String::new()),
            StopCategory::Scheduler | StopCategory::NamespaceQuota => {
                (NextState::Requeue, "The task goes back to the queue, and keeps its retries.".into())
            }
            StopCategory::TimeLimit if self.task.requeues < max_requeues => {
                self.task.requeues += 1;
                (NextState::Requeue, format!("Requeue {} of {max_requeues} follows.", self.task.requeues))
            }
            StopCategory::TimeLimit if max_requeues == 0 => {
                (failed, "To give the task more time, submit it again with a larger max_run_time.".into())
            }
            StopCategory::TimeLimit => (failed, format!("The task has used up its max_requeues of {max_requeues}.")),
            StopCategory::Program if self.task.retries < max_retries => {
                self.task.retries += 1;
                (NextState::Requeue, format!("Retry {} of {max_retries} follows.", self.task.retries))
            }
            StopCategory::Program if max_retries == 0 => (failed, "See its log.".into()),
            StopCategory::Program => (failed, format!("No retry is left of {max_retries}. See its log.")),
            StopCategory::Stall => {
                self.task.stalls += 1;
                let stalls = self.task.stalls;
                let max_stalls = policy.max_stalls;
                if stalls <= max_stalls.into() {
                    let explanation = format!("The job will run again (stall {stalls} of {max_stalls}).");
                    (NextState::Requeue, explanation)
                } else {
                    (
                        failed,
                        format!("That is stall {stalls} without a later checkpoint, past the limit of {max_stalls}."),
                    )
                }
            }
            StopCategory::Infrastructure => {
                self.task.faults += 1;
                let faults = self.task.faults;
                if faults <= max_faults {
                    let explanation =
                        format!("The task will run again, and keeps its retries (fault {faults} of {max_faults}).");
                    (NextState::Requeue, explanation)
                } else {
                    (failed, format!("That is cluster fault {faults}, past the limit of {max_faults}; tell an admin."))
                }
            }
        };

        self.task.exit_code = exit_code;
        self.enter_state(LifecycleState::Stopping(next), cause.reason, join_sentences(&cause.message, &explanation));
        if next == NextState::Requeue {
            self.keep_nodes_for_retry(policy);
        }
    }

    /// How long a task that is requeued waits before its next attempt, or `None` if nothing has failed.
    fn retry_backoff(&self, policy: RetryPolicy) -> Option<Duration> {
        let (max_backoff, failures) = match self.categorize_for_attempt(self.task.reason()) {
            category if category.is_planned() => return None,
            // A full ResourceQuota spends neither budget, so its backoff grows with the number of attempts.
            StopCategory::NamespaceQuota => (MAX_NAMESPACE_QUOTA_BACKOFF, self.task.attempt_number()),
            _ => (MAX_BACKOFF, self.task.retries + self.task.faults + self.task.stalls),
        };
        let start = time::from_proto(self.task.attempts.last().and_then(|attempt| attempt.start_time));
        if start.is_some_and(|start| time::duration_until(self.now, start) >= HEALTHY_RUN_TIME) {
            return Some(Duration::ZERO);
        }
        Some(time::backoff(policy.initial_backoff, max_backoff, failures.unsigned_abs()))
    }

    /// Records that the task keeps its nodes, if it is a gang that had started and will be retried soon.
    fn keep_nodes_for_retry(&mut self, policy: RetryPolicy) {
        let is_retried_soon = self.retry_backoff(policy).is_some_and(|backoff| backoff <= MAX_BACKOFF_WITH_KEPT_NODES);
        let attempt = self.task.attempts.last().filter(|attempt| attempt.replicas.len() > 1);
        let started_gang = attempt.filter(|attempt| attempt.start_time.is_some());
        self.task.assignment = started_gang.filter(|_| is_retried_soon).map(Attempt::actual_assignment);
    }

    /// Ends a stopping attempt whose replicas are gone, and moves the task to the state that was decided at the stop. A
    /// requeued task gets its backoff here.
    pub(super) fn release_attempt(&mut self, checkpoint_time: Option<Timestamp>, policy: RetryPolicy) {
        let Some(next) = LifecycleState::from_task(self.task).after_release() else { return };
        self.count_lost_work(checkpoint_time);
        if checkpoint_time.is_some() && self.task.reason() != Reason::Stalled {
            self.task.stalls = 0;
        }
        if let Some(attempt) = self.task.attempts.last_mut() {
            attempt.end_time = Some(time::to_proto(self.now));
        }

        if let Some(backoff) = self.retry_backoff(policy).filter(|_| next == LifecycleState::Queued) {
            // The time that started replicas take to stop is part of the backoff.
            let started_attempt = self.task.attempts.last().filter(|attempt| attempt.start_time.is_some());
            let stop_time = time::from_proto(started_attempt.and_then(|attempt| attempt.stop_time));
            let backoff_end = time::saturating_add(stop_time.unwrap_or(self.now), backoff);
            self.task.retry_time = Some(time::to_proto(backoff_end.max(self.now)));
        }
        let kept_nodes = self.task.assignment.take();
        self.enter_state(next, self.task.reason(), self.task.message.clone());
        self.task.assignment = kept_nodes;
    }
}
