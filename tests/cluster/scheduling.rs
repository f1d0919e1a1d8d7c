//! These tests run Marshalyard's scheduler together with Kubernetes' scheduler. They cover borrowing GPUs beyond a
//! quota, preemption, packing jobs onto few nodes, pinning a pod to the node that Marshalyard chose, and pods of other
//! workloads.

use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{
    Api,
    api::{DeleteParams, PostParams},
};
use marshalyard::proto::{Reason, Task, TaskState};
use serde_json::{Value, json};

use crate::{
    proxy::{ApiCall, Fault},
    site::{ALL_GPUS_LOCK, Site, object_from_json, pod_name},
    support::*,
};

#[tokio::test]
async fn a_vc_borrows_all_gpus_gives_back_just_enough_and_resumes_from_its_checkpoints() {
    let _gpus = ALL_GPUS_LOCK.lock().await;
    let mut site = Site::new().await;
    site.server.config["scheduler"] = json!({"min_run_time": "1s"});
    let admin = site.server.start().await;
    admin.add_folder_storages(&site.server).await;
    admin.update_vc(json!({"name": "default", "quota": {"gpus": {"any": 2}}}), "").await;
    admin.add_vc(json!({"name": "b", "quota": {"gpus": {"any": 6}}})).await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let ben = admin.add_member("ben", "USER", "b").await;

    // Ana's four preemptible jobs take all eight GPUs.
    let train = with_report_functions(
        r#"step=$(cat "${YARD_LATEST_CHECKPOINT:-/dev/null}"); step=${step:-0}
        trap 'echo $step >"$YARD_CHECKPOINT_DIR/at-$step"; report $step "\"checkpoint\": \"at-$step\""; echo "saved $step"; exit' TERM
        echo "from $step"; while :; do step=$((step + 1)); sleep 0.2; done"#,
    );
    let mut borrowers = Vec::new();
    for _ in 0..4 {
        let spec =
            json!({"script": train, "preemptible": true, "resources": {"gpus": 2}, "checkpointDir": "/job/saved"});
        borrowers.push(ana.submit(spec).await);
    }
    for id in &borrowers {
        ana.wait_for_log_text(id, "from 0").await;
    }
    let usage = admin.call("GetVirtualCluster", json!({"name": "default"})).await["usage"]["gpus"][0].take();
    assert_eq!(usage["preemptible"], "8");

    // Ben's job needs three GPUs within his quota, so exactly two of ana's jobs are preempted.
    let preemptor_id = ben.submit(json!({"script": WAIT_FOR_GATE, "resources": {"gpus": 3}})).await;
    let preemptor = ben.wait_for_state(&preemptor_id, TaskState::Running).await;
    let tasks = futures::future::join_all(borrowers.iter().map(|id| ana.get(id))).await;
    let (victims, spared): (Vec<Task>, Vec<_>) = tasks.into_iter().partition(|task| task.state() == TaskState::Queued);
    assert_eq!((victims.len(), spared.len()), (2, 2));

    // Once ben's job has ended, each victim resumes from the step that it saved.
    site.open_gate(&preemptor).await;
    ben.wait_for_state(&preemptor.id, TaskState::Succeeded).await;
    for victim in &victims {
        let log = ana.log(&victim.id).await;
        let step = log.lines().find_map(|line| line.strip_prefix("saved ")).unwrap_or_else(|| panic!("{log}"));
        ana.wait_for_log_text(&victim.id, &format!("from {step}\n")).await;
        let task = ana.wait_for_ready_attempt(&victim.id, 2).await;
        assert!(
            step != "0" && (task.retries, task.faults, task.attempts[0].reason()) == (0, 0, Reason::Preempted),
            "{task:?}"
        );
    }
    for task in spared {
        assert_eq!((ana.get(&task.id).await.attempt_number(), &*ana.log(&task.id).await), (1, "from 0\n"));
    }

    // Ben's GPU hours cover exactly the time of his attempt.
    let attempt = ben.get(&preemptor.id).await.attempts.remove(0);
    let [start, end] =
        [attempt.create_time, attempt.end_time].map(|time| marshalyard::domain::base::time::from_proto(time).unwrap());
    let hours = ben.call("ListUsage", json!({"since": "2020-01-01T00:00:00Z"})).await["records"][0]["gpuHours"].take();
    assert_eq!(hours, json!((3 * (end.as_millisecond() - start.as_millisecond())) as f64 / 3_600_000.0));

    for id in &borrowers {
        ana.kill(id).await;
    }
    wait_until("the pods to go", async || site.replicas().await.is_empty()).await;
}

