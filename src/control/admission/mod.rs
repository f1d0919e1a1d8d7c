//! The admission loop connects the scheduler to the store.
//!
//! The loop follows the store's event log, tells the scheduler about each task that has changed, runs a scheduling
//! cycle, and commits the decisions. Those commits come back as events, which is the only way that the scheduler learns
//! that its decisions took effect. The loop also keeps one attempt reconciler running for every live task, which is a
//! task that is starting, running or stopping.
//!
//! A server that is not the leader keeps a scheduler up to date too, but runs a cycle only to explain why tasks wait.

mod commit;
mod explain_queries;
pub(crate) mod namespace_quota;
mod restricted_capacity;

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

pub use explain_queries::{ExplainQueryReceiver, ExplainQuerySender};
use futures::{StreamExt, TryStreamExt, stream};
use tokio::{sync::watch, time::sleep};
use tokio_util::task::AbortOnDropHandle;

use self::{
    commit::{AdmissionAction, commit_action},
    restricted_capacity::RestrictedCapacityCache,
};
use super::{Controller, DISK_CHECK_INTERVAL, RetryBackoff, attempt_reconciler};
use crate::{
    clock,
    domain::{
        Result,
        base::{
            id::{AttemptId, TaskId, VcId},
            time,
        },
        cluster::node::ClusterCapacity,
        tenancy::directory::Directory,
    },
    metrics::METRICS,
    proto::{Reason, TaskState},
    scheduler::{
        ApprovalTracker, CycleOutcome, Scheduler, SchedulingState, SweepLimiter, SweepSlot, UserInVc, UserQuotaCharge,
    },
    store::TaskSummary,
};

/// How many decisions are committed at once. Decisions that are in flight together share a commit.
const CONCURRENT_DECISIONS: usize = 64;
/// How many of `AdmissionState::tasks_to_recheck` one cycle checks.
const NOT_ALLOWED_RECHECKS_PER_CYCLE: usize = 256;
/// How long the loop lets changes gather after a cycle in which tasks only joined the queue, and none could start. A
/// burst of submissions then takes a few large reads of the store, and not a read for each commit.
const SUBMISSION_BATCHING_DELAY: Duration = Duration::from_millis(25);

/// The state that the loop derives from the store. It can be thrown away and rebuilt at any time.
struct AdmissionState {
    scheduler: Scheduler,
    /// Finds the unapproved tasks that now fit their owners' GPU quotas.
    approvals: ApprovalTracker,
    /// Finds the jobs that may go ahead under their sweeps' `max_parallel`.
    sweeps: SweepLimiter,
    /// The queued tasks that their owners may not run at present. The scheduler does not know of them.
    not_allowed_tasks: HashSet<TaskId>,
    /// The tasks in `not_allowed_tasks` that have not been checked against the current directory, which holds the
    /// users, the virtual clusters and their access rules.
    tasks_to_recheck: HashSet<TaskId>,
    /// The virtual clusters that have no GPU quota while others have one. Their tasks only borrow GPUs, so their GPU
    /// tasks are all given to the scheduler as preemptible.
    borrowing_vcs: BTreeSet<VcId>,
    /// The virtual clusters that limit each user's GPUs. To save memory, `approvals` is told what a task counts against
    /// its owner's quota only in these.
    vcs_with_user_quota: BTreeSet<VcId>,
}

fn vcs_with_user_quota(directory: &Directory) -> BTreeSet<VcId> {
    directory.all_vcs().filter(|vc| vc.quota.gpus_per_user.is_some()).map(|vc| vc.id()).collect()
}

impl AdmissionState {
    /// Decides to pause those of `idle_attempts` whose GPUs would let a waiting task start.
    fn pauses_for_idle_gpus(
        &mut self,
        idle_attempts: Vec<AttemptId>,
        capacity: &ClusterCapacity,
    ) -> Vec<AdmissionAction> {
        if idle_attempts.is_empty() {
            return Vec::new();
        }
        let idle_tasks = Vec::from_iter(idle_attempts.iter().map(|attempt| attempt.task));
        let blocking_tasks = self.scheduler.idle_tasks_blocking_queue(&idle_tasks, capacity, clock::now());
        let to_pause = idle_attempts.into_iter().filter(|attempt| blocking_tasks.contains(&attempt.task));
        to_pause.map(AdmissionAction::FreeIdleGpus).collect()
    }
}

