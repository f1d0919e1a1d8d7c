//! Submits a job that continues an earlier job, and gives it a copy of the earlier job's metrics and checkpoints.
//!
//! The copy is made before the new job is stored. So the new job never starts without its checkpoints, and the earlier
//! job may be deleted at any time afterwards.

use sea_orm::{
    ColumnTrait, ConnectionTrait, EntityTrait, QueryFilter,
    sea_query::{Expr, Query},
};

use super::{checkpoints, reports::remove_reports};
use crate::{
    domain::{Error, Result, base::id::TaskId, submit::Rerun},
    proto::Task,
    store::{
        Store, TaskSubmission,
        db::{
            bulk_insert::insert_rows,
            entities::{metric_point, metric_series, report_status},
            pool::Transaction,
        },
        rows::reports::series_points_condition,
    },
};

/// Copies one metric with all its points to the job `to`. The copies count as reported by attempt 0.
async fn copy_series(transaction: &Transaction, series: metric_series::Model, to: TaskId) -> Result<()> {
    use metric_point::Column::*;
    let unchanged_columns = [Name, Step, Value, Weight, Replicas, Time];
    let mut points = Query::select();
    points.expr(Expr::val(to.0)).expr(Expr::val(0)).columns(unchanged_columns);
    points.from(metric_point::Entity).cond_where(series_points_condition(&series));

    let mut insert = Query::insert();
    insert.into_table(metric_point::Entity).columns([TaskId, Attempt].into_iter().chain(unchanged_columns));
    transaction.execute(insert.select_from(points).map_err(Error::internal)?).await?;
    insert_rows(transaction, vec![metric_series::Model { task_id: to.0, ..series }]).await
}

impl Store {
    /// Works as `submit_task` does, for a job that continues the earlier job of `rerun`.
    pub async fn submit_continuation(&self, submission: TaskSubmission, rerun: &Rerun) -> Result<Task> {
        self.check_disk_space()?;
        let new_job = submission.permit.subject();
        let id = new_job.id;
        let earlier_id = rerun.earlier_job_id();
        let writer = self.inner.logs.writer();

        let transaction = writer.begin_write().await?;
        let all_series = metric_series::Entity::find().filter(metric_series::Column::TaskId.eq(earlier_id.0));
        for series in all_series.all(&transaction).await? {
            copy_series(&transaction, series, id).await?;
        }
        let inherit = |checkpoint| rerun.inherit_checkpoint(new_job.spec.message(), checkpoint);
        let inherited = checkpoints::load_checkpoints(&transaction, earlier_id).await?.into_iter().map(inherit);
        checkpoints::replace_checkpoints(&transaction, id, inherited.collect()).await?;
        let earlier_status = report_status::Entity::find_by_id(earlier_id.0).one(&transaction).await?;
        let status = report_status::Model {
            task_id: id.0,
            has_several_step_counts: earlier_status.is_some_and(|status| status.has_several_step_counts),
            has_copied_reports: true,
            ..Default::default()
        };
        insert_rows(&transaction, vec![status]).await?;
        transaction.commit().await?;

        let submitted = self.submit_task(submission).await;
        // A repeated request returns the job that the first request created. After a failure of the database the job
        // may have been stored all the same, so the copy then stays.
        let is_copy_unused = submitted.as_ref().map_or_else(Error::is_refusal, |task| task.id != id.to_string());
        if is_copy_unused {
            remove_reports(writer, id).await?;
        }
        submitted
    }
}
