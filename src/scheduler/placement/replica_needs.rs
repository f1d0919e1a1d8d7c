//! This module works out what a task's replicas take of their nodes, including the extended resources that they ask for
//! and those that come with their type of GPU.

use std::collections::BTreeMap;

use super::{GangPlacement, GpuTypeChoice, NodeAllocations, NodeIndex};
use crate::{
    domain::{
        cluster::shape::{ReplicaGroup, TaskShape},
        spec::extended_resources::ExtendedAmounts,
    },
    proto::Assignment,
    scheduler::{indexes::NodePosition, resources::Resources},
};

impl NodeIndex {
    /// The extended resources that one replica of a group takes of its node, if its GPUs are of the type `choice`.
    pub(super) fn extended_need(&self, group: &ReplicaGroup, choice: GpuTypeChoice) -> ExtendedAmounts {
        let gpu_type = choice.type_index.and_then(|index| self.gpu_types.get(index)).map_or("", String::as_str);
        self.gpu_type_settings.extended_for_replica(gpu_type, group.requested.gpus, &group.extended)
    }

    /// All that one replica of a group takes of its node, if its GPUs are of the type `choice`.
    pub fn replica_need(&self, group: &ReplicaGroup, choice: GpuTypeChoice) -> Resources {
        let need = Resources::from(group.requested);
        if group.extended.is_empty() && self.gpu_type_settings.by_name.is_empty() {
            return need;
        }
        need + self.counted_resources.used(&self.extended_need(group, choice))
    }

    /// The resources that a placement takes on each of its nodes.
    pub fn allocations(&self, shape: &TaskShape, placement: &GangPlacement) -> NodeAllocations {
        self.sum_allocations_by_node(shape, placement.gpu_choice, |rank| placement.nodes.get(rank).copied())
    }

    /// The resources that a stored assignment takes on each of its nodes that still exist.
    pub fn assignment_allocations(&self, shape: &TaskShape, assignment: &Assignment) -> NodeAllocations {
        let choice = self.gpu_choice_for(&assignment.gpu_type);
        self.sum_allocations_by_node(shape, choice, |rank| self.node_position(assignment.nodes.get(rank)?))
    }

    /// Adds up what a task's replicas need on each node. `node_of` gives a replica's node by the replica's rank, or
    /// `None` if the replica has no node.
    fn sum_allocations_by_node(
        &self,
        shape: &TaskShape,
        choice: GpuTypeChoice,
        node_of: impl Fn(usize) -> Option<NodePosition>,
    ) -> NodeAllocations {
        let mut sums = BTreeMap::<_, Resources>::new();
        for group in &shape.groups {
            let need = self.replica_need(group, choice);
            for node in group.ranks.iter().filter_map(|rank| node_of(*rank)) {
                *sums.entry(node).or_default() += need;
            }
        }
        sums.into_iter().collect()
    }
}
