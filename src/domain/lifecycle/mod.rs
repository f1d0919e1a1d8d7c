//! The state machine that every task follows, whether it is a job, a notebook, a shell or a TensorBoard.
//!
//! Users, the scheduler and the launcher all change a task, at any moment and sometimes late. So each of them describes
//! what happened as a [`TaskChange`], and [`apply`] alone decides what the change means in the task's present state.
//! `apply` does no I/O: it edits the task and returns events, and the store commits both together.
//!
//! ```text
//! UNAPPROVED -> QUEUED -> STARTING -> RUNNING -> STOPPING -> SUCCEEDED | FAILED | KILLED
//!      ^          ^                                 |
//!      |          +------ preempted, or retried ----+
//!      +-- resume -- PAUSED <------- pause ---------+
//! ```
//!
//! An attempt is one try at running a task, and its replicas are the pods or processes that start and stop together.
//! For example, `Admit` gives a QUEUED job its first attempt and makes the job STARTING. `Observe` makes it RUNNING
//! once every replica has started. When a later `Observe` reports exit code 1, the job becomes STOPPING, and the state
//! that follows is decided at once: QUEUED if a retry is left, and otherwise FAILED. The job holds its resources until
//! `ReleaseAttempt` says that its replicas are gone, and only then becomes QUEUED or FAILED.
//!
//! `state.rs` has the states, `outcome.rs` decides why an attempt stops, and `retry.rs` says when a failure spends a
//! retry.

mod approval;
mod cause;
mod change;
mod dependency;
mod health;
mod interactive;
pub mod keep_on_failure;
mod outcome;
#[cfg(test)]
mod property_tests;
mod replica;
mod restore;
mod retry;
mod state;
#[cfg(test)]
mod tests;
mod time_spent;
mod transition;
mod update;

use std::time::Duration;

use jiff::Timestamp;

pub use self::{
    cause::Cause,
    change::{Approval, TaskChange},
    interactive::MonitorFinding,
    replica::{MAX_WARNINGS_PER_REPLICA, ReplicaObservation},
    retry::RetryPolicy,
    state::{FinalState, LifecycleState, NextState},
};
use self::{cause::join_sentences, transition::TaskTransition};
use super::{
    Error, Result,
    base::{amount::format_count, time},
    quoted,
    spec::replicas::canonical_name,
};
use crate::proto::{Event, EventType, Reason, Replica, Task, TaskState, TimeSpent};

const WAITING_MESSAGE: &str = "Waiting to start. `yard explain ID` says why.";

/// Puts a task from `submit::initial_task` in its first state, and returns its first events.
///
/// `approval` is `None` for the TensorBoard that is created together with a job, because that TensorBoard first waits
/// for the job to start.
pub fn submit(task: &mut Task, approval: Option<Approval>, now: Timestamp) -> Vec<Event> {
    task.create_time = Some(time::to_proto(now));
    task.time_spent = Some(TimeSpent { update_time: task.create_time, ..TimeSpent::default() });

    let mut transition = TaskTransition { task, events: Vec::new(), now };
    match approval {
        Some(approval) => transition.enqueue(approval),
        None => {
            transition.enter_state(LifecycleState::Queued, Reason::AwaitingJob, "Waiting for its job to start.".into())
        }
    }
    for notice in transition.task.notices.clone() {
        transition.emit_event(EventType::Warning, Reason::Unspecified, notice);
    }
    transition.events
}

