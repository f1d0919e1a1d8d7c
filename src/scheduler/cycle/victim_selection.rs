//! This module decides how victims are chosen: which running tasks are preempted to make room for one waiting task, the
//! preemptor.
//!
//! A victim may lose all its work so far, so the search has three aims: the whole preemptor fits, no victim is
//! needless, and the least work is lost. A victim's cost is its GPUs times how long it has run. Only a preemptible task
//! that has had its `min_run_time` is eligible, and only in three cases: the preemptor is not preemptible itself, or
//! has a higher priority in the same virtual cluster (VC), or may reclaim GPUs that the task's VC holds past its quota.
//! A task that, once requeued, could in turn preempt another task is a last resort.
//!
//! For example, a task needs 4 GPUs of a full node that runs three eligible tasks. A has held 4 GPUs for 60 minutes, so
//! it costs 240 GPU-minutes. B has held 2 for 10 minutes, and costs 20. C has held 2 for 30 minutes, and costs 60. The
//! victims are B and C, which lose 80 GPU-minutes together, although A alone would have made room.
//!
//! The search has three steps:
//!
//! 1. Each replica in turn takes the node where making room costs least. On one node, `victim_subsets.rs` searches for
//!    the cheapest set of victims. Across nodes the choice is greedy.
//! 2. If the preemptor would take its VC past a limit, more tasks of that VC become victims.
//! 3. Each victim that the preemptor turns out not to need is spared, the most costly first.
//!
//! A gang that requires a level of the network, such as a rack, is searched for in each rack, so nothing is preempted
//! in a rack that it could not use. A gang that only prefers one rack gets it unless that loses much more work.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
};

use super::{
    AdmittedTask, Candidate, SchedulingCycle,
    candidate::may_preempt_by_priority,
    reservation::ReservationMask,
    victim_subsets::{VictimCandidate, cheapest_victim_subset},
};
use crate::{
    domain::base::amount::ResourceAmount,
    scheduler::{
        indexes::{AdmittedTaskIndex, NodePosition, VcIndex},
        placement::{GangPlacement, GpuTypeChoice, NodeSet},
        resources::Resources,
    },
};

/// The extra cost of a victim that is a last resort. It is more than any lost work can cost.
const LAST_RESORT_COST: u64 = 1 << 50;
/// The run time of a task without GPUs is divided by this, so the task costs a sixteenth as much as a task with one
/// GPU.
const CPU_TASK_COST_DIVISOR: i64 = 16;
/// A plan within one domain of the gang's preferred level wins if it costs at most this many times the cheapest plan.
const MAX_COST_FACTOR_FOR_ONE_DOMAIN: u64 = 2;
/// How many replicas share one search for victims when the cluster has only one node.
const REPLICAS_PER_SINGLE_NODE_SEARCH: usize = 64;

/// The victims to preempt, and where the preemptor then starts.
pub struct PreemptionPlan<'b> {
    /// The sum of the victims' costs.
    pub cost: u64,
    pub placement: GangPlacement<'b>,
    /// The victims, as indexes into the cycle's `admitted_tasks`.
    pub victims: Vec<AdmittedTaskIndex>,
}

/// A search for victims, for one preemptor on one GPU type.
pub struct VictimSearch<'r, 'a, 'b> {
    pub cycle: &'r SchedulingCycle<'a>,
    pub preemptor: &'r Candidate<'b>,
    pub gpu_choice: GpuTypeChoice<'b>,
    /// The reservations whose backfill limits (see `backfill.rs`) cap all that the preemptor takes of a node.
    pub blocking_reservations: ReservationMask,
    /// The reservations of other VCs' preemptible tasks. These limit only how many free GPUs the preemptor takes, and
    /// not what it takes from its victims.
    pub free_gpu_only_reservations: ReservationMask,
    /// Whether a preemptible preemptor may also take what other VCs hold past their quotas.
    pub may_reclaim: bool,
    /// A node on which the preemptor must not start.
    pub excluded_node: Option<NodePosition>,
}

