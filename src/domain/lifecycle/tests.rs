//! Tests the state machine with examples: the order of events, retries, and which failure is blamed.

use std::time::Duration;

use serde_json::json;

use super::*;
pub use crate::domain::fixtures::NOW;
use crate::{
    domain::fixtures::message_from_json,
    proto::{Attempt, Replica, ReplicaState, TaskKind, TaskSpec, TaskState},
};

pub const RETRY_POLICY: RetryPolicy = RetryPolicy {
    max_faults: 2,
    initial_backoff: Duration::from_secs(10),
    fault_reset_after: Duration::from_secs(3600),
    max_stalls: 3,
};

pub fn submitted_task(max_retries: i32, is_approved: bool) -> Task {
    let spec = TaskSpec { command: vec!["true".into()], max_retries: Some(max_retries), ..TaskSpec::default() };
    let mut task = Task { kind: TaskKind::Job.into(), spec: Some(spec.into()), ..Task::default() };
    submit(&mut task, Some(approval(is_approved)), NOW);
    task
}

pub fn approval(is_approved: bool) -> Approval {
    if is_approved { Approval::Given } else { Approval::Needed("Over the quota.".into()) }
}

/// The change that admits the task's next attempt, with this many replicas.
pub fn admit_change(task: &Task, replicas: usize) -> TaskChange {
    let replica =
        |index| Replica { name: format!("main-{index}"), state: ReplicaState::Pending.into(), ..Replica::default() };
    let replicas = (0..replicas).map(replica).collect();
    TaskChange::Admit {
        attempt: Attempt { number: task.attempt_number() + 1, replicas, ..Attempt::default() }.into(),
        warnings: vec![],
    }
}

pub fn running_observation() -> ReplicaObservation {
    ReplicaObservation {
        state: ReplicaState::Running,
        node: "n1".into(),
        start_time: Some(NOW),
        ..ReplicaObservation::default()
    }
}

pub fn exited_observation(code: i32, cause: Cause) -> ReplicaObservation {
    ReplicaObservation {
        state: ReplicaState::Exited,
        exit_code: Some(code),
        end_cause: Some(cause),
        ..running_observation()
    }
}

fn apply_change(task: &mut Task, change: TaskChange) -> Vec<Event> {
    apply(task, change, RETRY_POLICY, NOW).unwrap()
}

fn start_attempt(task: &mut Task, replicas: usize) {
    apply_change(task, admit_change(task, replicas));
}

fn observe_replica(task: &mut Task, position: usize, observation: ReplicaObservation) -> Vec<Event> {
    apply_change(
        task,
        TaskChange::Observe { attempt: task.attempt_number(), observations: vec![(position, observation)] },
    )
}

fn release_attempt(task: &mut Task) -> TaskState {
    apply_change(task, TaskChange::ReleaseAttempt { attempt: task.attempt_number(), checkpoint_time: None });
    task.state()
}

#[test]
fn a_program_first_seen_after_its_exit_has_all_its_events_in_order() {
    let mut task = submitted_task(0, true);
    start_attempt(&mut task, 1);
    let messages: Vec<_> = observe_replica(&mut task, 0, exited_observation(0, Cause::from_exit_code(0)))
        .into_iter()
        .map(|event| event.message)
        .collect();
    let expected = [
        "Replica main-0 was placed on n1.",
        "Replica main-0 started.",
        "Running.",
        "Ready.",
        "Replica main-0 exited with code 0.",
        "No longer ready.",
        "Exited with code 0.",
    ];
    assert_eq!(messages, expected);
    assert_eq!((release_attempt(&mut task), task.exit_code), (TaskState::Succeeded, Some(0)));
}

#[test]
fn a_start_obstacle_that_has_passed_does_not_affect_the_outcome() {
    use Reason::*;
    for reason in [LauncherUnavailable, Unschedulable, VolumeProblem, ImageUnavailable, Unspecified] {
        let mut task = submitted_task(0, true);
        start_attempt(&mut task, 1);
        observe_replica(
            &mut task,
            0,
            ReplicaObservation { start_obstacle: Some(Cause::new(reason, "waits")), ..ReplicaObservation::default() },
        );
        observe_replica(&mut task, 0, exited_observation(0, Cause::from_exit_code(0)));
        assert_eq!((release_attempt(&mut task), task.faults), (TaskState::Succeeded, 0), "{reason:?}");
    }
}

#[test]
fn the_time_that_started_replicas_take_to_stop_is_part_of_the_backoff() {
    for (stop_seconds, retry_seconds) in [(4, 10), (25, 25)] {
        let mut task = submitted_task(1, true);
        start_attempt(&mut task, 1);
        observe_replica(&mut task, 0, exited_observation(3, Cause::from_exit_code(3)));

        let released_at = time::saturating_add(NOW, Duration::from_secs(stop_seconds));
        let release = TaskChange::ReleaseAttempt { attempt: 1, checkpoint_time: None };
        apply(&mut task, release, RETRY_POLICY, released_at).unwrap();

        assert_eq!(task.retry_time.unwrap().seconds - NOW.as_second(), retry_seconds);
    }
}

