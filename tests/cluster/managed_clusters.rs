//! These tests cover what managed clusters have and a bare cluster lacks: tainted GPU nodes, namespace policies,
//! autoscalers and proxies.

use k8s_openapi::api::core::v1::LimitRange;
use marshalyard::proto::{Reason, Task, TaskState};
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::{TcpListener, TcpStream},
};

use crate::{
    proxy::ApiCall,
    site::{Site, kubectl, main_container, pod_name},
    support::*,
    workers::WorkerNodes,
};

/// Runs a job with uploaded code, so that its pod has an init container. Returns the main container's resources.
async fn resources_of_a_job_with_code(site: &Site, client: &Client, flags: &[&str]) -> Value {
    std::fs::create_dir_all(site.server.folder.path().join("code")).unwrap();
    let arguments = [&["run", "--detach", "--code", "code"], flags, &["--", "sleep", "300"]].concat();
    let output = site.server.run_yard(&arguments).await.expect_success();
    let task = client.wait_for_state(output.trim(), TaskState::Running).await;

    let pod = json!(site.pods.get(&pod_name(&task)).await.unwrap());
    client.kill(&task.id).await;
    main_container(&pod)["resources"].clone()
}

#[tokio::test]
async fn pods_are_admitted_under_a_limit_range() {
    let (site, client) = Site::started().await;
    let limits = json!([{
        "type": "Container",
        "min": {"cpu": "10m", "memory": "16Mi"},
        "max": {"cpu": "400m", "memory": "1Gi"},
        "default": {"cpu": "50m", "memory": "256Mi"},
    }]);
    site.create::<LimitRange>(json!({"metadata": {"name": "team"}, "spec": {"limits": limits}})).await;

    let resources = resources_of_a_job_with_code(&site, &client, &["--cpu", "100m"]).await;
    assert_eq!((&resources["requests"]["cpu"], &resources["limits"]["cpu"]), (&json!("100m"), &json!("100m")));
    site.server.run_yard(&["shell", "start", "--detach"]).await.expect_success();

    let too_much = site.server.run_yard(&["run", "--dry-run", "--cpu", "1", "--", "true"]).await.expect_failure();
    assert_contains(too_much, "maximum cpu usage per Container is 400m");
    let submitted = site.server.run_yard(&["run", "--detach", "--cpu", "1", "--", "true"]).await;
    assert_contains(submitted.stderr, "maximum cpu usage per Container is 400m");
}

#[tokio::test]
async fn pods_are_admitted_under_a_quota_on_cpu_limits_and_a_spec_can_set_its_limit() {
    let (site, client) = Site::started().await;
    site.add_resource_quota("team", json!({"limits.cpu": "20"})).await;

    assert_eq!(resources_of_a_job_with_code(&site, &client, &[]).await["limits"]["cpu"], "1");
    let warnings = client.warnings(&client.list().await[0].id).await;
    assert_contains(warnings.concat(), "the limits CPU 1000m and memory none");

    let resources = resources_of_a_job_with_code(&site, &client, &["--set", "resources.cpu_limit=3"]).await;
    assert_eq!(resources, json!({"requests": {"cpu": "0"}, "limits": {"cpu": "3"}}));

    for mode in ["--dry-run", "--detach"] {
        let too_much = site.server.run_yard(&["run", mode, "--set", "resources.cpu_limit=20", "--", "true"]).await;
        let refusal = "can never fit the namespace's ResourceQuota: team allows less of limits.cpu";
        assert_contains(too_much.stderr, refusal);
        assert_eq!(too_much.exit_code == Some(0), mode == "--detach");
    }
}

#[tokio::test]
async fn a_quota_that_stays_too_small_adds_nothing_to_the_waiting_tasks() {
    let mut site = Site::new().await;
    let proxy = site.add_proxy().await;
    let client = site.server.start().await;
    site.add_resource_quota("team", json!({"pods": "1", "requests.cpu": "10m"})).await;
    let single_job = client.submit(json!({"command": ["true"], "resources": {"cpu": "20m"}})).await;
    let gang_job =
        client.submit(json!({"command": ["true"], "resources": {"cpu": "1m"}, "jax": {"processes": 2}})).await;

    let mut waiting = Vec::new();
    for id in [&single_job, &gang_job] {
        let is_refused =
            |task: &Task| task.state() == TaskState::Queued && task.reason() == Reason::ExceedsNamespaceQuota;
        waiting.push(client.wait_for_task(id, "refused", is_refused).await);
    }

    // While the quota is too small, the server keeps asking with dry runs. Their refusals must not change the stored tasks.
    let creates = proxy.call_count(ApiCall::CreatePod);
    wait_until("more tries", async || proxy.call_count(ApiCall::CreatePod) >= creates + 6).await;
    for task in waiting {
        assert_eq!(client.get(&task.id).await, task);
    }

    kubectl(&["delete", "resourcequota", "team", "--namespace", site.namespace()]).await;
    for id in [&single_job, &gang_job] {
        assert_eq!(client.wait_for_state(id, TaskState::Succeeded).await.attempts.len(), 2);
    }
}

