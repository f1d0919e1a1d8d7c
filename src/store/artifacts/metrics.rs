//! Serving metrics a page at a time, whole or thinned.

use std::collections::HashMap;

use jiff::Timestamp;
use sea_orm::{
    ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect,
    sea_query::{Expr, Func},
};

use super::reports::series_points_condition;
use crate::{
    domain::{
        Result,
        artifacts::report::Reduction,
        base::{id::TaskId, time},
        tenancy::access::Permit,
    },
    proto::{MetricPoint, MetricSeries},
    store::{
        Store,
        db::entities::{metric_point, metric_point::Column, metric_series, report_status},
    },
};

/// The points that one page reads, unless its first series has more.
const MAX_POINTS_TO_DOWNSAMPLE: i64 = 1_000_000;

/// A name, and the first of its steps that is still to come.
pub type MetricCursor = (String, i64);

fn point_to_proto(row: metric_point::Model) -> MetricPoint {
    let (value, time) = (row.value.unwrap_or(f64::NAN), Timestamp::from_millisecond(row.time).ok().map(time::to_proto));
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
    /// Up to `rows` points from `from` on, and where the next page starts. With `thin_to`, a series is given whole.
    pub async fn list_metrics(
        &self,
        permit: &Permit<TaskId>,
        names: &[String],
        thin_to: Option<u64>,
        from: &MetricCursor,
        rows: u64,
    ) -> Result<(Vec<MetricSeries>, Option<MetricCursor>)> {
        let readers = self.0.logs.readers();
        let mut all = metric_series::Entity::find()
            .filter(metric_series::Column::TaskId.eq(permit.subject().0))
            .all(readers)
            .await?;
        all.retain(|series| {
            series.points > 0 && series.name >= from.0 && (names.is_empty() || names.contains(&series.name))
        });
        all.sort_by(|a, b| a.name.cmp(&b.name));
        let (mut page, mut room, mut thinned) = (Vec::new(), rows, 0);
        for series in all {
            let first = if series.name == from.0 { from.1 } else { 0 };
            thinned += thin_to.map_or(0, |_| series.points);
            if !page.is_empty()
                && (room < thin_to.unwrap_or(1).min(series.points.unsigned_abs()) || thinned > MAX_POINTS_TO_DOWNSAMPLE)
            {
                return Ok((page, Some((series.name, first))));
            }
            let (points, next) = match thin_to {
                Some(most) => (self.downsample_series(&series, most).await?, None),
                None => {
                    let query = metric_point::Entity::find()
                        .filter(series_points_condition(&series))
                        .filter(Column::Step.gte(first));
                    let mut found = query.order_by_asc(Column::Step).limit(room + 1).all(readers).await?;
                    let next = found.split_off(found.len().min(room as usize)).pop();
                    (found.into_iter().map(point_to_proto).collect(), next.map(|next| (next.name, next.step)))
                }
            };
            room = room.saturating_sub(points.len() as u64);
            let reduce = Reduction::from_number(series.reduction).as_str().into();
            page.push(MetricSeries { name: series.name, reduce, points, total_points: series.points });
            if next.is_some() {
                return Ok((page, next));
            }
        }
        Ok((page, None))
    }

    /// How many of a job's reports were refused, and why the last of them was.
    pub async fn refused_reports(&self, permit: &Permit<TaskId>) -> Result<(i64, String)> {
        let status = report_status::Entity::find_by_id(permit.subject().0).one(self.0.logs.readers()).await?;
        Ok(status.map(|status| (status.refused_count, status.last_refusal)).unwrap_or_default())
    }

    async fn downsample_series(&self, series: &metric_series::Model, most: u64) -> Result<Vec<MetricPoint>> {
        let (readers, all) =
            (self.0.logs.readers(), || metric_point::Entity::find().filter(series_points_condition(series)));
        if series.points.unsigned_abs() <= most {
            return Ok(all()
                .order_by_asc(Column::Step)
                .limit(most)
                .all(readers)
                .await?
                .into_iter()
                .map(point_to_proto)
                .collect());
        }
        let first = all().order_by_asc(Column::Step).one(readers).await?;
        let Some((first, last)) = first.zip(all().order_by_desc(Column::Step).one(readers).await?) else {
            return Ok(Vec::new());
        };
        let width = (last.step - first.step) / most as i64 + 1;
        let [value, step] = [Column::Value, Column::Step].map(|column| move || Expr::col(column));
        let ranges = all().select_only().expr(Func::max(step())).expr(Func::min(value())).expr(Func::max(value()));
        let ranges = ranges
            .filter(Column::Step.between(first.step, last.step))
            .group_by(Expr::cust(format!("(step - {}) / {width}", first.step)));
        let ranges = ranges
            .expr(Expr::cust("count(*) - count(value)"))
            .into_tuple::<(i64, Option<f64>, Option<f64>, i64)>()
            .all(readers)
            .await?;
        let ranges: HashMap<_, _> =
            ranges.into_iter().map(|(step, low, high, nans)| (step, (low, high, nans > 0))).collect();
        let lasts =
            all().filter(Column::Step.is_in(ranges.keys().copied())).order_by_asc(Column::Step).all(readers).await?;
        let point = |row: metric_point::Model| {
            let (low, high, has_nan) = ranges[&row.step];
            MetricPoint { low: low.unwrap_or(f64::NAN), high: high.unwrap_or(f64::NAN), has_nan, ..point_to_proto(row) }
        };
        Ok(lasts.into_iter().map(point).collect())
    }
}
