//! These tests check that each deadline and each backoff lasts as long as the default settings say.

use serde_json::json;
use tokio::time::{Instant, sleep};

use super::simulated_server::{HOUR, MINUTE, SECOND, SimulatedServer, seconds_between};
use crate::{
    clock,
    domain::{lifecycle::Cause, tenancy::access::TaskOperation},
    launcher::{
        LaunchError,
        fake::{GPUS_PER_NODE, ReplicaScript, SAVE_TIME},
    },
    proto::{Reason, TaskState},
    scheduler::SchedulerSettings,
};

#[tokio::test]
async fn a_job_that_never_starts_fails_after_15_minutes_with_the_clusters_reason() {
    let server = SimulatedServer::start(1).await;
    let obstacle = Cause::new(Reason::ImageUnavailable, "cannot pull its image");

    let id = server.submit(json!({}), move |_, _| ReplicaScript::NeverStart(obstacle.clone())).await;
    let task = server.wait_for_state(id, TaskState::Failed).await;

    assert_eq!((task.reason(), task.attempts.len()), (Reason::ImageUnavailable, 1));
    assert_eq!(seconds_between(task.create_time, task.end_time), 15 * 60);
    assert!(task.message.contains("cannot pull its image"), "{}", task.message);
    assert!(server.launcher.is_empty());
}

#[tokio::test]
async fn a_job_is_stopped_at_its_max_run_time_may_still_save_and_is_not_retried() {
    let server = SimulatedServer::start(1).await;

    let id =
        server.submit(json!({"max_run_time": "12h", "max_retries": 3}), |_, _| ReplicaScript::RunUntilStopped).await;
    let task = server.wait_for_state(id, TaskState::Failed).await;

    assert_eq!((task.reason(), task.exit_code, task.attempts.len()), (Reason::RunTimeExceeded, None, 1));
    assert_eq!(seconds_between(task.start_time, task.end_time), (12 * HOUR + SAVE_TIME).as_secs());
    assert_eq!(server.log(id, "main-0").await, "started 1\nsaved\n");
}

#[tokio::test]
async fn a_job_is_queued_again_at_once_at_each_time_limit_until_its_requeues_are_spent() {
    let server = SimulatedServer::start(1).await;

    let spec = json!({"max_run_time": "4h", "max_requeues": 2});
    let id = server.submit(spec, |_, _| ReplicaScript::RunUntilStopped).await;
    let task = server.wait_for_state(id, TaskState::Failed).await;

    assert_eq!((task.reason(), task.requeues, task.retries, task.faults), (Reason::RunTimeExceeded, 2, 0, 0));
    assert_eq!(task.message, "It ran past its max_run_time of 4h. The task has used up its max_requeues of 2.");
    assert_eq!(server.log(id, "main-0").await, "started 1\nsaved\nstarted 2\nsaved\nstarted 3\nsaved\n");
    let total_seconds = 3 * (4 * HOUR + SAVE_TIME).as_secs();
    assert_eq!(seconds_between(task.start_time, task.end_time), total_seconds);
    assert_eq!(task.run_time(clock::now()).unwrap().as_secs(), total_seconds);
}

#[tokio::test]
async fn an_updated_time_limit_applies_to_the_running_attempt() {
    let server = SimulatedServer::start(1).await;
    for (new_limit, run_time) in [("24h", 24 * HOUR), ("2h", 2 * HOUR), ("1m", HOUR)] {
        let id = server.submit(json!({"max_run_time": "4h"}), |_, _| ReplicaScript::RunUntilStopped).await;
        server.wait_for_running_attempt(id, 1).await;

        sleep(HOUR).await;
        server.update(id, json!({"max_run_time": new_limit})).await;

        let task = server.wait_for_state(id, TaskState::Failed).await;
        assert_eq!(seconds_between(task.start_time, task.end_time), (run_time + SAVE_TIME).as_secs());
    }
}

