//! Many rows in few statements.

use sea_orm::{
    ActiveModelTrait, ConnectionTrait, DbBackend, EntityTrait, IntoActiveModel, Iterable, PrimaryKeyToColumn,
    QueryTrait, Statement,
    sea_query::{InsertStatement, OnConflict},
};

use super::pool::Transaction;
use crate::domain::Result;

/// Keeps a statement well below both databases' limits on parameters.
pub const ROWS_PER_INSERT: usize = 256;

/// Each has a power of two of rows. So there are few different ones, and a connection has them prepared already.
fn parts<A: ActiveModelTrait>(rows: Vec<impl IntoActiveModel<A>>) -> impl Iterator<Item = InsertStatement> {
    let mut rows = rows.into_iter().map(IntoActiveModel::into_active_model);
    std::iter::from_fn(move || {
        let count = 1 << rows.len().min(ROWS_PER_INSERT).checked_ilog2()?;
        Some(A::Entity::insert_many(rows.by_ref().take(count)).into_query())
    })
}

pub fn statements<A: ActiveModelTrait>(
    backend: DbBackend,
    rows: Vec<impl IntoActiveModel<A>>,
) -> impl Iterator<Item = Statement> {
    parts(rows).map(move |part| {
        let mut statement = backend.build(&part);
        if backend == DbBackend::Sqlite {
            // A failure ends the transaction anyway. Told so, SQLite does not copy each page to undo the statement alone.
            statement.sql.insert_str("INSERT".len(), " OR FAIL");
        }
        statement
    })
}

pub async fn insert<A: ActiveModelTrait>(transaction: &Transaction, rows: Vec<impl IntoActiveModel<A>>) -> Result<()> {
    run(transaction, statements(transaction.get_database_backend(), rows).collect()).await
}

/// Inserts `rows`, each in place of any that has its key.
pub async fn replace<A: ActiveModelTrait>(transaction: &Transaction, rows: Vec<impl IntoActiveModel<A>>) -> Result<()> {
    let key = <A::Entity as EntityTrait>::PrimaryKey::iter().map(PrimaryKeyToColumn::into_column);
    let rest = <A::Entity as EntityTrait>::Column::iter()
        .filter(|column| <A::Entity as EntityTrait>::PrimaryKey::from_column(*column).is_none());
    let conflict = OnConflict::columns(key).update_columns(rest).to_owned();
    let build =
        |mut part: InsertStatement| transaction.get_database_backend().build(part.on_conflict(conflict.clone()));
    run(transaction, parts(rows).map(build).collect()).await
}

async fn run(transaction: &Transaction, statements: Vec<Statement>) -> Result<()> {
    for statement in statements {
        transaction.execute_raw(statement).await?;
    }
    Ok(())
}
