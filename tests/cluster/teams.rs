//! What only pods show of teams: homes on a claim, uids, namespaces, Secrets and an admin's pod settings.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf};

use k8s_openapi::api::{
    core::v1::{Namespace, Node, PersistentVolume, PersistentVolumeClaim, Pod, Secret, ServiceAccount},
    rbac::v1::{ClusterRole, ClusterRoleBinding, Role, RoleBinding},
};
use kube::{
    Api, ResourceExt,
    api::{ListParams, PostParams},
};
use marshalyard::proto::{Reason, TaskState};
use serde_json::{Value, json};
use tokio::process::Command;

use crate::{
    proxy::{ALWAYS, Call, Fault},
    site::{Site, main_container, object_from_json, pod_name, test_cluster_command},
    support::*,
};

/// The virtual cluster `vision`, whose homes are on a claim. Returns the folder behind that.
pub async fn homes_on_a_claim(site: &Site, admin: &Client) -> PathBuf {
    let folder = site.server.folder.path().join("volume");
    fs::create_dir(&folder).unwrap();
    let (size, modes) = (json!({"storage": "1Gi"}), ["ReadWriteMany"]);
    let claim = json!({"name": "homes", "namespace": site.namespace()});
    let volume = json!({"capacity": size, "accessModes": modes, "hostPath": {"path": folder}, "claimRef": claim});
    let volume = object_from_json(json!({"metadata": {"name": site.namespace()}, "spec": volume}));
    Api::<PersistentVolume>::all(site.cluster.clone()).create(&PostParams::default(), &volume).await.unwrap();
    let wanted = json!({"accessModes": modes, "resources": {"requests": size}, "storageClassName": ""});
    site.create::<PersistentVolumeClaim>(json!({"metadata": claim, "spec": wanted})).await;
    admin.add_vc(json!({"name": "vision"})).await;
    admin.add_storage("vision", "homes", "pvc://homes").await;
    admin.update_vc(json!({"name": "vision", "homeStorage": "homes"}), "").await;
    folder
}

async fn with_uid(admin: &Client, name: &str) -> Client {
    let client = admin.add_member(name, "USER", "vision").await;
    admin.call("UpdateUser", json!({"user": {"name": name, "uid": 1234, "gid": 99}})).await;
    client
}

#[tokio::test]
async fn two_users_write_to_their_own_homes_on_a_claim_and_neither_can_reach_the_others() {
    let (site, admin) = Site::started().await;
    let volume = homes_on_a_claim(&site, &admin).await;
    let (ana, ben) = (with_uid(&admin, "ana").await, admin.add_member("ben", "USER", "vision").await);
    for (client, name, ids) in [(&ana, "ana", (1234, 99)), (&ben, "ben", (0, 0))] {
        let write = r#"set -e; echo "private to $YARD_OWNER" | tee /job/result >/work/notes; id -u; id -g"#;
        let task = client.wait_for_state(&client.submit(script_spec(write)).await, TaskState::Succeeded).await;
        assert_eq!(client.log(&task.id).await, format!("{}\n{}\n", ids.0, ids.1));
        for file in [volume.join(name).join("notes"), volume.join(task.spec.unwrap().job_path()).join("result")] {
            assert_eq!(fs::read_to_string(&file).unwrap(), format!("private to {name}\n"));
            assert_eq!(fs::metadata(&file).map(|file| (file.uid(), file.gid())).unwrap(), ids);
        }
    }

    let search = r#"for folder in /job/ /work/ /.yard/ /work/../; do grep -rhs "private t[o]" $folder*/notes $folder/notes || true; done"#;
    for (client, own, other) in [(&ana, "ana", "ben"), (&ben, "ben", "ana")] {
        client.run_and_get_log(script_spec(&format!("ln -s ../{other} /work/theirs && ln -s .. /work/all"))).await;
        for work_path in [".", other, "theirs", "all", &format!("all/{other}")] {
            let id = client.submit(json!({"script": search, "workPath": work_path})).await;
            let task = client.wait_for_task(&id, "ended", |task| task.state().has_ended()).await;
            let found = client.log(&id).await;
            assert!(
                !found.contains(other) && (found.contains(own) || task.reason() == Reason::VolumeProblem),
                "{found} {task:?}"
            );

            let pod: Value = serde_json::from_str(&task.attempts[0].replicas[0].definition).unwrap();
            let containers =
                ["initContainers", "containers"].map(|list| pod["spec"][list].as_array().unwrap().clone()).concat();
            let claim = pod["spec"]["volumes"]
                .as_array()
                .unwrap()
                .iter()
                .find(|volume| volume["persistentVolumeClaim"].is_object());
            let mounts = containers.iter().flat_map(|container| container["volumeMounts"].as_array().unwrap());
            let of_claim: Vec<_> =
                mounts.filter(|mount| mount["name"] == claim.unwrap()["name"]).map(|mount| &mount["subPath"]).collect();
            assert!(!of_claim.is_empty() && of_claim.iter().all(|sub_path| *sub_path == own), "{of_claim:?}");
        }
    }
}

