//! Writes and removes tasks' logs, which are compressed chunks in tables of their own. `read.rs` serves them.
//!
//! A job can report metrics and checkpoints by printing them. Those reports are stored in the same database as the
//! logs, so that a report is committed together with the output that it was found in.

mod read;

use std::collections::HashMap;

use prost::Message;
pub use read::{DecodedLogChunk, LogFilter, LogOffset};
use sea_orm::{
    ColumnTrait, Condition, ConnectionTrait, DbBackend, EntityTrait, IntoActiveModel, QueryFilter, QueryOrder,
    QuerySelect, Set, Statement,
};

use super::{replica_log_id::ReplicaLogId, reports};
use crate::{
    domain::{
        Error, Result,
        artifacts::{log_text::LogText, report},
        base::id::TaskId,
    },
    store::{
        SystemStore,
        db::{
            bulk_insert::{ROWS_PER_INSERT, upsert_rows},
            connect::ConnectionPools,
            entities::{LogChunkKind, log_chunk, log_chunk::Column, log_source},
            pool::{DatabasePool, Transaction},
        },
        notifications::change_signal::ChangeSignal,
    },
};

/// How many pages one step of shrinking SQLite's file frees. These pages make 1 MiB, so that on a full disk a step fits
/// in the space that `DiskReserve` releases at a time.
const PAGES_PER_VACUUM: i64 = 256;

/// The connections to the tables that hold logs, reports and the bytes of uploaded code.
pub struct LogDatabase {
    pools: ConnectionPools,
}

/// How far one replica's output has been collected.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct LogCollectionState {
    /// Where collection resumes, in a form that only the launcher can read.
    pub resume_position: Vec<u8>,
    /// Whether all of the replica's output has been stored.
    pub is_complete: bool,
}

impl SystemStore {
    pub async fn log_collection_state(&self, source: &ReplicaLogId) -> Result<LogCollectionState> {
        let row =
            log_source::Entity::find_by_id(source.primary_key()).one(&self.store.inner.logs.pools.readers).await?;
        Ok(row
            .map(|row| LogCollectionState { resume_position: row.position, is_complete: row.complete })
            .unwrap_or_default())
    }

    /// Appends a replica's output to its task's log, and keeps that log within `limit` bytes.
    ///
    /// One transaction stores `gap` (a note about missing output, which may be empty), then `text`, then the replica's
    /// `state`. The caller must not run two appends to one task at once. Returns the reason for each report in `text`
    /// that was refused.
    pub async fn append_log(
        &self,
        source: &ReplicaLogId,
        gap: LogText,
        text: LogText,
        state: LogCollectionState,
        limit: u64,
    ) -> Result<Vec<String>> {
        let logs = &self.store.inner.logs;
        let task = source.attempt.task;

        // A report may have begun in the previous text, but cannot continue across a gap.
        let source_row = log_source::Entity::find_by_id(source.primary_key()).one(logs.readers()).await?;
        let output_time = text.last_time().or(source_row.as_ref().and_then(|row| row.output_time));
        let mut pending = source_row.filter(|_| gap.data().is_empty()).map(|row| row.pending).unwrap_or_default();
        let reports = report::scan_for_reports(&mut pending, text.data(), state.is_complete);

        let owned_source = source.clone();
        let parts = [(LogChunkKind::Gap, gap), (LogChunkKind::Output, text)]
            .into_iter()
            .filter(|(_, text)| !text.data().is_empty());
        let compress =
            move || parts.map(|(kind, text)| compress_chunk(&owned_source, kind, &text)).collect::<Result<Vec<_>>>();
        let chunks = tokio::task::spawn_blocking(compress).await.map_err(Error::internal)??;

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

        let source_row = log_source::Model {
            task_id: task.0,
            attempt: source.attempt.number,
            replica: source.replica.clone(),
            complete: state.is_complete,
            position: state.resume_position,
            pending,
            output_time,
        };
        upsert_rows(&transaction, vec![source_row]).await?;
        let refusals = reports::store_reports(&transaction, source, reports).await?;
        transaction.commit().await?;

        self.store.inner.notifications.notify_all_servers(ChangeSignal::LogAppended(task));
        Ok(refusals)
    }
}

impl LogDatabase {
    pub(in crate::store) fn new(pools: ConnectionPools) -> Self {
        Self { pools }
    }

    pub(in crate::store) fn writer(&self) -> &DatabasePool {
        &self.pools.writer
    }

    pub(in crate::store) fn readers(&self) -> &DatabasePool {
        &self.pools.readers
    }

    /// Deletes the task's chunks that meet `condition`, in small steps so that appends to the logs of running tasks are
    /// not held up for long.
    async fn remove_chunks(&self, task: TaskId, condition: Condition) -> Result<()> {
        let writer = &self.pools.writer;
        loop {
            let batch = end_offsets_query(task).filter(condition.clone()).order_by_asc(Column::EndOffset).limit(100);
            let Some(last) = batch.into_tuple::<i64>().all(writer).await?.pop() else { return Ok(()) };
            let batch = condition.clone().add(Column::TaskId.eq(task.0)).add(Column::EndOffset.lte(last));
            log_chunk::Entity::delete_many().filter(batch).exec(writer).await?;
        }
    }

