//! Reads task summaries, which hold only what the admission loop needs to decide which tasks start. The large `spec`
//! column is never read, and the `status` column is read only for a task that has nodes assigned.

use std::{cmp::Reverse, collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use sea_orm::{EntityTrait, QueryFilter, QuerySelect, Select};
use uuid::Uuid;

use crate::{
    domain::{
        Error, Result,
        base::{
            id::{TaskId, VcId},
            time,
        },
        cluster::shape::TaskShape,
    },
    proto::{Reason, Task, TaskKind, TaskState},
    scheduler::{LastDecision, LiveAttempt, QueueRank, SchedulingRequest, SchedulingState, SweepLimit, WaitingTask},
    store::{
        db::{
            connect::SQLITE_ROW_BUFFER_SIZE, entities::task, padded_list::in_padded_list, pool::DatabasePool,
            row_source::RowSource,
        },
        rows::task_status::EncodedStatus,
    },
};

/// The most rows that one query reads.
pub const SUMMARIES_PER_PAGE: u64 = 1000;

// A whole page must fit in SQLite's row buffer, with room to spare.
const _: () = assert!(2 * SUMMARIES_PER_PAGE as usize <= SQLITE_ROW_BUFFER_SIZE);

/// What admission and the scheduler need to know about a task.
#[derive(Debug, Clone)]
pub struct TaskSummary {
    pub id: TaskId,
    /// The task's place in the queue: by priority, and then by order of submission.
    pub rank: QueueRank,
    pub state: TaskState,
    pub reason: Reason,
    pub request: Arc<SchedulingRequest>,
    /// The task's sweep (a set of jobs submitted together) and that sweep's `max_parallel`, if the task has both.
    pub sweep_limit: Option<SweepLimit>,
    submit_time: Timestamp,
    /// While the task backs off after a failure, the earliest time for its next attempt.
    retry_time: Option<Timestamp>,
    /// The task's status. It is loaded only if the task has nodes assigned.
    status: Option<Box<Task>>,
}

/// The columns that a `TaskSummary` is made from.
struct TaskSummaryRow {
    id: Uuid,
    seq: i64,
    kind: TaskKind,
    vc: i64,
    owner: String,
    priority: i32,
    preemptible: bool,
    state: TaskState,
    reason: Reason,
    create_nanos: i64,
    max_run_time: Option<i64>,
    sweep: Option<Uuid>,
    max_parallel: Option<i32>,
    retry_time: Option<i64>,
    shape: Vec<u8>,
}

impl TaskSummaryRow {
    /// Reads the rows of the tasks that `query` finds.
    async fn load(connection: &DatabasePool, query: Select<task::Entity>) -> Result<Vec<Self>> {
        use task::Column::*;
        let query = query
            .select_only()
            .columns([Id, Seq, Kind, Vc, Owner, Priority, Preemptible, State, Reason, CreateNanos])
            .columns([MaxRunTime, Sweep, MaxParallel, RetryTime, Shape]);
        let rows = connection.rows(query, |row| {
            Ok(Self {
                id: row.column()?,
                seq: row.column()?,
                kind: row.column()?,
                vc: row.column()?,
                owner: row.column()?,
                priority: row.column()?,
                preemptible: row.column()?,
                state: row.column()?,
                reason: row.column()?,
                create_nanos: row.column()?,
                max_run_time: row.column()?,
                sweep: row.column()?,
                max_parallel: row.column()?,
                retry_time: row.column()?,
                shape: row.column()?,
            })
        });
        rows.await
    }
}

impl TaskSummary {
    /// Returns whether the task is live (starting, running or stopping), is a preemptor that waits for its victims to
    /// leave its nodes, or is a failed gang, which may keep its nodes for its retry.
    fn may_have_assigned_nodes(&self) -> bool {
        let is_failed_gang = self.retry_time.is_some() && self.request.demand.requested.replicas > 1;
        self.state.is_live() || self.reason == Reason::MakingRoom || is_failed_gang
    }
}

/// Lets tasks share one decoded `SchedulingRequest`, since most tasks request the same as the task in the previous row.
#[derive(Default)]
struct SchedulingRequestCache {
    /// Each decoded `TaskShape` (what a task's replicas need in order to be placed), by its stored bytes.
    shapes: HashMap<Vec<u8>, Arc<TaskShape>>,
    last: Option<(SchedulingRequestColumns, Arc<SchedulingRequest>)>,
}

/// The columns `vc`, `owner`, `kind`, `preemptible`, `max_run_time` and `shape`.
type SchedulingRequestColumns = (i64, String, TaskKind, bool, Option<i64>, Vec<u8>);

impl SchedulingRequestCache {
    fn get_or_decode(&mut self, columns: SchedulingRequestColumns) -> Arc<SchedulingRequest> {
        if let Some((_, request)) = self.last.as_ref().filter(|(last, _)| *last == columns) {
            return request.clone();
        }

        let (vc, owner, kind, preemptible, run_time, shape) = columns.clone();
        let shape = self.shapes.entry(shape).or_insert_with_key(|bytes| Arc::new(TaskShape::decode(bytes))).clone();
        let run_time = run_time.map(|limit| Duration::from_millis(limit.unsigned_abs()));
        let request = SchedulingRequest::new((VcId(vc), owner), kind, preemptible, shape, run_time);
        let (_, request) = self.last.insert((columns, request.into()));
        request.clone()
    }
}

/// Decodes `TaskSummaryRow`s, and loads the status of each task that has nodes assigned.
async fn decode_summaries(connection: &DatabasePool, rows: Vec<TaskSummaryRow>) -> Result<Vec<TaskSummary>> {
    let mut requests = SchedulingRequestCache::default();
    let mut summaries = Vec::with_capacity(rows.len());
    for row in rows {
        summaries.push(TaskSummary {
            id: TaskId(row.id),
            rank: QueueRank { priority: Reverse(row.priority), submission_order: row.seq },
            state: row.state,
            reason: row.reason,
            request: requests.get_or_decode((
                row.vc,
                row.owner,
                row.kind,
                row.preemptible,
                row.max_run_time,
                row.shape,
            )),
            sweep_limit: row
                .sweep
                .zip(row.max_parallel)
                .map(|(sweep, max_parallel)| SweepLimit { sweep: TaskId(sweep), max_parallel: max_parallel as usize }),
            submit_time: Timestamp::from_nanosecond(row.create_nanos.into()).unwrap_or_default(),
            retry_time: row.retry_time.and_then(|time| Timestamp::from_millisecond(time).ok()),
            status: None,
        });
    }

    let assigned_seqs = Vec::from_iter(
        summaries
            .iter()
            .filter(|summary| summary.may_have_assigned_nodes())
            .map(|summary| summary.rank.submission_order),
    );
    if !assigned_seqs.is_empty() {
        let query = task::Entity::find().select_only().column(task::Column::Seq);
        let query = query.filter(in_padded_list(task::Column::Seq, &assigned_seqs));
        let query = EncodedStatus::select(query, connection.backend());
        let rows = connection.rows(query, |row| Ok((row.column::<i64>()?, EncodedStatus::read(row)?))).await?;
        let mut statuses: HashMap<_, _> = rows.into_iter().collect();
        // A status is read by this second query, so it may be newer than the rest of its summary. The change in between
        // then has an event, which makes the caller read the task again.
        for summary in &mut summaries {
            summary.status =
                statuses.remove(&summary.rank.submission_order).and_then(|status| status.decode()).map(Box::new);
        }
    }
    Ok(summaries)
}

/// Visits the tasks that a series of queries finds, decoding each page while the database works on the next.
///
/// `next_query` gets the `seq` (the primary key) of the last task of the previous page, or `None` at the start and
/// after an empty page. It returns `None` to stop.
pub async fn visit_summary_pages(
    connection: &DatabasePool,
    mut next_query: impl FnMut(Option<i64>) -> Option<Select<task::Entity>>,
    mut visit: impl FnMut(&TaskSummary),
) -> Result<()> {
    let mut rows = Vec::<TaskSummaryRow>::new();
    loop {
        let query = next_query(rows.last().map(|row| row.seq));
        let visit_page = async {
            decode_summaries(connection, rows).await?.iter().for_each(&mut visit);
            Ok::<_, Error>(())
        };
        let Some(query) = query else { return visit_page.await };
        (rows, ()) = tokio::try_join!(biased; TaskSummaryRow::load(connection, query), visit_page)?;
    }
}

impl TaskSummary {
    /// Returns the task as the scheduler sees it: live, waiting, or absent from scheduling.
    pub fn scheduling_state(&self) -> SchedulingState {
        let request = self.request.clone();
        let rank = self.rank;
        if self.state.is_live() {
            let no_attempt = Default::default();
            let attempt = self.status.as_ref().and_then(|status| status.attempts.last()).unwrap_or(&no_attempt);
            return SchedulingState::Live(LiveAttempt {
                request,
                rank,
                attempt: attempt.number,
                assignment: attempt.actual_assignment(),
                admitted_at: time::from_proto(attempt.create_time).unwrap_or(self.submit_time),
                started_at: time::from_proto(attempt.start_time),
                is_stopping: self.state == TaskState::Stopping,
                keeps_nodes: self.status.as_ref().is_some_and(|status| status.assignment.is_some()),
            });
        } else if self.state != TaskState::Queued || self.reason.waits_for_other_tasks() {
            return SchedulingState::Absent;
        }

        let last_decision = match self.status.as_ref().and_then(|status| status.assignment.clone()) {
            Some(assignment) if self.reason == Reason::MakingRoom => LastDecision::Preemptor(assignment.into()),
            Some(assignment) => LastDecision::KeepsNodes(assignment.into()),
            None if self.reason == Reason::Reserved => LastDecision::Reserved,
            None if self.reason.is_set_aside() => LastDecision::SetAside(self.reason),
            None => LastDecision::None,
        };
        SchedulingState::Waiting(WaitingTask {
            request,
            rank,
            submitted_at: self.submit_time,
            not_before: self.retry_time,
            last_decision,
        })
    }
}
