//! This module counts what one virtual cluster (VC) holds during a scheduling cycle, and compares that with its quota.
//!
//! A VC has two limits. Its tasks within quota count against the quota itself, and its preemptible tasks count against
//! its cap, `preemptible_gpus`. A function that takes a request uses whichever limit applies to that request.
//! `gpu_type_usage.rs` explains quota keys.

use std::collections::BTreeMap;

use super::{AdmittedTask, gpu_type_usage::UsageByGpuType, live_usage::VcLiveUsage, reservation::QuotaReservation};
use crate::{
    domain::{
        base::id::VcId,
        tenancy::quota::{VcQuota, counts_against},
    },
    scheduler::{
        Scheduler, SchedulingRequest, VcPolicy, fair_share::LiveAttemptSums, indexes::AdmittedTaskIndex,
        resources::Resources,
    },
};

/// What one VC holds, as the cycle's decisions so far leave it.
pub struct VcUsage<'a> {
    pub vc: VcId,
    /// The VC's policy. It is `None` only in the entry that stands for all unknown VCs.
    policy: Option<&'a VcPolicy>,
    /// What the VC's tasks hold or are promised: at index 0 its tasks within quota, and at 1 its preemptible tasks.
    pub allocated: [UsageByGpuType; 2],
    /// The part of `allocated` that belongs to tasks which are stopping or about to end.
    releasing: [UsageByGpuType; 2],
    /// What the VC's live tasks held when the cycle began.
    pub live: &'a VcLiveUsage,
    /// The tasks that this cycle has given or promised resources, as indexes into the cycle's `admitted_tasks`.
    pub new_tasks: Vec<AdmittedTaskIndex>,
    /// The lowest priority among the VC's tasks that could be preempted now.
    pub lowest_victim_priority: Option<i32>,
    /// What each owner's `new_tasks` add to that owner's fair-share usage.
    pub new_usage_by_owner: BTreeMap<&'a str, LiveAttemptSums>,
    pub quota_reservations: Vec<QuotaReservation<'a>>,
}

impl<'a> VcUsage<'a> {
    /// The usage of the live tasks, for each VC index. Index 0 stands for every VC that has no policy.
    pub fn for_all_vcs(scheduler: &'a Scheduler) -> Vec<Self> {
        let policies = [None].into_iter().chain(scheduler.vc_policies.iter().map(Some));
        let to_usage = |(policy, live): (Option<&'a VcPolicy>, &'a VcLiveUsage)| Self {
            vc: policy.map(|policy| policy.vc).unwrap_or_default(),
            policy,
            allocated: live.allocated.clone(),
            releasing: live.releasing.clone(),
            live,
            new_tasks: Vec::new(),
            lowest_victim_priority: live.preemptible_tasks.first().map(|(priority, _)| *priority),
            new_usage_by_owner: BTreeMap::new(),
            quota_reservations: Vec::new(),
        };
        policies.zip(&scheduler.live_usage.vcs).map(to_usage).collect()
    }

    /// The VC's live tasks by submission order, and then its `new_tasks`, as indexes into the cycle's `admitted_tasks`.
    pub fn task_indexes(&self) -> impl Iterator<Item = AdmittedTaskIndex> {
        self.live.tasks.values().chain(&self.new_tasks).copied()
    }

    pub fn name(&self) -> &'a str {
        self.policy.map_or("", |policy| &policy.name)
    }

    /// The VC's quota, or `None` if none of its tasks may start because the VC is drained or unknown.
    pub fn active_quota(&self) -> Option<&'a VcQuota> {
        self.policy.filter(|policy| !policy.is_drained).map(|policy| &policy.quota)
    }

    /// Counts a task that this cycle has given or promised resources against the VC's limits. `task_index` is the
    /// task's index in the cycle's `admitted_tasks`.
    pub fn add_new_task(&mut self, task_index: AdmittedTaskIndex, task: &AdmittedTask) {
        *self.allocated[usize::from(task.preemptible)].entry_for_type(&task.gpu_type) += task.resources;
        self.new_tasks.push(task_index);
    }

    /// Records that a task which is already counted in `allocated` is stopping or about to end.
    pub fn count_as_releasing(&mut self, task: &AdmittedTask) {
        *self.releasing[usize::from(task.preemptible)].entry_for_type(&task.gpu_type) += task.resources;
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

    /// The most quota that a request could get in this cycle. A preemptible request is measured against the VC's whole
    /// cap, because it may make room under that cap by preempting others.
    pub fn obtainable_quota(&self, request: &SchedulingRequest, gpu_type: &str) -> Resources {
        if request.demand.is_preemptible {
            self.quota_limit(request, gpu_type)
        } else {
            self.remaining_quota(request, gpu_type)
        }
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
