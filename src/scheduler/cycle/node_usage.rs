//! This module counts how one node's resources are used during a scheduling cycle.
//!
//! Many searches read the `NodeUsage` of every node, so the size of this type decides much of a cycle's time. What only
//! a few nodes need is therefore kept apart, in `PendingResources`.

use std::{
    collections::BTreeSet,
    mem::take,
    ops::{Deref, Index, IndexMut},
};

use slab::Slab;
use smallvec::SmallVec;

use super::{AdmissionStage, AdmittedTask, SchedulingCycle};
use crate::scheduler::{
    Millis,
    indexes::{AdmittedTaskIndex, NodePosition, ReservationIndex},
    resources::Resources,
};

/// The resources of a node that are being released, or are promised to or reserved for waiting tasks.
#[derive(Default)]
pub struct PendingResources {
    /// The resources of tasks that are stopping or about to end.
    pub releasing: Resources,
    /// The resources that are promised to tasks which wait for others to stop.
    pub promised: Resources,
    /// The resources that all reservations on this node need together.
    pub reserved: Resources,
    /// For each reservation on this node, its index in `node_reservations` and its backfill limit: the resources that
    /// later tasks may still use without delaying the task that has the reservation.
    pub backfill_limits: Vec<(ReservationIndex, Resources)>,
}

/// Where to find what one task takes of a node.
struct AllocationIndex {
    /// The task's index in `admitted_tasks`.
    task: u32,
    /// The node's index in that task's `allocations`.
    allocation: u32,
}

/// How one node's resources are used, as the cycle's decisions so far leave them.
#[derive(Default)]
pub struct NodeUsage {
    /// The node's allocatable resources that neither a task nor a pod outside Marshalyard holds.
    pub free: Resources,
    /// The resources of tasks that could be preempted now.
    pub preemptible_now: Resources,
    pending_resources: Option<Box<PendingResources>>,
    allocations: SmallVec<[AllocationIndex; 8]>,
    /// A lower bound on when all the node's GPUs are free, if every preemptible task is preempted as soon as it may be.
    pub all_gpus_free_with_preemption_at: Millis,
    /// A lower bound on when all the node's GPUs are free, if no task is preempted.
    pub all_gpus_free_without_preemption_at: Millis,
}

impl NodeUsage {
    pub fn pending_resources_mut(&mut self) -> &mut PendingResources {
        self.pending_resources.get_or_insert_default()
    }

    /// What is free once the releasing tasks have stopped, and the tasks that wait for them have started.
    pub fn free_soon(&self) -> Resources {
        self.pending_resources.as_ref().map_or(self.free, |pending| self.free + pending.releasing - pending.promised)
    }

    /// What a task could take now without breaking a promise to another task.
    pub fn usable_now(&self) -> Resources {
        if self.pending_resources.is_some() { self.free.min(self.free_soon()) } else { self.free }
    }

    /// Returns `resources` less what is promised to tasks on this node.
    pub fn subtract_promised(&self, resources: Resources) -> Resources {
        self.pending_resources.as_ref().map_or(resources, |pending| resources - pending.promised)
    }

    /// Returns `resources` less what the reservations on this node need.
    pub fn subtract_reserved(&self, resources: Resources) -> Resources {
        self.pending_resources.as_ref().map_or(resources, |pending| resources - pending.reserved)
    }

    /// The node's entries of `PendingResources::backfill_limits`.
    pub fn backfill_limits(&self) -> &[(ReservationIndex, Resources)] {
        self.pending_resources.as_ref().map_or(&[], |pending| &pending.backfill_limits)
    }

