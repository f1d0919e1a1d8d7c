//! TensorFlow's strategies read the cluster from TF_CONFIG.

use std::collections::BTreeMap;

use serde_json::json;

use crate::{
    domain::spec::replicas::EVALUATOR_ROLE,
    plan::peers::{FrameworkVariables, PeerGroup},
};

pub fn tensorflow_variables(&PeerGroup { replicas, peers, rank }: &PeerGroup) -> FrameworkVariables {
    let mut cluster = BTreeMap::<_, Vec<_>>::new();
    // The others would wait for an evaluator in the cluster, and it serves nothing.
    for (replica, peer) in replicas.iter().zip(peers).filter(|(replica, _)| replica.role != EVALUATOR_ROLE) {
        cluster.entry(&replica.role).or_default().push(peer.to_string());
    }
    let task = json!({"type": replicas[rank].role, "index": replicas[rank].index});
    vec![("TF_CONFIG", json!({"cluster": cluster, "task": task}).to_string())]
}
