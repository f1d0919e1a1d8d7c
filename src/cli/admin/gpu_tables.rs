//! Formats the tables of current GPU use that `yard top` and `yard vc get` print.
//!
//! A virtual cluster (`vc` in names) is a team's share of the cluster.

use crate::{
    cli::output::print::{format_table, format_table_without_empty_columns},
    proto::{GetVirtualClusterResponse, Node, Usage, UserUsage},
};

/// The headings of `MeasuredUsage::formatted_columns`.
const MEASURED_HEADER: [&str; 4] = ["GPU UTIL", "GPU MEMORY", "CPU USED", "MEMORY USED"];

/// Returns the name and the current usage of each virtual cluster.
pub fn usage_by_vc(vcs: &[GetVirtualClusterResponse]) -> impl Iterator<Item = (&String, &Usage)> {
    vcs.iter().filter_map(|vc| Some((&vc.virtual_cluster.as_ref()?.name, vc.usage.as_ref()?)))
}

/// Says whether the node is ready, and each reason for which it gets no new work.
pub fn node_state(node: &Node) -> String {
    let flags = [
        (true, if node.ready { "ready" } else { "not ready" }),
        (node.cordoned, "cordoned"),
        (node.quarantined, "quarantined"),
        (!node.unhealthy_condition.is_empty(), "unhealthy"),
    ];
    Vec::from_iter(flags.into_iter().filter_map(|(applies, word)| applies.then_some(word))).join(", ")
}

/// The node's GPU type, or each of its types with the number of GPUs if it has several.
pub fn node_gpu_types(node: &Node) -> String {
    let with_count = |(gpu_type, gpus)| format!("{gpus} {gpu_type}").trim_end().to_owned();
    let types = Vec::from_iter(node.gpus_by_type.iter().map(with_count));
    if types.is_empty() { node.gpu_type.clone() } else { types.join(", ") }
}

pub fn nodes_table<'a>(nodes: impl IntoIterator<Item = &'a Node>) -> String {
    let row = |node: &Node| {
        let Node { name, gpus, used_gpus, cpu, memory, measured, .. } = node.clone();
        let capacity =
            [name, node_state(node), node_gpu_types(node), gpus.to_string(), used_gpus.to_string(), cpu, memory];
        [&capacity[..], &measured.unwrap_or_default().formatted_columns()].concat()
    };
    let header = ["NODE", "STATE", "GPU TYPE", "GPUS", "USED", "CPU", "MEMORY"];
    let rows = nodes.into_iter().map(row).collect();
    format_table_without_empty_columns(&[&header[..], &MEASURED_HEADER].concat(), rows, header.len())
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
    let row = |(vc, user): (&String, &UserUsage)| {
        let held = [user.user.clone(), vc.clone(), user.gpus.to_string(), user.preemptible_gpus.to_string()];
        [held, user.measured.unwrap_or_default().formatted_columns()].concat()
    };
    let header = ["USER", "VC", "GPUS", "PREEMPTIBLE"];
    format_table_without_empty_columns(
        &[header, MEASURED_HEADER].concat(),
        rows.into_iter().map(row).collect(),
        header.len(),
    )
}
