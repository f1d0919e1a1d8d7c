//! Tests what counts as activity in a notebook, TensorBoard or shell, and how an idle task is stopped.
//!
//! The tests measure time by counting the server's probes of a mock endpoint: ten probes make one idle timeout.

use std::process::Stdio;

use marshalyard::proto::{EventType, Reason, TaskState};
use serde_json::{Value, json};

use crate::{
    mock_endpoint::{MockEndpoint, stand_in_command},
    site::Site,
    support::*,
};

const PROBES_IN_TWO_TIMEOUTS: u32 = 20;

/// Starts a server on which notebooks, TensorBoards and shells have an idle timeout of two seconds.
async fn start_with_short_idle_timeout() -> (Site, Client) {
    let (site, admin) = Site::started().await;
    admin.add_folder_storages(&site.server).await;
    let defaults = json!({"idleTimeout": "2s", "command": stand_in_command()});
    let defaults = json!({"notebook": defaults, "tensorboard": defaults, "shell": {"idleTimeout": "2s"}});
    admin.update_vc(json!({"name": "default", "defaults": defaults}), "").await;
    (site, admin)
}

/// Waits until the task has `state`, and checks that it was stopped for idleness after a warning.
async fn expect_idle_stop(client: &Client, id: &str, state: TaskState) {
    assert_eq!(client.wait_for_state(id, state).await.reason(), Reason::Idle);

    let events = client.events(id).await;
    let first = events.iter().find(|event| event.reason() == Reason::Idle).unwrap();
    assert!(first.r#type() == EventType::Warning && first.message.contains("unless someone"), "{first:?}");
}

#[tokio::test]
async fn a_busy_kernel_a_terminal_and_a_failed_probe_are_not_idleness_and_probes_are_not_activity() {
    let (_site, admin) = start_with_short_idle_timeout().await;
    let id = admin.launch("Notebook", json!({})).await;
    let mock = MockEndpoint::for_task(&admin, &id).await;
    let kernel = |state| json!([{"execution_state": state, "last_activity": "2030-01-01T00:00:00Z"}]);

    // First a kernel is busy, and then the probes fail.
    for kernels in [kernel("busy"), Value::Null] {
        mock.set_jupyter_lists(kernels, json!([]));
        mock.wait_for_probes(PROBES_IN_TWO_TIMEOUTS).await;
    }

    // The kernel is idle, but a terminal shows new activity at each probe.
    for second in 10..10 + PROBES_IN_TWO_TIMEOUTS {
        mock.set_jupyter_lists(kernel("idle"), json!([{"last_activity": format!("2030-01-01T00:00:{second}Z")}]));
        mock.wait_for_probes(1).await;
    }
    assert_eq!(admin.get(&id).await.state(), TaskState::Running);

    // From here on, the only traffic is the server's probes.
    expect_idle_stop(&admin, &id, TaskState::Paused).await;
}

#[tokio::test]
async fn traffic_withdraws_an_idle_warning_and_an_idle_tensorboard_ends() {
    let (site, admin) = start_with_short_idle_timeout().await;
    let spec = json!({"tensorboard": {"sources": [{"storage": "sets"}]}, "idleTimeout": "4s"});
    let id = admin.launch("Tensorboard", spec).await;
    let mock = MockEndpoint::for_task(&admin, &id).await;
    let browser = admin.open_in_browser(&site.server, &id).await;
    admin.wait_for_task(&id, "warned", |task| task.idle_stop_time.is_some()).await;

    for _ in 0..PROBES_IN_TWO_TIMEOUTS / 2 {
        assert_eq!(browser.get("/").await.status, 200);
        mock.wait_for_probes(1).await;
    }
    assert_eq!(admin.get(&id).await.idle_stop_time, None);

    expect_idle_stop(&admin, &id, TaskState::Killed).await;
}

#[tokio::test]
async fn a_silent_session_keeps_a_shell_alive_and_a_notebook_on_no_storage_needs_no_activity() {
    let (site, admin) = start_with_short_idle_timeout().await;
    let started = site.server.run_yard(&["notebook", "start", "--detach", "--set", "working_dir=/tmp"]).await;
    assert_contains(&started.stderr, "they will not last");
    let notebook = started.expect_success().trim().to_owned();
    let shell = admin.launch("Shell", json!({"idleTimeout": "3s"})).await;
    admin.wait_for_task(&shell, "ready", |task| task.ready).await;
    let mut session = site.server.yard_command(&["exec", &shell, "cat"]).stdin(Stdio::piped()).spawn().unwrap();

    // The probes of a second notebook, which stays busy, serve as the clock.
    let clock = MockEndpoint::for_task(&admin, &admin.launch("Notebook", json!({})).await).await;
    clock.set_jupyter_lists(json!([{"execution_state": "busy"}]), json!([]));
    let _notebook_mock = MockEndpoint::for_task(&admin, &notebook).await;
    clock.wait_for_probes(PROBES_IN_TWO_TIMEOUTS + 5).await;
    assert!(admin.get(&shell).await.ready);

    drop(session.stdin.take());
    expect_idle_stop(&admin, &shell, TaskState::Killed).await;
    assert!(admin.get(&notebook).await.ready);
    assert!(admin.warnings(&notebook).await.iter().any(|warning| warning.contains("will not last")));
}

#[tokio::test]
async fn a_jobs_tensorboard_lasts_as_long_as_the_job_and_then_until_it_is_idle() {
    let (site, admin) = start_with_short_idle_timeout().await;
    let script = format!("touch \"$YARD_LOG_DIR/events\"; {WAIT_FOR_GATE}");
    let job = json!({"name": "a/b", "script": script, "logDir": "/job/logs"});
    let job = admin.try_submit(job, "").await.unwrap();
    let mock = MockEndpoint::for_task(&admin, &job.tensorboard_id).await;

    mock.wait_for_probes(PROBES_IN_TWO_TIMEOUTS).await;
    assert!(site.server.data_dir().join("work").join(&job.tensorboard_id).join("runs/a_b/events").exists());
    let link = site.server.run_yard(&["open", &job.id]).await.expect_success();
    assert_contains(link, &format!("tensorboard-{}", job.tensorboard_id));

    site.open_gate(&job).await;
    let job_end_time = admin.wait_for_state(&job.id, TaskState::Succeeded).await.end_time.unwrap();
    expect_idle_stop(&admin, &job.tensorboard_id, TaskState::Killed).await;
    assert!(admin.get(&job.tensorboard_id).await.end_time.unwrap().seconds > job_end_time.seconds);
}
