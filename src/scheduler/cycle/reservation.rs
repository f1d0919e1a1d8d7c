//! A reservation keeps nodes, or part of the quota of a virtual cluster (VC), for a task that cannot start yet.
//!
//! This module defines the types. `reservation_planning.rs` makes reservations, and `backfill.rs` decides which tasks
//! may pass them.

use super::candidate::Candidate;
use crate::scheduler::{Millis, indexes::GpuTypeIndex, resources::Resources};

/// A waiting task's claim on nodes or on quota. Every scheduling cycle makes its reservations anew.
#[derive(Clone, Copy)]
pub struct Reservation<'a> {
    /// The task that waits.
    pub candidate: Candidate<'a>,
    pub expected_start: ExpectedStart,
    /// Whether the reservation holds back all tasks behind it. A reservation that is not firm holds back only
    /// preemptible tasks.
    pub(super) is_firm: bool,
    /// Whether the waiting task is preemptible, and would take its VC past its quota.
    pub(super) is_borrowing: bool,
    /// The `fair_share_ratio` of the waiting task's VC when the reservation was made.
    pub(super) vc_fair_share_ratio: (i64, i64),
    /// The reserved GPU type, as in `GpuTypeChoice::type_index`.
    pub(super) gpu_type_index: Option<GpuTypeIndex>,
}

/// A part of a quota that is kept for a waiting task.
pub struct QuotaReservation<'a> {
    pub reservation: Reservation<'a>,
    /// Which GPU limit of the VC is reserved: the name of a GPU type, or the key for any type.
    pub quota_key: &'a str,
    /// The quota that tasks behind the reservation may still use without delaying the waiting task.
    pub backfill_limit: Resources,
}

/// When a waiting task is expected to have its resources. A start at a known time sorts before any open-ended start.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ExpectedStart {
    /// Whether the start also depends on a task that has no `max_run_time`. If so, `time` is only a lower bound.
    pub is_open_ended: bool,
    pub time: Millis,
}

/// A set of reservations, with one bit for each index in `SchedulingCycle::node_reservations`.
pub type ReservationMask = u64;
