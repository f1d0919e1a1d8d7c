//! This module tells the replicas of an attempt about each other, once the launcher has chosen their addresses.

use super::AttemptPlan;
use crate::{
    domain::spec::{
        frameworks::{PeerAddress, PeerGroup, PeerReplica},
        replicas::MAX_LISTED_PEERS,
    },
    proto::TaskKind,
};

impl AttemptPlan {
    /// Whether the replicas need addresses at which to reach each other. In a job that uses a training framework, even
    /// a single replica needs an address.
    pub fn needs_peer_addresses(&self) -> bool {
        self.replicas.len() > 1 || self.spec.message().framework_name().is_some()
    }

    /// Gives each replica of a job its rank, the addresses of its peers and the variables of its framework. Returns a
    /// warning for each variable in the spec's `env` that Marshalyard has replaced or removed for some replica.
    ///
    /// `addresses` is in rank order, and is empty unless [`Self::needs_peer_addresses`] is true.
    pub fn add_peer_variables(&mut self, addresses: &[PeerAddress]) -> Vec<String> {
        if self.kind == TaskKind::Job {
            self.add_job_variables(addresses);
        }

        let mut warnings = Vec::new();
        for (name, value) in &self.spec.message().env {
            if self.replicas.iter().any(|replica| replica.env.get(name) != Some(value)) {
                warnings.push(format!("env.{name} is ignored: Marshalyard sets that variable."));
            }
        }
        warnings
    }

    fn add_job_variables(&mut self, addresses: &[PeerAddress]) {
        let spec = self.spec.message();
        let role_list =
            Vec::from_iter(self.spec.replicas().roles().map(|(role, count)| format!("{role}={count}"))).join(",");
        let address_list = Vec::from_iter(addresses.iter().map(PeerAddress::to_string)).join(",");
        let peers = Vec::from_iter(self.replicas.iter().map(|replica| PeerReplica {
            role: replica.role.clone(),
            index: replica.index,
            gpus: replica.requirements.requested.gpus,
            cpu_millis: replica.requirements.requested.cpu_millis,
        }));

        for (rank, replica) in self.replicas.iter_mut().enumerate() {
            let mut variables = vec![
                ("YARD_RANK", rank.to_string()),
                ("YARD_REPLICAS", peers.len().to_string()),
                ("YARD_ROLES", role_list.clone()),
            ];
            if let Some(address) = addresses.get(rank) {
                variables.push(("YARD_PORT", address.port.to_string()));
                variables.push(("YARD_FIRST_PEER", addresses[0].to_string()));
                if addresses.len() <= MAX_LISTED_PEERS {
                    variables.push(("YARD_PEERS", address_list.clone()));
                }
                let group = PeerGroup { replicas: &peers, addresses, rank };
                variables.extend(spec.frameworks().flat_map(|framework| framework.variables(spec, &group)));
            }

            variables.retain(|(name, _)| !self.inputs.secrets.contains_key(*name));
            replica.env.extend(variables.into_iter().map(|(name, value)| (name.to_owned(), value)));
        }
    }
}
