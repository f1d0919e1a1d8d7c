//! These tests check how a job's own failures, evictions and lost nodes count against the job.
//!
//! A job has two counters. `retries` counts the reruns after its own failures, and `faults` counts the attempts that it
//! lost to the infrastructure. An eviction that was announced, as in a node drain, raises neither counter.

use serde_json::json;
use tokio::time::sleep;

use super::simulated_server::{HOUR, MINUTE, SECOND, SimulatedServer};
use crate::{
    domain::base::id::TaskId,
    launcher::fake::{GPUS_PER_NODE, ReplicaScript},
    proto::{Reason, TaskState},
};

/// Submits a job that never ends by itself, and evicts each of its first `count` attempts after `run_time`. With
/// `is_announced` each eviction is a node drain, and otherwise each is a fault.
async fn submit_and_evict(
    server: &SimulatedServer,
    count: i32,
    run_time: std::time::Duration,
    is_announced: bool,
) -> TaskId {
    let id = server.submit(json!({}), |_, _| ReplicaScript::RunUntilStopped).await;
    for attempt in 1..=count {
        let nodes = server.wait_for_running_attempt(id, attempt).await;
        sleep(run_time).await;
        server.launcher.evict_replicas_on(&nodes[0], is_announced);
    }
    id
}

#[tokio::test]
async fn a_failing_job_spends_its_retries_and_keeps_its_exit_code() {
    let server = SimulatedServer::start(1).await;

    let script = |attempt, _: &str| ReplicaScript::Exit { after: MINUTE, code: attempt + 2 };
    let id = server.submit(json!({"max_retries": 1}), script).await;

    let task = server.wait_for_state(id, TaskState::Failed).await;
    assert_eq!((task.reason(), task.exit_code, task.retries, task.faults), (Reason::NonzeroExit, Some(4), 1, 0));
    let exit_codes = task.attempts.iter().map(|attempt| attempt.replicas[0].exit_code);
    assert_eq!(Vec::from_iter(exit_codes), [Some(3), Some(4)]);
}

#[tokio::test]
async fn twenty_drains_in_a_row_cost_nothing() {
    let server = SimulatedServer::start(2).await;

    let id = submit_and_evict(&server, 20, MINUTE, true).await;
    server.wait_for_running_attempt(id, 21).await;

    let task = server.get(id).await;
    assert_eq!((task.retries, task.faults), (0, 0));
}

#[tokio::test]
async fn the_sixth_fault_within_an_hour_of_the_last_start_fails_a_job() {
    let server = SimulatedServer::start(2).await;

    let id = submit_and_evict(&server, 6, 59 * MINUTE, false).await;

    let task = server.wait_for_state(id, TaskState::Failed).await;
    assert_eq!((task.reason(), task.retries, task.faults), (Reason::Evicted, 0, 6));
}

#[tokio::test]
async fn a_job_survives_a_month_with_a_fault_every_day() {
    let server = SimulatedServer::start(2).await;

    let id = submit_and_evict(&server, 30, 24 * HOUR, false).await;
    server.wait_for_running_attempt(id, 31).await;

    let task = server.get(id).await;
    assert_eq!((task.retries, task.faults), (0, 1));
}

#[tokio::test]
async fn a_worker_that_fails_because_its_peer_lost_power_is_not_blamed() {
    let server = SimulatedServer::start(3).await;
    let spec = json!({"roles": {"worker": {"count": 2}}, "resources": {"gpus": GPUS_PER_NODE}});
    let script = |attempt, replica: &str| match (attempt, replica) {
        (1, "worker-0") => ReplicaScript::Exit { after: 10 * SECOND, code: 1 },
        _ => ReplicaScript::RunUntilStopped,
    };
    let id = server.submit(spec, script).await;
    let lost_node = server.wait_for_running_attempt(id, 1).await.remove(1);

    // Kubernetes takes most of a minute to notice the lost node. Until then, the server knows only that the worker on
    // the other node has exited.
    server.launcher.cut_power(&lost_node);
    sleep(50 * SECOND).await;
    let provisional = server.get(id).await;
    assert_eq!((provisional.state(), provisional.reason()), (TaskState::Stopping, Reason::NonzeroExit));
    server.launcher.mark_unreachable(&lost_node);

    let new_nodes = server.wait_for_running_attempt(id, 2).await;
    let task = server.get(id).await;
    assert!(!new_nodes.contains(&lost_node));
    assert_eq!((task.attempts[0].reason(), task.retries, task.faults), (Reason::NodeLost, 0, 1));
    assert!(task.attempts[0].message.contains(&lost_node), "{}", task.attempts[0].message);
}
