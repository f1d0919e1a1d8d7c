//! Everything durable. Calls made for a user take a `Permit`; the control loops go through `System`.

pub mod artifacts;
pub mod db;
pub mod ha;
#[path = "../../migrations/mod.rs"]
mod migrations;
mod monitoring;
mod notifications;
mod system;
mod task_activity;
mod tasks;
pub mod tenancy;
mod writer;

use std::{borrow::Cow, sync::Arc};

pub use artifacts::{
    code::CodeArchiveStream,
    logs::{DecodedLogChunk, LogCollectionState, LogFilter, LogOffset, MetricCursor, ReplicaLogId},
};
pub use db::connect::Database;
pub use ha::leader_election::{LeaderElection, LeaderTerm, Membership};
use sea_orm::{DbErr, EntityTrait, RuntimeErr, Set, sea_query::OnConflict, sqlx};
pub use system::SystemStore;
pub use task_activity::{TaskActivity, TaskUseGuard};
pub use tasks::{
    TaskSubmission,
    dependencies::ResolvedDependency,
    events::{EventPage, EventScope},
    list::{TaskListQuery, TaskPage},
    summary::TaskSummary,
    sweeps::SweepSubmission,
};
pub use tenancy::{
    browser_sessions::{BrowserSessionKey, BrowserSessionOwner},
    directory::DIRECTORY_MAX_AGE,
    keys::InstallationKeys,
};
use tokio::sync::watch;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use self::{
    artifacts::logs::LogDatabase,
    db::{entities::installation, pool::DatabasePool},
    ha::notification_relay::NotificationRelay,
    notifications::StoreNotifications,
    tenancy::directory::DirectoryCache,
    writer::TaskWriter,
};
use crate::domain::{
    Error, Result,
    base::id::{ServerId, TaskId},
    lifecycle::RetryPolicy,
};

#[derive(Clone)]
pub struct Store(Arc<StoreInner>);

struct StoreInner {
    installation_id: Uuid,
    keys: InstallationKeys,
    server_id: ServerId,
    membership: watch::Receiver<Membership>,
    readers: DatabasePool,
    writer: TaskWriter,
    notifications: Arc<StoreNotifications>,
    directory_cache: Arc<DirectoryCache>,
    logs: LogDatabase,
    _relay_task: Option<AbortOnDropHandle<()>>,
}

impl Store {
    /// For a process that is no server. It connects, and brings the schema up to date.
    pub async fn open(database: &Database, rules: RetryPolicy) -> Result<Self> {
        Self::connect(database, rules, None).await
    }

    /// As `open`, for a server.
    pub async fn open_as_server(seat: &LeaderElection, database: &Database, rules: RetryPolicy) -> Result<Self> {
        Self::connect(database, rules, Some(seat)).await
    }

    async fn connect(database: &Database, rules: RetryPolicy, seat: Option<&LeaderElection>) -> Result<Self> {
        let (server, tasks) = (seat.map(|seat| seat.server_id), database.connect_task_database(seat).await?);
        let roll = seat.map_or_else(|| watch::channel(Membership::default()).1, |seat| seat.membership.clone());
        let mut secret_key = vec![0; 32];
        getrandom::fill(&mut secret_key).map_err(Error::internal)?;
        let fresh = installation::ActiveModel {
            row: Set(1),
            id: Set(Uuid::new_v4()),
            last_event: Set(0),
            last_record: Set(0),
            pruned_event: Set(0),
            revision: Set(0),
            secret_key: Set(secret_key),
            ..Default::default()
        };
        let keep = OnConflict::column(installation::Column::Row).do_nothing().to_owned();
        installation::Entity::insert(fresh).on_conflict(keep).exec_without_returning(&tasks.writer).await?;
        let shared = if let Database::Postgres(url) = database {
            Some(db::connect::postgres_options(url, server)?)
        } else {
            None
        };
        let (feed, mirror) =
            (Arc::new(StoreNotifications::new(shared.is_some().then(Arc::default))), Arc::<DirectoryCache>::default());
        let relay = shared.map(|options| NotificationRelay {
            notifications: feed.clone(),
            directory_cache: mirror.clone(),
            readers: tasks.readers.clone(),
            connect_options: options,
        });
        let stored = installation::Entity::find().require_one(&tasks.readers).await?;
        Ok(Self(Arc::new(StoreInner {
            installation_id: stored.id,
            keys: InstallationKeys(stored.secret_key),
            server_id: server.unwrap_or_default(),
            _relay_task: relay.map(|relay| AbortOnDropHandle::new(tokio::spawn(relay.run(roll.clone())))),
            membership: roll,
            readers: tasks.readers,
            writer: TaskWriter::start(tasks.writer, feed.clone(), mirror.clone(), rules)?,
            notifications: feed,
            directory_cache: mirror,
            logs: LogDatabase::new(database.connect_log_database(seat).await?),
        })))
    }