/// Applies `change` to `task`, and returns the events that the change causes. An error leaves the task as it was.
///
/// Only the task's latest attempt has to be loaded, and a new attempt replaces the previous attempt in `task.attempts`.
pub fn apply(task: &mut Task, change: TaskChange, policy: RetryPolicy, now: Timestamp) -> Result<Vec<Event>> {
    let state = LifecycleState::from_task(task);
    let is_awaiting_scheduler = task.is_awaiting_scheduler();
    let was_unable_to_start = task.reason().is_set_aside() || task.reason().waits_outside_scheduler();
    let mut transition = TaskTransition { task, events: Vec::new(), now };

    match change {
        // Requests from users.
        TaskChange::Approve { by } if state == LifecycleState::Unapproved => {
            let approved =
                by.map_or("The owner is within the per-user quota now".into(), |by| format!("Approved by {by}"));
            let message = join_sentences(&approved, WAITING_MESSAGE);
            transition.enter_state(LifecycleState::Queued, Reason::AwaitingCapacity, message);
        }
        TaskChange::Approve { .. } => {
            return Err(wrong_state_error(transition.task, "only an UNAPPROVED task can be approved"));
        }
        TaskChange::SetPriority { priority, by }
            if !transition.task.state().has_ended() && transition.task.priority != priority =>
        {
            transition.task.set_priority(priority);
            let message = format!("Priority set to {priority} by {by}.");
            transition.emit_event(EventType::Priority, Reason::Unspecified, message);
        }
        TaskChange::UpdateSpec { update, by } => transition.update_spec(&update, &by)?,
        TaskChange::Resume(approval) if state == LifecycleState::Paused => transition.enqueue(approval),
        TaskChange::Resume(_) => {
            return Err(wrong_state_error(transition.task, "it can be resumed only once it is PAUSED"));
        }
        TaskChange::Pause { by } => {
            let next = state.after_pause().ok_or_else(|| wrong_state_error(transition.task, "it cannot be paused"))?;
            transition.task.exit_code = None;
            transition.enter_state(next, Reason::Paused, format!("Paused by {by}. Resume it to run it again."));
        }
        // The task is stopping for a program's failure that may yet turn out to be the cluster's fault, and the task
        // would then run again. So the kill replaces that failure.
        TaskChange::Kill { by } if transition.task.is_failure_provisional() => {
            transition.task.exit_code = None;
            transition.enter_state(LifecycleState::Running.after_kill(), Reason::Killed, format!("Killed by {by}."));
        }
        TaskChange::Kill { by } if state.after_kill() != state => {
            transition.task.exit_code = None;
            transition.enter_state(state.after_kill(), Reason::Killed, format!("Killed by {by}."));
        }
        TaskChange::ChangePort(_) if transition.task.state().has_ended() => {
            return Err(wrong_state_error(transition.task, "the endpoints of an ended task cannot change"));
        }
        TaskChange::ChangePort(change) => transition.task.change_port(change)?,

        // Decisions about a queued task.
        TaskChange::SetWaitReason(Some(cause)) if is_awaiting_scheduler && transition.task.message != cause.message => {
            transition.enter_state(LifecycleState::Queued, cause.reason, cause.message);
        }
        TaskChange::SetWaitReason(None)
            if is_awaiting_scheduler && (was_unable_to_start || transition.task.assignment.is_some()) =>
        {
            transition.join_scheduler_queue(Approval::Given);
        }
        TaskChange::AwaitPreemption { assignment, victim_count } if is_awaiting_scheduler => {
            let victims = format_count(victim_count as u64, "preemptible task");
            let message = format!("Making room: {victims} must stop first.");
            transition.enter_state(LifecycleState::Queued, Reason::MakingRoom, message);
            transition.task.assignment = Some(assignment);
        }
        TaskChange::TakeSweepTurn(approval) if transition.task.reason() == Reason::AwaitingSweep => {
            transition.join_scheduler_queue(approval)
        }
        TaskChange::FitsCapacityAgain(approval) if transition.task.exceeds_capacity() => {
            transition.join_scheduler_queue(approval)
        }
        TaskChange::Reject(cause) if state == LifecycleState::Queued => {
            transition.enter_state(LifecycleState::Ended(FinalState::Failed), cause.reason, cause.message);
        }
        TaskChange::Admit { attempt, warnings }
            if is_awaiting_scheduler && attempt.number == transition.task.attempt_number() + 1 =>
        {
            transition.admit(*attempt, warnings);
        }

        // Reports about the live attempt.
        TaskChange::Observe { attempt, observations } if transition.task.is_live_attempt(attempt) => {
            transition.apply_observations(observations, policy)
        }
        TaskChange::Interrupt { attempt, cause }
            if transition.task.is_live_attempt(attempt) && state.after_release().is_none() =>
        {
            transition.interrupt_attempt(&cause, policy);
        }
        TaskChange::Stall { attempt, report, has_later_checkpoint }
            if transition.task.is_live_attempt(attempt)
                && state == LifecycleState::Running
                && !transition.task.is_exempt_from_stall_timeout() =>
        {
            transition.stop_stalled_attempt(*report, has_later_checkpoint, policy)
        }
        TaskChange::ReleaseAttempt { attempt, checkpoint_time } if transition.task.is_live_attempt(attempt) => {
            transition.release_attempt(checkpoint_time, policy)
        }
        TaskChange::RecordFinding { attempt, finding }
            if transition.task.is_live_attempt(attempt) && state == LifecycleState::Running =>
        {
            transition.record_finding(finding)
        }
        TaskChange::SetStartCheckpoint { attempt, checkpoint, warning } if transition.task.is_live_attempt(attempt) => {
            transition.set_start_checkpoint(checkpoint, warning)
        }
        TaskChange::AddReplicaWarnings { attempt, replica, warnings } if transition.task.is_live_attempt(attempt) => {
            transition.add_replica_warnings(&replica, warnings)
        }
        TaskChange::KeepFailedReplica { attempt, replica, exit_code }
            if transition.task.is_live_attempt(attempt) && state.after_release().is_none() =>
        {
            transition.keep_failed_replica(replica, exit_code)
        }

        // Reports about other tasks.
        TaskChange::StopEarly { message } if state.after_kill() != state => {
            transition.task.exit_code = None;
            transition.enter_state(state.after_kill(), Reason::StoppedEarly, message);
        }
        TaskChange::ResolveDependency { dependency, outcome, approval } => {
            transition.resolve_dependency(dependency, outcome, approval)
        }
        TaskChange::FollowJob(job) => transition.follow_job(&job, policy),

        // Recovery after the database was restored from a backup.
        TaskChange::PauseAfterRestore => transition.pause_after_restore(),
        TaskChange::AdoptAttempt(attempt)
            if state == LifecycleState::Paused && attempt.number > transition.task.attempt_number() =>
        {
            transition.adopt_attempt(*attempt)
        }

        // A change whose guard above did not hold is late or repeated, and does nothing.
        TaskChange::Kill { .. }
        | TaskChange::StopEarly { .. }
        | TaskChange::RecordFinding { .. }
        | TaskChange::SetStartCheckpoint { .. }
        | TaskChange::AddReplicaWarnings { .. }
        | TaskChange::KeepFailedReplica { .. }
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
        | TaskChange::Stall { .. }
        | TaskChange::ReleaseAttempt { .. } => {}
    }
    Ok(transition.events)
}

