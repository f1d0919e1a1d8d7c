//! Stores each job's list of checkpoints.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sea_orm::{ColumnTrait, ConnectionTrait, EntityTrait, PaginatorTrait, QueryFilter};

use crate::{
    clock,
    domain::{
        Result,
        artifacts::checkpoints::{MAX_CHECKPOINTS, sort_newest_first},
        base::{
            id::{AttemptId, TaskId},
            time,
        },
        tenancy::access::Permit,
    },
    proto::{Checkpoint, Report},
    store::{
        Store, SystemStore,
        db::{
            bulk_insert::{insert_rows, upsert_rows},
            entities::{checkpoint, checkpoint::Column},
            pool::Transaction,
        },
        rows::reports::lock_task_reports,
    },
};

/// Loads a job's checkpoints in the order of `sort_newest_first`.
pub(super) async fn load_checkpoints(connection: &impl ConnectionTrait, task: TaskId) -> Result<Vec<Checkpoint>> {
    let message = |checkpoint::Model { path, step, reported, from_state_file, attempt, time, .. }| Checkpoint {
        path,
        step,
        reported,
        from_state_file,
        attempt,
        time: Timestamp::from_millisecond(time).ok().map(time::to_proto),
    };
    let rows = checkpoint::Entity::find().filter(Column::TaskId.eq(task.0)).all(connection).await?;
    let mut checkpoints = Vec::from_iter(rows.into_iter().map(message));
    sort_newest_first(&mut checkpoints);
    Ok(checkpoints)
}

pub(super) async fn replace_checkpoints(
    transaction: &Transaction,
    task: TaskId,
    checkpoints: Vec<Checkpoint>,
) -> Result<()> {
    let row = |Checkpoint { path, step, reported, from_state_file, attempt, time }| checkpoint::Model {
        task_id: task.0,
        path,
        reported,
        from_state_file,
        attempt,
        step,
        time: time::from_proto(time).unwrap_or_default().as_millisecond(),
    };
    checkpoint::Entity::delete_many().filter(Column::TaskId.eq(task.0)).exec(transaction).await?;
    insert_rows(transaction, checkpoints.into_iter().map(row).collect()).await
}

/// Adds the checkpoints that `reports` name, and trims the list if it grows too long. If a path is reported again, the
/// job has overwritten that checkpoint, so its row is replaced.
pub(super) async fn add_reported_checkpoints(
    transaction: &Transaction,
    AttemptId { task, number: attempt }: AttemptId,
    reports: &[Report],
) -> Result<()> {
    let steps: BTreeMap<_, _> = reports
        .iter()
        .filter(|report| !report.checkpoint.is_empty())
        .map(|report| (report.checkpoint.clone(), report.step))
        .collect();
    if steps.is_empty() {
        return Ok(());
    }

    let time = clock::now().as_millisecond();
    let row = |(path, step)| checkpoint::Model {
        task_id: task.0,
        path,
        reported: true,
        from_state_file: false,
        attempt,
        step,
        time,
    };
    upsert_rows(transaction, steps.into_iter().map(row).collect()).await?;

    if checkpoint::Entity::find().filter(Column::TaskId.eq(task.0)).count(transaction).await? > MAX_CHECKPOINTS as u64 {
        let mut newest = load_checkpoints(transaction, task).await?;
        newest.truncate(MAX_CHECKPOINTS * 9 / 10);
        replace_checkpoints(transaction, task, newest).await?;
    }
    Ok(())
}

impl Store {
    /// Lists a job's checkpoints: first the checkpoints that the job reported, newest first, and then the checkpoints
    /// that were only found in its `checkpoint_dir`.
    pub async fn list_checkpoints(&self, permit: &Permit<TaskId>) -> Result<Vec<Checkpoint>> {
        load_checkpoints(self.inner.logs.readers(), *permit.subject()).await
    }
}

impl SystemStore {
    pub async fn list_checkpoints(&self, task: TaskId) -> Result<Vec<Checkpoint>> {
        load_checkpoints(self.store.inner.logs.readers(), task).await
    }

    /// Replaces a job's whole list of checkpoints.
    pub async fn set_checkpoints(&self, task: TaskId, checkpoints: Vec<Checkpoint>) -> Result<()> {
        let transaction = self.begin_log_transaction().await?;
        lock_task_reports(&transaction, task).await?;
        replace_checkpoints(&transaction, task, checkpoints).await?;
        Ok(transaction.commit().await?)
    }
}
