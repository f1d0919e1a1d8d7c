//! These tests cover uploading code for a task, and copying results out of a task.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use marshalyard::proto::TaskState;
use serde_json::json;

use crate::{site::Site, support::*};

#[tokio::test]
async fn a_folder_is_uploaded_once_without_its_ignored_files_and_results_are_copied_after_the_job_ends() {
    let (site, client) = Site::started().await;
    client.add_folder_storages(&site.server).await;
    let root = site.server.folder.path();
    let program = "#!/bin/sh\nfind . ! -type d | sort; cat link; mkdir -p 'out put'; echo done >'out put/a b'";
    let project = root.join("my project");
    for (name, text) in [
        ("run.sh", program),
        (".gitignore", "*.log\r\n"),
        (".yardignore", "data/\n!kept.log\n"),
        ("a.log", ""),
        ("kept.log", ""),
        ("data/big", ""),
        ("src/模型.py", "hello\n"),
        ("job.yaml", "code: .\ncommand: [./run.sh]\n"),
    ] {
        fs::create_dir_all(project.join(name).parent().unwrap()).unwrap();
        fs::write(project.join(name), text).unwrap();
    }
    fs::set_permissions(project.join("run.sh"), fs::Permissions::from_mode(0o755)).unwrap();
    symlink("src/模型.py", project.join("link")).unwrap();
    assert!(std::process::Command::new("git").args(["init", "-q"]).arg(&project).status().unwrap().success());

    let first = site.server.run_yard(&["run", "my project/job.yaml"]).await;
    assert_contains(&first.stderr, "Uploaded");
    let mut listed = Vec::from_iter(first.expect_success().lines().map(str::to_owned));
    listed.sort();
    assert_eq!(
        listed.join(" "),
        "./.gitignore ./.yard-unpacked ./.yardignore ./job.yaml ./kept.log ./link ./run.sh ./src/模型.py hello"
    );

    // Rewriting a file with the same contents causes no second upload.
    fs::write(project.join("run.sh"), program).unwrap();
    let second = site.server.run_yard(&["run", "--code", "my project", "-d", "--", "./run.sh"]).await;
    assert_eq!(second.stderr, "");

    let id = client.wait_for_state(second.expect_success().trim(), TaskState::Succeeded).await.id;
    site.server.run_yard(&["cp", &format!("{id}:out put"), "."]).await.expect_success();
    site.server.run_yard(&["cp", &format!("{id}:/job/code/link"), "copy"]).await.expect_success();
    site.server.run_yard(&["cp", &format!("{id}:/job"), "all"]).await.expect_success();
    assert_eq!(
        ["out put/a b", "copy", "all/code/link"].map(|name| fs::read_to_string(root.join(name)).unwrap()),
        ["done\n", "hello\n", "hello\n"]
    );
    assert_contains(
        site.server.run_yard(&["cp", &format!("{id}:nothing")]).await.expect_failure(),
        "the task has no \"nothing\"",
    );
    // To copy files of an ended job, the server starts a short-lived replica of its own, called a file-access replica.
    wait_until("the file-access replicas to be removed", async || site.replicas().await.is_empty()).await;

    // A link that leads out of the folder is refused.
    symlink("/etc", project.join("outside")).unwrap();
    assert_contains(
        site.server.run_yard(&["run", "my project/job.yaml"]).await.expect_failure(),
        "the link \"outside\" leads to \"/etc\"",
    );
    assert_eq!(client.list().await.len(), 2);
}

#[tokio::test]
async fn every_replica_and_a_shell_start_in_a_large_upload_also_without_a_home() {
    let (site, client) = Site::started().await;
    let mut noise = vec![0; 8 << 20];
    getrandom::fill(&mut noise).unwrap();
    let code = client.upload_code(&tar_gz_archive(&[("noise", &noise), ("deep/er/note", b"here\n")])).await.unwrap();

    let script = r#"[ . -ef "$YARD_CODE_DIR" ] && wc -c <noise"#;
    assert_eq!(
        client.run_and_get_log(json!({"script": script, "code": code, "jax": {"processes": 2}})).await,
        "8388608\n8388608\n"
    );

    let shell = client.launch("Shell", json!({"code": code})).await;
    client.wait_for_task(&shell, "ready", |task| task.ready).await;
    assert_eq!(site.server.run_yard(&["exec", &shell, "--", "cat", "deep/er/note"]).await.expect_success(), "here\n");
    site.server.run_yard(&["cp", &format!("{shell}:noise"), "back/"]).await.expect_success();
    assert!(fs::read(site.server.folder.path().join("back/noise")).unwrap() == noise);
}

