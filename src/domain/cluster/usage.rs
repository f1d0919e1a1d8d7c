//! This module reports to users which GPUs a virtual cluster has, and who is using them. A virtual cluster is a
//! team's share of the real cluster. Its GPU quota is a map whose keys are GPU types, or `any` for all types.

use std::collections::{BTreeMap, HashMap};

use super::node::{ClusterCapacity, ClusterNode};
use crate::{
    domain::{
        base::{
            amount::ANY_GPU_TYPE,
            quantity::{format_bytes, format_cores},
        },
        tenancy::{
            directory::Directory,
            quota::{GpusByType, TaskDemand},
            vc::Vc,
        },
    },
    proto,
    proto::{GpuUsage, MeasuredUsage, Usage, UserUsage},
};

/// A task that currently holds GPUs.
#[derive(Debug, Clone)]
pub struct GpuHolder {
    pub owner: String,
    pub demand: TaskDemand,
    /// The node and the number of GPUs of each replica. The node's name is empty while the replica has no node.
    pub gpus_by_node: Vec<(String, u64)>,
}

/// What one running replica was last measured to use.
#[derive(Debug, Clone)]
pub struct MeasuredReplica {
    pub owner: String,
    pub node: String,
    pub usage: MeasuredUsage,
}

/// Adds the usage of `replicas` to their nodes and to their owners. `nodes` and `users` must be sorted by name.
pub fn add_measured_usage(nodes: &mut [proto::Node], users: &mut [UserUsage], replicas: &[MeasuredReplica]) {
    for MeasuredReplica { owner, node, usage } in replicas {
        if let Ok(index) = nodes.binary_search_by(|described| described.name.cmp(node)) {
            nodes[index].measured.get_or_insert_default().add(usage);
        }
        if let Ok(index) = users.binary_search_by(|described| described.user.cmp(owner)) {
            users[index].measured.get_or_insert_default().add(usage);
        }
    }
}

fn saturating_i64(count: u64) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

/// Summarizes a virtual cluster's use of GPUs by type, by user and by node. `holders` are its tasks that have GPUs.
pub fn summarize_vc_usage(
    vc: &Vc,
    directory: &Directory,
    capacity: &ClusterCapacity,
    holders: &[GpuHolder],
    active_tasks: u64,
) -> Usage {
    let mut used = GpusByType::default();
    let mut preemptible = GpusByType::default();
    let mut users = BTreeMap::<_, UserUsage>::new();
    for GpuHolder { owner, demand, .. } in holders {
        let user = users.entry(owner).or_insert_with(|| UserUsage { user: owner.clone(), ..UserUsage::default() });
        let gpus = saturating_i64(demand.requested.gpus);
        if demand.is_preemptible {
            preemptible.add(demand);
            user.preemptible_gpus += gpus;
        } else {
            used.add(demand);
            user.gpus += gpus;
        }
    }

    let mut quotas: BTreeMap<_, _> = vc.quota.gpus.iter().map(|(key, gpus)| (key.as_str(), *gpus)).collect();
    if quotas.is_empty() {
        let cluster_gpus = capacity.nodes().iter().fold(0, |sum: u64, node| sum.saturating_add(node.allocatable.gpus));
        quotas.insert(ANY_GPU_TYPE, cluster_gpus);
    } else if !quotas.contains_key(ANY_GPU_TYPE) {
        // A GPU type that is in use gets a row even if there is no quota for it. That happens when preemptible tasks
        // use the type, or when the quota was removed.
        for gpu_type in used.gpus.keys().chain(preemptible.gpus.keys()).filter(|gpu_type| !gpu_type.is_empty()) {
            quotas.entry(gpu_type).or_insert(0);
        }
    }

    let usage_of_type = |(key, quota): (&&str, &u64)| {
        let used = used.counted_against(key);
        let unschedulable = unschedulable_gpu_share(vc, key, directory, capacity).min(*quota);
        GpuUsage {
            gpu_type: (*key).to_owned(),
            capacity: saturating_i64(*quota),
            used: saturating_i64(used),
            preemptible: saturating_i64(preemptible.counted_against(key)),
            unschedulable: saturating_i64(unschedulable),
            available: saturating_i64(quota.saturating_sub(used).saturating_sub(unschedulable)),
        }
    };
    let is_usable_by_vc =
        |node: &&ClusterNode| node.allocatable.gpus == 0 || quotas.keys().any(|key| matches_quota_key(node, key));
    Usage {
        gpus: quotas.iter().map(usage_of_type).collect(),
        active_tasks: saturating_i64(active_tasks),
        users: users.into_values().collect(),
        nodes: describe_nodes(capacity.nodes().iter().filter(is_usable_by_vc), holders),
    }
}

/// Whether the node's GPUs count towards the quota under `quota_key`, which is a GPU type or `any`.
fn matches_quota_key(node: &ClusterNode, quota_key: &str) -> bool {
    node.gpus_for_quota_key(quota_key) > 0
}

/// Returns how many of the GPUs on unschedulable nodes count against the quota that `vc` has under `quota_key`.
///
/// No task can use the GPUs on these nodes. The loss of each type is shared among the virtual clusters in proportion
/// to their quotas for that type, rounded up. A virtual cluster without such a quota bears the whole loss.
fn unschedulable_gpu_share(vc: &Vc, quota_key: &str, directory: &Directory, capacity: &ClusterCapacity) -> u64 {
    // Each entry also keeps one node of its type, to match quota keys against.
    let mut lost_by_type = BTreeMap::<_, (&ClusterNode, u128)>::new();
    for node in capacity.nodes().iter().filter(|node| !node.is_schedulable() && matches_quota_key(node, quota_key)) {
        let (_, lost_gpus) = lost_by_type.entry(&node.gpu_type).or_insert((node, 0));
        *lost_gpus += u128::from(node.gpus_for_quota_key(quota_key));
    }

    let share = |(node, lost_gpus): (&ClusterNode, u128)| {
        let Some(own_quota) = vc.quota.gpus.get(quota_key) else { return lost_gpus };
        let quotas = directory.all_vcs().flat_map(|vc| &vc.quota.gpus).filter(|(key, _)| matches_quota_key(node, key));
        let total_quota: u128 = quotas.map(|(_, gpus)| u128::from(*gpus)).sum();
        (lost_gpus * u128::from(*own_quota)).div_ceil(total_quota.max(1))
    };
    lost_by_type.into_values().map(share).sum::<u128>().try_into().unwrap_or(u64::MAX)
}

