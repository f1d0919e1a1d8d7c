//! Tells Kubernetes where a pod may run, through its node selector, affinity and tolerations.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{
        Affinity, NodeAffinity, NodeSelectorRequirement, NodeSelectorTerm, PodAffinityTerm, PreferredSchedulingTerm,
        Toleration, WeightedPodAffinityTerm,
    },
    apimachinery::pkg::apis::meta::v1::LabelSelector,
};
use prost_reflect::SerializeOptions;
use serde::de::DeserializeOwned;

use super::{ATTEMPT_LABEL, PodContext, TASK_LABEL, non_empty};
use crate::{
    domain::{
        cluster::node::{MAX_PREFERENCE_WEIGHT, NOT_READY_TAINT, Taint, UNREACHABLE_TAINT, tolerates},
        spec::replicas::ReplicaRequirements,
    },
    launcher::kubernetes::KubernetesSettings,
    plan::AttemptPlan,
    proto::to_json,
};

/// The replica's own node selector, plus the labels of the attempt's GPU type.
pub fn node_selector(
    plan: &AttemptPlan,
    requirements: &ReplicaRequirements,
    settings: &KubernetesSettings,
) -> BTreeMap<String, String> {
    let mut selector = requirements.placement.node_selector.clone();

    // In a GPU job, a replica with no GPUs, such as a parameter server, need not take room on a GPU node.
    let needs_gpu_type_label = requirements.requested.gpus > 0 || plan.spec.requested().gpus == 0;
    if needs_gpu_type_label && !plan.gpu_type.is_empty() {
        match settings.gpu_types.get(&plan.gpu_type).filter(|gpu_type| gpu_type.resource.is_some()) {
            Some(gpu_type) => selector.extend(gpu_type.node_selector.clone()),
            None => drop(selector.insert(settings.gpu_type_label.clone(), plan.gpu_type.clone())),
        }
    }
    selector
}

/// The replica's own tolerations, plus the tolerations for GPU nodes and for nodes that fail.
pub fn tolerations(
    plan: &AttemptPlan,
    requirements: &ReplicaRequirements,
    settings: &KubernetesSettings,
) -> Vec<Toleration> {
    let spec_tolerations = &requirements.placement.tolerations;
    let mut tolerations: Vec<Toleration> = spec_tolerations.iter().map(to_kubernetes_type).collect();

    if plan.node_hints.tolerates_gpu_taint(requirements.requested) {
        for resource in settings.all_gpu_types().gpu_resources() {
            tolerations.push(toleration_of_any_value(resource, "NoSchedule"));
        }
    }

    // Without these tolerations, Kubernetes would leave a pod on a failed node for its default of five minutes.
    for key in [UNREACHABLE_TAINT, NOT_READY_TAINT] {
        let taint = Taint { key: key.into(), value: String::new(), effect: "NoExecute".into() };
        if !spec_tolerations.iter().any(|toleration| tolerates(toleration, &taint)) {
            let toleration_seconds = Some(settings.node_timeout.as_secs() as i64);
            tolerations.push(Toleration { toleration_seconds, ..toleration_of_any_value(key, &taint.effect) });
        }
    }
    tolerations
}

fn toleration_of_any_value(key: &str, effect: &str) -> Toleration {
    Toleration {
        key: Some(key.into()),
        operator: Some("Exists".into()),
        effect: Some(effect.into()),
        ..Toleration::default()
    }
}

/// The replica's own affinity, plus a requirement for the node that Marshalyard's scheduler chose, if the replica is
/// pinned to that node. Otherwise Kubernetes chooses the node, and gets the same hints that Marshalyard's scheduler
/// had.
pub fn affinity(plan: &AttemptPlan, rank: usize, context: &PodContext) -> Option<Affinity> {
    let replica = &plan.replicas[rank];
    let mut affinity = replica.requirements.placement.affinity.as_ref().map(to_kubernetes_type);

    if plan.is_pinned && !replica.node.is_empty() {
        require_nodes(&mut affinity, node_name_requirement("In", &replica.node));
        return affinity;
    }
    for node in plan.restricted_nodes.iter().chain(&context.unhealthy_nodes) {
        require_nodes(&mut affinity, node_name_requirement("NotIn", node));
    }

    let hints = &plan.node_hints;
    if rank == 0 && !hints.log_folder_node.is_empty() {
        if hints.requires_log_folder_node {
            require_nodes(&mut affinity, node_name_requirement("In", &hints.log_folder_node));
        } else {
            prefer_nodes(&mut affinity, node_name_requirement("In", &hints.log_folder_node));
        }
    }
    if let Some(node) = non_empty(&hints.avoided_node) {
        prefer_nodes(&mut affinity, node_name_requirement("NotIn", node));
    }
    if plan.replicas.len() > 1 {
        keep_near_peers(&mut affinity, plan, context.settings);
    }
    affinity
}

