//! Locates the database, opens its connection pools and migrates its schema.

use std::{path::PathBuf, sync::Arc, time::Duration};

use sea_orm::{
    ConnectOptions, ConnectionTrait, DbBackend, sqlx,
    sqlx::{
        postgres::PgConnectOptions,
        sqlite::{SqliteAutoVacuum, SqliteJournalMode, SqliteSynchronous},
    },
};
use sea_orm_migration::MigratorTrait;

use super::{
    disk_reserve::DiskReserve,
    pool::{ConnectionResetter, DatabasePool},
    postgres_hosts::{connect_to_primary, parse_hosts},
    sqlite_files::{LOGS_EXTENSION, log_database_path, resolve_database_path},
    sqlite_library::{LIST_THREAD_NAME, configure_sqlite},
};
use crate::{
    domain::{Error, Result, base::id::ServerId},
    store::migrations,
};

/// Lets one process migrate at a time. The other advisory locks are in `ha::leader_election`.
const TAKE_MIGRATION_LOCK: &str = "SELECT pg_advisory_xact_lock(2036429412, 1)";

/// How many prepared statements a connection keeps. Many are needed, because a statement for several rows differs with
/// their number.
pub(super) const STATEMENT_CACHE_CAPACITY: usize = 256;
/// How many connections a pool of readers opens at most.
pub(in crate::store) const READERS_PER_POOL: u32 = 4;
/// A checkpoint is due once SQLite's write-ahead log has this many pages, which is 32 MiB. The longer the log, the less
/// often a page that changes all the time is copied to the database file.
pub(super) const CHECKPOINT_WAL_PAGES: i64 = 8192;
/// A file of the write-ahead log that has grown past this size is cut back to it after a checkpoint.
pub(super) const WAL_KEPT_BYTES: i64 = 64 << 20;
/// How many rows SQLite may read ahead of the code that consumes them.
pub(in crate::store) const SQLITE_ROW_BUFFER_SIZE: usize = 2000;

/// Where the database is: a SQLite file or a PostgreSQL URL. It is not `Debug`, because a URL may hold a password.
#[derive(Clone)]
pub enum Database {
    Sqlite(PathBuf),
    Postgres(String),
}

/// The connections to one database. Reads have their own pool, so that they do not queue behind writes.
pub(in crate::store) struct ConnectionPools {
    pub writer: DatabasePool,
    pub readers: DatabasePool,
}

/// What the connections of a pool are for.
#[derive(Clone, Copy, PartialEq)]
pub(in crate::store) enum PoolKind {
    /// The given number of connections for writes. SQLite allows only one writer at a time.
    Writers(u32),
    /// Connections for reads that find their rows by a key.
    Readers,
    /// Connections for reads that may examine many rows. With SQLite on Linux, these reads have a lower CPU priority.
    ListReaders,
}

/// What all the pools of one server share. A process that is not a server opens its pools without this context.
pub(in crate::store) struct ServerPoolContext {
    pub server_id: ServerId,
    pub connection_resetter: ConnectionResetter,
    /// The space that is set aside on SQLite's disk, so that tasks can still be killed and deleted when the disk is
    /// full. `None` on PostgreSQL.
    pub disk_reserve: Option<Arc<DiskReserve>>,
}

impl Database {
    /// Parses a `postgres://` or `sqlite://` URL. An in-memory SQLite database is refused.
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

    /// Lists the files on this machine that hold the database. PostgreSQL has none.
    pub fn files(&self) -> Result<Vec<PathBuf>> {
        let Self::Sqlite(file) = self else { return Ok(Vec::new()) };
        let with_suffix = |file: &PathBuf, suffix: &str| PathBuf::from(format!("{}{suffix}", file.display()));
        let files = [resolve_database_path(file).map_err(Error::internal)?, log_database_path(file)?];
        Ok(files.iter().flat_map(|file| ["", "-wal", "-shm"].map(|suffix| with_suffix(file, suffix))).collect())
    }

    /// Connects to the task database, which has every table except the log tables, and migrates its schema.
    pub(in crate::store) async fn connect_task_database(
        &self,
        server: Option<&ServerPoolContext>,
    ) -> Result<ConnectionPools> {
        self.connect::<migrations::Tasks>(1, server).await
    }

