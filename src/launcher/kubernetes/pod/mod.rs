//! From a replica's plan to its pod.

pub(crate) mod entrypoint;
pub(crate) mod event_file_copier;
pub(crate) mod pod_security;
pub(crate) mod startup_gates;
pub(crate) mod volumes;

use std::collections::{BTreeMap, BTreeSet};

use prost_reflect::SerializeOptions;
use serde_json::{Value, json};

use super::{KubernetesSettings, log_spool, network::peer_service};
use crate::{
    domain::{
        base::{path::BUSYBOX_PATH, quantity},
        cluster::{
            node::{MAX_PREFERENCE_WEIGHT, NOT_READY_TAINT, Taint, UNREACHABLE_TAINT, tolerates},
            shape::NodeHints,
        },
        spec::{
            SecretSource,
            replicas::{PlacementSpec, ReplicaRequirements},
        },
    },
    launcher::ReplicaHandle,
    plan::{AttemptPlan, ReplicaPlan, ReplicaProgram, file_access_server},
    proto::{PodSettings, TaskKind, User, to_json},
};
use entrypoint::{Entrypoint, SCRIPT_FILE};
use volumes::PodVolumesAndEnv;

pub const MAIN_CONTAINER: &str = "main";
pub const FINALIZER: &str = "marshalyard.io/outcome";
pub const INSTALLATION_LABEL: &str = "marshalyard.io/installation";
pub const KIND_LABEL: &str = "marshalyard.io/kind";
pub const TASK_LABEL: &str = "marshalyard.io/task";
pub const ATTEMPT_LABEL: &str = "marshalyard.io/attempt";
pub const OWNER_ANNOTATION: &str = "marshalyard.io/owner";
/// The folder that the program starts in, where the runtime does not know that.
pub const WORKING_DIR_ANNOTATION: &str = "marshalyard.io/working-dir";
/// The names of the personal secrets that the pod needs, with commas between.
pub const SECRETS_ANNOTATION: &str = "marshalyard.io/personal-secrets";

/// They keep Karpenter and the cluster autoscaler from evicting a task to pack nodes. A virtual cluster can override them.
const AUTOSCALER_ANNOTATIONS: [(&str, &str); 2] =
    [("karpenter.sh/do-not-disrupt", "true"), ("cluster-autoscaler.kubernetes.io/safe-to-evict", "false")];

pub struct PodContext<'a> {
    pub settings: &'a KubernetesSettings,
    pub namespace: &'a str,
    pub installation: &'a str,
}

/// TensorBoard has no login of its own. So it listens only on its pod's loopback, unless its owner has exposed it.
fn listens_only_on_loopback(plan: &AttemptPlan) -> bool {
    let is_exposed = plan.spec.message().tensorboard.as_ref().is_some_and(|board| board.expose.is_some());
    plan.kind == TaskKind::Tensorboard && !is_exposed
}

/// A pod that relies on its loopback is never on the host's network, where other pods share the loopback.
pub fn uses_host_network(plan: &AttemptPlan) -> bool {
    !listens_only_on_loopback(plan) && plan.vc.message().pod.as_ref().is_some_and(|pod| pod.host_network)
}

/// With 0, Kubernetes would forget a pod without waiting for its container to end.
fn grace_seconds(plan: &AttemptPlan) -> u64 {
    plan.spec.grace_period().as_millis().div_ceil(1000).max(1) as u64
}

/// The home of a user who has no uid belongs to root, so their notebook or shell must be root whatever its image says.
fn main_security_context(plan: &AttemptPlan) -> Option<Value> {
    let mut security = user_security_context(&plan.owner);
    if plan.kind != TaskKind::Job && plan.owner.uid.is_none() && plan.inputs.home.is_some() {
        security.get_or_insert_default()["runAsUser"] = json!(0);
    }
    security
}

/// The replica's own, and those that Kubernetes needs for GPU nodes and for nodes that fail.
fn pod_tolerations(plan: &AttemptPlan, seat: &ReplicaRequirements, settings: &KubernetesSettings) -> Vec<Value> {
    let own = &seat.placement.tolerations;
    let mut all = Vec::from_iter(own.iter().map(to_kubernetes_json));
    if plan.node_steering.tolerates_gpu_taint(seat.requested) {
        all.push(json!({"key": settings.gpu_resource, "operator": "Exists", "effect": "NoSchedule"}));
    }
    // Kubernetes' own default is five minutes.
    for key in [UNREACHABLE_TAINT, NOT_READY_TAINT] {
        let taint = Taint { key: key.into(), value: String::new(), effect: "NoExecute".into() };
        if !own.iter().any(|toleration| tolerates(toleration, &taint)) {
            let seconds = settings.node_timeout.as_secs();
            all.push(json!({"key": key, "operator": "Exists", "effect": taint.effect, "tolerationSeconds": seconds}));
        }
    }
    all
}

