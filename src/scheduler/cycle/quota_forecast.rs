//! This module forecasts when a virtual cluster (VC) will have enough free quota for a waiting task.
//!
//! A VC may have tens of thousands of live tasks. A forecast reads them in the order of their ends, and only as far as
//! its question requires.

use foldhash::HashSet;

use super::{
    AdmittedTask, Candidate, SchedulingCycle, forecast::ResourceForecast, gpu_type_usage::part_counted_against_quota,
    reservation::ExpectedStart,
};
use crate::{
    domain::base::amount::ResourceAmount,
    scheduler::{Millis, placement::GpuTypeChoice, resources::Resources},
};

/// More of each resource than any cluster has, but far less than what an unlimited quota has left.
const MORE_THAN_ANY_CLUSTER: ResourceAmount =
    ResourceAmount { gpus: 1 << 61, cpu_millis: 1 << 61, memory_bytes: 1 << 61, replicas: 1 << 61 };

impl SchedulingCycle<'_> {
    /// When the quota that the candidate counts against first has room for the candidate. Returns `None` if it never
    /// has.
    pub(super) fn earliest_quota_start(&self, candidate: &Candidate, choice: GpuTypeChoice) -> Option<ExpectedStart> {
        let need = candidate.resources();
        self.forecast_quota(candidate, choice, |free, _| free.covers(need)).earliest_start(need, self.now)
    }

    /// The quota that later tasks may use without delaying the candidate, which starts at the time `start`. If that is
    /// more than this cycle could give to later tasks, the result may be any amount that is also more.
    pub(super) fn quota_backfill_limit(
        &self,
        candidate: &Candidate,
        choice: GpuTypeChoice,
        start: Millis,
    ) -> Resources {
        let vc = &self.vc_usage[candidate.vc_index];
        let need = candidate.resources();
        let obtainable = vc.obtainable_quota(candidate.request, choice.gpu_type).min(MORE_THAN_ANY_CLUSTER.into());
        let has_read_enough = |free: Resources, next_end| next_end > start || (free - need).covers(obtainable);
        self.forecast_quota(candidate, choice, has_read_enough).free_at(start) - need
    }

    /// Forecasts the quota that the candidate counts against.
    ///
    /// `has_read_enough` gets an amount that is certainly free so far, and the time at which the next task ends. Once
    /// it returns true, the remaining tasks count as if their ends were unknown.
    fn forecast_quota(
        &self,
        candidate: &Candidate,
        choice: GpuTypeChoice,
        has_read_enough: impl Fn(Resources, Millis) -> bool,
    ) -> ResourceForecast {
        let vc = &self.vc_usage[candidate.vc_index];
        let preemptible = candidate.request.demand.is_preemptible;
        let quota_key = vc.quota_key(preemptible, choice.gpu_type);
        let quota_held_by = |task: &AdmittedTask| {
            Resources::from(part_counted_against_quota(quota_key, &task.gpu_type, task.resources))
        };

        // These tasks are not in `tasks_by_end`, or release their quota at another time than it says.
        let mut unindexed_tasks = HashSet::from_iter(self.outranked_tasks_of_own_vc(candidate));
        unindexed_tasks.extend(vc.new_tasks.iter().chain(self.victims.iter().map(|(index, _)| index)));
        let mut releases = Vec::new();
        for task in unindexed_tasks.iter().map(|index| &self.admitted_tasks[*index]) {
            if task.vc_index == candidate.vc_index && task.preemptible == preemptible {
                releases.push((self.release_time(candidate, task), quota_held_by(task)));
            }
        }

        let free_now = vc.remaining_quota(candidate.request, choice.gpu_type);
        let mut certainly_free = free_now;
        for (&(end, _), index) in &vc.live.tasks_by_end[usize::from(preemptible)] {
            if has_read_enough(certainly_free, end) {
                break;
            }
            if !unindexed_tasks.contains(index) {
                let released = quota_held_by(&self.admitted_tasks[*index]);
                certainly_free += released;
                releases.push((Some(end), released));
            }
        }

        let held_by_all_tasks = vc.allocated[usize::from(preemptible)].counted_against_quota(quota_key);
        let held_by_read_tasks: Resources = releases.iter().map(|(_, released)| *released).sum();
        releases.push((None, held_by_all_tasks - held_by_read_tasks));
        ResourceForecast::new(free_now, releases.into_iter())
    }
}
