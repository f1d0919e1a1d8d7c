//! A scheduling cycle is one pass over the waiting tasks, which decides which of them start, preempt or keep waiting.
//!
//! The decisions of a pass depend on each other: a GPU that goes to one task must not also go to the next. So a cycle
//! starts from what the live tasks hold of every node and every virtual cluster (VC), which `live_usage.rs` keeps count
//! of, and applies each decision to those counts before it makes the next one. The decisions are taken out of the
//! counts again afterwards. `SchedulingCycle::run` has three steps:
//!
//! 1. Handle the preemptors, the tasks for which earlier cycles preempted others: promise each its resources again, and
//!    admit it if its victims have stopped. Then restart the failed gangs that have kept their nodes.
//! 2. Go through the queued tasks that are not preemptible. They count against their VC's quota, and so are called
//!    tasks within quota.
//! 3. Go through the queued preemptible tasks.
//!
//! In the last two steps, `fair_share_order.rs` picks the next candidate, and `feasibility.rs` says whether the
//! candidate starts, preempts or waits. A candidate that waits may get a reservation (`reservation_planning.rs`), which
//! later candidates must respect (`backfill.rs`).
//!
//! For example, a preemptible task has long held 4 of a node's 8 GPUs. Tasks A and B wait within quota for 4 GPUs each,
//! and the preemptible task C waits for 2. The cycle admits A to the free GPUs. It preempts the running task for B, and
//! promises B those 4 GPUs. C finds nothing left, and waits. Once the victim has stopped, a later cycle admits B.

mod admitted_task;
mod backfill;
mod candidate;
mod earliest_nodes;
mod fair_share_order;
mod feasibility;
mod forecast;
mod free_gpus;
mod gpu_type_usage;
mod live_usage;
mod node_usage;
mod preemption;
mod quota_forecast;
mod release_index;
mod reservation;
mod reservation_planning;
mod restarting_gangs;
mod scan_cache;
mod vc_usage;
mod victim_selection;
mod victim_subsets;

use std::{
    cell::{OnceCell, RefCell},
    sync::Arc,
};

pub use admitted_task::{AdmissionStage, AdmittedTask};
pub use candidate::{Candidate, fair_share_key};
pub use feasibility::{CandidateVerdict, CapacityView};
use foldhash::HashSet;
pub use free_gpus::FreeGpus;
pub use live_usage::LiveUsage;
use live_usage::TasksAndNodes;
use node_usage::NodeUsages;
pub use reservation::Reservation;
pub use scan_cache::QueueScanCache;
use slab::Slab;
pub use vc_usage::VcUsage;

use super::{
    LastDecision, Millis, Scheduler, SchedulingDecision, duration_to_millis,
    indexes::{AdmittedTaskIndex, NodePosition, VcIndex},
    placement::{GangPlacement, NodeAllocation, NodeIndex},
    resources::Resources,
    vc_index_of,
};
use crate::domain::base::id::VcId;

/// The counts that one scheduling cycle works on, and the decisions that the cycle has made so far.
pub struct SchedulingCycle<'a> {
    pub scheduler: &'a Scheduler,
    pub node_index: &'a NodeIndex,
    pub now: Millis,
    min_run_time: Millis,
    /// The usage of each node, indexed by the node's position.
    pub node_usage: NodeUsages,
    /// A sorted list that has every node with a GPU free now or soon. It may have other nodes too.
    nodes_with_free_gpus: Vec<NodePosition>,
    /// The live tasks, and the tasks that this cycle has given or promised resources, in no particular order.
    pub admitted_tasks: Slab<AdmittedTask>,
    /// The tasks that this cycle has preempted, each with the `latest_end` that it had before.
    victims: Vec<(AdmittedTaskIndex, Option<Millis>)>,
    /// The usage of each VC, indexed by `vc_index_of`.
    pub vc_usage: Vec<VcUsage<'a>>,
    /// The reservations of nodes. Reservations of quota are in `vc_usage`.
    pub node_reservations: Vec<Reservation<'a>>,
    /// The placement searches that have failed, so that many tasks with the same needs cost only one search.
    failed_searches: RefCell<HashSet<feasibility::PlacementSearchKey>>,
    /// The result of `reclaimable_by_node`, until the next preemption.
    reclaimable_cache: OnceCell<Vec<Resources>>,
    /// The first two VCs that have both unused GPU quota and preemptible tasks in the queue. Two are enough to tell any
    /// VC whether another such VC exists. `max_growth_by_preemption` fills this in.
    vcs_awaiting_quota: OnceCell<Vec<VcIndex>>,
    /// When the queues must be scanned again even if nothing changes. This is the earlier of two times: a waiting task
    /// earns a firm reservation (one that holds back all later tasks), or a cached scan (`scan_cache.rs`) expires.
    next_rescan_at: Millis,
    pub scan_cache_updates: Vec<scan_cache::ScanCacheUpdate>,
    pub decisions: Vec<SchedulingDecision>,
}

