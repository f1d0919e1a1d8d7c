//! These tests check that a retry, a preemption and a pause have the same outcome at whichever step the control loops
//! crash.
//!
//! A scenario first runs with no crash. Then it runs again and again: the loops crash at the first step, then at the
//! second, and so on, until the scenario ends before the chosen step comes. A step is a commit to the store, or the
//! moment just before or after a change to the cluster. `tests/cluster/crashes.rs` crashes a real server in the same
//! way during a job's first attempt.

use std::collections::BTreeMap;

use serde_json::json;

use super::simulated_server::{HOUR, MINUTE, SimulatedServer};
use crate::{
    domain::{base::id::TaskId, tenancy::access::TaskOperation},
    launcher::fake::{GPUS_PER_NODE, ReplicaScript},
    proto::{EventType, Reason, TaskState},
};

const SUCCEED: ReplicaScript = ReplicaScript::Exit { after: MINUTE, code: 0 };

/// The facts about an ended job that a crash must not change.
#[derive(Debug, PartialEq)]
struct JobOutcome {
    /// The states that the job went through. RUNNING is left out, since a server that was down may not have seen it.
    states: Vec<TaskState>,
    attempt_reasons: Vec<Reason>,
    retries: i32,
    /// How many attempts were lost to faults of the infrastructure, which do not use up retries.
    faults: i32,
    /// How often each replica was created.
    creation_counts: BTreeMap<String, usize>,
    /// The output of each of the job's replicas, over all attempts.
    logs: Vec<String>,
}

async fn wait_for_outcome(server: &SimulatedServer, id: TaskId) -> JobOutcome {
    let task = server.wait_for(id, |task| task.state().has_ended()).await;
    let state_events = server.events(id).await.into_iter().filter(|event| event.r#type() == EventType::State);
    let mut logs = Vec::new();
    for replica in &task.attempts[0].replicas {
        logs.push(server.log(id, &replica.name).await);
    }
    JobOutcome {
        states: state_events.map(|event| event.state()).filter(|state| *state != TaskState::Running).collect(),
        attempt_reasons: task.attempts.iter().map(|attempt| attempt.reason()).collect(),
        retries: task.retries,
        faults: task.faults,
        creation_counts: server.launcher.creation_counts(id),
        logs,
    }
}

/// Runs `scenario` on a cluster of one node, first without a crash and then once with a crash at each of its steps.
/// Checks that every run gives the same job outcomes, and returns those outcomes.
async fn crash_at_each_step(scenario: impl AsyncFn(&SimulatedServer) -> Vec<JobOutcome>) -> Vec<JobOutcome> {
    let server = SimulatedServer::start(1).await;
    let outcomes_without_crash = scenario(&server).await;
    for outcome in &outcomes_without_crash {
        assert!(outcome.creation_counts.values().all(|count| *count == 1), "{outcome:?}");
    }

    for step in 0.. {
        server.launcher.crash_countdown.arm(step);
        assert_eq!(scenario(&server).await, outcomes_without_crash, "after a crash at step {step}");
        assert!(server.launcher.is_empty(), "something was left behind after a crash at step {step}");
        if server.launcher.crash_countdown.disarm() {
            assert!(step >= 20, "the scenario had only {step} steps");
            break;
        }
    }
    outcomes_without_crash
}

#[tokio::test]
async fn a_crash_at_any_step_does_not_change_the_retry_of_a_distributed_job() {
    let script = |attempt, replica: &str| match (attempt, replica) {
        (1, "worker-0") => ReplicaScript::RunUntilStopped,
        (1, _) => ReplicaScript::Exit { after: MINUTE, code: 1 },
        _ => SUCCEED,
    };
    let outcomes = crash_at_each_step(async |server| {
        let id = server.submit(json!({"roles": {"worker": {"count": 2}}, "max_retries": 1}), script).await;
        vec![wait_for_outcome(server, id).await]
    })
    .await;

    let job = &outcomes[0];
    assert_eq!(job.attempt_reasons, [Reason::NonzeroExit, Reason::Completed]);
    assert_eq!((job.retries, job.faults), (1, 0));
    assert_eq!(job.logs, ["started 1\nsaved\nstarted 2\nfinished\n", "started 1\nfinished\nstarted 2\nfinished\n"]);
}

#[tokio::test]
async fn a_crash_at_any_step_does_not_change_a_preemption() {
    let outcomes = crash_at_each_step(async |server| {
        let victim_spec = json!({"resources": {"gpus": GPUS_PER_NODE}, "preemptible": true});
        let victim = server.submit(victim_spec, |_, _| ReplicaScript::Exit { after: HOUR, code: 0 }).await;
        server.wait_for_running_attempt(victim, 1).await;
        let preemptor = server.submit(json!({"resources": {"gpus": GPUS_PER_NODE}}), |_, _| SUCCEED).await;
        vec![wait_for_outcome(server, victim).await, wait_for_outcome(server, preemptor).await]
    })
    .await;

    let [victim, preemptor] = &outcomes[..] else { panic!("{outcomes:?}") };
    assert_eq!(victim.attempt_reasons, [Reason::Preempted, Reason::Completed]);
    assert_eq!((victim.retries, victim.faults), (0, 0));
    assert_eq!(victim.logs, ["started 1\nsaved\nstarted 2\nfinished\n"]);
    assert_eq!(preemptor.attempt_reasons, [Reason::Completed]);
}

#[tokio::test]
async fn a_crash_at_any_step_does_not_change_a_pause_and_a_resume() {
    let outcomes = crash_at_each_step(async |server| {
        let id = server.submit(json!({}), |_, _| SUCCEED).await;
        server.wait_for_running_attempt(id, 1).await;
        server.apply(id, TaskOperation::Pause).await;
        server.wait_for_state(id, TaskState::Paused).await;
        assert!(server.launcher.is_empty(), "a paused job holds a replica");
        server.apply(id, TaskOperation::Resume).await;
        vec![wait_for_outcome(server, id).await]
    })
    .await;

    let job = &outcomes[0];
    assert_eq!(job.attempt_reasons, [Reason::Paused, Reason::Completed]);
    assert_eq!((job.retries, job.faults), (0, 0));
    assert_eq!(job.logs, ["started 1\nsaved\nstarted 2\nfinished\n"]);
}
