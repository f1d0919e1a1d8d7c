//! Tests that a failed gang keeps its nodes for its retry. `topology.rs` explains the nodes' names.

use super::{
    topology::{gang, racks},
    *,
};

impl Scenario {
    /// Fails the attempt of a gang of two whole nodes, which is retried after ten seconds.
    fn fail_gang(&mut self, job: usize, failed_node: &str) {
        let spec = message_from_json(merged(gang(2), json!({"resources": {"gpus": 8}})));
        self.cluster.fail_attempt(job, spec, failed_node, 10 * SECOND, true);
    }
}

#[test]
fn no_other_job_takes_the_nodes_of_a_gang_that_backs_off() {
    let mut scenario = racks(&[("a1", 2)]);
    let job = scenario.start(1, 8, gang(2));
    scenario.submit(1, 1, json!({"priority": 200}));
    scenario.fail_gang(job, "a1-0");

    let (explanation, _) = scenario.explain(job);
    assert!(explanation.summary.ends_with("and keeps its nodes meanwhile."), "{explanation:?}");
    assert_eq!(scenario.run_for(9 * SECOND), NO_DECISIONS);
    assert_eq!(scenario.run_for(SECOND), ["start 0"]);
}

#[test]
fn a_free_node_of_the_same_rack_replaces_the_node_that_failed() {
    let mut scenario = racks(&[("a1", 3), ("a2", 4)]);
    let job = scenario.start(1, 8, gang(2));
    assert_eq!(scenario.placement(job).1, "a1-0 a1-1");

    scenario.fail_gang(job, "a1-0");
    scenario.run_for(10 * SECOND);
    assert_eq!(scenario.placement(job).1, "a1-1 a1-2");
}

#[test]
fn a_gang_that_fails_twice_on_one_node_of_a_full_cluster_preempts_to_replace_that_node() {
    let mut scenario = racks(&[("a1", 3)]);
    let job = scenario.start(1, 8, gang(2));
    scenario.start(1, 8, preemptible());
    for expected_nodes in ["a1-0 a1-1", "a1-1 a1-2"] {
        scenario.fail_gang(job, "a1-0");
        scenario.run_for(10 * MINUTE);
        assert_eq!(scenario.placement(job).1, expected_nodes);
    }
}

#[test]
fn a_gang_whose_replicas_differ_gets_a_replacement_even_if_another_replica_must_move() {
    let mut scenario = racks(&[("a2", 1), ("b1", 1), ("b2", 1)]);
    scenario.start(1, 8, merged(preemptible(), json!({"nodeSelector": {"rack": "1"}})));
    let spec = json!({
        "resources": {"gpus": 8},
        "roles": {
            "first": {"count": 1, "nodeSelector": {"block": "b"}},
            "second": {"count": 1, "nodeSelector": {"rack": "2"}},
        },
    });
    let job = scenario.start(1, 8, spec.clone());

    // The free node b2-0 is the cheapest for the first replica, but is the only replacement for the second.
    for expected_nodes in ["b2-0 a2-0", "b1-0 b2-0"] {
        scenario.cluster.fail_attempt(job, message_from_json(spec.clone()), "a2-0", 10 * SECOND, true);
        scenario.run_for(10 * MINUTE);
        assert_eq!(scenario.placement(job).1, expected_nodes);
    }
}

#[test]
fn a_gang_that_has_lost_a_node_reserves_the_rest_until_another_node_is_free() {
    let mut scenario = racks(&[("a1", 3)]);
    let job = scenario.start(1, 8, gang(2));
    let other = scenario.start(1, 8, json!({"maxRunTime": "1h"}));
    scenario.submit(1, 1, default_fields());

    scenario.edit_node(0, |node| node.is_ready = false);
    scenario.fail_gang(job, "a1-0");
    assert_eq!(scenario.run_for(MINUTE), ["reserve 0"]);
    assert_eq!(scenario.end(other), ["start 0"]);
}

#[test]
fn a_preemptible_gang_keeps_nothing_from_a_task_within_quota() {
    let mut scenario = racks(&[("a1", 2)]);
    let job = scenario.start(1, 8, merged(gang(2), preemptible()));
    scenario.fail_gang(job, "");
    scenario.start(1, 8, default_fields());
}
