use std::time::Duration;

use super::*;
pub use crate::domain::fixtures::NOW;
use crate::proto::{Replica, ReplicaState, TaskKind, TaskSpec, TaskState};

pub const RULES: RetryRules =
    RetryRules { max_faults: 2, backoff: Duration::from_secs(10), fault_reset_after: Duration::from_secs(3600) };

pub fn submitted(max_retries: i32, approved: bool) -> Task {
    let spec = TaskSpec { command: vec!["true".into()], max_retries: Some(max_retries), ..TaskSpec::default() };
    let mut task = Task { kind: TaskKind::Job.into(), spec: Some(spec), ..Task::default() };
    submit(&mut task, Some(approval(approved)), NOW);
    task
}

pub fn approval(given: bool) -> Approval {
    if given { Approval::Given } else { Approval::Needed("Over the quota.".into()) }
}

pub fn admit(task: &Task, replicas: usize) -> Change {
    let replica =
        |index| Replica { name: format!("main-{index}"), state: ReplicaState::Pending.into(), ..Replica::default() };
    let replicas = (0..replicas).map(replica).collect();
    Change::Admit {
        attempt: Attempt { number: task.attempt_number() + 1, replicas, ..Attempt::default() }.into(),
        notes: vec![],
    }
}

pub fn running() -> Sighting {
    Sighting { state: ReplicaState::Running, node: "n1".into(), start_time: Some(NOW), ..Sighting::default() }
}

pub fn exited(code: i32, verdict: Cause) -> Sighting {
    Sighting { state: ReplicaState::Exited, exit_code: Some(code), verdict: Some(verdict), ..running() }
}

fn change(task: &mut Task, change: Change) -> Vec<Event> {
    apply(task, change, RULES, NOW).unwrap()
}

fn start(task: &mut Task, replicas: usize) {
    change(task, admit(task, replicas));
}

fn see(task: &mut Task, position: usize, sighting: Sighting) -> Vec<Event> {
    change(task, Change::Observe { attempt: task.attempt_number(), sightings: vec![(position, sighting)] })
}

fn release(task: &mut Task) -> TaskState {
    change(task, Change::Release { attempt: task.attempt_number() });
    task.state()
}

#[test]
fn a_program_first_seen_after_its_exit_has_all_its_events_in_order() {
    let mut task = submitted(0, true);
    start(&mut task, 1);
    let messages: Vec<_> =
        see(&mut task, 0, exited(0, Cause::of_exit(0))).into_iter().map(|event| event.message).collect();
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
    assert_eq!((release(&mut task), task.exit_code), (TaskState::Succeeded, Some(0)));
}

#[test]
fn an_obstacle_that_has_passed_has_no_say_in_the_outcome() {
    use Reason::*;
    for reason in [LauncherUnavailable, Unschedulable, VolumeProblem, ImageUnavailable, Unspecified] {
        let mut task = submitted(0, true);
        start(&mut task, 1);
        see(&mut task, 0, Sighting { obstacle: Some(Cause::new(reason, "waits")), ..Sighting::default() });
        see(&mut task, 0, exited(0, Cause::of_exit(0)));
        assert_eq!((release(&mut task), task.faults), (TaskState::Succeeded, 0), "{reason:?}");
    }
}

#[test]
fn failures_and_faults_spend_separate_budgets_and_back_off() {
    let evicted = || exited(0, Cause::new(Reason::Evicted, "was evicted"));
    let failed = || exited(3, Cause::of_exit(3));
    for (last, exit_code) in [(evicted(), None), (failed(), Some(3))] {
        let mut task = submitted(1, true);
        for (sighting, wait) in [(evicted(), 10), (failed(), 20), (evicted(), 40)] {
            start(&mut task, 1);
            see(&mut task, 0, sighting);
            assert_eq!(release(&mut task), TaskState::Queued);
            assert_eq!(task.retry_time.unwrap().seconds - NOW.as_second(), wait);
        }
        assert_eq!((task.retries, task.faults), (1, 2));
        start(&mut task, 1);
        see(&mut task, 0, last);
        assert_eq!((release(&mut task), task.exit_code), (TaskState::Failed, exit_code));
    }
}

fn lost_node() -> Sighting {
    Sighting::ended(Cause::new(Reason::NodeLost, "lost its node n2"))
}

#[test]
fn a_lost_node_replaces_the_failure_that_it_caused_and_gives_back_the_retry() {
    for max_retries in [0, 1] {
        let mut task = submitted(max_retries, true);
        start(&mut task, 2);
        see(&mut task, 0, exited(1, Cause::of_exit(1)));
        see(&mut task, 1, Sighting { verdict: Some(Cause::new(Reason::ReplicaLost, "was deleted")), ..running() });
        see(&mut task, 1, lost_node());
        assert_eq!(release(&mut task), TaskState::Queued);
        assert_eq!((task.retries, task.faults, task.exit_code), (0, 1, None));
        assert_eq!([task.reason(), task.attempts[0].reason()], [Reason::NodeLost; 2]);
    }
}

