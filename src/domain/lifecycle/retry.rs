//! What follows an attempt that stops: the end, or another after a wait.

use std::time::Duration;

use jiff::Timestamp;

use super::{
    Cause, FinalState, LifecycleState, NextState, StopCategory, TaskTransition, categorize_reason, join_sentences,
};
use crate::{domain::base::time, proto::Reason};

const MAX_BACKOFF: Duration = Duration::from_secs(300);
const MAX_NAMESPACE_QUOTA_BACKOFF: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy)]
pub struct RetryPolicy {
    /// How many faults of the infrastructure a task outlives.
    pub max_faults: u16,
    /// The wait after the first failure. It doubles with each further one.
    pub initial_backoff: Duration,
    /// After an attempt has run for this long, the count of faults starts again.
    pub fault_reset_after: Duration,
}

impl TaskTransition<'_> {
    /// Some obstacles pass after the deadline: an outage ends, and others leave room for all of a job's replicas.
    pub(super) fn categorize_for_attempt(&self, reason: Reason) -> StopCategory {
        let attempt = self.task.attempts.last();
        if attempt.is_some_and(|attempt| attempt.announced_disruption)
            && categorize_reason(reason) == StopCategory::Infrastructure
        {
            return StopCategory::Scheduler;
        }
        let is_group = attempt.is_some_and(|attempt| attempt.replicas.len() > 1);
        let may_pass = reason == Reason::LauncherUnavailable || (is_group && reason == Reason::Unschedulable);
        if may_pass { StopCategory::Infrastructure } else { categorize_reason(reason) }
    }

    /// Stops the attempt for a cause that no replica has reported.
    pub(super) fn interrupt_attempt(&mut self, cause: &Cause, rules: RetryPolicy) {
        if self.task.has_chief_succeeded() {
            return self.stop_as_succeeded(&join_sentences("The chief exited with code 0", &cause.message));
        }
        self.reset_faults_after_long_run(self.now, rules);
        self.stop_attempt(cause, None, rules);
    }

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
    pub(super) fn reset_faults_after_long_run(&mut self, end: Timestamp, rules: RetryPolicy) {
        let start = time::from_proto(self.task.attempts.last().and_then(|attempt| attempt.start_time));
        if start.is_some_and(|start| time::duration_until(end, start) >= rules.fault_reset_after) {
            self.task.faults = 0;
        }
    }

    /// Takes back what `stop` decided for a program's failure, which has turned out to follow from the cluster's.
    pub(super) fn withdraw_program_failure(&mut self) {
        if LifecycleState::from_task(self.task) == LifecycleState::Stopping(NextState::Requeue) {
            self.task.retries -= 1;
        }
        self.task.attempts.last_mut().into_iter().for_each(|attempt| attempt.set_reason(Reason::Unspecified));
    }

    /// Decides what follows the attempt, and spends a retry or a fault on it.
    pub(super) fn stop_attempt(&mut self, cause: &Cause, exit_code: Option<i32>, rules: RetryPolicy) {
        let max_retries = self.task.spec.as_ref().map_or(0, |spec| spec.max_retries());
        let max_faults = i32::from(rules.max_faults);
        let failed = NextState::End(FinalState::Failed);
        let (then, outlook) = match self.categorize_for_attempt(cause.reason) {
            StopCategory::Success => (NextState::End(FinalState::Succeeded), String::new()),
            StopCategory::NotRetryable => (failed, String::new()),
            StopCategory::Scheduler | StopCategory::NamespaceQuota => {
                (NextState::Requeue, "It goes back to the queue, and keeps its retries.".into())
            }
            StopCategory::Program if self.task.retries < max_retries => {
                self.task.retries += 1;
                (NextState::Requeue, format!("Retry {} of {max_retries} follows.", self.task.retries))
            }
            StopCategory::Program if max_retries == 0 => (failed, "See its log.".into()),
            StopCategory::Program => (failed, format!("No retry is left of {max_retries}. See its log.")),
            StopCategory::Infrastructure => {
                self.task.faults += 1;
                match self.task.faults {
                    faults if faults <= max_faults => (
                        NextState::Requeue,
                        format!("It will run again, and keeps its retries (fault {faults} of {max_faults})."),
                    ),
                    faults => {
                        (failed, format!("That is fault {faults}, past the limit of {max_faults}; tell an admin."))
                    }
                }
            }
        };
        self.task.exit_code = exit_code;
        self.enter_state(LifecycleState::Stopping(then), cause.reason, join_sentences(&cause.message, &outlook));
    }

    pub(super) fn release_attempt(&mut self, rules: RetryPolicy) {
        let Some(next) = LifecycleState::from_task(self.task).after_release() else { return };
        if let Some(attempt) = self.task.attempts.last_mut() {
            attempt.end_time = Some(time::to_proto(self.now));
        }
        let reason = self.task.reason();
        if next == LifecycleState::Queued && self.categorize_for_attempt(reason) != StopCategory::Scheduler {
            let (most, failures) = match categorize_reason(reason) {
                StopCategory::NamespaceQuota => (MAX_NAMESPACE_QUOTA_BACKOFF, self.task.attempt_number()),
                _ => (MAX_BACKOFF, self.task.retries + self.task.faults),
            };
            let wait = time::backoff(rules.initial_backoff, most, failures.unsigned_abs());
            self.task.retry_time = Some(time::to_proto(time::saturating_add(self.now, wait)));
        }
        self.enter_state(next, reason, self.task.message.clone());
    }
}
