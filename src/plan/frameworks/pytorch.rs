//! `torchrun` reads its flags from PET_*, and sets the other variables anew for each process that it starts. Without it
//! a replica is one process.

use crate::{
    plan::peers::{FrameworkVariables, PeerGroup},
    proto::PytorchSpec,
};

pub fn pytorch_variables(spec: &PytorchSpec, &PeerGroup { replicas, peers, rank }: &PeerGroup) -> FrameworkVariables {
    let processes =
        spec.processes_per_node.map_or(replicas[rank].requirements.requested.gpus.max(1), |count| count as u64);
    let (host, port, nodes, rank) =
        (&peers[0].host, peers[0].port.to_string(), peers.len().to_string(), rank.to_string());
    let mut variables = vec![
        ("PET_MASTER_ADDR", host.clone()),
        ("PET_MASTER_PORT", port.clone()),
        ("PET_NNODES", nodes.clone()),
        ("PET_NODE_RANK", rank.clone()),
        ("PET_NPROC_PER_NODE", processes.to_string()),
        ("MASTER_ADDR", host.clone()),
        ("MASTER_PORT", port),
        ("WORLD_SIZE", nodes),
        ("NODE_RANK", rank.clone()),
        ("RANK", rank),
    ];
    // Lightning takes this variable to mean that something else starts the other processes of the replica.
    variables.extend((processes == 1).then(|| ("LOCAL_RANK", "0".into())));
    variables
}
