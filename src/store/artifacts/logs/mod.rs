//! Stores tasks' logs as compressed chunks, in tables of their own. This file removes logs. `append.rs` adds to them,
//! `read.rs` serves them, and `bucket_moves.rs` moves their text to a bucket.
//!
//! A job can report metrics and checkpoints by printing them. Those reports are stored in the same database as the
//! logs, so that a report is committed together with the output that it was found in.

mod append;
mod bucket;
mod bucket_moves;
mod group_commit;
mod queries;
mod read;
mod size_limit;

use std::sync::{Arc, OnceLock};

pub use append::{LogAppend, ReplicaLogWriter};
pub use bucket::{LogBucket, LogBucketSettings};
pub use read::{DecodedLogChunk, LogFilter, LogOffset};
use sea_orm::{
    ColumnTrait, Condition, ConnectionTrait, DbBackend, EntityTrait, QueryFilter, QueryOrder, QuerySelect, Set,
    Statement,
};

use self::{
    group_commit::LogCommitter,
    queries::{end_offsets_query, flag_objects_as_maybe_unused},
};
use super::reports;
use crate::{
    domain::{Result, base::id::TaskId},
    store::{
        Store,
        db::{
            bulk_insert::ROWS_PER_STATEMENT,
            connect::ConnectionPools,
            entities::{LogChunkKind, log_chunk, log_chunk::Column, log_source},
            pool::DatabasePool,
        },
        notifications::StoreNotifications,
    },
};

/// How many pages one step of shrinking SQLite's file frees. These pages make 1 MiB, so that on a full disk a step fits
/// in the space that `DiskReserve` releases at a time.
const PAGES_PER_VACUUM: i64 = 256;

/// The connections to the tables that hold logs, reports and the bytes of uploaded code.
pub struct LogDatabase {
    pools: ConnectionPools,
    committer: LogCommitter,
    /// The bucket that the logs of ended attempts move to, if one is configured.
    bucket: OnceLock<LogBucket>,
}

impl Store {
    /// Sets the bucket for the logs of ended attempts. Call this before the store is used.
    pub fn use_log_bucket(&self, settings: &LogBucketSettings) -> Result<()> {
        let bucket = LogBucket::new(settings, self.installation_id())?;
        self.inner.logs.bucket.get_or_init(|| bucket);
        Ok(())
    }
}

impl LogDatabase {
    pub(in crate::store) fn new(pools: ConnectionPools, notifications: Arc<StoreNotifications>) -> Self {
        Self { committer: LogCommitter::start(pools.writer.clone(), notifications), pools, bucket: OnceLock::new() }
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
            let Some(last) = batch.into_tuple::<i64>().all(writer).await?.pop() else {
                return flag_objects_as_maybe_unused(writer, task).await;
            };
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
            object_id: Set(None),
            ..Default::default()
        };
        let make_note = log_chunk::Entity::update_many().set(note);
        for last_offsets in last_offsets.all(self.readers()).await?.chunks(ROWS_PER_STATEMENT) {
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
