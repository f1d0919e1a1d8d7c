//! Connections that can be given up. A PostgreSQL that falls silent closes nothing, so a statement would wait for ever,
//! and the one writer with it.

use std::sync::Arc;

use parking_lot::Mutex;
use sea_orm::{
    ConnectionTrait, DatabaseConnection, DatabaseTransaction, DbBackend, DbErr, ExecResult, QueryResult, RuntimeErr,
    SqliteTransactionMode, Statement, TransactionOptions, TransactionTrait,
};
use tokio_util::sync::CancellationToken;

use super::disk_reserve::DiskReserve;
use crate::store::{READ_ONLY_CODE, database_error_code};

/// What all of a server's pools hang on.
#[derive(Clone, Default)]
pub struct ConnectionResetter(Arc<Mutex<CancellationToken>>);

impl ConnectionResetter {
    /// Whatever waits for a connection of theirs fails, and they make new ones.
    pub fn reset_connections(&self) {
        std::mem::take(&mut *self.0.lock()).cancel();
    }

    fn make_cancellable<C>(&self, inner: C) -> CancellableConnection<C> {
        CancellableConnection { inner, cancellation: self.0.lock().child_token() }
    }
}

#[derive(Clone)]
pub struct CancellableConnection<C> {
    pub inner: C,
    cancellation: CancellationToken,
}

pub type Transaction = CancellableConnection<DatabaseTransaction>;

/// Runs `work` unless its pool is given up meanwhile. A pool that leads to a read-only server is given up, since a new
/// connection may reach the new primary.
async fn run_unless_cancelled<T>(
    severed: &CancellationToken,
    work: impl Future<Output = Result<T, DbErr>>,
) -> Result<T, DbErr> {
    let lost = || Err(DbErr::Conn(RuntimeErr::Internal("the session with PostgreSQL was lost".into())));
    let outcome = severed.run_until_cancelled(work).await.unwrap_or_else(lost);
    if outcome.as_ref().err().and_then(database_error_code).is_some_and(|code| code == READ_ONLY_CODE) {
        severed.cancel();
    }
    outcome
}

impl Transaction {
    pub async fn commit(self) -> Result<(), DbErr> {
        run_unless_cancelled(&self.cancellation, self.inner.commit()).await
    }
}

/// The like of a pool for PostgreSQL, with no connections yet.
fn new_pool_like(like: &DatabaseConnection) -> DatabaseConnection {
    let like = like.get_postgres_connection_pool();
    like.options().clone().connect_lazy_with(like.connect_options().as_ref().clone()).into()
}

#[derive(Clone)]
pub struct DatabasePool {
    resetter: ConnectionResetter,
    current: Arc<Mutex<CancellableConnection<DatabaseConnection>>>,
    /// For a pool that writes to SQLite: where a write finds room when the disk is full.
    disk_reserve: Option<Arc<DiskReserve>>,
}

impl DatabasePool {
    /// Only PostgreSQL's `line` is ever severed.
    pub fn new(connection: DatabaseConnection, line: ConnectionResetter) -> Self {
        Self { current: Arc::new(line.make_cancellable(connection).into()), resetter: line, disk_reserve: None }
    }

    pub fn with_disk_reserve(self, disk_reserve: Option<Arc<DiskReserve>>) -> Self {
        Self { disk_reserve, ..self }
    }

    /// Fails while the disk has no room for more tasks, logs or uploads.
    pub fn check_disk_space(&self) -> crate::domain::Result<()> {
        self.disk_reserve.as_deref().map_or(Ok(()), DiskReserve::check_space)
    }

    /// The connection for a write, once that write has room on the disk.
    fn current_for_write(&self) -> CancellableConnection<DatabaseConnection> {
        self.disk_reserve.iter().for_each(|reserve| reserve.release_space_if_low());
        self.current()
    }

    pub fn current(&self) -> CancellableConnection<DatabaseConnection> {
        let mut current = self.current.lock();
        if current.cancellation.is_cancelled() {
            *current = self.resetter.make_cancellable(new_pool_like(&current.inner));
        }
        current.clone()
    }

    /// A socket is watched by the runtime that opened it, so PostgreSQL's is not shared. SQLite takes only one writer.
    pub fn for_own_thread(&self) -> Self {
        match self.get_database_backend() {
            DbBackend::Postgres => Self::new(new_pool_like(&self.current().inner), self.resetter.clone()),
            _ => self.clone(),
        }
    }

    /// Begins a write. SQLite's default would take the lock late, and fail instead of waiting for it.
    pub async fn begin_write(&self) -> Result<Transaction, DbErr> {
        let sqlite_transaction_mode = Some(SqliteTransactionMode::Immediate);
        self.begin_with_options(TransactionOptions { sqlite_transaction_mode, ..Default::default() }).await
    }

    pub async fn begin_with_options(&self, options: TransactionOptions) -> Result<Transaction, DbErr> {
        let CancellableConnection { inner, cancellation: severed } = self.current_for_write();
        Ok(CancellableConnection {
            inner: run_unless_cancelled(&severed, inner.begin_with_options(options)).await?,
            cancellation: severed,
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
        self.current_for_write().execute_raw(statement).await
    }

    async fn execute_unprepared(&self, statement: &str) -> Result<ExecResult, DbErr> {
        self.current_for_write().execute_unprepared(statement).await
    }

    async fn query_one_raw(&self, statement: Statement) -> Result<Option<QueryResult>, DbErr> {
        self.current().query_one_raw(statement).await
    }

    async fn query_all_raw(&self, statement: Statement) -> Result<Vec<QueryResult>, DbErr> {
        self.current().query_all_raw(statement).await
    }
}
