//! Tests the `yard` client's commands for tasks, run as a user runs them.

use std::fs;

use marshalyard::proto::TaskState;
use nix::{
    sys::signal::{Signal, kill},
    unistd::Pid,
};
use serde_json::{Value, json};
use tokio::{
    io::AsyncReadExt,
    process::{Child, Command},
};

use crate::{site::Site, support::*};

/// Starts a command, and waits until it has printed `text`.
async fn spawn_until_printed(command: &mut Command, text: &str) -> Child {
    let mut child = command.spawn().unwrap();
    let mut printed = vec![0; text.len()];
    with_timeout("output", child.stdout.as_mut().unwrap().read_exact(&mut printed)).await.unwrap();
    assert_eq!(printed, text.as_bytes());
    child
}

/// Sends SIGINT, as Ctrl-C does, and waits for the command to end.
async fn interrupt(child: Child) -> FinishedCommand {
    kill(Pid::from_raw(child.id().unwrap() as i32), Signal::SIGINT).unwrap();
    FinishedCommand::wait_for(child).await
}

#[tokio::test]
async fn the_example_runs_with_no_server_and_leaves_nothing_behind() {
    let home = Server::new(json!({}));
    let scratch = tempfile::tempdir().unwrap();
    let example = fs::canonicalize("examples/hello.yaml").unwrap();

    let mut command = home.unconfigured_yard_command(&["run", "--local", example.to_str().unwrap()]);
    let finished = FinishedCommand::run(command.env("TMPDIR", scratch.path())).await;

    assert_contains(&finished.stderr, "SUCCEEDED");
    assert_eq!(
        finished.expect_success(),
        "Hello from attempt 1 of a Marshalyard job.\nstep 1 of 3\nstep 2 of 3\nstep 3 of 3\n"
    );
    assert_eq!([home.folder.path(), scratch.path()].map(|folder| fs::read_dir(folder).unwrap().count()), [0, 0]);
}

#[tokio::test]
async fn a_local_run_works_in_this_folder_and_ctrl_c_stops_it() {
    let home = Server::new(json!({}));
    let script = "trap 'echo saved | tee result; exit' TERM; echo gpu $CUDA_VISIBLE_DEVICES; sleep 300 & wait";
    let mut command = home.unconfigured_yard_command(&["run", "--local", "--gpus", "1", "--", "sh", "-c", script]);
    let child = spawn_until_printed(&mut command, "gpu 0\n").await;

    let finished = interrupt(child).await;

    assert_eq!((finished.exit_code, finished.stdout.as_str()), (Some(130), "saved\n"));
    assert_eq!(fs::read_to_string(home.folder.path().join("result")).unwrap(), "saved\n");
}

#[tokio::test]
async fn a_local_run_that_is_signalled_twice_still_stops_its_job() {
    let home = Server::new(json!({}));
    let script = "trap 'touch stopped; exit' TERM; echo up; sleep 300 & wait";
    let run =
        spawn_until_printed(&mut home.unconfigured_yard_command(&["run", "--local", "--", "sh", "-c", script]), "up\n")
            .await;

    kill(Pid::from_raw(run.id().unwrap() as i32), Signal::SIGTERM).unwrap();
    assert_eq!(interrupt(run).await.exit_code, Some(130));
    wait_until("the job to stop", async || home.folder.path().join("stopped").exists()).await;
}

#[tokio::test]
async fn a_client_finds_the_server_on_its_machine_but_sends_that_token_nowhere_else() {
    let mut server = Server::new(json!({}));
    server.start_with_command(server.unconfigured_yard_command(&["serve", "--listen", "127.0.0.1:0"])).await;
    let mut command = server.unconfigured_yard_command(&["run", "--", "sh", "-c", "echo out; exit 3"]);
    let finished = FinishedCommand::run(&mut command).await;
    assert_eq!((finished.exit_code, finished.stdout.as_str()), (Some(3), "out\n"));
    assert!(
        finished.stderr.ends_with("exited with code 3. See its log.\n") && !finished.stderr.contains('\x1b'),
        "{finished:?}"
    );

    let (other, _) = Site::started().await;
    let mut command = server.unconfigured_yard_command(&["list", "--address", &other.server.address]);
    let error = FinishedCommand::run(&mut command).await.expect_failure();
    assert_contains(error, "send the header `authorization: Bearer TOKEN`. Use `yard login`, or set YARD_TOKEN");

    server.crash().await;
    for command in [&["list"][..], &["events", "-f"], &["run", "--", "true"]] {
        let error = FinishedCommand::run(&mut server.unconfigured_yard_command(command)).await.expect_failure();
        assert_contains(error, "Start one with `yard serve`");
    }
}

