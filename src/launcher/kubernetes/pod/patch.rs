//! Adds the virtual cluster's pod patch to a replica's pod. `domain::tenancy::pod_policy` has the rules for patches.

use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};

use super::{PodContext, build_pod};
use crate::{domain::lifecycle::Cause, launcher::LaunchError, plan::AttemptPlan, proto::Reason};

fn patched_pod_json(plan: &AttemptPlan, rank: usize, context: &PodContext) -> Value {
    let mut pod = json!(build_pod(plan, rank, context));
    if let Some(patch) = &plan.vc.pod_patch {
        patch.add_to(&mut pod);
    }
    pod
}

/// Returns the definition that is stored for the replica at `rank`, which is the JSON text of its pod.
pub fn define_pod(plan: &AttemptPlan, rank: usize, context: &PodContext) -> String {
    patched_pod_json(plan, rank, context).to_string()
}

/// Builds the pod of the replica at `rank` for a dry run. Fails if the patch has a value of the wrong type, or a field
/// that a Pod does not have. Kubernetes would never see such a field, so it could not refuse it.
pub fn build_patched_pod(plan: &AttemptPlan, rank: usize, context: &PodContext) -> Result<Pod, LaunchError> {
    let invalid =
        |problem| LaunchError::Permanent(Cause::new(Reason::ApiRefused, format!("has a bad patch: {problem}")));
    let patched = patched_pod_json(plan, rank, context);
    let pod: Pod = serde_path_to_error::deserialize(&patched).map_err(|error| invalid(error.to_string()))?;
    match find_dropped_field(&patched, &json!(pod)) {
        Some(path) => Err(invalid(format!("a Pod has no field {}", path.trim_start_matches('.')))),
        None => Ok(pod),
    }
}

/// Returns the path of the first field that has a value in `written` and is missing from `parsed`.
fn find_dropped_field(written: &Value, parsed: &Value) -> Option<String> {
    match written {
        Value::Null => None,
        _ if parsed.is_null() => Some(String::new()),
        Value::Object(fields) => {
            fields.iter().find_map(|(key, value)| Some(format!(".{key}{}", find_dropped_field(value, &parsed[key])?)))
        }
        Value::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(index, item)| Some(format!("[{index}]{}", find_dropped_field(item, &parsed[index])?))),
        _ => None,
    }
}
