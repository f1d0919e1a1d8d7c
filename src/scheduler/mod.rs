//! Who starts next. Pure: standings, capacity, quotas and the time in, decisions out.
//!
//! Tasks that ask for the same form a line, by priority and then by age, and nobody overtakes in it. The head of
//! another line passes one that waits only if there is room for both, so no task is starved.

mod approvals;
mod sweeps;

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, HashMap},
};

pub use approvals::{Account, Approvals, Stake};
use jiff::Timestamp;
pub use sweeps::{Cap, Sweeps, Turn};

use crate::{
    domain::{
        amount::{Amount, Capacity},
        directory::Directory,
        id::TaskId,
        lifecycle::Cause,
        quota::{Demand, Held, Quota},
        vc::VcId,
    },
    proto::Reason,
};

/// Smaller goes first. The place is the order of submission, which a task keeps through retries and pauses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub priority: Reverse<i32>,
    pub place: i64,
}

/// A queued task's claim.
#[derive(Debug, Clone, PartialEq)]
pub struct Claim {
    pub rank: Rank,
    pub demand: Demand,
    pub not_before: Option<Timestamp>,
    /// Whether it has been told that it is out of the line.
    pub set_aside: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Standing {
    Waits(Claim),
    Holds(Demand),
    Absent,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Decision {
    /// On this GPU type; `""` leaves the choice to Kubernetes.
    Admit(TaskId, String),
    /// It cannot start however long it waits, so it blocks nobody.
    SetAside(TaskId, Cause),
    /// It was set aside, and now waits its turn again.
    Restore(TaskId),
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Line {
    preemptible: bool,
    vc: VcId,
    /// `None` for tasks that need no GPU.
    gpu_type: Option<String>,
}

impl Line {
    fn of(demand: &Demand) -> Self {
        let gpu_type = (demand.need.gpus > 0).then(|| demand.gpu_type.clone());
        Self { preemptible: demand.preemptible, vc: demand.vc, gpu_type }
    }
}

#[derive(PartialEq)]
struct Rules {
    quota: Quota,
    drained: bool,
}

/// What the live tasks hold.
#[derive(Default)]
struct Load {
    cluster: Held,
    /// Without preemptible tasks.
    vcs: HashMap<VcId, Held>,
}

impl Load {
    fn add(&mut self, demand: &Demand) {
        self.cluster.add(demand);
        if !demand.preemptible {
            self.vcs.entry(demand.vc).or_default().add(demand);
        }
    }
}

/// A waiting task passes through `delayed`, and is then sorted into `lines` or `aside`.
#[derive(Default)]
pub struct Scheduler {
    capacity: Capacity,
    /// As of `revision` of the directory.
    rules: HashMap<VcId, Rules>,
    revision: i64,
    claims: HashMap<TaskId, Claim>,
    lines: BTreeMap<Line, BTreeMap<Rank, TaskId>>,
    delayed: BTreeSet<(Timestamp, TaskId)>,
    aside: HashMap<TaskId, Cause>,
    holders: HashMap<TaskId, Demand>,
    /// Waiting tasks that have not yet been compared with the capacity and the rules.
    unchecked: BTreeSet<TaskId>,
}

impl Scheduler {
    pub fn set(&mut self, task: TaskId, standing: Standing) {
        if matches!(&standing, Standing::Waits(claim) if self.claims.get(&task) == Some(claim)) {
            return;
        }
        self.holders.remove(&task);
        self.unchecked.remove(&task);
        self.aside.remove(&task);
        if let Some(claim) = self.claims.remove(&task) {
            leave(&mut self.lines, &claim);
            self.delayed.remove(&(claim.not_before.unwrap_or_default(), task));
        }
        match standing {
            Standing::Waits(claim) => {
                self.delayed.insert((claim.not_before.unwrap_or_default(), task));
                self.claims.insert(task, claim);
            }
            Standing::Holds(demand) => drop(self.holders.insert(task, demand)),
            Standing::Absent => {}
        }
    }

    /// When a backoff ends next.
    pub fn next_wake(&self) -> Option<Timestamp> {
        self.delayed.first().map(|(time, _)| *time)
    }

    /// An admitted task holds its resources from now on.
    pub fn decide(&mut self, capacity: &Capacity, directory: &Directory, now: Timestamp) -> Vec<Decision> {
        if self.take_rules(directory) | (*capacity != self.capacity) {
            self.capacity = capacity.clone();
            self.unchecked.extend(self.lines.values().flat_map(BTreeMap::values).chain(self.aside.keys()));
        }
        while let Some(&(time, task)) = self.delayed.first().filter(|(time, _)| *time <= now) {
            self.delayed.remove(&(time, task));
            self.unchecked.insert(task);
        }
        let mut decisions: Vec<_> =
            std::mem::take(&mut self.unchecked).into_iter().filter_map(|task| self.sort(task)).collect();

        let mut load = Load::default();
        self.holders.values().for_each(|demand| load.add(demand));
        while let Some((task, demand)) = self.next(&load) {
            load.add(&demand);
            decisions.push(Decision::Admit(task, demand.gpu_type.clone()));
            self.set(task, Standing::Holds(demand));
        }
        decisions
    }

    /// Returns whether they have changed.
    fn take_rules(&mut self, directory: &Directory) -> bool {
        if std::mem::replace(&mut self.revision, directory.revision()) == directory.revision() {
            return false;
        }
        let rules =
            directory.all_vcs().map(|vc| (vc.id(), Rules { quota: vc.quota.clone(), drained: vc.message().drained }));
        std::mem::replace(&mut self.rules, rules.collect()) != self.rules
    }

    /// The task whose turn it is, with the GPU type that it gets. Priorities count only within a virtual cluster;
    /// between them the older task goes first, and preemptible ones go last.
    fn next(&self, load: &Load) -> Option<(TaskId, Demand)> {
        let mut teams = BTreeMap::<_, Vec<_>>::new();
        for (line, tasks) in &self.lines {
            teams.entry((line.preemptible, line.vc)).or_default().extend(tasks.first_key_value());
        }
        let mut turns = Vec::new();
        for ((preemptible, vc), mut heads) in teams {
            heads.sort();
            let (mut held, mut place) = (load.vcs.get(&vc).cloned().unwrap_or_default(), 0);
            for (rank, task) in heads {
                let demand = &self.claims[task].demand;
                let options: Vec<_> = self.options(demand, &held).collect();
                held.add(demand);
                if !options.is_empty() {
                    // No earlier than a better one of its own virtual cluster.
                    place = rank.place.max(place);
                    turns.push(((preemptible, place, *rank), *task, options));
                }
            }
        }
        turns.sort();
        let mut held = load.cluster.clone();
        for (_, task, options) in turns {
            let on = |gpu_type: &str| Demand { gpu_type: gpu_type.to_owned(), ..self.claims[&task].demand.clone() };
            let free = |gpu_type| self.capacity.gpus_of_type(gpu_type).saturating_sub(held.of_type(gpu_type));
            let mut demands = options.iter().map(|gpu_type| (free(gpu_type), on(gpu_type)));
            match demands.find(|(free, demand)| demand.gpu_type.is_empty() || demand.need.gpus <= *free) {
                Some((_, demand)) => {
                    return self
                        .capacity
                        .total()
                        .left_after(held.total)
                        .checked_sub(demand.need)
                        .map(|_| (task, demand));
                }
                None => {
                    // It can keep from others only those of its type that are free.
                    let waiting = on(options[0]);
                    let need = Amount { gpus: free(options[0]), ..waiting.need };
                    held.add(&Demand { need, ..waiting });
                }
            }
        }
        None
    }

    /// The GPU types that fit the quota beside `held`, and that some node could give.
    fn options<'a: 'b, 'b>(&'a self, demand: &'a Demand, held: &'b Held) -> impl Iterator<Item = &'a str> + 'b {
        self.rules.get(&demand.vc).into_iter().flat_map(move |Rules { quota, .. }| {
            let fits = move |gpu_type: &&str| {
                quota.has_room(held, demand, gpu_type) && self.capacity.excess(demand, gpu_type).is_none()
            };
            quota.choices(demand).into_iter().filter(fits)
        })
    }

    /// Why the task could not start even if nothing else ran.
    fn obstacle(&self, demand: &Demand) -> Option<Cause> {
        let Rules { quota, drained } = self.rules.get(&demand.vc)?;
        let nothing = Held::default();
        if *drained {
            return Some(Cause::new(
                Reason::Drained,
                "Its virtual cluster is drained. It starts when an admin ends that.",
            ));
        } else if self.options(demand, &nothing).next().is_some() {
            return None;
        }
        let within_quota =
            quota.choices(demand).into_iter().find(|gpu_type| quota.has_room(&nothing, demand, gpu_type));
        let excess =
            within_quota.map_or_else(|| quota.excess(demand), |gpu_type| self.capacity.excess(demand, gpu_type))?;
        let message =
            format!("It cannot start: {excess}. It waits until that changes; or kill it and change its spec.");
        Some(Cause::new(Reason::ExceedsCapacity, message))
    }

    /// Puts a task in its line or aside. Only news for its owner is a decision.
    fn sort(&mut self, task: TaskId) -> Option<Decision> {
        let obstacle = self.obstacle(&self.claims.get(&task)?.demand);
        let claim = self.claims.get_mut(&task)?;
        let was_aside = std::mem::replace(&mut claim.set_aside, obstacle.is_some());
        match obstacle {
            Some(cause) => {
                leave(&mut self.lines, claim);
                (self.aside.insert(task, cause.clone()).as_ref() != Some(&cause))
                    .then_some(Decision::SetAside(task, cause))
            }
            None => {
                self.aside.remove(&task);
                self.lines.entry(Line::of(&claim.demand)).or_default().insert(claim.rank, task);
                was_aside.then_some(Decision::Restore(task))
            }
        }
    }
}

fn leave(lines: &mut BTreeMap<Line, BTreeMap<Rank, TaskId>>, claim: &Claim) {
    let line = Line::of(&claim.demand);
    if lines.get_mut(&line).is_some_and(|tasks| tasks.remove(&claim.rank).is_some() && tasks.is_empty()) {
        lines.remove(&line);
    }
}

#[cfg(test)]
mod tests;
