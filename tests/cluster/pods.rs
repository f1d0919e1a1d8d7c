//! These tests check what the server's pods contain, and how many of them run at once.

use k8s_openapi::api::core::v1::{Node, Service};
use kube::{
    Api,
    api::{ListParams, PostParams},
};
use marshalyard::{
    launcher::{
        ReplicaDefiner,
        kubernetes::{KubernetesLauncher, KubernetesSettings},
    },
    proto::{Reason, TaskState},
};
use serde_json::{Value, json};

use crate::{
    proxy::{ALWAYS, ApiCall, Fault},
    site::{ALL_GPUS_LOCK, Site, main_container, object_from_json, pod_name},
    support::*,
};

#[tokio::test]
async fn on_sqlite_too_a_job_survives_a_crash_and_its_log_outlives_its_pod() {
    let mut site = Site::new().await;
    site.server.config["database_url"] = Value::Null;
    let client = site.server.start().await;
    let id = client.submit(script_spec(&format!("echo before; {WAIT_FOR_GATE}; echo after"))).await;
    client.wait_for_log_text(&id, "before").await;
    let task = client.get(&id).await;
    site.server.crash().await;
    site.open_gate(&task).await;

    // The server refuses to change launchers while a task is live on Kubernetes.
    site.server.config["launcher"] = json!("local");
    let refusal = FinishedCommand::run(&mut site.server.serve_command("127.0.0.1:0")).await.expect_failure();
    assert_contains(refusal, "start with --launcher kubernetes");

    site.server.config["launcher"] = json!("kubernetes");
    let client = site.server.start().await;
    assert_eq!(client.wait_for_state(&id, TaskState::Succeeded).await.attempts.len(), 1);
    assert_eq!((site.replicas().await, client.log(&id).await), (vec![], "before\nafter\n".into()));
}

