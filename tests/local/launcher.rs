//! Tests the behaviour that is specific to the local launcher, which runs tasks as processes on the server's machine.
//!
//! Each such process has a supervisor: a parent process that outlives the server, and records the output and the exit
//! code.

use marshalyard::proto::{Reason, TaskState};
use nix::{
    sys::signal::{Signal, kill},
    unistd::{Pid, getsid},
};
use serde_json::json;
use tonic::Code;

use crate::{site::Site, support::*};

#[tokio::test]
async fn a_revocation_ends_a_command_whose_caller_reads_nothing() {
    let (site, admin) = Site::started().await;
    let owner = admin.add_member("owner", "USER", "default").await;
    let id = owner.wait_for_state(&owner.submit(script_spec("sleep 300")).await, TaskState::Running).await.id;
    let stalled_client = Client::new(&site.server.address, admin.add_member("ana", "ADMIN", "default").await.token());
    let _unread = stalled_client
        .open_stream("Exec", json!({"taskId": id, "command": ["sh", "-c", "echo $$ >pid; exec yes"]}))
        .await;

    // The command is blocked once its count of written bytes stops growing. The count is `None` once it has exited.
    let pid_file = site.server.data_dir().join("work").join(&id).join("pid");
    let mut last_count = None;
    let bytes_written = || {
        let pid = std::fs::read_to_string(&pid_file).ok()?;
        let counts = std::fs::read_to_string(format!("/proc/{}/io", pid.trim())).ok()?;
        counts.lines().nth(1)?.strip_prefix("wchar: ")?.parse::<u64>().ok()
    };
    wait_until("the command's output to back up", async || {
        let previous_count = std::mem::replace(&mut last_count, bytes_written());
        previous_count == last_count && last_count > Some(2_000_000)
    })
    .await;

    admin.revoke("ana", "default").await;
    wait_until("the command to exit", async || bytes_written().is_none()).await;
}

#[tokio::test]
async fn what_a_command_leaves_running_ends_with_the_job_and_a_command_with_its_caller() {
    let (site, client) = Site::started().await;
    let id = client.wait_for_state(&client.submit(script_spec("sleep 300")).await, TaskState::Running).await.id;
    let is_gone = |pid: &str| std::fs::read(format!("/proc/{}/cmdline", pid.trim())).unwrap_or_default().is_empty();
    let background_pid = site.server.run_yard(&["exec", &id, "sh", "-c", "sleep 300 & echo $!"]).await.expect_success();

    let mut caller = site.server.yard_command(&["exec", &id, "sh", "-c", "echo $$; exec sleep 300"]).spawn().unwrap();
    let mut lines = tokio::io::AsyncBufReadExt::lines(tokio::io::BufReader::new(caller.stdout.take().unwrap()));
    let command_pid = with_timeout("the command's pid", lines.next_line()).await.unwrap().unwrap();

    caller.kill().await.unwrap();
    wait_until("the command to exit", async || is_gone(&command_pid)).await;
    assert!(!is_gone(&background_pid));

    client.kill(&id).await;
    wait_until("the background process to exit", async || is_gone(&background_pid)).await;
}

#[tokio::test]
async fn a_job_gets_none_of_the_servers_secrets() {
    let mut site = Site::new().await;
    site.server.env = vec![("AWS_SECRET_ACCESS_KEY", "hunter2".into()), ("YARD_TOKEN", "hunter2".into())];
    let client = site.server.start().await;

    let env = client.run_and_get_log(json!({"command": ["env"]})).await;
    assert!(env.contains("PATH=") && !env.contains("hunter2") && !env.contains(&site.server.token()), "{env}");
}

#[tokio::test]
async fn gpus_are_handed_out_once_and_in_order_of_arrival_also_across_a_restart() {
    let (mut site, client) =
        Site::started_with(json!({"local": {"gpus": 3}, "scheduler": {"reserve_after": "0"}})).await;
    let job = |gpus: i32| {
        json!({
            "script": "echo \"[$CUDA_VISIBLE_DEVICES]\"; sleep 300",
            "resources": {"gpus": gpus},
            "env": {"CUDA_VISIBLE_DEVICES": "7"},
        })
    };
    let no_gpus = client.submit(job(0)).await;
    let two_gpus = client.submit(job(2)).await;
    client.wait_for_log_text(&no_gpus, "[]").await;
    client.wait_for_log_text(&two_gpus, "[0,1]").await;
    site.server.crash().await;

    let client = site.server.start().await;
    let one_gpu = client.submit(job(1)).await;
    let big = client.submit(job(3)).await;
    let small = client.submit(job(1)).await;
    client.wait_for_log_text(&one_gpu, "[2]").await;

    // The small job may not pass the big job, which waits until all three GPUs are free.
    for id in [&two_gpus, &one_gpu] {
        assert_eq!([client.get(&big).await.state(), client.get(&small).await.state()], [TaskState::Queued; 2]);
        client.kill(id).await;
        client.wait_for_state(id, TaskState::Killed).await;
    }
    client.wait_for_log_text(&big, "[0,1,2]").await;
    assert_eq!(client.kill(&small).await.state(), TaskState::Killed);

    let status = client.try_submit(job(4), "").await.unwrap_err();
    assert_eq!(status.code(), Code::FailedPrecondition);
    assert_contains(status.message(), "it needs 4 GPUs, and this machine has 3 GPUs");
}

