//! These tests check what the server reports, and when it gives up, if a pod does not start.

use std::fs;

use k8s_openapi::api::core::v1::ResourceQuota;
use kube::{Api, api::DeleteParams};
use marshalyard::proto::{Reason, ReplicaState, TaskState, WatchReadinessRequest};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{
    proxy::{ApiCall, Fault},
    site::{Site, test_cluster_command},
    support::*,
};

#[tokio::test]
async fn every_form_of_waiting_shows_the_clusters_reason_and_ends_at_the_deadline() {
    let mut site = Site::new().await;
    site.server.config["tasks"] = json!({"start_deadline": "40s", "stop_deadline": "1s"});
    let proxy = site.add_proxy().await;
    let mut silent_node_spec = site.add_fake_node().await;
    silent_node_spec["grace_period"] = json!("1s");
    let client = site.server.start().await;

    let add_volume =
        |pod: &mut Value| pod["spec"]["volumes"][0] = json!({"name": "volume-0", "configMap": {"name": "missing"}});
    // A new namespace may refuse its first pod, which would use up the fault below. So one job runs first.
    client.run_and_get_log(script_spec("true")).await;
    proxy.inject(ApiCall::CreatePod, 1, Fault::Rewrite(add_volume));
    let unmounted = client.submit(script_spec("true")).await;
    proxy.wait_for_fault_hits(1).await;
    let no_image = client.submit(json!({"script": "true", "image": "127.0.0.1:1/no-such:1"})).await;
    let unplaced = client.submit(json!({"script": "true", "node_selector": {"no": "such"}})).await;
    let on_silent_node = client.submit(silent_node_spec).await;

    let readiness = client.tasks().watch_readiness(WatchReadinessRequest { task_id: no_image.clone() }).await;
    let cases = [
        (&no_image, Reason::ImageUnavailable, "127.0.0.1:1/no-such"),
        (&unplaced, Reason::Unschedulable, "didn't match Pod's node affinity/selector"),
        (&unmounted, Reason::VolumeProblem, "configmap \"missing\" not found"),
    ];

    for (id, reason, expected_message) in cases {
        assert_contains(
            client.wait_for_task(id, "held up", |task| task.reason() == reason).await.message,
            expected_message,
        );
    }
    for (id, reason, expected_message) in cases {
        let task = client.wait_for_state(id, TaskState::Failed).await;
        assert_eq!((task.reason(), task.exit_code, task.attempts.len()), (reason, None, 1));
        assert!(
            task.message.starts_with("It did not start within 40s.") && task.message.contains(expected_message),
            "{}",
            task.message
        );
        assert_contains(client.warnings(id).await.concat(), expected_message);
    }

    assert_contains(collect_stream(readiness).await.unwrap_err().message(), "Check the spec's `image`");
    assert!(client.events(&no_image).await.iter().any(|event| event.replica_state() == ReplicaState::Pulling));

    let task = client.wait_for_state(&on_silent_node, TaskState::Failed).await;
    assert_eq!((task.reason(), task.attempts[0].replicas[0].node.as_str()), (Reason::StartDeadline, site.namespace()));
    assert_eq!(site.replicas().await, Vec::<String>::new());
}

#[tokio::test]
async fn a_pod_that_the_cluster_forbids_fails_with_the_clusters_message() {
    let (site, client) = Site::started().await;
    site.enforce_restricted_pod_security().await;

    let task = client.wait_for_state(&client.submit(script_spec("true")).await, TaskState::Failed).await;
    assert_eq!((task.reason(), task.attempts.len()), (Reason::ApiRefused, 1));
    assert!(
        task.message.contains("`pod.restricted=true`") && task.message.contains("violates PodSecurity"),
        "{}",
        task.message
    );
}

#[tokio::test]
async fn a_volume_problem_and_an_internal_fault_are_told_apart_from_a_refusal() {
    let mut site = Site::new().await;
    let proxy = site.add_proxy().await;
    let client = site.server.start().await;
    client.run_and_get_log(script_spec("true")).await;

    let lose_volume = Fault::Rewrite(|pod| pod["spec"]["volumes"] = json!([]));
    let malformed = Fault::Rewrite(|pod| pod["spec"]["containers"] = json!("none"));
    for (fault, reason, expected_message) in
        [(lose_volume, Reason::VolumeProblem, "volume problem"), (malformed, Reason::Internal, "fault in Marshalyard")]
    {
        proxy.inject(ApiCall::CreatePod, 1, fault);
        let task = client.wait_for_state(&client.submit(script_spec("true")).await, TaskState::Failed).await;
        assert_eq!(task.reason(), reason);
        assert_contains(task.message, expected_message);
    }
}

#[tokio::test]
async fn a_job_outlasts_a_full_resource_quota_at_no_cost() {
    let mut site = Site::new().await;
    site.server.config["tasks"] = json!({"max_faults": 0, "retry_backoff": "200ms"});
    let quotas = Api::<ResourceQuota>::namespaced(site.cluster.clone(), site.namespace());
    site.add_resource_quota("none", json!({"pods": "0"})).await;
    let client = site.server.start().await;

    let id = client.submit(script_spec("true")).await;
    let task = client
        .wait_for_task(&id, "refused", |task| task.attempt_number() == 1 && task.state() == TaskState::Queued)
        .await;
    assert_eq!((task.attempts[0].reason(), task.retries, task.faults), (Reason::NamespaceQuota, 0, 0));
    assert_contains(&task.attempts[0].message, "exceeded quota: none");

    quotas.delete("none", &DeleteParams::default()).await.unwrap();
    client.wait_for_state(&id, TaskState::Succeeded).await;
}

/// A script that fills the folder `bin` with busybox and its commands.
pub const INSTALL_BUSYBOX: &str =
    "cp /bin/busybox bin; for name in $(busybox --list); do [ -e bin/$name ] || ln -s busybox bin/$name; done";

#[tokio::test]
async fn a_missing_helper_image_is_named_and_the_job_runs_once_the_node_has_it() {
    let mut site = Site::new().await;
    let image = site.server.config["kubernetes"]["helper_image"].take();
    let late_image = format!("127.0.0.1:1/{}:1", site.namespace());
    site.server.config["kubernetes"]["helper_image"] = json!(late_image);
    let admin = site.server.start().await;

    let id = admin.submit(json!({"script": "echo ran", "image": image})).await;
    let task = admin.wait_for_task(&id, "stuck", |task| task.reason() == Reason::ImageUnavailable).await;
    assert_contains(&task.message, &late_image);
    site.wait_for_program_end(&task).await;

    let root = site.server.folder.path().join("image");
    fs::create_dir_all(root.join("bin")).unwrap();
    FinishedCommand::run(Command::new("sh").args(["-ec", INSTALL_BUSYBOX]).current_dir(&root)).await.expect_success();
    FinishedCommand::run(&mut test_cluster_command(&["load", &late_image, root.to_str().unwrap()]))
        .await
        .expect_success();
    assert_eq!(admin.wait_for_state(&id, TaskState::Succeeded).await.retries, 0);
    assert_eq!(admin.log(&id).await, "ran\n");
}
