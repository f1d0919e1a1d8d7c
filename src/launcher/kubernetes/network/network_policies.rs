//! NetworkPolicies. The installation's own lets only the server reach our pods. Each Service of ours gets one of its
//! name, which lets in those that the Service is for.

use k8s_openapi::api::{core::v1::Service, networking::v1::NetworkPolicy};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, PostParams},
};
use serde_json::json;

use crate::{
    domain::lifecycle::Cause,
    launcher::{
        LaunchError,
        kubernetes::api::{
            ClusterClient,
            errors::{ignore_not_found, permanent_refusal},
        },
    },
};

impl ClusterClient {
    pub fn network_policy_api(&self, namespace: &str) -> Api<NetworkPolicy> {
        Api::namespaced(self.client.clone(), namespace)
    }

    /// `service` is as the API has it. One with ports is for anybody, and one without for its own pods.
    pub async fn create_network_policy(&self, service: &Service) -> Result<(), LaunchError> {
        let Some(spec) = service.spec.as_ref().filter(|_| self.uses_network_policies) else { return Ok(()) };
        let pods = json!({"matchLabels": spec.selector});
        let ports = Vec::from_iter(spec.ports.iter().flatten().map(|port| json!({"port": port.port})));
        let rule = if ports.is_empty() { json!({"from": [{"podSelector": pods}]}) } else { json!({"ports": ports}) };
        let policy = json!({
            "metadata": {"name": service.name_any(), "labels": service.labels(), "ownerReferences": [service.owner_ref(&())]},
            "spec": {"podSelector": pods, "policyTypes": ["Ingress"], "ingress": [rule]},
        });
        let policy = serde_json::from_value(policy).map_err(|error| LaunchError::permanent(error.to_string()))?;
        match self
            .call_with_timeout(
                self.network_policy_api(&service.namespace().unwrap_or_default())
                    .create(&PostParams::default(), &policy),
            )
            .await
        {
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            created => created.map(drop).map_err(|error| match permanent_refusal(&error) {
                Some(Cause { reason, message }) => {
                    LaunchError::Permanent(Cause::new(reason, format!("needs a NetworkPolicy, which {message}")))
                }
                None => error.into(),
            }),
        }
    }

    /// Kubernetes would delete it too, but only after the Service.
    pub async fn delete_network_policy(&self, namespace: &str, service: &str) -> Result<(), LaunchError> {
        if !self.uses_network_policies {
            return Ok(());
        }
        match self.call_with_timeout(self.network_policy_api(namespace).delete(service, &DeleteParams::default())).await
        {
            Err(kube::Error::Api(status)) if status.code == 403 => Ok(()),
            deleted => ignore_not_found(deleted),
        }
    }
}
