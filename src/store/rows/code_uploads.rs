//! Finds the row of a code upload.

use sea_orm::{ColumnTrait, ConnectionTrait, EntityTrait, QueryFilter, QueryOrder};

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
