//! Leader election and membership: how a leader is elected among the servers of one database.
//!
//! Every server answers calls, but only one at a time may run the control loops. On PostgreSQL each server keeps one
//! session open, and the advisory locks of that session show that the server is alive and whether it leads. If a server
//! dies or is silent for six seconds, PostgreSQL ends its session, which frees the session's locks. So no clocks are
//! compared.
//!
//! 1. A server joins by taking a lock on its own id. The holders of such locks are the members.
//! 2. Once a second, each server that is ready to lead (a candidate) tries to take the single leader lock. The server
//!    that gets the lock leads until its session ends.
//! 3. The new leader first raises the term, a number in the `leadership` row.
//! 4. The leader's writes to tasks and logs carry its term (`SystemStore::fenced_by_term`). Each such write holds a
//!    shared lock on the `leadership` row, and checks that its term is still the newest. So a former leader, which may
//!    not know yet that it was replaced, cannot commit these writes.
//!
//! For example, server A leads in term 7 and freezes. Six seconds later PostgreSQL ends A's session. At its next
//! heartbeat, server B ends the transactions that A left open, takes the leader lock and begins term 8. When A wakes,
//! its writes still carry term 7 and are refused. A's heartbeat fails, and A rejoins as a follower.
//!
//! SQLite has no election. A file lock keeps other servers out, and the only server always leads in term 1.

use std::{
    fs::{File, TryLockError},
    path::Path,
    sync::Arc,
    time::Duration,
};

use sea_orm::{
    DbBackend, EntityTrait, QuerySelect, sqlx,
    sqlx::{PgConnection, postgres::PgConnectOptions},
};
use tokio::{
    sync::{oneshot, watch},
    time::{sleep, timeout},
};

use crate::{
    domain::{Error, Result, base::id::ServerId},
    store::{
        db::{
            connect::{Database, ServerPoolContext, application_name_for},
            disk_reserve::DiskReserve,
            entities::leadership,
            pool::ConnectionResetter,
            postgres_hosts::{
                check_has_own_session, check_writable, connect_to_primary, describe_failure, parse_hosts,
                with_query_timeout,
            },
            row_source::RowSource,
            sqlite_files::companion_file_path,
        },
        spawn_on_own_thread,
    },
};

const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(1);
/// PostgreSQL waits a second longer for the server than `with_query_timeout` waits for PostgreSQL.
const SET_SESSION_TIMEOUT: &str = "SET idle_session_timeout = '6s'";
const JOIN_RETRY_DELAY: Duration = Duration::from_millis(200);
/// How many times a server tries to join, `JOIN_RETRY_DELAY` apart. The retries leave time for the locks of a server
/// that has just died to be released.
const MAX_JOIN_TRIES: u32 = 10;

// An advisory lock has two keys. The first key, 2036429412, is "yard" in ASCII. The second key is 2 for the database
// lock and 3 for the leader lock. The locks on server ids have 2036429413 as their first key, and the id as their
// second.
//
// A server that must be the only one takes the database lock exclusively, and every other server takes it shared.
const TRY_EXCLUSIVE_DATABASE_LOCK: &str = "SELECT pg_try_advisory_lock(2036429412, 2)";
const TRY_SHARED_DATABASE_LOCK: &str = "SELECT pg_try_advisory_lock_shared(2036429412, 2)";
const TRY_LEADER_LOCK: &str = "SELECT pg_try_advisory_lock(2036429412, 3)";
const TAKE_SERVER_ID_LOCK: &str = "SELECT pg_advisory_lock_shared(2036429413, $1)";
/// Lists the members, by the locks that they hold on their ids.
pub(in crate::store) const SELECT_CONNECTED_SERVERS: &str = "SELECT DISTINCT objid::int FROM pg_locks \
    WHERE locktype = 'advisory' AND classid = 2036429413 \
    AND database = (SELECT oid FROM pg_database WHERE datname = current_database()) ORDER BY 1";
/// Ends the open transactions of servers that are no longer members. A server that froze inside a transaction would
/// otherwise keep its locks, and so keep every other server from writing.
const TERMINATE_STALE_SESSIONS: &str = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity \
    WHERE datname = current_database() AND usename = current_user \
    AND application_name ~ '^marshalyard [0-9]+$' AND application_name <> ALL($1) \
    AND xact_start < now() - interval '0.5s'";
