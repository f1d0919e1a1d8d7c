//! Tests how the scheduler places a gang, which is all the replicas of one task, on nodes.
//!
//! `Scenario::new` takes the GPUs of each node and the quota of each virtual cluster. `submit` and `start` take a
//! virtual cluster's number, the GPUs of each replica, and spec fields. Jobs are numbered from 0, in the order of
//! submission. A foreign pod is a pod that Marshalyard did not start.

use std::sync::Arc;

use marshalyard::{
    domain::cluster::{node::Taint, shape::TaskShape},
    scheduler::SchedulingRequest,
};

use super::*;
use crate::support::assert_contains;

#[test]
fn small_jobs_are_packed_so_that_whole_nodes_stay_free() {
    let mut scenario = Scenario::new(&[4, 8, 8, 0], &[json!({})]);
    scenario.start(1, 5, default_fields());
    let nodes = [2, 1, 2, 1, 0, 8].map(|gpus| {
        let job = scenario.start(1, gpus, default_fields());
        scenario.placement(job).1
    });
    assert_eq!(nodes, ["n1", "n1", "n0", "n0", "n3", "n2"]);
}

#[test]
fn a_gang_starts_only_when_every_replica_has_a_node_and_all_gpus_are_of_one_type() {
    let mut scenario = Scenario::with_nodes(
        [gpu_node("n0", "a100", 8), gpu_node("n1", "a100", 8), gpu_node("n2", "t4", 4), gpu_node("n3", "", 0)],
        &[json!({})],
    );
    scenario.start(1, 5, pinned_to("n0"));
    scenario.start(1, 1, pinned_to("n1"));

    let roles = json!({"roles": {"worker": {"count": 2}, "ps": {"count": 1, "resources": {"gpus": 0, "cpu": "64"}}}});
    let gang = scenario.submit(1, 4, roles);
    assert_eq!((scenario.run_for(0), scenario.end(1)), (vec![], vec![format!("start {gang}")]));
    assert_eq!(scenario.placement(gang), ("a100", "n3 n1 n1".into()));
}

#[test]
fn the_replica_with_the_fewest_nodes_to_choose_from_is_placed_first() {
    let mut scenario = Scenario::new(&[8, 8], &[json!({})]);
    let pinned_role = merged(pinned_to("n0"), json!({"count": 1, "resources": {"gpus": 1}}));
    let gang = scenario.start(1, 8, json!({"roles": {"a": {"count": 1}, "b": pinned_role}}));
    assert_eq!(scenario.placement(gang).1, "n1 n0");
}

#[test]
fn foreign_pods_cordons_taints_and_selectors_all_count() {
    let mut scenario = Scenario::new(&[8; 5], &[json!({})]);
    scenario.edit_node(0, |node| node.used_by_other_pods.gpus = 1);
    scenario.edit_node(1, |node| node.is_cordoned = true);
    scenario.edit_node(2, |node| node.is_ready = false);
    scenario.edit_node(3, |node| {
        node.taints = vec![Taint { key: "k".into(), value: String::new(), effect: "NoSchedule".into() }]
    });
    scenario.edit_node(4, |node| node.used_by_other_pods.memory_bytes = node.allocatable.memory_bytes);

    let waiting = scenario.submit(1, 8, json!({"resources": {"memory": "1Gi"}}));
    let tolerant = scenario.start(1, 8, json!({"tolerations": [{"key": "k"}], "resources": {"memory": "1Gi"}}));
    assert_eq!(scenario.placement(tolerant).1, "n3");

    scenario.edit_node(0, |node| node.used_by_other_pods.gpus = 0);
    assert_eq!(scenario.run_for(0), [format!("start {waiting}")]);

    let selective = scenario.submit(1, 1, json!({"nodeSelector": {"pool": "x"}}));
    let expected = "no node with GPU type a100 can take it (left out: 1 node not ready, 1 node cordoned, \
                    3 nodes outside its selector or affinity)";
    assert_contains(scenario.run_for(0).concat(), expected);

    scenario.edit_node(4, |node| node.labels = Arc::new([("pool".into(), "x".into())].into()));
    assert_eq!(
        (scenario.run_for(0), scenario.placement(selective).1),
        (vec![format!("start {selective}")], "n4".into())
    );
}

