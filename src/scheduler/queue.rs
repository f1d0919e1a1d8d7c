//! The waiting tasks, indexed so that a round reads only the first few, however many there are.
//!
//! Tasks with equal asks form a line. The lines of one virtual cluster that compete for the same GPUs form a lane.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use slab::Slab;

use super::{LastDecision, Millis, SchedulingDecision, SchedulingRequest, WaitingTask};
use crate::{
    domain::{base::id::TaskId, lifecycle::Cause, tenancy::vc::VcId},
    proto::Reason,
};

/// The order among the tasks of one owner.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueKey {
    pub priority: Reverse<i32>,
    pub has_reservation: Reverse<bool>,
    pub submission_order: i64,
}

impl QueueKey {
    pub fn for_task(WaitingTask { rank, last_decision: mark, .. }: &WaitingTask) -> Self {
        Self {
            priority: rank.priority,
            has_reservation: Reverse(*mark == LastDecision::Reserved),
            submission_order: rank.submission_order,
        }
    }
}

pub struct EquivalenceClass {
    pub request: Arc<SchedulingRequest>,
    /// With when each was submitted.
    pub tasks: BTreeMap<QueueKey, (TaskId, Millis)>,
    /// Why they could not start even if nothing else ran. Such a line is in no lane.
    pub unschedulable_cause: Option<Cause>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct SubqueueKey {
    pub vc: VcId,
    pub preemptible: bool,
    /// `None` for tasks that need no GPU.
    pub gpu_type: Option<String>,
}

impl SubqueueKey {
    pub fn for_request(SchedulingRequest { demand, .. }: &SchedulingRequest) -> Self {
        let gpu_type = (demand.requested.gpus > 0).then(|| demand.gpu_type.clone());
        Self { vc: demand.vc, preemptible: demand.is_preemptible, gpu_type }
    }
}

/// One owner's lines in a lane, by the first task of each.
pub type ClassHeads = BTreeMap<QueueKey, usize>;

#[derive(Default)]
pub struct SchedulingQueue {
    pub classes: Slab<EquivalenceClass>,
    /// Each by owner.
    pub subqueues: BTreeMap<SubqueueKey, BTreeMap<String, ClassHeads>>,
    /// Virtual clusters that have changed since the last round.
    pub changed_vcs: BTreeSet<VcId>,
    class_by_request: HashMap<Arc<SchedulingRequest>, usize>,
    classes_by_vc: BTreeSet<(VcId, usize)>,
    /// Its line, its slot, and why it has been told that it is set aside.
    tasks: HashMap<TaskId, (u32, QueueKey, Option<Reason>)>,
    /// Lines that are new, or whose virtual cluster's rules are.
    classes_to_recheck: BTreeSet<usize>,
    /// The line that was last reviewed again, and how many more must be.
    full_recheck_progress: (usize, usize),
    /// Tasks that may not know of theirs.
    tasks_to_notify: BTreeSet<TaskId>,
}

impl SchedulingQueue {
    pub fn find_task(&self, task: TaskId) -> Option<(&EquivalenceClass, QueueKey)> {
        self.tasks.get(&task).map(|(line, slot, _)| (&self.classes[*line as usize], *slot))
    }

    pub fn insert(&mut self, task: TaskId, claim: WaitingTask) {
        let line = *self.class_by_request.entry(claim.request.clone()).or_insert_with(|| {
            self.classes_to_recheck.insert(self.classes.vacant_key());
            self.classes_by_vc.insert((claim.request.demand.vc, self.classes.vacant_key()));
            // A sweep that is under way has further to go if this adds places.
            self.full_recheck_progress.1 +=
                if self.full_recheck_progress.1 > 0 && self.classes.len() == self.classes.capacity() {
                    self.classes.capacity().max(4)
                } else {
                    0
                };
            self.classes.insert(EquivalenceClass {
                request: claim.request.clone(),
                tasks: BTreeMap::new(),
                unschedulable_cause: None,
            })
        });
        let (slot, told) = (
            QueueKey::for_task(&claim),
            if let LastDecision::SetAside(reason) = claim.last_decision { Some(reason) } else { None },
        );
        self.tasks_to_notify
            .extend((told != unschedulable_reason(&self.classes[line].unschedulable_cause)).then_some(task));
        self.tasks.insert(task, (line as u32, slot, told));
        self.update_class(line, |line| _ = line.tasks.insert(slot, (task, claim.submitted_at.as_millisecond())));
    }