#[test]
fn failures_and_faults_spend_separate_budgets_and_back_off() {
    let evicted = || exited_observation(0, Cause::new(Reason::Evicted, "was evicted"));
    let failed = || exited_observation(3, Cause::from_exit_code(3));
    for (last_observation, exit_code) in [(evicted(), None), (failed(), Some(3))] {
        let mut task = submitted_task(1, true);
        for (observation, backoff_seconds) in [(evicted(), 10), (failed(), 20), (evicted(), 40)] {
            start_attempt(&mut task, 1);
            observe_replica(&mut task, 0, observation);
            assert_eq!(release_attempt(&mut task), TaskState::Queued);
            assert_eq!(task.retry_time.unwrap().seconds - NOW.as_second(), backoff_seconds);
        }
        assert_eq!((task.retries, task.faults), (1, 2));
        start_attempt(&mut task, 1);
        observe_replica(&mut task, 0, last_observation);
        assert_eq!((release_attempt(&mut task), task.exit_code), (TaskState::Failed, exit_code));
    }
}

fn lost_node_observation() -> ReplicaObservation {
    ReplicaObservation::ended(Cause::new(Reason::NodeLost, "lost its node n2"))
}

#[test]
fn a_lost_node_replaces_the_failure_that_it_caused_and_gives_back_the_retry() {
    for max_retries in [0, 1] {
        let mut task = submitted_task(max_retries, true);
        start_attempt(&mut task, 2);
        observe_replica(&mut task, 0, exited_observation(1, Cause::from_exit_code(1)));
        observe_replica(
            &mut task,
            1,
            ReplicaObservation {
                end_cause: Some(Cause::new(Reason::ReplicaLost, "was deleted")),
                ..running_observation()
            },
        );
        observe_replica(&mut task, 1, lost_node_observation());
        assert_eq!(release_attempt(&mut task), TaskState::Queued);
        assert_eq!((task.retries, task.faults, task.exit_code), (0, 1, None));
        assert_eq!([task.reason(), task.attempts[0].reason()], [Reason::NodeLost; 2]);
    }
}

#[test]
fn a_kill_holds_even_if_the_failure_before_it_turns_out_to_be_a_lost_node() {
    let mut task = submitted_task(0, true);
    start_attempt(&mut task, 2);
    observe_replica(&mut task, 0, exited_observation(1, Cause::from_exit_code(1)));
    apply_change(&mut task, TaskChange::Kill { by: "ana".into() });
    observe_replica(&mut task, 1, lost_node_observation());
    assert_eq!(release_attempt(&mut task), TaskState::Killed);
}

#[test]
fn announced_disruptions_cost_nothing_however_many_there_are() {
    let mut task = submitted_task(0, true);
    for _ in 0..10 {
        start_attempt(&mut task, 1);
        observe_replica(
            &mut task,
            0,
            ReplicaObservation {
                is_announced_disruption: true,
                ..exited_observation(0, Cause::new(Reason::Evicted, "was evicted"))
            },
        );
        assert_eq!((release_attempt(&mut task), task.faults, task.retry_time), (TaskState::Queued, 0, None));
    }
}

#[test]
fn the_count_of_faults_starts_again_after_an_attempt_has_run_for_an_hour() {
    let mut task = submitted_task(0, true);
    for (minutes, faults) in [(0, 1), (59, 2), (60, 1), (0, 2)] {
        start_attempt(&mut task, 1);
        observe_replica(&mut task, 0, running_observation());
        let end_time = Some(time::saturating_add(NOW, Duration::from_secs(60 * minutes)));
        observe_replica(&mut task, 0, ReplicaObservation { end_time, ..lost_node_observation() });
        assert_eq!((release_attempt(&mut task), task.faults), (TaskState::Queued, faults));
    }
}

#[test]
fn once_the_chief_has_succeeded_the_job_waits_for_its_evaluator_and_succeeds_whatever_follows() {
    let interrupt = |reason| TaskChange::Interrupt { attempt: 1, cause: Cause::new(reason, "Time is up.") };
    let observe = |observation| TaskChange::Observe { attempt: 1, observations: vec![(1, observation)] };
    let endings = [
        observe(exited_observation(0, Cause::from_exit_code(0))),
        observe(exited_observation(1, Cause::from_exit_code(1))),
        observe(lost_node_observation()),
        interrupt(Reason::Preempted),
        interrupt(Reason::RunTimeExceeded),
    ];
    for ending in endings {
        let mut task = submitted_task(1, true);
        task.spec.as_mut().unwrap().tensorflow = Some(Default::default());
        start_attempt(&mut task, 2);
        task.attempts[0].replicas[1].role = "evaluator".into();
        observe_replica(&mut task, 1, running_observation());
        observe_replica(&mut task, 0, exited_observation(0, Cause::from_exit_code(0)));
        assert_eq!(task.state(), TaskState::Running);
        apply_change(&mut task, ending.clone());
        assert_eq!((release_attempt(&mut task), task.exit_code), (TaskState::Succeeded, Some(0)), "{ending:?}");
    }
}