/// Adds to `affinity` that the pod must be, or had better be, in the same domains of the network as the attempt's other
/// pods. Kubernetes lets the first pod go anywhere, because that pod matches the rule's selector itself.
fn keep_near_peers(affinity: &mut Option<Affinity>, plan: &AttemptPlan, settings: &KubernetesSettings) {
    let topology = plan.spec.message().topology.clone().unwrap_or_default();
    let Some(preferred_depth) = settings.topology.preferred_depth(&topology) else { return };
    let required_depth = settings.topology.depth_of(topology.required());
    let peer_labels = [(TASK_LABEL, plan.attempt.task.to_string()), (ATTEMPT_LABEL, plan.attempt.number.to_string())];
    let peer_labels = BTreeMap::from(peer_labels.map(|(key, value)| (key.to_owned(), value)));

    let rules = affinity.get_or_insert_default().pod_affinity.get_or_insert_default();
    for (depth, level) in settings.topology.0[..=preferred_depth].iter().enumerate() {
        let term = PodAffinityTerm {
            label_selector: Some(LabelSelector { match_labels: Some(peer_labels.clone()), match_expressions: None }),
            topology_key: level.label.clone(),
            ..PodAffinityTerm::default()
        };
        if Some(depth) <= required_depth {
            rules.required_during_scheduling_ignored_during_execution.get_or_insert_default().push(term);
        } else {
            let preference = WeightedPodAffinityTerm { weight: MAX_PREFERENCE_WEIGHT, pod_affinity_term: term };
            rules.preferred_during_scheduling_ignored_during_execution.get_or_insert_default().push(preference);
        }
    }
}

/// Narrows `affinity` so that only the nodes that meet `requirement` satisfy it.
fn require_nodes(affinity: &mut Option<Affinity>, requirement: NodeSelectorRequirement) {
    let required = &mut node_affinity_mut(affinity).required_during_scheduling_ignored_during_execution;
    let terms = &mut required.get_or_insert_default().node_selector_terms;
    if terms.is_empty() {
        terms.push(NodeSelectorTerm::default());
    }

    // The terms are alternatives, so every term must have the requirement.
    for term in terms {
        term.match_fields.get_or_insert_default().push(requirement.clone());
    }
}

/// Adds to `affinity` the strongest possible preference for the nodes that meet `requirement`.
fn prefer_nodes(affinity: &mut Option<Affinity>, requirement: NodeSelectorRequirement) {
    let preference = NodeSelectorTerm { match_fields: Some(vec![requirement]), match_expressions: None };
    let preferred = &mut node_affinity_mut(affinity).preferred_during_scheduling_ignored_during_execution;
    preferred.get_or_insert_default().push(PreferredSchedulingTerm { weight: MAX_PREFERENCE_WEIGHT, preference });
}

/// Returns the node affinity in `affinity`, and first creates the affinity and the node affinity if they are missing.
fn node_affinity_mut(affinity: &mut Option<Affinity>) -> &mut NodeAffinity {
    affinity.get_or_insert_default().node_affinity.get_or_insert_default()
}

fn node_name_requirement(operator: &str, node: &str) -> NodeSelectorRequirement {
    NodeSelectorRequirement { key: "metadata.name".into(), operator: operator.into(), values: Some(vec![node.into()]) }
}

/// Converts one of Marshalyard's protobuf messages for placement, such as a toleration, to the Kubernetes type that has
/// the same JSON form.
fn to_kubernetes_type<T: DeserializeOwned>(message: &impl prost::Name) -> T {
    to_json(message, &SerializeOptions::new().stringify_64_bit_integers(false))
        .and_then(serde_json::from_value)
        .expect("placement has only plain fields")
}
