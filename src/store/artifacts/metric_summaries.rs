//! Summarizes the metrics of many jobs at once, for the ranking of a sweep. A point is one metric's value at one step,
//! and a series is all the points of one metric of one job.

use std::collections::HashMap;

use sea_orm::{
    ColumnTrait, ConnectionTrait, EntityTrait, FromQueryResult, QueryFilter, QuerySelect, QueryTrait,
    sea_query::{Asterisk, Expr, ExprTrait, Query},
};
use uuid::Uuid;

use super::metrics::{MAX_POINTS_TO_DOWNSAMPLE, summarized_point};
use crate::{
    domain::{Result, base::id::TaskId, tenancy::access::Permit},
    proto::MetricPoint,
    store::{
        Store,
        db::{
            entities::{metric_point, metric_series},
            padded_list::in_padded_list,
        },
    },
};

const JOBS_PER_QUERY: usize = 1024;

/// Whether a job has reported one metric, with its name, or several.
pub enum ReportedMetrics {
    One(String),
    Several,
}

/// Selects the series of `jobs` that have points.
fn series_with_points(jobs: &[Permit<TaskId>]) -> sea_orm::Select<metric_series::Entity> {
    let ids = Vec::from_iter(jobs.iter().map(|job| job.subject().0));
    metric_series::Entity::find()
        .select_only()
        .column(metric_series::Column::TaskId)
        .filter(in_padded_list(metric_series::Column::TaskId, &ids))
        .filter(ColumnTrait::gt(&metric_series::Column::Points, 0))
}

impl Store {
    /// Finds the first of `jobs` that has reported any metric, and returns what that job has reported. One query reads
    /// them all, so pass at most one page of a sweep's jobs.
    pub async fn metric_names_of_first_reporting_job(
        &self,
        jobs: &[Permit<TaskId>],
    ) -> Result<Option<ReportedMetrics>> {
        use metric_series::Column::{Name, TaskId};
        let query = series_with_points(jobs).exprs([Name.count(), ColumnTrait::min(&Name)]).group_by(TaskId);
        let rows: Vec<(Uuid, i64, String)> = query.into_tuple().all(self.inner.logs.readers()).await?;
        let mut names_by_job: HashMap<_, _> = rows.into_iter().map(|(id, count, name)| (id, (count, name))).collect();
        let first = jobs.iter().find_map(|job| names_by_job.remove(&job.subject().0));
        Ok(first.map(|(count, name)| if count == 1 { ReportedMetrics::One(name) } else { ReportedMetrics::Several }))
    }

    /// Returns the last point of the metric `name` for each of `jobs` that has reported the metric. The point's `low`,
    /// `high` and `has_nan` cover the whole series.
    pub async fn last_metric_points(
        &self,
        jobs: &[Permit<TaskId>],
        name: &str,
    ) -> Result<HashMap<TaskId, MetricPoint>> {
        let mut last_points = HashMap::new();
        for jobs in jobs.chunks(JOBS_PER_QUERY) {
            let query = series_with_points(jobs).filter(ColumnTrait::eq(&metric_series::Column::Name, name));
            let query = query.column(metric_series::Column::Points);
            let point_counts: Vec<(Uuid, i64)> = query.into_tuple().all(self.inner.logs.readers()).await?;

            // Finding the lowest and the highest value reads every point, so a query takes no further series once it
            // has `MAX_POINTS_TO_DOWNSAMPLE` points to read.
            let mut ids = Vec::new();
            let mut points_to_read = 0;
            for (position, (id, point_count)) in point_counts.iter().enumerate() {
                ids.push(*id);
                points_to_read += point_count;
                if points_to_read >= MAX_POINTS_TO_DOWNSAMPLE || position + 1 == point_counts.len() {
                    last_points.extend(self.query_last_points(&std::mem::take(&mut ids), name).await?);
                    points_to_read = 0;
                }
            }
        }
        Ok(last_points)
    }

    /// Runs the query of `last_metric_points` for the jobs with these `ids`.
    async fn query_last_points(&self, ids: &[Uuid], name: &str) -> Result<Vec<(TaskId, MetricPoint)>> {
        use metric_point::{Column, Entity};
        let summaries = Entity::find()
            .select_only()
            .column(Column::TaskId)
            .column_as(ColumnTrait::max(&Column::Step), "last_step")
            .column_as(ColumnTrait::min(&Column::Value), "low")
            .column_as(ColumnTrait::max(&Column::Value), "high")
            .column_as(Expr::cust("count(*) - count(value)"), "nan_count")
            .filter(in_padded_list(Column::TaskId, ids))
            .filter(ColumnTrait::eq(&Column::Name, name))
            .group_by(Column::TaskId);

        // A CROSS JOIN makes SQLite read the summaries first.
        let mut query = Query::select();
        query
            .column((Entity, Asterisk))
            .columns(["low", "high", "nan_count"])
            .from_subquery(summaries.into_query(), "summaries")
            .cross_join(Entity)
            .and_where(Expr::col((Entity, Column::TaskId)).equals(("summaries", Column::TaskId)))
            .and_where(ColumnTrait::eq(&Column::Name, name))
            .and_where(Expr::col((Entity, Column::Step)).equals(("summaries", "last_step")));

        let mut last_points = Vec::new();
        for row in self.inner.logs.readers().query_all(&query).await? {
            let last = metric_point::Model::from_query_result(&row, "")?;
            let summary = (row.try_get("", "low")?, row.try_get("", "high")?, row.try_get("", "nan_count")?);
            last_points.push((TaskId(last.task_id), summarized_point(last, summary)));
        }
        Ok(last_points)
    }
}
