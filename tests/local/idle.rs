//! What counts as use, and what becomes of a task that has none. Time is told in probes: ten make a timeout.

use std::process::Stdio;

use marshalyard::proto::{EventType, Reason, TaskState};
use serde_json::{Value, json};

use crate::{
    mock::{Mock, stand_in},
    site::Site,
    support::*,
};

const TWO_TIMEOUTS: u32 = 20;

async fn site() -> (Site, Client) {
    let (site, admin) = Site::started().await;
    admin.add_folder_storages(&site.server).await;
    let defaults = json!({"idleTimeout": "2s", "command": stand_in()});
    let defaults = json!({"notebook": defaults, "tensorboard": defaults, "shell": {"idleTimeout": "2s"}});
    admin.update_vc(json!({"name": "default", "defaults": defaults}), "").await;
    (site, admin)
}

async fn stopped_for_idleness(client: &Client, id: &str, state: TaskState) {
    assert_eq!(client.wait_for_state(id, state).await.reason(), Reason::Idle);
    let events = client.events(id).await;
    let first = events.iter().find(|event| event.reason() == Reason::Idle).unwrap();
    assert!(first.r#type() == EventType::Warning && first.message.contains("unless someone"), "{first:?}");
}

#[tokio::test]
async fn a3_a_busy_kernel_a_terminal_and_a_failed_probe_are_not_idleness_and_our_probes_are_not_use() {
    let (_site, admin) = site().await;
    let id = admin.launch("Notebook", json!({})).await;
    let mock = Mock::behind(&admin, &id).await;
    let kernel = |state| json!([{"execution_state": state, "last_activity": "2030-01-01T00:00:00Z"}]);
    for kernels in [kernel("busy"), Value::Null] {
        mock.list(kernels, json!([]));
        mock.probed(TWO_TIMEOUTS).await;
    }
    for second in 10..10 + TWO_TIMEOUTS {
        mock.list(kernel("idle"), json!([{"last_activity": format!("2030-01-01T00:00:{second}Z")}]));
        mock.probed(1).await;
    }
    assert_eq!(admin.get(&id).await.state(), TaskState::Running);
    stopped_for_idleness(&admin, &id, TaskState::Paused).await;
}

#[tokio::test]
async fn traffic_takes_a_warning_back_and_an_idle_tensorboard_ends() {
    let (site, admin) = site().await;
    let id = admin
        .launch("Tensorboard", json!({"tensorboard": {"sources": [{"storage": "sets"}]}, "idleTimeout": "4s"}))
        .await;
    let (mock, browser) = (Mock::behind(&admin, &id).await, admin.open_in_browser(&site.server, &id).await);
    admin.wait_for_task(&id, "warned", |task| task.idle_stop_time.is_some()).await;
    for _ in 0..TWO_TIMEOUTS / 2 {
        assert_eq!(browser.get("/").await.status, 200);
        mock.probed(1).await;
    }
    assert_eq!(admin.get(&id).await.idle_stop_time, None);
    stopped_for_idleness(&admin, &id, TaskState::Killed).await;
}

#[tokio::test]
async fn a_silent_session_keeps_a_shell_and_a_notebook_on_no_storage_needs_none() {
    let (site, admin) = site().await;
    let fleeting = site.server.run_yard(&["notebook", "start", "--detach", "--set", "working_dir=/tmp"]).await;
    assert_contains(&fleeting.stderr, "they will not last");
    let (notebook, shell) =
        (fleeting.expect_success().trim().to_owned(), admin.launch("Shell", json!({"idleTimeout": "3s"})).await);
    admin.wait_for_task(&shell, "ready", |task| task.ready).await;
    let mut session = site.server.yard_command(&["exec", &shell, "cat"]).stdin(Stdio::piped()).spawn().unwrap();
    // A notebook that is in use serves as the clock.
    let clock = Mock::behind(&admin, &admin.launch("Notebook", json!({})).await).await;
    clock.list(json!([{"execution_state": "busy"}]), json!([]));
    let _serving = Mock::behind(&admin, &notebook).await;
    clock.probed(TWO_TIMEOUTS + 5).await;
    assert!(admin.get(&shell).await.ready);

    drop(session.stdin.take());
    stopped_for_idleness(&admin, &shell, TaskState::Killed).await;
    assert!(admin.get(&notebook).await.ready);
    assert!(admin.warnings(&notebook).await.iter().any(|warning| warning.contains("will not last")));
}

#[tokio::test]
async fn a_jobs_tensorboard_lasts_as_long_as_the_job_and_then_until_it_is_idle() {
    let (site, admin) = site().await;
    let job = json!({"name": "a/b", "script": format!("touch \"$YARD_LOG_DIR/events\"; {WAIT_FOR_GATE}"), "logDir": "/job/logs"});
    let job = admin.try_submit(job, "").await.unwrap();
    let mock = Mock::behind(&admin, &job.tensorboard_id).await;
    mock.probed(TWO_TIMEOUTS).await;
    assert!(site.server.data_dir().join("work").join(&job.tensorboard_id).join("runs/a_b/events").exists());
    assert_contains(
        site.server.run_yard(&["open", &job.id]).await.expect_success(),
        &format!("tensorboard-{}", job.tensorboard_id),
    );

    site.open_gate(&job).await;
    let ended = admin.wait_for_state(&job.id, TaskState::Succeeded).await.end_time.unwrap();
    stopped_for_idleness(&admin, &job.tensorboard_id, TaskState::Killed).await;
    assert!(admin.get(&job.tensorboard_id).await.end_time.unwrap().seconds > ended.seconds);
}
