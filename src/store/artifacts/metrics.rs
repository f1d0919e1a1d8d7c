//! Serves a job's metrics a page at a time, either point by point or downsampled. A point is one metric's value at one
//! step, and a series is all the points of one metric.

use std::collections::HashMap;

use jiff::Timestamp;
use sea_orm::{
    ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect,
    sea_query::{Expr, Func},
};

use crate::{
    domain::{
        Result,
        base::{id::TaskId, time},
        tenancy::access::Permit,
    },
    proto::{MetricPoint, MetricSeries},
    store::{
        Store,
        db::entities::{metric_point, metric_point::Column, metric_series, report_status},
        rows::reports::series_points_condition,
    },
};

/// The most stored points that one page of downsampled series reads, unless the page's first series alone has more.
pub(super) const MAX_POINTS_TO_DOWNSAMPLE: i64 = 1_000_000;

/// Where a page starts: a metric's name, and the first step of that metric that has not been returned yet.
pub type MetricCursor = (String, i64);

/// Converts a point that stands for several. Those points have the lowest value `low` and the highest value `high`, and
/// `nan_count` of them are NaN.
pub(super) fn summarized_point(
    row: metric_point::Model,
    (low, high, nan_count): (Option<f64>, Option<f64>, i64),
) -> MetricPoint {
    let [low, high] = [low, high].map(|value| value.unwrap_or(f64::NAN));
    MetricPoint { low, high, has_nan: nan_count > 0, ..point_to_proto(row) }
}

fn point_to_proto(row: metric_point::Model) -> MetricPoint {
    let value = row.value.unwrap_or(f64::NAN);
    let time = Timestamp::from_millisecond(row.time).ok().map(time::to_proto);
    MetricPoint {
        has_nan: value.is_nan(),
        step: row.step,
        value,
        low: value,
        high: value,
        replicas: row.replicas,
        attempt: row.attempt,
        time,
    }
}

impl Store {
    /// Lists up to `max_rows` points from `cursor` on, and returns where the next page starts. Empty `names` means all
    /// metrics.
    ///
    /// With `downsample_to`, each series is reduced to at most that many points, and is never split between pages.
    pub async fn list_metrics(
        &self,
        permit: &Permit<TaskId>,
        names: &[String],
        downsample_to: Option<u64>,
        cursor: &MetricCursor,
        max_rows: u64,
    ) -> Result<(Vec<MetricSeries>, Option<MetricCursor>)> {
        let readers = self.inner.logs.readers();
        let (cursor_name, cursor_step) = cursor;
        let mut all_series = metric_series::Entity::find()
            .filter(metric_series::Column::TaskId.eq(permit.subject().0))
            .all(readers)
            .await?;
        all_series.retain(|series| {
            series.points > 0 && series.name >= *cursor_name && (names.is_empty() || names.contains(&series.name))
        });
        all_series.sort_by(|a, b| a.name.cmp(&b.name));

        let mut page = Vec::new();
        let mut remaining_rows = max_rows;
        let mut points_to_downsample = 0;
        for series in all_series {
            let first_step = if series.name == *cursor_name { *cursor_step } else { 0 };
            if downsample_to.is_some() {
                points_to_downsample += series.points;
            }
            let needed_rows = downsample_to.unwrap_or(1).min(series.points.unsigned_abs());
            let is_page_full = remaining_rows < needed_rows || points_to_downsample > MAX_POINTS_TO_DOWNSAMPLE;
            if !page.is_empty() && is_page_full {
                return Ok((page, Some((series.name, first_step))));
            }

            let (points, next) = match downsample_to {
                Some(max_points) => (self.downsample_series(&series, max_points).await?, None),
                None => {
                    let query = metric_point::Entity::find()
                        .filter(series_points_condition(&series))
                        .filter(Column::Step.gte(first_step));
                    let mut found = query.order_by_asc(Column::Step).limit(remaining_rows + 1).all(readers).await?;
                    let next = found.split_off(found.len().min(remaining_rows as usize)).pop();
                    (found.into_iter().map(point_to_proto).collect(), next.map(|next| (next.name, next.step)))
                }
            };
            remaining_rows = remaining_rows.saturating_sub(points.len() as u64);
            let reduce = series.reduction.as_str().into();
            page.push(MetricSeries { name: series.name, reduce, points, total_points: series.points });
            if next.is_some() {
                return Ok((page, next));
            }
        }
        Ok((page, None))
    }

    /// Returns how many of a job's reports were refused, and the reason for the last refusal.
    pub async fn refused_reports(&self, permit: &Permit<TaskId>) -> Result<(i64, String)> {
        let status = report_status::Entity::find_by_id(permit.subject().0).one(self.inner.logs.readers()).await?;
        Ok(status.map(|status| (status.refused_count, status.last_refusal)).unwrap_or_default())
    }

    /// Reduces a series to at most `max_points` points. The steps are cut into ranges of equal width, and each range
    /// gives its last point, together with the lowest and the highest value in the range.
    async fn downsample_series(&self, series: &metric_series::Model, max_points: u64) -> Result<Vec<MetricPoint>> {
        let readers = self.inner.logs.readers();
        let all_points = || metric_point::Entity::find().filter(series_points_condition(series));
        if series.points.unsigned_abs() <= max_points {
            let points = all_points().order_by_asc(Column::Step).limit(max_points).all(readers).await?;
            return Ok(points.into_iter().map(point_to_proto).collect());
        }

        let first = all_points().order_by_asc(Column::Step).one(readers).await?;
        let Some((first, last)) = first.zip(all_points().order_by_desc(Column::Step).one(readers).await?) else {
            return Ok(Vec::new());
        };
        let width = (last.step - first.step) / max_points as i64 + 1;
        let [value, step] = [Column::Value, Column::Step].map(|column| move || Expr::col(column));
        let ranges =
            all_points().select_only().expr(Func::max(step())).expr(Func::min(value())).expr(Func::max(value()));
        let ranges = ranges
            .filter(Column::Step.between(first.step, last.step))
            .group_by(Expr::cust(format!("(step - {}) / {width}", first.step)));
        let ranges = ranges
            .expr(Expr::cust("count(*) - count(value)"))
            .into_tuple::<(i64, Option<f64>, Option<f64>, i64)>()
            .all(readers)
            .await?;
        let ranges: HashMap<_, _> =
            ranges.into_iter().map(|(step, low, high, nan_count)| (step, (low, high, nan_count))).collect();

        let last_points = all_points()
            .filter(Column::Step.is_in(ranges.keys().copied()))
            .order_by_asc(Column::Step)
            .all(readers)
            .await?;
        let point = |row: metric_point::Model| {
            let summary = ranges[&row.step];
            summarized_point(row, summary)
        };
        Ok(last_points.into_iter().map(point).collect())
    }
}
