//! What keeps a task off the nodes, in numbers and in words.

use std::{cmp::Reverse, collections::BTreeMap};

use super::{GpuTypeChoice, NodeIndex};
use crate::{
    domain::{
        base::amount::{ResourceAmount, ResourceDimension, format_count},
        cluster::{node::NodeRejection, shape::TaskShape},
    },
    scheduler::resources::Resources,
};

/// Of the first group of a task that finds no room.
#[derive(Clone)]
pub struct NodeShortfall {
    /// What each of the group needs, and all of it.
    pub need_per_replica: ResourceAmount,
    pub total_need: ResourceAmount,
    /// Of the node that comes closest, and of all that it may use.
    pub free_on_best_node: ResourceAmount,
    pub total_free: ResourceAmount,
    /// How many of the group would fit.
    pub fitting_replicas: u64,
    /// Those that it may use, and that are large enough. The closest come first.
    pub large_enough_nodes: Vec<usize>,
    /// How many it may use.
    pub eligible_node_count: usize,
    /// Empty if any will do.
    pub gpu_type: String,
    pub has_several_replicas: bool,
    pub excluded_node_counts: BTreeMap<NodeRejection, u64>,
}

impl NodeIndex {
    /// `None` if it fits.
    pub fn find_shortfall(
        &self,
        shape: &TaskShape,
        choice: GpuTypeChoice,
        room: impl Fn(usize) -> Resources,
    ) -> Option<NodeShortfall> {
        let misfit = self.place_gang(shape, choice, &self.all_nodes, &room).err()?;
        let (group, sites) = (misfit.unplaced_group, self.eligible_nodes(shape, misfit.unplaced_group, choice));
        let room = |node: usize| {
            (room(node) - misfit.taken_by_earlier_groups.get(&node).copied().unwrap_or_default()).to_amount()
        };
        let mut nodes = Vec::from_iter(self.all_nodes.iter().copied().filter(|node| sites.score(*node).is_some()));
        nodes.sort_by_cached_key(|node| {
            Reverse(
                group
                    .requested
                    .first_lacking_resource(room(*node))
                    .map_or((usize::MAX, 0), |short| (short as usize, room(*node).get(short))),
            )
        });
        let (count, refusals) = (group.ranks.len(), sites.scores.excluded_node_counts.clone());
        Some(NodeShortfall {
            need_per_replica: group.requested,
            total_need: group.requested.checked_mul(count as u64).unwrap_or(ResourceAmount::UNLIMITED),
            free_on_best_node: nodes.first().map(|node| room(*node)).unwrap_or_default(),
            total_free: nodes
                .iter()
                .map(|node| room(*node))
                .fold(ResourceAmount::default(), ResourceAmount::saturating_add),
            fitting_replicas: nodes
                .iter()
                .map(|node| Resources::from(room(*node)).count_fitting(group.requested.into(), count) as u64)
                .sum(),
            eligible_node_count: nodes.len(),
            large_enough_nodes: nodes
                .into_iter()
                .filter(|node| self.allocatable[*node].covers(group.requested.into()))
                .collect(),
            gpu_type: if shape.is_bound_to_gpu_type(group) { choice.gpu_type.to_owned() } else { String::new() },
            has_several_replicas: shape.requested.replicas > 1,
            excluded_node_counts: refusals,
        })
    }
}

impl NodeShortfall {
    /// Larger is closer to fitting.
    pub fn closeness_to_fitting(&self) -> impl Ord + use<> {
        (self.fitting_replicas, self.free_on_best_node.gpus, self.total_free.gpus, self.eligible_node_count)
    }

    /// With its verb.
    pub fn needs_phrase(&self, all: bool) -> &'static str {
        match (self.has_several_replicas, all) {
            (false, _) => "it needs",
            (true, false) => "one of its replicas needs",
            (true, true) => "its replicas need",
        }
    }

    /// What follows "node" or "nodes", where `short` is what they lack.
    pub fn node_qualifier(&self, short: ResourceDimension) -> String {
        match (&self.gpu_type[..], short != ResourceDimension::Gpus && self.need_per_replica.gpus > 0) {
            ("", false) => String::new(),
            ("", true) => " with enough GPUs".into(),
            (gpu_type, false) => format!(" with GPU type {gpu_type}"),
            (gpu_type, true) => format!(" with enough GPUs of type {gpu_type}"),
        }
    }

    /// The nodes that it may not use, as a clause in brackets.
    pub fn excluded_nodes_clause(&self) -> String {
        let clause = |(refusal, count): (&NodeRejection, &u64)| {
            let why = match refusal {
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

    /// For a lack on empty nodes.
    pub fn exceeds_capacity_message(&self) -> String {
        let plain = self.node_qualifier(ResourceDimension::Gpus);
        let excess = match (
            self.need_per_replica.first_lacking_resource(self.free_on_best_node),
            self.total_need.describe_shortfall(self.total_free),
        ) {
            _ if self.eligible_node_count == 0 => format!("no node{plain} can take it"),
            (Some(short), _) => {
                let (need, have) = (
                    short.format_with_unit(self.need_per_replica.get(short)),
                    short.format_with_unit(self.free_on_best_node.get(short)),
                );
                format!(
                    "{} {need}, and the largest node{} has {have}",
                    self.needs_phrase(false),
                    self.node_qualifier(short)
                )
            }
            (None, Some((need, have))) => {
                format!("{} {need}, and all nodes{plain} together have {have}", self.needs_phrase(true))
            }
            (None, None) => {
                format!(
                    "the nodes{plain} have room for {} of {} replicas",
                    self.fitting_replicas, self.total_need.replicas
                )
            }
        };
        excess + &self.excluded_nodes_clause()
    }
}
