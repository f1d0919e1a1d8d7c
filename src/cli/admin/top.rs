//! Implements `yard top`, and formats the tables of GPU use that `yard vc get` prints too.

use std::process::ExitCode;

use futures::{StreamExt, TryStreamExt, stream};

use super::virtual_clusters;
use crate::{
    cli::{
        ApiClient, GlobalFlags, Result, all_pages,
        output::{print, print::format_table},
    },
    proto::{GetVirtualClusterResponse, ListNodesRequest, Node, Usage},
};

/// How many virtual clusters are fetched at a time.
const CONCURRENT_CALLS: usize = 8;

/// One of the three tables of `yard top`.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum TopView {
    #[value(alias = "node")]
    Nodes,
    #[value(alias = "vc")]
    Vcs,
    #[value(alias = "user")]
    Users,
}

/// The arguments of `yard top`.
#[derive(clap::Args)]
pub struct TopArgs {
    /// The table to show: GPU use by node, by virtual cluster or by user [default: all three]
    view: Option<TopView>,
    /// Show only this virtual cluster [default: all that you may use]
    #[arg(long)]
    vc: Option<String>,
    #[command(flatten)]
    pub common: GlobalFlags,
}

impl TopArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let is_shown = |view| self.view.is_none_or(|chosen| chosen == view);
        let names = match &self.vc {
            Some(name) => vec![name.clone()],
            None if self.view == Some(TopView::Nodes) => Vec::new(),
            None => {
                virtual_clusters::fetch_all_vcs(client).await?.virtual_clusters.into_iter().map(|vc| vc.name).collect()
            }
        };
        let replies =
            stream::iter(names).map(|name| virtual_clusters::fetch_vc(client, name)).buffered(CONCURRENT_CALLS);
        let replies: Vec<_> = replies.try_collect().await?;
        let mut cluster = client.cluster();
        let all_nodes = if is_shown(TopView::Nodes) && self.vc.is_none() {
            Some(all_pages!(client, cluster.list_nodes(ListNodesRequest {}), nodes))
        } else {
            None
        };

        if self.common.is_json() {
            all_nodes.iter().try_for_each(print::json_line)?;
            replies.iter().try_for_each(print::json_line)?;
            return Ok(ExitCode::SUCCESS);
        }

        let nodes = match &all_nodes {
            Some(reply) => nodes_table(&reply.nodes),
            None => nodes_table(usage_by_vc(&replies).flat_map(|(_, usage)| &usage.nodes)),
        };
        let tables = [
            (TopView::Nodes, nodes),
            (TopView::Vcs, vc_gpus_table(&replies)),
            (TopView::Users, user_gpus_table(&replies)),
        ];
        let shown_tables = tables.into_iter().filter_map(|(view, table)| is_shown(view).then_some(table));
        print::stdout_line(Vec::from_iter(shown_tables).join("\n\n"))?;
        Ok(ExitCode::SUCCESS)
    }
}

fn usage_by_vc(vcs: &[GetVirtualClusterResponse]) -> impl Iterator<Item = (&String, &Usage)> {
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