    /// Removes a task's output. Each replica's last chunk becomes a note which says that the output has expired, so
    /// that no reader thinks that the task printed nothing.
    pub(in crate::store) async fn expire_task_log(&self, task: TaskId) -> Result<()> {
        let last_offsets =
            log_chunk::Entity::find().select_only().expr(Column::EndOffset.max()).filter(Column::TaskId.eq(task.0));
        let last_offsets = last_offsets.group_by(Column::Attempt).group_by(Column::Replica).into_tuple::<i64>();
        let note = log_chunk::ActiveModel {
            kind: Set(LogChunkKind::Expired),
            lines: Set(0),
            body: Set(Vec::new()),
            ..Default::default()
        };
        let make_note = log_chunk::Entity::update_many().set(note);
        for last_offsets in last_offsets.all(self.readers()).await?.chunks(ROWS_PER_INSERT) {
            let update = make_note
                .clone()
                .filter(Column::TaskId.eq(task.0))
                .filter(Column::EndOffset.is_in(last_offsets.to_vec()));
            update.exec(self.writer()).await?;
        }

        self.remove_chunks(task, Condition::all().add(Column::Kind.ne(LogChunkKind::Expired))).await?;
        self.return_free_pages().await
    }

    pub(in crate::store) async fn remove_log_and_reports(&self, task: TaskId) -> Result<()> {
        let writer = &self.pools.writer;
        self.remove_chunks(task, Condition::all()).await?;
        log_source::Entity::delete_many().filter(log_source::Column::TaskId.eq(task.0)).exec(writer).await?;
        reports::remove_reports(writer, task).await?;
        self.return_free_pages().await
    }

    /// Shrinks SQLite's file by the pages that deletions have freed, so that the rest of the machine can use the space.
    pub(in crate::store) async fn return_free_pages(&self) -> Result<()> {
        let writer = &self.pools.writer;
        if writer.get_database_backend() != DbBackend::Sqlite {
            return Ok(());
        }
        let query = "SELECT freelist_count * (auto_vacuum = 2) FROM pragma_freelist_count, pragma_auto_vacuum";
        let row = writer.query_one_raw(Statement::from_string(DbBackend::Sqlite, query)).await?;
        let free_pages: i64 = row.map(|row| row.try_get_by_index(0)).transpose()?.unwrap_or(0);
        for _ in 0..free_pages / PAGES_PER_VACUUM {
            // SQLite shortens the file only at a WAL checkpoint. Without the checkpoint, each step would also make the
            // write-ahead log longer.
            let step = format!("PRAGMA incremental_vacuum({PAGES_PER_VACUUM}); PRAGMA wal_checkpoint(PASSIVE)");
            writer.execute_unprepared(&step).await?;
        }
        Ok(())
    }
}

/// Selects the `end_offset` of each of the task's chunks, which is the size of the log up to the end of that chunk.
fn end_offsets_query(task: TaskId) -> sea_orm::Select<log_chunk::Entity> {
    log_chunk::Entity::find().select_only().column(Column::EndOffset).filter(Column::TaskId.eq(task.0))
}

/// Builds a chunk's row. The caller sets its `end_offset`.
fn compress_chunk(source: &ReplicaLogId, kind: LogChunkKind, text: &LogText) -> Result<log_chunk::Model> {
    Ok(log_chunk::Model {
        task_id: source.attempt.task.0,
        end_offset: 0,
        attempt: source.attempt.number,
        replica: source.replica.clone(),
        kind,
        size: text.data().len() as i64,
        lines: text.data().iter().filter(|byte| **byte == b'\n').count() as i64,
        last_time: text.last_time().unwrap_or_default(),
        body: zstd::bulk::compress(&text.encode_to_vec(), 1).map_err(Error::internal)?,
    })
}

/// Shrinks a log of `total` bytes to about `limit`, by dropping its middle.
///
/// A quarter of `limit` goes to the start of the log, and three quarters go to its end. Every chunk that overlaps one
/// of those two parts is kept. Each replica's chunks in between are replaced by one `Dropped` marker. The marker takes
/// the offset of the last chunk that it replaces, so that a reader whose cursor is among the dropped chunks still gets
/// the marker.
async fn drop_middle_of_log(transaction: &Transaction, task: TaskId, total: i64, limit: i64) -> Result<()> {
    let head_bytes = limit / 4;
    let last_of_head =
        end_offsets_query(task).filter(Column::EndOffset.gte(head_bytes)).order_by_asc(Column::EndOffset);
    let last_of_head: i64 = last_of_head.into_tuple().one(transaction).await?.unwrap_or(total);
    let between = Condition::all()
        .add(Column::TaskId.eq(task.0))
        .add(Column::EndOffset.between(last_of_head + 1, total - (limit - head_bytes)));
    let dropped: Vec<(i64, i32, String, i64, i64)> = end_offsets_query(task)
        .columns([Column::Attempt, Column::Replica, Column::Size, Column::LastTime])
        .filter(between.clone())
        .order_by_asc(Column::EndOffset)
        .into_tuple()
        .all(transaction)
        .await?;

    let mut markers = HashMap::<_, log_chunk::Model>::new();
    for (end_offset, attempt, replica, size, last_time) in dropped {
        let key = (attempt, replica.clone());
        let earlier_size = markers.get(&key).map_or(0, |marker| marker.size);
        let marker = log_chunk::Model {
            task_id: task.0,
            end_offset,
            attempt,
            replica,
            kind: LogChunkKind::Dropped,
            size: earlier_size + size,
            lines: 0,
            last_time,
            body: vec![],
        };
        markers.insert(key, marker);
    }

    log_chunk::Entity::delete_many().filter(between).exec(transaction).await?;
    for marker in markers.into_values() {
        log_chunk::Entity::insert(marker.into_active_model()).exec_without_returning(transaction).await?;
    }
    Ok(())
}
