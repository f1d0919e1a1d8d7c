//! Closes nodes to new work and opens them again. An admin cordons a node, and the server quarantines one.

use std::collections::BTreeSet;

use super::{DirectoryEdit, DirectoryEditor};
use crate::{
    domain::{
        Error, Result,
        base::{error::AtField, text::check_single_line, time},
        health::sick_nodes::{QuarantineSettings, SickNode},
    },
    proto::NodeRestriction,
};

impl DirectoryEditor<'_> {
    /// Closes one of the cluster's `nodes` until an admin releases it. The cordon replaces a quarantine.
    pub fn cordon_node(&mut self, nodes: &BTreeSet<String>, node: String, reason: String) -> Result<NodeRestriction> {
        self.caller.require_cluster_admin("cordon nodes")?;
        check_single_line(&reason, 1024).at_field("reason")?;
        nodes.get(&node).ok_or_else(|| Error::not_found("node", &node))?;
        let created_by = self.caller.user().to_owned();
        let create_time = self.edit.timestamp();
        Ok(self.edit.put(NodeRestriction { node, reason, created_by, create_time, ..NodeRestriction::default() }))
    }

    /// Ends a node's cordon or quarantine, and returns whether the node had either. The node need not exist any more.
    pub fn release_node(&mut self, name: &str) -> Result<bool> {
        self.caller.require_cluster_admin("release nodes")?;
        let Some(restriction) = self.directory.node_restrictions.get(&[name]) else { return Ok(false) };
        self.edit.remove([restriction]);
        Ok(true)
    }
}

impl DirectoryEdit {
    /// Quarantines one of the cluster's `nodes`. Fails if the node is closed already, or if as many nodes are
    /// quarantined as `settings` allows. This checks no rights, and is only for the server itself.
    pub fn quarantine_node(
        &mut self,
        nodes: &BTreeSet<String>,
        SickNode { name, reason }: SickNode,
        settings: &QuarantineSettings,
    ) -> Result<()> {
        if self.directory.node_restrictions.get(&[&name]).is_some() {
            return Err(Error::refused("the node is closed already"));
        }
        let is_counted = |closed: &&NodeRestriction| closed.quarantined && nodes.contains(&closed.node);
        let max_quarantined = settings.max_quarantined(nodes.len());
        if self.directory.node_restrictions().filter(is_counted).count() >= max_quarantined {
            return Err(Error::refused(format!(
                "scheduler.quarantine.max_percent limits the number of quarantined nodes to {max_quarantined}"
            )));
        }

        self.put(NodeRestriction {
            node: name,
            quarantined: true,
            reason,
            created_by: String::new(),
            create_time: self.timestamp(),
            expire_time: Some(time::to_proto(time::saturating_add(self.now, settings.duration))),
        });
        Ok(())
    }

    /// Releases a node if its quarantine has expired. This checks no rights, and is only for the server itself.
    pub fn expire_quarantine(&mut self, node: &str) {
        let directory = self.directory.clone();
        let now = self.now;
        let has_expired =
            |closed: &&NodeRestriction| time::from_proto(closed.expire_time).is_some_and(|end| end <= now);
        self.remove(directory.node_restrictions.get(&[node]).filter(has_expired));
    }
}
