//! Who gives way, when, and to whom.

use marshalyard::{domain::cluster::shape::TaskShape, scheduler::SchedulingRequest};

use super::*;

#[test]
fn q3_nothing_is_evicted_unless_the_whole_task_then_fits() {
    let mut scene = Scene::new(&[8, 8], &[any(2), any(16)]);
    for node in ["n0", "n1"] {
        scene.start(1, 1, on(node));
        scene.start(1, 7, both(preemptible(), on(node)));
    }
    scene.submit(2, 8, plain());
    scene.submit(2, 7, json!({"pytorch": {"nodes": 2}, "resources": {"cpu": "65"}}));
    assert!(!scene.pass(HOUR).concat().contains("evict"));
    assert_eq!([scene.end(2), scene.pass(SECOND)].concat(), ["evict [3] for 4", "start 4"]);
}

#[test]
fn q3_the_victims_are_on_one_node_and_lose_the_least_work_there_is_to_lose() {
    // By age and GPUs, they would lose 240 and 40 on n0, and 150, 20, 20 and 10 on n1.
    for (need, victims) in [(1, "[5]"), (2, "[4]"), (3, "[4, 5]"), (4, "[2]"), (5, "[3, 4, 5]"), (8, "[1, 3, 4, 5]")] {
        let mut scene = Scene::new(&[8, 8], &[any(0), any(8)]);
        for (gpus, node, pause) in
            [(4, "n0", 10), (3, "n1", 40), (4, "n0", 0), (2, "n1", 0), (2, "n1", 0), (1, "n1", 10)]
        {
            scene.start(1, gpus, both(preemptible(), on(node)));
            scene.pass(pause * MINUTE);
        }
        let heir = scene.submit(2, need, plain());
        assert_eq!(scene.pass(SECOND), [format!("evict {victims} for {heir}"), format!("start {heir}")]);
    }
}

#[test]
fn one_gang_is_evicted_where_that_loses_less_than_many_small_jobs() {
    let mut scene = Scene::new(&[8; 4], &[any(0), any(16)]);
    scene.submit_all(1, &[8, 8], preemptible());
    scene.pass(10 * MINUTE);
    scene.start(1, 8, json!({"preemptible": true, "pytorch": {"nodes": 2}}));
    scene.pass(30 * MINUTE);
    scene.submit(2, 8, json!({"pytorch": {"nodes": 2}}));
    assert_eq!(scene.pass(SECOND), ["evict [2] for 3", "start 3"]);
}

#[test]
fn q4_what_a_quick_victim_frees_is_held_until_the_slow_one_has_gone() {
    let mut scene = Scene::new(&[8], &[any(4), any(8)]);
    scene.submit_all(1, &[4, 4], preemptible());
    scene.0.jobs[1].stop_duration = 30 * SECOND;
    scene.pass(MINUTE);
    scene.submit(2, 8, plain());
    assert_eq!(scene.pass(0), ["evict [0, 1] for 2"]);
    scene.submit(1, 1, json!({"maxRunTime": "1s"}));
    scene.submit(2, 1, json!({"priority": 1000}));
    assert_eq!((scene.pass(29 * SECOND), scene.pass(HOUR)), (vec![], vec!["start 2".into()]));
    assert_eq!((scene.0.jobs[0].attempts, scene.0.jobs[1].attempts), (1, 1));
}

#[test]
fn a_victim_keeps_its_place_in_the_queue() {
    let mut scene = Scene::new(&[1], &[any(0), any(1)]);
    scene.submit_all(1, &[1, 1], preemptible());
    scene.pass(MINUTE);
    scene.submit(2, 1, plain());
    assert_eq!([scene.pass(MINUTE), scene.end(2)].concat(), ["evict [0] for 2", "start 2", "start 0"]);
}

