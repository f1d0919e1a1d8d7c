//! Tests what happens to the tasks of a user who is disabled or who loses access to a virtual cluster.

use marshalyard::proto::{Reason, TaskState};
use serde_json::json;

use crate::{mock_endpoint::stand_in_command, site::Site, support::*};

#[tokio::test]
async fn notebooks_pause_shells_end_and_running_jobs_are_listed_until_they_are_killed_by_owner() {
    let removal_commands: [&[&str]; 3] = [
        &["user", "disable", "ana"],
        &["group", "remove", "lab", "ana"],
        &["acl", "revoke", "--group", "lab", "--vc", "default"],
    ];
    for removal_command in removal_commands {
        let (site, admin) = Site::started().await;
        let ana = admin.add_user("ana").await;
        site.server.run_yard(&["group", "create", "lab", "ana"]).await.expect_success();
        site.server.run_yard(&["acl", "grant", "user", "--group", "lab", "--vc", "default"]).await.expect_success();

        let job = ana.submit(script_spec("sleep 300")).await;
        let notebook = ana.launch("Notebook", json!({"command": stand_in_command()})).await;
        let shell = ana.launch("Shell", json!({})).await;
        let others_job = admin.submit(script_spec("sleep 300")).await;
        for id in [&job, &notebook, &shell, &others_job] {
            admin.wait_for_state(id, TaskState::Running).await;
        }
        let queued = ana.submit(json!({"script": "true", "after": [format!("{job}:ended")]})).await;

        let notice = site.server.run_yard(removal_command).await.stderr;
        assert!(notice.contains(&job[..8]) && !notice.contains(&others_job[..8]), "{notice}");
        assert_eq!(admin.wait_for_state(&notebook, TaskState::Paused).await.reason(), Reason::NotAllowed);
        admin.wait_for_state(&shell, TaskState::Killed).await;
        assert_eq!(admin.get(&job).await.state(), TaskState::Running);

        let output = site.server.run_yard(&["kill", "--owner", "ana"]).await.expect_success();
        assert_eq!(output, "Killed 3 tasks of ana.\n");
        admin.wait_for_state(&job, TaskState::Killed).await;
        assert_eq!(admin.wait_for_state(&queued, TaskState::Killed).await.attempts, []);
        assert_eq!(admin.get(&others_job).await.state(), TaskState::Running);
        assert_contains(site.server.run_yard(&["kill", "--owner", "anna"]).await.expect_failure(), "anna");
    }
}