#[tokio::test]
async fn ctrl_c_detaches_and_says_how_to_come_back_or_kill() {
    let (site, client) = Site::started().await;
    let mut command = site.server.yard_command(&["run", "--", "sh", "-c", "echo up; sleep 300"]);
    let child = spawn_until_printed(&mut command, "up\n").await;

    let finished = interrupt(child).await;

    let task = client.list().await.remove(0);
    assert_eq!((finished.exit_code, task.state()), (Some(130), TaskState::Running));
    for hint in ["yard logs -f", "yard kill"] {
        assert_contains(&finished.stderr, &format!("{hint} {}", &task.id[..8]));
    }
}

#[tokio::test]
async fn a_run_survives_a_server_restart_and_repeats_nothing() {
    let (mut site, client) = Site::started().await;
    let script = format!("echo before; {WAIT_FOR_GATE}; echo after; exit 5");
    let run = spawn_until_printed(&mut site.server.yard_command(&["run", "--", "sh", "-c", &script]), "before\n").await;
    let task = client.list().await.remove(0);

    site.server.crash().await;
    site.open_gate(&task).await;
    site.server.start().await;

    let finished = FinishedCommand::wait_for(run).await;
    assert_eq!((finished.exit_code, finished.stdout.as_str()), (Some(5), "after\n"));
    for message in ["QUEUED", "RUNNING", "FAILED", "Connected again"] {
        assert_eq!(finished.stderr.matches(message).count(), 1, "{message} in {finished:?}");
    }
}

#[tokio::test]
async fn flags_override_the_file_and_a_dry_run_prints_a_file_that_means_the_same() {
    let (site, client) = Site::started().await;
    let server = &site.server;
    let file = site.server.folder.path().join("job.yaml");
    fs::write(&file, "\u{feff}name: a\r\nscript: x\r\nenv: {V: 3.10, N: NO, E: 1e-5, T: ~}\r\nresources: {cpu: 4}\r\n")
        .unwrap();

    let printed = server
        .run_yard(&["run", "job.yaml", "--dry-run", "--name", "b", "--set", "env.A=x,y=z", "--", "ls", "-l"])
        .await
        .expect_success();
    fs::write(&file, printed).unwrap();
    let output = server.run_yard(&["run", "job.yaml", "--dry-run", "-o", "json"]).await.expect_success();
    let reply: Value = serde_json::from_str(&output).unwrap();
    let env = json!({"V": "3.10", "N": "NO", "E": "1e-5", "T": "~", "A": "x,y=z"});
    let expected = json!({
        "name": "b", "command": ["ls", "-l"], "env": env, "resources": {"cpu": "4"},
        "gracePeriod": "30s", "maxRetries": 0, "priority": 100, "virtualCluster": "default",
    });
    assert_eq!(reply["job"]["task"]["spec"], expected);

    let sized =
        server.run_yard(&["run", "job.yaml", "--dry-run", "-o", "json", "--cpu", "0.5", "--memory", "1Gi"]).await;
    let reply: Value = serde_json::from_str(&sized.expect_success()).unwrap();
    assert_eq!(reply["job"]["task"]["spec"]["resources"], json!({"cpu": "0.5", "memory": "1Gi"}));

    fs::write(&file, "script: x\nmax_runtime: 1h\n").unwrap();
    let error = server.run_yard(&["run", "job.yaml"]).await.expect_failure();
    assert_contains(error, "job.yaml:2: max_runtime: unknown key; did you mean `max_run_time`?");
    assert_contains(server.run_yard(&["run", "python", "train.py"]).await.expect_failure(), "put -- before a program");
    assert_contains(server.run_yard(&["list", "--address", "127.0.0.1"]).await.expect_failure(), "write HOST:PORT");
    for gpus in ["0.5", "-1"] {
        assert_contains(server.run_yard(&["run", "--gpus", gpus, "--", "ls"]).await.expect_failure(), "whole number");
    }
    assert_eq!(client.list().await, []);
}