#[test]
fn a_task_is_not_evicted_before_its_minimum_run_time_or_when_it_is_about_to_end() {
    let mut scene = Scene::new(&[8], &[any(0), any(8)]);
    scene.start(1, 8, preemptible());
    scene.submit(2, 8, plain());
    assert_eq!((scene.pass(10 * SECOND - 1), scene.pass(1)), (vec![], vec!["evict [0] for 1".into()]));

    let mut scene = Scene::new(&[8], &[any(0), any(8)]);
    scene.start(1, 8, json!({"preemptible": true, "maxRunTime": "1m"}));
    scene.pass(50 * SECOND);
    scene.submit(2, 8, plain());
    assert_eq!(scene.pass(10 * SECOND), ["start 1"]);
}

#[test]
fn a_stream_of_young_borrowers_cannot_keep_a_team_from_its_quota() {
    let mut scene = Scene::new(&[8], &[any(0), any(8)]);
    for _ in 0..8 {
        scene.start(1, 1, preemptible());
        scene.pass(SECOND);
    }
    let heir = scene.submit(2, 8, plain());
    for job in 0..8 {
        scene.submit(1, 1, preemptible());
        assert_eq!(
            [scene.pass(SECOND), scene.end(job)].concat(),
            Vec::from_iter((job == 7).then(|| format!("start {heir}")))
        );
    }
}

#[test]
fn a_borrower_yields_to_a_higher_priority_only_of_its_own_virtual_cluster() {
    let mut scene = Scene::new(&[2], &[any(0), any(0)]);
    scene.start(1, 1, json!({"preemptible": true, "priority": 150}));
    scene.start(2, 1, json!({"preemptible": true, "priority": 1}));
    scene.submit(1, 1, json!({"preemptible": true, "priority": 150}));
    assert_eq!(scene.pass(HOUR), NOTHING);
    scene.submit(1, 1, json!({"preemptible": true, "priority": 151}));
    assert_eq!(scene.pass(HOUR), ["evict [0] for 3", "start 3"]);
}

#[test]
fn under_a_cap_a_higher_priority_takes_the_place_of_a_lower_one_once_that_is_gone() {
    let mut scene = Scene::new(&[8], &[json!({"preemptibleGpus": 2})]);
    scene.submit_all(1, &[1, 1], preemptible());
    scene.pass(MINUTE);
    scene.submit(1, 1, json!({"preemptible": true, "priority": 200}));
    assert_eq!((scene.pass(0), scene.pass(HOUR)), (vec!["evict [1] for 2".into()], vec!["start 2".into()]));
}

#[test]
fn preemptible_work_takes_back_its_teams_quota_but_no_more_and_never_anothers() {
    let mut scene = Scene::new(&[8], &[any(2), any(3), any(8)]);
    scene.submit_all(1, &[1; 8], preemptible());
    scene.pass(MINUTE);
    scene.submit_all(2, &[1; 8], preemptible());
    scene.pass(HOUR);
    assert_eq!([1, 2].map(|vc| scene.gpus_of(vc)), [5, 3]);
    scene.submit_all(3, &[1; 8], preemptible());
    scene.pass(HOUR);
    assert_eq!([1, 2, 3].map(|vc| scene.gpus_of(vc)), [2, 3, 3]);
}

#[test]
fn a_task_that_would_in_turn_evict_another_is_evicted_last() {
    let mut scene = Scene::new(&[3], &[any(0), any(1), any(1)]);
    scene.start(1, 1, preemptible());
    scene.pass(HOUR);
    scene.start(1, 1, json!({"preemptible": true, "priority": 200}));
    scene.start(2, 1, preemptible());
    scene.pass(MINUTE);
    scene.submit(3, 1, plain());
    assert_eq!(scene.pass(HOUR), ["evict [0] for 3", "start 3"]);
}

