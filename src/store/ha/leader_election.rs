//! A server's place among those of one database: who is there, and who leads.
//!
//! On PostgreSQL each server keeps one session, whose advisory locks say both. PostgreSQL ends that session when its
//! server dies or falls silent, so no clocks are compared.

use std::{
    fs::{File, TryLockError},
    path::Path,
    sync::Arc,
    time::Duration,
};

use sea_orm::{
    ConnectionTrait, DbBackend, EntityTrait, QuerySelect,
    sqlx::{self, Connection, PgConnection, postgres::PgConnectOptions},
};
use tokio::{
    sync::{oneshot, watch},
    time::{sleep, timeout},
};

use crate::{
    domain::{Error, Result, base::id::ServerId},
    store::{
        Database,
        db::{
            connect::{companion_file_path, postgres_options},
            disk_reserve::DiskReserve,
            entities::leadership,
            pool::ConnectionResetter,
        },
    },
};

const MISSING_DATABASE_CODE: &str = "3D000";
const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// How long a server waits for PostgreSQL, which in turn waits a second longer for it.
const QUERY_TIMEOUT: Duration = Duration::from_secs(5);
const SET_SESSION_TIMEOUT: &str = "SET idle_session_timeout = '6s'";
const SELECT_IS_READ_ONLY: &str = "SELECT current_setting('transaction_read_only')::boolean";
const JOIN_RETRY_DELAY: Duration = Duration::from_millis(200);
/// Of `REJOIN`, for a server that has just died to let go.
const MAX_JOIN_TRIES: u32 = 10;

// The first key of each lock is "yard" in ASCII; for a server's own, the next number.
const TRY_EXCLUSIVE_DATABASE_LOCK: &str = "SELECT pg_try_advisory_lock(2036429412, 2)";
const TRY_SHARED_DATABASE_LOCK: &str = "SELECT pg_try_advisory_lock_shared(2036429412, 2)";
const TRY_LEADER_LOCK: &str = "SELECT pg_try_advisory_lock(2036429412, 3)";
const TAKE_SERVER_ID_LOCK: &str = "SELECT pg_advisory_lock_shared(2036429413, $1)";
pub(crate) const SELECT_CONNECTED_SERVERS: &str = "SELECT DISTINCT objid::int FROM pg_locks WHERE locktype = 'advisory' \
    AND classid = 2036429413 AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) ORDER BY 1";
/// A server that froze inside a transaction would keep its locks, and with them every other server from writing.
const TERMINATE_STALE_SESSIONS: &str = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() \
    AND usename = current_user AND application_name ~ '^marshalyard [0-9]+$' AND application_name <> ALL($1) \
    AND xact_start < now() - interval '0.5s'";
const BEGIN_TERM: &str = "INSERT INTO leadership VALUES (1, 1, $1) \
    ON CONFLICT (\"row\") DO UPDATE SET term = leadership.term + 1, server = $1 RETURNING term";

/// One unbroken time of leading. The first is 1.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct LeaderTerm(pub i64);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Membership {
    /// The last try to reach the database has failed.
    pub is_database_unreachable: bool,
    pub servers: Vec<ServerId>,
    /// While this server leads.
    pub term: Option<LeaderTerm>,
}

/// It is given up with this value, or with the process.
pub struct LeaderElection {
    pub(crate) server_id: ServerId,
    pub(crate) membership: watch::Receiver<Membership>,
    pub(crate) connection_resetter: ConnectionResetter,
    /// Only a server on SQLite has one.
    pub(crate) disk_reserve: Option<Arc<DiskReserve>>,
    is_candidate: watch::Sender<bool>,
    /// On SQLite.
    _sqlite_lock: Option<(File, watch::Sender<Membership>)>,
}

