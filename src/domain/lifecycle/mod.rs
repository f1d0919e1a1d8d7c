//! The one state machine of every task: a task and a change in, the changed task and its events out.

mod cause;
mod change;
mod dependency;
mod replica;
mod restore;
mod retry;
mod service;
mod state;

pub use cause::Cause;
use cause::{Blame, blame, sentences};
pub use change::{Approval, Change};
use jiff::Timestamp;
pub use replica::{MAX_WARNINGS, Sighting};
pub use retry::RetryRules;
pub use service::Finding;
pub use state::{End, State, Then};

use super::{Error, Result, amount::counted, quoted, spec::replicas::canonical, submit::NewTask, time};
use crate::proto::{Attempt, Event, EventType, Reason, Replica, Task, TaskState};

const WAITING: &str = "Waiting for its turn; `yard explain` says for what.";

/// As much of a task as follows from what was submitted.
pub fn outline(owner: &str, new: &NewTask) -> Task {
    let spec = new.spec.message();
    Task {
        id: new.id.to_string(),
        kind: new.kind.into(),
        name: spec.name().to_owned(),
        owner: owner.to_owned(),
        virtual_cluster: spec.virtual_cluster().to_owned(),
        priority: spec.priority(),
        spec: Some(spec.clone()),
        submitted_spec: Some(new.submitted_spec.clone()),
        parent_id: spec.parent().to_owned(),
        tensorboard_id: new.tensorboard.as_ref().map(|own| own.id.to_string()).unwrap_or_default(),
        log_folders: new.log_folders.clone(),
        notices: new.notices.clone(),
        ssh_public_key: new.ssh_public_key.clone(),
        sweep_id: new.sweep.map(|sweep| sweep.to_string()).unwrap_or_default(),
        awaited: spec.after.clone(),
        ..Task::default()
    }
}

/// The first events of an `outline`. Without an `approval` it is a job's own TensorBoard, and waits for that job.
pub fn submit(task: &mut Task, approval: Option<Approval>, now: Timestamp) -> Vec<Event> {
    task.create_time = Some(time::to_proto(now));
    let mut step = Step { task, events: Vec::new(), now };
    match approval {
        Some(approval) => step.enqueue(approval),
        None => step.enter(State::Queued, Reason::AwaitingJob, "Waiting for its job to start.".into()),
    }
    for notice in step.task.notices.clone() {
        step.emit(EventType::Warning, Reason::Unspecified, notice);
    }
    step.events
}

