//! One round of decisions: who holds what now, and the waiting tasks in their order against that.

mod backfill;
mod fair_share_order;
mod feasibility;
mod preemption;
mod scan_cache;
mod vc_usage;
mod victim_selection;
mod victim_subsets;

use std::{
    borrow::Cow,
    cell::{OnceCell, RefCell},
};

pub use backfill::Reservation;
pub use fair_share_order::{Candidate, fair_share_key};
pub use feasibility::{CandidateVerdict, CapacityView};
use foldhash::HashSet;
pub use scan_cache::QueueScanCache;
use smallvec::SmallVec;
pub use vc_usage::VcUsage;

use super::{
    LastDecision, LiveTaskRecord, Millis, Scheduler, SchedulingDecision, SchedulingRequest, duration_to_millis,
    placement::{GangPlacement, NodeAllocation, NodeIndex},
    queue::QueueKey,
    resources::Resources,
    vc_index_of,
};
use crate::domain::{base::id::TaskId, cluster::node::ClusterNode, tenancy::vc::VcId};

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum AdmissionStage {
    /// It waits for those that leave, and what they free is its own.
    AwaitingResources,
    /// Admitted in this round.
    JustAdmitted,
    Active,
    /// Its `max_run_time` ends so soon that it is waited for, and not evicted.
    EndingSoon,
    Stopping,
}

/// A task that has room on the nodes, or is promised some.
pub struct AdmittedTask<'a> {
    pub task: TaskId,
    pub request: &'a SchedulingRequest,
    pub vc_index: usize,
    pub queue_key: QueueKey,
    pub attempt: i32,
    pub preemptible: bool,
    pub gpu_type: &'a str,
    pub resources: Resources,
    pub allocations: Cow<'a, [NodeAllocation]>,
    pub stage: AdmissionStage,
    pub admitted_at: Millis,
    pub started_at: Option<Millis>,
    /// When it is to be gone at the latest.
    pub latest_end: Option<Millis>,
    /// When it has had its minimum run time.
    pub evictable_at: Millis,
}

impl AdmittedTask<'_> {
    pub fn is_releasing_resources(&self) -> bool {
        matches!(self.stage, AdmissionStage::EndingSoon | AdmissionStage::Stopping)
    }
}

#[derive(Default)]
pub struct NodeUsage {
    /// What other people's pods leave.
    schedulable: Resources,
    pub free: Resources,
    releasing: Resources,
    pub promised: Resources,
    /// What tasks hold that could be evicted now.
    preemptible_now: Resources,
    /// By all holds together.
    reserved: Resources,
    pub task_allocations: SmallVec<[(usize, Resources); 4]>,
    /// Its last GPU is not free before this: if all preemptible tasks yield and if none does.
    all_gpus_free_at: [Millis; 2],
    /// For each hold on it, what those whom that binds may still take.
    pub backfill_limits: Vec<(usize, Resources)>,
}

impl NodeUsage {
    /// Once those have gone that leave, and those have come that wait for them.
    fn free_soon(&self) -> Resources {
        self.free + self.releasing - self.promised
    }

    pub fn usable_now(&self) -> Resources {
        self.free.min(self.free_soon())
    }
}

pub struct SchedulingCycle<'a> {
    pub scheduler: &'a Scheduler,
    pub node_index: &'a NodeIndex,
    pub now: Millis,
    min_run_time: Millis,
    pub node_usage: Vec<NodeUsage>,
    /// At least the nodes that have a GPU free now or soon.
    nodes_with_free_gpus: Vec<usize>,
    pub admitted_tasks: Vec<AdmittedTask<'a>>,
    /// By virtual cluster.
    pub vc_usage: Vec<VcUsage<'a>>,
    /// Those on nodes.
    pub node_reservations: Vec<Reservation<'a>>,
    /// Searches that have failed, so that tasks of one shape cost one.
    failed_searches: RefCell<HashSet<feasibility::PlacementSearchKey>>,
    /// By node: what could be evicted now of virtual clusters that are past their quotas.
    reclaimable_cache: OnceCell<Vec<Resources>>,
    /// Some of the teams that have preemptible tasks waiting, and quota unused.
    vcs_awaiting_quota: OnceCell<Vec<usize>>,
    /// When the next reservation falls due.
    next_reservation_at: Millis,
    /// For the next round: by team and class, what a look has found.
    pub scan_results: Vec<(usize, bool, Option<scan_cache::QueueScanResult>)>,
    pub decisions: Vec<SchedulingDecision>,
}