/// Waits until Kubernetes has bound the task's pod, and returns the node's name.
async fn wait_for_bound_node(site: &Site, client: &Client, id: &str) -> String {
    let is_placed = |task: &Task| task.attempts.last().is_some_and(|attempt| !attempt.replicas[0].node.is_empty());
    let task = client.wait_for_task(id, "placed", is_placed).await;
    site.pods.get(&pod_name(&task)).await.unwrap().spec.unwrap().node_name.unwrap()
}

/// Kubernetes' scheduler alone would spread the pods over both nodes. The test uses its own name for the GPU resource,
/// so that no other test's server counts these GPUs.
#[tokio::test]
async fn small_jobs_are_bound_to_one_node_which_leaves_the_other_whole_and_other_peoples_pods_count() {
    let mut site = Site::new().await;
    let resource = format!("example.com/{}", site.namespace());
    let node_names = [site.namespace().to_owned(), site.second_namespace()];
    site.server.config["kubernetes"]["gpu_resource"] = json!(resource);
    let client = site.server.start().await;
    client.run_and_get_log(script_spec("true")).await;

    let capacity = json!({"pods": "20", "cpu": "16", &resource: "8"});
    let status =
        json!({"capacity": capacity, "allocatable": capacity, "conditions": [{"type": "Ready", "status": "True"}]});
    for name in &node_names {
        let taints = json!([{"key": "pretend", "effect": "NoSchedule"}]);
        let node = json!({
            "metadata": {"name": name, "labels": {"pretend": name}},
            "spec": {"taints": taints},
            "status": status,
        });
        Api::<Node>::all(site.cluster.clone()).create(&PostParams::default(), &object_from_json(node)).await.unwrap();
    }

    let _heartbeats = Vec::from_iter(node_names.iter().map(|name| site.send_heartbeats_for(name)));

    let tolerations = json!([{"operator": "Exists"}]);
    let job =
        |gpus: u8| json!({"command": ["true"], "resources": {"gpus": gpus, "cpu": "1"}, "tolerations": tolerations});
    let explain = async |spec| {
        client.call("SubmitJob", json!({"spec": spec, "validateOnly": true})).await["job"]["task"]["explanation"].take()
    };
    let mut gang = job(8);
    gang["pytorch"] = json!({"nodes": 2});
    wait_until("both nodes to be known", async || explain(gang.clone()).await["wait"] == "WAIT_NOTHING").await;
    for gpus in [1, 2, 1, 2] {
        assert_eq!(wait_for_bound_node(&site, &client, &client.submit(job(gpus)).await).await, node_names[0]);
    }

    // Another workload's pod takes one GPU of the empty node, so a job of eight has to wait.
    let container = json!({"name": "c", "image": "none", "resources": {"limits": {&resource: "1"}}});
    let spec = json!({"nodeName": node_names[1], "containers": [container], "tolerations": [{"operator": "Exists"}]});
    site.create::<Pod>(json!({"metadata": {"name": "foreign"}, "spec": spec})).await;
    wait_until("the other pod to count", async || explain(job(8)).await["wait"] == "WAIT_NODES").await;
    let large = client.submit(job(8)).await;
    let summary = client.call("ExplainTask", json!({"id": large})).await["explanation"]["summary"].to_string();
    assert_contains(&summary, "It needs 8 GPUs on one node, and no node has more than 7 free, of 9 in all");
    assert_contains(summary, "Pods that are not Marshalyard's hold 1.");

    site.pods.delete("foreign", &DeleteParams::default().grace_period(0)).await.unwrap();
    assert_eq!(wait_for_bound_node(&site, &client, &large).await, node_names[1]);
}

#[tokio::test]
async fn a_pod_that_kubernetes_keeps_off_its_node_is_tried_again_unpinned_at_no_cost() {
    let mut site = Site::new().await;
    site.server.config["tasks"]["pin_deadline"] = json!("1s");
    let proxy = site.add_proxy().await;
    let client = site.server.start().await;
    client.run_and_get_log(script_spec("true")).await;

    let make_unplaceable = |pod: &mut Value| pod["spec"]["nodeSelector"] = json!({"no": "such"});
    proxy.inject(ApiCall::CreatePod, 1, Fault::Rewrite(make_unplaceable));
    let task = client.wait_for_state(&client.submit(script_spec("true")).await, TaskState::Succeeded).await;

    let [first, second] = &task.attempts[..] else { panic!("{task:?}") };
    assert_eq!(
        (first.pinned, first.reason(), second.pinned, task.retries, task.faults),
        (true, Reason::Misplaced, false, 0, 0)
    );
    assert_contains(&first.message, "didn't match Pod's node affinity/selector");
    assert_eq!(
        [first, second].map(|attempt| attempt.replicas[0].definition.contains("requiredDuringScheduling")),
        [true, false]
    );
}
