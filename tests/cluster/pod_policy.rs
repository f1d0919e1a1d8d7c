//! These tests cover what a virtual cluster sets for its pods: labels, a priority class, registries and a patch.

use marshalyard::proto::TaskState;
use serde_json::json;

use crate::{
    site::{Site, kubectl, main_container, pod_name},
    support::*,
};

#[tokio::test]
async fn pods_get_the_labels_the_priority_class_and_the_patch_and_a_sidecar_does_not_delay_their_end() {
    let (site, admin) = Site::started().await;
    // A new namespace may refuse pods at first, and then no dry run is possible.
    admin.run_and_get_log(script_spec("true")).await;
    let class = site.namespace();
    kubectl(&["create", "priorityclass", class, "--value=0"]).await;
    let image = &site.server.config["kubernetes"]["helper_image"];
    let patch = json!({
        "metadata": {"annotations": {"example.com/reviewed": "yes"}},
        "spec": {
            "volumes": [{"name": "shared", "emptyDir": {}}],
            "containers": [
                {
                    "name": "main",
                    "env": [{"name": "PROXY", "value": "patched"}, {"name": "OWN", "value": "patched"}],
                    "volumeMounts": [{"name": "shared", "mountPath": "/shared"}],
                },
                {"name": "agent", "image": image, "command": ["sh", "-c", "trap exit TERM; sleep 3000 & wait"]},
            ],
        },
    });
    let pod_settings = json!({"labels": {"cost-centre": "4711"}, "priorityClass": class, "patch": patch.to_string()});
    admin.update_vc(json!({"name": "default", "pod": pod_settings}), "").await;

    let ana = admin.add_member("ana", "USER", "default").await;
    let script = format!("echo $PROXY $OWN; touch /shared/file; {WAIT_FOR_GATE}");
    let id = ana.submit(json!({"script": script, "env": {"OWN": "own"}})).await;
    let task = ana.wait_for_ready_attempt(&id, 1).await;
    let pod = json!(site.pods.get(&pod_name(&task)).await.unwrap());
    kubectl(&["delete", "priorityclass", class]).await;

    let labels = ["cost-centre", "marshalyard.io/owner", "marshalyard.io/virtual-cluster"];
    assert_eq!(labels.map(|key| &pod["metadata"]["labels"][key]), ["4711", "ana", "default"]);
    assert_eq!(pod["metadata"]["annotations"]["example.com/reviewed"], "yes");
    assert_eq!(pod["spec"]["priorityClassName"], class);
    assert_contains(main_container(&pod)["volumeMounts"].to_string(), "/shared");

    site.open_gate(&task).await;
    ana.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!(ana.log(&id).await, "patched own\n");
    assert_eq!(site.task_object_names().await, "");
}

#[tokio::test]
async fn a_patch_that_cannot_work_or_would_break_a_guarantee_is_refused_when_it_is_set() {
    let (site, admin) = Site::started().await;
    admin.run_and_get_log(script_spec("true")).await;
    let request = |pod| json!({"virtualCluster": {"name": "default", "pod": pod}});
    let with_main = |fields: &str| format!("spec: {{containers: [{{name: main, {fields}}}]}}");

    for (patch, expected) in [
        ("spec: {nodeName: a}", "spec.nodeName cannot be patched"),
        ("spec: {restartPolicy: Always}", "spec.restartPolicy cannot be patched"),
        ("metadata: {finalizers: []}", "metadata cannot have `finalizers`"),
        ("metadata: {labels: {marshalyard.io/task: a}}", "marshalyard.io/task"),
        (&with_main("command: [sh]"), "cannot have `command`"),
        (&with_main("securityContext: {runAsUser: 0}"), "runs as the task's owner"),
        ("spec: {containers: [{name: a, image: a, resources: {limits: {nvidia.com/gpu: 1}}}]}", "nvidia.com/gpu"),
        ("spec: {dnsPolcy: Default}", "a Pod has no field spec.dnsPolcy"),
        ("spec: {dnsPolicy: [Default]}", "spec.dnsPolicy"),
        // Only Kubernetes finds the last two faults.
        ("spec: {dnsPolicy: Some}", "Unsupported value"),
        (&with_main("volumeMounts: [{name: absent, mountPath: /a}]"), "absent"),
    ] {
        let refusal = admin.call_expecting_error("UpdateVirtualCluster", request(json!({"patch": patch}))).await;
        assert!(refusal.starts_with("InvalidArgument") && refusal.contains(expected), "{patch}: {refusal}");
    }
    let unknown_class =
        admin.call_expecting_error("UpdateVirtualCluster", request(json!({"priorityClass": "no"}))).await;
    assert_contains(unknown_class, "no PriorityClass with name no");

    let bad_patch = json!({"patch": "spec: {dnsPolicy: Some}"});
    let setup = json!({"setup": {"virtualClusters": [{"name": "new", "pod": bad_patch}]}});
    assert_contains(admin.call_expecting_error("ApplySetup", setup).await, "Unsupported value");

    let team_admin = admin.add_member("ana", "ADMIN", "default").await;
    let valid_patch = request(json!({"patch": "spec: {dnsPolicy: Default}"}));
    assert_contains(team_admin.call_expecting_error("UpdateVirtualCluster", valid_patch).await, "PermissionDenied");
    assert!(admin.call("GetVirtualCluster", json!({"name": "default"})).await["virtualCluster"]["pod"].is_null());
    assert_eq!(site.task_object_names().await, "");
}

#[tokio::test]
async fn images_must_come_from_the_allowed_registries() {
    let (site, admin) = Site::started().await;
    let registries = ["registry.example.com", "docker.io/test"];
    admin.update_vc(json!({"name": "default", "allowedRegistries": registries}), "").await;
    let request = |image: &str| json!({"spec": {"script": "true", "image": image}, "validateOnly": true});

    for image in ["registry.example.com/a/b:1", "test/a", &format!("docker.io/test/a@sha256:{}", "0".repeat(64))] {
        admin.call("SubmitJob", request(image)).await;
    }
    for image in ["ubuntu", "tester/a", "registry.example.com.evil.example/a", "evil.example/registry.example.com/a"] {
        assert_contains(admin.call_expecting_error("SubmitJob", request(image)).await, "registry.example.com");
    }
    assert_eq!(site.server.run_yard(&["run", "--", "echo", "allowed"]).await.expect_success(), "allowed\n");
}
