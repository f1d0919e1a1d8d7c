//! The scheduler decides which tasks start, on which nodes, and which tasks are preempted to make room for them.
//!
//! It does no I/O and reads no clock. Its caller tells it the state of each task and the policy of each virtual cluster
//! (VC), and then runs a scheduling cycle with the current nodes and time. Each cycle works from those inputs alone,
//! and a decision takes effect only once the caller has stored the decision and reported the task's new state. So a
//! restarted scheduler decides the same as one that kept running.
//!
//! A task either runs within its VC's quota, and is never preempted, or is preemptible and borrows idle resources.
//! `docs/reference/scheduler.md` has the rules.
//!
//! | Question | File |
//! |---|---|
//! | What happens in one scheduling cycle? | `cycle/mod.rs` |
//! | What does one cycle keep for the next? | `cycle/live_usage.rs`, `cycle/scan_cache.rs` |
//! | Which task goes first? | `cycle/fair_share_order.rs` |
//! | When may a small job pass a large one? | `cycle/backfill.rs` |
//! | Which tasks may preempt which? | `cycle/preemption.rs` |
//! | How are victims chosen? | `cycle/victim_selection.rs` |
//! | What makes a gang start together, and on which nodes? | `placement/gang.rs` |
//! | How does a gang stay within a rack? | `placement/topology.rs` |
//! | How does a failed gang get its nodes back? | `cycle/restarting_gangs.rs` |
//! | Why does a task wait? | `explain/mod.rs` |

mod approvals;
mod cycle;
mod explain;
mod fair_share;
mod idle_gpus;
mod indexes;
mod placement;
mod queue;
mod resources;
mod sweep_limits;
mod task_state;
mod unschedulable;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, HashSet},
    mem::take,
    time::Duration,
};

pub use approvals::{ApprovalTracker, UserInVc, UserQuotaCharge};
pub use cycle::FreeGpus;
pub use explain::{ExplainAnswer, ExplainDepth, ExplainQuery, ExplainSubject};
pub use fair_share::GpuUsageSpan;
use jiff::Timestamp;
use serde::Deserialize;
pub use sweep_limits::{SweepLimit, SweepLimiter, SweepSlot};
pub use task_state::{LastDecision, LiveAttempt, QueueRank, SchedulingRequest, SchedulingState, WaitingTask};

use self::{
    cycle::{LiveUsage, QueueScanCache, SchedulingCycle},
    explain::WaitExplainer,
    fair_share::FairShareUsage,
    indexes::VcIndex,
    placement::NodeIndex,
    queue::SchedulingQueue,
    resources::CountedResources,
};
use crate::{
    domain::{
        base::{
            error::{AtField, require},
            id::{TaskId, VcId},
            yaml,
        },
        cluster::{gpu_types::GpuTypes, node::ClusterCapacity, topology::TopologyLevels},
        health::sick_nodes::QuarantineSettings,
        lifecycle::Cause,
        spec::extended_resources::{EPHEMERAL_STORAGE, MAX_COUNTED},
        tenancy::{quota::VcQuota, vc::Vc},
    },
    proto::Assignment,
};

/// A time in Unix milliseconds, or a duration in milliseconds.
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
    /// Whether the scheduler chooses a node for each replica. If not, it treats the cluster as one pool of GPUs, and
    /// Kubernetes chooses the nodes.
    pub node_fit: bool,
    /// How long a preemptible task runs before it can be preempted.
    #[serde(deserialize_with = "yaml::duration_or_zero")]
    pub min_run_time: Duration,
    /// How long after its submission a task that cannot start gets a firm reservation, which holds back all later
    /// tasks.
    #[serde(deserialize_with = "yaml::duration_or_zero")]
    pub reserve_after: Duration,
    /// The time after which a user's past GPU usage counts half for fair share.
    #[serde(deserialize_with = "yaml::duration")]
    pub usage_half_life: Duration,
    /// The levels of the cluster's network, from the widest to the narrowest.
    pub topology: TopologyLevels,
    /// When a node on which jobs keep failing is closed to new work.
    pub quarantine: QuarantineSettings,
    /// The resources that come with each GPU type. Copied from the `kubernetes` section.
    #[serde(skip)]
    pub gpu_types: GpuTypes,
}

