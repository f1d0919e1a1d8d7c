//! This module reserves quota and nodes for a task that cannot start yet, so that later tasks cannot starve it.
//!
//! A reservation first keeps quota for the task. Once enough quota is free for the task, the reservation also keeps the
//! nodes that will come free first. For example, a job needs two whole nodes, and the tasks on three nodes end at
//! 12:00, 12:30 and 14:00. The job reserves the first two nodes, with an expected start of 12:30.
//! `earliest_nodes.rs` finds those nodes.
//!
//! `fair_share_order.rs` decides which tasks get a reservation, and `backfill.rs` decides which tasks may pass one. A
//! firm reservation holds back all later tasks, and any other reservation holds back only preemptible tasks.

use super::{
    Candidate, CapacityView, SchedulingCycle,
    forecast::ResourceForecast,
    reservation::{ExpectedStart, QuotaReservation, Reservation, ReservationMask},
};
use crate::scheduler::{
    indexes::GpuTypeIndex,
    placement::{GpuTypeChoice, NodeAllocation},
};

/// The limit on node reservations for one GPU type. A higher limit would leave more GPUs idle. The limit applies
/// separately to three sorts of reservation: the firm reservations of tasks within quota, the other reservations of
/// such tasks, and the reservations of preemptible tasks.
const MAX_RESERVATIONS_PER_GPU_TYPE: usize = 2;

impl<'a> SchedulingCycle<'a> {
    /// Reserves quota for the candidate and, if enough quota is free for it already, nodes too. A reservation that is
    /// not firm keeps only nodes.
    ///
    /// Returns whether the reservation leaves GPUs idle, or `None` if nothing could be reserved.
    pub(super) fn reserve_quota_and_nodes(&mut self, candidate: &Candidate<'a>, is_firm: bool) -> Option<bool> {
        let is_preemptible = candidate.request.demand.is_preemptible;
        let choices = self.gpu_choices(candidate);
        let allowed_choices =
            Vec::from_iter(choices.iter().copied().filter(|choice| self.is_allowed_by_quota(candidate, *choice)));
        let reserved_nodes = self.reserve_nodes(candidate, &allowed_choices, is_firm);
        if !is_firm {
            return reserved_nodes.map(|_| false);
        }
        // A task within quota that gets no firm reservation of nodes may still keep preemptible tasks off the nodes.
        if reserved_nodes.is_none() && !is_preemptible {
            self.reserve_nodes(candidate, &allowed_choices, false);
        }

        let (start, choice, idle_gpus) = reserved_nodes.or_else(|| self.earliest_quota(candidate, choices))?;
        let reservation = self.new_reservation(candidate, start, true, choice);
        let backfill_limit = self.quota_backfill_limit(candidate, choice, start.time);
        let vc = &mut self.vc_usage[candidate.vc_index];
        let quota_key = vc.quota_key(is_preemptible, choice.gpu_type);
        vc.quota_reservations.push(QuotaReservation { reservation, quota_key, backfill_limit });
        Some(idle_gpus > 0 && candidate.resources().gpus() > 1)
    }

    /// Finds the GPU type for which enough quota comes free first. Returns the expected start, the GPU type, and how
    /// many GPUs of the quota stay idle meanwhile.
    fn earliest_quota(
        &self,
        candidate: &Candidate,
        choices: Vec<GpuTypeChoice<'a>>,
    ) -> Option<(ExpectedStart, GpuTypeChoice<'a>, i64)> {
        let need = candidate.resources();
        let (start, choice) = choices
            .into_iter()
            .filter(|choice| self.fits_without_backfill_limits(candidate, *choice, CapacityView::AfterAllTasksEnd))
            .filter_map(|choice| Some((self.earliest_quota_start(candidate, choice)?, choice)))
            .min_by_key(|(start, _)| *start)?;
        let remaining = self.vc_usage[candidate.vc_index].remaining_quota(candidate.request, choice.gpu_type);
        let idle_gpus = if remaining.covers(need) { 0 } else { remaining.gpus() };
        Some((start, choice, idle_gpus))
    }

