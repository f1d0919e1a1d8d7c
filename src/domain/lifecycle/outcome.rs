//! Decides from how its replicas ended whether an attempt (one try at running a task) has succeeded or failed, and
//! which failure is to blame.
//!
//! When one replica of a distributed job fails, its peers soon fail too. Whether the task spends a retry must depend on
//! the root cause, which is not always the failure that is observed first.
//!
//! For example, `worker-1` loses its node. Seconds later `worker-0` exits with code 1, but Kubernetes takes most of a
//! minute to report the node. The exit stops the attempt and spends a retry, but the failure stays provisional until
//! the outcome of every replica is known. When the lost node is reported, it replaces the exit as the cause, and the
//! retry is given back. `retry.rs` says what each cause costs.

use jiff::Timestamp;

use super::{
    Cause, FinalState, LifecycleState, NextState, RetryPolicy, TaskTransition,
    retry::{StopCategory, categorize_reason},
};
use crate::{
    domain::spec::replicas::EVALUATOR_ROLE,
    proto::{Reason, Task, TaskSpec},
};

/// The failure of one replica, as it was just observed.
pub(super) struct ReplicaFailure {
    pub cause: Cause,
    /// Whether the cluster announced the failure beforehand, as it does for a drain.
    pub is_announced_disruption: bool,
    pub exit_code: Option<i32>,
    pub replica: String,
    pub node: String,
    /// The best guess at when the program failed, which may be before it exited.
    pub failure_time: Option<Timestamp>,
    pub end_time: Option<Timestamp>,
}

impl ReplicaFailure {
    pub(super) fn is_program_failure(&self) -> bool {
        categorize_reason(self.cause.reason) == StopCategory::Program
    }

    /// A sort key by which the likeliest root cause is the smallest. A fault of the cluster comes before any program's
    /// failure, because a fault makes the other replicas' programs fail, and never the other way round.
    fn root_cause_order(&self) -> (bool, Option<Timestamp>) {
        (self.is_program_failure(), self.failure_time)
    }
}

impl Task {
    /// Whether the task's chief, which is its first replica, has succeeded in a framework where that completes the job.
    /// Other replicas may still run.
    pub fn has_chief_succeeded(&self) -> bool {
        self.spec.as_deref().is_some_and(TaskSpec::ends_with_its_chief)
            && self.latest_replicas().first().is_some_and(|chief| chief.reason() == Reason::Completed)
    }

    /// Whether a program's failure is stopping the task while the outcome of some replica is still unknown. That
    /// replica may turn out to have lost its node first.
    pub(super) fn is_failure_provisional(&self) -> bool {
        matches!(
            LifecycleState::from_task(self),
            LifecycleState::Stopping(NextState::Requeue | NextState::End(FinalState::Failed))
        ) && categorize_reason(self.reason()) == StopCategory::Program
            && self.latest_replicas().iter().any(|replica| !replica.is_outcome_known())
    }
}

impl TaskTransition<'_> {
    /// Stops the attempt if the newly observed `failures` end it, or if its work is complete.
    ///
    /// `was_provisional` is the value that `is_failure_provisional` had before the observations were recorded.
    pub(super) fn decide_outcome(
        &mut self,
        mut failures: Vec<ReplicaFailure>,
        was_provisional: bool,
        policy: RetryPolicy,
    ) {
        if was_provisional {
            // Only a fault of the cluster replaces the provisional failure. The server's own stop of a replica does
            // not, and neither does another program's failure.
            failures.retain(|failure| {
                failure.cause.reason != Reason::Stopped
                    && categorize_reason(failure.cause.reason) == StopCategory::Infrastructure
            });
        }

        match failures.into_iter().min_by_key(ReplicaFailure::root_cause_order) {
            Some(root_cause) if was_provisional => {
                self.withdraw_program_failure();
                self.stop_for_failure(root_cause, policy);
            }
            root_cause => self.stop_if_failed_or_complete(root_cause, policy),
        }
    }

    /// Stops the attempt for the failure of one of its replicas.
    fn stop_for_failure(&mut self, failure: ReplicaFailure, policy: RetryPolicy) {
        // A single replica that is kept alive had failed by itself before anything else could happen to it.
        if let Some((kept_failure, exit_code)) = self.task.kept_failure()
            && self.task.latest_replicas().len() == 1
            && !failure.is_program_failure()
        {
            return self.stop_attempt(&kept_failure, Some(exit_code), policy);
        }

        // A program that was told to stop did not choose its exit code.
        let exit_code = if failure.is_program_failure() { failure.exit_code } else { None };
        if let Some(attempt) = self.task.attempts.last_mut() {
            attempt.failed_replica = failure.replica;
            attempt.failed_node = failure.node;
            attempt.announced_disruption = failure.is_announced_disruption;
        }

        self.reset_faults_after_long_run(failure.end_time.unwrap_or(self.now), policy);
        self.stop_attempt(&failure.cause, exit_code, policy);
    }

    /// Stops a starting or running attempt for `failure`. If there is no failure and the work is complete, stops the
    /// attempt as a success.
    fn stop_if_failed_or_complete(&mut self, failure: Option<ReplicaFailure>, policy: RetryPolicy) {
        let state = LifecycleState::from_task(self.task);
        let replicas = self.task.latest_replicas();
        // Once another replica has failed, a chief that exits with code 0 may only have given up.
        let has_failed = state == LifecycleState::Stopping(NextState::Requeue)
            && !categorize_reason(self.task.reason()).is_planned();
        let is_complete = (self.task.has_chief_succeeded() && !has_failed)
            || replicas.iter().all(|replica| replica.reason() == Reason::Completed);
        let is_evaluator_running =
            replicas.iter().any(|replica| replica.role == EVALUATOR_ROLE && !replica.has_end_cause());

        match (state, failure) {
            (LifecycleState::Starting | LifecycleState::Running, Some(failure)) => {
                self.stop_for_failure(failure, policy)
            }
            // The evaluator, a TensorFlow role, may still be scoring the last checkpoint. A deadline bounds the wait.
            (LifecycleState::Starting | LifecycleState::Running, None) if is_complete && is_evaluator_running => {
                self.task.message = "The chief exited with code 0. Waiting for the evaluator to finish.".into();
            }
            // Work that finished before a pause or preemption reached it must not run again.
            (
                LifecycleState::Starting
                | LifecycleState::Running
                | LifecycleState::Stopping(NextState::Pause | NextState::Requeue),
                None,
            ) if is_complete => {
                self.stop_as_succeeded("Exited with code 0.");
            }
            _ => {}
        }
    }
}
