//! This module reserves quota and nodes for a task that cannot start yet, so that later tasks cannot starve it.
//!
//! A reservation first keeps quota for the task. Once enough quota is free for the task, the reservation also keeps the
//! nodes that will come free first. For example, a job needs two whole nodes, and the tasks on three nodes end at
//! 12:00, 12:30 and 14:00. The job reserves the first two nodes, with an expected start of 12:30.
//!
//! `fair_share_order.rs` decides which tasks get a reservation, and `backfill.rs` decides which tasks may pass one. A
//! firm reservation holds back all later tasks, and any other reservation holds back only preemptible tasks.

use std::collections::{BTreeMap, BinaryHeap};

use foldhash::HashSet;

use super::{
    AdmittedTask, Candidate, CapacityView, SchedulingCycle,
    forecast::ResourceForecast,
    reservation::{ExpectedStart, QuotaReservation, Reservation, ReservationMask},
};
use crate::{
    proto::TaskKind,
    scheduler::{
        Millis,
        indexes::{GpuTypeIndex, NodePosition},
        placement::{GangPlacement, GpuTypeChoice, NodeAllocation},
        resources::Resources,
    },
};

/// The limit on node reservations for one GPU type. A higher limit would leave more GPUs idle. The limit applies
/// separately to three sorts of reservation: the firm reservations of tasks within quota, the other reservations of
/// such tasks, and the reservations of preemptible tasks.
const MAX_RESERVATIONS_PER_GPU_TYPE: usize = 2;

/// How long a replica would wait for a node, as a tier and two tie-breakers. The smaller rank is the better node.
type NodeWaitRank = (u8, i64, i64);

/// The best tier of `NodeWaitRank`: run-time limits say when the node has room. The first tie-breaker is that time.
const FREE_AT_KNOWN_TIME: u8 = 0;
/// The middle tier: the node has room only once jobs without a `max_run_time` end.
const WAITS_FOR_UNLIMITED_JOBS: u8 = 1;
/// The worst tier: the node has room only once a notebook, a shell or a TensorBoard ends, which may be never.
const WAITS_FOR_INTERACTIVE_TASKS: u8 = 2;

/// Ranks the wait for all of a gang's nodes: by the last node if run-time limits give every time, and otherwise by what
/// the nodes with no known time lack together.
fn gang_wait_rank(node_ranks: &[NodeWaitRank]) -> NodeWaitRank {
    let worst @ (tier, ..) = node_ranks.iter().copied().max().unwrap_or_default();
    if tier == FREE_AT_KNOWN_TIME {
        return worst;
    }
    let open_ended = node_ranks.iter().filter(|(tier, ..)| *tier != FREE_AT_KNOWN_TIME);
    open_ended.fold((tier, 0, 0), |(tier, gpus, cpu), (_, more_gpus, more_cpu)| {
        // The shortage of an unlimited resource is a huge negative number, so a plain sum could overflow.
        (tier, more_gpus.saturating_add(gpus), more_cpu.saturating_add(cpu))
    })
}

impl<'a> SchedulingCycle<'a> {
    /// Reserves quota for the candidate and, if enough quota is free for it already, nodes too. A reservation that is
    /// not firm keeps only nodes.
    ///
    /// Returns whether the reservation leaves GPUs idle, or `None` if nothing could be reserved.
    pub(super) fn reserve_quota_and_nodes(&mut self, candidate: &Candidate<'a>, is_firm: bool) -> Option<bool> {
        let is_preemptible = candidate.request.demand.is_preemptible;
        let choices = self.gpu_choices(candidate);
        let allowed_choices =
            Vec::from_iter(choices.iter().copied().filter(|choice| self.is_allowed_by_quota(candidate, *choice)));
        let reserved_nodes = self.reserve_nodes(candidate, &allowed_choices, is_firm);
        if !is_firm {
            return reserved_nodes.map(|_| false);
        }
        // A task within quota that gets no firm reservation of nodes may still keep preemptible tasks off the nodes.
        if reserved_nodes.is_none() && !is_preemptible {
            self.reserve_nodes(candidate, &allowed_choices, false);
        }

        let (start, choice, idle_gpus) = reserved_nodes.or_else(|| self.earliest_quota(candidate, choices))?;
        let reservation = self.new_reservation(candidate, start, true, choice);
        let backfill_limit = self.forecast_quota(candidate, choice).free_at(start.time) - candidate.resources();
        let vc = &mut self.vc_usage[candidate.vc_index];
        let quota_key = vc.quota_key(is_preemptible, choice.gpu_type);
        vc.quota_reservations.push(QuotaReservation { reservation, quota_key, backfill_limit });
        Some(idle_gpus > 0 && candidate.resources().gpus() > 1)
    }

