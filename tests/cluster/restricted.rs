//! These tests cover what confines pods: the Pod Security level `restricted`, and NetworkPolicies.

use std::{fs, os::unix::fs::PermissionsExt};

use marshalyard::proto::{Reason, TaskState};
use serde_json::{Value, json};

use crate::{
    homes::add_vc_with_homes_on_a_claim,
    site::{Site, kubectl},
    support::*,
};

#[tokio::test]
async fn every_kind_of_task_of_a_restricted_virtual_cluster_passes_that_level() {
    let (site, admin) = Site::started().await;
    site.enforce_restricted_pod_security().await;
    fs::set_permissions(add_vc_with_homes_on_a_claim(&site, &admin).await, fs::Permissions::from_mode(0o777)).unwrap();
    let ana = admin.add_member("ana", "USER", "vision").await;

    let refused = ana.wait_for_state(&ana.submit(script_spec("true")).await, TaskState::Failed).await;
    assert!(refused.reason() == Reason::ApiRefused && refused.message.contains("PodSecurity"), "{refused:?}");

    site.server.run_yard(&["vc", "update", "vision", "--set", "pod.restricted=true"]).await.expect_success();
    let code = ana.upload_code(&tar_gz_archive(&[("note", b"packed\n")])).await.unwrap();
    let job = json!({
        "script": "echo $(id -u) $(cat note) | tee made",
        "code": code,
        "pytorch": {"nodes": 2},
        "logDir": "/job/logs",
    });
    let job = ana.try_submit(job, "").await.unwrap();
    let interactive_tasks =
        [job.tensorboard_id.clone(), ana.launch("Notebook", json!({})).await, ana.launch("Shell", json!({})).await];

    ana.wait_for_state(&job.id, TaskState::Succeeded).await;
    let log = ana.log(&job.id).await;
    assert_eq!(["1000 packed\n", "no right to make /job"].map(|text| log.matches(text).count()), [2, 2], "{log}");
    site.server.run_yard(&["cp", &format!("{}:made", job.id)]).await.expect_success();
    for id in interactive_tasks {
        ana.wait_for_task(&id, "ready", |task| task.ready).await;
    }

    admin.add_storage("vision", "host", "/srv").await;
    let host_mount_request = json!({"spec": {"script": "true", "mounts": [{"storage": "host"}]}});
    assert_contains(ana.call_expecting_error("SubmitJob", host_mount_request).await, "can mount only volume claims");
}

#[tokio::test]
async fn network_policies_let_a_jobs_replicas_reach_each_other_and_anyone_reach_an_exposed_port() {
    let mut site = Site::new().await;
    site.server.config["kubernetes"]["network_policies"] = json!(true);
    let admin = site.server.start().await;
    admin.update_vc(json!({"name": "default", "allowedServiceTypes": ["NodePort"]}), "").await;

    let port = json!({"name": "web", "port": 8000, "expose": "NodePort"});
    let id = admin.submit(json!({"script": "sleep 300", "pytorch": {"nodes": 2}, "ports": [port]})).await;
    wait_until("both policies", async || site.task_object_names().await.matches("networkpolicy").count() == 2).await;

    let policies = kubectl(&["get", "networkpolicies", "--namespace", site.namespace(), "--output", "json"]).await;
    let policies = serde_json::from_str::<Value>(&policies).unwrap()["items"].take();
    let [peers, exposed] = [0, 1].map(|index| &policies[index]["spec"]);
    assert_eq!(peers["podSelector"]["matchLabels"]["marshalyard.io/task"], id);
    assert_eq!(peers["ingress"], json!([{"from": [{"podSelector": peers["podSelector"]}]}]));
    assert_eq!(exposed["ingress"], json!([{"ports": [{"port": 8000, "protocol": "TCP"}]}]));

    for (policy, pod_count) in [(peers, 2), (exposed, 1)] {
        let labels = policy["podSelector"]["matchLabels"].as_object().unwrap().iter();
        let selector =
            Vec::from_iter(labels.map(|(key, value)| format!("{key}={}", value.as_str().unwrap()))).join(",");
        let selected = site.pods.list(&kube::api::ListParams::default().labels(&selector)).await.unwrap();
        assert_eq!(selected.items.len(), pod_count);
    }

    admin.kill(&id).await;
    admin.wait_for_state(&id, TaskState::Killed).await;
    assert_eq!(site.task_object_names().await, "");
}
