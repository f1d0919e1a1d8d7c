//! Quotas, and who goes first.

use super::*;
use crate::support::{assert_contains, world::timestamp_at};

#[test]
fn priority_goes_before_age_within_a_virtual_cluster_and_is_never_compared_across_them() {
    let mut scene = Scene::new(&[1], &[any(1), any(1)]);
    scene.submit(1, 1, plain());
    scene.submit(2, 1, json!({"priority": 1}));
    scene.submit(1, 1, json!({"priority": 1000}));
    assert_eq!(
        (scene.pass(0), scene.end(1), scene.end(2)),
        (vec!["start 1".into()], vec!["start 2".into()], vec!["start 0".into()])
    );
}

#[test]
fn the_owner_who_has_lately_used_less_goes_first_and_old_use_fades() {
    for (pause, first) in [(0, "ben"), (5 * 24 * HOUR, "ana")] {
        let mut scene = Scene::new(&[8], &[any(8)]);
        for (owner, length, pause) in [("ana", 4 * HOUR, pause), ("ben", HOUR, 0)] {
            let job = scene.start(1, 8, json!({"owner": owner}));
            scene.pass(length);
            scene.end(job);
            scene.pass(pause);
        }
        scene.submit(1, 8, json!({"owner": if first == "ana" { "ben" } else { "ana" }}));
        scene.submit(1, 8, json!({"owner": first}));
        assert_eq!(scene.pass(0), ["start 3"]);
    }
}

#[test]
fn owners_take_turns_within_one_round_but_not_against_a_priority() {
    let mut scene = Scene::new(&[5], &[any(8)]);
    scene.submit_all(1, &[1; 4], plain());
    scene.submit_all(1, &[1; 4], json!({"owner": "ben"}));
    scene.submit(1, 1, json!({"priority": 101}));
    assert_eq!(scene.pass(0), ["start 8", "start 4", "start 0", "start 5", "start 1"]);
}

#[test]
fn a_team_at_its_quota_holds_up_neither_other_teams_nor_its_own_work_without_gpus() {
    let mut scene = Scene::new(&[8], &[json!({"gpus": {"any": 2}, "cpu": "3", "memory": "2Gi"}), any(2)]);
    scene.submit_all(1, &[2, 2], plain());
    scene.submit(2, 2, plain());
    scene.submit_all(1, &[0, 0], json!({"resources": {"cpu": "2"}}));
    scene.submit_all(1, &[0, 0], json!({"resources": {"memory": "2Gi"}}));
    assert_eq!(scene.pass(0), ["start 0", "start 2", "start 3", "start 5"]);
    assert_eq!([scene.end(0), scene.end(3), scene.end(5)].concat(), ["start 1", "start 4", "start 6"]);
}

#[test]
fn a_team_with_a_quota_goes_before_one_that_was_promised_nothing() {
    let mut scene = Scene::new(&[1], &[json!({}), any(1)]);
    scene.submit(1, 1, plain());
    scene.submit(2, 1, plain());
    assert_eq!(scene.pass(0), ["start 1"]);
}

#[test]
fn a_task_that_names_no_type_takes_any_for_which_there_is_quota() {
    let nodes = [gpu_node("n0", "a100", 8), gpu_node("n1", "h100", 8), gpu_node("n2", "t4", 8)];
    let mut scene = Scene::on(nodes, &[json!({"gpus": {"a100": 2, "t4": 4}})]);
    scene.submit_all(1, &[4, 2, 1], plain());
    assert_eq!(scene.pass(0), ["start 0", "start 1"]);
    assert_eq!((scene.place(0), scene.place(1)), (("t4", "n2".into()), ("a100", "n0".into())));
    let named = scene.start(1, 8, json!({"preemptible": true, "resources": {"gpuType": "h100"}}));
    assert_eq!(scene.place(named), ("h100", "n1".into()));
}

#[test]
fn what_is_idle_is_borrowed_in_proportion_to_quota_and_up_to_a_cap() {
    let mut scene =
        Scene::new(&[8; 6], &[any(4), any(8), json!({"gpus": {"any": 12}, "preemptibleGpus": 3}), json!({})]);
    scene.submit_all(1, &[1; 4], plain());
    [4, 1, 2, 3].into_iter().for_each(|vc| scene.submit_all(vc, &[1; 50], preemptible()));
    scene.pass(0);
    assert_eq!([1, 2, 3, 4].map(|vc| scene.gpus_of(vc)), [15, 30, 3, 0]);
}

#[test]
fn q2_a_lowered_quota_or_a_drain_sets_a_task_aside_which_then_blocks_and_evicts_nobody() {
    let mut scene = Scene::new(&[8], &[any(8), any(0)]);
    scene.start(1, 1, plain());
    scene.start(2, 4, preemptible());
    let large = scene.submit(1, 8, plain());
    assert_eq!(scene.pass(HOUR), ["reserve 2"]);
    scene.set_vc(1, json!({"quota": any(4)}));
    assert_contains(
        scene.pass(HOUR).concat(),
        "aside 2: It cannot start: it needs 8 GPUs, and its virtual cluster's quota is 4 GPUs",
    );
    scene.start(1, 3, plain());
    assert_eq!([scene.end(0), scene.end(3)].concat(), NOTHING);
    scene.set_vc(1, json!({"quota": any(8), "drained": true}));
    assert_contains(scene.pass(0).concat(), "aside 2: Its virtual cluster is drained");
    scene.set_vc(1, json!({"quota": any(8)}));
    assert_eq!(scene.pass(MINUTE), [format!("evict [1] for {large}"), format!("start {large}")]);
}

#[test]
fn a_task_that_backs_off_lets_others_pass_and_then_takes_its_old_place() {
    let mut scene = Scene::new(&[1], &[any(1)]);
    scene.submit_all(1, &[1, 1, 1], plain());
    scene.0.enqueue(0, Default::default(), Some(timestamp_at(MINUTE)));
    assert_eq!([scene.pass(MINUTE), scene.end(1)].concat(), ["start 1", "start 0"]);
    scene.0.enqueue(2, Default::default(), Some(timestamp_at(2 * MINUTE)));
    assert_eq!((scene.end(0), scene.pass(MINUTE)), (vec![], vec!["start 2".into()]));
}
