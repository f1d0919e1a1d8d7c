//! This module estimates when a waiting task starts, by simulating the tasks that are ahead of it.
//!
//! The simulation places those tasks in order, and then the task itself. Whenever the next task does not fit, the clock
//! jumps to the next time at which a task releases its resources. For example, a job holds a node's 8 GPUs until 12:00,
//! and a job with 8 GPUs and a `max_run_time` of an hour is first in the queue. A second such job, which is next in the
//! queue, starts at 13:00.

use std::{borrow::Cow, cmp::Reverse, collections::BinaryHeap};

use super::WaitExplainer;
use crate::scheduler::{
    Millis, SchedulingRequest,
    cycle::{AdmissionStage, Candidate, CapacityView},
    duration_to_millis,
    placement::NodeAllocation,
    resources::StandardResources,
};

/// A task gets no estimate if more than this many competing tasks of its virtual cluster are ahead of it.
const MAX_SIMULATED_TASKS_AHEAD: usize = 200;
/// Once the simulation has tried more than this many placements in all, it gives up at the next task that does not fit.
const MAX_PLACEMENT_TRIES: usize = 2000;

/// What a simulated task holds, and gives back when it ends.
struct SimulatedAllocation<'a> {
    allocations: Cow<'a, [NodeAllocation]>,
    /// The task's GPU type and resources, if it counts against the same quota as the task that is being explained.
    quota_charge: Option<(&'a str, StandardResources)>,
}

/// Whether two requests could compete for the same resources: both need GPUs or neither does, and their types may
/// match.
fn compete_for_resources(one: &SchedulingRequest, other: &SchedulingRequest) -> bool {
    let (one, other) = (&one.demand, &other.demand);
    let may_share_type = one.gpu_type.is_empty() || other.gpu_type.is_empty() || one.gpu_type == other.gpu_type;
    (one.requested.gpus > 0) == (other.requested.gpus > 0) && may_share_type
}

