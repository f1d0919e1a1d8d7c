//! Reads the record of GPU time. The record has one row, called a span, for each ended attempt that held GPUs. A span
//! is kept even after its task is deleted.

use std::{collections::BTreeMap, ops::Range};

use jiff::Timestamp;
use prost::Message;
use sea_orm::{
    AccessMode, ColumnTrait, ConnectionTrait, DbBackend, EntityTrait, IsolationLevel, QueryFilter, QueryOrder,
    QuerySelect, QueryTrait, TransactionOptions,
    sea_query::{Expr, ExprTrait, Func},
};

use super::measured_usage::UtilizationKey;
use crate::{
    clock,
    domain::{
        Result,
        base::id::VcId,
        tenancy::{
            access::Permit,
            directory::{Directory, KeyedMessage},
        },
    },
    proto::{Task, TaskState, UsageRecord},
    scheduler::GpuUsageSpan,
    store::{
        Store, SystemStore,
        db::entities::{gpu_usage_span, task},
        rows::gpu_usage::gpu_usage_row,
    },
};

const SPANS_PER_PAGE: u64 = 5000;
const MILLIS_PER_HOUR: f64 = 3_600_000.0;

impl SystemStore {
    /// Returns a cursor for `read_gpu_usage` that skips only spans which ended before `horizon`. If every span ended
    /// before `horizon`, the cursor is `last_event`, which must be the number of a committed event.
    pub async fn gpu_usage_cursor_at(&self, horizon: Timestamp, last_event: i64) -> Result<i64> {
        let later =
            gpu_usage_span::Entity::find().filter(gpu_usage_span::Column::EndTime.gte(horizon.as_millisecond()));
        let first = later
            .order_by_asc(gpu_usage_span::Column::EndTime)
            .order_by_asc(gpu_usage_span::Column::Seq)
            .one(&self.store.inner.readers)
            .await?;
        Ok(first.map_or(last_event, |row| row.seq - 1))
    }

    /// Reads one page of the spans after `cursor`, and moves `cursor` past that page. Also returns whether more spans
    /// may follow.
    pub async fn read_gpu_usage(&self, cursor: &mut i64) -> Result<(Vec<GpuUsageSpan>, bool)> {
        let query = gpu_usage_span::Entity::find()
            .filter(gpu_usage_span::Column::Seq.gt(*cursor))
            .order_by_asc(gpu_usage_span::Column::Seq);
        let rows = query.limit(SPANS_PER_PAGE).all(&self.store.inner.readers).await?;
        *cursor = rows.last().map_or(*cursor, |row| row.seq);

        let has_more = rows.len() as u64 == SPANS_PER_PAGE;
        let to_timestamp = |millis| Timestamp::from_millisecond(millis).unwrap_or_default();
        let span = |row: gpu_usage_span::Model| GpuUsageSpan {
            vc: VcId(row.vc),
            owner: row.owner,
            gpus: row.gpus.unsigned_abs(),
            start: to_timestamp(row.start_time),
            end: to_timestamp(row.end_time),
        };
        Ok((rows.into_iter().map(span).collect(), has_more))
    }
}

