//! What a pod's status and events mean for its replica. Only our own container counts, never a sidecar.

use k8s_openapi::api::core::v1::{ContainerState, ContainerStateTerminated, Event, Pod, PodCondition};
use kube::ResourceExt;

use super::{
    api::{resource_policy::RESOURCE_CHANGE_ANNOTATION, scheduling_gate},
    log_spool,
    pod::{
        MAIN_CONTAINER,
        entrypoint::{FOLDER_ERROR_PREFIX, PROGRAM_ERROR_PREFIX},
        startup_gates::PEER_ERROR_PREFIX,
    },
};
use crate::{
    domain::{
        base::path::BUSYBOX_PATH,
        excerpt,
        lifecycle::{Cause, MAX_WARNINGS_PER_REPLICA, ReplicaObservation},
    },
    proto::{Reason, ReplicaState},
};

/// What the cluster's events add to a pod's status.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct PodEventSummary {
    has_started_pull: bool,
    obstacle: Option<Cause>,
    warnings: Vec<String>,
}

impl PodEventSummary {
    /// Returns whether the event is news.
    pub fn add_event(&mut self, event: &Event) -> bool {
        let before = self.clone();
        let (reason, message) = (str_or_empty(&event.reason), str_or_empty(&event.message));
        match reason {
            "Pulling" => self.has_started_pull = true,
            "FailedMount" | "FailedAttachVolume" => {
                self.obstacle = Some(Cause::new(Reason::VolumeProblem, format!("has a volume problem: {message}")));
            }
            "FailedCreatePodSandBox" => {
                self.obstacle =
                    Some(Cause::new(Reason::Unspecified, format!("cannot be set up by its node: {message}")));
            }
            // The pod's status tells these too.
            "FailedScheduling" | "BackOff" => {}
            "Failed" if message.starts_with("Error: ") => {}
            _ if str_or_empty(&event.type_) == "Warning" && self.warnings.len() < MAX_WARNINGS_PER_REPLICA => {
                let warning = format!("{reason}: {}", excerpt(message, 1000));
                if !self.warnings.contains(&warning) {
                    self.warnings.push(warning);
                }
            }
            _ => {}
        }
        *self != before
    }
}

fn str_or_empty(field: &Option<String>) -> &str {
    field.as_deref().unwrap_or_default()
}

fn container_state<'a>(pod: &'a Pod, name: &str) -> Option<&'a ContainerState> {
    let statuses = pod.status.as_ref()?.container_statuses.as_ref()?;
    statuses.iter().find(|status| status.name == name)?.state.as_ref()
}

fn main_container_state(pod: &Pod) -> Option<&ContainerState> {
    container_state(pod, MAIN_CONTAINER)
}

fn sidecar_termination(pod: &Pod) -> Option<&ContainerStateTerminated> {
    container_state(pod, log_spool::SIDECAR_CONTAINER)?.terminated.as_ref()
}

/// Whether the sidecar that keeps the pod's output no longer runs.
pub fn has_spool_ended(pod: &Pod) -> bool {
    sidecar_termination(pod).is_some() || is_terminal(pod)
}

/// Whether the program runs, as far as the pod's status knows.
pub fn is_running(pod: &Pod) -> bool {
    main_container_state(pod).is_some_and(|state| state.running.is_some())
}

/// The state of the first init container that has not succeeded.
fn blocking_init_container_state(pod: &Pod) -> Option<&ContainerState> {
    let mut states =
        pod.status.as_ref()?.init_container_statuses.iter().flatten().filter_map(|status| status.state.as_ref());
    states.find(|state| state.running.is_none() && state.terminated.as_ref().is_none_or(|exit| exit.exit_code != 0))
}

/// Whether the kubelet went on to the program's container although the sidecar had not started, as it does when the
/// helper image cannot be pulled. The busybox that the sidecar provides is then missing.
fn was_started_before_sidecar(exit: &ContainerStateTerminated) -> bool {
    str_or_empty(&exit.reason) == "StartError" && str_or_empty(&exit.message).contains(&format!("stat {BUSYBOX_PATH}"))
}

