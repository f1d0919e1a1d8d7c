//! Checks a virtual cluster's pod patch, and adds it to a pod.
//!
//! A patch only adds. Wherever the server has set a value, that value stays, and an item of a list is added unless the
//! list has an item of the same name. For example, a patch can give `main` the variable `HTTPS_PROXY`, but a task that
//! sets `HTTPS_PROXY` keeps its own value.
//!
//! Adding is not always harmless: `nodeName` would bypass the scheduler, and a container with GPUs would bypass the
//! quota. So some fields are refused. A strategic merge patch was turned down, because it can replace and delete.

use serde::Deserialize;
use serde_json::Value;

use super::check_metadata_key;
use crate::domain::{
    base::{
        error::require,
        path::{CODE_DIR, DATA_DIR, JOB_DIR, WORK_DIR, YARD_DIR, strip_folder_prefix},
        yaml,
    },
    excerpt,
};

/// The fields of a pod's spec that a patch may not have, in groups that share a reason.
const REFUSED_SPEC_FIELDS: [(&[&str], &str); 7] = [
    (
        &["nodeName", "nodeSelector", "affinity", "tolerations", "topologySpreadConstraints", "schedulingGates"],
        "the server's scheduler must know where a pod can run; use the virtual cluster's `defaults`",
    ),
    (&["resources", "resourceClaims", "overhead"], "quotas would not count these resources"),
    (
        &["restartPolicy", "activeDeadlineSeconds", "terminationGracePeriodSeconds"],
        "the server decides when a task stops and runs again",
    ),
    (
        &["hostname", "hostnameOverride", "setHostnameAsFQDN", "subdomain", "enableServiceLinks"],
        "replicas find each other by the names that the server gives them",
    ),
    (&["hostPID", "shareProcessNamespace", "ephemeralContainers"], "the server supervises the pod's processes"),
    (&["serviceAccount", "serviceAccountName", "automountServiceAccountToken"], "use `pod.service_account`"),
    (&["hostNetwork"], "use `pod.host_network`"),
];

/// The fields of the container `main` that a patch may have.
const MAIN_CONTAINER_FIELDS: [&str; 7] =
    ["name", "env", "envFrom", "volumeMounts", "volumeDevices", "securityContext", "imagePullPolicy"];

/// The names of the server's helper containers, up to their first dash.
const HELPER_CONTAINER_PREFIXES: [&str; 5] = ["await", "check", "copy", "input", "link"];
const HELPER_CONTAINER_NAMES: [&str; 3] = ["log-spool", "prepare", "pull"];

/// A validated patch, as JSON. It sets no field that the server depends on.
#[derive(Debug, Clone)]
pub struct PodPatch(Value);

fn keys(object: &Value) -> impl Iterator<Item = &str> {
    object.as_object().into_iter().flatten().map(|(key, _)| key.as_str())
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn text<'a>(object: &'a Value, key: &str) -> &'a str {
    object[key].as_str().unwrap_or_default()
}

/// Fails unless `object` is a map, or is absent, and has only `allowed` keys. `path` names the object.
fn check_only_keys(object: &Value, path: &str, allowed: &[&str]) -> Result<(), String> {
    let allowed_list = allowed.join(", ");
    require(object.is_object() || object.is_null(), || format!("{path} must be a map, with the keys {allowed_list}"))?;
    match keys(object).find(|key| !allowed.contains(key)) {
        Some(key) => Err(format!("{path} cannot have `{}`, only {allowed_list}", excerpt(key, 60))),
        None => Ok(()),
    }
}

impl PodPatch {
    /// Parses YAML or JSON. Returns `None` if the text sets nothing.
    pub(super) fn parse(yaml_text: &str) -> Result<Option<Self>, String> {
        let patch =
            yaml::read_document(yaml_text.as_bytes(), |deserializer| Option::<Value>::deserialize(deserializer));
        let Some(patch) = patch.map_err(|error| error.format_with_file_name("line"))? else { return Ok(None) };

        check_only_keys(&patch, "the patch", &["metadata", "spec"])?;
        check_only_keys(&patch["metadata"], "metadata", &["labels", "annotations"])?;
        for key in keys(&patch["metadata"]["labels"]).chain(keys(&patch["metadata"]["annotations"])) {
            check_metadata_key(key).map_err(|problem| format!("metadata: {} {problem}", excerpt(key, 60)))?;
        }

        let spec = &patch["spec"];
        for (fields, reason) in REFUSED_SPEC_FIELDS {
            if let Some(field) = keys(spec).find(|key| fields.contains(key)) {
                return Err(format!("spec.{field} cannot be patched: {reason}"));
            }
        }
        for volume in items(&spec["volumes"]) {
            let is_reserved = text(volume, "name").starts_with("volume-");
            require(!is_reserved, || {
                "volume names that start with `volume-` are reserved; choose another name".into()
            })?;
        }
        items(&spec["initContainers"]).try_for_each(check_added_container)?;
        for container in items(&spec["containers"]) {
            match text(container, "name") {
                "main" => check_main_container(container)?,
                _ => check_added_container(container)?,
            }
        }
        Ok(Some(Self(patch)))
    }

    /// Adds the patch to `pod`, which is a Pod as JSON.
    pub fn add_to(&self, pod: &mut Value) {
        add_missing(pod, &self.0, "");
    }
}