impl Store {
    /// Sums the GPU hours from `since` to `until` by virtual cluster, user and GPU type, including the attempts that
    /// have not ended yet. An empty `user` means all users. With `intervals` above 0, each record also has the sum of
    /// each of that many equal parts of the period.
    pub async fn gpu_hours(
        &self,
        permit: &Permit<Vec<VcId>>,
        user: &str,
        since: Timestamp,
        until: Timestamp,
        intervals: i64,
    ) -> Result<Vec<UsageRecord>> {
        use gpu_usage_span::Column::*;
        let since = since.as_millisecond();
        let until = until.as_millisecond();
        let now = clock::now();
        let vcs = Some(permit.subject())
            .filter(|vcs| !vcs.contains(&VcId::ANY))
            .map(|vcs| Vec::from_iter(vcs.iter().map(|vc| vc.0)));
        let user = Some(user).filter(|user| !user.is_empty());
        let directory = self.directory().await?;

        let utilization = self.gpu_utilization_sums(vcs.clone(), user, since, until).await?;

        // Both queries read one snapshot, so that an attempt that ends between them counts once.
        let is_postgres = self.inner.readers.get_database_backend() == DbBackend::Postgres;
        let options = TransactionOptions {
            isolation_level: is_postgres.then_some(IsolationLevel::RepeatableRead),
            access_mode: is_postgres.then_some(AccessMode::ReadOnly),
            ..Default::default()
        };
        let snapshot = self.inner.readers.begin_with_options(options).await?;

        // The first period is the whole, and the intervals follow.
        let boundary = |index: i64| since + (until - since) * index / intervals;
        let parts = (0..intervals).map(|index| boundary(index)..boundary(index + 1));
        let periods = Vec::from_iter(std::iter::once(since..until).chain(parts));
        let sum_in_period = |period: &Range<i64>| {
            let length = Expr::from(Func::least([Expr::col(EndTime), period.end.into()]))
                .sub(Func::greatest([Expr::col(StartTime), period.start.into()]));
            let overlap = Expr::from(Func::greatest([length, 0i64.into()]));
            Expr::from(Func::sum(overlap.mul(Expr::col(Gpus)))).cast_as("bigint")
        };
        let query = gpu_usage_span::Entity::find()
            .select_only()
            .columns([Vc, VcName, Owner, GpuType, Preemptible])
            .exprs(periods.iter().map(sum_in_period))
            .filter(ColumnTrait::gt(&EndTime, since))
            .filter(ColumnTrait::lt(&StartTime, until))
            .apply_if(vcs.clone(), |query, vcs| query.filter(ColumnTrait::is_in(&Vc, vcs)))
            .apply_if(user, |query, user| query.filter(ColumnTrait::eq(&Owner, user)))
            .group_by(Vc)
            .group_by(VcName)
            .group_by(Owner)
            .group_by(GpuType)
            .group_by(Preemptible)
            .into_query();
        let mut sums = Vec::new();
        for row in snapshot.query_all(&query).await? {
            sums.push(UsageSum {
                vc: VcId(row.try_get_by_index(0)?),
                vc_name: row.try_get_by_index(1)?,
                user: row.try_get_by_index(2)?,
                gpu_type: row.try_get_by_index(3)?,
                is_preemptible: row.try_get_by_index(4)?,
                gpu_millis: (0..periods.len())
                    .map(|index| row.try_get_by_index(5 + index))
                    .collect::<Result<_, _>>()?,
            });
        }

        let live: Vec<(i64, bool, Vec<u8>)> = task::Entity::find()
            .select_only()
            .columns([task::Column::Vc, task::Column::Preemptible, task::Column::Status])
            .filter(task::Column::State.is_in(TaskState::LIVE))
            .filter(task::Column::Gpus.gt(0))
            .apply_if(vcs, |query, vcs| query.filter(task::Column::Vc.is_in(vcs)))
            .apply_if(user, |query, user| query.filter(task::Column::Owner.eq(user)))
            .into_tuple()
            .all(&snapshot)
            .await?;
        for (vc, preemptible, status) in live {
            let task = Task::decode(&status[..]).unwrap_or_default();
            let Some(span) = gpu_usage_row(0, &task, VcId(vc), preemptible, now) else { continue };
            let overlap =
                |period: &Range<i64>| Ord::min(span.end_time, period.end) - Ord::max(span.start_time, period.start);
            let gpu_millis = Vec::from_iter(periods.iter().map(|period| span.gpus * Ord::max(overlap(period), 0)));
            if gpu_millis[0] > 0 {
                sums.push(UsageSum {
                    vc: VcId(vc),
                    vc_name: span.vc_name,
                    user: span.owner,
                    gpu_type: span.gpu_type,
                    is_preemptible: preemptible,
                    gpu_millis,
                });
            }
        }
        Ok(merge_into_records(sums, utilization, &directory))
    }
}

/// The GPU time of some of one user's attempts.
struct UsageSum {
    vc: VcId,
    vc_name: String,
    user: String,
    gpu_type: String,
    is_preemptible: bool,
    /// GPUs times milliseconds in the whole period, followed by the same for each interval.
    gpu_millis: Vec<i64>,
}

/// Adds up the sums that have the same virtual cluster, user and GPU type. `utilization` has their measured and their
/// busy GPU-milliseconds.
fn merge_into_records(
    sums: Vec<UsageSum>,
    mut utilization: BTreeMap<UtilizationKey, (i64, i64)>,
    directory: &Directory,
) -> Vec<UsageRecord> {
    let mut records = BTreeMap::new();
    for sum in sums {
        let hours = Vec::from_iter(sum.gpu_millis.iter().map(|millis| *millis as f64 / MILLIS_PER_HOUR));
        let (measured, busy) =
            utilization.remove(&(sum.vc.0, sum.user.clone(), sum.gpu_type.clone())).unwrap_or_default();
        let empty_record = UsageRecord {
            virtual_cluster: sum.vc_name,
            virtual_cluster_deleted: directory.vc_by_id(sum.vc).is_none(),
            user: sum.user,
            gpu_type: sum.gpu_type,
            interval_gpu_hours: vec![0.0; hours.len() - 1],
            ..UsageRecord::default()
        };
        let record = records.entry(empty_record.key()).or_insert(empty_record);
        record.gpu_hours += hours[0];
        record.measured_gpu_hours += measured as f64 / MILLIS_PER_HOUR;
        record.busy_gpu_hours += busy as f64 / MILLIS_PER_HOUR;
        if sum.is_preemptible {
            record.preemptible_gpu_hours += hours[0];
        }
        record.interval_gpu_hours.iter_mut().zip(&hours[1..]).for_each(|(total, hours)| *total += hours);
    }
    records.into_values().collect()
}
