//! How the pods of an attempt find each other: a headless Service that names each, ready or not.

use k8s_openapi::api::core::v1::Service;
use kube::api::PostParams;
use serde_json::json;

use super::{
    api::Cluster,
    errors::refusal,
    pod::{ATTEMPT_LABEL, INSTALLATION_LABEL, TASK_LABEL, on_host_network},
};
use crate::{
    domain::{id::AttemptId, lifecycle::Cause},
    launcher::{Handle, LaunchError},
    plan::{Peer, Plan},
};

const USUAL_PORT: u16 = 29500;

pub fn service_name(attempt: AttemptId) -> String {
    format!("yard-{}-{}", attempt.task.0.simple(), attempt.number)
}

/// On the hosts' network, two replicas may share a node.
pub fn port(plan: &Plan, rank: usize) -> u16 {
    plan.shared_ports().nth(rank).filter(|_| on_host_network(plan)).unwrap_or(USUAL_PORT)
}

pub fn all(plan: &Plan) -> Vec<Peer> {
    let host = |name| {
        if plan.replicas.len() == 1 { "127.0.0.1".into() } else { format!("{name}.{}", service_name(plan.attempt)) }
    };
    plan.replicas
        .iter()
        .enumerate()
        .map(|(rank, replica)| Peer { host: host(replica.name()), port: port(plan, rank) })
        .collect()
}

/// Turns the API server's refusal of the peer Service into a launch error of the replica.
fn refusal_of_service(error: kube::Error) -> LaunchError {
    match refusal(&error) {
        Some(cause) => {
            LaunchError::Permanent(Cause::new(cause.reason, format!("needs a Service, which {}", cause.message)))
        }
        None => error.into(),
    }
}

impl Cluster {
    /// Asks the API whether it would admit the Service of the attempt of `replica`.
    pub async fn dry_run_peer_service(&self, replica: &Handle) -> Result<(), LaunchError> {
        let options = PostParams { dry_run: true, ..PostParams::default() };
        let created = self.call(self.services(replica).create(&options, &self.peer_service(replica)?)).await;
        created.map(drop).map_err(refusal_of_service)
    }

    fn peer_service(&self, replica: &Handle) -> Result<Service, LaunchError> {
        let AttemptId { task, number } = replica.attempt;
        let (task, number) = (task.to_string(), number.to_string());
        let ours = json!({INSTALLATION_LABEL: self.installation(), TASK_LABEL: task, ATTEMPT_LABEL: number});
        let service = json!({
            "metadata": {"name": service_name(replica.attempt), "labels": ours},
            "spec": {"clusterIP": "None", "publishNotReadyAddresses": true, "selector": ours},
        });
        serde_json::from_value(service).map_err(|error| LaunchError::refused(error.to_string()))
    }

    pub async fn gather(&self, replica: &Handle) -> Result<(), LaunchError> {
        let service = self.peer_service(replica)?;
        let error = match self.call(self.services(replica).create(&PostParams::default(), &service)).await {
            Ok(created) => return self.let_in(&created).await,
            Err(error) => error,
        };
        if matches!(&error, kube::Error::Api(status) if status.is_not_found()) {
            self.call(self.ensure_namespace(&replica.namespace)).await?;
            return Err(error.into());
        }
        // As for a pod, a repeat can meet any error.
        match self.service(replica, &service_name(replica.attempt)).await? {
            Some(adopted) => self.let_in(&adopted).await,
            None => Err(refusal_of_service(error)),
        }
    }
}
