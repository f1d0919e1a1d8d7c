//! Decides the host name and the port at which a replica is reached by its peers, the other replicas of its attempt.
//!
//! `network::peer_service` creates the Service that makes the host names resolve.

use super::uses_host_network;
use crate::{
    domain::base::id::AttemptId,
    plan::{AttemptPlan, PeerAddress},
};

const DEFAULT_PEER_PORT: u16 = 29500;

/// The name of the headless Service that gives each of the attempt's pods a DNS name.
pub fn peer_service_name(attempt: AttemptId) -> String {
    format!("yard-{}-{}", attempt.task.0.simple(), attempt.number)
}

/// The port on which the replica at `rank` listens for its peers. On the host's network each replica has a different
/// port, because two replicas may share a node.
pub fn peer_port(plan: &AttemptPlan, rank: usize) -> u16 {
    plan.candidate_host_ports().nth(rank).filter(|_| uses_host_network(plan)).unwrap_or(DEFAULT_PEER_PORT)
}

/// The addresses of the attempt's replicas, in the order of their ranks.
pub fn peer_addresses(plan: &AttemptPlan) -> Vec<PeerAddress> {
    let mut addresses = Vec::new();
    for (rank, replica) in plan.replicas.iter().enumerate() {
        // An attempt with one replica has no peer Service.
        let host = if plan.replicas.len() == 1 {
            "127.0.0.1".into()
        } else {
            format!("{}.{}", replica.name(), peer_service_name(plan.attempt))
        };
        addresses.push(PeerAddress { host, port: peer_port(plan, rank) });
    }
    addresses
}
