//! Tests what `yard` shows of a job's log, and what it records and lists of the job's code.

use std::{fs, process::Command};

use marshalyard::proto::TaskState;
use sea_orm::ConnectionTrait;
use serde_json::json;

use crate::{site::Site, support::*};

#[tokio::test]
async fn logs_hides_reports_and_can_filter_lines_and_show_their_times() {
    let (site, client) = Site::started().await;
    let script = "echo start; sleep 1; echo warning: hot; for step in $(seq 200); do loss $step 1; done; echo end";
    let id = client.submit(script_spec(&with_report_functions(script))).await;
    client.wait_for_state(&id, TaskState::Succeeded).await;
    let logs = async |flags: &[&str]| site.server.run_yard(&[&["logs", &id], flags].concat()).await.expect_success();

    assert_eq!(logs(&[]).await, "start\nwarning: hot\nend\n");
    assert_eq!(logs(&["--reports"]).await.lines().count(), 203);
    assert_eq!(logs(&["--raw"]).await, client.log(&id).await);
    assert_eq!(logs(&["--tail", "2"]).await, "warning: hot\nend\n");
    assert_eq!(logs(&["--tail", "1", "--grep", "^(start|warn)", "-f"]).await, "warning: hot\n");

    let with_times = logs(&["--timestamps"]).await;
    let lines = Vec::from_iter(with_times.lines().map(|line| line.split_once(' ').unwrap()));
    assert_eq!(Vec::from_iter(lines.iter().map(|(_, text)| *text)), ["start", "warning: hot", "end"]);
    let times = Vec::from_iter(lines.iter().map(|(time, _)| time.parse::<jiff::Timestamp>().unwrap()));
    assert!(times[0] < times[1] && times[1] <= times[2], "{with_times}");
}

#[tokio::test]
async fn a_last_line_without_a_line_feed_counts_towards_the_tail() {
    let (site, client) = Site::started().await;
    let id = client.submit(script_spec(r"printf 'a\nb\nc'")).await;
    client.wait_for_state(&id, TaskState::Succeeded).await;

    for flags in [&[][..], &["--grep", "."], &["--grep", ".", "-f"], &["--timestamps"]] {
        let output = site.server.run_yard(&[&["logs", &id, "--tail", "1"], flags].concat()).await.expect_success();
        assert!(output.lines().count() == 1 && output.trim_end().ends_with('c'), "{flags:?}: {output}");
    }
}

#[tokio::test]
async fn a_search_goes_on_past_damaged_output_and_warns_once() {
    let (site, client) = Site::started().await;
    let id = client.submit(script_spec("echo first; seq 200000")).await;
    client.wait_for_state(&id, TaskState::Succeeded).await;
    let damage_later_chunks = "UPDATE log_chunks SET body = x'00' WHERE end_offset > size";
    let damaged = site.connection_to("yard.logs.db").await.execute_unprepared(damage_later_chunks).await.unwrap();
    assert_ne!(damaged.rows_affected(), 0);

    for flags in [&[][..], &["--tail", "1"], &["-f"]] {
        let output = site.server.run_yard(&[&["logs", &id, "--grep", "first"], flags].concat()).await;
        assert_eq!(output.stdout, "first\n", "{flags:?}");
        assert_eq!(output.stderr.matches("Output is missing from this log").count(), 1, "{flags:?}");
    }
}

#[tokio::test]
async fn a_failure_shows_the_last_lines_of_the_replica_that_failed_first() {
    let (site, client) = Site::started().await;
    let script = "if [ $YARD_INDEX = 1 ]; then seq 30; echo out of cheese; exit 5; fi; echo waiting; sleep 300";
    let id = client.submit(json!({"script": script, "roles": {"worker": {"count": 2}}})).await;

    let expected =
        "The last lines of worker-1:\n  22\n  23\n  24\n  25\n  26\n  27\n  28\n  29\n  30\n  out of cheese\n";
    assert_contains(site.server.run_yard(&["wait", &id]).await.stderr, expected);
    assert_contains(site.server.run_yard(&["get", &id]).await.expect_success(), expected);
    assert_contains(site.server.run_yard(&["rerun", &id]).await.stderr, expected);
}

#[tokio::test]
async fn a_job_records_its_git_commit_and_a_dry_run_lists_the_upload() {
    let (site, client) = Site::started().await;
    let code = site.server.folder.path().join("code");
    fs::create_dir(&code).unwrap();
    fs::write(code.join("train.py"), "pass").unwrap();
    let git = |arguments: &str| {
        let identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"];
        let output = Command::new("git").current_dir(&code).args(identity).args(arguments.split(' ')).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        String::from_utf8(output.stdout).unwrap().trim().to_owned()
    };
    for arguments in ["init", "add .", "commit -m first"] {
        git(arguments);
    }
    let recorded_version = async |command: &[&str]| {
        let id = site.server.run_yard(&[command, &["--detach", "--", "true"]].concat()).await.expect_success();
        client.get(id.trim()).await.spec.unwrap().git.map(|git| (git.commit().to_owned(), git.dirty()))
    };

    let commit = git("rev-parse HEAD");
    assert_eq!(recorded_version(&["run", "--code", "code"]).await, Some((commit.clone(), false)));
    fs::write(code.join("notes"), "12345").unwrap();
    assert_eq!(recorded_version(&["rerun", "true"]).await, Some((commit.clone(), false)));
    assert_eq!(recorded_version(&["rerun", "true", "--code", "code"]).await, Some((commit, true)));
    fs::remove_dir_all(code.join(".git")).unwrap();
    assert_eq!(recorded_version(&["rerun", "true", "--code", "code"]).await, None);

    let dry_run = site.server.run_yard(&["run", "--code", "code", "--dry-run", "--", "true"]).await;
    assert_contains(dry_run.stderr, "would have 2 files (9 B):\n         5 B  notes\n         4 B  train.py\n");
}

#[tokio::test]
async fn without_a_home_storage_an_input_is_the_folder_in_which_the_other_job_worked() {
    let (_site, admin) = Site::started().await;
    let ana = admin.add_member("ana", "USER", "default").await;
    let data = ana.submit(script_spec("echo rows >table")).await;

    let script = r#"cd "$YARD_INPUT_DATA"; cat table; touch new 2>/dev/null || echo read-only"#;
    assert_eq!(ana.run_and_get_log(json!({"script": script, "inputs": {"data": data}})).await, "rows\nread-only\n");
}