/// Raises the term. The statement waits for the former leader's open transactions, which hold a shared lock on the
/// `leadership` row.
const BEGIN_TERM: &str = "INSERT INTO leadership VALUES (1, 1, $1) \
    ON CONFLICT (\"row\") DO UPDATE SET term = leadership.term + 1, server = $1 RETURNING term";

/// The number of one server's unbroken period as the leader. The first term is 1, and each election adds 1.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct LeaderTerm(pub i64);

/// What one server knows of the servers that share its database, and of its own role.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Membership {
    /// Whether the last try to reach the database failed.
    pub is_database_unreachable: bool,
    /// The connected servers, including this one. Empty while this server has no session.
    pub servers: Vec<ServerId>,
    /// This server's term while it leads, and `None` while it follows.
    pub term: Option<LeaderTerm>,
}

/// A server's part in the election. The server leaves when this value is dropped or its process ends.
pub struct LeaderElection {
    /// What this server's connection pools share, including the server's id.
    pub(in crate::store) pool_context: ServerPoolContext,
    pub(in crate::store) membership: watch::Receiver<Membership>,
    is_candidate: watch::Sender<bool>,
    /// On SQLite, the locked file that keeps other servers out, and the sender that keeps `membership` open.
    _sqlite_lock: Option<(File, watch::Sender<Membership>)>,
}

impl LeaderElection {
    /// Joins the servers of `database`. With `is_exclusive`, and always on SQLite, this server must be the only one.
    ///
    /// On PostgreSQL the server does not try to lead until `become_candidate` is called.
    pub async fn join(database: &Database, is_exclusive: bool) -> Result<Self> {
        let (is_candidate, is_candidate_receiver) = watch::channel(false);
        let connection_resetter = ConnectionResetter::default();
        let (membership_sender, membership) = watch::channel(Membership::default());

        match database {
            Database::Sqlite(file) => {
                let lock = lock_sqlite_database(file).await?;
                let server_id = ServerId::default();
                membership_sender.send_replace(Membership {
                    is_database_unreachable: false,
                    servers: vec![server_id],
                    term: Some(LeaderTerm(1)),
                });
                let failed =
                    |error| Error::internal(format!("cannot reserve disk space beside {}: {error}", file.display()));
                let disk_reserve = Some(Arc::new(DiskReserve::open(file).map_err(failed)?));
                Ok(Self {
                    pool_context: ServerPoolContext { server_id, connection_resetter, disk_reserve },
                    membership,
                    is_candidate,
                    _sqlite_lock: Some((lock, membership_sender)),
                })
            }
            Database::Postgres(url) => {
                let (reply, joined) = oneshot::channel();
                let session = MembershipSession {
                    hosts: parse_hosts(url)?,
                    is_exclusive,
                    server_id: None,
                    connection_resetter: connection_resetter.clone(),
                    membership_sender,
                    is_candidate: is_candidate_receiver,
                };
                // The session has a thread of its own, so that a busy server still sends its heartbeats, and is not
                // mistaken for a frozen server.
                spawn_on_own_thread("election", session.run(reply))?;
                let server_id = joined.await.map_err(Error::internal)??;
                Ok(Self {
                    pool_context: ServerPoolContext { server_id, connection_resetter, disk_reserve: None },
                    membership,
                    is_candidate,
                    _sqlite_lock: None,
                })
            }
        }
    }

    /// Waits until the other servers, if there are any, have had a heartbeat since this server joined. Until then,
    /// another server may believe that it is alone, and would not look for this server's edits before each call.
    pub async fn wait_until_known_to_other_servers(&self) {
        let mut membership = self.membership.clone();
        let listed = membership.wait_for(|membership| !membership.servers.is_empty()).await;
        if listed.map(|membership| membership.servers.len()).is_ok_and(|servers| servers > 1) {
            sleep(HEARTBEAT_INTERVAL * 5 / 4).await;
        }
    }

    /// Makes this server a candidate: from now on it leads whenever no other server does.
    pub fn become_candidate(&self) {
        self.is_candidate.send_replace(true);
    }
}

/// Locks a file beside the database, so that no second server can use the database while the returned file is open.
pub(super) async fn lock_sqlite_database(database: &Path) -> Result<File> {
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
    Err(Error::AlreadyExists(format!(
        "another server is using {file}; stop it, or give this server its own --data-dir"
    )))
}

