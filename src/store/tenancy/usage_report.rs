//! Sums up the GPU, CPU and memory hours of a period, from the spans of ended attempts and from the live attempts.

use std::{collections::BTreeMap, ops::Range};

use jiff::Timestamp;
use prost::Message;
use sea_orm::{
    AccessMode, ColumnTrait, ConnectionTrait, DbBackend, EntityTrait, IsolationLevel, QueryFilter, QuerySelect,
    QueryTrait, TransactionOptions,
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
    proto::{Task, TaskSpec, TaskState, UsageRecord},
    store::{
        Store,
        db::{
            entities::{task, usage_span},
            pool::Transaction,
            row_source::RowSource,
        },
        rows::{gpu_usage::usage_row, task_status::EncodedStatus},
    },
};

const MILLIS_PER_HOUR: f64 = 3_600_000.0;
const BYTES_PER_GIB: f64 = (1u64 << 30) as f64;

/// Which usage to sum up, and how to divide it.
pub struct UsageQuery {
    /// The only user to count, or `None` for all users.
    pub user: Option<String>,
    pub since: Timestamp,
    pub until: Timestamp,
    /// If this is above 0, each record also has the GPU-hours of each of that many equal parts of the period.
    pub intervals: i64,
    pub includes_tasks_without_gpus: bool,
    /// The labels whose values divide the records further.
    pub label_keys: Vec<String>,
}

impl UsageQuery {
    /// Returns the whole period and then each interval, in Unix milliseconds.
    fn periods(&self) -> Vec<Range<i64>> {
        let since = self.since.as_millisecond();
        let until = self.until.as_millisecond();
        let boundary = |index: i64| since + (until - since) * index / self.intervals;
        let intervals = (0..self.intervals).map(|index| boundary(index)..boundary(index + 1));
        std::iter::once(since..until).chain(intervals).collect()
    }
}

/// The usage of some of one user's attempts. Each amount is a resource times milliseconds.
struct UsageSum {
    vc: VcId,
    vc_name: String,
    user: String,
    gpu_type: String,
    is_preemptible: bool,
    /// The attempts' labels as JSON.
    labels: String,
    /// Thousandths of a core times milliseconds.
    millicore_millis: f64,
    /// Bytes times milliseconds.
    byte_millis: f64,
    /// One amount for each of `UsageQuery::periods`.
    gpu_millis_by_period: Vec<f64>,
}

impl Store {
    /// Sums up usage by virtual cluster, user and GPU type, including the attempts that have not ended yet.
    pub async fn usage_records(&self, permit: &Permit<Vec<VcId>>, query: &UsageQuery) -> Result<Vec<UsageRecord>> {
        let vcs = Some(permit.subject())
            .filter(|vcs| !vcs.contains(&VcId::ANY))
            .map(|vcs| Vec::from_iter(vcs.iter().map(|vc| vc.0)));
        let directory = self.directory().await?;

        // Measurements are not stored by label.
        let mut utilization = BTreeMap::new();
        if query.label_keys.is_empty() {
            let [since, until] = [query.since, query.until].map(Timestamp::as_millisecond);
            utilization = self.gpu_utilization_sums(vcs.clone(), query.user.as_deref(), since, until).await?;
        }

        // Both queries read one snapshot, so that an attempt that ends between them counts once.
        let is_postgres = self.inner.list_readers.get_database_backend() == DbBackend::Postgres;
        let options = TransactionOptions {
            isolation_level: is_postgres.then_some(IsolationLevel::RepeatableRead),
            access_mode: is_postgres.then_some(AccessMode::ReadOnly),
            ..Default::default()
        };
        let snapshot = self.inner.list_readers.begin_with_options(options).await?;
        let mut sums = sum_ended_attempts(&snapshot, vcs.clone(), query).await?;
        sums.extend(sum_live_attempts(&snapshot, vcs, query).await?);
        Ok(merge_into_records(sums, utilization, &query.label_keys, &directory))
    }
}

/// Sums the spans that overlap the query's period. `None` for `vcs` selects all virtual clusters.
async fn sum_ended_attempts(
    snapshot: &Transaction,
    vcs: Option<Vec<i64>>,
    query: &UsageQuery,
) -> Result<Vec<UsageSum>> {
    use usage_span::Column::*;
    let periods = query.periods();
    // The sums are floating-point numbers, because bytes times milliseconds would overflow a `bigint`.
    let sum_in_period = |amount: usage_span::Column, period: &Range<i64>| {
        let length = Expr::from(Func::least([Expr::col(EndTime), period.end.into()]))
            .sub(Func::greatest([Expr::col(StartTime), period.start.into()]));
        let overlap = Expr::from(Func::greatest([length, 0i64.into()]));
        Expr::from(Func::sum(overlap.cast_as("double precision").mul(Expr::col(amount))))
    };
    let has_label_keys = !query.label_keys.is_empty();
    let min_gpus = if query.includes_tasks_without_gpus { 0 } else { 1 };
    let select = usage_span::Entity::find()
        .select_only()
        .columns([Vc, VcName, Owner, GpuType, Preemptible])
        .expr(if has_label_keys { Expr::col(Labels) } else { Expr::cust("'{}'") })
        .exprs([CpuMillis, MemoryBytes].map(|amount| sum_in_period(amount, &periods[0])))
        .exprs(periods.iter().map(|period| sum_in_period(Gpus, period)))
        .filter(ColumnTrait::gt(&EndTime, periods[0].start))
        .filter(ColumnTrait::lt(&StartTime, periods[0].end))
        .apply_if(vcs, |select, vcs| select.filter(ColumnTrait::is_in(&Vc, vcs)))
        .apply_if(query.user.as_deref(), |select, user| select.filter(ColumnTrait::eq(&Owner, user)))
        .filter(ColumnTrait::gte(&Gpus, min_gpus))
        .group_by(Vc)
        .group_by(VcName)
        .group_by(Owner)
        .group_by(GpuType)
        .group_by(Preemptible)
        .apply_if(has_label_keys.then_some(Labels), |select, labels| select.group_by(labels))
        .into_query();

    let mut sums = Vec::new();
    for row in snapshot.query_all(&select).await? {
        sums.push(UsageSum {
            vc: VcId(row.try_get_by_index(0)?),
            vc_name: row.try_get_by_index(1)?,
            user: row.try_get_by_index(2)?,
            gpu_type: row.try_get_by_index(3)?,
            is_preemptible: row.try_get_by_index(4)?,
            labels: row.try_get_by_index(5)?,
            millicore_millis: row.try_get_by_index(6)?,
            byte_millis: row.try_get_by_index(7)?,
            gpu_millis_by_period: (0..periods.len())
                .map(|index| row.try_get_by_index(8 + index))
                .collect::<Result<_, _>>()?,
        });
    }
    Ok(sums)
}

