//! From a replica's plan to its pod.

use std::collections::BTreeMap;

use prost_reflect::SerializeOptions;
use serde_json::{Value, json};

use super::Settings;
use crate::{
    launcher::Handle,
    plan::{Plan, Program, ReplicaPlan},
    proto::to_json,
};

pub const CONTAINER: &str = "main";
pub const FINALIZER: &str = "marshalyard.io/outcome";
pub const INSTALLATION_LABEL: &str = "marshalyard.io/installation";

/// Runs the script `$1`. A shell passes no signal on, and a container dies with its first process. So this one
/// sends SIGTERM to everything else in the container, and stays until all of that has ended. It also lingers,
/// since containerd can drop the output that it has not read by the time a container exits.
const SCRIPT_RUNNER: &str = r#"[ $$ = 1 ] || exec /bin/sh -c "$1" sh
trap 'yard_stopping=1; kill -TERM -1' TERM
/bin/sh -c "$1" sh &
wait $! 2>/dev/null
code=$?
if [ -n "$yard_stopping" ]; then
  wait $! 2>/dev/null
  code=$?
  while kill -0 -1 2>/dev/null; do sleep 0.2 2>/dev/null || sleep 1; done
fi
sleep 0.2 2>/dev/null
exit $code"#;

pub struct Site<'a> {
    pub settings: &'a Settings,
    pub namespace: &'a str,
    pub installation: &'a str,
}

pub fn define(plan: &Plan, replica: &ReplicaPlan, site: &Site) -> Value {
    let spec = plan.spec.message();
    let handle = Handle { attempt: plan.attempt, replica: replica.name(), namespace: site.namespace.to_owned() };
    let command = match &replica.program {
        Program::Command(command) => command.iter().map(String::as_str).collect(),
        Program::Script(script) => vec!["/bin/sh", "-c", SCRIPT_RUNNER, "sh", script],
    };
    let env = replica.env.iter().map(|(name, value)| json!({"name": name, "value": literal(value)}));
    let mut node_selector = spec.node_selector.clone();
    let gpu_type = spec.resources.as_ref().and_then(|resources| resources.gpu_type.clone());
    node_selector.extend(gpu_type.map(|gpu_type| (site.settings.gpu_type_label.clone(), gpu_type)));

    let mut pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": handle.object_name(),
            "namespace": site.namespace,
            "labels": {
                "app.kubernetes.io/managed-by": "marshalyard",
                INSTALLATION_LABEL: site.installation,
                "marshalyard.io/task": plan.attempt.task.to_string(),
                "marshalyard.io/attempt": plan.attempt.number.to_string(),
                "marshalyard.io/replica": handle.replica,
            },
            "annotations": {
                "marshalyard.io/name": spec.name,
                "marshalyard.io/owner": plan.owner,
                "kubectl.kubernetes.io/default-container": CONTAINER,
            },
            "finalizers": [FINALIZER],
        },
        "spec": {
            "restartPolicy": "Never",
            "automountServiceAccountToken": false,
            "enableServiceLinks": false,
            // Process 1 ignores a signal that it has no handler for. Sharing makes a command an ordinary process.
            "shareProcessNamespace": matches!(replica.program, Program::Command(_)),
            // With 0, Kubernetes would forget a pod without waiting for its container to end.
            "terminationGracePeriodSeconds": plan.spec.grace_period().as_millis().div_ceil(1000).max(1) as u64,
            "nodeSelector": node_selector,
            "affinity": spec.affinity.as_ref().map(same_shape),
            "tolerations": spec.tolerations.iter().map(same_shape).collect::<Vec<_>>(),
            "volumes": [{"name": "shm", "emptyDir": {
                "medium": "Memory",
                "sizeLimit": site.settings.shared_memory.map(|bytes| bytes.to_string()),
            }}],
            "containers": [{
                "name": CONTAINER,
                "image": spec.image.as_ref().unwrap_or(&site.settings.helper_image),
                "command": command.into_iter().map(literal).collect::<Vec<_>>(),
                "env": env.collect::<Vec<_>>(),
                "workingDir": spec.working_dir,
                "resources": resources(plan, site.settings),
                "volumeMounts": [{"name": "shm", "mountPath": "/dev/shm"}],
            }],
        },
    });
    drop_nulls(&mut pod);
    pod
}

/// Kubernetes expands `$(NAME)` in commands and env values, and turns `$$` into `$`.
fn literal(text: &str) -> String {
    text.replace('$', "$$")
}

/// The JSON of our placement messages is that of Kubernetes' own.
fn same_shape(message: &impl prost::Name) -> Value {
    to_json(message, &SerializeOptions::new().stringify_64_bit_integers(false))
        .expect("placement has only plain fields")
}

/// CPU has no limit, so that a job may use cores that nobody else wants.
fn resources(plan: &Plan, settings: &Settings) -> Value {
    let need = plan.spec.need();
    let wanted = [("memory", need.memory_bytes), (settings.gpu_resource.as_str(), need.gpus)];
    let limits: BTreeMap<_, _> =
        wanted.into_iter().filter(|(_, count)| *count > 0).map(|(name, count)| (name, count.to_string())).collect();
    let mut requests = limits.clone();
    requests.extend((need.cpu_millis > 0).then(|| ("cpu", format!("{}m", need.cpu_millis))));
    json!({"requests": requests, "limits": limits})
}

fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.retain(|_, value| {
            drop_nulls(value);
            !value.is_null()
        }),
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}
