//! Builds the pod of one replica from its attempt's plan. Nothing here calls the Kubernetes API.
//!
//! The task's program runs in the container `main`, whose image needs nothing from Marshalyard. Helper containers,
//! which run shell scripts in a stock busybox image, do everything else. A pod has only the helpers that it needs:
//!
//! | Container | Kind | Job | Module |
//! |---|---|---|---|
//! | `check` | init | Checks that the folders to be read exist | `folder_check` |
//! | `copy-N-once` | init | Copies a TensorBoard's event files out of a home | `event_file_copier` |
//! | `prepare` | init | Installs busybox, and `chown`s a new home folder to its user | `entrypoint` |
//! | `pull` | init | Pulls the task's image before the pod waits for code | `entrypoint` |
//! | `input-N` | init | Copies the folders of another user's jobs, which are the task's inputs | `entrypoint` |
//! | `await-code`, `await-peers` | init | Wait for uploaded code and for the peers' DNS names | `startup_gates` |
//! | `log-spool` | ordinary | Installs busybox, and keeps the program's output | `spool_sidecar` |
//! | `main` | ordinary | Runs the program, inside the supervisor and entrypoint scripts | `main_container` |
//! | `link` | ordinary | Makes the symlinks `/job` and `/work` in `main` | `entrypoint` |
//! | `copy-N-always` | ordinary | Keeps the copied event files current | `event_file_copier` |
//!
//! For example, the pod of `yard run -- python train.py` has only `log-spool` and `main`.

pub(crate) mod entrypoint;
mod event_file_copier;
mod folder_check;
mod helper_container;
mod main_container;
mod metadata;
mod patch;
pub(crate) mod peer_addresses;
mod placement;
mod pod_security;
pub(crate) mod script;
pub(crate) mod spool_sidecar;
pub(crate) mod startup_gates;
pub(crate) mod volumes;

use k8s_openapi::api::core::v1::{Container, LocalObjectReference, Pod, PodSpec};

use super::KubernetesSettings;
use crate::{
    domain::cluster::gpu_types::GpuTypeSettings,
    launcher::ReplicaHandle,
    plan::{AttemptPlan, file_access_server},
    proto::TaskKind,
};
use entrypoint::Entrypoint;
pub use metadata::{
    ATTEMPT_LABEL, FINALIZER, INSTALLATION_LABEL, KIND_LABEL, OWNER_ANNOTATION, SECRETS_ANNOTATION, TASK_LABEL,
    WORKING_DIR_ANNOTATION,
};
pub use patch::{build_patched_pod, define_pod};
use pod_security::user_security_context;
use volumes::PodVolumesAndEnv;

/// The name of the container that runs the task's program.
pub const MAIN_CONTAINER: &str = "main";

/// What a pod depends on besides its attempt's plan.
pub struct PodContext<'a> {
    pub settings: &'a KubernetesSettings,
    pub namespace: &'a str,
    /// The value of the pod's [`INSTALLATION_LABEL`].
    pub installation: &'a str,
    /// The nodes with a condition that reports a fault. Kubernetes ignores such conditions when it chooses a node.
    pub unhealthy_nodes: Vec<String>,
}

/// Builds the pod of the replica at `rank`, which is its index among the plan's replicas. The virtual cluster's patch
/// is not added yet.
fn build_pod(plan: &AttemptPlan, rank: usize, context: &PodContext) -> Pod {
    let settings = context.settings;
    let helper_image = &settings.helper_image;
    let replica = &plan.replicas[rank];
    let handle =
        ReplicaHandle { attempt: plan.attempt, replica: replica.name(), namespace: context.namespace.to_owned() };

    // Each of these steps may add volumes, which are numbered in the order in which they are added.
    let mut volumes_and_env = PodVolumesAndEnv::for_plan(plan, &handle.object_name());
    volumes_and_env.mount_shared_memory(settings.shared_memory);
    let entrypoint = Entrypoint::for_plan(plan, helper_image, has_log_spool(plan), &mut volumes_and_env);
    let entrypoint = entrypoint.as_ref();
    let sidecar = entrypoint.filter(|_| has_log_spool(plan)).map(|entrypoint| {
        let tools_mount = entrypoint.tools_mount.clone();
        spool_sidecar::sidecar_container(plan, helper_image, settings.log_limit, tools_mount, &mut volumes_and_env)
    });
    let copiers = event_file_copier::copier_containers(&plan.inputs, helper_image, &mut volumes_and_env);
    let folder_check = folder_check::folder_check_container(
        &plan.inputs,
        helper_image,
        user_security_context(&plan.owner),
        &mut volumes_and_env,
    );

    let link_container = entrypoint.and_then(|entrypoint| entrypoint.link_container.clone());
    // The link container reaches `main` through `/proc`. A program that does not run under the supervisor script needs
    // a shared process namespace too: it would otherwise be process 1, which ignores SIGTERM unless it has a handler. A
    // pod with event file copiers never shares the namespace, because `main` could then read the copiers' mounts.
    let needs_shared_processes = link_container.is_some() || !has_log_spool(plan);
    let shares_processes = needs_shared_processes && copiers.containers.is_empty();

    let mut init_containers = Vec::from_iter(folder_check);
    init_containers.extend(copiers.init_containers);
    init_containers.extend(entrypoint.into_iter().flat_map(|entrypoint| entrypoint.init_containers.clone()));
    init_containers.extend(gate_containers(plan, rank, entrypoint, settings));

    let mut containers = Vec::from_iter(sidecar);
    containers.push(main_container::build_main_container(plan, rank, entrypoint, &volumes_and_env, settings));
    containers.extend(link_container);
    containers.extend(copiers.containers);

    let vc = plan.vc.message();
    let mut vc_settings = vc.pod.clone().unwrap_or_default();
    if let Some(attached) = gpu_type_attachments(plan, rank, settings) {
        vc_settings.annotations = attached.annotations.clone().into_iter().chain(vc_settings.annotations).collect();
    }
    let pull_secrets = vc.image_pull_secrets.iter().map(|name| LocalObjectReference { name: name.clone() });
    let has_peers = plan.replicas.len() > 1;
    let mut spec = PodSpec {
        restart_policy: Some("Never".into()),
        hostname: has_peers.then(|| replica.name()),
        subdomain: has_peers.then(|| peer_addresses::peer_service_name(plan.attempt)),
        service_account_name: non_empty(&vc_settings.service_account).map(str::to_owned),
        automount_service_account_token: vc_settings.service_account.is_empty().then_some(false),
        runtime_class_name: non_empty(&vc_settings.runtime_class).map(str::to_owned),
        priority_class_name: non_empty(&vc_settings.priority_class).map(str::to_owned),
        host_network: uses_host_network(plan).then_some(true),
        dns_policy: uses_host_network(plan).then(|| "ClusterFirstWithHostNet".into()),
        image_pull_secrets: Some(pull_secrets.collect()),
        enable_service_links: Some(false),
        share_process_namespace: Some(shares_processes),
        termination_grace_period_seconds: Some(pod_grace_seconds(plan) as i64),
        node_selector: Some(placement::node_selector(plan, &replica.requirements, settings)),
        affinity: placement::affinity(plan, rank, context),
        tolerations: Some(placement::tolerations(plan, &replica.requirements, settings)),
        volumes: Some(volumes_and_env.volumes),
        init_containers: Some(init_containers),
        containers,
        ..PodSpec::default()
    };
    if vc_settings.restricted {
        pod_security::apply_restricted_level(&mut spec, &plan.owner);
    }

    let metadata = metadata::pod_metadata(plan, &handle, &vc_settings, entrypoint, context.installation);
    Pod { metadata, spec: Some(spec), status: None }
}