impl<'a> SchedulingCycle<'a> {
    pub fn run(scheduler: &'a Scheduler) -> Self {
        let site = |node: &ClusterNode| {
            let ours = Resources::from(node.allocatable) - node.used_by_other_pods.into();
            NodeUsage { schedulable: ours, free: ours, ..NodeUsage::default() }
        };
        let mut round = Self {
            scheduler,
            node_index: &scheduler.node_index,
            now: scheduler.now.as_millisecond(),
            min_run_time: duration_to_millis(scheduler.settings.min_run_time),
            node_usage: scheduler.node_index.nodes().iter().map(site).collect(),
            nodes_with_free_gpus: Vec::new(),
            admitted_tasks: Vec::with_capacity(scheduler.live_tasks.len() + 16),
            vc_usage: VcUsage::for_all_vcs(scheduler),
            node_reservations: Vec::new(),
            failed_searches: RefCell::default(),
            reclaimable_cache: OnceCell::new(),
            vcs_awaiting_quota: OnceCell::new(),
            next_reservation_at: Millis::MAX,
            scan_results: Vec::new(),
            decisions: Vec::new(),
        };
        let mut team = 0;
        for ((vc, _), holder) in &scheduler.live_tasks {
            team = if round.vc_usage[team].vc == *vc { team } else { round.vc_index_of(*vc) };
            round.add_live_task(team, holder);
        }
        round.nodes_with_free_gpus = round
            .node_index
            .all_nodes
            .iter()
            .copied()
            .filter(|node| round.node_usage[*node].free_soon().gpus() > 0)
            .collect();
        round.schedule_preemptors();
        round.schedule_queues(false);
        round.schedule_queues(true);
        round
    }

    /// When a task that is too young to evict no longer is, or one that waits is old enough for a reservation.
    pub fn next_cycle_at(&self) -> Option<Millis> {
        let young = self
            .admitted_tasks
            .iter()
            .filter(|it| it.preemptible && it.stage == AdmissionStage::Active && it.evictable_at > self.now);
        young
            .map(|tenant| tenant.evictable_at)
            .chain([self.next_reservation_at])
            .min()
            .filter(|time| *time < Millis::MAX && !self.scheduler.queue.subqueues.is_empty())
    }

    pub fn vc_index_of(&self, vc: VcId) -> usize {
        vc_index_of(&self.scheduler.vc_policies, vc)
    }

    pub fn is_preemptible_now(&self, tenant: &AdmittedTask) -> bool {
        tenant.preemptible && tenant.stage == AdmissionStage::Active && tenant.evictable_at <= self.now
    }

    fn add_live_task(&mut self, team: usize, holder: &'a LiveTaskRecord) {
        let LiveTaskRecord {
            task,
            live_attempt: tenure,
            allocations: berths,
            resources: need,
            preemptible,
            gpu_type,
            max_run_time: run_time,
        } = holder;
        let (ask, started) = (&*tenure.request, tenure.started_at.map(|time| time.as_millisecond()));
        let end = run_time.map(|limit| (started.unwrap_or(self.now) + limit).max(self.now));
        let stage = match end {
            _ if tenure.is_stopping => AdmissionStage::Stopping,
            Some(end) if started.is_some() && end <= self.now + self.min_run_time => AdmissionStage::EndingSoon,
            _ => AdmissionStage::Active,
        };
        let admitted = tenure.admitted_at.as_millisecond();
        let tenant = AdmittedTask {
            task: *task,
            request: ask,
            vc_index: team,
            queue_key: QueueKey {
                priority: tenure.rank.priority,
                has_reservation: Default::default(),
                submission_order: tenure.rank.submission_order,
            },
            attempt: tenure.attempt,
            preemptible: *preemptible,
            gpu_type,
            resources: *need,
            allocations: berths[..].into(),
            admitted_at: admitted,
            stage,
            started_at: started,
            latest_end: if tenure.is_stopping { Some(self.now) } else { end },
            evictable_at: started.unwrap_or(admitted) + self.min_run_time,
        };
        self.add_admitted_task(tenant);
    }

