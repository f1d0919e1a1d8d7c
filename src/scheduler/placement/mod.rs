//! The node index is the scheduler's view of the nodes: their capacity, their GPU types, and which replicas may use
//! which nodes.
//!
//! `gang.rs` chooses the nodes for a task, and `shortfall.rs` says why a task does not fit.

mod gang;
mod shortfall;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::HashMap;
pub use gang::GangPlacement;
pub use shortfall::NodeShortfall;
use smallvec::SmallVec;

use super::{
    LiveAttempt, SchedulingRequest,
    indexes::{GpuTypeIndex, NodePosition},
    resources::Resources,
};
use crate::{
    domain::{
        base::amount::ResourceAmount,
        cluster::{
            node::{ClusterCapacity, ClusterNode, NodeRejection},
            shape::{ReplicaGroup, TaskShape},
        },
        tenancy::quota::VcQuota,
    },
    proto::Assignment,
};

/// The size past which `NodeIndex::score_cache` is emptied.
const MAX_CACHED_NODE_SCORES: usize = 2048;
/// The size at which `NodeIndex::empty_cluster_fit_cache` stops growing.
const MAX_CACHED_SHAPES: usize = 4096;

/// A node, and the resources that a task takes on it.
pub type NodeAllocation = (NodePosition, Resources);
/// A task's allocations, one for each of its nodes.
pub type NodeAllocations = SmallVec<[NodeAllocation; 1]>;

/// A GPU type that a task could start on.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct GpuTypeChoice<'a> {
    pub gpu_type: &'a str,
    /// The type's position in `NodeIndex::gpu_types`. It is `None` if any node will do, and `Some(usize::MAX)` if no
    /// node has the type.
    pub type_index: Option<GpuTypeIndex>,
}

/// A task's shape, which is what its replicas need of the nodes, and the index of a GPU type.
type ShapeAndGpuType = (Arc<TaskShape>, Option<GpuTypeIndex>);

/// How well each node suits a replica group, whatever the node's GPU type and free resources are.
struct NodeScores {
    /// How well each node matches the group's preferred affinity, or `None` if the group may not use the node.
    score_by_node: Vec<Option<i16>>,
    eligible_node_count: usize,
    /// How many nodes the group may not use, for each reason.
    excluded_node_counts: BTreeMap<NodeRejection, u64>,
}

/// The nodes that one replica group may use with one choice of GPU type.
pub struct EligibleNodes<'a> {
    scores: Arc<NodeScores>,
    type_index_by_node: &'a [Option<GpuTypeIndex>],
    wanted_type_index: Option<GpuTypeIndex>,
}

impl EligibleNodes<'_> {
    /// How well the node matches the group's preferred affinity, or `None` if the node is not eligible.
    pub fn score(&self, node: NodePosition) -> Option<i16> {
        let score = self.scores.score_by_node[node]?;
        match (self.wanted_type_index, self.type_index_by_node[node]) {
            (Some(wanted), Some(actual)) if wanted != actual => None,
            _ => Some(score),
        }
    }
}

/// The cluster's nodes, with caches of which replica groups and which tasks the nodes suit.
#[derive(Default)]
pub struct NodeIndex {
    pub capacity: ClusterCapacity,
    /// Whether one nameless node stands for the whole cluster, as it does when `node_fit` is off.
    is_single_pool: bool,
    /// The allocatable resources of each node.
    pub allocatable: Vec<Resources>,
    /// The position of every node, for functions that take a list of nodes to search.
    pub all_nodes: Vec<NodePosition>,
    /// The nodes' GPU types, sorted. A type index is a position in this list.
    gpu_types: Vec<String>,
    /// The type index of each node. A node with `None` matches every type.
    type_index_by_node: Vec<Option<GpuTypeIndex>>,
    /// The types for which at least one node has GPUs.
    type_indexes_with_gpus: BTreeSet<GpuTypeIndex>,
    /// The node scores of replica groups, by each group's `placement_hash`.
    score_cache: RefCell<HashMap<u128, Arc<NodeScores>>>,
    /// The answers of `fits_empty_cluster`. Unless the cache is full, it holds every answer that was given.
    empty_cluster_fit_cache: RefCell<HashMap<ShapeAndGpuType, bool>>,
}

impl NodeIndex {
    pub fn nodes(&self) -> &[ClusterNode] {
        self.capacity.nodes()
    }

    /// The GPU types in the order of their indexes, each with whether any node of that type has GPUs.
    pub fn gpu_types(&self) -> Vec<(String, bool)> {
        self.gpu_types
            .iter()
            .enumerate()
            .map(|(type_index, name)| (name.clone(), self.type_indexes_with_gpus.contains(&type_index)))
            .collect()
    }

    pub fn is_single_pool(&self) -> bool {
        self.is_single_pool
    }

