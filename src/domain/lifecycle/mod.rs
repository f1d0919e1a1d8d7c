//! The one state machine of every task: a task and a change in, the changed task and its events out.

mod cause;
mod change;
mod dependency;
mod interactive;
#[cfg(test)]
mod property_tests;
mod replica;
mod restore;
mod retry;
mod state;

pub use cause::Cause;
use cause::{StopCategory, categorize_reason, join_sentences};
pub use change::{Approval, TaskChange};
pub use interactive::MonitorFinding;
use jiff::Timestamp;
pub use replica::{MAX_WARNINGS_PER_REPLICA, ReplicaObservation};
pub use retry::RetryPolicy;
pub use state::{FinalState, LifecycleState, NextState};

use super::{
    Error, Result,
    base::{amount::format_count, time},
    quoted,
    spec::replicas::canonical_name,
    submit::NewTask,
};
use crate::proto::{Attempt, Event, EventType, Reason, Replica, Task, TaskState};

const WAITING_MESSAGE: &str = "Waiting for its turn; `yard explain` says for what.";

/// As much of a task as follows from what was submitted.
pub fn initial_task(owner: &str, new: &NewTask) -> Task {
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
    let mut step = TaskTransition { task, events: Vec::new(), now };
    match approval {
        Some(approval) => step.enqueue(approval),
        None => step.enter_state(LifecycleState::Queued, Reason::AwaitingJob, "Waiting for its job to start.".into()),
    }
    for notice in step.task.notices.clone() {
        step.emit_event(EventType::Warning, Reason::Unspecified, notice);
    }
    step.events
}