/// How the cost of a victim that runs on several nodes counts when nodes are compared.
#[derive(Clone, Copy)]
enum VictimCostMode {
    /// Each node bears the victim's whole cost.
    Whole,
    /// Each node bears an equal part. This suits a gang that can use all the nodes that the victim frees.
    SplitAcrossNodes,
}

/// The victims that have been chosen so far, and what they free.
#[derive(Default)]
struct VictimSet<'a> {
    victims: BTreeSet<AdmittedTaskIndex>,
    freed_by_node: BTreeMap<NodePosition, Resources>,
    /// The victims' GPUs, by VC index and quota key. The key is a GPU type, or the key for any type.
    preempted_gpus_by_quota: BTreeMap<(VcIndex, &'a str), i64>,
}

impl<'a, 'b> VictimSearch<'a, '_, 'b> {
    /// Searches for the cheapest plan. `nodes_with_gpus` lists the nodes on which the preemptor may look for GPUs.
    pub fn find_cheapest_plan(&self, nodes_with_gpus: &[NodePosition]) -> Option<PreemptionPlan<'b>> {
        let node_index = self.cycle.node_index;
        let shape = &self.preemptor.request.shape;
        let cheapest = self.cheapest_plan_within_one_of(node_index.allowed_node_sets(shape, nodes_with_gpus))?;
        if node_index.topology.count_domains(shape, &cheapest.placement.nodes) <= 1 {
            return Some(cheapest);
        }

        let domains = node_index.topology.preferred_domains(shape).iter().map(|domain| NodeSet::of(&domain.nodes));
        let max_cost = cheapest.cost.saturating_mul(MAX_COST_FACTOR_FOR_ONE_DOMAIN);
        let in_one_domain = self.cheapest_plan_within_one_of(domains.collect()).filter(|plan| plan.cost <= max_cost);
        Some(in_one_domain.unwrap_or(cheapest))
    }

    /// Searches each of `node_sets` alone, and returns the cheapest plan.
    fn cheapest_plan_within_one_of(&self, node_sets: Vec<NodeSet>) -> Option<PreemptionPlan<'b>> {
        let modes: &[_] = if self.preemptor.request.shape.requested.replicas > 1 {
            &[VictimCostMode::Whole, VictimCostMode::SplitAcrossNodes]
        } else {
            &[VictimCostMode::Whole]
        };
        let plans = node_sets
            .into_iter()
            .flat_map(|nodes| modes.iter().filter_map(move |mode| self.select_victims_for_gang(nodes, *mode)));
        plans.min_by_key(|plan| plan.cost)
    }

    /// Makes a plan from a placement that fits once every eligible task on its nodes is preempted. This is the fallback
    /// for the greedy search, which can fail if the cheapest node for one replica is the only node for another.
    pub fn plan_for_placement(&self, placement: GangPlacement<'b>) -> Option<PreemptionPlan<'b>> {
        let mut chosen = VictimSet::default();
        for node in &placement.nodes {
            for victim in Vec::from_iter(self.victim_candidates_on_node(&chosen, *node, VictimCostMode::Whole)) {
                self.toggle_victim(&mut chosen, victim.task_index);
            }
        }
        self.finalize_victims(chosen, placement, &self.cycle.node_index.all_nodes)
    }

    /// Whether the preemptor may preempt the task now, either because it outranks the task or to reclaim quota.
    pub fn is_eligible_victim(&self, task: &AdmittedTask) -> bool {
        task.is_preemptible_at(self.cycle.now)
            && (may_preempt_by_priority(self.preemptor, task.vc_index, task.queue_key.priority.0)
                || self.is_reclaimable_borrower(task))
    }

    /// Whether the preemptor may reclaim, and the task holds GPUs for another VC that is past its quota.
    fn is_reclaimable_borrower(&self, task: &AdmittedTask) -> bool {
        self.may_reclaim
            && task.vc_index != self.preemptor.vc_index
            && task.resources.gpus() > 0
            && self.cycle.vc_usage[task.vc_index].borrowed_gpus(&task.gpu_type, false) > 0
    }

    /// The cost of preempting a task, which is the GPU-milliseconds that it loses. A task that, once requeued, could in
    /// turn preempt another task is a last resort, because then two tasks would lose their work.
    fn preemption_cost(&self, task: &AdmittedTask) -> u64 {
        let gpus = task.resources.gpus();
        let run_time = task.started_at.map_or(0, |start| (self.cycle.now - start).max(0));
        let lost_work = if gpus > 0 { run_time.saturating_mul(gpus) } else { run_time / CPU_TASK_COST_DIVISOR };

        let vc = &self.cycle.vc_usage[task.vc_index];
        let could_reclaim =
            task.vc_index != self.preemptor.vc_index && gpus > 0 && vc.borrowed_gpus(&task.gpu_type, false) <= 0;
        let outranks_another = vc.lowest_victim_priority.is_some_and(|lowest| lowest < task.queue_key.priority.0);
        let penalty = if could_reclaim || outranks_another { LAST_RESORT_COST } else { 0 };
        1 + lost_work.unsigned_abs().min(LAST_RESORT_COST / 2) + penalty
    }

    /// What a victim costs on top of its `preemption_cost`, given the victims in `chosen` and `also_chosen`.
    ///
    /// Once those victims have brought another VC down to its quota, a further task of that VC is a last resort. A
    /// preemptor that reclaims may not take such a task at all, so the result is then `None`.
    fn extra_victim_cost(
        &self,
        victim: &VictimCandidate,
        chosen: &VictimSet,
        also_chosen: &[VictimCandidate],
    ) -> Option<u64> {
        let task = &self.cycle.admitted_tasks[victim.task_index];
        if task.vc_index == self.preemptor.vc_index || task.resources.gpus() == 0 {
            return Some(0);
        }

        let quota = self.vc_and_quota_key(task);
        let under_same_quota = also_chosen
            .iter()
            .map(|other| &self.cycle.admitted_tasks[other.task_index])
            .filter(|other| self.vc_and_quota_key(other) == quota);
        let preempted_gpus = chosen.preempted_gpus_by_quota.get(&quota).unwrap_or(&0)
            + under_same_quota.map(|other| other.resources.gpus()).sum::<i64>();
        let borrowed_gpus = self.cycle.vc_usage[task.vc_index].borrowed_gpus(&task.gpu_type, false);
        if borrowed_gpus > preempted_gpus {
            Some(0)
        } else if self.may_reclaim {
            None
        } else if borrowed_gpus > 0 {
            Some(LAST_RESORT_COST)
        } else {
            // The VC was within its quota from the start, so `preemption_cost` has made the task a last resort already.
            Some(0)
        }
    }

    fn vc_and_quota_key(&self, task: &'a AdmittedTask) -> (VcIndex, &'a str) {
        (task.vc_index, self.cycle.vc_usage[task.vc_index].quota_key(false, &task.gpu_type))
    }

    /// Adds a task to the chosen victims, or removes it if it is among them.
    fn toggle_victim(&self, chosen: &mut VictimSet<'a>, task_index: AdmittedTaskIndex) {
        let task = &self.cycle.admitted_tasks[task_index];
        let is_added = !chosen.victims.remove(&task_index);
        if is_added {
            chosen.victims.insert(task_index);
        }
        for (node, resources) in task.allocations.iter() {
            let freed = chosen.freed_by_node.entry(*node).or_default();
            if is_added { *freed += *resources } else { *freed -= *resources }
        }
        *chosen.preempted_gpus_by_quota.entry(self.vc_and_quota_key(task)).or_default() +=
            if is_added { task.resources.gpus() } else { -task.resources.gpus() };
    }

    /// What is free on a node once the chosen victims have stopped, less the free GPUs that
    /// `free_gpu_only_reservations` keep.
    fn free_after_preemption(&self, chosen: &VictimSet, node: NodePosition) -> Resources {
        let unreserved_gpus = self.cycle.node_backfill_limit(node, self.free_gpu_only_reservations).gpus().max(0);
        let free = self.cycle.node_usage[node].free_soon().with_gpus_at_most(unreserved_gpus);
        free + chosen.freed_by_node.get(&node).copied().unwrap_or_default()
    }

    /// The most that the preemptor may take of a node, given the blocking reservations and the excluded node.
    fn limit_on_node(&self, node: NodePosition) -> Resources {
        if self.excluded_node == Some(node) {
            return Resources::default();
        }
        self.cycle.node_backfill_limit(node, self.blocking_reservations)
    }

    /// The part of `free_after_preemption` that the preemptor may use.
    fn usable_after_preemption(&self, chosen: &VictimSet, node: NodePosition) -> Resources {
        self.free_after_preemption(chosen, node).min(self.limit_on_node(node))
    }

    /// The eligible victims on a node that have not been chosen yet.
    fn victim_candidates_on_node(
        &self,
        chosen: &VictimSet,
        node: NodePosition,
        mode: VictimCostMode,
    ) -> impl Iterator<Item = VictimCandidate> {
        self.cycle.allocations_on_node(node).filter_map(move |(task_index, resources)| {
            let task = &self.cycle.admitted_tasks[task_index];
            if !self.is_eligible_victim(task) || chosen.victims.contains(&task_index) {
                return None;
            }
            let cost = match mode {
                VictimCostMode::Whole => self.preemption_cost(task),
                VictimCostMode::SplitAcrossNodes => self.preemption_cost(task).div_ceil(task.allocations.len() as u64),
            };
            Some(VictimCandidate { cost, task_index, resources: *resources })
        })
    }

    /// A quick lower bound on the cost that `cheapest_victims_on_node` finds. Returns `None` if even all eligible
    /// victims on the node would not free enough.
    fn cost_lower_bound(
        &self,
        chosen: &VictimSet,
        node: NodePosition,
        need: Resources,
        mode: VictimCostMode,
    ) -> Option<u64> {
        let free = self.free_after_preemption(chosen, node);
        let lacking_gpus = (need - free).gpus().max(0).unsigned_abs();
        let mut held_by_victims = Resources::default();
        let mut lowest_cost_per_gpu = u64::MAX;
        for victim in self.victim_candidates_on_node(chosen, node, mode) {
            held_by_victims += victim.resources;
            let cost_per_gpu = victim.cost.checked_div(victim.resources.gpus().unsigned_abs()).unwrap_or(u64::MAX);
            lowest_cost_per_gpu = lowest_cost_per_gpu.min(cost_per_gpu);
        }
        (free + held_by_victims).covers(need).then_some(lowest_cost_per_gpu.saturating_mul(lacking_gpus))
    }

    /// The cheapest further victims that leave `need` free on a node, with their cost.
    fn cheapest_victims_on_node(
        &self,
        chosen: &VictimSet,
        node: NodePosition,
        need: Resources,
        mode: VictimCostMode,
    ) -> Option<(u64, Vec<VictimCandidate>)> {
        if !self.limit_on_node(node).covers(need) {
            return None;
        }
        let candidates = self.victim_candidates_on_node(chosen, node, mode).collect();
        self.cheapest_victims_among(chosen, candidates, self.free_after_preemption(chosen, node), need)
    }

    /// The cheapest of `candidates` that bring `free` up to `need`, with their cost. Between victims of equal cost, the
    /// victim that was submitted later is preferred.
    fn cheapest_victims_among(
        &self,
        chosen: &VictimSet,
        mut candidates: Vec<VictimCandidate>,
        free: Resources,
        need: Resources,
    ) -> Option<(u64, Vec<VictimCandidate>)> {
        candidates.sort_by_key(|victim| {
            (victim.cost, Reverse(self.cycle.admitted_tasks[victim.task_index].queue_key.submission_order))
        });
        cheapest_victim_subset(&candidates, free, need, |victim, also_chosen| {
            self.extra_victim_cost(victim, chosen, also_chosen)
        })
    }

    /// Gives each replica in turn the node where making room costs least, and then finalizes the victims.
    fn select_victims_for_gang(&self, nodes: NodeSet, mode: VictimCostMode) -> Option<PreemptionPlan<'b>> {
        let shape = &self.preemptor.request.shape;
        let mut chosen = VictimSet::default();
        let mut placement = GangPlacement::unassigned(shape, self.gpu_choice);
        let mut taken_by_node = BTreeMap::<NodePosition, Resources>::new();
        for (group, eligible) in self.cycle.node_index.groups_in_placement_order(shape, self.gpu_choice) {
            // The heap yields the cheapest node first. A node enters with a lower bound on its cost, and the exact cost
            // is worked out only when the node reaches the top.
            let per_replica = self.cycle.node_index.replica_need(group, self.gpu_choice);
            let heap_entry = |&node: &NodePosition| {
                let score = eligible.score(node)?;
                let need = taken_by_node.get(&node).copied().unwrap_or_default() + per_replica;
                Some(Reverse((self.cost_lower_bound(&chosen, node, need, mode)?, Reverse(score), node)))
            };
            let mut nodes_by_cost = BinaryHeap::from_iter(nodes.for_group(group).iter().filter_map(heap_entry));

            // With only one node there is no node to choose, so many replicas share a search.
            let batch_size = if self.cycle.node_usage.len() == 1 { REPLICAS_PER_SINGLE_NODE_SEARCH } else { 1 };
            for ranks in group.ranks.chunks(batch_size) {
                let batch_need = std::iter::repeat_n(per_replica, ranks.len()).sum();
                let (node, victims) = loop {
                    let Reverse((lower_bound, score, node)) = nodes_by_cost.pop()?;
                    let need = taken_by_node.get(&node).copied().unwrap_or_default() + batch_need;
                    match self.cheapest_victims_on_node(&chosen, node, need, mode) {
                        Some((cost, victims)) if cost <= lower_bound => break (node, victims),
                        Some((cost, _)) => nodes_by_cost.push(Reverse((cost, score, node))),
                        None => {}
                    }
                };
                for victim in &victims {
                    self.toggle_victim(&mut chosen, victim.task_index);
                }
                *taken_by_node.entry(node).or_default() += batch_need;
                for rank in ranks {
                    placement.nodes[*rank] = node;
                }

                // The cost has changed on this node and on every node of the victims, so these nodes enter the heap
                // again with a lower bound of 0.
                let freed_allocations =
                    victims.iter().flat_map(|victim| self.cycle.admitted_tasks[victim.task_index].allocations.iter());
                let changed_nodes = BTreeSet::from_iter(freed_allocations.map(|(node, _)| *node).chain([node]));
                nodes_by_cost.extend(
                    changed_nodes
                        .into_iter()
                        .filter(|node| nodes.all.binary_search(node).is_ok())
                        .filter_map(|node| Some(Reverse((0, Reverse(eligible.score(node)?), node)))),
                );
            }
        }
        self.finalize_victims(chosen, placement, nodes.all)
    }

    /// By how many GPUs the preemptor would still exceed its VC's remaining quota, or `max_growth_by_preemption`, once
    /// the chosen victims have stopped. The result is 0 or less if the preemptor exceeds neither limit.
    fn gpus_over_vc_limits(&self, chosen: &VictimSet) -> i64 {
        let preemptor = self.preemptor;
        let freed_in_own_vc = chosen
            .preempted_gpus_by_quota
            .iter()
            .filter(|((vc_index, _), _)| *vc_index == preemptor.vc_index)
            .map(|(_, gpus)| gpus)
            .sum::<i64>();
        let remaining_quota =
            self.cycle.vc_usage[preemptor.vc_index].remaining_quota_soon(preemptor.request, self.gpu_choice.gpu_type);
        let allowed_growth =
            remaining_quota.gpus().min(self.cycle.max_growth_by_preemption(preemptor, self.gpu_choice));
        match preemptor.resources().gpus() {
            0 => 0,
            gpus => (gpus - freed_in_own_vc).saturating_sub(allowed_growth),
        }
    }

    /// Adds the victims that the VC's limits require, and spares the victims that the preemptor can do without. Returns
    /// `None` if the limits cannot be met, or if no victim is left. The preemptor stays on the sorted `allowed_nodes`.
    fn finalize_victims(
        &self,
        mut chosen: VictimSet<'a>,
        placement: GangPlacement<'b>,
        allowed_nodes: &[NodePosition],
    ) -> Option<PreemptionPlan<'b>> {
        let excess_gpus = self.gpus_over_vc_limits(&chosen);
        if excess_gpus > 0 {
            for victim in self.cheapest_victims_in_own_vc(&chosen, excess_gpus.unsigned_abs())? {
                self.toggle_victim(&mut chosen, victim.task_index);
            }
        }

        let mut placement = self.spare_needless_victims(&mut chosen, placement, allowed_nodes);
        self.cycle.node_index.order_ranks(&self.preemptor.request.shape, &mut placement);
        if chosen.victims.is_empty() {
            return None;
        }
        let costs = chosen.victims.iter().map(|index| self.preemption_cost(&self.cycle.admitted_tasks[*index]));
        let cost = costs.fold(0, u64::saturating_add);
        Some(PreemptionPlan { cost, placement, victims: chosen.victims.into_iter().collect() })
    }

    /// The cheapest further victims in the preemptor's own VC that hold at least `gpus` together, on any nodes.
    fn cheapest_victims_in_own_vc(&self, chosen: &VictimSet, gpus: u64) -> Option<Vec<VictimCandidate>> {
        let mut candidates = Vec::new();
        for task_index in self.cycle.vc_usage[self.preemptor.vc_index].task_indexes() {
            let task = &self.cycle.admitted_tasks[task_index];
            if self.is_eligible_victim(task) && !chosen.victims.contains(&task_index) {
                candidates.push(VictimCandidate {
                    cost: self.preemption_cost(task),
                    task_index,
                    resources: task.resources.into(),
                });
            }
        }
        let need = ResourceAmount { gpus, ..ResourceAmount::default() };
        let (_, victims) = self.cheapest_victims_among(chosen, candidates, Resources::default(), need.into())?;
        Some(victims)
    }

    /// Removes each victim that the preemptor can do without, the most costly first. Returns the preemptor's placement,
    /// which is moved to others of the sorted `allowed_nodes` if the move spares a victim.
    fn spare_needless_victims(
        &self,
        chosen: &mut VictimSet<'a>,
        mut placement: GangPlacement<'b>,
        allowed_nodes: &[NodePosition],
    ) -> GangPlacement<'b> {
        let cycle = self.cycle;
        let shape = &self.preemptor.request.shape;
        let nodes = cycle.nodes_with_free_gpus.iter().chain(chosen.freed_by_node.keys()).copied();
        let nodes = Vec::from_iter(BTreeSet::from_iter(nodes));
        // The upper bound keeps the sums from overflowing when the cluster is one unlimited pool.
        let free_gpus =
            nodes.iter().map(|node| cycle.node_usage[*node].free_soon().gpus().clamp(0, 1 << 40)).sum::<i64>();

        let mut victims = Vec::from_iter(chosen.victims.iter().copied());
        victims.sort_by_cached_key(|index| {
            let task = &cycle.admitted_tasks[*index];
            (Reverse(self.preemption_cost(task)), task.queue_key.submission_order)
        });

        let mut allocations = cycle.node_index.allocations(shape, &placement);
        for victim in victims {
            // Take the victim out, and put it back unless the preemptor still fits.
            self.toggle_victim(chosen, victim);
            let has_too_few_gpus =
                free_gpus + chosen.preempted_gpus_by_quota.values().sum::<i64>() < self.preemptor.resources().gpus();
            let usable_on = |node| match allowed_nodes.binary_search(&node) {
                Ok(_) => self.usable_after_preemption(chosen, node),
                Err(_) => Resources::default(),
            };
            if has_too_few_gpus || self.gpus_over_vc_limits(chosen) > 0 {
                self.toggle_victim(chosen, victim);
            } else if !allocations.iter().all(|(node, need)| usable_on(*node).covers(*need)) {
                match cycle.node_index.place_gang(shape, self.gpu_choice, &nodes, usable_on) {
                    Some(elsewhere) => {
                        allocations = cycle.node_index.allocations(shape, &elsewhere);
                        placement = elsewhere;
                    }
                    None => self.toggle_victim(chosen, victim),
                }
            }
        }
        placement
    }
}
