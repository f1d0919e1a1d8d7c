//! The launcher's machines, and which of them a replica may use.

use std::{collections::BTreeMap, sync::Arc};

use crate::{
    domain::{base::amount::ResourceAmount, spec::replicas::PlacementSpec},
    proto::{NodeSelectorTerm, Requirement, Toleration},
};

/// The greatest weight of a preference in Kubernetes.
pub const MAX_PREFERENCE_WEIGHT: i32 = 100;
/// The taints that Kubernetes gives a node that is silent, and one that says that it cannot run pods.
pub const UNREACHABLE_TAINT: &str = "node.kubernetes.io/unreachable";
pub const NOT_READY_TAINT: &str = "node.kubernetes.io/not-ready";

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct ClusterNode {
    pub name: String,
    /// `None` if the launcher knows neither types nor labels, so that it passes for any.
    pub gpu_type: Option<String>,
    /// What it has when nothing runs on it.
    pub allocatable: ResourceAmount,
    /// What pods that are not this installation's hold of that.
    pub used_by_other_pods: ResourceAmount,
    pub is_ready: bool,
    pub is_cordoned: bool,
    pub labels: Arc<BTreeMap<String, String>>,
    pub taints: Vec<Taint>,
    /// The key of the taint with which managed clusters keep a node for GPU work: the name of the GPU resource.
    pub gpu_taint_key: String,
    /// Where it is best reached from outside the cluster.
    pub address: Option<String>,
}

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
    NotSelected,
    UntoleratedTaint,
}

impl ClusterNode {
    pub fn is_schedulable(&self) -> bool {
        self.is_ready && !self.is_cordoned
    }

    /// Whether Kubernetes has stopped hearing from it.
    pub fn is_unreachable(&self) -> bool {
        self.taints.iter().any(|taint| taint.key == UNREACHABLE_TAINT)
    }

    /// Every node is of the type `""`.
    pub fn has_gpu_type(&self, gpu_type: &str) -> bool {
        gpu_type.is_empty() || self.gpu_type.as_ref().is_none_or(|own| own == gpu_type)
    }

    /// Whether the same replicas could use both, if nothing ran on them.
    pub fn is_equivalent_for_placement(&self, other: &Self) -> bool {
        (&self.name, &self.gpu_type, self.allocatable, self.is_ready, self.is_cordoned, &self.labels, &self.taints)
            == (
                &other.name,
                &other.gpu_type,
                other.allocatable,
                other.is_ready,
                other.is_cordoned,
                &other.labels,
                &other.taints,
            )
    }

    /// How much a replica would rather be here, by Kubernetes' rules for selectors, node affinity and taints.
    pub fn preference_score(&self, placement: &PlacementSpec, tolerates_gpu_taint: bool) -> Result<i32, NodeRejection> {
        if !self.is_schedulable() {
            return Err(if self.is_ready { NodeRejection::Cordoned } else { NodeRejection::NotReady });
        } else if self.gpu_type.is_none() {
            return Ok(0);
        }
        let affinity = placement.affinity.as_ref().and_then(|affinity| affinity.node_affinity.as_ref());
        let required =
            affinity.and_then(|affinity| affinity.required_during_scheduling_ignored_during_execution.as_ref());
        if !placement.node_selector.iter().all(|(key, value)| self.labels.get(key) == Some(value))
            || required.is_some_and(|terms| !terms.node_selector_terms.iter().any(|term| self.matches_term(term)))
        {
            return Err(NodeRejection::NotSelected);
        }
        let wishes =
            affinity.iter().flat_map(|affinity| &affinity.preferred_during_scheduling_ignored_during_execution);
        let granted = wishes.filter(|wish| wish.preference.as_ref().is_some_and(|term| self.matches_term(term)));
        let is_tolerated = |taint: &Taint| {
            (tolerates_gpu_taint && taint.key == self.gpu_taint_key && taint.effect == "NoSchedule")
                || placement.tolerations.iter().any(|toleration| tolerates(toleration, taint))
        };
        let mut untolerated = self.taints.iter().filter(|taint| !is_tolerated(taint));
        untolerated.try_fold(granted.map(|wish| wish.weight()).sum(), |appeal: i32, taint| {
            if taint.effect == "PreferNoSchedule" {
                Ok(appeal - MAX_PREFERENCE_WEIGHT)
            } else {
                Err(NodeRejection::UntoleratedTaint)
            }
        })
    }

