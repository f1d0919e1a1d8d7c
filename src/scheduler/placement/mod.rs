//! The nodes as the scheduler sees them: numbered, by GPU type, and with how much each kind of replica likes each.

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

use super::{LiveAttempt, SchedulingRequest, resources::Resources};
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

/// Likings that are kept, and shapes.
const MAX_CACHED_NODE_SCORES: usize = 2048;
const MAX_CACHED_SHAPES: usize = 4096;

/// A node, and what a task has of it.
pub type NodeAllocation = (usize, Resources);
pub type NodeAllocations = SmallVec<[NodeAllocation; 1]>;

/// A GPU type that a task could start on.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct GpuTypeChoice<'a> {
    pub gpu_type: &'a str,
    /// The number of that type; `None` if any node will do.
    pub type_index: Option<usize>,
}

/// A shape, and the number of a GPU type.
type ShapeAndGpuType = (Arc<TaskShape>, Option<usize>);

struct NodeScores {
    /// By node. `None` where it may not go.
    score_by_node: Vec<Option<i16>>,
    eligible_node_count: usize,
    excluded_node_counts: BTreeMap<NodeRejection, u64>,
}

/// The nodes of one `Choice` as one group sees them.
pub struct EligibleNodes<'a> {
    scores: Arc<NodeScores>,
    type_index_by_node: &'a [Option<usize>],
    wanted_type_index: Option<usize>,
}

impl EligibleNodes<'_> {
    pub fn score(&self, node: usize) -> Option<i16> {
        self.scores.score_by_node[node].filter(|_| {
            self.wanted_type_index.zip(self.type_index_by_node[node]).is_none_or(|(wanted, own)| wanted == own)
        })
    }
}

#[derive(Default)]
pub struct NodeIndex {
    pub capacity: ClusterCapacity,
    /// One node with no name stands for all.
    is_single_pool: bool,
    pub allocatable: Vec<Resources>,
    /// Every node's number.
    pub all_nodes: Vec<usize>,
    /// In order. A type's number is its place here.
    gpu_types: Vec<String>,
    /// By node. `None` passes for any.
    type_index_by_node: Vec<Option<usize>>,
    type_indexes_with_gpus: BTreeSet<usize>,
    score_cache: RefCell<HashMap<u128, Arc<NodeScores>>>,
    /// By shape and type: whether the empty nodes could hold it. It has all that were asked about, unless it is full.
    empty_cluster_fit_cache: RefCell<HashMap<ShapeAndGpuType, bool>>,
}

impl NodeIndex {
    pub fn nodes(&self) -> &[ClusterNode] {
        self.capacity.nodes()
    }

    /// In the order of their numbers, each with whether it has GPUs.
    pub fn gpu_types(&self) -> Vec<(String, bool)> {
        self.gpu_types
            .iter()
            .enumerate()
            .map(|(kind, name)| (name.clone(), self.type_indexes_with_gpus.contains(&kind)))
            .collect()
    }

    pub fn is_single_pool(&self) -> bool {
        self.is_single_pool
    }

    /// Returns whether more has changed than other people's pods.
    pub fn update_nodes(&mut self, capacity: &ClusterCapacity) -> bool {
        let (before, nodes) = (std::mem::replace(&mut self.capacity, capacity.clone()), capacity.nodes());
        let are_alike = || {
            before.nodes().len() == nodes.len()
                && before.nodes().iter().zip(nodes).all(|(a, b)| a.is_equivalent_for_placement(b))
        };
        if before.is_same_snapshot(capacity) || are_alike() {
            return false;
        }
        let types = BTreeSet::from_iter(nodes.iter().filter_map(|node| node.gpu_type.as_ref()));
        let types = Vec::from_iter(types.into_iter().cloned());
        let kinds = Vec::from_iter(nodes.iter().map(|node| types.binary_search(node.gpu_type.as_ref()?).ok()));
        *self = Self {
            capacity: capacity.clone(),
            is_single_pool: self.is_single_pool,
            allocatable: nodes.iter().map(|node| node.allocatable.into()).collect(),
            all_nodes: (0..nodes.len()).collect(),
            type_indexes_with_gpus: nodes
                .iter()
                .zip(&kinds)
                .filter(|(node, _)| node.allocatable.gpus > 0)
                .filter_map(|(_, kind)| *kind)
                .collect(),
            gpu_types: types,
            type_index_by_node: kinds,
            score_cache: RefCell::default(),
            empty_cluster_fit_cache: self.empty_cluster_fit_cache.take().into(),
        };
        true
    }