#[test]
fn an_evaluator_that_starts_after_its_chief_has_succeeded_is_waited_for_too() {
    let mut task = submitted_task(1, true);
    task.spec.as_mut().unwrap().tensorflow = Some(Default::default());
    start_attempt(&mut task, 2);
    task.attempts[0].replicas[1].role = "evaluator".into();
    observe_replica(&mut task, 0, running_observation());
    observe_replica(&mut task, 0, exited_observation(0, Cause::from_exit_code(0)));
    assert_eq!(task.state(), TaskState::Starting);
    observe_replica(&mut task, 1, running_observation());
    assert!(task.state() == TaskState::Running && task.message.contains("Waiting for the evaluator"), "{task:?}");
    observe_replica(&mut task, 1, exited_observation(0, Cause::from_exit_code(0)));
    assert_eq!(release_attempt(&mut task), TaskState::Succeeded);
}

#[test]
fn a_preempted_job_that_exits_0_is_requeued_at_no_cost() {
    let mut task = submitted_task(0, true);
    start_attempt(&mut task, 1);
    observe_replica(&mut task, 0, running_observation());
    apply_change(&mut task, TaskChange::Interrupt { attempt: 1, cause: Cause::new(Reason::Preempted, "Preempted") });
    observe_replica(&mut task, 0, exited_observation(0, Cause::new(Reason::ReplicaLost, "was deleted")));
    assert_eq!(release_attempt(&mut task), TaskState::Queued);
    assert_eq!((task.retries, task.faults, task.retry_time), (0, 0, None));
    assert_eq!(task.attempts[0].replicas[0].reason(), Reason::Stopped);
}

#[test]
fn work_that_finished_before_a_pause_reached_it_has_succeeded() {
    let mut task = submitted_task(0, true);
    start_attempt(&mut task, 1);
    apply_change(&mut task, TaskChange::Pause { by: "ana".into() });
    observe_replica(&mut task, 0, exited_observation(0, Cause::from_exit_code(0)));
    assert_eq!(release_attempt(&mut task), TaskState::Succeeded);
}

#[test]
fn the_first_failure_is_named_and_not_those_it_caused() {
    let mut task = submitted_task(0, true);
    start_attempt(&mut task, 2);
    observe_replica(&mut task, 1, exited_observation(7, Cause::from_exit_code(7)));
    observe_replica(&mut task, 0, exited_observation(1, Cause::from_exit_code(1)));
    assert_eq!((task.message.as_str(), task.exit_code), ("Replica main-1 exited with code 7. See its log.", Some(7)));
}

/// Observes several exits in one change. Each exit is a replica's position, its exit code, and its end in seconds after
/// `NOW`.
fn observe_exits(task: &mut Task, exits: &[(usize, i32, u64)]) {
    let observation = |&(position, code, second): &(_, _, _)| {
        let end_time = Some(time::saturating_add(NOW, Duration::from_secs(second)));
        let node = format!("n{position}");
        (position, ReplicaObservation { end_time, node, ..exited_observation(code, Cause::from_exit_code(code)) })
    };
    apply_change(
        task,
        TaskChange::Observe { attempt: task.attempt_number(), observations: exits.iter().map(observation).collect() },
    );
}

#[test]
fn among_failures_observed_together_a_fault_or_else_the_earliest_is_blamed_with_its_node() {
    let mut task = submitted_task(0, true);
    start_attempt(&mut task, 3);
    let mut evicted = task.clone();
    observe_exits(&mut task, &[(0, 1, 5), (1, 7, 4), (2, 1, 6)]);
    assert_eq!((task.exit_code, &*task.attempts[0].failed_node), (Some(7), "n1"));
    let observations = vec![
        (0, exited_observation(1, Cause::from_exit_code(1))),
        (2, exited_observation(143, Cause::new(Reason::Evicted, "was evicted"))),
    ];
    apply_change(&mut evicted, TaskChange::Observe { attempt: 1, observations });
    assert_eq!((release_attempt(&mut evicted), evicted.retries, evicted.faults), (TaskState::Queued, 0, 1));
}

