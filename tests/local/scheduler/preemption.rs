//! Tests preemption: which tasks become victims, when, and for which preemptor.
//!
//! `Scenario::new` takes the GPUs of each node and the quota of each virtual cluster. `submit` and `start` take a
//! virtual cluster's number, the GPUs of each replica, and spec fields. Jobs are numbered from 0, in the order of
//! submission. A team is a virtual cluster, and a borrower is a preemptible task.

use marshalyard::{domain::cluster::shape::TaskShape, scheduler::SchedulingRequest};

use super::*;

#[test]
fn nothing_is_preempted_unless_the_whole_task_then_fits() {
    let mut scenario = Scenario::new(&[8, 8], &[gpu_quota(2), gpu_quota(16)]);
    for node in ["n0", "n1"] {
        scenario.start(1, 1, pinned_to(node));
        scenario.start(1, 7, merged(preemptible(), pinned_to(node)));
    }

    scenario.submit(2, 8, default_fields());
    scenario.submit(2, 7, json!({"pytorch": {"nodes": 2}, "resources": {"cpu": "65"}}));
    assert!(!scenario.run_for(HOUR).concat().contains("evict"));
    assert_eq!([scenario.end(2), scenario.run_for(SECOND)].concat(), ["evict [3] for 4", "start 4"]);
}

#[test]
fn the_victims_are_on_one_node_and_lose_the_least_work_there_is_to_lose() {
    // The work that each job would lose, in GPU-minutes, is 240 and 40 on n0, and 150, 20, 20 and 10 on n1.
    for (need, victims) in [(1, "[5]"), (2, "[4]"), (3, "[4, 5]"), (4, "[2]"), (5, "[3, 4, 5]"), (8, "[1, 3, 4, 5]")] {
        let mut scenario = Scenario::new(&[8, 8], &[gpu_quota(0), gpu_quota(8)]);
        for (gpus, node, minutes_until_next_job) in
            [(4, "n0", 10), (3, "n1", 40), (4, "n0", 0), (2, "n1", 0), (2, "n1", 0), (1, "n1", 10)]
        {
            scenario.start(1, gpus, merged(preemptible(), pinned_to(node)));
            scenario.run_for(minutes_until_next_job * MINUTE);
        }

        let preemptor = scenario.submit(2, need, default_fields());
        assert_eq!(
            scenario.run_for(SECOND),
            [format!("evict {victims} for {preemptor}"), format!("start {preemptor}")]
        );
    }
}

#[test]
fn one_gang_is_preempted_where_that_loses_less_than_many_small_jobs() {
    let mut scenario = Scenario::new(&[8; 4], &[gpu_quota(0), gpu_quota(16)]);
    scenario.submit_all(1, &[8, 8], preemptible());
    scenario.run_for(10 * MINUTE);
    scenario.start(1, 8, json!({"preemptible": true, "pytorch": {"nodes": 2}}));
    scenario.run_for(30 * MINUTE);

    scenario.submit(2, 8, json!({"pytorch": {"nodes": 2}}));
    assert_eq!(scenario.run_for(SECOND), ["evict [2] for 3", "start 3"]);
}

#[test]
fn what_a_quick_victim_frees_is_held_until_the_slow_one_has_gone() {
    let mut scenario = Scenario::new(&[8], &[gpu_quota(4), gpu_quota(8)]);
    scenario.submit_all(1, &[4, 4], preemptible());
    scenario.cluster.jobs[1].stop_duration = 30 * SECOND;
    scenario.run_for(MINUTE);

    scenario.submit(2, 8, default_fields());
    assert_eq!(scenario.run_for(0), ["evict [0, 1] for 2"]);

    // Neither a very short job nor a job of high priority gets the freed GPUs.
    scenario.submit(1, 1, json!({"maxRunTime": "1s"}));
    scenario.submit(2, 1, json!({"priority": 1000}));
    assert_eq!((scenario.run_for(29 * SECOND), scenario.run_for(HOUR)), (vec![], vec!["start 2".into()]));
    assert_eq!((scenario.cluster.jobs[0].attempts, scenario.cluster.jobs[1].attempts), (1, 1));
}

#[test]
fn a_victim_keeps_its_place_in_the_queue() {
    let mut scenario = Scenario::new(&[1], &[gpu_quota(0), gpu_quota(1)]);
    scenario.submit_all(1, &[1, 1], preemptible());
    scenario.run_for(MINUTE);

    scenario.submit(2, 1, default_fields());
    assert_eq!([scenario.run_for(MINUTE), scenario.end(2)].concat(), ["evict [0] for 2", "start 2", "start 0"]);
}

