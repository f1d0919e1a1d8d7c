//! These tests cover jobs with several pods, in situations that only a real cluster produces.

use k8s_openapi::api::core::v1::{Node, ResourceQuota, Service};
use kube::{
    Api,
    api::{DeleteParams, ListParams, Patch, PatchParams},
};
use marshalyard::proto::{Reason, ReplicaState, Task, TaskState};
use serde_json::{Value, json};

use crate::{site::Site, support::*};

async fn list_services(site: &Site) -> Vec<Service> {
    Api::namespaced(site.cluster.clone(), site.namespace()).list(&ListParams::default()).await.unwrap().items
}

/// Changes `spec` so that the replica with this role and index fits no node until `label_nodes` is called.
fn with_unplaceable_replica(site: &Site, mut spec: Value, role: &str, index: i32) -> Value {
    spec["roles"][role] = json!({"replicas": [{"index": index, "nodeSelector": {site.namespace(): "yes"}}]});
    spec
}

/// Gives every real node the label that `with_unplaceable_replica` asks for. The fake nodes of other tests have the
/// label `pretend`, and are left out.
async fn label_nodes(site: &Site) {
    let nodes = Api::<Node>::all(site.cluster.clone());
    for node in nodes.list_metadata(&ListParams::default().labels("!pretend")).await.unwrap() {
        let label = Patch::Merge(json!({"metadata": {"labels": {site.namespace(): "yes"}}}));
        nodes.patch(node.metadata.name.as_ref().unwrap(), &PatchParams::default(), &label).await.unwrap();
    }
}

/// Waits until the job is back in the queue for the first time. Checks that the job left no pod or Service, printed
/// nothing and used no retry.
async fn wait_for_clean_requeue(site: &Site, client: &Client, id: &str) -> Task {
    let task = client.wait_for_task(id, "requeued", |task| task.retry_time.is_some()).await;
    assert_eq!(
        (task.state(), task.retries, site.replicas().await, list_services(site).await),
        (TaskState::Queued, 0, vec![], vec![])
    );
    assert_eq!(client.log(id).await, "");
    task
}

#[tokio::test]
async fn a_quota_that_refuses_the_third_of_four_pods_requeues_the_whole_job_without_using_a_retry() {
    let mut site = Site::new().await;
    site.server.config["tasks"]["retry_backoff"] = json!("5s");
    let client = site.server.start().await;
    site.add_resource_quota("two", json!({"pods": "2"})).await;

    let id = client.submit(json!({"script": "echo ran", "pytorch": {"nodes": 4}})).await;
    let task = wait_for_clean_requeue(&site, &client, &id).await;
    let attempt = &task.attempts[0];
    assert!(attempt.reason() == Reason::NamespaceQuota && attempt.message.contains("exceeded quota: two"), "{task:?}");

    Api::<ResourceQuota>::namespaced(site.cluster.clone(), site.namespace())
        .delete("two", &DeleteParams::default())
        .await
        .unwrap();
    let task = client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!((task.faults, client.log(&id).await), (0, "ran\n".repeat(4)));
}

#[tokio::test]
async fn a_pod_that_is_never_placed_requeues_the_whole_job_without_using_a_retry() {
    let mut site = Site::new().await;
    site.server.config["tasks"] = json!({"placement_deadline": "4s", "retry_backoff": "5s"});
    site.disable_node_fit();
    let client = site.server.start().await;

    let spec = with_unplaceable_replica(&site, json!({"script": "echo ran", "pytorch": {"nodes": 3}}), "worker", 2);
    let id = client.submit(spec).await;
    let task = wait_for_clean_requeue(&site, &client, &id).await;
    assert_eq!(task.reason(), Reason::Unschedulable);
    assert!(
        task.message.contains("worker-2 has no node") && task.message.contains("node affinity/selector"),
        "{}",
        task.message
    );

    label_nodes(&site).await;
    client.wait_for_state(&id, TaskState::Succeeded).await;
}