/// The settings of the attempt's GPU type, if the replica at `rank` gets their variables and annotations.
fn gpu_type_attachments<'a>(
    plan: &AttemptPlan,
    rank: usize,
    settings: &'a KubernetesSettings,
) -> Option<&'a GpuTypeSettings> {
    let gpus = plan.replicas[rank].requirements.requested.gpus;
    settings.gpu_types.get(&plan.gpu_type).filter(|gpu_type| gpu_type.attaches_to(gpus))
}

/// The init containers that wait for the replica's code and for its peers, in the order in which they run.
fn gate_containers(
    plan: &AttemptPlan,
    rank: usize,
    entrypoint: Option<&Entrypoint>,
    settings: &KubernetesSettings,
) -> Vec<Container> {
    let mut gates = Vec::from_iter(entrypoint.and_then(|entrypoint| entrypoint.code_gate.clone()));
    gates.extend(startup_gates::peer_gate_container(plan, settings));

    // If the replicas share a job folder in the owner's home, replica 0 unpacks the code there for all replicas, and
    // only after both of its waits have ended. So the other replicas wait for the code last.
    if rank > 0 && plan.inputs.home.is_some() {
        gates.reverse();
    }
    gates
}

/// Whether the pod has the sidecar and the supervisor that keep a copy of its output, the log spool. A pod that the
/// server starts only to read a task's files has neither, since its output is not stored.
fn has_log_spool(plan: &AttemptPlan) -> bool {
    file_access_server(plan.attempt).is_none()
}

/// The task's grace period in whole seconds. It is at least 1, because with 0 Kubernetes would forget a deleted pod
/// without waiting for its containers to end.
fn program_grace_seconds(plan: &AttemptPlan) -> u64 {
    plan.spec.grace_period().as_millis().div_ceil(1000).max(1) as u64
}

/// The pod's grace period, which also leaves the server time to read the last output from the log spool.
fn pod_grace_seconds(plan: &AttemptPlan) -> u64 {
    let drain_seconds = if has_log_spool(plan) { spool_sidecar::DRAIN_TIME.as_secs() } else { 0 };
    program_grace_seconds(plan) + drain_seconds
}

/// Whether the program listens only on its pod's loopback address. TensorBoard does, because it has no login of its
/// own, unless its owner has exposed it.
fn listens_only_on_loopback(plan: &AttemptPlan) -> bool {
    let is_exposed = plan.spec.message().tensorboard.as_ref().is_some_and(|tensorboard| tensorboard.expose.is_some());
    plan.kind == TaskKind::Tensorboard && !is_exposed
}

/// Whether the attempt's pods are on the host's network, as their virtual cluster may ask. A pod that relies on its
/// loopback address for privacy never is, because other pods share the host's loopback.
pub fn uses_host_network(plan: &AttemptPlan) -> bool {
    !listens_only_on_loopback(plan) && plan.vc.message().pod.as_ref().is_some_and(|pod| pod.host_network)
}

/// The port on which Jupyter or TensorBoard listens, or 0 for any other kind of task.
pub fn http_port(plan: &AttemptPlan) -> u16 {
    let host_port = plan.candidate_host_ports().next().filter(|_| uses_host_network(plan));
    plan.kind.http_program().map_or(0, |program| host_port.unwrap_or(program.default_port))
}

/// Escapes `text` so that it reaches a container unchanged. In commands and in the values of variables, Kubernetes
/// expands `$(NAME)` and turns `$$` into `$`.
pub fn escape_variable_expansion(text: &str) -> String {
    text.replace('$', "$$")
}

fn non_empty(text: &str) -> Option<&str> {
    Some(text).filter(|text| !text.is_empty())
}
