//! This module sorts the nodes into the domains of the network, such as racks, and keeps a gang in few domains.
//!
//! The choice goes down level by level. If one domain can hold all the replicas, they go to such a domain. If
//! several domains are equally good in the narrower levels and for a retry's former nodes, the fullest is taken,
//! which leaves the emptier domains to larger jobs. Otherwise the domain with the most room is filled, and the rest
//! of the replicas are placed in the same way.
//!
//! For example, three racks have room for 2, 3 and 4 replicas. A job of 3 replicas takes the second rack. A job of 6
//! fills the third rack, and its other 2 replicas take the first.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet},
};

use crate::{
    domain::cluster::{node::ClusterNode, shape::TaskShape, topology::TopologyLevels},
    proto::TopologyDomains,
    scheduler::indexes::NodePosition,
};

/// One member of a level, such as one rack.
pub struct Domain {
    /// The values of the labels of this level and of the wider levels, joined by slashes.
    name: String,
    /// Whether the nodes have all those labels. A node that lacks one is a domain of its own.
    is_labelled: bool,
    pub nodes: Vec<NodePosition>,
}

/// The domains of one level, sorted so that those of the same wider domain are neighbours.
struct LevelDomains {
    domains: Vec<Domain>,
    /// For each node, its domain's position in `domains`.
    domain_by_node: Vec<usize>,
}

/// A node that has room for some replicas of a gang.
#[derive(Clone, Copy)]
pub struct NodeOffer {
    pub node: NodePosition,
    pub fitting_replicas: usize,
    /// Whether the gang's previous attempt ran on the node.
    pub was_used_before: bool,
}

/// The domains of every level. It has no levels if none are configured, or if the nodes' labels are unknown.
#[derive(Default)]
pub struct TopologyIndex {
    levels: TopologyLevels,
    domains_by_depth: Vec<LevelDomains>,
    /// Whether the nodes' labels are known, so that a required level can be enforced.
    has_labels: bool,
}

impl LevelDomains {
    fn new(labels: &[&str], nodes: &[ClusterNode]) -> Self {
        let mut nodes_by_path = BTreeMap::<_, Vec<_>>::new();
        for (position, node) in nodes.iter().enumerate() {
            let mut path = Vec::from_iter(labels.iter().map_while(|label| node.labels.get(*label).map(String::as_str)));
            let is_labelled = path.len() == labels.len();
            if !is_labelled {
                path.push(&node.name);
            }
            nodes_by_path.entry((path, is_labelled)).or_default().push(position);
        }

        let mut level = Self { domains: Vec::new(), domain_by_node: vec![0; nodes.len()] };
        for ((path, is_labelled), nodes) in nodes_by_path {
            nodes.iter().for_each(|node| level.domain_by_node[*node] = level.domains.len());
            level.domains.push(Domain { name: path.join("/"), is_labelled, nodes });
        }
        level
    }

    /// Sorts offers by their domains. The offers of one domain keep their order.
    fn group_offers(&self, offers: &[NodeOffer]) -> Vec<Vec<NodeOffer>> {
        let mut by_domain = BTreeMap::<_, Vec<_>>::new();
        for offer in offers {
            by_domain.entry(self.domain_by_node[offer.node]).or_default().push(*offer);
        }
        by_domain.into_values().collect()
    }

    /// How many of this level's domains it takes at least to place `replicas` replicas on `offers`.
    fn fewest_domains(&self, offers: &[NodeOffer], replicas: usize) -> usize {
        let mut rooms = Vec::from_iter(self.group_offers(offers).iter().map(|offers| total_room(offers)));
        rooms.sort_unstable_by_key(|room| Reverse(*room));
        let mut placed = 0;
        let is_last_needed = |room: usize| {
            placed += room;
            placed >= replicas
        };
        rooms.into_iter().position(is_last_needed).map_or(usize::MAX, |position| position + 1)
    }
}

pub fn total_room(offers: &[NodeOffer]) -> usize {
    offers.iter().map(|offer| offer.fitting_replicas).sum()
}

impl TopologyIndex {
    pub fn new(levels: &TopologyLevels, nodes: &[ClusterNode]) -> Self {
        let labels = Vec::from_iter(levels.0.iter().map(|level| level.label.as_str()));
        let domains_by_depth = (1..=labels.len()).map(|count| LevelDomains::new(&labels[..count], nodes)).collect();
        Self { levels: levels.clone(), domains_by_depth, has_labels: true }
    }

