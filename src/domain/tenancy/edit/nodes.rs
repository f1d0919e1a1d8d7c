//! Closes nodes to new work and opens them again. An admin cordons a node, and the server quarantines one.

use super::{DirectoryEdit, DirectoryEditor};
use crate::{
    domain::{
        Error, Result,
        base::{error::AtField, text::check_single_line, time},
        cluster::node::ClusterCapacity,
        health::sick_nodes::{QuarantineSettings, SickNode},
    },
    proto::NodeRestriction,
};

impl DirectoryEditor<'_> {
    /// Closes one of the nodes in `capacity` until an admin releases it. The cordon replaces a quarantine.
    pub fn cordon_node(&mut self, capacity: &ClusterCapacity, node: String, reason: String) -> Result<NodeRestriction> {
        self.caller.require_cluster_admin("cordon nodes")?;
        check_single_line(&reason, 1024).at_field("reason")?;
        capacity.node(&node).ok_or_else(|| Error::not_found("node", &node))?;
        let created_by = self.caller.user().to_owned();
        let create_time = self.edit.timestamp();
        Ok(self.edit.put(NodeRestriction { node, reason, created_by, create_time, ..NodeRestriction::default() }))
    }

    /// Ends a node's cordon or quarantine. The node need not exist any more.
    pub fn release_node(&mut self, capacity: &ClusterCapacity, name: &str) -> Result<()> {
        self.caller.require_cluster_admin("release nodes")?;
        if let Some(restriction) = self.directory.node_restrictions.get(&[name]) {
            self.edit.remove([restriction]);
            return Ok(());
        }
        let node = capacity.node(name).ok_or_else(|| Error::not_found("node", name))?;
        Err(Error::refused(match &node.unhealthy_condition {
            Some(condition) => format!("node {name} is closed for as long as it reports {condition}"),
            None if node.is_cordoned => format!("node {name} is cordoned in Kubernetes; run `kubectl uncordon {name}`"),
            None => format!("node {name} is neither cordoned nor quarantined"),
        }))
    }
}

impl DirectoryEdit {
    /// Quarantines one of the nodes in `capacity`. Fails if the node is closed already, or if as many nodes are
    /// quarantined as `settings` allows. This checks no rights, and is only for the server itself.
    pub fn quarantine_node(
        &mut self,
        capacity: &ClusterCapacity,
        SickNode { name, reason }: SickNode,
        settings: &QuarantineSettings,
    ) -> Result<()> {
        if self.directory.node_restrictions.get(&[&name]).is_some() {
            return Err(Error::refused("the node is closed already"));
        }
        let is_counted = |closed: &&NodeRestriction| closed.quarantined && capacity.node(&closed.node).is_some();
        let max_quarantined = settings.max_quarantined(capacity.nodes().len());
        if self.directory.node_restrictions().filter(is_counted).count() >= max_quarantined {
            return Err(Error::refused(format!(
                "scheduler.quarantine.max_percent allows only {max_quarantined} at once"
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
