//! This module describes the nodes that a launcher offers, and decides by Kubernetes' rules which nodes a replica may
//! use. A launcher runs each replica of a task as a Kubernetes pod or as a local process.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    domain::{
        Error,
        base::amount::{ANY_GPU_TYPE, ResourceAmount},
        spec::{extended_resources::ExtendedAmounts, replicas::PlacementSpec},
    },
    proto::{NodeRestriction, NodeSelectorTerm, Requirement, Toleration},
};

/// The greatest weight of a preference in Kubernetes.
pub const MAX_PREFERENCE_WEIGHT: i32 = 100;
/// The taint that Kubernetes gives a node that has stopped sending heartbeats.
pub const UNREACHABLE_TAINT: &str = "node.kubernetes.io/unreachable";
/// The taint that Kubernetes gives a node that reports that it cannot run pods.
pub const NOT_READY_TAINT: &str = "node.kubernetes.io/not-ready";

/// A machine on which the launcher can run replicas.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClusterNode {
    pub name: String,
    /// The type of the node's GPUs. It is `None` if the launcher knows neither GPU types nor node labels. Such a node
    /// matches every GPU type, node selector and affinity, and its taints are ignored.
    pub gpu_type: Option<String>,
    /// The node's GPUs of each type, if the node offers a type that has a resource of its own, such as a MIG profile.
    /// Otherwise the map is empty, and all the node's GPUs are of `gpu_type`.
    pub gpus_by_type: BTreeMap<String, u64>,
    /// The resources that the node offers when nothing runs on it. The GPUs are those of all types together.
    pub allocatable: ResourceAmount,
    /// The part of `allocatable` that is held by pods that do not belong to this installation.
    pub used_by_other_pods: ResourceAmount,
    /// The extended resources that the node offers when nothing runs on it, including each GPU resource.
    pub extended_allocatable: Arc<ExtendedAmounts>,
    /// The part of `extended_allocatable` that is held by pods that do not belong to this installation.
    pub extended_used_by_other_pods: ExtendedAmounts,
    pub is_ready: bool,
    /// Whether an admin has closed the node to new work, in Kubernetes or in Marshalyard.
    pub is_cordoned: bool,
    /// Whether the node is closed to new work because jobs keep failing on it.
    pub is_quarantined: bool,
    /// The node condition that reports a fault of the node, with the condition's message.
    pub unhealthy_condition: Option<String>,
    pub labels: Arc<BTreeMap<String, String>>,
    pub taints: Vec<Taint>,
    /// The keys of the taints with which managed clusters reserve a node for GPU work. Each key is the name of a GPU
    /// resource, such as `nvidia.com/gpu`.
    pub gpu_taint_keys: Arc<[String]>,
    /// The best address at which to reach the node from outside the cluster.
    pub address: Option<String>,
}

/// A Kubernetes taint on a node.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Taint {
    pub key: String,
    pub value: String,
    pub effect: String,
}

/// Why a replica may not use a node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum NodeRejection {
    NotReady,
    Cordoned,
    Quarantined,
    Unhealthy,
    /// The node does not match the replica's node selector or required node affinity, or the replica must run on
    /// another node.
    NotSelected,
    UntoleratedTaint,
}

impl ClusterNode {
    /// Why no replica may use the node, or `None` if the node takes new work.
    fn rejection_of_all_work(&self) -> Option<NodeRejection> {
        let rejections = [
            (!self.is_ready, NodeRejection::NotReady),
            (self.is_cordoned, NodeRejection::Cordoned),
            (self.is_quarantined, NodeRejection::Quarantined),
            (self.unhealthy_condition.is_some(), NodeRejection::Unhealthy),
        ];
        rejections.into_iter().find_map(|(applies, rejection)| applies.then_some(rejection))
    }

    pub fn is_schedulable(&self) -> bool {
        self.rejection_of_all_work().is_none()
    }

