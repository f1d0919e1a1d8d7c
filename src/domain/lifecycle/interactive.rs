//! Handles the changes that notebooks, shells and TensorBoards go through: readiness probes, idleness, and waiting for
//! a job.
//!
//! A job with a `log_dir` gets a TensorBoard as its child, which is called the job's own TensorBoard.

use std::time::Duration;

use jiff::Timestamp;

use super::{Approval, Cause, LifecycleState, RetryPolicy, TaskChange, TaskTransition};
use crate::{
    domain::base::{
        id::TaskId,
        time,
        time::{format_duration, format_whole_seconds},
    },
    proto::{EventType, Reason, Task, TaskKind, TaskState},
};

/// What the server has found out by monitoring a running task.
#[derive(Debug, Clone, PartialEq)]
pub enum MonitorFinding {
    ProbeSucceeded,
    /// A probe failed. The text says how.
    ProbeFailed(String),
    /// The task will soon be stopped for being idle. The fields are how long it has been unused, and when it will stop.
    IdleWarning(Duration, Timestamp),
    /// The task was used after an idle warning, which cancels the stop.
    UsedAgain,
    /// The task has been unused for its whole `idle_timeout`, which is this duration.
    IdleTimeoutExpired(Duration),
    /// The task's owner is disabled, or is no longer a user of its virtual cluster. The text says which.
    OwnerLostAccess(String),
    /// The task's GPUs have been idle `since` this time, and the task may be paused from `pause_time` on.
    GpusIdle {
        since: Timestamp,
        pause_time: Timestamp,
    },
    /// The task's GPUs are in use again after a warning, or are no longer measured.
    GpusNoLongerIdle,
    /// The task's GPUs have been idle for the whole `gpu_idle_timeout`, and another task could start on them.
    IdleGpusNeeded,
}

impl Task {
    /// Whether the task keeps something to go on from after a pause: a job its checkpoints, and a notebook its files.
    pub(super) fn can_be_resumed(&self) -> bool {
        matches!(self.kind(), TaskKind::Job | TaskKind::Notebook)
    }

    /// Whether this is a job whose next change may start, move or end the job's own TensorBoard.
    pub fn may_affect_own_tensorboard(&self) -> bool {
        let may_start = self.state() == TaskState::Starting || (self.start_time.is_none() && !self.state().has_ended());
        may_start && !self.tensorboard_id.is_empty()
    }

    /// Returns this job's own TensorBoard and the change that it needs, if the job has just started, or has ended
    /// without starting. `before` is the job as it was before its latest change.
    pub fn change_for_own_tensorboard(&self, before: &Task) -> Option<(TaskId, TaskChange)> {
        if !before.may_affect_own_tensorboard() || self.may_affect_own_tensorboard() {
            return None;
        }
        Some((self.tensorboard_id.parse().ok()?, TaskChange::FollowJob(self.clone().into())))
    }
}

impl TaskTransition<'_> {
    /// Marks a running task as ready, and emits the event that says so.
    pub(super) fn become_ready(&mut self) {
        let now = time::to_proto(self.now);
        if let Some(attempt) = self.task.attempts.last_mut() {
            attempt.ready_time.get_or_insert(now);
        }
        self.task.ready = true;
        self.task.message = "Running.".into();
        self.emit_event(EventType::Readiness, Reason::Unspecified, "Ready.".into());
    }

    /// Updates a running task's readiness or idle warning, or stops the task, as `finding` requires.
    pub(super) fn record_finding(&mut self, finding: MonitorFinding) {
        match finding {
            MonitorFinding::ProbeSucceeded if !self.task.ready => self.become_ready(),
            MonitorFinding::ProbeFailed(problem) if self.task.ready => {
                self.task.ready = false;
                self.task.message = format!("The task has stopped answering: {problem}.");
                self.emit_event(EventType::Readiness, Reason::Unspecified, self.task.message.clone());
            }
            MonitorFinding::ProbeSucceeded | MonitorFinding::ProbeFailed(_) => {}
            MonitorFinding::IdleWarning(idle_time, stop_time) => {
                self.task.idle_stop_time = Some(time::to_proto(stop_time));
                let idle_time = format_whole_seconds(idle_time);
                let time_left = format_whole_seconds(time::duration_until(stop_time, self.now));
                let action = if self.task.can_be_resumed() { "paused" } else { "stopped" };
                let message = format!(
                    "Nobody has used this task for {idle_time}. It will be {action} in {time_left} unless someone \
                     uses it."
                );
                self.emit_event(EventType::Warning, Reason::Idle, message);
            }
            MonitorFinding::UsedAgain => self.task.idle_stop_time = None,
            MonitorFinding::IdleTimeoutExpired(timeout) => {
                self.pause_or_kill(Reason::Idle, &format!("nobody used it for {}", format_duration(timeout)));
            }
            MonitorFinding::OwnerLostAccess(explanation) => self.pause_or_kill(Reason::NotAllowed, &explanation),
            MonitorFinding::GpusIdle { since, pause_time } => self.warn_of_idle_gpus(since, pause_time),
            MonitorFinding::GpusNoLongerIdle => self.task.gpu_idle_time = None,
            MonitorFinding::IdleGpusNeeded => self.free_idle_gpus(),
        }
    }

    /// Pauses a running job or notebook, so that its owner can resume it, and kills a shell or a TensorBoard.
    pub(super) fn pause_or_kill(&mut self, reason: Reason, explanation: &str) {
        match LifecycleState::Running.after_pause().filter(|_| self.task.can_be_resumed()) {
            Some(next) => {
                self.enter_state(next, reason, format!("Paused, since {explanation}. Resume the task to continue."))
            }
            None => {
                self.enter_state(LifecycleState::Running.after_kill(), reason, format!("Stopped, since {explanation}."))
            }
        }
    }

    /// Keeps a job's own TensorBoard in step with `job`. The TensorBoard is queued once the job has started, and moves
    /// when the job's log folder moves to another node.
    pub(super) fn follow_job(&mut self, job: &Task, policy: RetryPolicy) {
        let state = LifecycleState::from_task(self.task);
        let is_awaiting_job = self.task.reason() == Reason::AwaitingJob;
        if job.start_time.is_none() {
            if is_awaiting_job && job.state().has_ended() {
                self.enter_state(state.after_kill(), Reason::Killed, "Its job ended without having run.".into());
            }
            return;
        }

        let node = job.log_folders.first().map_or("", |folder| &folder.node);
        let mut has_moved = false;
        if let Some(folder) = self.task.log_folders.first_mut()
            && folder.node != node
            && !matches!(state, LifecycleState::Ended(_))
        {
            folder.node = node.to_owned();
            has_moved = true;
        }

        if is_awaiting_job {
            self.enqueue(Approval::Given);
        } else if has_moved && matches!(state, LifecycleState::Starting | LifecycleState::Running) {
            self.stop_attempt(
                &Cause::new(Reason::Preempted, format!("The TensorBoard follows its job to {node}")),
                None,
                policy,
            );
        } else if has_moved && state == LifecycleState::Queued {
            // The event makes the scheduler read the task again, and so learn of the new node.
            self.events.push(super::state_event(self.task, self.now));
        }
    }
}