    /// Finds the GPU type for which enough quota comes free first. Returns the expected start, the GPU type, and how
    /// many GPUs of the quota stay idle meanwhile.
    fn earliest_quota(
        &self,
        candidate: &Candidate,
        choices: Vec<GpuTypeChoice<'a>>,
    ) -> Option<(ExpectedStart, GpuTypeChoice<'a>, i64)> {
        let need = candidate.resources();
        let (start, choice) = choices
            .into_iter()
            .filter(|choice| self.fits_without_backfill_limits(candidate, *choice, CapacityView::AfterAllTasksEnd))
            .filter_map(|choice| Some((self.forecast_quota(candidate, choice).earliest_start(need, self.now)?, choice)))
            .min_by_key(|(start, _)| *start)?;
        let remaining = self.vc_usage[candidate.vc_index].remaining_quota(candidate.request, choice.gpu_type);
        let idle_gpus = if remaining.covers(need) { 0 } else { remaining.gpus() };
        Some((start, choice, idle_gpus))
    }

    /// Reserves the nodes that come free first, among all of `choices`. Returns the expected start, the nodes' GPU
    /// type, and how many of their GPUs are idle now.
    fn reserve_nodes(
        &mut self,
        candidate: &Candidate<'a>,
        choices: &[GpuTypeChoice<'a>],
        is_firm: bool,
    ) -> Option<(ExpectedStart, GpuTypeChoice<'a>, i64)> {
        let plans = choices
            .iter()
            .filter_map(|choice| Some((self.plan_node_reservation(candidate, *choice, is_firm)?, *choice)));
        let ((reservation, nodes), choice) = plans.min_by_key(|((reservation, _), _)| reservation.expected_start)?;

        let reservation_index = self.node_reservations.len();
        for ((node, need), forecast) in &nodes {
            let backfill_limit = forecast.free_at(reservation.expected_start.time) - *need;
            let pending = self.node_usage[*node].pending_resources_mut();
            pending.backfill_limits.push((reservation_index, backfill_limit));
            pending.reserved += *need;
        }
        self.node_reservations.push(reservation);

        let idle_gpus = nodes.iter().map(|(_, forecast)| forecast.free_now.gpus().max(0)).sum();
        Some((reservation.expected_start, choice, idle_gpus))
    }

    /// Works out a reservation on one GPU type, with the allocation and the forecast for each of its nodes.
    fn plan_node_reservation(
        &self,
        candidate: &Candidate<'a>,
        choice: GpuTypeChoice<'a>,
        is_firm: bool,
    ) -> Option<(Reservation<'a>, Vec<(NodeAllocation, ResourceForecast)>)> {
        if !self.may_add_reservation(candidate.request.demand.is_preemptible, is_firm, choice.type_index)
            || !self.fits_without_backfill_limits(candidate, choice, CapacityView::Unreserved)
        {
            return None;
        }
        let placement = self
            .earliest_gang_placement(candidate, choice)
            .or_else(|| self.find_gang_placement(candidate, choice, CapacityView::Unreserved, 0))?;
        let allocations = self.node_index.allocations(&candidate.request.shape, &placement);
        let nodes = Vec::from_iter(
            allocations.into_iter().map(|(node, need)| ((node, need), self.forecast_node(candidate, node))),
        );

        // The gang starts when the last of its nodes is free.
        let node_starts: Vec<_> = nodes
            .iter()
            .map(|((_, need), forecast)| forecast.earliest_start(*need, self.now))
            .collect::<Option<_>>()?;
        let start = ExpectedStart {
            is_open_ended: node_starts.iter().any(|start| start.is_open_ended),
            time: node_starts.iter().map(|start| start.time).max()?,
        };
        Some((self.new_reservation(candidate, start, is_firm, choice), nodes))
    }

    /// Whether one more node reservation of this sort stays within `MAX_RESERVATIONS_PER_GPU_TYPE`, and still has a bit
    /// in a `ReservationMask`.
    pub(super) fn may_add_reservation(
        &self,
        preemptible: bool,
        is_firm: bool,
        gpu_type_index: Option<GpuTypeIndex>,
    ) -> bool {
        let same_sort = self.node_reservations.iter().filter(|reservation| {
            reservation.is_firm == is_firm
                && reservation.gpu_type_index == gpu_type_index
                && reservation.candidate.request.demand.is_preemptible == preemptible
        });
        same_sort.count() < MAX_RESERVATIONS_PER_GPU_TYPE
            && self.node_reservations.len() < ReservationMask::BITS as usize
    }

    fn new_reservation(
        &self,
        candidate: &Candidate<'a>,
        expected_start: ExpectedStart,
        is_firm: bool,
        choice: GpuTypeChoice,
    ) -> Reservation<'a> {
        Reservation {
            candidate: *candidate,
            expected_start,
            is_firm,
            is_borrowing: candidate.request.demand.is_preemptible && !self.may_reclaim(candidate, choice),
            vc_fair_share_ratio: self.vc_usage[candidate.vc_index].fair_share_ratio(),
            gpu_type_index: choice.type_index,
        }
    }