#[test]
fn a_task_that_no_nodes_could_hold_is_told_both_numbers() {
    for (gpus, fields, expected_message) in [
        (9, default_fields(), "it needs 9 GPUs, and the largest node with GPU type a100 has 8 GPUs. Wait"),
        (
            1,
            json!({"resources": {"cpu": "65"}}),
            "it needs 65 CPUs, and the largest node with enough GPUs of type a100 has 64 CPUs",
        ),
        (
            8,
            json!({"pytorch": {"nodes": 3}}),
            "its replicas need 24 GPUs, and all nodes with GPU type a100 together have 16 GPUs",
        ),
        (5, json!({"pytorch": {"nodes": 3}}), "the nodes with GPU type a100 have room for 2 of 3 replicas"),
        (
            1,
            json!({"resources": {"gpuType": "t4"}}),
            "no node with GPU type t4 can take it; the nodes' types are a100. Wait",
        ),
        (
            5,
            json!({"preemptible": true}),
            "it needs 5 GPUs, and its virtual cluster's cap for preemptible tasks is 4 GPUs",
        ),
    ] {
        let mut scenario = Scenario::new(&[8, 8], &[json!({"preemptibleGpus": 4})]);
        scenario.submit(1, gpus, fields);
        assert_contains(scenario.run_for(HOUR).concat(), expected_message);

        // The job that was set aside blocks nothing: another job can take the whole cluster.
        scenario.start(1, 8, json!({"pytorch": {"nodes": 2}}));
    }
}

#[test]
fn without_node_fit_the_quotas_are_the_cluster_and_no_node_is_named() {
    let settings = SchedulerSettings { node_fit: false, min_run_time: Duration::ZERO, ..SchedulerSettings::default() };
    let mut scenario = Scenario::with_settings(settings.clone(), [], &[gpu_quota(8), gpu_quota(4)]);
    scenario.submit_all(1, &[6, 6, 6], merged(preemptible(), pinned_to("far")));
    assert_eq!(
        (scenario.run_for(0), scenario.placement(0)),
        (vec!["start 0".into(), "start 1".into()], ("", String::new()))
    );

    scenario.submit(2, 4, default_fields());
    assert_eq!(scenario.run_for(MINUTE), ["evict [1] for 3", "start 3"]);

    // With no quota either, nothing limits a job's size.
    Scenario::with_settings(settings, [], &[json!({})]).start(1, 4096, default_fields());
}

#[test]
fn tasks_that_are_set_aside_are_not_told_again_when_only_the_numbers_change() {
    let mut scenario = Scenario::new(&[8, 8], &[json!({})]);
    scenario.submit_all(1, &[9; 3], default_fields());
    assert_eq!(scenario.run_for(0).len(), 3);

    scenario.edit_node(0, |node| node.is_cordoned = true);
    assert_eq!(scenario.run_for(HOUR), NO_DECISIONS);
}

#[test]
fn a_retry_avoids_the_node_that_failed_or_refused_it_and_a_tensorboard_goes_to_its_logs() {
    let replicas = json!([{"assignedNode": "n0"}]);
    for (mut task, expected) in [
        (json!({"attempts": [{"failedNode": "n0"}]}), "n1"),
        (json!({"attempts": [{"reason": "REASON_MISPLACED", "replicas": replicas}]}), "n1"),
        (json!({"kind": "TASK_KIND_TENSORBOARD", "logFolders": [{"node": "n2"}]}), "n2"),
        (json!({"kind": "TASK_KIND_JOB", "logFolders": [{"node": "gone"}]}), "n0"),
    ] {
        let mut scenario = Scenario::new(&[8; 3], &[json!({})]);
        let base = scheduling_request(1, "ana", TaskKind::Job, message_from_json(default_fields()));
        task["spec"] = default_fields();
        let shape = TaskShape::from_task(&message_from_json(task)).into();
        scenario.cluster.submit(SchedulingRequest { shape, ..(*base).clone() }.into(), 100, HOUR, 0);

        scenario.run_for(0);
        assert_eq!(scenario.placement(0).1, expected);
    }
}
