//! The node index is the scheduler's view of the nodes: their capacity, their GPU types, and which replicas may use
//! which nodes.
//!
//! `gang.rs` chooses the nodes for a task, `topology.rs` keeps those nodes near each other, and `shortfall.rs` says why
//! a task does not fit.

mod gang;
mod replica_needs;
mod shortfall;
mod topology;

use std::{
    cell::RefCell,
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::HashMap;
pub use gang::{GangPlacement, NodeSet};
pub use shortfall::{NodeShortfall, SpecialShortage};
use smallvec::SmallVec;

use self::topology::TopologyIndex;
use super::{
    SchedulingRequest,
    indexes::{GpuTypeIndex, NodePosition},
    resources::{CountedResources, Resources},
};
use crate::{
    domain::{
        base::amount::ResourceAmount,
        cluster::{
            gpu_types::GpuTypes,
            node::{ClusterCapacity, ClusterNode, NodeRejection},
            shape::{ReplicaGroup, TaskShape},
            topology::TopologyLevels,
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
    /// The highest score in `score_by_node`.
    best_score: i16,
    /// How many nodes the group may not use, for each reason.
    excluded_node_counts: BTreeMap<NodeRejection, u64>,
}

/// The nodes that one replica group may use with one choice of GPU type.
pub struct EligibleNodes<'a> {
    scores: Arc<NodeScores>,
    type_indexes_by_node: &'a [SmallVec<[GpuTypeIndex; 2]>],
    wanted_type_index: Option<GpuTypeIndex>,
}

impl EligibleNodes<'_> {
    /// An upper bound on the `score` of every eligible node.
    pub fn best_score(&self) -> i16 {
        self.scores.best_score
    }

    /// How well the node matches the group's preferred affinity, or `None` if the node is not eligible.
    pub fn score(&self, node: NodePosition) -> Option<i16> {
        let score = self.scores.score_by_node[node]?;
        let types = &self.type_indexes_by_node[node];
        self.wanted_type_index.is_none_or(|wanted| types.is_empty() || types.contains(&wanted)).then_some(score)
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
    /// The allocatable resources of each node, less what pods outside Marshalyard use.
    pub schedulable: Vec<Resources>,
    pub counted_resources: CountedResources,
    gpu_type_settings: GpuTypes,
    topology_levels: TopologyLevels,
    pub topology: TopologyIndex,
    /// The position of every node, for functions that take a list of nodes to search.
    pub all_nodes: Vec<NodePosition>,
    /// The nodes' GPU types, sorted. A type index is a position in this list.
    gpu_types: Vec<String>,
    /// The type indexes of each node. A node that has none matches every type.
    type_indexes_by_node: Vec<SmallVec<[GpuTypeIndex; 2]>>,
    /// The types for which at least one node has GPUs.
    type_indexes_with_gpus: BTreeSet<GpuTypeIndex>,
    /// The node scores of replica groups, by each group's `placement_hash`.
    score_cache: RefCell<HashMap<u128, Arc<NodeScores>>>,
    /// The answers of `fits_empty_cluster`. Unless the cache is full, it holds every answer that was given.
    empty_cluster_fit_cache: RefCell<HashMap<ShapeAndGpuType, bool>>,
}

impl NodeIndex {
    pub fn new(gpu_type_settings: GpuTypes, topology_levels: TopologyLevels) -> Self {
        Self { gpu_type_settings, topology_levels, ..Self::default() }
    }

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

    /// The types of which at least one node has GPUs.
    pub fn types_with_gpus(&self) -> impl Iterator<Item = &str> {
        self.type_indexes_with_gpus.iter().map(|index| self.gpu_types[*index].as_str())
    }

    /// How many GPUs of one of a node's types there are in `resources`, which are a part of that node.
    pub fn gpus_of_type_in(&self, resources: Resources, gpu_type: &str) -> u64 {
        // The GPU resources are counted one by one only if there are several.
        let resource = self.gpu_type_settings.resource_of(gpu_type);
        if self.counted_resources.0.iter().any(|counted| counted == resource) {
            self.counted_resources.amount_of(resource, resources)
        } else {
            resources.to_amount().gpus
        }
    }

    pub fn is_single_pool(&self) -> bool {
        self.is_single_pool
    }

    /// Replaces the nodes with those of `capacity`, and the names of the extended resources to count.
    ///
    /// Returns whether those names have changed, or a node was added or removed, or has changed in a way that
    /// `ClusterNode::is_equivalent_for_placement` compares. A change in what pods outside Marshalyard use does not
    /// count.
    pub fn update_nodes(&mut self, capacity: &ClusterCapacity, counted_resources: &CountedResources) -> bool {
        let old_capacity = std::mem::replace(&mut self.capacity, capacity.clone());
        let nodes = capacity.nodes();
        // A launcher that knows no labels knows no extended resources either, so neither can keep a task waiting.
        let has_labels = nodes.first().is_none_or(|node| node.gpu_type.is_some());
        let counted_resources = if has_labels { counted_resources } else { &CountedResources::default() };
        let counts_same_resources = self.counted_resources == *counted_resources;
        if counts_same_resources && old_capacity.is_same_snapshot(capacity) {
            return false;
        }

        let has_changed = !counts_same_resources
            || old_capacity.nodes().len() != nodes.len()
            || old_capacity.nodes().iter().zip(nodes).any(|(old, new)| !old.is_equivalent_for_placement(new));
        if has_changed {
            let allocatable_of = |node: &ClusterNode| {
                Resources::from(node.allocatable) + counted_resources.offered(&node.extended_allocatable)
            };
            self.counted_resources = counted_resources.clone();
            self.allocatable = nodes.iter().map(allocatable_of).collect();
            self.all_nodes = (0..nodes.len()).collect();
            self.topology =
                if has_labels { TopologyIndex::new(&self.topology_levels, nodes) } else { Default::default() };
            self.score_cache.take();
            self.index_gpu_types(nodes);
        }

        let schedulable_of = |(node, allocatable): (&ClusterNode, &Resources)| {
            *allocatable - node.used_by_other_pods.into() - counted_resources.used(&node.extended_used_by_other_pods)
        };
        self.schedulable = nodes.iter().zip(&self.allocatable).map(schedulable_of).collect();
        has_changed
    }

    /// Numbers the nodes' GPU types and the configured types, and records which nodes have which types.
    fn index_gpu_types(&mut self, nodes: &[ClusterNode]) {
        let node_types = || nodes.iter().flat_map(ClusterNode::gpus_of_each_type);
        let names = node_types().map(|(name, _)| name).chain(self.gpu_type_settings.by_name.keys());
        self.gpu_types = BTreeSet::from_iter(names).into_iter().cloned().collect();

        let index_of = |(name, _): (&String, u64)| self.gpu_types.binary_search(name).ok();
        self.type_indexes_by_node =
            nodes.iter().map(|node| node.gpus_of_each_type().filter_map(index_of).collect()).collect();
        self.type_indexes_with_gpus = node_types().filter(|(_, gpus)| *gpus > 0).filter_map(index_of).collect();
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
        self.update_nodes(&ClusterCapacity::from_nodes([pool]), &CountedResources::default())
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
            return vec![self.gpu_choice_for(&demand.gpu_type)];
        }

        let mut choices = if quota.is_by_type() {
            let with_quota = quota.gpus.iter().filter(|(_, gpus)| **gpus > 0 || demand.is_preemptible);
            Vec::from_iter(with_quota.map(|(gpu_type, _)| self.gpu_choice_for(gpu_type)))
        } else {
            let choice_of =
                |index: &usize| GpuTypeChoice { gpu_type: &self.gpu_types[*index], type_index: Some(*index) };
            Vec::from_iter(self.type_indexes_with_gpus.iter().map(choice_of))
        };
        choices.retain(|choice| self.gpu_type_settings.own_resource(choice.gpu_type).is_none());
        if choices.is_empty() && !quota.is_by_type() {
            choices.push(self.gpu_choice_for(""));
        }
        choices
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
            type_indexes_by_node: &self.type_indexes_by_node,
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
        NodeScores {
            best_score: score_by_node.iter().flatten().copied().max().unwrap_or(0),
            eligible_node_count: score_by_node.iter().flatten().count(),
            score_by_node,
            excluded_node_counts,
        }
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

    /// Converts a placement to the form that is stored, which refers to nodes by name.
    pub fn placement_to_assignment(&self, shape: &TaskShape, placement: &GangPlacement) -> Assignment {
        Assignment {
            gpu_type: placement.gpu_choice.gpu_type.to_owned(),
            nodes: placement.nodes.iter().map(|node| self.nodes()[*node].name.clone()).collect(),
            domains: self.topology.describe_domains(shape, &placement.nodes),
        }
    }

    /// Converts a stored assignment to a placement. Returns `None` if a replica's node is gone, is no longer eligible,
    /// or has left the domain that the task requires.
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
        let holds_all_nodes = |set: NodeSet| nodes.iter().all(|node| set.all.binary_search(node).is_ok());
        let is_valid = self.groups_in_placement_order(shape, gpu_choice).into_iter().all(is_on_eligible_nodes)
            && self.allowed_node_sets(shape, &self.all_nodes).into_iter().any(holds_all_nodes);
        is_valid.then_some(GangPlacement { gpu_choice, nodes })
    }
}
