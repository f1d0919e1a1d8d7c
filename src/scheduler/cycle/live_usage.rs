//! This module keeps count of what the live tasks hold of each node and of each virtual cluster (VC), from one
//! scheduling cycle to the next.
//!
//! A large cluster has tens of thousands of live tasks, and only a few of them change between two cycles. So a task is
//! counted again only if it has changed, or if time has changed what it means to a cycle, as when the task becomes old
//! enough to be preempted. A node is counted again only if one of those tasks is on it, or the last cycle wrote to it.
//!
//! The counts must equal those that a restarted scheduler would make from nothing. So all sums are of integers, and
//! every list is sorted by `AdmittedTask::stable_order`.

use std::collections::{BTreeMap, BTreeSet};

use foldhash::{HashMap, HashSet};
use slab::Slab;

use super::{
    AdmittedTask, forecast::ResourceForecast, gpu_type_usage::UsageByGpuType, node_usage::NodeUsages,
    release_index::ReleaseIndex,
};
use crate::scheduler::{
    LiveTaskKey, Millis, Scheduler, duration_to_millis,
    fair_share::{FairShareUsage, LiveAttemptSums},
    indexes::{AdmittedTaskIndex, NodePosition},
    resources::Resources,
    vc_index_of,
};

/// The parts of `LiveUsage` that a cycle writes its decisions to. They are too large to copy, so the cycle takes them,
/// and gives them back when it ends.
#[derive(Default)]
pub struct TasksAndNodes {
    pub admitted_tasks: Slab<AdmittedTask>,
    pub node_usage: NodeUsages,
}

/// What the live tasks of one VC hold.
#[derive(Default)]
pub struct VcLiveUsage {
    /// At index 0 what the tasks within quota hold, and at 1 what the preemptible tasks hold.
    pub allocated: [UsageByGpuType; 2],
    /// The part of `allocated` that belongs to tasks which are stopping or about to end.
    pub releasing: [UsageByGpuType; 2],
    /// The tasks, by submission order.
    pub tasks: BTreeMap<i64, AdmittedTaskIndex>,
    /// The tasks that have a `latest_end`, by that time and then by submission order. The tasks within quota are at
    /// index 0, and the preemptible tasks at 1.
    pub tasks_by_end: [BTreeMap<(Millis, i64), AdmittedTaskIndex>; 2],
    /// The priority and the index of each task that could be preempted now, lowest priority first.
    pub preemptible_tasks: BTreeSet<(i32, AdmittedTaskIndex)>,
    /// The `preemptible_at` and the index of each task that is still too young to be preempted, earliest first.
    pub young_tasks: BTreeSet<(Millis, AdmittedTaskIndex)>,
    /// What each owner's tasks add to that owner's fair-share usage.
    pub usage_by_owner: BTreeMap<String, LiveAttemptSums>,
}

/// How one live task has been counted.
struct CountedTask {
    index: AdmittedTaskIndex,
    fair_share_usage: LiveAttemptSums,
    outdated_at: Option<Millis>,
}

/// What the live tasks hold, as of the latest `update`.
#[derive(Default)]
pub struct LiveUsage {
    pub tasks_and_nodes: TasksAndNodes,
    /// The nodes that have a GPU free now or soon, in order.
    pub nodes_with_free_gpus: Vec<NodePosition>,
    /// The nodes that would have a GPU free if every task that can be preempted now were preempted, in order.
    pub nodes_with_free_or_preemptible_gpus: Vec<NodePosition>,
    /// When the nodes' GPUs come free if no task is preempted.
    pub(super) releases_without_preemption: ReleaseIndex,
    /// When the nodes' GPUs come free if every preemptible task is preempted as soon as it may be.
    pub(super) releases_with_preemption: ReleaseIndex,
    /// The usage of each VC, indexed by `vc_index_of`.
    pub vcs: Vec<VcLiveUsage>,
    counted_tasks: HashMap<LiveTaskKey, CountedTask>,
    /// The tasks that have started, changed or ended since they were last counted.
    changed_tasks: HashSet<LiveTaskKey>,
    /// The `outdated_at` and the key of each task that has such a time, earliest first.
    outdated_times: BTreeSet<(Millis, LiveTaskKey)>,
    /// The time of the latest `update`, or `None` if the next update must count everything.
    updated_at: Option<Millis>,
}

