//! When a task would start: it and those ahead of it are placed in order, while run-time limits free the room.

use std::{borrow::Cow, cmp::Reverse, collections::BinaryHeap};

use super::WaitExplainer;
use crate::scheduler::{
    Millis, SchedulingRequest,
    cycle::{AdmissionStage, Candidate, CapacityView},
    duration_to_millis,
    placement::NodeAllocation,
    resources::Resources,
};

const MAX_SIMULATED_TASKS_AHEAD: usize = 200;
/// Ends after which the nodes are tried again.
const MAX_PLACEMENT_TRIES: usize = 2000;

/// What a task gives back when it ends.
struct SimulatedAllocation<'a> {
    allocations: Cow<'a, [NodeAllocation]>,
    /// If it counts against the same quota.
    quota_charge: Option<(&'a str, Resources)>,
}

fn compete_for_resources(one: &SchedulingRequest, other: &SchedulingRequest) -> bool {
    let (one, other) = (&one.demand, &other.demand);
    let may_share_type = one.gpu_type.is_empty() || other.gpu_type.is_empty() || one.gpu_type == other.gpu_type;
    (one.requested.gpus > 0) == (other.requested.gpus > 0) && may_share_type
}

impl<'a> WaitExplainer<'_, 'a> {
    /// Those of its virtual cluster, after those of others that have a hold. `None` if they are too many.
    fn competing_candidates_ahead(&self, bid: &Candidate) -> Option<Vec<Candidate<'a>>> {
        let round = self.0;
        let could_start = |ask| {
            round.gpu_choices(&Candidate { request: ask, ..*bid }).into_iter().any(|choice| {
                round.fits_ignoring_reservations(
                    &Candidate { request: ask, ..*bid },
                    choice,
                    CapacityView::AfterAllTasksEnd,
                )
            })
        };
        let lines = self.queued_tasks_ahead(bid).map(|(line, slots)| (line, slots.peekable()));
        let lines = lines.filter_map(|(line, mut slots)| {
            (slots.peek().is_some() && compete_for_resources(&line.request, bid.request) && could_start(&line.request))
                .then_some((line, slots))
        });
        let all = lines.flat_map(|(line, slots)| slots.map(|slot| round.candidate_in_class(line, slot)));
        let mut own = Vec::from_iter(
            all.filter(|other| self.allocation_in_this_cycle(other).is_none()).take(MAX_SIMULATED_TASKS_AHEAD + 1),
        );
        own.sort_by_key(Candidate::fair_share_key);
        let others = round.node_reservations.iter().filter(|hold| {
            hold.candidate.vc_index != bid.vc_index && compete_for_resources(hold.candidate.request, bid.request)
        });
        let first = others.filter(|hold| {
            bid.request.demand.is_preemptible
                || (!hold.candidate.request.demand.is_preemptible
                    && hold.candidate.queue_key.submission_order < bid.queue_key.submission_order)
        });
        (own.len() <= MAX_SIMULATED_TASKS_AHEAD).then(|| first.map(|hold| hold.candidate).chain(own).collect())
    }

    pub(super) fn estimate_start_time(&self, bid: &Candidate, not_before: Millis) -> Option<Millis> {
        let (round, team, preemptible) = (self.0, &self.0.vc_usage[bid.vc_index], bid.request.demand.is_preemptible);
        let is_peer = |other, is_preemptible| other == bid.vc_index && is_preemptible == preemptible;
        let mut rooms = Vec::from_iter(round.node_usage.iter().map(|site| site.free - site.promised));
        let mut held = team.allocated[usize::from(preemptible)].clone_with_shorter_lifetime();
        let (mut leases, mut ends) = (Vec::new(), BinaryHeap::new());
        for it in &round.admitted_tasks {
            let end =
                if it.stage == AdmissionStage::AwaitingResources { it.latest_end } else { round.release_time(bid, it) };
            ends.extend(end.map(|end| Reverse((end, leases.len()))));
            let quota = is_peer(it.vc_index, it.preemptible).then_some((it.gpu_type, it.resources));
            leases.push(SimulatedAllocation { allocations: it.allocations[..].into(), quota_charge: quota });
        }

        let (mut now, mut tries) = (round.now, 0);
        for next in self.competing_candidates_ahead(bid)?.iter().chain([bid]) {
            let (shape, counts) = (&next.request.shape, is_peer(next.vc_index, next.request.demand.is_preemptible));
            now = if next.task == bid.task { now.max(not_before) } else { now };
            let spot = loop {
                while let Some(Reverse((_, lease))) = ends.peek().copied().filter(|Reverse((end, _))| *end <= now) {
                    ends.pop();
                    leases[lease].allocations.iter().for_each(|(node, room)| rooms[*node] += *room);
                    leases[lease]
                        .quota_charge
                        .iter()
                        .for_each(|(gpu_type, room)| *held.entry_for_type(gpu_type) -= *room);
                }
                let has_quota = |gpu_type| {
                    !counts
                        || (team.quota_limit(next.request, gpu_type)
                            - held.counted_against_quota(team.quota_key(preemptible, gpu_type)))
                        .covers(next.resources())
                };
                let mut choices = round.gpu_choices(next).into_iter().filter(|choice| has_quota(choice.gpu_type));
                let found = choices.find_map(|choice| {
                    tries += 1;
                    round.node_index.place_gang(shape, choice, &round.node_index.all_nodes, |node| rooms[node]).ok()
                });
                match found {
                    Some(spot) => break spot,
                    None if tries > MAX_PLACEMENT_TRIES => return None,
                    None => now = ends.peek()?.0.0,
                }
            };
            let lease = SimulatedAllocation {
                allocations: spot.allocations(shape).into_vec().into(),
                quota_charge: counts.then_some((spot.gpu_choice.gpu_type, next.resources())),
            };
            lease.allocations.iter().for_each(|(node, room)| rooms[*node] -= *room);
            lease.quota_charge.iter().for_each(|(gpu_type, room)| *held.entry_for_type(gpu_type) += *room);
            ends.extend(
                next.request.max_run_time.map(|limit| Reverse((now + duration_to_millis(limit), leases.len()))),
            );
            leases.push(lease);
        }
        Some(now)
    }
}
