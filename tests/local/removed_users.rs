//! What becomes of the work of a user who is disabled, or who loses a virtual cluster.

use marshalyard::proto::{Reason, TaskState};
use serde_json::json;

use crate::{mock::stand_in, site::Site, support::*};

#[tokio::test]
async fn notebooks_pause_shells_end_and_running_jobs_are_listed_until_they_are_killed_by_owner() {
    let ways: [&[&str]; 3] = [
        &["user", "disable", "ana"],
        &["group", "remove", "lab", "ana"],
        &["acl", "revoke", "--group", "lab", "--vc", "default"],
    ];
    for way_of_leaving in ways {
        let (site, admin) = Site::started().await;
        let ana = admin.add_user("ana").await;
        site.server.run(&["group", "create", "lab", "ana"]).await.ok();
        site.server.run(&["acl", "grant", "user", "--group", "lab", "--vc", "default"]).await.ok();
        let job = ana.submit(script("sleep 300")).await;
        let notebook = ana.launch("Notebook", json!({"command": stand_in()})).await;
        let shell = ana.launch("Shell", json!({})).await;
        let others_job = admin.submit(script("sleep 300")).await;
        for id in [&job, &notebook, &shell, &others_job] {
            admin.reaches(id, TaskState::Running).await;
        }
        let queued = ana.submit(json!({"script": "true", "after": [format!("{job}:ended")]})).await;

        let told = site.server.run(way_of_leaving).await.stderr;
        assert!(told.contains(&job[..8]) && !told.contains(&others_job[..8]), "{told}");
        assert_eq!(admin.reaches(&notebook, TaskState::Paused).await.reason(), Reason::NotAllowed);
        admin.reaches(&shell, TaskState::Killed).await;
        assert_eq!(admin.get(&job).await.state(), TaskState::Running);

        assert_eq!(site.server.run(&["kill", "--owner", "ana"]).await.ok(), "Killed 3 tasks of ana.\n");
        admin.reaches(&job, TaskState::Killed).await;
        assert_eq!(admin.reaches(&queued, TaskState::Killed).await.attempts, []);
        assert_eq!(admin.get(&others_job).await.state(), TaskState::Running);
        assert_contains(site.server.run(&["kill", "--owner", "anna"]).await.error(), "anna");
    }
}
