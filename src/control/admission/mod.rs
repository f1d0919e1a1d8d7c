//! Feeds the scheduler from the event log, asks it after each change, and keeps a driver for every live task.
//! A server that does not lead feeds it too, and asks it only to answer questions.

mod commit;
mod explain_queries;
pub(crate) mod namespace_quota;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

pub use explain_queries::{ExplainQueryReceiver, ExplainQuerySender};
use futures::{StreamExt, TryStreamExt, stream};
use jiff::Timestamp;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use self::commit::{AdmissionAction, commit_action};
use super::{Controller, DISK_CHECK_INTERVAL, RetryBackoff, attempt_reconciler};
use crate::{
    domain::{
        Result,
        base::{id::TaskId, time},
        tenancy::vc::VcId,
    },
    proto::{Reason, TaskState},
    scheduler::{ApprovalTracker, CycleOutcome, Scheduler, SchedulingState, SweepLimiter, SweepSlot, UserQuotaCharge},
    store::TaskSummary,
};

/// Decisions in flight together share a commit.
const CONCURRENT_DECISIONS: usize = 64;
const NOT_ALLOWED_RECHECKS_PER_CYCLE: usize = 256;

/// All that is derived from the store.
struct AdmissionState {
    scheduler: Scheduler,
    approvals: ApprovalTracker,
    sweeps: SweepLimiter,
    /// Queued tasks that their owners may not run as things stand. They are out of the scheduler.
    not_allowed_tasks: HashSet<TaskId>,
    /// Those of them that have not been tried against the directory as it is.
    tasks_to_recheck: HashSet<TaskId>,
    /// The virtual clusters whose GPU tasks the scheduler is told are preemptible.
    borrowing_vcs: BTreeSet<VcId>,
}

struct AdmissionLoop<'a> {
    control: Arc<Controller>,
    is_leader: bool,
    explain_queries: &'a mut ExplainQueryReceiver,
    /// For each live task; a follower's are `None`.
    reconcilers: HashMap<TaskId, Option<AbortOnDropHandle<()>>>,
    /// For each queued task that its namespace's ResourceQuota has refused. Only the leader has any.
    namespace_quota_waits: HashMap<TaskId, AbortOnDropHandle<()>>,
    retry: RetryBackoff,
}

pub async fn run(control: &Arc<Controller>, questions: &mut ExplainQueryReceiver, leads: bool) {
    let mut admission = AdmissionLoop {
        control: control.clone(),
        is_leader: leads,
        explain_queries: questions,
        reconcilers: HashMap::new(),
        namespace_quota_waits: HashMap::new(),
        retry: RetryBackoff::default(),
    };
    loop {
        if let Err(error) = admission.schedule_until_rebuild().await {
            sleep(admission.retry.delay_after_failure("admit tasks", &error)).await;
        }
    }
}

