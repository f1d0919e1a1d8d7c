//! From a decision to the write that makes it true.

use std::sync::Arc;

use crate::{
    control::Control,
    domain::{
        Error, Result,
        directory::Directory,
        id::TaskId,
        lifecycle::{Cause, Change},
    },
    launcher,
    plan::{self, Plan},
    proto::{Assignment, Reason},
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
            Step::Retry(id) => {
                (id, plan(control, directory, id, &Assignment::default()).await?.err().unwrap_or(Change::Hold(None)))
            }
            Step::Decided(Decision::Admit(id, assignment)) => match plan(control, directory, id, &assignment).await? {
                Ok(plan) => (id, launcher::admission(&*control.launcher, &plan)),
                Err(instead) => (id, instead),
            },
            // Nobody is evicted for a task that would then not be allowed to start.
            Step::Decided(Decision::Evict(eviction)) => {
                match plan(control, directory, eviction.heir, &eviction.assignment).await? {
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

/// The plan of the task's next attempt, or the change that says why it has none.
async fn plan(
    control: &Control,
    directory: &Arc<Directory>,
    id: TaskId,
    assignment: &Assignment,
) -> Result<Result<Plan, Change>> {
    let plan = plan::next_attempt(&control.store.task(id).await?, directory, assignment);
    let plan = plan.and_then(|plan| control.launcher.check(&plan.supplies).map(|()| plan).map_err(Error::refused));
    Ok(plan.map_err(|error| match error {
        Error::Internal(_) => {
            Change::Reject(Cause::new(Reason::Unreadable, format!("Its stored spec cannot be run: {error}.")))
        }
        _ => {
            let message = format!("It may not start: {error}. It waits until that changes; or kill it.");
            Change::Hold(Some(Cause::new(Reason::NotAllowed, message)))
        }
    }))
}
