//! This test restores the database from a backup without telling the server, and checks that no work is repeated or
//! removed.

use marshalyard::proto::{Reason, TaskState};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::{site::Site, support::*};

/// Returns the spec of a job that runs until the test opens its gate.
fn gated_job() -> serde_json::Value {
    script_spec(&format!("echo started; {WAIT_FOR_GATE}; echo finished"))
}

#[tokio::test]
async fn after_a_restore_replicas_are_adopted_other_tasks_are_held_and_tokens_need_confirming() {
    // The tasks are named for what they do after the backup.
    let (mut site, admin) = Site::started().await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let leaked = admin.add_member("eve", "USER", "default").await;
    let runs_through = ana.wait_for_state(&ana.submit(gated_job()).await, TaskState::Running).await;
    let ends_later = ana.wait_for_state(&ana.submit(gated_job()).await, TaskState::Running).await;
    let shell = ana.wait_for_state(&ana.launch("Shell", json!({})).await, TaskState::Running).await.id;
    admin.update_vc(json!({"name": "default", "drained": true}), "").await;
    let starts_later = ana.submit(gated_job()).await;
    let runs_and_ends_later = ana.submit(script_spec("echo ran")).await;
    site.back_up().await;

    // The backup knows nothing of what happens from here on.
    admin.update_vc(json!({"name": "default"}), "drained").await;
    site.open_gate(&ends_later).await;
    ana.call("KillShell", json!({"id": shell})).await;
    ana.wait_for_state(&shell, TaskState::Killed).await;
    for id in [&ends_later.id, &runs_and_ends_later] {
        ana.wait_for_state(id, TaskState::Succeeded).await;
    }
    let starts_later = ana.wait_for_state(&starts_later, TaskState::Running).await;
    let not_in_backup = ana.wait_for_state(&ana.submit(gated_job()).await, TaskState::Running).await;
    site.server.run_yard(&["token", "revoke", leaked.token()]).await.expect_success();
    let replicas = site.replicas().await;

    site.server.stop(Signal::SIGTERM).await;
    site.restore().await;
    let admin = site.server.start().await;
    let [ana, leaked] = [ana, leaked].map(|client| admin.with_token(client.token()));

    // Any token may have been revoked since the backup, so users' tokens need confirming.
    for client in [&ana, &leaked] {
        assert_contains(client.call_expecting_error("WhoAmI", json!({})).await, "yard token confirm");
    }

    // Tasks without replicas may already have run, so they are paused. Existing replicas are left running.
    admin.update_vc(json!({"name": "default"}), "drained").await;
    for id in [&ends_later.id, &runs_and_ends_later, &shell] {
        assert_eq!(admin.wait_for_state(id, TaskState::Paused).await.reason(), Reason::Restored);
    }
    admin.wait_for_state(&starts_later.id, TaskState::Running).await;
    let doctor = site.server.run_yard(&["doctor"]).await.stdout;
    for part in [&not_in_backup.id.replace('-', ""), &runs_and_ends_later, "yard token confirm"] {
        assert_contains(&doctor, part);
    }
    assert_eq!(site.replicas().await, replicas);

    // The admin revokes the leaked token again, and confirms ana's token.
    assert_contains(site.server.run_yard(&["token", "confirm", "--dry-run"]).await.expect_success(), "eve");
    site.server.run_yard(&["token", "revoke", leaked.token()]).await.expect_success();
    assert_eq!(site.server.run_yard(&["token", "confirm"]).await.expect_success(), "Confirmed 1 token.\n");
    assert_contains(leaked.call_expecting_error("WhoAmI", json!({})).await, "revoked");

    // The server has adopted the jobs whose replicas still run, so those jobs finish in their first attempt.
    for task in [&runs_through, &starts_later, &not_in_backup] {
        site.open_gate(task).await;
    }
    for id in [&runs_through.id, &starts_later.id] {
        assert_eq!(ana.wait_for_state(id, TaskState::Succeeded).await.attempt_number(), 1);
        assert_eq!(ana.log(id).await, "started\nfinished\n");
    }
    wait_until("the unknown replica to go once it has ended", async || site.replicas().await.is_empty()).await;

    site.server.run_yard(&["resume", &runs_and_ends_later, &shell]).await.expect_success();
    ana.wait_for_state(&runs_and_ends_later, TaskState::Succeeded).await;
    ana.wait_for_state(&shell, TaskState::Running).await;

    // The next start of the server must not be taken for another restore.
    site.server.stop(Signal::SIGTERM).await;
    let ana = site.server.start().await.with_token(ana.token());
    assert_eq!(ana.run_and_get_log(script_spec("echo again")).await, "again\n");
    assert_eq!(ana.get(&shell).await.state(), TaskState::Running);
}
