//! An MPI job is a group of workers. The first worker runs Open MPI's `mpirun`, which starts processes on all workers.
//!
//! `mpirun` normally reaches the other hosts with `ssh`, but an image should need no SSH server. So each other worker
//! listens on its port (`listen.sh`), and `mpirun` is given a small program in place of `ssh` (`agent.sh`). That
//! program sends the attempt's secret token and the command line of Open MPI's daemon, and the worker runs the command
//! (`run_daemon.sh`).

use super::{Framework, FrameworkLaunch, FrameworkVariables, LaunchScript, PeerGroup};
use crate::{
    domain::{
        Result,
        base::error::require,
        spec::roles::{MAX_LISTED_PEERS, WORKER_ROLE, check_replica_count},
    },
    proto::TaskSpec,
};

const LAUNCH: FrameworkLaunch = FrameworkLaunch {
    executable: "mpirun",
    title: "Open MPI",
    token_variable: "YARD_PEER_TOKEN",
    first_replica: LaunchScript { text: include_str!("run_program.sh"), helper: include_str!("agent.sh") },
    other_replicas: LaunchScript { text: include_str!("listen.sh"), helper: include_str!("run_daemon.sh") },
};

/// The framework of a spec that sets `mpi`.
pub struct Mpi;

impl Framework for Mpi {
    fn field_name(&self) -> &'static str {
        "mpi"
    }

    fn is_set(&self, spec: &TaskSpec) -> bool {
        spec.mpi.is_some()
    }

    fn copy_settings(&self, source: &TaskSpec, target: &mut TaskSpec) {
        target.mpi = source.mpi;
    }

    fn role_counts(&self, spec: &TaskSpec) -> Result<Vec<(&'static str, i32)>> {
        let settings = spec.mpi.unwrap_or_default();
        check_replica_count(settings.processes_per_node, 1, "mpi.processes_per_node")?;
        Ok(vec![(WORKER_ROLE, check_replica_count(settings.nodes, 1, "mpi.nodes")?)])
    }

    fn check_total_replicas(&self, total: usize) -> Result<(), String> {
        require(total <= MAX_LISTED_PEERS, || {
            format!("{total} nodes are more than the limit of {MAX_LISTED_PEERS} that the host file lists")
        })
    }

    fn ends_with_chief(&self) -> bool {
        true
    }

    fn launch(&self) -> Option<&'static FrameworkLaunch> {
        Some(&LAUNCH)
    }

    /// Puts `mpirun` in front of the command, unless the user has done so to give it flags.
    fn complete_command(&self, mut command: Vec<String>) -> Vec<String> {
        let program = command.first().and_then(|program| program.rsplit('/').next());
        if !matches!(program, Some("mpirun" | "mpiexec")) {
            command.insert(0, LAUNCH.executable.into());
        }
        command
    }

    fn variables(&self, spec: &TaskSpec, group: &PeerGroup) -> FrameworkVariables {
        if group.rank > 0 {
            return Vec::new();
        }
        let processes_per_node = spec.mpi.unwrap_or_default().processes_per_node.map(|count| count as u64);
        let slots = group.replicas.iter().map(|replica| processes_per_node.unwrap_or(replica.gpus.max(1)));

        // Open MPI starts the processes of `localhost` itself. With the local launcher, every host is that one.
        let mut local_slots = 0;
        let mut remote_hosts = String::new();
        for (address, slots) in group.addresses.iter().zip(slots) {
            if address.host == group.addresses[0].host {
                local_slots += slots;
            } else {
                remote_hosts += &format!("\n{} slots={slots}", address.host);
            }
        }
        vec![("YARD_MPI_HOSTS", format!("localhost slots={local_slots}{remote_hosts}"))]
    }
}