#[tokio::test]
async fn a_task_that_a_quota_can_never_hold_does_not_use_up_its_owners_quota() {
    let _gpus = crate::site::ALL_GPUS_LOCK.lock().await;
    let (site, admin) = Site::started().await;
    admin.update_vc(json!({"name": "default", "quota": {"gpusPerUser": 1}}), "").await;
    let ana = admin.add_member("ana", "USER", "default").await;
    site.add_resource_quota("team", json!({"requests.cpu": "100m"})).await;
    let job = |cpu: &str| json!({"command": ["true"], "resources": {"cpu": cpu, "gpus": 1}});

    let too_large = ana.submit(job("200m")).await;
    ana.wait_for_task(&too_large, "set aside", |task| task.reason() == Reason::ExceedsNamespaceQuota).await;
    ana.wait_for_state(&ana.submit(job("10m")).await, TaskState::Succeeded).await;
}

#[tokio::test]
async fn the_doctor_and_a_dry_run_find_a_team_whose_pods_would_be_refused() {
    let (site, client) = Site::started().await;
    client.run_and_get_log(script_spec("true")).await;
    site.server.run_yard(&["run", "--dry-run", "--", "true"]).await.expect_success();

    let assert_refused_for = async |cause: &str| {
        assert_contains(site.server.run_yard(&["run", "--dry-run", "--", "true"]).await.expect_failure(), cause);
        let doctor = site.server.run_yard(&["doctor"]).await;
        assert_eq!(doctor.exit_code, Some(1));
        assert_contains(doctor.stdout, cause);
    };
    for (settings, cause) in [
        (json!({"runtimeClass": "missing"}), "RuntimeClass"),
        (json!({"serviceAccount": "missing"}), "service account"),
    ] {
        client.update_vc(json!({"name": "default", "pod": settings}), "pod").await;
        assert_refused_for(cause).await;
    }

    client.update_vc(json!({"name": "default"}), "pod").await;
    kubectl(&["label", "namespace", site.namespace(), "pod-security.kubernetes.io/enforce=restricted"]).await;
    wait_until("the label to count", async || site.server.run_yard(&["doctor"]).await.stdout.contains("PodSecurity"))
        .await;
    assert_refused_for("PodSecurity").await;
}

#[tokio::test]
async fn only_a_task_with_gpus_goes_to_a_node_with_the_gpu_taint_and_autoscalers_leave_it_alone() {
    let mut site = Site::new().await;
    // The test uses its own name for the GPU resource, so that no other test's server counts these GPUs.
    site.server.config["kubernetes"]["gpu_resource"] = json!("example.com/gpu");
    let client = site.server.start().await;
    let workers = WorkerNodes::boot(&site, &client, 1, &[]).await;
    let node = &workers.names()[0];
    kubectl(&["taint", "node", node, "example.com/gpu=present:NoSchedule"]).await;
    let gpus =
        json!({"status": {"capacity": {"example.com/gpu": "1"}, "allocatable": {"example.com/gpu": "1"}}}).to_string();
    kubectl(&["patch", "node", node, "--subresource", "status", "--type", "merge", "--patch", &gpus]).await;

    let with_gpu = client.submit(json!({"command": ["sleep", "300"], "resources": {"gpus": 1}})).await;
    let task = client.wait_for_state(&with_gpu, TaskState::Running).await;
    let without_gpu = client.submit(script_spec("true")).await;
    client.wait_for_task(&without_gpu, "unplaceable", |task| task.reason() == Reason::ExceedsCapacity).await;

    let metadata = json!(site.pods.get(&pod_name(&task)).await.unwrap().metadata);
    assert_eq!(metadata["annotations"]["karpenter.sh/do-not-disrupt"], "true");
    assert_eq!(metadata["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"], "false");
    assert_eq!(metadata["ownerReferences"][0]["name"], site.namespace());
}

#[tokio::test]
async fn the_server_reaches_kubernetes_through_the_proxy_that_its_environment_names() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut site = Site::new().await;
    site.server.env.push(("HTTPS_PROXY", format!("http://{}", listener.local_addr().unwrap())));
    site.server.env.extend(["NO_PROXY", "no_proxy"].map(|name| (name, String::new())));

    // This is a minimal HTTP CONNECT proxy, which records that it was used.
    let (proxy_used_sender, proxy_used) = tokio::sync::watch::channel(false);
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            proxy_used_sender.send_replace(true);
            tokio::spawn(async move {
                let mut lines = BufReader::new(socket).lines();
                let request = lines.next_line().await.unwrap().unwrap();
                while lines.next_line().await.unwrap().is_some_and(|header| !header.is_empty()) {}
                let mut api_server = TcpStream::connect(request.split(' ').nth(1).unwrap()).await.unwrap();
                let mut socket = lines.into_inner();
                socket.write_all(b"HTTP/1.1 200 OK\r\n\r\n").await.unwrap();
                tokio::io::copy_bidirectional(&mut socket, &mut api_server).await
            });
        }
    });

    assert_eq!(site.server.start().await.run_and_get_log(script_spec("echo through")).await, "through\n");
    assert!(*proxy_used.borrow());
}

#[tokio::test]
async fn a_task_that_can_never_run_is_warned_of_and_uses_none_of_its_owners_quota() {
    let (site, admin) = Site::started().await;
    admin.update_vc(json!({"name": "default", "quota": {"gpusPerUser": 1}}), "").await;

    let submission = site
        .server
        .run_yard(&["run", "--detach", "--gpus", "1", "--set", "resources.gpu_type=a1000", "--", "true"])
        .await;

    assert_contains(&submission.stderr, "warning: the task cannot start");
    admin.wait_for_task(submission.stdout.trim(), "unplaceable", |task| task.reason() == Reason::ExceedsCapacity).await;
    admin.run_and_get_log(json!({"script": "true", "resources": {"gpus": 1}})).await;
}
