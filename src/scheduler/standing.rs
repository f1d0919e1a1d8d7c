//! What the scheduler is told of a task.

use std::{cmp::Reverse, collections::BTreeSet, sync::Arc, time::Duration};

use jiff::Timestamp;

use crate::{
    domain::{quota::Demand, shape::Shape, vc::VcId},
    proto::{Assignment, Reason, TaskKind},
};

/// Smaller goes first. The place is the order of submission, which a task keeps through retries, evictions and pauses.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rank {
    pub priority: Reverse<i32>,
    pub place: i64,
}

/// Tasks with equal asks differ only in rank, so where one cannot start, none can.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Ask {
    pub demand: Demand,
    pub owner: String,
    pub kind: TaskKind,
    pub shape: Arc<Shape>,
    pub run_time: Option<Duration>,
}

impl Ask {
    pub fn new(
        (vc, owner): (VcId, String),
        kind: TaskKind,
        preemptible: bool,
        shape: Arc<Shape>,
        run_time: Option<Duration>,
    ) -> Self {
        let demand = Demand { vc, need: shape.need, gpu_type: shape.gpu_type.clone(), preemptible };
        Self { demand, owner, kind, shape, run_time }
    }

    /// The same ask as preemptible, if it is for GPUs in one of `borrowing_vcs` and is not preemptible already.
    pub fn preemptible_if_borrowing(&self, borrowing_vcs: &BTreeSet<VcId>) -> Option<Self> {
        let borrows = self.demand.charge() > 0 && borrowing_vcs.contains(&self.demand.vc);
        borrows.then(|| Self { demand: Demand { preemptible: true, ..self.demand.clone() }, ..self.clone() })
    }
}

/// The last decision about a waiting task.
#[derive(Debug, Clone, Default, PartialEq)]
pub enum Mark {
    #[default]
    None,
    Aside(Reason),
    Reserved,
    Heir(Box<Assignment>),
}

#[derive(Debug, Clone, PartialEq)]
pub struct Claim {
    pub ask: Arc<Ask>,
    pub rank: Rank,
    pub submitted: Timestamp,
    pub not_before: Option<Timestamp>,
    pub mark: Mark,
}

/// A live attempt.
#[derive(Debug, Clone, PartialEq)]
pub struct Tenure {
    pub ask: Arc<Ask>,
    pub rank: Rank,
    pub attempt: i32,
    /// With the nodes that its replicas are on, once that is known.
    pub assignment: Assignment,
    pub admitted: Timestamp,
    pub started: Option<Timestamp>,
    pub stopping: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub enum Standing {
    Waits(Claim),
    Holds(Tenure),
    Absent,
}

impl Standing {
    /// Replaces the task's ask by what `replacement` gives for it, if that gives anything.
    pub fn with_replaced_ask(mut self, replacement: impl FnOnce(&Ask) -> Option<Ask>) -> Self {
        if let Self::Waits(Claim { ask, .. }) | Self::Holds(Tenure { ask, .. }) = &mut self
            && let Some(replacement) = replacement(ask)
        {
            *ask = replacement.into();
        }
        self
    }
}
