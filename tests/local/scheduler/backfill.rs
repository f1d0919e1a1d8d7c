//! Who may pass a task that cannot start yet.

use super::*;

#[test]
fn q1_a_large_job_starts_while_small_ones_keep_coming() {
    // Short of nodes, of quota, and as borrowers; from its own team and from another.
    for (nodes, vc, fields) in [
        (&[8][..], 1, plain()),
        (&[8], 2, plain()),
        (&[8, 8], 1, plain()),
        (&[8], 1, preemptible()),
        (&[8], 2, preemptible()),
    ] {
        let mut scene = Scene::new(nodes, &vec![if fields == plain() { any(8) } else { any(0) }; 2]);
        let small = |scene: &mut Scene| {
            let job = scene.submit(vc, 1, both(fields.clone(), json!({"owner": "ben"})));
            scene.0.jobs[job].run_duration = 30 * SECOND;
            scene.pass(5 * SECOND)
        };
        (0..8).for_each(|_| _ = small(&mut scene));
        let large = scene.submit(1, 8, fields.clone());
        let told = Vec::from_iter((0..40).flat_map(|_| small(&mut scene)));
        assert_eq!(told[12..], [format!("reserve {large}"), format!("start {large}")], "{nodes:?} {vc} {fields}");
        assert!(scene.0.jobs[large].started_at < Some(40 * SECOND + MINUTE + 30 * SECOND));
    }
}

/// Job 1 has a reservation for the node, in an hour.
fn reserved(gpus: u64) -> Scene {
    let mut scene = Scene::new(&[8], &[json!({}), json!({})]);
    scene.start(1, 4, json!({"maxRunTime": "61m"}));
    scene.submit(1, gpus, plain());
    assert_eq!(scene.pass(MINUTE), ["reserve 1"]);
    scene
}

#[test]
fn a_job_passes_a_reservation_if_it_ends_in_time_or_can_be_evicted_or_leaves_enough() {
    for (large, gpus, fields, passes) in [
        (8, 1, plain(), false),
        (8, 1, json!({"maxRunTime": "61m"}), false),
        (8, 1, json!({"maxRunTime": "60m"}), true),
        (8, 1, preemptible(), true),
        (8, 0, json!({"resources": {"cpu": "8"}}), true),
        (6, 2, plain(), true),
        (6, 3, plain(), false),
    ] {
        for vc in [1, 2] {
            let mut scene = reserved(large);
            scene.submit(vc, gpus, fields.clone());
            assert_eq!(scene.pass(0).contains(&"start 2".into()), passes, "{large} {gpus} {fields}");
            scene.pass(HOUR + SECOND);
            assert!(scene.0.jobs[1].started_at.is_some(), "{large} {gpus} {fields}");
        }
    }
}

#[test]
fn what_a_reservation_leaves_over_is_given_only_once() {
    let mut scene = reserved(6);
    scene.submit_all(1, &[1, 1, 1], plain());
    assert_eq!(scene.pass(MINUTE), ["start 2", "start 3"]);
}

#[test]
fn a_reservation_outlasts_an_owner_with_less_use_but_not_a_higher_priority() {
    let mut scene = reserved(8);
    scene.submit(1, 1, json!({"owner": "ben"}));
    assert_eq!(scene.pass(0), NOTHING);
    scene.submit(1, 1, json!({"priority": 101}));
    assert_eq!(scene.pass(0), ["start 3"]);
}

#[test]
fn only_the_nodes_that_are_closest_to_free_are_kept_and_not_one_with_a_notebook() {
    let mut scene = Scene::new(&[8, 8, 8], &[json!({})]);
    let notebook = message_from_json(both(on("n0"), json!({"resources": {"gpus": 1}})));
    scene.0.submit(scheduling_request(1, "ana", TaskKind::Notebook, notebook), 100, 24 * HOUR, SECOND);
    scene.submit(1, 3, on("n1"));
    scene.submit(1, 2, on("n2"));
    scene.pass(0);
    scene.submit(1, 8, plain());
    scene.pass(MINUTE);
    scene.submit_all(1, &[1; 18], plain());
    scene.pass(0);
    assert_eq!((scene.gpus_of(1), scene.end(2)), (18, vec!["start 3".into()]));
}

#[test]
fn a_task_that_only_other_peoples_pods_keep_out_reserves_nothing() {
    let mut scene = Scene::new(&[8], &[any(8)]);
    scene.edit_node(0, |node| node.used_by_other_pods.gpus = 1);
    scene.submit(1, 8, plain());
    assert_eq!(scene.pass(HOUR), NOTHING);
    scene.start(1, 7, plain());
}

#[test]
fn a_task_that_waits_for_other_gpus_does_not_cost_its_team_a_reservation() {
    let mut scene = Scene::on([gpu_node("n0", "a100", 8), gpu_node("n1", "t4", 1)], &[json!({}), json!({})]);
    let [a100, t4] = ["a100", "t4"].map(|gpu_type| json!({"resources": {"gpuType": gpu_type}}));
    scene.start(1, 1, t4.clone());
    scene.start(1, 4, a100.clone());
    scene.submit(1, 8, a100.clone());
    assert_eq!(scene.pass(MINUTE), ["reserve 2"]);
    scene.submit(2, 1, a100);
    scene.submit(1, 1, both(t4, json!({"priority": 200})));
    assert_eq!(scene.pass(HOUR), NOTHING);
}

#[test]
fn jobs_of_mixed_sizes_share_in_proportion_to_quota_over_time_too() {
    let mut scene = Scene::new(&[8; 12], &[any(8), any(24)]);
    for index in 0..1200 {
        let job = scene.submit(index % 2 + 1, [1, 8, 2, 4, 8][index as usize / 2 % 5], preemptible());
        scene.0.jobs[job].run_duration = HOUR + index * 7919 % HOUR;
    }
    let held = (0..24).map(|_| (scene.pass(HOUR), scene.gpus_of(1), scene.gpus_of(2)));
    let (small, large) = held.fold((0, 0), |sums, (_, small, large)| (sums.0 + small, sums.1 + large));
    assert!((2.5..3.5).contains(&(large as f64 / small as f64)), "{small} to {large}");
}
