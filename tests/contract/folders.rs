//! These tests cover job folders, mounts, storage probes and personal secrets. A job folder is where one job keeps its
//! results, and lies in its owner's home. The storages in these tests are folders on this machine.

use std::{
    fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use marshalyard::proto::{Reason, TaskState};
use serde_json::json;

use crate::{site::Site, support::*};

/// Starts a server whose virtual cluster `default` has the storages `homes`, `sets` and `spare`. Also returns the
/// folder that contains them.
async fn start_with_storages() -> (Site, Client, PathBuf) {
    let (site, admin) = Site::started().await;
    let root = site.server.folder.path().to_owned();
    for name in ["homes", "sets", "spare"] {
        fs::create_dir(root.join(name)).unwrap();
        admin.add_storage("default", name, root.join(name).to_str().unwrap()).await;
    }
    admin.update_vc(json!({"name": "default", "homeStorage": "homes", "dataStorage": "sets"}), "").await;
    (site, admin, root)
}

fn read(path: impl AsRef<Path>) -> String {
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.as_ref().display()))
}

/// A script that appends the job's owner to a file `mark` in the job, work and data folders.
const WRITE_EVERYWHERE: &str = r#"set -e; for folder in "$YARD_JOB_DIR" "$YARD_WORK_DIR" "$YARD_DATA_DIR"; do
  echo "$YARD_OWNER" >>"$folder/mark"; done"#;

#[tokio::test]
async fn a_job_gets_a_new_folder_its_owners_home_and_the_data() {
    let (_site, admin, root) = start_with_storages().await;
    for user in ["ana@example.com", "CORP/ana"] {
        let client = admin.add_member(user, "USER", "default").await;
        let task =
            client.wait_for_state(&client.submit(script_spec(WRITE_EVERYWHERE)).await, TaskState::Succeeded).await;

        let home = client.call("WhoAmI", json!({})).await["user"]["home"].as_str().unwrap().to_owned();
        let job_path = task.spec.unwrap().job_path.unwrap();
        let expected_path = regex_lite::Regex::new(&format!(r"^{home}/jobs/\d{{6}}/{}$", task.id)).unwrap();
        assert!(expected_path.is_match(&job_path), "{job_path}");
        for folder in [job_path, home] {
            assert_eq!(read(root.join("homes").join(folder).join("mark")), format!("{user}\n"));
        }
    }
    assert_eq!(read(root.join("sets/mark")), "ana@example.com\nCORP/ana\n");
}

