//! This module works out why a task does not fit the nodes, as numbers and as phrases for messages.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{GpuTypeChoice, NodeIndex, NodeSet, gang::GangSearch};
use crate::{
    domain::{
        base::amount::{ResourceAmount, ResourceDimension, format_count},
        cluster::{node::NodeRejection, shape::TaskShape},
        spec::extended_resources::format_extended_amount,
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
    /// What the task lacks, if the nodes have enough GPUs, CPU and memory for it.
    pub special: Option<SpecialShortage>,
}

/// A shortage of something other than GPUs, CPU, memory or room for pods.
#[derive(Clone)]
pub enum SpecialShortage {
    /// A node that otherwise has room for one more replica has only `free` of an extended resource.
    Extended { name: String, needed: u64, free: u64 },
    /// No domain of the required level has room for more than `fitting` of the task's `replicas`.
    Domain { level: String, replicas: u64, fitting: u64 },
}

impl SpecialShortage {
    /// A clause that describes the shortage.
    pub fn describe(&self) -> String {
        match self {
            Self::Extended { name, needed, free } => {
                let [needed, free] = [needed, free].map(|amount| format_extended_amount(name, *amount));
                format!("a replica needs {needed} of {name}, and no node with room for it has more than {free} left")
            }
            Self::Domain { level, replicas, fitting } => {
                let replicas = format_count(*replicas, "replica");
                format!("it requires one {level}, and no {level} has room for more than {fitting} of its {replicas}")
            }
        }
    }
}

impl NodeIndex {
    /// Why a task does not fit the resources that `available_on` gives for each node. Returns `None` if the task fits.
    pub fn find_shortfall(
        &self,
        shape: &TaskShape,
        choice: GpuTypeChoice,
        available_on: impl Fn(NodePosition) -> Resources,
    ) -> Option<NodeShortfall> {
        let search = GangSearch { index: self, shape, choice, previous_nodes: &[], available_on: &available_on };
        let (group, taken_by_node, mut special) = match search.place_within(NodeSet::of(&self.all_nodes)) {
            Err(failure) => (failure.unplaced_group, failure.taken_by_earlier_groups, None),
            // The nodes have room, so only a required level of the network can be in the way.
            Ok(_) => {
                let mut fitting = 0;
                for domain in self.topology.required_domains(shape)? {
                    fitting = fitting.max(search.place_within(NodeSet::of(&domain.nodes)).err()?.fitting_replicas);
                }
                let level = shape.topology.required().to_owned();
                let replicas = shape.requested.replicas;
                let shortage = SpecialShortage::Domain { level, replicas, fitting: fitting as u64 };
                (shape.groups.first()?, BTreeMap::new(), Some(shortage))
            }
        };
        let eligible = self.eligible_nodes(shape, group, choice);
        let left_on = |node: NodePosition| available_on(node) - taken_by_node.get(&node).copied().unwrap_or_default();
        let free_on = |node: NodePosition| left_on(node).to_amount();

        // A node is closer to fitting if the first resource that it lacks comes later in `ResourceDimension`. Between
        // nodes that lack the same resource, the node with more of that resource is closer.
        let closeness = |node: NodePosition| match group.requested.first_lacking_resource(free_on(node)) {
            Some(lacking) => (lacking as usize, free_on(node).get(lacking)),
            None => (usize::MAX, 0),
        };
        let mut nodes = Vec::from_iter(self.all_nodes.iter().copied().filter(|node| eligible.score(*node).is_some()));
        nodes.sort_by_cached_key(|node| Reverse(closeness(*node)));

        let need = self.replica_need(group, choice);
        let replica_count = group.ranks.len();
        let count_fitting = |need| nodes.iter().map(|node| left_on(*node).count_fitting(need, replica_count)).sum();
        let fitting_without_extended: usize = count_fitting(need.without_extended());
        if special.is_none() && fitting_without_extended >= replica_count {
            special = self.find_extended_shortage(nodes.iter().map(|node| left_on(*node)), need, replica_count);
        }
        let free_amounts = || nodes.iter().map(|node| free_on(*node));
        Some(NodeShortfall {
            need_per_replica: group.requested,
            total_need: group.requested.checked_mul(replica_count as u64).unwrap_or(ResourceAmount::UNLIMITED),
            free_on_best_node: free_amounts().next().unwrap_or_default(),
            total_free: free_amounts().fold(ResourceAmount::default(), ResourceAmount::saturating_add),
            fitting_replicas: count_fitting(need) as u64,
            eligible_node_count: nodes.len(),
            large_enough_nodes: nodes.into_iter().filter(|node| self.allocatable[*node].covers(need)).collect(),
            gpu_type: if shape.is_bound_to_gpu_type(group) { choice.gpu_type.to_owned() } else { String::new() },
            has_several_replicas: shape.requested.replicas > 1,
            excluded_node_counts: eligible.scores.excluded_node_counts.clone(),
            special,
        })
    }

    /// Finds the extended resource that keeps one more replica off the nodes, whose free resources are `free_amounts`.
    fn find_extended_shortage(
        &self,
        free_amounts: impl Iterator<Item = Resources>,
        need: Resources,
        replica_count: usize,
    ) -> Option<SpecialShortage> {
        let counted = &self.counted_resources;
        let filled = |free: Resources| free - std::iter::repeat_n(need, free.count_fitting(need, replica_count)).sum();
        let leftovers = Vec::from_iter(free_amounts.map(filled).filter(|left| left.covers(need.without_extended())));
        let name = leftovers.iter().find_map(|left| counted.first_lacking(*left, need))?;

        let needed = counted.amount_of(name, need);
        let free = leftovers.iter().map(|left| counted.amount_of(name, *left)).filter(|free| *free < needed).max()?;
        Some(SpecialShortage::Extended { name: name.to_owned(), needed, free })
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
                NodeRejection::Quarantined => "quarantined",
                NodeRejection::Unhealthy => "with a fault in its conditions",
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
        let excess = if let Some(special) = &self.special {
            special.describe()
        } else if self.eligible_node_count == 0 {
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
