//! What one virtual cluster holds in a round, against its quota.

use std::{cell::OnceCell, collections::BTreeMap};

use smallvec::SmallVec;

use super::{Hold, Tenant};
use crate::{
    domain::{
        quota::{Quota, counts_against},
        vc::VcId,
    },
    scheduler::{Ask, Rules, Scheduler, room::Room},
};

/// What some tasks hold, by GPU type.
#[derive(Default)]
pub struct Tally<'a>(SmallVec<[(&'a str, Room); 2]>);

impl<'a> Tally<'a> {
    pub fn of_type(&mut self, gpu_type: &'a str) -> &mut Room {
        let known = self.0.iter().position(|(known, _)| std::ptr::eq(*known, gpu_type) || *known == gpu_type);
        self.0.extend(known.is_none().then_some((gpu_type, Room::default())));
        let index = known.unwrap_or(self.0.len() - 1);
        &mut self.0[index].1
    }

    pub fn copy<'b>(&self) -> Tally<'b>
    where
        'a: 'b,
    {
        Tally(self.0.iter().copied().collect())
    }

    pub fn against(&self, key: &str) -> Room {
        self.0.iter().map(|(gpu_type, room)| part_against(key, gpu_type, *room)).sum()
    }

    fn gpus(&self) -> i64 {
        self.0.iter().map(|(_, room)| room.gpus()).sum()
    }
}

/// As much of `room` as counts against the quota with this key.
pub fn part_against(key: &str, gpu_type: &str, room: Room) -> Room {
    if counts_against(key, gpu_type) { room } else { room.without_gpus() }
}

/// A part of a quota that is kept for a waiting task.
pub struct QuotaHold<'a> {
    pub hold: Hold<'a>,
    pub key: &'a str,
    /// What those whom it binds may still take.
    pub spare: Room,
}

#[derive(Default)]
pub struct Team<'a> {
    pub vc: VcId,
    rules: Option<&'a Rules>,
    /// These two are of its other tasks, and of its preemptible ones. What is promised counts as held.
    pub held: [Tally<'a>; 2],
    leaving: [Tally<'a>; 2],
    pub tenants: SmallVec<[usize; 12]>,
    /// The lowest priority that could be evicted now.
    pub lowest: Option<i32>,
    /// By owner: what its tenants add to their recent use.
    pub uses: OnceCell<BTreeMap<&'a str, f64>>,
    pub holds: Vec<QuotaHold<'a>>,
}

impl<'a> Team<'a> {
    pub fn all(scheduler: &'a Scheduler) -> Vec<Self> {
        let known = scheduler.rules.iter().map(|rules| Self { vc: rules.vc, rules: Some(rules), ..Self::default() });
        [Self::default()].into_iter().chain(known).collect()
    }

    pub fn name(&self) -> &'a str {
        self.rules.map_or("", |rules| &rules.name)
    }

    /// `None` if none of its tasks may start.
    pub fn quota(&self) -> Option<&'a Quota> {
        self.rules.filter(|rules| !rules.drained).map(|rules| &rules.quota)
    }

    pub fn add(&mut self, index: usize, tenant: &Tenant<'a>, is_evictable: bool) {
        *self.held[usize::from(tenant.preemptible)].of_type(tenant.gpu_type) += tenant.need;
        if tenant.is_leaving() {
            self.let_go(tenant);
        } else if is_evictable {
            self.lowest = self.lowest.into_iter().chain([tenant.slot.priority.0]).min();
        }
        self.tenants.push(index);
    }

    pub fn let_go(&mut self, tenant: &Tenant<'a>) {
        *self.leaving[usize::from(tenant.preemptible)].of_type(tenant.gpu_type) += tenant.need;
    }

    pub fn key<'t>(&self, preemptible: bool, gpu_type: &'t str) -> &'t str {
        self.rules.map_or(gpu_type, |rules| rules.quota.key(preemptible, gpu_type))
    }

    /// Its quota, or for a preemptible task its cap.
    pub fn limit(&self, ask: &Ask, gpu_type: &str) -> Room {
        self.rules.map_or_else(Room::default, |rules| rules.quota.limit(ask.demand.preemptible, gpu_type).into())
    }

    pub fn left(&self, ask: &Ask, gpu_type: &str) -> Room {
        let preemptible = ask.demand.preemptible;
        self.limit(ask, gpu_type) - self.held[usize::from(preemptible)].against(self.key(preemptible, gpu_type))
    }

    /// Only under the cap does a task wait with a promise for what others leave.
    pub fn left_soon(&self, ask: &Ask, gpu_type: &str) -> Room {
        let leaving = ask.demand.preemptible.then(|| self.leaving[1].against(self.key(true, gpu_type)));
        self.left(ask, gpu_type) + leaving.unwrap_or_default()
    }

    /// The GPUs that all its tasks hold past its quota; negative below it. With no quota, all are borrowed.
    pub fn borrowed(&self, gpu_type: &str, with_leaving: bool) -> i64 {
        let key = self.key(false, gpu_type);
        let sum = |tallies: &[Tally; 2]| tallies.iter().map(|tally| tally.against(key).gpus()).sum::<i64>();
        let promised = self.rules.map_or(0, |rules| rules.quota.promised_of(gpu_type) as i64);
        sum(&self.held) - if with_leaving { 0 } else { sum(&self.leaving) } - promised
    }

    /// The most GPUs of a type that it would take, of its quota, that none of its tasks holds.
    pub fn unused(&self, wanted: &str) -> i64 {
        let keys = self.rules.iter().flat_map(|rules| rules.quota.gpus.keys());
        keys.filter(|key| counts_against(key, wanted)).map(|key| -self.borrowed(key, true)).max().unwrap_or(0)
    }

    pub fn has_quota_for(&self, ask: &Ask) -> bool {
        (1..=self.unused(&ask.demand.gpu_type)).contains(&(ask.demand.need.gpus as i64))
    }

    pub fn is_promised_gpus(&self) -> bool {
        self.rules.is_some_and(|rules| rules.quota.promised() > 0)
    }

    /// Who has the smaller one borrows first: all its GPUs in millionths of its quota, and then their number.
    pub fn share(&self) -> (i64, i64) {
        let (held, promised) =
            (self.held[0].gpus() + self.held[1].gpus(), self.rules.map_or(0, |rules| rules.quota.promised()));
        (held.saturating_mul(1_000_000).checked_div(promised as i64).unwrap_or(i64::MAX), held)
    }
}
