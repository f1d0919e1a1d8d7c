//! These tests cover users' homes on a PersistentVolumeClaim: who owns the files, and what each pod can reach.

use std::{fs, os::unix::fs::MetadataExt, path::PathBuf};

use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::{Api, api::PostParams};
use marshalyard::proto::{Reason, TaskState};
use serde_json::{Value, json};

use crate::{
    proxy::{ALWAYS, ApiCall, Fault},
    site::{Site, object_from_json},
    support::*,
};

/// Creates the virtual cluster `vision`, whose homes are on a PersistentVolumeClaim. Returns the folder behind the
/// claim.
pub async fn add_vc_with_homes_on_a_claim(site: &Site, admin: &Client) -> PathBuf {
    let folder = site.server.folder.path().join("volume");
    fs::create_dir(&folder).unwrap();

    let size = json!({"storage": "1Gi"});
    let modes = ["ReadWriteMany"];
    let claim = json!({"name": "homes", "namespace": site.namespace()});
    let volume = json!({"capacity": size, "accessModes": modes, "hostPath": {"path": folder}, "claimRef": claim});
    let volume = object_from_json(json!({"metadata": {"name": site.namespace()}, "spec": volume}));
    Api::<PersistentVolume>::all(site.cluster.clone()).create(&PostParams::default(), &volume).await.unwrap();
    let claim_spec = json!({"accessModes": modes, "resources": {"requests": size}, "storageClassName": ""});
    site.create::<PersistentVolumeClaim>(json!({"metadata": claim, "spec": claim_spec})).await;

    admin.add_vc(json!({"name": "vision"})).await;
    admin.add_storage("vision", "homes", "pvc://homes").await;
    admin.update_vc(json!({"name": "vision", "homeStorage": "homes"}), "").await;
    folder
}

/// Adds a user of `vision` whose uid is 1234 and whose gid is 99.
async fn add_user_with_uid(admin: &Client, name: &str) -> Client {
    let client = admin.add_member(name, "USER", "vision").await;
    admin.call("UpdateUser", json!({"user": {"name": name, "uid": 1234, "gid": 99}})).await;
    client
}

#[tokio::test]
async fn two_users_write_to_their_own_homes_on_a_claim_and_neither_can_reach_the_others() {
    let (site, admin) = Site::started().await;
    let volume = add_vc_with_homes_on_a_claim(&site, &admin).await;
    let ana = add_user_with_uid(&admin, "ana").await;
    let ben = admin.add_member("ben", "USER", "vision").await;

    for (client, name, ids) in [(&ana, "ana", (1234, 99)), (&ben, "ben", (0, 0))] {
        let write = r#"set -e; echo "private to $YARD_OWNER" | tee /job/result >/work/notes; id -u; id -g"#;
        let task = client.wait_for_state(&client.submit(script_spec(write)).await, TaskState::Succeeded).await;
        assert_eq!(client.log(&task.id).await, format!("{}\n{}\n", ids.0, ids.1));
        for file in [volume.join(name).join("notes"), volume.join(task.spec.unwrap().job_path()).join("result")] {
            assert_eq!(fs::read_to_string(&file).unwrap(), format!("private to {name}\n"));
            assert_eq!(fs::metadata(&file).map(|file| (file.uid(), file.gid())).unwrap(), ids);
        }
    }

    // `workPath` names the part of the user's home that is mounted at `/work`. No value of it, not even a symbolic
    // link, shows a user the other user's files.
    let search = r#"for folder in /job/ /work/ /.yard/ /work/../; do grep -rhs "private t[o]" $folder*/notes $folder/notes || true; done"#;
    for (client, own_name, other_name) in [(&ana, "ana", "ben"), (&ben, "ben", "ana")] {
        client.run_and_get_log(script_spec(&format!("ln -s ../{other_name} /work/theirs && ln -s .. /work/all"))).await;
        for work_path in [".", other_name, "theirs", "all", &format!("all/{other_name}")] {
            let id = client.submit(json!({"script": search, "workPath": work_path})).await;
            let task = client.wait_for_task(&id, "ended", |task| task.state().has_ended()).await;
            let found = client.log(&id).await;
            assert!(
                !found.contains(other_name) && (found.contains(own_name) || task.reason() == Reason::VolumeProblem),
                "{found} {task:?}"
            );

            // Every mount of the claim is limited to the user's own home.
            let pod: Value = serde_json::from_str(&task.attempts[0].replicas[0].definition).unwrap();
            let containers =
                ["initContainers", "containers"].map(|list| pod["spec"][list].as_array().unwrap().clone()).concat();
            let claim = pod["spec"]["volumes"]
                .as_array()
                .unwrap()
                .iter()
                .find(|volume| volume["persistentVolumeClaim"].is_object());
            let mounts = containers.iter().flat_map(|container| container["volumeMounts"].as_array().unwrap());
            let claim_sub_paths: Vec<_> =
                mounts.filter(|mount| mount["name"] == claim.unwrap()["name"]).map(|mount| &mount["subPath"]).collect();
            assert!(
                !claim_sub_paths.is_empty() && claim_sub_paths.iter().all(|sub_path| *sub_path == own_name),
                "{claim_sub_paths:?}"
            );
        }
    }
}

