//! The sweep limiter enforces each sweep's `max_parallel`.
//!
//! A sweep is a set of jobs that were submitted together. It has `max_parallel` slots, and each of its jobs goes on to
//! approval and the queue only once the job has taken a slot.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::QueueRank;
use crate::domain::base::id::TaskId;

/// A sweep, and how many of its jobs may have a slot at once.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct SweepLimit {
    pub sweep: TaskId,
    pub max_parallel: usize,
}

/// Whether a job waits for a slot of its sweep, or has a slot.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SweepSlot {
    /// The job waits for a slot. The job with the smallest rank gets the next one.
    Awaited(QueueRank),
    /// The job keeps its slot until it ends or is paused.
    Taken,
}

/// How many slots of one sweep are taken, and which jobs wait for a slot.
#[derive(Default)]
struct SweepOccupancy {
    taken_slots: usize,
    waiting: BTreeMap<QueueRank, TaskId>,
}

/// Tracks the taken slots and the waiting jobs of each sweep that has a `max_parallel`.
#[derive(Default)]
pub struct SweepLimiter {
    sweeps: HashMap<SweepLimit, SweepOccupancy>,
    members: HashMap<TaskId, (SweepLimit, SweepSlot)>,
    changed_sweeps: HashSet<SweepLimit>,
}

impl SweepLimiter {
    /// Replaces what is known about a job's slot. `None` forgets the job.
    pub fn set_job_slot(&mut self, task: TaskId, membership: Option<(SweepLimit, SweepSlot)>) {
        if let Some((limit, slot)) = self.members.remove(&task) {
            let sweep = self.sweeps.entry(limit).or_default();
            match slot {
                SweepSlot::Awaited(rank) => drop(sweep.waiting.remove(&rank)),
                SweepSlot::Taken => sweep.taken_slots -= 1,
            }
            self.changed_sweeps.insert(limit);
        }

        if let Some((limit, slot)) = membership {
            let sweep = self.sweeps.entry(limit).or_default();
            match slot {
                SweepSlot::Awaited(rank) => drop(sweep.waiting.insert(rank, task)),
                SweepSlot::Taken => sweep.taken_slots += 1,
            }
            self.members.insert(task, (limit, slot));
            self.changed_sweeps.insert(limit);
        }
    }

    /// Gives each free slot to the best-ranked waiting job, and returns those jobs. Their slots count as taken at once.
    pub fn grant_free_slots(&mut self) -> Vec<TaskId> {
        let mut granted = Vec::new();
        for limit in self.changed_sweeps.drain() {
            let sweep = self.sweeps.entry(limit).or_default();
            while sweep.taken_slots < limit.max_parallel
                && let Some((_, task)) = sweep.waiting.pop_first()
            {
                sweep.taken_slots += 1;
                self.members.insert(task, (limit, SweepSlot::Taken));
                granted.push(task);
            }
            if sweep.taken_slots == 0 {
                self.sweeps.remove(&limit);
            }
        }
        granted
    }
}

#[cfg(test)]
mod tests {
    use std::cmp::Reverse;

    use super::*;

    #[test]
    fn a_freed_slot_goes_to_the_best_ranked_waiting_job_and_a_finished_sweep_is_forgotten() {
        let id = |number: i64| TaskId(uuid::Uuid::from_u128(number as u128));
        let mut limiter = SweepLimiter::default();
        let limit = SweepLimit { sweep: id(0), max_parallel: 2 };
        let waiting = |submission_order, priority| {
            Some((limit, SweepSlot::Awaited(QueueRank { priority: Reverse(priority), submission_order })))
        };
        (1..=5).for_each(|job| limiter.set_job_slot(id(job), waiting(job, 100)));
        assert_eq!(limiter.grant_free_slots(), [id(1), id(2)]);

        limiter.set_job_slot(id(1), Some((limit, SweepSlot::Taken)));
        limiter.set_job_slot(id(5), waiting(5, 200));
        assert_eq!(limiter.grant_free_slots(), []);

        [2, 3].into_iter().for_each(|ended| limiter.set_job_slot(id(ended), None));
        assert_eq!(limiter.grant_free_slots(), [id(5)]);

        [1, 4, 5].into_iter().for_each(|ended| limiter.set_job_slot(id(ended), None));
        assert!(limiter.grant_free_slots().is_empty() && limiter.sweeps.is_empty() && limiter.members.is_empty());
    }
}
