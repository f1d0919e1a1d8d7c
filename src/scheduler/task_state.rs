//! These types describe a task to the scheduler: what it requests, and whether it is waiting or live.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;

use crate::{
    domain::{base::id::VcId, cluster::shape::TaskShape, tenancy::quota::TaskDemand},
    proto::{Assignment, Reason, TaskKind},
};

/// A task's priority and age. The task with the smaller rank goes first.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct QueueRank {
    pub priority: Reverse<i32>,
    /// A number that grows with each submission. A task keeps it through retries, preemptions and pauses.
    pub submission_order: i64,
}

/// What a task asks of the scheduler. Tasks with equal requests differ only in rank, so if the first of them cannot
/// start, none of them can.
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
        is_preemptible: bool,
        shape: Arc<TaskShape>,
        max_run_time: Option<Duration>,
    ) -> Self {
        let demand = TaskDemand { vc, requested: shape.requested, gpu_type: shape.gpu_type.clone(), is_preemptible };
        Self { demand, owner, kind, shape, max_run_time }
    }

    /// A preemptible copy of this request, if it is for GPUs in one of `borrowing_vcs` and is not preemptible already.
    pub fn preemptible_if_borrowing(&self, borrowing_vcs: &BTreeSet<VcId>) -> Option<Self> {
        let borrows = self.demand.charged_gpus() > 0 && borrowing_vcs.contains(&self.demand.vc);
        borrows.then(|| Self { demand: TaskDemand { is_preemptible: true, ..self.demand.clone() }, ..self.clone() })
    }
}

/// The last stored decision about a waiting task.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum LastDecision {
    #[default]
    None,
    /// The task was set aside, because it could not start even if nothing else ran.
    SetAside(Reason),
    /// The task has a reservation.
    Reserved,
    /// Other tasks were preempted for the task, and it starts with this assignment once they have stopped.
    Preemptor(Box<Assignment>),
}

/// A task that waits to be admitted.
#[derive(Debug, Clone, PartialEq)]
pub struct WaitingTask {
    pub request: Arc<SchedulingRequest>,
    pub rank: QueueRank,
    pub submitted_at: Timestamp,
    /// When the task's retry delay ends, if it has one.
    pub not_before: Option<Timestamp>,
    pub last_decision: LastDecision,
}

/// An attempt that holds resources: it was admitted, and is starting, running or stopping.
#[derive(Debug, Clone, PartialEq)]
pub struct LiveAttempt {
    pub request: Arc<SchedulingRequest>,
    pub rank: QueueRank,
    pub attempt: i32,
    /// The attempt's GPU type and nodes. Once a replica's actual node is known, this names that node.
    pub assignment: Assignment,
    pub admitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub is_stopping: bool,
}

/// A task's state, as far as it matters to the scheduler.
#[derive(Debug, Clone, PartialEq)]
pub enum SchedulingState {
    Waiting(WaitingTask),
    Live(LiveAttempt),
    /// The task neither holds resources nor waits for the scheduler.
    Absent,
}

impl SchedulingState {
    /// Replaces the task's request with the one that `replace` returns for it. `None` keeps the request.
    pub fn with_replaced_request(
        mut self,
        replace: impl FnOnce(&SchedulingRequest) -> Option<SchedulingRequest>,
    ) -> Self {
        if let Self::Waiting(WaitingTask { request, .. }) | Self::Live(LiveAttempt { request, .. }) = &mut self
            && let Some(replacement) = replace(request)
        {
            *request = replacement.into();
        }
        self
    }
}
