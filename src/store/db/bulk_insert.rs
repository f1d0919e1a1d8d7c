//! Inserts many rows with few statements.

use sea_orm::{
    ActiveModelTrait, ConnectionTrait, DbBackend, EntityTrait, IntoActiveModel, Iterable, PrimaryKeyToColumn,
    QueryTrait, Statement,
    sea_query::{InsertStatement, OnConflict},
};

use super::pool::Transaction;
use crate::domain::Result;

/// Keeps a statement well below both databases' limits on parameters.
pub const ROWS_PER_INSERT: usize = 256;
/// Up to this many rows go into a single statement, even if their number is not a power of two.
const MAX_EXACT_SIZE_ROWS: usize = 32;
/// On SQLite, statements that have at most this many parameters in total are joined and sent together.
const MAX_JOINED_VALUES: usize = 100;

/// Splits `rows` into inserts. The number of rows in each insert is either at most `MAX_EXACT_SIZE_ROWS` or a power of
/// two. There are then few distinct statements, so a connection can usually reuse a prepared statement.
fn split_into_inserts<A: ActiveModelTrait>(
    rows: Vec<impl IntoActiveModel<A>>,
) -> impl Iterator<Item = InsertStatement> {
    let mut rows = rows.into_iter().map(IntoActiveModel::into_active_model);
    std::iter::from_fn(move || {
        let power = 1 << rows.len().min(ROWS_PER_INSERT).checked_ilog2()?;
        let count = power.max(rows.len().min(MAX_EXACT_SIZE_ROWS));
        Some(A::Entity::insert_many(rows.by_ref().take(count)).into_query())
    })
}

/// Builds the statements that insert `rows`, without running them.
pub fn insert_statements<A: ActiveModelTrait>(
    backend: DbBackend,
    rows: Vec<impl IntoActiveModel<A>>,
) -> impl Iterator<Item = Statement> {
    split_into_inserts(rows).map(move |insert| {
        let mut statement = backend.build(&insert);
        if backend == DbBackend::Sqlite {
            // A failure ends the transaction anyway. With `OR FAIL`, SQLite skips the copies of pages that it would
            // need to roll back only this statement.
            statement.sql.insert_str("INSERT".len(), " OR FAIL");
        }
        statement
    })
}

pub async fn insert_rows<A: ActiveModelTrait>(
    transaction: &Transaction,
    rows: Vec<impl IntoActiveModel<A>>,
) -> Result<()> {
    execute_statements(transaction, insert_statements(transaction.get_database_backend(), rows).collect()).await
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
    let build =
        |mut insert: InsertStatement| transaction.get_database_backend().build(insert.on_conflict(conflict.clone()));
    execute_statements(transaction, split_into_inserts(rows).map(build).collect()).await
}

/// Runs `statements` in order. On SQLite, small statements are joined and sent together, since handing a statement to
/// SQLite's thread takes longer than running the statement.
pub async fn execute_statements(transaction: &Transaction, mut statements: Vec<Statement>) -> Result<()> {
    let values = statements.iter().flat_map(|statement| &statement.values).map(|values| values.0.len());
    if transaction.get_database_backend() == DbBackend::Sqlite && values.sum::<usize>() <= MAX_JOINED_VALUES {
        let join = |joined: Statement, next: Statement| {
            let values = joined.values.into_iter().chain(next.values).flatten();
            Statement::from_sql_and_values(DbBackend::Sqlite, format!("{}; {}", joined.sql, next.sql), values)
        };
        statements = Vec::from_iter(statements.into_iter().reduce(join));
    }
    for statement in statements {
        transaction.execute_raw(statement).await?;
    }
    Ok(())
}
