//! Gives a pod its name, labels, annotations and finalizer.

use std::collections::{BTreeMap, BTreeSet};

use kube::api::ObjectMeta;
use sha2::{Digest, Sha256};

use super::{MAIN_CONTAINER, entrypoint::Entrypoint, has_log_spool, non_empty, spool_sidecar::SPOOL_ANNOTATION};
use crate::{
    domain::{
        spec::{SecretSource, check_label_value},
        tenancy::pod_policy::MANAGED_BY_LABEL,
    },
    launcher::ReplicaHandle,
    plan::AttemptPlan,
    proto::PodSettings,
};

/// The finalizer that keeps a pod until the server has stored the pod's outcome.
pub const FINALIZER: &str = "marshalyard.io/outcome";
/// The label that ties an object to one installation, which is one database and the servers that use it. The server
/// leaves objects with another value alone.
pub const INSTALLATION_LABEL: &str = "marshalyard.io/installation";
/// The label that holds the task's kind, such as job or notebook.
pub const KIND_LABEL: &str = "marshalyard.io/kind";
/// The label that holds the task's id.
pub const TASK_LABEL: &str = "marshalyard.io/task";
/// The label that holds the attempt's number.
pub const ATTEMPT_LABEL: &str = "marshalyard.io/attempt";
/// The label that names the task's owner, for cost tools. Its value is from `owner_label_value`.
const OWNER_LABEL: &str = "marshalyard.io/owner";
/// The annotation that holds the name of the task's owner.
pub const OWNER_ANNOTATION: &str = "marshalyard.io/owner";
/// The annotation that holds the program's working folder, if the entrypoint script enters that folder. The container
/// runtime then does not know the folder, so a command that is run in the pod later needs this value.
pub const WORKING_DIR_ANNOTATION: &str = "marshalyard.io/working-dir";
/// The annotation that lists the names of the personal secrets that the pod needs, separated by commas.
pub const SECRETS_ANNOTATION: &str = "marshalyard.io/personal-secrets";

/// The annotations that keep Karpenter and the cluster autoscaler from evicting a task in order to pack nodes. A
/// virtual cluster can override them.
const AUTOSCALER_ANNOTATIONS: [(&str, &str); 2] =
    [("karpenter.sh/do-not-disrupt", "true"), ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false")];

/// Builds the metadata of the pod of `handle`. `vc_settings` are the pod settings of the task's virtual cluster.
pub fn pod_metadata(
    plan: &AttemptPlan,
    handle: &ReplicaHandle,
    vc_settings: &PodSettings,
    entrypoint: Option<&Entrypoint>,
    installation: &str,
) -> ObjectMeta {
    let labels = [
        (MANAGED_BY_LABEL, "marshalyard"),
        (INSTALLATION_LABEL, installation),
        (KIND_LABEL, plan.kind.as_str()),
        ("marshalyard.io/virtual-cluster", plan.vc.name()),
        (OWNER_LABEL, &owner_label_value(&plan.owner.name)),
        (TASK_LABEL, &plan.attempt.task.to_string()),
        (ATTEMPT_LABEL, &plan.attempt.number.to_string()),
        ("marshalyard.io/replica", &handle.replica),
    ];
    ObjectMeta {
        name: Some(handle.object_name()),
        namespace: Some(handle.namespace.clone()),
        labels: Some(vc_settings.labels.clone().into_iter().chain(labels.map(owned_entry)).collect()),
        annotations: Some(pod_annotations(plan, vc_settings, entrypoint)),
        finalizers: Some(vec![FINALIZER.into()]),
        ..ObjectMeta::default()
    }
}

/// Returns a user's name if it is a valid label value. Any other name has its other characters replaced with `_`, and
/// gets a hash, so that two users do not share a value.
fn owner_label_value(user: &str) -> String {
    if check_label_value(user).is_ok() {
        return user.to_owned();
    }
    let simplified = user.replace(|c: char| !c.is_ascii_alphanumeric() && !".-".contains(c), "_");
    let value = format!("{simplified:.54}-{}", hex::encode(&Sha256::digest(user)[..4]));
    value.trim_start_matches(['_', '.', '-']).to_owned()
}

fn pod_annotations(
    plan: &AttemptPlan,
    vc_settings: &PodSettings,
    entrypoint: Option<&Entrypoint>,
) -> BTreeMap<String, String> {
    let mut annotations = BTreeMap::from(AUTOSCALER_ANNOTATIONS.map(owned_entry));
    annotations.extend(vc_settings.annotations.clone());

    let secret_names = BTreeSet::from_iter(plan.inputs.secrets.values().filter_map(SecretSource::personal_name));
    let secret_names = Vec::from_iter(secret_names).join(",");
    let reserved_annotations = [
        ("marshalyard.io/name", plan.spec.message().name.as_deref()),
        (WORKING_DIR_ANNOTATION, entrypoint.and_then(|entrypoint| entrypoint.entrypoint_working_dir.as_deref())),
        (OWNER_ANNOTATION, Some(plan.owner.name.as_str())),
        (SECRETS_ANNOTATION, non_empty(&secret_names)),
        (SPOOL_ANNOTATION, has_log_spool(plan).then_some("true")),
        ("kubectl.kubernetes.io/default-container", Some(MAIN_CONTAINER)),
    ];
    // The server acts on these annotations, so a virtual cluster must not set them. Its value is removed even if the
    // server has no value of its own.
    for (key, value) in reserved_annotations {
        match value {
            Some(value) => annotations.insert(key.to_owned(), value.to_owned()),
            None => annotations.remove(key),
        };
    }
    annotations
}

fn owned_entry((key, value): (&str, &str)) -> (String, String) {
    (key.to_owned(), value.to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_user_gets_a_valid_label_value_of_their_own() {
        let long = "a".repeat(256);
        let users = ["ana", "ana@example.com", "ana#example.com", "oidc:corp:ana", "é", "ü", "-", &long];
        let values = users.map(owner_label_value);
        assert_eq!(values[0], "ana");
        assert!(values[1].starts_with("ana_example.com-"), "{values:?}");
        assert!(values.iter().all(|value| !value.is_empty() && check_label_value(value).is_ok()), "{values:?}");
        assert_eq!(BTreeSet::from(values).len(), users.len());
    }
}
