//! The store keeps all durable state, in SQLite or PostgreSQL.
//!
//! Calls made for a user go through [`Store`] and take a `Permit`, which proves that the user passed an access check.
//! The control loops act for no user, and go through [`SystemStore`]. `tasks/`, `artifacts/`, `tenancy/` and `ha/` each
//! add the methods for their own subject to those two types. The other modules are lower layers. From the top, they
//! are: (1) `writer/`; (2) `rows/` and `directory_cache.rs`; (3) `db/` and `notifications/`.
//!
//! The tables form two databases. The log database holds logs, the metrics and checkpoints that jobs report, and the
//! bytes of uploaded code. The task database holds everything else. On SQLite they are two files, and on PostgreSQL
//! they are one database with separate connections.
//!
//! The hard parts are explained at the top of their files:
//!
//! - `writer/mod.rs`: how writes are batched and committed.
//! - `tasks/events.rs`: why an event stream has no gaps.
//! - `tasks/staged_sweeps.rs`: how a large sweep appears whole without holding up other writes.
//! - `tasks/visibility.rs`: how a search reads only the tasks that its caller may see.
//! - `ha/leader_election.rs`: how a leader is elected.

mod artifacts;
mod db;
mod directory_cache;
mod ha;
#[path = "../../migrations/mod.rs"]
mod migrations;
mod monitoring;
mod notifications;
mod rows;
mod system;
mod tasks;
mod tenancy;
mod writer;

use std::sync::Arc;

pub use artifacts::{
    code::CodeArchiveStream,
    logs::{DecodedLogChunk, LogAppend, LogBucket, LogBucketSettings, LogFilter, LogOffset, ReplicaLogWriter},
    metric_summaries::ReportedMetrics,
    metrics::MetricCursor,
    replica_log_id::ReplicaLogId,
};
pub use db::connect::Database;
#[cfg(test)]
pub use db::simulated_faults;
pub use ha::{
    copy_to_postgres::CopyOutcome,
    leader_election::{LeaderElection, LeaderTerm, Membership},
};
pub use notifications::task_activity::{TaskActivity, TaskUseGuard};
pub use rows::dependencies::ResolvedDependency;
use sea_orm::{EntityTrait, Set, sea_query::OnConflict};
pub use system::SystemStore;
pub use tasks::{
    deliveries::{LoggedEvent, NotificationCursor},
    events::{EventPage, EventScope},
    list::{TaskListQuery, TaskPage},
    names::NameMatch,
    summary::TaskSummary,
    sweeps::SweepJobOrder,
};
pub use tenancy::{
    browser_sessions::{BrowserSessionKey, BrowserSessionOwner},
    directory::DIRECTORY_MAX_AGE,
    keys::InstallationKeys,
    measured_usage::UsageSample,
    usage_report::UsageQuery,
};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;
pub use writer::submission::{SweepRequest, SweepSubmission, TaskSubmission};

use self::{
    artifacts::logs::LogDatabase,
    db::{connect::PoolKind, entities::installation, pool::DatabasePool, writer_connection::WriterConnection},
    directory_cache::DirectoryCache,
    ha::notification_relay::NotificationRelay,
    notifications::StoreNotifications,
    writer::TaskWriter,
};
use crate::domain::{
    Error, Result,
    base::id::{ServerId, TaskId},
    lifecycle::RetryPolicy,
};

/// A handle to the database, for calls that are made for a user. Clones share their connections and caches.
#[derive(Clone)]
pub struct Store {
    inner: Arc<StoreInner>,
}

struct StoreInner {
    installation_id: Uuid,
    keys: InstallationKeys,
    server_id: ServerId,
    /// Which servers share the database, and whether this server leads.
    membership: watch::Receiver<Membership>,
    /// The connections for reads of the task database that find their rows by a key, such as those of authentication.
    readers: DatabasePool,
    /// The connections for reads of the task database that may examine many rows: lists, counts and reports. Such reads
    /// wait for each other, but never take a connection from `readers`.
    list_readers: DatabasePool,
    writer: TaskWriter,
    /// Lets only one caller at a time on this server create the staged jobs of sweeps.
    staged_jobs_lock: tokio::sync::Mutex<()>,
    notifications: Arc<StoreNotifications>,
    /// The in-memory copy of the directory: users, groups, tokens, virtual clusters and the like.
    directory_cache: Arc<DirectoryCache>,
    logs: LogDatabase,
    /// Runs the `NotificationRelay` until the store is dropped. `None` on SQLite.
    _relay_task: Option<AbortOnDropHandle<()>>,
}

impl Store {
    /// Connects to the database and brings its schema up to date, for a process that is not a server.
    pub async fn open(database: &Database, retry_policy: RetryPolicy) -> Result<Self> {
        Self::connect(database, retry_policy, None).await
    }

