//! A JAX job is a group of workers, each of which gets the arguments of `jax.distributed.initialize` as variables.

use super::{Framework, FrameworkVariables, PeerGroup};
use crate::{
    domain::{
        Result,
        spec::roles::{WORKER_ROLE, check_replica_count},
    },
    proto::TaskSpec,
};

/// The framework of a spec that sets `jax`.
pub struct Jax;

impl Framework for Jax {
    fn field_name(&self) -> &'static str {
        "jax"
    }

    fn is_set(&self, spec: &TaskSpec) -> bool {
        spec.jax.is_some()
    }

    fn copy_settings(&self, source: &TaskSpec, target: &mut TaskSpec) {
        target.jax = source.jax;
    }

    fn role_counts(&self, spec: &TaskSpec) -> Result<Vec<(&'static str, i32)>> {
        let settings = spec.jax.unwrap_or_default();
        Ok(vec![(WORKER_ROLE, check_replica_count(settings.processes, 1, "jax.processes")?)])
    }

    fn variables(&self, _spec: &TaskSpec, group: &PeerGroup) -> FrameworkVariables {
        vec![
            ("JAX_COORDINATOR_ADDRESS", group.addresses[0].to_string()),
            ("JAX_NUM_PROCESSES", group.addresses.len().to_string()),
            ("JAX_PROCESS_ID", group.rank.to_string()),
        ]
    }
}
