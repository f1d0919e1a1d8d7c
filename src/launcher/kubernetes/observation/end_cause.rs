//! Works out from a pod's status why its replica ended, and describes the cause for the task's owner.
//!
//! Each message continues a sentence that starts with the replica's name, as in "Replica main-0 was evicted".

use k8s_openapi::api::core::v1::{ContainerStateTerminated, Pod};

use super::pod_status::{
    blocking_init_container_state, find_condition, is_deleted, main_termination, node_name, pod_failure,
    sidecar_termination, str_or_empty, was_started_before_sidecar,
};
use crate::{
    domain::lifecycle::Cause,
    launcher::kubernetes::pod::{
        entrypoint::{FOLDER_ERROR_PREFIX, PROGRAM_ERROR_PREFIX, SETUP_FAILED_MESSAGE},
        spool_sidecar,
        startup_gates::PEER_ERROR_PREFIX,
    },
    proto::Reason,
};

/// Returns the replica's end cause if the sidecar that keeps the program's output has failed, unless the program has
/// succeeded anyway. Without that sidecar the program's output has no reader, so the program fails too, through no
/// fault of its own.
pub(super) fn sidecar_failure_cause(pod: &Pod) -> Option<Cause> {
    let exit = sidecar_termination(pod).filter(|exit| exit.exit_code != 0 && !is_lost_by_node(exit))?;
    let has_succeeded = main_termination(pod).is_some_and(|exit| exit.exit_code == 0);
    let why = format!("{} {}", str_or_empty(&exit.reason), str_or_empty(&exit.message));
    match str_or_empty(&exit.reason) {
        _ if has_succeeded => None,
        "StartError" | "ContainerCannotRun" => Some(Cause::new(
            Reason::CommandNotStarted,
            format!("could not be prepared; `kubernetes.helper_image` must be a static busybox: {why}"),
        )),
        _ => Some(Cause::new(Reason::ReplicaLost, format!("lost the container that keeps its log: {why}"))),
    }
}

/// The cause for a container whose image's entrypoint exited without running the spec's `args`.
pub(super) fn skipped_args_cause(exit: &ContainerStateTerminated) -> Cause {
    let output = match str_or_empty(&exit.message).trim() {
        "" => String::new(),
        output => format!(" The entrypoint printed: {output}"),
    };
    let message = format!(
        "could not run: its image's entrypoint exited with code {} without running `args`. Use `command` unless the \
         entrypoint ends by running its arguments.{output}",
        exit.exit_code
    );
    Cause::new(Reason::CommandNotStarted, message)
}

/// Whether the container was gone when its node came back, as after a power cut.
fn is_lost_by_node(exit: &ContainerStateTerminated) -> bool {
    str_or_empty(&exit.reason) == "Unknown"
}

/// Whether the pod was asked to leave: by a drain, to make room for a pod of higher priority, or by a node that is
/// shutting down gracefully.
pub(super) fn is_announced_disruption(pod: &Pod) -> bool {
    let disruption = find_condition(pod, "DisruptionTarget", "True").map(|condition| str_or_empty(&condition.reason));
    matches!(disruption, Some("EvictionByEvictionAPI" | "PreemptionByScheduler"))
        || matches!(pod_failure(pod), Some(("Terminated" | "NodeShutdown" | "Preempting", _)))
}

/// Whether the kubelet evicted the pod for exceeding its own storage limit, and not because the node ran out of disk.
fn is_about_own_storage_limit(message: &str) -> bool {
    const MESSAGE_FRAGMENTS: [&str; 3] = [
        "Pod ephemeral local storage usage exceeds",
        "exceeded its local ephemeral storage limit",
        "Usage of EmptyDir volume",
    ];
    MESSAGE_FRAGMENTS.iter().any(|fragment| message.contains(fragment))
}