#[test]
fn a_task_is_not_preempted_before_its_minimum_run_time_or_when_it_is_about_to_end() {
    let mut scenario = Scenario::new(&[8], &[gpu_quota(0), gpu_quota(8)]);
    scenario.start(1, 8, preemptible());
    scenario.submit(2, 8, default_fields());
    assert_eq!((scenario.run_for(10 * SECOND - 1), scenario.run_for(1)), (vec![], vec!["evict [0] for 1".into()]));

    let mut scenario = Scenario::new(&[8], &[gpu_quota(0), gpu_quota(8)]);
    scenario.start(1, 8, json!({"preemptible": true, "maxRunTime": "1m"}));
    scenario.run_for(50 * SECOND);
    scenario.submit(2, 8, default_fields());
    assert_eq!(scenario.run_for(10 * SECOND), ["start 1"]);
}

#[test]
fn a_stream_of_young_borrowers_cannot_keep_a_team_from_its_quota() {
    let mut scenario = Scenario::new(&[8], &[gpu_quota(0), gpu_quota(8)]);
    for _ in 0..8 {
        scenario.start(1, 1, preemptible());
        scenario.run_for(SECOND);
    }

    let preemptor = scenario.submit(2, 8, default_fields());
    for job in 0..8 {
        scenario.submit(1, 1, preemptible());
        let decisions = [scenario.run_for(SECOND), scenario.end(job)].concat();
        let expected = if job == 7 { vec![format!("start {preemptor}")] } else { vec![] };
        assert_eq!(decisions, expected);
    }
}

#[test]
fn a_borrower_yields_to_a_higher_priority_only_of_its_own_virtual_cluster() {
    let mut scenario = Scenario::new(&[2], &[gpu_quota(0), gpu_quota(0)]);
    scenario.start(1, 1, json!({"preemptible": true, "priority": 150}));
    scenario.start(2, 1, json!({"preemptible": true, "priority": 1}));
    scenario.submit(1, 1, json!({"preemptible": true, "priority": 150}));
    assert_eq!(scenario.run_for(HOUR), NO_DECISIONS);

    scenario.submit(1, 1, json!({"preemptible": true, "priority": 151}));
    assert_eq!(scenario.run_for(HOUR), ["evict [0] for 3", "start 3"]);
}

#[test]
fn under_a_cap_a_higher_priority_takes_the_place_of_a_lower_one_once_that_is_gone() {
    let mut scenario = Scenario::new(&[8], &[json!({"preemptibleGpus": 2})]);
    scenario.submit_all(1, &[1, 1], preemptible());
    scenario.run_for(MINUTE);

    scenario.submit(1, 1, json!({"preemptible": true, "priority": 200}));
    assert_eq!((scenario.run_for(0), scenario.run_for(HOUR)), (vec!["evict [1] for 2".into()], vec!["start 2".into()]));
}

#[test]
fn preemptible_work_takes_back_its_teams_quota_but_no_more_and_never_anothers() {
    let mut scenario = Scenario::new(&[8], &[gpu_quota(2), gpu_quota(3), gpu_quota(8)]);
    scenario.submit_all(1, &[1; 8], preemptible());
    scenario.run_for(MINUTE);

    scenario.submit_all(2, &[1; 8], preemptible());
    scenario.run_for(HOUR);
    assert_eq!([1, 2].map(|vc| scenario.gpus_of(vc)), [5, 3]);

    scenario.submit_all(3, &[1; 8], preemptible());
    scenario.run_for(HOUR);
    assert_eq!([1, 2, 3].map(|vc| scenario.gpus_of(vc)), [2, 3, 3]);
}

#[test]
fn a_task_that_would_in_turn_preempt_another_is_preempted_last() {
    let mut scenario = Scenario::new(&[3], &[gpu_quota(0), gpu_quota(1), gpu_quota(1)]);
    scenario.start(1, 1, preemptible());
    scenario.run_for(HOUR);
    scenario.start(1, 1, json!({"preemptible": true, "priority": 200}));
    scenario.start(2, 1, preemptible());
    scenario.run_for(MINUTE);

    scenario.submit(3, 1, default_fields());
    assert_eq!(scenario.run_for(HOUR), ["evict [0] for 3", "start 3"]);
}

#[test]
fn a_preemptor_whose_node_is_lost_while_it_waits_returns_to_the_queue() {
    let mut scenario = Scenario::new(&[8, 8], &[gpu_quota(0), gpu_quota(8)]);
    scenario.submit_all(1, &[8, 8], preemptible());
    scenario.run_for(MINUTE);
    scenario.submit(2, 8, default_fields());
    assert_eq!(scenario.run_for(0), ["evict [0] for 2"]);

    scenario.edit_node(0, |node| node.is_cordoned = true);
    assert_eq!(scenario.run_for(MINUTE), ["restore 2", "evict [1] for 2", "start 2"]);
}