    fn matches_term(&self, term: &NodeSelectorTerm) -> bool {
        term.match_expressions.iter().all(|rule| meets_requirement(self.labels.get(rule.key()), rule))
            && term.match_fields.iter().all(|rule| meets_requirement(Some(&self.name), rule))
    }
}

fn meets_requirement(value: Option<&String>, rule: &Requirement) -> bool {
    let numbers = || Some((value?.parse::<i64>().ok()?, rule.values.first()?.parse::<i64>().ok()?));
    match rule.operator() {
        "In" => value.is_some_and(|value| rule.values.contains(value)),
        "NotIn" => value.is_none_or(|value| !rule.values.contains(value)),
        "Exists" => value.is_some(),
        "DoesNotExist" => value.is_none(),
        "Gt" => numbers().is_some_and(|(value, bound)| value > bound),
        _ => numbers().is_some_and(|(value, bound)| value < bound),
    }
}

pub fn tolerates(toleration: &Toleration, taint: &Taint) -> bool {
    ["", &taint.key].contains(&toleration.key())
        && ["", &taint.effect].contains(&toleration.effect())
        && (toleration.operator() == "Exists" || toleration.value() == taint.value)
}

/// All nodes, by name.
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

    /// Without a look at the nodes.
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
        let plain = ClusterNode { labels, ..node("n1", "", 8) };
        let appeal = |node: &ClusterNode, spec: Value| {
            node.preference_score(&(&message_from_json::<TaskSpec>(spec)).into(), false)
        };
        let term = |key, operator, values: &[&str]| json!({"matchExpressions": [{"key": key, "operator": operator, "values": values}]});
        let required = |terms| json!({"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}}});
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
                appeal(&plain, spec.clone()),
                if matches { Ok(0) } else { Err(NodeRejection::NotSelected) },
                "{spec}"
            );
        }
        let wishes = json!([{"weight": 7, "preference": named("n1")}, {"weight": 9, "preference": named("n2")}]);
        let wishing =
            json!({"affinity": {"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": wishes}}});
        assert_eq!(appeal(&plain, wishing), Ok(7));

        let tainted = |effect: &str| ClusterNode {
            taints: vec![Taint { key: "k".into(), value: "v".into(), effect: effect.into() }],
            ..plain.clone()
        };
        for (toleration, expected) in [
            (json!({"operator": "Exists"}), Ok(0)),
            (json!({"key": "k", "value": "v"}), Ok(0)),
            (json!({"key": "k", "value": "w"}), Err(NodeRejection::UntoleratedTaint)),
            (json!({"key": "k", "operator": "Exists", "effect": "NoExecute"}), Err(NodeRejection::UntoleratedTaint)),
        ] {
            assert_eq!(appeal(&tainted("NoSchedule"), json!({"tolerations": [toleration]})), expected, "{toleration}");
        }
        assert_eq!(appeal(&tainted("PreferNoSchedule"), json!({})), Ok(-MAX_PREFERENCE_WEIGHT));
        let for_gpus = ClusterNode { gpu_taint_key: "k".into(), ..tainted("NoSchedule") };
        let by_gpus = [true, false].map(|has_gpus| for_gpus.preference_score(&PlacementSpec::default(), has_gpus));
        assert_eq!(by_gpus, [Ok(0), Err(NodeRejection::UntoleratedTaint)]);
        assert_eq!(appeal(&ClusterNode { is_cordoned: true, ..plain }, json!({})), Err(NodeRejection::Cordoned));
    }
}
