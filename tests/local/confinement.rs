//! With the local launcher, nobody but a cluster admin reaches what is not theirs.

use std::fs;

use marshalyard::proto::TaskState;
use serde_json::json;

use crate::{
    mock::{Mock, stand_in},
    site::Site,
    support::*,
};

/// A script that prints the name of each of the server's things that it can reach, and then `done`.
fn probing(server: &Server) -> String {
    let quoted = |path: std::path::PathBuf| shlex::try_quote(path.to_str().unwrap()).unwrap().into_owned();
    let data = quoted(server.data_dir());
    let home = quoted(server.folder.path().to_owned());
    let pid = server.pid();
    let tries = [
        ("token", format!("cat {data}/admin.token")),
        ("database", format!("cat {data}/yard.db")),
        ("secrets", format!("cat {data}/secrets/*")),
        ("tasks", format!("ls {data}/work")),
        ("home", format!("cat {home}/config.json")),
        ("writing", format!("touch {home}/planted")),
        ("environment", format!("cat /proc/{pid}/environ")),
        ("signals", format!("kill -0 {pid}")),
    ];
    tries.map(|(name, command)| format!("if {command} >/dev/null 2>&1; then echo {name}; fi\n")).concat() + "echo done"
}

#[tokio::test]
async fn a_users_job_and_commands_reach_nothing_of_the_servers_and_an_admins_reach_all() {
    let (site, admin) = Site::started().await;
    admin.call("SetSecret", json!({"name": "word", "value": "said"})).await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let team_lead = admin.add_member("lead", "ADMIN", "default").await;
    let probe = probing(&site.server);
    assert_eq!(ana.run_and_get_log(script_spec(&probe)).await, "done\n");

    let exec = async |client: &Client, flags: &[&str], id: &str| {
        let mut yard = site.server.yard_command(&[&["exec"], flags, &[id, "--", "sh", "-c", &probe]].concat());
        FinishedCommand::run(yard.env("YARD_TOKEN", client.token())).await.expect_success()
    };
    let anas = ana.wait_for_state(&ana.submit(script_spec("sleep 300")).await, TaskState::Running).await.id;
    let admins = admin.wait_for_state(&admin.submit(script_spec("sleep 300")).await, TaskState::Running).await.id;
    for (client, id) in [(&ana, &anas), (&admin, &anas), (&team_lead, &admins)] {
        assert_eq!(exec(client, &[], id).await, "done\n");
        assert_eq!(exec(client, &["--tty"], id).await.trim(), "done");
    }
    let all = "token\ndatabase\nsecrets\ntasks\nhome\nwriting\nenvironment\nsignals\ndone\n";
    assert_eq!(exec(&admin, &[], &admins).await, all);
    assert_eq!(admin.run_and_get_log(script_spec(&probe)).await, all);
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
    let steps = r#"touch own ~/mine "$YARD_JOB_DIR/result" "$(mktemp)" /dev/null; cat "$YARD_STORAGE_SETS/data"
        touch "$YARD_STORAGE_SETS/new" 2>/dev/null || echo read-only
        cat ~/../eve/key 2>/dev/null || echo closed"#;
    let job = json!({"script": steps, "mounts": [{"storage": "sets", "readOnly": true}]});
    assert_eq!(ana.run_and_get_log(job).await, "shared\nread-only\nclosed\n");
    assert!(folder.join("homes/ana/mine").exists());
}

#[tokio::test]
async fn neither_a_spec_nor_a_symlink_leads_a_user_into_the_data_folder() {
    let (site, admin) = Site::started().await;
    admin.add_folder_storages(&site.server).await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let data = site.server.data_dir();
    let starts_there = json!({"script": "cat admin.token", "workingDir": data});
    let failed = ana.wait_for_state(&ana.submit(starts_there).await, TaskState::Failed).await;
    assert_contains(ana.log(&failed.id).await, "Permission denied");
    ana.wait_for_state(
        &ana.submit(json!({"script": "true", "checkpointDir": data.join("made")})).await,
        TaskState::Failed,
    )
    .await;
    assert!(!data.join("made").exists());

    let swap = r#"cd; rmdir "$YARD_JOB_DIR"; ln -s "$DATA" "$YARD_JOB_DIR"; echo swapped; sleep 300"#;
    let id = ana.submit(json!({"script": swap, "env": {"DATA": data}})).await;
    ana.wait_for_log_text(&id, "swapped").await;
    let token_file = format!("{id}:{}/admin.token", data.display());
    for arguments in [&["exec", &id, "--", "sh", "-c", r#"cat "$YARD_JOB_DIR/admin.token""#][..], &["cp", &token_file]]
    {
        let ran = FinishedCommand::run(site.server.yard_command(arguments).env("YARD_TOKEN", ana.token())).await;
        assert_contains(ran.expect_failure(), "Permission denied");
    }
}

#[tokio::test]
async fn a_former_cluster_admin_cannot_open_the_notebook_that_they_started_unconfined() {
    let (site, admin) = Site::started().await;
    let ana = admin.add_member("ana", "USER", "default").await;
    admin.grant("ana", "ADMIN", "").await;
    let notebook = ana.launch("Notebook", json!({"command": stand_in()})).await;
    let _jupyter = Mock::behind(&ana, &notebook).await;
    let browser = ana.open_in_browser(&site.server, &notebook).await;
    assert_eq!(browser.get("/api/status").await.status, 200);
    admin.revoke("ana", "").await;
    assert_eq!(browser.get("/api/status").await.status, 403);
}
