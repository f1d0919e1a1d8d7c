//! This module counts how one node's resources are used during a scheduling cycle.
//!
//! Every cycle builds a `NodeUsage` for every node, and most searches read them all, so the size of this type decides
//! much of a cycle's time. What only a few nodes need is therefore kept apart, in `PendingResources`.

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
    /// The usage of a node on which no task runs.
    pub fn with_no_tasks(schedulable: &Resources) -> Self {
        Self { free: *schedulable, ..Self::default() }
    }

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

    /// Counts one of a task's allocations against this node. `task_index` is the task's index in `admitted_tasks`.
    pub fn add_allocation(
        &mut self,
        task_index: AdmittedTaskIndex,
        task: &AdmittedTask,
        allocation_index: usize,
        is_preemptible_now: bool,
    ) {
        let (_, resources) = task.allocations[allocation_index];
        self.allocations.push(AllocationIndex { task: task_index as u32, allocation: allocation_index as u32 });

        if resources.gpus() > 0 {
            let end = task.latest_end.unwrap_or(Millis::MAX);
            let end_if_preempted = if task.preemptible { end.min(task.preemptible_at) } else { end };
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
        } else if is_preemptible_now {
            self.preemptible_now += resources;
        }
    }
}

impl SchedulingCycle<'_> {
    /// For each task on a node, the task's index in `admitted_tasks` and what the task takes of that node.
    pub fn allocations_on_node(&self, node: NodePosition) -> impl Iterator<Item = (AdmittedTaskIndex, &Resources)> {
        self.node_usage[node].allocations.iter().map(|index| {
            let (_, resources) = &self.admitted_tasks[index.task as usize].allocations[index.allocation as usize];
            (index.task as usize, resources)
        })
    }
}
