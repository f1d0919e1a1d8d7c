//! Logs: compressed chunks in tables of their own. This file writes them; `read` serves them.

mod read;

use prost::Message;
pub use read::{Chunk, LogFilter, LogPlace};
use sea_orm::{
    ColumnTrait, Condition, DatabaseTransaction, EntityTrait, IntoActiveModel, QueryFilter, QueryOrder, QuerySelect,
    sea_query::OnConflict,
};

use super::{
    System,
    connect::{Connections, begin},
    entities::{
        log_chunk::{self, Column},
        log_source,
    },
};
use crate::{
    bell::Bells,
    domain::{
        Error, Result,
        id::{AttemptId, TaskId},
        log::LogText,
    },
};

pub struct Logs {
    connections: Connections,
    grown: Bells<TaskId>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Kind {
    Output = 0,
    /// A note that the launcher could not get some output.
    Gap = 1,
    /// Stands where output was dropped for the limit. There is at most one per source.
    Cut = 2,
}

/// One replica's output.
#[derive(Debug, Clone)]
pub struct Source {
    pub attempt: AttemptId,
    pub replica: String,
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct SourceState {
    pub position: Vec<u8>,
    pub complete: bool,
}

impl System {
    pub async fn log_source(&self, source: &Source) -> Result<SourceState> {
        let key = (source.attempt.task.0, source.attempt.number, source.replica.clone());
        let row = log_source::Entity::find_by_id(key).one(&self.0.0.logs.connections.readers).await?;
        Ok(row.map(|row| SourceState { position: row.position, complete: row.complete }).unwrap_or_default())
    }

    /// Stores a `gap` note, then `text`, then the source's `state`, all or nothing, and keeps the task's log within
    /// `limit` bytes. Appends to one task must take turns.
    pub async fn append_log(
        &self,
        source: &Source,
        gap: LogText,
        text: LogText,
        state: SourceState,
        limit: u64,
    ) -> Result<()> {
        let logs = &self.0.0.logs;
        let task = source.attempt.task;
        let owned = source.clone();
        let parts = [(Kind::Gap, gap), (Kind::Output, text)].into_iter().filter(|(_, text)| !text.data().is_empty());
        let pack = move || parts.map(|(kind, text)| pack(&owned, kind, &text)).collect::<Result<Vec<_>>>();
        let chunks = tokio::task::spawn_blocking(pack).await.map_err(Error::internal)??;

        let transaction = begin(&logs.connections.writer).await?;
        let last = ends(task).order_by_desc(Column::EndOffset).into_tuple().one(&transaction).await?;
        let mut total: i64 = last.unwrap_or(0);
        for chunk in chunks {
            total += chunk.size;
            let chunk = log_chunk::Model { end_offset: total, ..chunk }.into_active_model();
            log_chunk::Entity::insert(chunk).exec_without_returning(&transaction).await?;
        }
        if total > limit as i64 {
            cut(&transaction, task, total, limit as i64).await?;
        }
        let SourceState { position, complete } = state;
        let (attempt, replica) = (source.attempt.number, source.replica.clone());
        let row = log_source::Model { task_id: task.0, attempt, replica, complete, position }.into_active_model();
        let replace =
            OnConflict::columns([log_source::Column::TaskId, log_source::Column::Attempt, log_source::Column::Replica])
                .update_columns([log_source::Column::Position, log_source::Column::Complete])
                .to_owned();
        log_source::Entity::insert(row).on_conflict(replace).exec_without_returning(&transaction).await?;
        transaction.commit().await?;
        logs.grown.ring(&task);
        Ok(())
    }
}

impl Logs {
    pub(super) fn new(connections: Connections) -> Self {
        Self { connections, grown: Bells::default() }
    }

    /// In small steps, so that the logs of running tasks get their turns at the writer.
    pub(super) async fn remove(&self, task: TaskId) -> Result<()> {
        let writer = &self.connections.writer;
        loop {
            let some: Vec<i64> = ends(task).order_by_asc(Column::EndOffset).limit(100).into_tuple().all(writer).await?;
            let Some(last) = some.last() else { break };
            let some = Condition::all().add(Column::TaskId.eq(task.0)).add(Column::EndOffset.lte(*last));
            log_chunk::Entity::delete_many().filter(some).exec(writer).await?;
        }
        log_source::Entity::delete_many().filter(log_source::Column::TaskId.eq(task.0)).exec(writer).await?;
        Ok(())
    }
}

fn ends(task: TaskId) -> sea_orm::Select<log_chunk::Entity> {
    log_chunk::Entity::find().select_only().column(Column::EndOffset).filter(Column::TaskId.eq(task.0))
}

fn pack(source: &Source, kind: Kind, text: &LogText) -> Result<log_chunk::Model> {
    Ok(log_chunk::Model {
        task_id: source.attempt.task.0,
        end_offset: 0,
        attempt: source.attempt.number,
        replica: source.replica.clone(),
        kind: kind as i32,
        size: text.data().len() as i64,
        lines: text.data().iter().filter(|byte| **byte == b'\n').count() as i64,
        last_time: text.last_time().unwrap_or_default(),
        body: zstd::bulk::compress(&text.encode_to_vec(), 1).map_err(Error::internal)?,
    })
}

/// Keeps the chunks that reach into the first quarter of `limit` or into the newest three quarters. A source's
/// chunks between them give way to one cut. It takes the last one's place, so that a reader among them meets it.
async fn cut(transaction: &DatabaseTransaction, task: TaskId, total: i64, limit: i64) -> Result<()> {
    let head = limit / 4;
    let last_of_head = ends(task).filter(Column::EndOffset.gte(head)).order_by_asc(Column::EndOffset);
    let last_of_head: i64 = last_of_head.into_tuple().one(transaction).await?.unwrap_or(total);
    let between = Condition::all()
        .add(Column::TaskId.eq(task.0))
        .add(Column::EndOffset.between(last_of_head + 1, total - (limit - head)));
    let dropped: Vec<(i64, i32, String, i64, i64)> = ends(task)
        .columns([Column::Attempt, Column::Replica, Column::Size, Column::LastTime])
        .filter(between.clone())
        .order_by_asc(Column::EndOffset)
        .into_tuple()
        .all(transaction)
        .await?;
    let mut cuts = std::collections::HashMap::new();
    for (end_offset, attempt, replica, size, last_time) in dropped {
        let earlier = cuts.get(&(attempt, replica.clone())).map_or(0, |cut: &log_chunk::Model| cut.size);
        let (kind, size, key) = (Kind::Cut as i32, earlier + size, (attempt, replica.clone()));
        let task_id = task.0;
        cuts.insert(
            key,
            log_chunk::Model { task_id, end_offset, attempt, replica, kind, size, lines: 0, last_time, body: vec![] },
        );
    }
    log_chunk::Entity::delete_many().filter(between).exec(transaction).await?;
    for cut in cuts.into_values() {
        log_chunk::Entity::insert(cut.into_active_model()).exec_without_returning(transaction).await?;
    }
    Ok(())
}