    /// Connects to the database and brings its schema up to date, for the server that has joined `election`.
    pub async fn open_as_server(
        election: &LeaderElection,
        database: &Database,
        retry_policy: RetryPolicy,
    ) -> Result<Self> {
        Self::connect(database, retry_policy, Some(election)).await
    }

    async fn connect(
        database: &Database,
        retry_policy: RetryPolicy,
        election: Option<&LeaderElection>,
    ) -> Result<Self> {
        let pool_context = election.map(|election| &election.pool_context);
        let server_id = pool_context.map(|context| context.server_id);
        let task_pools = database.connect_task_database(pool_context).await?;
        let membership = match election {
            Some(election) => election.membership.clone(),
            None => watch::channel(Membership::default()).1,
        };

        // Only the first process that opens the database gets to choose the installation's id and key.
        let mut secret_key = vec![0; 32];
        getrandom::fill(&mut secret_key).map_err(Error::internal)?;
        let new_installation = installation::ActiveModel {
            row: Set(1),
            id: Set(Uuid::new_v4()),
            last_event: Set(0),
            last_record: Set(0),
            pruned_event: Set(0),
            revision: Set(0),
            secret_key: Set(secret_key),
            ..Default::default()
        };
        let keep_existing = OnConflict::column(installation::Column::Row).do_nothing().to_owned();
        installation::Entity::insert(new_installation)
            .on_conflict(keep_existing)
            .exec_without_returning(&task_pools.writer)
            .await?;

        let relay_options = match database {
            Database::Postgres(url) => Some(db::connect::postgres_options(url, pool_context).await?),
            Database::Sqlite(_) => None,
        };
        let outbox = relay_options.is_some().then(Arc::default);
        let notifications = Arc::new(StoreNotifications::new(outbox));
        let directory_cache = Arc::<DirectoryCache>::default();
        let relay = relay_options.map(|connect_options| NotificationRelay {
            notifications: notifications.clone(),
            directory_cache: directory_cache.clone(),
            readers: task_pools.readers.clone(),
            connect_options,
        });

        let installation_row = installation::Entity::find().require_one(&task_pools.readers).await?;
        let writer = TaskWriter::start(
            WriterConnection::open(database, &task_pools.writer)?,
            task_pools.writer,
            notifications.clone(),
            directory_cache.clone(),
            retry_policy,
        )?;
        let inner = StoreInner {
            installation_id: installation_row.id,
            keys: InstallationKeys { secret_key: installation_row.secret_key },
            server_id: server_id.unwrap_or_default(),
            _relay_task: relay.map(|relay| AbortOnDropHandle::new(tokio::spawn(relay.run(membership.clone())))),
            membership,
            readers: task_pools.readers,
            list_readers: database.open_pool(PoolKind::ListReaders, pool_context).await?,
            writer,
            staged_jobs_lock: Default::default(),
            logs: LogDatabase::new(database.connect_log_database(pool_context).await?, notifications.clone()),
            notifications,
            directory_cache,
        };
        Ok(Self { inner: Arc::new(inner) })
    }

    /// Returns the id that tells this installation's pods and processes from those of other installations.
    pub fn installation_id(&self) -> Uuid {
        self.inner.installation_id
    }

    pub fn server_id(&self) -> ServerId {
        self.inner.server_id
    }

    /// Returns the keys from which report tokens, notebook tokens and the SSH host key are derived.
    pub fn keys(&self) -> &InstallationKeys {
        &self.inner.keys
    }

    /// Returns the shared record of whether anyone is using `task`.
    pub fn task_activity(&self, task: TaskId) -> Arc<TaskActivity> {
        self.inner.notifications.activity_tracker.for_task(task)
    }

    /// Fails while the database's disk has no room for more tasks, logs or uploads.
    pub fn check_disk_space(&self) -> Result<()> {
        self.inner.writer.pool().check_disk_space()
    }

    /// Returns a handle that needs no permits. It is for the control loops, never for a caller's request.
    pub fn system(&self) -> SystemStore {
        SystemStore { store: self.clone(), term: None }
    }
}

/// Runs `work` on a new thread with its own runtime, where a busy main runtime cannot delay the work.
fn spawn_on_own_thread(name: &str, work: impl Future<Output = ()> + Send + 'static) -> Result<()> {
    // A test's paused clock belongs to one runtime, so that runtime must run everything that reads the clock.
    #[cfg(test)]
    if crate::clock::is_paused() {
        tokio::spawn(work);
        return Ok(());
    }

    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::internal)?;
    let run = move || runtime.block_on(work);
    std::thread::Builder::new().name(name.into()).spawn(run).map(drop).map_err(Error::internal)
}
