//! Implements `yard node`, which shows why nodes get no new work, and closes and opens them.

use std::process::ExitCode;

use super::gpu_tables::{node_gpu_types, node_state};
use crate::{
    cli::{
        ApiClient, ExecutableSubcommand, GlobalFlags, Result, all_pages,
        output::print::{FULL_TIME_FORMAT, format_local_time, format_table, sanitize_for_terminal},
    },
    proto::{CordonNodeRequest, ListNodesRequest, Node, ReleaseNodeRequest},
};

/// The subcommands of `yard node`.
#[derive(clap::Subcommand)]
pub enum NodeCommand {
    /// List the nodes, and say why a node gets no new work
    List,
    /// Give a node no new tasks until it is released. Its running tasks keep running
    Cordon {
        /// The node's name
        name: String,
        /// A note for other admins
        #[arg(long, default_value = "", hide_default_value = true)]
        reason: String,
    },
    /// Return a cordoned or quarantined node to service
    Release {
        /// The node's name
        name: String,
    },
}

fn node_row(node: &Node) -> [String; 7] {
    let restriction = node.restriction.clone().unwrap_or_default();
    let cordoned_by = (!restriction.created_by.is_empty()).then(|| format!("Cordoned by {}.", restriction.created_by));
    let reasons = [cordoned_by.unwrap_or_default(), restriction.reason, node.unhealthy_condition.clone()];
    [
        node.name.clone(),
        node_state(node),
        node_gpu_types(node),
        node.gpus.to_string(),
        node.free_gpus.to_string(),
        format_local_time(restriction.expire_time, FULL_TIME_FORMAT),
        Vec::from_iter(reasons.into_iter().filter(|reason| !reason.is_empty())).join(" "),
    ]
}

impl ExecutableSubcommand for NodeCommand {
    async fn execute(self, client: &ApiClient, global_flags: &GlobalFlags) -> Result<ExitCode> {
        let mut cluster = client.cluster();
        match self {
            Self::List => {
                let reply = all_pages!(client, cluster.list_nodes(ListNodesRequest {}), nodes);
                let header = ["NODE", "STATE", "GPU TYPE", "GPUS", "FREE", "UNTIL", "REASON"];
                global_flags.print_reply(&reply, |reply| format_table(header, reply.nodes.iter().map(node_row)))
            }
            Self::Cordon { name, reason } => {
                let reply =
                    client.check_reply(cluster.cordon_node(CordonNodeRequest { name: name.clone(), reason }).await)?;
                let summary = format!("Cordoned {name}. It gets no new tasks until `yard node release {name}`.");
                global_flags.print_reply(&reply, |_| sanitize_for_terminal(&summary))
            }
            Self::Release { name } => {
                let reply =
                    client.check_reply(cluster.release_node(ReleaseNodeRequest { name: name.clone() }).await)?;
                global_flags.print_reply(&reply, |_| sanitize_for_terminal(&format!("Released {name}.")))
            }
        }
    }
}
