//! These tests replace a server of the released version with this one, while jobs run and streams are open.

use std::{process::Stdio, sync::LazyLock};

use marshalyard::proto::TaskState;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::Command,
};

use crate::{
    site::{Site, start_recording_spec},
    support::*,
};

/// The path of the released binary. The first use builds the binary, unless an earlier run has.
static RELEASED_BINARY: LazyLock<String> = LazyLock::new(|| {
    let build = std::process::Command::new("tests/cluster/build-released").stderr(Stdio::inherit()).output().unwrap();
    assert!(build.status.success(), "the released version cannot be built");
    String::from_utf8(build.stdout).unwrap().trim().to_owned()
});

/// Returns the same command as `command`, but for the released binary.
fn with_released_binary(command: &Command) -> Command {
    let command = command.as_std();
    let mut released = Command::new(&*RELEASED_BINARY);
    released.args(command.get_args()).current_dir(command.get_current_dir().unwrap()).kill_on_drop(true);
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => released.env(name, value),
            None => released.env_remove(name),
        };
    }
    released.stdout(Stdio::piped()).stderr(Stdio::piped());
    released
}

async fn check_upgrade(mut site: Site) {
    let released_serve = with_released_binary(&site.server.serve_command(&site.server.address));
    site.server.start_with_command(released_serve).await;
    let admin = Client::new(&site.server.address, &site.server.token());
    site.add_start_record_storage(&admin).await;

    // The job prints before, during and after the upgrade. The second job waits for it.
    let count = "n=0; until [ -e gate ]; do n=$((n + 1)); echo $n; sleep 0.1; done";
    let job = admin.submit(start_recording_spec(count)).await;
    let mut dependent_spec = start_recording_spec("echo dependent");
    dependent_spec["after"] = json!([job]);
    let dependent = admin.submit(dependent_spec).await;
    admin.wait_for_log_text(&job, "3\n").await;

    // The streams are those of the released client, which users will have for a while. Each gets its first line.
    let mut followers = Vec::new();
    for arguments in [&["logs", "-f", &job][..], &["events", "-f", &job, "-o", "json"]] {
        let mut follower = with_released_binary(&site.server.yard_command(arguments)).spawn().unwrap();
        let mut lines = BufReader::new(follower.stdout.take().unwrap()).lines();
        let first_line = with_timeout("a first line", lines.next_line()).await.unwrap().unwrap();
        followers.push(async move {
            let mut all_lines = vec![first_line];
            while let Some(line) = with_timeout("a line", lines.next_line()).await.unwrap() {
                all_lines.push(line);
            }
            assert!(follower.wait().await.unwrap().success());
            all_lines
        });
    }

    site.server.stop(Signal::SIGTERM).await;
    let admin = site.server.start().await;
    let length_at_start = admin.log(&job).await.len();
    wait_until("more output", async || admin.log(&job).await.len() > length_at_start).await;
    site.open_gate(&admin.get(&job).await).await;
    admin.wait_for_state(&dependent, TaskState::Succeeded).await;
    assert_eq!([site.recorded_starts(&job), site.recorded_starts(&dependent)], [["1/0"]; 2]);

    let [log_lines, event_lines] = futures::future::join_all(followers).await.try_into().unwrap();
    assert_eq!(log_lines, Vec::from_iter((1..=log_lines.len()).map(|number| number.to_string())));
    assert_eq!(log_lines, Vec::from_iter(admin.log(&job).await.lines()));
    let message_of = |line: &String| serde_json::from_str::<Value>(line).unwrap()["event"]["message"].take();
    let stored_messages = admin.events(&job).await.into_iter().map(|event| event.message);
    assert_eq!(Vec::from_iter(event_lines.iter().map(message_of)), Vec::from_iter(stored_messages));

    site.server.stop(Signal::SIGTERM).await;
    let mut rollback = with_released_binary(&site.server.serve_command(&site.server.address));
    assert_contains(FinishedCommand::run(&mut rollback).await.expect_failure(), "from a newer version of yard");
}

#[tokio::test]
#[ignore = "builds the released version, which takes minutes; see docs/reference/testing.md"]
async fn an_upgrade_on_postgresql_restarts_no_job_and_leaves_no_gap_in_a_stream() {
    check_upgrade(Site::new().await).await;
}

#[tokio::test]
#[ignore = "builds the released version, which takes minutes; see docs/reference/testing.md"]
async fn an_upgrade_on_sqlite_restarts_no_job_and_leaves_no_gap_in_a_stream() {
    let mut site = Site::new().await;
    site.server.config.as_object_mut().unwrap().remove("database_url");
    check_upgrade(site).await;
}