impl Default for SchedulerSettings {
    fn default() -> Self {
        Self {
            node_fit: true,
            min_run_time: Duration::from_secs(30),
            reserve_after: Duration::from_secs(5 * 60),
            usage_half_life: Duration::from_secs(24 * 3600),
            topology: TopologyLevels::default(),
            quarantine: QuarantineSettings::default(),
            gpu_types: GpuTypes::default(),
        }
    }
}

impl SchedulerSettings {
    pub fn validate(&self) -> crate::domain::Result<()> {
        require(duration_to_millis(self.usage_half_life) > 0, || "must be more than 0".into())
            .at_field("usage_half_life")?;
        self.quarantine.validate().map_err(|error| error.under_field("quarantine"))?;
        self.topology.validate()
    }

    /// How far back GPU usage is read for fair share. Older usage has decayed too far to matter.
    pub fn fair_share_window(&self) -> Duration {
        self.usage_half_life * 10
    }
}

/// A decision about a waiting task, which the scheduler's caller must store.
#[derive(Debug, Clone, PartialEq)]
pub enum SchedulingDecision {
    /// Start the task on the assigned nodes.
    Admit(TaskId, Assignment),
    /// Stop the victims to make room for the task. The preemption must be stored whole or not at all.
    Preempt(Preemption),
    /// Mark the task as having a reservation: resources that come free are kept for the task, and it stays ahead of the
    /// other tasks of its priority.
    Reserve(TaskId),
    /// Set the task aside, so that it blocks no other task. It could not start even if nothing else ran.
    SetAside(TaskId, Cause),
    /// Let the task wait for its turn again. Either the task was set aside and could now start, or it preempted others
    /// and can no longer have the assignment that it was promised.
    ReturnToQueue(TaskId),
}

impl SchedulingDecision {
    /// The waiting task that the decision is about.
    pub fn task(&self) -> TaskId {
        match self {
            Self::Admit(task, _) | Self::Reserve(task) | Self::SetAside(task, _) | Self::ReturnToQueue(task) => *task,
            Self::Preempt(preemption) => preemption.preemptor,
        }
    }
}

/// The running tasks that must stop so that one waiting task, the preemptor, can start.
#[derive(Debug, Clone, PartialEq)]
pub struct Preemption {
    pub preemptor: TaskId,
    /// Where the preemptor starts once the victims have stopped.
    pub assignment: Assignment,
    pub victims: Vec<PreemptionVictim>,
}

/// An attempt that a preemption stops, with the cause that its owner is shown.
#[derive(Debug, Clone, PartialEq)]
pub struct PreemptionVictim {
    pub task: TaskId,
    pub attempt: i32,
    pub cause: Cause,
}

/// The result of one scheduling cycle.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct CycleOutcome {
    pub decisions: Vec<SchedulingDecision>,
    /// When to run the next cycle if nothing changes before then.
    pub next_cycle_at: Option<Timestamp>,
    /// The GPUs that the decisions leave free, by type.
    pub free_gpus: Vec<FreeGpus>,
}

/// The settings of a virtual cluster that matter for scheduling.
#[derive(Debug, PartialEq)]
struct VcPolicy {
    vc: VcId,
    name: String,
    quota: VcQuota,
    is_drained: bool,
}

/// A task that has a live attempt.
struct LiveTaskRecord {
    task: TaskId,
    live_attempt: LiveAttempt,
}

/// Identifies a live task by its VC and its submission order.
type LiveTaskKey = (VcId, i64);

/// Where `Scheduler` keeps a task that is not in the queue. Each variant names one of the scheduler's maps, and holds
/// what is needed to look the task up there. An `i64` is the task's submission order.
enum TaskLocation {
    LiveTasks(VcId, i64),
    Preemptors(i64),
    RestartingGangs(i64),
    BackingOff(Timestamp),
}

/// All that the scheduler keeps between cycles: the tasks, the virtual clusters, the nodes and past GPU usage.
pub struct Scheduler {
    settings: SchedulerSettings,
    node_index: NodeIndex,
    /// The policies, sorted by VC id. `vc_index_of` gives a VC's position here plus one.
    vc_policies: Vec<VcPolicy>,
    /// The extended resources that the GPU types name or that the virtual clusters allow.
    counted_resources: CountedResources,
    scan_cache: QueueScanCache,