    /// For each task on this node, the task's index in `tasks` and what the task takes of the node.
    pub fn allocations<'a>(
        &'a self,
        tasks: &'a Slab<AdmittedTask>,
    ) -> impl Iterator<Item = (AdmittedTaskIndex, &'a Resources)> {
        self.allocations.iter().map(|index| {
            let (_, resources) = &tasks[index.task as usize].allocations[index.allocation as usize];
            (index.task as usize, resources)
        })
    }

    /// Counts one of a task's allocations against this node. `task_index` is the task's index in `admitted_tasks`.
    fn add_allocation(
        &mut self,
        task_index: AdmittedTaskIndex,
        task: &AdmittedTask,
        allocation_index: usize,
        now: Millis,
    ) {
        let (_, resources) = task.allocations[allocation_index];
        self.allocations.push(AllocationIndex { task: task_index as u32, allocation: allocation_index as u32 });

        if resources.gpus() > 0 {
            let end = task.latest_end.unwrap_or(Millis::MAX);
            let end_if_preempted = task.earliest_end_by_preemption().unwrap_or(Millis::MAX);
            self.all_gpus_free_with_preemption_at = self.all_gpus_free_with_preemption_at.max(end_if_preempted);
            self.all_gpus_free_without_preemption_at = self.all_gpus_free_without_preemption_at.max(end);
        }
        if task.stage == AdmissionStage::AwaitingResources {
            self.pending_resources_mut().promised += resources;
        } else {
            self.free -= resources;
        }
        if task.is_releasing_resources() {
            self.pending_resources_mut().releasing += resources;
        } else if task.is_preemptible_at(now) {
            self.preemptible_now += resources;
        }
    }
}

/// The usage of every node, by the node's position. It notes each node that is written to, so that only those nodes
/// need to be counted again for the next cycle.
#[derive(Default)]
pub struct NodeUsages {
    usages: Vec<NodeUsage>,
    /// The nodes that must be counted again before the next cycle.
    pub(super) changed_nodes: BTreeSet<NodePosition>,
}

impl NodeUsages {
    /// Returns usages for nodes that all have yet to be counted.
    pub(super) fn uncounted(node_count: usize) -> Self {
        let usages = std::iter::repeat_with(NodeUsage::default).take(node_count).collect();
        Self { usages, changed_nodes: (0..node_count).collect() }
    }

    /// Counts a task against its nodes. `task_index` is the task's index in `admitted_tasks`.
    pub(super) fn add_task(&mut self, task_index: AdmittedTaskIndex, task: &AdmittedTask, now: Millis) {
        for (allocation_index, (node, _)) in task.allocations.iter().enumerate() {
            self[*node].add_allocation(task_index, task, allocation_index, now);
        }
    }

    /// Removes the tasks that are not in `tasks` from the changed nodes. The nodes' sums stay as they are.
    pub(super) fn forget_missing_tasks(&mut self, tasks: &Slab<AdmittedTask>) {
        for node in &self.changed_nodes {
            self.usages[*node].allocations.retain(|index| tasks.contains(index.task as usize));
        }
    }

    /// Counts each changed node again from its tasks alone, and returns those nodes.
    pub(super) fn recount_changed_nodes(
        &mut self,
        tasks: &Slab<AdmittedTask>,
        schedulable: &[Resources],
        now: Millis,
    ) -> BTreeSet<NodePosition> {
        for &node in &self.changed_nodes {
            let usage = &mut self.usages[node];
            let mut allocations = take(&mut usage.allocations);
            allocations.sort_by_key(|index| tasks[index.task as usize].stable_order());
            *usage = NodeUsage { free: schedulable[node], ..NodeUsage::default() };
            for AllocationIndex { task, allocation } in allocations {
                usage.add_allocation(task as usize, &tasks[task as usize], allocation as usize, now);
            }
        }
        take(&mut self.changed_nodes)
    }
}

impl Deref for NodeUsages {
    type Target = [NodeUsage];

    fn deref(&self) -> &[NodeUsage] {
        &self.usages
    }
}

impl Index<NodePosition> for NodeUsages {
    type Output = NodeUsage;

    fn index(&self, node: NodePosition) -> &NodeUsage {
        &self.usages[node]
    }
}

impl IndexMut<NodePosition> for NodeUsages {
    fn index_mut(&mut self, node: NodePosition) -> &mut NodeUsage {
        self.changed_nodes.insert(node);
        &mut self.usages[node]
    }
}

impl SchedulingCycle<'_> {
    /// For each task on a node, the task's index in `admitted_tasks` and what the task takes of that node.
    pub fn allocations_on_node(&self, node: NodePosition) -> impl Iterator<Item = (AdmittedTaskIndex, &Resources)> {
        self.node_usage[node].allocations(&self.admitted_tasks)
    }
}
