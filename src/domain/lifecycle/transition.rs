//! The basic steps that every change to a task is made of: entering a state, joining the queue and starting an attempt.
//! The other files of this folder add their own steps to [`TaskTransition`].

use jiff::Timestamp;

use super::{Approval, LifecycleState, WAITING_MESSAGE, build_event, state_event};
use crate::{
    domain::base::time,
    proto::{Attempt, Event, EventType, Reason, Task},
};

/// A task that is being changed, and the events that the change has caused so far.
pub(super) struct TaskTransition<'a> {
    pub task: &'a mut Task,
    pub events: Vec<Event>,
    pub now: Timestamp,
}

impl TaskTransition<'_> {
    pub(super) fn emit_event(&mut self, kind: EventType, reason: Reason, message: String) {
        self.events.push(build_event(self.task, kind, reason, message, self.now));
    }

    /// Moves the task to `state`, clears the fields that applied only to the previous state, and emits the events for
    /// the move.
    pub(super) fn enter_state(&mut self, state: LifecycleState, reason: Reason, message: String) {
        if self.task.ready {
            self.task.ready = false;
            self.emit_event(EventType::Readiness, Reason::Unspecified, "No longer ready.".into());
        }

        self.count_time_until(self.now);
        self.task.set_state(state.to_proto());
        self.task.set_next_state(state.after_release().map(LifecycleState::to_proto).unwrap_or_default());
        self.task.set_reason(reason);
        self.task.message = message;
        self.task.idle_stop_time = None;
        self.task.gpu_idle_time = None;
        self.task.assignment = None;
        if state != LifecycleState::Queued {
            self.task.retry_time = None;
        }
        if let LifecycleState::Ended(_) = state {
            self.task.end_time = Some(time::to_proto(self.now));
        }

        // An attempt keeps the first reason for which it was stopped, unless its work turns out to be complete.
        if let LifecycleState::Stopping(_) = state
            && let Some(attempt) = self.task.attempts.last_mut()
            && (attempt.reason() == Reason::Unspecified || reason == Reason::Completed)
        {
            attempt.set_reason(reason);
            attempt.stop_time.get_or_insert(time::to_proto(self.now));
            attempt.message.clone_from(&self.task.message);
        }

        self.events.push(state_event(self.task, self.now));
    }

    /// Makes the task wait for the first of these that applies: its dependencies (`awaited`), its turn among the jobs
    /// of its sweep, or the scheduler.
    pub(super) fn enqueue(&mut self, approval: Approval) {
        if !self.task.awaited.is_empty() {
            self.wait_for_dependencies();
        } else if let Some(max_parallel) = self.task.spec.as_ref().and_then(|spec| spec.max_parallel) {
            let message = format!("Waiting for its turn in its sweep, which runs {max_parallel} at a time.");
            self.enter_state(LifecycleState::Queued, Reason::AwaitingSweep, message);
        } else {
            self.join_scheduler_queue(approval);
        }
    }

    /// Hands the task to the scheduler, or makes it UNAPPROVED if it needs an approval first.
    pub(super) fn join_scheduler_queue(&mut self, approval: Approval) {
        match approval {
            Approval::Given => {
                self.enter_state(LifecycleState::Queued, Reason::AwaitingCapacity, WAITING_MESSAGE.into())
            }
            Approval::Needed(message) => {
                self.enter_state(LifecycleState::Unapproved, Reason::AwaitingApproval, message)
            }
        }
    }

    /// Makes `attempt` the task's live attempt, and the task STARTING.
    pub(super) fn admit(&mut self, mut attempt: Attempt, warnings: Vec<String>) {
        attempt.create_time = Some(time::to_proto(self.now));
        let message = match &attempt.domains {
            Some(domains) => format!("Starting attempt {} in {}.", attempt.number, domains.describe()),
            None => format!("Starting attempt {}.", attempt.number),
        };
        self.task.earlier_run_time = self.task.run_time(self.now).and_then(|duration| duration.try_into().ok());
        self.task.attempts = vec![attempt];
        self.task.exit_code = None;

        self.enter_state(LifecycleState::Starting, Reason::Unspecified, message);
        for warning in warnings {
            self.emit_event(EventType::Warning, Reason::Unspecified, warning);
        }
    }

    /// Records the checkpoint that the live attempt resumes from, unless a checkpoint is recorded already.
    pub(super) fn set_start_checkpoint(&mut self, checkpoint: String, warning: Option<String>) {
        let Some(attempt) = self.task.attempts.last_mut().filter(|attempt| attempt.latest_checkpoint.is_none()) else {
            return;
        };
        attempt.latest_checkpoint = Some(checkpoint);
        if let Some(warning) = warning {
            self.emit_event(EventType::Warning, Reason::Unspecified, warning);
        }
    }
}
