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

use super::{
    Database,
    connect::{beside, postgres_options},
    disk_reserve::DiskReserve,
    entities::leadership,
    pool::Line,
};
use crate::domain::{Error, Result, id::ServerId};

const NO_DATABASE: &str = "3D000";
const BEAT: Duration = Duration::from_secs(1);
/// How long a server waits for PostgreSQL, which in turn waits a second longer for it.
const PATIENCE: Duration = Duration::from_secs(5);
const SETTINGS: &str = "SET idle_session_timeout = '6s'";
const IS_READ_ONLY: &str = "SELECT current_setting('transaction_read_only')::boolean";
const REJOIN: Duration = Duration::from_millis(200);
/// Of `REJOIN`, for a server that has just died to let go.
const TRIES: u32 = 10;

// The first key of each lock is "yard" in ASCII; for a server's own, the next number.
const ALONE: &str = "SELECT pg_try_advisory_lock(2036429412, 2)";
const TOGETHER: &str = "SELECT pg_try_advisory_lock_shared(2036429412, 2)";
const LEAD: &str = "SELECT pg_try_advisory_lock(2036429412, 3)";
const ANSWER_TO: &str = "SELECT pg_advisory_lock_shared(2036429413, $1)";
pub(super) const SERVERS: &str = "SELECT DISTINCT objid::int FROM pg_locks WHERE locktype = 'advisory' \
    AND classid = 2036429413 AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) ORDER BY 1";
/// A server that froze inside a transaction would keep its locks, and with them every other server from writing.
const END_GHOSTS: &str = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database() \
    AND usename = current_user AND application_name ~ '^marshalyard [0-9]+$' AND application_name <> ALL($1) \
    AND xact_start < now() - interval '0.5s'";
const BEGIN_TERM: &str = "INSERT INTO leadership VALUES (1, 1, $1) \
    ON CONFLICT (\"row\") DO UPDATE SET term = leadership.term + 1, server = $1 RETURNING term";

/// One unbroken time of leading. The first is 1.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Term(pub i64);

#[derive(Debug, Clone, Default, PartialEq)]
pub struct Roll {
    /// The last try to reach the database has failed.
    pub cut_off: bool,
    pub servers: Vec<ServerId>,
    /// While this server leads.
    pub term: Option<Term>,
}

/// It is given up with this value, or with the process.
pub struct Seat {
    pub(super) id: ServerId,
    pub(super) roll: watch::Receiver<Roll>,
    pub(super) line: Line,
    /// Only a server on SQLite has one.
    pub(super) disk_reserve: Option<Arc<DiskReserve>>,
    candidate: watch::Sender<bool>,
    /// On SQLite.
    _only: Option<(File, watch::Sender<Roll>)>,
}

impl Seat {
    /// With `alone`, and always on SQLite, no other server may have one.
    pub async fn take(database: &Database, alone: bool) -> Result<Self> {
        let ((candidate, wishes), line) = (watch::channel(false), Line::default());
        let (publish, roll) = watch::channel(Roll::default());
        match database {
            Database::Sqlite(file) => {
                let (lock, id) = (lock_file(file).await?, ServerId::default());
                publish.send_replace(Roll { cut_off: false, servers: vec![id], term: Some(Term(1)) });
                let failed =
                    |error| Error::internal(format!("cannot keep a reserve beside {}: {error}", file.display()));
                let disk_reserve = Some(Arc::new(DiskReserve::open(file).map_err(failed)?));
                Ok(Self { id, roll, line, disk_reserve, candidate, _only: Some((lock, publish)) })
            }
            Database::Postgres(url) => {
                let (options, (reply, joined)) = (postgres_options(url, None)?, oneshot::channel());
                let member = Member { options, alone, id: None, line: line.clone(), publish, wishes };
                // On a thread of its own, so that a server that is only busy is not taken for frozen.
                super::on_own_thread("seat", member.run(reply))?;
                Ok(Self {
                    id: joined.await.map_err(Error::internal)??,
                    roll,
                    line,
                    disk_reserve: None,
                    candidate,
                    _only: None,
                })
            }
        }
    }

    /// From now on this server leads whenever no other does.
    pub fn stand(&self) {
        self.candidate.send_replace(true);
    }
}

async fn lock_file(database: &Path) -> Result<File> {
    let failed = |error| Error::internal(format!("cannot open {}: {error}", database.display()));
    let lock = beside(database, "lock").and_then(File::create).map_err(failed)?;
    for _ in 0..TRIES {
        match lock.try_lock() {
            Ok(()) => return Ok(lock),
            Err(TryLockError::WouldBlock) => sleep(REJOIN).await,
            Err(TryLockError::Error(error)) => return Err(failed(error)),
        }
    }
    let file = database.display();
    Err(Error::AlreadyExists(format!("another server is using {file}; stop it, or give this one its own --data-dir")))
}

struct Member {
    options: PgConnectOptions,
    alone: bool,
    id: Option<ServerId>,
    line: Line,
    publish: watch::Sender<Roll>,
    wishes: watch::Receiver<bool>,
}

async fn in_time<T>(work: impl Future<Output = sqlx::Result<T>>) -> sqlx::Result<T> {
    timeout(PATIENCE, work).await.unwrap_or_else(|late| Err(sqlx::Error::Io(late.into())))
}

async fn servers(session: &mut PgConnection) -> sqlx::Result<Vec<ServerId>> {
    let numbers: Vec<i32> = sqlx::query_scalar(SERVERS).fetch_all(session).await?;
    Ok(numbers.into_iter().map(|number| ServerId(number as u16)).collect())
}