/// Where Jupyter or TensorBoard listens; else 0.
pub fn http_port(plan: &AttemptPlan) -> u16 {
    let shared = plan.candidate_host_ports().next().filter(|_| uses_host_network(plan));
    plan.kind.http_program().map_or(0, |service| shared.unwrap_or(service.default_port))
}

pub fn define_pod(plan: &AttemptPlan, rank: usize, site: &PodContext) -> Value {
    let (spec, helper_image) = (plan.spec.message(), &site.settings.helper_image);
    let (replica, has_peers) = (&plan.replicas[rank], plan.replicas.len() > 1);
    let ReplicaRequirements { placement, requested: need } = &replica.requirements;
    let own_port = plan
        .kind
        .http_program()
        .map(|_| http_port(plan))
        .or(plan.needs_peer_addresses().then(|| peer_service::peer_port(plan, rank)));
    let handle = ReplicaHandle { attempt: plan.attempt, replica: replica.name(), namespace: site.namespace.to_owned() };
    let mut parts = PodVolumesAndEnv::for_plan(plan, &handle.object_name());
    let shared_memory =
        json!({"medium": "Memory", "sizeLimit": site.settings.shared_memory.map(|bytes| bytes.to_string())});
    let shared_memory = parts.find_or_add_volume(json!({"emptyDir": shared_memory}));
    parts.mounts.push(json!({"name": shared_memory, "mountPath": "/dev/shm"}));
    // Nobody reads the log of a helper that only visits a task's folders.
    let has_spool = file_access_server(plan.attempt).is_none();
    let entrance = Entrypoint::for_plan(plan, helper_image, has_spool, &mut parts);
    let sidecar = entrance.as_ref().filter(|_| has_spool).map(|entrance| {
        log_spool::sidecar_container(
            plan,
            helper_image,
            site.settings.log_limit,
            entrance.tools_mount.clone(),
            &mut parts,
        )
    });
    let (first_copies, copiers) = event_file_copier::copier_containers(&plan.inputs, helper_image, &mut parts);
    let linker = entrance.as_ref().and_then(|entrance| entrance.link_container.clone());
    // Process 1 ignores a signal that it has no handler for. In a shared process namespace, a command that has no
    // supervisor is not process 1, so SIGTERM stops it.
    let shares_processes = copiers.is_empty() && (linker.is_some() || !has_spool);

    let checker = parts.folder_check_container(&plan.inputs, helper_image, user_security_context(&plan.owner));
    let mut argv =
        main_command(replica, plan.listening_flags(listens_only_on_loopback(plan), http_port(plan)), entrance.as_ref());
    let mut pod_grace_seconds = grace_seconds(plan);
    if has_spool {
        argv = log_spool::supervised_command(argv, &replica.program, grace_seconds(plan));
        pod_grace_seconds += log_spool::DRAIN_TIME.as_secs();
    }
    let main = json!({
        "name": MAIN_CONTAINER,
        "image": spec.image.as_ref().unwrap_or(helper_image),
        "command": Vec::from_iter(argv.iter().map(|text| escape_variable_expansion(text))),
        // On the host's network this keeps two that want one port apart.
        "ports": own_port.map(|port| [json!({"containerPort": port})]),
        "env": main_env(&plan.owner, replica, entrance.as_ref()).chain(parts.env).collect::<Vec<_>>(),
        "envFrom": parts.env_from,
        "workingDir": entrance.as_ref().map_or(&spec.working_dir, |entrance| &entrance.runtime_working_dir),
        "resources": main_resources(plan, &replica.requirements, site.settings),
        "volumeMounts": parts.mounts,
        "securityContext": main_security_context(plan),
    });
    let mut node_selector = placement.node_selector.clone();
    // A parameter server need not take room on a node with GPUs.
    let gpu_type = non_empty(&plan.gpu_type).filter(|_| need.gpus > 0 || plan.spec.requested().gpus == 0);
    node_selector.extend(gpu_type.map(|gpu_type| (site.settings.gpu_type_label.clone(), gpu_type.to_owned())));
    let (vc, settings) = (plan.vc.message(), plan.vc.message().pod.clone().unwrap_or_default());

    let mut gates = [
        entrance.as_ref().and_then(|entrance| entrance.code_gate.clone()),
        startup_gates::peer_gate_container(plan, site.settings),
    ];
    // In a job folder the first replica unpacks the code for all, once it has passed both.
    if rank > 0 && plan.inputs.home.is_some() {
        gates.reverse();
    }
    let preparations =
        entrance.iter().flat_map(|entrance| entrance.init_containers.clone()).chain(gates.into_iter().flatten());
    let mut pod = json!({
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": pod_metadata(plan, &handle, &settings, entrance.as_ref(), site),
        "spec": {
            "restartPolicy": "Never",
            "hostname": has_peers.then(|| replica.name()),
            "subdomain": has_peers.then(|| peer_service::peer_service_name(plan.attempt)),
            "serviceAccountName": non_empty(&settings.service_account),
            "automountServiceAccountToken": settings.service_account.is_empty().then_some(false),
            "runtimeClassName": non_empty(&settings.runtime_class),
            "hostNetwork": uses_host_network(plan).then_some(true),
            "dnsPolicy": uses_host_network(plan).then_some("ClusterFirstWithHostNet"),
            "imagePullSecrets": vc.image_pull_secrets.iter().map(|name| json!({"name": name})).collect::<Vec<_>>(),
            "enableServiceLinks": false,
            "shareProcessNamespace": shares_processes,
            "terminationGracePeriodSeconds": pod_grace_seconds,
            "nodeSelector": node_selector,
            "affinity": pod_affinity(plan, placement, rank),
            "tolerations": pod_tolerations(plan, &replica.requirements, site.settings),
            "volumes": parts.volumes,
            "initContainers": Vec::from_iter(checker.into_iter().chain(first_copies).chain(preparations)),
            "containers": Vec::from_iter(sidecar.into_iter().chain([main]).chain(linker).chain(copiers)),
        },
    });
    pod["metadata"]["annotations"][log_spool::SPOOL_ANNOTATION] = json!(has_spool.then_some("true"));
    if settings.restricted {
        pod_security::apply_restricted_level(&mut pod, &plan.owner);
    }
    drop_nulls(&mut pod);
    pod
}

