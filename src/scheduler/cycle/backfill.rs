//! Backfill decides when a small job may pass a large one that is waiting.
//!
//! If small jobs could always pass, they would take each GPU as it came free, and a large job would never start. If
//! they could never pass, GPUs would stand idle while the large job waited. So a task that has waited for
//! `reserve_after` gets a firm reservation: quota and nodes are kept for the task, and the time at which they will be
//! free is its expected start (`reservation_planning.rs`). Before then, a task within quota gets a reservation that is
//! not firm. A later task may still start first, which is called backfilling, in any of these cases:
//!
//! - Its `max_run_time` ends by the reservation's expected start.
//! - It is preemptible, and the waiting task may preempt it by the expected start.
//! - It runs within quota, and the reservation is not firm. Such a reservation holds back only preemptible tasks.
//! - It fits the unused quota of its virtual cluster (VC), and the waiting task would take another VC past its quota.
//! - It fits the backfill limit, which is what will be left over once the waiting task has started.
//!
//! `blocks_backfill` tests the first four cases. `node_backfill_limit` and `blocking_quota_reservation` apply the last.
//! `preemption.rs` adds one more case: a task may take what its own victims free, even if a preemptible task of another
//! VC has reserved the node.
//!
//! For example, it is 11:00, and a job holds 5 of a node's 8 GPUs until its `max_run_time` ends at 12:00. A job that
//! needs 7 GPUs reserves the node for 12:00, which leaves a backfill limit of 8 - 7 = 1 GPU. Of the 3 idle GPUs, a job
//! with a `max_run_time` of 30 minutes may take all 3. A job that may run for two hours, or for ever, may take only 1.

use super::{
    Candidate, SchedulingCycle,
    candidate::may_preempt_by_priority,
    gpu_type_usage::part_counted_against_quota,
    reservation::{QuotaReservation, Reservation, ReservationMask},
};
use crate::scheduler::{
    duration_to_millis,
    indexes::{NodePosition, ReservationIndex},
    placement::{GpuTypeChoice, NodeAllocation},
    resources::Resources,
};

impl<'a> SchedulingCycle<'a> {
    /// Whether a reservation holds the candidate back. If so, the candidate may use only the reservation's backfill
    /// limit. If not, the candidate may ignore the reservation.
    pub fn blocks_backfill(&self, reservation: &Reservation, candidate: &Candidate) -> bool {
        let holder = &reservation.candidate;
        let start = reservation.expected_start;
        let is_preemptible = candidate.request.demand.is_preemptible;
        let is_same_vc = holder.vc_index == candidate.vc_index;

        // Every task that the cycle reaches after the reservation's holder is behind the holder. The order is checked
        // all the same, because an explanation of a wait also asks about tasks that the cycle reached earlier.
        let is_behind = if is_same_vc {
            holder.fair_share_key() < candidate.fair_share_key()
        } else {
            !holder.request.demand.is_preemptible
                || (is_preemptible
                    && reservation.vc_fair_share_ratio <= self.vc_usage[candidate.vc_index].fair_share_ratio())
        };
        let ends_in_time =
            candidate.request.max_run_time.is_some_and(|limit| self.now + duration_to_millis(limit) <= start.time);
        let can_be_preempted_in_time = is_preemptible
            && may_preempt_by_priority(holder, candidate.vc_index, candidate.queue_key.priority.0)
            && (start.is_open_ended || self.now + self.min_run_time <= start.time);
        // Holding such a candidate back would be useless: it would preempt the holder once the holder had started.
        let reclaims_own_quota = || {
            reservation.is_borrowing
                && !is_same_vc
                && self.vc_usage[candidate.vc_index].has_unused_quota_for(candidate.request)
        };

        holder.task != candidate.task
            && is_behind
            && (reservation.is_firm || is_preemptible)
            && !ends_in_time
            && !can_be_preempted_in_time
            && !reclaims_own_quota()
    }

    /// The node reservations that hold the candidate back.
    pub fn blocking_reservations(&self, candidate: &Candidate) -> ReservationMask {
        self.node_reservations_where(|reservation| self.blocks_backfill(reservation, candidate))
    }

    /// The node reservations for which `is_included` is true.
    pub(super) fn node_reservations_where(&self, is_included: impl Fn(&Reservation) -> bool) -> ReservationMask {
        let reservations = self.node_reservations.iter().enumerate();
        reservations.map(|(index, reservation)| u64::from(is_included(reservation)) << index).sum()
    }

    /// The most that a task may take of a node without delaying any of the reservations in `blocking`.
    pub fn node_backfill_limit(&self, node: NodePosition, blocking: ReservationMask) -> Resources {
        let limits =
            self.node_usage[node].backfill_limits().iter().filter(|(index, _)| mask_contains(blocking, *index));
        limits.fold(Resources::UNLIMITED, |smallest, (_, limit)| smallest.min(*limit))
    }

    /// Like `blocks_backfill`, for reserved quota. Preemptible tasks and tasks within quota count against separate
    /// limits, so a reservation of one limit never holds back a task that counts against the other limit.
    fn blocks_quota_backfill(&self, reserved: &QuotaReservation, candidate: &Candidate) -> bool {
        reserved.reservation.candidate.request.demand.is_preemptible == candidate.request.demand.is_preemptible
            && self.blocks_backfill(&reserved.reservation, candidate)
    }

    /// The first reservation that holds the candidate back, and whose backfill limit is too small for the candidate.
    /// Only reservations of the VC's quota are searched.
    pub fn blocking_quota_reservation(&self, candidate: &Candidate, choice: GpuTypeChoice) -> Option<&Reservation<'a>> {
        let leaves_too_little = |reserved: &QuotaReservation| {
            let need = part_counted_against_quota(reserved.quota_key, choice.gpu_type, candidate.resources());
            !reserved.backfill_limit.covers(need)
        };
        self.vc_usage[candidate.vc_index]
            .quota_reservations
            .iter()
            .find(|reserved| leaves_too_little(reserved) && self.blocks_quota_backfill(reserved, candidate))
            .map(|reserved| &reserved.reservation)
    }

    /// Subtracts what a candidate is given from the backfill limit of each reservation that holds the candidate back,
    /// so that several small tasks cannot exceed a limit together.
    pub(super) fn consume_backfill_limits(
        &mut self,
        candidate: &Candidate,
        choice: GpuTypeChoice,
        allocations: &[NodeAllocation],
    ) {
        let blocking = self.blocking_reservations(candidate);
        for (node, resources) in allocations {
            // `pending_resources_mut` would allocate for a node that has no reservation.
            if self.node_usage[*node].backfill_limits().is_empty() {
                continue;
            }
            for (index, limit) in &mut self.node_usage[*node].pending_resources_mut().backfill_limits {
                if mask_contains(blocking, *index) {
                    *limit -= *resources;
                }
            }
        }

        let vc_index = candidate.vc_index;
        for index in 0..self.vc_usage[vc_index].quota_reservations.len() {
            if self.blocks_quota_backfill(&self.vc_usage[vc_index].quota_reservations[index], candidate) {
                let reserved = &mut self.vc_usage[vc_index].quota_reservations[index];
                reserved.backfill_limit -=
                    part_counted_against_quota(reserved.quota_key, choice.gpu_type, candidate.resources());
            }
        }
    }
}

fn mask_contains(mask: ReservationMask, reservation_index: ReservationIndex) -> bool {
    (mask >> reservation_index) & 1 == 1
}
