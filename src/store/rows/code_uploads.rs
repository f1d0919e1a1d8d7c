//! Finds the row of a code upload.

use jiff::Timestamp;
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, Set};

use crate::{
    domain::Result,
    store::db::{
        entities::{code_upload, code_upload::Column},
        row_source::RowSource,
        writer_connection::WriterTransaction,
    },
};

/// Finds the upload that belongs to `owner` and has the id `code`. An upload counts only if all its chunks are stored.
pub async fn find_complete_upload(
    connection: &impl RowSource,
    owner: &str,
    code: &str,
) -> Result<Option<code_upload::Model>> {
    let query = code_upload::Entity::find()
        .filter(Column::IsComplete.eq(true))
        .filter(Column::Owner.eq(owner))
        .filter(Column::Code.eq(code))
        .order_by_asc(Column::Id);
    Ok(connection.models(query.limit(1)).await?.pop())
}

/// Records that the upload which belongs to `owner` and has the id `code` was in use until `now`.
pub async fn record_upload_use(
    transaction: &WriterTransaction<'_>,
    owner: &str,
    code: &str,
    now: Timestamp,
) -> Result<()> {
    let Some(upload) = find_complete_upload(transaction, owner, code).await? else { return Ok(()) };
    let row = code_upload::ActiveModel { use_time: Set(now.as_millisecond()), ..Default::default() };
    transaction.execute(code_upload::Entity::update_many().set(row).filter(Column::Id.eq(upload.id))).await.map(drop)
}
