//! The `yard` client, as a user runs it.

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
async fn printing(command: &mut Command, text: &str) -> Child {
    let (mut child, mut printed) = (command.spawn().unwrap(), vec![0; text.len()]);
    with_timeout("output", child.stdout.as_mut().unwrap().read_exact(&mut printed)).await.unwrap();
    assert_eq!(printed, text.as_bytes());
    child
}

async fn interrupt(child: Child) -> FinishedCommand {
    kill(Pid::from_raw(child.id().unwrap() as i32), Signal::SIGINT).unwrap();
    FinishedCommand::wait_for(child).await
}

#[tokio::test]
async fn the_example_runs_with_no_server_and_leaves_nothing_behind() {
    let (home, scratch) = (Server::new(json!({})), tempfile::tempdir().unwrap());
    let example = fs::canonicalize("examples/hello.yaml").unwrap();
    let ran = FinishedCommand::run(
        home.unconfigured_yard_command(&["run", "--local", example.to_str().unwrap()]).env("TMPDIR", scratch.path()),
    )
    .await;
    assert_contains(&ran.stderr, "SUCCEEDED");
    assert_eq!(
        ran.expect_success(),
        "Hello from attempt 1 of a Marshalyard job.\nstep 1 of 3\nstep 2 of 3\nstep 3 of 3\n"
    );
    assert_eq!([home.folder.path(), scratch.path()].map(|folder| fs::read_dir(folder).unwrap().count()), [0, 0]);
}

#[tokio::test]
async fn a_local_run_works_in_this_folder_and_ctrl_c_stops_it() {
    let home = Server::new(json!({}));
    let script = "trap 'echo saved | tee result; exit' TERM; echo gpu $CUDA_VISIBLE_DEVICES; sleep 300 & wait";
    let ran = interrupt(
        printing(
            &mut home.unconfigured_yard_command(&["run", "--local", "--gpus", "1", "--", "sh", "-c", script]),
            "gpu 0\n",
        )
        .await,
    )
    .await;
    assert_eq!((ran.exit_code, ran.stdout.as_str()), (Some(130), "saved\n"));
    assert_eq!(fs::read_to_string(home.folder.path().join("result")).unwrap(), "saved\n");
}

#[tokio::test]
async fn a_local_run_that_is_left_at_once_still_stops_its_job() {
    let home = Server::new(json!({}));
    let script = "trap 'touch stopped; exit' TERM; echo up; sleep 300 & wait";
    let run =
        printing(&mut home.unconfigured_yard_command(&["run", "--local", "--", "sh", "-c", script]), "up\n").await;
    kill(Pid::from_raw(run.id().unwrap() as i32), Signal::SIGTERM).unwrap();
    assert_eq!(interrupt(run).await.exit_code, Some(130));
    wait_until("the job to stop", async || home.folder.path().join("stopped").exists()).await;
}

#[tokio::test]
async fn a_client_finds_the_server_on_its_machine_but_sends_that_token_nowhere_else() {
    let mut server = Server::new(json!({}));
    server.start_with_command(server.unconfigured_yard_command(&["serve", "--listen", "127.0.0.1:0"])).await;
    let ran =
        FinishedCommand::run(&mut server.unconfigured_yard_command(&["run", "--", "sh", "-c", "echo out; exit 3"]))
            .await;
    assert_eq!((ran.exit_code, ran.stdout.as_str()), (Some(3), "out\n"));
    assert!(ran.stderr.ends_with("exited with code 3. See its log.\n") && !ran.stderr.contains('\x1b'), "{ran:?}");

    let (other, _) = Site::started().await;
    let error =
        FinishedCommand::run(&mut server.unconfigured_yard_command(&["list", "--address", &other.server.address]))
            .await
            .expect_failure();
    assert_contains(error, "send the header `authorization: Bearer TOKEN`. Use `yard login`, or set YARD_TOKEN");
    server.crash().await;
    for command in [&["list"][..], &["events", "-f"], &["run", "--", "true"]] {
        assert_contains(
            FinishedCommand::run(&mut server.unconfigured_yard_command(command)).await.expect_failure(),
            "Start one with `yard serve`",
        );
    }
}

#[tokio::test]
async fn ctrl_c_detaches_and_says_how_to_come_back_or_kill() {
    let (site, client) = Site::started().await;
    let ran = interrupt(
        printing(&mut site.server.yard_command(&["run", "--", "sh", "-c", "echo up; sleep 300"]), "up\n").await,
    )
    .await;
    let task = client.list().await.remove(0);
    assert_eq!((ran.exit_code, task.state()), (Some(130), TaskState::Running));
    for hint in ["yard logs -f", "yard kill"] {
        assert_contains(&ran.stderr, &format!("{hint} {}", &task.id[..8]));
    }
}

#[tokio::test]
async fn s4_a_run_rides_out_a_server_restart_and_repeats_nothing() {
    let (mut site, client) = Site::started().await;
    let script = format!("echo before; {WAIT_FOR_GATE}; echo after; exit 5");
    let run = printing(&mut site.server.yard_command(&["run", "--", "sh", "-c", &script]), "before\n").await;
    let task = client.list().await.remove(0);
    site.server.crash().await;
    site.open_gate(&task).await;
    site.server.start().await;
    let ran = FinishedCommand::wait_for(run).await;
    assert_eq!((ran.exit_code, ran.stdout.as_str()), (Some(5), "after\n"));
    for once in ["QUEUED", "RUNNING", "FAILED", "Connected again"] {
        assert_eq!(ran.stderr.matches(once).count(), 1, "{once} in {ran:?}");
    }
}

