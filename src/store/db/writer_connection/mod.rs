//! The connection through which the task writer commits.
//!
//! SeaORM's driver for SQLite hands each statement to a thread of the driver's own, and waits for that thread's answer.
//! A commit has eight or more statements, and on a busy machine those hand-overs take longer than the statements. So on
//! SQLite the task writer has a connection of its own, which runs prepared statements on the writer's thread
//! (`sqlite.rs`). On PostgreSQL it uses a SeaORM pool, and puts many rows into each statement.

mod checkpointer;
mod sqlite;

use async_trait::async_trait;
use sea_orm::{ActiveModelTrait, ConnectionTrait, DbBackend, IntoActiveModel, QueryTrait, Statement};

use self::sqlite::{SqliteTransaction, SqliteWriter};
use super::{
    bulk_insert::insert_rows,
    bulk_update::{RowUpdate, update_rows},
    connect::Database,
    pool::{DatabasePool, Transaction},
    row_source::{ReadRow, RowSource},
};
use crate::domain::Result;

/// The task writer's connection to the task database.
pub enum WriterConnection {
    Sqlite(Box<SqliteWriter>),
    Postgres(DatabasePool),
}

/// A transaction of the task writer. It is rolled back if it is dropped without a commit.
pub enum WriterTransaction<'a> {
    Sqlite(SqliteTransaction<'a>),
    Postgres(Transaction),
}

impl WriterConnection {
    /// Opens the connection. `pool` is the pool through which all other writes to the task database go.
    pub fn open(database: &Database, pool: &DatabasePool) -> Result<Self> {
        Ok(match database {
            Database::Sqlite(file) => Self::Sqlite(SqliteWriter::open(file, pool.clone())?.into()),
            Database::Postgres(_) => Self::Postgres(pool.for_own_thread()),
        })
    }

    pub async fn begin(&self) -> Result<WriterTransaction<'_>> {
        Ok(match self {
            Self::Sqlite(writer) => WriterTransaction::Sqlite(writer.begin().await?),
            Self::Postgres(pool) => WriterTransaction::Postgres(pool.begin_write().await?),
        })
    }

    /// Frees the pages of SQLite's file that the connection has cached.
    pub fn free_cache(&self) {
        if let Self::Sqlite(writer) = self {
            writer.free_cache();
        }
    }

    /// Keeps SQLite's write-ahead log short. Call this after each commit, once the callers have their replies.
    pub fn checkpoint_if_due(&self) {
        if let Self::Sqlite(writer) = self {
            writer.checkpoint_if_due();
        }
    }
}

impl WriterTransaction<'_> {
    /// Runs an `UPDATE` or a `DELETE`, and returns how many rows it has changed.
    pub fn execute(&self, query: impl QueryTrait) -> impl Future<Output = Result<u64>> + Send {
        let statement = query.build(self.backend());
        async move {
            match self {
                Self::Sqlite(transaction) => transaction.execute(&statement),
                Self::Postgres(transaction) => Ok(transaction.execute_raw(statement).await?.rows_affected()),
            }
        }
    }

    pub async fn insert_rows<A: ActiveModelTrait>(&self, rows: Vec<impl IntoActiveModel<A>>) -> Result<()> {
        match self {
            _ if rows.is_empty() => Ok(()),
            Self::Sqlite(transaction) => transaction.insert_rows(rows),
            Self::Postgres(transaction) => insert_rows(transaction, rows).await,
        }
    }

    /// Applies `updates`, each to a different row. Returns how many rows had their expected values and so were changed.
    pub async fn update_rows<A: ActiveModelTrait>(&self, updates: Vec<RowUpdate<A>>) -> Result<u64> {
        match self {
            Self::Sqlite(transaction) => transaction.update_rows(updates),
            Self::Postgres(transaction) => update_rows(transaction, updates).await,
        }
    }

    pub async fn commit(self) -> Result<()> {
        match self {
            Self::Sqlite(transaction) => transaction.commit(),
            Self::Postgres(transaction) => Ok(transaction.commit().await?),
        }
    }
}

#[async_trait]
impl RowSource for WriterTransaction<'_> {
    fn backend(&self) -> DbBackend {
        match self {
            Self::Sqlite(_) => DbBackend::Sqlite,
            Self::Postgres(_) => DbBackend::Postgres,
        }
    }

    async fn statement_rows<T: Send + 'static>(&self, statement: Statement, read: ReadRow<T>) -> Result<Vec<T>> {
        match self {
            Self::Sqlite(transaction) => transaction.query(&statement, read),
            Self::Postgres(transaction) => transaction.statement_rows(statement, read).await,
        }
    }
}
