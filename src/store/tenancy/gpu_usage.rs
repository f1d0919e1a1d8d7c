//! Reads the record of GPU time. The record has one row, called a span, for each ended attempt that held GPUs. A span
//! is kept even after its task is deleted.

use std::collections::BTreeMap;

use jiff::Timestamp;
use prost::Message;
use sea_orm::{
    AccessMode, ColumnTrait, ConnectionTrait, DbBackend, EntityTrait, IsolationLevel, QueryFilter, QueryOrder,
    QuerySelect, QueryTrait, TransactionOptions,
    sea_query::{Expr, ExprTrait, Func},
};

use crate::{
    clock,
    domain::{Result, base::id::VcId, tenancy::access::Permit},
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
    /// have not ended yet. An empty `user` means all users.
    pub async fn gpu_hours(
        &self,
        permit: &Permit<Vec<VcId>>,
        user: &str,
        since: Timestamp,
        until: Timestamp,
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

        // Both queries read one snapshot, so that an attempt that ends between them counts once.
        let is_postgres = self.inner.readers.get_database_backend() == DbBackend::Postgres;
        let options = TransactionOptions {
            isolation_level: is_postgres.then_some(IsolationLevel::RepeatableRead),
            access_mode: is_postgres.then_some(AccessMode::ReadOnly),
            ..Default::default()
        };
        let snapshot = self.inner.readers.begin_with_options(options).await?;

        let length = Expr::from(Func::least([Expr::col(EndTime), until.into()]))
            .sub(Func::greatest([Expr::col(StartTime), since.into()]));
        let mut sums: Vec<(i64, String, String, String, bool, i64)> = gpu_usage_span::Entity::find()
            .select_only()
            .columns([Vc, VcName, Owner, GpuType, Preemptible])
            .expr(Expr::from(Func::sum(length.mul(Expr::col(Gpus)))).cast_as("bigint"))
            .filter(ColumnTrait::gt(&EndTime, since))
            .filter(ColumnTrait::lt(&StartTime, until))
            .apply_if(vcs.clone(), |query, vcs| query.filter(ColumnTrait::is_in(&Vc, vcs)))
            .apply_if(user, |query, user| query.filter(ColumnTrait::eq(&Owner, user)))
            .group_by(Vc)
            .group_by(VcName)
            .group_by(Owner)
            .group_by(GpuType)
            .group_by(Preemptible)
            .into_tuple()
            .all(&snapshot)
            .await?;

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
            let length = Ord::min(span.end_time, until) - Ord::max(span.start_time, since);
            if length > 0 {
                sums.push((vc, span.vc_name, span.owner, span.gpu_type, preemptible, span.gpus * length));
            }
        }

        // Each total is a pair of GPU milliseconds: non-preemptible, then preemptible.
        let mut totals = BTreeMap::<_, [i64; 2]>::new();
        for (vc, vc_name, user, gpu_type, preemptible, millis) in sums {
            let is_vc_deleted = directory.vc_by_id(VcId(vc)).is_none();
            let total = totals.entry((vc_name, is_vc_deleted, user, gpu_type)).or_default();
            total[usize::from(preemptible)] += millis;
        }
        let hours = |millis: i64| millis as f64 / MILLIS_PER_HOUR;
        let mut records = Vec::new();
        for ((virtual_cluster, virtual_cluster_deleted, user, gpu_type), [non_preemptible, preemptible]) in totals {
            records.push(UsageRecord {
                virtual_cluster,
                virtual_cluster_deleted,
                user,
                gpu_type,
                gpu_hours: hours(non_preemptible + preemptible),
                preemptible_gpu_hours: hours(preemptible),
            });
        }
        Ok(records)
    }
}
