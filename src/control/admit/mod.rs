//! Feeds the scheduler from the event log, asks it after each change, and keeps a driver for every live task.
//! A server that does not lead feeds it too, and asks it only to answer questions.

mod commit;
mod questions;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
pub use questions::{Oracle, Questions};
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use self::commit::{Step, commit};
use super::{Control, DISK_CHECK_INTERVAL, Retry, drive, namespace_quota};
use crate::{
    domain::{Result, id::TaskId, time, vc::VcId},
    proto::{Reason, TaskState},
    scheduler::{Approvals, Outcome, Scheduler, Stake, Standing, Sweeps, Turn},
    store::Summary,
};

/// Decisions in flight together share a commit.
const CONCURRENT_DECISIONS: usize = 64;
const RETRIES_PER_ROUND: usize = 256;

/// All that is derived from the store.
struct Queue {
    scheduler: Scheduler,
    approvals: Approvals,
    sweeps: Sweeps,
    /// Queued tasks that their owners may not run as things stand. They are out of the scheduler.
    barred: HashSet<TaskId>,
    /// Those of them that have not been tried against the directory as it is.
    to_retry: HashSet<TaskId>,
    /// The virtual clusters whose GPU tasks the scheduler is told are preemptible.
    borrowing_vcs: BTreeSet<VcId>,
}

struct Admission<'a> {
    control: Arc<Control>,
    leads: bool,
    questions: &'a mut Questions,
    /// For each live task; a follower's are `None`.
    drivers: HashMap<TaskId, Option<AbortOnDropHandle<()>>>,
    /// For each queued task that its namespace's ResourceQuota has refused. Only the leader has any.
    quota_waits: HashMap<TaskId, AbortOnDropHandle<()>>,
    retry: Retry,
}

pub async fn run(control: &Arc<Control>, questions: &mut Questions, leads: bool) {
    let mut admission = Admission {
        control: control.clone(),
        leads,
        questions,
        drivers: HashMap::new(),
        quota_waits: HashMap::new(),
        retry: Retry::default(),
    };
    loop {
        if let Err(error) = admission.follow().await {
            sleep(admission.retry.after("admit tasks", &error)).await;
        }
    }
}

