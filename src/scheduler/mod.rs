//! Who starts when and where, and who gives way. Pure: standings, nodes, quotas and the time in, decisions out.
//!
//! It keeps only what it is told. All else is derived anew in each `Round`, and a decision counts once it has come back
//! as a standing. So a restart changes nothing.

mod approvals;
mod explain;
mod fleet;
mod queue;
mod recent;
mod review;
mod room;
mod round;
mod standing;
mod sweeps;

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    mem::take,
    sync::Arc,
    time::Duration,
};

pub use approvals::{Account, Approvals, Stake};
pub use explain::{Answer, Depth, Question, Subject};
use jiff::Timestamp;
pub use recent::Span;
use serde::Deserialize;
pub use standing::{Ask, Claim, Mark, Rank, Standing, Tenure};
pub use sweeps::{Cap, Sweeps, Turn};

use self::{
    explain::Explainer,
    fleet::{Berths, Fleet},
    queue::Queue,
    recent::Recent,
    room::Room,
    round::{Looks, Round},
};
use crate::{
    domain::{
        error::{AtField, require},
        id::TaskId,
        lifecycle::Cause,
        node::Capacity,
        quota::Quota,
        vc::{Vc, VcId},
        yaml,
    },
    proto::Assignment,
};

/// Unix milliseconds, or a span of them.
type Millis = i64;

fn millis(duration: Duration) -> Millis {
    duration.as_millis() as Millis
}

fn timestamp(time: Millis) -> Timestamp {
    Timestamp::from_millisecond(time).unwrap_or(Timestamp::MAX)
}

/// The `scheduler` section of the configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// Without it the cluster is one pool of GPUs, and Kubernetes chooses the nodes.
    pub node_fit: bool,
    /// How long a preemptible task runs before it can be evicted.
    #[serde(deserialize_with = "yaml::duration_or_zero")]
    pub min_run_time: Duration,
    /// Until a task is so old, any other may pass it.
    #[serde(deserialize_with = "yaml::duration_or_zero")]
    pub reserve_after: Duration,
    #[serde(deserialize_with = "yaml::duration")]
    pub usage_half_life: Duration,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            node_fit: true,
            min_run_time: Duration::from_secs(30),
            reserve_after: Duration::from_secs(5 * 60),
            usage_half_life: Duration::from_secs(24 * 3600),
        }
    }
}

impl Settings {
    pub fn check(&self) -> crate::domain::Result<()> {
        require(millis(self.usage_half_life) > 0, || "must be more than 0".into()).at("usage_half_life")
    }

    /// Use that ended longer ago counts too little to be read.
    pub fn memory(&self) -> Duration {
        self.usage_half_life * 10
    }
}

#[derive(Debug, Clone, PartialEq)]
pub enum Decision {
    Admit(TaskId, Assignment),
    /// All of it or nothing.
    Evict(Eviction),
    /// What comes free is kept for it, and it stays ahead of the others of its priority.
    Reserve(TaskId),
    /// It cannot start however long it waits, so it blocks nobody.
    SetAside(TaskId, Cause),
    /// It was set aside, or its room is gone. It waits its turn again.
    Restore(TaskId),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Eviction {
    pub heir: TaskId,
    pub assignment: Assignment,
    pub victims: Vec<Victim>,
}

#[derive(Debug, Clone, PartialEq)]
pub struct Victim {
    pub task: TaskId,
    pub attempt: i32,
    pub cause: Cause,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Outcome {
    pub decisions: Vec<Decision>,
    /// When to decide again if nothing changes.
    pub wake: Option<Timestamp>,
}

#[derive(Debug, PartialEq)]
struct Rules {
    vc: VcId,
    name: String,
    quota: Quota,
    drained: bool,
}

/// What every round reads of it is not behind a pointer.
struct Holder {
    task: TaskId,
    tenure: Tenure,
    berths: Berths,
    need: Room,
    preemptible: bool,
    gpu_type: Arc<str>,
    run_time: Option<Millis>,
}

/// Where a task is kept that is not in the queue.
enum Shelf {
    Holders(VcId, i64),
    Heirs(i64),
    Delayed(Timestamp),
}

pub struct Scheduler {
    settings: Settings,
    fleet: Fleet,
    /// By virtual cluster. Team 0 stands for those that are not among them, and team 1 is the first that is.
    rules: Vec<Rules>,
    looks: Looks,

