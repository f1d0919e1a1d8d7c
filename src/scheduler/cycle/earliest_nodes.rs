//! This module finds the nodes that will have room for a waiting task first. A reservation keeps those nodes.
//!
//! Usually the search reads only a few nodes, which it takes from the release index (`release_index.rs`). It reads
//! every node if the replicas need no GPUs, or if the gang requires a level of the network.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, BinaryHeap},
};

use super::{AdmittedTask, Candidate, SchedulingCycle, forecast::ResourceForecast, release_index::NodeWaitRank};
use crate::{
    proto::TaskKind,
    scheduler::{
        Millis,
        indexes::NodePosition,
        placement::{EligibleNodes, GangPlacement, GpuTypeChoice},
        resources::Resources,
    },
};

/// Room for one replica on one node. The smaller slot is the better one.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Slot {
    wait_rank: NodeWaitRank,
    affinity_score: Reverse<i16>,
    node: NodePosition,
}

/// A search for the best slots for one group of alike replicas.
struct SlotSearch<'s> {
    cycle: &'s SchedulingCycle<'s>,
    candidate: &'s Candidate<'s>,
    eligible: &'s EligibleNodes<'s>,
    replica_need: Resources,
    replica_count: usize,
    /// What the gang's earlier groups take of each node.
    taken_by_node: &'s BTreeMap<NodePosition, Resources>,
    /// The nodes on which a preemptible candidate might preempt a task.
    nodes_with_victims: &'s BTreeSet<NodePosition>,
}

/// Ranks the wait for two sets of nodes together. If both have a known time, the later time decides. Otherwise the
/// summed shortage of the sets without a known time decides.
fn combined_wait_rank(first: NodeWaitRank, second: NodeWaitRank) -> NodeWaitRank {
    let mut combined = first.max(second);
    if let NodeWaitRank::OpenEnded { lacking_gpus, lacking_cpu_millis, .. } = &mut combined
        && let NodeWaitRank::OpenEnded { lacking_gpus: more_gpus, lacking_cpu_millis: more_cpu, .. } = first.min(second)
    {
        // The shortage of an unlimited resource is a huge negative number, so a plain sum could overflow.
        *lacking_gpus = lacking_gpus.saturating_add(more_gpus);
        *lacking_cpu_millis = lacking_cpu_millis.saturating_add(more_cpu);
    }
    combined
}

impl SlotSearch<'_> {
    /// Returns the best slots on `nodes`, the best first. There is at most one slot for each replica.
    fn search_nodes(&self, nodes: &[NodePosition]) -> Vec<Slot> {
        let mut best_slots = BinaryHeap::new();
        nodes.iter().for_each(|node| self.add_slots_of_node(*node, &mut best_slots));
        best_slots.into_sorted_vec()
    }

    /// Returns what `search_nodes` would return for all nodes, but reads only the nodes that might be among the best.
    fn search_release_index(&self) -> Vec<Slot> {
        // The index knows neither this cycle's decisions, nor whom a preemptible candidate might preempt.
        let nodes_read_directly = &self.cycle.node_usage.changed_nodes | self.nodes_with_victims;
        let mut best_slots = BinaryHeap::new();
        nodes_read_directly.iter().for_each(|node| self.add_slots_of_node(*node, &mut best_slots));

        // A preemptible candidate can preempt only on `nodes_with_victims`, which have been read already.
        let live_usage = &self.cycle.scheduler.live_usage;
        let index = if self.candidate.request.demand.is_preemptible {
            &live_usage.releases_without_preemption
        } else {
            &live_usage.releases_with_preemption
        };
        for (lower_bound, node) in index.nodes_by_wait_bound(self.replica_need) {
            let affinity_score = Reverse(self.eligible.best_score());
            let best_possible_slot = Slot { wait_rank: lower_bound, affinity_score, node };
            if self.slot_to_beat(&best_slots).is_some_and(|worst| worst < best_possible_slot) {
                break;
            }
            if !nodes_read_directly.contains(&node) {
                self.add_slots_of_node(node, &mut best_slots);
            }
        }

        let best_slots = best_slots.into_sorted_vec();
        debug_assert_eq!(best_slots, self.search_nodes(&self.cycle.node_index.all_nodes));
        best_slots
    }

    /// Returns the worst of `best_slots`, once every replica has a slot.
    fn slot_to_beat(&self, best_slots: &BinaryHeap<Slot>) -> Option<Slot> {
        best_slots.peek().copied().filter(|_| best_slots.len() == self.replica_count)
    }

    /// Adds a node's slots to `best_slots`, and drops the worst slots if there are then more slots than replicas.
    fn add_slots_of_node(&self, node: NodePosition, best_slots: &mut BinaryHeap<Slot>) {
        let Self { cycle, candidate, .. } = self;
        let Some(score) = self.eligible.score(node) else { return };
        let mut need = self.taken_by_node.get(&node).copied().unwrap_or_default();

        // Once every replica has a slot that is free at a known time, a node that is not free by the latest of those
        // times needs no forecast.
        let rank_to_beat = self.slot_to_beat(best_slots).map(|slot| slot.wait_rank);
        if let Some(NodeWaitRank::KnownTime { time: latest_start, .. }) = rank_to_beat {
            let can_preempt_nothing =
                candidate.request.demand.is_preemptible && !self.nodes_with_victims.contains(&node);
            if !cycle.node_fits_by_time(candidate, node, need + self.replica_need, latest_start, can_preempt_nothing) {
                return;
            }
        }

        let forecast = cycle.forecast_node(candidate, node);
        for _ in 0..self.replica_count {
            need += self.replica_need;
            let Some(wait_rank) = cycle.node_wait_rank(candidate, node, &forecast, need) else { break };
            best_slots.push(Slot { wait_rank, affinity_score: Reverse(score), node });
            if best_slots.len() > self.replica_count {
                best_slots.pop();
            }
        }
    }
}

