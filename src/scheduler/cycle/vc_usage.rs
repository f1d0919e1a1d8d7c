//! What one virtual cluster holds in a round, against its quota.

use std::{cell::OnceCell, collections::BTreeMap};

use smallvec::SmallVec;

use super::{AdmittedTask, Reservation};
use crate::{
    domain::tenancy::{
        quota::{VcQuota, counts_against},
        vc::VcId,
    },
    scheduler::{Scheduler, SchedulingRequest, VcPolicy, resources::Resources},
};

/// What some tasks hold, by GPU type.
#[derive(Default)]
pub struct UsageByGpuType<'a>(SmallVec<[(&'a str, Resources); 2]>);

impl<'a> UsageByGpuType<'a> {
    pub fn entry_for_type(&mut self, gpu_type: &'a str) -> &mut Resources {
        let known = self.0.iter().position(|(known, _)| std::ptr::eq(*known, gpu_type) || *known == gpu_type);
        self.0.extend(known.is_none().then_some((gpu_type, Resources::default())));
        let index = known.unwrap_or(self.0.len() - 1);
        &mut self.0[index].1
    }

    pub fn clone_with_shorter_lifetime<'b>(&self) -> UsageByGpuType<'b>
    where
        'a: 'b,
    {
        UsageByGpuType(self.0.iter().copied().collect())
    }

    pub fn counted_against_quota(&self, key: &str) -> Resources {
        self.0.iter().map(|(gpu_type, room)| part_counted_against_quota(key, gpu_type, *room)).sum()
    }

    fn total_gpus(&self) -> i64 {
        self.0.iter().map(|(_, room)| room.gpus()).sum()
    }
}

/// As much of `room` as counts against the quota with this key.
pub fn part_counted_against_quota(key: &str, gpu_type: &str, room: Resources) -> Resources {
    if counts_against(key, gpu_type) { room } else { room.without_gpus() }
}

/// A part of a quota that is kept for a waiting task.
pub struct QuotaReservation<'a> {
    pub reservation: Reservation<'a>,
    pub quota_key: &'a str,
    /// What those whom it binds may still take.
    pub backfill_limit: Resources,
}

#[derive(Default)]
pub struct VcUsage<'a> {
    pub vc: VcId,
    policy: Option<&'a VcPolicy>,
    /// These two are of its other tasks, and of its preemptible ones. What is promised counts as held.
    pub allocated: [UsageByGpuType<'a>; 2],
    releasing: [UsageByGpuType<'a>; 2],
    pub admitted_tasks: SmallVec<[usize; 12]>,
    /// The lowest priority that could be evicted now.
    pub lowest_victim_priority: Option<i32>,
    /// By owner: what its tenants add to their recent use.
    pub live_usage_by_owner: OnceCell<BTreeMap<&'a str, f64>>,
    pub quota_reservations: Vec<QuotaReservation<'a>>,
}

impl<'a> VcUsage<'a> {
    pub fn for_all_vcs(scheduler: &'a Scheduler) -> Vec<Self> {
        let known =
            scheduler.vc_policies.iter().map(|rules| Self { vc: rules.vc, policy: Some(rules), ..Self::default() });
        [Self::default()].into_iter().chain(known).collect()
    }

    pub fn name(&self) -> &'a str {
        self.policy.map_or("", |rules| &rules.name)
    }

    /// `None` if none of its tasks may start.
    pub fn active_quota(&self) -> Option<&'a VcQuota> {
        self.policy.filter(|rules| !rules.is_drained).map(|rules| &rules.quota)
    }

    pub fn add_admitted_task(&mut self, index: usize, tenant: &AdmittedTask<'a>, is_evictable: bool) {
        *self.allocated[usize::from(tenant.preemptible)].entry_for_type(tenant.gpu_type) += tenant.resources;
        if tenant.is_releasing_resources() {
            self.count_as_releasing(tenant);
        } else if is_evictable {
            self.lowest_victim_priority =
                self.lowest_victim_priority.into_iter().chain([tenant.queue_key.priority.0]).min();
        }
        self.admitted_tasks.push(index);
    }

    pub fn count_as_releasing(&mut self, tenant: &AdmittedTask<'a>) {
        *self.releasing[usize::from(tenant.preemptible)].entry_for_type(tenant.gpu_type) += tenant.resources;
    }

    pub fn quota_key<'t>(&self, preemptible: bool, gpu_type: &'t str) -> &'t str {
        self.policy.map_or(gpu_type, |rules| rules.quota.quota_key(preemptible, gpu_type))
    }

    /// Its quota, or for a preemptible task its cap.
    pub fn quota_limit(&self, ask: &SchedulingRequest, gpu_type: &str) -> Resources {
        self.policy
            .map_or_else(Resources::default, |rules| rules.quota.limit(ask.demand.is_preemptible, gpu_type).into())
    }

    pub fn remaining_quota(&self, ask: &SchedulingRequest, gpu_type: &str) -> Resources {
        let preemptible = ask.demand.is_preemptible;
        self.quota_limit(ask, gpu_type)
            - self.allocated[usize::from(preemptible)].counted_against_quota(self.quota_key(preemptible, gpu_type))
    }

    /// Only under the cap does a task wait with a promise for what others leave.
    pub fn remaining_quota_soon(&self, ask: &SchedulingRequest, gpu_type: &str) -> Resources {
        let leaving =
            ask.demand.is_preemptible.then(|| self.releasing[1].counted_against_quota(self.quota_key(true, gpu_type)));
        self.remaining_quota(ask, gpu_type) + leaving.unwrap_or_default()
    }

    /// The GPUs that all its tasks hold past its quota; negative below it. With no quota, all are borrowed.
    pub fn borrowed_gpus(&self, gpu_type: &str, with_leaving: bool) -> i64 {
        let key = self.quota_key(false, gpu_type);
        let sum = |tallies: &[UsageByGpuType; 2]| {
            tallies.iter().map(|tally| tally.counted_against_quota(key).gpus()).sum::<i64>()
        };
        let promised = self.policy.map_or(0, |rules| rules.quota.gpus_of_type(gpu_type) as i64);
        sum(&self.allocated) - if with_leaving { 0 } else { sum(&self.releasing) } - promised
    }

    /// The most GPUs of a type that it would take, of its quota, that none of its tasks holds.
    pub fn unused_quota_gpus(&self, wanted: &str) -> i64 {
        let keys = self.policy.iter().flat_map(|rules| rules.quota.gpus.keys());
        keys.filter(|key| counts_against(key, wanted)).map(|key| -self.borrowed_gpus(key, true)).max().unwrap_or(0)
    }

    pub fn has_unused_quota_for(&self, ask: &SchedulingRequest) -> bool {
        (1..=self.unused_quota_gpus(&ask.demand.gpu_type)).contains(&(ask.demand.requested.gpus as i64))
    }

    pub fn has_gpu_quota(&self) -> bool {
        self.policy.is_some_and(|rules| rules.quota.total_gpus() > 0)
    }

    /// Who has the smaller one borrows first: all its GPUs in millionths of its quota, and then their number.
    pub fn fair_share_ratio(&self) -> (i64, i64) {
        let (held, promised) = (
            self.allocated[0].total_gpus() + self.allocated[1].total_gpus(),
            self.policy.map_or(0, |rules| rules.quota.total_gpus()),
        );
        (held.saturating_mul(1_000_000).checked_div(promised as i64).unwrap_or(i64::MAX), held)
    }
}
