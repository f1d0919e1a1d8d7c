//! Describes a task's endpoints for the API: their states and their URLs. An endpoint is a named port of a task.

use futures::future::try_join_all;

use super::Gateway;
use crate::{
    domain::{
        Result,
        spec::replicas::ReplicaLayout,
        tenancy::access::{EndpointAccess, Permit},
    },
    launcher::{ExposedAddress, ExposedPort, LaunchError, ReplicaHandle},
    proto::{Endpoint, EndpointState, Port, Task},
};

impl Gateway {
    pub async fn list_endpoints(&self, permit: &Permit<EndpointAccess>) -> Result<Vec<Endpoint>> {
        let task = self.store.get_task(&permit.to_read_permit()).await?;
        let ports = Vec::from_iter(task.ports_by_position());
        try_join_all(ports.iter().map(|(port_index, port)| self.describe_endpoint(&task, *port_index, port))).await
    }

    /// Returns the URL of a notebook or TensorBoard. The URL is empty for other kinds of task, and for the task in a
    /// `validate_only` reply, which has no id.
    pub fn builtin_endpoint_url(&self, task: &Task) -> String {
        let program = task.kind().http_program().filter(|_| !task.id.is_empty());
        program.map(|program| self.endpoint_url(&task.id, program.endpoint_name)).unwrap_or_default()
    }

    /// Describes one endpoint. `port_index` is the position of `port` among the task's ports.
    pub async fn describe_endpoint(&self, task: &Task, port_index: usize, port: &Port) -> Result<Endpoint> {
        // The built-in endpoint, which is Jupyter or TensorBoard, counts as running only once the task is ready.
        let is_builtin = task.kind().http_program().is_some_and(|program| program.endpoint_name == port.name());
        let running_replica = ReplicaHandle::in_latest_attempt(task, port.replica())
            .filter(|replica| replica.is_running_in(task) && (task.ready || !is_builtin));

        let gateway_url = self.endpoint_url(&task.id, port.name());
        let exposure = ExposedPort::from_port(port_index, port);
        // A port that is not exposed through a Kubernetes Service is reached through the gateway.
        let address = match (&running_replica, &exposure) {
            (_, None) => ExposedAddress::Url(gateway_url.clone()),
            (None, _) => ExposedAddress::Pending,
            (Some(replica), Some(exposure)) => match self.launcher.exposed_address(replica, exposure).await {
                Err(LaunchError::Permanent(_)) => ExposedAddress::Pending,
                address => address?,
            },
        };

        let (state, message) = match &address {
            _ if task.state().has_ended() => (EndpointState::Ended, format!("The task is {}.", task.state().as_str())),
            _ if running_replica.is_none() => {
                (EndpointState::Pending, format!("The task is {}. {}", task.state().as_str(), task.message))
            }
            ExposedAddress::Url(_) => (EndpointState::Running, String::new()),
            ExposedAddress::Pending => {
                (EndpointState::Pending, "The task's Service has no address yet; see the task's events.".into())
            }
            ExposedAddress::NoReadyNode => {
                (EndpointState::NoReadyNode, "No node is ready to take the task's traffic.".into())
            }
        };

        let replica = task.replica(port.replica()).ok().flatten().filter(|_| task.state().is_live());
        let first_replica_name = || {
            let layout = ReplicaLayout::from_spec(task.spec.as_ref()?).ok()?;
            Some(format!("{}-0", layout.first().0))
        };
        Ok(Endpoint {
            name: port.name().to_owned(),
            state: state.into(),
            message,
            replica: port
                .replica
                .clone()
                .filter(|name| !name.is_empty())
                .or_else(first_replica_name)
                .unwrap_or_default(),
            node: replica.map(|replica| replica.node.clone()).unwrap_or_default(),
            port: port.port(),
            url: if let ExposedAddress::Url(url) = address { url } else { String::new() },
            gateway_url,
            expose: port.expose().to_owned(),
        })
    }
}
