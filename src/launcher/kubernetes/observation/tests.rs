//! Tests how pods in various states are observed.

use serde_json::{Value, json};

use super::*;
use crate::launcher::kubernetes::pod::MAIN_CONTAINER;

const BEFORE_EXIT: &str = "2026-01-01T00:00:10Z";
const AFTER_EXIT: &str = "2026-01-01T00:00:20Z";

/// A pod whose main container exited between `BEFORE_EXIT` and `AFTER_EXIT`, beside an injected sidecar that failed.
fn exited_pod(code: i32, reason: &str, mut status: Value, is_deleted: bool) -> Pod {
    let exit = json!({
        "exitCode": code,
        "reason": reason,
        "startedAt": "2026-01-01T00:00:00Z",
        "finishedAt": "2026-01-01T00:00:15Z",
    });
    status["containerStatuses"] = json!([
        {"name": "istio-proxy", "state": {"terminated": {"exitCode": 9}}},
        {"name": MAIN_CONTAINER, "state": {"terminated": exit}},
    ]);
    let metadata = json!({"deletionTimestamp": is_deleted.then_some(AFTER_EXIT)});
    serde_json::from_value(json!({"metadata": metadata, "spec": {"nodeName": "n1"}, "status": status})).unwrap()
}

#[test]
fn each_way_to_end_has_its_own_reason() {
    let disrupted = |reason, time| {
        let condition =
            json!({"type": "DisruptionTarget", "status": "True", "reason": reason, "lastTransitionTime": time});
        json!({"conditions": [condition]})
    };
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
        (exited_pod(0, "Completed", disrupted("PreemptionByScheduler", BEFORE_EXIT), true), Reason::Evicted, Some(0)),
        (exited_pod(0, "Completed", disrupted("EvictionByEvictionAPI", AFTER_EXIT), false), Reason::Completed, Some(0)),
    ] {
        let observation = observe_pod(&pod, &PodEventSummary::default(), was_interrupted(&pod).unwrap());
        assert_eq!((observation.end_cause.unwrap().reason, observation.exit_code), (reason, code), "{:?}", pod.status);
    }
}

#[test]
fn runc_and_crun_both_show_that_a_container_was_started_before_its_sidecar() {
    for (message, was_early) in [
        (r#"exec: "/.yard/tools/busybox": stat /.yard/tools/busybox: no such file or directory"#, true),
        ("executable file `/.yard/tools/busybox` not found in $PATH: No such file or directory", true),
        (r#"chdir to cwd ("/data") set in config.json failed: no such file or directory"#, false),
    ] {
        let exit = serde_json::from_value(json!({"exitCode": 128, "reason": "StartError", "message": message}));
        assert_eq!(super::pod_status::was_started_before_sidecar(&exit.unwrap()), was_early, "{message}");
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
        let statuses = json!([{"name": MAIN_CONTAINER, "state": {"waiting": {"reason": reason, "message": message}}}]);
        let pod = json!({"spec": {"nodeName": "n1"}, "status": {"containerStatuses": statuses}});
        let observation = observe_pod(&serde_json::from_value(pod).unwrap(), &PodEventSummary::default(), false);
        assert_eq!(observation.end_cause.map(|cause| cause.reason), expected, "{message}");
    }
}

#[test]
fn only_another_partys_scheduling_gate_is_an_obstacle() {
    let gated = json!({"type": "PodScheduled", "status": "False", "reason": "SchedulingGated"});
    for (gates, is_obstacle) in [(json!([]), false), (json!([{"name": "example.com/queue"}]), true)] {
        let pod = json!({"spec": {"containers": [], "schedulingGates": gates}, "status": {"conditions": [gated]}});
        let observation = observe_pod(&serde_json::from_value(pod).unwrap(), &PodEventSummary::default(), false);
        assert_eq!(observation.start_obstacle.is_some(), is_obstacle);
    }
}
