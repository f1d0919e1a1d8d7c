//! What the scheduler is told of a task.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;

use crate::{
    domain::{
        cluster::shape::TaskShape,
        tenancy::{quota::TaskDemand, vc::VcId},
    },
    proto::{Assignment, Reason, TaskKind},
};

/// Smaller goes first. The place is the order of submission, which a task keeps through retries, evictions and pauses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueRank {
    pub priority: Reverse<i32>,
    pub submission_order: i64,
}

/// Tasks with equal asks differ only in rank, so where one cannot start, none can.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct SchedulingRequest {
    pub demand: TaskDemand,
    pub owner: String,
    pub kind: TaskKind,
    pub shape: Arc<TaskShape>,
    pub max_run_time: Option<Duration>,
}

impl SchedulingRequest {
    pub fn new(
        (vc, owner): (VcId, String),
        kind: TaskKind,
        preemptible: bool,
        shape: Arc<TaskShape>,
        run_time: Option<Duration>,
    ) -> Self {
        let demand = TaskDemand {
            vc,
            requested: shape.requested,
            gpu_type: shape.gpu_type.clone(),
            is_preemptible: preemptible,
        };
        Self { demand, owner, kind, shape, max_run_time: run_time }
    }

    /// The same ask as preemptible, if it is for GPUs in one of `borrowing_vcs` and is not preemptible already.
    pub fn preemptible_if_borrowing(&self, borrowing_vcs: &BTreeSet<VcId>) -> Option<Self> {
        let borrows = self.demand.charged_gpus() > 0 && borrowing_vcs.contains(&self.demand.vc);
        borrows.then(|| Self { demand: TaskDemand { is_preemptible: true, ..self.demand.clone() }, ..self.clone() })
    }
}

/// The last decision about a waiting task.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum LastDecision {
    #[default]
    None,
    SetAside(Reason),
    Reserved,
    Preemptor(Box<Assignment>),
}

#[derive(Debug, Clone, PartialEq)]
pub struct WaitingTask {
    pub request: Arc<SchedulingRequest>,
    pub rank: QueueRank,
    pub submitted_at: Timestamp,
    pub not_before: Option<Timestamp>,
    pub last_decision: LastDecision,
}

/// A live attempt.
#[derive(Debug, Clone, PartialEq)]
pub struct LiveAttempt {
    pub request: Arc<SchedulingRequest>,
    pub rank: QueueRank,
    pub attempt: i32,
    /// With the nodes that its replicas are on, once that is known.
    pub assignment: Assignment,
    pub admitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub is_stopping: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum SchedulingState {
    Waiting(WaitingTask),
    Live(LiveAttempt),
    Absent,
}

impl SchedulingState {
    /// Replaces the task's ask by what `replacement` gives for it, if that gives anything.
    pub fn with_replaced_request(
        mut self,
        replacement: impl FnOnce(&SchedulingRequest) -> Option<SchedulingRequest>,
    ) -> Self {
        if let Self::Waiting(WaitingTask { request: ask, .. }) | Self::Live(LiveAttempt { request: ask, .. }) =
            &mut self
            && let Some(replacement) = replacement(ask)
        {
            *ask = replacement.into();
        }
        self
    }
}
