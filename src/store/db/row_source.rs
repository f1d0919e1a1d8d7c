//! Reads the results of SeaORM's queries through any connection, including the task writer's own SQLite connection.
//!
//! SeaORM can decode only the rows that its own drivers return. So a query that the task writer needs is built with
//! SeaORM as usual, and is then run through a `RowSource`.

use async_trait::async_trait;
use rusqlite::types::{FromSql, FromSqlResult, ValueRef};
use sea_orm::{
    ActiveModelTrait, ColumnTrait, ColumnType, ConnectionTrait, DbBackend, EntityTrait, FromQueryResult, Iterable,
    QueryResult, QueryTrait, Select, Statement, TryGetable, TryIntoModel, Value,
};
use uuid::Uuid;

use crate::domain::{Error, Result};

/// A type that a column can be read as.
pub trait ColumnValue: TryGetable + Send + 'static {
    /// Converts a value from the form in which SeaORM's own driver stores this type.
    fn from_sqlite(value: ValueRef) -> FromSqlResult<Self>;
}

/// Makes types column values, if both drivers store them in the same form.
macro_rules! read_as_rusqlite_does {
    ($($type:ty),*) => {
        $(impl ColumnValue for $type {
            fn from_sqlite(value: ValueRef) -> FromSqlResult<Self> {
                Self::column_result(value)
            }
        })*
    };
}

read_as_rusqlite_does!(bool, i32, i64, String);

impl ColumnValue for Vec<u8> {
    fn from_sqlite(value: ValueRef) -> FromSqlResult<Self> {
        value.as_bytes().map(Vec::from)
    }
}

impl ColumnValue for Uuid {
    fn from_sqlite(value: ValueRef) -> FromSqlResult<Self> {
        FromSql::column_result(value).map(Self::from_bytes)
    }
}

impl<T: ColumnValue> ColumnValue for Option<T> {
    fn from_sqlite(value: ValueRef) -> FromSqlResult<Self> {
        (value != ValueRef::Null).then(|| T::from_sqlite(value)).transpose()
    }
}

/// A row from one of the two drivers.
pub enum DriverRow<'a> {
    SeaOrm(&'a QueryResult),
    Sqlite(&'a rusqlite::Row<'a>),
}

/// Reads the columns of one row from left to right.
pub struct RowReader<'a> {
    row: DriverRow<'a>,
    next_column: usize,
}

impl<'a> RowReader<'a> {
    pub fn new(row: DriverRow<'a>) -> Self {
        Self { row, next_column: 0 }
    }

    /// Reads the next column.
    pub fn column<T: ColumnValue>(&mut self) -> Result<T> {
        let index = self.next_column;
        self.next_column += 1;
        Ok(match self.row {
            DriverRow::SeaOrm(row) => row.try_get_by_index(index)?,
            DriverRow::Sqlite(row) => T::from_sqlite(row.get_ref(index)?).map_err(Error::internal)?,
        })
    }

    /// Reads a row that has all the columns of the entity `E`.
    fn model<E: EntityTrait<ActiveModel: TryIntoModel<E::Model>>>(&mut self) -> Result<E::Model> {
        if let DriverRow::SeaOrm(row) = self.row {
            return Ok(E::Model::from_query_result(row, "")?);
        }
        let mut model = E::ActiveModel::default();
        for column in E::Column::iter() {
            let value: Value = match column.def().get_column_type() {
                ColumnType::Boolean => self.column::<Option<bool>>()?.into(),
                ColumnType::Integer => self.column::<Option<i32>>()?.into(),
                ColumnType::BigInteger => self.column::<Option<i64>>()?.into(),
                ColumnType::String(_) => self.column::<Option<String>>()?.into(),
                ColumnType::VarBinary(_) => self.column::<Option<Vec<u8>>>()?.into(),
                ColumnType::Uuid => self.column::<Option<Uuid>>()?.into(),
                other => return Err(Error::internal(format!("a column of the type {other:?} cannot be read"))),
            };
            model.try_set(column, value)?;
        }
        Ok(model.try_into_model()?)
    }
}

/// A function that converts a row.
pub type ReadRow<T> = fn(&mut RowReader) -> Result<T>;

/// A connection or a transaction that can run queries.
#[async_trait]
pub trait RowSource: Sync {
    fn backend(&self) -> DbBackend;

    /// Runs `statement`, and converts each of its rows with `read`.
    async fn statement_rows<T: Send + 'static>(&self, statement: Statement, read: ReadRow<T>) -> Result<Vec<T>>;

    /// Runs `query`, and converts each of its rows with `read`.
    fn rows<T: Send + 'static>(
        &self,
        query: impl QueryTrait,
        read: ReadRow<T>,
    ) -> impl Future<Output = Result<Vec<T>>> + Send {
        self.statement_rows(query.build(self.backend()), read)
    }

    /// Runs a query that selects one column.
    fn values<T: ColumnValue>(&self, query: impl QueryTrait) -> impl Future<Output = Result<Vec<T>>> + Send {
        self.rows(query, |row| row.column())
    }

    /// Runs a query that selects whole rows.
    fn models<E: EntityTrait<ActiveModel: TryIntoModel<E::Model>>>(
        &self,
        query: Select<E>,
    ) -> impl Future<Output = Result<Vec<E::Model>>> + Send {
        self.rows(query, |row| row.model::<E>())
    }
}

#[async_trait]
impl<C: ConnectionTrait> RowSource for C {
    fn backend(&self) -> DbBackend {
        self.get_database_backend()
    }

    async fn statement_rows<T: Send + 'static>(&self, statement: Statement, read: ReadRow<T>) -> Result<Vec<T>> {
        let rows = self.query_all_raw(statement).await?;
        rows.iter().map(|row| read(&mut RowReader::new(DriverRow::SeaOrm(row)))).collect()
    }
}
