//! Gang placement finds a node for every replica of a task, or for none. This is what makes a gang start together.
//!
//! A gang is the replicas of one task. A distributed job does no work until all its replicas run, so two jobs that each
//! got half of their replicas would hold GPUs and wait for each other for ever. The scheduler therefore never admits a
//! partial gang. `place_gang` returns a node for each replica or fails, and the whole placement is stored as one
//! admission before any pod is created.
//!
//! For example, three nodes of 8 GPUs have 8, 6 and 2 GPUs free. A job of four replicas with 4 GPUs each needs 16 GPUs,
//! and 16 are free, but only three of its replicas fit, so none starts. A job of three such replicas starts: one goes
//! to the node with 6 free, because partly used nodes are filled first, and two go to the empty node.
//!
//! Replicas that are alike form a group. The groups are placed one after another without backtracking, starting with
//! the group that has the fewest eligible nodes. So a gang that would fit only in another order does not start.
//!
//! A gang that requires a level of the network, such as a rack, is placed in each domain of that level in turn, and the
//! best placement wins. `topology.rs` keeps every gang in as few domains as it can.
//!
//! Three other steps keep the gang together. While the gang waits, a reservation keeps smaller tasks from taking its
//! nodes one by one (`cycle/backfill.rs`). After admission to Kubernetes, no replica's program starts until all
//! replicas have their nodes (`control/attempt_reconciler/code_delivery.rs`). And if Kubernetes leaves a replica
//! without a node past a deadline, the whole attempt ends and frees its resources
//! (`control/attempt_reconciler/deadlines.rs`).

use std::{cmp::Reverse, collections::BTreeMap};

use super::{
    GpuTypeChoice, NodeIndex,
    topology::{NodeOffer, total_room},
};
use crate::{
    domain::cluster::shape::{ReplicaGroup, TaskShape},
    scheduler::{indexes::NodePosition, resources::Resources},
};

/// A GPU type, and a node for every replica of a task.
#[derive(Debug, Clone)]
pub struct GangPlacement<'a> {
    pub gpu_choice: GpuTypeChoice<'a>,
    /// The node of each replica, as a position in `NodeIndex::nodes`. The list is indexed by the replica's rank, which
    /// is its number in the gang.
    pub nodes: Vec<NodePosition>,
}

impl<'a> GangPlacement<'a> {
    /// A placement for the caller to fill in. Every replica begins on node 0.
    pub fn unassigned(shape: &TaskShape, gpu_choice: GpuTypeChoice<'a>) -> Self {
        Self { gpu_choice, nodes: vec![0; shape.requested.replicas as usize] }
    }
}

/// The first replica group that did not fit, and what the groups before it had taken on each node.
pub struct GangPlacementFailure<'a> {
    pub unplaced_group: &'a ReplicaGroup,
    pub taken_by_earlier_groups: BTreeMap<NodePosition, Resources>,
    /// How many replicas found room, in the earlier groups and in `unplaced_group`.
    pub fitting_replicas: usize,
}

/// The nodes among which a gang is placed.
#[derive(Clone, Copy)]
pub struct NodeSet<'a> {
    /// The nodes for replicas that need no GPU.
    pub all: &'a [NodePosition],
    /// The nodes to search for replicas that need GPUs. The list includes every node of `all` on which the task may use
    /// a GPU, and has no duplicates.
    pub with_gpus: &'a [NodePosition],
}

impl<'a> NodeSet<'a> {
    pub fn of(nodes: &'a [NodePosition]) -> Self {
        Self { all: nodes, with_gpus: nodes }
    }

    /// The nodes that are worth searching for a replica of `group`.
    pub fn for_group(self, group: &ReplicaGroup) -> &'a [NodePosition] {
        if group.requested.gpus > 0 { self.with_gpus } else { self.all }
    }
}

/// A search for the nodes of one gang.
pub struct GangSearch<'s, 'a, F> {
    pub index: &'s NodeIndex,
    pub shape: &'s TaskShape,
    pub choice: GpuTypeChoice<'a>,
    /// The sorted nodes of the gang's previous attempt, which win over nodes that are otherwise as good.
    pub previous_nodes: &'s [NodePosition],
    /// Gives the resources that the task may use on a node.
    pub available_on: F,
}

