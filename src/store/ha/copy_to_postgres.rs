//! Moves an installation from SQLite to PostgreSQL, by copying every row of every table.
//!
//! The copy is one PostgreSQL transaction, so an interrupted copy leaves nothing behind. Before the commit, each table
//! is read back and compared with the original by a checksum. The tables and their columns come from the databases' own
//! catalogs, so a new migration needs no change here.
//!
//! The copy has the installation's id, key and event numbers. A server on the copy therefore adopts the running pods,
//! accepts every token, and resumes every stream from its cursor.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    path::Path,
};

use futures::TryStreamExt;
use sea_orm::{
    EntityTrait, sqlx,
    sqlx::{
        AssertSqlSafe, ColumnIndex, ConnectOptions, Connection, Decode, PgConnection, Postgres, QueryBuilder, Row,
        SqliteConnection, sqlite::SqliteConnectOptions,
    },
};
use uuid::Uuid;

use super::leader_election::{LeaderElection, lock_sqlite_database};
use crate::{
    domain::{Error, Result},
    store::db::{
        connect::Database,
        entities::{installation, leadership},
        postgres_hosts::{connect_to_primary, parse_hosts},
        sqlite_files::log_database_path,
    },
};

/// An insert has at most this many rows, and ends early once its values have `MAX_BYTES_PER_INSERT`.
const MAX_ROWS_PER_INSERT: usize = 1000;
const MAX_BYTES_PER_INSERT: usize = 8 << 20;

/// Lists the tables to copy. Each database keeps its own record of the migrations.
const SELECT_SQLITE_TABLES: &str = "SELECT name FROM sqlite_schema \
    WHERE type = 'table' AND name NOT LIKE 'sqlite%' AND name NOT LIKE '%migrations' ORDER BY name";
const SELECT_POSTGRES_COLUMNS: &str = "SELECT column_name::text, udt_name::text FROM information_schema.columns \
    WHERE table_schema = current_schema() AND table_name = $1 ORDER BY ordinal_position";

/// What `copy_to_postgres` has done.
pub enum CopyOutcome {
    Copied,
    /// An earlier copy is complete, and a server has used it since. Nothing was changed.
    AlreadyInUse,
}

/// One value of a row, in the type of its PostgreSQL column.
#[derive(Hash)]
enum Cell {
    Integer(Option<i32>),
    BigInteger(Option<i64>),
    Boolean(Option<bool>),
    /// The bits of an `f64`, which cannot be hashed itself.
    Double(Option<u64>),
    Text(Option<String>),
    Bytes(Option<Vec<u8>>),
    Uuid(Option<Uuid>),
}

impl Cell {
    fn approximate_size(&self) -> usize {
        match self {
            Self::Text(Some(text)) => text.len(),
            Self::Bytes(Some(bytes)) => bytes.len(),
            _ => 16,
        }
    }
}

/// Reads a row of either database. `columns` has the name and the PostgreSQL type of each of the row's columns.
fn read_cells<'r, R: Row>(row: &'r R, columns: &[(String, String)]) -> sqlx::Result<Vec<Cell>>
where
    usize: ColumnIndex<R>,
    i32: Decode<'r, R::Database>,
    i64: Decode<'r, R::Database>,
    bool: Decode<'r, R::Database>,
    f64: Decode<'r, R::Database>,
    String: Decode<'r, R::Database>,
    Vec<u8>: Decode<'r, R::Database>,
    Uuid: Decode<'r, R::Database>,
{
    let read_cell = |(index, (name, column_type)): (usize, &(String, String))| {
        Ok(match column_type.as_str() {
            "int4" => Cell::Integer(row.try_get_unchecked(index)?),
            "int8" => Cell::BigInteger(row.try_get_unchecked(index)?),
            "bool" => Cell::Boolean(row.try_get_unchecked(index)?),
            "float8" => Cell::Double(row.try_get_unchecked::<Option<f64>, _>(index)?.map(f64::to_bits)),
            "text" => Cell::Text(row.try_get_unchecked(index)?),
            "bytea" => Cell::Bytes(row.try_get_unchecked(index)?),
            "uuid" => Cell::Uuid(row.try_get_unchecked(index)?),
            other => return Err(sqlx::Error::Protocol(format!("the column {name} has the unknown type {other}"))),
        })
    };
    columns.iter().enumerate().map(read_cell).collect()
}

