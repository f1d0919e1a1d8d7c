//! Tests stalls and closed nodes with the local launcher. The cluster suite has the same features on real nodes.

use marshalyard::proto::{Reason, TaskState};
use serde_json::json;

use crate::{site::Site, support::*};

#[tokio::test]
async fn a_frozen_replica_is_named_and_a_job_that_saves_later_checkpoints_may_stall_again() {
    let (site, admin) = Site::started_with(json!({"tasks": {"max_stalls": 1}})).await;
    admin.update_vc(json!({"name": "default", "defaults": {"job": {"stallTimeout": "2s"}}}), "").await;
    // Attempts 1 and 2 each save a later checkpoint, and attempt 3 saves the same one again.
    let script = with_report_functions(
        r#"step=$((YARD_ATTEMPT < 2 ? 1 : 2))
        loss $step 1 && report $step "\"checkpoint\": \"step-$step\""
        if [ $YARD_RANK = 1 ]; then kill -STOP $$; else sleep 300; fi"#,
    );
    // The owner is no cluster admin, so the listing is confined, and cannot read the replicas' variables.
    let ana = admin.add_member("ana", "USER", "default").await;
    let id = ana.submit(json!({"script": script, "pytorch": {"nodes": 2}, "gracePeriod": "0"})).await;
    let task = admin.wait_for_state(&id, TaskState::Failed).await;

    assert_eq!((task.reason(), task.attempts.len(), task.retries), (Reason::Stalled, 3, 0));
    assert_eq!(task.attempts[1].latest_checkpoint(), "step-1");
    assert_contains(&task.message, "Replica worker-1 on localhost has a process that a signal has stopped");
    let replica = &task.attempts[2].replicas[1];
    assert!(replica.last_step == Some(2) && replica.last_output_time.is_some() && replica.last_step_time.is_some());

    let shown = site.server.run_yard(&["get", &id]).await.expect_success();
    for part in ["lost since a checkpoint", "Goodput:", "The processes of worker-0:", ", state S, sleep", ", state T, "]
    {
        assert_contains(&shown, part);
    }
}

#[tokio::test]
async fn output_of_one_replica_is_progress_and_a_kept_replica_does_not_stall() {
    let (_site, admin) = Site::started().await;
    let script = "for n in $(seq 20); do [ $YARD_RANK = 0 ] && echo $n; sleep 0.25; done";
    let printing = admin.submit(json!({"script": script, "pytorch": {"nodes": 2}, "stallTimeout": "3s"})).await;
    let kept = admin.submit(json!({"script": "exit 3", "keepOnFailure": "5s", "stallTimeout": "3s"})).await;

    assert_eq!(admin.wait_for_state(&printing, TaskState::Succeeded).await.attempts.len(), 1);
    let kept = admin.wait_for_state(&kept, TaskState::Failed).await;
    assert_eq!((kept.exit_code, kept.stalls), (Some(3), 0));
}

#[tokio::test]
async fn a_cordoned_node_keeps_its_tasks_and_gets_no_more_until_it_is_released_even_after_a_restart() {
    let (mut site, admin) = Site::started().await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let running = admin.submit(script_spec("sleep 300")).await;
    admin.wait_for_state(&running, TaskState::Running).await;

    assert_contains(site.server.run_yard(&["node", "cordon", "gpu-7"]).await.expect_failure(), "no node");
    site.server.run_yard(&["node", "cordon", "localhost", "--reason", "new fans"]).await.expect_success();
    site.server.crash().await;
    site.server.start().await;
    let waiting = admin.submit(script_spec("true")).await;
    assert_contains(site.server.run_yard(&["explain", &waiting]).await.expect_success(), "cordoned");
    assert_contains(site.server.run_yard(&["node", "list"]).await.expect_success(), "Cordoned by admin. new fans");
    let node = &ana.call("ListNodes", json!({})).await["nodes"][0];
    assert!(node["cordoned"] == true && node["restriction"].is_null(), "{node}");

    site.server.run_yard(&["node", "release", "localhost"]).await.expect_success();
    admin.wait_for_state(&waiting, TaskState::Succeeded).await;
    assert_eq!(admin.get(&running).await.state(), TaskState::Running);
    let refusal = site.server.run_yard(&["node", "release", "localhost"]).await.expect_failure();
    assert_contains(refusal, "neither cordoned nor quarantined");
}

#[tokio::test]
async fn a_checkpoint_between_two_stalls_starts_their_count_again() {
    let (_site, admin) = Site::started_with(json!({"tasks": {"max_stalls": 1}})).await;
    let script = with_report_functions(
        r#"case $YARD_ATTEMPT in 1 | 3) sleep 300 ;; 2) report 1 '"checkpoint": "step-1"'; exit 1 ;; esac"#,
    );
    let id = admin.submit(json!({"script": script, "stallTimeout": "2s", "maxRetries": 1})).await;
    assert_eq!(admin.wait_for_state(&id, TaskState::Succeeded).await.attempts.len(), 4);
}