    /// Whether Kubernetes has stopped hearing from the node.
    pub fn is_unreachable(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == UNREACHABLE_TAINT)
    }

    /// Yields each of the node's GPU types with its number of GPUs, which may be 0. A node whose type is unknown yields
    /// nothing.
    pub fn gpus_of_each_type(&self) -> impl Iterator<Item = (&String, u64)> {
        let only_type = self.gpu_type.iter().filter(|_| self.gpus_by_type.is_empty());
        let several_types = self.gpus_by_type.iter().map(|(gpu_type, gpus)| (gpu_type, *gpus));
        only_type.map(|gpu_type| (gpu_type, self.allocatable.gpus)).chain(several_types)
    }

    /// How many of the node's GPUs count towards a quota under `quota_key`, which is a GPU type or `any`.
    pub fn gpus_for_quota_key(&self, quota_key: &str) -> u64 {
        if quota_key == ANY_GPU_TYPE || self.gpu_type.is_none() {
            return self.allocatable.gpus;
        }
        self.gpus_of_each_type().find(|(gpu_type, _)| *gpu_type == quota_key).map_or(0, |(_, gpus)| gpus)
    }

    /// Whether `other` is the same node and would accept the same replicas. What other pods use is ignored.
    pub fn is_equivalent_for_placement(&self, other: &Self) -> bool {
        self.name == other.name
            && self.gpu_type == other.gpu_type
            && self.allocatable == other.allocatable
            && self.gpus_by_type == other.gpus_by_type
            && self.extended_allocatable == other.extended_allocatable
            && self.rejection_of_all_work() == other.rejection_of_all_work()
            && self.labels == other.labels
            && self.taints == other.taints
    }

    /// Returns how strongly a replica prefers this node, or why it may not use the node. A higher score is better.
    ///
    /// The score follows Kubernetes' rules for node selectors, node affinity and taints. It ignores resources.
    pub fn preference_score(&self, placement: &PlacementSpec, tolerates_gpu_taint: bool) -> Result<i32, NodeRejection> {
        if let Some(rejection) = self.rejection_of_all_work() {
            return Err(rejection);
        }
        // The launcher knows no labels for this node, so the placement rules do not apply.
        if self.gpu_type.is_none() {
            return Ok(0);
        }

        let affinity = placement.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
        let required =
            affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
        let is_selected = placement.node_selector.iter().all(|(key, value)| self.labels.get(key) == Some(value))
            && required.is_none_or(|selector| selector.node_selector_terms.iter().any(|term| self.matches_term(term)));
        if !is_selected {
            return Err(NodeRejection::NotSelected);
        }

        let mut score: i32 = affinity
            .iter()
            .flat_map(|affinity| &affinity.preferred_during_scheduling_ignored_during_execution)
            .filter(|preferred| preferred.preference.as_ref().is_some_and(|term| self.matches_term(term)))
            .map(|preferred| preferred.weight())
            .sum();

        let is_tolerated = |taint: &Taint| {
            (tolerates_gpu_taint && self.gpu_taint_keys.contains(&taint.key) && taint.effect == "NoSchedule")
                || placement.tolerations.iter().any(|toleration| tolerates(toleration, taint))
        };
        for taint in self.taints.iter().filter(|taint| !is_tolerated(taint)) {
            if taint.effect != "PreferNoSchedule" {
                return Err(NodeRejection::UntoleratedTaint);
            }
            score -= MAX_PREFERENCE_WEIGHT;
        }
        Ok(score)
    }

    fn matches_term(&self, term: &NodeSelectorTerm) -> bool {
        term.match_expressions
            .iter()
            .all(|requirement| meets_requirement(self.labels.get(requirement.key()), requirement))
            && term.match_fields.iter().all(|requirement| meets_requirement(Some(&self.name), requirement))
    }
}

/// Whether a label's `value` meets `requirement`. `value` is `None` if the node lacks the label. The requirement has
/// been checked, so the only operator left for the last arm is `Lt`.
fn meets_requirement(value: Option<&String>, requirement: &Requirement) -> bool {
    let value_and_bound = || Some((value?.parse::<i64>().ok()?, requirement.values.first()?.parse::<i64>().ok()?));
    match requirement.operator() {
        "In" => value.is_some_and(|value| requirement.values.contains(value)),
        "NotIn" => value.is_none_or(|value| !requirement.values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => value_and_bound().is_some_and(|(value, bound)| value > bound),
        _ => value_and_bound().is_some_and(|(value, bound)| value < bound),
    }
}

/// Whether `toleration` matches `taint`. An empty key or effect in the toleration matches every key or effect.
pub fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    ["", &taint.key].contains(&toleration.key())
        && ["", &taint.effect].contains(&toleration.effect())
        && (toleration.operator() == "Exists" || toleration.value() == taint.value)
}

/// A snapshot of all nodes, sorted by name. Clones share the same nodes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClusterCapacity(Arc<[ClusterNode]>);

impl ClusterCapacity {
    pub fn from_nodes(nodes: impl IntoIterator<Item = ClusterNode>) -> Self {
        let mut nodes = Vec::from_iter(nodes);
        nodes.sort_by(|a, b| a.name.cmp(&b.name));
        Self(nodes.into())
    }

    pub fn nodes(&self) -> &[ClusterNode] {
        &self.0
    }

    pub fn node(&self, name: &str) -> Option<&ClusterNode> {
        self.0.binary_search_by(|node| node.name.as_str().cmp(name)).ok().map(|index| &self.0[index])
    }

    pub fn node_names(&self) -> BTreeSet<String> {
        self.0.iter().map(|node| node.name.clone()).collect()
    }