/// The number of a table's rows and the sum of their hashes, which does not depend on the order of the rows.
#[derive(Default, PartialEq)]
struct TableChecksum {
    rows: u64,
    sum: u64,
}

impl TableChecksum {
    fn add_row(&mut self, cells: &[Cell]) {
        let mut hasher = DefaultHasher::new();
        cells.hash(&mut hasher);
        self.rows += 1;
        self.sum = self.sum.wrapping_add(hasher.finish());
    }
}

/// Inserts `rows`. `table_and_columns` is the part of the statement between `INSERT INTO` and `VALUES`.
async fn insert_cells(target: &mut PgConnection, table_and_columns: &str, rows: Vec<Vec<Cell>>) -> sqlx::Result<()> {
    if rows.is_empty() {
        return Ok(());
    }
    let mut insert = QueryBuilder::<Postgres>::new(format!("INSERT INTO {table_and_columns} "));
    insert.push_values(rows, |mut values, cells| {
        for cell in cells {
            match cell {
                Cell::Integer(value) => values.push_bind(value),
                Cell::BigInteger(value) => values.push_bind(value),
                Cell::Boolean(value) => values.push_bind(value),
                Cell::Double(bits) => values.push_bind(bits.map(f64::from_bits)),
                Cell::Text(value) => values.push_bind(value),
                Cell::Bytes(value) => values.push_bind(value),
                Cell::Uuid(value) => values.push_bind(value),
            };
        }
    });
    insert.build().execute(target).await.map(drop)
}

