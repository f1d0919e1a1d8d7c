//! This module forecasts when a virtual cluster (VC) will have enough free quota for a waiting task.
//!
//! A VC may have tens of thousands of live tasks. A forecast reads them in the order of their ends, and stops once
//! enough quota is free.

use foldhash::HashSet;

use super::{
    AdmittedTask, Candidate, SchedulingCycle, forecast::ResourceForecast, gpu_type_usage::part_counted_against_quota,
    reservation::ExpectedStart,
};
use crate::{
    domain::base::amount::ResourceAmount,
    scheduler::{Millis, placement::GpuTypeChoice, resources::Resources},
};

/// What an unlimited quota counts as when a forecast decides whether it may stop. The amount is more than any cluster
/// has, but far less than what an unlimited quota has left, so the forecast stops at once.
const UNLIMITED_QUOTA_CEILING: ResourceAmount =
    ResourceAmount { gpus: 1 << 61, cpu_millis: 1 << 61, memory_bytes: 1 << 61, replicas: 1 << 61 };

impl SchedulingCycle<'_> {
    /// Returns the earliest time at which the candidate's quota has room for it, or `None` if there is no such time.
    pub(super) fn earliest_quota_start(&self, candidate: &Candidate, choice: GpuTypeChoice) -> Option<ExpectedStart> {
        let need = candidate.resources();
        self.forecast_quota(candidate, choice, |free, _| free.covers(need)).earliest_start(need, self.now)
    }

    /// The quota that later tasks may use without delaying the candidate, which starts at the time `start`.
    ///
    /// The forecast stops once the limit covers all the quota that this cycle could give out. So a large result may be
    /// below the true limit, which changes no decision.
    pub(super) fn quota_backfill_limit(
        &self,
        candidate: &Candidate,
        choice: GpuTypeChoice,
        start: Millis,
    ) -> Resources {
        let vc = &self.vc_usage[candidate.vc_index];
        let need = candidate.resources();
        let obtainable = vc.obtainable_quota(candidate.request, choice.gpu_type).min(UNLIMITED_QUOTA_CEILING.into());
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

        // `tasks_by_end` lacks this cycle's new tasks, and does not say when a task could be preempted or has been.
        let mut tasks_read_directly = HashSet::from_iter(self.outranked_tasks_of_own_vc(candidate));
        tasks_read_directly.extend(vc.new_tasks.iter().chain(self.victims.iter().map(|(index, _)| index)));
        let mut releases = Vec::new();
        for task in tasks_read_directly.iter().map(|index| &self.admitted_tasks[*index]) {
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
            if !tasks_read_directly.contains(index) {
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
