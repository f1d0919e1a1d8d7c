//! These tests check that a large sweep exists whole or not at all, although its jobs are created in several commits.

use serde_json::json;

use super::simulated_server::{MINUTE, SimulatedServer};
use crate::{
    domain::{Error, base::id::TaskId, tenancy::access::TaskOperation},
    launcher::fake::ReplicaScript,
    proto::TaskState,
    store::{
        TaskListQuery,
        simulated_faults::{DatabaseState, set_database_state},
    },
};

/// Enough jobs for three pages.
const JOBS: usize = 600;

/// Starts a server with a drained virtual cluster, in which a user may have one task more than a sweep has jobs.
async fn start_server() -> SimulatedServer {
    let server = SimulatedServer::start(1).await;
    server.add_vc(json!({"name": "lab", "drained": true, "maximums": {"activeTasksPerUser": JOBS + 1}})).await;
    server
}

/// Submits a sweep, and has the database go down just after the first page of its jobs is committed.
async fn interrupt_a_sweep(server: &SimulatedServer) -> TaskId {
    let (id, submission) = server.prepare_sweep(json!({"virtualCluster": "lab"}), JOBS).await;
    set_database_state(DatabaseState::DownAfterCommits(1));
    server.store.submit_sweep(submission).await.unwrap();
    set_database_state(DatabaseState::Up);
    id
}

/// Returns how many tasks and how many sweeps the lists show.
async fn listed_counts(server: &SimulatedServer) -> (usize, usize) {
    let permit = server.admin().await.authorize_search();
    let query = TaskListQuery { max_rows: 1000, max_bytes: u64::MAX, ..TaskListQuery::default() };
    let tasks = server.store.list_tasks(&permit, &query).await.unwrap().tasks;
    (tasks.len(), server.store.list_sweeps(&permit, &query).await.unwrap().0.len())
}

async fn created_task_count(server: &SimulatedServer) -> usize {
    server.store.system().task_ids_in_states(&[TaskState::Queued]).await.unwrap().len()
}

#[tokio::test]
async fn an_interrupted_sweep_is_hidden_but_counts_towards_limits_until_the_leader_has_made_it_whole() {
    let server = start_server().await;
    interrupt_a_sweep(&server).await;
    assert!((1..JOBS).contains(&created_task_count(&server).await));
    assert_eq!(listed_counts(&server).await, (0, 0));

    // Other writes go on meanwhile.
    let in_lab = || server.prepare_submission(json!({"virtualCluster": "lab"}), |_, _| ReplicaScript::RunUntilStopped);
    server.store.submit_task(in_lab().await).await.unwrap();
    assert!(matches!(server.store.submit_task(in_lab().await).await, Err(Error::ResourceExhausted(_))));
    assert_eq!(listed_counts(&server).await, (1, 0));

    tokio::time::sleep(MINUTE).await;
    assert_eq!(listed_counts(&server).await, (JOBS + 1, 1));
}

#[tokio::test]
async fn a_call_that_names_an_interrupted_sweep_finds_it_whole() {
    let server = start_server().await;
    let prefix = interrupt_a_sweep(&server).await.to_string().parse().unwrap();
    let lookup = || server.store.find_sweeps_by_prefix(&prefix);
    tokio::try_join!(lookup(), lookup()).unwrap();
    assert_eq!(created_task_count(&server).await, JOBS);
}

#[tokio::test]
async fn the_jobs_of_a_damaged_page_count_as_failed_and_the_other_pages_are_created() {
    let server = start_server().await;
    let prefix = interrupt_a_sweep(&server).await.to_string().parse().unwrap();
    server.execute_sql("UPDATE staged_pages SET body = x'00' WHERE job_count = 256").await;

    let identity = server.store.find_sweeps_by_prefix(&prefix).await.unwrap().remove(0);
    let sweep = server.store.get_sweep(&server.admin().await.authorize_read(&identity).unwrap()).await.unwrap();
    assert_eq!((sweep.count, sweep.failed), (JOBS as i32, 256));
    assert_eq!(listed_counts(&server).await, (JOBS - 256, 1));
}

#[tokio::test]
async fn the_kill_of_a_parent_reaches_all_jobs_of_a_sweep_that_was_submitted_just_before() {
    let server = start_server().await;
    let parent = server.submit(json!({}), |_, _| ReplicaScript::RunUntilStopped).await;
    let (_, sweep) = server.prepare_sweep(json!({"virtualCluster": "lab", "parent": parent.to_string()}), JOBS).await;
    let kill = vec![server.authorize(parent, TaskOperation::Kill).await];
    tokio::try_join!(biased; server.store.submit_sweep(sweep), server.store.kill_tasks(kill)).unwrap();

    server.wait_for_state(parent, TaskState::Killed).await;
    assert_eq!(server.store.system().task_ids_in_states(&[TaskState::Killed]).await.unwrap().len(), JOBS + 1);
}
