//! The queue indexes the waiting tasks so that a scheduling cycle reads only the first few tasks, however many wait.
//!
//! Tasks with equal requests form an equivalence class. If the first task of a class cannot start, a cycle skips the
//! whole class, so a sweep of 10,000 identical jobs costs one check. The classes of one virtual cluster (VC) that ask
//! for the same GPU type form two subqueues: one for preemptible tasks, and one for tasks within quota.
//!
//! The queue also tracks which classes are unschedulable, which means that they could not start even if nothing else
//! ran. Those classes are rechecked in batches when the nodes or a VC's policy change.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use slab::Slab;

use super::{LastDecision, Millis, SchedulingDecision, SchedulingRequest, WaitingTask, indexes::ClassIndex};
use crate::{
    domain::{
        base::id::{TaskId, VcId},
        lifecycle::Cause,
    },
    proto::Reason,
};

/// The order among the tasks of one owner. The task with the smaller key goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey {
    pub priority: Reverse<i32>,
    pub has_reservation: Reverse<bool>,
    pub submission_order: i64,
}

impl QueueKey {
    pub fn for_task(task: &WaitingTask) -> Self {
        Self {
            priority: task.rank.priority,
            has_reservation: Reverse(task.last_decision == LastDecision::Reserved),
            submission_order: task.rank.submission_order,
        }
    }
}

/// The waiting tasks that have equal requests.
pub struct EquivalenceClass {
    pub request: Arc<SchedulingRequest>,
    /// The tasks in queue order, each with the time at which it was submitted.
    pub tasks: BTreeMap<QueueKey, (TaskId, Millis)>,
    /// Why the tasks could not start even if nothing else ran. A class that has such a cause is in no subqueue.
    pub unschedulable_cause: Option<Cause>,
    /// The number of tasks after the last compaction, or the lowest number since then.
    length_at_last_compaction: usize,
}

/// A class is compacted each time that it has grown by this many tasks.
const TASKS_BETWEEN_COMPACTIONS: usize = 1 << 16;

impl EquivalenceClass {
    /// Adds a task, and now and then compacts a large class.
    ///
    /// New tasks go at the end, which leaves every node of a `BTreeMap` half empty. Collecting the tasks into a new
    /// tree fills the nodes, which almost halves the memory.
    fn insert_task(&mut self, key: QueueKey, task: TaskId, submitted_at: Millis) {
        self.length_at_last_compaction = self.length_at_last_compaction.min(self.tasks.len());
        self.tasks.insert(key, (task, submitted_at));
        if self.tasks.len() >= self.length_at_last_compaction + TASKS_BETWEEN_COMPACTIONS {
            self.tasks = std::mem::take(&mut self.tasks).into_iter().collect();
            self.length_at_last_compaction = self.tasks.len();
        }
    }

    /// The key under which the class is listed in its subqueue. An empty or unschedulable class has none.
    fn head(&self) -> Option<QueueKey> {
        self.tasks.keys().next().copied().filter(|_| self.unschedulable_cause.is_none())
    }
}

/// Identifies a subqueue: the tasks of one VC that compete for the same GPUs.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SubqueueKey {
    pub vc: VcId,
    pub preemptible: bool,
    /// The requested GPU type. It is empty if any type will do, and `None` for tasks that need no GPU.
    pub gpu_type: Option<String>,
}

impl SubqueueKey {
    pub fn for_request(SchedulingRequest { demand, .. }: &SchedulingRequest) -> Self {
        let gpu_type = (demand.requested.gpus > 0).then(|| demand.gpu_type.clone());
        Self { vc: demand.vc, preemptible: demand.is_preemptible, gpu_type }
    }
}

/// The indexes of one owner's classes in a subqueue, by the key of each class's first task.
pub type ClassHeads = BTreeMap<QueueKey, ClassIndex>;

/// Where a task is in the queue.
struct QueuedTask {
    class_index: u32,
    key: QueueKey,
    /// The reason that is stored with the task, if it has been set aside.
    set_aside_reason: Option<Reason>,
}

