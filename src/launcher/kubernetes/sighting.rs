//! What a pod's status and events mean for its replica. Only our own container counts, never a sidecar.

use k8s_openapi::api::core::v1::{ContainerState, ContainerStateTerminated, Event, Pod, PodCondition};
use kube::ResourceExt;

use super::{
    entrance::{NO_FOLDER, NO_PROGRAM},
    gates::NO_PEER,
    hold, log_spool,
    pod::CONTAINER,
    resource_policy::CHANGE_ANNOTATION,
};
use crate::{
    domain::path::BUSYBOX,
    domain::{
        excerpt,
        lifecycle::{Cause, MAX_WARNINGS, Sighting},
    },
    proto::{Reason, ReplicaState},
};

/// What the cluster's events add to a pod's status.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Notices {
    pulling: bool,
    obstacle: Option<Cause>,
    warnings: Vec<String>,
}

impl Notices {
    /// Returns whether the event is news.
    pub fn add(&mut self, event: &Event) -> bool {
        let before = self.clone();
        let (reason, message) = (text(&event.reason), text(&event.message));
        match reason {
            "Pulling" => self.pulling = true,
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
            _ if text(&event.type_) == "Warning" && self.warnings.len() < MAX_WARNINGS => {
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

fn text(field: &Option<String>) -> &str {
    field.as_deref().unwrap_or_default()
}

fn container_named<'a>(pod: &'a Pod, name: &str) -> Option<&'a ContainerState> {
    let statuses = pod.status.as_ref()?.container_statuses.as_ref()?;
    statuses.iter().find(|status| status.name == name)?.state.as_ref()
}

fn container(pod: &Pod) -> Option<&ContainerState> {
    container_named(pod, CONTAINER)
}

fn sidecar_termination(pod: &Pod) -> Option<&ContainerStateTerminated> {
    container_named(pod, log_spool::CONTAINER)?.terminated.as_ref()
}

/// Whether the sidecar that keeps the pod's output no longer runs.
pub fn has_spool_ended(pod: &Pod) -> bool {
    sidecar_termination(pod).is_some() || is_terminal(pod)
}

/// Whether the program runs, as far as the pod's status knows.
pub fn is_running(pod: &Pod) -> bool {
    container(pod).is_some_and(|state| state.running.is_some())
}

/// The state of the first init container that has not succeeded.
fn preparation(pod: &Pod) -> Option<&ContainerState> {
    let mut states =
        pod.status.as_ref()?.init_container_statuses.iter().flatten().filter_map(|status| status.state.as_ref());
    states.find(|state| state.running.is_none() && state.terminated.as_ref().is_none_or(|exit| exit.exit_code != 0))
}

/// Whether the kubelet went on to the program's container although the sidecar had not started, as it does when the
/// helper image cannot be pulled. The busybox that the sidecar provides is then missing.
fn came_before_sidecar(exit: &ContainerStateTerminated) -> bool {
    text(&exit.reason) == "StartError" && text(&exit.message).contains(&format!("stat {BUSYBOX}"))
}

/// How the program's container ended. A start that came too early counts only once the sidecar no longer waits, so that
/// the task shows the sidecar's problem until then.
fn termination(pod: &Pod) -> Option<&ContainerStateTerminated> {
    let sidecar_waits = container_named(pod, log_spool::CONTAINER).is_some_and(|state| state.waiting.is_some());
    container(pod)?.terminated.as_ref().filter(|exit| !(sidecar_waits && came_before_sidecar(exit)))
}

fn condition<'a>(pod: &'a Pod, kind: &str, status: &str) -> Option<&'a PodCondition> {
    pod.status
        .as_ref()?
        .conditions
        .as_ref()?
        .iter()
        .find(|condition| condition.type_ == kind && condition.status == status)
}

fn node(pod: &Pod) -> &str {
    pod.spec.as_ref().map_or("", |spec| text(&spec.node_name))
}

/// Why the cluster itself ended the pod, as a reason and a message.
fn failure(pod: &Pod) -> Option<(&str, &str)> {
    let status = pod.status.as_ref().filter(|status| text(&status.phase) == "Failed")?;
    Some((status.reason.as_deref()?, text(&status.message)))
}

pub fn is_deleted(pod: &Pod) -> bool {
    pod.metadata.deletion_timestamp.is_some()
}

/// Whether nothing of it runs any more, and its node counts its resources as free.
pub fn is_terminal(pod: &Pod) -> bool {
    pod.status.as_ref().is_some_and(|status| matches!(text(&status.phase), "Succeeded" | "Failed"))
}

pub fn has_ended(pod: &Pod) -> bool {
    termination(pod).is_some() || is_terminal(pod) || (is_deleted(pod) && node(pod).is_empty())
}