    /// Replaces the nodes with those of `capacity`. Returns whether a node was added or removed, or has changed in a
    /// way that `ClusterNode::is_equivalent_for_placement` compares. A change in what pods outside Marshalyard use does
    /// not count.
    pub fn update_nodes(&mut self, capacity: &ClusterCapacity) -> bool {
        let old_capacity = std::mem::replace(&mut self.capacity, capacity.clone());
        let nodes = capacity.nodes();
        let are_nodes_equivalent = || {
            old_capacity.nodes().len() == nodes.len()
                && old_capacity.nodes().iter().zip(nodes).all(|(old, new)| old.is_equivalent_for_placement(new))
        };
        if old_capacity.is_same_snapshot(capacity) || are_nodes_equivalent() {
            return false;
        }

        let distinct_types = BTreeSet::from_iter(nodes.iter().filter_map(|node| node.gpu_type.as_ref()));
        let gpu_types = Vec::from_iter(distinct_types.into_iter().cloned());
        let type_index_by_node =
            Vec::from_iter(nodes.iter().map(|node| gpu_types.binary_search(node.gpu_type.as_ref()?).ok()));
        let type_indexes_with_gpus = nodes
            .iter()
            .zip(&type_index_by_node)
            .filter(|(node, _)| node.allocatable.gpus > 0)
            .filter_map(|(_, type_index)| *type_index)
            .collect();
        *self = Self {
            capacity: capacity.clone(),
            is_single_pool: self.is_single_pool,
            allocatable: nodes.iter().map(|node| node.allocatable.into()).collect(),
            all_nodes: (0..nodes.len()).collect(),
            gpu_types,
            type_index_by_node,
            type_indexes_with_gpus,
            score_cache: RefCell::default(),
            empty_cluster_fit_cache: self.empty_cluster_fit_cache.take().into(),
        };
        true
    }

