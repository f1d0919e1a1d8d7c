//! These tests cover the ways in which a pod can end on a cluster: killed for memory, evicted, deleted, or lost with
//! its node.

use kube::api::{DeleteParams, EvictParams, Patch, PatchParams};
use marshalyard::proto::{Reason, ReplicaState, Task, TaskState};
use serde_json::{Value, json};

use crate::{
    site::{Site, kubectl, pod_name},
    support::*,
};

/// A script that saves and exits with 0 on SIGTERM in its first attempt, and finishes at once in its second.
const SAVE_ON_SIGTERM: &str =
    "[ $YARD_ATTEMPT = 2 ] && exec echo done; trap 'echo saved; exit 0' TERM; echo up; sleep 300 & wait";

async fn wait_until_placed(client: &Client, id: &str) -> Task {
    let is_placed =
        |task: &Task| task.attempts.last().is_some_and(|attempt| attempt.replicas[0].state() == ReplicaState::Placed);
    client.wait_for_task(id, "placed", is_placed).await
}

/// Patches the status of the task's pod, as a kubelet or a controller would.
async fn patch_pod_status(site: &Site, task: &Task, status: Value) {
    site.pods
        .patch_status(&pod_name(task), &PatchParams::default(), &Patch::Merge(json!({"status": status})))
        .await
        .unwrap();
}

/// Builds the `containerStatuses` of a pod whose main container is in `state`.
fn container_statuses(state: Value) -> Value {
    json!([{"name": "main", "image": "x", "imageID": "", "ready": false, "restartCount": 0, "state": state}])
}

#[tokio::test]
async fn five_ways_to_die_have_five_reasons_and_no_invented_exit_code() {
    let mut site = Site::new().await;
    site.server.config["tasks"]["max_faults"] = json!(0);
    let job = site.add_fake_node().await;
    let client = site.server.start().await;

    let killed = |reason| container_statuses(json!({"terminated": {"exitCode": 137, "reason": reason}}));
    let evicted = json!({
        "reason": "Evicted",
        "message": "The node was low on memory.",
        "containerStatuses": killed("ContainerStatusUnknown"),
    });
    let message = "Pod ephemeral local storage usage exceeds the total limit of containers 10Mi. ";
    let over_limit = json!({"reason": "Evicted", "message": message, "containerStatuses": killed("Error")});
    for (mut status, reason, exit_code, faults, expected_message) in [
        (
            json!({"containerStatuses": killed("OOMKilled")}),
            Reason::OutOfMemory,
            Some(137),
            0,
            "raise resources.memory",
        ),
        (evicted, Reason::Evicted, None, 1, "The node was low on memory."),
        (
            json!({"reason": "UnexpectedAdmissionError", "message": "no healthy devices"}),
            Reason::RejectedByNode,
            None,
            1,
            "no healthy devices",
        ),
        (over_limit, Reason::StorageLimitExceeded, Some(137), 0, "exceeds the total limit of containers 10Mi"),
        (json!({"containerStatuses": killed("Error")}), Reason::Sigkill, Some(137), 0, "for an unknown reason"),
    ] {
        let id = client.submit(job.clone()).await;
        status["phase"] = json!("Failed");
        patch_pod_status(&site, &wait_until_placed(&client, &id).await, status).await;

        let task = client.wait_for_state(&id, TaskState::Failed).await;
        assert_eq!(
            (task.reason(), task.exit_code, task.attempts[0].replicas[0].exit_code, task.faults),
            (reason, exit_code, exit_code, faults)
        );
        assert!(
            task.message.starts_with("Replica main-0 ") && task.message.contains(expected_message),
            "{}",
            task.message
        );
    }
}

#[tokio::test]
async fn a_pod_that_succeeds_and_is_deleted_while_the_server_is_down_does_not_run_again() {
    let (mut site, client) = Site::started().await;
    let task = client.wait_for_state(&client.submit(script_spec(WAIT_FOR_GATE)).await, TaskState::Running).await;

    site.server.crash().await;
    site.open_gate(&task).await;
    site.wait_for_program_end(&task).await;
    site.pods.delete(&pod_name(&task), &DeleteParams::default()).await.unwrap();

    let client = site.server.start().await;
    let task = client.wait_for_state(&task.id, TaskState::Succeeded).await;
    assert_eq!((task.attempts.len(), task.exit_code, site.replicas().await), (1, Some(0), vec![]));
}

#[tokio::test]
async fn an_evicted_job_that_saves_and_exits_0_is_requeued() {
    let (site, client) = Site::started().await;
    let id = client.submit(json!({"command": ["sh", "-c", SAVE_ON_SIGTERM]})).await;
    client.wait_for_log_text(&id, "up").await;

    site.pods.evict(&pod_name(&client.get(&id).await), &EvictParams::default()).await.unwrap();

    let task = client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!((task.attempts[0].reason(), task.retries, task.faults), (Reason::Evicted, 0, 0));
    assert_eq!(client.log(&id).await, "up\nsaved\ndone\n");
}

#[tokio::test]
async fn a_job_whose_pod_is_deleted_while_the_server_is_down_has_not_succeeded_by_exiting_0() {
    let (mut site, client) = Site::started().await;
    let id = client.submit(json!({"script": SAVE_ON_SIGTERM, "grace_period": "2s"})).await;
    client.wait_for_log_text(&id, "up").await;
    let task = client.get(&id).await;

    site.server.crash().await;
    site.pods.delete(&pod_name(&task), &DeleteParams::default()).await.unwrap();
    site.wait_for_program_end(&task).await;
    // Kubernetes keeps events for only an hour.
    kubectl(&["delete", "events", "--all", "--namespace", site.namespace()]).await;

    let client = site.server.start().await;
    let task = client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!((task.attempts.len(), task.attempts[0].reason()), (2, Reason::ReplicaLost));
}

#[tokio::test]
async fn a_job_on_a_node_that_is_gone_is_removed_by_force_and_runs_again() {
    let mut site = Site::new().await;
    site.server.config["tasks"]["stop_deadline"] = json!("1s");
    let mut job = site.add_fake_node().await;
    job["grace_period"] = json!("1s");
    let client = site.server.start().await;

    let id = client.submit(job).await;
    let task = wait_until_placed(&client, &id).await;
    let now = jiff::Timestamp::now().to_string();
    let running = container_statuses(json!({"running": {"startedAt": now}}));
    patch_pod_status(&site, &task, json!({"phase": "Running", "containerStatuses": running})).await;
    client.wait_for_state(&id, TaskState::Running).await;

    // Do what the node controller does once a node has been unreachable for long enough.
    let disruption = json!({
        "type": "DisruptionTarget",
        "status": "True",
        "reason": "DeletionByTaintManager",
        "lastTransitionTime": now,
    });
    patch_pod_status(&site, &task, json!({"conditions": [disruption]})).await;
    site.pods.delete(&pod_name(&task), &DeleteParams::default()).await.unwrap();

    let retried = client.wait_for_task(&id, "tried again", |task| task.attempt_number() == 2).await;
    assert_eq!(
        (retried.attempts[0].reason(), retried.attempts[0].replicas[0].exit_code, retried.faults),
        (Reason::NodeLost, None, 1)
    );
    assert!(site.pods.get_opt(&pod_name(&task)).await.unwrap().is_none());
    assert_contains(client.log(&id).await, "the end of this log may be missing");
}