#[tokio::test]
async fn the_spec_in_the_docs_is_valid() {
    let (site, _) = Site::started_with(json!({"local": {"gpus": 8}})).await;
    let page = fs::read_to_string("docs/reference/spec.md").unwrap();
    let examples: Vec<_> = page.split("```yaml\n").skip(1).map(|block| block.split_once("```").unwrap().0).collect();
    assert!(!examples.is_empty());

    for example in examples {
        fs::write(site.server.folder.path().join("job.yaml"), example).unwrap();
        let finished = site.server.run_yard(&["run", "job.yaml", "--dry-run"]).await;

        // The example with `secret_env` is valid, but it names a secret that this server does not have.
        if example.contains("secret_env") {
            assert_contains(finished.expect_failure(), "admin has no personal secret");
        } else {
            finished.expect_success();
        }
    }
}

#[tokio::test]
async fn tasks_are_managed_by_prefix_and_several_at_a_time() {
    let (site, client) = Site::started().await;
    let server = &site.server;
    let detach = async |label| {
        server.run_yard(&["run", "-d", "--set", label, "--", "sh", "-c", "seq 3; sleep 300"]).await.expect_success()
    };
    let job_a = detach("labels.team=a").await;
    let job_b = detach("labels.team=b").await;
    let job_a = job_a.strip_suffix('\n').unwrap();
    let job_b = &job_b[..8];
    for id in [job_a, job_b] {
        client.wait_for_log_text(id, "3").await;
    }

    assert_eq!(server.run_yard(&["logs", job_b, "--tail", "2", "--since", "1h"]).await.expect_success(), "2\n3\n");
    let listed = server.run_yard(&["list", "--state", "running", "-l", "team=b"]).await.expect_success();
    assert!(listed.contains(job_b) && !listed.contains(&job_a[..8]), "{listed}");

    server.run_yard(&["pause", job_a, job_b]).await.expect_success();
    client.wait_for_state(job_a, TaskState::Paused).await;
    assert_contains(server.run_yard(&["resume", job_a]).await.expect_success(), "QUEUED");

    let killed = server.run_yard(&["kill", job_a, "ffffffff", job_b]).await;
    assert_eq!((killed.exit_code, killed.stdout.lines().count()), (Some(1), 2));
    assert_contains(killed.stderr, "there is no task ffffffff");
    assert_eq!(server.run_yard(&["wait", job_a, job_b]).await.exit_code, Some(1));

    assert_contains(server.run_yard(&["get", job_a]).await.expect_success(), "Killed by admin.");
    assert_contains(server.run_yard(&["get", job_a, "--definition"]).await.expect_success(), "seq 3");
    let events = server.run_yard(&["events", "-f", job_a, "-o", "json"]).await.expect_success();
    let last_event: Value = serde_json::from_str(events.lines().last().unwrap()).unwrap();
    assert_eq!(last_event["event"]["state"], "TASK_STATE_KILLED");

    server.run_yard(&["delete", job_a, job_b]).await.expect_success();
    assert_eq!(server.run_yard(&["list", "-o", "json"]).await.expect_success(), "{}\n");
}

#[tokio::test]
async fn wait_exits_as_the_first_job_that_failed() {
    let (site, client) = Site::started().await;
    let submissions = ["true", "exit 4", "exit 5"].map(|script| client.submit(script_spec(script)));
    let [succeeds, exits_4, exits_5] = futures::future::join_all(submissions).await.try_into().unwrap();

    assert_eq!(site.server.run_yard(&["wait", &succeeds]).await.exit_code, Some(0));
    assert_eq!(site.server.run_yard(&["wait", &succeeds, &exits_4, &exits_5]).await.exit_code, Some(4));
}

#[tokio::test]
async fn a_reader_that_goes_away_ends_the_command_quietly() {
    let (site, client) = Site::started().await;
    let id = client.submit(script_spec("seq 500000")).await;
    let mut logs = spawn_until_printed(&mut site.server.yard_command(&["logs", "-f", &id]), "1\n").await;

    drop(logs.stdout.take());
    let finished = FinishedCommand::wait_for(logs).await;
    assert_eq!((finished.exit_code, finished.stderr.as_str()), (Some(141), ""));
}

#[tokio::test]
async fn completions_know_the_commands() {
    let home = Server::new(json!({}));
    let mut command = home.unconfigured_yard_command(&["completions", "bash"]);
    assert_contains(FinishedCommand::run(&mut command).await.expect_success(), "--dry-run");
}