/// The parts of the loop that outlast a rebuild of its `AdmissionState`.
struct AdmissionLoop<'a> {
    control: Arc<Controller>,
    is_leader: bool,
    explain_queries: &'a mut ExplainQueryReceiver,
    /// The attempts that were past their `gpu_idle_timeout` at the latest measurement, longest idle first.
    idle_attempts: watch::Receiver<Vec<AttemptId>>,
    /// The reconciler of each live task. A follower has an entry for each live task too, but runs no reconciler.
    reconcilers: HashMap<TaskId, Option<AbortOnDropHandle<()>>>,
    /// For each queued task that its namespace's ResourceQuota has refused, the loop that waits for room in that quota.
    /// The map is empty on a follower.
    namespace_quota_waits: HashMap<TaskId, AbortOnDropHandle<()>>,
    retry: RetryBackoff,
}

/// Runs the admission loop until the future is dropped, which also stops the reconcilers.
pub async fn run(
    control: &Arc<Controller>,
    explain_queries: &mut ExplainQueryReceiver,
    idle_attempts: watch::Receiver<Vec<AttemptId>>,
    is_leader: bool,
) {
    let mut admission = AdmissionLoop {
        control: control.clone(),
        is_leader,
        explain_queries,
        idle_attempts,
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
    /// Builds the state from all waiting and live tasks in the store. The reconcilers of tasks that are still live keep
    /// running.
    async fn load_state(&mut self) -> Result<AdmissionState> {
        let directory = self.control.store.directory().await?;
        let mut state = AdmissionState {
            scheduler: Scheduler::new(self.control.scheduler_settings.clone()),
            approvals: ApprovalTracker::default(),
            sweeps: SweepLimiter::default(),
            not_allowed_tasks: HashSet::new(),
            tasks_to_recheck: HashSet::new(),
            borrowing_vcs: directory.borrowing_vcs(),
            vcs_with_user_quota: vcs_with_user_quota(&directory),
        };
        let mut earlier_reconcilers = std::mem::take(&mut self.reconcilers);
        self.namespace_quota_waits.clear();

        let store = self.control.store.clone();
        let task_states = [&TaskState::LIVE[..], &[TaskState::Queued, TaskState::Unapproved]].concat();
        let add_task = |summary: &TaskSummary| {
            self.reconcilers.extend(earlier_reconcilers.remove_entry(&summary.id));
            self.apply_task_change(&mut state, summary.id, Some(summary));
        };
        store.visit_tasks_in_states(&task_states, add_task).await?;
        Ok(state)
    }

    /// Loads the state, and then schedules after every change. Returns when the state must be rebuilt: after an error,
    /// because it is then unknown what was committed, and when `borrowing_vcs` or `vcs_with_user_quota` changes.
    async fn schedule_until_rebuild(&mut self) -> Result<()> {
        let control = self.control.clone();
        let store = self.control.store.clone();
        let mut task_changes = store.subscribe_to_task_changes(None);
        let mut capacity_changes = control.launcher.capacity();
        let mut directory_changes = store.watch_directory();
        let mut directory_revision = None;
        let mut event_cursor = store.last_event_seq().await?;
        let usage_since = clock::now().checked_sub(control.scheduler_settings.fair_share_window()).unwrap_or_default();
        let mut usage_cursor = store.gpu_usage_cursor_at(usage_since, event_cursor).await?;
        let mut may_have_new_usage = true;
        let mut state = self.load_state().await?;
        let mut disk_problem = None;
        let mut capacity_cache = RestrictedCapacityCache::default();
        let mut idle_attempts = Vec::<AttemptId>::new();
        loop {
            // Queries are received before the store is read, so that an answer reflects all that was committed before
            // its query was sent.
            self.explain_queries.receive_waiting_queries();
            let mut has_queued_task_changed = false;
            let mut has_other_task_changed = false;
            let apply_change = |id, summary: Option<&TaskSummary>| {
                let was_live = self.reconcilers.contains_key(&id);
                // Only a task that was live can have ended an attempt, and so have added GPU usage.
                may_have_new_usage |= was_live;
                if !was_live && summary.is_some_and(|task| task.state == TaskState::Queued) {
                    has_queued_task_changed = true;
                } else {
                    has_other_task_changed = true;
                }
                self.apply_task_change(&mut state, id, summary);
            };
            store.visit_changed_tasks(&mut event_cursor, apply_change).await?;
            while may_have_new_usage {
                let (usage_periods, has_more) = store.read_gpu_usage(&mut usage_cursor).await?;
                usage_periods.iter().for_each(|period| state.scheduler.record_fair_share_usage(period));
                may_have_new_usage = has_more;
            }

            let directory = directory_changes.borrow_and_update().clone();
            let launcher_capacity = capacity_changes.borrow_and_update().clone();
            let capacity =
                launcher_capacity.map(|nodes| capacity_cache.apply(nodes, directory.node_restrictions().collect()));
            if directory_revision != Some(directory.revision()) {
                directory_revision = Some(directory.revision());
                if state.borrowing_vcs != directory.borrowing_vcs()
                    || state.vcs_with_user_quota != vcs_with_user_quota(&directory)
                {
                    return Ok(());
                }
                state.tasks_to_recheck.clone_from(&state.not_allowed_tasks);
                state.scheduler.set_vc_policies(directory.all_vcs());
                let namespaces = Vec::from_iter(directory.all_vcs().map(|vc| vc.message().namespace.as_str()));
                control.launcher.watch_namespaces(&namespaces);
            }

            // The last space on a full disk is kept for stopping and deleting tasks, so nothing is decided until space
            // has been freed.
            match (store.check_disk_space(), disk_problem.take()) {
                // The disk has space again. Returning the old error makes `run` rebuild the state, which repeats the
                // decisions that were skipped.
                (Ok(()), Some(earlier_problem)) => return Err(earlier_problem),
                (disk_check, _) => disk_problem = disk_check.err(),
            }
            let may_decide = self.is_leader && disk_problem.is_none();

            let pauses = match &capacity {
                Some(capacity) if may_decide => {
                    state.pauses_for_idle_gpus(std::mem::take(&mut idle_attempts), capacity)
                }
                _ => Vec::new(),
            };
            idle_attempts.clear();

            let (queries, replies) = self.explain_queries.take_queries();
            let (CycleOutcome { decisions, next_cycle_at, free_gpus }, answers) = match &capacity {
                Some(capacity) if may_decide || !queries.is_empty() => {
                    let _timer = METRICS.cycle_durations.start_timer();
                    state.scheduler.run_cycle_and_explain(capacity, clock::now(), &queries)
                }
                _ => Default::default(),
            };
            *control.free_gpus.lock() = free_gpus;
            for (reply, answers) in replies.into_iter().zip(answers) {
                _ = reply.send(answers);
            }

            let mut actions: Vec<_> = decisions.into_iter().map(AdmissionAction::ApplyDecision).collect();
            actions.extend(state.approvals.take_approvable_tasks(&directory).into_iter().map(AdmissionAction::Approve));
            let rechecks = state.tasks_to_recheck.extract_if(|_| true).take(NOT_ALLOWED_RECHECKS_PER_CYCLE);
            actions.extend(rechecks.map(AdmissionAction::RecheckNotAllowed));
            actions.extend(state.sweeps.grant_free_slots().into_iter().map(AdmissionAction::TakeSweepSlot));
            actions.extend(pauses);
            if !may_decide {
                actions.clear();
            }
            let wait = match disk_problem {
                Some(_) => DISK_CHECK_INTERVAL,
                None => next_cycle_at.map_or(Duration::MAX, |next| time::duration_until(next, clock::now())),
            };
            let is_queue_only_growing = has_queued_task_changed && !has_other_task_changed && actions.is_empty();
            let commit = |action| commit_action(&control, &directory, action);
            stream::iter(actions).map(Ok).try_for_each_concurrent(CONCURRENT_DECISIONS, commit).await?;
            self.retry = RetryBackoff::default();

            let wait_for_task_changes = async {
                if is_queue_only_growing {
                    sleep(SUBMISSION_BATCHING_DELAY).await;
                }
                task_changes.notified().await;
            };
            tokio::select! {
                () = wait_for_task_changes => {}
                () = tokio::task::yield_now(), if !state.tasks_to_recheck.is_empty() => {}
                Ok(()) = capacity_changes.changed() => {}
                Ok(()) = directory_changes.changed() => {}
                Ok(()) = self.idle_attempts.changed() => idle_attempts.clone_from(&self.idle_attempts.borrow()),
                () = self.explain_queries.wait_for_query() => {}
                () = sleep(wait) => {}
            }
        }
    }

    /// Brings the state and the task's background loops up to date with one task. A deleted task has no `summary`.
    fn apply_task_change(&mut self, state: &mut AdmissionState, id: TaskId, summary: Option<&TaskSummary>) {
        let queued_reason = summary.filter(|task| task.state == TaskState::Queued).map(|task| task.reason);
        if queued_reason == Some(Reason::NotAllowed) {
            state.not_allowed_tasks.insert(id);
            state.tasks_to_recheck.insert(id);
        } else {
            state.not_allowed_tasks.remove(&id);
            state.tasks_to_recheck.remove(&id);
        }
        let affects_approvals = |task: &&TaskSummary| {
            task.state == TaskState::Unapproved || state.vcs_with_user_quota.contains(&task.request.demand.vc)
        };
        state.approvals.set_task_charge(id, summary.filter(affects_approvals).and_then(user_quota_charge));

        if queued_reason.is_some_and(Reason::waits_for_namespace_quota) && self.is_leader {
            self.namespace_quota_waits.entry(id).or_insert_with(|| {
                let wait = namespace_quota::wait_for_namespace_quota(self.control.clone(), id);
                AbortOnDropHandle::new(tokio::spawn(wait))
            });
        } else {
            self.namespace_quota_waits.remove(&id);
        }

        let is_for_scheduler = !queued_reason.is_some_and(Reason::waits_outside_scheduler);
        let scheduling_state = summary
            .filter(|_| is_for_scheduler)
            .map_or(SchedulingState::Absent, TaskSummary::scheduling_state)
            .with_replaced_request(|request| request.preemptible_if_borrowing(&state.borrowing_vcs));
        if let SchedulingState::Live(_) = scheduling_state {
            let spawn_reconciler =
                || AbortOnDropHandle::new(tokio::spawn(attempt_reconciler::run(self.control.clone(), id)));
            self.reconcilers.entry(id).or_insert_with(|| self.is_leader.then(spawn_reconciler));
        } else {
            self.reconcilers.remove(&id);
        }
        state.scheduler.set_task_state(id, scheduling_state);
        state.sweeps.set_job_slot(id, summary.and_then(|task| task.sweep_limit.zip(sweep_slot(task))));
    }
}

/// Returns the task's owner, and the GPUs that the task counts against the owner's quota or would count once approved.
/// Returns `None` if the task neither counts nor waits for approval.
fn user_quota_charge(task: &TaskSummary) -> Option<(UserInVc, UserQuotaCharge)> {
    let charge = match task.request.demand.charged_gpus() {
        gpus @ 1.. if task.state.counts_towards_user_quota(task.reason) => UserQuotaCharge::Charged(gpus),
        gpus if task.state == TaskState::Unapproved => UserQuotaCharge::Unapproved(gpus, task.rank),
        _ => return None,
    };
    Some(((task.request.demand.vc, task.request.owner.clone()), charge))
}

/// Whether a job waits for one of its sweep's `max_parallel` slots or holds a slot. Returns `None` if it does neither.
fn sweep_slot(task: &TaskSummary) -> Option<SweepSlot> {
    if task.reason == Reason::AwaitingSweep {
        return Some(SweepSlot::Awaited(task.rank));
    }
    let is_under_way = matches!(task.state, TaskState::Unapproved | TaskState::Queued) || task.state.is_live();
    (is_under_way && !task.reason.waits_for_other_tasks()).then_some(SweepSlot::Taken)
}
