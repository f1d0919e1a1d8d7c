//! Moves the logs of ended attempts to the bucket, and deletes the objects that no chunk refers to any more.
//!
//! The bucket may be down, and the server may crash between any two steps. So a move has three steps:
//!
//! 1. The object is recorded in `log_object`, with the flag `may_be_unused`.
//! 2. The object is written to the bucket.
//! 3. One commit makes the chunks refer to the object, and empties their bodies.
//!
//! Until the last step the database has the whole log. If the move stops before that step, the flag leads to the
//! object's deletion, and the next try writes an object with a new name. Removing a task's chunks flags the task's
//! objects too. Only recorded objects are ever deleted, so the bucket is never listed.
//!
//! The leader must not run `delete_unused_log_objects` while it runs `move_ended_logs`, because an object is unused
//! until the last step of its move.

use std::collections::HashSet;

use futures::{StreamExt, TryStreamExt, stream};
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, Set};
use uuid::Uuid;

use super::bucket::{LogBucket, LogObjectKey};
use crate::{
    domain::Result,
    store::{
        SystemStore,
        db::{
            bulk_insert::insert_rows,
            bulk_update::{RowUpdate, update_rows},
            entities::{LogChunkKind, attempt, log_chunk, log_object, log_source},
            padded_list::in_padded_list,
            pool::Transaction,
        },
    },
};

/// How many attempts are moved at once, or how many objects are deleted at once.
const CONCURRENT_REQUESTS: usize = 4;
/// How many attempts or objects one query finds.
const ROWS_PER_PAGE: u64 = 256;
/// How many chunks one query reads.
const CHUNKS_PER_QUERY: u64 = 32;
/// An object is full once it has this many bytes or this many chunks.
const FULL_OBJECT_BYTES: usize = 8 << 20;
const FULL_OBJECT_CHUNKS: usize = 4096;

/// An attempt, as its task's id and its number.
type AttemptKey = (Uuid, i32);

/// An object that is being filled, with the updates that will make its chunks refer to it.
struct NewLogObject {
    key: LogObjectKey,
    contents: Vec<u8>,
    chunk_updates: Vec<RowUpdate<log_chunk::ActiveModel>>,
}

impl NewLogObject {
    fn add_chunk(&mut self, chunk: log_chunk::Model) {
        let start = self.contents.len() as i32;
        self.contents.extend(chunk.body);
        self.chunk_updates.push(RowUpdate {
            // The kind is compared too, because a `Dropped` or `Expired` chunk may have replaced the chunk meanwhile.
            expected: log_chunk::ActiveModel {
                task_id: Set(chunk.task_id),
                end_offset: Set(chunk.end_offset),
                kind: Set(chunk.kind),
                ..Default::default()
            },
            changes: log_chunk::ActiveModel {
                body: Set(Vec::new()),
                object_id: Set(Some(self.key.object)),
                object_start: Set(start),
                object_end: Set(self.contents.len() as i32),
                ..Default::default()
            },
        });
    }

    fn is_full(&self) -> bool {
        self.contents.len() >= FULL_OBJECT_BYTES || self.chunk_updates.len() >= FULL_OBJECT_CHUNKS
    }
}

/// Sets or clears an object's flag. Either way, it locks the object's row until `transaction` ends.
async fn set_may_be_unused(transaction: &Transaction, key: LogObjectKey, may_be_unused: bool) -> Result<()> {
    let expected = log_object::ActiveModel { task_id: Set(key.task), id: Set(key.object), ..Default::default() };
    let changes = log_object::ActiveModel { may_be_unused: Set(may_be_unused), ..Default::default() };
    update_rows(transaction, vec![RowUpdate { expected, changes }]).await.map(drop)
}

impl SystemStore {
    /// Returns the bucket for logs, if one is configured.
    pub fn log_bucket(&self) -> Option<&LogBucket> {
        self.store.inner.logs.bucket.get()
    }

    /// Asks the bucket for one object, and changes nothing. Returns `false` if the object should exist but does not.
    pub async fn probe_log_bucket(&self, bucket: &LogBucket) -> Result<bool> {
        let in_use = log_object::Entity::find().filter(log_object::Column::MayBeUnused.eq(false));
        let object = in_use.one(self.store.inner.logs.readers()).await?;
        let key = object.as_ref().map(|row| LogObjectKey { task: row.task_id, object: row.id });
        let exists = bucket.exists(key.unwrap_or(LogObjectKey { task: Uuid::nil(), object: Uuid::nil() })).await?;
        Ok(exists || object.is_none())
    }

    /// Moves the logs of all attempts that have ended to the bucket.
    pub async fn move_ended_logs(&self, bucket: &LogBucket) -> Result<()> {
        use log_source::Column::{Attempt, IsInBucket, TaskId};
        let logs = &self.store.inner.logs;
        let mut after_task = Uuid::nil();
        loop {
            let unmoved = log_source::Entity::find().filter(IsInBucket.eq(false)).filter(TaskId.gt(after_task));
            let unmoved = unmoved.select_only().columns([TaskId, Attempt]).distinct().order_by_asc(TaskId);
            let attempts: Vec<AttemptKey> = unmoved.limit(ROWS_PER_PAGE).into_tuple().all(logs.readers()).await?;
            let Some((last_task, _)) = attempts.last() else { return Ok(()) };
            after_task = *last_task;

            let live_attempts = self.live_attempts_among(&attempts).await?;
            let ended = Vec::from_iter(attempts.into_iter().filter(|attempt| !live_attempts.contains(attempt)));
            let move_log = |attempt| self.move_attempt_log(bucket, attempt);
            stream::iter(ended).map(Ok).try_for_each_concurrent(CONCURRENT_REQUESTS, move_log).await?;
            logs.return_free_pages().await?;
        }
    }

