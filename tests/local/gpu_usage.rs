//! Tests the measuring of GPUs and `gpu_idle_timeout` with the local launcher, against a stand-in for NVML.

use std::fs;

use marshalyard::proto::{Reason, Task, TaskState};
use serde_json::json;
use tokio::process::Command;

use crate::support::*;

/// Starts a server that has two GPUs, and measures them five times a second.
async fn start_with_fake_nvml() -> (Server, Client) {
    let mut server = Server::new(json!({"local": {"gpus": 2}, "tasks": {"usage_interval": "200ms"}}));
    let folder = server.folder.path().to_str().unwrap().to_owned();
    let mut compile = Command::new("rustc");
    compile.args(["--edition=2024", "--crate-type=cdylib", "tests/local/fake_nvml.rs", "-o"]);
    FinishedCommand::run(compile.arg(format!("{folder}/libnvidia-ml.so.1"))).await.expect_success();
    server.env = vec![("LD_LIBRARY_PATH", folder.clone()), ("FAKE_NVML_DIR", folder)];
    let admin = server.start().await;
    (server, admin)
}

fn set_utilization(server: &Server, gpu: u8, percent: u8) {
    let new_file = server.folder.path().join("new");
    fs::write(&new_file, percent.to_string()).unwrap();
    fs::rename(new_file, server.folder.path().join(gpu.to_string())).unwrap();
}

async fn start_job(client: &Client, gpus: u8) -> String {
    let id = client.submit(json!({"script": "sleep 300", "resources": {"gpus": gpus}})).await;
    client.wait_for_state(&id, TaskState::Running).await.id
}

#[tokio::test]
async fn the_use_of_gpus_shows_in_get_explain_top_and_usage() {
    let (server, admin) = start_with_fake_nvml().await;
    set_utilization(&server, 0, 100);
    set_utilization(&server, 1, 0);
    let id = start_job(&admin, 2).await;
    admin.wait_for_task(&id, "measured", |task| task.measured_usage().is_some()).await;

    for (command, expected) in [
        (&["get", &id][..], "main-0 50% 6.0Gi"),
        (&["explain", &id], "Its GPUs are 50% busy."),
        (&["top", "nodes"], "localhost ready 2 2 50% 6.0Gi"),
        (&["top", "users"], "admin default 2 0 50% 6.0Gi"),
        (&["usage"], " 50.00"),
    ] {
        let shows_usage = async || {
            let output = server.run_yard(command).await.expect_success();
            Vec::from_iter(output.split_whitespace()).join(" ").contains(expected)
        };
        wait_until(&format!("{expected:?} in {command:?}"), shows_usage).await;
    }
}

#[tokio::test]
async fn a_job_with_idle_gpus_is_warned_and_paused_only_for_a_waiting_job_and_never_without_data() {
    let (server, admin) = start_with_fake_nvml().await;
    admin.update_vc(json!({"name": "default", "gpuIdleTimeout": "2s"}), "").await;
    let is_warned = |task: &Task| task.gpu_idle_time.is_some();
    let unmeasured = start_job(&admin, 1).await;
    let idle = start_job(&admin, 1).await;

    set_utilization(&server, 1, 0);
    admin.wait_for_task(&idle, "warned", is_warned).await;
    assert_contains(&admin.warnings(&idle).await[0], "the task will be paused as soon as another task needs them");
    set_utilization(&server, 1, 1);
    admin.wait_for_task(&idle, "in use again", |task| !is_warned(task)).await;

    // A job that needs both GPUs could not start on the idle one. The time that the job has been idle is the clock.
    let too_large = admin.submit(json!({"script": "true", "resources": {"gpus": 2}})).await;
    set_utilization(&server, 1, 0);
    let explain = async || server.run_yard(&["explain", &idle]).await.expect_success();
    let has_been_idle_for_long =
        async || regex_lite::Regex::new(r"idle for ([4-9]|\d\d)s").unwrap().is_match(&explain().await);
    wait_until("twice the timeout", has_been_idle_for_long).await;
    admin.kill(&too_large).await;

    start_job(&admin, 1).await;
    let paused = admin.get(&idle).await;
    assert_eq!((paused.state(), paused.reason()), (TaskState::Paused, Reason::GpusIdle));
    assert_eq!((admin.get(&unmeasured).await.state(), admin.warnings(&unmeasured).await), (TaskState::Running, vec![]));
}