/// Returns the program's exit code and why the container ended. The code is `None` where Kubernetes has filled in a
/// code that did not come from the program.
pub(super) fn exit_code_and_cause(exit: &ContainerStateTerminated) -> (Option<i32>, Cause) {
    let code = exit.exit_code;
    let message = str_or_empty(&exit.message);

    // The entrypoint script, which runs before the program, reports its own failures in the termination message.
    if code != 0 {
        if let Some(why) = message.strip_prefix(FOLDER_ERROR_PREFIX) {
            return (None, Cause::new(Reason::VolumeProblem, format!("cannot set up its folders: {why}")));
        }
        if let Some(why) = message.strip_prefix(PROGRAM_ERROR_PREFIX) {
            return (None, Cause::new(Reason::CommandNotStarted, format!("could not run: {why}")));
        }
    }

    match str_or_empty(&exit.reason) {
        _ if was_started_before_sidecar(exit) => {
            (None, Cause::new(Reason::ReplicaLost, "was started before its node had the helper image"))
        }
        "StartError" | "ContainerCannotRun" => {
            (None, Cause::new(Reason::CommandNotStarted, format!("could not run: {message}")))
        }
        "Unknown" => {
            (None, Cause::new(Reason::NodeLost, format!("was lost by its node, which has restarted. {message}")))
        }
        "ContainerStatusUnknown" => (
            None,
            Cause::new(Reason::ReplicaLost, format!("was lost by its node, which may have restarted. {message}")),
        ),
        "OOMKilled" if code != 0 => (
            Some(code),
            Cause::new(Reason::OutOfMemory, "was killed for using too much memory; raise resources.memory"),
        ),
        _ if code != 0 && message == SETUP_FAILED_MESSAGE => (Some(code), Cause::from_setup_exit_code(code)),
        _ => (Some(code), Cause::from_exit_code(code)),
    }
}

/// Why a pod was stopped before its program ended, judged from the most specific evidence in its status.
pub(super) fn interruption_cause(pod: &Pod) -> Cause {
    let disruption = find_condition(pod, "DisruptionTarget", "True")
        .map(|condition| (str_or_empty(&condition.reason), str_or_empty(&condition.message)));
    let node = node_name(pod);

    match pod_failure(pod).or(disruption) {
        Some(("NodeLost" | "Terminated" | "NodeShutdown" | "DeletionByPodGC" | "DeletionByTaintManager", message)) => {
            Cause::new(Reason::NodeLost, format!("lost its node {node}: {message}"))
        }
        Some(("Evicted", message)) if is_about_own_storage_limit(message) => Cause::new(
            Reason::StorageLimitExceeded,
            format!(
                "exceeded its limit on local storage; write large files to a mounted storage. The node says: {message}"
            ),
        ),
        // If the pod has not failed, the reason comes from its `DisruptionTarget` condition, which means an eviction.
        Some((reason, message)) if matches!(reason, "Evicted" | "Preempting") || pod_failure(pod).is_none() => {
            Cause::new(Reason::Evicted, format!("was evicted: {message}"))
        }
        Some((reason, message)) => {
            Cause::new(Reason::RejectedByNode, format!("was rejected by node {node} ({reason}): {message}"))
        }
        None if main_termination(pod).is_some_and(is_lost_by_node) => {
            Cause::new(Reason::NodeLost, format!("lost its node {node}, which has restarted"))
        }
        None if is_deleted(pod) => Cause::new(Reason::ReplicaLost, "was lost: someone deleted its pod"),
        None if main_termination(pod)
            .is_some_and(|exit| str_or_empty(&exit.message) == spool_sidecar::STOPPED_MESSAGE) =>
        {
            Cause::new(Reason::ReplicaLost, "was told to stop by its node, and the cluster does not say why")
        }
        None => match blocking_init_container_state(pod).and_then(|state| state.terminated.as_ref()) {
            Some(exit) if str_or_empty(&exit.message).starts_with(FOLDER_ERROR_PREFIX) => exit_code_and_cause(exit).1,
            Some(exit) if let Some(name) = str_or_empty(&exit.message).strip_prefix(PEER_ERROR_PREFIX) => {
                Cause::new(Reason::PeerUnreachable, format!("timed out waiting for the name {name} to resolve"))
            }
            // `Unknown` and `ContainerStatusUnknown` mean that the node lost the init container, not that it failed.
            Some(exit) if !str_or_empty(&exit.reason).ends_with("Unknown") => {
                let why = format!("could not be prepared: an init container failed. {}", str_or_empty(&exit.message));
                Cause::new(Reason::CommandNotStarted, why)
            }
            _ => Cause::new(Reason::ReplicaLost, "was lost: its pod ended, and the cluster does not say why"),
        },
    }
}
