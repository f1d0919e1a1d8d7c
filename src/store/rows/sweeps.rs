//! Finds and converts the row of a sweep, and counts the sweep's jobs as they end. A sweep is a set of jobs that were
//! submitted together.

use jiff::Timestamp;
use sea_orm::{
    ColumnTrait, EntityTrait, QueryFilter,
    sea_query::{Expr, ExprTrait},
};
use uuid::Uuid;

use crate::{
    domain::{
        Result,
        base::{
            id::{TaskId, VcId},
            time,
        },
        tenancy::access::TaskIdentity,
    },
    proto::{Reason, Sweep, TaskKind, TaskState},
    store::db::{
        entities::{sweep, sweep::Column},
        row_source::RowSource,
        writer_connection::WriterTransaction,
    },
};

impl sweep::Model {
    /// Returns what an access check needs to know about the sweep. A sweep is checked like a task that has no kind.
    pub fn to_task_identity(&self) -> TaskIdentity {
        TaskIdentity { id: TaskId(self.id), kind: TaskKind::Unspecified, owner: self.owner.clone(), vc: VcId(self.vc) }
    }

    /// Converts the row to a message. The virtual cluster's name is left empty, because the row has only its id.
    pub fn to_proto(&self) -> Sweep {
        Sweep {
            id: self.id.to_string(),
            name: self.name.clone(),
            owner: self.owner.clone(),
            virtual_cluster: String::new(),
            create_time: Timestamp::from_millisecond(self.create_time).ok().map(time::to_proto),
            max_parallel: self.max_parallel,
            count: self.count,
            succeeded: self.succeeded,
            failed: self.failed,
            killed: self.killed,
            stopped_early: self.stopped_early,
            rerun_of: self.rerun_of.map(|id| id.to_string()).unwrap_or_default(),
        }
    }
}

/// Finds the sweep that was created with `key`, which is a hash of a user and a request id. With no key, finds nothing.
pub async fn find_sweep_by_request_key(connection: &impl RowSource, key: Option<Uuid>) -> Result<Option<sweep::Model>> {
    let Some(key) = key else { return Ok(None) };
    Ok(connection.models(sweep::Entity::find().filter(ColumnTrait::eq(&Column::RequestKey, key))).await?.pop())
}

/// What one commit adds to a sweep's counts of jobs.
#[derive(Default)]
pub struct SweepCountDelta {
    succeeded: i32,
    failed: i32,
    killed: i32,
    stopped_early: i32,
    pub deleted: i32,
}

impl SweepCountDelta {
    /// Counts a job that this commit has ended (in `end_state`, for `reason`), deleted, or both.
    pub fn count_job(&mut self, end_state: Option<TaskState>, reason: Reason, is_deleted: bool) {
        self.stopped_early += i32::from(end_state == Some(TaskState::Killed) && reason == Reason::StoppedEarly);
        self.succeeded += i32::from(end_state == Some(TaskState::Succeeded));
        self.failed += i32::from(end_state == Some(TaskState::Failed));
        self.killed += i32::from(end_state == Some(TaskState::Killed));
        self.deleted += i32::from(is_deleted);
    }
}

pub async fn add_to_sweep_counts(transaction: &WriterTransaction<'_>, id: Uuid, delta: &SweepCountDelta) -> Result<()> {
    let columns = [
        (Column::Succeeded, delta.succeeded),
        (Column::Failed, delta.failed),
        (Column::Killed, delta.killed),
        (Column::StoppedEarly, delta.stopped_early),
        (Column::Deleted, delta.deleted),
    ];
    let mut update = sweep::Entity::update_many().filter(ColumnTrait::eq(&Column::Id, id));
    for (column, increment) in columns {
        update = update.col_expr(column, Expr::col(column).add(increment));
    }
    transaction.execute(update).await.map(drop)
}

/// Deletes the sweep's row if all of its jobs have been deleted.
pub async fn delete_sweep_if_empty(transaction: &WriterTransaction<'_>, id: Uuid) -> Result<()> {
    let is_empty = Expr::col(Column::Deleted).eq(Expr::col(Column::Count));
    let delete = sweep::Entity::delete_many().filter(ColumnTrait::eq(&Column::Id, id)).filter(is_empty);
    transaction.execute(delete).await.map(drop)
}
