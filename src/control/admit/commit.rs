//! From a decision to the write that makes it true.

use std::sync::Arc;

use crate::{
    control::Control,
    domain::{
        Error, Result,
        directory::Directory,
        id::TaskId,
        lifecycle::{Cause, Change},
        time,
    },
    launcher,
    metrics::METRICS,
    plan::{self, Plan},
    proto::{Assignment, Reason, Task},
    scheduler::Decision,
};

const RESERVED: &str = "It has a reservation: what comes free is kept for it, unless a task ahead of it needs that.";

pub enum Step {
    Approve(TaskId),
    TakeTurn(TaskId),
    Retry(TaskId),
    Decided(Decision),
}

/// A task that has changed meanwhile ignores the step, and its event corrects the scheduler.
pub async fn commit(control: &Control, directory: &Arc<Directory>, step: Step) -> Result<()> {
    let committed = async {
        let (id, change) = match step {
            Step::Approve(id) => return control.store.reconsider(id).await,
            Step::TakeTurn(id) => return control.store.take_turn(id).await,
            Step::Retry(id) => (
                id,
                plan(control, directory, &control.store.task(id).await?, &Assignment::default())
                    .err()
                    .unwrap_or(Change::Hold(None)),
            ),
            Step::Decided(Decision::Admit(id, assignment)) => {
                let task = control.store.task(id).await?;
                match plan(control, directory, &task, &assignment) {
                    Ok(plan) => return admit(control, &task, &plan).await,
                    Err(instead) => (id, instead),
                }
            }
            // Nobody is evicted for a task that would then not be allowed to start.
            Step::Decided(Decision::Evict(eviction)) => {
                match plan(control, directory, &control.store.task(eviction.heir).await?, &eviction.assignment) {
                    Ok(_) => return control.store.evict(eviction).await,
                    Err(instead) => (eviction.heir, instead),
                }
            }
            Step::Decided(Decision::Reserve(id)) => (id, Change::Hold(Some(Cause::new(Reason::Reserved, RESERVED)))),
            Step::Decided(Decision::SetAside(id, cause)) => (id, Change::Hold(Some(cause))),
            Step::Decided(Decision::Restore(id)) => (id, Change::Hold(None)),
        };
        control.store.apply(id, change).await.map(drop)
    };
    match committed.await {
        Ok(()) | Err(Error::NotFound(_)) => Ok(()),
        Err(error) => Err(error),
    }
}

async fn admit(control: &Control, task: &Task, plan: &Plan) -> Result<()> {
    let admitted = control.store.apply(plan.attempt.task, launcher::admission(&*control.launcher, plan)).await?;
    let since = time::from_proto(task.attempts.last().map_or(task.create_time, |last| last.end_time));
    if let Some(since) = since.filter(|_| admitted.attempt_number() > task.attempt_number()) {
        METRICS.queue_waits.observe(time::until(jiff::Timestamp::now(), since).as_secs_f64());
    }
    Ok(())
}

/// The plan of the task's next attempt, or the change that says why it has none.
fn plan(control: &Control, directory: &Arc<Directory>, task: &Task, assignment: &Assignment) -> Result<Plan, Change> {
    let plan = plan::next_attempt(task, directory, assignment);
    let plan = plan.and_then(|plan| control.launcher.check(&plan.supplies).map(|()| plan).map_err(Error::refused));
    plan.map_err(|error| match error {
        Error::Internal(_) => {
            Change::Reject(Cause::new(Reason::Unreadable, format!("Its stored spec cannot be run: {error}.")))
        }
        _ => {
            let message = format!("It may not start: {error}. It waits until that changes; or kill it.");
            Change::Hold(Some(Cause::new(Reason::NotAllowed, message)))
        }
    })
}
