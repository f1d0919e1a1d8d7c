//! Answers simple questions about a pod from its status, such as whether its program runs or has ended.

use k8s_openapi::api::core::v1::{ContainerState, ContainerStateTerminated, Pod, PodCondition};

use crate::{
    domain::base::path::BUSYBOX_PATH,
    launcher::kubernetes::pod::{MAIN_CONTAINER, spool_sidecar},
};

pub(super) fn str_or_empty(field: &Option<String>) -> &str {
    field.as_deref().unwrap_or_default()
}

pub(super) fn container_state<'a>(pod: &'a Pod, name: &str) -> Option<&'a ContainerState> {
    let statuses = pod.status.as_ref()?.container_statuses.as_ref()?;
    statuses.iter().find(|status| status.name == name)?.state.as_ref()
}

pub(super) fn main_container_state(pod: &Pod) -> Option<&ContainerState> {
    container_state(pod, MAIN_CONTAINER)
}

/// How the sidecar that keeps the pod's output ended, or `None` if it has not ended.
pub(super) fn sidecar_termination(pod: &Pod) -> Option<&ContainerStateTerminated> {
    container_state(pod, spool_sidecar::SIDECAR_CONTAINER)?.terminated.as_ref()
}

/// Whether the sidecar that keeps the pod's output no longer runs.
pub fn has_spool_ended(pod: &Pod) -> bool {
    sidecar_termination(pod).is_some() || is_terminal(pod)
}

/// Whether the program runs, as far as the pod's status knows.
pub fn is_running(pod: &Pod) -> bool {
    main_container_state(pod).is_some_and(|state| state.running.is_some())
}

/// The state of the first init container that is waiting or has failed.
pub(super) fn blocking_init_container_state(pod: &Pod) -> Option<&ContainerState> {
    let mut states =
        pod.status.as_ref()?.init_container_statuses.iter().flatten().filter_map(|status| status.state.as_ref());
    states.find(|state| state.running.is_none() && state.terminated.as_ref().is_none_or(|exit| exit.exit_code != 0))
}

/// Whether the kubelet went on to the program's container although the sidecar had not started, as it does when the
/// helper image cannot be pulled. The busybox that the sidecar provides is then missing.
pub(super) fn was_started_before_sidecar(exit: &ContainerStateTerminated) -> bool {
    // runc and crun word this error differently, but both give the path and the operating system's message.
    let message = str_or_empty(&exit.message).to_lowercase();
    str_or_empty(&exit.reason) == "StartError" && message.contains(BUSYBOX_PATH) && message.contains("no such file")
}

/// How the program's container ended, or `None` if it has not ended. A container that failed because it was started
/// before the sidecar counts as ended only once the sidecar no longer waits. Until then, the task shows the sidecar's
/// problem.
pub(super) fn main_termination(pod: &Pod) -> Option<&ContainerStateTerminated> {
    let is_sidecar_waiting =
        container_state(pod, spool_sidecar::SIDECAR_CONTAINER).is_some_and(|state| state.waiting.is_some());
    main_container_state(pod)?
        .terminated
        .as_ref()
        .filter(|exit| !(is_sidecar_waiting && was_started_before_sidecar(exit)))
}

/// How the container ended, if it has kept its image's entrypoint and that entrypoint exited without running its
/// arguments. The supervisor is among those arguments, and always leaves a termination message unless it gets SIGKILL.
pub fn exit_without_running_args(pod: &Pod) -> Option<&ContainerStateTerminated> {
    let main = pod.spec.as_ref()?.containers.iter().find(|container| container.name == MAIN_CONTAINER)?;
    main_termination(pod).filter(|exit| {
        main.args.is_some()
            && matches!(str_or_empty(&exit.reason), "Completed" | "Error")
            && exit.exit_code != 137
            && !str_or_empty(&exit.message).starts_with("yard-")
    })
}

pub(super) fn find_condition<'a>(pod: &'a Pod, kind: &str, status: &str) -> Option<&'a PodCondition> {
    let conditions = pod.status.as_ref()?.conditions.as_ref()?;
    conditions.iter().find(|condition| condition.type_ == kind && condition.status == status)
}

/// The name of the pod's node, or `""` if the pod is not scheduled yet.
pub(super) fn node_name(pod: &Pod) -> &str {
    pod.spec.as_ref().map_or("", |spec| str_or_empty(&spec.node_name))
}

/// Why the cluster itself ended the pod, as a reason and a message.
pub(super) fn pod_failure(pod: &Pod) -> Option<(&str, &str)> {
    let status = pod.status.as_ref().filter(|status| str_or_empty(&status.phase) == "Failed")?;
    Some((status.reason.as_deref()?, str_or_empty(&status.message)))
}

/// Whether someone has asked to delete the pod. The pod may still be running.
pub fn is_deleted(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

/// Whether none of the pod's containers runs any more, so that its node counts the pod's resources as free.
fn is_terminal(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(|status| matches!(str_or_empty(&status.phase), "Succeeded" | "Failed"))
}

/// Whether the program has exited, or will never start.
pub fn has_ended(pod: &Pod) -> bool {
    main_termination(pod).is_some() || is_terminal(pod) || (is_deleted(pod) && node_name(pod).is_empty())
}

/// Whether the pod has reached the point at which the answer of `was_interrupted` is final.
pub fn has_ended_or_is_deleted(pod: &Pod) -> bool {
    has_ended(pod) || is_deleted(pod)
}

/// Whether the pod was told to stop before its program ended, in which case even exit code 0 is no success.
///
/// Returns `None` if the pod has both ended and been deleted, and its status does not show which came first.
pub fn was_interrupted(pod: &Pod) -> Option<bool> {
    let Some(exit) = main_termination(pod) else { return Some(has_ended_or_is_deleted(pod)) };

    // The termination message of the supervisor, the script that runs the program in its container, is the best
    // evidence: the message stays in the pod's status, and needs no comparison of times.
    match str_or_empty(&exit.message) {
        spool_sidecar::FINISHED_MESSAGE if exit.exit_code == 0 => return Some(false),
        spool_sidecar::STOPPED_MESSAGE => return Some(true),
        _ => {}
    }

    let was_disrupted_first = find_condition(pod, "DisruptionTarget", "True")
        .is_some_and(|disruption| exit.finished_at.is_none() || disruption.last_transition_time <= exit.finished_at);
    if was_disrupted_first || pod_failure(pod).is_some() {
        Some(true)
    } else if str_or_empty(&exit.message) == spool_sidecar::FINISHED_MESSAGE {
        Some(false)
    } else if is_deleted(pod) {
        // These are the exit codes of SIGKILL and SIGTERM.
        (matches!(exit.exit_code, 137 | 143) && str_or_empty(&exit.reason) != "OOMKilled").then_some(true)
    } else {
        Some(false)
    }
}