    pub fn remove(&mut self, task: TaskId) {
        let Some((line, slot, _)) = self.tasks.remove(&task) else { return };
        self.tasks_to_notify.remove(&task);
        self.update_class(line as usize, |line| _ = line.tasks.remove(&slot));
        if self.classes[line as usize].tasks.is_empty() {
            let ask = self.classes.remove(line as usize).request;
            self.classes_by_vc.remove(&(ask.demand.vc, line as usize));
            self.class_by_request.remove(&ask);
        }
    }

    /// Keeps the lanes true.
    fn update_class(&mut self, index: usize, change: impl FnOnce(&mut EquivalenceClass)) {
        let head =
            |line: &EquivalenceClass| line.tasks.keys().next().copied().filter(|_| line.unschedulable_cause.is_none());
        let line = &mut self.classes[index];
        let before = head(line);
        self.changed_vcs.insert(line.request.demand.vc);
        change(line);
        if before == head(line) {
            return;
        }
        let (key, owner) = (SubqueueKey::for_request(&line.request), &line.request.owner);
        let lane = self.subqueues.entry(key.clone()).or_default();
        let heads = lane.entry(owner.clone()).or_default();
        before.iter().for_each(|slot| _ = heads.remove(slot));
        heads.extend(head(line).map(|slot| (slot, index)));
        if heads.is_empty() && lane.remove(owner).is_some() && lane.is_empty() {
            self.subqueues.remove(&key);
        }
    }

    pub fn request_vc_recheck(&mut self, vc: VcId) {
        self.changed_vcs.insert(vc);
        self.classes_to_recheck.extend(self.classes_by_vc.range((vc, 0)..=(vc, usize::MAX)).map(|(_, line)| line));
    }

    pub fn request_full_recheck(&mut self) {
        self.full_recheck_progress.1 = self.classes.capacity();
    }

    pub fn has_pending_rechecks(&self) -> bool {
        !self.classes_to_recheck.is_empty() || self.full_recheck_progress.1 > 0 || !self.tasks_to_notify.is_empty()
    }

    /// Renews the obstacles of up to `most` doubted lines, and of as many in the sweep.
    pub fn recheck_classes(&mut self, most: usize, mut obstacle: impl FnMut(&SchedulingRequest) -> Option<Cause>) {
        let mut due = Vec::from_iter(std::iter::from_fn(|| self.classes_to_recheck.pop_first()).take(most));
        for _ in 0..most.min(self.full_recheck_progress.1) {
            self.full_recheck_progress =
                ((self.full_recheck_progress.0 + 1) % self.classes.capacity(), self.full_recheck_progress.1 - 1);
            due.push(self.full_recheck_progress.0);
        }
        for index in due {
            let Some(line) = self.classes.get(index) else { continue };
            let found = obstacle(&line.request);
            // New numbers are for those who ask. Telling them would be a write for every task.
            if unschedulable_reason(&found) != unschedulable_reason(&line.unschedulable_cause) {
                self.tasks_to_notify.extend(line.tasks.values().map(|(task, _)| *task));
                self.update_class(index, |line| line.unschedulable_cause = found);
            }
        }
    }

    /// For up to `most` tasks, once no line is doubted.
    pub fn take_set_aside_decisions(
        &mut self,
        most: usize,
        obstacle: impl Fn(&SchedulingRequest) -> Option<Cause>,
    ) -> Vec<SchedulingDecision> {
        let due = std::iter::from_fn(|| self.tasks_to_notify.pop_first()).take(if self.classes_to_recheck.is_empty() {
            most
        } else {
            0
        });
        let notice = |task| {
            let (line, _, told) = self.tasks.get(&task)?;
            let line = Some(&self.classes[*line as usize])
                .filter(|line| unschedulable_reason(&line.unschedulable_cause) != *told)?;
            // With the numbers as they are now.
            let cause = line
                .unschedulable_cause
                .as_ref()
                .map(|known| obstacle(&line.request).filter(|now| now.reason == known.reason).unwrap_or(known.clone()));
            Some(
                cause
                    .map_or(SchedulingDecision::ReturnToQueue(task), |cause| SchedulingDecision::SetAside(task, cause)),
            )
        };
        due.filter_map(notice).collect()
    }
}

fn unschedulable_reason(obstacle: &Option<Cause>) -> Option<Reason> {
    obstacle.as_ref().map(|cause| cause.reason)
}
