//! What `jax.distributed.initialize` takes.

use super::peers::{Group, Variables};

pub fn variables(&Group { peers, rank, .. }: &Group) -> Variables {
    vec![
        ("JAX_COORDINATOR_ADDRESS", peers[0].to_string()),
        ("JAX_NUM_PROCESSES", peers.len().to_string()),
        ("JAX_PROCESS_ID", rank.to_string()),
    ]
}
