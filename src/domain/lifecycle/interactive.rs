//! What only notebooks, shells and TensorBoards go through: probes, idleness, and waiting for a job.

use std::time::Duration;

use jiff::Timestamp;

use super::{Approval, Cause, LifecycleState, RetryPolicy, TaskTransition};
use crate::{
    domain::base::{time, time::format_duration},
    proto::{EventType, Reason, Task, TaskKind, TaskState},
};

/// What the one who looks after a running task has found.
#[derive(Debug, Clone, PartialEq)]
pub enum MonitorFinding {
    ProbeSucceeded,
    /// Says how the probe failed.
    ProbeFailed(String),
    /// Unused for so long, and to be stopped at that time.
    IdleWarning(Duration, Timestamp),
    UsedAgain,
    IdleTimeoutExpired(Duration),
    /// Its owner is disabled, or no longer a user of its virtual cluster. The text says which.
    OwnerLostAccess(String),
}

impl Task {
    /// Whether it is a job whose own TensorBoard may have to follow its next change.
    pub fn may_affect_own_tensorboard(&self) -> bool {
        let may_start = self.state() == TaskState::Starting || (self.start_time.is_none() && !self.state().has_ended());
        may_start && !self.tensorboard_id.is_empty()
    }
}

impl TaskTransition<'_> {
    pub(super) fn become_ready(&mut self) {
        let now = time::to_proto(self.now);
        self.task.attempts.last_mut().into_iter().for_each(|attempt| _ = attempt.ready_time.get_or_insert(now));
        (self.task.ready, self.task.message) = (true, "Running.".into());
        self.emit_event(EventType::Readiness, Reason::Unspecified, "Ready.".into());
    }

    pub(super) fn record_finding(&mut self, finding: MonitorFinding) {
        let pauses = self.task.kind() == TaskKind::Notebook;
        match finding {
            MonitorFinding::ProbeSucceeded if !self.task.ready => self.become_ready(),
            MonitorFinding::ProbeFailed(why) if self.task.ready => {
                (self.task.ready, self.task.message) = (false, format!("It has stopped answering: {why}."));
                self.emit_event(EventType::Readiness, Reason::Unspecified, self.task.message.clone());
            }
            MonitorFinding::ProbeSucceeded | MonitorFinding::ProbeFailed(_) => {}
            MonitorFinding::IdleWarning(unused, stop) => {
                self.task.idle_stop_time = Some(time::to_proto(stop));
                let [unused, left] = [unused, time::duration_until(stop, self.now)]
                    .map(|time| format_duration(Duration::from_secs(time.as_secs_f64().round() as u64)));
                let fate = if pauses { "paused" } else { "stopped" };
                let message =
                    format!("Nobody has used it for {unused}. It will be {fate} in {left} unless someone does.");
                self.emit_event(EventType::Warning, Reason::Idle, message);
            }
            MonitorFinding::UsedAgain => self.task.idle_stop_time = None,
            MonitorFinding::IdleTimeoutExpired(timeout) => {
                self.pause_or_kill(Reason::Idle, &format!("nobody used it for {}", format_duration(timeout)));
            }
            MonitorFinding::OwnerLostAccess(why) => self.pause_or_kill(Reason::NotAllowed, &why),
        }
    }

    /// Pauses a running notebook, whose files are worth coming back to, and kills a shell or a TensorBoard.
    fn pause_or_kill(&mut self, reason: Reason, why: &str) {
        match LifecycleState::Running.after_pause().filter(|_| self.task.kind() == TaskKind::Notebook) {
            Some(next) => self.enter_state(next, reason, format!("Paused, since {why}. Resume it to go on.")),
            None => self.enter_state(LifecycleState::Running.after_kill(), reason, format!("Stopped, since {why}.")),
        }
    }

    /// For a job's own TensorBoard. It starts when that `job` has run, and moves when that has run on another node.
    pub(super) fn follow_job(&mut self, job: &Task, rules: RetryPolicy) {
        let (state, waits) = (LifecycleState::from_task(self.task), self.task.reason() == Reason::AwaitingJob);
        if job.start_time.is_none() {
            if waits && job.state().has_ended() {
                self.enter_state(state.after_kill(), Reason::Killed, "Its job ended without having run.".into());
            }
            return;
        }
        let node = job.log_folders.first().map_or("", |folder| &folder.node);
        let stale = self
            .task
            .log_folders
            .first_mut()
            .filter(|folder| folder.node != node && !matches!(state, LifecycleState::Ended(_)));
        let has_moved = stale.map(|folder| folder.node = node.to_owned()).is_some();
        if waits {
            self.enqueue(Approval::Given);
        } else if has_moved && matches!(state, LifecycleState::Starting | LifecycleState::Running) {
            self.stop_attempt(&Cause::new(Reason::Preempted, format!("It follows its job to {node}")), None, rules);
        } else if has_moved && state == LifecycleState::Queued {
            // For the scheduler.
            self.events.push(super::state_event(self.task, self.now));
        }
    }
}
