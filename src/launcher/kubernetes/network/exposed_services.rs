//! Exposes a task's ports outside the cluster, and finds the address at which each port can then be reached.
//!
//! Each exposed port gets a Service that the pod owns. A pod on the host's network needs no Service, because its ports
//! are open at its node's address.

use k8s_openapi::api::core::v1::{Pod, Service, ServicePort, ServiceSpec};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, ObjectMeta, PostParams},
};

use crate::{
    domain::cluster::node::ClusterCapacity,
    launcher::{
        ExposedAddress, ExposedPort, LaunchError, ReplicaHandle,
        kubernetes::{
            api::{ClusterClient, errors::describe_kube_error},
            pod::INSTALLATION_LABEL,
        },
    },
};

pub fn exposed_service_name(replica: &ReplicaHandle, exposed_port: &ExposedPort) -> String {
    format!("yard-{}-{}-{}", replica.attempt.task.0.simple(), replica.attempt.number, exposed_port.port_index)
}

fn is_on_host_network(pod: &Pod) -> bool {
    pod.spec.as_ref().and_then(|spec| spec.host_network).unwrap_or(false)
}

/// Builds the Service of an exposed port. The Service selects only `pod`, and is owned by it.
fn build_exposed_service(name: &str, pod: &Pod, exposed_port: &ExposedPort) -> Service {
    let mut labels = pod.labels().clone();
    labels.retain(|key, _| key.starts_with("marshalyard.io/"));

    let metadata = ObjectMeta {
        name: Some(name.to_owned()),
        labels: Some(labels.clone()),
        owner_references: pod.owner_ref(&()).map(|owner| vec![owner]),
        ..ObjectMeta::default()
    };
    let spec = ServiceSpec {
        type_: Some(exposed_port.service_type.clone()),
        selector: Some(labels),
        ports: Some(vec![ServicePort { port: exposed_port.port.into(), ..ServicePort::default() }]),
        // A pod stops counting as ready once one of its helper containers has finished, but its port must stay
        // reachable.
        publish_not_ready_addresses: Some(true),
        ..ServiceSpec::default()
    };
    Service { metadata, spec: Some(spec), status: None }
}

impl ClusterClient {
    /// The API for the Services in the replica's namespace.
    pub fn service_api(&self, replica: &ReplicaHandle) -> Api<Service> {
        Api::namespaced(self.client.clone(), &replica.namespace)
    }

    /// Creates the Service and the NetworkPolicy of an exposed port, unless they exist already.
    pub async fn expose(
        &self,
        replica: &ReplicaHandle,
        pod: &Pod,
        exposed_port: &ExposedPort,
    ) -> Result<(), LaunchError> {
        if is_on_host_network(pod) {
            return Ok(());
        }

        let name = exposed_service_name(replica, exposed_port);
        let service = build_exposed_service(&name, pod, exposed_port);
        let services = self.service_api(replica);
        let outcome = match self.call_with_timeout(services.create(&PostParams::default(), &service)).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => {
                self.call_with_timeout(services.get(&name)).await
            }
            outcome => outcome,
        };
        let service = outcome.map_err(|error| LaunchError::Transient(describe_kube_error(&error)))?;

        self.create_network_policy(&service).await
    }

    /// Reads a Service in the replica's namespace. Returns `None` also if the Service lacks the label of this
    /// Marshalyard installation.
    pub async fn get_service(&self, replica: &ReplicaHandle, name: &str) -> Result<Option<Service>, LaunchError> {
        let belongs_to_installation =
            |service: &Service| service.labels().get(INSTALLATION_LABEL).is_some_and(|id| id == self.installation());
        match self.call_with_timeout(self.service_api(replica).get_opt(name)).await {
            // A server that may not read Services here could not have created this Service either.
            Err(kube::Error::Api(status)) if status.code == 403 => Ok(None),
            outcome => Ok(outcome?.filter(belongs_to_installation)),
        }
    }

    /// Deletes one of this installation's Services, and its NetworkPolicy. This does not wait for a load balancer's
    /// finalizer, because by now the load balancer leads nowhere.
    pub async fn delete_service(&self, replica: &ReplicaHandle, name: &str) -> Result<(), LaunchError> {
        let Some(service) = self.get_service(replica, name).await? else { return Ok(()) };
        self.delete_network_policy(&replica.namespace, name).await?;

        let services = self.service_api(replica);
        match self.call_with_timeout(services.delete(&service.name_any(), &DeleteParams::default())).await {
            Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => Ok(()),
            outcome => Ok(outcome.map(drop)?),
        }
    }

    /// Finds the address at which an exposed port can be reached now.
    pub async fn exposed_address(
        &self,
        replica: &ReplicaHandle,
        pod: &Pod,
        exposed_port: &ExposedPort,
        capacity: &ClusterCapacity,
    ) -> Result<ExposedAddress, LaunchError> {
        let service = if is_on_host_network(pod) {
            None
        } else {
            self.get_service(replica, &exposed_service_name(replica, exposed_port)).await?
        };
        Ok(choose_address(pod, service.as_ref(), exposed_port.port, capacity))
    }
}