    /// Reserves the nodes that come free first, among all of `choices`. Returns the expected start, the nodes' GPU
    /// type, and how many of their GPUs are idle now.
    fn reserve_nodes(
        &mut self,
        candidate: &Candidate<'a>,
        choices: &[GpuTypeChoice<'a>],
        is_firm: bool,
    ) -> Option<(ExpectedStart, GpuTypeChoice<'a>, i64)> {
        let plans = choices
            .iter()
            .filter_map(|choice| Some((self.plan_node_reservation(candidate, *choice, is_firm)?, *choice)));
        let ((reservation, nodes), choice) = plans.min_by_key(|((reservation, _), _)| reservation.expected_start)?;

        let reservation_index = self.node_reservations.len();
        for ((node, need), forecast) in &nodes {
            let backfill_limit = forecast.free_at(reservation.expected_start.time) - *need;
            let pending = self.node_usage[*node].pending_resources_mut();
            pending.backfill_limits.push((reservation_index, backfill_limit));
            pending.reserved += *need;
        }
        self.node_reservations.push(reservation);

        let idle_gpus = nodes.iter().map(|(_, forecast)| forecast.free_now.gpus().max(0)).sum();
        Some((reservation.expected_start, choice, idle_gpus))
    }

    /// Works out a reservation on one GPU type, with the allocation and the forecast for each of its nodes.
    fn plan_node_reservation(
        &self,
        candidate: &Candidate<'a>,
        choice: GpuTypeChoice<'a>,
        is_firm: bool,
    ) -> Option<(Reservation<'a>, Vec<(NodeAllocation, ResourceForecast)>)> {
        if !self.may_add_reservation(candidate.request.demand.is_preemptible, is_firm, choice.type_index)
            || !self.fits_without_backfill_limits(candidate, choice, CapacityView::Unreserved)
        {
            return None;
        }
        let placement = self
            .earliest_gang_placement(candidate, choice)
            .or_else(|| self.find_gang_placement(candidate, choice, CapacityView::Unreserved, 0))?;
        let allocations = self.node_index.allocations(&candidate.request.shape, &placement);
        let nodes = Vec::from_iter(
            allocations.into_iter().map(|(node, need)| ((node, need), self.forecast_node(candidate, node))),
        );

        // The gang starts when the last of its nodes is free.
        let node_starts: Vec<_> = nodes
            .iter()
            .map(|((_, need), forecast)| forecast.earliest_start(*need, self.now))
            .collect::<Option<_>>()?;
        let start = ExpectedStart {
            is_open_ended: node_starts.iter().any(|start| start.is_open_ended),
            time: node_starts.iter().map(|start| start.time).max()?,
        };
        Some((self.new_reservation(candidate, start, is_firm, choice), nodes))
    }

    /// Whether one more node reservation of this sort stays within `MAX_RESERVATIONS_PER_GPU_TYPE`, and still has a bit
    /// in a `ReservationMask`.
    pub(super) fn may_add_reservation(
        &self,
        preemptible: bool,
        is_firm: bool,
        gpu_type_index: Option<GpuTypeIndex>,
    ) -> bool {
        let same_sort = self.node_reservations.iter().filter(|reservation| {
            reservation.is_firm == is_firm
                && reservation.gpu_type_index == gpu_type_index
                && reservation.candidate.request.demand.is_preemptible == preemptible
        });
        same_sort.count() < MAX_RESERVATIONS_PER_GPU_TYPE
            && self.node_reservations.len() < ReservationMask::BITS as usize
    }

    fn new_reservation(
        &self,
        candidate: &Candidate<'a>,
        expected_start: ExpectedStart,
        is_firm: bool,
        choice: GpuTypeChoice,
    ) -> Reservation<'a> {
        Reservation {
            candidate: *candidate,
            expected_start,
            is_firm,
            is_borrowing: candidate.request.demand.is_preemptible && !self.may_reclaim(candidate, choice),
            vc_fair_share_ratio: self.vc_usage[candidate.vc_index].fair_share_ratio(),
            gpu_type_index: choice.type_index,
        }
    }
}
