//! Who starts when and where, and who gives way. Pure: standings, nodes, quotas and the time in, decisions out.
//!
//! It keeps only what it is told. All else is derived anew in each `Round`, and a decision counts once it has come back
//! as a standing. So a restart changes nothing.

mod approvals;
mod cycle;
mod explain;
mod fair_share;
mod placement;
mod queue;
mod resources;
mod sweep_limits;
mod task_state;
mod unschedulable;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    mem::take,
    sync::Arc,
    time::Duration,
};

pub use approvals::{ApprovalTracker, UserInVc, UserQuotaCharge};
pub use explain::{ExplainAnswer, ExplainDepth, ExplainQuery, ExplainSubject};
pub use fair_share::GpuUsageSpan;
use jiff::Timestamp;
use serde::Deserialize;
pub use sweep_limits::{SweepLimit, SweepLimiter, SweepSlot};
pub use task_state::{LastDecision, LiveAttempt, QueueRank, SchedulingRequest, SchedulingState, WaitingTask};

use self::{
    cycle::{QueueScanCache, SchedulingCycle},
    explain::WaitExplainer,
    fair_share::FairShareUsage,
    placement::{NodeAllocations, NodeIndex},
    queue::SchedulingQueue,
    resources::Resources,
};
use crate::{
    domain::{
        base::{
            error::{AtField, require},
            id::TaskId,
            yaml,
        },
        cluster::node::ClusterCapacity,
        lifecycle::Cause,
        tenancy::{
            quota::VcQuota,
            vc::{Vc, VcId},
        },
    },
    proto::Assignment,
};

/// Unix milliseconds, or a span of them.
type Millis = i64;

fn duration_to_millis(duration: Duration) -> Millis {
    duration.as_millis() as Millis
}

fn millis_to_timestamp(time: Millis) -> Timestamp {
    Timestamp::from_millisecond(time).unwrap_or(Timestamp::MAX)
}

/// The `scheduler` section of the configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SchedulerSettings {
    /// Without it the cluster is one pool of GPUs, and Kubernetes chooses the nodes.
    pub node_fit: bool,
    /// How long a preemptible task runs before it can be evicted.
    #[serde(deserialize_with = "yaml::duration_or_zero")]
    pub min_run_time: Duration,
    /// Until a task is so old, any other may pass it.
    #[serde(deserialize_with = "yaml::duration_or_zero")]
    pub reserve_after: Duration,
    #[serde(deserialize_with = "yaml::duration")]
    pub usage_half_life: Duration,
}

impl Default for SchedulerSettings {
    fn default() -> Self {
        Self {
            node_fit: true,
            min_run_time: Duration::from_secs(30),
            reserve_after: Duration::from_secs(5 * 60),
            usage_half_life: Duration::from_secs(24 * 3600),
        }
    }
}

impl SchedulerSettings {
    pub fn validate(&self) -> crate::domain::Result<()> {
        require(duration_to_millis(self.usage_half_life) > 0, || "must be more than 0".into())
            .at_field("usage_half_life")
    }

