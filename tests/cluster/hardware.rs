//! These tests check that pods get the devices, the GPU resources and the racks that Marshalyard's scheduler chose, on
//! nodes that advertise pretend devices.

use std::collections::BTreeSet;

use marshalyard::proto::{Reason, Task, TaskState};
use serde_json::{Value, json};

use crate::{
    site::{Site, kubectl, main_container},
    support::*,
    workers::WorkerNodes,
};

/// Makes a node offer more resources, and waits until its kubelet counts them as allocatable.
async fn offer(node: &str, resources: Value) {
    let patch = json!({"status": {"capacity": resources}}).to_string();
    kubectl(&["patch", "node", node, "--subresource", "status", "--type", "merge", "-p", &patch]).await;
    let name = resources.as_object().unwrap().keys().next().unwrap();
    let is_allocatable =
        async || kubectl(&["get", "node", node, "-o", "jsonpath={.status.allocatable}"]).await.contains(name);
    wait_until("the node's new resources", is_allocatable).await;
}

fn first_pod(task: &Task) -> Value {
    serde_json::from_str(&task.attempts[0].replicas[0].definition).unwrap()
}

#[tokio::test]
async fn a_gpu_type_brings_its_network_and_a_slice_shares_its_node_and_devices_are_counted() {
    let mut site = Site::new().await;
    site.server.config["kubernetes"]["gpu_resource"] = json!("example.com/whole");
    site.server.config["kubernetes"]["gpu_types"] = json!({
        "h100": {
            "min_gpus": 2,
            "extended_per_gpu": {"example.com/efa": 4},
            "env": {"FI_PROVIDER": "efa", "NCCL_DEBUG": "WARN"},
            "annotations": {"example.com/networks": "fast"},
        },
        "slice": {"resource": "example.com/mig-1g.10gb"},
    });
    let admin = site.server.start().await;
    let workers = WorkerNodes::boot(&site, &admin, 1, &[]).await;
    let node = &workers.names()[0];
    kubectl(&["label", "node", node, "nvidia.com/gpu.product=h100"]).await;
    offer(
        node,
        json!({"example.com/whole": "2", "example.com/mig-1g.10gb": "7", "example.com/efa": "8", "rdma/hca": "1"}),
    )
    .await;

    let with_device = json!({"script": "sleep 600", "resources": {"extended": {"rdma/hca": "1"}}});
    let refusal = admin.call_expecting_error("SubmitJob", json!({"spec": with_device})).await;
    assert_contains(refusal, "rdma/hca is not allowed in virtual cluster default");
    let allowed = ["rdma/hca", "example.com/whole"];
    admin
        .update_vc(json!({"name": "default", "allowedExtendedResources": allowed, "pod": {"ipcLock": true}}), "")
        .await;
    let past_the_quota = json!({"script": "true", "resources": {"extended": {"example.com/whole": "1"}}});
    assert_contains(
        admin.call_expecting_error("SubmitJob", json!({"spec": past_the_quota})).await,
        "is a GPU resource",
    );

    // Bit 14 of the capabilities is IPC_LOCK.
    let script =
        "echo $FI_PROVIDER $NCCL_DEBUG $((0x$(awk '/CapEff/ { print $2 }' /proc/self/status) >> 14 & 1)); sleep 600";
    let whole = admin.submit(json!({"script": script, "resources": {"gpus": 2}, "env": {"NCCL_DEBUG": "INFO"}})).await;
    admin.wait_for_log_text(&whole, "efa INFO 1\n").await;
    let pod = first_pod(&admin.get(&whole).await);
    assert_eq!(main_container(&pod)["resources"]["limits"], json!({"example.com/whole": "2", "example.com/efa": "8"}));
    assert_eq!(pod["metadata"]["annotations"]["example.com/networks"], "fast");

    let slices = admin.submit(json!({"script": "true", "resources": {"gpus": 7, "gpuType": "slice"}})).await;
    let pod = first_pod(&admin.wait_for_state(&slices, TaskState::Succeeded).await);
    assert_eq!(main_container(&pod)["resources"]["limits"], json!({"example.com/mig-1g.10gb": "7"}));

    let holder = admin.submit(with_device.clone()).await;
    admin.wait_for_state(&holder, TaskState::Running).await;
    let waiting = admin.submit(with_device).await;
    assert_contains(site.server.run_yard(&["explain", &waiting]).await.expect_success(), "needs 1 of rdma/hca");
    admin.kill(&holder).await;
    assert_eq!(admin.wait_for_state(&waiting, TaskState::Running).await.attempt_number(), 1);
}

#[tokio::test]
async fn a_gang_stays_in_one_rack_whether_marshalyard_or_kubernetes_chooses_its_nodes() {
    let mut site = Site::new().await;
    site.server.config["scheduler"]["topology"] = json!([{"name": "rack", "label": "example.com/rack"}]);
    let mut admin = site.server.start().await;
    let workers = WorkerNodes::boot(&site, &admin, 3, &[]).await;
    workers.put_in_racks(&["east", "west", "east"]).await;
    let names = workers.names();
    let east = BTreeSet::from([names[0].clone(), names[2].clone()]);
    let nodes_of =
        |task: &Task| BTreeSet::from_iter(task.attempts[0].replicas.iter().map(|replica| replica.node.clone()));
    let gang = |nodes: u8, topology: Value| {
        let resources = workers.whole_node();
        json!({"script": "true", "pytorch": {"nodes": nodes}, "resources": resources, "topology": topology})
    };

    let misspelt = json!({"spec": gang(2, json!({"required": "rak"}))});
    assert_contains(admin.call_expecting_error("SubmitJob", misspelt).await, "the levels are rack");
    let too_large = admin.submit(gang(3, json!({"required": "rack"}))).await;
    admin.wait_for_task(&too_large, "set aside", |task| task.reason() == Reason::ExceedsCapacity).await;
    let explanation = async || admin.call("ExplainTask", json!({"id": too_large})).await.to_string();
    wait_until("the racks to be known", async || explanation().await.contains("more than 2 of its 3")).await;
    // An attempt may create its Service while its task is being explained, which is no reason why it cannot start.
    let service = format!("yard-{}-1", too_large.replace('-', ""));
    kubectl(&["create", "service", "clusterip", &service, "--clusterip=None", "-n", site.namespace()]).await;
    assert_contains(explanation().await, "more than 2 of its 3");
    kubectl(&["delete", "service", &service, "-n", site.namespace()]).await;
    admin.kill(&too_large).await;

    let id = admin.submit(gang(2, json!({}))).await;
    assert_eq!(nodes_of(&admin.wait_for_state(&id, TaskState::Succeeded).await), east);
    assert!(admin.events(&id).await.iter().any(|event| event.message == "Starting attempt 1 in rack east."));

    // Kubernetes would spread small pods over all three nodes.
    site.server.crash().await;
    site.disable_node_fit();
    admin = site.server.start().await;
    let id = admin.submit(json!({"script": "true", "pytorch": {"nodes": 4}, "topology": {"required": "rack"}})).await;
    let nodes = nodes_of(&admin.wait_for_state(&id, TaskState::Succeeded).await);
    assert!(nodes.is_subset(&east) || nodes.is_disjoint(&east), "{nodes:?}");
}
