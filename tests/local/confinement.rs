//! Tests that the local launcher, which runs tasks as processes on the server's machine, confines them. Only a cluster
//! admin's tasks can reach the server's files, the server's process or other users' files.

use std::fs;

use marshalyard::proto::TaskState;
use serde_json::json;

use crate::{
    mock_endpoint::{MockEndpoint, stand_in_command},
    site::Site,
    support::*,
};

/// Returns a script that tries eight kinds of access to the server, prints the name of each that works, and then
/// `done`.
fn access_probe_script(server: &Server) -> String {
    let quoted = |path: std::path::PathBuf| shlex::try_quote(path.to_str().unwrap()).unwrap().into_owned();
    let data = quoted(server.data_dir());
    let home = quoted(server.folder.path().to_owned());
    let pid = server.pid();

    let checks = [
        ("token", format!("cat {data}/admin.token")),
        ("database", format!("cat {data}/yard.db")),
        ("secrets", format!("cat {data}/secrets/*")),
        ("tasks", format!("ls {data}/work")),
        ("home", format!("cat {home}/config.json")),
        ("writing", format!("touch {home}/planted")),
        ("environment", format!("cat /proc/{pid}/environ")),
        ("signals", format!("kill -0 {pid}")),
    ];
    checks.map(|(name, command)| format!("if {command} >/dev/null 2>&1; then echo {name}; fi\n")).concat() + "echo done"
}

#[tokio::test]
async fn a_users_job_and_commands_reach_nothing_of_the_servers_and_an_admins_reach_all() {
    let (site, admin) = Site::started().await;
    admin.call("SetSecret", json!({"name": "word", "value": "said"})).await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let team_lead = admin.add_member("lead", "ADMIN", "default").await;
    let probe = access_probe_script(&site.server);
    assert_eq!(ana.run_and_get_log(script_spec(&probe)).await, "done\n");

    let exec = async |client: &Client, flags: &[&str], id: &str| {
        let mut yard = site.server.yard_command(&[&["exec"], flags, &[id, "--", "sh", "-c", &probe]].concat());
        FinishedCommand::run(yard.env("YARD_TOKEN", client.token())).await.expect_success()
    };
    let anas_job = ana.wait_for_state(&ana.submit(script_spec("sleep 300")).await, TaskState::Running).await.id;
    let admins_job = admin.wait_for_state(&admin.submit(script_spec("sleep 300")).await, TaskState::Running).await.id;

    // A command is confined unless both the caller and the job's owner are cluster admins.
    for (client, id) in [(&ana, &anas_job), (&admin, &anas_job), (&team_lead, &admins_job)] {
        assert_eq!(exec(client, &[], id).await, "done\n");
        assert_eq!(exec(client, &["--tty"], id).await.trim(), "done");
    }

    let full_access = "token\ndatabase\nsecrets\ntasks\nhome\nwriting\nenvironment\nsignals\ndone\n";
    assert_eq!(exec(&admin, &[], &admins_job).await, full_access);
    assert_eq!(admin.run_and_get_log(script_spec(&probe)).await, full_access);
}

#[tokio::test]
async fn a_confined_job_has_its_own_folders_and_its_mounts_and_no_other_users_home() {
    let (site, admin) = Site::started().await;
    admin.add_folder_storages(&site.server).await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let folder = site.server.folder.path();
    fs::create_dir_all(folder.join("homes/eve")).unwrap();
    fs::write(folder.join("homes/eve/key"), "private\n").unwrap();
    fs::write(folder.join("sets/data"), "shared\n").unwrap();

    let script = r#"touch own ~/mine "$YARD_JOB_DIR/result" "$(mktemp)" /dev/null; cat "$YARD_STORAGE_SETS/data"
        touch "$YARD_STORAGE_SETS/new" 2>/dev/null || echo read-only
        cat ~/../eve/key 2>/dev/null || echo closed"#;
    let job = json!({"script": script, "mounts": [{"storage": "sets", "readOnly": true}]});
    assert_eq!(ana.run_and_get_log(job).await, "shared\nread-only\nclosed\n");
    assert!(folder.join("homes/ana/mine").exists());
}

#[tokio::test]
async fn neither_a_spec_nor_a_symlink_leads_a_user_into_the_data_folder() {
    let (site, admin) = Site::started().await;
    admin.add_folder_storages(&site.server).await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let data_dir = site.server.data_dir();

    let starts_in_data_folder = json!({"script": "cat admin.token", "workingDir": data_dir});
    let failed = ana.wait_for_state(&ana.submit(starts_in_data_folder).await, TaskState::Failed).await;
    assert_contains(ana.log(&failed.id).await, "Permission denied");

    let saves_in_data_folder = json!({"script": "true", "checkpointDir": data_dir.join("made")});
    ana.wait_for_state(&ana.submit(saves_in_data_folder).await, TaskState::Failed).await;
    assert!(!data_dir.join("made").exists());

    // The job replaces its own folder with a symlink to the data folder.
    let swap_script = r#"cd; rmdir "$YARD_JOB_DIR"; ln -s "$DATA" "$YARD_JOB_DIR"; echo swapped; sleep 300"#;
    let id = ana.submit(json!({"script": swap_script, "env": {"DATA": data_dir}})).await;
    ana.wait_for_log_text(&id, "swapped").await;
    let token_file = format!("{id}:{}/admin.token", data_dir.display());
    for arguments in [&["exec", &id, "--", "sh", "-c", r#"cat "$YARD_JOB_DIR/admin.token""#][..], &["cp", &token_file]]
    {
        let finished = FinishedCommand::run(site.server.yard_command(arguments).env("YARD_TOKEN", ana.token())).await;
        assert_contains(finished.expect_failure(), "Permission denied");
    }
}

#[tokio::test]
async fn a_former_cluster_admin_cannot_open_the_notebook_that_they_started_unconfined() {
    let (site, admin) = Site::started().await;
    let ana = admin.add_member("ana", "USER", "default").await;
    admin.grant("ana", "ADMIN", "").await;
    let notebook = ana.launch("Notebook", json!({"command": stand_in_command()})).await;
    let _jupyter = MockEndpoint::for_task(&ana, &notebook).await;
    let browser = ana.open_in_browser(&site.server, &notebook).await;
    assert_eq!(browser.get("/api/status").await.status, 200);

    admin.revoke("ana", "").await;
    assert_eq!(browser.get("/api/status").await.status, 403);
}
