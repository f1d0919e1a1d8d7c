//! Finds the row of a code upload.

use jiff::Timestamp;
use sea_orm::{ColumnTrait, ConnectionTrait, EntityTrait, QueryFilter, QueryOrder, Set};

use crate::{
    domain::Result,
    store::db::entities::{code_upload, code_upload::Column},
};

/// Finds the upload that belongs to `owner` and has the id `code`. An upload counts only if all its chunks are stored.
pub async fn find_complete_upload(
    connection: &impl ConnectionTrait,
    owner: &str,
    code: &str,
) -> Result<Option<code_upload::Model>> {
    let query = code_upload::Entity::find()
        .filter(Column::IsComplete.eq(true))
        .filter(Column::Owner.eq(owner))
        .filter(Column::Code.eq(code))
        .order_by_asc(Column::Id);
    Ok(query.one(connection).await?)
}

/// Records that the upload which belongs to `owner` and has the id `code` was in use until `now`.
pub async fn record_upload_use(
    connection: &impl ConnectionTrait,
    owner: &str,
    code: &str,
    now: Timestamp,
) -> Result<()> {
    let Some(upload) = find_complete_upload(connection, owner, code).await? else { return Ok(()) };
    let row = code_upload::ActiveModel { use_time: Set(now.as_millisecond()), ..Default::default() };
    code_upload::Entity::update_many().set(row).filter(code_upload::Column::Id.eq(upload.id)).exec(connection).await?;
    Ok(())
}
