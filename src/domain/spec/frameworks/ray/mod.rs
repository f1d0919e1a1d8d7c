//! A Ray job is a Ray cluster of one head and some workers. The program runs on the head, and the job ends with it.

use super::{Framework, FrameworkLaunch, FrameworkVariables, LaunchScript, PeerGroup};
use crate::{
    domain::{
        Result,
        spec::roles::{WORKER_ROLE, check_replica_count},
    },
    proto::TaskSpec,
};

const HEAD_ROLE: &str = "head";

const LAUNCH: FrameworkLaunch = FrameworkLaunch {
    executable: "ray",
    title: "Ray",
    token_variable: "RAY_AUTH_TOKEN",
    first_replica: LaunchScript { text: include_str!("head.sh"), helper: "" },
    other_replicas: LaunchScript { text: include_str!("worker.sh"), helper: "" },
};

/// The framework of a spec that sets `ray`.
pub struct Ray;

impl Framework for Ray {
    fn field_name(&self) -> &'static str {
        "ray"
    }

    fn is_set(&self, spec: &TaskSpec) -> bool {
        spec.ray.is_some()
    }

    fn copy_settings(&self, source: &TaskSpec, target: &mut TaskSpec) {
        target.ray = source.ray;
    }

    fn role_counts(&self, spec: &TaskSpec) -> Result<Vec<(&'static str, i32)>> {
        let workers = check_replica_count(spec.ray.unwrap_or_default().workers, 0, "ray.workers")?;
        Ok(vec![(HEAD_ROLE, 1), (WORKER_ROLE, workers)])
    }

    fn ends_with_chief(&self) -> bool {
        true
    }

    fn launch(&self) -> Option<&'static FrameworkLaunch> {
        Some(&LAUNCH)
    }

    fn variables(&self, spec: &TaskSpec, group: &PeerGroup) -> FrameworkVariables {
        let replica = &group.replicas[group.rank];
        let mut flags = format!("--disable-usage-stats --num-gpus={}", replica.gpus);
        // Ray would otherwise count all the cores of the node.
        if replica.cpu_millis > 0 {
            flags += &format!(" --num-cpus={}", replica.cpu_millis.div_ceil(1000));
        }

        let mut variables = vec![("RAY_ADDRESS", group.addresses[0].to_string()), ("YARD_RAY_FLAGS", flags)];
        // Without a token, whoever reaches a Ray cluster's ports can run programs in it.
        if !spec.env.contains_key("RAY_AUTH_MODE") {
            variables.push(("RAY_AUTH_MODE", "token".into()));
        }
        variables
    }
}
