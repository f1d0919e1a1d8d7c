//! Holds the rules that an admin sets for a virtual cluster's pods: the `PodSettings`, the patch, and the registries
//! that images may come from.

mod patch;
mod registries;

pub use patch::PodPatch;
pub(super) use registries::{check_registry, is_image_in_registry};

use crate::{
    domain::{
        Result,
        base::error::{AtField, require},
        excerpt,
        spec::{check_annotation_key, check_dns_name, check_labels},
    },
    proto::PodSettings,
};

/// The label with which the server marks its pods for other tools.
pub const MANAGED_BY_LABEL: &str = "app.kubernetes.io/managed-by";

/// Checks the key of a label or an annotation that an admin puts on pods.
fn check_metadata_key(key: &str) -> Result<(), String> {
    require(key != MANAGED_BY_LABEL, || "is set by the server".into())?;
    check_annotation_key(key)
}

/// Checks `pod`, and returns its patch, if it has one.
pub(super) fn check_pod_settings(pod: &PodSettings) -> Result<Option<PodPatch>> {
    for (field, is_set) in [("host_network", pod.host_network), ("ipc_lock", pod.ipc_lock)] {
        require(!(pod.restricted && is_set), || "cannot be combined with `restricted`".into()).at_field(field)?;
    }
    for (field, name) in [
        ("service_account", &pod.service_account),
        ("runtime_class", &pod.runtime_class),
        ("priority_class", &pod.priority_class),
    ] {
        if !name.is_empty() {
            check_dns_name(name).at_field(field)?;
        }
    }
    for key in pod.annotations.keys() {
        check_annotation_key(key).at_field(format_args!("annotations.{}", excerpt(key, 60)))?;
    }
    for key in pod.labels.keys() {
        check_metadata_key(key).at_field(format_args!("labels.{}", excerpt(key, 60)))?;
    }
    check_labels("labels", &pod.labels)?;
    PodPatch::parse(&pod.patch).at_field("patch")
}
