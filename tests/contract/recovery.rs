//! A server that dies at any point is followed by one that finishes the same work, once.

use marshalyard::{
    domain::lifecycle::Change,
    launcher::{Handle, Launcher, Look, admission},
    plan::ReplicaPlan,
    proto::{Reason, ReplicaState, StreamLogsRequest, Task, TaskState},
    store::Store,
};
use nix::sys::signal::Signal;

use crate::{site::Site, support::*};

/// Admits a task with several replicas, and starts the first `started` of them without recording that.
pub async fn half_launch(
    store: &Store,
    launcher: &dyn Launcher,
    task: &Task,
    replicas: i32,
    started: usize,
) -> Vec<Handle> {
    let mut plan = next_plan(store, task).await;
    plan.replicas = (0..replicas).map(|index| ReplicaPlan { index, ..plan.replicas[0].clone() }).collect();
    store.system().apply(id_of(task), admission(launcher, &plan)).await.unwrap();
    let intent = store.system().intent(plan.attempt).await.unwrap().unwrap();
    let handles = Handle::all(id_of(task), &intent);
    for (handle, replica) in handles.iter().zip(&intent.replicas).take(started) {
        launcher.start(handle, &replica.definition, &Default::default()).await.unwrap();
    }
    handles
}

#[tokio::test]
async fn a_job_outlives_a_crash_and_a_shutdown_and_finishes_once_with_its_whole_log() {
    let (mut site, client) = Site::started().await;
    let id = client.submit(script(&format!("seq 1 3000; {GATE}; seq 3001 6000; {GATE}; seq 6001 6100"))).await;
    let mut client = client;
    for (logged, signal) in [("\n3000\n", Signal::SIGKILL), ("\n6000\n", Signal::SIGTERM)] {
        client.has_logged(&id, logged).await;
        let task = client.get(&id).await;
        site.server.stop(signal).await;
        site.open_gate(&task).await;
        client = site.server.start().await;
    }
    let task = client.reaches(&id, TaskState::Succeeded).await;
    assert_eq!((task.attempts.len(), task.faults), (1, 0));
    assert!(client.log(&id).await == (1..=6100).map(|line| format!("{line}\n")).collect::<String>());
    assert_eq!(site.replicas().await, Vec::<String>::new());
}

#[tokio::test]
async fn l3_a_job_that_ends_while_the_server_is_down_keeps_its_outcome() {
    let (mut site, client) = Site::started().await;
    let id = client.submit(script(&format!("{GATE}; echo last words; exit 7"))).await;
    let task = client.reaches(&id, TaskState::Running).await;
    site.server.crash().await;
    site.open_gate(&task).await;
    let (launcher, replica) =
        (site.launcher(&site.store().await).await, Handle::all(id_of(&task), &task.attempts[0]).remove(0));
    let state = async || launcher.observe(&replica, Look::default()).await.unwrap().unwrap().state;
    until("its exit", async || state().await == ReplicaState::Exited).await;
    drop(launcher);

    let client = site.server.start().await;
    let task = client.reaches(&id, TaskState::Failed).await;
    assert_eq!((task.reason(), task.exit_code, task.attempts.len()), (Reason::NonzeroExit, Some(7), 1));
    assert_eq!(client.log(&id).await, "last words\n");
}

#[tokio::test]
async fn l4_a_launch_that_was_cut_short_is_finished_with_one_of_each_replica() {
    let mut site = Site::new().await;
    let store = site.store().await;
    let launcher = site.launcher(&store).await;
    let job = script("echo once; sleep 300");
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
        client.runs_attempt(&task.id, 1).await;
        client.has_logged(&task.id, &"once\n".repeat(*replicas)).await;
    }
    let after = site.replicas().await;
    assert!(after.len() == 13 && before.iter().all(|replica| after.contains(replica)), "{before:?} became {after:?}");
    for (task, replicas) in &tasks {
        client.kill(&task.id).await;
        client.reaches(&task.id, TaskState::Killed).await;
        for index in 0..*replicas {
            let request =
                StreamLogsRequest { task_id: task.id.clone(), replica: format!("main-{index}"), ..Default::default() };
            assert_eq!(client.log_bytes(request).await, b"once\n");
        }
    }
}

#[tokio::test]
async fn l5_what_an_ended_attempt_left_is_swept_and_another_installations_work_is_not() {
    let (mut site, other_site) = (Site::new().await, Site::new().await);
    let (ours, theirs) = (site.store().await, other_site.store().await);
    let mut names = Vec::new();
    for store in [&ours, &theirs] {
        let task = store_task(store, "admin", script("sleep 300")).await;
        let replica = half_launch(store, &*site.launcher(store).await, &task, 1, 1).await.remove(0);
        for change in [Change::Kill { by: "admin".into() }, Change::Release { attempt: 1 }] {
            store.system().apply(id_of(&task), change).await.unwrap();
        }
        names.push(replica.object_name());
    }
    let client = site.server.start().await;
    until("the sweep", async || !site.replicas().await.concat().contains(&names[0])).await;
    assert_eq!(client.output_of(script("echo a whole job later")).await, "a whole job later\n");
    let left = site.replicas().await;
    assert!(left.len() == 1 && left[0].contains(&names[1]), "{left:?}");
}

#[tokio::test]
async fn i5_a_damaged_task_fails_alone_and_what_it_launched_is_removed() {
    let (mut site, client) = Site::started().await;
    let (damaged, sound) = (client.submit(script("sleep 300")).await, client.submit(script(GATE)).await);
    client.reaches(&damaged, TaskState::Running).await;
    let running = client.reaches(&sound, TaskState::Running).await;
    site.server.crash().await;
    super::store::damage(&site, &damaged, "status").await;

    let client = site.server.start().await;
    site.open_gate(&running).await;
    client.reaches(&sound, TaskState::Succeeded).await;
    assert_eq!(client.reaches(&damaged, TaskState::Failed).await.reason(), Reason::Unreadable);
    until("the sweep", async || site.replicas().await.is_empty()).await;
    site.server.run(&["delete", &damaged]).await.ok();
    assert_eq!(client.list().await.len(), 1);
}
