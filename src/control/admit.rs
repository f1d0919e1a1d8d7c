//! Feeds the scheduler from the event log, commits its decisions, and keeps a driver for every live task.

use std::{
    cmp::Reverse,
    collections::{HashMap, HashSet},
    convert::Infallible,
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{Control, Retry, drive};
use crate::{
    domain::{
        Error, Result,
        directory::Directory,
        id::TaskId,
        lifecycle::{Cause, Change},
        time,
    },
    launcher,
    plan::{self, Plan},
    proto::{Reason, TaskState},
    scheduler::{Approvals, Claim, Decision, Rank, Scheduler, Stake, Standing, Sweeps, Turn},
    store::Summary,
};

/// Decisions in flight together share a commit.
const CONCURRENT_DECISIONS: usize = 64;

/// All that is derived from the store.
#[derive(Default)]
struct Queue {
    scheduler: Scheduler,
    approvals: Approvals,
    sweeps: Sweeps,
    /// Queued tasks that their owners may not run as things stand. They are out of the scheduler.
    barred: HashSet<TaskId>,
    /// Those of them that have not been tried against the directory as it is.
    to_retry: HashSet<TaskId>,
}

struct Admission {
    control: Arc<Control>,
    queue: Queue,
    drivers: HashMap<TaskId, AbortOnDropHandle<()>>,
    retry: Retry,
}

enum Step {
    Approve(TaskId),
    TakeTurn(TaskId),
    Retry(TaskId),
    Decided(Decision),
}

pub async fn run(control: &Arc<Control>) {
    let mut admission = Admission {
        control: control.clone(),
        queue: Queue::default(),
        drivers: HashMap::new(),
        retry: Retry::default(),
    };
    loop {
        let Err(error) = admission.follow().await;
        sleep(admission.retry.after("admit tasks", &error)).await;
    }
}

impl Admission {
    /// After an error nobody knows what was committed, so the queue is built anew.
    async fn follow(&mut self) -> Result<Infallible> {
        let store = self.control.store.clone();
        let (mut bell, mut capacity) = (store.listen(None), self.control.launcher.capacity());
        let (mut directories, mut revision) = (store.watch_directory(), None);
        store.directory().await?;
        let mut cursor = store.last_event().await?;
        self.queue = Queue::default();
        let mut earlier = std::mem::take(&mut self.drivers);
        for state in TaskState::LIVE.into_iter().chain([TaskState::Queued, TaskState::Unapproved]) {
            let mut after = 0;
            while let page @ [.., last] = store.in_state(state, after).await?.as_slice() {
                after = last.place;
                for summary in page {
                    self.drivers.extend(earlier.remove_entry(&summary.id));
                    self.note(summary.id, Some(summary));
                }
            }
        }
        drop(earlier);

        loop {
            let (changed, more) = store.changed(&mut cursor).await?;
            changed.iter().for_each(|(id, summary)| self.note(*id, summary.as_ref()));
            if more {
                continue;
            }
            let (known, directory) = (capacity.borrow_and_update().clone(), directories.borrow_and_update().clone());
            let (control, Queue { scheduler, approvals, sweeps, barred, to_retry }) = (&self.control, &mut self.queue);
            if revision.replace(directory.revision()) != Some(directory.revision()) {
                to_retry.clone_from(barred);
                control.launcher.attend(&Vec::from_iter(directory.all_vcs().map(|vc| vc.message().namespace.as_str())));
            }
            let decisions = known.iter().flat_map(|capacity| scheduler.decide(capacity, &directory, Timestamp::now()));
            let mut steps: Vec<_> = decisions.map(Step::Decided).collect();
            steps.extend(
                approvals.due(&directory).into_iter().map(Step::Approve).chain(to_retry.drain().map(Step::Retry)),
            );
            steps.extend(sweeps.due().into_iter().map(Step::TakeTurn));
            let commit = |step| commit(control, &directory, step);
            stream::iter(steps).map(Ok).try_for_each_concurrent(CONCURRENT_DECISIONS, commit).await?;
            self.retry = Retry::default();

            let wake = scheduler.next_wake().filter(|_| known.is_some());
            tokio::select! {
                () = bell.rung() => {}
                Ok(()) = capacity.changed() => {}
                Ok(()) = directories.changed() => {}
                () = sleep(wake.map_or(Duration::MAX, |wake| time::until(wake, Timestamp::now()))) => {}
            }
        }
    }

    fn note(&mut self, id: TaskId, summary: Option<&Summary>) {
        let rank = |task: &Summary| Rank { priority: Reverse(task.priority), place: task.place };
        let queued = summary.filter(|task| task.state == TaskState::Queued);
        let is_barred = queued.is_some_and(|task| task.reason == Reason::NotAllowed);
        for set in [&mut self.queue.barred, &mut self.queue.to_retry] {
            _ = if is_barred { set.insert(id) } else { set.remove(&id) };
        }

        let stake = |task: &Summary| match task.demand.charge() {
            gpus @ 1.. if task.state.is_charged(task.reason) => Some(Stake::Charged(gpus)),
            gpus if task.state == TaskState::Unapproved => Some(Stake::Unapproved(gpus, rank(task))),
            _ => None,
        };
        self.queue.approvals.set(
            id,
            summary
                .and_then(|task| Some((stake(task)?, task)))
                .map(|(stake, task)| ((task.demand.vc, task.owner.clone()), stake)),
        );

        let standing = match (summary, queued) {
            (Some(task), _) if task.state.is_live() => Standing::Holds(task.demand.clone()),
            (_, Some(task)) if !is_barred && !task.reason.awaits_others() => Standing::Waits(Claim {
                rank: rank(task),
                demand: task.demand.clone(),
                not_before: task.retry_time,
                set_aside: task.reason.sets_aside(),
            }),
            _ => Standing::Absent,
        };
        if let Standing::Holds(_) = standing {
            let driver = || AbortOnDropHandle::new(tokio::spawn(drive::run(self.control.clone(), id)));
            self.drivers.entry(id).or_insert_with(driver);
        } else {
            self.drivers.remove(&id);
        }
        self.queue.scheduler.set(id, standing);
        let turn = |task: &Summary| match task.reason {
            Reason::AwaitingSweep => Some(Turn::Awaited(rank(task))),
            reason => (task.state == TaskState::Unapproved || task.state.is_charged(reason)).then_some(Turn::Taken),
        };
        self.queue.sweeps.set(id, summary.and_then(|task| task.cap.zip(turn(task))));
    }
}

/// A task that has changed meanwhile ignores the step, and its event corrects the scheduler.
async fn commit(control: &Control, directory: &Arc<Directory>, step: Step) -> Result<()> {
    let committed = async {
        let (id, change) = match step {
            Step::Approve(id) => return control.store.reconsider(id).await,
            Step::TakeTurn(id) => return control.store.take_turn(id).await,
            Step::Retry(id) => (id, plan(control, directory, id, "").await?.err().unwrap_or(Change::Hold(None))),
            Step::Decided(Decision::Admit(id, gpu_type)) => match plan(control, directory, id, &gpu_type).await? {
                Ok(plan) => (id, launcher::admission(&*control.launcher, &plan)),
                Err(instead) => (id, instead),
            },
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
    gpu_type: &str,
) -> Result<Result<Plan, Change>> {
    let plan = plan::next_attempt(&control.store.task(id).await?, directory, gpu_type);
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
