//! These tests check when a silent job counts as stalled, and how its time is then accounted for.

use serde_json::json;
use tokio::time::sleep;

use super::simulated_server::{HOUR, MINUTE, SimulatedServer, seconds_between};
use crate::{
    domain::base::time::duration_from_proto,
    launcher::fake::{ReplicaScript, SAVE_TIME},
    proto::{Reason, TaskState},
};

#[tokio::test]
async fn a_job_that_always_hangs_is_retried_three_times_and_all_its_run_time_is_lost() {
    let server = SimulatedServer::start(1).await;
    let id = server.submit(json!({"stall_timeout": "15m"}), |_, _| ReplicaScript::RunUntilStopped).await;
    let task = server.wait_for_state(id, TaskState::Failed).await;

    assert_eq!((task.reason(), task.attempts.len(), task.retries, task.faults), (Reason::Stalled, 4, 0, 0));
    // The job's only output is noticed at the first check, which is 30 seconds after its start.
    let run_times = task.attempts.iter().map(|attempt| seconds_between(attempt.start_time, attempt.stop_time));
    assert_eq!(Vec::from_iter(run_times), [15 * 60 + 30; 4]);

    let spent = task.time_spent.unwrap();
    let seconds = [spent.running, spent.lost, spent.stopping].map(|time| duration_from_proto(time).as_secs());
    assert_eq!(seconds, [4 * 930, 4 * 930, 4 * SAVE_TIME.as_secs()]);
    let all = [spent.waiting, spent.starting, spent.running, spent.stopping].map(duration_from_proto);
    assert_eq!(all.iter().sum::<std::time::Duration>().as_secs(), seconds_between(task.create_time, task.end_time));
}

#[tokio::test]
async fn a_silent_job_runs_on_without_a_stall_timeout_and_the_time_starts_when_it_gets_one() {
    let server = SimulatedServer::start(1).await;
    let id = server.submit(json!({}), |_, _| ReplicaScript::RunUntilStopped).await;
    server.wait_for_running_attempt(id, 1).await;
    sleep(HOUR).await;

    server.update(id, json!({"stall_timeout": "10m"})).await;
    sleep(9 * MINUTE).await;
    assert_eq!(server.get(id).await.attempts[0].reason(), Reason::Unspecified);
    sleep(2 * MINUTE).await;
    assert_eq!(server.get(id).await.attempts[0].reason(), Reason::Stalled);
}
