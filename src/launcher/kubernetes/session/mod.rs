//! Runs commands in pods, connects to their ports, and exposes those ports.

mod gate_delivery;
mod trailer;
mod websocket;

use std::{io::ErrorKind, sync::Arc, time::Duration};

use async_trait::async_trait;
use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
use tokio::{net::TcpStream, time::timeout};

use super::{
    KubernetesLauncher, PodConnectionMode,
    network::exposed_services::exposed_service_name,
    observation,
    pod::{MAIN_CONTAINER, WORKING_DIR_ANNOTATION, entrypoint::command_in_folder},
};
use crate::{
    domain::cluster::node::ClusterCapacity,
    launcher::{
        ExposedAddress, ExposedPort, LaunchError, ReplicaHandle, ReplicaSessions,
        session::{
            PortConnection, SessionInputStream, SessionOutputStream, SessionPrivilege, SessionTarget, input_pipe,
            output_reader,
        },
    },
};

/// How long a connection to a pod's IP address may take to open.
const DIRECT_CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

impl KubernetesLauncher {
    /// Returns the replica's pod, or fails if there is none. A pod that another Marshalyard installation created counts
    /// as none.
    async fn require_pod(&self, replica: &ReplicaHandle) -> Result<Arc<Pod>, LaunchError> {
        let cached = self.pod_cache(&replica.namespace).get(replica, false).await?;
        Ok(cached.ok_or_else(|| LaunchError::permanent("its pod is gone"))?.pod)
    }

    /// Whether to connect to pods' IP addresses, instead of going through the API server's port forwarding.
    pub(super) fn should_connect_directly(&self) -> bool {
        match self.settings.reach {
            PodConnectionMode::Auto => std::env::var_os("KUBERNETES_SERVICE_HOST").is_some(),
            PodConnectionMode::Direct => true,
            PodConnectionMode::Forward => false,
        }
    }
}

#[async_trait]
impl ReplicaSessions for KubernetesLauncher {
    async fn open_session(
        &self,
        replica: &ReplicaHandle,
        mut target: SessionTarget,
        _: SessionPrivilege,
        input: SessionInputStream,
    ) -> Result<SessionOutputStream, LaunchError> {
        let pod = self.require_pod(replica).await?;
        if let SessionTarget::Command { argv, .. } = &mut target
            && let Some(folder) = pod.annotations().get(WORKING_DIR_ANNOTATION)
        {
            *argv = command_in_folder(folder, argv);
        }
        self.cluster.open_session(replica, MAIN_CONTAINER, target, input).await
    }

    async fn connect_to_port(
        &self,
        replica: &ReplicaHandle,
        port: u16,
    ) -> Result<Box<dyn PortConnection>, LaunchError> {
        let pod = self.require_pod(replica).await?;

        // The address of a pod that has ended may belong to another pod by now.
        if let Some(address) = pod.status.as_ref().and_then(|status| status.pod_ip.as_deref())
            && self.should_connect_directly()
            && !observation::has_ended(&pod)
        {
            match timeout(DIRECT_CONNECT_TIMEOUT, TcpStream::connect((address, port))).await {
                Ok(Ok(socket)) => {
                    socket.set_nodelay(true)?;
                    return Ok(Box::new(socket));
                }
                // The program may listen only on the pod's loopback interface, which port forwarding can reach.
                Ok(Err(error)) if error.kind() == ErrorKind::ConnectionRefused => {}
                _ => {
                    let hint = "an admin should check the network's policies, or set kubernetes.reach to forward";
                    return Err(LaunchError::permanent(format!("the server cannot reach its pod; {hint}")));
                }
            }
        }

        let (writer, input) = input_pipe();
        let output = self.cluster.open_session(replica, MAIN_CONTAINER, SessionTarget::Port(port), input).await?;
        Ok(Box::new(tokio::io::join(output_reader(output), writer)))
    }

    async fn expose(&self, replica: &ReplicaHandle, port: &ExposedPort) -> Result<(), LaunchError> {
        let pod = self.require_pod(replica).await?;
        self.cluster.expose(replica, &pod, port).await
    }

    async fn unexpose(&self, replica: &ReplicaHandle, port: &ExposedPort) -> Result<(), LaunchError> {
        self.cluster.delete_service(replica, &exposed_service_name(replica, port)).await
    }

    async fn exposed_address(
        &self,
        replica: &ReplicaHandle,
        port: &ExposedPort,
    ) -> Result<ExposedAddress, LaunchError> {
        let nodes = self.capacity.borrow().clone().unwrap_or_else(|| ClusterCapacity::from_nodes([]));
        let pod = self.require_pod(replica).await?;
        self.cluster.exposed_address(replica, &pod, port, &nodes).await
    }
}
