//! Formats the tables of current GPU use that `yard top` and `yard vc get` print.
//!
//! A virtual cluster (`vc` in names) is a team's share of the cluster.

use crate::{
    cli::output::print::format_table,
    proto::{GetVirtualClusterResponse, Node, Usage},
};

/// Returns the name and the current usage of each virtual cluster.
pub fn usage_by_vc(vcs: &[GetVirtualClusterResponse]) -> impl Iterator<Item = (&String, &Usage)> {
    vcs.iter().filter_map(|vc| Some((&vc.virtual_cluster.as_ref()?.name, vc.usage.as_ref()?)))
}

pub fn nodes_table<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> String {
    let row = |node: &Node| {
        let state = format!(
            "{}{}",
            if node.ready { "ready" } else { "not ready" },
            if node.cordoned { ", cordoned" } else { "" }
        );
        let Node { name, gpu_type, gpus, used_gpus, cpu, memory, .. } = node.clone();
        [name, state, gpu_type, gpus.to_string(), used_gpus.to_string(), cpu, memory]
    };
    format_table(["NODE", "STATE", "GPU TYPE", "GPUS", "USED", "CPU", "MEMORY"], nodes.into_iter().map(row))
}

/// Formats a row of capacity and use for each GPU type of each virtual cluster.
pub fn vc_gpus_table(vcs: &[GetVirtualClusterResponse]) -> String {
    let rows = usage_by_vc(vcs).flat_map(|(name, usage)| {
        usage.gpus.iter().map(move |row| {
            let numbers =
                [row.capacity, row.used, row.preemptible, row.unschedulable, row.available, usage.active_tasks];
            let [capacity, used, preemptible, unschedulable, available, tasks] =
                numbers.map(|number| number.to_string());
            [name.clone(), row.gpu_type.clone(), capacity, used, preemptible, unschedulable, available, tasks]
        })
    });
    format_table(
        ["VC", "GPU TYPE", "CAPACITY", "USED", "PREEMPTIBLE", "UNSCHEDULABLE", "AVAILABLE", "ACTIVE TASKS"],
        rows,
    )
}

/// Formats a row for each user of each virtual cluster, with the users who hold the most GPUs first.
pub fn user_gpus_table(vcs: &[GetVirtualClusterResponse]) -> String {
    let mut rows: Vec<_> =
        usage_by_vc(vcs).flat_map(|(name, usage)| usage.users.iter().map(move |user| (name, user))).collect();
    rows.sort_by_key(|(_, user)| std::cmp::Reverse(user.gpus + user.preemptible_gpus));
    let rows = rows
        .into_iter()
        .map(|(vc, user)| [user.user.clone(), vc.clone(), user.gpus.to_string(), user.preemptible_gpus.to_string()]);
    format_table(["USER", "VC", "GPUS", "PREEMPTIBLE"], rows)
}