impl LeaderElection {
    /// With `alone`, and always on SQLite, no other server may have one.
    pub async fn join(database: &Database, alone: bool) -> Result<Self> {
        let ((candidate, wishes), line) = (watch::channel(false), ConnectionResetter::default());
        let (publish, roll) = watch::channel(Membership::default());
        match database {
            Database::Sqlite(file) => {
                let (lock, id) = (lock_sqlite_database(file).await?, ServerId::default());
                publish.send_replace(Membership {
                    is_database_unreachable: false,
                    servers: vec![id],
                    term: Some(LeaderTerm(1)),
                });
                let failed =
                    |error| Error::internal(format!("cannot keep a reserve beside {}: {error}", file.display()));
                let disk_reserve = Some(Arc::new(DiskReserve::open(file).map_err(failed)?));
                Ok(Self {
                    server_id: id,
                    membership: roll,
                    connection_resetter: line,
                    disk_reserve,
                    is_candidate: candidate,
                    _sqlite_lock: Some((lock, publish)),
                })
            }
            Database::Postgres(url) => {
                let (options, (reply, joined)) = (postgres_options(url, None)?, oneshot::channel());
                let member = MembershipSession {
                    connect_options: options,
                    is_exclusive: alone,
                    server_id: None,
                    connection_resetter: line.clone(),
                    membership_sender: publish,
                    is_candidate: wishes,
                };
                // On a thread of its own, so that a server that is only busy is not taken for frozen.
                crate::store::spawn_on_own_thread("seat", member.run(reply))?;
                Ok(Self {
                    server_id: joined.await.map_err(Error::internal)??,
                    membership: roll,
                    connection_resetter: line,
                    disk_reserve: None,
                    is_candidate: candidate,
                    _sqlite_lock: None,
                })
            }
        }
    }

    /// From now on this server leads whenever no other does.
    pub fn become_candidate(&self) {
        self.is_candidate.send_replace(true);
    }
}

async fn lock_sqlite_database(database: &Path) -> Result<File> {
    let failed = |error| Error::internal(format!("cannot open {}: {error}", database.display()));
    let lock = companion_file_path(database, "lock").and_then(File::create).map_err(failed)?;
    for _ in 0..MAX_JOIN_TRIES {
        match lock.try_lock() {
            Ok(()) => return Ok(lock),
            Err(TryLockError::WouldBlock) => sleep(JOIN_RETRY_DELAY).await,
            Err(TryLockError::Error(error)) => return Err(failed(error)),
        }
    }
    let file = database.display();
    Err(Error::AlreadyExists(format!("another server is using {file}; stop it, or give this one its own --data-dir")))
}

struct MembershipSession {
    connect_options: PgConnectOptions,
    is_exclusive: bool,
    server_id: Option<ServerId>,
    connection_resetter: ConnectionResetter,
    membership_sender: watch::Sender<Membership>,
    is_candidate: watch::Receiver<bool>,
}

async fn with_query_timeout<T>(work: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    timeout(QUERY_TIMEOUT, work).await.unwrap_or_else(|late| Err(sqlx::Error::Io(late.into())))
}

async fn query_connected_servers(session: &mut PgConnection) -> sqlx::Result<Vec<ServerId>> {
    let numbers: Vec<i32> = sqlx::query_scalar(SELECT_CONNECTED_SERVERS).fetch_all(session).await?;
    Ok(numbers.into_iter().map(|number| ServerId(number as u16)).collect())
}

/// Fails on a standby, and on a primary that a failover has made read-only. The session is then made anew.
async fn check_writable(session: &mut PgConnection) -> sqlx::Result<()> {
    if sqlx::query_scalar(SELECT_IS_READ_ONLY).fetch_one(session).await? {
        return Err(sqlx::Error::Configuration("the server is read-only; name the primary".into()));
    }
    Ok(())
}

async fn terminate_stale_sessions(session: &mut PgConnection, present: &[ServerId]) -> sqlx::Result<()> {
    let present = Vec::from_iter(present.iter().copied().map(application_name_for));
    sqlx::query(TERMINATE_STALE_SESSIONS).bind(present).execute(session).await.map(drop)
}

impl MembershipSession {
    async fn run(mut self, reply: oneshot::Sender<Result<ServerId>>) {
        let mut session = match self.join().await {
            Ok((session, id)) => reply.send(Ok(id)).ok().map(|()| session),
            Err(error) => return drop(reply.send(Err(error))),
        };
        while self.is_candidate.has_changed().is_ok() {
            session = match session {
                Some(mut session) => match with_query_timeout(self.heartbeat(&mut session)).await {
                    Ok(()) => Some(session),
                    Err(error) => {
                        tracing::warn!(%error, "lost the session with PostgreSQL");
                        self.membership_sender.send_modify(|roll| (roll.term, roll.servers) = (None, Vec::new()));
                        self.connection_resetter.reset_connections();
                        None
                    }
                },
                None => self.rejoin().await,
            };
            if session.is_some() && !self.membership_sender.borrow().servers.is_empty() {
                let _ = timeout(HEARTBEAT_INTERVAL, self.is_candidate.changed()).await;
            }
        }
    }

