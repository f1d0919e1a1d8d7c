//! From a decision to the write that makes it true.

use std::sync::Arc;

use crate::{
    control::Controller,
    domain::{
        Error, Result,
        base::{id::TaskId, time},
        lifecycle::{Cause, TaskChange},
        tenancy::directory::Directory,
    },
    launcher,
    metrics::METRICS,
    plan,
    plan::AttemptPlan,
    proto::{Assignment, Reason, Task},
    scheduler::SchedulingDecision,
};

const RESERVATION_MESSAGE: &str =
    "It has a reservation: what comes free is kept for it, unless a task ahead of it needs that.";

pub enum AdmissionAction {
    Approve(TaskId),
    TakeSweepSlot(TaskId),
    RecheckNotAllowed(TaskId),
    ApplyDecision(SchedulingDecision),
}

/// A task that has changed meanwhile ignores the step, and its event corrects the scheduler.
pub async fn commit_action(control: &Controller, directory: &Arc<Directory>, step: AdmissionAction) -> Result<()> {
    let committed = async {
        let (id, change) = match step {
            AdmissionAction::Approve(id) => return control.store.approve_if_within_quota(id).await,
            AdmissionAction::TakeSweepSlot(id) => return control.store.take_sweep_turn(id).await,
            AdmissionAction::RecheckNotAllowed(id) => (
                id,
                plan_next_attempt(control, directory, &control.store.get_task(id).await?, &Assignment::default())
                    .err()
                    .unwrap_or(TaskChange::SetWaitReason(None)),
            ),
            AdmissionAction::ApplyDecision(SchedulingDecision::Admit(id, assignment)) => {
                let task = control.store.get_task(id).await?;
                match plan_next_attempt(control, directory, &task, &assignment) {
                    Ok(plan) => return commit_admission(control, &task, &plan).await,
                    Err(instead) => (id, instead),
                }
            }
            // Nobody is evicted for a task that would then not be allowed to start.
            AdmissionAction::ApplyDecision(SchedulingDecision::Preempt(eviction)) => {
                match plan_next_attempt(
                    control,
                    directory,
                    &control.store.get_task(eviction.preemptor).await?,
                    &eviction.assignment,
                ) {
                    Ok(_) => return control.store.preempt(eviction).await,
                    Err(instead) => (eviction.preemptor, instead),
                }
            }
            AdmissionAction::ApplyDecision(SchedulingDecision::Reserve(id)) => {
                (id, TaskChange::SetWaitReason(Some(Cause::new(Reason::Reserved, RESERVATION_MESSAGE))))
            }
            AdmissionAction::ApplyDecision(SchedulingDecision::SetAside(id, cause)) => {
                (id, TaskChange::SetWaitReason(Some(cause)))
            }
            AdmissionAction::ApplyDecision(SchedulingDecision::ReturnToQueue(id)) => {
                (id, TaskChange::SetWaitReason(None))
            }
        };
        control.store.apply_change(id, change).await.map(drop)
    };
    match committed.await {
        Ok(()) | Err(Error::NotFound(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

async fn commit_admission(control: &Controller, task: &Task, plan: &AttemptPlan) -> Result<()> {
    let admitted =
        control.store.apply_change(plan.attempt.task, launcher::admission_change(&*control.launcher, plan)).await?;
    let since = time::from_proto(task.attempts.last().map_or(task.create_time, |last| last.end_time));
    if let Some(since) = since.filter(|_| admitted.attempt_number() > task.attempt_number()) {
        METRICS.queue_wait_durations.observe(time::duration_until(jiff::Timestamp::now(), since).as_secs_f64());
    }
    Ok(())
}

/// The plan of the task's next attempt, or the change that says why it has none.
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
            let message = format!("It may not start: {error}. It waits until that changes; or kill it.");
            TaskChange::SetWaitReason(Some(Cause::new(Reason::NotAllowed, message)))
        }
    })
}
