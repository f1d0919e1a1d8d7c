//! As much of a task as admission needs. For one that only waits, no spec and no status is read.

use std::{cmp::Reverse, collections::HashMap, sync::Arc, time::Duration};

use jiff::Timestamp;
use prost::Message;
use sea_orm::{
    ConnectionTrait, DerivePartialModel, EntityTrait, FromQueryResult, PartialModelTrait, QueryFilter, QueryResult,
    QuerySelect, QueryTrait, Select,
};
use uuid::Uuid;

use super::{entities::task, padded::among, pool::Pool};
use crate::{
    domain::{Error, Result, id::TaskId, shape::Shape, time, vc::VcId},
    proto::{Assignment, Reason, Replica, Task, TaskState},
    scheduler::{Ask, Cap, Claim, Mark, Rank, Standing, Tenure},
};

/// The rows of one query.
pub const PAGE: u64 = 1000;

#[derive(Debug, Clone)]
pub struct Summary {
    pub id: TaskId,
    pub rank: Rank,
    pub state: TaskState,
    pub reason: Reason,
    pub ask: Arc<Ask>,
    pub cap: Option<Cap>,
    submitted: Timestamp,
    retry_time: Option<Timestamp>,
    /// Of a task that has nodes.
    status: Option<Box<Task>>,
}

#[derive(DerivePartialModel)]
#[sea_orm(entity = "task::Entity")]
struct Row {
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

fn has_nodes(state: TaskState, reason: Reason) -> bool {
    state.is_live() || reason == Reason::MakingRoom
}

/// Most rows ask for the same as the one before.
#[derive(Default)]
struct Asks {
    shapes: HashMap<Vec<u8>, Arc<Shape>>,
    last: Option<(Asked, Arc<Ask>)>,
}

type Asked = (i64, String, i32, bool, Option<i64>, Vec<u8>);

impl Asks {
    fn get(&mut self, asked: Asked) -> Arc<Ask> {
        if let Some((_, ask)) = self.last.as_ref().filter(|(last, _)| *last == asked) {
            return ask.clone();
        }
        let (vc, owner, kind, preemptible, run_time, shape) = asked.clone();
        let shape = self.shapes.entry(shape).or_insert_with_key(|bytes| Arc::new(Shape::decode(bytes))).clone();
        let run_time = run_time.map(|limit| Duration::from_millis(limit.unsigned_abs()));
        let ask = Ask::new((VcId(vc), owner), kind.try_into().unwrap_or_default(), preemptible, shape, run_time);
        self.last.insert((asked, ask.into())).1.clone()
    }
}

async fn decode(connection: &Pool, rows: Vec<QueryResult>) -> Result<Vec<Summary>> {
    let (mut asks, mut summaries) = (Asks::default(), Vec::with_capacity(rows.len()));
    for row in rows {
        let row = Row::from_query_result(&row, "")?;
        summaries.push(Summary {
            id: TaskId(row.id),
            rank: Rank { priority: Reverse(row.priority), place: row.seq },
            state: row.state.try_into().unwrap_or_default(),
            reason: row.reason.try_into().unwrap_or_default(),
            ask: asks.get((row.vc, row.owner, row.kind, row.preemptible, row.max_run_time, row.shape)),
            cap: row.sweep.zip(row.max_parallel).map(|(sweep, most)| Cap { sweep: TaskId(sweep), most: most as usize }),
            submitted: Timestamp::from_nanosecond(row.create_nanos.into()).unwrap_or_default(),
            retry_time: row.retry_time.and_then(|time| Timestamp::from_millisecond(time).ok()),
            status: None,
        });
    }
    let placed = Vec::from_iter(summaries.iter().filter(|it| has_nodes(it.state, it.reason)).map(|it| it.rank.place));
    if !placed.is_empty() {
        let query = task::Entity::find().select_only().columns([task::Column::Seq, task::Column::Status]);
        let rows: Vec<(i64, Vec<u8>)> =
            query.filter(among(task::Column::Seq, &placed)).into_tuple().all(connection).await?;
        let mut statuses: HashMap<_, _> =
            rows.into_iter().filter_map(|(seq, status)| Some((seq, Task::decode(&status[..]).ok()?))).collect();
        // It may be newer than the rest. Then an event follows.
        summaries.iter_mut().for_each(|it| it.status = statuses.remove(&it.rank.place).map(Box::new));
    }
    Ok(summaries)
}

/// Visits the tasks of one query after another, while the database works on the next. `next` makes them, from the
/// place of the last task that the one before has found.
pub async fn read(
    connection: &Pool,
    mut next: impl FnMut(Option<i64>) -> Option<Select<task::Entity>>,
    mut visit: impl FnMut(&Summary),
) -> Result<()> {
    let mut rows = Vec::<QueryResult>::new();
    loop {
        let query = next(rows.last().map(|row| row.try_get("", "seq")).transpose()?);
        let visited = async {
            decode(connection, rows).await?.iter().for_each(&mut visit);
            Ok::<_, Error>(())
        };
        let Some(query) = query else { return visited.await };
        let query = Row::select_cols(query.select_only()).into_query();
        (rows, ()) = tokio::try_join!(biased; async { Ok(connection.query_all(&query).await?) }, visited)?;
    }
}

impl Summary {
    pub fn standing(&self) -> Standing {
        let (ask, rank) = (self.ask.clone(), self.rank);
        if self.state.is_live() {
            let none = Default::default();
            let attempt = self.status.as_ref().and_then(|status| status.attempts.last()).unwrap_or(&none);
            let node = |it: &Replica| if it.node.is_empty() { it.assigned_node.clone() } else { it.node.clone() };
            return Standing::Holds(Tenure {
                ask,
                rank,
                attempt: attempt.number,
                assignment: Assignment {
                    gpu_type: attempt.gpu_type.clone(),
                    nodes: attempt.replicas.iter().map(node).collect(),
                },
                admitted: time::from_proto(attempt.create_time).unwrap_or(self.submitted),
                started: time::from_proto(attempt.start_time),
                stopping: self.state == TaskState::Stopping,
            });
        } else if self.state != TaskState::Queued || self.reason.awaits_others() {
            return Standing::Absent;
        }
        let mark = match self.status.as_ref().and_then(|status| status.assignment.clone()) {
            Some(assignment) => Mark::Heir(assignment.into()),
            None if self.reason == Reason::Reserved => Mark::Reserved,
            None if self.reason.sets_aside() => Mark::Aside(self.reason),
            None => Mark::None,
        };
        Standing::Waits(Claim { ask, rank, submitted: self.submitted, not_before: self.retry_time, mark })
    }
}
