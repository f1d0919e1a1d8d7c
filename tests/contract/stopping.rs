//! These tests cover the ways in which a job is stopped: a kill and a pause.

use marshalyard::proto::{Reason, TaskState};
use serde_json::json;

use crate::{site::Site, support::*};

/// A script that takes a second to save its state on SIGTERM, as a training program would.
const SAVE_ON_SIGTERM: &str = "trap 'sleep 1; echo saved; exit 0' TERM; echo up $YARD_ATTEMPT; sleep 300 & wait";

#[tokio::test]
async fn sigterm_reaches_a_command_and_the_children_of_a_script_and_they_have_time_to_save() {
    let (site, client) = Site::started().await;
    for spec in [
        json!({"command": ["sh", "-c", SAVE_ON_SIGTERM]}),
        json!({"script": "setsid sh -c \"$SAVER\"; echo more", "env": {"SAVER": SAVE_ON_SIGTERM}}),
    ] {
        let id = client.submit(spec).await;
        client.wait_for_log_text(&id, "up").await;

        assert_eq!(client.kill(&id).await.state(), TaskState::Stopping);
        let task = client.wait_for_state(&id, TaskState::Killed).await;
        assert_eq!((task.reason(), task.exit_code), (Reason::Killed, None));
        assert_eq!(client.log(&id).await, "up 1\nsaved\n");
        assert_eq!(site.replicas().await, Vec::<String>::new());
    }
}

#[tokio::test]
async fn sigkill_follows_only_if_sigterm_is_ignored_for_the_grace_period() {
    let (_site, client) = Site::started().await;
    for (script, grace_period, exit_code) in
        [("echo up; exec sleep 300", "1h", 143), ("trap '' TERM; echo up; exec sleep 300", "1s", 137)]
    {
        let id = client.submit(json!({"command": ["sh", "-c", script], "grace_period": grace_period})).await;
        client.wait_for_log_text(&id, "up").await;

        client.kill(&id).await;
        let task = client.wait_for_state(&id, TaskState::Killed).await;
        let replica = &task.attempts[0].replicas[0];
        assert_eq!((replica.reason(), replica.exit_code), (Reason::Stopped, Some(exit_code)));
    }
}

#[tokio::test]
async fn a_paused_job_that_exits_0_has_not_succeeded_and_runs_again_when_resumed() {
    let (site, client) = Site::started().await;
    let id = client.submit(script_spec(&format!("[ $YARD_ATTEMPT = 2 ] && exec echo done; {SAVE_ON_SIGTERM}"))).await;
    client.wait_for_log_text(&id, "up").await;

    client.pause(&id).await;
    client.wait_for_state(&id, TaskState::Paused).await;
    assert_eq!(site.replicas().await, Vec::<String>::new());

    client.resume(&id).await;
    let task = client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!((task.retries, task.faults, task.attempts[0].reason()), (0, 0, Reason::Paused));
    assert_eq!(client.log(&id).await, "up 1\nsaved\ndone\n");
}

#[tokio::test]
async fn a_kill_at_any_moment_of_the_start_leaves_nothing() {
    let (site, client) = Site::started().await;
    for delay in 0..6 {
        let id = client.submit(json!({"command": ["sleep", "300"], "grace_period": "1s"})).await;

        // Each round makes more calls first, so that the kill lands at a later moment of the start.
        for _ in 0..delay * delay {
            client.get(&id).await;
        }

        client.kill(&id).await;
        client.wait_for_state(&id, TaskState::Killed).await;
        assert_eq!(site.replicas().await, Vec::<String>::new());
    }
}
