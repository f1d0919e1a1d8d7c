//! These tests cover exporting the audit log, its retention, and the calls that one user makes on behalf of another.

use serde_json::{Value, json};

use crate::{site::Site, support::*};

/// Runs `yard audit` with `flags`, and parses each line of its JSON output.
async fn read_audit_stream(server: &Server, flags: &[&str]) -> Vec<Value> {
    let output = server.run_yard(&[&["audit", "-o", "json"], flags].concat()).await.expect_success();
    output.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

async fn create_group(client: &Client, name: &str) {
    client.call("CreateGroup", json!({"group": {"name": name}})).await;
}

#[tokio::test]
async fn the_stream_follows_new_records_and_resumes_from_its_cursor_after_a_restart() {
    let (mut site, admin) = Site::started_without_pods().await;
    create_group(&admin, "first").await;
    let cursor = read_audit_stream(&site.server, &["--all"]).await.pop().unwrap()["cursor"].take();

    let mut stream = admin.open_stream("WatchAuditRecords", json!({"cursor": cursor})).await.unwrap();
    create_group(&admin, "second").await;
    let mut message = Value::Null;
    while message["record"].is_null() {
        message = next_message(&mut stream).await.unwrap().unwrap();
    }
    assert_contains(message["record"]["target"].to_string(), "second");
    assert_contains(message["record"]["address"].to_string(), "127.");

    site.server.crash().await;
    create_group(&site.server.start().await, "third").await;
    let rest = read_audit_stream(&site.server, &["--cursor", message["cursor"].as_str().unwrap()]).await;
    assert!(rest.len() == 1 && rest[0]["record"]["target"].to_string().contains("third"), "{rest:?}");
}

#[tokio::test]
async fn old_records_expire_and_a_reader_who_has_missed_some_is_told() {
    let (mut site, admin) = Site::started_without_pods().await;
    create_group(&admin, "first").await;
    let cursor = read_audit_stream(&site.server, &["--all"]).await.pop().unwrap()["cursor"].take();
    for name in ["second", "third"] {
        create_group(&admin, name).await;
    }

    site.server.crash().await;
    site.server.config["retention"] = json!({"audit": "1s"});
    let admin = site.server.start().await;
    wait_until("the records to expire", async || admin.audit_lines(json!({})).await.len() <= 1).await;
    assert_contains(admin.call_expecting_error("WatchAuditRecords", json!({"cursor": cursor})).await, "OutOfRange");

    // The server must not take its shorter log for a restored database.
    site.server.crash().await;
    site.server.config["retention"] = json!({});
    let admin = site.server.start().await;
    create_group(&admin, "fourth").await;
    let records = read_audit_stream(&site.server, &["--all"]).await;
    assert!(records.iter().all(|message| message["record"]["action"] == "CreateGroup"), "{records:?}");
    assert_contains(records.last().unwrap().to_string(), "fourth");
}

#[tokio::test]
async fn a_portal_submits_within_the_users_rights_and_the_audit_log_names_both() {
    let (site, admin) = Site::started_without_pods().await;
    admin.add_vc(json!({"name": "portals"})).await;
    let portal = admin.add_member("portal", "USER", "portals").await;
    let ana = admin.add_member("ana", "USER", "default").await;
    admin.call("CreateGroup", json!({"group": {"name": "lab", "members": ["ana"]}})).await;
    let run_as = async |user, arguments: &[&str]| {
        let mut command = site.server.yard_command(&[&[arguments[0], "--as", user], &arguments[1..]].concat());
        FinishedCommand::run(command.env("YARD_TOKEN", portal.token())).await
    };
    let print_owner = ["run", "--", "sh", "-c", "echo $YARD_OWNER"];

    assert_contains(run_as("ana", &print_owner).await.expect_failure(), "portal may not act for");
    site.server.run_yard(&["user", "update", "portal", "--acts-for", "lab"]).await.expect_success();
    assert_eq!(run_as("ana", &print_owner).await.expect_success(), "ana\n");

    let record = admin.call("ListAuditRecords", json!({})).await["records"][0].take();
    assert_eq!([&record["user"], &record["onBehalfOf"], &record["action"]], ["portal", "ana", "SubmitJob"]);
    let events = ana.events(&ana.list().await[0].id).await;
    assert!(events.iter().all(|event| event.owner == "ana" && event.virtual_cluster == "default"), "{events:?}");

    run_as("ana", &["run", "--vc", "portals", "--", "true"]).await.expect_failure();
    assert_contains(run_as("admin", &print_owner).await.expect_failure(), "portal may not act for");
    assert_contains(run_as("ana", &["token", "create"]).await.expect_failure(), "cannot be called on behalf");
    admin.call("UpdateUser", json!({"user": {"name": "ana", "disabled": true}})).await;
    assert_contains(run_as("ana", &print_owner).await.expect_failure(), "ana is disabled");
}
