//! TensorFlow's strategies read the cluster from TF_CONFIG.

use std::collections::BTreeMap;

use serde_json::json;

use super::peers::{Group, Variables};
use crate::domain::spec::replicas::EVALUATOR;

pub fn variables(&Group { replicas, peers, rank }: &Group) -> Variables {
    let mut cluster = BTreeMap::<_, Vec<_>>::new();
    // The others would wait for an evaluator in the cluster, and it serves nothing.
    for (replica, peer) in replicas.iter().zip(peers).filter(|(replica, _)| replica.role != EVALUATOR) {
        cluster.entry(&replica.role).or_default().push(peer.to_string());
    }
    let task = json!({"type": replicas[rank].role, "index": replicas[rank].index});
    vec![("TF_CONFIG", json!({"cluster": cluster, "task": task}).to_string())]
}
