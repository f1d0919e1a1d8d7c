//! These tests cover tasks that have a parent, including the TensorBoard that a job with a `logDir` gets.

use marshalyard::proto::{Reason, TaskKind, TaskState};
use serde_json::json;

use crate::{site::Site, support::*};

async fn submit_child(client: &Client, parent: &str, script: &str) -> String {
    client.submit(json!({"script": script, "parent": &parent[..8]})).await
}

#[tokio::test]
async fn killing_a_parent_kills_its_active_descendants_past_ended_and_deleted_ones_and_no_ancestor() {
    let (_site, client) = Site::started_without_pods().await;
    let grandparent = client.submit(script_spec("sleep 300")).await;
    let parent = client.launch("Shell", json!({"parent": grandparent})).await;
    let ended = submit_child(&client, &parent, "true").await;
    let deleted = submit_child(&client, &parent, "true").await;
    let grandchildren =
        [submit_child(&client, &ended, "sleep 300").await, submit_child(&client, &deleted, "sleep 300").await];
    client.wait_for_state(&ended, TaskState::Succeeded).await;
    client.wait_for_state(&deleted, TaskState::Succeeded).await;
    client.call("DeleteTask", json!({"id": deleted})).await;
    client.pause(&grandchildren[0]).await;

    client.call("KillShell", json!({"id": parent})).await;
    for id in &grandchildren {
        assert_contains(client.wait_for_state(id, TaskState::Killed).await.message, &format!("with task {parent}"));
    }
    assert_eq!(client.get(&ended).await.state(), TaskState::Succeeded);
    client.wait_for_state(&grandparent, TaskState::Running).await;

    let refusal = client.call_expecting_error("SubmitJob", json!({"spec": {"script": "true", "parent": parent}})).await;
    assert_contains(refusal, "has been killed");
}

#[tokio::test]
async fn no_child_that_races_the_kill_of_its_parent_outlives_it() {
    let (_site, client) = Site::started_without_pods().await;
    client.update_vc(json!({"name": "default", "drained": true}), "").await;
    let parent = client.submit(script_spec("true")).await;

    let submit = async |_| client.try_submit(json!({"script": "true", "parent": parent}), "").await;
    let kill = async {
        wait_until("a first child", async || client.list().await.len() > 1).await;
        client.kill(&parent).await
    };
    let submits = async { while futures::future::join_all((0..8).map(submit)).await.iter().all(Result::is_ok) {} };
    with_timeout("a refusal", async { tokio::join!(submits, kill) }).await;

    assert_eq!(client.list_task_ids(json!({"states": ["TASK_STATE_QUEUED"]})).await, [""; 0]);
}

#[tokio::test]
async fn another_users_job_is_refused_as_a_parent_and_a_job_runs_on_when_its_tensorboard_is_killed() {
    let (site, admin) = Site::started().await;
    admin.add_folder_storages(&site.server).await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let bo = admin.add_member("bo", "USER", "default").await;
    admin.update_vc(json!({"name": "default", "drained": true}), "").await;

    let spec = json!({"name": "train", "script": "sleep 300", "logDir": "/job/logs"});
    let job = ana.try_submit(spec.clone(), "once").await.unwrap();
    assert_eq!(ana.try_submit(spec.clone(), "once").await.unwrap().tensorboard_id, job.tensorboard_id);
    let tensorboard = ana.get(&job.tensorboard_id).await;
    assert_eq!(
        (tensorboard.kind(), &*tensorboard.name, &tensorboard.parent_id, tensorboard.reason(), ana.list().await.len()),
        (TaskKind::Tensorboard, "tensorboard-train", &job.id, Reason::AwaitingJob, 2)
    );

    let launch_child_as_bo = async || bo.call_expecting_error("LaunchShell", json!({"spec": {"parent": job.id}})).await;
    assert_contains(launch_child_as_bo().await, "NotFound");
    admin.grant("bo", "COLLABORATOR", &job.id).await;
    assert_contains(launch_child_as_bo().await, "PermissionDenied");

    // Killing a job kills its TensorBoard.
    let never_run = ana.try_submit(spec, "").await.unwrap();
    ana.kill(&never_run.id).await;
    assert_eq!(ana.get(&never_run.tensorboard_id).await.state(), TaskState::Killed);

    // Killing a TensorBoard leaves its job alone.
    site.server.run_yard(&["kill", &tensorboard.id]).await.expect_success();
    admin.update_vc(json!({"name": "default"}), "drained").await;
    ana.wait_for_state(&job.id, TaskState::Running).await;
    assert_eq!(ana.get(&tensorboard.id).await.state(), TaskState::Killed);
}

#[tokio::test]
async fn a_job_and_its_tensorboard_are_stored_both_or_neither() {
    let (site, admin) = Site::started_without_pods().await;
    admin.add_folder_storages(&site.server).await;
    admin.update_vc(json!({"name": "default", "maximums": {"activeTasksPerUser": 1}}), "").await;

    let refusal =
        admin.call_expecting_error("SubmitJob", json!({"spec": {"script": "true", "logDir": "/job/logs"}})).await;
    assert_contains(refusal, "counts twice");
    assert_eq!(admin.list().await, []);
}
