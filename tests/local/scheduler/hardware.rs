//! Tests that the scheduler counts extended resources, what comes with a GPU type, and several GPU resources.

use std::sync::Arc;

use marshalyard::domain::cluster::gpu_types::GpuTypes;

use super::*;
use crate::support::world::timestamp_at;

const MIG: &str = "nvidia.com/mig-1g.10gb";

fn with_extended(node: ClusterNode, amounts: &[(&str, u64)]) -> ClusterNode {
    let amounts = amounts.iter().map(|(name, amount)| (name.to_string(), *amount));
    ClusterNode { extended_allocatable: Arc::new(amounts.collect()), ..node }
}

/// Creates a scenario with these entries of `kubernetes.gpu_types`, whose virtual cluster allows `DEVICE`.
fn scenario(gpu_types: Value, nodes: impl IntoIterator<Item = ClusterNode>) -> Scenario {
    let by_name = serde_json::from_value(gpu_types).unwrap();
    let gpu_types = GpuTypes { default_resource: "nvidia.com/gpu".into(), by_name };
    gpu_types.validate().unwrap();
    let settings = SchedulerSettings { gpu_types, min_run_time: Duration::ZERO, ..SchedulerSettings::default() };
    let mut scenario = Scenario::with_settings(settings, nodes, &[]);
    scenario.set_vc(1, json!({"allowedExtendedResources": [DEVICE]}));
    scenario
}

fn asking_for(resources: Value) -> Value {
    json!({"resources": resources})
}

#[test]
fn a_task_waits_for_a_device_and_is_told_who_holds_it_and_only_the_holder_is_preempted() {
    let nodes = [gpu_node("plain", "a100", 8), with_extended(gpu_node("rdma", "a100", 8), &[(DEVICE, 1)])];
    let mut scenario = scenario(json!({}), nodes);
    let device = || asking_for(json!({"extended": {DEVICE: "1"}}));
    let holder = scenario.start(1, 1, merged(device(), preemptible()));
    scenario.start(1, 1, preemptible());
    assert_eq!(scenario.placement(holder).1, "rdma");

    let waiting = scenario.submit(1, 1, merged(device(), preemptible()));
    let (explanation, blockers) = scenario.explain(waiting);
    assert_eq!(
        explanation.summary,
        "A replica needs 1 of rdma/hca, and no node with room for it has more than 0 left."
    );
    assert_eq!((&explanation.shortage.unwrap().extended_resource[..], blockers), (DEVICE, vec![holder]));

    scenario.submit(1, 1, device());
    assert_eq!(scenario.run_for(0), ["evict [0] for 3"]);
}

#[test]
fn ephemeral_storage_counts_with_what_other_pods_hold() {
    let mut scenario =
        scenario(json!({}), [with_extended(gpu_node("n", "a100", 8), &[("ephemeral-storage", 100 << 30)])]);
    scenario.submit(1, 0, asking_for(json!({"ephemeralStorage": "101Gi"})));
    assert!(
        scenario.run_for(0)[0]
            .contains("needs 101Gi of ephemeral-storage, and no node with room for it has more than 100Gi")
    );

    let held = [("ephemeral-storage".to_owned(), 50 << 30)];
    scenario.edit_node(0, |node| node.extended_used_by_other_pods = held.into_iter().collect());
    scenario.submit_all(1, &[0, 0], asking_for(json!({"ephemeralStorage": "30Gi"})));
    assert_eq!(scenario.run_for(0), ["start 1"]);
}

#[test]
fn the_resources_of_a_gpu_type_count_for_each_gpu_of_a_large_enough_replica() {
    let types = json!({"h100": {"min_gpus": "4", "extended_per_gpu": {"example.com/efa": "4"}}});
    let mut scenario = scenario(types, [with_extended(gpu_node("n", "h100", 16), &[("example.com/efa", 32)])]);
    scenario.submit_all(1, &[4, 4, 4, 2], default_fields());
    assert_eq!(scenario.run_for(0), ["start 0", "start 1", "start 3"]);
}

#[test]
fn free_gpus_are_counted_by_type_and_those_on_partly_used_nodes_are_fragmented() {
    let gpus_by_type = [("a100".into(), 2), ("slice".into(), 7)].into();
    let a100_node = |name, gpus| with_extended(gpu_node(name, "a100", gpus), &[("nvidia.com/gpu", gpus)]);
    let nodes = [
        ClusterNode { gpus_by_type, ..with_extended(gpu_node("mixed", "a100", 9), &[("nvidia.com/gpu", 2), (MIG, 7)]) },
        ClusterNode { is_cordoned: true, ..a100_node("closed", 8) },
        a100_node("whole", 8),
    ];
    let mut scenario = scenario(json!({"slice": {"resource": MIG}}), nodes);
    scenario.start(1, 3, asking_for(json!({"gpuType": "slice"})));
    scenario.start(1, 5, default_fields());

    let cluster = &mut scenario.cluster;
    let free_gpus = cluster.scheduler.run_cycle(&cluster.capacity, timestamp_at(cluster.now)).free_gpus;

    let counts = Vec::from_iter(free_gpus.iter().map(|gpus| (gpus.gpu_type.as_str(), gpus.free, gpus.fragmented)));
    assert_eq!(counts, [("a100", 5, 3), ("slice", 4, 4)]);
}

#[test]
fn two_gpu_resources_on_one_node_are_counted_apart_and_a_slice_goes_only_to_a_task_that_names_it() {
    let gpus_by_type = [("a100".into(), 2), ("slice".into(), 7)].into();
    let node =
        ClusterNode { gpus_by_type, ..with_extended(gpu_node("n", "a100", 9), &[("nvidia.com/gpu", 2), (MIG, 7)]) };
    let mut scenario = scenario(json!({"slice": {"resource": MIG}}), [node]);

    scenario.submit_all(1, &[1, 1, 1], default_fields());
    assert_eq!(scenario.run_for(0), ["start 0", "start 1"]);
    scenario.submit_all(1, &[4, 4, 3], asking_for(json!({"gpuType": "slice"})));
    assert_eq!(scenario.run_for(0), ["start 3", "start 5"]);
    assert_eq!(scenario.end(3), ["start 4"]);
    assert_eq!(scenario.end(0), ["start 2"]);
}
