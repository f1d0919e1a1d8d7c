//! Lets the pods of an attempt find each other, through a headless Service that gives each pod a DNS name. This is
//! called the peer Service.
//!
//! For example, the replica `worker-1` has the name `worker-1.yard-TASK-ATTEMPT`, whether or not its pod is ready.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Service, ServiceSpec};
use kube::api::{ObjectMeta, PostParams};

use crate::{
    domain::{base::id::AttemptId, lifecycle::Cause},
    launcher::{
        LaunchError, ReplicaHandle,
        kubernetes::{
            api::{ClusterClient, errors::permanent_refusal},
            pod::{ATTEMPT_LABEL, INSTALLATION_LABEL, TASK_LABEL, peer_addresses::peer_service_name},
        },
    },
};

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
    /// Asks the API server whether it would admit the peer Service of the replica's attempt.
    pub async fn dry_run_peer_service(&self, replica: &ReplicaHandle) -> Result<(), LaunchError> {
        let service = self.build_peer_service(replica.attempt);
        let options = PostParams { dry_run: true, ..PostParams::default() };
        let outcome = self.call_with_timeout(self.service_api(replica).create(&options, &service)).await;
        outcome.map(drop).map_err(peer_service_error)
    }

    fn build_peer_service(&self, attempt: AttemptId) -> Service {
        let labels = BTreeMap::from([
            (INSTALLATION_LABEL.to_owned(), self.installation().to_owned()),
            (TASK_LABEL.to_owned(), attempt.task.to_string()),
            (ATTEMPT_LABEL.to_owned(), attempt.number.to_string()),
        ]);
        let metadata = ObjectMeta {
            name: Some(peer_service_name(attempt)),
            labels: Some(labels.clone()),
            ..ObjectMeta::default()
        };
        let spec = ServiceSpec {
            cluster_ip: Some("None".into()),
            publish_not_ready_addresses: Some(true),
            selector: Some(labels),
            ..ServiceSpec::default()
        };
        Service { metadata, spec: Some(spec), status: None }
    }

    /// Creates the peer Service of the replica's attempt and its NetworkPolicy, unless they exist already.
    pub async fn create_peer_service(&self, replica: &ReplicaHandle) -> Result<(), LaunchError> {
        let service = self.build_peer_service(replica.attempt);
        let services = self.service_api(replica);
        let error = match self.call_with_timeout(services.create(&PostParams::default(), &service)).await {
            Ok(created) => return self.create_network_policy(&created).await,
            Err(error) => error,
        };

        // The namespace is missing. Once it has been created, the caller's next try can succeed.
        if matches!(&error, kube::Error::Api(status) if status.is_not_found()) {
            self.call_with_timeout(self.ensure_namespace(&replica.namespace)).await?;
            return Err(error.into());
        }

        // The API server runs admission before it checks for a duplicate, so creating a Service that exists can fail
        // with any error.
        match self.get_service(replica, &peer_service_name(replica.attempt)).await? {
            Some(existing) => self.create_network_policy(&existing).await,
            None => Err(peer_service_error(error)),
        }
    }
}
