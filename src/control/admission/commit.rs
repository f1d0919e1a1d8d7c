//! This module turns each decision of the admission loop into a write to the store.

use std::sync::Arc;

use crate::{
    clock,
    control::Controller,
    domain::{
        Error, Result,
        base::{
            id::{AttemptId, TaskId},
            time,
        },
        lifecycle::{Cause, MonitorFinding, TaskChange},
        tenancy::directory::Directory,
    },
    launcher,
    metrics::METRICS,
    plan,
    plan::AttemptPlan,
    proto::{Assignment, Reason, Task},
    scheduler::SchedulingDecision,
};

/// The message that a queued task shows while the scheduler reserves resources for it.
const RESERVATION_MESSAGE: &str =
    "It has a reservation: freed resources are kept for it, unless a task ahead of it needs them.";

/// Something that the admission loop has decided to do about one task.
pub enum AdmissionAction {
    /// Approve a task that was over its owner's GPU quota, and now fits.
    Approve(TaskId),
    /// Give a job one of its sweep's `max_parallel` slots.
    TakeSweepSlot(TaskId),
    /// Check again whether a task may start. The task waits with the reason `NOT_ALLOWED`, for example because its
    /// owner has lost access to its virtual cluster.
    RecheckNotAllowed(TaskId),
    /// Pause an attempt whose GPUs are idle, because another task can start on them.
    FreeIdleGpus(AttemptId),
    /// Store a decision of the scheduler, such as an admission or a preemption.
    ApplyDecision(SchedulingDecision),
}

/// Stores an action. If the task has changed or was deleted meanwhile, the action has no effect, and the scheduler
/// learns of that change from the event log.
pub async fn commit_action(control: &Controller, directory: &Arc<Directory>, action: AdmissionAction) -> Result<()> {
    let committed = match action {
        AdmissionAction::Approve(id) => control.store.approve_if_within_quota(id).await,
        AdmissionAction::TakeSweepSlot(id) => control.store.take_sweep_turn(id).await,
        AdmissionAction::RecheckNotAllowed(id) => recheck_not_allowed(control, directory, id).await,
        AdmissionAction::FreeIdleGpus(AttemptId { task, number }) => {
            let change = TaskChange::RecordFinding { attempt: number, finding: MonitorFinding::IdleGpusNeeded };
            control.store.apply_change(task, change).await.map(drop)
        }
        AdmissionAction::ApplyDecision(decision) => commit_decision(control, directory, decision).await,
    };
    match committed {
        Ok(()) | Err(Error::NotFound(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

/// Returns the task to the scheduler if it may start now, and otherwise stores the current reason why it may not.
async fn recheck_not_allowed(control: &Controller, directory: &Arc<Directory>, id: TaskId) -> Result<()> {
    let task = control.store.get_task(id).await?;
    let refusal = plan_next_attempt(control, directory, &task, &Assignment::default()).err();
    control.store.apply_change(id, refusal.unwrap_or(TaskChange::SetWaitReason(None))).await.map(drop)
}

/// Stores one decision of the scheduler. If the task turns out not to be allowed to start, the reason is stored
/// instead.
async fn commit_decision(control: &Controller, directory: &Arc<Directory>, decision: SchedulingDecision) -> Result<()> {
    let id = decision.task();
    let change = match decision {
        SchedulingDecision::Admit(_, assignment) => {
            let task = control.store.get_task(id).await?;
            match plan_next_attempt(control, directory, &task, &assignment) {
                Ok(plan) => return commit_admission(control, &task, &plan).await,
                Err(refusal) => refusal,
            }
        }
        SchedulingDecision::Preempt(preemption) => {
            // No task is preempted for a task that would then not be allowed to start.
            let preemptor = control.store.get_task(id).await?;
            match plan_next_attempt(control, directory, &preemptor, &preemption.assignment) {
                Ok(_) => return control.store.preempt(preemption).await,
                Err(refusal) => refusal,
            }
        }
        SchedulingDecision::Reserve(_) => {
            TaskChange::SetWaitReason(Some(Cause::new(Reason::Reserved, RESERVATION_MESSAGE)))
        }
        SchedulingDecision::SetAside(_, cause) => TaskChange::SetWaitReason(Some(cause)),
        SchedulingDecision::ReturnToQueue(_) => TaskChange::SetWaitReason(None),
    };
    control.store.apply_change(id, change).await.map(drop)
}

/// Stores the new attempt with all its replicas, and measures how long the task waited in the queue.
async fn commit_admission(control: &Controller, task: &Task, plan: &AttemptPlan) -> Result<()> {
    let admitted =
        control.store.apply_change(plan.attempt.task, launcher::admission_change(&*control.launcher, plan)).await?;
    let queued_at = time::from_proto(task.attempts.last().map_or(task.create_time, |last| last.end_time));
    if let Some(queued_at) = queued_at
        && admitted.attempt_number() > task.attempt_number()
    {
        METRICS.queue_wait_durations.observe(time::duration_until(clock::now(), queued_at).as_secs_f64());
    }
    Ok(())
}

/// Plans the task's next attempt. If the task may not start, the error is the change that records why.
fn plan_next_attempt(
    control: &Controller,
    directory: &Arc<Directory>,
    task: &Task,
    assignment: &Assignment,
) -> Result<AttemptPlan, TaskChange> {
    let plan = plan::plan_next_attempt(task, directory, assignment);
    let plan =
        plan.and_then(|plan| control.launcher.check_task_inputs(&plan.inputs).map(|()| plan).map_err(Error::refused));
    plan.map_err(|error| match error {
        Error::Internal(_) => {
            TaskChange::Reject(Cause::new(Reason::Unreadable, format!("Its stored spec cannot be run: {error}.")))
        }
        _ => {
            let message = format!("It may not start: {error}. Wait for that to change, or kill the task.");
            TaskChange::SetWaitReason(Some(Cause::new(Reason::NotAllowed, message)))
        }
    })
}
