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
//! Three other steps keep the gang together. While the gang waits, a reservation keeps smaller tasks from taking its
//! nodes one by one (`cycle/backfill.rs`). After admission to Kubernetes, no replica's program starts until all
//! replicas have their nodes (`control/attempt_reconciler/code_delivery.rs`). And if Kubernetes leaves a replica
//! without a node past a deadline, the whole attempt ends and frees its resources
//! (`control/attempt_reconciler/deadlines.rs`).

use std::{cmp::Reverse, collections::BTreeMap};

use super::{GpuTypeChoice, NodeAllocations, NodeIndex, sum_allocations_by_node};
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

    /// The resources that the placement takes on each of its nodes.
    pub fn allocations(&self, shape: &TaskShape) -> NodeAllocations {
        sum_allocations_by_node(shape, |rank| self.nodes.get(rank).copied())
    }
}

/// The first replica group that did not fit, and what the groups before it had taken on each node.
pub struct GangPlacementFailure<'a> {
    pub unplaced_group: &'a ReplicaGroup,
    pub taken_by_earlier_groups: BTreeMap<NodePosition, Resources>,
}

impl NodeIndex {
    /// Whether the node has GPUs, and `available` includes all of them.
    pub fn has_all_gpus_free(&self, node: NodePosition, available: Resources) -> bool {
        available.gpus() > 0 && available.gpus() >= self.allocatable[node].gpus()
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
            return self.place_gang(shape, choice, nodes_with_gpus, available_on).is_ok();
        };
        let eligible = self.eligible_nodes(shape, group, choice);
        let nodes = if group.requested.gpus > 0 { nodes_with_gpus } else { &self.all_nodes };
        let mut unplaced = group.ranks.len();
        for &node in nodes.iter().filter(|node| eligible.score(**node).is_some()) {
            unplaced -= available_on(node).count_fitting(group.requested.into(), unplaced);
            if unplaced == 0 {
                return true;
            }
        }
        false
    }

    /// Chooses a node for every replica, or fails if any replica does not fit.
    ///
    /// `available_on` gives the resources that the task may use on a node. `nodes_with_gpus` must list every node on
    /// which the task may use a GPU. It may list other nodes too, but no node twice.
    pub fn place_gang<'a, 's>(
        &'s self,
        shape: &'s TaskShape,
        choice: GpuTypeChoice<'a>,
        nodes_with_gpus: &[NodePosition],
        available_on: impl Fn(NodePosition) -> Resources,
    ) -> Result<GangPlacement<'a>, GangPlacementFailure<'s>> {
        let mut taken_by_node = BTreeMap::<NodePosition, Resources>::new();
        let mut ranks_and_nodes = Vec::new();
        for (group, eligible) in self.groups_in_placement_order(shape, choice) {
            let need = Resources::from(group.requested);
            let replica_count = group.ranks.len();

            // A node's offer is its sort key, and how many of the group's replicas fit on it.
            let offer_of = |&node: &NodePosition| {
                let score = eligible.score(node)?;
                let available = match taken_by_node.get(&node) {
                    Some(taken) => available_on(node) - *taken,
                    None => available_on(node),
                };
                let fitting = available.count_fitting(need, replica_count);
                if fitting == 0 {
                    return None;
                }
                // The preferred affinity decides first. The rest of the key keeps whole nodes free for large jobs: a
                // partly used node wins, then the fewest free GPUs, then a node that has no GPUs at all, then the least
                // free CPU.
                let has_all_gpus_free = self.has_all_gpus_free(node, available);
                let has_gpus = self.allocatable[node].gpus() > 0;
                let sort_key =
                    (Reverse(score), has_all_gpus_free, available.gpus(), has_gpus, available.cpu_millis(), node);
                Some((sort_key, fitting))
            };
            let nodes = if need.gpus() > 0 { nodes_with_gpus } else { &self.all_nodes };
            let offers = nodes.iter().filter_map(offer_of);
            let mut offers = if replica_count == 1 { Vec::from_iter(offers.min()) } else { Vec::from_iter(offers) };
            if offers.iter().map(|(_, fitting)| fitting).sum::<usize>() < replica_count {
                return Err(GangPlacementFailure { unplaced_group: group, taken_by_earlier_groups: taken_by_node });
            }

            offers.sort_unstable();
            let best_nodes = offers.into_iter().flat_map(|((.., node), fitting)| std::iter::repeat_n(node, fitting));
            for (rank, node) in group.ranks.iter().zip(best_nodes) {
                *taken_by_node.entry(node).or_default() += need;
                ranks_and_nodes.push((*rank, node));
            }
        }
        ranks_and_nodes.sort_unstable();
        Ok(GangPlacement { gpu_choice: choice, nodes: ranks_and_nodes.into_iter().map(|(_, node)| node).collect() })
    }
}
