//! These tests cover the ways to look into a job that has failed: `keep_on_failure`, a shell like the job, and its
//! files.

use std::fs;

use marshalyard::proto::{Reason, Task, TaskState};
use serde_json::json;

use crate::{site::Site, support::*};

#[tokio::test]
async fn a_failed_replica_is_kept_after_its_last_retry_and_the_job_then_ends_with_the_programs_failure() {
    let (site, client) = Site::started().await;
    let is_kept = |task: &Task| task.reason() == Reason::KeptAfterFailure;
    let script = "cd ${TMPDIR:-/tmp}; echo $YARD_ATTEMPT >$YARD_TASK_ID; exit 3";
    let kept = json!({"script": script, "keepOnFailure": "1h", "maxRetries": 1, "maxRequeues": 1});
    let kept = client.submit(kept).await;
    let brief = client.submit(json!({"script": "exit 4", "keepOnFailure": "1s"})).await;

    let task = client.wait_for_task(&kept, "a kept replica", is_kept).await;
    assert_eq!(task.state(), TaskState::Running);
    assert_contains(task.message, "main-0 exited with code 3. It stays alive for 1h");
    let read_file = "cd ${TMPDIR:-/tmp}; cat $YARD_TASK_ID; rm $YARD_TASK_ID";
    assert_eq!(site.server.run_yard(&["exec", &kept, "--", "sh", "-c", read_file]).await.expect_success(), "2\n");

    // The time limit ends the wait, and does not queue the failed job again.
    site.server.run_yard(&["update", &kept, "--set", "max_run_time=1s"]).await.expect_success();
    for (id, exit_code) in [(&kept, 3), (&brief, 4)] {
        let task = client.wait_for_state(id, TaskState::Failed).await;
        assert_eq!((task.reason(), task.exit_code, task.requeues), (Reason::NonzeroExit, Some(exit_code), 0));
    }

    client.update_vc(json!({"name": "default", "maximums": {"idleTimeout": "10m"}}), "").await;
    let refusal = client.try_submit(json!({"script": "true", "keepOnFailure": "1h"}), "").await.unwrap_err();
    assert_contains(refusal.message(), "keep_on_failure: 1h is more than the maximum of 10m");
}

#[tokio::test]
async fn an_ended_jobs_files_can_be_listed_copied_by_pattern_and_used_in_a_shell_like_the_job() {
    let (site, client) = Site::started().await;
    client.add_folder_storages(&site.server).await;
    let code = client.upload_code(&tar_gz_archive(&[("train", b"code")])).await.unwrap();
    let script = "mkdir -p 'run 1' 'run 2'; echo 1 >'run 1/a.csv'; echo 2 >'run 2/b.csv'; echo >'run 2/c.txt'; false";
    let id = client.submit(json!({"name": "broken", "script": script, "code": code, "env": {"LR": "0.5"}})).await;
    client.wait_for_state(&id, TaskState::Failed).await;
    let yard = async |arguments: &[&str]| site.server.run_yard(arguments).await.expect_success();

    let listing = yard(&["ls", "broken:run 2"]).await;
    let rows = Vec::from_iter(listing.lines().skip(1).map(|row| (&row[..3], &row[row.len() - 5..])));
    assert_eq!(rows, [("2 B", "b.csv"), ("1 B", "c.txt")]);
    assert_contains(yard(&["ls", "broken"]).await, "run 1/\n");

    yard(&["cp", "broken:run */*.csv", "tables"]).await;
    let tables = site.server.folder.path().join("tables");
    assert_eq!(fs::read_to_string(tables.join("run 2/b.csv")).unwrap(), "2\n");
    assert!(tables.join("run 1/a.csv").exists() && !tables.join("run 2/c.txt").exists());
    let no_match = site.server.run_yard(&["cp", "broken:$(touch ran)*"]).await.expect_failure();
    assert_contains(no_match, "the task has no");

    let look = "echo $LR $(cat train 'run 1/a.csv'); ls ran 2>/dev/null; true";
    let shell = client.call("LaunchShell", json!({"like": "broken"})).await;
    let shell = shell["shell"]["task"]["id"].as_str().unwrap();
    client.wait_for_ready_attempt(shell, 1).await;
    assert_eq!(yard(&["exec", shell, "--", "sh", "-c", look]).await, "0.5 code1\n");

    let ana = client.add_member("ana", "COLLABORATOR", "default").await;
    assert_contains(ana.call_expecting_error("LaunchShell", json!({"like": id})).await, "only the owner");
}
