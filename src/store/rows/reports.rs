//! Locks and selects the rows that hold the metrics and checkpoints that a job has reported.

use sea_orm::ColumnTrait;

use crate::{
    domain::{Result, base::id::TaskId},
    store::db::{
        bulk_insert::upsert_rows,
        entities::{metric_point, metric_series, replica_progress},
        pool::Transaction,
    },
};

/// Makes all other writers of the task's reports wait for this transaction. It does so by writing the task's
/// `replica_progress` row for attempt 0, which exists only to be locked.
pub async fn lock_task_reports(transaction: &Transaction, task: TaskId) -> Result<()> {
    let row = replica_progress::Model { task_id: task.0, ..Default::default() };
    upsert_rows(transaction, vec![row]).await
}

/// Returns the condition that selects all points (the values at each step) of one metric.
pub fn series_points_condition(series: &metric_series::Model) -> sea_orm::Condition {
    sea_orm::Condition::all()
        .add(metric_point::Column::TaskId.eq(series.task_id))
        .add(metric_point::Column::Name.eq(&series.name))
}