    /// Connects to the log tables, and migrates their schema. They have their own SQLite file or PostgreSQL
    /// connections, so that a job with a lot of output does not slow other calls.
    pub(in crate::store) async fn connect_log_database(
        &self,
        server: Option<&ServerPoolContext>,
    ) -> Result<ConnectionPools> {
        match self {
            Self::Sqlite(file) => Self::Sqlite(log_database_path(file)?).connect::<migrations::Logs>(1, server).await,
            Self::Postgres(_) => self.connect::<migrations::Logs>(4, server).await,
        }
    }

    /// Calls `connect_and_migrate`, and adds the file's name and some advice to SQLite's errors.
    async fn connect<M: MigratorTrait>(
        &self,
        writers: u32,
        server: Option<&ServerPoolContext>,
    ) -> Result<ConnectionPools> {
        self.connect_and_migrate::<M>(writers, server).await.map_err(|error| match (self, error) {
            (Self::Sqlite(file), Error::Internal(cause) | Error::DatabaseUnavailable(cause)) => Error::Internal(
                format!("cannot open {}: {cause}. If the file is damaged, restore a backup", file.display()),
            ),
            (Self::Sqlite(file), Error::DiskFull(_)) => Error::Internal(format!(
                "cannot open {}: its disk is full, and the server's reserved space is used up. Free a few MiB there",
                file.display()
            )),
            (_, error) => error,
        })
    }

    /// Opens the pools and runs the migrations `M`. Refuses a database that a newer version has migrated.
    async fn connect_and_migrate<M: MigratorTrait>(
        &self,
        writers: u32,
        server: Option<&ServerPoolContext>,
    ) -> Result<ConnectionPools> {
        let writer = self.open_pool(PoolKind::Writers(writers), server).await?;
        let writer = writer.for_writes(server.and_then(|server| server.disk_reserve.clone()));
        let transaction = writer.begin_write().await?;
        if writer.get_database_backend() == DbBackend::Postgres {
            transaction.execute_unprepared(TAKE_MIGRATION_LOCK).await?;
        }

        M::install(&transaction.inner).await?;
        let is_known = |version: &str| M::migrations().iter().any(|migration| migration.name() == version);
        let applied = M::get_migration_models(&transaction.inner).await?;
        if let Some(newer) = applied.iter().find(|migration| !is_known(&migration.version)) {
            return Err(Error::refused(format!(
                "the database is from a newer version of yard, with the migration {}; run that version or a later one",
                newer.version
            )));
        }

        M::up(&transaction.inner, None).await?;
        transaction.commit().await?;
        Ok(ConnectionPools { writer, readers: self.open_pool(PoolKind::Readers, server).await? })
    }

    /// Opens a pool of connections without running migrations.
    pub(in crate::store) async fn open_pool(
        &self,
        kind: PoolKind,
        server: Option<&ServerPoolContext>,
    ) -> Result<DatabasePool> {
        let mut options = match self {
            Self::Postgres(url) => {
                let postgres_options = postgres_options(url, server).await?;
                // SeaORM takes only the kind of database from this URL.
                let mut options = ConnectOptions::new("postgres://localhost");
                options
                    .test_before_acquire_if_idle_for(Duration::from_secs(1))
                    .map_sqlx_postgres_opts(move |_| postgres_options.clone());
                options
            }
            Self::Sqlite(file) => {
                configure_sqlite();
                let file = file.clone();
                // `auto_vacuum` has an effect only on a new file. On an existing file, setting it would take SQLite's
                // write lock for nothing.
                let is_new_logs_file = !file.exists()
                    && file.to_string_lossy().ends_with(LOGS_EXTENSION)
                    && matches!(kind, PoolKind::Writers(_));
                // `sqlite_library` lowers the priority of the threads that are named `LIST_THREAD_NAME`.
                let thread_name = if kind == PoolKind::ListReaders { LIST_THREAD_NAME } else { "sqlite" };
                let mut options = ConnectOptions::new("sqlite:");
                options.test_before_acquire(false).map_sqlx_sqlite_opts(move |options| {
                    let options = options
                        .filename(&file)
                        .thread_name(move |_| thread_name.to_owned())
                        .row_buffer_size(SQLITE_ROW_BUFFER_SIZE)
                        .statement_cache_capacity(STATEMENT_CACHE_CAPACITY)
                        .create_if_missing(true)
                        .pragma("journal_size_limit", WAL_KEPT_BYTES.to_string())
                        .pragma("wal_autocheckpoint", CHECKPOINT_WAL_PAGES.to_string())
                        .pragma("temp_store", "memory")
                        .pragma("cache_size", "-4096");
                    let options =
                        if is_new_logs_file { options.auto_vacuum(SqliteAutoVacuum::Incremental) } else { options };
                    options.journal_mode(SqliteJournalMode::Wal).synchronous(SqliteSynchronous::Full)
                });
                options
            }
        };
        let size = match kind {
            PoolKind::Writers(count) => count,
            PoolKind::Readers | PoolKind::ListReaders => READERS_PER_POOL,
        };
        options.max_connections(size).sqlx_logging(false).acquire_timeout(Duration::from_secs(10));
        Ok(DatabasePool::new(
            sea_orm::Database::connect(options).await?,
            server.map(|server| server.connection_resetter.clone()).unwrap_or_default(),
        ))
    }
}