/// Whether `was_interrupted` has its last word.
pub fn is_settled(pod: &Pod) -> bool {
    has_ended(pod) || is_deleted(pod)
}

/// Whether the pod was told to stop before its container ended, which makes even exit code 0 no success.
/// `None` if it has both ended and been deleted, and its status does not show which came first.
pub fn was_interrupted(pod: &Pod) -> Option<bool> {
    let Some(exit) = termination(pod) else { return Some(is_settled(pod)) };
    // The supervisor's termination message comes first: it stays in the pod's status, and needs no comparison of times.
    match text(&exit.message) {
        log_spool::FINISHED if exit.exit_code == 0 => return Some(false),
        log_spool::STOPPED => return Some(true),
        _ => {}
    }
    let disrupted = condition(pod, "DisruptionTarget", "True")
        .is_some_and(|disruption| exit.finished_at.is_none() || disruption.last_transition_time <= exit.finished_at);
    if disrupted || failure(pod).is_some() {
        Some(true)
    } else if text(&exit.message) == log_spool::FINISHED {
        Some(false)
    } else if is_deleted(pod) {
        // The codes of SIGKILL and SIGTERM.
        (matches!(exit.exit_code, 137 | 143) && text(&exit.reason) != "OOMKilled").then_some(true)
    } else {
        Some(false)
    }
}

pub fn of(pod: &Pod, notices: &Notices, interrupted: bool) -> Sighting {
    let mut seen = Sighting { node: node(pod).to_owned(), warnings: notices.warnings.clone(), ..Sighting::default() };
    seen.warnings.extend(pod.annotations().get(CHANGE_ANNOTATION).cloned());
    let running = container(pod).and_then(|state| state.running.as_ref());
    let started = termination(pod).map_or_else(|| running?.started_at.as_ref(), |exit| exit.started_at.as_ref());
    // A container that never started has the start of the epoch.
    seen.start_time = started.map(|time| time.0).filter(|time| time.as_second() > 0);
    seen.verdict = interrupted.then(|| interruption(pod)).or_else(|| lost_spool(pod));
    seen.is_announced = interrupted && is_announced(pod);

    if has_ended(pod) {
        seen.state = ReplicaState::Exited;
        if let Some(exit) = termination(pod) {
            let (exit_code, verdict) = judge(exit);
            (seen.exit_code, seen.end_time) = (exit_code, exit.finished_at.as_ref().map(|time| time.0));
            seen.verdict.get_or_insert(verdict);
        }
    } else if running.is_some() {
        seen.state = ReplicaState::Running;
    } else if seen.node.is_empty() {
        seen.state = ReplicaState::Created;
        // The condition outlasts our own gate, until the scheduler has looked at the pod.
        let is_news = |unplaced: &&PodCondition| text(&unplaced.reason) != "SchedulingGated" || hold::by_others(pod);
        seen.obstacle = condition(pod, "PodScheduled", "False").filter(is_news).map(|unplaced| {
            let message = text(&unplaced.message);
            if message.to_lowercase().contains("persistentvolume") || message.contains("volume node affinity") {
                let advice = "`yard doctor` shows an admin which storage lacks its claim. Kubernetes says";
                Cause::new(Reason::VolumeProblem, format!("has a volume problem. {advice}: {message}"))
            } else {
                Cause::new(Reason::Unschedulable, format!("has no node: {message}"))
            }
        });
    } else {
        seen.state = if notices.pulling { ReplicaState::Pulling } else { ReplicaState::Placed };
        wait(pod, notices, &mut seen);
    }
    seen
}

