//! What a virtual cluster has and uses, as its users are told.

use std::collections::{BTreeMap, HashMap};

use super::node::{ClusterCapacity, ClusterNode};
use crate::{
    domain::{
        base::quantity::{format_bytes, format_cores},
        tenancy::{
            directory::Directory,
            quota::{ANY_GPU_TYPE, GpusByType, TaskDemand},
            vc::Vc,
        },
    },
    proto::{self, GpuUsage, Usage, UserUsage},
};

/// A live task that has GPUs.
#[derive(Debug, Clone)]
pub struct GpuHolder {
    pub owner: String,
    pub demand: TaskDemand,
    /// The node and the GPUs of each replica. One that has no node yet has an empty name.
    pub gpus_by_node: Vec<(String, u64)>,
}

fn saturating_i64(count: u64) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}

pub fn summarize_vc_usage(
    vc: &Vc,
    directory: &Directory,
    capacity: &ClusterCapacity,
    holders: &[GpuHolder],
    active_tasks: u64,
) -> Usage {
    let (mut used, mut borrowed, mut users) =
        (GpusByType::default(), GpusByType::default(), BTreeMap::<_, UserUsage>::new());
    for GpuHolder { owner, demand, .. } in holders {
        let user = users.entry(owner).or_insert_with(|| UserUsage { user: owner.clone(), ..UserUsage::default() });
        let (held, gpus) = if demand.is_preemptible {
            (&mut borrowed, &mut user.preemptible_gpus)
        } else {
            (&mut used, &mut user.gpus)
        };
        held.add(demand);
        *gpus += saturating_i64(demand.requested.gpus);
    }

    let mut quotas: BTreeMap<_, _> = vc.quota.gpus.iter().map(|(key, gpus)| (key.as_str(), *gpus)).collect();
    if quotas.is_empty() {
        quotas.insert(
            ANY_GPU_TYPE,
            capacity.nodes().iter().fold(0, |sum: u64, node| sum.saturating_add(node.allocatable.gpus)),
        );
    } else if !quotas.contains_key(ANY_GPU_TYPE) {
        // Types that it borrows, or that have left its quota while they are in use.
        for gpu_type in used.gpus.keys().chain(borrowed.gpus.keys()).filter(|gpu_type| !gpu_type.is_empty()) {
            quotas.entry(gpu_type).or_insert(0);
        }
    }
    let row = |(key, quota): (&&str, &u64)| {
        let (used, unschedulable) =
            (used.counted_against(key), unschedulable_gpu_share(vc, key, directory, capacity).min(*quota));
        GpuUsage {
            gpu_type: (*key).to_owned(),
            capacity: saturating_i64(*quota),
            used: saturating_i64(used),
            preemptible: saturating_i64(borrowed.counted_against(key)),
            unschedulable: saturating_i64(unschedulable),
            available: saturating_i64(quota.saturating_sub(used).saturating_sub(unschedulable)),
        }
    };
    let usable =
        |node: &&ClusterNode| node.allocatable.gpus == 0 || quotas.keys().any(|key| matches_quota_key(node, key));
    Usage {
        gpus: quotas.iter().map(row).collect(),
        active_tasks: saturating_i64(active_tasks),
        users: users.into_values().collect(),
        nodes: describe_nodes(capacity.nodes().iter().filter(usable), holders),
    }
}

fn matches_quota_key(node: &ClusterNode, quota_key: &str) -> bool {
    quota_key == ANY_GPU_TYPE || node.has_gpu_type(quota_key)
}

/// The lost GPUs of each type are shared among all who have quota for that type. With no quota, all are its loss.
fn unschedulable_gpu_share(vc: &Vc, key: &str, directory: &Directory, capacity: &ClusterCapacity) -> u64 {
    let mut lost = BTreeMap::<_, (&ClusterNode, u128)>::new();
    for node in capacity.nodes().iter().filter(|node| !node.is_schedulable() && matches_quota_key(node, key)) {
        lost.entry(&node.gpu_type).or_insert((node, 0)).1 += u128::from(node.allocatable.gpus);
    }
    let share = |(node, lost): (&ClusterNode, u128)| {
        let quotas = directory.all_vcs().flat_map(|vc| &vc.quota.gpus).filter(|(key, _)| matches_quota_key(node, key));
        let all: u128 = quotas.map(|(_, gpus)| u128::from(*gpus)).sum();
        vc.quota.gpus.get(key).map_or(lost, |ours| (lost * u128::from(*ours)).div_ceil(all.max(1)))
    };
    lost.into_values().map(share).sum::<u128>().try_into().unwrap_or(u64::MAX)
}

pub fn describe_nodes<'a>(nodes: impl IntoIterator<Item = &'a ClusterNode>, holders: &[GpuHolder]) -> Vec<proto::Node> {
    let mut used = HashMap::<_, u64>::new();
    for holder in holders {
        for (node, gpus) in &holder.gpus_by_node {
            *used.entry(node).or_default() += gpus;
        }
    }
    let words = |amount, words: fn(u64) -> String| if amount == u64::MAX { String::new() } else { words(amount) };
    let describe = |node: &ClusterNode| proto::Node {
        name: node.name.clone(),
        gpu_type: node.gpu_type.clone().unwrap_or_default(),
        gpus: saturating_i64(node.allocatable.gpus),
        used_gpus: saturating_i64(used.get(&node.name).copied().unwrap_or(0)),
        cpu: words(node.allocatable.cpu_millis, format_cores),
        memory: words(node.allocatable.memory_bytes, format_bytes),
        ready: node.is_ready,
        cordoned: node.is_cordoned,
    };
    nodes.into_iter().map(describe).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::domain::fixtures::{DirectoryFixture, gpus, node};

    #[test]
    fn lost_gpus_are_shared_by_quota_and_rounded_up_and_nothing_is_negative() {
        let mut teams = DirectoryFixture::default();
        teams.add_vc(json!({"name": "big", "quota": {"gpus": {"a100": 10, "v100": 4}}}));
        teams.add_vc(json!({"name": "small", "quota": {"gpus": {"a100": 2}}}));
        let capacity = ClusterCapacity::from_nodes([
            node("n1", "a100", 8),
            ClusterNode { is_cordoned: true, ..node("n2", "a100", 3) },
            ClusterNode { is_ready: false, ..node("n3", "a100", 1) },
            node("n4", "v100", 4),
        ]);
        let holder = |owner: &str, count, gpu_type: &str, preemptible| GpuHolder {
            owner: owner.into(),
            demand: TaskDemand {
                requested: gpus(count),
                gpu_type: gpu_type.into(),
                is_preemptible: preemptible,
                ..TaskDemand::default()
            },
            gpus_by_node: vec![("n1".into(), count)],
        };
        let holders = [holder("ana", 2, "a100", false), holder("ana", 3, "a100", true), holder("ben", 1, "h100", true)];
        let usage = |name, holders| {
            summarize_vc_usage(teams.directory.vc(name).unwrap(), &teams.directory, &capacity, holders, 0)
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
