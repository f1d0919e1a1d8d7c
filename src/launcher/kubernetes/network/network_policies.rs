//! Creates and deletes the NetworkPolicy that goes with each of a task's Services.
//!
//! With `kubernetes.network_policies`, a NetworkPolicy that is installed with Marshalyard lets only the server reach
//! tasks' pods. So each Service gets a NetworkPolicy of the same name, which lets in the clients that the Service is
//! for.

use k8s_openapi::{
    api::{
        core::v1::{Service, ServiceSpec},
        networking::v1::{
            NetworkPolicy, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec,
        },
    },
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, ObjectMeta, PostParams},
};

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

    /// Creates the NetworkPolicy of `service`, unless it exists already or the installation uses no NetworkPolicies.
    /// `service` must come from the API server, because the policy names the Service's uid as its owner.
    pub async fn create_network_policy(&self, service: &Service) -> Result<(), LaunchError> {
        if !self.uses_network_policies {
            return Ok(());
        }
        let Some(service_spec) = &service.spec else { return Ok(()) };

        let policy = build_network_policy(service, service_spec);
        let policies = self.network_policy_api(&service.namespace().unwrap_or_default());
        match self.call_with_timeout(policies.create(&PostParams::default(), &policy)).await {
            Ok(_) => Ok(()),
            Err(kube::Error::Api(status)) if status.is_already_exists() => Ok(()),
            Err(error) => Err(network_policy_error(error)),
        }
    }

    /// Deletes the NetworkPolicy of a Service. Kubernetes would delete the policy too, but only after the Service.
    pub async fn delete_network_policy(&self, namespace: &str, service_name: &str) -> Result<(), LaunchError> {
        if !self.uses_network_policies {
            return Ok(());
        }

        let policies = self.network_policy_api(namespace);
        match self.call_with_timeout(policies.delete(service_name, &DeleteParams::default())).await {
            Err(kube::Error::Api(status)) if status.code == 403 => Ok(()),
            outcome => ignore_not_found(outcome),
        }
    }
}

/// Builds the NetworkPolicy of a Service. A Service with ports exists to expose them, so anybody may reach those ports.
/// A Service with no ports is the headless Service through which an attempt's pods find each other, so those pods may
/// reach each other on every port.
fn build_network_policy(service: &Service, service_spec: &ServiceSpec) -> NetworkPolicy {
    let service_pods = LabelSelector { match_labels: service_spec.selector.clone(), match_expressions: None };
    let ports = Vec::from_iter(service_spec.ports.iter().flatten().map(|service_port| NetworkPolicyPort {
        port: Some(IntOrString::Int(service_port.port)),
        ..NetworkPolicyPort::default()
    }));
    let rule = if ports.is_empty() {
        let peers = NetworkPolicyPeer { pod_selector: Some(service_pods.clone()), ..NetworkPolicyPeer::default() };
        NetworkPolicyIngressRule { from: Some(vec![peers]), ports: None }
    } else {
        NetworkPolicyIngressRule { from: None, ports: Some(ports) }
    };

    let metadata = ObjectMeta {
        name: Some(service.name_any()),
        labels: Some(service.labels().clone()),
        owner_references: service.owner_ref(&()).map(|owner| vec![owner]),
        ..ObjectMeta::default()
    };
    let spec = NetworkPolicySpec {
        pod_selector: Some(service_pods),
        policy_types: Some(vec!["Ingress".into()]),
        ingress: Some(vec![rule]),
        egress: None,
    };
    NetworkPolicy { metadata, spec: Some(spec) }
}

/// Turns the API server's refusal of a NetworkPolicy into a launch error of the replica.
fn network_policy_error(error: kube::Error) -> LaunchError {
    match permanent_refusal(&error) {
        Some(Cause { reason, message }) => {
            LaunchError::Permanent(Cause::new(reason, format!("needs a NetworkPolicy, which {message}")))
        }
        None => error.into(),
    }
}