impl VcLiveUsage {
    fn add_task(&mut self, counted: &CountedTask, task: &AdmittedTask, now: Millis) {
        let limit_index = usize::from(task.preemptible);
        *self.allocated[limit_index].entry_for_type(&task.gpu_type) += task.resources;
        if task.is_releasing_resources() {
            *self.releasing[limit_index].entry_for_type(&task.gpu_type) += task.resources;
        } else if task.is_preemptible_at(now) {
            self.preemptible_tasks.insert((task.queue_key.priority.0, counted.index));
        } else if task.is_too_young_to_preempt(now) {
            self.young_tasks.insert((task.preemptible_at, counted.index));
        }
        self.tasks.insert(task.queue_key.submission_order, counted.index);
        if let Some(end) = task.latest_end {
            self.tasks_by_end[limit_index].insert((end, task.queue_key.submission_order), counted.index);
        }
        *self.usage_by_owner.entry(task.request.owner.clone()).or_default() += counted.fair_share_usage;
    }

    fn remove_task(&mut self, counted: &CountedTask, task: &AdmittedTask) {
        let limit_index = usize::from(task.preemptible);
        *self.allocated[limit_index].entry_for_type(&task.gpu_type) -= task.resources;
        if task.is_releasing_resources() {
            *self.releasing[limit_index].entry_for_type(&task.gpu_type) -= task.resources;
        }
        self.preemptible_tasks.remove(&(task.queue_key.priority.0, counted.index));
        self.young_tasks.remove(&(task.preemptible_at, counted.index));
        self.tasks.remove(&task.queue_key.submission_order);
        if let Some(end) = task.latest_end {
            self.tasks_by_end[limit_index].remove(&(end, task.queue_key.submission_order));
        }
        if let Some(usage) = self.usage_by_owner.get_mut(&task.request.owner) {
            *usage -= counted.fair_share_usage;
            if *usage == LiveAttemptSums::default() {
                self.usage_by_owner.remove(&task.request.owner);
            }
        }
    }
}

impl LiveUsage {
    /// Notes that a task has become live, or has changed.
    pub fn mark_task_changed(&mut self, key: LiveTaskKey) {
        self.changed_tasks.insert(key);
    }

    /// Notes that a task is no longer live. A task that was never counted is forgotten at once, because a server that
    /// does not lead may never call `update`.
    pub fn mark_task_removed(&mut self, key: LiveTaskKey) {
        if self.counted_tasks.contains_key(&key) {
            self.changed_tasks.insert(key);
        } else {
            self.changed_tasks.remove(&key);
        }
    }

    /// Notes that the nodes have new `schedulable` resources, while each node has kept its position.
    pub fn mark_changed_nodes(&mut self, old_schedulable: &[Resources], new_schedulable: &[Resources]) {
        let pairs = old_schedulable.iter().zip(new_schedulable).enumerate();
        let changed_nodes = pairs.filter(|(_, (old, new))| old != new).map(|(node, _)| node);
        self.tasks_and_nodes.node_usage.changed_nodes.extend(changed_nodes);
    }

    /// Makes the next update count everything. Call this when the positions of nodes, resources or VCs have changed.
    pub fn invalidate(&mut self) {
        self.updated_at = None;
    }

    /// Brings the counts up to date with the scheduler's live tasks, nodes and time.
    pub fn update(&mut self, scheduler: &Scheduler) {
        let now = scheduler.now.as_millisecond();
        if !self.updated_at.is_some_and(|earlier| can_advance(&scheduler.fair_share_usage, earlier, now)) {
            *self = Self::default();
            self.tasks_and_nodes.node_usage = NodeUsages::uncounted(scheduler.node_index.schedulable.len());
            self.vcs.resize_with(scheduler.vc_policies.len() + 1, Default::default);
            self.changed_tasks.extend(scheduler.live_tasks.keys());
        }
        self.updated_at = Some(now);

        let mut changed_tasks = std::mem::take(&mut self.changed_tasks);
        changed_tasks.extend(self.outdated_times.iter().take_while(|(time, _)| *time <= now).map(|(_, key)| key));
        changed_tasks.iter().for_each(|key| self.remove_task(*key));
        // The nodes must forget the removed tasks before new tasks reuse their indexes.
        let TasksAndNodes { admitted_tasks, node_usage } = &mut self.tasks_and_nodes;
        node_usage.forget_missing_tasks(admitted_tasks);
        changed_tasks.iter().for_each(|key| self.add_task_if_live(scheduler, *key, now));

        let TasksAndNodes { admitted_tasks, node_usage } = &mut self.tasks_and_nodes;
        for node in node_usage.recount_changed_nodes(admitted_tasks, &scheduler.node_index.schedulable, now) {
            self.index_node(scheduler, node);
        }
    }