#[tokio::test]
async fn a_user_who_gets_a_uid_gets_roots_files_in_their_home_and_nobody_elses() {
    let (site, admin) = Site::started().await;
    let home = homes_on_a_claim(&site, &admin).await.join("ana");
    let ana = admin.add_member("ana", "USER", "vision").await;
    ana.run_and_get_log(script_spec("touch /work/own /work/colleagues; chown 555 /work/colleagues")).await;
    let set_uid = async |uid: u32| admin.call("UpdateUser", json!({"user": {"name": "ana", "uid": uid}})).await;
    set_uid(1234).await;
    ana.run_and_get_log(script_spec("touch /job/result")).await;
    assert_eq!(["", "own", "colleagues"].map(|name| fs::metadata(home.join(name)).unwrap().uid()), [1234, 1234, 555]);
    set_uid(4321).await;
    assert_contains(
        ana.wait_for_state(&ana.submit(script_spec("true")).await, TaskState::Failed).await.message,
        "It runs as uid 4321",
    );
}

#[tokio::test]
async fn l9_a_job_with_a_uid_and_a_home_saves_on_sigterm_and_finds_its_folder_again() {
    let (site, admin) = Site::started().await;
    homes_on_a_claim(&site, &admin).await;
    let ana = with_uid(&admin, "ana").await;
    let program = "cat saved 2>/dev/null && exit; trap 'sleep 1; echo $HOME >saved; exit' TERM; echo up; while :; do sleep 0.1; done";
    for mut job in [script_spec(&format!("( {program} ); true")), json!({"command": ["sh", "-c", program]})] {
        (job["workingDir"], job["workPath"], job["gracePeriod"]) = (json!("/job"), json!("part"), json!("10m"));
        let id = ana.submit(job).await;
        ana.wait_for_log_text(&id, "up").await;
        let inside = site.server.run_yard(&["exec", &id, "sh", "-c", "id -u; [ . -ef /job ]"]).await;
        assert_eq!(inside.expect_success(), "1234\n");
        ana.pause(&id).await;
        ana.wait_for_state(&id, TaskState::Paused).await;
        ana.resume(&id).await;
        ana.wait_for_state(&id, TaskState::Succeeded).await;
        assert!(ana.log(&id).await.ends_with("\n/work\n"), "{}", ana.log(&id).await);
    }
    assert_eq!(site.replicas().await, Vec::<String>::new());
}

/// Has the effect of `USER 4321` in the task's image, which counts only if the pod names no user.
fn as_the_image_says(pod: &mut Value) {
    let mut containers = pod["spec"]["containers"].as_array_mut().unwrap().iter_mut();
    let user = &mut containers.find(|container| container["name"] == "main").unwrap()["securityContext"]["runAsUser"];
    if user.is_null() {
        *user = json!(4321);
    }
}

#[tokio::test]
async fn a_user_with_no_uid_can_write_their_home_in_a_notebook_whose_image_names_a_user() {
    let mut site = Site::new().await;
    let proxy = site.add_proxy().await;
    proxy.inject(Call::CreatePod, ALWAYS, Fault::Rewrite(as_the_image_says));
    let admin = site.server.start().await;
    homes_on_a_claim(&site, &admin).await;
    let ben = admin.add_member("ben", "USER", "vision").await;
    let command = ["sh", "-c", "touch /work/notes; echo touch exited with $?; sleep 300"];
    let notebook = ben.launch("Notebook", json!({"image": "test/busybox:1", "command": command})).await;
    ben.wait_for_log_text(&notebook, "touch exited with 0").await;
}

#[tokio::test]
async fn an_image_that_runs_as_another_user_is_told_where_its_job_folder_is() {
    let mut site = Site::new().await;

    let proxy = site.add_proxy().await;
    proxy.inject(Call::CreatePod, ALWAYS, Fault::Rewrite(as_the_image_says));
    let admin = site.server.start().await;
    let (volume, ben) = (homes_on_a_claim(&site, &admin).await, admin.add_member("ben", "USER", "vision").await);
    let job = json!({"script": "echo $YARD_JOB_DIR", "jobPath": "run"});
    let task = ben.wait_for_state(&ben.submit(job.clone()).await, TaskState::Failed).await;
    assert_eq!(task.reason(), Reason::VolumeProblem);
    assert_contains(task.message, "Permission denied");

    std::os::unix::fs::chown(volume.join("ben"), Some(4321), None).unwrap();
    let printed = ben.run_and_get_log(job).await;
    assert!(printed.contains("has no right to make /job") && printed.contains("/work/run\n"), "{printed}");
}

