//! The ledger of GPU time: one row for each attempt that held GPUs, which outlasts its task.

use std::collections::BTreeMap;

use jiff::Timestamp;
use prost::Message;
use sea_orm::{
    AccessMode, ColumnTrait, ConnectionTrait, DbBackend, EntityTrait, IsolationLevel, QueryFilter, QueryOrder,
    QuerySelect, QueryTrait, TransactionOptions,
    sea_query::{Expr, ExprTrait, Func},
};

use crate::{
    domain::{
        Result,
        base::time,
        tenancy::{access::Permit, vc::VcId},
    },
    proto::{Attempt, Task, TaskState, UsageRecord},
    scheduler::GpuUsageSpan,
    store::{
        Store, SystemStore,
        db::entities::{gpu_usage_span, task},
    },
};

const SPANS_PER_PAGE: u64 = 5000;
const MILLIS_PER_HOUR: f64 = 3_600_000.0;

/// Of the task's latest attempt, up to `end`. `seq` is the number of an event of that task.
pub fn gpu_usage_row(
    seq: i64,
    task: &Task,
    vc: VcId,
    preemptible: bool,
    end: Timestamp,
) -> Option<gpu_usage_span::Model> {
    let Attempt { replicas, create_time, gpu_type, .. } = task.attempts.last()?;
    let gpus = replicas.iter().filter_map(|replica| replica.resources.as_ref()).map(|it| i64::from(it.gpus())).sum();
    let (start_time, end_time) = (time::from_proto(*create_time)?.as_millisecond(), end.as_millisecond());
    let (vc_name, owner) = (task.virtual_cluster.clone(), task.owner.clone());
    (gpus > 0 && end_time > start_time).then(|| gpu_usage_span::Model {
        seq,
        vc: vc.0,
        vc_name,
        owner,
        gpu_type: gpu_type.clone(),
        preemptible,
        gpus,
        start_time,
        end_time,
    })
}

impl SystemStore {
    /// A cursor that leaves out only spans which ended before `horizon`. `last_event` has been committed.
    pub async fn gpu_usage_cursor_at(&self, horizon: Timestamp, last_event: i64) -> Result<i64> {
        let later =
            gpu_usage_span::Entity::find().filter(gpu_usage_span::Column::EndTime.gte(horizon.as_millisecond()));
        let first = later
            .order_by_asc(gpu_usage_span::Column::EndTime)
            .order_by_asc(gpu_usage_span::Column::Seq)
            .one(&self.0.0.readers)
            .await?;
        Ok(first.map_or(last_event, |row| row.seq - 1))
    }

    /// Moves `cursor` over some spans. Returns them, and whether more are stored already.
    pub async fn read_gpu_usage(&self, cursor: &mut i64) -> Result<(Vec<GpuUsageSpan>, bool)> {
        let query = gpu_usage_span::Entity::find()
            .filter(gpu_usage_span::Column::Seq.gt(*cursor))
            .order_by_asc(gpu_usage_span::Column::Seq);
        let rows = query.limit(SPANS_PER_PAGE).all(&self.0.0.readers).await?;
        *cursor = rows.last().map_or(*cursor, |row| row.seq);
        let (more, at) =
            (rows.len() as u64 == SPANS_PER_PAGE, |time| Timestamp::from_millisecond(time).unwrap_or_default());
        let span = |row: gpu_usage_span::Model| GpuUsageSpan {
            vc: VcId(row.vc),
            owner: row.owner,
            gpus: row.gpus.unsigned_abs(),
            start: at(row.start_time),
            end: at(row.end_time),
        };
        Ok((rows.into_iter().map(span).collect(), more))
    }
}

impl Store {
    /// By virtual cluster, user and GPU type, with the attempts that are live. `user` may be `""` for all.
    pub async fn gpu_hours(
        &self,
        permit: &Permit<Vec<VcId>>,
        user: &str,
        since: Timestamp,
        until: Timestamp,
    ) -> Result<Vec<UsageRecord>> {
        use gpu_usage_span::Column::*;
        let (since, until, now) = (since.as_millisecond(), until.as_millisecond(), Timestamp::now());
        let vcs = Some(permit.subject())
            .filter(|vcs| !vcs.contains(&VcId::ANY))
            .map(|vcs| Vec::from_iter(vcs.iter().map(|vc| vc.0)));
        let user = Some(user).filter(|user| !user.is_empty());
        let directory = self.directory().await?;
        // One snapshot, so that an attempt that ends meanwhile counts once.
        let is_postgres = self.0.readers.get_database_backend() == DbBackend::Postgres;
        let (isolation_level, access_mode) =
            (is_postgres.then_some(IsolationLevel::RepeatableRead), is_postgres.then_some(AccessMode::ReadOnly));
        let snapshot = self
            .0
            .readers
            .begin_with_options(TransactionOptions { isolation_level, access_mode, ..Default::default() })
            .await?;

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
            .filter(task::Column::State.is_in(TaskState::LIVE.map(i32::from)))
            .filter(task::Column::Gpus.gt(0))
            .apply_if(vcs, |query, vcs| query.filter(task::Column::Vc.is_in(vcs)))
            .apply_if(user, |query, user| query.filter(task::Column::Owner.eq(user)))
            .into_tuple()
            .all(&snapshot)
            .await?;
        for (vc, preemptible, status) in live {
            let Some(it) = gpu_usage_row(0, &Task::decode(&status[..]).unwrap_or_default(), VcId(vc), preemptible, now)
            else {
                continue;
            };
            let length = Ord::min(it.end_time, until) - Ord::max(it.start_time, since);
            sums.extend((length > 0).then(|| (vc, it.vc_name, it.owner, it.gpu_type, preemptible, it.gpus * length)));
        }

        let mut rows = BTreeMap::<_, [i64; 2]>::new();
        for (vc, name, user, gpu_type, preemptible, millis) in sums {
            rows.entry((name, directory.vc_by_id(VcId(vc)).is_none(), user, gpu_type)).or_default()
                [usize::from(preemptible)] += millis;
        }
        let hours = |millis: i64| millis as f64 / MILLIS_PER_HOUR;
        let row = |((virtual_cluster, virtual_cluster_deleted, user, gpu_type), [firm, preemptible]): (_, [i64; 2])| {
            UsageRecord {
                virtual_cluster,
                virtual_cluster_deleted,
                user,
                gpu_type,
                gpu_hours: hours(firm + preemptible),
                preemptible_gpu_hours: hours(preemptible),
            }
        };
        Ok(rows.into_iter().map(row).collect())
    }
}