/// Returns the options for connecting to the primary among the hosts of `url`. With a `server`, the host is the one
/// that leader election has found, and the connections carry the server's id in their `application_name`.
pub(in crate::store) async fn postgres_options(
    url: &str,
    server: Option<&ServerPoolContext>,
) -> Result<PgConnectOptions> {
    let hosts = parse_hosts(url)?;
    let options = match server {
        Some(server) => {
            let options = server.connection_resetter.redirect_to_primary(hosts[0].clone());
            options.application_name(&application_name_for(server.server_id))
        }
        None => connect_to_primary(&hosts).await?.1.clone(),
    };
    Ok(options.statement_cache_capacity(STATEMENT_CACHE_CAPACITY))
}

/// Returns the `application_name` of a server's pooled connections, by which the leader election finds the transactions
/// that a lost server left open.
pub(in crate::store) fn application_name_for(server: ServerId) -> String {
    format!("marshalyard {server}")
}

#[cfg(test)]
mod tests {
    use sea_orm::Statement;

    use super::*;

    #[tokio::test]
    async fn both_sqlite_files_use_a_write_ahead_log_and_sync_every_commit() {
        let folder = tempfile::tempdir().unwrap();
        let database = Database::Sqlite(folder.path().join("a b?%.db"));
        for connections in
            [database.connect_task_database(None).await.unwrap(), database.connect_log_database(None).await.unwrap()]
        {
            let sql = "SELECT journal_mode || synchronous FROM pragma_journal_mode, pragma_synchronous";
            let row = connections.writer.query_one_raw(Statement::from_string(DbBackend::Sqlite, sql)).await.unwrap();
            assert_eq!(row.unwrap().try_get_by_index::<String>(0).unwrap(), "wal2");
        }
        assert!(folder.path().join("a b?%.db").exists() && folder.path().join("a b?%.logs.db").exists());
    }

    #[cfg(target_os = "linux")]
    #[tokio::test]
    async fn on_sqlite_only_lists_run_at_a_lower_priority() {
        let folder = tempfile::tempdir().unwrap();
        let database = Database::Sqlite(folder.path().join("yard.db"));
        let nice_value = || rustix::process::getpriority_process(None).unwrap();
        let own_nice_value = nice_value();

        for (kind, increase) in [(PoolKind::Writers(1), 0), (PoolKind::Readers, 0), (PoolKind::ListReaders, 5)] {
            let pool = database.open_pool(kind, None).await.unwrap().current().inner;
            let mut connection = pool.get_sqlite_connection_pool().acquire().await.unwrap();
            // SQLite calls its progress handler on the thread that runs the statement.
            let (sender, receiver) = std::sync::mpsc::channel();
            connection.lock_handle().await.unwrap().set_progress_handler(1, move || sender.send(nice_value()).is_ok());
            sqlx::query("SELECT 1").execute(&mut *connection).await.unwrap();
            assert_eq!(receiver.try_recv(), Ok(Ord::min(own_nice_value + increase, 19)));
        }
        assert_eq!(nice_value(), own_nice_value);
    }
}