/// Replaces the rows of `table` in `target` with those in `source`, verifies them, and returns their number.
async fn copy_table(source: &mut SqliteConnection, target: &mut PgConnection, table: &str) -> sqlx::Result<u64> {
    let columns: Vec<(String, String)> =
        sqlx::query_as(SELECT_POSTGRES_COLUMNS).bind(table).fetch_all(&mut *target).await?;
    if columns.is_empty() {
        return Err(sqlx::Error::Protocol("it is not one of Marshalyard's tables; drop it from SQLite".into()));
    }
    let column_list = Vec::from_iter(columns.iter().map(|(name, _)| format!(r#""{name}""#))).join(", ");
    let select_all = || sqlx::AssertSqlSafe(format!(r#"SELECT {column_list} FROM "{table}""#));
    let table_and_columns = format!(r#""{table}" ({column_list})"#);
    sqlx::raw_sql(AssertSqlSafe(format!(r#"TRUNCATE "{table}""#))).execute(&mut *target).await?;

    let mut original = TableChecksum::default();
    let mut batch = Vec::new();
    let mut batch_bytes = 0;
    let mut source_rows = sqlx::query(select_all()).fetch(source);
    while let Some(row) = source_rows.try_next().await? {
        let cells = read_cells(&row, &columns)?;
        original.add_row(&cells);
        batch_bytes += cells.iter().map(Cell::approximate_size).sum::<usize>();
        batch.push(cells);
        if batch.len() == MAX_ROWS_PER_INSERT || batch_bytes >= MAX_BYTES_PER_INSERT {
            insert_cells(target, &table_and_columns, std::mem::take(&mut batch)).await?;
            batch_bytes = 0;
        }
    }
    insert_cells(target, &table_and_columns, batch).await?;
    sqlx::raw_sql(AssertSqlSafe(format!(r#"ANALYZE "{table}""#))).execute(&mut *target).await?;

    let mut copy = TableChecksum::default();
    let mut target_rows = sqlx::query(select_all()).fetch(target);
    while let Some(row) = target_rows.try_next().await? {
        copy.add_row(&read_cells(&row, &columns)?);
    }
    if copy != original {
        return Err(sqlx::Error::Protocol("the copy differs from the original".into()));
    }
    Ok(copy.rows)
}

fn copy_failed(what: &str) -> impl Fn(sqlx::Error) -> Error {
    move |error| Error::Internal(format!("cannot copy {what}: {error}. Nothing was copied; run the command again"))
}

/// Copies the tables of one SQLite file, and tells `report_table` the name and the number of rows of each.
async fn copy_file(file: &Path, target: &mut PgConnection, report_table: &impl Fn(&str, u64)) -> Result<()> {
    let failed = copy_failed("the SQLite database");
    let mut source = SqliteConnectOptions::new().filename(file).connect().await.map_err(&failed)?;
    let mut snapshot = source.begin().await.map_err(&failed)?;
    let tables: Vec<String> =
        sqlx::query_scalar(SELECT_SQLITE_TABLES).fetch_all(&mut *snapshot).await.map_err(failed)?;
    for table in tables {
        let rows =
            copy_table(&mut snapshot, target, &table).await.map_err(copy_failed(&format!("the table {table}")))?;
        report_table(&table, rows);
    }
    Ok(())
}

/// Fails if PostgreSQL holds an installation other than `source`. This check comes before PostgreSQL is migrated,
/// because the other installation's servers could not start on a newer schema.
async fn check_holds_no_other_installation(target: &mut PgConnection, source: &installation::Model) -> Result<()> {
    let failed = copy_failed("to PostgreSQL");
    let has_table = sqlx::query_scalar("SELECT to_regclass('installation') IS NOT NULL").fetch_one(&mut *target).await;
    if has_table.map_err(&failed)? {
        let id: Option<Uuid> =
            sqlx::query_scalar("SELECT id FROM installation").fetch_optional(target).await.map_err(failed)?;
        if id.is_some_and(|id| id != source.id) {
            return Err(Error::refused(
                "the PostgreSQL database holds another installation; give a new, empty database",
            ));
        }
    }
    Ok(())
}

/// Decides whether the installation `source` must still be copied. `target` is its earlier copy, if there is one, and
/// `has_served` says whether a server has ever been the leader on PostgreSQL.
fn needs_copy(source: &installation::Model, target: Option<&installation::Model>, has_served: bool) -> Result<bool> {
    match target {
        Some(target) if has_served && source.high_water_mark().is_ahead_of(target.high_water_mark()) => {
            Err(Error::refused(
                "servers have used both databases since the last copy. To discard what PostgreSQL holds, drop that \
                 database and create it again",
            ))
        }
        Some(_) => Ok(!has_served),
        None => Ok(true),
    }
}

impl Database {
    /// Migrates both databases to the present schema, and copies this SQLite database to `target`. No server may be
    /// using either. `report_table` is told the name and the number of rows of each table that has been verified.
    pub async fn copy_to_postgres(&self, target: &Self, report_table: impl Fn(&str, u64)) -> Result<CopyOutcome> {
        let (Self::Sqlite(file), Self::Postgres(url)) = (self, target) else {
            return Err(Error::refused(
                "this command copies only from SQLite to PostgreSQL. Give the PostgreSQL URL in --to, and not in \
                 YARD_DATABASE_URL or `database_url`, which name the source",
            ));
        };
        let _source_lock = lock_sqlite_database(file).await.map_err(|error| match error {
            Error::AlreadyExists(_) => {
                Error::refused("a server is using the SQLite database; stop it. Tasks keep running")
            }
            other => other,
        })?;
        let target_lock = match LeaderElection::join(target, true).await {
            Err(Error::AlreadyExists(_)) => None,
            joined => Some(joined?),
        };

        let source_rows = self.connect_task_database(None).await?.readers;
        let source_installation = installation::Entity::find().require_one(&source_rows).await?;
        let hosts = parse_hosts(url)?;
        let (mut connection, _) = connect_to_primary(&hosts).await?;
        check_holds_no_other_installation(&mut connection, &source_installation).await?;

        let target_rows = target.connect_task_database(None).await?.readers;
        self.connect_log_database(None).await?;
        target.connect_log_database(None).await?;
        let target_installation = installation::Entity::find().one(&target_rows).await?;
        let has_served = leadership::Entity::find().one(&target_rows).await?.is_some();
        if !needs_copy(&source_installation, target_installation.as_ref(), has_served)? {
            return Ok(CopyOutcome::AlreadyInUse);
        }
        if target_lock.is_none() {
            return Err(Error::refused("a server or another copy is using the PostgreSQL database; stop it"));
        }

        let mut transaction = connection.begin().await.map_err(copy_failed("to PostgreSQL"))?;
        for file in [file, &log_database_path(file)?] {
            copy_file(file, &mut transaction, &report_table).await?;
        }
        transaction.commit().await.map_err(copy_failed("to PostgreSQL"))?;
        Ok(CopyOutcome::Copied)
    }
}