/// Keeps a server's session with PostgreSQL alive, and runs the election on it.
struct MembershipSession {
    /// The hosts of the database's URL, of which the session uses the first that takes writes.
    hosts: Vec<PgConnectOptions>,
    /// Whether this server must be the only one that uses the database.
    is_exclusive: bool,
    /// Chosen at random at the first join, and kept when the server rejoins.
    server_id: Option<ServerId>,
    connection_resetter: ConnectionResetter,
    membership_sender: watch::Sender<Membership>,
    is_candidate: watch::Receiver<bool>,
}

async fn query_connected_servers(session: &mut PgConnection) -> sqlx::Result<Vec<ServerId>> {
    let numbers: Vec<i32> = sqlx::query_scalar(SELECT_CONNECTED_SERVERS).fetch_all(session).await?;
    Ok(numbers.into_iter().map(|number| ServerId(number as u16)).collect())
}

/// Ends the open transactions of every server that is not in `present`.
async fn terminate_stale_sessions(session: &mut PgConnection, present: &[ServerId]) -> sqlx::Result<()> {
    let present = Vec::from_iter(present.iter().copied().map(application_name_for));
    sqlx::query(TERMINATE_STALE_SESSIONS).bind(present).execute(session).await.map(drop)
}

impl MembershipSession {
    /// Joins and sends the outcome to `reply`. Then sends heartbeats, and rejoins whenever the session is lost, until
    /// the `LeaderElection` is dropped.
    async fn run(mut self, reply: oneshot::Sender<Result<ServerId>>) {
        let mut session = match self.join().await {
            Ok((session, server_id)) => reply.send(Ok(server_id)).ok().map(|()| session),
            Err(error) => return drop(reply.send(Err(error))),
        };

        while self.is_candidate.has_changed().is_ok() {
            session = match session {
                Some(mut session) => match with_query_timeout(self.heartbeat(&mut session)).await {
                    Ok(()) => Some(session),
                    Err(error) => {
                        tracing::warn!(%error, "lost the session with PostgreSQL");
                        self.membership_sender.send_modify(|membership| {
                            membership.term = None;
                            membership.servers = Vec::new();
                        });
                        // A database that has stopped answering does not close its connections, so this server's pooled
                        // connections could hang too, and are replaced.
                        self.connection_resetter.reset_connections();
                        None
                    }
                },
                None => self.rejoin().await,
            };
            // A new session has no list of servers yet, and gets its first heartbeat at once.
            if session.is_some() && !self.membership_sender.borrow().servers.is_empty() {
                let _ = timeout(HEARTBEAT_INTERVAL, self.is_candidate.changed()).await;
            }
        }
    }

    /// Tries once to open a new session, and publishes whether the database could be reached.
    async fn rejoin(&mut self) -> Option<PgConnection> {
        let joined = self.join().await;
        if joined.is_ok() && self.membership_sender.borrow().is_database_unreachable {
            // Connections that were opened during the outage may be dead too.
            self.connection_resetter.reset_connections();
        }

        let is_unreachable = joined.is_err();
        let has_changed = self.membership_sender.send_if_modified(|membership| {
            std::mem::replace(&mut membership.is_database_unreachable, is_unreachable) != is_unreachable
        });
        if has_changed {
            match &joined {
                Ok(_) => tracing::info!("PostgreSQL answers again"),
                Err(error) => tracing::warn!(%error, "calls are refused until PostgreSQL answers; tasks keep running"),
            }
        }

        if is_unreachable {
            sleep(JOIN_RETRY_DELAY).await;
        }
        joined.ok().map(|(session, _)| session)
    }

    /// Opens a session and joins the election with it, or fails with a message for the operator.
    async fn join(&mut self) -> Result<(PgConnection, ServerId)> {
        let (mut session, host) = connect_to_primary(&self.hosts).await?;
        let failed = |error: sqlx::Error| Error::invalid("database_url", describe_failure(host, &error));
        if self.server_id.is_none() {
            with_query_timeout(check_has_own_session(&mut session, host)).await.map_err(failed)?;
        }
        self.connection_resetter.set_primary(host);

        let server_id = with_query_timeout(self.try_join(&mut session)).await.map_err(failed)?.ok_or_else(|| {
            let why = "servers can share a database only if all have --launcher kubernetes";
            Error::AlreadyExists(format!("another server is using this PostgreSQL database, and {why}"))
        })?;
        Ok((session, *self.server_id.insert(server_id)))
    }

