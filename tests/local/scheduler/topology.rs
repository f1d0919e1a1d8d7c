//! Tests that the scheduler keeps a gang in few domains of the network, also when it reserves and preempts.
//!
//! A node's name says where it is: `a1-0` is the first node of rack 1 in block `a`. Every node has 8 GPUs.

use std::sync::Arc;

use super::*;

/// Creates nodes from pairs of a rack's name and its number of nodes, and one virtual cluster with no quota.
pub fn racks(sizes: &[(&str, usize)]) -> Scenario {
    let nodes = sizes.iter().flat_map(|(rack, size)| {
        let labels = [("block", &rack[..1]), ("rack", &rack[1..])].map(|(key, value)| (key.into(), value.into()));
        let labels = Arc::new(labels.into());
        (0..*size).map(move |index| ClusterNode {
            labels: Arc::clone(&labels),
            ..gpu_node(format!("{rack}-{index}"), "a100", 8)
        })
    });
    let settings = SchedulerSettings {
        min_run_time: Duration::ZERO,
        reserve_after: Duration::ZERO,
        topology: topology_levels(&["block", "rack"]),
        ..SchedulerSettings::default()
    };
    Scenario::with_settings(settings, nodes, &[json!({})])
}

pub fn gang(nodes: u32) -> Value {
    json!({"pytorch": {"nodes": nodes}})
}

fn gang_requiring(level: &str, nodes: u32) -> Value {
    merged(gang(nodes), json!({"topology": {"required": level}}))
}

#[test]
fn a_gang_takes_the_fewest_domains_and_the_fullest_that_hold_it_with_neighbouring_ranks_together() {
    for (nodes, expected) in [
        (2, "a1-0 a1-1"),
        (3, "a2-0 a2-1 a2-2"),
        (4, "b1-0 b1-1 b1-2 b1-3"),
        (5, "a1-0 a1-1 a2-0 a2-1 a2-2"),
        (6, "b1-0 b1-1 b1-2 b1-3 b2-0 b2-1"),
        (8, "a1-0 a1-1 b1-0 b1-1 b1-2 b1-3 b2-0 b2-1"),
    ] {
        let mut scenario = racks(&[("a1", 2), ("a2", 3), ("b1", 4), ("b2", 2)]);
        let job = scenario.start(1, 8, gang(nodes));
        assert_eq!(scenario.placement(job).1, expected);
    }
}

#[test]
fn a_gang_that_requires_a_rack_waits_for_one_and_is_told_why_while_a_gang_that_prefers_one_spreads() {
    let mut scenario = racks(&[("a1", 2), ("a2", 2)]);
    scenario.start(1, 8, pinned_to("a1-0"));
    scenario.start(1, 8, pinned_to("a2-0"));
    let waiting = scenario.submit(1, 8, gang_requiring("rack", 2));

    let (explanation, blockers) = scenario.explain(waiting);
    let summary = "It requires one rack, and no rack has room for more than 1 of its 2 replicas.";
    assert!(explanation.summary.starts_with(summary), "{explanation:?}");
    assert_eq!((&explanation.shortage.unwrap().topology_level[..], blockers), ("rack", vec![0, 1]));

    scenario.cluster.stop(waiting, false);
    let spread = scenario.start(1, 8, gang(2));
    assert_eq!(scenario.placement(spread).1, "a1-1 a2-1");
}

#[test]
fn a_gang_that_no_domain_could_hold_is_set_aside_and_racks_of_one_name_in_two_blocks_are_two_racks() {
    let mut scenario = racks(&[("a1", 2), ("b1", 2)]);
    scenario.submit(1, 8, gang_requiring("rack", 3));
    let decisions = scenario.run_for(0).join("");
    assert!(decisions.contains("no rack has room for more than 2 of its 3 replicas"), "{decisions}");

    // Nodes that lack the labels are in no rack.
    scenario.edit_node(0, |node| node.labels = Arc::default());
    scenario.edit_node(1, |node| node.labels = Arc::default());
    let job = scenario.start(1, 8, gang_requiring("rack", 2));
    assert_eq!(scenario.placement(job).1, "b1-0 b1-1");
}

#[test]
fn a_reservation_keeps_the_rack_that_is_free_first_and_small_jobs_backfill_the_other() {
    let mut scenario = racks(&[("a1", 2), ("a2", 2)]);
    scenario.start(1, 8, merged(pinned_to("a1-0"), json!({"maxRunTime": "2h"})));
    scenario.start(1, 8, merged(pinned_to("a2-0"), json!({"maxRunTime": "1h"})));
    let waiting = scenario.submit(1, 8, gang_requiring("rack", 2));
    assert_eq!(scenario.run_for(0), ["reserve 2"]);

    let small = scenario.start(1, 8, default_fields());
    assert_eq!(scenario.placement(small).1, "a1-1");
    scenario.submit(1, 8, default_fields());
    assert_eq!(scenario.run_for(HOUR), ["start 2"]);
    assert_eq!(scenario.placement(waiting).1, "a2-0 a2-1");
}

#[test]
fn nothing_is_preempted_in_a_rack_that_the_gang_could_not_have() {
    let mut scenario = racks(&[("a1", 2), ("a2", 2)]);
    scenario.start(1, 8, pinned_to("a1-0"));
    let guaranteed = scenario.start(1, 8, pinned_to("a2-0"));
    scenario.start(1, 8, merged(pinned_to("a1-1"), preemptible()));
    scenario.start(1, 8, merged(pinned_to("a2-1"), preemptible()));

    scenario.submit(1, 8, gang_requiring("rack", 2));
    assert_eq!(scenario.run_for(MINUTE), NO_DECISIONS);
    assert_eq!(scenario.end(guaranteed), ["evict [3] for 4"]);
}

#[test]
fn a_gang_that_prefers_a_rack_preempts_within_one_unless_that_loses_much_more_work() {
    for (head_start, expected) in [(MINUTE, "evict [0, 2] for 4"), (10 * HOUR, "evict [2, 3] for 4")] {
        let mut scenario = racks(&[("a1", 2), ("a2", 2)]);
        for nodes in [["a1-0", "a2-0"], ["a1-1", "a2-1"]] {
            scenario.run_for(head_start);
            nodes.into_iter().for_each(|node| _ = scenario.start(1, 8, merged(pinned_to(node), preemptible())));
        }
        scenario.run_for(HOUR);
        scenario.submit(1, 8, gang(2));
        assert_eq!(scenario.run_for(0), [expected]);
    }
}