    async fn rejoin(&mut self) -> Option<PgConnection> {
        let joined = self.join().await;
        if joined.is_ok() && self.membership_sender.borrow().is_database_unreachable {
            // Connections that were begun meanwhile may lead nowhere too.
            self.connection_resetter.reset_connections();
        }
        if self.membership_sender.send_if_modified(|roll| {
            std::mem::replace(&mut roll.is_database_unreachable, joined.is_err()) != roll.is_database_unreachable
        }) {
            match &joined {
                Ok(_) => tracing::info!("PostgreSQL answers again"),
                Err(error) => tracing::warn!(%error, "calls are refused until PostgreSQL answers; tasks run on"),
            }
        }
        if joined.is_err() {
            sleep(JOIN_RETRY_DELAY).await;
        }
        joined.ok().map(|(session, _)| session)
    }

    async fn join(&mut self) -> Result<(PgConnection, ServerId)> {
        let place = format!("{}:{}", self.connect_options.get_host(), self.connect_options.get_port());
        let failed = |error: sqlx::Error| {
            let why = match error.as_database_error() {
                Some(said) if said.code().is_some_and(|code| code == MISSING_DATABASE_CODE) => {
                    format!("{}; create it", said.message())
                }
                // Written whole, it would name a line of PostgreSQL's source.
                Some(said) => said.message().to_owned(),
                None => error.to_string(),
            };
            Error::invalid("database_url", format!("cannot use PostgreSQL at {place}: {why}"))
        };
        let (session, id) = with_query_timeout(self.try_join()).await.map_err(failed)?.ok_or_else(|| {
            let why = "servers can share one only if all have --launcher kubernetes";
            Error::AlreadyExists(format!("another server is using this PostgreSQL database, and {why}"))
        })?;
        Ok((session, *self.server_id.insert(id)))
    }

    async fn try_join(&self) -> sqlx::Result<Option<(PgConnection, ServerId)>> {
        let mut session = PgConnection::connect_with(&self.connect_options).await?;
        sqlx::query(SET_SESSION_TIMEOUT).execute(&mut session).await?;
        check_writable(&mut session).await?;
        for _ in 0..MAX_JOIN_TRIES {
            let taken = query_connected_servers(&mut session).await?;
            let id = self.server_id.unwrap_or_else(|| ServerId::from_random(uuid::Uuid::new_v4().as_fields().0));
            let is_free = self.server_id.is_some() || !taken.contains(&id);
            if is_free
                && sqlx::query_scalar(if self.is_exclusive {
                    TRY_EXCLUSIVE_DATABASE_LOCK
                } else {
                    TRY_SHARED_DATABASE_LOCK
                })
                .fetch_one(&mut session)
                .await?
            {
                // While it counts as absent: what it had begun before may be open still.
                terminate_stale_sessions(&mut session, &Vec::from_iter(taken.into_iter().filter(|other| *other != id)))
                    .await?;
                sqlx::query(TAKE_SERVER_ID_LOCK).bind(i32::from(id.0)).execute(&mut session).await?;
                return Ok(Some((session, id)));
            }
            sleep(JOIN_RETRY_DELAY).await;
        }
        Ok(None)
    }

    async fn heartbeat(&self, session: &mut PgConnection) -> sqlx::Result<()> {
        check_writable(session).await?;
        let (servers, mut term) = (query_connected_servers(session).await?, self.membership_sender.borrow().term);
        terminate_stale_sessions(session, &servers).await?;
        let would_lead = term.is_none() && *self.is_candidate.borrow();
        if would_lead && sqlx::query_scalar(TRY_LEADER_LOCK).fetch_one(&mut *session).await? {
            let begin = sqlx::query_scalar(BEGIN_TERM).bind(i32::from(self.server_id.unwrap_or_default().0));
            term = Some(LeaderTerm(begin.fetch_one(session).await?));
        }
        let now = Membership { is_database_unreachable: false, servers, term };
        self.membership_sender.send_if_modified(|roll| std::mem::replace(roll, now) != *roll);
        Ok(())
    }
}

/// The `application_name` of a server's other sessions.
pub(crate) fn application_name_for(server: ServerId) -> String {
    format!("marshalyard {server}")
}

impl LeaderTerm {
    /// The newest term. Within a transaction, no other can begin until that ends.
    pub(crate) async fn read_newest(connection: &impl ConnectionTrait) -> Result<Self> {
        if connection.get_database_backend() == DbBackend::Sqlite {
            return Ok(Self(1));
        }
        Ok(Self(leadership::Entity::find().lock_shared().one(connection).await?.map_or(0, |row| row.term)))
    }

    pub(crate) fn check_is_newest(self, newest: Self) -> Result<()> {
        if self == newest { Ok(()) } else { Err(Error::DatabaseUnavailable("this server no longer leads".into())) }
    }
}
