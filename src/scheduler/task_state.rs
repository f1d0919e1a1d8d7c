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
    /// A number that grows with each submission. A task keeps its number through retries, preemptions and pauses.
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

    /// A preemptible copy of this request, or `None` unless the request is for GPUs, is not yet preemptible, and is in
    /// one of `borrowing_vcs`. Those are the virtual clusters that have no quota, and so can only borrow GPUs.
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
    /// The task has a reservation: resources that come free are kept for it.
    Reserved,
    /// Other tasks were preempted for this task, which starts with this assignment once they have stopped.
    Preemptor(Box<Assignment>),
    /// The task is a gang whose attempt has failed, and which keeps the nodes of this assignment for its retry.
    KeepsNodes(Box<Assignment>),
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
    /// The attempt's number among the attempts of its task.
    pub attempt: i32,
    /// The attempt's GPU type and nodes. Once the node that a replica really runs on is known, the assignment names
    /// that node.
    pub assignment: Assignment,
    pub admitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub is_stopping: bool,
    /// Whether the attempt has failed, and its task keeps the nodes for a retry.
    pub keeps_nodes: bool,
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
    /// Replaces the task's request with the result of `replace`. If the result is `None`, the request stays as it is.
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
