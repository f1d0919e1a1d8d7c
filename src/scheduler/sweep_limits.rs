//! A sweep's `max_parallel`: which of the jobs that wait for their sweep may go on to approval and the queue.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::QueueRank;
use crate::domain::base::id::TaskId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SweepLimit {
    pub sweep: TaskId,
    pub max_parallel: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SweepSlot {
    Awaited(QueueRank),
    /// Until the job ends or is paused.
    Taken,
}

#[derive(Default)]
struct SweepOccupancy {
    taken_slots: usize,
    waiting: BTreeMap<QueueRank, TaskId>,
}

#[derive(Default)]
pub struct SweepLimiter {
    sweeps: HashMap<SweepLimit, SweepOccupancy>,
    members: HashMap<TaskId, (SweepLimit, SweepSlot)>,
    changed_sweeps: HashSet<SweepLimit>,
}

impl SweepLimiter {
    pub fn set_job_slot(&mut self, task: TaskId, now: Option<(SweepLimit, SweepSlot)>) {
        if let Some((cap, turn)) = self.members.remove(&task) {
            let sweep = self.sweeps.entry(cap).or_default();
            match turn {
                SweepSlot::Awaited(rank) => drop(sweep.waiting.remove(&rank)),
                SweepSlot::Taken => sweep.taken_slots -= 1,
            }
            self.changed_sweeps.insert(cap);
        }
        if let Some((cap, turn)) = now {
            let sweep = self.sweeps.entry(cap).or_default();
            match turn {
                SweepSlot::Awaited(rank) => drop(sweep.waiting.insert(rank, task)),
                SweepSlot::Taken => sweep.taken_slots += 1,
            }
            self.members.insert(task, (cap, turn));
            self.changed_sweeps.insert(cap);
        }
    }

    /// Those whose turn has come. They count as having taken it.
    pub fn grant_free_slots(&mut self) -> Vec<TaskId> {
        let mut due = Vec::new();
        for cap in self.changed_sweeps.drain() {
            let sweep = self.sweeps.entry(cap).or_default();
            while sweep.taken_slots < cap.max_parallel
                && let Some((_, task)) = sweep.waiting.pop_first()
            {
                sweep.taken_slots += 1;
                self.members.insert(task, (cap, SweepSlot::Taken));
                due.push(task);
            }
            if sweep.taken_slots == 0 {
                self.sweeps.remove(&cap);
            }
        }
        due
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;

    use super::*;

    #[test]
    fn a_turn_that_ends_goes_to_the_best_that_waits_and_nothing_is_kept_after_the_last() {
        let id = |number: i64| TaskId(uuid::Uuid::from_u128(number as u128));
        let (mut sweeps, cap) = (SweepLimiter::default(), SweepLimit { sweep: id(0), max_parallel: 2 });
        let waits = |place, priority| {
            Some((cap, SweepSlot::Awaited(QueueRank { priority: Reverse(priority), submission_order: place })))
        };
        (1..=5).for_each(|place| sweeps.set_job_slot(id(place), waits(place, 100)));
        assert_eq!(sweeps.grant_free_slots(), [id(1), id(2)]);
        sweeps.set_job_slot(id(1), Some((cap, SweepSlot::Taken)));
        sweeps.set_job_slot(id(5), waits(5, 200));
        assert_eq!(sweeps.grant_free_slots(), []);
        [2, 3].into_iter().for_each(|gone| sweeps.set_job_slot(id(gone), None));
        assert_eq!(sweeps.grant_free_slots(), [id(5)]);
        [1, 4, 5].into_iter().for_each(|gone| sweeps.set_job_slot(id(gone), None));
        assert!(sweeps.grant_free_slots().is_empty() && sweeps.sweeps.is_empty() && sweeps.members.is_empty());
    }
}
