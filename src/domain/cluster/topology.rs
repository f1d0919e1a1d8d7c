//! This module names the levels of the cluster's network, such as block and rack, and says what a task wants of them.
//!
//! A domain is one member of a level, such as one rack. Nodes in the same domain have a faster network between them.

use serde::Deserialize;

use crate::{
    domain::{
        Result,
        base::{
            amount::format_count,
            error::{AtField, require},
        },
        quoted,
        spec::{check_dns_label, check_label_key},
        summarize_names,
    },
    proto::{Topology, TopologyDomains},
};

const MAX_LEVELS: usize = 8;

/// One entry of `scheduler.topology` in the configuration.
#[derive(Debug, Clone, PartialEq, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct TopologyLevel {
    /// The name that specs use, such as `rack`.
    pub name: String,
    /// The node label whose value names a node's domain.
    pub label: String,
}

/// The levels of the network, from the widest to the narrowest.
#[derive(Debug, Clone, Default, PartialEq, Deserialize)]
pub struct TopologyLevels(pub Vec<TopologyLevel>);

impl TopologyLevels {
    pub fn validate(&self) -> Result<()> {
        require(self.0.len() <= MAX_LEVELS, || format!("has more than the limit of {MAX_LEVELS} levels"))
            .at_field("topology")?;
        for (depth, level) in self.0.iter().enumerate() {
            check_dns_label(&level.name).at_field(format_args!("topology[{depth}].name"))?;
            check_label_key(&level.label).at_field(format_args!("topology[{depth}].label"))?;
            require(self.depth_of(&level.name) == Some(depth), || format!("{} is given twice", level.name))
                .at_field(format_args!("topology[{depth}].name"))?;
        }
        Ok(())
    }

    /// The position of a level in the list. The widest level has the depth 0.
    pub fn depth_of(&self, name: &str) -> Option<usize> {
        self.0.iter().position(|level| level.name == name)
    }

    /// The depth of the narrowest level at which a task's replicas are kept in few domains. It is `None` if there are
    /// no levels.
    pub fn preferred_depth(&self, topology: &Topology) -> Option<usize> {
        let preferred = self.depth_of(topology.preferred()).or(self.0.len().checked_sub(1));
        preferred.max(self.depth_of(topology.required()))
    }

    /// Refuses a spec that names a level which the cluster does not have. A cluster without levels can honour any
    /// preference.
    pub fn check_request(&self, topology: &Topology) -> Result<()> {
        let preferred = topology.preferred.as_ref().filter(|_| !self.0.is_empty());
        for (field, name) in [("required", topology.required.as_ref()), ("preferred", preferred)] {
            let Some(name) = name.filter(|name| !name.is_empty()) else { continue };
            let known = match &self.0[..] {
                [] => "an admin has to name the levels in the server's `scheduler.topology`".to_owned(),
                levels => format!("the levels are {}", summarize_names(levels.iter().map(|level| &level.name))),
            };
            require(self.depth_of(name).is_some(), || format!("the cluster has no level {}; {known}", quoted(name)))
                .at_field(field)?;
        }
        Ok(())
    }
}

impl TopologyDomains {
    /// Describes the domains, as in `rack a/1` or `2 racks: a/1, a/2`.
    pub fn describe(&self) -> String {
        match &self.names[..] {
            [name] => format!("{} {name}", self.level),
            names => format!("{}: {}", format_count(names.len() as u64, &self.level), summarize_names(names)),
        }
    }
}