#[tokio::test]
async fn flags_override_the_file_and_a_dry_run_prints_a_file_that_means_the_same() {
    let (site, client) = Site::started().await;
    let (server, file) = (&site.server, site.server.folder.path().join("job.yaml"));
    fs::write(&file, "\u{feff}name: a\r\nscript: x\r\nenv: {V: 3.10, N: NO, E: 1e-5, T: ~}\r\nresources: {cpu: 4}\r\n")
        .unwrap();
    let printed = server
        .run_yard(&["run", "job.yaml", "--dry-run", "--name", "b", "--set", "env.A=x,y=z", "--", "ls", "-l"])
        .await
        .expect_success();
    fs::write(&file, printed).unwrap();
    let reply: Value =
        serde_json::from_str(&server.run_yard(&["run", "job.yaml", "--dry-run", "-o", "json"]).await.expect_success())
            .unwrap();
    let env = json!({"V": "3.10", "N": "NO", "E": "1e-5", "T": "~", "A": "x,y=z"});
    let expected = json!({"name": "b", "command": ["ls", "-l"], "env": env, "resources": {"cpu": "4"}, "gracePeriod": "30s", "maxRetries": 0, "priority": 100, "virtualCluster": "default"});
    assert_eq!(reply["job"]["task"]["spec"], expected);
    let sized =
        server.run_yard(&["run", "job.yaml", "--dry-run", "-o", "json", "--cpu", "0.5", "--memory", "1Gi"]).await;
    let reply: Value = serde_json::from_str(&sized.expect_success()).unwrap();
    assert_eq!(reply["job"]["task"]["spec"]["resources"], json!({"cpu": "0.5", "memory": "1Gi"}));

    fs::write(&file, "script: x\nmax_runtime: 1h\n").unwrap();
    assert_contains(
        server.run_yard(&["run", "job.yaml"]).await.expect_failure(),
        "job.yaml:2: max_runtime: unknown key; did you mean `max_run_time`?",
    );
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
        let ran = site.server.run_yard(&["run", "job.yaml", "--dry-run"]).await;
        // Only what the server lacks can be wrong with that one.
        if example.contains("secret_env") {
            assert_contains(ran.expect_failure(), "admin has no personal secret");
        } else {
            ran.expect_success();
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
    let (a, b) = (detach("labels.team=a").await, detach("labels.team=b").await);
    let (a, b) = (a.strip_suffix('\n').unwrap(), &b[..8]);
    for id in [a, b] {
        client.wait_for_log_text(id, "3").await;
    }
    assert_eq!(server.run_yard(&["logs", b, "--tail", "2", "--since", "1h"]).await.expect_success(), "2\n3\n");
    let listed = server.run_yard(&["list", "--state", "running", "-l", "team=b"]).await.expect_success();
    assert!(listed.contains(b) && !listed.contains(&a[..8]), "{listed}");

    server.run_yard(&["pause", a, b]).await.expect_success();
    client.wait_for_state(a, TaskState::Paused).await;
    assert_contains(server.run_yard(&["resume", a]).await.expect_success(), "QUEUED");
    let killed = server.run_yard(&["kill", a, "ffffffff", b]).await;
    assert_eq!((killed.exit_code, killed.stdout.lines().count()), (Some(1), 2));
    assert_contains(killed.stderr, "there is no task ffffffff");
    assert_eq!(server.run_yard(&["wait", a, b]).await.exit_code, Some(1));

    assert_contains(server.run_yard(&["get", a]).await.expect_success(), "Killed by admin.");
    assert_contains(server.run_yard(&["get", a, "--definition"]).await.expect_success(), "seq 3");
    let events = server.run_yard(&["events", "-f", a, "-o", "json"]).await.expect_success();
    assert_eq!(
        serde_json::from_str::<Value>(events.lines().last().unwrap()).unwrap()["event"]["state"],
        "TASK_STATE_KILLED"
    );
    server.run_yard(&["delete", a, b]).await.expect_success();
    assert_eq!(server.run_yard(&["list", "-o", "json"]).await.expect_success(), "{}\n");
}

#[tokio::test]
async fn wait_exits_as_the_first_job_that_failed() {
    let (site, client) = Site::started().await;
    let [ok, four, five] =
        futures::future::join_all(["true", "exit 4", "exit 5"].map(|text| client.submit(script_spec(text))))
            .await
            .try_into()
            .unwrap();
    assert_eq!(site.server.run_yard(&["wait", &ok]).await.exit_code, Some(0));
    assert_eq!(site.server.run_yard(&["wait", &ok, &four, &five]).await.exit_code, Some(4));
}

#[tokio::test]
async fn a_reader_that_goes_away_ends_the_command_quietly() {
    let (site, client) = Site::started().await;
    let id = client.submit(script_spec("seq 500000")).await;
    let mut logs = printing(&mut site.server.yard_command(&["logs", "-f", &id]), "1\n").await;
    drop(logs.stdout.take());
    let ran = FinishedCommand::wait_for(logs).await;
    assert_eq!((ran.exit_code, ran.stderr.as_str()), (Some(141), ""));
}

#[tokio::test]
async fn completions_know_the_commands() {
    assert_contains(
        FinishedCommand::run(&mut Server::new(json!({})).unconfigured_yard_command(&["completions", "bash"]))
            .await
            .expect_success(),
        "--dry-run",
    );
}