    pub fn installation_id(&self) -> Uuid {
        self.0.installation_id
    }

    pub fn server_id(&self) -> ServerId {
        self.0.server_id
    }

    pub fn keys(&self) -> &InstallationKeys {
        &self.0.keys
    }

    pub fn task_activity(&self, task: TaskId) -> Arc<TaskActivity> {
        self.0.notifications.activity_tracker.for_task(task)
    }

    /// Fails while the database's disk has no room for more tasks, logs or uploads.
    pub fn check_disk_space(&self) -> Result<()> {
        self.0.writer.pool().check_disk_space()
    }

    /// Access without permits. It is for the control loops, never for a caller's request.
    pub fn system(&self) -> SystemStore {
        SystemStore(self.clone(), None)
    }
}

/// SQLite's codes for a full disk and for shared memory that cannot grow, and PostgreSQL's for a full disk.
const DISK_FULL_CODES: [&str; 3] = ["13", "4874", "53100"];

/// PostgreSQL's code for a write to a server that is read-only, as the old primary is after a failover.
const READ_ONLY_CODE: &str = "25006";

/// The code with which the database itself refused a statement.
fn database_error_code(error: &DbErr) -> Option<Cow<'_, str>> {
    let (DbErr::Conn(RuntimeErr::SqlxError(cause))
    | DbErr::Exec(RuntimeErr::SqlxError(cause))
    | DbErr::Query(RuntimeErr::SqlxError(cause))) = error
    else {
        return None;
    };
    cause.as_database_error()?.code()
}

impl From<DbErr> for Error {
    fn from(error: DbErr) -> Self {
        if database_error_code(&error).is_some_and(|code| DISK_FULL_CODES.contains(&&*code)) {
            return Self::DiskFull(error.to_string());
        }
        let passing = match &error {
            DbErr::ConnectionAcquire(_) | DbErr::Conn(_) => true,
            DbErr::Exec(RuntimeErr::SqlxError(cause)) | DbErr::Query(RuntimeErr::SqlxError(cause)) => match &**cause {
                sqlx::Error::Io(_)
                | sqlx::Error::PoolTimedOut
                | sqlx::Error::PoolClosed
                | sqlx::Error::Tls(_)
                | sqlx::Error::Protocol(_) => true,
                // PostgreSQL's codes for a broken connection, a standby, a conflict, a lack of room and a shutdown.
                sqlx::Error::Database(cause) => cause.code().is_some_and(|code| {
                    code.len() == 5
                        && ["08", "25006", "25P03", "40", "53", "57"].iter().any(|class| code.starts_with(class))
                }),
                _ => false,
            },
            _ => false,
        };
        if passing { Self::DatabaseUnavailable(error.to_string()) } else { Self::internal(error) }
    }
}

fn spawn_on_own_thread(name: &str, work: impl Future<Output = ()> + Send + 'static) -> Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Error::internal)?;
    let run = move || runtime.block_on(work);
    std::thread::Builder::new().name(name.into()).spawn(run).map(drop).map_err(Error::internal)
}