/// The verdict if the sidecar has failed. A program whose output has no reader fails too, through no fault of its own.
fn lost_spool(pod: &Pod) -> Option<Cause> {
    let exit = sidecar_termination(pod).filter(|exit| exit.exit_code != 0 && !is_lost_by_node(exit))?;
    let has_succeeded = termination(pod).is_some_and(|exit| exit.exit_code == 0);
    let why = format!("{} {}", text(&exit.reason), text(&exit.message));
    match text(&exit.reason) {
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
    text(&exit.reason) == "Unknown"
}

/// Whether the pod was asked to leave: by a drain, for a pod of higher priority, or by a node that shuts down in order.
fn is_announced(pod: &Pod) -> bool {
    let disruption = condition(pod, "DisruptionTarget", "True").map(|condition| text(&condition.reason));
    matches!(disruption, Some("EvictionByEvictionAPI" | "PreemptionByScheduler"))
        || matches!(failure(pod), Some(("Terminated" | "NodeShutdown" | "Preempting", _)))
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
fn judge(exit: &ContainerStateTerminated) -> (Option<i32>, Cause) {
    let (code, message) = (exit.exit_code, text(&exit.message));
    match text(&exit.reason) {
        _ if code != 0
            && let Some(why) = message.strip_prefix(NO_FOLDER) =>
        {
            (None, Cause::new(Reason::VolumeProblem, format!("cannot have its folders: {why}")))
        }
        _ if code != 0
            && let Some(why) = message.strip_prefix(NO_PROGRAM) =>
        {
            (None, Cause::new(Reason::CommandNotStarted, format!("could not run: {why}")))
        }
        _ if came_before_sidecar(exit) => {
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
        _ => (Some(code), Cause::of_exit(code)),
    }
}

fn interruption(pod: &Pod) -> Cause {
    let disruption =
        condition(pod, "DisruptionTarget", "True").map(|condition| (text(&condition.reason), text(&condition.message)));
    let node = node(pod);
    match failure(pod).or(disruption) {
        Some(("NodeLost" | "Terminated" | "NodeShutdown" | "DeletionByPodGC" | "DeletionByTaintManager", message)) => {
            Cause::new(Reason::NodeLost, format!("lost its node {node}: {message}"))
        }
        Some(("Evicted", message)) if is_about_own_storage_limit(message) => Cause::new(
            Reason::StorageLimitExceeded,
            format!(
                "passed its limit on local storage; write large files to a mounted storage. The node says: {message}"
            ),
        ),
        Some((reason, message)) if matches!(reason, "Evicted" | "Preempting") || failure(pod).is_none() => {
            Cause::new(Reason::Evicted, format!("was evicted: {message}"))
        }
        Some((reason, message)) => {
            Cause::new(Reason::RejectedByNode, format!("was rejected by node {node} ({reason}): {message}"))
        }
        None if termination(pod).is_some_and(is_lost_by_node) => {
            Cause::new(Reason::NodeLost, format!("lost its node {node}, which has restarted"))
        }
        None if is_deleted(pod) => Cause::new(Reason::ReplicaLost, "was lost: someone deleted its pod"),
        None if termination(pod).is_some_and(|exit| text(&exit.message) == log_spool::STOPPED) => {
            Cause::new(Reason::ReplicaLost, "was told to stop by its node, and the cluster does not say why")
        }
        None => match preparation(pod).and_then(|state| state.terminated.as_ref()) {
            Some(exit) if text(&exit.message).starts_with(NO_FOLDER) => judge(exit).1,
            Some(exit) if let Some(name) = text(&exit.message).strip_prefix(NO_PEER) => {
                Cause::new(Reason::PeerUnreachable, format!("waited in vain for the name {name} to resolve"))
            }
            Some(exit) if !text(&exit.reason).ends_with("Unknown") => {
                let why = format!("could not be prepared: an init container failed. {}", text(&exit.message));
                Cause::new(Reason::CommandNotStarted, why)
            }
            _ => Cause::new(Reason::ReplicaLost, "was lost: its pod ended, and the cluster does not say why"),
        },
    }
}

/// Why a pod that has a node has not started.
fn wait(pod: &Pod, notices: &Notices, seen: &mut Sighting) {
    // The program's container cannot start while the sidecar, which comes before it, has a problem.
    let has_problem = |state: &&ContainerState| state.waiting.as_ref().is_some_and(|waiting| waiting.message.is_some());
    let sidecar = container_named(pod, log_spool::CONTAINER).filter(has_problem);
    let waiting = preparation(pod).or(sidecar).or(container(pod)).and_then(|state| state.waiting.as_ref());
    let (reason, message) = waiting.map_or(("", ""), |waiting| (text(&waiting.reason), text(&waiting.message)));
    let no_image = || {
        let advice = "Check the spec's `image`, or else the server's `kubernetes.helper_image`. The node says";
        Cause::new(Reason::ImageUnavailable, format!("cannot get its image ({reason}). {advice}: {message}"))
    };
    match reason {
        "" | "ContainerCreating" | "PodInitializing" => {
            seen.obstacle = notices.obstacle.clone().filter(|_| !notices.pulling)
        }
        _ if message.contains("short name") || message.contains("short-name") => {
            let advice = "Write the image with its registry, such as docker.io/library/python:3.12. The node says";
            seen.verdict.get_or_insert(Cause::new(
                Reason::ImageUnavailable,
                format!("cannot get its image. {advice}: {message}"),
            ));
        }
        // The kubelet tries again, and by then the sidecar has provided the busybox.
        "CreateContainerError" if message.contains(BUSYBOX) => {}
        // CRI-O reports here what containerd reports as a StartError.
        "CreateContainerError"
            if ["executable file", "exec: ", "chdir"].iter().any(|words| message.contains(words)) =>
        {
            seen.verdict.get_or_insert(Cause::new(Reason::CommandNotStarted, format!("could not run: {message}")));
        }
        "InvalidImageName" | "ErrImageNeverPull" => drop(seen.verdict.get_or_insert_with(no_image)),
        _ if reason.contains("Image") || reason == "RegistryUnavailable" => {
            seen.state = ReplicaState::Pulling;
            seen.obstacle = Some(no_image());
        }
        _ if message.contains("subPath") => {
            seen.obstacle = Some(Cause::new(Reason::VolumeProblem, format!("has a volume problem: {message}")));
        }
        _ => seen.obstacle = Some(Cause::new(Reason::Unspecified, format!("cannot start ({reason}): {message}"))),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const EARLY: &str = "2026-01-01T00:00:10Z";
    const LATE: &str = "2026-01-01T00:00:20Z";

    fn exited(code: i32, reason: &str, mut status: Value, deleted: bool) -> Pod {
        let exit = json!({"exitCode": code, "reason": reason, "startedAt": "2026-01-01T00:00:00Z", "finishedAt": "2026-01-01T00:00:15Z"});
        status["containerStatuses"] = json!([
            {"name": "istio-proxy", "state": {"terminated": {"exitCode": 9}}},
            {"name": CONTAINER, "state": {"terminated": exit}},
        ]);
        let metadata = json!({"deletionTimestamp": deleted.then_some(LATE)});
        serde_json::from_value(json!({"metadata": metadata, "spec": {"nodeName": "n1"}, "status": status})).unwrap()
    }

    #[test]
    fn each_way_to_end_has_its_own_reason() {
        let disrupted = |reason, time| json!({"conditions": [{"type": "DisruptionTarget", "status": "True", "reason": reason, "lastTransitionTime": time}]});
        let failed = |reason| json!({"phase": "Failed", "reason": reason});
        let mut over_limit = failed("Evicted");
        over_limit["message"] = json!("Container main exceeded its local ephemeral storage limit \"10Mi\". ");
        for (pod, reason, code) in [
            (exited(0, "Completed", json!({}), false), Reason::Completed, Some(0)),
            (exited(137, "OOMKilled", json!({}), false), Reason::OutOfMemory, Some(137)),
            (exited(137, "Error", json!({}), false), Reason::Sigkill, Some(137)),
            (exited(128, "StartError", json!({}), false), Reason::CommandNotStarted, None),
            (exited(255, "Unknown", json!({}), false), Reason::NodeLost, None),
            (exited(137, "Error", over_limit, false), Reason::StorageLimitExceeded, Some(137)),
            (exited(143, "Error", json!({}), true), Reason::ReplicaLost, Some(143)),
            (exited(137, "ContainerStatusUnknown", failed("Evicted"), false), Reason::Evicted, None),
            (exited(0, "Completed", failed("Terminated"), false), Reason::NodeLost, Some(0)),
            (exited(0, "Completed", disrupted("PreemptionByScheduler", EARLY), true), Reason::Evicted, Some(0)),
            (exited(0, "Completed", disrupted("EvictionByEvictionAPI", LATE), false), Reason::Completed, Some(0)),
        ] {
            let seen = of(&pod, &Notices::default(), was_interrupted(&pod).unwrap());
            assert_eq!((seen.verdict.unwrap().reason, seen.exit_code), (reason, code), "{:?}", pod.status);
        }
    }

    #[test]
    fn a_deleted_pod_that_exited_0_does_not_show_whether_it_finished() {
        assert_eq!(was_interrupted(&exited(0, "Completed", json!({}), true)), None);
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
            let statuses = json!([{"name": CONTAINER, "state": {"waiting": {"reason": reason, "message": message}}}]);
            let pod = json!({"spec": {"nodeName": "n1"}, "status": {"containerStatuses": statuses}});
            let seen = of(&serde_json::from_value(pod).unwrap(), &Notices::default(), false);
            assert_eq!(seen.verdict.map(|verdict| verdict.reason), expected, "{message}");
        }
    }

    #[test]
    fn only_another_partys_scheduling_gate_is_an_obstacle() {
        let gated = json!({"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"});
        for (gates, is_obstacle) in [(json!([]), false), (json!([{"name": "example.com/queue"}]), true)] {
            let pod = json!({"spec": {"containers": [], "schedulingGates": gates}, "status": {"conditions": [gated]}});
            let seen = of(&serde_json::from_value(pod).unwrap(), &Notices::default(), false);
            assert_eq!(seen.obstacle.is_some(), is_obstacle);
        }
    }
}
