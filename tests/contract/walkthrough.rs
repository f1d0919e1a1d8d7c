//! The commands of `docs/admins/teams.md`, run as they stand against an empty server.

use std::{fs, path::Path};

use serde_json::json;
use tokio::process::Command;

use crate::{site::Site, support::*};

#[tokio::test]
async fn the_walkthrough_takes_an_empty_server_to_two_working_teams() {
    let mut site = Site::new().await;
    site.server.config["local"]["gpus"] = json!(8);
    let admin = site.server.start().await;
    let commands = doc_code_blocks("docs/admins/teams.md", "sh").concat();
    let (folder, programs) = (site.server.folder.path(), Path::new(YARD_BINARY).parent().unwrap());
    let mut shell = Command::new("bash");
    shell.args(["-euo", "pipefail", "-c", &commands]).current_dir(folder).env_clear().env("HOME", folder);
    shell.env("PATH", format!("{}:{}", programs.display(), std::env::var("PATH").unwrap()));
    let printed =
        FinishedCommand::run(shell.env("YARD_ADDRESS", &site.server.address).env("YARD_TOKEN", admin.token()))
            .await
            .expect_success();

    for shown in doc_code_blocks("docs/admins/teams.md", "text").concat().lines() {
        assert_contains(&printed, shown);
    }
    let succeeded = |owner| json!({"owner": owner, "states": ["TASK_STATE_SUCCEEDED"]});
    for (owner, vc) in [("ana@example.com", "vision"), ("cy", "speech")] {
        assert_eq!(admin.get(&admin.list_task_ids(succeeded(owner)).await[0]).await.virtual_cluster, vc);
    }
    assert_eq!(
        fs::read_to_string(folder.join("yard-storage/homes/ana@example.com/notes.txt")).unwrap(),
        "first notes\n"
    );
}
