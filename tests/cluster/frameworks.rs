//! These tests run MPI, Ray and the other frameworks' examples across two nodes, and programs behind an image's own
//! entrypoint.

use std::{fs, os::unix::fs::PermissionsExt};

use marshalyard::proto::{Reason, Task, TaskState};
use serde_json::json;
use tokio::process::Command;

use crate::{
    examples::{assert_has_trained, submit_example},
    site::{Site, named_image, test_cluster_command},
    start_failures::INSTALL_BUSYBOX,
    support::*,
    workers::WorkerNodes,
};

/// Runs an example with one replica on each of the two `workers`, and returns the job once it has succeeded.
async fn run_across_nodes(site: &Site, user: &Client, workers: &WorkerNodes, example: &str, image: &str) -> Task {
    let cpu = format!("resources.cpu={}", workers.whole_node()["cpu"].as_str().unwrap());
    let id = submit_example(site, user, &format!("{example}/job.yaml"), image, &["--set", &cpu]).await;
    let task = user.wait_for_task(&id, "ended", |task| task.state().has_ended()).await;
    assert_eq!(task.state(), TaskState::Succeeded, "{example}: {}\n{}", task.message, user.log(&id).await);

    let mut nodes = Vec::from_iter(task.attempts[0].replicas.iter().map(|replica| replica.node.clone()));
    nodes.sort();
    let mut expected = workers.names();
    expected.sort();
    assert_eq!(nodes, expected);
    task
}

#[tokio::test]
async fn mpi_reduces_across_two_nodes_for_a_user_whom_the_image_does_not_know() {
    let (site, admin, ana) = Site::new().await.start_with_user_ana().await;
    let workers = WorkerNodes::boot(&site, &admin, 2, &["mpi"]).await;
    let task = run_across_nodes(&site, &ana, &workers, "mpi", "mpi").await;
    assert_contains(ana.log(&task.id).await, "pi is 3.141593, from 4 processes on 2 hosts\n");
}

#[tokio::test]
async fn an_mpi_worker_runs_nothing_without_the_token_and_a_failed_rank_fails_the_job() {
    let (_site, client) = Site::started().await;
    // On a busy machine, mpirun prints harmless warnings about its own races. The daemon's threads are counted because
    // mpirun can hang if the daemon has its pool of 16 threads for starting processes.
    let script = r#"exec 2>/dev/null
        worker=${YARD_PEERS#*,}
        mpirun hostname | sort
        mpirun sh -c 'test $(ls /proc/$PPID/task | wc -l) -lt 10'
        printf 'guess\ntouch /tmp/intruded\n' | nc "${worker%:*}" "${worker#*:}"
        mpirun sh -c 'test ! -e /tmp/intruded && echo "safe as $YARD_RANK"' | sort
        mpirun sh -c 'exit $((YARD_RANK * 7))'"#;
    let id = client.submit(json!({"script": script, "image": named_image("mpi"), "mpi": {"nodes": 2}})).await;
    let task = client.wait_for_state(&id, TaskState::Failed).await;
    assert_eq!(client.log(&id).await, "worker-0\nworker-1\nsafe as 0\nsafe as 1\n");
    assert_eq!(task.exit_code, Some(7));
}

#[tokio::test]
async fn an_image_without_the_framework_is_named() {
    let (_site, client) = Site::started().await;
    for (framework, advice) in [("mpi", "has no mpirun; name an image that has Open MPI"), ("ray", "has no ray")] {
        let id = client.submit(json!({"command": ["true"], framework: {}})).await;
        assert_contains(client.wait_for_state(&id, TaskState::Failed).await.message, advice);
    }
}

#[tokio::test]
#[ignore = "builds an image of 2 GB, and loads it into two nodes"]
async fn every_framework_example_trains_across_two_nodes() {
    assert!(test_cluster_command(&["image", "frameworks"]).status().await.unwrap().success());
    let (site, admin, ana) = Site::new().await.start_with_user_ana().await;
    let workers = WorkerNodes::boot(&site, &admin, 2, &["frameworks"]).await;

    for (example, reporting_replicas) in [("ray", 1), ("deepspeed", 2), ("accelerate", 2), ("lightning", 2), ("jax", 2)]
    {
        let task = run_across_nodes(&site, &ana, &workers, example, "frameworks").await;
        assert_has_trained(&ana, &task.id, 60, reporting_replicas).await;
        assert_contains(ana.log(&task.id).await, "the slope is 3.0, from 2 ");
    }
}

#[tokio::test]
async fn args_run_behind_the_images_entrypoint_and_an_entrypoint_that_skips_them_is_no_success() {
    let (site, client) = Site::started().await;
    let root = site.server.folder.path().join("image");
    fs::create_dir_all(root.join("bin")).unwrap();
    FinishedCommand::run(Command::new("sh").args(["-ec", INSTALL_BUSYBOX]).current_dir(&root)).await.expect_success();
    let entrypoint = "#!/bin/sh\nexport PREPARED=yes\neval \"$BEFORE\"\nexec \"$@\"\n";
    fs::write(root.join("entrypoint"), entrypoint).unwrap();
    fs::set_permissions(root.join("entrypoint"), fs::Permissions::from_mode(0o755)).unwrap();
    let image = format!("test/{}:1", site.namespace());
    FinishedCommand::run(&mut test_cluster_command(&["load", &image, root.to_str().unwrap()])).await.expect_success();

    let program = ["sh", "-c", "echo \"prepared: $PREPARED, $1\"; exit ${CODE:-0}", "sh", "$(HOME) $$"];
    assert_eq!(client.run_and_get_log(json!({"image": image, "args": program})).await, "prepared: yes, $(HOME) $$\n");
    assert_eq!(client.run_and_get_log(json!({"image": image, "command": program})).await, "prepared: , $(HOME) $$\n");

    for (env, reason, message) in [
        (json!({"CODE": "3"}), Reason::NonzeroExit, "exited with code 3"),
        (json!({"BEFORE": "exit 0"}), Reason::CommandNotStarted, "exited with code 0 without running `args`"),
        (json!({"BEFORE": "sleep 3; echo no driver; exit 1"}), Reason::CommandNotStarted, "printed: no driver"),
    ] {
        let id = client.submit(json!({"image": image, "args": program, "env": env})).await;
        let task = client.wait_for_state(&id, TaskState::Failed).await;
        assert!(task.reason() == reason && task.message.contains(message), "{task:?}");
    }
}
