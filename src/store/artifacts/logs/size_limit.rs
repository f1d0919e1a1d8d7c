//! Keeps a task's log within its size limit.

use std::collections::HashMap;

use sea_orm::{ColumnTrait, Condition, EntityTrait, QueryFilter, QueryOrder, QuerySelect};

use super::queries::{end_offsets_query, flag_objects_as_maybe_unused};
use crate::{
    domain::{Result, base::id::TaskId},
    store::db::{
        bulk_insert::insert_rows,
        entities::{LogChunkKind, log_chunk, log_chunk::Column},
        pool::Transaction,
    },
};

/// Shrinks a log of `total` bytes to about `limit`, by dropping its middle.
///
/// A quarter of `limit` goes to the start of the log, and three quarters go to its end. Every chunk that overlaps one
/// of those two parts is kept. Each replica's chunks in between are replaced by one `Dropped` marker. The marker takes
/// the offset of the last chunk that it replaces, so that a reader whose cursor is among the dropped chunks still gets
/// the marker.
pub async fn drop_middle_of_log(transaction: &Transaction, task: TaskId, total: i64, limit: i64) -> Result<()> {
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
            last_time,
            ..Default::default()
        };
        markers.insert(key, marker);
    }

    // A move to the bucket locks the objects' rows before the chunks' rows too, so the two cannot deadlock.
    flag_objects_as_maybe_unused(transaction, task).await?;
    log_chunk::Entity::delete_many().filter(between).exec(transaction).await?;
    insert_rows(transaction, markers.into_values().collect()).await
}