#[tokio::test]
async fn resources_and_placement_reach_the_pod_exactly() {
    let mut site = Site::new().await;
    site.server.config["kubernetes"]["gpu_type_label"] = json!("kubernetes.io/os");
    let client = site.server.start().await;

    let exists = json!([{"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "Exists"}]}]);
    let apart = json!({"topologyKey": "kubernetes.io/hostname", "labelSelector": {"matchLabels": {"a": "b"}}});
    let affinity = json!({
        "nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": exists}},
        "podAntiAffinity": {
            "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 5, "podAffinityTerm": apart}],
        },
    });
    let toleration = json!({"key": "spot", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 60});
    let resources = json!({"cpu": "0.5", "memory": "1.5Gi", "gpu_type": "linux"});
    let job = json!({
        "script": "sleep 300",
        "resources": resources,
        "affinity": affinity,
        "tolerations": [toleration],
        "grace_period": "2m",
    });
    let task = client.wait_for_state(&client.submit(job).await, TaskState::Running).await;

    let pod = json!(site.pods.get(&pod_name(&task)).await.unwrap());
    let pod_spec = &pod["spec"];
    let memory = "1610612736";
    assert_eq!(
        main_container(&pod)["resources"],
        json!({"requests": {"cpu": "500m", "memory": memory}, "limits": {"memory": memory}})
    );
    assert_eq!((&pod_spec["affinity"], &pod_spec["tolerations"][0]), (&affinity, &toleration));
    assert_eq!(
        (&pod_spec["nodeSelector"], &pod_spec["terminationGracePeriodSeconds"]),
        (&json!({"kubernetes.io/os": "linux"}), &json!(125))
    );
    let stored: Value = serde_json::from_str(&task.attempts[0].replicas[0].definition).unwrap();
    assert_eq!(main_container(&stored)["command"], main_container(&pod)["command"]);
}

#[tokio::test]
async fn a_pod_has_shared_memory_and_neither_service_links_nor_a_token() {
    let mut site = Site::new().await;
    site.server.config["kubernetes"]["shared_memory"] = json!("200Mi");
    let service = object_from_json(json!({"metadata": {"name": "neighbour"}, "spec": {"ports": [{"port": 80}]}}));
    Api::<Service>::namespaced(site.cluster.clone(), site.namespace())
        .create(&PostParams::default(), &service)
        .await
        .unwrap();
    let client = site.server.start().await;

    let script = "grep ' /dev/shm ' /proc/mounts; env; ! grep serviceaccount /proc/mounts";
    let log = client.run_and_get_log(script_spec(script)).await;
    assert!(log.contains("/dev/shm tmpfs") && log.contains("size=204800k") && !log.contains("NEIGHBOUR"), "{log}");
}

#[tokio::test]
async fn a_pod_has_no_managed_fields_even_after_its_kubelet_has_written_its_status() {
    let mut site = Site::new().await;
    let client = site.server.start().await;
    let task = client.wait_for_state(&client.submit(script_spec("sleep 300")).await, TaskState::Running).await;
    assert_eq!(site.pods.get(&pod_name(&task)).await.unwrap().metadata.managed_fields, None);
}

#[tokio::test]
async fn a_job_ends_with_its_own_container_while_a_sidecar_runs_on() {
    let mut site = Site::new().await;
    let proxy = site.add_proxy().await;
    let inject_sidecar = |pod: &mut Value| {
        let containers = pod["spec"]["containers"].as_array_mut().unwrap();
        containers.insert(0, json!({"name": "a-proxy", "image": containers[0]["image"], "command": ["sleep", "300"]}));
    };
    proxy.inject(ApiCall::CreatePod, ALWAYS, Fault::Rewrite(inject_sidecar));
    let client = site.server.start().await;

    assert_eq!(client.run_and_get_log(json!({"command": ["echo", "ours"]})).await, "ours\n");
    assert_eq!(site.replicas().await, Vec::<String>::new());
}

#[tokio::test]
async fn jobs_wait_their_turn_for_gpus_and_one_that_fits_no_node_blocks_nobody() {
    let _gpus = ALL_GPUS_LOCK.lock().await;
    let (site, client) = Site::started().await;
    let nodes = Api::<Node>::all(site.cluster.clone()).list(&ListParams::default()).await.unwrap();
    let gpus_of = |node: &Node| json!(node)["status"]["allocatable"]["nvidia.com/gpu"].as_str()?.parse::<i32>().ok();
    let gpus: Vec<_> = nodes.iter().filter_map(gpus_of).collect();
    let job = |gpus: i32| json!({"script": "echo [$NVIDIA_VISIBLE_DEVICES]; sleep 300", "resources": {"gpus": gpus}});

    let too_big = client.submit(job(gpus.iter().max().expect("no node has GPUs") + 1)).await;
    let mut holders = Vec::new();
    for node_gpus in gpus {
        holders.push(client.wait_for_state(&client.submit(job(node_gpus)).await, TaskState::Running).await);
    }
    let waiting = client.submit(job(1)).await;
    client.wait_for_log_text(&holders[0].id, "]").await;
    assert_ne!(client.log(&holders[0].id).await, "[void]\n");
    assert_eq!(
        (client.get(&waiting).await.reason(), site.replicas().await.len()),
        (Reason::AwaitingCapacity, holders.len())
    );

    client.kill(&holders[0].id).await;
    client.wait_for_state(&waiting, TaskState::Running).await;
    assert_eq!(client.get(&holders[0].id).await.state(), TaskState::Killed);
    let task = client.get(&too_big).await;
    assert_eq!((task.state(), task.reason()), (TaskState::Queued, Reason::ExceedsCapacity));
}

#[tokio::test]
async fn pods_in_a_former_namespace_are_still_followed_and_a_missing_namespace_is_created() {
    let (mut site, client) = Site::started().await;
    let task = client.wait_for_state(&client.submit(script_spec(WAIT_FOR_GATE)).await, TaskState::Running).await;

    site.server.crash().await;
    let namespaces = Api::<k8s_openapi::api::core::v1::Namespace>::all(site.cluster.clone());
    let new = format!("{}-new", site.namespace());
    site.server.config["kubernetes"]["namespace"] = json!(new);
    let client = site.server.start().await;
    namespaces.delete(&new, &Default::default()).await.unwrap();

    site.open_gate(&task).await;
    client.wait_for_state(&task.id, TaskState::Succeeded).await;
    assert_eq!(site.replicas().await, Vec::<String>::new());
}

#[tokio::test]
async fn the_gpu_resource_has_the_name_that_the_configuration_gives_it() {
    let mut site = Site::new().await;
    site.server.config["kubernetes"]["gpu_resource"] = json!("example.com/tpu");
    let store = site.store().await;
    let task = store_task(&store, "admin", json!({"script": "true", "resources": {"gpus": 1}})).await;
    let settings = KubernetesSettings {
        gpu_resource: "example.com/tpu".into(),
        namespace: Some(site.namespace().into()),
        ..KubernetesSettings::default()
    };
    let launcher = KubernetesLauncher::connect(&settings, store.installation_id()).await.unwrap();

    let plan = plan_next_attempt(&store, &task).await;
    assert_contains(&launcher.define_replicas(&plan).replicas[0], r#""limits":{"example.com/tpu":"1"}"#);

    let client = site.server.start().await;
    let task = client.wait_for_task(&task.id, "unplaceable", |task| task.reason() == Reason::ExceedsCapacity).await;
    assert_contains(task.message, "it needs 1 GPU, and the largest node has 0 GPUs");
}

#[tokio::test]
async fn a_commands_end_marker_is_written_even_if_its_input_ends_while_the_output_pipe_is_full() {
    let (_site, client) = Site::started().await;
    let exec_wrapper =
        include_str!("../../src/launcher/kubernetes/session/exec_wrapper.sh").replace("sleep 60", "true");
    // The wrapper script runs each `yard exec` command in a pod, and is passed here in `$KEEPER`. The command fills the
    // pipe, and its input ends before anything reads from the pipe. The wrapper must still write its end marker, which
    // is its first argument (`word`) followed by the exit code.
    let fill = r#"sleep 1 | sh -c "$KEEPER" sh word head -c 65536 /dev/zero 2>/dev/null | (sleep 2; tail -c 7)"#;
    assert_eq!(client.run_and_get_log(json!({"script": fill, "env": {"KEEPER": exec_wrapper}})).await, "word000");
}
