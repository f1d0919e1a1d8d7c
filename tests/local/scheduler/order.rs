//! Tests quotas, and the order in which waiting tasks start.
//!
//! `Scenario::new` takes the GPUs of each node and the quota of each virtual cluster. `submit` and `start` take a
//! virtual cluster's number, the GPUs of each replica, and spec fields. Jobs are numbered from 0, in the order of
//! submission. A team is a virtual cluster.

use super::*;
use crate::support::{assert_contains, world::timestamp_at};

#[test]
fn priority_goes_before_age_within_a_virtual_cluster_and_is_never_compared_across_them() {
    let mut scenario = Scenario::new(&[1], &[gpu_quota(1), gpu_quota(1)]);
    scenario.submit(1, 1, default_fields());
    scenario.submit(2, 1, json!({"priority": 1}));
    scenario.submit(1, 1, json!({"priority": 1000}));

    assert_eq!(
        (scenario.run_for(0), scenario.end(1), scenario.end(2)),
        (vec!["start 1".into()], vec!["start 2".into()], vec!["start 0".into()])
    );
}

#[test]
fn the_owner_who_has_lately_used_less_goes_first_and_old_use_fades() {
    for (pause_after_ana, first) in [(0, "ben"), (5 * 24 * HOUR, "ana")] {
        let mut scenario = Scenario::new(&[8], &[gpu_quota(8)]);
        for (owner, run_time, pause) in [("ana", 4 * HOUR, pause_after_ana), ("ben", HOUR, 0)] {
            let job = scenario.start(1, 8, json!({"owner": owner}));
            scenario.run_for(run_time);
            scenario.end(job);
            scenario.run_for(pause);
        }

        scenario.submit(1, 8, json!({"owner": if first == "ana" { "ben" } else { "ana" }}));
        scenario.submit(1, 8, json!({"owner": first}));
        assert_eq!(scenario.run_for(0), ["start 3"]);
    }
}

#[test]
fn owners_take_turns_within_one_cycle_but_not_against_a_priority() {
    let mut scenario = Scenario::new(&[5], &[gpu_quota(8)]);
    scenario.submit_all(1, &[1; 4], default_fields());
    scenario.submit_all(1, &[1; 4], json!({"owner": "ben"}));
    scenario.submit(1, 1, json!({"priority": 101}));
    assert_eq!(scenario.run_for(0), ["start 8", "start 4", "start 0", "start 5", "start 1"]);
}

#[test]
fn a_team_at_its_quota_holds_up_neither_other_teams_nor_its_own_work_without_gpus() {
    let mut scenario = Scenario::new(&[8], &[json!({"gpus": {"any": 2}, "cpu": "3", "memory": "2Gi"}), gpu_quota(2)]);
    scenario.submit_all(1, &[2, 2], default_fields());
    scenario.submit(2, 2, default_fields());
    scenario.submit_all(1, &[0, 0], json!({"resources": {"cpu": "2"}}));
    scenario.submit_all(1, &[0, 0], json!({"resources": {"memory": "2Gi"}}));

    assert_eq!(scenario.run_for(0), ["start 0", "start 2", "start 3", "start 5"]);
    assert_eq!([scenario.end(0), scenario.end(3), scenario.end(5)].concat(), ["start 1", "start 4", "start 6"]);
}

#[test]
fn a_team_with_a_quota_goes_before_one_that_was_promised_nothing() {
    let mut scenario = Scenario::new(&[1], &[json!({}), gpu_quota(1)]);
    scenario.submit(1, 1, default_fields());
    scenario.submit(2, 1, default_fields());
    assert_eq!(scenario.run_for(0), ["start 1"]);
}

#[test]
fn a_task_that_names_no_type_takes_any_for_which_there_is_quota() {
    let nodes = [gpu_node("n0", "a100", 8), gpu_node("n1", "h100", 8), gpu_node("n2", "t4", 8)];
    let mut scenario = Scenario::with_nodes(nodes, &[json!({"gpus": {"a100": 2, "t4": 4}})]);
    scenario.submit_all(1, &[4, 2, 1], default_fields());
    assert_eq!(scenario.run_for(0), ["start 0", "start 1"]);
    assert_eq!((scenario.placement(0), scenario.placement(1)), (("t4", "n2".into()), ("a100", "n0".into())));

    let named = scenario.start(1, 8, json!({"preemptible": true, "resources": {"gpuType": "h100"}}));
    assert_eq!(scenario.placement(named), ("h100", "n1".into()));
}

#[test]
fn what_is_idle_is_borrowed_in_proportion_to_quota_and_up_to_a_cap() {
    let mut scenario = Scenario::new(
        &[8; 6],
        &[gpu_quota(4), gpu_quota(8), json!({"gpus": {"any": 12}, "preemptibleGpus": 3}), json!({})],
    );
    scenario.submit_all(1, &[1; 4], default_fields());
    for vc in [4, 1, 2, 3] {
        scenario.submit_all(vc, &[1; 50], preemptible());
    }

    scenario.run_for(0);
    assert_eq!([1, 2, 3, 4].map(|vc| scenario.gpus_of(vc)), [15, 30, 3, 0]);
}

#[test]
fn a_lowered_quota_or_a_drain_sets_a_task_aside_which_then_blocks_and_preempts_nobody() {
    let mut scenario = Scenario::new(&[8], &[gpu_quota(8), gpu_quota(0)]);
    scenario.start(1, 1, default_fields());
    scenario.start(2, 4, preemptible());
    let large = scenario.submit(1, 8, default_fields());
    assert_eq!(scenario.run_for(HOUR), ["reserve 2"]);

    scenario.set_vc(1, json!({"quota": gpu_quota(4)}));
    assert_contains(
        scenario.run_for(HOUR).concat(),
        "aside 2: It cannot start: it needs 8 GPUs, and its virtual cluster's quota is 4 GPUs",
    );
    scenario.start(1, 3, default_fields());
    assert_eq!([scenario.end(0), scenario.end(3)].concat(), NO_DECISIONS);

    scenario.set_vc(1, json!({"quota": gpu_quota(8), "drained": true}));
    assert_contains(scenario.run_for(0).concat(), "aside 2: Its virtual cluster is drained");

    scenario.set_vc(1, json!({"quota": gpu_quota(8)}));
    assert_eq!(scenario.run_for(MINUTE), [format!("evict [1] for {large}"), format!("start {large}")]);
}

#[test]
fn a_task_that_backs_off_lets_others_pass_and_then_takes_its_old_place() {
    let mut scenario = Scenario::new(&[1], &[gpu_quota(1)]);
    scenario.submit_all(1, &[1, 1, 1], default_fields());
    scenario.cluster.enqueue(0, Default::default(), Some(timestamp_at(MINUTE)));
    assert_eq!([scenario.run_for(MINUTE), scenario.end(1)].concat(), ["start 1", "start 0"]);

    scenario.cluster.enqueue(2, Default::default(), Some(timestamp_at(2 * MINUTE)));
    assert_eq!((scenario.end(0), scenario.run_for(MINUTE)), (vec![], vec!["start 2".into()]));
}
