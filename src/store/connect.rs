//! Where the database is, how it is connected to and migrated, and the claim that keeps a second server out.

use std::{
    fs::{File, TryLockError},
    path::{Path, PathBuf},
    time::Duration,
};

use sea_orm::{
    ConnectOptions, ConnectionTrait, DatabaseConnection, DatabaseTransaction, DbBackend, SqliteTransactionMode,
    TransactionOptions, TransactionTrait,
    sqlx::{
        self, Connection, PgConnection,
        postgres::PgConnectOptions,
        sqlite::{SqliteJournalMode, SqliteSynchronous},
    },
};
use sea_orm_migration::MigratorTrait;

use super::migrations;
use crate::domain::{Error, Result};

/// The keys of PostgreSQL's advisory locks: "yard" in ASCII, and a number.
const MIGRATION_LOCK: &str = "SELECT pg_advisory_xact_lock(2036429412, 1)";
const SERVER_LOCK: &str = "SELECT pg_try_advisory_lock(2036429412, 2)";

/// Not `Debug`: a URL may hold a password.
#[derive(Clone)]
pub enum Database {
    Sqlite(PathBuf),
    Postgres(String),
}

/// The right to be a database's only server. It ends with this value, or with the process.
pub enum Claim {
    File(File),
    Session(PgConnection),
}

pub(super) struct Connections {
    pub writer: DatabaseConnection,
    pub readers: DatabaseConnection,
}

impl Database {
    pub fn from_url(url: &str) -> Result<Self, String> {
        match url.split_once(':') {
            Some(("postgres" | "postgresql", _)) => Ok(Self::Postgres(url.to_owned())),
            Some(("sqlite", rest)) if !rest.contains(":memory:") => {
                let options: sqlx::sqlite::SqliteConnectOptions = url.parse().map_err(|error| format!("{error}"))?;
                Ok(Self::Sqlite(options.get_filename().to_owned()))
            }
            _ => Err("write postgres://USER:PASSWORD@HOST/DATABASE or sqlite://FILE".into()),
        }
    }

    /// Waits a moment for a server that has just died to let go.
    pub async fn claim(&self) -> Result<Claim> {
        for _ in 0..20 {
            if let Some(claim) = self.try_claim().await? {
                return Ok(claim);
            }
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        Err(Error::AlreadyExists(match self {
            Self::Sqlite(file) => {
                format!("another server is using {}; stop it, or give this one its own --data-dir", file.display())
            }
            Self::Postgres(_) => "another server is using this PostgreSQL database; stop it first".into(),
        }))
    }

    /// `None` if a server has it.
    pub async fn try_claim(&self) -> Result<Option<Claim>> {
        match self {
            Self::Sqlite(file) => {
                let failed = |error| Error::internal(format!("cannot open {}: {error}", file.display()));
                let mut path = resolve(file).map_err(failed)?.into_os_string();
                path.push(".lock");
                let lock = File::create(path).map_err(failed)?;
                match lock.try_lock() {
                    Ok(()) => Ok(Some(Claim::File(lock))),
                    Err(TryLockError::WouldBlock) => Ok(None),
                    Err(TryLockError::Error(error)) => Err(failed(error)),
                }
            }
            Self::Postgres(url) => {
                let options: PgConnectOptions =
                    url.parse().map_err(|error| Error::invalid("database_url", format!("{error}")))?;
                let (host, port) = (options.get_host(), options.get_port());
                let failed =
                    |error| Error::invalid("database_url", format!("cannot use PostgreSQL at {host}:{port}: {error}"));
                let connecting = tokio::time::timeout(Duration::from_secs(10), PgConnection::connect_with(&options));
                let mut session = connecting.await.unwrap_or(Err(sqlx::Error::PoolTimedOut)).map_err(failed)?;
                let locked: bool = sqlx::query_scalar(SERVER_LOCK).fetch_one(&mut session).await.map_err(failed)?;
                Ok(locked.then_some(Claim::Session(session)))
            }
        }
    }

    pub(super) async fn tasks(&self) -> Result<Connections> {
        self.connect::<migrations::Tasks>(1).await
    }

    /// Logs have their own file or connections, so that a noisy job slows no call.
    pub(super) async fn logs(&self) -> Result<Connections> {
        match self {
            Self::Sqlite(file) => {
                let file = resolve(file).map_err(Error::internal)?;
                Self::Sqlite(file.with_extension("logs.db")).connect::<migrations::Logs>(1).await
            }
            Self::Postgres(_) => self.connect::<migrations::Logs>(4).await,
        }
    }

    async fn connect<M: MigratorTrait>(&self, writers: u32) -> Result<Connections> {
        let writer = self.pool(writers).await?;
        let transaction = begin(&writer).await?;
        if writer.get_database_backend() == DbBackend::Postgres {
            transaction.execute_unprepared(MIGRATION_LOCK).await?;
        }
        M::up(&transaction, None).await?;
        transaction.commit().await?;
        Ok(Connections { writer, readers: self.pool(4).await? })
    }

    async fn pool(&self, size: u32) -> Result<DatabaseConnection> {
        let mut options = match self {
            Self::Postgres(url) => {
                ConnectOptions::new(url).test_before_acquire_if_idle_for(Duration::from_secs(1)).clone()
            }
            Self::Sqlite(file) => {
                let file = file.clone();
                let mut options = ConnectOptions::new("sqlite:");
                options.test_before_acquire(false).map_sqlx_sqlite_opts(move |options| {
                    let options =
                        options.filename(&file).create_if_missing(true).pragma("journal_size_limit", "67108864");
                    options.journal_mode(SqliteJournalMode::Wal).synchronous(SqliteSynchronous::Full)
                });
                options
            }
        };
        options.max_connections(size).sqlx_logging(false).acquire_timeout(Duration::from_secs(10));
        Ok(sea_orm::Database::connect(options).await?)
    }
}

/// Follows links, so that one database has one lock and one log file whatever it is called.
fn resolve(file: &Path) -> std::io::Result<PathBuf> {
    if file.exists() { file.canonicalize() } else { std::path::absolute(file) }
}

/// Begins a write. SQLite's default would take the lock late, and fail instead of waiting for it.
pub(super) async fn begin(connection: &DatabaseConnection) -> Result<DatabaseTransaction> {
    let immediate = Some(SqliteTransactionMode::Immediate);
    Ok(connection
        .begin_with_options(TransactionOptions { sqlite_transaction_mode: immediate, ..Default::default() })
        .await?)
}

#[cfg(test)]
mod tests {
    use sea_orm::Statement;

    use super::*;

    #[tokio::test]
    async fn both_sqlite_files_use_a_write_ahead_log_and_sync_every_commit() {
        let folder = tempfile::tempdir().unwrap();
        let database = Database::Sqlite(folder.path().join("a b?%.db"));
        for connections in [database.tasks().await.unwrap(), database.logs().await.unwrap()] {
            let sql = "SELECT journal_mode || synchronous FROM pragma_journal_mode, pragma_synchronous";
            let row = connections.writer.query_one_raw(Statement::from_string(DbBackend::Sqlite, sql)).await.unwrap();
            assert_eq!(row.unwrap().try_get_by_index::<String>(0).unwrap(), "wal2");
        }
        assert!(folder.path().join("a b?%.db").exists() && folder.path().join("a b?%.logs.db").exists());
    }
}
