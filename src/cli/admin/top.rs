//! Implements `yard top`, which shows who is using the GPUs now.

use std::process::ExitCode;

use futures::{StreamExt, TryStreamExt, stream};

use super::{
    gpu_tables::{nodes_table, usage_by_vc, user_gpus_table, vc_gpus_table},
    virtual_clusters,
};
use crate::{
    cli::{ApiClient, GlobalFlags, Result, all_pages, output::print},
    proto::ListNodesRequest,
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
    pub global_flags: GlobalFlags,
}

impl TopArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let is_shown = |view| self.view.is_none_or(|chosen| chosen == view);
        let vc_names = match &self.vc {
            Some(name) => vec![name.clone()],
            None if self.view == Some(TopView::Nodes) => Vec::new(),
            None => {
                virtual_clusters::fetch_all_vcs(client).await?.virtual_clusters.into_iter().map(|vc| vc.name).collect()
            }
        };
        let vc_fetches =
            stream::iter(vc_names).map(|name| virtual_clusters::fetch_vc(client, name)).buffered(CONCURRENT_CALLS);
        let vcs: Vec<_> = vc_fetches.try_collect().await?;
        let mut cluster = client.cluster();
        let all_nodes = if is_shown(TopView::Nodes) && self.vc.is_none() {
            Some(all_pages!(client, cluster.list_nodes(ListNodesRequest {}), nodes))
        } else {
            None
        };

        if self.global_flags.is_json() {
            all_nodes.iter().try_for_each(print::json_line)?;
            vcs.iter().try_for_each(print::json_line)?;
            return Ok(ExitCode::SUCCESS);
        }

        let nodes = match &all_nodes {
            Some(reply) => nodes_table(&reply.nodes),
            None => nodes_table(usage_by_vc(&vcs).flat_map(|(_, usage)| &usage.nodes)),
        };
        let tables =
            [(TopView::Nodes, nodes), (TopView::Vcs, vc_gpus_table(&vcs)), (TopView::Users, user_gpus_table(&vcs))];
        let shown_tables = tables.into_iter().filter_map(|(view, table)| is_shown(view).then_some(table));
        print::stdout_line(Vec::from_iter(shown_tables).join("\n\n"))?;
        Ok(ExitCode::SUCCESS)
    }
}
