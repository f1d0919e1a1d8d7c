//! These tests cover how virtual clusters, which are the teams' shares of the cluster, map onto Kubernetes: namespaces,
//! rights, Secrets, pod settings and GPU types.

use std::fs;

use k8s_openapi::api::{
    core::v1::{Namespace, Node, Pod, Secret, ServiceAccount},
    rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding},
};
use kube::{
    Api, ResourceExt,
    api::{ListParams, PostParams},
};
use marshalyard::proto::{Reason, TaskState};
use serde_json::{Value, json};

use crate::{
    site::{Site, main_container, object_from_json, pod_name},
    support::*,
};

#[tokio::test]
async fn a_second_virtual_cluster_runs_in_its_own_namespace_and_leaves_no_secret_there() {
    let (mut site, admin) = Site::started().await;
    let namespace = site.second_namespace();
    admin.add_vc(json!({"name": "speech", "namespace": namespace})).await;
    let cy = admin.add_member("cy", "USER", "speech").await;
    cy.call("SetSecret", json!({"name": "hf", "value": "cy's"})).await;
    let id = cy.submit(json!({"script": "echo $HF; sleep 300", "secretEnv": {"HF": "hf"}})).await;
    cy.wait_for_log_text(&id, "cy's").await;

    // The pod owns the copy of the user's secret, and both are in the virtual cluster's namespace.
    let pods = Api::<Pod>::namespaced(site.cluster.clone(), &namespace);
    let secrets = Api::<Secret>::namespaced(site.cluster.clone(), &namespace);
    let name = pod_name(&cy.get(&id).await);
    let pod = pods.get(&name).await.unwrap();
    let secret_copy = secrets.get(&name).await.unwrap();
    assert_eq!((Some(secret_copy.owner_references()[0].uid.clone()), site.replicas().await), (pod.uid(), vec![]));

    site.server.crash().await;
    let cy = site.server.start().await.with_token(cy.token());
    cy.kill(&id).await;
    assert_eq!(cy.wait_for_state(&id, TaskState::Killed).await.attempts[0].namespace, namespace);
    let all = ListParams::default();
    assert_eq!((pods.list(&all).await.unwrap().items.len(), secrets.list(&all).await.unwrap().items.len()), (0, 0));

    assert_eq!(site.secret_count().await, 1);
    cy.call("DeleteSecret", json!({"name": "hf"})).await;
    assert_eq!(site.secret_count().await, 0);
}