/// Changes `task`, of whose attempts only the latest is needed and kept. An error leaves it as it was.
pub fn apply(task: &mut Task, change: TaskChange, rules: RetryPolicy, now: Timestamp) -> Result<Vec<Event>> {
    let state = LifecycleState::from_task(task);
    let is_in_line = task.is_awaiting_scheduler();
    let is_set_aside = task.reason().is_set_aside() || task.reason().waits_outside_scheduler();
    let mut step = TaskTransition { task, events: Vec::new(), now };
    match change {
        TaskChange::Approve { by } if state == LifecycleState::Unapproved => {
            let how = by.map_or("Its owner is within the quota now".into(), |by| format!("Approved by {by}"));
            step.enter_state(LifecycleState::Queued, Reason::AwaitingCapacity, join_sentences(&how, WAITING_MESSAGE));
        }
        TaskChange::Approve { .. } => {
            return Err(wrong_state_error(step.task, "only an UNAPPROVED task can be approved"));
        }
        TaskChange::SetPriority { priority, by }
            if !step.task.state().has_ended() && step.task.priority != priority =>
        {
            step.task.set_priority(priority);
            step.emit_event(EventType::Priority, Reason::Unspecified, format!("Priority set to {priority} by {by}."));
        }
        TaskChange::Resume(approval) if state == LifecycleState::Paused => step.enqueue(approval),
        TaskChange::Resume(_) => return Err(wrong_state_error(step.task, "it can be resumed only once it is PAUSED")),
        TaskChange::Pause { by } => {
            let next = state.after_pause().ok_or_else(|| wrong_state_error(step.task, "it cannot be paused"))?;
            step.task.exit_code = None;
            step.enter_state(next, Reason::Paused, format!("Paused by {by}. Resume it to run it again."));
        }
        // The failure may yet turn out to be the cluster's, after which the task would run again.
        TaskChange::Kill { by } if step.task.is_failure_provisional() => {
            step.task.exit_code = None;
            step.enter_state(LifecycleState::Running.after_kill(), Reason::Killed, format!("Killed by {by}."));
        }
        TaskChange::Kill { by } if state.after_kill() != state => {
            step.task.exit_code = None;
            step.enter_state(state.after_kill(), Reason::Killed, format!("Killed by {by}."));
        }
        TaskChange::SetWaitReason(Some(cause)) if is_in_line && step.task.message != cause.message => {
            step.enter_state(LifecycleState::Queued, cause.reason, cause.message);
        }
        TaskChange::AwaitPreemption { assignment, victim_count: victims } if is_in_line => {
            let message = format!("Making room: {} must stop first.", format_count(victims as u64, "preemptible task"));
            step.enter_state(LifecycleState::Queued, Reason::MakingRoom, message);
            step.task.assignment = Some(assignment);
        }
        TaskChange::SetWaitReason(None) if is_in_line && (is_set_aside || step.task.assignment.is_some()) => {
            step.join_scheduler_queue(Approval::Given);
        }
        TaskChange::TakeSweepTurn(approval) if step.task.reason() == Reason::AwaitingSweep => {
            step.join_scheduler_queue(approval)
        }
        TaskChange::FitsCapacityAgain(approval) if step.task.exceeds_capacity() => step.join_scheduler_queue(approval),
        TaskChange::Reject(cause) if state == LifecycleState::Queued => {
            step.enter_state(LifecycleState::Ended(FinalState::Failed), cause.reason, cause.message);
        }
        TaskChange::Admit { attempt, warnings: notes }
            if is_in_line && attempt.number == step.task.attempt_number() + 1 =>
        {
            step.admit(*attempt, notes);
        }
        TaskChange::Observe { attempt, observations: sightings } if step.task.is_live_attempt(attempt) => {
            step.apply_observations(sightings, rules)
        }
        TaskChange::Interrupt { attempt, cause }
            if step.task.is_live_attempt(attempt) && state.after_release().is_none() =>
        {
            step.interrupt_attempt(&cause, rules);
        }
        TaskChange::ReleaseAttempt { attempt } if step.task.is_live_attempt(attempt) => step.release_attempt(rules),
        TaskChange::RecordFinding { attempt, finding }
            if step.task.is_live_attempt(attempt) && state == LifecycleState::Running =>
        {
            step.record_finding(finding)
        }
        TaskChange::SetStartCheckpoint { attempt, checkpoint, warning } if step.task.is_live_attempt(attempt) => {
            step.set_start_checkpoint(checkpoint, warning)
        }
        TaskChange::AddReplicaWarnings { attempt, replica, warnings } if step.task.is_live_attempt(attempt) => {
            step.add_replica_warnings(&replica, warnings)
        }
        TaskChange::ResolveDependency { dependency: other, outcome: fate, approval } => {
            step.resolve_dependency(other, fate, approval)
        }
        TaskChange::FollowJob(job) => step.follow_job(&job, rules),
        TaskChange::PauseAfterRestore => step.pause_after_restore(),
        TaskChange::AdoptAttempt(attempt)
            if state == LifecycleState::Paused && attempt.number > step.task.attempt_number() =>
        {
            step.adopt_attempt(*attempt)
        }
        TaskChange::AddPort(_) if step.task.state().has_ended() => {
            return Err(wrong_state_error(step.task, "it takes no endpoint"));
        }
        TaskChange::AddPort(port) => step.task.add_port(port)?,
        TaskChange::Kill { .. }
        | TaskChange::RecordFinding { .. }
        | TaskChange::SetStartCheckpoint { .. }
        | TaskChange::AddReplicaWarnings { .. }
        | TaskChange::SetPriority { .. }
        | TaskChange::TakeSweepTurn(_)
        | TaskChange::FitsCapacityAgain(_)
        | TaskChange::SetWaitReason(_)
        | TaskChange::AwaitPreemption { .. }
        | TaskChange::Reject(_)
        | TaskChange::Admit { .. }
        | TaskChange::AdoptAttempt(_)
        | TaskChange::Observe { .. }
        | TaskChange::Interrupt { .. }
        | TaskChange::ReleaseAttempt { .. } => {}
    }
    Ok(step.events)
}

/// The last event of a task. Only one that has ended can be deleted.
pub fn delete(task: &Task, by: &str, now: Timestamp) -> Result<Event> {
    if !task.state().has_ended() {
        return Err(wrong_state_error(task, "kill it before you delete it"));
    }
    Ok(build_event(task, EventType::Deleted, Reason::Unspecified, format!("Deleted by {by}."), now))
}

/// An event that tells the task's present state.
pub fn state_event(task: &Task, now: Timestamp) -> Event {
    Event { exit_code: task.exit_code, ..build_event(task, EventType::State, task.reason(), task.message.clone(), now) }
}

pub fn wrong_state_error(task: &Task, why: &str) -> Error {
    let next = LifecycleState::from_task(task)
        .after_release()
        .map(|next| format!(", on its way to {}", next.to_proto().as_str()));
    let message = format!("task {} is {}{}; {why}", task.id, task.state().as_str(), next.unwrap_or_default());
    Error::Refused { reason: task.reason(), message }
}