/// A container that runs `script` in the helper image, and reserves nothing.
pub fn helper_container(
    name: &str,
    image: &str,
    script: &str,
    arguments: &[&str],
    mounts: Value,
    security: Option<Value>,
) -> Value {
    let command: Vec<_> =
        ["sh", "-c", script, "sh"].iter().chain(arguments).map(|text| escape_variable_expansion(text)).collect();
    json!({
        "name": name,
        "image": image,
        "command": command,
        "env": [{"name": "NVIDIA_VISIBLE_DEVICES", "value": "void"}],
        "volumeMounts": mounts,
        "securityContext": security,
        "resources": {"requests": {"cpu": "0", "memory": "0"}, "limits": {"cpu": "500m", "memory": "128Mi"}},
        "terminationMessagePolicy": "FallbackToLogsOnError",
    })
}

fn non_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}

fn pod_metadata(
    plan: &AttemptPlan,
    handle: &ReplicaHandle,
    settings: &PodSettings,
    entrance: Option<&Entrypoint>,
    site: &PodContext,
) -> Value {
    let personal = plan.inputs.secrets.values().filter_map(SecretSource::personal_name).collect::<BTreeSet<_>>();
    let mut annotations = BTreeMap::from(AUTOSCALER_ANNOTATIONS);
    annotations.extend(settings.annotations.iter().map(|(key, value)| (key.as_str(), value.as_str())));
    let mut annotations = json!(annotations);
    annotations["marshalyard.io/name"] = json!(plan.spec.message().name);
    annotations[WORKING_DIR_ANNOTATION] = json!(entrance.and_then(|entrance| entrance.entrypoint_working_dir.as_ref()));
    annotations[OWNER_ANNOTATION] = json!(plan.owner.name);
    annotations[SECRETS_ANNOTATION] = json!(non_empty(&Vec::from_iter(personal).join(",")));
    annotations["kubectl.kubernetes.io/default-container"] = json!(MAIN_CONTAINER);
    json!({
        "name": handle.object_name(),
        "namespace": site.namespace,
        "labels": {
            "app.kubernetes.io/managed-by": "marshalyard",
            INSTALLATION_LABEL: site.installation,
            KIND_LABEL: plan.kind.as_str(),
            "marshalyard.io/virtual-cluster": plan.vc.name(),
            TASK_LABEL: plan.attempt.task.to_string(),
            ATTEMPT_LABEL: plan.attempt.number.to_string(),
            "marshalyard.io/replica": handle.replica,
        },
        "annotations": annotations,
        "finalizers": [FINALIZER],
    })
}

fn main_command(replica: &ReplicaPlan, flags: Vec<String>, entrance: Option<&Entrypoint>) -> Vec<String> {
    let command = match &replica.program {
        ReplicaProgram::Command(command) => [command.clone(), flags].concat(),
        ReplicaProgram::SleepUntilStopped => [BUSYBOX_PATH, "sleep", &i32::MAX.to_string()].map(str::to_owned).into(),
        ReplicaProgram::Script(script) => script.command(SCRIPT_FILE),
    };
    match entrance {
        Some(entrance) => entrance.wrap_command(command, &replica.env),
        None => command,
    }
}

