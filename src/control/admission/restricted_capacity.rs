//! This module gives the scheduler the launcher's nodes with Marshalyard's own cordons and quarantines applied.

use crate::{domain::cluster::node::ClusterCapacity, proto::NodeRestriction};

/// Caches the nodes with their restrictions applied. That copies all nodes, and the scheduler indexes each new copy, so
/// the restrictions are applied again only after the nodes or the restrictions have changed.
#[derive(Default)]
pub struct RestrictedCapacityCache {
    launcher_capacity: ClusterCapacity,
    restrictions: Vec<NodeRestriction>,
    restricted: ClusterCapacity,
}

impl RestrictedCapacityCache {
    /// Returns `launcher_capacity` with the nodes in `restrictions` closed to new work.
    pub fn apply(
        &mut self,
        launcher_capacity: ClusterCapacity,
        restrictions: Vec<&NodeRestriction>,
    ) -> ClusterCapacity {
        let is_current = self.launcher_capacity.is_same_snapshot(&launcher_capacity)
            && self.restrictions.iter().eq(restrictions.iter().copied());
        if !is_current {
            self.restrictions = restrictions.into_iter().cloned().collect();
            self.restricted = launcher_capacity.with_restrictions(&self.restrictions);
            self.launcher_capacity = launcher_capacity;
        }
        self.restricted.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::domain::cluster::node::ClusterNode;

    #[test]
    fn the_nodes_are_copied_only_after_the_nodes_or_the_restrictions_have_changed() {
        let new_snapshot =
            || ClusterCapacity::from_nodes([ClusterNode { name: "a".into(), is_ready: true, ..Default::default() }]);
        let cordon = NodeRestriction { node: "a".into(), ..Default::default() };
        let nodes = new_snapshot();
        let mut cache = RestrictedCapacityCache::default();

        let cordoned = cache.apply(nodes.clone(), vec![&cordon]);
        assert!(!cordoned.nodes()[0].is_schedulable());
        assert!(cache.apply(nodes.clone(), vec![&cordon]).is_same_snapshot(&cordoned));
        assert!(cache.apply(nodes.clone(), vec![]).nodes()[0].is_schedulable());

        let newer_nodes = new_snapshot();
        assert!(cache.apply(newer_nodes.clone(), vec![]).is_same_snapshot(&newer_nodes));
    }
}