    queue: Queue,
    /// These two are in the order of their places, so that no decision depends on the order of the news.
    holders: BTreeMap<(VcId, i64), Holder>,
    heirs: BTreeMap<i64, (TaskId, Claim)>,
    delayed: BTreeMap<(Timestamp, TaskId), Claim>,
    shelves: HashMap<TaskId, Shelf>,
    /// Those that holders have had.
    gpu_types: HashSet<Arc<str>>,
    recent: Recent,
    now: Timestamp,
}

impl Scheduler {
    pub fn new(settings: Settings) -> Self {
        let (fleet, rules, looks, gpu_types, queue, holders, heirs, delayed, shelves, now) = Default::default();
        let recent = Recent::new(settings.usage_half_life);
        Self { settings, fleet, rules, looks, gpu_types, queue, holders, heirs, delayed, shelves, recent, now }
    }

    pub fn set(&mut self, task: TaskId, standing: Standing) {
        self.stir(&Subject::Known(task));
        match self.shelves.remove(&task) {
            Some(Shelf::Holders(vc, place)) => drop(self.holders.remove(&(vc, place))),
            Some(Shelf::Heirs(place)) => drop(self.heirs.remove(&place)),
            Some(Shelf::Delayed(time)) => drop(self.delayed.remove(&(time, task))),
            None => self.queue.remove(task),
        }
        let shelf = match standing {
            Standing::Absent => return,
            Standing::Holds(tenure) => {
                let (Ask { demand, run_time, .. }, berths) = (&*tenure.ask, self.fleet.berths_of(&tenure));
                let (vc, place, need, preemptible) =
                    (demand.vc, tenure.rank.place, demand.need.into(), demand.preemptible);
                let gpu_type = self
                    .gpu_types
                    .get(&*tenure.assignment.gpu_type)
                    .cloned()
                    .unwrap_or_else(|| tenure.assignment.gpu_type.as_str().into());
                self.gpu_types.insert(gpu_type.clone());
                self.holders.insert(
                    (vc, place),
                    Holder { task, berths, need, preemptible, gpu_type, run_time: run_time.map(millis), tenure },
                );
                Shelf::Holders(vc, place)
            }
            Standing::Waits(claim @ Claim { mark: Mark::Heir(_), rank, .. }) => {
                self.heirs.insert(rank.place, (task, claim));
                Shelf::Heirs(rank.place)
            }
            Standing::Waits(claim @ Claim { not_before: Some(time), .. }) if time > self.now => {
                self.delayed.insert((time, task), claim);
                Shelf::Delayed(time)
            }
            Standing::Waits(claim) => return self.queue.insert(task, claim),
        };
        self.shelves.insert(task, shelf);
        self.stir(&Subject::Known(task));
    }

    /// Makes the next round look at its virtual cluster. The queue tells of its own changes.
    fn stir(&mut self, subject: &Subject) {
        let vc = match subject {
            Subject::Proposed(claim) => Some(claim.ask.demand.vc),
            Subject::Known(task) => match self.shelves.get(task) {
                Some(Shelf::Holders(vc, _)) => Some(*vc),
                Some(Shelf::Heirs(place)) => Some(self.heirs[place].1.ask.demand.vc),
                Some(Shelf::Delayed(_)) => None,
                None => self.queue.find(*task).map(|(line, _)| line.ask.demand.vc),
            },
        };
        self.queue.stirred.extend(vc);
    }

    /// Counts an attempt that has ended towards its owner's recent use.
    pub fn charge(&mut self, span: &Span) {
        self.recent.add(span);
    }

