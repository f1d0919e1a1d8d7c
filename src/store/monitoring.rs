//! Queries for monitoring the installation: which servers are connected, which tasks have not ended, and how large the
//! database is.

use jiff::Timestamp;
use sea_orm::{
    ColumnTrait, ConnectionTrait, DbBackend, EntityTrait, QueryFilter, QuerySelect, Statement, sea_query::Expr,
};

use super::{
    SystemStore,
    db::entities::{leadership, task},
    ha::leader_election::SELECT_CONNECTED_SERVERS,
};
use crate::{
    domain::{
        Result,
        base::id::{ServerId, VcId},
    },
    proto::{Reason, TaskState},
};

/// The GPUs that one live (starting, running or stopping) task holds.
pub struct LiveTaskGpus {
    pub vc: VcId,
    pub preemptible: bool,
    pub gpus: i64,
}

/// The tasks of one virtual cluster that wait in the same state for the same reason.
pub struct WaitingTaskGroup {
    pub vc: VcId,
    pub state: TaskState,
    pub reason: Reason,
    pub count: i64,
    /// The earliest value of submission time plus run time among these tasks.
    pub waiting_since: Timestamp,
}

impl SystemStore {
    /// Checks that the database answers a query.
    pub async fn ping(&self) -> Result<()> {
        self.last_leader().await.map(drop)
    }

    pub fn is_postgres(&self) -> bool {
        self.store.inner.readers.get_database_backend() == DbBackend::Postgres
    }

    /// Returns the servers that have a session with PostgreSQL now. On SQLite this server is the only one.
    pub async fn connected_servers(&self) -> Result<Vec<ServerId>> {
        if !self.is_postgres() {
            return Ok(vec![self.server_id()]);
        }
        let statement = Statement::from_string(DbBackend::Postgres, SELECT_CONNECTED_SERVERS);
        let rows = self.store.inner.readers.query_all_raw(statement).await?;
        rows.iter().map(|row| Ok(ServerId(row.try_get_by_index::<i32>(0)? as u16))).collect()
    }

    /// Returns the server that was most recently elected leader. That server may have stopped since. If no election is
    /// recorded, as on SQLite, returns this server.
    pub async fn last_leader(&self) -> Result<ServerId> {
        let row = leadership::Entity::find().one(&self.store.inner.readers).await?;
        Ok(row.map_or(self.server_id(), |row| ServerId(row.server as u16)))
    }

    /// Groups the queued and the unapproved tasks. The query reads the row of each such task.
    pub async fn waiting_task_groups(&self) -> Result<Vec<WaitingTaskGroup>> {
        use task::Column::*;
        let query = task::Entity::find()
            .select_only()
            .columns([Vc, State, Reason])
            .exprs([Seq.count(), Expr::cust("MIN(create_nanos / 1000000 + COALESCE(run_time, 0))")])
            .filter(State.is_in([TaskState::Queued, TaskState::Unapproved]))
            .group_by(Vc)
            .group_by(State)
            .group_by(Reason);
        let to_group = |(vc, state, reason, count, millis)| {
            let waiting_since = Timestamp::from_millisecond(millis).unwrap_or_default();
            WaitingTaskGroup { vc: VcId(vc), state, reason, count, waiting_since }
        };
        Ok(query.into_tuple().all(&self.store.inner.list_readers).await?.into_iter().map(to_group).collect())
    }

    /// Returns the bytes that the database takes. With SQLite, the tasks and the logs are in two files.
    pub async fn database_size(&self) -> Result<i64> {
        let readers = &self.store.inner.readers;
        let (query, databases) = if self.is_postgres() {
            ("SELECT pg_database_size(current_database())", vec![readers])
        } else {
            let query = "SELECT page_count * page_size FROM pragma_page_count, pragma_page_size";
            (query, vec![readers, self.store.inner.logs.readers()])
        };

        let mut bytes = 0;
        for database in databases {
            for row in database.query_all_raw(Statement::from_string(database.get_database_backend(), query)).await? {
                bytes += row.try_get_by_index::<i64>(0)?;
            }
        }
        Ok(bytes)
    }

    /// Returns one entry for each live task, including the tasks that hold no GPUs.
    pub async fn live_task_gpus(&self) -> Result<Vec<LiveTaskGpus>> {
        use task::Column::*;
        let live = task::Entity::find().filter(State.is_in(TaskState::LIVE));
        let rows =
            live.select_only().columns([Vc, Preemptible, Gpus]).into_tuple().all(&self.store.inner.readers).await?;
        Ok(rows.into_iter().map(|(vc, preemptible, gpus)| LiveTaskGpus { vc: VcId(vc), preemptible, gpus }).collect())
    }
}