impl Admission<'_> {
    async fn load(&mut self) -> Result<Queue> {
        let (approvals, sweeps, barred, to_retry) = Default::default();
        let borrowing_vcs = self.control.store.directory().await?.borrowing_vcs();
        let scheduler = Scheduler::new(self.control.scheduling.clone());
        let mut queue = Queue { scheduler, approvals, sweeps, barred, to_retry, borrowing_vcs };
        let mut earlier = std::mem::take(&mut self.drivers);
        self.quota_waits.clear();
        let (store, waiting) = (self.control.store.clone(), [TaskState::Queued, TaskState::Unapproved]);
        let note = |summary: &Summary| {
            self.drivers.extend(earlier.remove_entry(&summary.id));
            self.note(&mut queue, summary.id, Some(summary));
        };
        store.visit(&[&TaskState::LIVE[..], &waiting].concat(), note).await?;
        Ok(queue)
    }

    /// Returns when the queue must be built anew: after an error, since nobody knows what was committed, and when the
    /// set of `borrowing_vcs` changes.
    async fn follow(&mut self) -> Result<()> {
        let (control, store) = (self.control.clone(), self.control.store.clone());
        let (mut bell, mut capacity) = (store.listen(None), control.launcher.capacity());
        let (mut directories, mut revision) = (store.watch_directory(), None);
        let mut cursor = store.last_event().await?;
        let horizon = Timestamp::now().checked_sub(control.scheduling.memory()).unwrap_or_default();
        let (mut spans, mut has_new_spans) = (store.spans_before(horizon, cursor).await?, true);
        let mut queue = self.load().await?;
        let mut disk_problem = None;
        loop {
            // Whoever asks now is answered from all that was committed before.
            self.questions.collect();
            let note = |id, summary: Option<&Summary>| {
                has_new_spans |= self.drivers.contains_key(&id);
                self.note(&mut queue, id, summary);
            };
            store.changed(&mut cursor, note).await?;
            while has_new_spans {
                let (page, more) = store.spans(&mut spans).await?;
                page.iter().for_each(|span| queue.scheduler.charge(span));
                has_new_spans = more;
            }
            let (known, directory) = (capacity.borrow_and_update().clone(), directories.borrow_and_update().clone());
            let Queue { scheduler, approvals, sweeps, barred, to_retry, borrowing_vcs } = &mut queue;
            if revision.replace(directory.revision()) != Some(directory.revision()) {
                if *borrowing_vcs != directory.borrowing_vcs() {
                    return Ok(());
                }
                to_retry.clone_from(barred);
                scheduler.set_rules(directory.all_vcs());
                control.launcher.attend(&Vec::from_iter(directory.all_vcs().map(|vc| vc.message().namespace.as_str())));
            }
            // What is left of a full disk is for stopping and deleting tasks, so nothing is decided until there is room.
            match (store.check_disk_room(), disk_problem.take()) {
                // The disk has room again. Returning the old error makes `run` rebuild the queue, which repeats the
                // decisions that were skipped.
                (Ok(()), Some(earlier)) => return Err(earlier),
                (checked, _) => disk_problem = checked.err(),
            }
            let decides = self.leads && disk_problem.is_none();
            let (questions, replies) = self.questions.take();
            let decide = |capacity| scheduler.decide_and_explain(capacity, Timestamp::now(), &questions);
            let (Outcome { decisions, wake }, answers) =
                known.as_ref().filter(|_| decides || !questions.is_empty()).map(decide).unwrap_or_default();
            replies.into_iter().zip(answers).for_each(|(reply, answers)| _ = reply.send(answers));
            let mut steps: Vec<_> = decisions.into_iter().map(Step::Decided).collect();
            steps.extend(
                approvals
                    .due(&directory)
                    .into_iter()
                    .map(Step::Approve)
                    .chain(to_retry.extract_if(|_| true).take(RETRIES_PER_ROUND).map(Step::Retry)),
            );
            steps.extend(sweeps.due().into_iter().map(Step::TakeTurn));
            steps.retain(|_| decides);
            let wait = match disk_problem {
                Some(_) => DISK_CHECK_INTERVAL,
                None => wake.map_or(Duration::MAX, |wake| time::until(wake, Timestamp::now())),
            };
            let commit = |step| commit(&control, &directory, step);
            stream::iter(steps).map(Ok).try_for_each_concurrent(CONCURRENT_DECISIONS, commit).await?;
            self.retry = Retry::default();

            tokio::select! {
                () = bell.rung() => {}
                () = tokio::task::yield_now(), if !to_retry.is_empty() => {}
                Ok(()) = capacity.changed() => {}
                Ok(()) = directories.changed() => {}
                () = self.questions.arrive() => {}
                () = sleep(wait) => {}
            }
        }
    }

    fn note(&mut self, queue: &mut Queue, id: TaskId, summary: Option<&Summary>) {
        let is_barred =
            summary.is_some_and(|task| task.state == TaskState::Queued && task.reason == Reason::NotAllowed);
        for set in [&mut queue.barred, &mut queue.to_retry] {
            _ = if is_barred { set.insert(id) } else { set.remove(&id) };
        }
        let stake = |task: &Summary| {
            let stake = match task.ask.demand.charge() {
                gpus @ 1.. if task.state.is_charged(task.reason) => Stake::Charged(gpus),
                gpus if task.state == TaskState::Unapproved => Stake::Unapproved(gpus, task.rank),
                _ => return None,
            };
            Some(((task.ask.demand.vc, task.ask.owner.clone()), stake))
        };
        queue.approvals.set(id, summary.and_then(stake));

        let queued_reason = summary.filter(|task| task.state == TaskState::Queued).map(|task| task.reason);
        if queued_reason == Some(Reason::NamespaceQuota) && self.leads {
            let wait =
                || AbortOnDropHandle::new(tokio::spawn(namespace_quota::wait_for_room(self.control.clone(), id)));
            self.quota_waits.entry(id).or_insert_with(wait);
        } else {
            self.quota_waits.remove(&id);
        }
        let is_for_scheduler = !queued_reason.is_some_and(Reason::waits_outside_scheduler);
        let standing = summary.filter(|_| is_for_scheduler).map_or(Standing::Absent, Summary::standing);
        let standing = standing.with_replaced_ask(|ask| ask.preemptible_if_borrowing(&queue.borrowing_vcs));
        if let Standing::Holds(_) = standing {
            let driver = || AbortOnDropHandle::new(tokio::spawn(drive::run(self.control.clone(), id)));
            self.drivers.entry(id).or_insert_with(|| self.leads.then(driver));
        } else {
            self.drivers.remove(&id);
        }
        queue.scheduler.set(id, standing);
        let turn = |task: &Summary| match task.reason {
            Reason::AwaitingSweep => Some(Turn::Awaited(task.rank)),
            reason => {
                let has_turn = matches!(task.state, TaskState::Unapproved | TaskState::Queued) || task.state.is_live();
                (has_turn && !reason.awaits_others()).then_some(Turn::Taken)
            }
        };
        queue.sweeps.set(id, summary.and_then(|task| task.cap.zip(turn(task))));
    }
}
