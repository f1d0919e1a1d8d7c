//! How the pods of an attempt find each other: a headless Service that names each, ready or not.

use k8s_openapi::api::core::v1::Service;
use kube::api::PostParams;
use serde_json::json;

use crate::{
    domain::{base::id::AttemptId, lifecycle::Cause},
    launcher::{
        LaunchError, ReplicaHandle,
        kubernetes::{
            api::{ClusterClient, errors::permanent_refusal},
            pod::{ATTEMPT_LABEL, INSTALLATION_LABEL, TASK_LABEL, uses_host_network},
        },
    },
    plan::{AttemptPlan, PeerAddress},
};

const DEFAULT_PEER_PORT: u16 = 29500;

pub fn peer_service_name(attempt: AttemptId) -> String {
    format!("yard-{}-{}", attempt.task.0.simple(), attempt.number)
}

/// On the hosts' network, two replicas may share a node.
pub fn peer_port(plan: &AttemptPlan, rank: usize) -> u16 {
    plan.candidate_host_ports().nth(rank).filter(|_| uses_host_network(plan)).unwrap_or(DEFAULT_PEER_PORT)
}

pub fn peer_addresses(plan: &AttemptPlan) -> Vec<PeerAddress> {
    let host = |name| {
        if plan.replicas.len() == 1 {
            "127.0.0.1".into()
        } else {
            format!("{name}.{}", peer_service_name(plan.attempt))
        }
    };
    plan.replicas
        .iter()
        .enumerate()
        .map(|(rank, replica)| PeerAddress { host: host(replica.name()), port: peer_port(plan, rank) })
        .collect()
}

/// Turns the API server's refusal of the peer Service into a launch error of the replica.
fn peer_service_error(error: kube::Error) -> LaunchError {
    match permanent_refusal(&error) {
        Some(cause) => {
            LaunchError::Permanent(Cause::new(cause.reason, format!("needs a Service, which {}", cause.message)))
        }
        None => error.into(),
    }
}

impl ClusterClient {
    /// Asks the API whether it would admit the Service of the attempt of `replica`.
    pub async fn dry_run_peer_service(&self, replica: &ReplicaHandle) -> Result<(), LaunchError> {
        let options = PostParams { dry_run: true, ..PostParams::default() };
        let created = self
            .call_with_timeout(self.service_api(replica).create(&options, &self.build_peer_service(replica)?))
            .await;
        created.map(drop).map_err(peer_service_error)
    }

    fn build_peer_service(&self, replica: &ReplicaHandle) -> Result<Service, LaunchError> {
        let AttemptId { task, number } = replica.attempt;
        let (task, number) = (task.to_string(), number.to_string());
        let ours = json!({INSTALLATION_LABEL: self.installation(), TASK_LABEL: task, ATTEMPT_LABEL: number});
        let service = json!({
            "metadata": {"name": peer_service_name(replica.attempt), "labels": ours},
            "spec": {"clusterIP": "None", "publishNotReadyAddresses": true, "selector": ours},
        });
        serde_json::from_value(service).map_err(|error| LaunchError::permanent(error.to_string()))
    }

    pub async fn create_peer_service(&self, replica: &ReplicaHandle) -> Result<(), LaunchError> {
        let service = self.build_peer_service(replica)?;
        let error =
            match self.call_with_timeout(self.service_api(replica).create(&PostParams::default(), &service)).await {
                Ok(created) => return self.create_network_policy(&created).await,
                Err(error) => error,
            };
        if matches!(&error, kube::Error::Api(status) if status.is_not_found()) {
            self.call_with_timeout(self.ensure_namespace(&replica.namespace)).await?;
            return Err(error.into());
        }
        // As for a pod, a repeat can meet any error.
        match self.get_service(replica, &peer_service_name(replica.attempt)).await? {
            Some(adopted) => self.create_network_policy(&adopted).await,
            None => Err(peer_service_error(error)),
        }
    }
}
