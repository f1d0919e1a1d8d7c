//! Checks the invariants that the state machine keeps after any sequence of changes, however late or senseless.

use proptest::{prelude::*, test_runner::RngSeed};

use super::{tests::*, *};
use crate::proto::{ReplicaState, TaskState};

const MAX_RETRIES: i32 = 2;

fn any_observation() -> impl Strategy<Value = ReplicaObservation> {
    let cause = |reason| Cause::new(reason, "x");
    prop::sample::select(vec![
        ReplicaObservation {
            state: ReplicaState::Created,
            start_obstacle: Some(cause(Reason::Unschedulable)),
            ..ReplicaObservation::default()
        },
        ReplicaObservation {
            state: ReplicaState::Pulling,
            node: "n1".into(),
            warnings: vec!["w".into()],
            ..ReplicaObservation::default()
        },
        ReplicaObservation {
            start_obstacle: Some(cause(Reason::LauncherUnavailable)),
            ..ReplicaObservation::default()
        },
        running_observation(),
        running_observation(),
        ReplicaObservation { end_cause: Some(cause(Reason::Evicted)), ..running_observation() },
        exited_observation(0, Cause::from_exit_code(0)),
        exited_observation(0, Cause::from_exit_code(0)),
        exited_observation(0, cause(Reason::ReplicaLost)),
        exited_observation(1, Cause::from_exit_code(1)),
        ReplicaObservation::ended(cause(Reason::NodeLost)),
    ])
}

/// Generates a change, or `None` for the admission of the next attempt. The change's `attempt` counts back from the
/// latest attempt, and the test turns it into an attempt's number: 0 is the latest attempt, and 1 the attempt before
/// it.
fn any_change() -> impl Strategy<Value = Option<TaskChange>> {
    let age = || prop::sample::select(vec![0, 0, 0, 0, 1]);
    let reason = prop::sample::select(vec![Reason::Preempted, Reason::Preempted, Reason::StartDeadline]);
    prop_oneof![
        12 => Just(None),
        3 => Just(Some(TaskChange::Approve { by: None })),
        1 => (1..3).prop_map(|priority| Some(TaskChange::SetPriority { priority, by: "ana".into() })),
        2 => Just(Some(TaskChange::Pause { by: "ana".into() })),
        6 => any::<bool>().prop_map(|approved| Some(TaskChange::Resume(approval(approved)))),
        1 => Just(Some(TaskChange::Kill { by: "ana".into() })),
        2 => any::<bool>().prop_map(|is_set_aside| {
            Some(TaskChange::SetWaitReason(is_set_aside.then(|| Cause::new(Reason::ExceedsCapacity, "x"))))
        }),
        24 => (age(), prop::collection::vec((0..3usize, any_observation()), 1..3))
            .prop_map(|(attempt, observations)| Some(TaskChange::Observe { attempt, observations })),
        2 => (age(), reason)
            .prop_map(|(attempt, reason)| Some(TaskChange::Interrupt { attempt, cause: Cause::new(reason, "x") })),
        8 => age().prop_map(|attempt| Some(TaskChange::ReleaseAttempt { attempt, checkpoint_time: None })),
    ]
}

fn is_allowed_transition(from: TaskState, to: TaskState) -> bool {
    use TaskState::*;
    match from {
        Unapproved => matches!(to, Queued | Paused | Killed),
        Queued => matches!(to, Queued | Starting | Paused | Killed | Failed),
        Starting => matches!(to, Running | Stopping),
        Running => to == Stopping,
        Stopping => matches!(to, Stopping | Queued | Paused | Succeeded | Failed | Killed),
        Paused => matches!(to, Unapproved | Queued | Killed),
        Succeeded | Failed | Killed | Unspecified => false,
    }
}

/// Asserts what must hold after `change` has turned the task `before` into `after` and caused `events`.
fn check_transition_invariants(before: &Task, change: &TaskChange, after: &Task, events: &[Event]) {
    let mut state = before.state();
    let mut ready = before.ready;
    for event in events {
        match event.r#type() {
            EventType::State => {
                assert!(is_allowed_transition(state, event.state()));
                state = event.state();
            }
            EventType::Readiness => {
                assert_ne!(ready, event.ready);
                ready = event.ready;
            }
            _ => {}
        }
        assert_eq!((event.state(), event.ready), (state, ready));
    }
    assert_eq!((after.state(), after.ready), (state, ready), "the events tell every change");

    assert_eq!(after.ready, after.state() == TaskState::Running);
    assert_eq!(after.end_time.is_some(), after.state().has_ended());
    assert_eq!(after.state().is_live(), after.attempts.last().is_some_and(|attempt| attempt.end_time.is_none()));
    assert!(after.retries <= MAX_RETRIES && after.faults <= i32::from(RETRY_POLICY.max_faults) + 1);
    if !matches!(after.state(), TaskState::Starting | TaskState::Running) {
        assert!(after.reason() != Reason::Unspecified && !after.message.is_empty());
    }
    if matches!(after.state(), TaskState::Starting | TaskState::Running) {
        assert!(
            after.attempts[0].replicas.iter().any(|replica| replica.state() != ReplicaState::Exited),
            "it waits for nothing"
        );
    }
    if before.state().has_ended() {
        assert_eq!(after, before, "an end is final");
    }
    if before.state().is_live() && !after.state().is_live() {
        assert!(matches!(change, TaskChange::ReleaseAttempt { .. }), "resources are held until everything is gone");
    }
    if let (Some(old), Some(new)) = (before.attempts.last(), after.attempts.last()) {
        let has_finished = old.replicas.iter().all(|replica| replica.reason() == Reason::Completed);
        assert!(!has_finished || new.number == old.number, "finished work never runs again");
        let states_only_advance = old.replicas.iter().zip(&new.replicas).all(|(old, new)| old.state <= new.state);
        assert!(states_only_advance || new.number == old.number + 1);
    }
    if after.state() == TaskState::Succeeded {
        assert!(after.attempts[0].replicas.iter().all(|replica| replica.exit_code == Some(0)));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(7),
        failure_persistence: None,
        cases: 400,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_history_keeps_the_invariants_and_can_be_ended(
        approved: bool,
        replicas in 1..3usize,
        changes in prop::collection::vec(any_change(), 0..60),
    ) {
        let mut task = submitted_task(MAX_RETRIES, approved);
        for change in changes {
            let mut change = change.unwrap_or_else(|| admit_change(&task, replicas));
            if let TaskChange::Observe { attempt, .. }
            | TaskChange::Interrupt { attempt, .. }
            | TaskChange::ReleaseAttempt { attempt, .. } = &mut change
            {
                *attempt = task.attempt_number() - *attempt;
            }
            let before = task.clone();
            let Ok(events) = apply(&mut task, change.clone(), RETRY_POLICY, NOW) else {
                assert_eq!(task, before, "a refusal changes nothing");
                continue;
            };
            check_transition_invariants(&before, &change, &task, &events);

            // Applying the same change again does nothing.
            let mut repeated = task.clone();
            let events = apply(&mut repeated, change, RETRY_POLICY, NOW).unwrap_or_default();
            assert_eq!(
                (events, repeated.state, repeated.retries, repeated.faults),
                (vec![], task.state, task.retries, task.faults)
            );
        }

        let attempt = task.attempt_number();
        let release = TaskChange::ReleaseAttempt { attempt, checkpoint_time: None };
        for change in [TaskChange::Kill { by: "ana".into() }, release] {
            apply(&mut task, change, RETRY_POLICY, NOW).unwrap();
        }
        assert!(task.state().has_ended());
    }
}