/// Changes `task`, of whose attempts only the latest is needed and kept. An error leaves it as it was.
pub fn apply(task: &mut Task, change: Change, rules: RetryRules, now: Timestamp) -> Result<Vec<Event>> {
    let state = State::of(task);
    let is_in_line = task.is_in_line();
    let is_set_aside = task.reason().sets_aside() || task.reason().waits_outside_scheduler();
    let mut step = Step { task, events: Vec::new(), now };
    match change {
        Change::Approve { by } if state == State::Unapproved => {
            let how = by.map_or("Its owner is within the quota now".into(), |by| format!("Approved by {by}"));
            step.enter(State::Queued, Reason::AwaitingCapacity, sentences(&how, WAITING));
        }
        Change::Approve { .. } => return Err(refusal(step.task, "only an UNAPPROVED task can be approved")),
        Change::Prioritize { priority, by } if !step.task.state().has_ended() && step.task.priority != priority => {
            step.task.set_priority(priority);
            step.emit(EventType::Priority, Reason::Unspecified, format!("Priority set to {priority} by {by}."));
        }
        Change::Resume(approval) if state == State::Paused => step.enqueue(approval),
        Change::Resume(_) => return Err(refusal(step.task, "it can be resumed only once it is PAUSED")),
        Change::Pause { by } => {
            let next = state.paused().ok_or_else(|| refusal(step.task, "it cannot be paused"))?;
            step.task.exit_code = None;
            step.enter(next, Reason::Paused, format!("Paused by {by}. Resume it to run it again."));
        }
        // The failure may yet turn out to be the cluster's, after which the task would run again.
        Change::Kill { by } if step.task.is_failure_provisional() => {
            step.task.exit_code = None;
            step.enter(State::Running.killed(), Reason::Killed, format!("Killed by {by}."));
        }
        Change::Kill { by } if state.killed() != state => {
            step.task.exit_code = None;
            step.enter(state.killed(), Reason::Killed, format!("Killed by {by}."));
        }
        Change::Hold(Some(cause)) if is_in_line && step.task.message != cause.message => {
            step.enter(State::Queued, cause.reason, cause.message);
        }
        Change::MakeRoom { assignment, victims } if is_in_line => {
            let message = format!("Making room: {} must stop first.", counted(victims as u64, "preemptible task"));
            step.enter(State::Queued, Reason::MakingRoom, message);
            step.task.assignment = Some(assignment);
        }
        Change::Hold(None) if is_in_line && (is_set_aside || step.task.assignment.is_some()) => {
            step.join_line(Approval::Given);
        }
        Change::TakeTurn(approval) if step.task.reason() == Reason::AwaitingSweep => step.join_line(approval),
        Change::FitsAgain(approval) if step.task.exceeds_capacity() => step.join_line(approval),
        Change::Reject(cause) if state == State::Queued => {
            step.enter(State::Ended(End::Failed), cause.reason, cause.message);
        }
        Change::Admit { attempt, notes } if is_in_line && attempt.number == step.task.attempt_number() + 1 => {
            step.admit(*attempt, notes);
        }
        Change::Observe { attempt, sightings } if step.task.runs(attempt) => step.observe(sightings, rules),
        Change::Interrupt { attempt, cause } if step.task.runs(attempt) && state.released().is_none() => {
            step.interrupt(&cause, rules);
        }
        Change::Release { attempt } if step.task.runs(attempt) => step.release(rules),
        Change::Note { attempt, finding } if step.task.runs(attempt) && state == State::Running => step.note(finding),
        Change::Restore { attempt, checkpoint, warning } if step.task.runs(attempt) => {
            step.restore(checkpoint, warning)
        }
        Change::Warn { attempt, replica, warnings } if step.task.runs(attempt) => step.warn_of(&replica, warnings),
        Change::Outlast { other, fate, approval } => step.outlast(other, fate, approval),
        Change::Follow(job) => step.follow(&job, rules),
        Change::PauseAfterRestore => step.pause_after_restore(),
        Change::Adopt(attempt) if state == State::Paused && attempt.number > step.task.attempt_number() => {
            step.adopt(*attempt)
        }
        Change::AddPort(_) if step.task.state().has_ended() => return Err(refusal(step.task, "it takes no endpoint")),
        Change::AddPort(port) => step.task.add_port(port)?,
        Change::Kill { .. }
        | Change::Note { .. }
        | Change::Restore { .. }
        | Change::Warn { .. }
        | Change::Prioritize { .. }
        | Change::TakeTurn(_)
        | Change::FitsAgain(_)
        | Change::Hold(_)
        | Change::MakeRoom { .. }
        | Change::Reject(_)
        | Change::Admit { .. }
        | Change::Adopt(_)
        | Change::Observe { .. }
        | Change::Interrupt { .. }
        | Change::Release { .. } => {}
    }
    Ok(step.events)
}

/// The last event of a task. Only one that has ended can be deleted.
pub fn delete(task: &Task, by: &str, now: Timestamp) -> Result<Event> {
    if !task.state().has_ended() {
        return Err(refusal(task, "kill it before you delete it"));
    }
    Ok(event(task, EventType::Deleted, Reason::Unspecified, format!("Deleted by {by}."), now))
}

/// An event that tells the task's present state.
pub fn state_event(task: &Task, now: Timestamp) -> Event {
    Event { exit_code: task.exit_code, ..event(task, EventType::State, task.reason(), task.message.clone(), now) }
}

pub fn refusal(task: &Task, why: &str) -> Error {
    let next = State::of(task).released().map(|next| format!(", on its way to {}", next.to_proto().word()));
    let message = format!("task {} is {}{}; {why}", task.id, task.state().word(), next.unwrap_or_default());
    Error::Refused { reason: task.reason(), message }
}

fn event(task: &Task, kind: EventType, reason: Reason, message: String, now: Timestamp) -> Event {
    Event {
        task_id: task.id.clone(),
        time: Some(time::to_proto(now)),
        r#type: kind.into(),
        state: task.state,
        ready: task.ready,
        reason: reason.into(),
        message,
        attempt: task.attempt_number(),
        ..Event::default()
    }
}

impl Task {
    /// The number of the latest attempt; 0 before the first.
    pub fn attempt_number(&self) -> i32 {
        self.attempts.last().map_or(0, |attempt| attempt.number)
    }