/// Returns one sum for each live attempt that overlaps the query's period, as if the attempt ended now.
async fn sum_live_attempts(snapshot: &Transaction, vcs: Option<Vec<i64>>, query: &UsageQuery) -> Result<Vec<UsageSum>> {
    let min_gpus = if query.includes_tasks_without_gpus { 0 } else { 1 };
    let live = task::Entity::find()
        .select_only()
        .columns([task::Column::Vc, task::Column::Preemptible, task::Column::Spec])
        .filter(ColumnTrait::is_in(&task::Column::State, TaskState::LIVE))
        .filter(ColumnTrait::gte(&task::Column::Gpus, min_gpus))
        .apply_if(vcs, |select, vcs| select.filter(ColumnTrait::is_in(&task::Column::Vc, vcs)))
        .apply_if(query.user.as_deref(), |select, user| select.filter(ColumnTrait::eq(&task::Column::Owner, user)));
    let live = snapshot.rows(EncodedStatus::select(live, snapshot.backend()), |row| {
        Ok((row.column()?, row.column()?, row.column()?, EncodedStatus::read(row)?))
    });
    let live = live.await?;

    let periods = query.periods();
    let now = clock::now();
    let to_sum = |(vc, is_preemptible, spec, status): (i64, bool, Vec<u8>, EncodedStatus)| {
        let task = Task { spec: TaskSpec::decode(&spec[..]).ok().map(Box::new), ..status.decode()? };
        let span = usage_row(0, &task, VcId(vc), is_preemptible, now)?;
        let overlap = |period: &Range<i64>| {
            Ord::max(Ord::min(span.end_time, period.end) - Ord::max(span.start_time, period.start), 0) as f64
        };
        let millis = Some(overlap(&periods[0])).filter(|millis| *millis > 0.0)?;
        Some(UsageSum {
            vc: VcId(vc),
            is_preemptible,
            millicore_millis: span.cpu_millis as f64 * millis,
            byte_millis: span.memory_bytes as f64 * millis,
            gpu_millis_by_period: periods.iter().map(|period| span.gpus as f64 * overlap(period)).collect(),
            vc_name: span.vc_name,
            user: span.owner,
            gpu_type: span.gpu_type,
            labels: span.labels,
        })
    };
    Ok(live.into_iter().filter_map(to_sum).collect())
}

/// Adds up the sums that have the same virtual cluster, user, GPU type and values of `label_keys`. `utilization` has
/// their measured and their busy GPU-milliseconds.
fn merge_into_records(
    sums: Vec<UsageSum>,
    mut utilization: BTreeMap<UtilizationKey, (i64, i64)>,
    label_keys: &[String],
    directory: &Directory,
) -> Vec<UsageRecord> {
    let mut records = BTreeMap::new();
    for sum in sums {
        let gpu_hours = Vec::from_iter(sum.gpu_millis_by_period.iter().map(|millis| millis / MILLIS_PER_HOUR));
        let (measured, busy) =
            utilization.remove(&(sum.vc.0, sum.user.clone(), sum.gpu_type.clone())).unwrap_or_default();
        let mut labels: BTreeMap<String, String> = serde_json::from_str(&sum.labels).unwrap_or_default();
        labels.retain(|key, _| label_keys.contains(key));
        let empty_record = UsageRecord {
            virtual_cluster: sum.vc_name,
            virtual_cluster_deleted: directory.vc_by_id(sum.vc).is_none(),
            user: sum.user,
            gpu_type: sum.gpu_type,
            labels,
            interval_gpu_hours: vec![0.0; gpu_hours.len() - 1],
            ..UsageRecord::default()
        };

        let record = records.entry(empty_record.key()).or_insert(empty_record);
        record.gpu_hours += gpu_hours[0];
        record.cpu_hours += sum.millicore_millis / 1000.0 / MILLIS_PER_HOUR;
        record.memory_gib_hours += sum.byte_millis / BYTES_PER_GIB / MILLIS_PER_HOUR;
        record.measured_gpu_hours += measured as f64 / MILLIS_PER_HOUR;
        record.busy_gpu_hours += busy as f64 / MILLIS_PER_HOUR;
        if sum.is_preemptible {
            record.preemptible_gpu_hours += gpu_hours[0];
        }
        record.interval_gpu_hours.iter_mut().zip(&gpu_hours[1..]).for_each(|(total, hours)| *total += hours);
    }
    records.into_values().collect()
}