    /// Takes all virtual clusters.
    pub fn set_rules<'v>(&mut self, vcs: impl IntoIterator<Item = &'v Vc>) {
        let rules = |vc: &Vc| Rules {
            vc: vc.id(),
            name: vc.name().to_owned(),
            quota: vc.quota.clone(),
            drained: vc.message().drained,
        };
        let mut rules = Vec::from_iter(vcs.into_iter().map(rules));
        rules.sort_by_key(|rules| rules.vc);
        if rules.len() != self.rules.len() || rules.iter().zip(&self.rules).any(|(new, old)| new.vc != old.vc) {
            self.looks = Looks::new(rules.len() + 1);
        }
        for new in rules.iter().filter(|new| self.rules.get(team_of(&self.rules, new.vc).wrapping_sub(1)) != Some(new))
        {
            self.queue.doubt(new.vc);
        }
        self.rules = rules;
    }

    pub fn decide(&mut self, capacity: &Capacity, now: Timestamp) -> Outcome {
        self.decide_and_explain(capacity, now, &[]).0
    }

    /// The answers are about what the decisions leave. A task that is in no line has none.
    pub fn decide_and_explain(
        &mut self,
        capacity: &Capacity,
        now: Timestamp,
        questions: &[Question],
    ) -> (Outcome, Vec<Vec<Option<Answer>>>) {
        self.now = now;
        self.set_nodes(capacity);
        while let Some(due) = self.delayed.first_entry().filter(|first| first.key().0 <= now) {
            let ((_, task), claim) = due.remove_entry();
            self.shelves.remove(&task);
            self.queue.insert(task, claim);
        }
        let notices = self.review();
        questions.iter().flat_map(|question| &question.subjects).for_each(|subject| self.stir(subject));
        take(&mut self.queue.stirred).into_iter().for_each(|vc| self.looks.forget(team_of(&self.rules, vc)));
        let mut round = Round::play(self);
        let answers = questions.iter().map(|question| Explainer(&round).answer(question)).collect();
        let backoff = self.delayed.keys().next().map(|(time, _)| *time);
        let wake = [self.queue.needs_review().then_some(now), backoff, round.wake().map(timestamp)];
        let (mut decisions, looks) = (take(&mut round.decisions), take(&mut round.looks));
        drop(round);
        self.looks.keep(looks);
        // Whatever else is decided for a task makes a notice needless.
        let decided = HashSet::<_>::from_iter(decisions.iter().map(Decision::task));
        decisions.extend(notices.into_iter().filter(|notice| !decided.contains(&notice.task())));
        (Outcome { decisions, wake: wake.into_iter().flatten().min() }, answers)
    }

    fn set_nodes(&mut self, capacity: &Capacity) {
        let (types, before) = (self.fleet.types(), self.fleet.capacity.clone());
        let has_new_nodes = if self.settings.node_fit {
            self.fleet.update(capacity)
        } else {
            self.fleet.update_pool(capacity, self.rules.iter().map(|rules| &rules.quota))
        };
        if has_new_nodes {
            if !before.nodes().iter().map(|node| &node.name).eq(self.fleet.nodes().iter().map(|node| &node.name)) {
                self.holders.values_mut().for_each(|holder| holder.berths = self.fleet.berths_of(&holder.tenure));
            }
            let has_new_types = types != self.fleet.types();
            if has_new_types {
                self.looks.forget_all();
            }
            if !self.fleet.holds_the_same(has_new_types) {
                self.queue.doubt_all();
            }
        }
    }
}

fn team_of(rules: &[Rules], vc: VcId) -> usize {
    rules.binary_search_by_key(&vc, |rules| rules.vc).map_or(0, |index| index + 1)
}

impl Decision {
    /// The waiting task that it is about.
    pub fn task(&self) -> TaskId {
        match self {
            Self::Admit(task, _) | Self::Reserve(task) | Self::SetAside(task, _) | Self::Restore(task) => *task,
            Self::Evict(eviction) => eviction.heir,
        }
    }
}
