//! First come, first served within capacity. Pure: standings, capacity and the time in, decisions out.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use jiff::Timestamp;

use crate::domain::{
    amount::{Amount, Capacity},
    id::TaskId,
};

/// A queued task's claim.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Claim {
    /// The order of submission, which a task keeps through retries and pauses.
    pub place: i64,
    pub need: Amount,
    pub not_before: Option<Timestamp>,
    /// Whether it has been told that it fits no node.
    pub set_aside: bool,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Standing {
    Waits(Claim),
    Holds(Amount),
    Absent,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Decision {
    Admit(TaskId),
    /// It fits no node, so it is set aside and blocks nobody.
    SetAside(TaskId, String),
    /// It was set aside, and now waits its turn again.
    Restore(TaskId),
}

/// A waiting task passes through `delayed`, and is then sorted into `line` or `aside`.
#[derive(Default)]
pub struct Scheduler {
    capacity: Capacity,
    claims: HashMap<TaskId, Claim>,
    line: BTreeMap<i64, TaskId>,
    delayed: BTreeSet<(Timestamp, TaskId)>,
    aside: BTreeMap<i64, TaskId>,
    holders: HashMap<TaskId, Amount>,
    /// Waiting tasks that have not yet been compared with the capacity.
    unchecked: BTreeSet<TaskId>,
}

impl Scheduler {
    pub fn set(&mut self, task: TaskId, standing: Standing) {
        if matches!(standing, Standing::Waits(claim) if self.claims.get(&task) == Some(&claim)) {
            return;
        }
        self.holders.remove(&task);
        self.unchecked.remove(&task);
        if let Some(claim) = self.claims.remove(&task) {
            self.line.remove(&claim.place);
            self.aside.remove(&claim.place);
            self.delayed.remove(&(claim.not_before.unwrap_or_default(), task));
        }
        match standing {
            Standing::Waits(claim) => {
                self.claims.insert(task, claim);
                self.aside.extend(claim.set_aside.then_some((claim.place, task)));
                self.delayed.insert((claim.not_before.unwrap_or_default(), task));
            }
            Standing::Holds(need) => drop(self.holders.insert(task, need)),
            Standing::Absent => {}
        }
    }

    /// When a backoff ends next.
    pub fn next_wake(&self) -> Option<Timestamp> {
        self.delayed.first().map(|(time, _)| *time)
    }

    /// An admitted task holds its resources from now on.
    pub fn decide(&mut self, capacity: &Capacity, now: Timestamp) -> Vec<Decision> {
        if *capacity != self.capacity {
            self.capacity = capacity.clone();
            self.unchecked.extend(self.line.values().chain(self.aside.values()));
        }
        while let Some(&(time, task)) = self.delayed.first().filter(|(time, _)| *time <= now) {
            self.delayed.remove(&(time, task));
            self.unchecked.insert(task);
        }
        let mut decisions: Vec<_> =
            std::mem::take(&mut self.unchecked).into_iter().filter_map(|task| self.sort(task)).collect();

        let mut free = self.holders.values().fold(capacity.total(), |free, held| free.left_after(*held));
        while let Some((_, &task)) = self.line.first_key_value() {
            let need = self.claims[&task].need;
            let Some(rest) = free.checked_sub(need) else { break };
            free = rest;
            self.set(task, Standing::Holds(need));
            decisions.push(Decision::Admit(task));
        }
        decisions
    }

    /// Puts a task in the line or aside. Only a move to or from aside is a decision.
    fn sort(&mut self, task: TaskId) -> Option<Decision> {
        let Claim { place, need, .. } = self.claims[&task];
        match self.capacity.excess(need) {
            Some(excess) => {
                self.line.remove(&place);
                self.aside.insert(place, task).is_none().then_some(Decision::SetAside(task, excess))
            }
            None => {
                self.line.insert(place, task);
                self.aside.remove(&place).map(Decision::Restore)
            }
        }
    }
}

#[cfg(test)]
mod tests;
