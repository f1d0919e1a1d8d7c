//! These tests check that when a server dies at any point, the next server finishes the same work exactly once.

use marshalyard::{
    domain::lifecycle::TaskChange,
    launcher::{Launcher, ObserveOptions, ReplicaHandle, admission_change},
    plan::ReplicaPlan,
    proto::{Reason, ReplicaState, StreamLogsRequest, Task, TaskState},
    store::Store,
};
use nix::sys::signal::Signal;

use crate::{site::Site, support::*};

/// Puts a task in the state that a server leaves behind if it dies while launching the task. Admits the task with
/// `replicas` replicas, and starts the first `started` of them without recording that they started. Returns the handles
/// of all replicas.
pub async fn half_launch(
    store: &Store,
    launcher: &dyn Launcher,
    task: &Task,
    replicas: i32,
    started: usize,
) -> Vec<ReplicaHandle> {
    let mut plan = plan_next_attempt(store, task).await;
    plan.replicas = (0..replicas).map(|index| ReplicaPlan { index, ..plan.replicas[0].clone() }).collect();
    store.system().apply_change(task_id_of(task), admission_change(launcher, &plan)).await.unwrap();

    let attempt = store.system().admitted_attempt(plan.attempt).await.unwrap().unwrap();
    let handles = ReplicaHandle::all_in_attempt(task_id_of(task), &attempt);
    for (handle, replica) in handles.iter().zip(&attempt.replicas).take(started) {
        launcher.start_replica(handle, &replica.definition, &Default::default()).await.unwrap();
    }
    handles
}

#[tokio::test]
async fn a_job_outlives_a_crash_and_a_shutdown_and_finishes_once_with_its_whole_log() {
    let (mut site, mut client) = Site::started().await;
    let id = client
        .submit(script_spec(&format!("seq 1 3000; {WAIT_FOR_GATE}; seq 3001 6000; {WAIT_FOR_GATE}; seq 6001 6100")))
        .await;

    for (logged, signal) in [("\n3000\n", Signal::SIGKILL), ("\n6000\n", Signal::SIGTERM)] {
        client.wait_for_log_text(&id, logged).await;
        let task = client.get(&id).await;
        site.server.stop(signal).await;
        site.open_gate(&task).await;
        client = site.server.start().await;
    }

    let task = client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!((task.attempts.len(), task.faults), (1, 0));
    assert!(client.log(&id).await == (1..=6100).map(|line| format!("{line}\n")).collect::<String>());
    assert_eq!(site.replicas().await, Vec::<String>::new());
}

#[tokio::test]
async fn a_job_that_ends_while_the_server_is_down_keeps_its_outcome() {
    let (mut site, client) = Site::started().await;
    let id = client.submit(script_spec(&format!("{WAIT_FOR_GATE}; echo last words; exit 7"))).await;
    let task = client.wait_for_state(&id, TaskState::Running).await;

    site.server.crash().await;
    site.open_gate(&task).await;

    // With no server running, ask the launcher directly whether the replica has exited.
    let launcher = site.launcher(&site.store().await).await;
    let replica = ReplicaHandle::all_in_attempt(task_id_of(&task), &task.attempts[0]).remove(0);
    let state = async || launcher.observe_replica(&replica, ObserveOptions::default()).await.unwrap().unwrap().state;
    wait_until("the replica to exit", async || state().await == ReplicaState::Exited).await;
    drop(launcher);

    let client = site.server.start().await;
    let task = client.wait_for_state(&id, TaskState::Failed).await;
    assert_eq!((task.reason(), task.exit_code, task.attempts.len()), (Reason::NonzeroExit, Some(7), 1));
    assert_eq!(client.log(&id).await, "last words\n");
}

#[tokio::test]
async fn a_launch_that_was_cut_short_is_finished_with_one_of_each_replica() {
    let mut site = Site::new().await;
    let store = site.store().await;
    let launcher = site.launcher(&store).await;
    let job = script_spec("echo once; sleep 300");

    // One task is only stored. Three more are admitted, with none, one and all four of their replicas started.
    let mut tasks = vec![(store_task(&store, "admin", job.clone()).await, 1)];
    for started in [0, 1, 4] {
        let task = store_task(&store, "admin", job.clone()).await;
        half_launch(&store, &*launcher, &task, 4, started).await;
        tasks.push((task, 4));
    }
    drop(launcher);
    let before = site.replicas().await;
    assert_eq!(before.len(), 5);

    let client = site.server.start().await;

    for (task, replicas) in &tasks {
        client.wait_for_ready_attempt(&task.id, 1).await;
        client.wait_for_log_text(&task.id, &"once\n".repeat(*replicas)).await;
    }

    let after = site.replicas().await;
    assert!(after.len() == 13 && before.iter().all(|replica| after.contains(replica)), "{before:?} became {after:?}");

    for (task, replicas) in &tasks {
        client.kill(&task.id).await;
        client.wait_for_state(&task.id, TaskState::Killed).await;
        for index in 0..*replicas {
            let request =
                StreamLogsRequest { task_id: task.id.clone(), replica: format!("main-{index}"), ..Default::default() };
            assert_eq!(client.log_bytes(request).await, b"once\n");
        }
    }
}

#[tokio::test]
async fn an_ended_attempts_replica_is_garbage_collected_and_another_installations_is_not() {
    let mut site = Site::new().await;
    let other_site = Site::new().await;
    let own_store = site.store().await;
    let other_store = other_site.store().await;
    let mut names = Vec::new();

    // Each store is a separate installation of Marshalyard. Each leaves a replica behind in the same namespace or
    // folder, and records the attempt as ended.
    for store in [&own_store, &other_store] {
        let task = store_task(store, "admin", script_spec("sleep 300")).await;
        let replica = half_launch(store, &*site.launcher(store).await, &task, 1, 1).await.remove(0);
        for change in
            [TaskChange::Kill { by: "admin".into() }, TaskChange::ReleaseAttempt { attempt: 1, checkpoint_time: None }]
        {
            store.system().apply_change(task_id_of(&task), change).await.unwrap();
        }
        names.push(replica.object_name());
    }

    let client = site.server.start().await;
    wait_until("garbage collection", async || !site.replicas().await.concat().contains(&names[0])).await;
    assert_eq!(client.run_and_get_log(script_spec("echo a whole job later")).await, "a whole job later\n");
    let remaining = site.replicas().await;
    assert!(remaining.len() == 1 && remaining[0].contains(&names[1]), "{remaining:?}");
}

#[tokio::test]
async fn a_damaged_task_fails_alone_and_what_it_launched_is_removed() {
    let (mut site, client) = Site::started().await;
    let damaged = client.submit(script_spec("sleep 300")).await;
    let intact = client.submit(script_spec(WAIT_FOR_GATE)).await;
    client.wait_for_state(&damaged, TaskState::Running).await;
    let running = client.wait_for_state(&intact, TaskState::Running).await;
    site.server.crash().await;
    super::store::corrupt_task_column(&site, &damaged, "status").await;

    let client = site.server.start().await;
    site.open_gate(&running).await;
    client.wait_for_state(&intact, TaskState::Succeeded).await;
    assert_eq!(client.wait_for_state(&damaged, TaskState::Failed).await.reason(), Reason::Unreadable);
    wait_until("garbage collection", async || site.replicas().await.is_empty()).await;

    site.server.run_yard(&["delete", &damaged]).await.expect_success();
    assert_eq!(client.list().await.len(), 1);
}
