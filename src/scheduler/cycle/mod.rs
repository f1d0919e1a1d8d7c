//! A scheduling cycle is one pass over the waiting tasks, which decides which of them start, preempt or keep waiting.
//!
//! The decisions of a pass depend on each other: a GPU that goes to one task must not also go to the next. So a cycle
//! builds a snapshot of what every node and every virtual cluster (VC) holds, and applies each decision to the snapshot
//! before it makes the next one. The snapshot is thrown away afterwards. `SchedulingCycle::run` has four steps:
//!
//! 1. Count the resources of every live task against its nodes and its VC.
//! 2. Handle the preemptors, the tasks for which earlier cycles preempted others: promise each its resources again, and
//!    admit it if its victims have stopped. Then restart the failed gangs that have kept their nodes.
//! 3. Go through the queued tasks that are not preemptible. They count against their VC's quota, and so are called
//!    tasks within quota.
//! 4. Go through the queued preemptible tasks.
//!
//! In the last two steps, `fair_share_order.rs` picks the next candidate, and `feasibility.rs` says whether the
//! candidate starts, preempts or waits. A candidate that waits may get a reservation (`reservation_planning.rs`), which
//! later candidates must respect (`backfill.rs`).
//!
//! For example, a preemptible task has long held 4 of a node's 8 GPUs. Tasks A and B wait within quota for 4 GPUs each,
//! and the preemptible task C waits for 2. The cycle admits A to the free GPUs. It preempts the running task for B, and
//! promises B those 4 GPUs. C finds nothing left, and waits. Once the victim has stopped, a later cycle admits B.

mod backfill;
mod candidate;
mod fair_share_order;
mod feasibility;
mod forecast;
mod free_gpus;
mod node_usage;
mod preemption;
mod reservation;
mod reservation_planning;
mod restarting_gangs;
mod scan_cache;
mod vc_usage;
mod victim_selection;
mod victim_subsets;

use std::{
    borrow::Cow,
    cell::{OnceCell, RefCell},
};

pub use candidate::{Candidate, fair_share_key};
pub use feasibility::{CandidateVerdict, CapacityView};
use foldhash::HashSet;
pub use free_gpus::FreeGpus;
use node_usage::NodeUsage;
pub use reservation::Reservation;
pub use scan_cache::QueueScanCache;
pub use vc_usage::VcUsage;

use super::{
    LastDecision, LiveTaskRecord, Millis, Scheduler, SchedulingDecision, SchedulingRequest, duration_to_millis,
    indexes::{NodePosition, VcIndex},
    placement::{GangPlacement, NodeAllocation, NodeIndex},
    queue::QueueKey,
    resources::{Resources, StandardResources},
    vc_index_of,
};
use crate::domain::base::id::{TaskId, VcId};

/// The stage of an `AdmittedTask`, from the promise of resources to their release.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum AdmissionStage {
    /// The task waits for other tasks to stop, and is promised the resources that they release.
    AwaitingResources,
    /// The task was admitted in this cycle.
    JustAdmitted,
    /// The task is starting or running.
    Active,
    /// The task's `max_run_time` ends so soon that the scheduler waits for the task instead of preempting it.
    EndingSoon,
    Stopping,
}

/// A task that holds resources on the nodes, or is promised some.
pub struct AdmittedTask<'a> {
    pub task: TaskId,
    pub request: &'a SchedulingRequest,
    /// The index of the task's VC in `SchedulingCycle::vc_usage`.
    pub vc_index: VcIndex,
    pub queue_key: QueueKey,
    /// The number of the live attempt, or 0 if the task got its resources in this cycle.
    pub attempt: i32,
    pub preemptible: bool,
    pub gpu_type: &'a str,
    pub resources: StandardResources,
    pub allocations: Cow<'a, [NodeAllocation]>,
    pub stage: AdmissionStage,
    pub admitted_at: Millis,
    pub started_at: Option<Millis>,
    /// When the task ends at the latest, or `None` if it may run for ever.
    pub latest_end: Option<Millis>,
    /// When the task will have run for `min_run_time`. It cannot be preempted before then.
    pub preemptible_at: Millis,
}