impl<'a> WaitExplainer<'_, 'a> {
    /// The competing tasks that start before the candidate, in order: the tasks of other virtual clusters that have a
    /// reservation, and then the tasks of the candidate's own virtual cluster. Returns `None` if there are too many to
    /// simulate.
    fn competing_candidates_ahead(&self, candidate: &Candidate) -> Option<Vec<Candidate<'a>>> {
        let cycle = self.0;
        let could_ever_start = |request| {
            let other = Candidate { request, ..*candidate };
            let mut choices = cycle.gpu_choices(&other).into_iter();
            choices.any(|choice| cycle.fits_without_backfill_limits(&other, choice, CapacityView::AfterAllTasksEnd))
        };
        let competing_classes = self.queued_tasks_ahead(candidate).filter_map(|(class, keys_ahead)| {
            let mut keys_ahead = keys_ahead.peekable();
            let competes = keys_ahead.peek().is_some()
                && compete_for_resources(&class.request, candidate.request)
                && could_ever_start(&class.request);
            competes.then_some((class, keys_ahead))
        });
        let mut of_own_vc: Vec<_> = competing_classes
            .flat_map(|(class, keys_ahead)| keys_ahead.map(|key| cycle.candidate_in_class(class, key)))
            .filter(|other| self.allocation_in_this_cycle(other).is_none())
            .take(MAX_SIMULATED_TASKS_AHEAD + 1)
            .collect();
        if of_own_vc.len() > MAX_SIMULATED_TASKS_AHEAD {
            return None;
        }
        of_own_vc.sort_by_key(Candidate::fair_share_key);

        let goes_first = |other: &Candidate| {
            candidate.request.demand.is_preemptible
                || (!other.request.demand.is_preemptible
                    && other.queue_key.submission_order < candidate.queue_key.submission_order)
        };
        let of_other_vcs = cycle.node_reservations.iter().map(|reservation| reservation.candidate).filter(|other| {
            other.vc_index != candidate.vc_index
                && compete_for_resources(other.request, candidate.request)
                && goes_first(other)
        });
        Some(of_other_vcs.chain(of_own_vc).collect())
    }

    /// When the candidate would start, at `not_before` or later. Returns `None` if the start depends on a task without
    /// a `max_run_time`, or if the simulation would be too long.
    pub(super) fn estimate_start_time(&self, candidate: &Candidate, not_before: Millis) -> Option<Millis> {
        let cycle = self.0;
        let vc = &cycle.vc_usage[candidate.vc_index];
        let preemptible = candidate.request.demand.is_preemptible;
        let shares_quota = |vc_index, is_preemptible| vc_index == candidate.vc_index && is_preemptible == preemptible;

        let mut free_by_node = Vec::from_iter(cycle.node_usage.iter().map(|usage| usage.subtract_promised(usage.free)));
        let mut used_quota = vc.allocated[usize::from(preemptible)].clone();
        let mut simulated = Vec::new();
        // Each release is a time and an index into `simulated`, with the earliest on top.
        let mut releases = BinaryHeap::new();
        for task in (0..cycle.vc_usage.len()).flat_map(|vc_index| cycle.admitted_tasks_of(vc_index)) {
            let end = if task.stage == AdmissionStage::AwaitingResources {
                task.latest_end
            } else {
                cycle.release_time(candidate, task)
            };
            releases.extend(end.map(|end| Reverse((end, simulated.len()))));
            let quota_charge =
                shares_quota(task.vc_index, task.preemptible).then_some((&*task.gpu_type, task.resources));
            simulated.push(SimulatedAllocation { allocations: task.allocations[..].into(), quota_charge });
        }

        let mut now = cycle.now;
        let mut tries = 0;
        for next in self.competing_candidates_ahead(candidate)?.iter().chain([candidate]) {
            let shape = &next.request.shape;
            let uses_same_quota = shares_quota(next.vc_index, next.request.demand.is_preemptible);
            if next.task == candidate.task {
                now = now.max(not_before);
            }

            let placement = loop {
                while let Some(&Reverse((end, index))) = releases.peek()
                    && end <= now
                {
                    releases.pop();
                    for (node, resources) in simulated[index].allocations.iter() {
                        free_by_node[*node] += *resources;
                    }
                    if let Some((gpu_type, resources)) = simulated[index].quota_charge {
                        *used_quota.entry_for_type(gpu_type) -= resources;
                    }
                }

                let fits_quota = |gpu_type| {
                    let used = used_quota.counted_against_quota(vc.quota_key(preemptible, gpu_type));
                    (vc.quota_limit(next.request, gpu_type) - used).covers(next.resources())
                };
                let mut choices = cycle
                    .gpu_choices(next)
                    .into_iter()
                    .filter(|choice| !uses_same_quota || fits_quota(choice.gpu_type));
                let found = choices.find_map(|choice| {
                    tries += 1;
                    cycle.node_index.place_gang(shape, choice, &cycle.node_index.all_nodes, |node| free_by_node[node])
                });
                match found {
                    Some(placement) => break placement,
                    None if tries > MAX_PLACEMENT_TRIES => return None,
                    None => {
                        let Reverse((next_release, _)) = releases.peek()?;
                        now = *next_release;
                    }
                }
            };

            let started = SimulatedAllocation {
                allocations: cycle.node_index.allocations(shape, &placement).into_vec().into(),
                quota_charge: uses_same_quota
                    .then_some((placement.gpu_choice.gpu_type, next.request.demand.requested.into())),
            };
            for (node, resources) in started.allocations.iter() {
                free_by_node[*node] -= *resources;
            }
            if let Some((gpu_type, resources)) = started.quota_charge {
                *used_quota.entry_for_type(gpu_type) += resources;
            }
            if let Some(limit) = next.request.max_run_time {
                releases.push(Reverse((now + duration_to_millis(limit), simulated.len())));
            }
            simulated.push(started);
        }
        Some(now)
    }
}
