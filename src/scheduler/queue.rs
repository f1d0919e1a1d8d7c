//! The waiting tasks, indexed so that a round reads only the first few, however many there are.
//!
//! Tasks with equal asks form a line. The lines of one virtual cluster that compete for the same GPUs form a lane.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::Arc,
};

use slab::Slab;

use super::{Ask, Claim, Decision, Mark, Millis};
use crate::{
    domain::{id::TaskId, lifecycle::Cause, vc::VcId},
    proto::Reason,
};

/// The order among the tasks of one owner.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Slot {
    pub priority: Reverse<i32>,
    pub reserved: Reverse<bool>,
    pub place: i64,
}

impl Slot {
    pub fn of(Claim { rank, mark, .. }: &Claim) -> Self {
        Self { priority: rank.priority, reserved: Reverse(*mark == Mark::Reserved), place: rank.place }
    }
}

pub struct Line {
    pub ask: Arc<Ask>,
    /// With when each was submitted.
    pub tasks: BTreeMap<Slot, (TaskId, Millis)>,
    /// Why they could not start even if nothing else ran. Such a line is in no lane.
    pub obstacle: Option<Cause>,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct LaneKey {
    pub vc: VcId,
    pub preemptible: bool,
    /// `None` for tasks that need no GPU.
    pub gpu_type: Option<String>,
}

impl LaneKey {
    pub fn of(Ask { demand, .. }: &Ask) -> Self {
        let gpu_type = (demand.need.gpus > 0).then(|| demand.gpu_type.clone());
        Self { vc: demand.vc, preemptible: demand.preemptible, gpu_type }
    }
}

/// One owner's lines in a lane, by the first task of each.
pub type Heads = BTreeMap<Slot, usize>;

#[derive(Default)]
pub struct Queue {
    pub lines: Slab<Line>,
    /// Each by owner.
    pub lanes: BTreeMap<LaneKey, BTreeMap<String, Heads>>,
    /// Virtual clusters that have changed since the last round.
    pub stirred: BTreeSet<VcId>,
    by_ask: HashMap<Arc<Ask>, usize>,
    by_vc: BTreeSet<(VcId, usize)>,
    /// Its line, its slot, and why it has been told that it is set aside.
    tasks: HashMap<TaskId, (u32, Slot, Option<Reason>)>,
    /// Lines that are new, or whose virtual cluster's rules are.
    doubted: BTreeSet<usize>,
    /// The line that was last reviewed again, and how many more must be.
    sweep: (usize, usize),
    /// Tasks that may not know of theirs.
    untold: BTreeSet<TaskId>,
}

impl Queue {
    pub fn find(&self, task: TaskId) -> Option<(&Line, Slot)> {
        self.tasks.get(&task).map(|(line, slot, _)| (&self.lines[*line as usize], *slot))
    }

    pub fn insert(&mut self, task: TaskId, claim: Claim) {
        let line = *self.by_ask.entry(claim.ask.clone()).or_insert_with(|| {
            self.doubted.insert(self.lines.vacant_key());
            self.by_vc.insert((claim.ask.demand.vc, self.lines.vacant_key()));
            // A sweep that is under way has further to go if this adds places.
            self.sweep.1 += if self.sweep.1 > 0 && self.lines.len() == self.lines.capacity() {
                self.lines.capacity().max(4)
            } else {
                0
            };
            self.lines.insert(Line { ask: claim.ask.clone(), tasks: BTreeMap::new(), obstacle: None })
        });
        let (slot, told) = (Slot::of(&claim), if let Mark::Aside(reason) = claim.mark { Some(reason) } else { None });
        self.untold.extend((told != reason(&self.lines[line].obstacle)).then_some(task));
        self.tasks.insert(task, (line as u32, slot, told));
        self.edit(line, |line| _ = line.tasks.insert(slot, (task, claim.submitted.as_millisecond())));
    }

    pub fn remove(&mut self, task: TaskId) {
        let Some((line, slot, _)) = self.tasks.remove(&task) else { return };
        self.untold.remove(&task);
        self.edit(line as usize, |line| _ = line.tasks.remove(&slot));
        if self.lines[line as usize].tasks.is_empty() {
            let ask = self.lines.remove(line as usize).ask;
            self.by_vc.remove(&(ask.demand.vc, line as usize));
            self.by_ask.remove(&ask);
        }
    }

    /// Keeps the lanes true.
    fn edit(&mut self, index: usize, change: impl FnOnce(&mut Line)) {
        let head = |line: &Line| line.tasks.keys().next().copied().filter(|_| line.obstacle.is_none());
        let line = &mut self.lines[index];
        let before = head(line);
        self.stirred.insert(line.ask.demand.vc);
        change(line);
        if before == head(line) {
            return;
        }
        let (key, owner) = (LaneKey::of(&line.ask), &line.ask.owner);
        let lane = self.lanes.entry(key.clone()).or_default();
        let heads = lane.entry(owner.clone()).or_default();
        before.iter().for_each(|slot| _ = heads.remove(slot));
        heads.extend(head(line).map(|slot| (slot, index)));
        if heads.is_empty() && lane.remove(owner).is_some() && lane.is_empty() {
            self.lanes.remove(&key);
        }
    }

    pub fn doubt(&mut self, vc: VcId) {
        self.stirred.insert(vc);
        self.doubted.extend(self.by_vc.range((vc, 0)..=(vc, usize::MAX)).map(|(_, line)| line));
    }

    pub fn doubt_all(&mut self) {
        self.sweep.1 = self.lines.capacity();
    }

    pub fn needs_review(&self) -> bool {
        !self.doubted.is_empty() || self.sweep.1 > 0 || !self.untold.is_empty()
    }

    /// Renews the obstacles of up to `most` doubted lines, and of as many in the sweep.
    pub fn review(&mut self, most: usize, mut obstacle: impl FnMut(&Ask) -> Option<Cause>) {
        let mut due = Vec::from_iter(std::iter::from_fn(|| self.doubted.pop_first()).take(most));
        for _ in 0..most.min(self.sweep.1) {
            self.sweep = ((self.sweep.0 + 1) % self.lines.capacity(), self.sweep.1 - 1);
            due.push(self.sweep.0);
        }
        for index in due {
            let Some(line) = self.lines.get(index) else { continue };
            let found = obstacle(&line.ask);
            // New numbers are for those who ask. Telling them would be a write for every task.
            if reason(&found) != reason(&line.obstacle) {
                self.untold.extend(line.tasks.values().map(|(task, _)| *task));
                self.edit(index, |line| line.obstacle = found);
            }
        }
    }

    /// For up to `most` tasks, once no line is doubted.
    pub fn notices(&mut self, most: usize, obstacle: impl Fn(&Ask) -> Option<Cause>) -> Vec<Decision> {
        let due = std::iter::from_fn(|| self.untold.pop_first()).take(if self.doubted.is_empty() { most } else { 0 });
        let notice = |task| {
            let (line, _, told) = self.tasks.get(&task)?;
            let line = Some(&self.lines[*line as usize]).filter(|line| reason(&line.obstacle) != *told)?;
            // With the numbers as they are now.
            let cause = line
                .obstacle
                .as_ref()
                .map(|known| obstacle(&line.ask).filter(|now| now.reason == known.reason).unwrap_or(known.clone()));
            Some(cause.map_or(Decision::Restore(task), |cause| Decision::SetAside(task, cause)))
        };
        due.filter_map(notice).collect()
    }
}

fn reason(obstacle: &Option<Cause>) -> Option<Reason> {
    obstacle.as_ref().map(|cause| cause.reason)
}