fn main_env<'a>(
    owner: &'a User,
    replica: &'a ReplicaPlan,
    entrance: Option<&Entrypoint>,
) -> impl Iterator<Item = Value> + use<'a> {
    let mut env = BTreeMap::from_iter(entrance.and_then(|entrance| entrance.home_override).map(|home| ("HOME", home)));
    // The image knows no name for a uid of ours either, and without these PyTorch fails to make an optimizer.
    let has_uid = owner.uid.is_some_and(|uid| uid != 0);
    env.extend(["USER", "LOGNAME"].into_iter().filter(|_| has_uid).map(|name| (name, owner.home.as_str())));
    env.extend(replica.env.iter().map(|(name, value)| (name.as_str(), value.as_str())));
    env.into_iter().map(|(name, value)| json!({"name": name, "value": escape_variable_expansion(value)}))
}

/// A uid means little if a program of the user's own image can become root.
pub fn user_security_context(owner: &User) -> Option<Value> {
    let (uid, gid) = (owner.uid, owner.gid.or(owner.uid)?);
    Some(json!({"runAsUser": uid, "runAsGroup": gid, "allowPrivilegeEscalation": uid.map(|_| false)}))
}

/// Kubernetes expands `$(NAME)` in commands and env values, and turns `$$` into `$`.
pub fn escape_variable_expansion(text: &str) -> String {
    text.replace('$', "$$")
}

/// The replica's own, and the node that it must go to. One that is not pinned is told what the scheduler heeded.
fn pod_affinity(plan: &AttemptPlan, placement: &PlacementSpec, rank: usize) -> Option<Value> {
    let named = |operator, node: &str| json!({"key": "metadata.name", "operator": operator, "values": [node]});
    let (NodeHints { log_folder_node: node, requires_log_folder_node: must, avoided_node: avoid }, mut affinity) =
        (&plan.node_steering, placement.affinity.as_ref().map(to_kubernetes_json));
    let mut required = non_empty(&plan.replicas[rank].node).filter(|_| plan.is_pinned);
    if required.is_none() {
        let there = non_empty(node).filter(|_| rank == 0);
        let wanted = there.filter(|_| !must).map(|node| named("In", node));
        for wish in wanted.into_iter().chain(non_empty(avoid).map(|node| named("NotIn", node))) {
            let wishes = &mut affinity.get_or_insert_default()["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"];
            append_to_json_array(
                wishes,
                json!({"weight": MAX_PREFERENCE_WEIGHT, "preference": {"matchFields": [wish]}}),
            );
        }
        required = there.filter(|_| *must);
    }
    let Some(node) = required else { return affinity };
    let mut affinity = affinity.unwrap_or_default();
    let terms = &mut affinity["nodeAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"]["nodeSelectorTerms"];
    if terms.is_null() {
        *terms = json!([{}]);
    }
    terms
        .as_array_mut()
        .into_iter()
        .flatten()
        .for_each(|term| append_to_json_array(&mut term["matchFields"], named("In", node)));
    Some(affinity)
}

fn append_to_json_array(list: &mut Value, item: Value) {
    *list = list.as_array().into_iter().flatten().cloned().chain([item]).collect();
}

/// The JSON of our placement messages is that of Kubernetes' own.
fn to_kubernetes_json(message: &impl prost::Name) -> Value {
    to_json(message, &SerializeOptions::new().stringify_64_bit_integers(false))
        .expect("placement has only plain fields")
}

/// CPU has no limit unless the spec gives one, so that a job may use cores that nobody else wants.
fn main_resources(
    plan: &AttemptPlan,
    ReplicaRequirements { placement, requested: need }: &ReplicaRequirements,
    settings: &KubernetesSettings,
) -> Value {
    let wanted = [("memory", need.memory_bytes), (settings.gpu_resource.as_str(), need.gpus)];
    let mut limits: BTreeMap<_, _> =
        wanted.into_iter().filter(|(_, count)| *count > 0).map(|(name, count)| (name, count.to_string())).collect();
    let mut requests = limits.clone();
    let cpu_limit = placement.resources.cpu_limit.as_deref().and_then(|limit| quantity::parse_cpu_millis(limit).ok());
    limits.extend(cpu_limit.map(|limit| ("cpu", format!("{limit}m"))));
    // Without a request, Kubernetes would reserve the whole limit.
    requests.extend((need.cpu_millis > 0 || cpu_limit.is_some()).then(|| ("cpu", format!("{}m", need.cpu_millis))));
    if let Some(most) = plan.vc.maximums.memory_bytes.filter(|_| need.memory_bytes == 0) {
        requests.insert("memory", "0".into());
        limits.insert("memory", most.to_string());
    }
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