    /// Brings the lists and the indexes of nodes up to date with one node that has just been counted.
    fn index_node(&mut self, scheduler: &Scheduler, node: NodePosition) {
        let TasksAndNodes { admitted_tasks, node_usage } = &self.tasks_and_nodes;
        let usage = &node_usage[node];
        let after_preemption = usage.free_soon() + usage.preemptible_now;
        set_membership(&mut self.nodes_with_free_gpus, node, usage.free_soon().gpus() > 0);
        set_membership(&mut self.nodes_with_free_or_preemptible_gpus, node, after_preemption.gpus() > 0);

        // With only one node, a reservation has no nodes to choose from.
        let is_indexed = node_usage.len() > 1 && scheduler.node_index.schedulable[node].gpus() > 0;
        let forecast = |end_of: fn(&AdmittedTask) -> Option<Millis>| {
            let releases =
                usage.allocations(admitted_tasks).map(|(index, taken)| (end_of(&admitted_tasks[index]), *taken));
            is_indexed.then(|| ResourceForecast::new(usage.free, releases))
        };
        self.releases_without_preemption.set_node(node, forecast(|task| task.latest_end).as_ref());
        self.releases_with_preemption.set_node(node, forecast(AdmittedTask::earliest_end_by_preemption).as_ref());
    }

    fn remove_task(&mut self, key: LiveTaskKey) {
        let Some(counted) = self.counted_tasks.remove(&key) else { return };
        let task = self.tasks_and_nodes.admitted_tasks.remove(counted.index);
        self.vcs[task.vc_index].remove_task(&counted, &task);
        self.tasks_and_nodes.node_usage.changed_nodes.extend(task.allocations.iter().map(|(node, _)| node));
        if let Some(time) = counted.outdated_at {
            self.outdated_times.remove(&(time, key));
        }
    }

    fn add_task_if_live(&mut self, scheduler: &Scheduler, key: LiveTaskKey, now: Millis) {
        let Some(record) = scheduler.live_tasks.get(&key) else { return };
        let request = &record.live_attempt.request;
        let vc_index = vc_index_of(&scheduler.vc_policies, request.demand.vc);
        let allocations = scheduler.node_index.assignment_allocations(&request.shape, &record.live_attempt.assignment);
        let min_run_time = duration_to_millis(scheduler.settings.min_run_time);
        let task = AdmittedTask::from_live_task(record, vc_index, allocations, now, min_run_time);

        let gpus = request.demand.requested.gpus;
        let counted = CountedTask {
            index: self.tasks_and_nodes.admitted_tasks.vacant_key(),
            fair_share_usage: scheduler.fair_share_usage.measure_live_attempt(gpus, task.admitted_at, now),
            outdated_at: task.outdated_at(now, min_run_time),
        };
        self.vcs[vc_index].add_task(&counted, &task, now);
        self.tasks_and_nodes.node_usage.add_task(counted.index, &task, now);
        self.tasks_and_nodes.admitted_tasks.insert(task);
        self.outdated_times.extend(counted.outdated_at.map(|time| (time, key)));
        self.counted_tasks.insert(key, counted);
    }
}

/// Adds `node` to a sorted list if `is_member` is true, and otherwise removes it.
fn set_membership(sorted_nodes: &mut Vec<NodePosition>, node: NodePosition, is_member: bool) {
    match sorted_nodes.binary_search(&node) {
        Ok(position) if !is_member => drop(sorted_nodes.remove(position)),
        Err(position) if is_member => sorted_nodes.insert(position, node),
        _ => {}
    }
}

/// Whether counts that were made at the time `earlier` can be updated to the time `now`.
fn can_advance(fair_share_usage: &FairShareUsage, earlier: Millis, now: Millis) -> bool {
    earlier <= now && fair_share_usage.reference_time(earlier) == fair_share_usage.reference_time(now)
}