/// Converts nodes to their API messages, each with the number of GPUs that `holders` use on it.
pub fn describe_nodes<'a>(nodes: impl IntoIterator<Item = &'a ClusterNode>, holders: &[GpuHolder]) -> Vec<proto::Node> {
    let mut used_by_node = HashMap::<_, u64>::new();
    for holder in holders {
        for (node, gpus) in &holder.gpus_by_node {
            *used_by_node.entry(node).or_default() += gpus;
        }
    }

    // `u64::MAX` means that the node has no limit on the resource.
    let format_if_limited =
        |amount, format: fn(u64) -> String| if amount == u64::MAX { String::new() } else { format(amount) };
    let describe = |node: &ClusterNode| proto::Node {
        name: node.name.clone(),
        gpu_type: node.gpu_type.clone().unwrap_or_default(),
        gpus: saturating_i64(node.allocatable.gpus),
        used_gpus: saturating_i64(used_by_node.get(&node.name).copied().unwrap_or(0)),
        cpu: format_if_limited(node.allocatable.cpu_millis, format_cores),
        memory: format_if_limited(node.allocatable.memory_bytes, format_bytes),
        ready: node.is_ready,
        cordoned: node.is_cordoned,
        free_gpus: 0,
        quarantined: node.is_quarantined,
        unhealthy_condition: node.unhealthy_condition.clone().unwrap_or_default(),
        restriction: None,
        measured: None,
        gpus_by_type: node.gpus_by_type.iter().map(|(name, gpus)| (name.clone(), saturating_i64(*gpus))).collect(),
    };
    nodes.into_iter().map(describe).collect()
}

/// Converts nodes to their API messages, each with the GPUs that `visible_holders` use on it, and with its free GPUs.
/// `all_holders` are the GPU tasks of every virtual cluster.
pub fn describe_nodes_with_free_gpus(
    nodes: &[ClusterNode],
    visible_holders: &[GpuHolder],
    all_holders: &[GpuHolder],
) -> Vec<proto::Node> {
    let mut described = describe_nodes(nodes, visible_holders);
    for ((node, described), with_all_holders) in
        nodes.iter().zip(&mut described).zip(describe_nodes(nodes, all_holders))
    {
        let held = with_all_holders.used_gpus.saturating_add(saturating_i64(node.used_by_other_pods.gpus));
        described.free_gpus = if node.is_schedulable() { (described.gpus - held).max(0) } else { 0 };
    }
    described
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::domain::fixtures::{DirectoryFixture, gpus, node};

    #[test]
    fn lost_gpus_are_shared_by_quota_and_rounded_up_and_nothing_is_negative() {
        let mut fixture = DirectoryFixture::default();
        fixture.add_vc(json!({"name": "big", "quota": {"gpus": {"a100": 10, "v100": 4}}}));
        fixture.add_vc(json!({"name": "small", "quota": {"gpus": {"a100": 2}}}));
        let capacity = ClusterCapacity::from_nodes([
            node("n1", "a100", 8),
            ClusterNode { is_cordoned: true, ..node("n2", "a100", 3) },
            ClusterNode { is_ready: false, ..node("n3", "a100", 1) },
            node("n4", "v100", 4),
        ]);
        let holder = |owner: &str, count, gpu_type: &str, is_preemptible| GpuHolder {
            owner: owner.into(),
            demand: TaskDemand {
                requested: gpus(count),
                gpu_type: gpu_type.into(),
                is_preemptible,
                ..TaskDemand::default()
            },
            gpus_by_node: vec![("n1".into(), count)],
        };
        let holders = [holder("ana", 2, "a100", false), holder("ana", 3, "a100", true), holder("ben", 1, "h100", true)];
        let usage = |name, holders| {
            summarize_vc_usage(fixture.directory.vc(name).unwrap(), &fixture.directory, &capacity, holders, 0)
        };
        let rows = |usage: &Usage| -> Vec<_> {
            let numbers = |row: &GpuUsage| [row.capacity, row.used, row.preemptible, row.unschedulable, row.available];
            usage.gpus.iter().map(|row| format!("{} {:?}", row.gpu_type, numbers(row))).collect()
        };
        assert_eq!(rows(&usage("big", &[])), ["a100 [10, 0, 0, 4, 6]", "v100 [4, 0, 0, 0, 4]"]);
        assert_eq!(rows(&usage("default", &[])), ["any [16, 0, 0, 4, 12]"]);
        let small = usage("small", &holders);
        assert_eq!(rows(&small), ["a100 [2, 2, 3, 1, 0]", "h100 [0, 0, 1, 0, 0]"]);
        let users: Vec<_> = small.users.iter().map(|user| (&*user.user, user.gpus, user.preemptible_gpus)).collect();
        assert_eq!(users, [("ana", 2, 3), ("ben", 0, 1)]);
        let nodes: Vec<_> = small.nodes.iter().map(|node| (&*node.name, node.used_gpus)).collect();
        assert_eq!(nodes, [("n1", 6), ("n2", 0), ("n3", 0)]);
    }
}
