//! The task writer's connection to SQLite, whose statements run on the calling thread.

use std::path::Path;

use parking_lot::Mutex;
use rusqlite::{
    Connection,
    types::{Null, ToSql},
};
use sea_orm::{ActiveModelTrait, EntityName, EntityTrait, IdenStatic, IntoActiveModel, Iterable, Statement, Value};

use super::checkpointer::{Checkpointer, open_connection};
use crate::{
    domain::{Error, Result},
    store::db::{
        bulk_update::{RowUpdate, group_by_columns, set_columns},
        connect::STATEMENT_CACHE_CAPACITY,
        pool::{DatabasePool, SqliteWriteGuard},
        row_source::{DriverRow, ReadRow, RowReader},
    },
};

/// The cache is large, because new tasks touch pages all over the indexes. `Checkpointer` makes the checkpoints.
const WRITER_SETTINGS: &str = "PRAGMA cache_size = -32768; PRAGMA temp_store = memory; PRAGMA wal_autocheckpoint = 0";

/// The connection, with the pool that it takes turns with.
pub struct SqliteWriter {
    /// Only the writer's thread uses the connection. The lock lets the writer's future be moved to that thread.
    connection: Mutex<Connection>,
    checkpointer: Mutex<Checkpointer>,
    pool: DatabasePool,
}

/// An open transaction, which holds the file's write lock.
pub struct SqliteTransaction<'a> {
    connection: &'a Mutex<Connection>,
    _write_guard: SqliteWriteGuard,
}

impl SqliteWriter {
    /// Opens `file`, which `pool` must have created and migrated.
    pub fn open(file: &Path, pool: DatabasePool) -> Result<Self> {
        let connection = open_connection(file)?;
        connection.execute_batch(WRITER_SETTINGS)?;
        connection.set_prepared_statement_cache_capacity(STATEMENT_CACHE_CAPACITY);
        Ok(Self { connection: connection.into(), checkpointer: Checkpointer::new(file).into(), pool })
    }

    pub async fn begin(&self) -> Result<SqliteTransaction<'_>> {
        let guard = self.pool.take_sqlite_write_lock().await;
        #[cfg(test)]
        crate::store::db::simulated_faults::check_is_up()?;
        self.connection.lock().prepare_cached("BEGIN IMMEDIATE")?.raw_execute()?;
        Ok(SqliteTransaction { connection: &self.connection, _write_guard: guard })
    }

    pub fn free_cache(&self) {
        if let Err(error) = self.connection.lock().execute_batch("PRAGMA shrink_memory") {
            tracing::warn!(%error, "cannot free the writer's cache");
        }
    }

    pub fn checkpoint_if_due(&self) {
        self.checkpointer.lock().checkpoint_if_due(&self.connection.lock());
    }
}

/// Binds `values` to the statement's parameters in order, in the forms in which SeaORM's own driver stores them.
fn bind_values<V: std::borrow::Borrow<Value>>(
    statement: &mut rusqlite::Statement,
    values: impl IntoIterator<Item = V>,
) -> Result<()> {
    for (number, value) in (1usize..).zip(values) {
        let parameter: &dyn ToSql = match value.borrow() {
            Value::Bool(Some(value)) => value,
            Value::Int(Some(value)) => value,
            Value::BigInt(Some(value)) => value,
            // SeaORM uses this type for a `LIMIT`.
            Value::BigUnsigned(Some(value)) => &i64::try_from(*value).map_err(Error::internal)?,
            Value::String(Some(value)) => value,
            Value::Bytes(Some(value)) => value,
            Value::Uuid(Some(value)) => value.as_bytes(),
            other if *other == other.as_null() => &Null,
            other => return Err(Error::internal(format!("the value {other:?} cannot be stored"))),
        };
        statement.raw_bind_parameter(number, parameter)?;
    }
    Ok(())
}