impl NodeIndex {
    /// Whether the node has GPUs, and `available` includes all of them.
    pub fn has_all_gpus_free(&self, node: NodePosition, available: Resources) -> bool {
        available.gpus() > 0 && available.gpus() >= self.allocatable[node].gpus()
    }

    /// The sets of nodes, one of which must hold the whole task: each domain of its required level, or else all nodes.
    pub fn allowed_node_sets<'s>(&'s self, shape: &TaskShape, nodes_with_gpus: &'s [NodePosition]) -> Vec<NodeSet<'s>> {
        match self.topology.required_domains(shape) {
            Some(domains) => domains.map(|domain| NodeSet::of(&domain.nodes)).collect(),
            None => vec![NodeSet { all: &self.all_nodes, with_gpus: nodes_with_gpus }],
        }
    }

    /// Whether `place_gang` would succeed. If all replicas are alike, counting is enough, and no node is chosen.
    pub fn gang_fits(
        &self,
        shape: &TaskShape,
        choice: GpuTypeChoice,
        nodes_with_gpus: &[NodePosition],
        available_on: impl Fn(NodePosition) -> Resources,
    ) -> bool {
        let [group] = &shape.groups[..] else {
            return self.place_gang(shape, choice, nodes_with_gpus, available_on).is_some();
        };
        let eligible = self.eligible_nodes(shape, group, choice);
        let need = self.replica_need(group, choice);
        self.allowed_node_sets(shape, nodes_with_gpus).into_iter().any(|nodes| {
            let mut unplaced = group.ranks.len();
            nodes.for_group(group).iter().filter(|node| eligible.score(**node).is_some()).any(|node| {
                unplaced -= available_on(*node).count_fitting(need, unplaced);
                unplaced == 0
            })
        })
    }

    /// Chooses a node for every replica, or fails if any replica does not fit.
    ///
    /// `available_on` gives the resources that the task may use on a node. `nodes_with_gpus` must list every node on
    /// which the task may use a GPU. It may list other nodes too, but no node twice.
    pub fn place_gang<'a>(
        &self,
        shape: &TaskShape,
        choice: GpuTypeChoice<'a>,
        nodes_with_gpus: &[NodePosition],
        available_on: impl Fn(NodePosition) -> Resources,
    ) -> Option<GangPlacement<'a>> {
        GangSearch { index: self, shape, choice, previous_nodes: &[], available_on }.best_placement(nodes_with_gpus)
    }

    /// Like `place_gang`, for a gang that would rather stay on the sorted nodes of its previous attempt.
    pub fn place_gang_again<'a>(
        &self,
        shape: &TaskShape,
        choice: GpuTypeChoice<'a>,
        previous_nodes: &[NodePosition],
        available_on: impl Fn(NodePosition) -> Resources,
    ) -> Option<GangPlacement<'a>> {
        GangSearch { index: self, shape, choice, previous_nodes, available_on }.best_placement(&self.all_nodes)
    }

    /// Swaps the nodes of alike replicas, so that neighbouring ranks are in the same domain of the network.
    pub fn order_ranks(&self, shape: &TaskShape, placement: &mut GangPlacement) {
        for group in shape.groups.iter().filter(|group| group.ranks.len() > 1) {
            let mut nodes = Vec::from_iter(group.ranks.iter().map(|rank| placement.nodes[*rank]));
            self.topology.sort_by_domain(&mut nodes);
            group.ranks.iter().zip(nodes).for_each(|(rank, node)| placement.nodes[*rank] = node);
        }
    }
}

impl<'s, 'a, F: Fn(NodePosition) -> Resources> GangSearch<'s, 'a, F> {
    fn was_used_before(&self, node: NodePosition) -> bool {
        self.previous_nodes.binary_search(&node).is_ok()
    }

    /// Places the gang in each set of nodes that it may use, and returns the best placement.
    fn best_placement(&self, nodes_with_gpus: &[NodePosition]) -> Option<GangPlacement<'a>> {
        let node_sets = self.index.allowed_node_sets(self.shape, nodes_with_gpus);
        if let [nodes] = node_sets[..] {
            return self.place_within(nodes).ok();
        }

