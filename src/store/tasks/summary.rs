//! As much of a task as admission needs. For one that only waits, no spec and no status is read.

use std::{cmp::Reverse, collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use prost::Message;
use sea_orm::{
    ConnectionTrait, DerivePartialModel, EntityTrait, FromQueryResult, PartialModelTrait, QueryFilter, QueryResult,
    QuerySelect, QueryTrait, Select,
};
use uuid::Uuid;

use crate::{
    domain::{
        Error, Result,
        base::{id::TaskId, time},
        cluster::shape::TaskShape,
        tenancy::vc::VcId,
    },
    proto::{Assignment, Reason, Replica, Task, TaskState},
    scheduler::{LastDecision, LiveAttempt, QueueRank, SchedulingRequest, SchedulingState, SweepLimit, WaitingTask},
    store::db::{entities::task, padded_list::in_padded_list, pool::DatabasePool},
};

/// The rows of one query.
pub const SUMMARIES_PER_PAGE: u64 = 1000;

#[derive(Debug, Clone)]
pub struct TaskSummary {
    pub id: TaskId,
    pub rank: QueueRank,
    pub state: TaskState,
    pub reason: Reason,
    pub request: Arc<SchedulingRequest>,
    pub sweep_limit: Option<SweepLimit>,
    submit_time: Timestamp,
    retry_time: Option<Timestamp>,
    /// Of a task that has nodes.
    status: Option<Box<Task>>,
}

#[derive(DerivePartialModel)]
#[sea_orm(entity = "task::Entity")]
struct TaskSummaryRow {
    id: Uuid,
    seq: i64,
    kind: i32,
    vc: i64,
    owner: String,
    priority: i32,
    preemptible: bool,
    state: i32,
    reason: i32,
    create_nanos: i64,
    max_run_time: Option<i64>,
    sweep: Option<Uuid>,
    max_parallel: Option<i32>,
    retry_time: Option<i64>,
    shape: Vec<u8>,
}

fn has_assigned_nodes(state: TaskState, reason: Reason) -> bool {
    state.is_live() || reason == Reason::MakingRoom
}

/// Most rows ask for the same as the one before.
#[derive(Default)]
struct SchedulingRequestCache {
    shapes: HashMap<Vec<u8>, Arc<TaskShape>>,
    last: Option<(SchedulingRequestColumns, Arc<SchedulingRequest>)>,
}

type SchedulingRequestColumns = (i64, String, i32, bool, Option<i64>, Vec<u8>);

impl SchedulingRequestCache {
    fn get_or_decode(&mut self, asked: SchedulingRequestColumns) -> Arc<SchedulingRequest> {
        if let Some((_, ask)) = self.last.as_ref().filter(|(last, _)| *last == asked) {
            return ask.clone();
        }
        let (vc, owner, kind, preemptible, run_time, shape) = asked.clone();
        let shape = self.shapes.entry(shape).or_insert_with_key(|bytes| Arc::new(TaskShape::decode(bytes))).clone();
        let run_time = run_time.map(|limit| Duration::from_millis(limit.unsigned_abs()));
        let ask = SchedulingRequest::new(
            (VcId(vc), owner),
            kind.try_into().unwrap_or_default(),
            preemptible,
            shape,
            run_time,
        );
        self.last.insert((asked, ask.into())).1.clone()
    }
}

async fn decode_summaries(connection: &DatabasePool, rows: Vec<QueryResult>) -> Result<Vec<TaskSummary>> {
    let (mut asks, mut summaries) = (SchedulingRequestCache::default(), Vec::with_capacity(rows.len()));
    for row in rows {
        let row = TaskSummaryRow::from_query_result(&row, "")?;
        summaries.push(TaskSummary {
            id: TaskId(row.id),
            rank: QueueRank { priority: Reverse(row.priority), submission_order: row.seq },
            state: row.state.try_into().unwrap_or_default(),
            reason: row.reason.try_into().unwrap_or_default(),
            request: asks.get_or_decode((row.vc, row.owner, row.kind, row.preemptible, row.max_run_time, row.shape)),
            sweep_limit: row
                .sweep
                .zip(row.max_parallel)
                .map(|(sweep, most)| SweepLimit { sweep: TaskId(sweep), max_parallel: most as usize }),
            submit_time: Timestamp::from_nanosecond(row.create_nanos.into()).unwrap_or_default(),
            retry_time: row.retry_time.and_then(|time| Timestamp::from_millisecond(time).ok()),
            status: None,
        });
    }
    let placed = Vec::from_iter(
        summaries.iter().filter(|it| has_assigned_nodes(it.state, it.reason)).map(|it| it.rank.submission_order),
    );
    if !placed.is_empty() {
        let query = task::Entity::find().select_only().columns([task::Column::Seq, task::Column::Status]);
        let rows: Vec<(i64, Vec<u8>)> =
            query.filter(in_padded_list(task::Column::Seq, &placed)).into_tuple().all(connection).await?;
        let mut statuses: HashMap<_, _> =
            rows.into_iter().filter_map(|(seq, status)| Some((seq, Task::decode(&status[..]).ok()?))).collect();
        // It may be newer than the rest. Then an event follows.
        summaries.iter_mut().for_each(|it| it.status = statuses.remove(&it.rank.submission_order).map(Box::new));
    }
    Ok(summaries)
}

/// Visits the tasks of one query after another, while the database works on the next. `next` makes them, from the
/// place of the last task that the one before has found.
pub async fn visit_summary_pages(
    connection: &DatabasePool,
    mut next: impl FnMut(Option<i64>) -> Option<Select<task::Entity>>,
    mut visit: impl FnMut(&TaskSummary),
) -> Result<()> {
    let mut rows = Vec::<QueryResult>::new();
    loop {
        let query = next(rows.last().map(|row| row.try_get("", "seq")).transpose()?);
        let visited = async {
            decode_summaries(connection, rows).await?.iter().for_each(&mut visit);
            Ok::<_, Error>(())
        };
        let Some(query) = query else { return visited.await };
        let query = TaskSummaryRow::select_cols(query.select_only()).into_query();
        (rows, ()) = tokio::try_join!(biased; async { Ok(connection.query_all(&query).await?) }, visited)?;
    }
}

impl TaskSummary {
    pub fn scheduling_state(&self) -> SchedulingState {
        let (ask, rank) = (self.request.clone(), self.rank);
        if self.state.is_live() {
            let none = Default::default();
            let attempt = self.status.as_ref().and_then(|status| status.attempts.last()).unwrap_or(&none);
            let node = |it: &Replica| if it.node.is_empty() { it.assigned_node.clone() } else { it.node.clone() };
            return SchedulingState::Live(LiveAttempt {
                request: ask,
                rank,
                attempt: attempt.number,
                assignment: Assignment {
                    gpu_type: attempt.gpu_type.clone(),
                    nodes: attempt.replicas.iter().map(node).collect(),
                },
                admitted_at: time::from_proto(attempt.create_time).unwrap_or(self.submit_time),
                started_at: time::from_proto(attempt.start_time),
                is_stopping: self.state == TaskState::Stopping,
            });
        } else if self.state != TaskState::Queued || self.reason.waits_for_other_tasks() {
            return SchedulingState::Absent;
        }
        let mark = match self.status.as_ref().and_then(|status| status.assignment.clone()) {
            Some(assignment) => LastDecision::Preemptor(assignment.into()),
            None if self.reason == Reason::Reserved => LastDecision::Reserved,
            None if self.reason.is_set_aside() => LastDecision::SetAside(self.reason),
            None => LastDecision::None,
        };
        SchedulingState::Waiting(WaitingTask {
            request: ask,
            rank,
            submitted_at: self.submit_time,
            not_before: self.retry_time,
            last_decision: mark,
        })
    }
}