    /// Like `update_nodes`, but treats the cluster as one pool, for a cluster that grows on demand.
    ///
    /// The pool's GPU count is the sum of all GPU quotas or the GPU count of the schedulable nodes, whichever is
    /// larger. If no virtual cluster has a GPU quota, the pool is unlimited.
    pub fn update_single_pool<'a>(
        &mut self,
        capacity: &ClusterCapacity,
        quotas: impl Iterator<Item = &'a VcQuota>,
    ) -> bool {
        let quota_gpus =
            quotas.filter(|quota| !quota.gpus.is_empty()).map(VcQuota::total_gpus).reduce(u64::saturating_add);
        let schedulable_nodes = capacity.nodes().iter().filter(|node| node.is_schedulable());
        let node_gpus = schedulable_nodes
            .map(|node| node.allocatable.gpus.saturating_sub(node.used_by_other_pods.gpus))
            .fold(0, u64::saturating_add);
        let gpus = quota_gpus.unwrap_or(u64::MAX).max(node_gpus);
        let allocatable = ResourceAmount { gpus, ..ResourceAmount::UNLIMITED };

        self.is_single_pool = true;
        let pool = ClusterNode { allocatable, is_ready: true, ..ClusterNode::default() };
        self.update_nodes(&ClusterCapacity::from_nodes([pool]))
    }

    /// Looks up a GPU type by name. An empty name stands for any type.
    pub fn gpu_choice_for<'a>(&self, gpu_type: &'a str) -> GpuTypeChoice<'a> {
        let find_index = || self.gpu_types.binary_search_by(|name| name.as_str().cmp(gpu_type)).unwrap_or(usize::MAX);
        GpuTypeChoice { gpu_type, type_index: (!gpu_type.is_empty()).then(find_index) }
    }

    /// The GPU types that a request may start on. Each type is tried separately, because all GPUs of a task are of one
    /// type.
    pub fn gpu_choices<'a>(&'a self, request: &'a SchedulingRequest, quota: &'a VcQuota) -> Vec<GpuTypeChoice<'a>> {
        let demand = &request.demand;
        if demand.requested.gpus == 0 || !demand.gpu_type.is_empty() {
            vec![self.gpu_choice_for(&demand.gpu_type)]
        } else if quota.is_by_type() {
            quota
                .gpus
                .iter()
                .filter(|(_, gpus)| **gpus > 0 || demand.is_preemptible)
                .map(|(gpu_type, _)| self.gpu_choice_for(gpu_type))
                .collect()
        } else if self.type_indexes_with_gpus.is_empty() {
            vec![self.gpu_choice_for("")]
        } else {
            self.type_indexes_with_gpus
                .iter()
                .map(|index| GpuTypeChoice { gpu_type: &self.gpu_types[*index], type_index: Some(*index) })
                .collect()
        }
    }

    /// The nodes that a group of replicas may use with the GPU type `choice`, whether or not they have room.
    pub fn eligible_nodes(&self, shape: &TaskShape, group: &ReplicaGroup, choice: GpuTypeChoice) -> EligibleNodes<'_> {
        let mut cache = self.score_cache.borrow_mut();
        if cache.len() > MAX_CACHED_NODE_SCORES {
            cache.clear();
        }
        let scores = cache.entry(group.placement_hash).or_insert_with(|| self.score_nodes(group).into());
        EligibleNodes {
            scores: scores.clone(),
            type_index_by_node: &self.type_index_by_node,
            wanted_type_index: choice.type_index.filter(|_| shape.is_bound_to_gpu_type(group)),
        }
    }

    fn score_nodes(&self, group: &ReplicaGroup) -> NodeScores {
        let mut score_by_node = Vec::new();
        let mut excluded_node_counts = BTreeMap::new();
        for node in self.nodes() {
            match group.preference_score(node) {
                Ok(score) => score_by_node.push(Some(score.clamp(-30_000, 30_000) as i16)),
                Err(rejection) => {
                    score_by_node.push(None);
                    *excluded_node_counts.entry(rejection).or_default() += 1;
                }
            }
        }
        NodeScores { eligible_node_count: score_by_node.iter().flatten().count(), score_by_node, excluded_node_counts }
    }

    /// A task's replica groups in the order in which they are placed. The group with the fewest eligible nodes is
    /// first, and in a tie the group with the larger replicas is.
    pub fn groups_in_placement_order<'a>(
        &'a self,
        shape: &'a TaskShape,
        choice: GpuTypeChoice,
    ) -> Vec<(&'a ReplicaGroup, EligibleNodes<'a>)> {
        let mut groups =
            Vec::from_iter(shape.groups.iter().map(|group| (group, self.eligible_nodes(shape, group, choice))));
        groups.sort_by_key(|(ReplicaGroup { requested, .. }, eligible)| {
            let size = (requested.gpus, requested.cpu_millis, requested.memory_bytes);
            (eligible.scores.eligible_node_count, std::cmp::Reverse(size))
        });
        groups
    }

    /// Whether a task would fit the nodes if nothing ran on them.
    pub fn fits_empty_cluster(&self, shape: &Arc<TaskShape>, choice: GpuTypeChoice) -> bool {
        let mut cache = self.empty_cluster_fit_cache.borrow_mut();
        let key = (shape.clone(), choice.type_index);
        let fits = match cache.get(&key) {
            Some(fits) => *fits,
            None => self.gang_fits(shape, choice, &self.all_nodes, |node| self.allocatable[node]),
        };
        if cache.len() < MAX_CACHED_SHAPES {
            cache.insert(key, fits);
        }
        fits
    }

    /// Empties the cache of `fits_empty_cluster` after the nodes have changed, and works out the cached answers again.
    /// Returns true only if it is certain that no earlier answer has changed.
    pub fn revalidate_fit_cache(&mut self, have_gpu_types_changed: bool) -> bool {
        let old_answers = self.empty_cluster_fit_cache.take();
        let still_holds = |((shape, type_index), fits): (&ShapeAndGpuType, &bool)| {
            self.fits_empty_cluster(shape, GpuTypeChoice { gpu_type: "", type_index: *type_index }) == *fits
        };
        !have_gpu_types_changed && old_answers.len() < MAX_CACHED_SHAPES && old_answers.iter().all(still_holds)
    }

    fn node_position(&self, name: &str) -> Option<NodePosition> {
        if self.is_single_pool {
            Some(0)
        } else {
            self.nodes().binary_search_by(|node| node.name.as_str().cmp(name)).ok()
        }
    }

    /// The resources that a live attempt holds on each of its nodes that still exist.
    pub fn attempt_allocations(&self, LiveAttempt { request, assignment, .. }: &LiveAttempt) -> NodeAllocations {
        sum_allocations_by_node(&request.shape, |rank| self.node_position(assignment.nodes.get(rank)?))
    }

    /// Converts a placement to the form that is stored, which refers to nodes by name.
    pub fn placement_to_assignment(&self, placement: &GangPlacement) -> Assignment {
        let nodes = placement.nodes.iter().map(|node| self.nodes()[*node].name.clone()).collect();
        Assignment { gpu_type: placement.gpu_choice.gpu_type.to_owned(), nodes }
    }

    /// Converts a stored assignment to a placement. Returns `None` if a replica's node is gone or no longer eligible.
    pub fn assignment_to_placement<'a>(
        &self,
        shape: &TaskShape,
        assignment: &'a Assignment,
    ) -> Option<GangPlacement<'a>> {
        let nodes: Vec<_> = assignment.nodes.iter().map(|name| self.node_position(name)).collect::<Option<_>>()?;
        let gpu_choice = self.gpu_choice_for(&assignment.gpu_type);
        let is_on_eligible_nodes = |(group, eligible): (&ReplicaGroup, EligibleNodes)| {
            group.ranks.iter().all(|rank| nodes.get(*rank).is_some_and(|node| eligible.score(*node).is_some()))
        };
        let is_valid = self.groups_in_placement_order(shape, gpu_choice).into_iter().all(is_on_eligible_nodes);
        is_valid.then_some(GangPlacement { gpu_choice, nodes })
    }
}

/// Adds up what a task's replicas request on each node. `node_of` gives a replica's node by the replica's rank, or
/// `None` if the replica has no node.
fn sum_allocations_by_node(shape: &TaskShape, node_of: impl Fn(usize) -> Option<NodePosition>) -> NodeAllocations {
    let mut sums = BTreeMap::<_, Resources>::new();
    for group in &shape.groups {
        for node in group.ranks.iter().filter_map(|rank| node_of(*rank)) {
            *sums.entry(node).or_default() += group.requested.into();
        }
    }
    sums.into_iter().collect()
}
