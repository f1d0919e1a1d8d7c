//! These tests check that a user's limits hold under a burst of concurrent calls, and that the RPCs which need a
//! running job reject bad values clearly.

use futures::future::join_all;
use marshalyard::proto::{Task, TaskState};
use serde_json::{Value, json};
use tonic::Code;

use crate::{site::Site, support::*};

/// Starts a server with a virtual cluster `team` that has `settings` and is drained, so that nothing starts. Returns
/// the clients of the admin and of the user ana.
async fn start_with_drained_vc(mut settings: Value) -> (Site, Client, Client) {
    let mut site = Site::new_without_pods().await;
    site.server.config["local"]["gpus"] = json!(8);
    let admin = site.server.start().await;
    settings["name"] = json!("team");
    settings["drained"] = json!(true);
    admin.add_vc(settings).await;
    let ana = admin.add_member("ana", "USER", "team").await;
    (site, admin, ana)
}

fn queued_ids(tasks: &[Task]) -> Vec<String> {
    tasks.iter().filter(|task| task.state() == TaskState::Queued).map(|task| task.id.clone()).collect()
}

#[tokio::test]
async fn a_burst_of_submits_or_resumes_is_approved_only_up_to_the_per_user_quota() {
    let (_site, admin, ana) = start_with_drained_vc(json!({"quota": {"gpusPerUser": 7}})).await;
    let ben = admin.add_member("ben", "USER", "team").await;
    let job = json!({"script": "true", "resources": {"gpus": 2}});
    let burst = async |client: &Client| {
        join_all((0..40).map(async |_| client.try_submit(job.clone(), "").await.unwrap())).await
    };

    let (anas_tasks, bens_tasks) = tokio::join!(burst(&ana), burst(&ben));
    assert_eq!((queued_ids(&anas_tasks).len(), queued_ids(&bens_tasks).len()), (3, 3));

    join_all(anas_tasks.iter().map(|task| ana.pause(&task.id))).await;
    join_all(anas_tasks.iter().map(|task| ana.resume(&task.id))).await;
    let approved = queued_ids(&ana.list().await);
    assert_eq!(approved.len(), 3);

    // New tasks race the waiting tasks for the quota that the kills free.
    tokio::join!(join_all(approved.iter().map(|id| ana.kill(id))), burst(&ana));
    wait_until("the freed quota to be taken", async || queued_ids(&ana.list().await).len() >= 3).await;

    // A queued task counts against its owner's quota, and a task that awaits approval does not. The events show that at
    // most three of ana's tasks ever counted at once.
    let mut charged = std::collections::HashSet::new();
    let mut most_charged = 0;
    for event in ana.events("").await {
        if event.state() == TaskState::Queued {
            charged.insert(event.task_id);
        } else {
            charged.remove(&event.task_id);
        }
        most_charged = most_charged.max(charged.len());
    }
    assert_eq!((most_charged, charged.len()), (3, 3));
}

#[tokio::test]
async fn a_burst_of_submits_stops_at_the_maximum_of_active_tasks() {
    let (_site, _, ana) = start_with_drained_vc(json!({"maximums": {"activeTasksPerUser": 5}})).await;

    let outcomes = join_all((0..30).map(|_| ana.try_submit(script_spec("true"), ""))).await;
    let (accepted, refused): (Vec<_>, Vec<_>) = outcomes.into_iter().partition(Result::is_ok);
    assert_eq!(accepted.len(), 5);
    for status in refused.into_iter().map(Result::unwrap_err) {
        assert_eq!(status.code(), Code::ResourceExhausted);
        assert_contains(status.message(), "ana has 5 tasks in team that have not ended, and the maximum is 5");
    }

    ana.kill(&accepted[0].as_ref().unwrap().id).await;
    ana.submit(script_spec("true")).await;
    assert_eq!(ana.call("GetVirtualCluster", json!({})).await["usage"]["activeTasks"], "5");
}

#[tokio::test]
async fn a_submit_and_the_deletion_of_its_virtual_cluster_never_both_succeed() {
    let (_site, admin, _) = start_with_drained_vc(json!({})).await;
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
    let (site, admin) = Site::started().await;
    let mut rng = fastrand::Rng::with_seed(hostile::fuzz_seed());
    let id = admin.submit(script_spec("echo \"$YARD_REPORT_TOKEN\"; sleep 300")).await;
    admin.wait_for_log_text(&id, "\n").await;
    admin.wait_for_ready_attempt(&id, 1).await;
    let job_client = admin.with_token(admin.log(&id).await.trim());

    for (name, client) in [("ReportProgress", &job_client), ("Exec", &admin), ("Tunnel", &admin)] {
        let rpc = all_rpcs().into_iter().find(|rpc| rpc.name() == name).unwrap();
        let answers = hostile::fuzz_rpc(client, &rpc, &id, &mut rng).await;
        assert!(name == "Tunnel" || answers[0].ends_with("Ok None"), "{answers:?}");
    }

    // Whatever was reported can still be read.
    admin.metric_series(&id, "x").await;
    assert!(!site.server.log().contains("panicked"));
}
