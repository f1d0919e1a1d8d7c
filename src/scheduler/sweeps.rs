//! A sweep's `max_parallel`: which of the jobs that wait for their sweep may go on to approval and the queue.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::Rank;
use crate::domain::id::TaskId;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Cap {
    pub sweep: TaskId,
    pub most: usize,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Turn {
    Awaited(Rank),
    /// Until the job ends or is paused.
    Taken,
}

#[derive(Default)]
struct Sweep {
    taken: usize,
    waiting: BTreeMap<Rank, TaskId>,
}

#[derive(Default)]
pub struct Sweeps {
    sweeps: HashMap<Cap, Sweep>,
    members: HashMap<TaskId, (Cap, Turn)>,
    changed: HashSet<Cap>,
}

impl Sweeps {
    pub fn set(&mut self, task: TaskId, now: Option<(Cap, Turn)>) {
        if let Some((cap, turn)) = self.members.remove(&task) {
            let sweep = self.sweeps.entry(cap).or_default();
            match turn {
                Turn::Awaited(rank) => drop(sweep.waiting.remove(&rank)),
                Turn::Taken => sweep.taken -= 1,
            }
            self.changed.insert(cap);
        }
        if let Some((cap, turn)) = now {
            let sweep = self.sweeps.entry(cap).or_default();
            match turn {
                Turn::Awaited(rank) => drop(sweep.waiting.insert(rank, task)),
                Turn::Taken => sweep.taken += 1,
            }
            self.members.insert(task, (cap, turn));
            self.changed.insert(cap);
        }
    }

    /// Those whose turn has come. They count as having taken it.
    pub fn due(&mut self) -> Vec<TaskId> {
        let mut due = Vec::new();
        for cap in self.changed.drain() {
            let sweep = self.sweeps.entry(cap).or_default();
            while sweep.taken < cap.most
                && let Some((_, task)) = sweep.waiting.pop_first()
            {
                sweep.taken += 1;
                self.members.insert(task, (cap, Turn::Taken));
                due.push(task);
            }
            if sweep.taken == 0 {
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
        let (mut sweeps, cap) = (Sweeps::default(), Cap { sweep: id(0), most: 2 });
        let waits = |place, priority| Some((cap, Turn::Awaited(Rank { priority: Reverse(priority), place })));
        (1..=5).for_each(|place| sweeps.set(id(place), waits(place, 100)));
        assert_eq!(sweeps.due(), [id(1), id(2)]);
        sweeps.set(id(1), Some((cap, Turn::Taken)));
        sweeps.set(id(5), waits(5, 200));
        assert_eq!(sweeps.due(), []);
        [2, 3].into_iter().for_each(|gone| sweeps.set(id(gone), None));
        assert_eq!(sweeps.due(), [id(5)]);
        [1, 4, 5].into_iter().for_each(|gone| sweeps.set(id(gone), None));
        assert!(sweeps.due().is_empty() && sweeps.sweeps.is_empty() && sweeps.members.is_empty());
    }
}
