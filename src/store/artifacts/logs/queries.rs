//! Statements that several parts of the log store share.

use sea_orm::{ColumnTrait, ConnectionTrait, EntityTrait, QueryFilter, QuerySelect, Select, Set};

use crate::{
    domain::{Result, base::id::TaskId},
    store::db::entities::{log_chunk, log_chunk::Column, log_object},
};

/// Selects the `end_offset` of each of the task's chunks, which is the size of the log up to the end of that chunk.
pub fn end_offsets_query(task: TaskId) -> Select<log_chunk::Entity> {
    log_chunk::Entity::find().select_only().column(Column::EndOffset).filter(Column::TaskId.eq(task.0))
}

/// Sets `may_be_unused` on the task's objects in the bucket, so that each is deleted if no chunk refers to it any more.
/// Call this in the transaction that removes chunks, or after that transaction.
pub async fn flag_objects_as_maybe_unused(connection: &impl ConnectionTrait, task: TaskId) -> Result<()> {
    let mark = log_object::ActiveModel { may_be_unused: Set(true), ..Default::default() };
    log_object::Entity::update_many().set(mark).filter(log_object::Column::TaskId.eq(task.0)).exec(connection).await?;
    Ok(())
}
