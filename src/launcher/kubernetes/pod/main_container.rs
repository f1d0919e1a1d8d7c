//! Builds the container `main`, which runs the task's program in the task's own image.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::core::v1::{Capabilities, Container, ContainerPort, EnvVar, ResourceRequirements, SecurityContext},
    apimachinery::pkg::api::resource::Quantity,
};

use super::{
    MAIN_CONTAINER,
    entrypoint::{Entrypoint, SCRIPT_FILE, TOOLS_DIR},
    escape_variable_expansion, gpu_type_attachments, has_log_spool, http_port, listens_only_on_loopback,
    peer_addresses,
    pod_security::user_security_context,
    script::minify_script,
    spool_sidecar,
    volumes::{PodVolumesAndEnv, env_var},
};
use crate::{
    domain::{
        base::{path::BUSYBOX_PATH, quantity},
        spec::{extended_resources::HUGE_PAGES_PREFIX, replicas::ReplicaRequirements},
    },
    launcher::kubernetes::KubernetesSettings,
    plan::{AttemptPlan, ReplicaPlan, ReplicaProgram},
    proto::{TaskKind, User},
};

/// Builds the main container of the replica at index `rank` in the plan.
pub fn build_main_container(
    plan: &AttemptPlan,
    rank: usize,
    entrypoint: Option<&Entrypoint>,
    volumes_and_env: &PodVolumesAndEnv,
    settings: &KubernetesSettings,
) -> Container {
    let spec = plan.spec.message();
    let replica = &plan.replicas[rank];
    let command = command_line(plan, rank, entrypoint);
    let command = Some(command.iter().map(|argument| escape_variable_expansion(argument)).collect());
    // Without a `command`, the image's own entrypoint gets the whole command line as its arguments.
    let (command, args) = if spec.args.is_empty() { (command, None) } else { (None, command) };
    let working_dir = entrypoint.map_or(&spec.working_dir, |entrypoint| &entrypoint.runtime_working_dir);

    let attached_variables = gpu_type_attachments(plan, rank, settings).into_iter().flat_map(|attached| &attached.env);
    let mut env = plain_variables(&plan.owner, replica, entrypoint, attached_variables);
    env.extend_from_slice(&volumes_and_env.env);

    // On the host's network, a declared port keeps two pods that need the same port on different nodes.
    let port = listening_port(plan, rank)
        .map(|port| ContainerPort { container_port: port.into(), ..ContainerPort::default() });

    Container {
        name: MAIN_CONTAINER.into(),
        image: Some(spec.image.as_ref().unwrap_or(&settings.helper_image).clone()),
        // If the image's entrypoint fails, nothing else keeps its output.
        termination_message_policy: args.is_some().then(|| "FallbackToLogsOnError".into()),
        command,
        args,
        ports: port.map(|port| vec![port]),
        env: Some(env),
        env_from: Some(volumes_and_env.env_from.clone()),
        working_dir: working_dir.clone(),
        resources: Some(resources(plan, &replica.requirements, settings)),
        volume_mounts: Some(volumes_and_env.mounts.clone()),
        security_context: security_context(plan),
        ..Container::default()
    }
}

/// The port on which the replica serves HTTP or listens for the attempt's other replicas, if it does either.
fn listening_port(plan: &AttemptPlan, rank: usize) -> Option<u16> {
    if plan.kind.http_program().is_some() {
        Some(http_port(plan))
    } else {
        plan.needs_peer_addresses().then(|| peer_addresses::peer_port(plan, rank))
    }
}

/// The container's command line. The program's command is wrapped in the entrypoint, which prepares the task's folders,
/// and then in the supervisor, which passes the output to the log sidecar. A pod may lack either wrapper.
fn command_line(plan: &AttemptPlan, rank: usize, entrypoint: Option<&Entrypoint>) -> Vec<String> {
    let replica = &plan.replicas[rank];
    let mut command = match &replica.program {
        ReplicaProgram::Command(command) => {
            let flags = plan.listening_flags(listens_only_on_loopback(plan), http_port(plan));
            [command.clone(), flags].concat()
        }
        ReplicaProgram::SleepUntilStopped => [BUSYBOX_PATH, "sleep", &i32::MAX.to_string()].map(str::to_owned).into(),
        ReplicaProgram::Script(script) => script.command(SCRIPT_FILE),
    };

    if let Some(script) = plan.launch_script(rank) {
        command = script.wrap_command(BUSYBOX_PATH, TOOLS_DIR, minify_script, command);
    }
    if let Some(entrypoint) = entrypoint {
        command = entrypoint.wrap_command(command, &replica.env);
    }
    if has_log_spool(plan) {
        command = spool_sidecar::supervised_command(command, &replica.program, plan);
    }
    command
}

