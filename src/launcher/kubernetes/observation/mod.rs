//! Turns a pod's status and events into an observation of its replica.
//!
//! The replica's outcome comes from the main container, which runs the task's program. A sidecar that the cluster has
//! injected never counts. An exit code alone does not settle the outcome: a program that is evicted may catch SIGTERM
//! and exit with 0 although its work is not done. So `was_interrupted` first decides whether the pod was told to stop
//! before the program ended, and `end_cause` then finds the reason.

mod end_cause;
mod events;
mod pod_status;
#[cfg(test)]
mod tests;

use k8s_openapi::api::core::v1::{ContainerState, Pod};
use kube::ResourceExt;

use self::{
    end_cause::{
        exit_code_and_cause, interruption_cause, is_announced_disruption, sidecar_failure_cause, skipped_args_cause,
    },
    pod_status::{
        blocking_init_container_state, container_state, find_condition, main_container_state, main_termination,
        node_name, str_or_empty,
    },
};
pub use self::{
    events::PodEventSummary,
    pod_status::{
        exit_without_running_args, has_ended, has_ended_or_is_deleted, has_spool_ended, is_deleted, is_running,
        was_interrupted,
    },
};
use super::{
    api::{resource_policy::RESOURCE_CHANGE_ANNOTATION, scheduling_gate},
    pod::spool_sidecar,
};
use crate::{
    domain::{
        base::path::BUSYBOX_PATH,
        lifecycle::{Cause, ReplicaObservation},
    },
    proto::{Reason, ReplicaState},
};

/// Describes the replica that `pod` runs. `is_interrupted` says whether the pod was told to stop before its program
/// ended.
pub fn observe_pod(pod: &Pod, events: &PodEventSummary, is_interrupted: bool) -> ReplicaObservation {
    let mut observation = ReplicaObservation {
        node: node_name(pod).to_owned(),
        warnings: events.warnings.clone(),
        ..ReplicaObservation::default()
    };
    observation.warnings.extend(pod.annotations().get(RESOURCE_CHANGE_ANNOTATION).cloned());

    let running = main_container_state(pod).and_then(|state| state.running.as_ref());
    let started_at = match main_termination(pod) {
        Some(exit) => exit.started_at.as_ref(),
        None => running.and_then(|running| running.started_at.as_ref()),
    };
    // For a container that never started, Kubernetes reports the start of the Unix epoch.
    observation.start_time = started_at.map(|time| time.0).filter(|time| time.as_second() > 0);
    observation.end_cause = if is_interrupted { Some(interruption_cause(pod)) } else { sidecar_failure_cause(pod) };
    observation.is_announced_disruption = is_interrupted && is_announced_disruption(pod);

    if has_ended(pod) {
        observation.state = ReplicaState::Exited;
        if let Some(exit) = exit_without_running_args(pod) {
            observation.end_cause.get_or_insert(skipped_args_cause(exit));
        } else if let Some(exit) = main_termination(pod) {
            let (exit_code, cause) = exit_code_and_cause(exit);
            observation.exit_code = exit_code;
            observation.end_time = exit.finished_at.as_ref().map(|time| time.0);
            observation.end_cause.get_or_insert(cause);
        }
    } else if running.is_some() {
        observation.state = ReplicaState::Running;
    } else if observation.node.is_empty() {
        observation.state = ReplicaState::Created;
        observation.start_obstacle = scheduling_obstacle(pod);
    } else {
        observation.state = if events.has_started_pull { ReplicaState::Pulling } else { ReplicaState::Placed };
        add_waiting_cause(pod, events, &mut observation);
    }
    observation
}

/// Why Kubernetes' scheduler has not given `pod` a node, if it has said why.
fn scheduling_obstacle(pod: &Pod) -> Option<Cause> {
    let condition = find_condition(pod, "PodScheduled", "False")?;
    // The scheduling gate that the server itself puts on each new pod is no obstacle. The condition remains after that
    // gate is removed, until the scheduler has looked at the pod.
    if str_or_empty(&condition.reason) == "SchedulingGated" && !scheduling_gate::has_foreign_gate(pod) {
        return None;
    }

    let message = str_or_empty(&condition.message);
    if message.to_lowercase().contains("persistentvolume") || message.contains("volume node affinity") {
        let advice = "`yard doctor` shows an admin which storage lacks its claim. Kubernetes says";
        Some(Cause::new(Reason::VolumeProblem, format!("has a volume problem. {advice}: {message}")))
    } else {
        Some(Cause::new(Reason::Unschedulable, format!("has no node: {message}")))
    }
}

/// Records in `observation` why a pod that has a node has not started: as a start obstacle if the problem may pass, and
/// as the end cause if it will not.
fn add_waiting_cause(pod: &Pod, events: &PodEventSummary, observation: &mut ReplicaObservation) {
    // The program's container cannot start while the log sidecar, which is started first, has a problem.
    let has_problem = |state: &&ContainerState| state.waiting.as_ref().is_some_and(|waiting| waiting.message.is_some());
    let sidecar = container_state(pod, spool_sidecar::SIDECAR_CONTAINER).filter(has_problem);
    let waiting = blocking_init_container_state(pod)
        .or(sidecar)
        .or(main_container_state(pod))
        .and_then(|state| state.waiting.as_ref());
    let (reason, message) =
        waiting.map_or(("", ""), |waiting| (str_or_empty(&waiting.reason), str_or_empty(&waiting.message)));

    let image_unavailable = || {
        let advice = "Check the spec's `image`, or else the server's `kubernetes.helper_image`. The node says";
        Cause::new(Reason::ImageUnavailable, format!("cannot get its image ({reason}). {advice}: {message}"))
    };
    match reason {
        "" | "ContainerCreating" | "PodInitializing" => {
            observation.start_obstacle = events.obstacle.clone().filter(|_| !events.has_started_pull)
        }
        _ if message.contains("short name") || message.contains("short-name") => {
            let advice = "Write the image with its registry, such as docker.io/library/python:3.12. The node says";
            observation.end_cause.get_or_insert(Cause::new(
                Reason::ImageUnavailable,
                format!("cannot get its image. {advice}: {message}"),
            ));
        }
        // The kubelet tries again, and by then the log sidecar has installed the busybox that the container's command
        // needs.
        "CreateContainerError" if message.contains(BUSYBOX_PATH) => {}
        // CRI-O reports here what containerd reports as a StartError.
        "CreateContainerError"
            if ["executable file", "exec: ", "chdir"].iter().any(|fragment| message.contains(fragment)) =>
        {
            observation
                .end_cause
                .get_or_insert(Cause::new(Reason::CommandNotStarted, format!("could not run: {message}")));
        }
        "InvalidImageName" | "ErrImageNeverPull" => {
            observation.end_cause.get_or_insert_with(image_unavailable);
        }
        _ if reason.contains("Image") || reason == "RegistryUnavailable" => {
            observation.state = ReplicaState::Pulling;
            observation.start_obstacle = Some(image_unavailable());
        }
        _ if message.contains("subPath") => {
            observation.start_obstacle =
                Some(Cause::new(Reason::VolumeProblem, format!("has a volume problem: {message}")));
        }
        _ => {
            observation.start_obstacle =
                Some(Cause::new(Reason::Unspecified, format!("cannot start ({reason}): {message}")))
        }
    }
}
