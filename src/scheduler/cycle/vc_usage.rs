//! This module counts what one virtual cluster (VC) holds during a scheduling cycle, and compares that with its quota.
//!
//! A VC has two limits. Its tasks within quota count against the quota itself, and its preemptible tasks count against
//! its cap, `preemptible_gpus`. A function that takes a request uses whichever limit applies to that request. A quota
//! may have a separate GPU limit for each GPU type, and a quota key names one such limit: it is the type's name, or the
//! key for any type.

use std::{cell::OnceCell, collections::BTreeMap};

use smallvec::SmallVec;

use super::{AdmittedTask, reservation::QuotaReservation};
use crate::{
    domain::{
        base::id::VcId,
        tenancy::quota::{VcQuota, counts_against},
    },
    scheduler::{
        Scheduler, SchedulingRequest, VcPolicy,
        indexes::AdmittedTaskIndex,
        resources::{Resources, StandardResources},
    },
};

/// The resources that some tasks hold, by GPU type.
#[derive(Default)]
pub struct UsageByGpuType<'a>(SmallVec<[(&'a str, StandardResources); 2]>);

impl<'a> UsageByGpuType<'a> {
    /// The resources that are recorded for a GPU type. A new type starts at zero.
    pub fn entry_for_type(&mut self, gpu_type: &'a str) -> &mut StandardResources {
        // Live tasks share one copy of each type's name, so comparing pointers usually finds the entry.
        let existing = self.0.iter().position(|(name, _)| std::ptr::eq(*name, gpu_type) || *name == gpu_type);
        let index = existing.unwrap_or_else(|| {
            self.0.push((gpu_type, StandardResources::default()));
            self.0.len() - 1
        });
        &mut self.0[index].1
    }

    /// A copy with a shorter lifetime, so that the caller can add GPU type names that it has borrowed only briefly.
    pub fn clone_with_shorter_lifetime<'b>(&self) -> UsageByGpuType<'b>
    where
        'a: 'b,
    {
        UsageByGpuType(self.0.iter().copied().collect())
    }

    /// The part of these resources that counts against the quota with this key.
    pub fn counted_against_quota(&self, quota_key: &str) -> Resources {
        let parts = self.0.iter().map(|(gpu_type, used)| part_counted_against_quota(quota_key, gpu_type, *used));
        parts.sum::<StandardResources>().into()
    }

    fn total_gpus(&self) -> i64 {
        self.0.iter().map(|(_, resources)| resources.gpus()).sum()
    }
}

/// The part of `resources` that counts against the quota with this key. GPUs of another type do not count.
pub fn part_counted_against_quota<const EXTENDED: usize>(
    quota_key: &str,
    gpu_type: &str,
    resources: Resources<EXTENDED>,
) -> Resources<EXTENDED> {
    if counts_against(quota_key, gpu_type) { resources } else { resources.without_gpus() }
}