#[tokio::test]
async fn a_replica_that_never_confirms_its_stop_is_removed_2_minutes_after_its_grace_period() {
    let server = SimulatedServer::start(1).await;
    let id = server.submit(json!({"grace_period": "10m"}), |_, _| ReplicaScript::NeverStop).await;
    server.wait_for_running_attempt(id, 1).await;

    let killed_at = Instant::now();
    server.apply(id, TaskOperation::Kill).await;
    let task = server.wait_for_state(id, TaskState::Killed).await;

    assert_eq!(killed_at.elapsed().as_secs(), 12 * 60);
    assert_eq!(task.attempts[0].replicas[0].exit_code, None);
    assert!(server.launcher.is_empty());
}

#[tokio::test]
async fn a_team_takes_its_gpus_back_from_a_virtual_cluster_without_a_quota_after_the_minimum_run_time() {
    let server = SimulatedServer::start(1).await;
    let resources = json!({"gpus": GPUS_PER_NODE});
    let borrower = server.submit(json!({"resources": resources}), |_, _| ReplicaScript::RunUntilStopped).await;
    server.wait_for_running_attempt(borrower, 1).await;
    let borrowed_at = Instant::now();

    server.add_vc(json!({"name": "team", "quota": {"gpus": {"any": GPUS_PER_NODE}}})).await;
    let spec = json!({"virtual_cluster": "team", "resources": resources});
    let teams_job = server.submit(spec, |_, _| ReplicaScript::Exit { after: MINUTE, code: 0 }).await;
    server.wait_for_running_attempt(teams_job, 1).await;
    let min_run_time = SchedulerSettings::default().min_run_time;
    assert!(borrowed_at.elapsed().abs_diff(min_run_time + SAVE_TIME) < SECOND, "{:?}", borrowed_at.elapsed());

    server.wait_for_state(teams_job, TaskState::Succeeded).await;
    server.wait_for_running_attempt(borrower, 2).await;
    assert_eq!(server.get(borrower).await.attempts[0].reason(), Reason::Preempted);
}

#[tokio::test]
async fn the_wait_before_a_retry_doubles_until_it_is_5_minutes() {
    let server = SimulatedServer::start(1).await;

    let id = server.submit(json!({"max_retries": 11}), |_, _| ReplicaScript::Exit { after: MINUTE, code: 1 }).await;
    let task = server.wait_for_state(id, TaskState::Failed).await;

    // The returned task has only the latest 10 of its 12 attempts, so the waits of 1 and 2 seconds are not seen.
    let waits = task.attempts.windows(2).map(|pair| seconds_between(pair[0].end_time, pair[1].create_time));
    assert_eq!(Vec::from_iter(waits), [4, 8, 16, 32, 64, 128, 256, 300, 300]);
    assert_eq!((task.reason(), task.retries, task.attempt_number()), (Reason::NonzeroExit, 11, 12));
}

#[tokio::test]
async fn a_launcher_that_never_creates_the_replica_does_not_keep_a_job_starting() {
    let server = SimulatedServer::start(1).await;
    server.launcher.fail_creates_with(Some(LaunchError::Transient("the cluster is down for repairs".into())));

    let id = server.submit(json!({}), |_, _| ReplicaScript::RunUntilStopped).await;
    let task = server.wait_for_state(id, TaskState::Failed).await;

    assert_eq!((task.reason(), task.attempts.len(), task.retries), (Reason::LauncherUnavailable, 6, 0));
    assert!(task.message.contains("down for repairs"), "{}", task.message);
}

#[tokio::test]
async fn a_resource_quota_that_is_full_for_hours_adds_nothing_and_the_job_starts_within_a_minute_of_its_end() {
    let server = SimulatedServer::start(1).await;
    let refusal = Cause::new(Reason::NamespaceQuota, "did not fit the namespace's ResourceQuota");
    server.launcher.fail_creates_with(Some(LaunchError::Permanent(refusal)));
    let id = server.submit(json!({}), |_, _| ReplicaScript::RunUntilStopped).await;
    let refused = server.wait_for(id, |task| task.retry_time.is_some()).await;
    let events = server.events(id).await;

    sleep(6 * HOUR).await;
    assert_eq!(server.get(id).await, refused);
    assert_eq!(server.events(id).await, events);

    let freed_at = Instant::now();
    server.launcher.fail_creates_with(None);
    let task = server.wait_for_state(id, TaskState::Running).await;
    assert!(freed_at.elapsed() < MINUTE + SECOND);
    assert_eq!((task.retries, task.faults), (0, 0));
}