#[test]
fn a_task_whose_room_is_lost_while_it_waits_for_it_looks_again() {
    let mut scene = Scene::new(&[8, 8], &[any(0), any(8)]);
    scene.submit_all(1, &[8, 8], preemptible());
    scene.pass(MINUTE);
    scene.submit(2, 8, plain());
    assert_eq!(scene.pass(0), ["evict [0] for 2"]);
    scene.edit_node(0, |node| node.is_cordoned = true);
    assert_eq!(scene.pass(MINUTE), ["restore 2", "evict [1] for 2", "start 2"]);
}

#[test]
fn a_borrowers_reservation_does_not_keep_a_team_from_its_quota() {
    let mut scene = Scene::new(&[8], &[any(4), any(4)]);
    scene.start(1, 8, preemptible());
    scene.pass(HOUR);
    scene.submit_all(2, &[1; 4], preemptible());
    scene.pass(HOUR);
    assert_eq!((scene.gpus_of(2), scene.0.jobs[0].attempts), (4, 1));
}

#[test]
fn two_teams_do_not_take_turns_at_evicting_for_quota_and_for_priority() {
    let mut scene = Scene::new(&[8], &[any(4), any(4)]);
    for vc in [1, 2] {
        scene.submit(vc, 8, json!({"preemptible": true, "priority": 200, "maxRunTime": "1h"}));
        scene.submit(vc, 4, json!({"preemptible": true, "maxRunTime": "4h", "resources": {"cpu": "40"}}));
    }
    assert_eq!(scene.pass(HOUR).iter().filter(|told| told.starts_with("evict")).count(), 1);
}

#[test]
fn a_team_is_taken_below_its_quota_only_as_a_last_resort() {
    let mut scene = Scene::new(&[8], &[any(1), any(3), any(4)]);
    for vc in [1, 2] {
        scene.submit_all(vc, &[1; 4], preemptible());
        scene.pass(HOUR);
    }
    scene.submit(3, 4, plain());
    assert_eq!(scene.pass(HOUR), ["evict [1, 2, 3, 7] for 8", "start 8"]);
}

#[test]
fn under_a_cap_too_the_cheapest_set_is_evicted() {
    let mut scene = Scene::new(&[16], &[json!({"preemptibleGpus": 8})]);
    scene.submit_all(1, &[1; 4], preemptible());
    scene.pass(6 * MINUTE);
    scene.start(1, 4, preemptible());
    scene.pass(4 * MINUTE);
    scene.submit(1, 4, json!({"preemptible": true, "priority": 200}));
    assert_eq!(scene.pass(HOUR), ["evict [4] for 5", "start 5"]);
}

#[test]
fn a_task_that_its_namespace_has_refused_evicts_nobody_for_its_next_try() {
    let mut scene = Scene::new(&[8], &[any(0), any(8)]);
    scene.start(1, 8, preemptible());
    let task = message_from_json(
        json!({"spec": {"resources": {"gpus": 1}}, "attempts": [{"reason": "REASON_NAMESPACE_QUOTA"}]}),
    );
    let usual = scheduling_request(2, "ana", TaskKind::Job, message_from_json(json!({"resources": {"gpus": 1}})));
    scene.0.submit(
        SchedulingRequest { shape: TaskShape::from_task(&task).into(), ..(*usual).clone() }.into(),
        100,
        HOUR,
        0,
    );
    assert_eq!((scene.pass(HOUR), scene.end(0)), (vec![], vec!["start 1".into()]));
}

#[test]
fn another_teams_reservation_does_not_keep_a_higher_priority_from_the_place_of_a_lower_one() {
    for quota in [0, 4] {
        let mut scene = Scene::new(&[9], &[any(quota), any(4)]);
        scene.start(1, 4, preemptible());
        scene.submit_all(2, &[4, 2], preemptible());
        scene.pass(HOUR);
        scene.submit(1, 4, json!({"preemptible": true, "priority": 200}));
        assert_eq!(scene.pass(HOUR)[..1], ["evict [0] for 3"]);
        assert_eq!((scene.gpus_of(1), scene.0.jobs[3].attempts), (4, 1));
    }
}