#[test]
fn the_last_output_dates_a_failure_unless_it_came_long_before_the_exit_or_just_after_the_start() {
    let at = |millis| Some(time::saturating_add(NOW, Duration::from_millis(millis)));
    // Each case has, for two replicas, the times of the last output and of the exit, in milliseconds after `NOW`. The
    // second replica is the one that must be blamed.
    for times in [[(9600, 9000), (9400, 10_000)], [(5000, 10_000), (9400, 9000)], [(10, 1000), (20, 0)]] {
        let mut task = submitted_task(0, true);
        start_attempt(&mut task, 2);
        let observation = |(code, (written, end))| ReplicaObservation {
            last_output_time: at(written),
            end_time: at(end),
            ..exited_observation(code, Cause::from_exit_code(code))
        };
        apply_change(
            &mut task,
            TaskChange::Observe { attempt: 1, observations: (1..).zip(times).map(observation).enumerate().collect() },
        );
        assert_eq!(task.exit_code, Some(2), "{times:?}");
    }
}

#[test]
fn a_tensorflow_job_ends_with_its_chief_unless_another_had_failed_before() {
    let cases: [(&[&[_]], _); 5] = [
        (&[&[(0, 0, 5)]], TaskState::Succeeded),
        (&[&[(0, 0, 5), (1, 1, 5)]], TaskState::Succeeded),
        (&[&[(0, 0, 5), (1, 1, 4)]], TaskState::Queued),
        (&[&[(1, 1, 4)], &[(0, 0, 5)]], TaskState::Queued),
        (&[&[(1, 0, 4), (2, 0, 4)]], TaskState::Running),
    ];
    for (batches, expected) in cases {
        let mut task = submitted_task(1, true);
        task.spec.as_mut().unwrap().tensorflow = Some(Default::default());
        start_attempt(&mut task, 3);
        for position in 0..3 {
            observe_replica(&mut task, position, running_observation());
        }
        for exits in batches {
            observe_exits(&mut task, exits);
        }
        assert_eq!(release_attempt(&mut task), expected, "{batches:?}");
    }
}

#[test]
fn an_obstacle_shows_in_the_status_once_and_goes_when_the_replica_moves_on() {
    let mut task = submitted_task(0, true);
    start_attempt(&mut task, 1);
    let obstacle = Some(Cause::new(Reason::Unschedulable, "has no node: 0/1 nodes are available"));
    let stuck =
        ReplicaObservation { state: ReplicaState::Created, start_obstacle: obstacle, ..ReplicaObservation::default() };
    assert_eq!(observe_replica(&mut task, 0, stuck.clone()).len(), 1);
    assert_eq!(observe_replica(&mut task, 0, stuck), []);
    assert_eq!(task.reason(), Reason::Unschedulable);
    observe_replica(
        &mut task,
        0,
        ReplicaObservation { state: ReplicaState::Placed, node: "n1".into(), ..ReplicaObservation::default() },
    );
    assert_eq!((task.reason(), task.message.as_str()), (Reason::Unspecified, "Replica main-0 was placed on n1."));
}

#[test]
fn a_task_that_launched_nothing_is_paused_or_killed_at_once() {
    let mut task = submitted_task(0, false);
    apply_change(&mut task, TaskChange::Pause { by: "ana".into() });
    assert_eq!(task.state(), TaskState::Paused);
    apply_change(&mut task, TaskChange::Resume(approval(false)));
    assert_eq!(task.state(), TaskState::Unapproved);
    apply_change(&mut task, TaskChange::Approve { by: None });
    assert!(delete(&task, "ana", NOW).is_err());
    apply_change(&mut task, TaskChange::Kill { by: "ana".into() });
    assert_eq!(task.state(), TaskState::Killed);
    assert!(delete(&task, "ana", NOW).is_ok());
}

#[test]
fn the_scheduler_hears_of_a_replica_on_another_node_and_of_a_queued_tensorboard_whose_logs_move() {
    let count_state_events = |mut task: Task, change| {
        let events = apply(&mut task, change, RETRY_POLICY, NOW).unwrap();
        events.iter().filter(|event| event.r#type() == EventType::State).count()
    };
    let starting =
        json!({"state": "TASK_STATE_STARTING", "attempts": [{"number": 1, "replicas": [{"assignedNode": "n1"}]}]});
    let tensorboard = json!({"state": "TASK_STATE_QUEUED", "logFolders": [{"node": "n1"}]});
    for (node, expected) in [("n1", 0), ("n2", 1)] {
        let observations = vec![(0, ReplicaObservation { node: node.into(), ..ReplicaObservation::default() })];
        assert_eq!(
            count_state_events(message_from_json(starting.clone()), TaskChange::Observe { attempt: 1, observations }),
            expected
        );
        let job: Task = message_from_json(json!({"startTime": NOW.to_string(), "logFolders": [{"node": node}]}));
        assert_eq!(
            count_state_events(message_from_json(tensorboard.clone()), TaskChange::FollowJob(job.into())),
            expected
        );
    }
}
