//! A forecast says when a node, or a virtual cluster's quota, will have enough free resources for a waiting task.
//!
//! A forecast assumes that each task runs until its `max_run_time` and then stops at once, unless the waiting task may
//! preempt that task earlier. Reservations take their expected start and their backfill limits from forecasts.
//!
//! This module forecasts nodes, and `quota_forecast.rs` forecasts quotas.

use smallvec::SmallVec;

use super::{
    AdmissionStage, AdmittedTask, Candidate, SchedulingCycle, candidate::may_preempt_by_priority,
    reservation::ExpectedStart,
};
use crate::scheduler::{
    Millis,
    indexes::{AdmittedTaskIndex, NodePosition},
    resources::Resources,
};

/// The resources of one node or one quota that are free now, and the times at which more come free.
pub struct ResourceForecast {
    pub free_now: Resources,
    /// The resources that come free at a known time, earliest first.
    timed_releases: SmallVec<[(Millis, Resources); 8]>,
    /// The resources of tasks that may run for ever.
    pub open_ended_releases: Resources,
}

impl ResourceForecast {
    pub fn new(free_now: Resources, releases: impl Iterator<Item = (Option<Millis>, Resources)>) -> Self {
        let mut forecast =
            Self { free_now, timed_releases: SmallVec::new(), open_ended_releases: Resources::default() };
        for (time, resources) in releases {
            match time {
                Some(time) => forecast.timed_releases.push((time, resources)),
                None => forecast.open_ended_releases += resources,
            }
        }
        forecast.timed_releases.sort_by_key(|(time, _)| *time);
        forecast
    }

    /// When `need` is first free. Returns `None` if all releases together would not be enough.
    pub fn earliest_start(&self, need: Resources, now: Millis) -> Option<ExpectedStart> {
        let starting_with = |mut free: Resources, is_open_ended| {
            let mut time = now;
            let mut releases = self.timed_releases.iter();
            while !free.covers(need) {
                let (release_time, resources) = releases.next()?;
                time = *release_time;
                free += *resources;
            }
            Some(ExpectedStart { is_open_ended, time })
        };
        starting_with(self.free_now, false).or_else(|| starting_with(self.free_now + self.open_ended_releases, true))
    }

    /// The first known time at which `gpus` GPUs are free. It is `Millis::MIN` if they are free now.
    pub fn time_with_free_gpus(&self, gpus: i64) -> Option<Millis> {
        let releases = self.timed_releases.iter().map(|(time, resources)| (*time, resources.gpus()));
        let mut free_gpus = 0i64;
        [(Millis::MIN, self.free_now.gpus())].into_iter().chain(releases).find_map(|(time, released_gpus)| {
            free_gpus = free_gpus.saturating_add(released_gpus);
            (free_gpus >= gpus).then_some(time)
        })
    }

    /// What is certainly free at `time`.
    pub fn free_at(&self, time: Millis) -> Resources {
        let released = self.timed_releases.iter().take_while(|(release_time, _)| *release_time <= time);
        self.free_now + released.map(|(_, resources)| *resources).sum()
    }
}

impl SchedulingCycle<'_> {
    /// When the candidate can have an admitted task's resources, because that task has ended or may be preempted by the
    /// candidate. Returns `None` if no such time is known.
    pub fn release_time(&self, candidate: &Candidate, task: &AdmittedTask) -> Option<Millis> {
        let may_preempt = task.preemptible
            && !task.is_releasing_resources()
            && task.stage != AdmissionStage::AwaitingResources
            && may_preempt_by_priority(candidate, task.vc_index, task.queue_key.priority.0);
        if !may_preempt {
            return task.latest_end;
        }
        let preemptible_at = task.preemptible_at.max(self.now);
        Some(task.latest_end.map_or(preemptible_at, |end| end.min(preemptible_at)))
    }

    /// The tasks that a preemptible candidate may preempt by their priority, now or once they are old enough. They are
    /// all in the candidate's own virtual cluster. The result is empty for a candidate within quota.
    pub(super) fn outranked_tasks_of_own_vc(&self, candidate: &Candidate) -> impl Iterator<Item = AdmittedTaskIndex> {
        let vc = &self.vc_usage[candidate.vc_index];
        let priority = candidate.queue_key.priority.0;
        let preemptible_now = vc.live.preemptible_tasks.range(..(priority, 0)).map(|(_, index)| *index);
        let young_tasks = vc.live.young_tasks.iter().map(|(_, index)| index).chain(&vc.new_tasks).copied();
        let is_outranked = move |index: &AdmittedTaskIndex| {
            let task = &self.admitted_tasks[*index];
            task.preemptible && task.queue_key.priority.0 < priority
        };
        let outranked_tasks = preemptible_now.chain(young_tasks.filter(is_outranked));
        candidate.request.demand.is_preemptible.then_some(outranked_tasks).into_iter().flatten()
    }

    /// Forecasts the part of a node that is neither promised to another task nor reserved for one.
    pub(super) fn forecast_node(&self, candidate: &Candidate, node: NodePosition) -> ResourceForecast {
        let usage = &self.node_usage[node];
        let releases = self
            .allocations_on_node(node)
            .map(|(index, resources)| (self.release_time(candidate, &self.admitted_tasks[index]), *resources));
        ResourceForecast::new(usage.subtract_reserved(usage.subtract_promised(usage.free)), releases)
    }

    /// Whether `need` is certainly free on a node at `time`. This is cheaper than building a forecast.
    ///
    /// `can_preempt_nothing` says that the candidate is known to have no right to preempt any task on the node.
    pub(super) fn node_fits_by_time(
        &self,
        candidate: &Candidate,
        node: NodePosition,
        need: Resources,
        time: Millis,
        can_preempt_nothing: bool,
    ) -> bool {
        let usage = &self.node_usage[node];
        // Large tasks need whole nodes, and a lower bound can rule a node out for them without reading its tasks.
        let all_gpus_free_at = if can_preempt_nothing {
            usage.all_gpus_free_without_preemption_at
        } else {
            usage.all_gpus_free_with_preemption_at
        };
        let needs_all_gpus = || need.gpus() >= self.node_index.schedulable[node].gpus().max(1);
        if all_gpus_free_at > time && needs_all_gpus() {
            return false;
        }

        let mut free = usage.subtract_reserved(usage.subtract_promised(usage.free));
        for (index, resources) in self.allocations_on_node(node) {
            if self.release_time(candidate, &self.admitted_tasks[index]).is_some_and(|release| release <= time) {
                free += *resources;
            }
        }
        free.covers(need)
    }
}