/// The server acts as a service account with exactly the rights that `docs/reference/launchers.md` lists.
#[tokio::test]
async fn the_documented_rights_are_enough_and_a_namespace_without_them_holds_no_task_up() {
    let mut site = Site::new().await;
    let account = json!([{"kind": "ServiceAccount", "name": "yard", "namespace": site.namespace()}]);
    let rule = |resource: &str, verbs: &str| {
        let verbs = Vec::from_iter(verbs.split(' '));
        json!({"apiGroups": [""], "resources": [resource], "verbs": verbs})
    };
    let rules = [
        rule("pods", "create get list watch patch delete"),
        rule("pods/log", "get"),
        rule("pods/exec", "get create"),
        rule("pods/portforward", "get create"),
        rule("events", "list watch"),
        rule("services", "create get delete"),
        rule("secrets", "create delete get patch"),
        rule("limitranges", "list"),
        rule("resourcequotas", "list"),
        rule("namespaces", "get"),
    ];
    let name = json!({"name": site.namespace()});
    let role_ref = |kind| json!({"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": site.namespace()});
    site.create::<Role>(json!({"metadata": name, "rules": rules})).await;
    site.create::<RoleBinding>(json!({"metadata": name, "subjects": account, "roleRef": role_ref("Role")})).await;

    // The namespace owns the cluster-wide objects, so that they are deleted with it.
    let namespace = Api::<Namespace>::all(site.cluster.clone()).get(site.namespace()).await.unwrap();
    let owned_metadata =
        json!({"name": site.namespace(), "ownerReferences": [kube::Resource::owner_ref(&namespace, &())]});
    let cluster_rules = [rule("nodes", "list watch"), rule("pods", "list watch")];
    let cluster_role = object_from_json(json!({"metadata": owned_metadata, "rules": cluster_rules}));
    let post = PostParams::default();
    Api::<ClusterRole>::all(site.cluster.clone()).create(&post, &cluster_role).await.unwrap();
    let binding =
        object_from_json(json!({"metadata": owned_metadata, "subjects": account, "roleRef": role_ref("ClusterRole")}));
    Api::<ClusterRoleBinding>::all(site.cluster.clone()).create(&post, &binding).await.unwrap();

    let mut kubeconfig = kube::config::Kubeconfig::read().unwrap();
    let file = site.server.folder.path().join("kubeconfig");
    for user in kubeconfig.auth_infos.iter_mut().filter_map(|user| user.auth_info.as_mut()) {
        user.impersonate = Some(format!("system:serviceaccount:{}:yard", site.namespace()));
    }
    fs::write(&file, json!(kubeconfig).to_string()).unwrap();
    site.server.env.push(("KUBECONFIG", file.to_str().unwrap().into()));
    let admin = site.server.start().await;

    // Secrets, logs, commands, tunnels and Services all work with these rights.
    admin.call("SetSecret", json!({"name": "hf", "value": "kept"})).await;
    assert_eq!(admin.run_and_get_log(json!({"script": "echo $HF", "secretEnv": {"HF": "hf"}})).await, "kept\n");

    let (id, port) = site.echoing_job(&admin).await;
    site.server.run_yard(&["exec", &id, "true"]).await.expect_success();
    admin.call("Tunnel", json!({"taskId": id, "port": port})).await;
    admin.update_vc(json!({"name": "default", "allowedServiceTypes": ["NodePort"]}), "").await;
    admin.call("AddEndpoint", json!({"id": id, "port": {"name": "echo", "port": port, "expose": "NodePort"}})).await;
    wait_until("a node port", async || {
        admin.call("ListEndpoints", json!({"id": id})).await["endpoints"][0]["url"].is_string()
    })
    .await;

    // The server has no rights in this virtual cluster's namespace.
    admin.add_vc(json!({"name": "typo", "namespace": site.second_namespace()})).await;
    let job = json!({"script": "true", "virtualCluster": "typo"});
    let task = admin.wait_for_state(&admin.submit(job.clone()).await, TaskState::Failed).await;
    assert_eq!(task.reason(), Reason::ApiRefused);
    assert_contains(task.message, "cannot create resource \"pods\"");
    let report = site.server.run_yard(&["doctor"]).await.stdout;
    assert_contains(&report, &format!("In namespace {} the server may not create pods", site.second_namespace()));
    assert_eq!(report.matches("FAULT  rights").count(), 1, "{report}");
    let id = admin.submit(job).await;
    admin.kill(&id).await;
    admin.wait_for_task(&id, "ended", |task| task.state().has_ended()).await;
}

#[tokio::test]
async fn an_allowed_secret_shows_in_the_container_only_and_an_admins_settings_reach_the_pod() {
    let (site, admin) = Site::started().await;
    site.create::<Secret>(json!({"metadata": {"name": "wandb"}, "stringData": {"key": "wb_Qz77"}})).await;
    site.create::<ServiceAccount>(json!({"metadata": {"name": "trainer"}, "automountServiceAccountToken": false}))
        .await;
    let settings =
        json!({"serviceAccount": "trainer", "hostNetwork": true, "annotations": {"example.com/cost": "$(x) 7"}});
    let vc = json!({
        "name": "vision",
        "allowedSecrets": ["wandb"],
        "imagePullSecrets": ["registry"],
        "pod": settings,
        "maximums": {"memory": "2Gi"},
    });
    admin.add_vc(vc).await;
    let ana = admin.add_member("ana", "USER", "vision").await;

    let job =
        |source| json!({"script": format!("echo $KEY | rev; hostname; {WAIT_FOR_GATE}"), "secretEnv": {"KEY": source}});
    assert_contains(
        ana.call_expecting_error("SubmitJob", json!({"spec": job("registry/.dockerconfigjson")})).await,
        "PermissionDenied",
    );
    let id = ana.submit(job("wandb/key")).await;
    ana.wait_for_log_text(&id, "77zQ_bw").await;

    let task = ana.get(&id).await;
    let pod = json!(site.pods.get(&pod_name(&task)).await.unwrap());
    let pod_settings =
        ["serviceAccountName", "hostNetwork", "imagePullSecrets"].map(|field| pod["spec"][field].clone());
    assert_eq!(pod_settings, [json!("trainer"), json!(true), json!([{"name": "registry"}])]);
    assert_eq!(pod["metadata"]["annotations"]["example.com/cost"], "$(x) 7");
    assert_eq!(
        main_container(&pod)["resources"],
        json!({"requests": {"memory": "0"}, "limits": {"memory": "2147483648"}})
    );
    let places = [format!("{task:?} {:?} {pod}", ana.events(&id).await), site.server.log(), site.dump().await];
    assert_eq!(places.map(|place| place.contains("wb_Qz77")), [false; 3]);

    admin.update_vc(json!({"name": "vision", "pod": {"runtimeClass": "sandboxed"}}), "").await;
    let task = ana.wait_for_state(&ana.submit(script_spec("true")).await, TaskState::Failed).await;
    assert_contains(task.message, "RuntimeClass \"sandboxed\" not found");
}