/// The tasks that wait for their turn, in all virtual clusters.
#[derive(Default)]
pub struct SchedulingQueue {
    pub classes: Slab<EquivalenceClass>,
    /// The classes of each subqueue, by owner.
    pub subqueues: BTreeMap<SubqueueKey, BTreeMap<String, ClassHeads>>,
    /// The virtual clusters that have changed since the last cycle.
    pub changed_vcs: BTreeSet<VcId>,
    class_by_request: HashMap<Arc<SchedulingRequest>, ClassIndex>,
    classes_by_vc: BTreeSet<(VcId, ClassIndex)>,
    /// Where each task is. A hash table of a million tasks would take about 50% more memory than this tree.
    tasks: BTreeMap<TaskId, QueuedTask>,
    /// The classes that are new, or whose VC's policy has changed.
    classes_to_recheck: BTreeSet<ClassIndex>,
    /// The slot of `classes` that the full recheck, which visits every class, visited last.
    full_recheck_cursor: ClassIndex,
    /// How many slots the full recheck has yet to visit.
    full_recheck_remaining: usize,
    /// The tasks whose `set_aside_reason` may disagree with their class's `unschedulable_cause`.
    tasks_with_stale_reason: BTreeSet<TaskId>,
}

impl SchedulingQueue {
    /// The class of a queued task, and the task's key in that class.
    pub fn find_task(&self, task: TaskId) -> Option<(&EquivalenceClass, QueueKey)> {
        self.tasks.get(&task).map(|queued| (&self.classes[queued.class_index as usize], queued.key))
    }

    pub fn insert(&mut self, task: TaskId, waiting: WaitingTask) {
        let class_index = *self.class_by_request.entry(waiting.request.clone()).or_insert_with(|| {
            self.classes_to_recheck.insert(self.classes.vacant_key());
            self.classes_by_vc.insert((waiting.request.demand.vc, self.classes.vacant_key()));
            // If this class makes the slab grow, a full recheck that is under way must also visit the new slots.
            if self.full_recheck_remaining > 0 && self.classes.len() == self.classes.capacity() {
                self.full_recheck_remaining += self.classes.capacity().max(4);
            }
            self.classes.insert(EquivalenceClass {
                request: waiting.request.clone(),
                tasks: BTreeMap::new(),
                unschedulable_cause: None,
                length_at_last_compaction: 0,
            })
        });

        let set_aside_reason = match waiting.last_decision {
            LastDecision::SetAside(reason) => Some(reason),
            _ => None,
        };
        if set_aside_reason != unschedulable_reason(&self.classes[class_index].unschedulable_cause) {
            self.tasks_with_stale_reason.insert(task);
        }

        let key = QueueKey::for_task(&waiting);
        self.tasks.insert(task, QueuedTask { class_index: class_index as u32, key, set_aside_reason });
        self.update_class(class_index, |class| class.insert_task(key, task, waiting.submitted_at.as_millisecond()));
    }

    pub fn remove(&mut self, task: TaskId) {
        let Some(queued) = self.tasks.remove(&task) else { return };
        let class_index = queued.class_index as usize;
        self.tasks_with_stale_reason.remove(&task);
        self.update_class(class_index, |class| {
            class.tasks.remove(&queued.key);
        });

        if self.classes[class_index].tasks.is_empty() {
            let request = self.classes.remove(class_index).request;
            self.classes_by_vc.remove(&(request.demand.vc, class_index));
            self.class_by_request.remove(&request);
        }
    }

    /// Applies `change` to a class, and updates the class's entry in `subqueues` to match.
    fn update_class(&mut self, class_index: ClassIndex, change: impl FnOnce(&mut EquivalenceClass)) {
        let class = &mut self.classes[class_index];
        self.changed_vcs.insert(class.request.demand.vc);
        let old_head = class.head();
        change(class);
        let new_head = class.head();
        if old_head == new_head {
            return;
        }

        let subqueue_key = SubqueueKey::for_request(&class.request);
        let owner = &class.request.owner;
        let subqueue = self.subqueues.entry(subqueue_key.clone()).or_default();
        let heads = subqueue.entry(owner.clone()).or_default();
        if let Some(old_head) = old_head {
            heads.remove(&old_head);
        }
        if let Some(new_head) = new_head {
            heads.insert(new_head, class_index);
        }
        if heads.is_empty() {
            subqueue.remove(owner);
            if subqueue.is_empty() {
                self.subqueues.remove(&subqueue_key);
            }
        }
    }