/// Chooses the address of an exposed port. On the host's network, that is the address of the pod's node. Otherwise it
/// is the load balancer's address if there is one, or else the node port on a ready node, preferably the pod's node.
fn choose_address(pod: &Pod, service: Option<&Service>, port: u16, capacity: &ClusterCapacity) -> ExposedAddress {
    let node_name = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
    let pod_node = capacity.nodes().iter().find(|node| Some(&node.name) == node_name);
    if is_on_host_network(pod) {
        let host = pod_node.and_then(|node| node.address.as_ref()).or_else(|| pod.status.as_ref()?.host_ip.as_ref());
        return host.map_or(ExposedAddress::Pending, |host| http_address(host, port.into()));
    }

    let Some(service) = service else { return ExposedAddress::Pending };
    if let Some(host) = load_balancer_host(service) {
        return http_address(host, port.into());
    }

    let Some(node_port) = service.spec.as_ref().and_then(|spec| spec.ports.as_ref()?.first()?.node_port) else {
        return ExposedAddress::Pending;
    };
    let mut ready_nodes = pod_node.into_iter().chain(capacity.nodes()).filter(|node| node.is_ready);
    match ready_nodes.find_map(|node| node.address.as_ref()) {
        Some(host) => http_address(host, node_port),
        None => ExposedAddress::NoReadyNode,
    }
}

fn load_balancer_host(service: &Service) -> Option<&str> {
    let ingresses = service.status.as_ref()?.load_balancer.as_ref()?.ingress.as_ref()?;
    ingresses.iter().find_map(|ingress| ingress.ip.as_deref().or(ingress.hostname.as_deref()))
}

fn http_address(host: &str, port: i32) -> ExposedAddress {
    let is_ipv6 = host.contains(':');
    ExposedAddress::Url(if is_ipv6 { format!("http://[{host}]:{port}/") } else { format!("http://{host}:{port}/") })
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::domain::{cluster::node::ClusterNode, fixtures::node};

    /// The address of port 80 of a pod on node `b`, in a cluster of the nodes `a` and `b`.
    fn address(host_network: bool, ingress: Value, [is_a_ready, is_b_ready]: [bool; 2]) -> ExposedAddress {
        let pod = json!({"spec": {"nodeName": "b", "hostNetwork": host_network, "containers": []}});
        let pod = serde_json::from_value(pod).unwrap();
        let spec = json!({"ports": [{"port": 80, "nodePort": 30080}]});
        let service = json!({"spec": spec, "status": {"loadBalancer": {"ingress": ingress}}});
        let service = serde_json::from_value(service).unwrap();
        let nodes = [
            ClusterNode { address: Some("fd00::1".into()), is_ready: is_a_ready, ..node("a", "", 0) },
            ClusterNode { address: Some("10.0.0.2".into()), is_ready: is_b_ready, ..node("b", "", 0) },
        ];
        choose_address(&pod, Some(&service), 80, &ClusterCapacity::from_nodes(nodes))
    }

    #[test]
    fn a_port_is_reached_at_its_load_balancer_or_a_ready_node_and_on_the_host_network_at_its_own_node() {
        let url = |url: &str| ExposedAddress::Url(url.into());
        assert_eq!(address(false, json!([{"ip": "2001:db8::1"}]), [false; 2]), url("http://[2001:db8::1]:80/"));
        assert_eq!(address(false, json!([{}, {"hostname": "lb.example"}]), [true; 2]), url("http://lb.example:80/"));
        assert_eq!(address(false, json!([]), [true; 2]), url("http://10.0.0.2:30080/"));
        assert_eq!(address(false, json!([]), [true, false]), url("http://[fd00::1]:30080/"));
        assert_eq!(address(false, json!([]), [false; 2]), ExposedAddress::NoReadyNode);
        assert_eq!(address(true, json!([]), [true; 2]), url("http://10.0.0.2:80/"));
    }
}
