//! What holds after any sequence of changes, however late or senseless.

use proptest::{prelude::*, test_runner::RngSeed};

use super::{tests::*, *};
use crate::proto::{ReplicaState, TaskState};

const MAX_RETRIES: i32 = 2;

fn sighting() -> impl Strategy<Value = Sighting> {
    let cause = |reason| Cause::new(reason, "x");
    prop::sample::select(vec![
        Sighting { state: ReplicaState::Created, obstacle: Some(cause(Reason::Unschedulable)), ..Sighting::default() },
        Sighting { state: ReplicaState::Pulling, node: "n1".into(), warnings: vec!["w".into()], ..Sighting::default() },
        Sighting { obstacle: Some(cause(Reason::LauncherUnavailable)), ..Sighting::default() },
        running(),
        running(),
        Sighting { verdict: Some(cause(Reason::Evicted)), ..running() },
        exited(0, Cause::of_exit(0)),
        exited(0, Cause::of_exit(0)),
        exited(0, cause(Reason::ReplicaLost)),
        exited(1, Cause::of_exit(1)),
        Sighting::ended(cause(Reason::NodeLost)),
    ])
}

/// The attempt in a change counts back from the task's latest; `None` stands for an admission.
fn change() -> impl Strategy<Value = Option<Change>> {
    let age = || prop::sample::select(vec![0, 0, 0, 0, 1]);
    let reason = prop::sample::select(vec![Reason::Preempted, Reason::Preempted, Reason::StartDeadline]);
    prop_oneof![
        12 => Just(None),
        3 => Just(Some(Change::Approve { by: None })),
        1 => (1..3).prop_map(|priority| Some(Change::Prioritize { priority, by: "ana".into() })),
        2 => Just(Some(Change::Pause { by: "ana".into() })),
        6 => any::<bool>().prop_map(|approved| Some(Change::Resume(approval(approved)))),
        1 => Just(Some(Change::Kill { by: "ana".into() })),
        2 => any::<bool>().prop_map(|held| Some(Change::Hold(held.then(|| Cause::new(Reason::ExceedsCapacity, "x"))))),
        24 => (age(), prop::collection::vec((0..3usize, sighting()), 1..3))
            .prop_map(|(attempt, sightings)| Some(Change::Observe { attempt, sightings })),
        2 => (age(), reason).prop_map(|(attempt, reason)| Some(Change::Interrupt { attempt, cause: Cause::new(reason, "x") })),
        8 => age().prop_map(|attempt| Some(Change::Release { attempt })),
    ]
}

fn is_edge(from: TaskState, to: TaskState) -> bool {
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

fn check_step(before: &Task, change: &Change, after: &Task, events: &[Event]) {
    let (mut state, mut ready) = (before.state(), before.ready);
    for event in events {
        match event.r#type() {
            EventType::State => assert!(is_edge(std::mem::replace(&mut state, event.state()), event.state())),
            EventType::Readiness => assert_ne!(std::mem::replace(&mut ready, event.ready), event.ready),
            _ => {}
        }
        assert_eq!((event.state(), event.ready), (state, ready));
    }
    assert_eq!((after.state(), after.ready), (state, ready), "the events tell every change");

    assert_eq!(after.ready, after.state() == TaskState::Running);
    assert_eq!(after.end_time.is_some(), after.state().has_ended());
    assert_eq!(after.state().is_live(), after.attempts.last().is_some_and(|attempt| attempt.end_time.is_none()));
    assert!(after.retries <= MAX_RETRIES && after.faults <= i32::from(RULES.max_faults) + 1);
    if !matches!(after.state(), TaskState::Starting | TaskState::Running) {
        assert!(after.reason() != Reason::Unspecified && !after.message.is_empty());
    }
    if matches!(after.state(), TaskState::Starting | TaskState::Running) {
        assert!(after.attempts[0].replicas.iter().any(|it| it.state() != ReplicaState::Exited), "it waits for nothing");
    }
    if before.state().has_ended() {
        assert_eq!(after, before, "an end is final");
    }
    if before.state().is_live() && !after.state().is_live() {
        assert!(matches!(change, Change::Release { .. }), "resources are held until everything is gone");
    }
    if let (Some(old), Some(new)) = (before.attempts.last(), after.attempts.last()) {
        let finished = old.replicas.iter().all(|replica| replica.reason() == Reason::Completed);
        assert!(!finished || new.number == old.number, "finished work never runs again");
        let forward = old.replicas.iter().zip(&new.replicas).all(|(old, new)| old.state <= new.state);
        assert!(forward || new.number == old.number + 1);
    }
    if after.state() == TaskState::Succeeded {
        assert!(after.attempts[0].replicas.iter().all(|replica| replica.exit_code == Some(0)));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, cases: 400, ..ProptestConfig::default() })]

    #[test]
    fn every_history_keeps_the_invariants_and_can_be_ended(
        approved: bool,
        replicas in 1..3usize,
        changes in prop::collection::vec(change(), 0..60),
    ) {
        let mut task = submitted(MAX_RETRIES, approved);
        for change in changes {
            let mut change = change.unwrap_or_else(|| admit(&task, replicas));
            if let Change::Observe { attempt, .. } | Change::Interrupt { attempt, .. } | Change::Release { attempt } = &mut change {
                *attempt = task.attempt_number() - *attempt;
            }
            let before = task.clone();
            let Ok(events) = apply(&mut task, change.clone(), RULES, NOW) else {
                assert_eq!(task, before, "a refusal changes nothing");
                continue;
            };
            check_step(&before, &change, &task, &events);

            let mut repeated = task.clone();
            let events = apply(&mut repeated, change, RULES, NOW).unwrap_or_default();
            assert_eq!((events, repeated.state, repeated.retries, repeated.faults), (vec![], task.state, task.retries, task.faults));
        }
        let attempt = task.attempt_number();
        for change in [Change::Kill { by: "ana".into() }, Change::Release { attempt }] {
            apply(&mut task, change, RULES, NOW).unwrap();
        }
        assert!(task.state().has_ended());
    }
}
