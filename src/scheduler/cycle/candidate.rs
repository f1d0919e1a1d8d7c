//! A candidate is a waiting task that the scheduling cycle considers. This module defines it and how it ranks: the keys
//! that order candidates, and which running tasks a candidate outranks. `fair_share_order.rs` explains the order.

use std::cmp::Reverse;

use crate::{
    domain::base::id::TaskId,
    scheduler::{Millis, SchedulingRequest, queue::QueueKey, resources::Resources},
};

/// A waiting task that the cycle considers for admission.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub task: TaskId,
    pub request: &'a SchedulingRequest,
    pub vc_index: usize,
    pub queue_key: QueueKey,
    pub submitted_at: Millis,
    /// The recent GPU usage of the task's owner in the task's VC.
    pub fair_share_usage: u64,
}

/// The key that orders the turns of VCs that otherwise rank equally. The smaller key goes first. The first part is
/// whether the VC lacks a reservation, which is always false for preemptible tasks. The second is the submission order
/// of the VC's next task.
pub type VcTurnKey = (bool, i64);

/// The order inside a VC. The smaller key goes first. Its parts are whether the task is preemptible, its priority,
/// whether it has a reservation, its owner's usage, and its submission order.
pub type FairShareKey = (bool, Reverse<i32>, Reverse<bool>, u64, i64);

pub fn fair_share_key(preemptible: bool, queue_key: QueueKey, owner_usage: u64) -> FairShareKey {
    (preemptible, queue_key.priority, queue_key.has_reservation, owner_usage, queue_key.submission_order)
}

impl Candidate<'_> {
    pub fn fair_share_key(&self) -> FairShareKey {
        fair_share_key(self.request.demand.is_preemptible, self.queue_key, self.fair_share_usage)
    }

    pub fn resources(&self) -> Resources {
        self.request.demand.requested.into()
    }
}

/// Whether the candidate outranks a preemptible task of the given VC and priority, and so may preempt it however much
/// each VC has borrowed.
pub fn may_preempt_by_priority(candidate: &Candidate, victim_vc_index: usize, victim_priority: i32) -> bool {
    !candidate.request.demand.is_preemptible
        || (candidate.vc_index == victim_vc_index && candidate.queue_key.priority.0 > victim_priority)
}