#[tokio::test]
async fn workers_wait_for_a_chief_that_is_a_minute_late_and_then_reach_it_by_name() {
    let mut site = Site::new().await;
    site.disable_node_fit();
    let client = site.server.start().await;
    let script = r#"if [ $YARD_ROLE = chief ]; then for worker in 1 2; do echo hello | nc -l -p $YARD_PORT; done; exit; fi
        nslookup -type=a "${YARD_FIRST_PEER%:*}.$(awk '$1 == "search" { print $2 }' /etc/resolv.conf)" >/dev/null || exit 9
        until echo "from $YARD_INDEX" | nc "${YARD_FIRST_PEER%:*}" "${YARD_FIRST_PEER#*:}" 2>/dev/null; do sleep 0.2; done"#;
    let spec = with_unplaceable_replica(&site, json!({"script": script, "tensorflow": {"workers": 2}}), "chief", 0);
    let id = client.submit(spec).await;

    let states = |task: &Task| {
        Vec::from_iter(task.attempts.iter().flat_map(|attempt| &attempt.replicas).map(|replica| replica.state()))
    };
    let waiting = [ReplicaState::Created, ReplicaState::Placed, ReplicaState::Placed];
    client.wait_for_task(&id, "placed, except for the chief", |task| states(task) == waiting).await;

    // The headless Service that gives the replicas their names is created before any pod.
    let service = list_services(&site).await.remove(0);
    let spec = service.spec.unwrap();
    assert_eq!((spec.cluster_ip.as_deref(), spec.publish_not_ready_addresses), (Some("None"), Some(true)));
    let pods = site.pods.list(&ListParams::default()).await.unwrap();
    assert!(pods.iter().all(|pod| pod.metadata.creation_timestamp >= service.metadata.creation_timestamp));

    // The length of the delay is what is being tested.
    tokio::time::sleep(std::time::Duration::from_secs(60)).await;
    assert_eq!(states(&client.get(&id).await), waiting);

    label_nodes(&site).await;
    assert_eq!(client.wait_for_state(&id, TaskState::Succeeded).await.attempt_number(), 1);
    let log = client.log(&id).await;
    assert!(log.contains("from 0") && log.contains("from 1"), "{log}");
    assert_eq!(list_services(&site).await, []);
}

#[tokio::test]
async fn the_wait_for_peers_is_bounded_and_names_who_is_missing() {
    let mut site = Site::new().await;
    site.server.config["kubernetes"]["peer_timeout"] = json!("2s");
    site.server.config["tasks"]["max_faults"] = json!(0);
    site.disable_node_fit();
    let client = site.server.start().await;

    let spec = with_unplaceable_replica(&site, json!({"script": "true", "tensorflow": {"workers": 1}}), "chief", 0);
    let id = client.submit(spec).await;
    let task = client.wait_for_state(&id, TaskState::Failed).await;

    assert!(
        task.reason() == Reason::PeerUnreachable && task.message.contains("the name chief-0.yard-"),
        "{}",
        task.message
    );
}

#[tokio::test]
async fn a_retry_would_rather_avoid_the_node_that_failed_it_and_each_pod_has_its_own_placement() {
    let mut site = Site::new().await;
    site.disable_node_fit();
    let client = site.server.start().await;
    label_nodes(&site).await;

    let spec = json!({"script": "[ $YARD_ATTEMPT = 2 ]", "pytorch": {"nodes": 2}, "maxRetries": 1});
    let id = client.submit(with_unplaceable_replica(&site, spec, "worker", 1)).await;
    let task = client.wait_for_state(&id, TaskState::Succeeded).await;

    let pod = |attempt: usize, rank: usize| {
        serde_json::from_str::<Value>(&task.attempts[attempt].replicas[rank].definition).unwrap()["spec"].take()
    };
    let avoided = json!([{"key": "metadata.name", "operator": "NotIn", "values": [task.attempts[0].replicas[0].node]}]);
    for rank in 0..2 {
        assert_eq!(pod(0, rank)["affinity"], Value::Null);

        let retried_pod = pod(1, rank);
        let preferred = &retried_pod["affinity"]["nodeAffinity"]["preferredDuringSchedulingIgnoredDuringExecution"];
        assert_eq!(preferred[0]["preference"]["matchFields"], avoided);

        // Only the replica of rank 1 has a node selector, with one entry.
        let selectors_in_pod = retried_pod["nodeSelector"].as_object().unwrap().len();
        let selectors_in_task = task.attempts[1].replicas[rank].node_selector.len();
        assert_eq!((selectors_in_pod, selectors_in_task), (rank, rank));
    }
}

#[tokio::test]
async fn a_path_on_no_storage_is_refused_as_a_checkpoint_dir_and_cannot_be_copied_after_the_job_ends() {
    let (site, client) = Site::started().await;

    let request = json!({"spec": {"script": "true", "checkpointDir": "/tmp/saved"}});
    assert_contains(client.call_expecting_error("SubmitJob", request).await, "is on no storage");

    let id =
        client.wait_for_state(&client.submit(script_spec("touch /tmp/result")).await, TaskState::Succeeded).await.id;
    let refusal = site.server.run_yard(&["cp", &format!("{id}:/tmp/result")]).await.expect_failure();
    assert_contains(refusal, "is on no storage");
}
