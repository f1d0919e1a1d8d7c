//! A TensorFlow job has one chief, and may have workers, parameter servers and an evaluator. TensorFlow's distribution
//! strategies read the roles and addresses of these replicas from the variable `TF_CONFIG`.

use std::{collections::BTreeMap, time::Duration};

use serde_json::json;

use super::{Framework, FrameworkVariables, PeerGroup};
use crate::{
    domain::{
        Result,
        base::{
            error::{AtField, require},
            time,
        },
        spec::roles::{CHIEF_ROLE, EVALUATOR_ROLE, MAX_LISTED_PEERS, WORKER_ROLE, check_replica_count},
    },
    proto::TaskSpec,
};

const PARAMETER_SERVER_ROLE: &str = "ps";
const DEFAULT_EVALUATOR_TIMEOUT: Duration = Duration::from_secs(5 * 60);

/// The framework of a spec that sets `tensorflow`.
pub struct Tensorflow;

impl Framework for Tensorflow {
    fn field_name(&self) -> &'static str {
        "tensorflow"
    }

    fn is_set(&self, spec: &TaskSpec) -> bool {
        spec.tensorflow.is_some()
    }

    fn copy_settings(&self, source: &TaskSpec, target: &mut TaskSpec) {
        target.tensorflow = source.tensorflow.clone();
    }

    fn role_counts(&self, spec: &TaskSpec) -> Result<Vec<(&'static str, i32)>> {
        let settings = spec.tensorflow.clone().unwrap_or_default();
        Ok(vec![
            (CHIEF_ROLE, 1),
            (WORKER_ROLE, check_replica_count(settings.workers, 0, "tensorflow.workers")?),
            (PARAMETER_SERVER_ROLE, check_replica_count(settings.ps, 0, "tensorflow.ps")?),
            (EVALUATOR_ROLE, settings.evaluator().into()),
        ])
    }

    fn check_total_replicas(&self, total: usize) -> Result<(), String> {
        require(total <= MAX_LISTED_PEERS, || {
            format!("{total} replicas are more than the limit of {MAX_LISTED_PEERS} that TF_CONFIG lists")
        })
    }

    fn ends_with_chief(&self) -> bool {
        true
    }

    fn variables(&self, _spec: &TaskSpec, group: &PeerGroup) -> FrameworkVariables {
        let mut cluster = BTreeMap::<_, Vec<_>>::new();
        for (replica, address) in group.replicas.iter().zip(group.addresses) {
            // An evaluator serves nothing, and the other replicas would wait for it if `TF_CONFIG` listed it.
            if replica.role != EVALUATOR_ROLE {
                cluster.entry(&replica.role).or_default().push(address.to_string());
            }
        }

        let replica = &group.replicas[group.rank];
        let task = json!({"type": replica.role, "index": replica.index});
        vec![("TF_CONFIG", json!({"cluster": cluster, "task": task}).to_string())]
    }
}

/// Parses how long the evaluator may keep running after the chief has succeeded, or returns the default.
pub fn parse_evaluator_timeout(spec: &TaskSpec) -> Result<Duration> {
    match spec.tensorflow.as_ref().and_then(|settings| settings.evaluator_timeout.as_deref()) {
        Some(text) => time::parse_duration(text).at_field("tensorflow.evaluator_timeout"),
        None => Ok(DEFAULT_EVALUATOR_TIMEOUT),
    }
}
