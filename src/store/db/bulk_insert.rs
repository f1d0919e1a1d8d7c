//! Inserts many rows with few statements.

use sea_orm::{
    ActiveModelTrait, ConnectionTrait, EntityTrait, IntoActiveModel, Iterable, PrimaryKeyToColumn, QueryTrait,
    sea_query::{InsertStatement, OnConflict},
};

use super::pool::Transaction;
use crate::domain::Result;

/// Keeps a statement well below both databases' limits on parameters.
pub const ROWS_PER_STATEMENT: usize = 256;
/// Up to this many rows go into a single statement, even if their number is not a power of two.
const MAX_EXACT_SIZE_ROWS: usize = 32;

/// Splits `rows` into inserts. The number of rows in each insert is either at most `MAX_EXACT_SIZE_ROWS` or a power of
/// two. There are then few distinct statements, so a connection can usually reuse a prepared statement.
fn split_into_inserts<A: ActiveModelTrait>(
    rows: Vec<impl IntoActiveModel<A>>,
) -> impl Iterator<Item = InsertStatement> {
    let mut rows = rows.into_iter().map(IntoActiveModel::into_active_model);
    std::iter::from_fn(move || {
        let power = 1 << rows.len().min(ROWS_PER_STATEMENT).checked_ilog2()?;
        let count = power.max(rows.len().min(MAX_EXACT_SIZE_ROWS));
        Some(A::Entity::insert_many(rows.by_ref().take(count)).into_query())
    })
}

pub async fn insert_rows<A: ActiveModelTrait>(
    transaction: &Transaction,
    rows: Vec<impl IntoActiveModel<A>>,
) -> Result<()> {
    for insert in Vec::from_iter(split_into_inserts(rows)) {
        transaction.execute(&insert).await?;
    }
    Ok(())
}

/// Inserts `rows`, and replaces any stored row that has the same primary key.
pub async fn upsert_rows<A: ActiveModelTrait>(
    transaction: &Transaction,
    rows: Vec<impl IntoActiveModel<A>>,
) -> Result<()> {
    let key = <A::Entity as EntityTrait>::PrimaryKey::iter().map(PrimaryKeyToColumn::into_column);
    let other_columns = <A::Entity as EntityTrait>::Column::iter()
        .filter(|column| <A::Entity as EntityTrait>::PrimaryKey::from_column(*column).is_none());
    let conflict = OnConflict::columns(key).update_columns(other_columns).to_owned();
    for mut insert in Vec::from_iter(split_into_inserts(rows)) {
        transaction.execute(insert.on_conflict(conflict.clone())).await?;
    }
    Ok(())
}