/// The replica's variables, plus defaults for `HOME`, `USER` and `LOGNAME` where the image's values would be wrong, and
/// the `attached_variables` that come with the replica's type of GPU.
fn plain_variables<'a>(
    owner: &'a User,
    replica: &'a ReplicaPlan,
    entrypoint: Option<&Entrypoint>,
    attached_variables: impl Iterator<Item = (&'a String, &'a String)>,
) -> Vec<EnvVar> {
    let mut variables = BTreeMap::from_iter(attached_variables.map(|(name, value)| (name.as_str(), value.as_str())));
    if let Some(home) = entrypoint.and_then(|entrypoint| entrypoint.home_override) {
        variables.insert("HOME", home);
    }
    // The image has no user name for the owner's uid, and without a name PyTorch fails to create an optimizer.
    if owner.uid.is_some_and(|uid| uid != 0) {
        variables.insert("USER", &owner.home);
        variables.insert("LOGNAME", &owner.home);
    }
    variables.extend(replica.env.iter().map(|(name, value)| (name.as_str(), value.as_str())));

    variables.into_iter().map(|(name, value)| env_var(name, escape_variable_expansion(value))).collect()
}

/// The container's requests and limits. CPU has no limit unless the spec gives one, so that a job may use idle cores.
fn resources(
    plan: &AttemptPlan,
    requirements: &ReplicaRequirements,
    settings: &KubernetesSettings,
) -> ResourceRequirements {
    let requested = requirements.requested;
    let mut limits = BTreeMap::new();
    let extended =
        settings.all_gpu_types().extended_for_replica(&plan.gpu_type, requested.gpus, &requirements.extended);
    for (resource, amount) in extended.iter().chain([("memory", requested.memory_bytes)]) {
        if amount > 0 {
            limits.insert(resource.to_owned(), Quantity(amount.to_string()));
        }
    }
    let mut requests = limits.clone();

    let cpu_limit = requirements.placement.resources.cpu_limit.as_deref();
    let cpu_limit_millis = cpu_limit.and_then(|limit| quantity::parse_cpu_millis(limit).ok());
    if let Some(millis) = cpu_limit_millis {
        limits.insert("cpu".into(), Quantity(format!("{millis}m")));
    }
    // A limit needs a request even if that is 0, or Kubernetes would reserve the whole limit. Kubernetes also refuses
    // huge pages to a container that names neither CPU nor memory.
    let has_huge_pages = extended.iter().any(|(name, _)| name.starts_with(HUGE_PAGES_PREFIX));
    if requested.cpu_millis > 0 || cpu_limit_millis.is_some() || has_huge_pages {
        requests.insert("cpu".into(), Quantity(format!("{}m", requested.cpu_millis)));
    }

    // The virtual cluster's maximum also holds for a replica that asks for no memory.
    if requested.memory_bytes == 0
        && let Some(max_bytes) = plan.vc.maximums.memory_bytes
    {
        requests.insert("memory".into(), Quantity("0".into()));
        limits.insert("memory".into(), Quantity(max_bytes.to_string()));
    }

    ResourceRequirements { requests: Some(requests), limits: Some(limits), ..ResourceRequirements::default() }
}

/// The security context that sets the user that the program runs as, and its capabilities.
///
/// If the task's owner has no uid, the owner's home folder belongs to root. So an interactive task that mounts that
/// home runs as root, whatever its image says.
fn security_context(plan: &AttemptPlan) -> Option<SecurityContext> {
    let mut security = user_security_context(&plan.owner);
    if plan.kind != TaskKind::Job && plan.owner.uid.is_none() && plan.inputs.home.is_some() {
        security.get_or_insert_default().run_as_user = Some(0);
    }
    if plan.vc.message().pod.as_ref().is_some_and(|pod| pod.ipc_lock) {
        let capabilities = Capabilities { add: Some(vec!["IPC_LOCK".into()]), drop: None };
        security.get_or_insert_default().capabilities = Some(capabilities);
    }
    security
}