    /// Places the candidate's replicas on the nodes that will have room for them first. A gang that requires a level of
    /// the network gets the domain that will have room first.
    fn earliest_gang_placement<'b>(
        &self,
        candidate: &Candidate,
        choice: GpuTypeChoice<'b>,
    ) -> Option<GangPlacement<'b>> {
        let shape = &candidate.request.shape;
        // `unassigned` puts every replica on node 0, which is the answer if there is only one node.
        if self.node_usage.len() <= 1 {
            return Some(GangPlacement::unassigned(shape, choice));
        }

        // A preemptible task outranks only tasks of its own virtual cluster, so it can preempt only on the nodes where
        // those tasks run.
        let is_preemptible = candidate.request.demand.is_preemptible;
        let mut nodes_of_own_vc = HashSet::default();
        if is_preemptible {
            let allocations = self.admitted_tasks_of(candidate.vc_index).flat_map(|task| task.allocations.iter());
            nodes_of_own_vc.extend(allocations.map(|(node, _)| *node));
        }

        let node_sets = self.node_index.allowed_node_sets(shape, &self.node_index.all_nodes);
        let placements = node_sets
            .into_iter()
            .filter_map(|nodes| self.earliest_placement_within(candidate, choice, nodes.all, &nodes_of_own_vc));
        placements.min_by_key(|(wait_rank, _)| *wait_rank).map(|(_, placement)| placement)
    }

    /// Places the candidate's replicas on those of `nodes` that will have room first, and ranks the wait for them all.
    /// `nodes_of_own_vc` has the nodes on which a preemptible candidate might preempt a task.
    fn earliest_placement_within<'b>(
        &self,
        candidate: &Candidate,
        choice: GpuTypeChoice<'b>,
        nodes: &[NodePosition],
        nodes_of_own_vc: &HashSet<NodePosition>,
    ) -> Option<(NodeWaitRank, GangPlacement<'b>)> {
        let shape = &candidate.request.shape;
        let is_preemptible = candidate.request.demand.is_preemptible;
        let mut placement = GangPlacement::unassigned(shape, choice);
        let mut wait_ranks = Vec::new();
        let mut taken_by_node = BTreeMap::<NodePosition, Resources>::new();
        for (group, eligible) in self.node_index.groups_in_placement_order(shape, choice) {
            let per_replica = self.node_index.replica_need(group, choice);
            let replica_count = group.ranks.len();
            // The best slots so far, at most one for each replica, with the worst slot on top. A slot is room for one
            // replica on one node.
            let mut best_slots = BinaryHeap::new();
            for &node in nodes {
                let Some(score) = eligible.score(node) else { continue };
                let mut need = taken_by_node.get(&node).copied().unwrap_or_default();

                // Once every replica has a slot that is free at a known time, a node that is not free by the latest of
                // those times needs no forecast.
                if best_slots.len() == replica_count
                    && let Some(&((FREE_AT_KNOWN_TIME, latest_start, _), _, _)) = best_slots.peek()
                {
                    let can_preempt_nothing = is_preemptible && !nodes_of_own_vc.contains(&node);
                    if !self.node_fits_by_time(candidate, node, need + per_replica, latest_start, can_preempt_nothing) {
                        continue;
                    }
                }

                let forecast = self.forecast_node(candidate, node);
                for _ in 0..replica_count {
                    need += per_replica;
                    let Some(wait_rank) = self.node_wait_rank(candidate, node, &forecast, need) else { break };
                    best_slots.push((wait_rank, -score, node));
                    if best_slots.len() > replica_count {
                        best_slots.pop();
                    }
                }
            }
            if best_slots.len() < replica_count {
                return None;
            }

            for (rank, (wait_rank, _, node)) in group.ranks.iter().zip(best_slots) {
                wait_ranks.push(wait_rank);
                placement.nodes[*rank] = node;
                *taken_by_node.entry(node).or_default() += per_replica;
            }
        }
        Some((gang_wait_rank(&wait_ranks), placement))
    }

    /// Ranks a node by how soon `need` is free on it. Returns `None` if `need` never comes free there.
    ///
    /// Among nodes for which no run-time limit gives a time, the node that lacks the least ranks best. What a reserved
    /// node lacks only shrinks, so later cycles keep choosing the same node.
    fn node_wait_rank(
        &self,
        candidate: &Candidate,
        node: NodePosition,
        forecast: &ResourceForecast,
        need: Resources,
    ) -> Option<NodeWaitRank> {
        let start = forecast.earliest_start(need, self.now)?;
        if !start.is_open_ended {
            return Some((FREE_AT_KNOWN_TIME, start.time, forecast.free_now.gpus()));
        }

        let may_never_end =
            |task: &AdmittedTask| task.request.kind != TaskKind::Job && self.release_time(candidate, task).is_none();
        let held_by_interactive_tasks = self
            .allocations_on_node(node)
            .filter(|(index, _)| may_never_end(&self.admitted_tasks[*index]))
            .map(|(_, resources)| *resources)
            .sum();
        let certainly_free = forecast.free_at(Millis::MAX);
        let free_after_all_jobs = certainly_free + forecast.open_ended_releases - held_by_interactive_tasks;
        let tier =
            if free_after_all_jobs.covers(need) { WAITS_FOR_UNLIMITED_JOBS } else { WAITS_FOR_INTERACTIVE_TASKS };
        let lacking = need - certainly_free;
        Some((tier, lacking.gpus(), lacking.cpu_millis()))
    }
}