#[tokio::test]
async fn a_later_attempt_finds_the_copy_as_the_earlier_one_left_it() {
    let (site, client) = Site::started().await;
    client.add_folder_storages(&site.server).await;
    let code = client.upload_code(&tar_gz_archive(&[("note", b"uploaded\n")])).await.unwrap();

    let script = "cat note; echo edited >note; [ $YARD_ATTEMPT = 2 ]";
    assert_eq!(
        client.run_and_get_log(json!({"script": script, "code": code, "maxRetries": 1})).await,
        "uploaded\nedited\n"
    );
}

#[tokio::test]
async fn an_upload_is_its_owners_alone_and_expires_once_no_task_uses_it() {
    let mut site = Site::new().await;
    let admin = site.server.start().await;
    admin.update_vc(json!({"name": "default", "drained": true}), "").await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let used = ana.upload_code(&tar_gz_archive(&[("note", b"used\n")])).await.unwrap();
    let job = ana.submit(json!({"script": "cat note", "code": used})).await;
    let unused = ana.upload_code(&tar_gz_archive(&[("note", b"unused\n")])).await.unwrap();

    // The short retention begins only now, so that the first upload cannot expire before its job is submitted.
    site.server.crash().await;
    site.server.config["retention"]["code"] = json!("2s");
    let admin = site.server.start().await;
    let ana = admin.with_token(ana.token());

    assert_contains(
        admin.call_expecting_error("SubmitJob", json!({"spec": {"script": "true", "code": used}})).await,
        "admin has uploaded no code",
    );
    assert_contains(admin.call_expecting_error("UploadCode", json!({"id": used})).await, "NotFound");

    // This checks whether the upload `code` has expired, without renewing it. The second spec names an upload that
    // never existed, so the batch is always refused. The error is about the first spec only once `code` has expired
    // too.
    let has_expired = async |code: &str| {
        let specs =
            json!([{"script": "true", "code": code}, {"script": "true", "code": format!("sha256:{}", "f".repeat(64))}]);
        ana.call_expecting_error("SubmitJobs", json!({"specs": specs})).await.contains(code)
    };
    wait_until("the unused upload to expire", async || has_expired(&unused).await).await;

    admin.update_vc(json!({"name": "default"}), "drained").await;
    ana.wait_for_state(&job, TaskState::Succeeded).await;
    assert_eq!(ana.log(&job).await, "used\n");
    wait_until("the used upload to expire", async || has_expired(&used).await).await;
}

#[tokio::test]
async fn replicas_share_the_one_copy_in_their_job_folder_and_leave_nothing_beside_it() {
    let (site, client) = Site::started().await;
    client.add_folder_storages(&site.server).await;
    let code = client.upload_code(&tar_gz_archive(&[("note", b"shared\n")])).await.unwrap();
    let spec =
        json!({"script": "cat note; touch $YARD_INDEX", "code": code, "jobPath": "{id}", "jax": {"processes": 3}});
    let id = client.wait_for_state(&client.submit(spec).await, TaskState::Succeeded).await.id;

    assert_eq!(client.log(&id).await, "shared\n".repeat(3));
    let count_entries =
        |folder| fs::read_dir(site.server.folder.path().join("homes/admin").join(&id).join(folder)).unwrap().count();
    assert_eq!((count_entries(""), count_entries("code")), (1, 5));
}

#[tokio::test]
async fn a_user_with_a_uid_and_no_home_can_start_in_a_part_of_their_code() {
    let (_site, admin) = Site::started().await;
    let ana = admin.add_member("ana", "USER", "default").await;
    admin.call("UpdateUser", json!({"user": {"name": "ana", "uid": 1000}})).await;
    let code = ana.upload_code(&tar_gz_archive(&[("part/note", b"here\n")])).await.unwrap();

    assert_eq!(
        ana.run_and_get_log(json!({"script": "cat note && touch new", "code": code, "workingDir": "/code/part"})).await,
        "here\n"
    );
}
