//! Whole gangs on real nodes.

use std::sync::Arc;

use marshalyard::{
    domain::cluster::{node::Taint, shape::TaskShape},
    scheduler::SchedulingRequest,
};

use super::*;
use crate::support::assert_contains;

#[test]
fn small_jobs_are_packed_so_that_whole_nodes_stay_free() {
    let mut scene = Scene::new(&[4, 8, 8, 0], &[json!({})]);
    scene.start(1, 5, plain());
    let places = [2, 1, 2, 1, 0, 8].map(|gpus| {
        let job = scene.start(1, gpus, plain());
        scene.place(job).1
    });
    assert_eq!(places, ["n1", "n1", "n0", "n0", "n3", "n2"]);
}

#[test]
fn a_gang_starts_only_when_every_replica_has_a_node_and_all_gpus_are_of_one_type() {
    let mut scene = Scene::on(
        [gpu_node("n0", "a100", 8), gpu_node("n1", "a100", 8), gpu_node("n2", "t4", 4), gpu_node("n3", "", 0)],
        &[json!({})],
    );
    scene.start(1, 5, on("n0"));
    scene.start(1, 1, on("n1"));
    let roles = json!({"roles": {"worker": {"count": 2}, "ps": {"count": 1, "resources": {"gpus": 0, "cpu": "64"}}}});
    let gang = scene.submit(1, 4, roles);
    assert_eq!((scene.pass(0), scene.end(1)), (vec![], vec![format!("start {gang}")]));
    assert_eq!(scene.place(gang), ("a100", "n3 n1 n1".into()));
}

#[test]
fn the_replica_with_the_fewest_nodes_to_choose_from_is_placed_first() {
    let mut scene = Scene::new(&[8, 8], &[json!({})]);
    let gang = scene.start(
        1,
        8,
        json!({"roles": {"a": {"count": 1}, "b": both(on("n0"), json!({"count": 1, "resources": {"gpus": 1}}))}}),
    );
    assert_eq!(scene.place(gang).1, "n1 n0");
}

#[test]
fn other_peoples_pods_cordons_taints_and_selectors_all_count() {
    let mut scene = Scene::new(&[8; 5], &[json!({})]);
    scene.edit_node(0, |node| node.used_by_other_pods.gpus = 1);
    scene.edit_node(1, |node| node.is_cordoned = true);
    scene.edit_node(2, |node| node.is_ready = false);
    scene.edit_node(3, |node| {
        node.taints = vec![Taint { key: "k".into(), value: String::new(), effect: "NoSchedule".into() }]
    });
    scene.edit_node(4, |node| node.used_by_other_pods.memory_bytes = node.allocatable.memory_bytes);
    let waiting = scene.submit(1, 8, json!({"resources": {"memory": "1Gi"}}));
    let tolerant = scene.start(1, 8, json!({"tolerations": [{"key": "k"}], "resources": {"memory": "1Gi"}}));
    assert_eq!(scene.place(tolerant).1, "n3");
    scene.edit_node(0, |node| node.used_by_other_pods.gpus = 0);
    assert_eq!(scene.pass(0), [format!("start {waiting}")]);

    let picky = scene.submit(1, 1, json!({"nodeSelector": {"pool": "x"}}));
    let left_out = "no node with GPU type a100 can take it (left out: 1 node not ready, 1 node cordoned, 3 nodes outside its selector or affinity)";
    assert_contains(scene.pass(0).concat(), left_out);
    scene.edit_node(4, |node| node.labels = Arc::new([("pool".into(), "x".into())].into()));
    assert_eq!((scene.pass(0), scene.place(picky).1), (vec![format!("start {picky}")], "n4".into()));
}

#[test]
fn q2_a_task_that_no_nodes_could_hold_is_told_both_numbers() {
    for (gpus, fields, words) in [
        (9, plain(), "it needs 9 GPUs, and the largest node with GPU type a100 has 8 GPUs. It"),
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
            "no node with GPU type t4 can take it; the nodes' types are a100. It",
        ),
        (
            5,
            json!({"preemptible": true}),
            "it needs 5 GPUs, and its virtual cluster's cap for preemptible tasks is 4 GPUs",
        ),
    ] {
        let mut scene = Scene::new(&[8, 8], &[json!({"preemptibleGpus": 4})]);
        scene.submit(1, gpus, fields);
        assert_contains(scene.pass(HOUR).concat(), words);
        scene.start(1, 8, json!({"pytorch": {"nodes": 2}}));
    }
}

#[test]
fn without_node_fit_the_quotas_are_the_cluster_and_no_node_is_named() {
    let settings = SchedulerSettings { node_fit: false, min_run_time: Duration::ZERO, ..SchedulerSettings::default() };
    let mut scene = Scene::with(settings.clone(), [], &[any(8), any(4)]);
    scene.submit_all(1, &[6, 6, 6], both(preemptible(), on("far")));
    assert_eq!((scene.pass(0), scene.place(0)), (vec!["start 0".into(), "start 1".into()], ("", String::new())));
    scene.submit(2, 4, plain());
    assert_eq!(scene.pass(MINUTE), ["evict [1] for 3", "start 3"]);
    Scene::with(settings, [], &[json!({})]).start(1, 4096, plain());
}

#[test]
fn tasks_that_are_set_aside_are_not_told_again_when_only_the_numbers_change() {
    let mut scene = Scene::new(&[8, 8], &[json!({})]);
    scene.submit_all(1, &[9; 3], plain());
    assert_eq!(scene.pass(0).len(), 3);
    scene.edit_node(0, |node| node.is_cordoned = true);
    assert_eq!(scene.pass(HOUR), NOTHING);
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
        let (mut scene, usual) = (
            Scene::new(&[8; 3], &[json!({})]),
            scheduling_request(1, "ana", TaskKind::Job, message_from_json(plain())),
        );
        task["spec"] = plain();
        scene.0.submit(
            SchedulingRequest { shape: TaskShape::from_task(&message_from_json(task)).into(), ..(*usual).clone() }
                .into(),
            100,
            HOUR,
            0,
        );
        scene.pass(0);
        assert_eq!(scene.place(0).1, expected);
    }
}