        let groups = self.index.groups_in_placement_order(self.shape, self.choice);
        let placements = node_sets.into_iter().filter_map(|nodes| Some((self.place_within(nodes).ok()?, nodes)));
        let best = placements.min_by_key(|(placement, nodes)| {
            let scores = groups.iter().flat_map(|(group, eligible)| {
                group.ranks.iter().filter_map(|rank| eligible.score(placement.nodes[*rank]))
            });
            let score: i64 = scores.map(i64::from).sum();
            let domains = self.index.topology.count_domains(self.shape, &placement.nodes);
            let previous_nodes = placement.nodes.iter().filter(|node| self.was_used_before(**node)).count();
            let free_gpus: i64 = nodes.all.iter().map(|node| (self.available_on)(*node).gpus().max(0)).sum();
            (Reverse(score), domains, Reverse(previous_nodes), free_gpus)
        });
        best.map(|(placement, _)| placement)
    }

    /// Places the gang on `nodes`, whatever level of the network it requires.
    pub fn place_within(&self, nodes: NodeSet) -> Result<GangPlacement<'a>, GangPlacementFailure<'s>> {
        let index = self.index;
        let mut placement = GangPlacement::unassigned(self.shape, self.choice);
        let mut taken_by_node = BTreeMap::<NodePosition, Resources>::new();
        let mut chosen_nodes = Vec::new();
        for (group, eligible) in index.groups_in_placement_order(self.shape, self.choice) {
            let need = index.replica_need(group, self.choice);
            let replica_count = group.ranks.len();

            let offer_with_sort_key = |&node: &NodePosition| {
                let score = eligible.score(node)?;
                let available = match taken_by_node.get(&node) {
                    Some(taken) => (self.available_on)(node) - *taken,
                    None => (self.available_on)(node),
                };
                let fitting_replicas = available.count_fitting(need, replica_count);
                if fitting_replicas == 0 {
                    return None;
                }
                // The preferred affinity decides first. The rest of the key keeps whole nodes free for large jobs: a
                // partly used node wins, then the fewest free GPUs, then a node that has no GPUs at all, then the least
                // free CPU.
                let was_used_before = self.was_used_before(node);
                let has_all_gpus_free = index.has_all_gpus_free(node, available);
                let has_gpus = index.allocatable[node].gpus() > 0;
                let fit = (has_all_gpus_free, available.gpus(), has_gpus, available.cpu_millis());
                let offer = NodeOffer { node, fitting_replicas, was_used_before };
                Some(((Reverse(score), !was_used_before, fit, node), offer))
            };
            let offers = nodes.for_group(group).iter().filter_map(offer_with_sort_key);
            let mut offers = match self.shape.requested.replicas {
                1 => Vec::from_iter(offers.min_by_key(|(sort_key, _)| *sort_key)),
                _ => Vec::from_iter(offers),
            };
            let room: usize = offers.iter().map(|(_, offer)| offer.fitting_replicas).sum();
            if room < replica_count {
                return Err(GangPlacementFailure {
                    unplaced_group: group,
                    taken_by_earlier_groups: taken_by_node,
                    fitting_replicas: chosen_nodes.len() + room,
                });
            }

            // The network decides only among nodes that match the preferred affinity equally well.
            offers.sort_unstable_by_key(|(sort_key, _)| *sort_key);
            let group_start = chosen_nodes.len();
            for same_score in offers.chunk_by(|((score, ..), _), ((other_score, ..), _)| score == other_score) {
                let offers = Vec::from_iter(same_score.iter().map(|(_, offer)| *offer));
                let replicas = total_room(&offers).min(group_start + replica_count - chosen_nodes.len());
                index.topology.choose_nodes(self.shape, &offers, replicas, &mut chosen_nodes);
            }
            for (rank, node) in group.ranks.iter().zip(&chosen_nodes[group_start..]) {
                *taken_by_node.entry(*node).or_default() += need;
                placement.nodes[*rank] = *node;
            }
        }
        index.order_ranks(self.shape, &mut placement);
        Ok(placement)
    }
}
