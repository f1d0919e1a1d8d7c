//! These tests change PostgreSQL under a running server: the database turns read-only, or is restored from a backup.

use marshalyard::proto::{Reason, TaskState};
use sea_orm::ConnectionTrait;
use serde_json::json;

use crate::{postgres::Postgres, site::Site, support::*};

#[tokio::test]
async fn connections_that_have_become_read_only_are_replaced() {
    let mut site = Site::new().await;
    let postgres = Postgres::start_on_loopback().await;
    site.server.config["database_url"] = json!(postgres.url());
    let client = site.server.start().await;
    client.run_and_get_log(script_spec("true")).await;

    // Open connections follow PostgreSQL's system setting and turn read-only, like connections to a demoted primary.
    // New connections get the role's setting, and can write.
    let connection = sea_orm::Database::connect(postgres.url()).await.unwrap();
    for statement in [
        "ALTER ROLE postgres SET default_transaction_read_only = off",
        "ALTER SYSTEM SET default_transaction_read_only = on",
        "SELECT pg_reload_conf()",
    ] {
        connection.execute_unprepared(statement).await.unwrap();
    }

    let mut id = String::new();
    let is_submitted =
        async || client.try_submit(script_spec("echo after"), "once").await.map(|task| id = task.id).is_ok();
    wait_until("a submission", is_submitted).await;
    let has_succeeded = async || client.try_get(&id).await.is_ok_and(|task| task.state() == TaskState::Succeeded);
    wait_until("the job to succeed", has_succeeded).await;
    assert_eq!(client.log(&id).await, "after\n");
}

#[tokio::test]
async fn servers_that_run_through_a_pg_restore_notice_it() {
    let mut site = Site::new().await;
    // After the restore each server restarts by itself. Without a fixed port it would then listen on a different port.
    site.server.address = site.server.address_with_port(7447);
    let admin = site.server.start().await;
    let mut second_server = site.server.new_peer_server();
    second_server.address = second_server.address_with_port(7448);
    let second_client = second_server.start().await;
    let ana = admin.add_member("ana", "USER", "default").await;

    let first_job = admin.wait_for_state(&admin.submit(script_spec(WAIT_FOR_GATE)).await, TaskState::Running).await;
    let dependent = admin.submit(json!({"script": "true", "after": [first_job.id]})).await;

    // The backup misses everything that happens from here on.
    site.back_up().await;
    site.open_gate(&first_job).await;
    admin.wait_for_state(&dependent, TaskState::Succeeded).await;
    admin.wait_for_state(&admin.submit(script_spec("sleep 300")).await, TaskState::Running).await;
    let replicas = site.replicas().await;

    site.restore().await;
    for client in [&admin, &second_client] {
        let is_paused = async || client.try_get(&dependent).await.is_ok_and(|task| task.reason() == Reason::Restored);
        wait_until("the task to be paused", is_paused).await;
        let as_ana = client.with_token(ana.token());
        let is_refused = async || as_ana.call_expecting_error("WhoAmI", json!({})).await.contains("yard token confirm");
        wait_until("the token to be refused", is_refused).await;
    }
    assert_eq!(second_client.run_and_get_log(script_spec("echo new")).await, "new\n");
    assert_eq!(site.replicas().await, replicas);
}
