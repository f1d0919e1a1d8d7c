//! A user's limits hold in a burst of calls. The virtual cluster is drained, so that nothing starts.

use futures::future::join_all;
use marshalyard::proto::{Task, TaskState};
use serde_json::{Value, json};
use tonic::Code;

use crate::{site::Site, support::*};

async fn drained(mut settings: Value) -> (Site, Client, Client) {
    let mut site = Site::new().await;
    site.server.config["local"]["gpus"] = json!(8);
    let admin = site.server.start().await;
    (settings["name"], settings["drained"]) = (json!("team"), json!(true));
    admin.add_vc(settings).await;
    let ana = admin.add_member("ana", "USER", "team").await;
    (site, admin, ana)
}

fn queued(tasks: &[Task]) -> Vec<String> {
    tasks.iter().filter(|task| task.state() == TaskState::Queued).map(|task| task.id.clone()).collect()
}

#[tokio::test]
async fn a_burst_of_submits_or_resumes_is_approved_only_up_to_the_per_user_quota() {
    let (_site, admin, ana) = drained(json!({"quota": {"gpusPerUser": 7}})).await;
    let (ben, job) =
        (admin.add_member("ben", "USER", "team").await, json!({"script": "true", "resources": {"gpus": 2}}));
    let burst = async |client: &Client| {
        join_all((0..40).map(async |_| client.try_submit(job.clone(), "").await.unwrap())).await
    };
    let (anas, bens) = tokio::join!(burst(&ana), burst(&ben));
    assert_eq!((queued(&anas).len(), queued(&bens).len()), (3, 3));

    join_all(anas.iter().map(|task| ana.pause(&task.id))).await;
    join_all(anas.iter().map(|task| ana.resume(&task.id))).await;
    let first = queued(&ana.list().await);
    assert_eq!(first.len(), 3);

    // New tasks race those that wait for the room that the kills leave.
    tokio::join!(join_all(first.iter().map(|id| ana.kill(id))), burst(&ana));
    wait_until("the room to be taken", async || queued(&ana.list().await).len() >= 3).await;
    let (mut charged, mut most) = (std::collections::HashSet::new(), 0);
    for event in ana.events("").await {
        _ = if event.state() == TaskState::Queued {
            charged.insert(event.task_id)
        } else {
            charged.remove(&event.task_id)
        };
        most = most.max(charged.len());
    }
    assert_eq!((most, charged.len()), (3, 3));
}

#[tokio::test]
async fn a_burst_of_submits_stops_at_the_maximum_of_active_tasks() {
    let (_site, _, ana) = drained(json!({"maximums": {"activeTasksPerUser": 5}})).await;
    let outcomes = join_all((0..30).map(|_| ana.try_submit(script_spec("true"), ""))).await;
    let (made, refused): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Result::is_ok);
    assert_eq!(made.len(), 5);
    for status in refused.into_iter().map(Result::unwrap_err) {
        assert_eq!(status.code(), Code::ResourceExhausted);
        assert_contains(status.message(), "ana has 5 tasks in team that have not ended, and the maximum is 5");
    }
    ana.kill(&made[0].as_ref().unwrap().id).await;
    ana.submit(script_spec("true")).await;
    assert_eq!(ana.call("GetVirtualCluster", json!({})).await["usage"]["activeTasks"], "5");
}

#[tokio::test]
async fn a_submit_and_the_deletion_of_its_virtual_cluster_never_both_succeed() {
    let (_site, admin, _) = drained(json!({})).await;
    for round in 0..10 {
        let name = format!("v{round}");
        admin.add_vc(json!({"name": name, "drained": true})).await;
        let submit = admin.try_submit(json!({"script": "true", "virtualCluster": name}), "");
        let (deleted, submitted) = tokio::join!(admin.try_call("DeleteVirtualCluster", json!({"name": name})), submit);
        assert!(deleted.is_ok() != submitted.is_ok(), "{deleted:?} {submitted:?}");
    }
}

#[tokio::test]
async fn the_calls_that_need_a_running_job_give_hostile_values_a_clear_status() {
    let ((site, admin), mut rng) = (Site::started().await, fastrand::Rng::with_seed(hostile::fuzz_seed()));
    let id = admin.submit(script_spec("echo \"$YARD_REPORT_TOKEN\"; sleep 300")).await;
    admin.wait_for_log_text(&id, "\n").await;
    admin.wait_for_ready_attempt(&id, 1).await;
    let job = admin.with_token(admin.log(&id).await.trim());
    for (name, client) in [("ReportProgress", &job), ("Exec", &admin), ("Tunnel", &admin)] {
        let rpc = all_rpcs().into_iter().find(|rpc| rpc.name() == name).unwrap();
        let answers = hostile::fuzz_rpc(client, &rpc, &id, &mut rng).await;
        assert!(name == "Tunnel" || answers[0].ends_with("Ok None"), "{answers:?}");
    }
    admin.metric_series(&id, "x").await;
    assert!(!site.server.log().contains("panicked"));
}
