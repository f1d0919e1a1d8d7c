//! A candidate is a waiting task that the scheduling cycle considers. This module has the keys that order candidates,
//! and the rule for which running tasks a candidate outranks. `fair_share_order.rs` explains the order.

use std::cmp::Reverse;

use crate::{
    domain::base::id::TaskId,
    scheduler::{Millis, SchedulingRequest, indexes::VcIndex, queue::QueueKey, resources::Resources},
};

/// A waiting task that the cycle considers for admission.
#[derive(Clone, Copy)]
pub struct Candidate<'a> {
    pub task: TaskId,
    pub request: &'a SchedulingRequest,
    /// The index of the task's virtual cluster (VC) in `SchedulingCycle::vc_usage`.
    pub vc_index: VcIndex,
    pub queue_key: QueueKey,
    pub submitted_at: Millis,
    /// The recent GPU usage of the task's owner in the task's VC.
    pub fair_share_usage: u64,
}

/// The key that decides which of two VCs has its next task considered first, if the VCs otherwise rank equally. The
/// smaller key goes first. The first part is whether the VC lacks a reservation, which is always false for preemptible
/// tasks. The second is the submission order of the VC's next task.
pub type VcTurnKey = (bool, i64);

/// The key that orders the candidates of one VC. The smaller key goes first. Its parts are whether the task is
/// preemptible, its priority, whether it has a reservation, its owner's usage, and its submission order.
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

/// Whether the candidate outranks a preemptible task of the given VC and priority, and so may preempt that task however
/// many GPUs either VC has borrowed. A candidate within quota outranks every preemptible task. A preemptible candidate
/// outranks only lower priorities in its own VC.
pub fn may_preempt_by_priority(candidate: &Candidate, victim_vc_index: VcIndex, victim_priority: i32) -> bool {
    !candidate.request.demand.is_preemptible
        || (candidate.vc_index == victim_vc_index && candidate.queue_key.priority.0 > victim_priority)
}