    /// Returns the attempts that have not ended, among all attempts of the tasks of `attempts`.
    async fn live_attempts_among(&self, attempts: &[AttemptKey]) -> Result<HashSet<AttemptKey>> {
        use attempt::Column::{Number, Outcome, TaskId};
        let tasks = Vec::from_iter(attempts.iter().map(|(task, _)| *task));
        let live = attempt::Entity::find().filter(in_padded_list(TaskId, &tasks)).filter(Outcome.is_null());
        let live = live.select_only().columns([TaskId, Number]).into_tuple::<AttemptKey>();
        Ok(live.all(&self.store.inner.list_readers).await?.into_iter().collect())
    }

    async fn move_attempt_log(&self, bucket: &LogBucket, (task, number): AttemptKey) -> Result<()> {
        let mut after_offset = 0;
        loop {
            let object = self.fill_next_object((task, number), &mut after_offset).await?;
            let is_last = !object.is_full();
            if !object.chunk_updates.is_empty() {
                let transaction = self.begin_log_transaction().await?;
                let row = log_object::Model { task_id: task, id: object.key.object, may_be_unused: true };
                insert_rows(&transaction, vec![row]).await?;
                transaction.commit().await?;
                bucket.put(object.key, object.contents).await?;
            }

            let transaction = self.begin_log_transaction().await?;
            // This write only locks the object's row. The flag stays set, because the chunks may have been removed
            // while the object was written.
            set_may_be_unused(&transaction, object.key, true).await?;
            update_rows(&transaction, object.chunk_updates).await?;
            if is_last {
                let moved = log_source::ActiveModel { is_in_bucket: Set(true), ..Default::default() };
                let sources = log_source::Entity::update_many().set(moved).filter(log_source::Column::TaskId.eq(task));
                sources.filter(log_source::Column::Attempt.eq(number)).exec(&transaction).await?;
                return Ok(transaction.commit().await?);
            }
            transaction.commit().await?;
        }
    }

    /// Reads the attempt's next chunks whose bodies are still in the database, until they fill an object or none is
    /// left. Moves `after_offset` past those chunks.
    async fn fill_next_object(&self, (task, number): AttemptKey, after_offset: &mut i64) -> Result<NewLogObject> {
        use log_chunk::Column::{Attempt, EndOffset, Kind, ObjectId, TaskId};
        let key = LogObjectKey { task, object: Uuid::new_v4() };
        let mut object = NewLogObject { key, contents: Vec::new(), chunk_updates: Vec::new() };
        while !object.is_full() {
            let unmoved = log_chunk::Entity::find()
                .filter(TaskId.eq(task))
                .filter(Attempt.eq(number))
                .filter(EndOffset.gt(*after_offset))
                .filter(Kind.is_in([LogChunkKind::Output, LogChunkKind::Gap]))
                .filter(ObjectId.is_null())
                .order_by_asc(EndOffset);
            let chunks = unmoved.limit(CHUNKS_PER_QUERY).all(self.store.inner.logs.readers()).await?;
            let Some(last) = chunks.last() else { break };
            *after_offset = last.end_offset;
            chunks.into_iter().for_each(|chunk| object.add_chunk(chunk));
        }
        Ok(object)
    }

    /// Checks each object that `may_be_unused`, and deletes it from the bucket if no chunk refers to it.
    pub async fn delete_unused_log_objects(&self, bucket: &LogBucket) -> Result<()> {
        let mut has_more = true;
        while has_more {
            let flagged = log_object::Entity::find().filter(log_object::Column::MayBeUnused.eq(true));
            let objects = flagged.limit(ROWS_PER_PAGE).all(self.store.inner.logs.readers()).await?;
            has_more = objects.len() as u64 == ROWS_PER_PAGE;
            let check = |row: log_object::Model| {
                self.delete_object_if_unused(bucket, LogObjectKey { task: row.task_id, object: row.id })
            };
            stream::iter(objects).map(Ok).try_for_each_concurrent(CONCURRENT_REQUESTS, check).await?;
        }
        Ok(())
    }

    async fn delete_object_if_unused(&self, bucket: &LogBucket, key: LogObjectKey) -> Result<()> {
        use log_chunk::Column::{EndOffset, ObjectId, TaskId};
        // The row's lock makes this check wait for a move whose commit is still under way after its connection broke.
        let transaction = self.begin_log_transaction().await?;
        set_may_be_unused(&transaction, key, false).await?;
        let referring_chunks = log_chunk::Entity::find().filter(TaskId.eq(key.task)).filter(ObjectId.eq(key.object));
        if referring_chunks.select_only().column(EndOffset).into_tuple::<i64>().one(&transaction).await?.is_some() {
            return Ok(transaction.commit().await?);
        }

        // The rollback keeps the flag set until the object is gone.
        drop(transaction);
        bucket.delete(key).await?;
        log_object::Entity::delete_by_id((key.task, key.object)).exec(self.store.inner.logs.writer()).await?;
        Ok(())
    }
}
