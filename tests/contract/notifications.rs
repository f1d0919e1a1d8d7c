//! These tests check what webhooks are told, and that deliveries survive bad receivers and a crash of the server.

use std::time::Duration;

use marshalyard::proto::TaskState;
use serde_json::{Value, json};

use crate::{site::Site, support::*};

async fn start_with_receiver() -> (Site, Client, WebhookReceiver) {
    let mut site = Site::new_without_pods().await;
    site.server.config["notifications"] =
        json!({"allowed_hosts": ["127.0.0.1"], "dashboard_url": "https://yard.example.com/", "timeout": "10m"});
    let admin = site.server.start().await;
    (site, admin, WebhookReceiver::start().await)
}

async fn run_failing_job(client: &Client) -> String {
    client.wait_for_state(&client.submit(script_spec("exit 3")).await, TaskState::Failed).await.id
}

/// Waits until the caller has `count` deliveries and none is pending, and returns them, oldest first.
async fn finished_deliveries(client: &Client, count: usize) -> Vec<Value> {
    let list =
        async || client.call("ListDeliveries", json!({})).await["deliveries"].as_array().cloned().unwrap_or_default();
    let is_over = |delivery: &&Value| delivery["state"] != "DELIVERY_STATE_PENDING";
    wait_until("the deliveries to end", async || list().await.iter().filter(is_over).count() >= count).await;
    list().await.into_iter().rev().collect()
}

