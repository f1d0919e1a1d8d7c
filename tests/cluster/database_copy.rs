//! These tests move an installation from SQLite to PostgreSQL with `yard database copy`.

use marshalyard::proto::TaskState;
use nix::sys::signal::Signal;
use sea_orm::{ConnectionTrait, TransactionTrait};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{
    site::{Site, pod_name},
    support::*,
};

/// Starts the site's server on SQLite. The site's PostgreSQL database stays empty.
async fn start_on_sqlite(site: &mut Site) -> Client {
    site.server.config.as_object_mut().unwrap().remove("database_url");
    site.server.start().await
}

async fn start_on_postgres(site: &mut Site) -> Client {
    site.server.config["database_url"] = json!(site.database_url);
    site.server.start().await
}

fn copy_command(site: &Site) -> Command {
    site.server.unconfigured_yard_command(&["database", "copy", "--data-dir", "data", "--to", &site.database_url])
}

async fn copy(site: &Site) -> FinishedCommand {
    FinishedCommand::run(&mut copy_command(site)).await
}

/// Returns the replies to calls that together read most of what is stored about `job` and the installation.
async fn read_everything(admin: &Client, job: &str) -> Vec<Vec<Value>> {
    let mut replies = Vec::new();
    for (rpc, request) in [
        ("WatchEvents", json!({"replayOnly": true})),
        ("WatchAuditRecords", json!({"replayOnly": true})),
        ("StreamLogs", json!({"taskId": job})),
        ("GetTask", json!({"id": job})),
        ("ListMetrics", json!({"id": job})),
        ("ListCheckpoints", json!({"id": job})),
        ("ListUsage", json!({"includeTasksWithoutGpus": true})),
        ("ListTokens", json!({"user": "ana"})),
        ("ExportSetup", json!({})),
    ] {
        replies.push(collect_stream(admin.open_stream(rpc, request).await.map(tonic::Response::new)).await.unwrap());
    }
    replies
}

#[tokio::test]
async fn an_interrupted_copy_leaves_nothing_and_a_repeated_copy_gives_the_same_answers() {
    let mut site = Site::new_without_pods().await;
    let admin = start_on_sqlite(&mut site).await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let script = with_report_functions(r#"loss 1 0.5; report 1 '"checkpoint": "/saved"'; printf '\377\0'; seq 30000"#);
    let job = ana.submit(json!({"script": script, "labels": {"team": "a"}})).await;
    ana.wait_for_state(&job, TaskState::Succeeded).await;
    let before = read_everything(&admin, &job).await;
    assert_contains(copy(&site).await.expect_failure(), "a server is using the SQLite database");
    site.server.stop(Signal::SIGTERM).await;

    assert_contains(copy(&site).await.expect_success(), "The copy is complete.");
    let database = site.connection().await;
    database.execute_unprepared("DELETE FROM events").await.unwrap();

    // This lock stops the next copy at a table that comes after `events`, where the command is killed.
    let lock = database.begin().await.unwrap();
    lock.execute_unprepared("LOCK TABLE tasks IN ACCESS SHARE MODE").await.unwrap();
    let mut interrupted = copy_command(&site).spawn().unwrap();
    let count_rows = async |query| database.execute_unprepared(query).await.unwrap().rows_affected();
    let waiters = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND query LIKE 'TRUNCATE%' \
                   AND wait_event_type = 'Lock'";
    wait_until("the copy to reach the table", async || count_rows(waiters).await > 0).await;
    interrupted.kill().await.unwrap();
    lock.commit().await.unwrap();
    assert_eq!(count_rows("SELECT FROM events").await, 0);

    assert_contains(copy(&site).await.expect_success(), "The copy is complete.");
    let admin = start_on_postgres(&mut site).await;
    assert_eq!(read_everything(&admin, &job).await, before);

    // Once a server has worked on the copy, repeating the command must not undo that work.
    let later = admin.with_token(ana.token()).submit(script_spec("true")).await;
    admin.wait_for_state(&later, TaskState::Succeeded).await;
    site.server.stop(Signal::SIGTERM).await;
    assert_contains(copy(&site).await.expect_success(), "was copied earlier");
    assert_eq!(start_on_postgres(&mut site).await.get(&later).await.owner, "ana");
}

#[tokio::test]
async fn a_server_on_a_new_database_reports_the_old_pods_and_no_copy_overwrites_that_database() {
    let mut site = Site::new().await;
    let admin = start_on_sqlite(&mut site).await;
    let job = admin.submit(script_spec("sleep 300")).await;
    let pod = pod_name(&admin.wait_for_ready_attempt(&job, 1).await);
    site.server.stop(Signal::SIGTERM).await;

    start_on_postgres(&mut site).await;
    let report = site.server.run_yard(&["doctor"]).await.stdout;
    assert_contains(report, &format!("belong to no installation that this server knows: {pod}."));
    site.server.stop(Signal::SIGTERM).await;

    // A copy that is refused must not migrate the other installation. Here a migration would fail.
    site.connection().await.execute_unprepared("DELETE FROM task_migrations").await.unwrap();
    assert_contains(copy(&site).await.expect_failure(), "holds another installation");
}