const INSTALL_BUSYBOX: &str =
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

#[tokio::test]
async fn a_read_only_storage_cannot_be_written_and_one_storage_can_be_mounted_twice() {
    let (site, admin) = Site::started().await;
    let volume = homes_on_a_claim(&site, &admin).await;
    admin.update_vc(json!({"name": "vision"}), "homeStorage").await;
    site.server
        .run_yard(&["storage", "update", "homes", "--vc", "vision", "--unset", "holds_homes"])
        .await
        .expect_success();
    fs::create_dir(volume.join("in")).unwrap();
    fs::write(volume.join("in/set"), "data\n").unwrap();
    let mounts = json!([{"storage": "homes", "subPath": "in", "path": "/in", "readOnly": true}, {"storage": "homes", "readOnly": false}]);
    let job = json!({"script": "cat /in/set; touch /in/x /mnt/homes/x 2>&1 || true", "mounts": mounts, "virtualCluster": "vision"});
    assert_eq!(admin.run_and_get_log(job.clone()).await, "data\ntouch: /in/x: Read-only file system\n");
    admin
        .call("UpdateStorage", json!({"storage": {"name": "homes", "virtualCluster": "vision", "readOnly": true}}))
        .await;
    assert_contains(admin.run_and_get_log(job).await, "/mnt/homes/x: Read-only file system");
}

#[tokio::test]
async fn a_second_virtual_cluster_runs_in_its_own_namespace_and_leaves_no_secret_there() {
    let (mut site, admin) = Site::started().await;
    let namespace = site.second_namespace();
    admin.add_vc(json!({"name": "speech", "namespace": namespace})).await;
    let cy = admin.add_member("cy", "USER", "speech").await;
    cy.call("SetSecret", json!({"name": "hf", "value": "cy's"})).await;
    let id = cy.submit(json!({"script": "echo $HF; sleep 300", "secretEnv": {"HF": "hf"}})).await;
    cy.wait_for_log_text(&id, "cy's").await;
    let (pods, secrets) = (
        Api::<Pod>::namespaced(site.cluster.clone(), &namespace),
        Api::<Secret>::namespaced(site.cluster.clone(), &namespace),
    );
    let name = pod_name(&cy.get(&id).await);
    let (pod, copy) = (pods.get(&name).await.unwrap(), secrets.get(&name).await.unwrap());
    assert_eq!((Some(copy.owner_references()[0].uid.clone()), site.replicas().await), (pod.uid(), vec![]));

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
    let rule = |resource: &str, verbs: &str| json!({"apiGroups": [""], "resources": [resource], "verbs": Vec::from_iter(verbs.split(' '))});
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
    let (name, refer) = (
        json!({"name": site.namespace()}),
        |kind| json!({"apiGroup": "rbac.authorization.k8s.io", "kind": kind, "name": site.namespace()}),
    );
    site.create::<Role>(json!({"metadata": name, "rules": rules})).await;
    site.create::<RoleBinding>(json!({"metadata": name, "subjects": account, "roleRef": refer("Role")})).await;
    // The namespace owns what is outside it, so that goes too.
    let namespace = Api::<Namespace>::all(site.cluster.clone()).get(site.namespace()).await.unwrap();
    let owned = json!({"name": site.namespace(), "ownerReferences": [kube::Resource::owner_ref(&namespace, &())]});
    let (nodes, post) = (
        object_from_json(
            json!({"metadata": owned, "rules": [rule("nodes", "list watch"), rule("pods", "list watch")]}),
        ),
        PostParams::default(),
    );
    Api::<ClusterRole>::all(site.cluster.clone()).create(&post, &nodes).await.unwrap();
    let binding = object_from_json(json!({"metadata": owned, "subjects": account, "roleRef": refer("ClusterRole")}));
    Api::<ClusterRoleBinding>::all(site.cluster.clone()).create(&post, &binding).await.unwrap();

    let (mut kubeconfig, file) =
        (kube::config::Kubeconfig::read().unwrap(), site.server.folder.path().join("kubeconfig"));
    for user in kubeconfig.auth_infos.iter_mut().filter_map(|user| user.auth_info.as_mut()) {
        user.impersonate = Some(format!("system:serviceaccount:{}:yard", site.namespace()));
    }
    fs::write(&file, json!(kubeconfig).to_string()).unwrap();
    site.server.env.push(("KUBECONFIG", file.to_str().unwrap().into()));
    let admin = site.server.start().await;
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

    admin.add_vc(json!({"name": "typo", "namespace": site.second_namespace()})).await;
    let job = json!({"script": "true", "virtualCluster": "typo"});
    let task = admin.wait_for_state(&admin.submit(job.clone()).await, TaskState::Failed).await;
    assert_eq!(task.reason(), Reason::ApiRefused);
    assert_contains(task.message, "cannot create resource \"pods\"");
    let said = site.server.run_yard(&["doctor"]).await.stdout;
    assert_contains(&said, &format!("In namespace {} the server may not create pods", site.second_namespace()));
    assert_eq!(said.matches("FAULT  rights").count(), 1, "{said}");
    let id = admin.submit(job).await;
    admin.kill(&id).await;
    admin.wait_for_task(&id, "ended", |task| task.state().has_ended()).await;
}

