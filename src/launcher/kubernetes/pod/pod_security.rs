//! What a pod needs to pass the Pod Security level `restricted`. Its volumes were checked at submission.

use serde_json::{Value, json};

use crate::proto::User;

/// No container runs as root or has a capability. One that names no other user runs as `owner`.
pub fn apply_restricted_level(pod: &mut Value, owner: &User) {
    let spec = &mut pod["spec"];
    spec["securityContext"] = json!({"runAsNonRoot": true, "seccompProfile": {"type": "RuntimeDefault"}});
    for list in ["initContainers", "containers"] {
        for container in spec[list].as_array_mut().into_iter().flatten() {
            let given = &container["securityContext"];
            let (uid, gid) = match given["runAsUser"].as_i64() {
                Some(uid @ 1..) => (Some(uid), given["runAsGroup"].as_i64()),
                _ => (owner.uid, owner.gid.or(owner.uid)),
            };
            container["securityContext"] = json!({
                "runAsUser": uid,
                "runAsGroup": gid,
                "allowPrivilegeEscalation": false,
                "capabilities": {"drop": ["ALL"]},
            });
        }
    }
}