fn build_event(task: &Task, kind: EventType, reason: Reason, message: String, now: Timestamp) -> Event {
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
        let wanted = canonical_name(name);
        let found = attempt.replicas.iter().find(|replica| name.is_empty() || replica.name == wanted);
        found.map(Some).ok_or_else(|| Error::NotFound(format!("task {} has no replica {}", self.id, quoted(name))))
    }

    pub fn is_preemptible(&self) -> bool {
        self.spec.as_ref().is_some_and(|spec| spec.preemptible())
    }

    /// Whether it is for the scheduler to say when it starts.
    pub fn is_awaiting_scheduler(&self) -> bool {
        self.state() == TaskState::Queued && !self.reason().waits_for_other_tasks()
    }

    /// Whether it is queued, and could not start even if nothing else ran.
    pub fn exceeds_capacity(&self) -> bool {
        self.state() == TaskState::Queued && self.reason() == Reason::ExceedsCapacity
    }

    /// Whether that attempt is the task's live one.
    pub fn is_live_attempt(&self, attempt: i32) -> bool {
        self.state().is_live() && self.attempt_number() == attempt
    }
}

/// One change under way.
struct TaskTransition<'a> {
    task: &'a mut Task,
    events: Vec<Event>,
    now: Timestamp,
}

impl TaskTransition<'_> {
    fn emit_event(&mut self, kind: EventType, reason: Reason, message: String) {
        self.events.push(build_event(self.task, kind, reason, message, self.now));
    }

    fn enter_state(&mut self, state: LifecycleState, reason: Reason, message: String) {
        if self.task.ready {
            self.task.ready = false;
            self.emit_event(EventType::Readiness, Reason::Unspecified, "No longer ready.".into());
        }
        self.task.set_state(state.to_proto());
        self.task.set_next_state(state.after_release().map(LifecycleState::to_proto).unwrap_or_default());
        self.task.set_reason(reason);
        (self.task.message, self.task.idle_stop_time, self.task.assignment) = (message, None, None);
        if state != LifecycleState::Queued {
            self.task.retry_time = None;
        }
        if let LifecycleState::Ended(_) = state {
            self.task.end_time = Some(time::to_proto(self.now));
        }
        if let (LifecycleState::Stopping(_), Some(attempt)) = (state, self.task.attempts.last_mut())
            && (attempt.reason() == Reason::Unspecified || reason == Reason::Completed)
        {
            attempt.set_reason(reason);
            attempt.message.clone_from(&self.task.message);
        }
        self.events.push(state_event(self.task, self.now));
    }

    fn enqueue(&mut self, approval: Approval) {
        match self.task.spec.as_ref().and_then(|spec| spec.max_parallel) {
            _ if !self.task.awaited.is_empty() => self.wait_for_dependencies(),
            Some(most) => self.enter_state(
                LifecycleState::Queued,
                Reason::AwaitingSweep,
                format!("Waiting for its turn in its sweep, which runs {most} at a time."),
            ),
            None => self.join_scheduler_queue(approval),
        }
    }

    fn join_scheduler_queue(&mut self, approval: Approval) {
        match approval {
            Approval::Given => {
                self.enter_state(LifecycleState::Queued, Reason::AwaitingCapacity, WAITING_MESSAGE.into())
            }
            Approval::Needed(why) => self.enter_state(LifecycleState::Unapproved, Reason::AwaitingApproval, why),
        }
    }

    fn admit(&mut self, mut attempt: Attempt, notes: Vec<String>) {
        attempt.create_time = Some(time::to_proto(self.now));
        let message = format!("Starting attempt {}.", attempt.number);
        self.task.attempts = vec![attempt];
        self.task.exit_code = None;
        self.enter_state(LifecycleState::Starting, Reason::Unspecified, message);
        for note in notes {
            self.emit_event(EventType::Warning, Reason::Unspecified, note);
        }
    }

    fn set_start_checkpoint(&mut self, checkpoint: String, warning: Option<String>) {
        let Some(attempt) = self.task.attempts.last_mut().filter(|attempt| attempt.latest_checkpoint.is_none()) else {
            return;
        };
        attempt.latest_checkpoint = Some(checkpoint);
        warning.into_iter().for_each(|warning| self.emit_event(EventType::Warning, Reason::Unspecified, warning));
    }
}

#[cfg(test)]
mod tests;