#[tokio::test]
async fn folder_paths_are_resolved_by_component_and_special_characters_stay_literal() {
    let (_site, admin, root) = start_with_storages().await;
    let al = admin.add_member("al", "USER", "default").await;
    let job = json!({
        "script": format!(r#"{WRITE_EVERYWHERE}; echo here >started; echo spare >"$YARD_STORAGE_SPARE/mark""#),
        "jobPath": "alice/x", "workPath": r"al\a..b", "dataPath": "$(A) `b`", "workingDir": "/data2/logs",
        "mounts": [{"storage": "spare", "path": "/data2", "subPath": "part"}],
    });
    al.run_and_get_log(job).await;

    for (file, text) in [
        ("homes/al/alice/x/mark", "al\n"),
        ("homes/al/a..b/mark", "al\n"),
        ("sets/$(A) `b`/mark", "al\n"),
        ("spare/part/mark", "spare\n"),
        ("spare/part/logs/started", "here\n"),
    ] {
        assert_eq!(read(root.join(file)), text);
    }
    assert!(!root.join("homes/alice").exists());

    al.run_and_get_log(json!({"command": ["touch", "started"], "jobPath": "it's $HOME", "workingDir": "/job/new"}))
        .await;
    read(root.join("homes/al/it's $HOME/new/started"));
}

#[tokio::test]
async fn a_missing_folder_on_a_read_only_storage_fails_the_job_and_is_not_made() {
    let (_site, admin, root) = start_with_storages().await;
    admin.call("UpdateStorage", json!({"storage": {"name": "sets", "readOnly": true}})).await;
    fs::create_dir(root.join("sets/train")).unwrap();
    admin.run_and_get_log(json!({"script": "true", "dataPath": "train"})).await;

    let mounts = json!([{"storage": "spare", "subPath": "trian", "readOnly": true}]);
    for job in [json!({"script": "true", "dataPath": "trian"}), json!({"script": "true", "mounts": mounts})] {
        let task = admin.wait_for_state(&admin.submit(job).await, TaskState::Failed).await;
        assert_eq!((task.reason(), task.attempts.len()), (Reason::VolumeProblem, 1));
        assert_contains(task.message, "trian");
    }
    assert!(!root.join("sets/trian").exists() && !root.join("spare/trian").exists());
}

#[tokio::test]
async fn a_symlink_in_a_users_home_cannot_lead_a_job_folder_into_another_users_home() {
    let (_site, admin, root) = start_with_storages().await;
    let eve = admin.add_member("eve", "USER", "default").await;
    for home in ["ana", "eve"] {
        fs::create_dir(root.join("homes").join(home)).unwrap();
    }
    for (link, target) in [("jobs", "../ana".into()), ("up", "..".into()), ("whole", root.join("homes/ana"))] {
        symlink::<PathBuf, _>(target, root.join("homes/eve").join(link)).unwrap();
    }

    for (job_path, work_path) in [(None, None), (Some("own"), Some("jobs")), (Some("whole/x"), None)] {
        let id = eve.submit(json!({"script": WRITE_EVERYWHERE, "jobPath": job_path, "workPath": work_path})).await;
        let task = eve.wait_for_state(&id, TaskState::Failed).await;
        assert_eq!((task.reason(), task.exit_code), (Reason::VolumeProblem, None), "{}", task.message);
    }

    let through_the_root = eve.submit(json!({"script": WRITE_EVERYWHERE, "jobPath": "up/ana"})).await;
    eve.wait_for_task(&through_the_root, "ended", |task| task.state().has_ended()).await;
    assert_eq!(fs::read_dir(root.join("homes/ana")).unwrap().count(), 0);

    let mount_by_name = json!({"spec": {"script": "true", "mounts": [{"storage": "homes", "subPath": "ana"}]}});
    assert_contains(
        eve.call_expecting_error("SubmitJob", mount_by_name).await,
        "PermissionDenied: storage homes holds users' homes",
    );
}

#[tokio::test]
async fn with_job_folders_too_values_arrive_unchanged_and_a_missing_program_is_named() {
    let (_site, admin, _) = start_with_storages().await;
    let env = json!({"a.b-c": "$(A) $$", "A": "two\nlines", "IFS": ":", "yard_job": "mine"});
    let printed = admin.run_and_get_log(json!({"command": ["/usr/bin/env"], "env": env})).await;
    for line in ["a.b-c=$(A) $$\n", "A=two\nlines\n", "IFS=:\n", "yard_job=mine\n"] {
        assert_contains(&printed, line);
    }

    assert_eq!(
        admin.run_and_get_log(json!({"command": ["printf", "[%s]", "a  b", "", "*", "$(A)"]})).await,
        "[a  b][][*][$(A)]"
    );

    let task = admin
        .wait_for_state(&admin.submit(json!({"command": ["no-such-program"], "env": env})).await, TaskState::Failed)
        .await;
    assert_eq!((task.reason(), task.exit_code), (Reason::CommandNotStarted, None));
    assert_contains(task.message, "no-such-program");
}

#[tokio::test]
async fn a_probe_writes_reads_and_deletes_and_fails_where_that_cannot_be_done() {
    let (site, admin, root) = start_with_storages().await;
    admin.call("UpdateStorage", json!({"storage": {"name": "sets", "readOnly": true}})).await;

    for (name, expected) in
        [("spare", "read it back and deleted it"), ("homes", "read it back"), ("sets", "nothing was written")]
    {
        assert_contains(site.server.run_yard(&["storage", "probe", name]).await.expect_success(), expected);
    }
    let files_left = ["spare", "homes/admin", "sets"].map(|name| fs::read_dir(root.join(name)).unwrap().count());
    assert_eq!(files_left, [0; 3]);

    admin.add_storage("default", "typo", root.join("spaer").to_str().unwrap()).await;
    // On a busy cluster, the probe may time out before the kubelet has reported the missing folder.
    let probe = ["storage", "probe", "typo", "--timeout", "15s"];
    let is_folder_named = async || site.server.run_yard(&probe).await.expect_failure().contains("spaer");
    wait_until("the probe to name the missing folder", is_folder_named).await;
    assert!(!root.join("spaer").exists());
}

#[tokio::test]
async fn a_personal_secret_shows_in_its_owners_container_and_nowhere_else() {
    let mut site = Site::new().await;
    site.server.env.push(("YARD_LOG", "marshalyard=trace,info".into()));
    let admin = site.server.start().await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let ben = admin.add_member("ben", "ADMIN", "default").await;

    let value = "hf_Zx81 \"$(A)\" é\nsecond line";
    let secret_prefix = "hf_Zx81";
    let mut replies = vec![ana.call("SetSecret", json!({"name": "hf-token", "value": value})).await];
    ana.call_expecting_error("SetSecret", json!({"name": "bad name", "value": value})).await;

    // The user writes part of the secret's value where its name belongs. The value must not leak that way either.
    ana.call_expecting_error("SubmitJob", json!({"spec": {"script": "true", "secretEnv": {"HF": secret_prefix}}}))
        .await;

    let job = json!({"script": r#"printf %s "$HF" | sha256sum"#, "secretEnv": {"HF": "hf-token"}});
    let id = ana.submit(job.clone()).await;
    ana.wait_for_state(&id, TaskState::Succeeded).await;

    // `token_id` is a SHA-256 hash, so this shows that the job received the exact value.
    assert_contains(ana.log(&id).await, &marshalyard::auth::token_id(value));
    assert_contains(ben.call_expecting_error("SubmitJob", json!({"spec": job})).await, "ben has no personal secret");

    for (client, rpc, request) in [
        (&ana, "GetTask", json!({"id": id})),
        (&ana, "ListSecrets", json!({})),
        (&admin, "ListAuditRecords", json!({})),
    ] {
        replies.push(client.call(rpc, request).await);
    }

    let outputs =
        [json!(replies).to_string(), format!("{:?}", ana.events(&id).await), site.server.log(), site.dump().await];
    assert!(outputs[0].contains("hf-token") && outputs[3].contains("hf-token"));
    assert_eq!(outputs.map(|output| output.contains(secret_prefix)), [false; 4]);
}