    /// The domains of the task's required level, one of which must hold all replicas, or `None` if the task may spread.
    /// There are no such domains if the task requires a level that is no longer configured.
    pub fn required_domains(&self, shape: &TaskShape) -> Option<impl Iterator<Item = &Domain> + use<'_>> {
        let name = shape.topology.required();
        let level = self.levels.depth_of(name).map(|depth| &self.domains_by_depth[depth]);
        let domains = level.into_iter().flat_map(|level| &level.domains).filter(|domain| domain.is_labelled);
        (self.has_labels && !name.is_empty()).then_some(domains)
    }

    /// The depth of the narrowest level at which a task is kept in few domains, or `None` if that does not matter.
    fn preferred_depth(&self, shape: &TaskShape) -> Option<usize> {
        self.levels.preferred_depth(&shape.topology).filter(|_| shape.requested.replicas > 1)
    }

    /// The domains of the task's preferred level.
    pub fn preferred_domains(&self, shape: &TaskShape) -> &[Domain] {
        self.preferred_depth(shape).map_or(&[], |depth| &self.domains_by_depth[depth].domains)
    }

    /// How many of the task's preferred domains `nodes` lie in.
    pub fn count_domains(&self, shape: &TaskShape, nodes: &[NodePosition]) -> usize {
        self.describe_domains(shape, nodes).map_or(0, |domains| domains.names.len())
    }

    /// The task's preferred domains that `nodes` lie in, or `None` if the task has no preferred domains.
    pub fn describe_domains(&self, shape: &TaskShape, nodes: &[NodePosition]) -> Option<TopologyDomains> {
        let depth = self.preferred_depth(shape)?;
        let level = &self.domains_by_depth[depth];
        let positions = BTreeSet::from_iter(nodes.iter().map(|node| level.domain_by_node[*node]));
        let names = positions.into_iter().map(|position| level.domains[position].name.clone()).collect();
        Some(TopologyDomains { level: self.levels.0[depth].name.clone(), names })
    }

    /// Sorts the nodes of alike replicas by domain, so that neighbouring ranks are near each other.
    pub fn sort_by_domain(&self, nodes: &mut [NodePosition]) {
        if let Some(narrowest) = self.domains_by_depth.last() {
            nodes.sort_by_key(|node| (narrowest.domain_by_node[*node], *node));
        }
    }

    /// Chooses a node for each of `replicas` replicas, and adds it to `chosen`. `offers` must have room for them all,
    /// and come best first. Domains that hold one of the `chosen` nodes already are preferred.
    pub fn choose_nodes(
        &self,
        shape: &TaskShape,
        offers: &[NodeOffer],
        replicas: usize,
        chosen: &mut Vec<NodePosition>,
    ) {
        let levels = self.preferred_depth(shape).map_or(&[][..], |depth| &self.domains_by_depth[..=depth]);
        choose_nodes_by_level(levels, offers, replicas, chosen);
    }
}

/// Like `TopologyIndex::choose_nodes`, for offers that lie in one domain of the level above `levels`.
fn choose_nodes_by_level(
    levels: &[LevelDomains],
    offers: &[NodeOffer],
    mut replicas: usize,
    chosen: &mut Vec<NodePosition>,
) {
    let (Some(level), Some(narrowest)) = (levels.first(), levels.last()) else {
        let slots = offers.iter().flat_map(|offer| std::iter::repeat_n(offer.node, offer.fitting_replicas));
        return chosen.extend(slots.take(replicas));
    };

    let used_domains = BTreeSet::from_iter(chosen.iter().map(|node| level.domain_by_node[*node]));
    let mut domains = level.group_offers(offers);
    domains.sort_by_cached_key(|offers| Reverse(total_room(offers)));
    for (position, largest) in domains.iter().enumerate() {
        let large_enough = domains[position..].iter().take_while(|offers| total_room(offers) >= replicas);
        let best = large_enough.min_by_key(|offers| {
            let is_unused = !used_domains.contains(&level.domain_by_node[offers[0].node]);
            let previous_nodes = offers.iter().filter(|offer| offer.was_used_before).count();
            (narrowest.fewest_domains(offers, replicas), is_unused, Reverse(previous_nodes), total_room(offers))
        });
        if let Some(best) = best {
            return choose_nodes_by_level(&levels[1..], best, replicas, chosen);
        }
        choose_nodes_by_level(&levels[1..], largest, total_room(largest), chosen);
        replicas -= total_room(largest);
    }
}
