//! These tests cover retention, `yard doctor`, and a database schema that is newer than the server.

use marshalyard::proto::TaskState;
use nix::sys::signal::Signal;
use sea_orm::ConnectionTrait;
use serde_json::json;

use crate::{site::Site, support::*};

/// Restarts the server so that it keeps the records named by `setting` for only 200 ms after their task's end. The
/// other retention settings get their defaults.
async fn restart_with_short_retention(site: &mut Site, setting: &str) -> Client {
    site.server.stop(Signal::SIGTERM).await;
    site.server.config["retention"] = json!({setting: "200ms"});
    site.server.start().await
}

#[tokio::test]
async fn logs_events_and_tasks_expire_after_their_end_and_a_task_that_runs_keeps_all() {
    let (mut site, admin) = Site::started_without_pods().await;
    let live = admin.submit(script_spec("echo live; sleep 300")).await;
    let ended = admin.submit(script_spec("echo gone")).await;
    admin.wait_for_state(&ended, TaskState::Succeeded).await;
    admin.wait_for_log_text(&live, "live").await;
    let history = admin.events(&live).await;
    let cursor = admin.call("WatchEvents", json!({"taskId": ended})).await["cursor"].take();

    let admin = restart_with_short_retention(&mut site, "logs").await;
    admin.wait_for_log_text(&ended, "has expired").await;
    assert!(!admin.log(&ended).await.contains("gone") && admin.events(&ended).await.len() > 3);

    let admin = restart_with_short_retention(&mut site, "events").await;
    wait_until("the ended task's events to expire", async || admin.events(&ended).await.len() == 1).await;
    for task in ["", &ended] {
        assert_contains(
            admin.call_expecting_error("WatchEvents", json!({"taskId": task, "cursor": cursor})).await,
            "OutOfRange",
        );
    }
    site.server.run_yard(&["wait", &ended]).await.expect_success();

    let mut replay = json!({"replayOnly": true});
    for event in admin.events("").await {
        // A replay that reconnects after each event still gets every remaining event.
        let mut reply = admin.call("WatchEvents", replay.clone()).await;
        assert_eq!(message_from_json::<marshalyard::proto::Event>(reply["event"].take()), event);
        replay["cursor"] = reply["cursor"].take();
    }

    let admin = restart_with_short_retention(&mut site, "tasks").await;
    wait_until("the ended task to expire", async || admin.try_get(&ended).await.is_err()).await;
    wait_until("its last events to expire", async || admin.events("").await.iter().all(|event| event.task_id == live))
        .await;
    assert_eq!((admin.log(&live).await, &admin.events(&live).await[..history.len()]), ("live\n".into(), &history[..]));
}

#[tokio::test]
async fn the_doctor_passes_a_healthy_installation_and_says_what_to_fix_in_a_faulty_one() {
    let (site, admin) = Site::started().await;
    admin.wait_for_ready_attempt(&admin.submit(script_spec("sleep 300")).await, 1).await;
    assert_contains(
        site.server.run_yard(&["doctor"]).await.expect_success(),
        "The database agrees with the running replicas. Replicas: 1.",
    );

    admin.add_storage("default", "sets", "pvc://missing").await;
    admin.add_vc(json!({"name": "big", "quota": {"gpus": {"h100": 1000}}})).await;
    let doctor = site.server.run_yard(&["doctor"]).await;
    assert_eq!(doctor.exit_code, Some(1));
    for expected in ["FAULT  storages  sets in default", "promise 1000 GPUs of type h100", "yard vc update"] {
        assert_contains(&doctor.stdout, expected);
    }
}

#[tokio::test]
async fn a_schema_that_is_newer_than_the_server_is_refused() {
    let mut site = Site::new_without_pods().await;
    site.store().await;
    let add_future_migration = "INSERT INTO task_migrations (version, applied_at) VALUES ('tasks_9999_later', 0)";
    site.connection().await.execute_unprepared(add_future_migration).await.unwrap();

    assert_contains(
        FinishedCommand::run(&mut site.server.serve_command("127.0.0.1:0")).await.expect_failure(),
        "from a newer version of yard",
    );

    site.connection().await.execute_unprepared("DELETE FROM task_migrations WHERE applied_at = 0").await.unwrap();
    assert_eq!(site.server.start().await.list().await, []);
}
