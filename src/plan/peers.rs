//! What the replicas of an attempt are told of each other, once the launcher has said where they listen.

use std::fmt;

use super::{
    AttemptPlan, ReplicaPlan,
    frameworks::{jax, pytorch, tensorflow},
};
use crate::{domain::spec::replicas::MAX_LISTED_PEERS, proto::TaskKind};

/// Where the others reach a replica.
#[derive(Debug, Clone, PartialEq)]
pub struct PeerAddress {
    pub host: String,
    pub port: u16,
}

impl fmt::Display for PeerAddress {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// All that a framework makes its variables from.
pub struct PeerGroup<'a> {
    /// Both are in the order of their ranks.
    pub replicas: &'a [ReplicaPlan],
    pub peers: &'a [PeerAddress],
    pub rank: usize,
}

pub type FrameworkVariables = Vec<(&'static str, String)>;

impl AttemptPlan {
    /// Whether its replicas need addresses.
    pub fn needs_peer_addresses(&self) -> bool {
        self.replicas.len() > 1 || self.spec.message().framework().is_some()
    }

    /// `peers` is empty unless it `is_group`. Returns what the owner should know of their own variables.
    pub fn add_peer_variables(&mut self, peers: &[PeerAddress]) -> Vec<String> {
        let spec = self.spec.message();
        let roles =
            Vec::from_iter(self.spec.replicas().roles().map(|(role, count)| format!("{role}={count}"))).join(",");
        let all = Vec::from_iter(peers.iter().map(PeerAddress::to_string)).join(",");
        for rank in (0..self.replicas.len()).filter(|_| self.kind == TaskKind::Job) {
            let mut variables = vec![
                ("YARD_RANK", rank.to_string()),
                ("YARD_REPLICAS", self.replicas.len().to_string()),
                ("YARD_ROLES", roles.clone()),
            ];
            if let Some(own) = peers.get(rank) {
                let group = PeerGroup { replicas: &self.replicas, peers, rank };
                variables.extend([("YARD_PORT", own.port.to_string()), ("YARD_FIRST_PEER", peers[0].to_string())]);
                variables.extend((peers.len() <= MAX_LISTED_PEERS).then(|| ("YARD_PEERS", all.clone())));
                variables.extend(spec.tensorflow.iter().flat_map(|_| tensorflow::tensorflow_variables(&group)));
                variables.extend(spec.pytorch.iter().flat_map(|spec| pytorch::pytorch_variables(spec, &group)));
                variables.extend(spec.jax.iter().flat_map(|_| jax::jax_variables(&group)));
            }
            variables.retain(|(name, _)| !self.inputs.secrets.contains_key(*name));
            self.replicas[rank].env.extend(variables.into_iter().map(|(name, value)| (name.to_owned(), value)));
        }
        let overridden = |(name, value): &(&String, &String)| {
            self.replicas.iter().any(|replica| replica.env.get(*name) != Some(value))
        };
        spec.env
            .iter()
            .filter(overridden)
            .map(|(name, _)| format!("env.{name} is ignored: Marshalyard sets that variable."))
            .collect()
    }
}
