//! A PyTorch job is a group of workers, each of which runs either `torchrun` or a single process.
//!
//! `torchrun` reads its flags from the `PET_*` variables, and sets variables such as `RANK` and `WORLD_SIZE` anew for
//! each process that it starts. A program that runs without `torchrun` gets the values that are set here.

use super::{Framework, FrameworkVariables, PeerGroup};
use crate::{
    domain::{
        Result,
        spec::roles::{WORKER_ROLE, check_replica_count},
    },
    proto::TaskSpec,
};

/// The framework of a spec that sets `pytorch`.
pub struct Pytorch;

impl Framework for Pytorch {
    fn field_name(&self) -> &'static str {
        "pytorch"
    }

    fn is_set(&self, spec: &TaskSpec) -> bool {
        spec.pytorch.is_some()
    }

    fn copy_settings(&self, source: &TaskSpec, target: &mut TaskSpec) {
        target.pytorch = source.pytorch;
    }

    fn role_counts(&self, spec: &TaskSpec) -> Result<Vec<(&'static str, i32)>> {
        let settings = spec.pytorch.unwrap_or_default();
        check_replica_count(settings.processes_per_node, 1, "pytorch.processes_per_node")?;
        Ok(vec![(WORKER_ROLE, check_replica_count(settings.nodes, 1, "pytorch.nodes")?)])
    }

    fn variables(&self, spec: &TaskSpec, group: &PeerGroup) -> FrameworkVariables {
        let processes_per_node = match spec.pytorch.unwrap_or_default().processes_per_node {
            Some(count) => count as u64,
            None => group.replicas[group.rank].gpus.max(1),
        };
        let master = &group.addresses[0];
        let node_count = group.addresses.len();

        let mut variables = vec![
            ("PET_MASTER_ADDR", master.host.clone()),
            ("PET_MASTER_PORT", master.port.to_string()),
            ("PET_NNODES", node_count.to_string()),
            ("PET_NODE_RANK", group.rank.to_string()),
            ("PET_NPROC_PER_NODE", processes_per_node.to_string()),
            ("MASTER_ADDR", master.host.clone()),
            ("MASTER_PORT", master.port.to_string()),
            ("WORLD_SIZE", node_count.to_string()),
            ("NODE_RANK", group.rank.to_string()),
            ("RANK", group.rank.to_string()),
        ];
        // PyTorch Lightning takes LOCAL_RANK to mean that something else starts the other processes of the replica.
        if processes_per_node == 1 {
            variables.push(("LOCAL_RANK", "0".into()));
        }
        variables
    }
}