    /// Returns the error for an admin who releases a node that Marshalyard has neither cordoned nor quarantined.
    pub fn nothing_to_release_error(&self, name: &str) -> Error {
        let Some(node) = self.node(name) else { return Error::not_found("node", name) };
        Error::refused(match &node.unhealthy_condition {
            Some(condition) => format!("node {name} is closed for as long as it reports {condition}"),
            None if node.is_cordoned => format!("node {name} is cordoned in Kubernetes; run `kubectl uncordon {name}`"),
            None => format!("node {name} is neither cordoned nor quarantined"),
        })
    }

    /// Returns the nodes with those in `restrictions` closed to new work.
    pub fn with_restrictions<'a>(&self, restrictions: impl IntoIterator<Item = &'a NodeRestriction>) -> Self {
        let mut nodes = None;
        for restriction in restrictions {
            let Ok(index) = self.0.binary_search_by(|node| node.name.cmp(&restriction.node)) else { continue };
            let node = &mut nodes.get_or_insert_with(|| self.0.to_vec())[index];
            node.is_quarantined = restriction.quarantined;
            node.is_cordoned |= !restriction.quarantined;
        }
        nodes.map_or_else(|| self.clone(), |nodes| Self(nodes.into()))
    }

    /// Whether `self` and `other` are clones of one snapshot. This compares pointers, not nodes.
    pub fn is_same_snapshot(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::{
        domain::fixtures::{message_from_json, node},
        proto::TaskSpec,
    };

    #[test]
    fn selectors_affinity_and_taints_mean_what_they_do_in_kubernetes() {
        let labels = Arc::new([("pool", "a"), ("slots", "8")].map(|(key, value)| (key.into(), value.into())).into());
        let plain_node = ClusterNode { labels, ..node("n1", "", 8) };
        let score = |node: &ClusterNode, spec: Value| {
            node.preference_score(&(&message_from_json::<TaskSpec>(spec)).into(), false)
        };
        let term = |key, operator, values: &[&str]| {
            let expression = json!({"key": key, "operator": operator, "values": values});
            json!({"matchExpressions": [expression]})
        };
        let required = |terms| {
            let selector = json!({"nodeSelectorTerms": terms});
            json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": selector}}})
        };
        let named = |name| json!({"matchFields": [{"key": "metadata.name", "operator": "In", "values": [name]}]});
        for (spec, matches) in [
            (json!({"nodeSelector": {"pool": "a"}}), true),
            (json!({"nodeSelector": {"pool": "a", "zone": ""}}), false),
            (required(json!([term("pool", "In", &["b"]), term("zone", "NotIn", &["x"])])), true),
            (required(json!([term("pool", "NotIn", &["a"]), term("zone", "Exists", &[])])), false),
            (required(json!([term("pool", "DoesNotExist", &[]), term("pool", "Lt", &["9"])])), false),
            (required(json!([term("slots", "Gt", &["7"])])), true),
            (required(json!([term("slots", "Lt", &["8"]), named("n2")])), false),
            (required(json!([named("n1")])), true),
        ] {
            assert_eq!(
                score(&plain_node, spec.clone()),
                if matches { Ok(0) } else { Err(NodeRejection::NotSelected) },
                "{spec}"
            );
        }
        let preferences = json!([{"weight": 7, "preference": named("n1")}, {"weight": 9, "preference": named("n2")}]);
        let preferring =
            json!({"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferences}}});
        assert_eq!(score(&plain_node, preferring), Ok(7));

        let tainted = |effect: &str| ClusterNode {
            taints: vec![Taint { key: "k".into(), value: "v".into(), effect: effect.into() }],
            ..plain_node.clone()
        };
        for (toleration, expected) in [
            (json!({"operator": "Exists"}), Ok(0)),
            (json!({"key": "k", "value": "v"}), Ok(0)),
            (json!({"key": "k", "value": "w"}), Err(NodeRejection::UntoleratedTaint)),
            (json!({"key": "k", "operator": "Exists", "effect": "NoExecute"}), Err(NodeRejection::UntoleratedTaint)),
        ] {
            assert_eq!(score(&tainted("NoSchedule"), json!({"tolerations": [toleration]})), expected, "{toleration}");
        }
        assert_eq!(score(&tainted("PreferNoSchedule"), json!({})), Ok(-MAX_PREFERENCE_WEIGHT));
        let gpu_node = ClusterNode { gpu_taint_keys: ["k".into()].into(), ..tainted("NoSchedule") };
        let scores = [true, false].map(|has_gpus| gpu_node.preference_score(&PlacementSpec::default(), has_gpus));
        assert_eq!(scores, [Ok(0), Err(NodeRejection::UntoleratedTaint)]);
        assert_eq!(score(&ClusterNode { is_cordoned: true, ..plain_node }, json!({})), Err(NodeRejection::Cordoned));
    }
}