    queue: SchedulingQueue,
    /// The live tasks, by VC and submission order, so that no decision depends on the order in which changes arrived.
    live_tasks: BTreeMap<LiveTaskKey, LiveTaskRecord>,
    /// The tasks that wait for their victims to stop, by submission order for the same reason.
    preemptors: BTreeMap<i64, (TaskId, WaitingTask)>,
    /// The failed gangs that keep their nodes for a retry, by submission order.
    restarting_gangs: BTreeMap<i64, (TaskId, WaitingTask)>,
    /// The other tasks that wait out a retry delay, by the time at which they join the queue.
    backing_off: BTreeMap<(Timestamp, TaskId), WaitingTask>,
    /// Which of the four maps above holds each task. A task in `queue` has no entry.
    task_locations: HashMap<TaskId, TaskLocation>,
    /// What the live tasks hold of each node and each VC.
    live_usage: LiveUsage,
    fair_share_usage: FairShareUsage,
    /// The time of the latest cycle.
    now: Timestamp,
}

impl Scheduler {
    pub fn new(settings: SchedulerSettings) -> Self {
        let fair_share_usage = FairShareUsage::new(settings.usage_half_life);
        Self {
            node_index: NodeIndex::new(settings.gpu_types.clone(), settings.topology.clone()),
            settings,
            counted_resources: CountedResources::default(),
            restarting_gangs: BTreeMap::new(),
            vc_policies: Vec::new(),
            scan_cache: QueueScanCache::default(),
            queue: SchedulingQueue::default(),
            live_tasks: BTreeMap::new(),
            preemptors: BTreeMap::new(),
            backing_off: BTreeMap::new(),
            task_locations: HashMap::new(),
            live_usage: LiveUsage::default(),
            fair_share_usage,
            now: Timestamp::default(),
        }
    }

    /// Replaces all that the scheduler knows about a task.
    pub fn set_task_state(&mut self, task: TaskId, state: SchedulingState) {
        self.mark_vc_changed(&ExplainSubject::Existing(task));
        match self.task_locations.remove(&task) {
            Some(TaskLocation::LiveTasks(vc, order)) => {
                self.live_tasks.remove(&(vc, order));
                self.live_usage.mark_task_removed((vc, order));
            }
            Some(TaskLocation::Preemptors(order)) => drop(self.preemptors.remove(&order)),
            Some(TaskLocation::RestartingGangs(order)) => drop(self.restarting_gangs.remove(&order)),
            Some(TaskLocation::BackingOff(time)) => drop(self.backing_off.remove(&(time, task))),
            None => self.queue.remove(task),
        }

        let location = match state {
            SchedulingState::Absent => return,
            SchedulingState::Live(live_attempt) => self.insert_live_task(task, live_attempt),
            SchedulingState::Waiting(waiting @ WaitingTask { last_decision: LastDecision::Preemptor(_), rank, .. }) => {
                self.preemptors.insert(rank.submission_order, (task, waiting));
                TaskLocation::Preemptors(rank.submission_order)
            }
            // A preemptible gang only borrows its nodes, so it cannot keep them from the tasks within quota.
            SchedulingState::Waiting(
                waiting @ WaitingTask { last_decision: LastDecision::KeepsNodes(_), rank, .. },
            ) if !waiting.request.demand.is_preemptible => {
                self.restarting_gangs.insert(rank.submission_order, (task, waiting));
                TaskLocation::RestartingGangs(rank.submission_order)
            }
            SchedulingState::Waiting(waiting @ WaitingTask { not_before: Some(time), .. }) if time > self.now => {
                self.backing_off.insert((time, task), waiting);
                TaskLocation::BackingOff(time)
            }
            SchedulingState::Waiting(waiting) => return self.queue.insert(task, waiting),
        };
        self.task_locations.insert(task, location);
        self.mark_vc_changed(&ExplainSubject::Existing(task));
    }