/// Fails on a standby, and on a primary that a failover has made read-only. The session is then made anew.
async fn check_writable(session: &mut PgConnection) -> sqlx::Result<()> {
    if sqlx::query_scalar(IS_READ_ONLY).fetch_one(session).await? {
        return Err(sqlx::Error::Configuration("the server is read-only; name the primary".into()));
    }
    Ok(())
}

async fn end_ghosts(session: &mut PgConnection, present: &[ServerId]) -> sqlx::Result<()> {
    let present = Vec::from_iter(present.iter().copied().map(session_name));
    sqlx::query(END_GHOSTS).bind(present).execute(session).await.map(drop)
}

impl Member {
    async fn run(mut self, reply: oneshot::Sender<Result<ServerId>>) {
        let mut session = match self.join().await {
            Ok((session, id)) => reply.send(Ok(id)).ok().map(|()| session),
            Err(error) => return drop(reply.send(Err(error))),
        };
        while self.wishes.has_changed().is_ok() {
            session = match session {
                Some(mut session) => match in_time(self.beat(&mut session)).await {
                    Ok(()) => Some(session),
                    Err(error) => {
                        tracing::warn!(%error, "lost the session with PostgreSQL");
                        self.publish.send_modify(|roll| (roll.term, roll.servers) = (None, Vec::new()));
                        self.line.sever();
                        None
                    }
                },
                None => self.rejoin().await,
            };
            if session.is_some() && !self.publish.borrow().servers.is_empty() {
                let _ = timeout(BEAT, self.wishes.changed()).await;
            }
        }
    }

    async fn rejoin(&mut self) -> Option<PgConnection> {
        let joined = self.join().await;
        if joined.is_ok() && self.publish.borrow().cut_off {
            // Connections that were begun meanwhile may lead nowhere too.
            self.line.sever();
        }
        if self.publish.send_if_modified(|roll| std::mem::replace(&mut roll.cut_off, joined.is_err()) != roll.cut_off) {
            match &joined {
                Ok(_) => tracing::info!("PostgreSQL answers again"),
                Err(error) => tracing::warn!(%error, "calls are refused until PostgreSQL answers; tasks run on"),
            }
        }
        if joined.is_err() {
            sleep(REJOIN).await;
        }
        joined.ok().map(|(session, _)| session)
    }

    async fn join(&mut self) -> Result<(PgConnection, ServerId)> {
        let place = format!("{}:{}", self.options.get_host(), self.options.get_port());
        let failed = |error: sqlx::Error| {
            let why = match error.as_database_error() {
                Some(said) if said.code().is_some_and(|code| code == NO_DATABASE) => {
                    format!("{}; create it", said.message())
                }
                // Written whole, it would name a line of PostgreSQL's source.
                Some(said) => said.message().to_owned(),
                None => error.to_string(),
            };
            Error::invalid("database_url", format!("cannot use PostgreSQL at {place}: {why}"))
        };
        let (session, id) = in_time(self.try_join()).await.map_err(failed)?.ok_or_else(|| {
            let why = "servers can share one only if all have --launcher kubernetes";
            Error::AlreadyExists(format!("another server is using this PostgreSQL database, and {why}"))
        })?;
        Ok((session, *self.id.insert(id)))
    }

    async fn try_join(&self) -> sqlx::Result<Option<(PgConnection, ServerId)>> {
        let mut session = PgConnection::connect_with(&self.options).await?;
        sqlx::query(SETTINGS).execute(&mut session).await?;
        check_writable(&mut session).await?;
        for _ in 0..TRIES {
            let taken = servers(&mut session).await?;
            let id = self.id.unwrap_or_else(|| ServerId::drawn(uuid::Uuid::new_v4().as_fields().0));
            let is_free = self.id.is_some() || !taken.contains(&id);
            if is_free && sqlx::query_scalar(if self.alone { ALONE } else { TOGETHER }).fetch_one(&mut session).await? {
                // While it counts as absent: what it had begun before may be open still.
                end_ghosts(&mut session, &Vec::from_iter(taken.into_iter().filter(|other| *other != id))).await?;
                sqlx::query(ANSWER_TO).bind(i32::from(id.0)).execute(&mut session).await?;
                return Ok(Some((session, id)));
            }
            sleep(REJOIN).await;
        }
        Ok(None)
    }

    async fn beat(&self, session: &mut PgConnection) -> sqlx::Result<()> {
        check_writable(session).await?;
        let (servers, mut term) = (servers(session).await?, self.publish.borrow().term);
        end_ghosts(session, &servers).await?;
        let would_lead = term.is_none() && *self.wishes.borrow();
        if would_lead && sqlx::query_scalar(LEAD).fetch_one(&mut *session).await? {
            let begin = sqlx::query_scalar(BEGIN_TERM).bind(i32::from(self.id.unwrap_or_default().0));
            term = Some(Term(begin.fetch_one(session).await?));
        }
        let now = Roll { cut_off: false, servers, term };
        self.publish.send_if_modified(|roll| std::mem::replace(roll, now) != *roll);
        Ok(())
    }
}

/// The `application_name` of a server's other sessions.
pub(super) fn session_name(server: ServerId) -> String {
    format!("marshalyard {server}")
}

impl Term {
    /// The newest term. Within a transaction, no other can begin until that ends.
    pub(super) async fn newest(connection: &impl ConnectionTrait) -> Result<Self> {
        if connection.get_database_backend() == DbBackend::Sqlite {
            return Ok(Self(1));
        }
        Ok(Self(leadership::Entity::find().lock_shared().one(connection).await?.map_or(0, |row| row.term)))
    }

    pub(super) fn check(self, newest: Self) -> Result<()> {
        if self == newest { Ok(()) } else { Err(Error::Unavailable("this server no longer leads".into())) }
    }
}