/// Returns the event that records a task's deletion. Fails unless the task has ended.
pub fn delete(task: &Task, by: &str, now: Timestamp) -> Result<Event> {
    if !task.state().has_ended() {
        return Err(wrong_state_error(task, "kill it before you delete it"));
    }
    Ok(build_event(task, EventType::Deleted, Reason::Unspecified, format!("Deleted by {by}."), now))
}

/// Builds an event that reports the task's present state.
pub fn state_event(task: &Task, now: Timestamp) -> Event {
    Event { exit_code: task.exit_code, ..build_event(task, EventType::State, task.reason(), task.message.clone(), now) }
}

/// Builds the error for a request that the task's state does not allow: "task ID is RUNNING; `explanation`".
pub fn wrong_state_error(task: &Task, explanation: &str) -> Error {
    let destination = match LifecycleState::from_task(task).after_release() {
        Some(next) => format!(", on its way to {}", next.to_proto().as_str()),
        None => String::new(),
    };
    let message = format!("task {} is {}{destination}; {explanation}", task.id, task.state().as_str());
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
    /// The number of the latest attempt, or 0 before the first attempt.
    pub fn attempt_number(&self) -> i32 {
        self.attempts.last().map_or(0, |attempt| attempt.number)
    }

    /// Returns how long the task has run in all its attempts, or `None` if the task has never started.
    pub fn run_time(&self, now: Timestamp) -> Option<Duration> {
        let earlier = self.earlier_run_time.and_then(|duration| Duration::try_from(duration).ok());
        let latest = self.attempts.last().and_then(|attempt| {
            let end = time::from_proto(attempt.end_time).unwrap_or(now);
            Some(time::duration_until(end, time::from_proto(attempt.start_time)?))
        });
        earlier.into_iter().chain(latest).reduce(Duration::saturating_add)
    }

    /// Returns when the latest attempt started to run, unless that attempt has ended or has yet to start.
    pub fn running_since(&self) -> Option<Timestamp> {
        time::from_proto(self.attempts.last().filter(|attempt| attempt.end_time.is_none())?.start_time)
    }

    /// Sets the task's priority, and the copy of the priority in the task's spec.
    pub fn set_priority(&mut self, priority: i32) {
        self.priority = priority;
        if let Some(spec) = &mut self.spec {
            spec.priority = Some(priority);
        }
    }

    /// Finds the latest attempt's replica with this name, or its first replica if `name` is empty. Returns `None`
    /// before the first attempt, and an error if the attempt has no such replica.
    pub fn replica(&self, name: &str) -> Result<Option<&Replica>> {
        let Some(attempt) = self.attempts.last() else { return Ok(None) };
        let wanted_name = canonical_name(name);
        let found = attempt.replicas.iter().find(|replica| name.is_empty() || replica.name == wanted_name);
        found.map(Some).ok_or_else(|| Error::NotFound(format!("task {} has no replica {}", self.id, quoted(name))))
    }

    pub fn is_preemptible(&self) -> bool {
        self.spec.as_ref().is_some_and(|spec| spec.preemptible())
    }

    /// Whether the task is queued and waits for no other task, so that the scheduler decides when it starts.
    pub fn is_awaiting_scheduler(&self) -> bool {
        self.state() == TaskState::Queued && !self.reason().waits_for_other_tasks()
    }

    /// Whether the task is queued, and could not start even if nothing else ran.
    pub fn exceeds_capacity(&self) -> bool {
        self.state() == TaskState::Queued && self.reason().exceeds_capacity()
    }

    /// Whether the attempt with this number is the latest, and is starting, running or stopping.
    pub fn is_live_attempt(&self, attempt: i32) -> bool {
        self.state().is_live() && self.attempt_number() == attempt
    }
}