    /// Marks every class of one VC for a recheck, in which the next cycles find out whether the class is unschedulable.
    pub fn request_vc_recheck(&mut self, vc: VcId) {
        self.changed_vcs.insert(vc);
        let classes_of_vc = self.classes_by_vc.range((vc, 0)..=(vc, usize::MAX));
        self.classes_to_recheck.extend(classes_of_vc.map(|(_, class_index)| class_index));
    }

    /// Starts a full recheck, in which the next cycles find out for every class whether it is unschedulable.
    pub fn request_full_recheck(&mut self) {
        self.full_recheck_remaining = self.classes.capacity();
    }

    pub fn has_pending_rechecks(&self) -> bool {
        !self.classes_to_recheck.is_empty()
            || self.full_recheck_remaining > 0
            || !self.tasks_with_stale_reason.is_empty()
    }

    /// Updates the `unschedulable_cause` of up to `limit` classes from `classes_to_recheck`, and of up to `limit` more
    /// from the full recheck.
    pub fn recheck_classes(&mut self, limit: usize, mut find_cause: impl FnMut(&SchedulingRequest) -> Option<Cause>) {
        let mut batch = Vec::from_iter(std::iter::from_fn(|| self.classes_to_recheck.pop_first()).take(limit));
        for _ in 0..limit.min(self.full_recheck_remaining) {
            self.full_recheck_cursor = (self.full_recheck_cursor + 1) % self.classes.capacity();
            self.full_recheck_remaining -= 1;
            batch.push(self.full_recheck_cursor);
        }

        for class_index in batch {
            let Some(class) = self.classes.get(class_index) else { continue };
            let cause = find_cause(&class.request);
            // The cause is replaced only if its reason has changed. Storing a message that differs only in its numbers
            // would cost a write for every task, and an explanation shows the current numbers anyway.
            if unschedulable_reason(&cause) != unschedulable_reason(&class.unschedulable_cause) {
                self.tasks_with_stale_reason.extend(class.tasks.values().map(|(task, _)| *task));
                self.update_class(class_index, |class| class.unschedulable_cause = cause);
            }
        }
    }

    /// Returns decisions that set up to `limit` tasks aside or return them to the queue, so that each task's stored
    /// reason agrees with the `unschedulable_cause` of its class. It decides nothing until `classes_to_recheck` is
    /// empty.
    pub fn take_set_aside_decisions(
        &mut self,
        limit: usize,
        find_cause: impl Fn(&SchedulingRequest) -> Option<Cause>,
    ) -> Vec<SchedulingDecision> {
        if !self.classes_to_recheck.is_empty() {
            return Vec::new();
        }
        let decide = |task| {
            let queued = self.tasks.get(&task)?;
            let class = &self.classes[queued.class_index as usize];
            if unschedulable_reason(&class.unschedulable_cause) == queued.set_aside_reason {
                return None;
            }
            let Some(recorded_cause) = &class.unschedulable_cause else {
                return Some(SchedulingDecision::ReturnToQueue(task));
            };
            // The cause is found again so that its message has the current numbers.
            let current_cause = find_cause(&class.request).filter(|cause| cause.reason == recorded_cause.reason);
            Some(SchedulingDecision::SetAside(task, current_cause.unwrap_or_else(|| recorded_cause.clone())))
        };
        std::iter::from_fn(|| self.tasks_with_stale_reason.pop_first()).take(limit).filter_map(decide).collect()
    }
}

fn unschedulable_reason(cause: &Option<Cause>) -> Option<Reason> {
    cause.as_ref().map(|cause| cause.reason)
}