#[tokio::test]
async fn ignored_fields_cause_one_warning_and_the_working_folder_lasts_across_attempts() {
    let (_site, client) = Site::started().await;
    let job = json!({
        "script": "cat note || { echo kept >note; false; }",
        "image": "a/b",
        "node_selector": {"a": "b"},
        "max_retries": 1,
    });
    let id = client.submit(job).await;

    assert_eq!(client.wait_for_state(&id, TaskState::Succeeded).await.attempts.len(), 2);
    assert_eq!(
        client.warnings(&id).await,
        ["The local launcher runs a plain process, and ignores: image, node_selector."]
    );
}

/// Returns whether the process group has a live process.
///
/// Zombies do not count, because a container may have no process that reaps them.
fn is_alive(group: Pid) -> bool {
    let stats = std::fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|entry| std::fs::read_to_string(entry.path().join("stat")).ok());
    stats.into_iter().any(|stat| {
        // The fields after the program's name are the state, the parent and the process group.
        let fields: Vec<_> = stat.rsplit(')').next().unwrap().split_whitespace().collect();
        fields[0] != "Z" && fields[2] == group.to_string()
    })
}

#[tokio::test]
async fn a_job_whose_supervisor_is_stuck_is_ended_by_force() {
    let (site, client) = Site::started_with(json!({"tasks": {"stop_deadline": "100ms"}})).await;
    let id = client.submit(json!({"command": ["sleep", "300"], "grace_period": "0"})).await;
    client.wait_for_state(&id, TaskState::Running).await;
    let group = site.replica_process_group();
    let supervisor = getsid(Some(site.replica_process_group())).unwrap();

    kill(supervisor, Signal::SIGSTOP).unwrap();
    client.kill(&id).await;
    client.wait_for_state(&id, TaskState::Killed).await;
    wait_until("the job to die", async || !is_alive(group)).await;

    kill(supervisor, Signal::SIGCONT).unwrap();
    wait_until("the supervisor to exit", async || !is_alive(supervisor)).await;
}

#[tokio::test]
async fn no_process_outlives_its_job_even_if_the_supervisor_is_killed() {
    let (site, client) = Site::started_with(json!({"tasks": {"max_faults": 0}})).await;
    for (supervisor_dies, final_state) in [(false, TaskState::Succeeded), (true, TaskState::Failed)] {
        // The job leaves one process in its own process group, and one in a new session.
        let script = format!("sleep 300 & setsid sh -c 'echo $$; exec sleep 300' & {WAIT_FOR_GATE}");
        let id = client.submit(script_spec(&script)).await;
        client.wait_for_log_text(&id, "\n").await;
        let groups = [site.replica_process_group(), Pid::from_raw(client.log(&id).await.trim().parse().unwrap())];
        let task = client.get(&id).await;

        if supervisor_dies {
            site.destroy(&task).await
        } else {
            site.open_gate(&task).await
        }

        client.wait_for_state(&id, final_state).await;
        wait_until("both groups to be empty", async || groups.iter().all(|group| !is_alive(*group))).await;
    }
}

#[tokio::test]
async fn a_folder_or_program_that_is_missing_is_named_with_a_hint() {
    let (_site, client) = Site::started().await;
    let id = client.submit(json!({"script": "true", "working_dir": "/no/such"})).await;
    let task = client.wait_for_state(&id, TaskState::Failed).await;
    assert_eq!(task.reason(), Reason::CommandNotStarted);
    assert_contains(task.message, "could not enter /no/such");

    for (program, hint) in [("./train.sh", "set `working_dir`"), ("echo hi", "use `script`")] {
        let id = client.submit(json!({"command": [program]})).await;
        assert_contains(client.wait_for_state(&id, TaskState::Failed).await.message, hint);
    }
}

#[tokio::test]
async fn a_signal_of_any_number_is_an_exit_code() {
    let (_site, client) = Site::started().await;
    for signal in [11, 34] {
        let id = client.submit(script_spec(&format!("ulimit -c 0; kill -{signal} $$"))).await;
        assert_eq!(client.wait_for_state(&id, TaskState::Failed).await.exit_code, Some(128 + signal));
    }
}