#[tokio::test]
async fn a_signed_webhook_says_what_happened_and_why_and_a_spec_replaces_the_users_defaults() {
    let (_site, admin, receiver) = start_with_receiver().await;
    let key = receiver.add_channel(&admin, "usual", json!({"on": ["failed"]})).await;
    receiver.add_channel(&admin, "special", json!({})).await;

    let notify = json!({"on": ["started", "retried", "succeeded"], "to": ["special"]});
    let script = "echo try $YARD_ATTEMPT; [ $YARD_ATTEMPT = 2 ]";
    admin.submit(json!({"script": script, "maxRetries": 1, "notify": notify})).await;
    let summary = |post: &ReceivedPost| format!("{} {}", post.json()["type"], post.json()["data"]["log_tail"]);
    assert_eq!(
        Vec::from_iter(receiver.wait_for_posts("special", 4).await.iter().map(summary)),
        [r#""started" null"#, r#""retried" "try 1""#, r#""started" null"#, r#""succeeded" "try 2""#]
    );

    let silenced = admin.submit(json!({"script": "false", "notify": {"on": ["none"]}})).await;
    admin.wait_for_state(&silenced, TaskState::Failed).await;
    let id = admin.submit(json!({"name": "train", "script": "seq 100; exit 3"})).await;
    let post = receiver.wait_for_posts("usual", 1).await.remove(0);
    let data = &post.json()["data"];
    assert_eq!(data["subject"], format!("admin's job train ({}) has failed", &id[..8]));
    assert_contains(data["message"].as_str().unwrap(), "exited with code 3");
    assert_eq!(data["log_tail"], Vec::from_iter((86..=100).map(|line| line.to_string())).join("\n"));
    assert_eq!(data["url"], format!("https://yard.example.com/tasks/{id}"));

    let verifier = standardwebhooks::Webhook::new(&key).unwrap();
    verifier.verify(post.body.as_bytes(), &post.headers).unwrap();
    assert!(verifier.verify(post.body.replace("train", "other").as_bytes(), &post.headers).is_err());
}

#[tokio::test]
async fn a_delivery_is_retried_under_one_id_across_a_crash_and_a_silent_receiver_delays_nobody_else() {
    let (mut site, admin, receiver) = start_with_receiver().await;
    for name in ["silent", "busy", "moved"] {
        receiver.add_channel(&admin, name, json!({"on": ["failed"]})).await;
    }
    receiver.plan_answers("silent", [PlannedAnswer::Never]);
    receiver.plan_answers("busy", [PlannedAnswer::StatusWithHeader(429, "retry-after", "4".into())]);
    receiver.plan_answers("moved", [PlannedAnswer::StatusWithHeader(307, "location", receiver.url("elsewhere"))]);
    run_failing_job(&admin).await;

    let tries = receiver.wait_for_posts("busy", 2).await;
    assert!(tries[1].time >= tries[0].time + Duration::from_secs(4));
    assert_eq!(tries[0].headers["webhook-id"], tries[1].headers["webhook-id"]);
    finished_deliveries(&admin, 2).await;

    site.server.crash().await;
    site.server.start().await;
    let deliveries = finished_deliveries(&admin, 3).await;
    let tries = receiver.posts("silent");
    assert_eq!(tries[0].headers["webhook-id"], tries[1].headers["webhook-id"]);
    assert_eq!((deliveries.len(), receiver.posts("busy").len(), receiver.posts("elsewhere").len()), (3, 2, 0));

    let failures = site.server.run_yard(&["notify", "deliveries", "--failed"]).await.expect_success();
    assert_eq!(failures.lines().count(), 2, "{failures}");
    assert_contains(failures, "127.0.0.1 answered 307 Temporary Redirect, and redirects are not followed");
}

#[tokio::test]
async fn a_sweep_sends_one_summary() {
    let (_site, admin, receiver) = start_with_receiver().await;
    receiver.add_channel(&admin, "hook", json!({"on": ["failed", "succeeded"]})).await;
    let spec =
        json!({"name": "grid", "script": "echo value $N; [ $N -gt 3 ]", "matrix": {"N": Vec::from_iter(1..=12)}});
    let sweep = admin.submit_sweep(json!([spec])).await;

    let data = &receiver.wait_for_posts("hook", 1).await[0].json()["data"];
    assert_eq!(data["subject"], format!("admin's sweep grid ({}) has ended: 9 succeeded, 3 failed", &sweep[..8]));
    assert_eq!(
        (&data["log_tail"], &data["url"]),
        (&json!("value 1"), &json!(format!("https://yard.example.com/sweeps/{sweep}")))
    );

    // A channel's messages come in order, so any more about the sweep would come before this job's.
    let later = run_failing_job(&admin).await;
    assert_eq!(receiver.wait_for_posts("hook", 2).await[1].json()["data"]["task_id"], later);
}

#[tokio::test]
async fn a_virtual_clusters_channel_is_told_only_while_its_admin_may_read_the_task() {
    let (_site, admin, receiver) = start_with_receiver().await;
    admin.add_vc(json!({"name": "team", "quota": {"gpusPerUser": 0}})).await;
    let lead = admin.add_member("lead", "ADMIN", "team").await;
    let ana = admin.add_member("ana", "USER", "team").await;
    let hook = json!({"virtualCluster": "team", "on": ["killed"]});
    receiver.add_channel(&lead, "lead", hook.clone()).await;
    receiver.add_channel(&admin, "admin", hook).await;
    receiver.add_channel(&ana, "ana", json!({"on": ["killed"]})).await;
    let submit_and_kill = async |client: &Client, vc: &str| {
        client.kill(&client.submit(json!({"script": "sleep 300", "virtualCluster": vc})).await).await.id
    };

    // The first message to `lead` is still pending when its admin loses access.
    receiver.plan_answers("lead", [PlannedAnswer::StatusWithHeader(503, "retry-after", "3".into())]);
    submit_and_kill(&admin, "default").await;
    let first = submit_and_kill(&admin, "team").await;
    assert_eq!(receiver.wait_for_posts("lead", 1).await[0].json()["data"]["task_id"], first);
    admin.revoke("lead", "team").await;
    let second = submit_and_kill(&ana, "team").await;

    assert_eq!(receiver.wait_for_posts("admin", 2).await[1].json()["data"]["task_id"], second);
    assert_eq!(receiver.wait_for_posts("ana", 1).await[0].json()["data"]["task_id"], second);
    let failures = async || admin.call("ListDeliveries", json!({"virtualCluster": "team", "failed": true})).await;
    wait_until("the refusal", async || failures().await.to_string().contains("lead may no longer read")).await;
    let test = json!({"name": "lead", "virtualCluster": "team"});
    assert_contains(admin.call_expecting_error("TestChannel", test).await, "acts for lead, who may no longer read");
    assert_eq!(receiver.posts("lead").len(), 1);
}