fn check_main_container(main: &Value) -> Result<(), String> {
    check_only_keys(main, "the container main", &MAIN_CONTAINER_FIELDS)?;
    let sets_user = keys(&main["securityContext"]).any(|key| ["runAsUser", "runAsGroup"].contains(&key));
    require(!sets_user, || "the container main runs as the task's owner; give the user a uid instead".into())?;
    let sets_own_variable = items(&main["env"]).any(|variable| text(variable, "name").starts_with("YARD_"));
    require(!sets_own_variable, || "variable names that start with YARD_ are reserved; choose another name".into())?;

    for mount in items(&main["volumeMounts"]) {
        let is_mounted_in = |folder: &&str| strip_folder_prefix(text(mount, "mountPath"), folder).is_some();
        if let Some(folder) = [YARD_DIR, JOB_DIR, WORK_DIR, DATA_DIR, CODE_DIR].into_iter().find(is_mounted_in) {
            return Err(format!("nothing can be mounted in {folder}, which the server uses; choose another folder"));
        }
    }
    Ok(())
}

fn check_added_container(container: &Value) -> Result<(), String> {
    let name = excerpt(text(container, "name"), 63);
    let prefix = name.split('-').next().unwrap_or_default();
    let is_reserved = name == "main"
        || HELPER_CONTAINER_NAMES.contains(&name.as_str())
        || HELPER_CONTAINER_PREFIXES.contains(&prefix);
    require(!is_reserved, || format!("the container name {name} is reserved; choose another name"))?;
    require(!name.is_empty() && container["image"].is_string(), || {
        "every container except main needs a name and an image".into()
    })?;

    for kind in ["requests", "limits"] {
        let path = format!("resources.{kind} of the container {name}");
        check_only_keys(&container["resources"][kind], &path, &["cpu", "memory", "ephemeral-storage"])?;
    }
    Ok(())
}

/// Adds to `target` whatever `patch` has and `target` lacks. `field` is the name of the field that both are values of.
fn add_missing(target: &mut Value, patch: &Value, field: &str) {
    match (target, patch) {
        (target @ Value::Null, _) => *target = patch.clone(),
        (Value::Object(target), Value::Object(patch)) => {
            for (key, value) in patch {
                add_missing(target.entry(key).or_insert(Value::Null), value, key);
            }
        }
        (Value::Array(target), Value::Array(patch)) => {
            let key = if field == "volumeMounts" { "mountPath" } else { "name" };
            for item in patch {
                let is_same = |other: &Value| other == item || item.get(key).is_some_and(|name| other[key] == *name);
                match target.iter().position(is_same) {
                    Some(index) if field == "containers" => add_missing(&mut target[index], item, ""),
                    Some(_) => {}
                    None => target.push(item.clone()),
                }
            }
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_patch_adds_to_a_pod_and_changes_nothing_that_is_set() {
        let main =
            json!({"name": "main", "env": [{"name": "A", "value": "task"}], "securityContext": {"privileged": false}});
        let mut pod =
            json!({"metadata": {"labels": {"a": "1"}}, "spec": {"containers": [{"name": "log-spool"}, main]}});
        let patch = "
            metadata: {labels: {a: '2', b: '3'}}
            spec:
              dnsPolicy: None
              containers:
                - {name: proxy, image: proxy}
                - name: main
                  env: [{name: A, valueFrom: {}}, {name: B, value: no}]
                  securityContext: {privileged: true, readOnlyRootFilesystem: true}";
        PodPatch::parse(patch).unwrap().unwrap().add_to(&mut pod);

        let main = json!({
            "name": "main",
            "env": [{"name": "A", "value": "task"}, {"name": "B", "value": "no"}],
            "securityContext": {"privileged": false, "readOnlyRootFilesystem": true},
        });
        let containers = json!([{"name": "log-spool"}, main, {"name": "proxy", "image": "proxy"}]);
        assert_eq!(pod["metadata"]["labels"], json!({"a": "1", "b": "3"}));
        assert_eq!(pod["spec"], json!({"dnsPolicy": "None", "containers": containers}));
        assert!(PodPatch::parse("# Nothing yet.\n").unwrap().is_none());
    }

    #[test]
    fn a_patch_that_would_break_a_guarantee_is_refused() {
        for (patch, problem) in [
            ("spec: {restartPolicy: Always}", "spec.restartPolicy cannot be patched"),
            ("spec: {nodeName: a}", "scheduler"),
            ("metadata: {finalizers: []}", "cannot have `finalizers`"),
            ("metadata: {labels: {marshalyard.io/owner: ana}}", "Marshalyard's own"),
            ("spec: {containers: [{name: main, command: [a]}]}", "cannot have `command`"),
            ("spec: {containers: [{name: main, securityContext: {runAsUser: 0}}]}", "runs as the task's owner"),
            ("spec: {containers: [{name: main, env: [{name: YARD_RANK}]}]}", "YARD_"),
            ("spec: {containers: [{name: main, volumeMounts: [{mountPath: /job/a}]}]}", "mounted in /job"),
            ("spec: {containers: [{name: log-spool, image: a}]}", "log-spool is reserved"),
            ("spec: {initContainers: [{name: main, image: a}]}", "main is reserved"),
            ("spec: {containers: [{name: mian}]}", "needs a name and an image"),
            ("spec: {containers: [{name: a, image: a, resources: {limits: {nvidia.com/gpu: 1}}}]}", "nvidia.com/gpu"),
            ("spec: {volumes: [{name: volume-0}]}", "volume-"),
            ("- op: add", "must be a map"),
            ("spec: {", "line:1"),
        ] {
            let refusal = PodPatch::parse(patch).unwrap_err();
            assert!(refusal.contains(problem), "{patch}: {refusal}");
        }
    }
}