/// How the program's container ended. A start that came too early counts only once the sidecar no longer waits, so that
/// the task shows the sidecar's problem until then.
fn main_termination(pod: &Pod) -> Option<&ContainerStateTerminated> {
    let sidecar_waits = container_state(pod, log_spool::SIDECAR_CONTAINER).is_some_and(|state| state.waiting.is_some());
    main_container_state(pod)?.terminated.as_ref().filter(|exit| !(sidecar_waits && was_started_before_sidecar(exit)))
}

fn find_condition<'a>(pod: &'a Pod, kind: &str, status: &str) -> Option<&'a PodCondition> {
    pod.status
        .as_ref()?
        .conditions
        .as_ref()?
        .iter()
        .find(|condition| condition.type_ == kind && condition.status == status)
}

fn node_name(pod: &Pod) -> &str {
    pod.spec.as_ref().map_or("", |spec| str_or_empty(&spec.node_name))
}

/// Why the cluster itself ended the pod, as a reason and a message.
fn pod_failure(pod: &Pod) -> Option<(&str, &str)> {
    let status = pod.status.as_ref().filter(|status| str_or_empty(&status.phase) == "Failed")?;
    Some((status.reason.as_deref()?, str_or_empty(&status.message)))
}

pub fn is_deleted(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

/// Whether nothing of it runs any more, and its node counts its resources as free.
pub fn is_terminal(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(|status| matches!(str_or_empty(&status.phase), "Succeeded" | "Failed"))
}

pub fn has_ended(pod: &Pod) -> bool {
    main_termination(pod).is_some() || is_terminal(pod) || (is_deleted(pod) && node_name(pod).is_empty())
}

/// Whether `was_interrupted` has its last word.
pub fn has_ended_or_is_deleted(pod: &Pod) -> bool {
    has_ended(pod) || is_deleted(pod)
}

/// Whether the pod was told to stop before its container ended, which makes even exit code 0 no success.
/// `None` if it has both ended and been deleted, and its status does not show which came first.
pub fn was_interrupted(pod: &Pod) -> Option<bool> {
    let Some(exit) = main_termination(pod) else { return Some(has_ended_or_is_deleted(pod)) };
    // The supervisor's termination message comes first: it stays in the pod's status, and needs no comparison of times.
    match str_or_empty(&exit.message) {
        log_spool::FINISHED_MESSAGE if exit.exit_code == 0 => return Some(false),
        log_spool::STOPPED_MESSAGE => return Some(true),
        _ => {}
    }
    let disrupted = find_condition(pod, "DisruptionTarget", "True")
        .is_some_and(|disruption| exit.finished_at.is_none() || disruption.last_transition_time <= exit.finished_at);
    if disrupted || pod_failure(pod).is_some() {
        Some(true)
    } else if str_or_empty(&exit.message) == log_spool::FINISHED_MESSAGE {
        Some(false)
    } else if is_deleted(pod) {
        // The codes of SIGKILL and SIGTERM.
        (matches!(exit.exit_code, 137 | 143) && str_or_empty(&exit.reason) != "OOMKilled").then_some(true)
    } else {
        Some(false)
    }
}

pub fn observe_pod(pod: &Pod, notices: &PodEventSummary, interrupted: bool) -> ReplicaObservation {
    let mut seen = ReplicaObservation {
        node: node_name(pod).to_owned(),
        warnings: notices.warnings.clone(),
        ..ReplicaObservation::default()
    };
    seen.warnings.extend(pod.annotations().get(RESOURCE_CHANGE_ANNOTATION).cloned());
    let running = main_container_state(pod).and_then(|state| state.running.as_ref());
    let started = main_termination(pod).map_or_else(|| running?.started_at.as_ref(), |exit| exit.started_at.as_ref());
    // A container that never started has the start of the epoch.
    seen.start_time = started.map(|time| time.0).filter(|time| time.as_second() > 0);
    seen.end_cause = interrupted.then(|| interruption_cause(pod)).or_else(|| sidecar_failure_cause(pod));
    seen.is_announced_disruption = interrupted && is_announced_disruption(pod);

    if has_ended(pod) {
        seen.state = ReplicaState::Exited;
        if let Some(exit) = main_termination(pod) {
            let (exit_code, verdict) = exit_code_and_cause(exit);
            (seen.exit_code, seen.end_time) = (exit_code, exit.finished_at.as_ref().map(|time| time.0));
            seen.end_cause.get_or_insert(verdict);
        }
    } else if running.is_some() {
        seen.state = ReplicaState::Running;
    } else if seen.node.is_empty() {
        seen.state = ReplicaState::Created;
        // The condition outlasts our own gate, until the scheduler has looked at the pod.
        let is_news = |unplaced: &&PodCondition| {
            str_or_empty(&unplaced.reason) != "SchedulingGated" || scheduling_gate::has_foreign_gate(pod)
        };
        seen.start_obstacle = find_condition(pod, "PodScheduled", "False").filter(is_news).map(|unplaced| {
            let message = str_or_empty(&unplaced.message);
            if message.to_lowercase().contains("persistentvolume") || message.contains("volume node affinity") {
                let advice = "`yard doctor` shows an admin which storage lacks its claim. Kubernetes says";
                Cause::new(Reason::VolumeProblem, format!("has a volume problem. {advice}: {message}"))
            } else {
                Cause::new(Reason::Unschedulable, format!("has no node: {message}"))
            }
        });
    } else {
        seen.state = if notices.has_started_pull { ReplicaState::Pulling } else { ReplicaState::Placed };
        add_waiting_cause(pod, notices, &mut seen);
    }
    seen
}

/// The verdict if the sidecar has failed. A program whose output has no reader fails too, through no fault of its own.
fn sidecar_failure_cause(pod: &Pod) -> Option<Cause> {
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

/// Whether the container was gone when its node came back, as after a power cut.
fn is_lost_by_node(exit: &ContainerStateTerminated) -> bool {
    str_or_empty(&exit.reason) == "Unknown"
}

/// Whether the pod was asked to leave: by a drain, for a pod of higher priority, or by a node that shuts down in order.
fn is_announced_disruption(pod: &Pod) -> bool {
    let disruption = find_condition(pod, "DisruptionTarget", "True").map(|condition| str_or_empty(&condition.reason));
    matches!(disruption, Some("EvictionByEvictionAPI" | "PreemptionByScheduler"))
        || matches!(pod_failure(pod), Some(("Terminated" | "NodeShutdown" | "Preempting", _)))
}

/// Whether the kubelet's message is of an eviction for the pod's own limit, and not for the node's lack of disk.
fn is_about_own_storage_limit(message: &str) -> bool {
    [
        "Pod ephemeral local storage usage exceeds",
        "exceeded its local ephemeral storage limit",
        "Usage of EmptyDir volume",
    ]
    .iter()
    .any(|words| message.contains(words))
}

/// Kubernetes fills in a code also where no program gave one.
fn exit_code_and_cause(exit: &ContainerStateTerminated) -> (Option<i32>, Cause) {
    let (code, message) = (exit.exit_code, str_or_empty(&exit.message));
    match str_or_empty(&exit.reason) {
        _ if code != 0
            && let Some(why) = message.strip_prefix(FOLDER_ERROR_PREFIX) =>
        {
            (None, Cause::new(Reason::VolumeProblem, format!("cannot have its folders: {why}")))
        }
        _ if code != 0
            && let Some(why) = message.strip_prefix(PROGRAM_ERROR_PREFIX) =>
        {
            (None, Cause::new(Reason::CommandNotStarted, format!("could not run: {why}")))
        }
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
        _ => (Some(code), Cause::from_exit_code(code)),
    }
}

fn interruption_cause(pod: &Pod) -> Cause {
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
                "passed its limit on local storage; write large files to a mounted storage. The node says: {message}"
            ),
        ),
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
        None if main_termination(pod).is_some_and(|exit| str_or_empty(&exit.message) == log_spool::STOPPED_MESSAGE) => {
            Cause::new(Reason::ReplicaLost, "was told to stop by its node, and the cluster does not say why")
        }
        None => match blocking_init_container_state(pod).and_then(|state| state.terminated.as_ref()) {
            Some(exit) if str_or_empty(&exit.message).starts_with(FOLDER_ERROR_PREFIX) => exit_code_and_cause(exit).1,
            Some(exit) if let Some(name) = str_or_empty(&exit.message).strip_prefix(PEER_ERROR_PREFIX) => {
                Cause::new(Reason::PeerUnreachable, format!("waited in vain for the name {name} to resolve"))
            }
            Some(exit) if !str_or_empty(&exit.reason).ends_with("Unknown") => {
                let why = format!("could not be prepared: an init container failed. {}", str_or_empty(&exit.message));
                Cause::new(Reason::CommandNotStarted, why)
            }
            _ => Cause::new(Reason::ReplicaLost, "was lost: its pod ended, and the cluster does not say why"),
        },
    }
}