#[tokio::test]
async fn a_user_who_gets_a_uid_takes_over_only_the_files_that_root_owns_in_their_home() {
    let (site, admin) = Site::started().await;
    let home = add_vc_with_homes_on_a_claim(&site, &admin).await.join("ana");
    let ana = admin.add_member("ana", "USER", "vision").await;
    ana.run_and_get_log(script_spec("touch /work/own /work/colleagues; chown 555 /work/colleagues")).await;

    let set_uid = async |uid: u32| admin.call("UpdateUser", json!({"user": {"name": "ana", "uid": uid}})).await;
    set_uid(1234).await;
    ana.run_and_get_log(script_spec("touch /job/result")).await;
    assert_eq!(["", "own", "colleagues"].map(|name| fs::metadata(home.join(name)).unwrap().uid()), [1234, 1234, 555]);

    set_uid(4321).await;
    let failed = ana.wait_for_state(&ana.submit(script_spec("true")).await, TaskState::Failed).await;
    assert_contains(failed.message, "It runs as uid 4321");
}

#[tokio::test]
async fn a_job_with_a_uid_and_a_home_saves_on_sigterm_and_finds_its_folder_again() {
    let (site, admin) = Site::started().await;
    add_vc_with_homes_on_a_claim(&site, &admin).await;
    let ana = add_user_with_uid(&admin, "ana").await;
    let program = "cat saved 2>/dev/null && exit; trap 'sleep 1; echo $HOME >saved; exit' TERM; echo up; while :; do sleep 0.1; done";
    for mut job in [script_spec(&format!("( {program} ); true")), json!({"command": ["sh", "-c", program]})] {
        job["workingDir"] = json!("/job");
        job["workPath"] = json!("part");
        job["gracePeriod"] = json!("10m");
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

/// Rewrites a pod as if the task's image had `USER 4321`, which applies only if the pod names no user.
fn apply_image_user(pod: &mut Value) {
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
    proxy.inject(ApiCall::CreatePod, ALWAYS, Fault::Rewrite(apply_image_user));
    let admin = site.server.start().await;
    add_vc_with_homes_on_a_claim(&site, &admin).await;
    let ben = admin.add_member("ben", "USER", "vision").await;

    let command = ["sh", "-c", "touch /work/notes; echo touch exited with $?; sleep 300"];
    let notebook = ben.launch("Notebook", json!({"image": "test/busybox:1", "command": command})).await;
    ben.wait_for_log_text(&notebook, "touch exited with 0").await;
}

#[tokio::test]
async fn an_image_that_runs_as_another_user_is_told_where_its_job_folder_is() {
    let mut site = Site::new().await;
    let proxy = site.add_proxy().await;
    proxy.inject(ApiCall::CreatePod, ALWAYS, Fault::Rewrite(apply_image_user));
    let admin = site.server.start().await;
    let volume = add_vc_with_homes_on_a_claim(&site, &admin).await;
    let ben = admin.add_member("ben", "USER", "vision").await;

    let job = json!({"script": "echo $YARD_JOB_DIR", "jobPath": "run"});
    let task = ben.wait_for_state(&ben.submit(job.clone()).await, TaskState::Failed).await;
    assert_eq!(task.reason(), Reason::VolumeProblem);
    assert_contains(task.message, "Permission denied");

    std::os::unix::fs::chown(volume.join("ben"), Some(4321), None).unwrap();
    let printed = ben.run_and_get_log(job).await;
    assert!(printed.contains("has no right to make /job") && printed.contains("/work/run\n"), "{printed}");
}

#[tokio::test]
async fn a_read_only_storage_cannot_be_written_and_one_storage_can_be_mounted_twice() {
    let (site, admin) = Site::started().await;
    let volume = add_vc_with_homes_on_a_claim(&site, &admin).await;
    admin.update_vc(json!({"name": "vision"}), "homeStorage").await;
    site.server
        .run_yard(&["storage", "update", "homes", "--vc", "vision", "--unset", "holds_homes"])
        .await
        .expect_success();
    fs::create_dir(volume.join("in")).unwrap();
    fs::write(volume.join("in/set"), "data\n").unwrap();

    let mounts = json!([
        {"storage": "homes", "subPath": "in", "path": "/in", "readOnly": true},
        {"storage": "homes", "readOnly": false},
    ]);
    let job = json!({
        "script": "cat /in/set; touch /in/x /mnt/homes/x 2>&1 || true",
        "mounts": mounts,
        "virtualCluster": "vision",
    });
    assert_eq!(admin.run_and_get_log(job.clone()).await, "data\ntouch: /in/x: Read-only file system\n");

    let read_only = json!({"storage": {"name": "homes", "virtualCluster": "vision", "readOnly": true}});
    admin.call("UpdateStorage", read_only).await;
    assert_contains(admin.run_and_get_log(job).await, "/mnt/homes/x: Read-only file system");
}