#[test]
fn a_borrowers_reservation_does_not_keep_a_team_from_its_quota() {
    let mut scenario = Scenario::new(&[8], &[gpu_quota(4), gpu_quota(4)]);
    scenario.start(1, 8, preemptible());
    scenario.run_for(HOUR);

    scenario.submit_all(2, &[1; 4], preemptible());
    scenario.run_for(HOUR);
    assert_eq!((scenario.gpus_of(2), scenario.cluster.jobs[0].attempts), (4, 1));
}

#[test]
fn two_teams_do_not_take_turns_at_preempting_for_quota_and_for_priority() {
    for busy_gpu_type_count in [0, 20] {
        let busy_gpu_types = Vec::from_iter((0..busy_gpu_type_count).map(|number| format!("type-{number}")));
        let busy_nodes = busy_gpu_types.iter().map(|gpu_type| gpu_node(gpu_type, gpu_type, 1));
        let nodes = busy_nodes.chain([gpu_node("n0", "a100", 8)]);
        let mut scenario = Scenario::with_nodes(nodes, &[gpu_quota(4), gpu_quota(4), gpu_quota(20)]);

        // The first team may also wait for many other GPU types, which a third team holds.
        for gpu_type in &busy_gpu_types {
            let fields = json!({"resources": {"gpuType": gpu_type}});
            scenario.start(3, 1, fields.clone());
            scenario.submit(1, 1, merged(fields, preemptible()));
        }
        scenario.run_for(0);

        for vc in [1, 2] {
            scenario.submit(vc, 8, json!({"preemptible": true, "priority": 200, "maxRunTime": "1h"}));
            scenario.submit(vc, 4, json!({"preemptible": true, "maxRunTime": "4h", "resources": {"cpu": "40"}}));
        }
        assert_eq!(scenario.run_for(HOUR).iter().filter(|decision| decision.starts_with("evict")).count(), 1);
    }
}

#[test]
fn a_team_is_taken_below_its_quota_only_as_a_last_resort() {
    let mut scenario = Scenario::new(&[8], &[gpu_quota(1), gpu_quota(3), gpu_quota(4)]);
    for vc in [1, 2] {
        scenario.submit_all(vc, &[1; 4], preemptible());
        scenario.run_for(HOUR);
    }

    scenario.submit(3, 4, default_fields());
    assert_eq!(scenario.run_for(HOUR), ["evict [1, 2, 3, 7] for 8", "start 8"]);
}

#[test]
fn under_a_cap_too_the_cheapest_set_is_preempted() {
    let mut scenario = Scenario::new(&[16], &[json!({"preemptibleGpus": 8})]);
    scenario.submit_all(1, &[1; 4], preemptible());
    scenario.run_for(6 * MINUTE);
    scenario.start(1, 4, preemptible());
    scenario.run_for(4 * MINUTE);

    scenario.submit(1, 4, json!({"preemptible": true, "priority": 200}));
    assert_eq!(scenario.run_for(HOUR), ["evict [4] for 5", "start 5"]);
}

#[test]
fn a_task_that_its_namespace_has_refused_preempts_nobody_for_its_next_try() {
    let mut scenario = Scenario::new(&[8], &[gpu_quota(0), gpu_quota(8)]);
    scenario.start(1, 8, preemptible());
    let task = message_from_json(
        json!({"spec": {"resources": {"gpus": 1}}, "attempts": [{"reason": "REASON_NAMESPACE_QUOTA"}]}),
    );
    let base = scheduling_request(2, "ana", TaskKind::Job, message_from_json(json!({"resources": {"gpus": 1}})));
    let shape = TaskShape::from_task(&task).into();
    scenario.cluster.submit(SchedulingRequest { shape, ..(*base).clone() }.into(), 100, HOUR, 0);

    assert_eq!((scenario.run_for(HOUR), scenario.end(0)), (vec![], vec!["start 1".into()]));
}

#[test]
fn another_teams_reservation_does_not_keep_a_higher_priority_from_the_place_of_a_lower_one() {
    for quota in [0, 4] {
        let mut scenario = Scenario::new(&[9], &[gpu_quota(quota), gpu_quota(4)]);
        scenario.start(1, 4, preemptible());
        scenario.submit_all(2, &[4, 2], preemptible());
        scenario.run_for(HOUR);

        scenario.submit(1, 4, json!({"preemptible": true, "priority": 200}));
        assert_eq!(scenario.run_for(HOUR)[..1], ["evict [0] for 3"]);
        assert_eq!((scenario.gpus_of(1), scenario.cluster.jobs[3].attempts), (4, 1));
    }
}