impl SchedulingCycle<'_> {
    /// Places the candidate's replicas on the nodes that will have room for them first. A gang that requires a level of
    /// the network gets the domain that will have room first.
    pub(super) fn earliest_gang_placement<'b>(
        &self,
        candidate: &Candidate,
        choice: GpuTypeChoice<'b>,
    ) -> Option<GangPlacement<'b>> {
        let shape = &candidate.request.shape;
        // `unassigned` puts every replica on node 0, which is the answer if there is only one node.
        if self.node_usage.len() <= 1 {
            return Some(GangPlacement::unassigned(shape, choice));
        }

        let victims = self.outranked_tasks_of_own_vc(candidate).map(|index| &self.admitted_tasks[index]);
        let nodes_with_victims = victims.flat_map(|task| task.allocations.iter()).map(|(node, _)| *node).collect();

        let node_sets = self.node_index.allowed_node_sets(shape, &self.node_index.all_nodes);
        let placements = node_sets
            .into_iter()
            .filter_map(|nodes| self.earliest_placement_within(candidate, choice, nodes.all, &nodes_with_victims));
        placements.min_by_key(|(wait_rank, _)| *wait_rank).map(|(_, placement)| placement)
    }

    /// Places the candidate's replicas on those of `nodes` that will have room first, and ranks the wait for them all.
    /// `nodes_with_victims` has the nodes on which a preemptible candidate might preempt a task.
    fn earliest_placement_within<'b>(
        &self,
        candidate: &Candidate,
        choice: GpuTypeChoice<'b>,
        nodes: &[NodePosition],
        nodes_with_victims: &BTreeSet<NodePosition>,
    ) -> Option<(NodeWaitRank, GangPlacement<'b>)> {
        let shape = &candidate.request.shape;
        let mut placement = GangPlacement::unassigned(shape, choice);
        let mut wait_ranks = Vec::new();
        let mut taken_by_node = BTreeMap::<NodePosition, Resources>::new();
        for (group, eligible) in self.node_index.groups_in_placement_order(shape, choice) {
            let replica_need = self.node_index.replica_need(group, choice);
            let search = SlotSearch {
                cycle: self,
                candidate,
                eligible: &eligible,
                replica_need,
                replica_count: group.ranks.len(),
                taken_by_node: &taken_by_node,
                nodes_with_victims,
            };
            let can_use_index = replica_need.gpus() > 0 && nodes.len() == self.node_usage.len();
            let slots = if can_use_index { search.search_release_index() } else { search.search_nodes(nodes) };
            if slots.len() < group.ranks.len() {
                return None;
            }

            for (replica_rank, Slot { wait_rank, node, .. }) in group.ranks.iter().zip(slots) {
                wait_ranks.push(wait_rank);
                placement.nodes[*replica_rank] = node;
                *taken_by_node.entry(node).or_default() += replica_need;
            }
        }
        Some((wait_ranks.into_iter().reduce(combined_wait_rank)?, placement))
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
            return Some(NodeWaitRank::KnownTime { time: start.time, free_gpus: forecast.free_now.gpus() });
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
        let lacking = need - certainly_free;
        Some(NodeWaitRank::OpenEnded {
            waits_for_interactive_tasks: !free_after_all_jobs.covers(need),
            lacking_gpus: lacking.gpus(),
            lacking_cpu_millis: lacking.cpu_millis(),
        })
    }
}
