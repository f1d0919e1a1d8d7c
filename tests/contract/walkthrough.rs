//! This test runs the commands of `docs/admins/teams.md`, exactly as they are written, against an empty server.

use std::{fs, path::Path};

use serde_json::json;
use tokio::process::Command;

use crate::{site::Site, support::*};

/// Runs the `sh` blocks of `page` in the server's folder, and checks that they print every line of its `text` blocks.
pub async fn follow_doc_page(page: &str, server: &Server, token: &str) {
    let commands = doc_code_blocks(page, "sh").concat();
    let folder = server.folder.path();
    let binary_folder = Path::new(YARD_BINARY).parent().unwrap();
    let mut shell = Command::new("bash");
    shell.args(["-euo", "pipefail", "-c", &commands]).current_dir(folder).env_clear().env("HOME", folder);
    shell.env("PATH", format!("{}:{}", binary_folder.display(), std::env::var("PATH").unwrap()));
    shell.env("YARD_ADDRESS", &server.address).env("YARD_TOKEN", token);
    let printed = FinishedCommand::run(&mut shell).await.expect_success();

    let documented = doc_code_blocks(page, "text").concat();
    assert!(!documented.is_empty(), "{page} shows no output");
    for line in documented.lines() {
        assert_contains(&printed, line);
    }
}

#[tokio::test]
async fn the_walkthrough_takes_an_empty_server_to_two_working_teams() {
    let mut site = Site::new().await;
    site.server.config["local"]["gpus"] = json!(8);
    let admin = site.server.start().await;
    follow_doc_page("docs/admins/teams.md", &site.server, admin.token()).await;

    let folder = site.server.folder.path();
    let succeeded = |owner| json!({"owner": owner, "states": ["TASK_STATE_SUCCEEDED"]});
    for (owner, vc) in [("ana@example.com", "vision"), ("cy", "speech")] {
        assert_eq!(admin.get(&admin.list_task_ids(succeeded(owner)).await[0]).await.virtual_cluster, vc);
    }
    assert_eq!(
        fs::read_to_string(folder.join("yard-storage/homes/ana@example.com/notes.txt")).unwrap(),
        "first notes\n"
    );
}