impl<'a> SchedulingCycle<'a> {
    /// Runs one cycle. `tasks_and_nodes` must have been taken from the scheduler's updated `LiveUsage`. The result has
    /// the decisions, and the counts as the decisions leave them.
    pub fn run(scheduler: &'a Scheduler, tasks_and_nodes: TasksAndNodes) -> Self {
        let mut cycle = Self::new(scheduler, tasks_and_nodes);
        cycle.promise_kept_nodes();
        cycle.schedule_preemptors();
        cycle.schedule_restarting_gangs();
        // Tasks within quota go before preemptible tasks.
        for preemptible in [false, true] {
            cycle.schedule_queues(preemptible);
        }
        cycle
    }

    /// Takes the cycle's decisions out of the tasks, and returns what `run` was given. The nodes that the decisions
    /// have changed stay marked, so `LiveUsage::update` counts them again.
    pub fn finish(mut self) -> TasksAndNodes {
        for index in self.vc_usage.iter().flat_map(|vc| &vc.new_tasks) {
            self.admitted_tasks.remove(*index);
        }
        for (index, latest_end) in self.victims {
            self.admitted_tasks[index].stage = AdmissionStage::Active;
            self.admitted_tasks[index].latest_end = latest_end;
        }
        TasksAndNodes { admitted_tasks: self.admitted_tasks, node_usage: self.node_usage }
    }

    fn new(scheduler: &'a Scheduler, TasksAndNodes { admitted_tasks, node_usage }: TasksAndNodes) -> Self {
        Self {
            scheduler,
            node_index: &scheduler.node_index,
            now: scheduler.now.as_millisecond(),
            min_run_time: duration_to_millis(scheduler.settings.min_run_time),
            node_usage,
            nodes_with_free_gpus: scheduler.live_usage.nodes_with_free_gpus.clone(),
            admitted_tasks,
            victims: Vec::new(),
            vc_usage: VcUsage::for_all_vcs(scheduler),
            node_reservations: Vec::new(),
            failed_searches: RefCell::default(),
            reclaimable_cache: OnceCell::new(),
            vcs_awaiting_quota: OnceCell::new(),
            next_rescan_at: Millis::MAX,
            scan_cache_updates: Vec::new(),
            decisions: Vec::new(),
        }
    }

    /// The next time at which a decision could change although no input has: a running task becomes old enough to be
    /// preempted, or a waiting task becomes old enough for a firm reservation.
    pub fn next_cycle_at(&self) -> Option<Millis> {
        let first_young_tasks = self.vc_usage.iter().filter_map(|vc| vc.live.young_tasks.first());
        let earliest =
            first_young_tasks.map(|(preemptible_at, _)| *preemptible_at).fold(self.next_rescan_at, Millis::min);
        let has_queued_tasks = !self.scheduler.queue.subqueues.is_empty();
        (earliest < Millis::MAX && has_queued_tasks).then_some(earliest)
    }

    /// A VC's index in `vc_usage`. Index 0 stands for every VC that has no policy.
    pub fn vc_index_of(&self, vc: VcId) -> VcIndex {
        vc_index_of(&self.scheduler.vc_policies, vc)
    }

    /// The admitted tasks of one VC: its live tasks by submission order, and then those that this cycle has added.
    pub fn admitted_tasks_of(&self, vc_index: VcIndex) -> impl Iterator<Item = &AdmittedTask> {
        self.vc_usage[vc_index].task_indexes().map(|index| &self.admitted_tasks[index])
    }