    /// The spec shows the priority in effect too.
    pub fn set_priority(&mut self, priority: i32) {
        self.priority = priority;
        self.spec.iter_mut().for_each(|spec| spec.priority = Some(priority));
    }

    /// That of the latest attempt with this name; for `""`, the first. `None` before the first attempt.
    pub fn replica(&self, name: &str) -> Result<Option<&Replica>> {
        let Some(attempt) = self.attempts.last() else { return Ok(None) };
        let wanted = canonical(name);
        let found = attempt.replicas.iter().find(|replica| name.is_empty() || replica.name == wanted);
        found.map(Some).ok_or_else(|| Error::NotFound(format!("task {} has no replica {}", self.id, quoted(name))))
    }

    pub fn is_preemptible(&self) -> bool {
        self.spec.as_ref().is_some_and(|spec| spec.preemptible())
    }

    /// Whether it is for the scheduler to say when it starts.
    pub fn is_in_line(&self) -> bool {
        self.state() == TaskState::Queued && !self.reason().awaits_others()
    }

    /// Whether it is queued, and could not start even if nothing else ran.
    pub fn exceeds_capacity(&self) -> bool {
        self.state() == TaskState::Queued && self.reason() == Reason::ExceedsCapacity
    }

    /// Whether that attempt is the task's live one.
    pub fn runs(&self, attempt: i32) -> bool {
        self.state().is_live() && self.attempt_number() == attempt
    }
}

/// One change under way.
struct Step<'a> {
    task: &'a mut Task,
    events: Vec<Event>,
    now: Timestamp,
}

impl Step<'_> {
    fn emit(&mut self, kind: EventType, reason: Reason, message: String) {
        self.events.push(event(self.task, kind, reason, message, self.now));
    }

    fn enter(&mut self, state: State, reason: Reason, message: String) {
        if self.task.ready {
            self.task.ready = false;
            self.emit(EventType::Readiness, Reason::Unspecified, "No longer ready.".into());
        }
        self.task.set_state(state.to_proto());
        self.task.set_next_state(state.released().map(State::to_proto).unwrap_or_default());
        self.task.set_reason(reason);
        (self.task.message, self.task.idle_stop_time, self.task.assignment) = (message, None, None);
        if state != State::Queued {
            self.task.retry_time = None;
        }
        if let State::Ended(_) = state {
            self.task.end_time = Some(time::to_proto(self.now));
        }
        if let (State::Stopping(_), Some(attempt)) = (state, self.task.attempts.last_mut())
            && (attempt.reason() == Reason::Unspecified || reason == Reason::Completed)
        {
            attempt.set_reason(reason);
            attempt.message.clone_from(&self.task.message);
        }
        self.events.push(state_event(self.task, self.now));
    }

    fn enqueue(&mut self, approval: Approval) {
        match self.task.spec.as_ref().and_then(|spec| spec.max_parallel) {
            _ if !self.task.awaited.is_empty() => self.await_others(),
            Some(most) => self.enter(
                State::Queued,
                Reason::AwaitingSweep,
                format!("Waiting for its turn in its sweep, which runs {most} at a time."),
            ),
            None => self.join_line(approval),
        }
    }

    fn join_line(&mut self, approval: Approval) {
        match approval {
            Approval::Given => self.enter(State::Queued, Reason::AwaitingCapacity, WAITING.into()),
            Approval::Needed(why) => self.enter(State::Unapproved, Reason::AwaitingApproval, why),
        }
    }

    fn admit(&mut self, mut attempt: Attempt, notes: Vec<String>) {
        attempt.create_time = Some(time::to_proto(self.now));
        let message = format!("Starting attempt {}.", attempt.number);
        self.task.attempts = vec![attempt];
        self.task.exit_code = None;
        self.enter(State::Starting, Reason::Unspecified, message);
        for note in notes {
            self.emit(EventType::Warning, Reason::Unspecified, note);
        }
    }

    fn restore(&mut self, checkpoint: String, warning: Option<String>) {
        let Some(attempt) = self.task.attempts.last_mut().filter(|attempt| attempt.latest_checkpoint.is_none()) else {
            return;
        };
        attempt.latest_checkpoint = Some(checkpoint);
        warning.into_iter().for_each(|warning| self.emit(EventType::Warning, Reason::Unspecified, warning));
    }
}

#[cfg(test)]
mod properties;
#[cfg(test)]
mod tests;