#[test]
fn a_kill_holds_even_if_the_failure_before_it_turns_out_to_be_a_lost_node() {
    let mut task = submitted(0, true);
    start(&mut task, 2);
    see(&mut task, 0, exited(1, Cause::of_exit(1)));
    change(&mut task, Change::Kill { by: "ana".into() });
    see(&mut task, 1, lost_node());
    assert_eq!(release(&mut task), TaskState::Killed);
}

#[test]
fn announced_disruptions_cost_nothing_however_many_there_are() {
    let mut task = submitted(0, true);
    for _ in 0..10 {
        start(&mut task, 1);
        see(&mut task, 0, Sighting { is_announced: true, ..exited(0, Cause::new(Reason::Evicted, "was evicted")) });
        assert_eq!((release(&mut task), task.faults, task.retry_time), (TaskState::Queued, 0, None));
    }
}

#[test]
fn the_count_of_faults_starts_again_after_an_attempt_has_run_for_an_hour() {
    let mut task = submitted(0, true);
    for (minutes, faults) in [(0, 1), (59, 2), (60, 1), (0, 2)] {
        start(&mut task, 1);
        see(&mut task, 0, running());
        let end_time = Some(time::after(NOW, Duration::from_secs(60 * minutes)));
        see(&mut task, 0, Sighting { end_time, ..lost_node() });
        assert_eq!((release(&mut task), task.faults), (TaskState::Queued, faults));
    }
}

#[test]
fn once_the_chief_has_succeeded_the_job_waits_for_its_evaluator_and_succeeds_whatever_follows() {
    let interrupt = |reason| Change::Interrupt { attempt: 1, cause: Cause::new(reason, "Time is up.") };
    let observe = |sighting| Change::Observe { attempt: 1, sightings: vec![(1, sighting)] };
    let endings = [
        observe(exited(0, Cause::of_exit(0))),
        observe(exited(1, Cause::of_exit(1))),
        observe(lost_node()),
        interrupt(Reason::Preempted),
        interrupt(Reason::RunTimeExceeded),
    ];
    for ending in endings {
        let mut task = submitted(1, true);
        task.spec.as_mut().unwrap().tensorflow = Some(Default::default());
        start(&mut task, 2);
        task.attempts[0].replicas[1].role = "evaluator".into();
        see(&mut task, 1, running());
        see(&mut task, 0, exited(0, Cause::of_exit(0)));
        assert_eq!(task.state(), TaskState::Running);
        change(&mut task, ending.clone());
        assert_eq!((release(&mut task), task.exit_code), (TaskState::Succeeded, Some(0)), "{ending:?}");
    }
}

#[test]
fn an_evaluator_that_starts_after_its_chief_has_succeeded_is_waited_for_too() {
    let mut task = submitted(1, true);
    task.spec.as_mut().unwrap().tensorflow = Some(Default::default());
    start(&mut task, 2);
    task.attempts[0].replicas[1].role = "evaluator".into();
    see(&mut task, 0, running());
    see(&mut task, 0, exited(0, Cause::of_exit(0)));
    assert_eq!(task.state(), TaskState::Starting);
    see(&mut task, 1, running());
    assert!(task.state() == TaskState::Running && task.message.contains("Waiting for the evaluator"), "{task:?}");
    see(&mut task, 1, exited(0, Cause::of_exit(0)));
    assert_eq!(release(&mut task), TaskState::Succeeded);
}

#[test]
fn a_preempted_job_that_exits_0_is_requeued_at_no_cost() {
    let mut task = submitted(0, true);
    start(&mut task, 1);
    see(&mut task, 0, running());
    change(&mut task, Change::Interrupt { attempt: 1, cause: Cause::new(Reason::Preempted, "Preempted") });
    see(&mut task, 0, exited(0, Cause::new(Reason::ReplicaLost, "was deleted")));
    assert_eq!(release(&mut task), TaskState::Queued);
    assert_eq!((task.retries, task.faults, task.retry_time), (0, 0, None));
    assert_eq!(task.attempts[0].replicas[0].reason(), Reason::Stopped);
}

#[test]
fn work_that_finished_before_a_pause_reached_it_has_succeeded() {
    let mut task = submitted(0, true);
    start(&mut task, 1);
    change(&mut task, Change::Pause { by: "ana".into() });
    see(&mut task, 0, exited(0, Cause::of_exit(0)));
    assert_eq!(release(&mut task), TaskState::Succeeded);
}

#[test]
fn the_first_failure_is_named_and_not_those_it_caused() {
    let mut task = submitted(0, true);
    start(&mut task, 2);
    see(&mut task, 1, exited(7, Cause::of_exit(7)));
    see(&mut task, 0, exited(1, Cause::of_exit(1)));
    assert_eq!((task.message.as_str(), task.exit_code), ("Replica main-1 exited with code 7. See its log.", Some(7)));
}