    /// Decides that a waiting task starts on `placement`.
    fn admit(&mut self, candidate: &Candidate<'a>, placement: &GangPlacement<'a>) {
        self.allocate_to_candidate(candidate, placement, AdmissionStage::JustAdmitted);
        let assignment = self.node_index.placement_to_assignment(&candidate.request.shape, placement);
        self.decisions.push(SchedulingDecision::Admit(candidate.task, assignment));
    }

    /// Gives a waiting task the resources of `placement`. If `stage` is `AwaitingResources`, they are only promised.
    fn allocate_to_candidate(
        &mut self,
        candidate: &Candidate<'a>,
        placement: &GangPlacement<'a>,
        stage: AdmissionStage,
    ) {
        let request = candidate.request;
        let allocations = self.node_index.allocations(&request.shape, placement);
        self.consume_backfill_limits(candidate, placement.gpu_choice, &allocations);

        let task = AdmittedTask {
            task: candidate.task,
            request: Arc::new(request.clone()),
            vc_index: candidate.vc_index,
            queue_key: candidate.queue_key,
            attempt: 0,
            preemptible: request.demand.is_preemptible,
            gpu_type: placement.gpu_choice.gpu_type.into(),
            resources: request.demand.requested.into(),
            allocations,
            stage,
            admitted_at: self.now,
            started_at: None,
            latest_end: request.max_run_time.map(|limit| self.now + duration_to_millis(limit)),
            preemptible_at: self.now + self.min_run_time,
        };

        let task_index = self.admitted_tasks.vacant_key();
        let vc = &mut self.vc_usage[candidate.vc_index];
        vc.add_new_task(task_index, &task);
        *vc.new_usage_by_owner.entry(&request.owner).or_default() +=
            self.scheduler.fair_share_usage.measure_live_attempt(request.demand.requested.gpus, self.now, self.now);
        self.node_usage.add_task(task_index, &task, self.now);
        self.admitted_tasks.insert(task);
    }

    /// Handles the tasks for which earlier cycles preempted others. Each is promised its assignment again, and is
    /// admitted if its victims have stopped. If the assignment is gone or no longer allowed, the task is requeued.
    fn schedule_preemptors(&mut self) {
        let mut promised_preemptors = Vec::new();
        for (task, waiting) in self.scheduler.preemptors.values() {
            let candidate = self.candidate_for_task(*task, waiting);
            let LastDecision::Preemptor(assignment) = &waiting.last_decision else { continue };
            let placement = self.node_index.assignment_to_placement(&candidate.request.shape, assignment);
            match placement.filter(|placement| self.is_available_soon(&candidate, placement)) {
                Some(placement) => {
                    promised_preemptors.push((self.admitted_tasks.vacant_key(), assignment));
                    self.allocate_to_candidate(&candidate, &placement, AdmissionStage::AwaitingResources);
                }
                None => self.decisions.push(SchedulingDecision::ReturnToQueue(*task)),
            }
        }

        for (task_index, assignment) in promised_preemptors {
            let preemptor = &mut self.admitted_tasks[task_index];
            // The remaining quota already counts the preemptor itself.
            let remaining = self.vc_usage[preemptor.vc_index].remaining_quota(&preemptor.request, &preemptor.gpu_type);
            let fits_quota = remaining.gpus() >= 0 || preemptor.resources.gpus() == 0;
            let fits_nodes = preemptor.allocations.iter().all(|(node, need)| self.node_usage[*node].free.covers(*need));
            if fits_quota && fits_nodes {
                for &(node, resources) in preemptor.allocations.iter() {
                    self.node_usage[node].pending_resources_mut().promised -= resources;
                    self.node_usage[node].free -= resources;
                }
                preemptor.stage = AdmissionStage::JustAdmitted;
                self.decisions.push(SchedulingDecision::Admit(preemptor.task, (**assignment).clone()));
            }
        }
    }

    /// Whether the candidate's quota and the nodes allow `placement`, once the releasing tasks have stopped.
    fn is_available_soon(&self, candidate: &Candidate, placement: &GangPlacement) -> bool {
        let vc = &self.vc_usage[candidate.vc_index];
        let is_free_soon = |(node, need): &NodeAllocation| self.node_usage[*node].free_soon().covers(*need);
        vc.active_quota().is_some()
            && vc.remaining_quota_soon(candidate.request, placement.gpu_choice.gpu_type).covers(candidate.resources())
            && self.node_index.allocations(&candidate.request.shape, placement).iter().all(is_free_soon)
    }
}