    /// Takes the database lock and the lock on this server's id. Returns `None` if another server's hold on the
    /// database lock keeps this server out.
    async fn try_join(&self, session: &mut PgConnection) -> sqlx::Result<Option<ServerId>> {
        sqlx::query(SET_SESSION_TIMEOUT).execute(&mut *session).await?;

        let try_database_lock = if self.is_exclusive { TRY_EXCLUSIVE_DATABASE_LOCK } else { TRY_SHARED_DATABASE_LOCK };
        for _ in 0..MAX_JOIN_TRIES {
            let connected = query_connected_servers(session).await?;
            let server_id = self.server_id.unwrap_or_else(|| ServerId::from_random(fastrand::u32(..)));
            let is_id_free = self.server_id.is_some() || !connected.contains(&server_id);
            if is_id_free && sqlx::query_scalar(try_database_lock).fetch_one(&mut *session).await? {
                // Transactions from before this server lost its session may still be open. They are ended now,
                // while the server still counts as absent.
                let other_servers = Vec::from_iter(connected.into_iter().filter(|other| *other != server_id));
                terminate_stale_sessions(session, &other_servers).await?;
                sqlx::query(TAKE_SERVER_ID_LOCK).bind(i32::from(server_id.0)).execute(session).await?;
                return Ok(Some(server_id));
            }
            sleep(JOIN_RETRY_DELAY).await;
        }
        Ok(None)
    }

    /// Keeps the session alive, ends absent servers' transactions, tries to become the leader, and publishes the
    /// membership.
    async fn heartbeat(&self, session: &mut PgConnection) -> sqlx::Result<()> {
        check_writable(session).await?;
        let servers = query_connected_servers(session).await?;
        let mut term = self.membership_sender.borrow().term;
        terminate_stale_sessions(session, &servers).await?;

        let wants_to_lead = term.is_none() && *self.is_candidate.borrow();
        if wants_to_lead && sqlx::query_scalar(TRY_LEADER_LOCK).fetch_one(&mut *session).await? {
            let begin_term = sqlx::query_scalar(BEGIN_TERM).bind(i32::from(self.server_id.unwrap_or_default().0));
            term = Some(LeaderTerm(begin_term.fetch_one(session).await?));
        }

        let latest = Membership { is_database_unreachable: false, servers, term };
        self.membership_sender.send_if_modified(|membership| std::mem::replace(membership, latest) != *membership);
        Ok(())
    }
}

#[cfg(test)]
impl crate::store::SystemStore {
    /// Begins the next term and returns it. As an election on PostgreSQL does, it waits for the open transactions.
    pub async fn begin_next_term(&self) -> Result<LeaderTerm> {
        use crate::store::db::simulated_faults::{newest_term, set_newest_term};
        let _transactions = (self.begin_task_transaction().await?, self.begin_log_transaction().await?);
        set_newest_term(newest_term() + 1);
        Ok(LeaderTerm(newest_term()))
    }
}

impl LeaderTerm {
    /// Reads the newest term. Inside a transaction, no later term can begin until that transaction ends.
    pub(in crate::store) async fn read_newest(connection: &impl RowSource) -> Result<Self> {
        if connection.backend() == DbBackend::Sqlite {
            #[cfg(test)]
            return Ok(Self(crate::store::db::simulated_faults::newest_term()));
            #[cfg(not(test))]
            return Ok(Self(1));
        }
        let term = leadership::Entity::find().select_only().column(leadership::Column::Term).lock_shared();
        Ok(Self(connection.values(term).await?.pop().unwrap_or(0)))
    }

    /// Reads the newest term as `read_newest` does, unless none of a batch's writes has a term to compare with it.
    pub(in crate::store) async fn read_newest_for(
        connection: &impl RowSource,
        terms_of_writes: &[Option<Self>],
    ) -> Result<Self> {
        if terms_of_writes.iter().any(Option::is_some) {
            Self::read_newest(connection).await
        } else {
            Ok(Self::default())
        }
    }

    /// Fails if this term is not `newest`, because a later election has then ended this term.
    pub(in crate::store) fn check_is_newest(self, newest: Self) -> Result<()> {
        if self == newest { Ok(()) } else { Err(Error::DatabaseUnavailable("this server no longer leads".into())) }
    }
}
