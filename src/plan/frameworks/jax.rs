//! What `jax.distributed.initialize` takes.

use crate::plan::peers::{FrameworkVariables, PeerGroup};

pub fn jax_variables(&PeerGroup { peers, rank, .. }: &PeerGroup) -> FrameworkVariables {
    vec![
        ("JAX_COORDINATOR_ADDRESS", peers[0].to_string()),
        ("JAX_NUM_PROCESSES", peers.len().to_string()),
        ("JAX_PROCESS_ID", rank.to_string()),
    ]
}
