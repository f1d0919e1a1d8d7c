//! The named ports of a task, each of which is an endpoint.

use std::collections::HashSet;

use super::{
    check_dns_label,
    replicas::{ReplicaLayout, canonical_name},
};
use crate::{
    domain::{
        Error, Result,
        base::error::{AtField, require},
        quoted,
    },
    proto::{Port, Task, TaskKind},
};

pub const MAX_PORTS: usize = 32;
/// With a task's id it must fit the 63 characters of a label in a host name.
const MAX_PORT_NAME_BYTES: usize = 24;
pub const SERVICE_TYPES: [&str; 2] = ["NodePort", "LoadBalancer"];

pub fn check_service_type(text: &str) -> Result<(), String> {
    require(SERVICE_TYPES.contains(&text), || format!("{} is neither NodePort nor LoadBalancer", quoted(text)))
}

impl Port {
    pub fn check(&self) -> Result<()> {
        let fits = self.name().len() <= MAX_PORT_NAME_BYTES && check_dns_label(self.name()).is_ok();
        let form = || {
            format!("{} must be up to {MAX_PORT_NAME_BYTES} lower-case letters, digits and dashes", quoted(self.name()))
        };
        require(fits, form).at_field("name")?;
        require((1..=65535).contains(&self.port()), || "must be from 1 to 65535".into()).at_field("port")?;
        self.expose.as_deref().map_or(Ok(()), check_service_type).at_field("expose")
    }

    /// Gives the replica its one spelling.
    fn normalize_replica_name(&mut self, replicas: &ReplicaLayout) -> Result<()> {
        self.replica = self.replica.as_deref().map(canonical_name);
        replicas.check_replica_name(self.replica()).at_field("replica")
    }

    /// Of a port that was checked.
    pub fn number(&self) -> u16 {
        self.port() as u16
    }
}

pub(crate) fn check_ports(ports: &mut [Port], replicas: &ReplicaLayout) -> Result<()> {
    require(ports.len() <= MAX_PORTS, || format!("there are more than the limit of {MAX_PORTS}")).at_field("ports")?;
    let mut names = HashSet::new();
    ports.iter_mut().enumerate().try_for_each(|(index, port)| {
        let unique = require(names.insert(port.name.clone()), || "another port has that name".into()).at_field("name");
        port.check()
            .and(port.normalize_replica_name(replicas))
            .and(unique)
            .map_err(|error| error.under_field(&format!("ports[{index}]")))
    })
}

impl TaskKind {
    pub(crate) fn check_port_name(self, port: &Port) -> Result<(), String> {
        let own = self.http_program().filter(|service| service.endpoint_name == port.name());
        own.map_or(Ok(()), |own| Err(format!("{} is the endpoint of {}", own.endpoint_name, own.title)))
    }
}

impl Task {
    /// Jupyter's or TensorBoard's.
    pub fn builtin_port(&self) -> Option<Port> {
        let service = self.kind().http_program()?;
        Some(Port {
            name: Some(service.endpoint_name.into()),
            port: Some(self.attempts.last().map_or(service.default_port.into(), |attempt| attempt.port)),
            replica: None,
            expose: self.spec.as_ref().and_then(|spec| spec.tensorboard.as_ref()?.expose.clone()),
        })
    }

    /// A port keeps its place among them.
    pub fn ports(&self) -> Vec<Port> {
        let named = self.spec.iter().flat_map(|spec| &spec.ports).chain(&self.added_ports).cloned();
        self.builtin_port().into_iter().chain(named).collect()
    }

    /// The port of that name; for `""`, the task's own or only one.
    pub fn find_port(&self, name: &str) -> Result<Port> {
        let ports = self.ports();
        let implied = name.is_empty() && (self.kind().http_program().is_some() || ports.len() == 1);
        if let Some(port) = ports.iter().find(|port| implied || port.name() == name) {
            return Ok(port.clone());
        }
        let names = Vec::from_iter(ports.iter().map(Port::name)).join(", ");
        Err(match name {
            _ if ports.is_empty() => Error::refused(format!(
                "{} {} has no endpoint; name a port with `yard endpoint add`",
                self.kind().as_str(),
                self.id
            )),
            "" => Error::invalid("endpoint", format!("name one of {names}")),
            _ => Error::NotFound(format!("task {} has no endpoint {}; it has {names}", self.id, quoted(name))),
        })
    }

    /// Adding a port that it has changes nothing.
    pub(crate) fn add_port(&mut self, mut port: Port) -> Result<()> {
        let replicas = ReplicaLayout::from_spec(&self.spec.clone().unwrap_or_default())?;
        port.normalize_replica_name(&replicas).map_err(|error| error.under_field("port"))?;
        let ports = self.ports();
        match ports.iter().find(|other| other.name == port.name) {
            Some(other) if *other == port => Ok(()),
            Some(other) => Err(Error::AlreadyExists(format!(
                "task {} already has an endpoint {} with other settings, on port {}",
                self.id,
                other.name(),
                other.port()
            ))),
            None if ports.len() - usize::from(self.builtin_port().is_some()) >= MAX_PORTS => {
                Err(Error::ResourceExhausted(format!("the limit of {MAX_PORTS} endpoints is reached")))
            }
            None => {
                self.added_ports.push(port);
                Ok(())
            }
        }
    }
}