    fn add_admitted_task(&mut self, tenant: AdmittedTask<'a>) {
        let (index, is_evictable) = (self.admitted_tasks.len(), self.is_preemptible_now(&tenant));
        let end = tenant.latest_end.unwrap_or(Millis::MAX);
        let yields = if tenant.preemptible { end.min(tenant.evictable_at) } else { end };
        for &(node, room) in tenant.allocations.iter() {
            let site = &mut self.node_usage[node];
            site.task_allocations.push((index, room));
            if room.gpus() > 0 {
                site.all_gpus_free_at = [site.all_gpus_free_at[0].max(yields), site.all_gpus_free_at[1].max(end)];
            }
            if tenant.stage == AdmissionStage::AwaitingResources {
                site.promised += room;
            } else {
                site.free -= room;
            }
            if tenant.is_releasing_resources() {
                site.releasing += room;
            } else if is_evictable {
                site.preemptible_now += room;
            }
        }

        self.vc_usage[tenant.vc_index].add_admitted_task(index, &tenant, is_evictable);
        self.admitted_tasks.push(tenant);
    }

    /// Gives a waiting task its room, now or once that is free.
    fn allocate_to_candidate(&mut self, bid: &Candidate<'a>, spot: &GangPlacement<'a>, stage: AdmissionStage) {
        let (ask, berths) = (bid.request, spot.allocations(&bid.request.shape));
        self.consume_backfill_limits(bid, spot.gpu_choice, &berths);
        let tenant = AdmittedTask {
            task: bid.task,
            request: ask,
            vc_index: bid.vc_index,
            queue_key: bid.queue_key,
            attempt: 0,
            preemptible: ask.demand.is_preemptible,
            gpu_type: spot.gpu_choice.gpu_type,
            resources: ask.demand.requested.into(),
            allocations: berths.into_vec().into(),
            stage,
            admitted_at: self.now,
            started_at: None,
            latest_end: ask.max_run_time.map(|limit| self.now + duration_to_millis(limit)),
            evictable_at: self.now + self.min_run_time,
        };
        if let Some(uses) = self.vc_usage[bid.vc_index].live_usage_by_owner.get_mut() {
            *uses.entry(&ask.owner).or_default() +=
                self.scheduler.fair_share_usage.live_attempt_usage(ask.demand.requested.gpus, 0);
        }
        self.add_admitted_task(tenant);
    }

    /// Tasks for which others were evicted keep their room, unless that is gone or no longer allowed.
    fn schedule_preemptors(&mut self) {
        let mut waiting = Vec::new();
        for (task, claim) in self.scheduler.preemptors.values() {
            let (LastDecision::Preemptor(assignment), bid) =
                (&claim.last_decision, self.candidate_for_task(*task, claim))
            else {
                continue;
            };
            let is_due = |spot: &GangPlacement| {
                let team = &self.vc_usage[bid.vc_index];
                team.active_quota().is_some()
                    && team.remaining_quota_soon(bid.request, spot.gpu_choice.gpu_type).covers(bid.resources())
                    && spot
                        .allocations(&bid.request.shape)
                        .iter()
                        .all(|(node, need)| self.node_usage[*node].free_soon().covers(*need))
            };
            match self.node_index.assignment_to_placement(&bid.request.shape, assignment).filter(is_due) {
                Some(spot) => {
                    waiting.push((self.admitted_tasks.len(), assignment));
                    self.allocate_to_candidate(&bid, &spot, AdmissionStage::AwaitingResources);
                }
                None => self.decisions.push(SchedulingDecision::ReturnToQueue(*task)),
            }
        }
        for (index, assignment) in waiting {
            let heir = &mut self.admitted_tasks[index];
            let is_within_limit = self.vc_usage[heir.vc_index].remaining_quota(heir.request, heir.gpu_type).gpus() >= 0
                || heir.resources.gpus() == 0;
            if is_within_limit && heir.allocations.iter().all(|(node, need)| self.node_usage[*node].free.covers(*need))
            {
                for &(node, room) in heir.allocations.iter() {
                    self.node_usage[node].promised -= room;
                    self.node_usage[node].free -= room;
                }
                heir.stage = AdmissionStage::JustAdmitted;
                self.decisions.push(SchedulingDecision::Admit(heir.task, (**assignment).clone()));
            }
        }
    }
}
