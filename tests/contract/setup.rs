//! These tests cover the `setup` script, which runs before a job's program.

use marshalyard::proto::{Reason, TaskState};
use serde_json::json;

use crate::{site::Site, support::*};

#[tokio::test]
async fn setup_runs_in_each_replica_and_can_install_the_program() {
    let (_site, client) = Site::started().await;
    let code = client.upload_code(&tar_gz_archive(&[("template", b"#!/bin/sh\necho ran in $YARD_INDEX\n")])).await;
    let id = client
        .submit(json!({
            "code": code.unwrap(),
            "setup": "echo \"it's $GREETING\"; cp template $$; chmod +x $$; mv $$ program",
            "command": ["./program"],
            "env": {"GREETING": "set up"},
            "roles": {"worker": {"count": 2}},
        }))
        .await;

    client.wait_for_state(&id, TaskState::Succeeded).await;
    let log = client.log(&id).await;
    assert_eq!(log.matches("it's set up\n").count(), 2, "{log}");
    assert!(log.contains("ran in 0\n") && log.contains("ran in 1\n"), "{log}");
}

#[tokio::test]
async fn a_failed_setup_has_its_own_reason_spends_a_retry_and_a_slow_setup_can_be_killed() {
    let (_site, client) = Site::started().await;
    let failing = json!({"setup": "echo first\n(exit 7)\necho second", "script": "echo program", "maxRetries": 1});
    let failing = client.submit(failing).await;
    let slow = client.submit(json!({"setup": "echo slow; sleep 300", "script": "echo program"})).await;

    let task = client.wait_for_state(&failing, TaskState::Failed).await;
    assert_eq!((task.reason(), task.exit_code, task.retries), (Reason::SetupFailed, Some(7), 1));
    assert_contains(task.message, "main-0 failed in set-up: its `setup` script exited with code 7");
    assert_eq!(client.log(&failing).await, "first\nfirst\n");

    client.wait_for_log_text(&slow, "slow").await;
    client.kill(&slow).await;
    client.wait_for_state(&slow, TaskState::Killed).await;
    assert!(!client.log(&slow).await.contains("program"));
}