    /// Use that ended longer ago counts too little to be read.
    pub fn fair_share_window(&self) -> Duration {
        self.usage_half_life * 10
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum SchedulingDecision {
    Admit(TaskId, Assignment),
    /// All of it or nothing.
    Preempt(Preemption),
    /// What comes free is kept for it, and it stays ahead of the others of its priority.
    Reserve(TaskId),
    /// It cannot start however long it waits, so it blocks nobody.
    SetAside(TaskId, Cause),
    /// It was set aside, or its room is gone. It waits its turn again.
    ReturnToQueue(TaskId),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Preemption {
    pub preemptor: TaskId,
    pub assignment: Assignment,
    pub victims: Vec<PreemptionVictim>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct PreemptionVictim {
    pub task: TaskId,
    pub attempt: i32,
    pub cause: Cause,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct CycleOutcome {
    pub decisions: Vec<SchedulingDecision>,
    /// When to decide again if nothing changes.
    pub next_cycle_at: Option<Timestamp>,
}

#[derive(Debug, PartialEq)]
struct VcPolicy {
    vc: VcId,
    name: String,
    quota: VcQuota,
    is_drained: bool,
}

/// What every round reads of it is not behind a pointer.
struct LiveTaskRecord {
    task: TaskId,
    live_attempt: LiveAttempt,
    allocations: NodeAllocations,
    resources: Resources,
    preemptible: bool,
    gpu_type: Arc<str>,
    max_run_time: Option<Millis>,
}

/// Where a task is kept that is not in the queue.
enum TaskLocation {
    LiveTasks(VcId, i64),
    Preemptors(i64),
    BackingOff(Timestamp),
}

pub struct Scheduler {
    settings: SchedulerSettings,
    node_index: NodeIndex,
    /// By virtual cluster. Team 0 stands for those that are not among them, and team 1 is the first that is.
    vc_policies: Vec<VcPolicy>,
    scan_cache: QueueScanCache,

    queue: SchedulingQueue,
    /// These two are in the order of their places, so that no decision depends on the order of the news.
    live_tasks: BTreeMap<(VcId, i64), LiveTaskRecord>,
    preemptors: BTreeMap<i64, (TaskId, WaitingTask)>,
    backing_off: BTreeMap<(Timestamp, TaskId), WaitingTask>,
    task_locations: HashMap<TaskId, TaskLocation>,
    /// Those that holders have had.
    interned_gpu_types: HashSet<Arc<str>>,
    fair_share_usage: FairShareUsage,
    now: Timestamp,
}

impl Scheduler {
    pub fn new(settings: SchedulerSettings) -> Self {
        let (fleet, rules, looks, gpu_types, queue, holders, heirs, delayed, shelves, now) = Default::default();
        let recent = FairShareUsage::new(settings.usage_half_life);
        Self {
            settings,
            node_index: fleet,
            vc_policies: rules,
            scan_cache: looks,
            interned_gpu_types: gpu_types,
            queue,
            live_tasks: holders,
            preemptors: heirs,
            backing_off: delayed,
            task_locations: shelves,
            fair_share_usage: recent,
            now,
        }
    }

    pub fn set_task_state(&mut self, task: TaskId, standing: SchedulingState) {
        self.mark_vc_changed(&ExplainSubject::Existing(task));
        match self.task_locations.remove(&task) {
            Some(TaskLocation::LiveTasks(vc, place)) => drop(self.live_tasks.remove(&(vc, place))),
            Some(TaskLocation::Preemptors(place)) => drop(self.preemptors.remove(&place)),
            Some(TaskLocation::BackingOff(time)) => drop(self.backing_off.remove(&(time, task))),
            None => self.queue.remove(task),
        }
        let shelf = match standing {
            SchedulingState::Absent => return,
            SchedulingState::Live(tenure) => {
                let (SchedulingRequest { demand, max_run_time: run_time, .. }, berths) =
                    (&*tenure.request, self.node_index.attempt_allocations(&tenure));
                let (vc, place, need, preemptible) =
                    (demand.vc, tenure.rank.submission_order, demand.requested.into(), demand.is_preemptible);
                let gpu_type = self
                    .interned_gpu_types
                    .get(&*tenure.assignment.gpu_type)
                    .cloned()
                    .unwrap_or_else(|| tenure.assignment.gpu_type.as_str().into());
                self.interned_gpu_types.insert(gpu_type.clone());
                self.live_tasks.insert(
                    (vc, place),
                    LiveTaskRecord {
                        task,
                        allocations: berths,
                        resources: need,
                        preemptible,
                        gpu_type,
                        max_run_time: run_time.map(duration_to_millis),
                        live_attempt: tenure,
                    },
                );
                TaskLocation::LiveTasks(vc, place)
            }
            SchedulingState::Waiting(claim @ WaitingTask { last_decision: LastDecision::Preemptor(_), rank, .. }) => {
                self.preemptors.insert(rank.submission_order, (task, claim));
                TaskLocation::Preemptors(rank.submission_order)
            }
            SchedulingState::Waiting(claim @ WaitingTask { not_before: Some(time), .. }) if time > self.now => {
                self.backing_off.insert((time, task), claim);
                TaskLocation::BackingOff(time)
            }
            SchedulingState::Waiting(claim) => return self.queue.insert(task, claim),
        };
        self.task_locations.insert(task, shelf);
        self.mark_vc_changed(&ExplainSubject::Existing(task));
    }

    /// Makes the next round look at its virtual cluster. The queue tells of its own changes.
    fn mark_vc_changed(&mut self, subject: &ExplainSubject) {
        let vc = match subject {
            ExplainSubject::Proposed(claim) => Some(claim.request.demand.vc),
            ExplainSubject::Existing(task) => match self.task_locations.get(task) {
                Some(TaskLocation::LiveTasks(vc, _)) => Some(*vc),
                Some(TaskLocation::Preemptors(place)) => Some(self.preemptors[place].1.request.demand.vc),
                Some(TaskLocation::BackingOff(_)) => None,
                None => self.queue.find_task(*task).map(|(line, _)| line.request.demand.vc),
            },
        };
        self.queue.changed_vcs.extend(vc);
    }

    /// Counts an attempt that has ended towards its owner's recent use.
    pub fn record_fair_share_usage(&mut self, span: &GpuUsageSpan) {
        self.fair_share_usage.record_span(span);
    }

    /// Takes all virtual clusters.
    pub fn set_vc_policies<'v>(&mut self, vcs: impl IntoIterator<Item = &'v Vc>) {
        let rules = |vc: &Vc| VcPolicy {
            vc: vc.id(),
            name: vc.name().to_owned(),
            quota: vc.quota.clone(),
            is_drained: vc.message().drained,
        };
        let mut rules = Vec::from_iter(vcs.into_iter().map(rules));
        rules.sort_by_key(|rules| rules.vc);
        if rules.len() != self.vc_policies.len()
            || rules.iter().zip(&self.vc_policies).any(|(new, old)| new.vc != old.vc)
        {
            self.scan_cache = QueueScanCache::new(rules.len() + 1);
        }
        for new in rules
            .iter()
            .filter(|new| self.vc_policies.get(vc_index_of(&self.vc_policies, new.vc).wrapping_sub(1)) != Some(new))
        {
            self.queue.request_vc_recheck(new.vc);
        }
        self.vc_policies = rules;
    }

    pub fn run_cycle(&mut self, capacity: &ClusterCapacity, now: Timestamp) -> CycleOutcome {
        self.run_cycle_and_explain(capacity, now, &[]).0
    }

    /// The answers are about what the decisions leave. A task that is in no line has none.
    pub fn run_cycle_and_explain(
        &mut self,
        capacity: &ClusterCapacity,
        now: Timestamp,
        questions: &[ExplainQuery],
    ) -> (CycleOutcome, Vec<Vec<Option<ExplainAnswer>>>) {
        self.now = now;
        self.update_nodes(capacity);
        while let Some(due) = self.backing_off.first_entry().filter(|first| first.key().0 <= now) {
            let ((_, task), claim) = due.remove_entry();
            self.task_locations.remove(&task);
            self.queue.insert(task, claim);
        }
        let notices = self.recheck_unschedulable_tasks();
        questions.iter().flat_map(|question| &question.subjects).for_each(|subject| self.mark_vc_changed(subject));
        take(&mut self.queue.changed_vcs)
            .into_iter()
            .for_each(|vc| self.scan_cache.invalidate_vc(vc_index_of(&self.vc_policies, vc)));
        let mut round = SchedulingCycle::run(self);
        let answers = questions.iter().map(|question| WaitExplainer(&round).answer_query(question)).collect();
        let backoff = self.backing_off.keys().next().map(|(time, _)| *time);
        let wake =
            [self.queue.has_pending_rechecks().then_some(now), backoff, round.next_cycle_at().map(millis_to_timestamp)];
        let (mut decisions, looks) = (take(&mut round.decisions), take(&mut round.scan_results));
        drop(round);
        self.scan_cache.store_results(looks);
        // Whatever else is decided for a task makes a notice needless.
        let decided = HashSet::<_>::from_iter(decisions.iter().map(SchedulingDecision::task));
        decisions.extend(notices.into_iter().filter(|notice| !decided.contains(&notice.task())));
        (CycleOutcome { decisions, next_cycle_at: wake.into_iter().flatten().min() }, answers)
    }

    fn update_nodes(&mut self, capacity: &ClusterCapacity) {
        let (types, before) = (self.node_index.gpu_types(), self.node_index.capacity.clone());
        let has_new_nodes = if self.settings.node_fit {
            self.node_index.update_nodes(capacity)
        } else {
            self.node_index.update_single_pool(capacity, self.vc_policies.iter().map(|rules| &rules.quota))
        };
        if has_new_nodes {
            if !before.nodes().iter().map(|node| &node.name).eq(self.node_index.nodes().iter().map(|node| &node.name)) {
                self.live_tasks
                    .values_mut()
                    .for_each(|holder| holder.allocations = self.node_index.attempt_allocations(&holder.live_attempt));
            }
            let has_new_types = types != self.node_index.gpu_types();
            if has_new_types {
                self.scan_cache.invalidate_all();
            }
            if !self.node_index.revalidate_fit_cache(has_new_types) {
                self.queue.request_full_recheck();
            }
        }
    }
}

fn vc_index_of(rules: &[VcPolicy], vc: VcId) -> usize {
    rules.binary_search_by_key(&vc, |rules| rules.vc).map_or(0, |index| index + 1)
}

impl SchedulingDecision {
    /// The waiting task that it is about.
    pub fn task(&self) -> TaskId {
        match self {
            Self::Admit(task, _) | Self::Reserve(task) | Self::SetAside(task, _) | Self::ReturnToQueue(task) => *task,
            Self::Preempt(eviction) => eviction.preemptor,
        }
    }
}