    fn insert_live_task(&mut self, task: TaskId, live_attempt: LiveAttempt) -> TaskLocation {
        let vc = live_attempt.request.demand.vc;
        let submission_order = live_attempt.rank.submission_order;
        self.live_tasks.insert((vc, submission_order), LiveTaskRecord { task, live_attempt });
        self.live_usage.mark_task_changed((vc, submission_order));
        TaskLocation::LiveTasks(vc, submission_order)
    }

    /// Marks the VC of the subject's task as changed, so that the next cycle scans that VC's queue instead of trusting
    /// the scan cache. Inserting into `queue` or removing from it marks the VC without this call.
    fn mark_vc_changed(&mut self, subject: &ExplainSubject) {
        let vc = match subject {
            ExplainSubject::Queue(vc) => Some(*vc),
            ExplainSubject::Proposed(waiting) => Some(waiting.request.demand.vc),
            ExplainSubject::Existing(task) => match self.task_locations.get(task) {
                Some(TaskLocation::LiveTasks(vc, _)) => Some(*vc),
                Some(TaskLocation::Preemptors(order)) => Some(self.preemptors[order].1.request.demand.vc),
                Some(TaskLocation::RestartingGangs(order)) => Some(self.restarting_gangs[order].1.request.demand.vc),
                Some(TaskLocation::BackingOff(_)) => None,
                None => self.queue.find_task(*task).map(|(class, _)| class.request.demand.vc),
            },
        };
        self.queue.changed_vcs.extend(vc);
    }

    /// Counts an attempt that has ended towards its owner's recent GPU usage.
    pub fn record_fair_share_usage(&mut self, span: &GpuUsageSpan) {
        self.fair_share_usage.record_span(span);
    }

