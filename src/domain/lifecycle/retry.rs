//! What follows an attempt that stops: the end, or another after a wait.

use std::time::Duration;

use jiff::Timestamp;

use super::{Blame, Cause, End, State, Step, Then, blame, sentences};
use crate::{domain::time, proto::Reason};

const MAX_BACKOFF: Duration = Duration::from_secs(300);
const MAX_WAIT_FOR_ROOM: Duration = Duration::from_secs(60);

#[derive(Debug, Clone, Copy)]
pub struct RetryRules {
    /// How many faults of the infrastructure a task outlives.
    pub max_faults: u16,
    /// The wait after the first failure. It doubles with each further one.
    pub backoff: Duration,
    /// After an attempt has run for this long, the count of faults starts again.
    pub fault_reset_after: Duration,
}

impl Step<'_> {
    /// Some obstacles pass after the deadline: an outage ends, and others leave room for all of a job's replicas.
    pub(super) fn blame(&self, reason: Reason) -> Blame {
        let attempt = self.task.attempts.last();
        if attempt.is_some_and(|attempt| attempt.announced_disruption) && blame(reason) == Blame::Infrastructure {
            return Blame::Scheduler;
        }
        let is_group = attempt.is_some_and(|attempt| attempt.replicas.len() > 1);
        let may_pass = reason == Reason::LauncherUnavailable || (is_group && reason == Reason::Unschedulable);
        if may_pass { Blame::Infrastructure } else { blame(reason) }
    }

    /// Stops the attempt for a cause that no replica has reported.
    pub(super) fn interrupt(&mut self, cause: &Cause, rules: RetryRules) {
        if self.task.has_chief_succeeded() {
            return self.succeed(&sentences("The chief exited with code 0", &cause.message));
        }
        self.forget_faults_after_a_long_run(self.now, rules);
        self.stop(cause, None, rules);
    }

    pub(super) fn succeed(&mut self, message: &str) {
        self.task.exit_code = Some(0);
        self.enter(State::Stopping(Then::End(End::Succeeded)), Reason::Completed, message.to_owned());
    }

    /// Resets the count of faults if the attempt ran for at least `fault_reset_after` before `end`. The count exists
    /// only to end tasks that make no progress.
    pub(super) fn forget_faults_after_a_long_run(&mut self, end: Timestamp, rules: RetryRules) {
        let start = time::from_proto(self.task.attempts.last().and_then(|attempt| attempt.start_time));
        if start.is_some_and(|start| time::until(end, start) >= rules.fault_reset_after) {
            self.task.faults = 0;
        }
    }

    /// Takes back what `stop` decided for a program's failure, which has turned out to follow from the cluster's.
    pub(super) fn withdraw_program_failure(&mut self) {
        if State::of(self.task) == State::Stopping(Then::Requeue) {
            self.task.retries -= 1;
        }
        self.task.attempts.last_mut().into_iter().for_each(|attempt| attempt.set_reason(Reason::Unspecified));
    }

    /// Decides what follows the attempt, and spends a retry or a fault on it.
    pub(super) fn stop(&mut self, cause: &Cause, exit_code: Option<i32>, rules: RetryRules) {
        let max_retries = self.task.spec.as_ref().map_or(0, |spec| spec.max_retries());
        let max_faults = i32::from(rules.max_faults);
        let failed = Then::End(End::Failed);
        let (then, outlook) = match self.blame(cause.reason) {
            Blame::Success => (Then::End(End::Succeeded), String::new()),
            Blame::Final => (failed, String::new()),
            Blame::Scheduler | Blame::Crowding => {
                (Then::Requeue, "It goes back to the queue, and keeps its retries.".into())
            }
            Blame::Program if self.task.retries < max_retries => {
                self.task.retries += 1;
                (Then::Requeue, format!("Retry {} of {max_retries} follows.", self.task.retries))
            }
            Blame::Program if max_retries == 0 => (failed, "See its log.".into()),
            Blame::Program => (failed, format!("No retry is left of {max_retries}. See its log.")),
            Blame::Infrastructure => {
                self.task.faults += 1;
                match self.task.faults {
                    faults if faults <= max_faults => (
                        Then::Requeue,
                        format!("It will run again, and keeps its retries (fault {faults} of {max_faults})."),
                    ),
                    faults => {
                        (failed, format!("That is fault {faults}, past the limit of {max_faults}; tell an admin."))
                    }
                }
            }
        };
        self.task.exit_code = exit_code;
        self.enter(State::Stopping(then), cause.reason, sentences(&cause.message, &outlook));
    }

    pub(super) fn release(&mut self, rules: RetryRules) {
        let Some(next) = State::of(self.task).released() else { return };
        if let Some(attempt) = self.task.attempts.last_mut() {
            attempt.end_time = Some(time::to_proto(self.now));
        }
        let reason = self.task.reason();
        if next == State::Queued && self.blame(reason) != Blame::Scheduler {
            let (most, failures) = match blame(reason) {
                Blame::Crowding => (MAX_WAIT_FOR_ROOM, self.task.attempt_number()),
                _ => (MAX_BACKOFF, self.task.retries + self.task.faults),
            };
            let wait = time::backoff(rules.backoff, most, failures.unsigned_abs());
            self.task.retry_time = Some(time::to_proto(time::after(self.now, wait)));
        }
        self.enter(next, reason, self.task.message.clone());
    }
}
