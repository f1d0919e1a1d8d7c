//! What is told about a task's endpoints.

use futures::future::try_join_all;

use super::Gateway;
use crate::{
    domain::{
        Result,
        access::{Permit, Visit},
        spec::replicas::Replicas,
    },
    launcher::{Address, Exposure, Handle, LaunchError},
    proto::{Endpoint, EndpointState, Port, Task},
};

impl Gateway {
    pub async fn endpoints(&self, permit: &Permit<Visit>) -> Result<Vec<Endpoint>> {
        let task = self.store.task(&permit.reading()).await?;
        try_join_all(task.ports().iter().enumerate().map(|(place, port)| self.endpoint(&task, place, port))).await
    }

    /// That of a notebook or a TensorBoard which is stored.
    pub fn own_url(&self, task: &Task) -> String {
        let service = task.kind().service().filter(|_| !task.id.is_empty());
        service.map(|service| self.url(&task.id, service.endpoint)).unwrap_or_default()
    }

    /// `place` is the port's among the task's.
    pub async fn endpoint(&self, task: &Task, place: usize, port: &Port) -> Result<Endpoint> {
        let is_own = task.kind().service().is_some_and(|service| service.endpoint == port.name());
        let running =
            Handle::of(task, port.replica()).filter(|replica| replica.runs_in(task) && (task.ready || !is_own));
        let (gateway_url, exposure) = (self.url(&task.id, port.name()), Exposure::of(place, port));
        let address = match (&running, &exposure) {
            (_, None) => Address::At(gateway_url.clone()),
            (None, _) => Address::NotYet,
            (Some(replica), Some(exposure)) => match self.launcher.address(replica, exposure).await {
                Err(LaunchError::Permanent(_)) => Address::NotYet,
                address => address?,
            },
        };
        let (state, message) = match &address {
            _ if task.state().has_ended() => (EndpointState::Ended, format!("The task is {}.", task.state().word())),
            _ if running.is_none() => {
                (EndpointState::Pending, format!("The task is {}. {}", task.state().word(), task.message))
            }
            Address::At(_) => (EndpointState::Running, String::new()),
            Address::NotYet => {
                (EndpointState::Pending, "Its Service has no address yet; see the task's events.".into())
            }
            Address::NoReadyNode => (EndpointState::NoReadyNode, "No node is ready to take its traffic.".into()),
        };
        let replica = task.replica(port.replica()).ok().flatten().filter(|_| task.state().is_live());
        let first = || Some(format!("{}-0", Replicas::of(task.spec.as_ref()?).ok()?.first().0));
        Ok(Endpoint {
            name: port.name().to_owned(),
            state: state.into(),
            message,
            replica: port.replica.clone().filter(|name| !name.is_empty()).or_else(first).unwrap_or_default(),
            node: replica.map(|replica| replica.node.clone()).unwrap_or_default(),
            port: port.port(),
            url: if let Address::At(url) = address { url } else { String::new() },
            gateway_url,
            expose: port.expose().to_owned(),
        })
    }
}
