//! This module works out why a task does not fit the nodes, as numbers and as phrases for messages.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{GpuTypeChoice, NodeIndex};
use crate::{
    domain::{
        base::amount::{ResourceAmount, ResourceDimension, format_count},
        cluster::{node::NodeRejection, shape::TaskShape},
    },
    scheduler::{indexes::NodePosition, resources::Resources},
};

/// Why a task does not fit the nodes. It describes the first of the task's groups of alike replicas that found no room:
/// what that group needs, and what is free on its eligible nodes, which are the nodes that it may use.
#[derive(Clone)]
pub struct NodeShortfall {
    pub need_per_replica: ResourceAmount,
    /// What all replicas of the group need together.
    pub total_need: ResourceAmount,
    /// What is free on the eligible node that comes closest to fitting one replica.
    pub free_on_best_node: ResourceAmount,
    /// What is free on all eligible nodes together.
    pub total_free: ResourceAmount,
    /// How many of the group's replicas would fit.
    pub fitting_replicas: u64,
    /// The eligible nodes that could hold a replica if they were empty. The nodes that are closest to fitting a replica
    /// now come first.
    pub large_enough_nodes: Vec<NodePosition>,
    pub eligible_node_count: usize,
    /// The GPU type that the group needs. It is empty if any type will do.
    pub gpu_type: String,
    /// Whether the whole task has more than one replica.
    pub has_several_replicas: bool,
    /// How many nodes the group may not use, for each reason.
    pub excluded_node_counts: BTreeMap<NodeRejection, u64>,
}

impl NodeIndex {
    /// Why a task does not fit the resources that `available_on` gives for each node. Returns `None` if the task fits.
    pub fn find_shortfall(
        &self,
        shape: &TaskShape,
        choice: GpuTypeChoice,
        available_on: impl Fn(NodePosition) -> Resources,
    ) -> Option<NodeShortfall> {
        let failure = self.place_gang(shape, choice, &self.all_nodes, &available_on).err()?;
        let group = failure.unplaced_group;
        let eligible = self.eligible_nodes(shape, group, choice);
        let free_on = |node: NodePosition| {
            let taken = failure.taken_by_earlier_groups.get(&node).copied().unwrap_or_default();
            (available_on(node) - taken).to_amount()
        };

        // A node is closer to fitting if the first resource that it lacks comes later in `ResourceDimension`. Between
        // nodes that lack the same resource, the node with more of that resource is closer.
        let closeness = |node: NodePosition| match group.requested.first_lacking_resource(free_on(node)) {
            Some(lacking) => (lacking as usize, free_on(node).get(lacking)),
            None => (usize::MAX, 0),
        };
        let mut nodes = Vec::from_iter(self.all_nodes.iter().copied().filter(|node| eligible.score(*node).is_some()));
        nodes.sort_by_cached_key(|node| Reverse(closeness(*node)));

        let need = Resources::from(group.requested);
        let replica_count = group.ranks.len();
        let free_amounts = || nodes.iter().map(|node| free_on(*node));
        Some(NodeShortfall {
            need_per_replica: group.requested,
            total_need: group.requested.checked_mul(replica_count as u64).unwrap_or(ResourceAmount::UNLIMITED),
            free_on_best_node: free_amounts().next().unwrap_or_default(),
            total_free: free_amounts().fold(ResourceAmount::default(), ResourceAmount::saturating_add),
            fitting_replicas: free_amounts()
                .map(|free| Resources::from(free).count_fitting(need, replica_count) as u64)
                .sum(),
            eligible_node_count: nodes.len(),
            large_enough_nodes: nodes.into_iter().filter(|node| self.allocatable[*node].covers(need)).collect(),
            gpu_type: if shape.is_bound_to_gpu_type(group) { choice.gpu_type.to_owned() } else { String::new() },
            has_several_replicas: shape.requested.replicas > 1,
            excluded_node_counts: eligible.scores.excluded_node_counts.clone(),
        })
    }
}

impl NodeShortfall {
    /// A key for comparing shortfalls. The shortfall with the larger key is closer to fitting.
    pub fn closeness_to_fitting(&self) -> impl Ord + use<> {
        (self.fitting_replicas, self.free_on_best_node.gpus, self.total_free.gpus, self.eligible_node_count)
    }

    /// The subject and verb of a sentence about what one replica needs, or about what all replicas need.
    pub fn needs_phrase(&self, of_all_replicas: bool) -> &'static str {
        match (self.has_several_replicas, of_all_replicas) {
            (false, _) => "it needs",
            (true, false) => "one of its replicas needs",
            (true, true) => "its replicas need",
        }
    }

    /// The words that follow "node" or "nodes" in a sentence about the resource `lacking`, such as " with enough GPUs".
    pub fn node_qualifier(&self, lacking: ResourceDimension) -> String {
        let has_enough_gpus = lacking != ResourceDimension::Gpus && self.need_per_replica.gpus > 0;
        match (&self.gpu_type[..], has_enough_gpus) {
            ("", false) => String::new(),
            ("", true) => " with enough GPUs".into(),
            (gpu_type, false) => format!(" with GPU type {gpu_type}"),
            (gpu_type, true) => format!(" with enough GPUs of type {gpu_type}"),
        }
    }

    /// A clause in parentheses that counts the nodes which the group may not use. It is empty if there are no such
    /// nodes.
    pub fn excluded_nodes_clause(&self) -> String {
        let clause = |(rejection, count): (&NodeRejection, &u64)| {
            let why = match rejection {
                NodeRejection::NotReady => "not ready",
                NodeRejection::Cordoned => "cordoned",
                NodeRejection::NotSelected => "outside its selector or affinity",
                NodeRejection::UntoleratedTaint => "with a taint that it does not tolerate",
            };
            format!("{} {why}", format_count(*count, "node"))
        };
        let clauses = Vec::from_iter(self.excluded_node_counts.iter().map(clause));
        if clauses.is_empty() { String::new() } else { format!(" (left out: {})", clauses.join(", ")) }
    }

    /// Describes a shortfall that was found on empty nodes, which no amount of waiting would cure.
    pub fn exceeds_capacity_message(&self) -> String {
        let of_type = self.node_qualifier(ResourceDimension::Gpus);
        let excess = if self.eligible_node_count == 0 {
            format!("no node{of_type} can take it")
        } else if let Some(lacking) = self.need_per_replica.first_lacking_resource(self.free_on_best_node) {
            let need = lacking.format_with_unit(self.need_per_replica.get(lacking));
            let have = lacking.format_with_unit(self.free_on_best_node.get(lacking));
            let qualifier = self.node_qualifier(lacking);
            format!("{} {need}, and the largest node{qualifier} has {have}", self.needs_phrase(false))
        } else if let Some((need, have)) = self.total_need.describe_shortfall(self.total_free) {
            format!("{} {need}, and all nodes{of_type} together have {have}", self.needs_phrase(true))
        } else {
            format!(
                "the nodes{of_type} have room for {} of {} replicas",
                self.fitting_replicas, self.total_need.replicas
            )
        };
        excess + &self.excluded_nodes_clause()
    }
}
