//! Feeds the scheduler from the event log, commits its decisions, and keeps a driver for every live task.

use std::{collections::HashMap, convert::Infallible, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::{Control, LIVE, Retry, drive};
use crate::{
    domain::{
        Error, Result,
        id::TaskId,
        lifecycle::{Cause, Change},
        time,
    },
    launcher, plan,
    proto::{Reason, TaskState},
    scheduler::{Claim, Decision, Scheduler, Standing},
    store::Summary,
};

/// Decisions in flight together share a commit.
const CONCURRENT_DECISIONS: usize = 64;

struct Admission {
    control: Arc<Control>,
    scheduler: Scheduler,
    drivers: HashMap<TaskId, AbortOnDropHandle<()>>,
    retry: Retry,
}

pub async fn run(control: &Arc<Control>) {
    let mut admission = Admission {
        control: control.clone(),
        scheduler: Scheduler::default(),
        drivers: HashMap::new(),
        retry: Retry::default(),
    };
    loop {
        let Err(error) = admission.follow().await;
        sleep(admission.retry.after("admit tasks", &error)).await;
    }
}

impl Admission {
    /// After an error nobody knows what was committed, so the scheduler is built anew.
    async fn follow(&mut self) -> Result<Infallible> {
        let store = self.control.store.clone();
        let (mut bell, mut capacity) = (store.listen(None), self.control.launcher.capacity());
        let mut cursor = store.last_event().await?;
        self.scheduler = Scheduler::default();
        let mut earlier = std::mem::take(&mut self.drivers);
        for state in LIVE.into_iter().chain([TaskState::Queued]) {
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
            let known = capacity.borrow_and_update().clone();
            let decisions =
                known.as_ref().map(|capacity| self.scheduler.decide(capacity, Timestamp::now())).unwrap_or_default();
            let control = &self.control;
            let commit = |decision| commit(control, decision);
            stream::iter(decisions).map(Ok).try_for_each_concurrent(CONCURRENT_DECISIONS, commit).await?;
            self.retry = Retry::default();

            let wake = self.scheduler.next_wake().filter(|_| known.is_some());
            tokio::select! {
                () = bell.rung() => {}
                Ok(()) = capacity.changed() => {}
                () = sleep(wake.map_or(Duration::MAX, |wake| time::until(wake, Timestamp::now()))) => {}
            }
        }
    }

    fn note(&mut self, id: TaskId, summary: Option<&Summary>) {
        let standing = match summary {
            Some(task) if task.state.is_live() => Standing::Holds(task.need),
            Some(task) if task.state == TaskState::Queued => {
                let set_aside = task.reason == Reason::ExceedsCapacity;
                Standing::Waits(Claim { place: task.place, need: task.need, not_before: task.retry_time, set_aside })
            }
            _ => Standing::Absent,
        };
        self.scheduler.set(id, standing);
        if let Standing::Holds(_) = standing {
            let driver = || AbortOnDropHandle::new(tokio::spawn(drive::run(self.control.clone(), id)));
            self.drivers.entry(id).or_insert_with(driver);
        } else {
            self.drivers.remove(&id);
        }
    }
}

/// A task that has changed meanwhile ignores the decision, and its event corrects the scheduler.
async fn commit(control: &Control, decision: Decision) -> Result<()> {
    let committed = async {
        let (id, change) = match decision {
            Decision::Admit(id) => match plan::next_attempt(&control.store.task(id).await?) {
                Ok(plan) => (id, launcher::admission(&*control.launcher, &plan)),
                Err(error) => (
                    id,
                    Change::Reject(Cause::new(Reason::Unreadable, format!("Its stored spec cannot be run: {error}."))),
                ),
            },
            Decision::SetAside(id, excess) => {
                let message =
                    format!("It cannot start: {excess}. It waits until that changes; or kill it and ask for less.");
                (id, Change::Hold(Some(Cause::new(Reason::ExceedsCapacity, message))))
            }
            Decision::Restore(id) => (id, Change::Hold(None)),
        };
        control.store.apply(id, change).await
    };
    match committed.await {
        Ok(_) | Err(Error::NotFound(_)) => Ok(()),
        Err(error) => Err(error),
    }
}