    /// A cluster that grows on demand is taken to have all that the quotas promise; with no quota, no bound.
    pub fn update_single_pool<'a>(
        &mut self,
        capacity: &ClusterCapacity,
        quotas: impl Iterator<Item = &'a VcQuota>,
    ) -> bool {
        let promised =
            quotas.filter(|quota| !quota.gpus.is_empty()).map(VcQuota::total_gpus).reduce(u64::saturating_add);
        let working = capacity.nodes().iter().filter(|node| node.is_schedulable());
        let present = working
            .map(|node| node.allocatable.gpus.saturating_sub(node.used_by_other_pods.gpus))
            .fold(0, u64::saturating_add);
        let offer = ResourceAmount { gpus: promised.unwrap_or(u64::MAX).max(present), ..ResourceAmount::UNLIMITED };
        self.is_single_pool = true;
        self.update_nodes(&ClusterCapacity::from_nodes([ClusterNode {
            allocatable: offer,
            is_ready: true,
            ..ClusterNode::default()
        }]))
    }

    pub fn gpu_choice_for<'a>(&self, gpu_type: &'a str) -> GpuTypeChoice<'a> {
        let kind = || self.gpu_types.binary_search_by(|known| known.as_str().cmp(gpu_type)).unwrap_or(usize::MAX);
        GpuTypeChoice { gpu_type, type_index: (!gpu_type.is_empty()).then(kind) }
    }

    /// All GPUs of a task are of one type.
    pub fn gpu_choices<'a>(&'a self, ask: &'a SchedulingRequest, quota: &'a VcQuota) -> Vec<GpuTypeChoice<'a>> {
        if ask.demand.requested.gpus == 0 || !ask.demand.gpu_type.is_empty() {
            vec![self.gpu_choice_for(&ask.demand.gpu_type)]
        } else if quota.is_by_type() {
            quota
                .gpus
                .iter()
                .filter(|(_, gpus)| **gpus > 0 || ask.demand.is_preemptible)
                .map(|(gpu_type, _)| self.gpu_choice_for(gpu_type))
                .collect()
        } else if self.type_indexes_with_gpus.is_empty() {
            vec![self.gpu_choice_for("")]
        } else {
            self.type_indexes_with_gpus
                .iter()
                .map(|kind| GpuTypeChoice { gpu_type: &self.gpu_types[*kind], type_index: Some(*kind) })
                .collect()
        }
    }

    pub fn eligible_nodes(&self, shape: &TaskShape, group: &ReplicaGroup, choice: GpuTypeChoice) -> EligibleNodes<'_> {
        let mut likings = self.score_cache.borrow_mut();
        if likings.len() > MAX_CACHED_NODE_SCORES {
            likings.clear();
        }
        let liking = likings.entry(group.placement_hash).or_insert_with(|| {
            let (mut appeals, mut refusals) = (Vec::new(), BTreeMap::new());
            for appeal in self.nodes().iter().map(|node| group.preference_score(node)) {
                appeals.push(appeal.ok().map(|appeal| appeal.clamp(-30_000, 30_000) as i16));
                appeal.err().into_iter().for_each(|refusal| *refusals.entry(refusal).or_default() += 1);
            }
            NodeScores {
                eligible_node_count: appeals.iter().flatten().count(),
                score_by_node: appeals,
                excluded_node_counts: refusals,
            }
            .into()
        });
        EligibleNodes {
            scores: liking.clone(),
            type_index_by_node: &self.type_index_by_node,
            wanted_type_index: choice.type_index.filter(|_| shape.is_bound_to_gpu_type(group)),
        }
    }

    /// The groups in the order that they are placed: those with the fewest nodes first, and then the largest.
    pub fn groups_in_placement_order<'a>(
        &'a self,
        shape: &'a TaskShape,
        choice: GpuTypeChoice,
    ) -> Vec<(&'a ReplicaGroup, EligibleNodes<'a>)> {
        let mut groups =
            Vec::from_iter(shape.groups.iter().map(|group| (group, self.eligible_nodes(shape, group, choice))));
        groups.sort_by_key(|(ReplicaGroup { requested: need, .. }, sites)| {
            (sites.scores.eligible_node_count, std::cmp::Reverse((need.gpus, need.cpu_millis, need.memory_bytes)))
        });
        groups
    }

    /// If nothing ran.
    pub fn fits_empty_cluster(&self, shape: &Arc<TaskShape>, choice: GpuTypeChoice) -> bool {
        let (mut fitting, key) = (self.empty_cluster_fit_cache.borrow_mut(), (shape.clone(), choice.type_index));
        let fits = fitting
            .get(&key)
            .copied()
            .unwrap_or_else(|| self.gang_fits(shape, choice, &self.all_nodes, |node| self.allocatable[node]));
        if fitting.len() < MAX_CACHED_SHAPES {
            fitting.insert(key, fits);
        }
        fits
    }

    /// After an update: whether `could_hold` would answer all as before. If not, or with `has_new_types`, it starts
    /// anew.
    pub fn revalidate_fit_cache(&mut self, has_new_types: bool) -> bool {
        let known = self.empty_cluster_fit_cache.take();
        let is_same = |((shape, kind), fits): (&ShapeAndGpuType, &bool)| {
            self.fits_empty_cluster(shape, GpuTypeChoice { gpu_type: "", type_index: *kind }) == *fits
        };
        !has_new_types && known.len() < MAX_CACHED_SHAPES && known.iter().all(is_same)
    }

    fn node_position(&self, name: &str) -> Option<usize> {
        if self.is_single_pool {
            Some(0)
        } else {
            self.nodes().binary_search_by(|node| node.name.as_str().cmp(name)).ok()
        }
    }

    /// On the nodes that still exist.
    pub fn attempt_allocations(&self, LiveAttempt { request: ask, assignment, .. }: &LiveAttempt) -> NodeAllocations {
        sum_allocations_by_node(&ask.shape, |rank| self.node_position(assignment.nodes.get(rank)?))
    }

    pub fn placement_to_assignment(&self, spot: &GangPlacement) -> Assignment {
        let nodes = spot.nodes.iter().map(|node| self.nodes()[*node].name.clone()).collect();
        Assignment { gpu_type: spot.gpu_choice.gpu_type.to_owned(), nodes }
    }

    /// `None` if a replica may no longer use its node.
    pub fn assignment_to_placement<'a>(
        &self,
        shape: &TaskShape,
        assignment: &'a Assignment,
    ) -> Option<GangPlacement<'a>> {
        let nodes: Vec<_> = assignment.nodes.iter().map(|name| self.node_position(name)).collect::<Option<_>>()?;
        let choice = self.gpu_choice_for(&assignment.gpu_type);
        let may_stay = |(group, sites): (&ReplicaGroup, EligibleNodes)| {
            group.ranks.iter().all(|rank| nodes.get(*rank).is_some_and(|node| sites.score(*node).is_some()))
        };
        self.groups_in_placement_order(shape, choice)
            .into_iter()
            .all(may_stay)
            .then_some(GangPlacement { gpu_choice: choice, nodes })
    }
}

fn sum_allocations_by_node(shape: &TaskShape, node_of: impl Fn(usize) -> Option<usize>) -> NodeAllocations {
    let mut sums = BTreeMap::<_, Resources>::new();
    for group in &shape.groups {
        for node in group.ranks.iter().filter_map(|rank| node_of(*rank)) {
            *sums.entry(node).or_default() += group.requested.into();
        }
    }
    sums.into_iter().collect()
}
