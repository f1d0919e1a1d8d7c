//! Logs: compressed chunks in tables of their own. This file writes them, and `read` serves them.
//! What jobs report is kept beside them, since it commits with the output that it was found in.

mod read;

pub use super::metrics::MetricCursor;
use prost::Message;
pub use read::{DecodedLogChunk, LogFilter, LogOffset};
use sea_orm::{
    ColumnTrait, Condition, ConnectionTrait, DbBackend, EntityTrait, IntoActiveModel, QueryFilter, QueryOrder,
    QuerySelect, Set, Statement,
};

use crate::{
    domain::{
        Error, Result,
        artifacts::{log_text::LogText, report},
        base::id::{AttemptId, TaskId},
    },
    store::{
        SystemStore,
        db::{
            bulk_insert::{ROWS_PER_INSERT, upsert_rows},
            connect::ConnectionPools,
            entities::{log_chunk, log_chunk::Column, log_source},
            pool::{DatabasePool, Transaction},
        },
        notifications::ChangeSignal,
    },
};

/// One step of shrinking SQLite's file: 1 MiB, which fits in what the disk reserve gives back at a time.
const PAGES_PER_VACUUM: i64 = 256;

pub struct LogDatabase {
    pools: ConnectionPools,
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum LogChunkKind {
    Output = 0,
    /// A note that the launcher could not get some output.
    Gap = 1,
    /// Stands where output was dropped for the limit. There is at most one per source.
    Dropped = 2,
    /// All that is left of a source's output once that has expired.
    Expired = 3,
}

/// One replica's output.
#[derive(Debug, Clone)]
pub struct ReplicaLogId {
    pub attempt: AttemptId,
    pub replica: String,
}

impl ReplicaLogId {
    pub(super) fn primary_key(&self) -> (uuid::Uuid, i32, String) {
        (self.attempt.task.0, self.attempt.number, self.replica.clone())
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub struct LogCollectionState {
    pub resume_position: Vec<u8>,
    pub is_complete: bool,
}

impl SystemStore {
    pub async fn log_collection_state(&self, source: &ReplicaLogId) -> Result<LogCollectionState> {
        let row = log_source::Entity::find_by_id(source.primary_key()).one(&self.0.0.logs.pools.readers).await?;
        Ok(row
            .map(|row| LogCollectionState { resume_position: row.position, is_complete: row.complete })
            .unwrap_or_default())
    }

    /// Stores a `gap` note, then `text`, then the source's `state`, all or nothing, and keeps the task's log within
    /// `limit` bytes. Appends to one task must take turns. Returns why some of the reports in `text` were left out.
    pub async fn append_log(
        &self,
        source: &ReplicaLogId,
        gap: LogText,
        text: LogText,
        state: LogCollectionState,
        limit: u64,
    ) -> Result<Vec<String>> {
        let logs = &self.0.0.logs;
        let task = source.attempt.task;
        let pending = log_source::Entity::find_by_id(source.primary_key())
            .one(logs.readers())
            .await?
            .filter(|_| gap.data().is_empty());
        let mut pending = pending.map(|row| row.pending).unwrap_or_default();
        let found = report::scan_for_reports(&mut pending, text.data(), state.is_complete);
        let owned = source.clone();
        let parts = [(LogChunkKind::Gap, gap), (LogChunkKind::Output, text)]
            .into_iter()
            .filter(|(_, text)| !text.data().is_empty());
        let pack = move || parts.map(|(kind, text)| compress_chunk(&owned, kind, &text)).collect::<Result<Vec<_>>>();
        let chunks = tokio::task::spawn_blocking(pack).await.map_err(Error::internal)??;

        let transaction = self.begin_log_transaction().await?;
        let last = end_offsets_query(task).order_by_desc(Column::EndOffset).into_tuple().one(&transaction).await?;
        let mut total: i64 = last.unwrap_or(0);
        for chunk in chunks {
            total += chunk.size;
            let chunk = log_chunk::Model { end_offset: total, ..chunk }.into_active_model();
            log_chunk::Entity::insert(chunk).exec_without_returning(&transaction).await?;
        }
        if total > limit as i64 {
            drop_middle_of_log(&transaction, task, total, limit as i64).await?;
        }
        let LogCollectionState { resume_position: position, is_complete: complete } = state;
        let (attempt, replica) = (source.attempt.number, source.replica.clone());
        upsert_rows(
            &transaction,
            vec![log_source::Model { task_id: task.0, attempt, replica, complete, position, pending }],
        )
        .await?;
        let refusals = super::reports::store_reports(&transaction, source, found).await?;
        transaction.commit().await?;
        self.0.0.notifications.notify_all_servers(ChangeSignal::LogAppended(task));
        Ok(refusals)
    }
}

impl LogDatabase {
    pub(crate) fn new(connections: ConnectionPools) -> Self {
        Self { pools: connections }
    }

    pub(crate) fn writer(&self) -> &DatabasePool {
        &self.pools.writer
    }

    pub(crate) fn readers(&self) -> &DatabasePool {
        &self.pools.readers
    }

    /// In small steps, so that the logs of running tasks get their turns at the writer.
    async fn remove_chunks(&self, task: TaskId, which: Condition) -> Result<()> {
        let writer = &self.pools.writer;
        loop {
            let some = end_offsets_query(task).filter(which.clone()).order_by_asc(Column::EndOffset).limit(100);
            let Some(last) = some.into_tuple::<i64>().all(writer).await?.pop() else { return Ok(()) };
            let some = which.clone().add(Column::TaskId.eq(task.0)).add(Column::EndOffset.lte(last));
            log_chunk::Entity::delete_many().filter(some).exec(writer).await?;
        }
    }

    /// Each source's last chunk becomes a note, so that no reader takes the log for empty.
    pub(crate) async fn expire_task_log(&self, task: TaskId) -> Result<()> {
        let lasts =
            log_chunk::Entity::find().select_only().expr(Column::EndOffset.max()).filter(Column::TaskId.eq(task.0));
        let lasts = lasts.group_by(Column::Attempt).group_by(Column::Replica).into_tuple::<i64>();
        let (kind, lines, body) = (Set(LogChunkKind::Expired as i32), Set(0), Set(Vec::new()));
        let note =
            log_chunk::Entity::update_many().set(log_chunk::ActiveModel { kind, lines, body, ..Default::default() });
        for lasts in lasts.all(self.readers()).await?.chunks(ROWS_PER_INSERT) {
            let these = note.clone().filter(Column::TaskId.eq(task.0)).filter(Column::EndOffset.is_in(lasts.to_vec()));
            these.exec(self.writer()).await?;
        }
        self.remove_chunks(task, Condition::all().add(Column::Kind.ne(LogChunkKind::Expired as i32))).await?;
        self.return_free_pages().await
    }

    pub(crate) async fn remove_log_and_reports(&self, task: TaskId) -> Result<()> {
        let writer = &self.pools.writer;
        self.remove_chunks(task, Condition::all()).await?;
        log_source::Entity::delete_many().filter(log_source::Column::TaskId.eq(task.0)).exec(writer).await?;
        super::reports::remove_reports(writer, task).await?;
        self.return_free_pages().await
    }

    /// Shrinks SQLite's file by the pages that deletions have freed, so that the rest of the machine can use them.
    pub(crate) async fn return_free_pages(&self) -> Result<()> {
        let writer = &self.pools.writer;
        if writer.get_database_backend() != DbBackend::Sqlite {
            return Ok(());
        }
        let query = "SELECT freelist_count * (auto_vacuum = 2) FROM pragma_freelist_count, pragma_auto_vacuum";
        let row = writer.query_one_raw(Statement::from_string(DbBackend::Sqlite, query)).await?;
        let free_pages: i64 = row.map(|row| row.try_get_by_index(0)).transpose()?.unwrap_or(0);
        for _ in 0..free_pages / PAGES_PER_VACUUM {
            // The checkpoint is what shortens the file. Without it, each step would also make the log longer.
            let step = format!("PRAGMA incremental_vacuum({PAGES_PER_VACUUM}); PRAGMA wal_checkpoint(PASSIVE)");
            writer.execute_unprepared(&step).await?;
        }
        Ok(())
    }
}

fn end_offsets_query(task: TaskId) -> sea_orm::Select<log_chunk::Entity> {
    log_chunk::Entity::find().select_only().column(Column::EndOffset).filter(Column::TaskId.eq(task.0))
}

fn compress_chunk(source: &ReplicaLogId, kind: LogChunkKind, text: &LogText) -> Result<log_chunk::Model> {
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
async fn drop_middle_of_log(transaction: &Transaction, task: TaskId, total: i64, limit: i64) -> Result<()> {
    let head = limit / 4;
    let last_of_head = end_offsets_query(task).filter(Column::EndOffset.gte(head)).order_by_asc(Column::EndOffset);
    let last_of_head: i64 = last_of_head.into_tuple().one(transaction).await?.unwrap_or(total);
    let between = Condition::all()
        .add(Column::TaskId.eq(task.0))
        .add(Column::EndOffset.between(last_of_head + 1, total - (limit - head)));
    let dropped: Vec<(i64, i32, String, i64, i64)> = end_offsets_query(task)
        .columns([Column::Attempt, Column::Replica, Column::Size, Column::LastTime])
        .filter(between.clone())
        .order_by_asc(Column::EndOffset)
        .into_tuple()
        .all(transaction)
        .await?;
    let mut cuts = std::collections::HashMap::new();
    for (end_offset, attempt, replica, size, last_time) in dropped {
        let earlier = cuts.get(&(attempt, replica.clone())).map_or(0, |cut: &log_chunk::Model| cut.size);
        let (kind, size, key) = (LogChunkKind::Dropped as i32, earlier + size, (attempt, replica.clone()));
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
