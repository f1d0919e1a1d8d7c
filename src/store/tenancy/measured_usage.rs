//! Stores what the running replicas were last measured to use, and sums up their GPUs' utilization by the hour.
//!
//! The leader measures, and every server answers calls, so the measurements go through the database. Each round
//! replaces the whole of the previous round.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;
use prost::Message;
use sea_orm::{
    ColumnTrait, EntityTrait, QueryFilter, QuerySelect, QueryTrait, Select,
    sea_query::{Expr, Func},
};

use crate::{
    clock,
    domain::{
        Result,
        base::id::{AttemptId, VcId},
        cluster::usage::MeasuredReplica,
        tenancy::access::Permit,
    },
    proto::{Attempt, MeasuredUsage},
    store::{
        Store, SystemStore,
        db::{
            bulk_insert::{insert_rows, upsert_rows},
            entities::{gpu_utilization, replica_usage},
        },
    },
};

const MILLIS_PER_HOUR: i64 = 3_600_000;

/// The measurement of one replica, with all that the store files it under.
pub struct UsageSample {
    pub attempt: AttemptId,
    pub replica: String,
    pub vc: VcId,
    pub gpu_type: String,
    pub measured: MeasuredReplica,
}

/// A virtual cluster, a user and a GPU type.
pub(super) type UtilizationKey = (i64, String, String);

fn unexpired_usage() -> Select<replica_usage::Entity> {
    replica_usage::Entity::find().filter(replica_usage::Column::ExpireTime.gt(clock::now().as_millisecond()))
}

impl SystemStore {
    /// Replaces the stored measurements with `samples`, which stand for the last `period` and are shown until
    /// `expire_time`.
    pub async fn store_usage(&self, samples: &[UsageSample], period: Duration, expire_time: Timestamp) -> Result<()> {
        let hour = clock::now().as_millisecond() / MILLIS_PER_HOUR;
        let transaction = self.begin_log_transaction().await?;
        let stored_sums = gpu_utilization::Entity::find().filter(gpu_utilization::Column::Hour.eq(hour));
        let with_key = |row: gpu_utilization::Model| ((row.vc, row.owner.clone(), row.gpu_type.clone()), row);
        let mut sums = BTreeMap::from_iter(stored_sums.all(&transaction).await?.into_iter().map(with_key));

        let mut rows = Vec::new();
        for UsageSample { attempt, replica, vc, gpu_type, measured: MeasuredReplica { owner, node, usage } } in samples
        {
            rows.push(replica_usage::Model {
                task_id: attempt.task.0,
                attempt: attempt.number,
                replica: replica.clone(),
                vc: vc.0,
                owner: owner.clone(),
                node: node.clone(),
                expire_time: expire_time.as_millisecond(),
                body: usage.encode_to_vec(),
            });
            if usage.gpus > 0 {
                let sum = sums.entry((vc.0, owner.clone(), gpu_type.clone())).or_insert_with_key(|key| {
                    let (vc, owner, gpu_type) = key.clone();
                    gpu_utilization::Model { hour, vc, owner, gpu_type, measured_millis: 0, busy_millis: 0 }
                });
                let gpu_millis = usage.gpus * period.as_millis() as i64;
                sum.measured_millis += gpu_millis;
                sum.busy_millis += (gpu_millis as f64 * usage.gpu_utilization / 100.0).round() as i64;
            }
        }

        replica_usage::Entity::delete_many().exec(&transaction).await?;
        insert_rows(&transaction, rows).await?;
        upsert_rows(&transaction, sums.into_values().collect()).await?;
        Ok(transaction.commit().await?)
    }
}

impl Store {
    /// Returns the measurements of the replicas in the virtual clusters of `permits`.
    pub async fn measured_replicas(&self, permits: &[Permit<VcId>]) -> Result<Vec<MeasuredReplica>> {
        let vcs = permits.iter().map(|permit| permit.subject().0);
        let rows =
            unexpired_usage().filter(replica_usage::Column::Vc.is_in(vcs)).all(self.inner.logs.readers()).await?;
        let decode = |replica_usage::Model { owner, node, body, .. }| {
            Some(MeasuredReplica { owner, node, usage: MeasuredUsage::decode(&body[..]).ok()? })
        };
        Ok(rows.into_iter().filter_map(decode).collect())
    }

    /// Fills in what each of the replicas of the running attempt `id` uses.
    pub(in crate::store) async fn fill_in_usage(&self, id: AttemptId, attempt: &mut Attempt) -> Result<()> {
        let query = unexpired_usage()
            .filter(replica_usage::Column::TaskId.eq(id.task.0))
            .filter(replica_usage::Column::Attempt.eq(id.number));
        let rows = query.all(self.inner.logs.readers()).await?;
        let bodies = BTreeMap::from_iter(rows.into_iter().map(|row| (row.replica, row.body)));
        for replica in &mut attempt.replicas {
            replica.usage = bodies.get(&replica.name).and_then(|body| MeasuredUsage::decode(&body[..]).ok());
        }
        Ok(())
    }

    /// Sums the measured and the busy GPU-milliseconds of the hours that overlap the period from `since` to `until`,
    /// which are in Unix milliseconds. `None` selects all virtual clusters, or all users.
    pub(super) async fn gpu_utilization_sums(
        &self,
        vcs: Option<Vec<i64>>,
        user: Option<&str>,
        since: i64,
        until: i64,
    ) -> Result<BTreeMap<UtilizationKey, (i64, i64)>> {
        use gpu_utilization::Column::*;
        let sum = |column| sea_orm::ExprTrait::cast_as(Expr::from(Func::sum(Expr::col(column))), "bigint");
        let query = gpu_utilization::Entity::find()
            .select_only()
            .columns([Vc, Owner, GpuType])
            .exprs([sum(MeasuredMillis), sum(BusyMillis)])
            .filter(Hour.between(since / MILLIS_PER_HOUR, (until - 1) / MILLIS_PER_HOUR))
            .apply_if(vcs, |query, vcs| query.filter(Vc.is_in(vcs)))
            .apply_if(user, |query, user| query.filter(Owner.eq(user)))
            .group_by(Vc)
            .group_by(Owner)
            .group_by(GpuType);
        let rows: Vec<(i64, String, String, i64, i64)> = query.into_tuple().all(self.inner.logs.readers()).await?;
        Ok(rows
            .into_iter()
            .map(|(vc, user, gpu_type, measured, busy)| ((vc, user, gpu_type), (measured, busy)))
            .collect())
    }
}