/// The test uses its own name for the GPU resource, so that no other test's server counts these GPUs.
#[tokio::test]
async fn gpus_on_cordoned_and_unready_nodes_are_shared_out_and_a_type_pins_the_pod() {
    let mut site = Site::new().await;
    let resource = format!("example.com/{}", site.namespace());
    site.server.config["kubernetes"]["gpu_resource"] = json!(resource);
    let capacity = json!({"pods": "9", &resource: "8"});
    let status =
        json!({"capacity": capacity, "allocatable": capacity, "conditions": [{"type": "Ready", "status": "True"}]});
    let labels = json!({"nvidia.com/gpu.product": "a100"});
    let cordoned = json!({"unschedulable": true, "taints": [{"key": "pretend", "effect": "NoSchedule"}]});
    let node = object_from_json(
        json!({"metadata": {"name": site.namespace(), "labels": labels}, "spec": cordoned, "status": status}),
    );
    let nodes = Api::<Node>::all(site.cluster.clone());
    nodes.create(&PostParams::default(), &node).await.unwrap();
    let _heartbeats = site.send_heartbeats_for(site.namespace());
    let admin = site.server.start().await;
    for (name, gpus) in [("big", 9), ("small", 3)] {
        admin.add_vc(json!({"name": name, "quota": {"gpus": {"a100": gpus}}})).await;
    }

    // The cordoned node's eight GPUs count as unschedulable. They are divided between the two virtual clusters in
    // proportion to their quotas.
    let unschedulable_gpus = async |vc| {
        admin.call("GetVirtualCluster", json!({"name": vc})).await["usage"]["gpus"][0]["unschedulable"].clone()
    };
    wait_until("the cordon to count", async || {
        [unschedulable_gpus("big").await, unschedulable_gpus("small").await] == ["6", "2"]
    })
    .await;
    admin.update_vc(json!({"name": "small", "allowedTolerations": [{"operator": "Exists"}]}), "").await;
    let spec = json!({
        "script": "true",
        "virtualCluster": "small",
        "resources": {"gpus": 1},
        "tolerations": [{"operator": "Exists"}],
    });
    let id = admin.submit(spec).await;
    let waiting = admin.wait_for_task(&id, "unplaceable", |task| task.reason() == Reason::ExceedsCapacity).await;
    assert_contains(waiting.message, "GPU type a100");

    let patch = |fields| kube::api::Patch::Merge::<Value>(fields);
    nodes
        .patch(site.namespace(), &Default::default(), &patch(json!({"spec": {"unschedulable": false}})))
        .await
        .unwrap();
    let task = admin.wait_for_state(&id, TaskState::Starting).await;
    assert_contains(&task.attempts[0].replicas[0].definition, r#""nodeSelector":{"nvidia.com/gpu.product":"a100"}"#);
    let usage = admin.call("GetVirtualCluster", json!({"name": "small"})).await["usage"]["gpus"][0].take();
    assert_eq!(usage, json!({"gpuType": "a100", "capacity": "3", "used": "1", "available": "2"}));

    let unready = patch(json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}}));
    nodes.patch_status(site.namespace(), &Default::default(), &unready).await.unwrap();
    wait_until("the unready node to count", async || unschedulable_gpus("big").await == "6").await;
}