    /// Replaces the policies of all virtual clusters. `vcs` must list every one, changed or not.
    pub fn set_vc_policies<'v>(&mut self, vcs: impl IntoIterator<Item = &'v Vc>) {
        let vcs = Vec::from_iter(vcs);
        let mut counted_names: BTreeSet<&str> = self.settings.gpu_types.counted_resources();
        counted_names.insert(EPHEMERAL_STORAGE);
        counted_names.extend(vcs.iter().flat_map(|vc| &vc.message().allowed_extended_resources).map(String::as_str));
        self.counted_resources =
            CountedResources(counted_names.into_iter().take(MAX_COUNTED).map(str::to_owned).collect());

        let policy_of = |vc: &Vc| VcPolicy {
            vc: vc.id(),
            name: vc.name().to_owned(),
            quota: vc.quota.clone(),
            is_drained: vc.message().drained,
        };
        let mut policies = Vec::from_iter(vcs.into_iter().map(policy_of));
        policies.sort_by_key(|policy| policy.vc);

        let have_vc_indexes_changed = policies.len() != self.vc_policies.len()
            || policies.iter().zip(&self.vc_policies).any(|(new, old)| new.vc != old.vc);
        if have_vc_indexes_changed {
            self.scan_cache = QueueScanCache::new(policies.len() + 1);
            self.live_usage.invalidate();
        }
        for policy in &policies {
            if find_vc_policy(&self.vc_policies, policy.vc) != Some(policy) {
                self.queue.request_vc_recheck(policy.vc);
            }
        }
        self.vc_policies = policies;
    }

    /// Runs one scheduling cycle. Its decisions take effect only when the caller reports the tasks' new states.
    pub fn run_cycle(&mut self, capacity: &ClusterCapacity, now: Timestamp) -> CycleOutcome {
        self.run_cycle_and_explain(capacity, now, &[]).0
    }

    /// Runs one scheduling cycle, and answers each query from the state that the cycle's decisions leave. A task that
    /// is not waiting in the scheduler gets `None` as its answer.
    pub fn run_cycle_and_explain(
        &mut self,
        capacity: &ClusterCapacity,
        now: Timestamp,
        queries: &[ExplainQuery],
    ) -> (CycleOutcome, Vec<Vec<Option<ExplainAnswer>>>) {
        self.now = now;
        self.update_nodes(capacity);
        while let Some(due) = self.backing_off.first_entry().filter(|earliest| earliest.key().0 <= now) {
            let ((_, task), waiting) = due.remove_entry();
            self.task_locations.remove(&task);
            self.queue.insert(task, waiting);
        }
        let set_aside_decisions = self.recheck_unschedulable_tasks();

        for subject in queries.iter().flat_map(|query| &query.subjects) {
            self.mark_vc_changed(subject);
        }
        for vc in take(&mut self.queue.changed_vcs) {
            self.scan_cache.invalidate_vc(vc_index_of(&self.vc_policies, vc));
        }

        let mut live_usage = take(&mut self.live_usage);
        live_usage.update(self);
        let tasks_and_nodes = take(&mut live_usage.tasks_and_nodes);
        self.live_usage = live_usage;

        let mut cycle = SchedulingCycle::run(self, tasks_and_nodes);
        let answers = queries.iter().map(|query| WaitExplainer(&cycle).answer_query(query)).collect();
        let next_backoff_end = self.backing_off.keys().next().map(|(time, _)| *time);
        let restart_times = self.restarting_gangs.values().filter_map(|(_, gang)| gang.not_before);
        let wake_times = [
            restart_times.filter(|time| time.as_millisecond() > now.as_millisecond()).min(),
            self.queue.has_pending_rechecks().then_some(now),
            next_backoff_end,
            cycle.next_cycle_at().map(millis_to_timestamp),
        ];
        let free_gpus = cycle.count_free_gpus();
        let mut decisions = take(&mut cycle.decisions);
        let scan_cache_updates = take(&mut cycle.scan_cache_updates);
        self.live_usage.tasks_and_nodes = cycle.finish();
        self.scan_cache.store_results(scan_cache_updates);

        // Any decision of the cycle about a task replaces a decision to set that task aside or to return it to the
        // queue.
        let decided_tasks = HashSet::<_>::from_iter(decisions.iter().map(SchedulingDecision::task));
        decisions.extend(set_aside_decisions.into_iter().filter(|decision| !decided_tasks.contains(&decision.task())));
        (CycleOutcome { decisions, next_cycle_at: wake_times.into_iter().flatten().min(), free_gpus }, answers)
    }

    /// Updates the node index from `capacity`. If the nodes have changed, it also refreshes what was derived from them.
    fn update_nodes(&mut self, capacity: &ClusterCapacity) {
        let old_gpu_types = self.node_index.gpu_types();
        let old_capacity = self.node_index.capacity.clone();
        let old_counted_resources = self.node_index.counted_resources.clone();
        let old_schedulable = (!old_capacity.is_same_snapshot(capacity)).then(|| self.node_index.schedulable.clone());
        let have_nodes_changed = if self.settings.node_fit {
            self.node_index.update_nodes(capacity, &self.counted_resources)
        } else {
            self.node_index.update_single_pool(capacity, self.vc_policies.iter().map(|policy| &policy.quota))
        };
        if let Some(old_schedulable) = old_schedulable {
            self.live_usage.mark_changed_nodes(&old_schedulable, &self.node_index.schedulable);
        }
        if !have_nodes_changed {
            return;
        }

        // Allocations refer to nodes and to extended resources by position, and the positions shift when one comes or
        // goes.
        let old_names = old_capacity.nodes().iter().map(|node| &node.name);
        let new_names = self.node_index.nodes().iter().map(|node| &node.name);
        let have_gpu_types_changed = old_gpu_types != self.node_index.gpu_types();
        let have_positions_changed =
            !old_names.eq(new_names) || old_counted_resources != self.node_index.counted_resources;
        if have_positions_changed || have_gpu_types_changed {
            self.live_usage.invalidate();
        }
        if have_gpu_types_changed {
            self.scan_cache.invalidate_all();
        }
        let same_tasks_fit_empty_cluster = self.node_index.revalidate_fit_cache(have_gpu_types_changed);
        if !same_tasks_fit_empty_cluster {
            self.queue.request_full_recheck();
        }
    }
}

/// The index by which a cycle refers to a VC: its position in `policies` plus one, or 0 if the VC has no policy.
fn vc_index_of(policies: &[VcPolicy], vc: VcId) -> VcIndex {
    policies.binary_search_by_key(&vc, |policy| policy.vc).map_or(0, |position| position + 1)
}

fn find_vc_policy(policies: &[VcPolicy], vc: VcId) -> Option<&VcPolicy> {
    policies.get(vc_index_of(policies, vc).checked_sub(1)?)
}
