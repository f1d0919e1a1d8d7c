//! These tests cover when a user was last seen, and `yard user offboard`.

use marshalyard::{domain::tenancy::ssh, proto::TaskState};
use serde_json::json;

use crate::{site::Site, support::*};

#[tokio::test]
async fn a_user_is_last_seen_at_their_call_also_after_a_restart() {
    let (mut site, admin) = Site::started_without_pods().await;
    let ana = admin.add_user("ana").await;
    let last_seen =
        async |admin: &Client| admin.call("GetUser", json!({"name": "ana"})).await["user"]["lastSeenTime"].take();
    assert!(last_seen(&admin).await.is_null());
    assert_contains(site.server.run_yard(&["user", "list"]).await.expect_success(), "LAST SEEN");

    ana.call("WhoAmI", json!({})).await;
    wait_until("ana to be seen", async || last_seen(&admin).await.is_string()).await;
    let seen = last_seen(&admin).await;
    site.server.crash().await;
    assert_eq!(last_seen(&site.server.start().await).await, seen);
}

#[tokio::test]
async fn offboarding_shows_and_then_ends_everything_that_a_user_has() {
    let (site, admin) = Site::started().await;
    let ana = admin.add_member("ana", "USER", "default").await;
    admin.call("CreateGroup", json!({"group": {"name": "lab", "members": ["ana"]}})).await;
    let key = ssh::key_from_seed(&[1; 32]).public_key().clone();
    ana.call("AddSshKey", json!({"publicKey": ssh::format_public_key(&key)})).await;
    ana.call("SetSecret", json!({"name": "word", "value": "unsaid"})).await;
    ana.call("PutTemplate", json!({"template": {"name": "mine"}})).await;
    let link = browser_sessions::create_link(&ana).await;
    browser_sessions::redeem_link(&site.server, &link, "http://yard.example").await.unwrap();

    let running = ana.submit(script_spec("sleep 300")).await;
    let waiting = ana.submit(json!({"script": "true", "after": [format!("{running}:ended")]})).await;
    let others_job = admin.submit(json!({"script": "true", "after": [format!("{waiting}:ended")]})).await;
    admin.grant("ana", "COLLABORATOR", &others_job).await;
    admin.wait_for_state(&running, TaskState::Running).await;

    // Without a terminal to ask on, the command only shows its plan.
    let plan = site.server.run_yard(&["user", "offboard", "ana"]).await.expect_failure();
    for step in [
        "Kill running tasks (1)",
        "RUNNING in default",
        "Kill waiting tasks (1)",
        "Leave groups (1)",
        &running,
        "add --yes",
    ] {
        assert_contains(&plan, step);
    }
    for kind in ["tokens", "sessions", "SSH keys", "secrets", "templates", "grants", "shares"] {
        assert_contains(&plan, &format!("Delete {kind} (1)"));
    }
    assert_eq!(ana.get(&running).await.state(), TaskState::Running);

    site.server.run_yard(&["user", "offboard", "ana", "--yes"]).await.expect_success();
    admin.wait_for_state(&running, TaskState::Killed).await;
    assert_eq!(admin.wait_for_state(&waiting, TaskState::Killed).await.attempts, []);
    admin.wait_for_state(&others_job, TaskState::Succeeded).await;
    assert_eq!(site.secret_count().await, 0);

    // Nothing comes back if the user is enabled again.
    admin.call("UpdateUser", json!({"user": {"name": "ana"}, "updateMask": "disabled"})).await;
    assert_contains(ana.call_expecting_error("WhoAmI", json!({})).await, "Unauthenticated");
    let remaining = site.server.run_yard(&["user", "offboard", "ana", "--dry-run"]).await.expect_success();
    assert_eq!(remaining, "Disable user ana\nNothing was changed.\n");
}

#[tokio::test]
async fn a_job_that_is_handed_over_keeps_running_under_the_successors_control() {
    let (site, admin) = Site::started().await;
    admin.add_folder_storages(&site.server).await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let ben = admin.add_member("ben", "USER", "default").await;
    let outsider = admin.add_user("cy").await;
    let job = ana.submit(script_spec("echo weights >$YARD_JOB_DIR/model; echo saved; sleep 300")).await;
    let waiting = ana.submit(json!({"script": "true", "after": [&job]})).await;
    ana.grant("cy", "ADMIN", &job).await;
    ana.wait_for_log_text(&job, "saved").await;
    ana.wait_for_state(&job, TaskState::Running).await;

    let offboard = async |name, successor| {
        site.server.run_yard(&["user", "offboard", name, "--hand-over-to", successor, "--yes"]).await
    };
    assert_contains(offboard("ana", "benn").await.expect_failure(), "benn");
    assert_contains(offboard("admin", "ben").await.expect_failure(), "cannot off-board yourself");
    assert_contains(offboard("ana", "cy").await.expect_failure(), "cy is not a user of default");
    assert_contains(offboard("ana", "ben").await.expect_success(), "Hand over running tasks to ben (1)");
    ben.wait_for_state(&waiting, TaskState::Killed).await;

    assert_eq!(ben.get(&job).await.state(), TaskState::Running);
    ben.kill(&job).await;
    ben.wait_for_state(&job, TaskState::Killed).await;

    // The job's files outlast its owner's access, but only for the users of its virtual cluster.
    let list_files = async |user: &Client| {
        let mut command = site.server.yard_command(&["ls", &format!("{job}:/job")]);
        FinishedCommand::run(command.env("YARD_TOKEN", user.token())).await
    };
    assert_contains(list_files(&ben).await.expect_success(), "model");
    assert_contains(list_files(&outsider).await.expect_failure(), "only its users may read the files");
}
