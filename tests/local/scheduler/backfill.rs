//! Tests reservations and backfill: which tasks may start ahead of a task that cannot start yet.
//!
//! `Scenario::new` takes the GPUs of each node and the quota of each virtual cluster. `submit` and `start` take a
//! virtual cluster's number, the GPUs of each replica, and spec fields. Jobs are numbered from 0, in the order of
//! submission. A team is a virtual cluster.

use super::*;

#[test]
fn a_large_job_starts_while_small_ones_keep_coming() {
    // The large job lacks room on the nodes, lacks quota, or is preemptible. The small jobs come from its own team or
    // from another.
    for (nodes, vc, fields) in [
        (&[8][..], 1, default_fields()),
        (&[8], 2, default_fields()),
        (&[8, 8], 1, default_fields()),
        (&[8], 1, preemptible()),
        (&[8], 2, preemptible()),
    ] {
        let quota = if fields == default_fields() { gpu_quota(8) } else { gpu_quota(0) };
        let mut scenario = Scenario::new(nodes, &vec![quota; 2]);
        let submit_small_job = |scenario: &mut Scenario| {
            let job = scenario.submit(vc, 1, merged(fields.clone(), json!({"owner": "ben"})));
            scenario.cluster.jobs[job].run_duration = 30 * SECOND;
            scenario.run_for(5 * SECOND)
        };
        for _ in 0..8 {
            submit_small_job(&mut scenario);
        }

        let large = scenario.submit(1, 8, fields.clone());
        let decisions = Vec::from_iter((0..40).flat_map(|_| submit_small_job(&mut scenario)));

        assert_eq!(decisions[12..], [format!("reserve {large}"), format!("start {large}")], "{nodes:?} {vc} {fields}");
        assert!(scenario.cluster.jobs[large].started_at < Some(40 * SECOND + MINUTE + 30 * SECOND));
    }
}

/// Returns a scenario with one node of 8 GPUs. Job 0 holds 4 of the GPUs for another hour. Job 1 needs `gpus`, and has
/// a reservation.
fn scenario_with_reservation(gpus: u64) -> Scenario {
    let mut scenario = Scenario::new(&[8], &[json!({}), json!({})]);
    scenario.start(1, 4, json!({"maxRunTime": "61m"}));
    scenario.submit(1, gpus, default_fields());
    assert_eq!(scenario.run_for(MINUTE), ["reserve 1"]);
    scenario
}

#[test]
fn a_job_backfills_if_it_ends_in_time_or_is_preemptible_or_leaves_enough() {
    for (reserved_gpus, gpus, fields, backfills) in [
        (8, 1, default_fields(), false),
        (8, 1, json!({"maxRunTime": "61m"}), false),
        (8, 1, json!({"maxRunTime": "60m"}), true),
        (8, 1, preemptible(), true),
        (8, 0, json!({"resources": {"cpu": "8"}}), true),
        (6, 2, default_fields(), true),
        (6, 3, default_fields(), false),
    ] {
        for vc in [1, 2] {
            let mut scenario = scenario_with_reservation(reserved_gpus);
            scenario.submit(vc, gpus, fields.clone());
            assert_eq!(scenario.run_for(0).contains(&"start 2".into()), backfills, "{reserved_gpus} {gpus} {fields}");

            // In no case is the job with the reservation delayed.
            scenario.run_for(HOUR + SECOND);
            assert!(scenario.cluster.jobs[1].started_at.is_some(), "{reserved_gpus} {gpus} {fields}");
        }
    }
}

#[test]
fn what_a_reservation_leaves_over_is_given_only_once() {
    let mut scenario = scenario_with_reservation(6);
    scenario.submit_all(1, &[1, 1, 1], default_fields());
    assert_eq!(scenario.run_for(MINUTE), ["start 2", "start 3"]);
}

#[test]
fn a_reservation_outlasts_an_owner_with_less_use_but_not_a_higher_priority() {
    let mut scenario = scenario_with_reservation(8);
    scenario.submit(1, 1, json!({"owner": "ben"}));
    assert_eq!(scenario.run_for(0), NO_DECISIONS);

    scenario.submit(1, 1, json!({"priority": 101}));
    assert_eq!(scenario.run_for(0), ["start 3"]);
}

#[test]
fn only_the_nodes_closest_to_free_are_reserved_and_not_a_node_with_a_notebook() {
    let mut scenario = Scenario::new(&[8, 8, 8], &[json!({})]);
    let notebook = message_from_json(merged(pinned_to("n0"), json!({"resources": {"gpus": 1}})));
    scenario.cluster.submit(scheduling_request(1, "ana", TaskKind::Notebook, notebook), 100, 24 * HOUR, SECOND);
    scenario.submit(1, 3, pinned_to("n1"));
    scenario.submit(1, 2, pinned_to("n2"));
    scenario.run_for(0);

    scenario.submit(1, 8, default_fields());
    scenario.run_for(MINUTE);

    scenario.submit_all(1, &[1; 18], default_fields());
    scenario.run_for(0);
    assert_eq!((scenario.gpus_of(1), scenario.end(2)), (18, vec!["start 3".into()]));
}

#[test]
fn a_task_that_only_foreign_pods_keep_out_reserves_nothing() {
    let mut scenario = Scenario::new(&[8], &[gpu_quota(8)]);
    scenario.edit_node(0, |node| node.used_by_other_pods.gpus = 1);
    scenario.submit(1, 8, default_fields());
    assert_eq!(scenario.run_for(HOUR), NO_DECISIONS);
    scenario.start(1, 7, default_fields());
}

#[test]
fn a_task_that_waits_for_other_gpus_does_not_cost_its_team_a_reservation() {
    let mut scenario =
        Scenario::with_nodes([gpu_node("n0", "a100", 8), gpu_node("n1", "t4", 1)], &[json!({}), json!({})]);
    let [a100, t4] = ["a100", "t4"].map(|gpu_type| json!({"resources": {"gpuType": gpu_type}}));
    scenario.start(1, 1, t4.clone());
    scenario.start(1, 4, a100.clone());
    scenario.submit(1, 8, a100.clone());
    assert_eq!(scenario.run_for(MINUTE), ["reserve 2"]);

    scenario.submit(2, 1, a100);
    scenario.submit(1, 1, merged(t4, json!({"priority": 200})));
    assert_eq!(scenario.run_for(HOUR), NO_DECISIONS);
}

#[test]
fn jobs_of_mixed_sizes_share_in_proportion_to_quota_over_time_too() {
    let mut scenario = Scenario::new(&[8; 12], &[gpu_quota(8), gpu_quota(24)]);
    for index in 0..1200 {
        let job = scenario.submit(index % 2 + 1, [1, 8, 2, 4, 8][index as usize / 2 % 5], preemptible());
        scenario.cluster.jobs[job].run_duration = HOUR + index * 7919 % HOUR;
    }

    // Every hour for a day, add up the GPUs of the virtual cluster with the small quota, and of the one with the large
    // quota.
    let mut small = 0;
    let mut large = 0;
    for _ in 0..24 {
        scenario.run_for(HOUR);
        small += scenario.gpus_of(1);
        large += scenario.gpus_of(2);
    }
    assert!((2.5..3.5).contains(&(large as f64 / small as f64)), "{small} to {large}");
}
