//! Endpoints that are exposed: a Service for each, which its pod owns, and the address that it then has.

use k8s_openapi::api::core::v1::{Pod, Service};
use kube::{
    Api, Resource, ResourceExt,
    api::{DeleteParams, PostParams},
};
use serde_json::json;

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

pub fn exposed_service_name(replica: &ReplicaHandle, exposure: &ExposedPort) -> String {
    format!("yard-{}-{}-{}", replica.attempt.task.0.simple(), replica.attempt.number, exposure.port_index)
}

fn is_on_host_network(pod: &Pod) -> bool {
    pod.spec.as_ref().and_then(|spec| spec.host_network).unwrap_or(false)
}

impl ClusterClient {
    pub fn service_api(&self, replica: &ReplicaHandle) -> Api<Service> {
        Api::namespaced(self.client.clone(), &replica.namespace)
    }

    pub async fn expose(&self, replica: &ReplicaHandle, pod: &Pod, exposure: &ExposedPort) -> Result<(), LaunchError> {
        if is_on_host_network(pod) {
            return Ok(());
        }
        let mut ours = pod.labels().clone();
        ours.retain(|key, _| key.starts_with("marshalyard.io/"));
        let service = json!({
            "metadata": {"name": exposed_service_name(replica, exposure), "labels": ours, "ownerReferences": [pod.owner_ref(&())]},
            "spec": {
                "type": exposure.service_type,
                "selector": ours,
                "ports": [{"port": exposure.port}],
                // A pod does not count as ready once one of its helper containers has finished.
                "publishNotReadyAddresses": true,
            },
        });
        let service = serde_json::from_value(service).map_err(|error| LaunchError::permanent(error.to_string()))?;
        let (services, name) = (self.service_api(replica), exposed_service_name(replica, exposure));
        let made = match self.call_with_timeout(services.create(&PostParams::default(), &service)).await {
            Err(kube::Error::Api(status)) if status.is_already_exists() => {
                self.call_with_timeout(services.get(&name)).await
            }
            created => created,
        };
        self.create_network_policy(&made.map_err(|error| LaunchError::Transient(describe_kube_error(&error)))?).await
    }

    pub async fn get_service(&self, replica: &ReplicaHandle, name: &str) -> Result<Option<Service>, LaunchError> {
        let is_ours =
            |service: &Service| service.labels().get(INSTALLATION_LABEL).is_some_and(|id| id == self.installation());
        match self.call_with_timeout(self.service_api(replica).get_opt(name)).await {
            // If we may not, we could not have made it either.
            Err(kube::Error::Api(status)) if status.code == 403 => Ok(None),
            found => Ok(found?.filter(is_ours)),
        }
    }

    /// A balancer's finalizer is not waited for: it leads nowhere by now.
    pub async fn delete_service(&self, replica: &ReplicaHandle, name: &str) -> Result<(), LaunchError> {
        let Some(service) = self.get_service(replica, name).await? else { return Ok(()) };
        self.delete_network_policy(&replica.namespace, name).await?;
        match self
            .call_with_timeout(self.service_api(replica).delete(&service.name_any(), &DeleteParams::default()))
            .await
        {
            Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => Ok(()),
            deleted => Ok(deleted.map(drop)?),
        }
    }

    pub async fn exposed_address(
        &self,
        replica: &ReplicaHandle,
        pod: &Pod,
        exposure: &ExposedPort,
        nodes: &ClusterCapacity,
    ) -> Result<ExposedAddress, LaunchError> {
        let service = if is_on_host_network(pod) {
            None
        } else {
            self.get_service(replica, &exposed_service_name(replica, exposure)).await?
        };
        Ok(choose_address(pod, service.as_ref(), exposure.port, nodes))
    }
}

fn choose_address(pod: &Pod, service: Option<&Service>, port: u16, nodes: &ClusterCapacity) -> ExposedAddress {
    let at = |host: &str, port: i32| match host.contains(':') {
        true => ExposedAddress::Url(format!("http://[{host}]:{port}/")),
        false => ExposedAddress::Url(format!("http://{host}:{port}/")),
    };
    let placed = pod.spec.as_ref().and_then(|spec| spec.node_name.as_ref());
    let own = nodes.nodes().iter().find(|node| Some(&node.name) == placed);
    if is_on_host_network(pod) {
        let host = own.and_then(|node| node.address.as_ref()).or_else(|| pod.status.as_ref()?.host_ip.as_ref());
        return host.map_or(ExposedAddress::Pending, |host| at(host, port.into()));
    }
    let Some(service) = service else { return ExposedAddress::Pending };
    let balancer = service.status.as_ref().and_then(|status| status.load_balancer.as_ref()?.ingress.as_ref());
    if let Some(host) = balancer.into_iter().flatten().find_map(|way| way.ip.as_ref().or(way.hostname.as_ref())) {
        return at(host, port.into());
    }
    let Some(node_port) = service.spec.as_ref().and_then(|spec| spec.ports.as_ref()?.first()?.node_port) else {
        return ExposedAddress::Pending;
    };
    let mut ready = own.into_iter().chain(nodes.nodes()).filter(|node| node.is_ready);
    ready.find_map(|node| node.address.as_ref()).map_or(ExposedAddress::NoReadyNode, |host| at(host, node_port))
}

#[cfg(test)]
mod tests {
    use serde_json::Value;

    use super::*;
    use crate::domain::{cluster::node::ClusterNode, fixtures::node};

    #[test]
    fn an_address_is_the_balancers_or_else_a_ready_nodes_and_on_the_host_network_the_pods_own() {
        let found = |host_network: bool, ingress: Value, ready: [bool; 2]| {
            let pod = json!({"spec": {"nodeName": "b", "hostNetwork": host_network, "containers": []}});
            let spec = json!({"ports": [{"port": 80, "nodePort": 30080}]});
            let service = json!({"spec": spec, "status": {"loadBalancer": {"ingress": ingress}}});
            let nodes = [("a", "fd00::1", ready[0]), ("b", "10.0.0.2", ready[1])].map(|(name, address, ready)| {
                ClusterNode { address: Some(address.into()), is_ready: ready, ..node(name, "", 0) }
            });
            let (pod, service) = (serde_json::from_value(pod).unwrap(), serde_json::from_value(service).unwrap());
            choose_address(&pod, Some(&service), 80, &ClusterCapacity::from_nodes(nodes))
        };
        let at = |url: &str| ExposedAddress::Url(url.into());
        assert_eq!(found(false, json!([{"ip": "2001:db8::1"}]), [false; 2]), at("http://[2001:db8::1]:80/"));
        assert_eq!(found(false, json!([{}, {"hostname": "lb.example"}]), [true; 2]), at("http://lb.example:80/"));
        assert_eq!(found(false, json!([]), [true; 2]), at("http://10.0.0.2:30080/"));
        assert_eq!(found(false, json!([]), [true, false]), at("http://[fd00::1]:30080/"));
        assert_eq!(found(false, json!([]), [false; 2]), ExposedAddress::NoReadyNode);
        assert_eq!(found(true, json!([]), [true; 2]), at("http://10.0.0.2:80/"));
    }
}