impl AdmittedTask<'_> {
    pub fn is_releasing_resources(&self) -> bool {
        matches!(self.stage, AdmissionStage::EndingSoon | AdmissionStage::Stopping)
    }
}

/// The snapshot that one scheduling cycle works on, and the decisions that the cycle has made so far.
pub struct SchedulingCycle<'a> {
    pub scheduler: &'a Scheduler,
    pub node_index: &'a NodeIndex,
    pub now: Millis,
    min_run_time: Millis,
    /// The usage of each node, indexed by the node's position.
    pub node_usage: Vec<NodeUsage>,
    /// A sorted list that has every node with a GPU free now or soon. It may have other nodes too.
    nodes_with_free_gpus: Vec<NodePosition>,
    /// The live tasks, followed by the tasks that this cycle has given or promised resources.
    pub admitted_tasks: Vec<AdmittedTask<'a>>,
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
    /// Runs one cycle. The result has the decisions, and the snapshot as they leave it.
    pub fn run(scheduler: &'a Scheduler) -> Self {
        let mut cycle = Self::with_no_tasks(scheduler);
        cycle.add_live_tasks();
        cycle.promise_kept_nodes();
        cycle.schedule_preemptors();
        cycle.schedule_restarting_gangs();
        // Tasks within quota go before preemptible tasks.
        for preemptible in [false, true] {
            cycle.schedule_queues(preemptible);
        }
        cycle
    }

    fn with_no_tasks(scheduler: &'a Scheduler) -> Self {
        Self {
            scheduler,
            node_index: &scheduler.node_index,
            now: scheduler.now.as_millisecond(),
            min_run_time: duration_to_millis(scheduler.settings.min_run_time),
            node_usage: scheduler.node_index.schedulable.iter().map(NodeUsage::with_no_tasks).collect(),
            nodes_with_free_gpus: Vec::new(),
            admitted_tasks: Vec::with_capacity(scheduler.live_tasks.len() + 16),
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
        let too_young_to_preempt = self
            .admitted_tasks
            .iter()
            .filter(|task| task.preemptible && task.stage == AdmissionStage::Active && task.preemptible_at > self.now);
        let earliest = too_young_to_preempt.map(|task| task.preemptible_at).fold(self.next_rescan_at, Millis::min);
        let has_queued_tasks = !self.scheduler.queue.subqueues.is_empty();
        (earliest < Millis::MAX && has_queued_tasks).then_some(earliest)
    }

    /// A VC's index in `vc_usage`. Index 0 stands for every VC that has no policy.
    pub fn vc_index_of(&self, vc: VcId) -> VcIndex {
        vc_index_of(&self.scheduler.vc_policies, vc)
    }

    /// Whether a task is preemptible, has had its minimum run time, and is not about to end anyway.
    pub fn is_preemptible_now(&self, task: &AdmittedTask) -> bool {
        task.preemptible && task.stage == AdmissionStage::Active && task.preemptible_at <= self.now
    }

    /// The admitted tasks of one VC, in the order in which they were added.
    pub fn admitted_tasks_of(&self, vc_index: VcIndex) -> impl DoubleEndedIterator<Item = &AdmittedTask<'a>> {
        self.vc_usage[vc_index].admitted_tasks.iter().map(|index| &self.admitted_tasks[*index])
    }

    fn add_live_tasks(&mut self) {
        // The live tasks are sorted by VC, so a VC's index is looked up only when the VC changes.
        let mut vc_index = 0;
        for ((vc, _), record) in &self.scheduler.live_tasks {
            if self.vc_usage[vc_index].vc != *vc {
                vc_index = self.vc_index_of(*vc);
            }
            self.add_live_task(vc_index, record);
        }

        let nodes = self.node_index.all_nodes.iter().copied();
        self.nodes_with_free_gpus = nodes.filter(|node| self.node_usage[*node].free_soon().gpus() > 0).collect();
    }

    fn add_live_task(&mut self, vc_index: VcIndex, record: &'a LiveTaskRecord) {
        let attempt = &record.live_attempt;
        let admitted_at = attempt.admitted_at.as_millisecond();
        let started_at = attempt.started_at.map(|time| time.as_millisecond());
        // A failed gang that keeps its nodes releases nothing, and its run time starts again.
        let keeps_nodes = attempt.keeps_nodes && !record.preemptible;
        let started_at = started_at.filter(|_| !keeps_nodes);
        let run_time_end = record.max_run_time.map(|limit| (started_at.unwrap_or(self.now) + limit).max(self.now));
        let stage = match run_time_end {
            _ if keeps_nodes => AdmissionStage::Active,
            _ if attempt.is_stopping => AdmissionStage::Stopping,
            Some(end) if started_at.is_some() && end <= self.now + self.min_run_time => AdmissionStage::EndingSoon,
            _ => AdmissionStage::Active,
        };
        self.add_admitted_task(AdmittedTask {
            task: record.task,
            request: &attempt.request,
            vc_index,
            queue_key: QueueKey {
                priority: attempt.rank.priority,
                has_reservation: Default::default(),
                submission_order: attempt.rank.submission_order,
            },
            attempt: attempt.attempt,
            preemptible: record.preemptible,
            gpu_type: &record.gpu_type,
            resources: record.resources,
            allocations: record.allocations[..].into(),
            stage,
            admitted_at,
            started_at,
            latest_end: if stage == AdmissionStage::Stopping { Some(self.now) } else { run_time_end },
            preemptible_at: started_at.unwrap_or(admitted_at) + self.min_run_time,
        });
    }

    /// Adds a task to the snapshot, and counts its resources against its nodes and its VC.
    fn add_admitted_task(&mut self, task: AdmittedTask<'a>) {
        let task_index = self.admitted_tasks.len();
        let is_preemptible_now = self.is_preemptible_now(&task);
        for (allocation_index, (node, _)) in task.allocations.iter().enumerate() {
            self.node_usage[*node].add_allocation(task_index, &task, allocation_index, is_preemptible_now);
        }
        self.vc_usage[task.vc_index].add_admitted_task(task_index, &task, is_preemptible_now);
        self.admitted_tasks.push(task);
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

        if let Some(usage_by_owner) = self.vc_usage[candidate.vc_index].live_usage_by_owner.get_mut() {
            *usage_by_owner.entry(&request.owner).or_default() +=
                self.scheduler.fair_share_usage.live_attempt_usage(request.demand.requested.gpus, 0);
        }
        self.add_admitted_task(AdmittedTask {
            task: candidate.task,
            request,
            vc_index: candidate.vc_index,
            queue_key: candidate.queue_key,
            attempt: 0,
            preemptible: request.demand.is_preemptible,
            gpu_type: placement.gpu_choice.gpu_type,
            resources: request.demand.requested.into(),
            allocations: allocations.into_vec().into(),
            stage,
            admitted_at: self.now,
            started_at: None,
            latest_end: request.max_run_time.map(|limit| self.now + duration_to_millis(limit)),
            preemptible_at: self.now + self.min_run_time,
        });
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
                    promised_preemptors.push((self.admitted_tasks.len(), assignment));
                    self.allocate_to_candidate(&candidate, &placement, AdmissionStage::AwaitingResources);
                }
                None => self.decisions.push(SchedulingDecision::ReturnToQueue(*task)),
            }
        }

        for (task_index, assignment) in promised_preemptors {
            let preemptor = &mut self.admitted_tasks[task_index];
            // The remaining quota already counts the preemptor itself.
            let remaining = self.vc_usage[preemptor.vc_index].remaining_quota(preemptor.request, preemptor.gpu_type);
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