/// Why a pod that has a node has not started.
fn add_waiting_cause(pod: &Pod, notices: &PodEventSummary, seen: &mut ReplicaObservation) {
    // The program's container cannot start while the sidecar, which comes before it, has a problem.
    let has_problem = |state: &&ContainerState| state.waiting.as_ref().is_some_and(|waiting| waiting.message.is_some());
    let sidecar = container_state(pod, log_spool::SIDECAR_CONTAINER).filter(has_problem);
    let waiting = blocking_init_container_state(pod)
        .or(sidecar)
        .or(main_container_state(pod))
        .and_then(|state| state.waiting.as_ref());
    let (reason, message) =
        waiting.map_or(("", ""), |waiting| (str_or_empty(&waiting.reason), str_or_empty(&waiting.message)));
    let no_image = || {
        let advice = "Check the spec's `image`, or else the server's `kubernetes.helper_image`. The node says";
        Cause::new(Reason::ImageUnavailable, format!("cannot get its image ({reason}). {advice}: {message}"))
    };
    match reason {
        "" | "ContainerCreating" | "PodInitializing" => {
            seen.start_obstacle = notices.obstacle.clone().filter(|_| !notices.has_started_pull)
        }
        _ if message.contains("short name") || message.contains("short-name") => {
            let advice = "Write the image with its registry, such as docker.io/library/python:3.12. The node says";
            seen.end_cause.get_or_insert(Cause::new(
                Reason::ImageUnavailable,
                format!("cannot get its image. {advice}: {message}"),
            ));
        }
        // The kubelet tries again, and by then the sidecar has provided the busybox.
        "CreateContainerError" if message.contains(BUSYBOX_PATH) => {}
        // CRI-O reports here what containerd reports as a StartError.
        "CreateContainerError"
            if ["executable file", "exec: ", "chdir"].iter().any(|words| message.contains(words)) =>
        {
            seen.end_cause.get_or_insert(Cause::new(Reason::CommandNotStarted, format!("could not run: {message}")));
        }
        "InvalidImageName" | "ErrImageNeverPull" => drop(seen.end_cause.get_or_insert_with(no_image)),
        _ if reason.contains("Image") || reason == "RegistryUnavailable" => {
            seen.state = ReplicaState::Pulling;
            seen.start_obstacle = Some(no_image());
        }
        _ if message.contains("subPath") => {
            seen.start_obstacle = Some(Cause::new(Reason::VolumeProblem, format!("has a volume problem: {message}")));
        }
        _ => seen.start_obstacle = Some(Cause::new(Reason::Unspecified, format!("cannot start ({reason}): {message}"))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const BEFORE_EXIT: &str = "2026-01-01T00:00:10Z";
    const AFTER_EXIT: &str = "2026-01-01T00:00:20Z";

    fn exited_pod(code: i32, reason: &str, mut status: Value, deleted: bool) -> Pod {
        let exit = json!({"exitCode": code, "reason": reason, "startedAt": "2026-01-01T00:00:00Z", "finishedAt": "2026-01-01T00:00:15Z"});
        status["containerStatuses"] = json!([
            {"name": "istio-proxy", "state": {"terminated": {"exitCode": 9}}},
            {"name": MAIN_CONTAINER, "state": {"terminated": exit}},
        ]);
        let metadata = json!({"deletionTimestamp": deleted.then_some(AFTER_EXIT)});
        serde_json::from_value(json!({"metadata": metadata, "spec": {"nodeName": "n1"}, "status": status})).unwrap()
    }

    #[test]
    fn each_way_to_end_has_its_own_reason() {
        let disrupted = |reason, time| json!({"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": reason, "lastTransitionTime": time}]});
        let failed = |reason| json!({"phase": "Failed", "reason": reason});
        let mut over_limit = failed("Evicted");
        over_limit["message"] = json!("Container main exceeded its local ephemeral storage limit \"10Mi\". ");
        for (pod, reason, code) in [
            (exited_pod(0, "Completed", json!({}), false), Reason::Completed, Some(0)),
            (exited_pod(137, "OOMKilled", json!({}), false), Reason::OutOfMemory, Some(137)),
            (exited_pod(137, "Error", json!({}), false), Reason::Sigkill, Some(137)),
            (exited_pod(128, "StartError", json!({}), false), Reason::CommandNotStarted, None),
            (exited_pod(255, "Unknown", json!({}), false), Reason::NodeLost, None),
            (exited_pod(137, "Error", over_limit, false), Reason::StorageLimitExceeded, Some(137)),
            (exited_pod(143, "Error", json!({}), true), Reason::ReplicaLost, Some(143)),
            (exited_pod(137, "ContainerStatusUnknown", failed("Evicted"), false), Reason::Evicted, None),
            (exited_pod(0, "Completed", failed("Terminated"), false), Reason::NodeLost, Some(0)),
            (
                exited_pod(0, "Completed", disrupted("PreemptionByScheduler", BEFORE_EXIT), true),
                Reason::Evicted,
                Some(0),
            ),
            (
                exited_pod(0, "Completed", disrupted("EvictionByEvictionAPI", AFTER_EXIT), false),
                Reason::Completed,
                Some(0),
            ),
        ] {
            let seen = observe_pod(&pod, &PodEventSummary::default(), was_interrupted(&pod).unwrap());
            assert_eq!((seen.end_cause.unwrap().reason, seen.exit_code), (reason, code), "{:?}", pod.status);
        }
    }

    #[test]
    fn a_deleted_pod_that_exited_0_does_not_show_whether_it_finished() {
        assert_eq!(was_interrupted(&exited_pod(0, "Completed", json!({}), true)), None);
    }

    #[test]
    fn cri_os_refusals_of_a_short_image_name_and_of_a_missing_program_end_the_wait() {
        let cases = [
            (
                "ImageInspectError",
                "short name mode is enforcing, but image name python:3 returns ambiguous list",
                Some(Reason::ImageUnavailable),
            ),
            (
                "CreateContainerError",
                "container create failed: executable file `train` not found in $PATH",
                Some(Reason::CommandNotStarted),
            ),
            ("CreateContainerError", "context deadline exceeded", None),
        ];
        for (reason, message, expected) in cases {
            let statuses =
                json!([{"name": MAIN_CONTAINER, "state": {"waiting": {"reason": reason, "message": message}}}]);
            let pod = json!({"spec": {"nodeName": "n1"}, "status": {"containerStatuses": statuses}});
            let seen = observe_pod(&serde_json::from_value(pod).unwrap(), &PodEventSummary::default(), false);
            assert_eq!(seen.end_cause.map(|verdict| verdict.reason), expected, "{message}");
        }
    }

    #[test]
    fn only_another_partys_scheduling_gate_is_an_obstacle() {
        let gated = json!({"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"});
        for (gates, is_obstacle) in [(json!([]), false), (json!([{"name": "example.com/queue"}]), true)] {
            let pod = json!({"spec": {"containers": [], "schedulingGates": gates}, "status": {"conditions": [gated]}});
            let seen = observe_pod(&serde_json::from_value(pod).unwrap(), &PodEventSummary::default(), false);
            assert_eq!(seen.start_obstacle.is_some(), is_obstacle);
        }
    }
}
