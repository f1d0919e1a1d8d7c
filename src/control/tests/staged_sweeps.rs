//! These tests check that a large sweep exists whole or not at all, although its jobs are created in several commits.

use std::time::Duration;

use serde_json::{Value, json};

use super::simulated_server::{MINUTE, SECOND, SimulatedServer};
use crate::{
    domain::{Error, base::id::TaskId, tenancy::access::TaskOperation},
    launcher::fake::ReplicaScript,
    proto::TaskState,
    store::{
        TaskListQuery,
        simulated_faults::{DatabaseState, set_database_state},
    },
};

/// This number equals `sweep_pages::MAX_JOBS_PER_PAGE`.
const JOBS_PER_STAGED_PAGE: usize = 256;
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
    interrupt_a_sweep_of(server, json!({"virtualCluster": "lab"})).await
}

/// Works as `interrupt_a_sweep` does, for jobs with the given spec.
async fn interrupt_a_sweep_of(server: &SimulatedServer, spec: Value) -> TaskId {
    let (id, submission) = server.prepare_sweep(spec, JOBS).await;
    // This sleep waits until the leader has started, since the paused clock advances only when the control loops are
    // idle. A leader that is still starting could use up the commit that `DownAfterCommits(1)` allows.
    tokio::time::sleep(SECOND).await;
    set_database_state(DatabaseState::DownAfterCommits(1));
    server.store.submit_sweep(submission).await.unwrap();
    set_database_state(DatabaseState::Up);
    assert_eq!(created_task_count(server).await, JOBS_PER_STAGED_PAGE);
    id
}

/// Returns how many tasks and how many sweeps the lists show.
async fn listed_counts(server: &SimulatedServer) -> (usize, usize) {
    let permit = server.admin().await.authorize_search();
    let query = TaskListQuery { max_rows: 1000, max_bytes: u64::MAX, ..TaskListQuery::default() };
    let tasks = server.store.list_tasks(&permit, &query).await.unwrap().tasks;
    (tasks.len(), server.store.list_sweeps(&permit, &query).await.unwrap().0.len())
}

async fn count_in_state(server: &SimulatedServer, state: TaskState) -> usize {
    server.store.system().task_ids_in_states(&[state]).await.unwrap().len()
}

async fn created_task_count(server: &SimulatedServer) -> usize {
    count_in_state(server, TaskState::Queued).await
}

/// Runs a job that succeeds at once, and returns its id.
async fn run_to_success(server: &SimulatedServer, spec: Value) -> TaskId {
    let id = server.submit(spec, |_, _| ReplicaScript::Exit { after: Duration::ZERO, code: 0 }).await;
    server.wait_for_state(id, TaskState::Succeeded).await;
    id
}

#[tokio::test]
async fn an_interrupted_sweep_is_hidden_but_counts_towards_limits_until_the_leader_has_made_it_whole() {
    let server = start_server().await;
    interrupt_a_sweep(&server).await;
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
    assert_eq!((sweep.count, sweep.failed), (JOBS as i32, JOBS_PER_STAGED_PAGE as i32));
    assert_eq!(listed_counts(&server).await, (JOBS - JOBS_PER_STAGED_PAGE, 1));
}

#[tokio::test]
async fn the_kill_of_an_ancestor_reaches_the_jobs_that_are_still_staged_and_another_kill_does_not_wait_for_them() {
    let server = start_server().await;
    let grandparent = run_to_success(&server, json!({})).await;
    let parent = run_to_success(&server, json!({"parent": grandparent.to_string()})).await;
    let unrelated = run_to_success(&server, json!({})).await;
    interrupt_a_sweep_of(&server, json!({"virtualCluster": "lab", "parent": parent.to_string()})).await;

    server.apply(unrelated, TaskOperation::Kill).await;
    assert_eq!(created_task_count(&server).await, JOBS_PER_STAGED_PAGE);

    server.apply(grandparent, TaskOperation::Kill).await;
    assert_eq!(count_in_state(&server, TaskState::Killed).await, JOBS);
}

#[tokio::test]
async fn staged_jobs_keep_the_outcome_of_a_job_that_they_wait_for_although_it_is_deleted() {
    let server = start_server().await;
    let awaited = run_to_success(&server, json!({})).await;
    interrupt_a_sweep_of(&server, json!({"virtualCluster": "lab", "after": [awaited.to_string()]})).await;

    server.apply(awaited, TaskOperation::Delete).await;
    tokio::time::sleep(MINUTE).await;
    let jobs = server.store.system().task_ids_in_states(&[TaskState::Queued]).await.unwrap();
    assert_eq!(jobs.len(), JOBS);
    assert_eq!(server.get(jobs[JOBS - 1]).await.awaited, [] as [String; 0]);
}

#[tokio::test]
async fn a_submission_is_refused_if_the_job_that_it_waits_for_was_deleted_after_its_validation() {
    let server = start_server().await;
    let awaited = run_to_success(&server, json!({})).await;
    let spec = json!({"virtualCluster": "lab", "after": [awaited.to_string()]});
    let (_, sweep) = server.prepare_sweep(spec.clone(), JOBS).await;
    let job = server.prepare_submission(spec, |_, _| ReplicaScript::RunUntilStopped).await;

    server.apply(awaited, TaskOperation::Delete).await;
    assert!(matches!(server.store.submit_sweep(sweep).await, Err(Error::NotFound(_))));
    assert!(matches!(server.store.submit_task(job).await, Err(Error::NotFound(_))));
    assert_eq!(listed_counts(&server).await, (0, 0));
}

#[tokio::test]
async fn a_job_runs_if_the_job_that_it_waits_for_is_deleted_in_the_commit_that_creates_it() {
    let server = start_server().await;
    let awaited = run_to_success(&server, json!({})).await;
    let spec = json!({"after": [awaited.to_string()]});
    let job = server.prepare_submission(spec, |_, _| ReplicaScript::RunUntilStopped).await;
    let deletion = vec![server.authorize(awaited, TaskOperation::Delete).await];

    let writes = tokio::try_join!(biased; server.store.submit_task(job), server.store.apply_user_operations(deletion));
    let (job, _) = writes.unwrap();
    server.wait_for_state(job.id.parse().unwrap(), TaskState::Running).await;
}

#[tokio::test]
async fn the_jobs_of_a_staged_sweep_need_approval_from_the_first_that_exceeds_the_quota() {
    let server = SimulatedServer::start(1).await;
    server.add_vc(json!({"name": "lab", "drained": true, "quota": {"gpusPerUser": 300}})).await;
    let (_, sweep) = server.prepare_sweep(json!({"virtualCluster": "lab", "resources": {"gpus": 1}}), JOBS).await;
    server.store.submit_sweep(sweep).await.unwrap();
    assert_eq!(count_in_state(&server, TaskState::Queued).await, 300);
    assert_eq!(count_in_state(&server, TaskState::Unapproved).await, JOBS - 300);
}
