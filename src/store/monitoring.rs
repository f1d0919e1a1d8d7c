//! Queries for monitoring the installation: which servers are connected, and which tasks have not ended.

use sea_orm::{
    ColumnTrait, ConnectionTrait, DbBackend, EntityTrait, PaginatorTrait, QueryFilter, QuerySelect, Statement,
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
    proto::TaskState,
};

/// The GPUs that one live (starting, running or stopping) task holds.
pub struct LiveTaskGpus {
    pub vc: VcId,
    pub preemptible: bool,
    pub gpus: i64,
}

impl SystemStore {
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

    /// Counts a virtual cluster's tasks in `state`. The query reads one index entry for each task that it counts.
    pub async fn count_tasks_in_state(&self, vc: VcId, state: TaskState) -> Result<u64> {
        let tasks = task::Entity::find().select_only().column(task::Column::Seq).filter(task::Column::Vc.eq(vc.0));
        Ok(tasks.filter(task::Column::State.eq(state)).count(&self.store.inner.readers).await?)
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