/// Sees the replicas exit with these codes, at these seconds, in one look.
fn see_exits(task: &mut Task, exits: &[(usize, i32, u64)]) {
    let sighting = |&(position, code, second): &(_, _, _)| {
        let (end_time, node) = (Some(time::after(NOW, Duration::from_secs(second))), format!("n{position}"));
        (position, Sighting { end_time, node, ..exited(code, Cause::of_exit(code)) })
    };
    change(task, Change::Observe { attempt: task.attempt_number(), sightings: exits.iter().map(sighting).collect() });
}

#[test]
fn of_failures_that_are_seen_together_a_fault_or_else_the_earliest_is_named_with_its_node() {
    let mut task = submitted(0, true);
    start(&mut task, 3);
    let mut evicted = task.clone();
    see_exits(&mut task, &[(0, 1, 5), (1, 7, 4), (2, 1, 6)]);
    assert_eq!((task.exit_code, &*task.attempts[0].failed_node), (Some(7), "n1"));
    let sightings =
        vec![(0, exited(1, Cause::of_exit(1))), (2, exited(143, Cause::new(Reason::Evicted, "was evicted")))];
    change(&mut evicted, Change::Observe { attempt: 1, sightings });
    assert_eq!((release(&mut evicted), evicted.retries, evicted.faults), (TaskState::Queued, 0, 1));
}

#[test]
fn last_words_tell_who_failed_first_unless_they_are_old_or_its_first() {
    let at = |millis| Some(time::after(NOW, Duration::from_millis(millis)));
    // Each is the time of its last output and of its end. The second one is the cause.
    for times in [[(9600, 9000), (9400, 10_000)], [(5000, 10_000), (9400, 9000)], [(10, 1000), (20, 0)]] {
        let mut task = submitted(0, true);
        start(&mut task, 2);
        let sighting = |(code, (written, end))| Sighting {
            last_output: at(written),
            end_time: at(end),
            ..exited(code, Cause::of_exit(code))
        };
        change(
            &mut task,
            Change::Observe { attempt: 1, sightings: (1..).zip(times).map(sighting).enumerate().collect() },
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
    for (looks, expected) in cases {
        let mut task = submitted(1, true);
        task.spec.as_mut().unwrap().tensorflow = Some(Default::default());
        start(&mut task, 3);
        (0..3).for_each(|position| drop(see(&mut task, position, running())));
        looks.iter().for_each(|exits| see_exits(&mut task, exits));
        assert_eq!(release(&mut task), expected, "{looks:?}");
    }
}

#[test]
fn an_obstacle_shows_in_the_status_once_and_goes_when_the_replica_moves_on() {
    let mut task = submitted(0, true);
    start(&mut task, 1);
    let obstacle = Some(Cause::new(Reason::Unschedulable, "has no node: 0/1 nodes are available"));
    let stuck = Sighting { state: ReplicaState::Created, obstacle, ..Sighting::default() };
    assert_eq!(see(&mut task, 0, stuck.clone()).len(), 1);
    assert_eq!(see(&mut task, 0, stuck), []);
    assert_eq!(task.reason(), Reason::Unschedulable);
    see(&mut task, 0, Sighting { state: ReplicaState::Placed, node: "n1".into(), ..Sighting::default() });
    assert_eq!((task.reason(), task.message.as_str()), (Reason::Unspecified, "Replica main-0 was placed on n1."));
}

#[test]
fn a_task_that_launched_nothing_pauses_and_dies_at_once() {
    let mut task = submitted(0, false);
    change(&mut task, Change::Pause { by: "ana".into() });
    assert_eq!(task.state(), TaskState::Paused);
    change(&mut task, Change::Resume(approval(false)));
    assert_eq!(task.state(), TaskState::Unapproved);
    change(&mut task, Change::Approve { by: None });
    assert!(delete(&task, "ana", NOW).is_err());
    change(&mut task, Change::Kill { by: "ana".into() });
    assert_eq!(task.state(), TaskState::Killed);
    assert!(delete(&task, "ana", NOW).is_ok());
}

#[test]
fn the_scheduler_hears_of_a_replica_on_another_node_and_of_a_queued_tensorboard_whose_logs_move() {
    use serde_json::json;

    use crate::domain::fixtures::{NOW, message};
    let states = |mut task: Task, change| {
        let events = apply(&mut task, change, RULES, NOW).unwrap();
        events.iter().filter(|event| event.r#type() == EventType::State).count()
    };
    let starting =
        json!({"state": "TASK_STATE_STARTING", "attempts": [{"number": 1, "replicas": [{"assignedNode": "n1"}]}]});
    let board = json!({"state": "TASK_STATE_QUEUED", "logFolders": [{"node": "n1"}]});
    for (node, expected) in [("n1", 0), ("n2", 1)] {
        let sightings = vec![(0, Sighting { node: node.into(), ..Sighting::default() })];
        assert_eq!(states(message(starting.clone()), Change::Observe { attempt: 1, sightings }), expected);
        let job: Task = message(json!({"startTime": NOW.to_string(), "logFolders": [{"node": node}]}));
        assert_eq!(states(message(board.clone()), Change::Follow(job.into())), expected);
    }
}
