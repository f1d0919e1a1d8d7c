//! This module checks, finds, adds and removes the named ports of a task. Each port is an endpoint that users can
//! reach.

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
/// How many ports can be added to one task, counting those that have been removed again.
const MAX_ADDED_PORTS: usize = 256;
/// The longest name of a port. The name and a task's id together must fit in one DNS label of 63 characters.
const MAX_PORT_NAME_BYTES: usize = 24;
/// The types of Kubernetes Service that a port's `expose` may name.
pub const SERVICE_TYPES: [&str; 2] = ["NodePort", "LoadBalancer"];

/// A change that a user makes to a task's ports.
#[derive(Debug, Clone)]
pub enum PortChange {
    Add(Port),
    Remove { name: String },
}

pub fn check_service_type(text: &str) -> Result<(), String> {
    require(SERVICE_TYPES.contains(&text), || format!("{} is neither NodePort nor LoadBalancer", quoted(text)))
}

impl Port {
    /// Checks the port's name, number and Service type.
    pub fn check(&self) -> Result<()> {
        let is_valid_name = self.name().len() <= MAX_PORT_NAME_BYTES && check_dns_label(self.name()).is_ok();
        let problem = || {
            format!("{} must be up to {MAX_PORT_NAME_BYTES} lower-case letters, digits and dashes", quoted(self.name()))
        };
        require(is_valid_name, problem).at_field("name")?;
        require((1..=65535).contains(&self.port()), || "must be from 1 to 65535".into()).at_field("port")?;
        self.expose.as_deref().map_or(Ok(()), check_service_type).at_field("expose")
    }

    /// Rewrites the port's `replica` to its canonical name, such as `chief-0` for `master-0`, and checks that the
    /// replica exists.
    fn normalize_replica_name(&mut self, replicas: &ReplicaLayout) -> Result<()> {
        self.replica = self.replica.as_deref().map(canonical_name);
        replicas.check_replica_name(self.replica()).at_field("replica")
    }

    /// Returns the port's number. The port must have passed [`Self::check`].
    pub fn number(&self) -> u16 {
        self.port() as u16
    }
}

/// Checks a spec's ports, and rewrites the replicas that they name to their canonical names.
pub(crate) fn check_ports(ports: &mut [Port], replicas: &ReplicaLayout) -> Result<()> {
    require(ports.len() <= MAX_PORTS, || format!("there are more than the limit of {MAX_PORTS} ports"))
        .at_field("ports")?;

    let mut names = HashSet::new();
    ports.iter_mut().enumerate().try_for_each(|(index, port)| {
        let uniqueness_check =
            require(names.insert(port.name.clone()), || "another port has that name".into()).at_field("name");
        port.check()
            .and(port.normalize_replica_name(replicas))
            .and(uniqueness_check)
            .map_err(|error| error.under_field(&format!("ports[{index}]")))
    })
}

impl TaskKind {
    /// Refuses a port that has the name of this kind's built-in endpoint, such as `jupyter` for a notebook.
    pub(crate) fn check_port_name(self, port: &Port) -> Result<(), String> {
        match self.http_program() {
            Some(program) if program.endpoint_name == port.name() => {
                Err(format!("{} is the endpoint of {}", program.endpoint_name, program.title))
            }
            _ => Ok(()),
        }
    }
}

impl Task {
    /// Returns the port of JupyterLab or TensorBoard, if the task is a notebook or a TensorBoard.
    pub fn builtin_port(&self) -> Option<Port> {
        let program = self.kind().http_program()?;
        Some(Port {
            name: Some(program.endpoint_name.into()),
            port: Some(self.attempts.last().map_or(program.default_port.into(), |attempt| attempt.port)),
            replica: None,
            expose: self.spec.as_ref().and_then(|spec| spec.tensorboard.as_ref()?.expose.clone()),
        })
    }

    /// Yields the built-in port, then the spec's ports, then the ports that were added later, each with its position.
    /// The ports that have been removed are included, so a port's position never changes.
    pub fn all_ports_by_position(&self) -> impl Iterator<Item = (usize, Port)> {
        let named = self.spec.iter().flat_map(|spec| &spec.ports).chain(&self.added_ports).cloned();
        self.builtin_port().into_iter().chain(named).enumerate()
    }

    pub fn is_port_removed(&self, position: usize) -> bool {
        self.removed_ports.contains(&(position as u32))
    }

    /// Yields the ports that have not been removed, each with its position.
    pub fn ports_by_position(&self) -> impl Iterator<Item = (usize, Port)> {
        self.all_ports_by_position().filter(|(position, _)| !self.is_port_removed(*position))
    }

    pub fn ports(&self) -> Vec<Port> {
        self.ports_by_position().map(|(_, port)| port).collect()
    }

    /// Finds a port by name. The empty name means the task's built-in port, or else its only port.
    pub fn find_port(&self, name: &str) -> Result<Port> {
        let ports = self.ports();
        let use_first_port = name.is_empty() && (self.kind().http_program().is_some() || ports.len() == 1);
        if let Some(port) = ports.iter().find(|port| use_first_port || port.name() == name) {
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

    pub(crate) fn change_port(&mut self, change: PortChange) -> Result<()> {
        match change {
            PortChange::Add(port) => self.add_port(port),
            PortChange::Remove { name } => self.remove_port(&name),
        }
    }

    fn remove_port(&mut self, name: &str) -> Result<()> {
        let port = self.find_port(name)?;
        self.kind()
            .check_port_name(&port)
            .map_err(|problem| Error::refused(format!("{problem}, and cannot be removed")))?;
        let position = self.ports_by_position().find(|(_, other)| *other == port).map(|(position, _)| position as u32);
        self.removed_ports.extend(position);
        Ok(())
    }

    /// Adds a port to the task. Adding a port that the task already has, with the same settings, changes nothing.
    fn add_port(&mut self, mut port: Port) -> Result<()> {
        let replicas = ReplicaLayout::from_spec(&self.spec.clone().unwrap_or_default())?;
        port.normalize_replica_name(&replicas).map_err(|error| error.under_field("port"))?;

        let ports = self.ports();
        match ports.iter().find(|existing| existing.name == port.name) {
            Some(existing) if *existing == port => Ok(()),
            Some(existing) => Err(Error::AlreadyExists(format!(
                "task {} already has an endpoint {} with other settings, on port {}",
                self.id,
                existing.name(),
                existing.port()
            ))),
            None if ports.len() - usize::from(self.builtin_port().is_some()) >= MAX_PORTS => {
                Err(Error::ResourceExhausted(format!("the limit of {MAX_PORTS} endpoints is reached")))
            }
            None if self.added_ports.len() >= MAX_ADDED_PORTS => Err(Error::ResourceExhausted(format!(
                "at most {MAX_ADDED_PORTS} endpoints can ever be added to a task"
            ))),
            None => {
                self.added_ports.push(port);
                Ok(())
            }
        }
    }
}