/// What one VC holds, as the cycle's decisions so far leave it.
#[derive(Default)]
pub struct VcUsage<'a> {
    pub vc: VcId,
    /// The VC's policy. It is `None` only in the entry that stands for all unknown VCs.
    policy: Option<&'a VcPolicy>,
    /// What the VC's tasks hold or are promised: at index 0 its tasks within quota, and at 1 its preemptible tasks.
    pub allocated: [UsageByGpuType<'a>; 2],
    /// The part of `allocated` that belongs to tasks which are stopping or about to end.
    releasing: [UsageByGpuType<'a>; 2],
    /// The VC's tasks, as indexes into the cycle's `admitted_tasks`.
    pub admitted_tasks: SmallVec<[AdmittedTaskIndex; 12]>,
    /// The lowest priority among the VC's tasks that could be preempted now.
    pub lowest_victim_priority: Option<i32>,
    /// What each owner's admitted tasks add to that owner's fair-share usage. It is worked out when first needed.
    pub live_usage_by_owner: OnceCell<BTreeMap<&'a str, f64>>,
    pub quota_reservations: Vec<QuotaReservation<'a>>,
}

impl<'a> VcUsage<'a> {
    /// An empty usage for each VC index. Index 0 stands for every VC that has no policy.
    pub fn for_all_vcs(scheduler: &'a Scheduler) -> Vec<Self> {
        let with_policy =
            scheduler.vc_policies.iter().map(|policy| Self { vc: policy.vc, policy: Some(policy), ..Self::default() });
        [Self::default()].into_iter().chain(with_policy).collect()
    }

    pub fn name(&self) -> &'a str {
        self.policy.map_or("", |policy| &policy.name)
    }

    /// The VC's quota, or `None` if none of its tasks may start because the VC is drained or unknown.
    pub fn active_quota(&self) -> Option<&'a VcQuota> {
        self.policy.filter(|policy| !policy.is_drained).map(|policy| &policy.quota)
    }

    /// Counts a task against the VC's limits. `task_index` is the task's index in the cycle's `admitted_tasks`.
    pub fn add_admitted_task(
        &mut self,
        task_index: AdmittedTaskIndex,
        task: &AdmittedTask<'a>,
        is_preemptible_now: bool,
    ) {
        *self.allocated[usize::from(task.preemptible)].entry_for_type(task.gpu_type) += task.resources;
        if task.is_releasing_resources() {
            self.count_as_releasing(task);
        } else if is_preemptible_now {
            let priority = task.queue_key.priority.0;
            self.lowest_victim_priority =
                Some(self.lowest_victim_priority.map_or(priority, |lowest| lowest.min(priority)));
        }
        self.admitted_tasks.push(task_index);
    }

    /// Records that a task which is already counted in `allocated` is stopping or about to end.
    pub fn count_as_releasing(&mut self, task: &AdmittedTask<'a>) {
        *self.releasing[usize::from(task.preemptible)].entry_for_type(task.gpu_type) += task.resources;
    }

    /// The key of the GPU limit that a task counts against: its GPU type, or the key for any type.
    pub fn quota_key<'t>(&self, preemptible: bool, gpu_type: &'t str) -> &'t str {
        self.policy.map_or(gpu_type, |policy| policy.quota.quota_key(preemptible, gpu_type))
    }

    /// The VC's quota or, if the request is preemptible, the VC's cap.
    pub fn quota_limit(&self, request: &SchedulingRequest, gpu_type: &str) -> Resources {
        match self.policy {
            Some(policy) => policy.quota.limit(request.demand.is_preemptible, gpu_type).into(),
            None => Resources::default(),
        }
    }

    /// The part of `quota_limit` that no task holds or is promised.
    pub fn remaining_quota(&self, request: &SchedulingRequest, gpu_type: &str) -> Resources {
        let preemptible = request.demand.is_preemptible;
        self.quota_limit(request, gpu_type)
            - self.allocated[usize::from(preemptible)].counted_against_quota(self.quota_key(preemptible, gpu_type))
    }

    /// Like `remaining_quota`, but for a preemptible request it includes the part of the cap that tasks are about to
    /// release. A task within quota is never promised quota that another task still holds.
    pub fn remaining_quota_soon(&self, request: &SchedulingRequest, gpu_type: &str) -> Resources {
        let remaining = self.remaining_quota(request, gpu_type);
        if request.demand.is_preemptible {
            remaining + self.releasing[1].counted_against_quota(self.quota_key(true, gpu_type))
        } else {
            remaining
        }
    }

    /// The GPUs that all the VC's tasks, preemptible or not, hold past its quota. The result is negative while the VC
    /// is below its quota. A VC with no GPU quota borrows all its GPUs. Tasks that are stopping or about to end count
    /// only with `include_releasing`.
    pub fn borrowed_gpus(&self, gpu_type: &str, include_releasing: bool) -> i64 {
        let quota_key = self.quota_key(false, gpu_type);
        let gpus_in = |usages: &[UsageByGpuType; 2]| {
            usages.iter().map(|usage| usage.counted_against_quota(quota_key).gpus()).sum::<i64>()
        };
        let excluded_gpus = if include_releasing { 0 } else { gpus_in(&self.releasing) };
        let quota_gpus = self.policy.map_or(0, |policy| policy.quota.gpus_of_type(gpu_type) as i64);
        gpus_in(&self.allocated) - excluded_gpus - quota_gpus
    }

    /// How many GPUs of the VC's quota are not held by any of its tasks. If a request for `gpu_type` could count
    /// against the quotas of several types, this is the largest such number.
    pub fn unused_quota_gpus(&self, gpu_type: &str) -> i64 {
        let quota_keys = self.policy.iter().flat_map(|policy| policy.quota.gpus.keys());
        let matching_keys = quota_keys.filter(|key| counts_against(key, gpu_type));
        matching_keys.map(|key| -self.borrowed_gpus(key, true)).max().unwrap_or(0)
    }

    /// Whether the request is for GPUs, and the VC's unused quota covers them.
    pub fn has_unused_quota_for(&self, request: &SchedulingRequest) -> bool {
        let gpus = request.demand.requested.gpus as i64;
        gpus > 0 && gpus <= self.unused_quota_gpus(&request.demand.gpu_type)
    }

    pub fn has_gpu_quota(&self) -> bool {
        self.policy.is_some_and(|policy| policy.quota.total_gpus() > 0)
    }

    /// The key that orders VCs for borrowing: the GPUs that the VC holds in millionths of its quota, and then their
    /// count to break a tie. The VC with the smaller key borrows first, and a VC without a GPU quota comes last.
    pub fn fair_share_ratio(&self) -> (i64, i64) {
        let held_gpus = self.allocated[0].total_gpus() + self.allocated[1].total_gpus();
        let quota_gpus = self.policy.map_or(0, |policy| policy.quota.total_gpus());
        (held_gpus.saturating_mul(1_000_000).checked_div(quota_gpus as i64).unwrap_or(i64::MAX), held_gpus)
    }
}