#[tokio::test]
async fn a8_an_allowed_secret_shows_in_the_container_only_and_an_admins_settings_reach_the_pod() {
    let (site, admin) = Site::started().await;
    site.create::<Secret>(json!({"metadata": {"name": "wandb"}, "stringData": {"key": "wb_Qz77"}})).await;
    site.create::<ServiceAccount>(json!({"metadata": {"name": "trainer"}, "automountServiceAccountToken": false}))
        .await;
    let settings =
        json!({"serviceAccount": "trainer", "hostNetwork": true, "annotations": {"example.com/cost": "$(x) 7"}});
    let vc = json!({"name": "vision", "allowedSecrets": ["wandb"], "imagePullSecrets": ["registry"], "pod": settings, "maximums": {"memory": "2Gi"}});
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
    let shown = ["serviceAccountName", "hostNetwork", "imagePullSecrets"].map(|field| pod["spec"][field].clone());
    assert_eq!(shown, [json!("trainer"), json!(true), json!([{"name": "registry"}])]);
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

/// These GPUs have a name of their own, so that no other test counts them.
#[tokio::test]
async fn gpus_on_cordoned_and_unready_nodes_are_shared_out_and_a_type_pins_the_pod() {
    let mut site = Site::new().await;
    let resource = format!("example.com/{}", site.namespace());
    site.server.config["kubernetes"]["gpu_resource"] = json!(resource);
    let offer = json!({"pods": "9", &resource: "8"});
    let status = json!({"capacity": offer, "allocatable": offer, "conditions": [{"type": "Ready", "status": "True"}]});
    let labels = json!({"nvidia.com/gpu.product": "a100"});
    let closed = json!({"unschedulable": true, "taints": [{"key": "pretend", "effect": "NoSchedule"}]});
    let node = object_from_json(
        json!({"metadata": {"name": site.namespace(), "labels": labels}, "spec": closed, "status": status}),
    );
    let nodes = Api::<Node>::all(site.cluster.clone());
    nodes.create(&PostParams::default(), &node).await.unwrap();
    let admin = site.server.start().await;
    for (name, gpus) in [("big", 9), ("small", 3)] {
        admin.add_vc(json!({"name": name, "quota": {"gpus": {"a100": gpus}}})).await;
    }
    let lost = async |vc| {
        admin.call("GetVirtualCluster", json!({"name": vc})).await["usage"]["gpus"][0]["unschedulable"].clone()
    };
    wait_until("the cordon to count", async || [lost("big").await, lost("small").await] == ["6", "2"]).await;
    admin.update_vc(json!({"name": "small", "allowedTolerations": [{"operator": "Exists"}]}), "").await;
    let spec = json!({"script": "true", "virtualCluster": "small", "resources": {"gpus": 1}, "tolerations": [{"operator": "Exists"}]});
    let id = admin.submit(spec).await;
    assert_contains(
        admin.wait_for_task(&id, "set aside", |task| task.reason() == Reason::ExceedsCapacity).await.message,
        "GPU type a100",
    );

    let patch = |fields| kube::api::Patch::Merge::<Value>(fields);
    nodes
        .patch(site.namespace(), &Default::default(), &patch(json!({"spec": {"unschedulable": false}})))
        .await
        .unwrap();
    let task = admin.wait_for_state(&id, TaskState::Starting).await;
    assert_contains(&task.attempts[0].replicas[0].definition, r#""nodeSelector":{"nvidia.com/gpu.product":"a100"}"#);
    let row = admin.call("GetVirtualCluster", json!({"name": "small"})).await["usage"]["gpus"][0].take();
    assert_eq!(row, json!({"gpuType": "a100", "capacity": "3", "used": "1", "available": "2"}));
    let unready = patch(json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}}));
    nodes.patch_status(site.namespace(), &Default::default(), &unready).await.unwrap();
    wait_until("the unready node to count", async || lost("big").await == "6").await;
}
