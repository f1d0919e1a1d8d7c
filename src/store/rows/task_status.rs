//! Converts between a task's stored status and its `Task` message. The status is the `status` column, together with the
//! rows of the task's replicas if it has any.

use prost::Message;
use sea_orm::{DbBackend, QuerySelect, Select};

use super::{
    replicas::{decode_replica_rows, joined_replica_rows},
    stored_task::{StoredAttempt, StoredTask},
};
use crate::{
    domain::Result,
    proto::{Attempt, Replica, Task},
    store::db::{entities::task, row_source::RowReader},
};

/// Where the replicas of a task's latest attempt are stored.
#[derive(Clone, Copy, PartialEq)]
pub enum ReplicaStorage {
    InStatus,
    InRows,
}

/// Encodes the `status` column.
pub fn encode_status(task: &Task, replica_storage: ReplicaStorage) -> Vec<u8> {
    let mut stored = StoredTask::from(task);
    stored.latest_attempt = task.attempts.last().map(|attempt| {
        let mut stored = StoredAttempt::from(attempt);
        if replica_storage == ReplicaStorage::InStatus {
            stored.inline_replicas = attempt.replicas.iter().map(Into::into).collect();
        }
        stored
    });
    stored.encode_to_vec()
}

/// A task's status as it is read from the database.
pub struct EncodedStatus {
    status: Vec<u8>,
    replica_rows: Option<Vec<u8>>,
}

impl EncodedStatus {
    /// Adds the two columns that `read` expects to a query.
    pub fn select(query: Select<task::Entity>, backend: DbBackend) -> Select<task::Entity> {
        query.column(task::Column::Status).expr(joined_replica_rows(backend))
    }

    pub fn read(row: &mut RowReader) -> Result<Self> {
        Ok(Self { status: row.column()?, replica_rows: row.column()? })
    }

    pub fn replica_storage(&self) -> ReplicaStorage {
        if self.replica_rows.is_some() { ReplicaStorage::InRows } else { ReplicaStorage::InStatus }
    }

    /// Returns the task with its latest attempt, but without its version and its specs. Returns `None` if the status is
    /// damaged.
    pub fn decode(&self) -> Option<Task> {
        let mut stored = StoredTask::decode(self.status.as_slice()).ok()?;
        let Some(mut attempt) = stored.latest_attempt.take() else { return Some(stored.into()) };
        let replicas = match &self.replica_rows {
            Some(rows) => decode_replica_rows(rows)?,
            None => std::mem::take(&mut attempt.inline_replicas),
        };
        let attempt = Attempt { replicas: replicas.into_iter().map(Replica::from).collect(), ..attempt.into() };
        Some(Task { attempts: vec![attempt], ..stored.into() })
    }
}
