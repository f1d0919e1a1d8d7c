//! Connection pools whose statements can be cancelled, and whose connections can be replaced.
//!
//! A PostgreSQL server that stops answering does not close its connections. A statement would then wait for ever, and
//! would block the one thread that writes tasks. The leader election notices such an outage when its own session is
//! lost, and uses the `ConnectionResetter` to fail every waiting statement.

use std::sync::Arc;

use parking_lot::Mutex;
use sea_orm::{
    ConnectionTrait, DatabaseConnection, DatabaseTransaction, DbBackend, DbErr, ExecResult, QueryResult, RuntimeErr,
    SqliteTransactionMode, Statement, TransactionOptions, TransactionTrait, sqlx::postgres::PgConnectOptions,
};
use tokio::sync::OwnedMutexGuard;
use tokio_util::sync::CancellationToken;

use super::{
    disk_reserve::DiskReserve,
    errors::{READ_ONLY_CODE, database_error_code},
};

/// Resets all of one server's connection pools at once.
#[derive(Clone, Default)]
pub struct ConnectionResetter {
    /// The parent of every pool's cancellation token. A reset cancels it, and puts a new token in its place.
    cancellation: Arc<Mutex<CancellationToken>>,
    /// The host and port of the primary, once the election has found it.
    primary: Arc<Mutex<Option<(String, u16)>>>,
}

impl ConnectionResetter {
    /// Fails every statement that waits on one of the pools, and makes the pools open new connections.
    pub fn reset_connections(&self) {
        std::mem::take(&mut *self.cancellation.lock()).cancel();
    }

    /// Makes the pools connect to the host of `primary`. They are reset if they have used another host so far.
    pub fn set_primary(&self, primary: &PgConnectOptions) {
        let address = (primary.get_host().to_owned(), primary.get_port());
        let previous = self.primary.lock().replace(address.clone());
        if previous.is_some_and(|previous| previous != address) {
            self.reset_connections();
        }
    }

    /// Returns `options` with the primary's host and port.
    pub fn redirect_to_primary(&self, options: PgConnectOptions) -> PgConnectOptions {
        match &*self.primary.lock() {
            Some((host, port)) => options.host(host).port(*port),
            None => options,
        }
    }

    /// Creates a PostgreSQL pool with the same settings as `template`, and no connections yet.
    fn new_pool_like(&self, template: &DatabaseConnection) -> DatabaseConnection {
        let template = template.get_postgres_connection_pool();
        let options = self.redirect_to_primary(template.connect_options().as_ref().clone());
        template.options().clone().connect_lazy_with(options).into()
    }

    fn make_cancellable<C>(&self, inner: C) -> CancellableConnection<C> {
        CancellableConnection { inner, cancellation: self.cancellation.lock().child_token(), _write_guard: None }
    }
}

/// A SeaORM connection or transaction whose statements fail as soon as its pool is reset.
#[derive(Clone)]
pub struct CancellableConnection<C> {
    pub inner: C,
    cancellation: CancellationToken,
    _write_guard: SqliteWriteGuard,
}

/// While this value exists, nothing else in this process writes to the SQLite file. It is `None` on PostgreSQL, and for
/// a pool that only reads.
pub type SqliteWriteGuard = Option<Arc<OwnedMutexGuard<()>>>;

/// A transaction whose statements fail as soon as its pool is reset.
pub type Transaction = CancellableConnection<DatabaseTransaction>;

/// Runs `work`, but fails if its pool is reset meanwhile. If `work` finds the database server read-only, the pool is
/// reset, since a new connection may reach the new primary.
async fn run_unless_cancelled<T>(
    cancellation: &CancellationToken,
    work: impl Future<Output = Result<T, DbErr>>,
) -> Result<T, DbErr> {
    #[cfg(test)]
    let _clock_guard = crate::clock::hold_still();
    #[cfg(test)]
    super::simulated_faults::check_is_up()?;
    let lost = || Err(DbErr::Conn(RuntimeErr::Internal("the session with PostgreSQL was lost".into())));
    let outcome = cancellation.run_until_cancelled(work).await.unwrap_or_else(lost);
    if outcome.as_ref().err().and_then(database_error_code).is_some_and(|code| code == READ_ONLY_CODE) {
        cancellation.cancel();
    }
    outcome
}

impl Transaction {
    pub async fn commit(self) -> Result<(), DbErr> {
        run_unless_cancelled(&self.cancellation, self.inner.commit()).await?;
        #[cfg(test)]
        super::simulated_faults::count_commit()?;
        Ok(())
    }
}

/// A pool that replaces its connections after a reset.
#[derive(Clone)]
pub struct DatabasePool {
    resetter: ConnectionResetter,
    current: Arc<Mutex<CancellableConnection<DatabaseConnection>>>,
    /// For a pool that writes to SQLite, the reserve that gives a write space when the disk is full.
    disk_reserve: Option<Arc<DiskReserve>>,
    /// For a pool that writes to SQLite, the lock that lets the pool and the task writer's own connection take turns.
    /// SQLite does not queue the writers that wait for its own lock, so one connection could starve the other.
    write_lock: Option<Arc<tokio::sync::Mutex<()>>>,
}