/// Writes `"column"` followed by `suffix` for each of `columns`, and joins the results with `separator`.
fn join_columns(columns: &[impl IdenStatic], suffix: &str, separator: &str) -> String {
    Vec::from_iter(columns.iter().map(|column| ["\"", column.as_str(), "\"", suffix].concat())).join(separator)
}

impl SqliteTransaction<'_> {
    /// Runs a statement, and returns how many rows it has changed.
    pub fn execute(&self, statement: &Statement) -> Result<u64> {
        let connection = self.connection.lock();
        let mut prepared = connection.prepare_cached(&statement.sql)?;
        bind_values(&mut prepared, statement.values.iter().flat_map(|values| &values.0))?;
        Ok(prepared.raw_execute()? as u64)
    }

    pub fn query<T>(&self, statement: &Statement, read: ReadRow<T>) -> Result<Vec<T>> {
        let connection = self.connection.lock();
        let mut prepared = connection.prepare_cached(&statement.sql)?;
        bind_values(&mut prepared, statement.values.iter().flat_map(|values| &values.0))?;
        let mut rows = prepared.raw_query();
        let mut results = Vec::new();
        while let Some(row) = rows.next()? {
            results.push(read(&mut RowReader::new(DriverRow::Sqlite(row)))?);
        }
        Ok(results)
    }

    /// Inserts `rows`, which must set every column, by running one prepared statement for each.
    pub fn insert_rows<A: ActiveModelTrait>(&self, rows: Vec<impl IntoActiveModel<A>>) -> Result<()> {
        let table = A::Entity::default().table_name();
        let columns = Vec::from_iter(<A::Entity as EntityTrait>::Column::iter());
        let names = join_columns(&columns, "", ", ");
        let parameters = vec!["?"; columns.len()].join(", ");

        let connection = self.connection.lock();
        let mut prepared =
            connection.prepare_cached(&format!("INSERT INTO {table} ({names}) VALUES ({parameters})"))?;
        for row in rows {
            let mut row = row.into_active_model();
            bind_values(&mut prepared, columns.iter().filter_map(|column| row.take(*column).into_value()))?;
            prepared.raw_execute()?;
        }
        Ok(())
    }

    /// Applies `updates`. The updates that set the same columns share one prepared statement.
    pub fn update_rows<A: ActiveModelTrait>(&self, updates: Vec<RowUpdate<A>>) -> Result<u64> {
        let table = A::Entity::default().table_name();
        let connection = self.connection.lock();
        let mut changed_count = 0;
        for group in group_by_columns(updates) {
            let changed_columns = Vec::from_iter(set_columns(&group[0].changes));
            let expected_columns = Vec::from_iter(set_columns(&group[0].expected));
            let assignments = join_columns(&changed_columns, " = ?", ", ");
            let conditions = join_columns(&expected_columns, " = ?", " AND ");
            let mut prepared =
                connection.prepare_cached(&format!("UPDATE {table} SET {assignments} WHERE {conditions}"))?;
            for RowUpdate { mut expected, mut changes } in group {
                let new_values = changed_columns.iter().map(|column| changes.take(*column));
                let expected_values = expected_columns.iter().map(|column| expected.take(*column));
                bind_values(&mut prepared, new_values.chain(expected_values).filter_map(|value| value.into_value()))?;
                changed_count += prepared.raw_execute()? as u64;
            }
        }
        Ok(changed_count)
    }

    pub fn commit(self) -> Result<()> {
        self.connection.lock().prepare_cached("COMMIT")?.raw_execute()?;
        #[cfg(test)]
        crate::store::db::simulated_faults::count_commit()?;
        Ok(())
    }
}

impl Drop for SqliteTransaction<'_> {
    fn drop(&mut self) {
        let connection = self.connection.lock();
        let is_in_transaction = !connection.is_autocommit();
        if is_in_transaction && let Err(error) = connection.execute_batch("ROLLBACK") {
            tracing::error!(%error, "cannot roll back a transaction");
        }
    }
}