impl AdmissionLoop<'_> {
    async fn load_state(&mut self) -> Result<AdmissionState> {
        let (approvals, sweeps, barred, to_retry) = Default::default();
        let borrowing_vcs = self.control.store.directory().await?.borrowing_vcs();
        let scheduler = Scheduler::new(self.control.scheduler_settings.clone());
        let mut queue = AdmissionState {
            scheduler,
            approvals,
            sweeps,
            not_allowed_tasks: barred,
            tasks_to_recheck: to_retry,
            borrowing_vcs,
        };
        let mut earlier = std::mem::take(&mut self.reconcilers);
        self.namespace_quota_waits.clear();
        let (store, waiting) = (self.control.store.clone(), [TaskState::Queued, TaskState::Unapproved]);
        let note = |summary: &TaskSummary| {
            self.reconcilers.extend(earlier.remove_entry(&summary.id));
            self.apply_task_change(&mut queue, summary.id, Some(summary));
        };
        store.visit_tasks_in_states(&[&TaskState::LIVE[..], &waiting].concat(), note).await?;
        Ok(queue)
    }

    /// Returns when the queue must be built anew: after an error, since nobody knows what was committed, and when the
    /// set of `borrowing_vcs` changes.
    async fn schedule_until_rebuild(&mut self) -> Result<()> {
        let (control, store) = (self.control.clone(), self.control.store.clone());
        let (mut bell, mut capacity) = (store.subscribe_to_task_changes(None), control.launcher.capacity());
        let (mut directories, mut revision) = (store.watch_directory(), None);
        let mut cursor = store.last_event_seq().await?;
        let horizon = Timestamp::now().checked_sub(control.scheduler_settings.fair_share_window()).unwrap_or_default();
        let (mut spans, mut has_new_spans) = (store.gpu_usage_cursor_at(horizon, cursor).await?, true);
        let mut queue = self.load_state().await?;
        let mut disk_problem = None;
        loop {
            // Whoever asks now is answered from all that was committed before.
            self.explain_queries.receive_waiting_queries();
            let note = |id, summary: Option<&TaskSummary>| {
                has_new_spans |= self.reconcilers.contains_key(&id);
                self.apply_task_change(&mut queue, id, summary);
            };
            store.visit_changed_tasks(&mut cursor, note).await?;
            while has_new_spans {
                let (page, more) = store.read_gpu_usage(&mut spans).await?;
                page.iter().for_each(|span| queue.scheduler.record_fair_share_usage(span));
                has_new_spans = more;
            }
            let (known, directory) = (capacity.borrow_and_update().clone(), directories.borrow_and_update().clone());
            let AdmissionState {
                scheduler,
                approvals,
                sweeps,
                not_allowed_tasks: barred,
                tasks_to_recheck: to_retry,
                borrowing_vcs,
            } = &mut queue;
            if revision.replace(directory.revision()) != Some(directory.revision()) {
                if *borrowing_vcs != directory.borrowing_vcs() {
                    return Ok(());
                }
                to_retry.clone_from(barred);
                scheduler.set_vc_policies(directory.all_vcs());
                control
                    .launcher
                    .watch_namespaces(&Vec::from_iter(directory.all_vcs().map(|vc| vc.message().namespace.as_str())));
            }
            // What is left of a full disk is for stopping and deleting tasks, so nothing is decided until there is room.
            match (store.check_disk_space(), disk_problem.take()) {
                // The disk has room again. Returning the old error makes `run` rebuild the queue, which repeats the
                // decisions that were skipped.
                (Ok(()), Some(earlier)) => return Err(earlier),
                (checked, _) => disk_problem = checked.err(),
            }
            let decides = self.is_leader && disk_problem.is_none();
            let (questions, replies) = self.explain_queries.take_queries();
            let decide = |capacity| scheduler.run_cycle_and_explain(capacity, Timestamp::now(), &questions);
            let (CycleOutcome { decisions, next_cycle_at: wake }, answers) =
                known.as_ref().filter(|_| decides || !questions.is_empty()).map(decide).unwrap_or_default();
            replies.into_iter().zip(answers).for_each(|(reply, answers)| _ = reply.send(answers));
            let mut steps: Vec<_> = decisions.into_iter().map(AdmissionAction::ApplyDecision).collect();
            steps.extend(
                approvals.take_approvable_tasks(&directory).into_iter().map(AdmissionAction::Approve).chain(
                    to_retry
                        .extract_if(|_| true)
                        .take(NOT_ALLOWED_RECHECKS_PER_CYCLE)
                        .map(AdmissionAction::RecheckNotAllowed),
                ),
            );
            steps.extend(sweeps.grant_free_slots().into_iter().map(AdmissionAction::TakeSweepSlot));
            steps.retain(|_| decides);
            let wait = match disk_problem {
                Some(_) => DISK_CHECK_INTERVAL,
                None => wake.map_or(Duration::MAX, |wake| time::duration_until(wake, Timestamp::now())),
            };
            let commit = |step| commit_action(&control, &directory, step);
            stream::iter(steps).map(Ok).try_for_each_concurrent(CONCURRENT_DECISIONS, commit).await?;
            self.retry = RetryBackoff::default();

            tokio::select! {
                () = bell.notified() => {}
                () = tokio::task::yield_now(), if !to_retry.is_empty() => {}
                Ok(()) = capacity.changed() => {}
                Ok(()) = directories.changed() => {}
                () = self.explain_queries.wait_for_query() => {}
                () = sleep(wait) => {}
            }
        }
    }

    fn apply_task_change(&mut self, queue: &mut AdmissionState, id: TaskId, summary: Option<&TaskSummary>) {
        let is_barred =
            summary.is_some_and(|task| task.state == TaskState::Queued && task.reason == Reason::NotAllowed);
        for set in [&mut queue.not_allowed_tasks, &mut queue.tasks_to_recheck] {
            _ = if is_barred { set.insert(id) } else { set.remove(&id) };
        }
        let stake = |task: &TaskSummary| {
            let stake = match task.request.demand.charged_gpus() {
                gpus @ 1.. if task.state.counts_towards_user_quota(task.reason) => UserQuotaCharge::Charged(gpus),
                gpus if task.state == TaskState::Unapproved => UserQuotaCharge::Unapproved(gpus, task.rank),
                _ => return None,
            };
            Some(((task.request.demand.vc, task.request.owner.clone()), stake))
        };
        queue.approvals.set_task_charge(id, summary.and_then(stake));

        let queued_reason = summary.filter(|task| task.state == TaskState::Queued).map(|task| task.reason);
        if queued_reason == Some(Reason::NamespaceQuota) && self.is_leader {
            let wait = || {
                AbortOnDropHandle::new(tokio::spawn(namespace_quota::wait_for_namespace_quota(
                    self.control.clone(),
                    id,
                )))
            };
            self.namespace_quota_waits.entry(id).or_insert_with(wait);
        } else {
            self.namespace_quota_waits.remove(&id);
        }
        let is_for_scheduler = !queued_reason.is_some_and(Reason::waits_outside_scheduler);
        let standing =
            summary.filter(|_| is_for_scheduler).map_or(SchedulingState::Absent, TaskSummary::scheduling_state);
        let standing = standing.with_replaced_request(|ask| ask.preemptible_if_borrowing(&queue.borrowing_vcs));
        if let SchedulingState::Live(_) = standing {
            let driver = || AbortOnDropHandle::new(tokio::spawn(attempt_reconciler::run(self.control.clone(), id)));
            self.reconcilers.entry(id).or_insert_with(|| self.is_leader.then(driver));
        } else {
            self.reconcilers.remove(&id);
        }
        queue.scheduler.set_task_state(id, standing);
        let turn = |task: &TaskSummary| match task.reason {
            Reason::AwaitingSweep => Some(SweepSlot::Awaited(task.rank)),
            reason => {
                let has_turn = matches!(task.state, TaskState::Unapproved | TaskState::Queued) || task.state.is_live();
                (has_turn && !reason.waits_for_other_tasks()).then_some(SweepSlot::Taken)
            }
        };
        queue.sweeps.set_job_slot(id, summary.and_then(|task| task.sweep_limit.zip(turn(task))));
    }
}