impl DatabasePool {
    /// Wraps `connection`. For SQLite, `resetter` must never be used, because only PostgreSQL's connections can be
    /// replaced.
    pub fn new(connection: DatabaseConnection, resetter: ConnectionResetter) -> Self {
        let current = Arc::new(resetter.make_cancellable(connection).into());
        Self { current, resetter, disk_reserve: None, write_lock: None }
    }

    /// Makes this the pool through which the database is written to.
    pub fn for_writes(self, disk_reserve: Option<Arc<DiskReserve>>) -> Self {
        let write_lock = (self.get_database_backend() == DbBackend::Sqlite).then(Arc::default);
        Self { disk_reserve, write_lock, ..self }
    }

    /// Fails while the disk has no room for more tasks, logs or uploads.
    pub fn check_disk_space(&self) -> crate::domain::Result<()> {
        self.check_disk_space_for(0)
    }

    /// Fails if the disk would have no room for more tasks, logs or uploads once `bytes` more were stored.
    pub fn check_disk_space_for(&self, bytes: u64) -> crate::domain::Result<()> {
        self.disk_reserve.as_deref().map_or(Ok(()), |reserve| reserve.check_space(bytes))
    }

    /// Waits until the earlier writes to SQLite are done. Releases some of the disk reserve if the disk is nearly full.
    pub async fn take_sqlite_write_lock(&self) -> SqliteWriteGuard {
        let guard = self.write_lock.clone()?.lock_owned().await;
        if let Some(reserve) = &self.disk_reserve {
            reserve.release_space_if_low();
        }
        Some(guard.into())
    }

    /// Returns the connections for one statement or one transaction.
    async fn connections_with_write_lock(&self) -> CancellableConnection<DatabaseConnection> {
        CancellableConnection { _write_guard: self.take_sqlite_write_lock().await, ..self.current() }
    }

    /// Returns the underlying pool, which is first replaced if it has been reset.
    pub fn current(&self) -> CancellableConnection<DatabaseConnection> {
        let mut current = self.current.lock();
        if current.cancellation.is_cancelled() {
            *current = self.resetter.make_cancellable(self.resetter.new_pool_like(&current.inner));
        }
        current.clone()
    }

    /// Returns `options` with the host and port that this pool's new connections use.
    pub fn redirect_to_primary(&self, options: PgConnectOptions) -> PgConnectOptions {
        self.resetter.redirect_to_primary(options)
    }

    /// Returns a PostgreSQL pool with new connections, for a thread with its own runtime. A socket is watched by the
    /// runtime that opened it.
    pub fn for_own_thread(&self) -> Self {
        Self::new(self.resetter.new_pool_like(&self.current().inner), self.resetter.clone())
    }

    /// Begins a transaction that will write. On SQLite it takes the file's write lock at once. By default SQLite would
    /// take that lock only at the first write, and could then fail instead of waiting for the lock.
    pub async fn begin_write(&self) -> Result<Transaction, DbErr> {
        let sqlite_transaction_mode = Some(SqliteTransactionMode::Immediate);
        self.begin_with_options(TransactionOptions { sqlite_transaction_mode, ..Default::default() }).await
    }

    pub async fn begin_with_options(&self, options: TransactionOptions) -> Result<Transaction, DbErr> {
        let CancellableConnection { inner, cancellation, _write_guard } = self.connections_with_write_lock().await;
        Ok(CancellableConnection {
            inner: run_unless_cancelled(&cancellation, inner.begin_with_options(options)).await?,
            cancellation,
            _write_guard,
        })
    }
}

#[async_trait::async_trait]
impl<C: ConnectionTrait + Send> ConnectionTrait for CancellableConnection<C> {
    fn get_database_backend(&self) -> DbBackend {
        self.inner.get_database_backend()
    }

    async fn execute_raw(&self, statement: Statement) -> Result<ExecResult, DbErr> {
        run_unless_cancelled(&self.cancellation, self.inner.execute_raw(statement)).await
    }

    async fn execute_unprepared(&self, statement: &str) -> Result<ExecResult, DbErr> {
        run_unless_cancelled(&self.cancellation, self.inner.execute_unprepared(statement)).await
    }

    async fn query_one_raw(&self, statement: Statement) -> Result<Option<QueryResult>, DbErr> {
        run_unless_cancelled(&self.cancellation, self.inner.query_one_raw(statement)).await
    }

    async fn query_all_raw(&self, statement: Statement) -> Result<Vec<QueryResult>, DbErr> {
        run_unless_cancelled(&self.cancellation, self.inner.query_all_raw(statement)).await
    }
}

#[async_trait::async_trait]
impl ConnectionTrait for DatabasePool {
    fn get_database_backend(&self) -> DbBackend {
        self.current.lock().get_database_backend()
    }

    async fn execute_raw(&self, statement: Statement) -> Result<ExecResult, DbErr> {
        self.connections_with_write_lock().await.execute_raw(statement).await
    }

    async fn execute_unprepared(&self, statement: &str) -> Result<ExecResult, DbErr> {
        self.connections_with_write_lock().await.execute_unprepared(statement).await
    }

    async fn query_one_raw(&self, statement: Statement) -> Result<Option<QueryResult>, DbErr> {
        self.connections_with_write_lock().await.query_one_raw(statement).await
    }

    async fn query_all_raw(&self, statement: Statement) -> Result<Vec<QueryResult>, DbErr> {
        self.connections_with_write_lock().await.query_all_raw(statement).await
    }
}
