//! What is in use, derived from the tasks that have not ended.

use std::collections::HashSet;

use prost::Message;
use sea_orm::{
    ColumnTrait, ConnectionTrait, EntityTrait, PaginatorTrait, QueryFilter, QuerySelect, QueryTrait, Select,
    sea_query::{Expr, ExprTrait, Func},
};

use crate::{
    domain::{
        Result,
        base::amount::ResourceAmount,
        cluster::usage::GpuHolder,
        submit::NewTask,
        tenancy::{
            access::Permit,
            quota::TaskDemand,
            vc::{Vc, VcId},
        },
    },
    proto::{Task, TaskState},
    store::{Store, db::entities::task},
};

/// What one user has in one virtual cluster. Each part is counted only where a limit needs it.
#[derive(Debug, Clone, Copy, Default)]
pub struct UserQuotaUsage {
    pub active_tasks: u64,
    pub charged_gpus: u64,
}

fn active_tasks_query(vc: VcId) -> Select<task::Entity> {
    task::Entity::find().select_only().filter(task::Column::Vc.eq(vc.0)).filter(task::Column::Charge.is_not_null())
}

pub async fn count_active_tasks(connection: &impl ConnectionTrait, vc: VcId) -> Result<u64> {
    Ok(active_tasks_query(vc).column(task::Column::Vc).count(connection).await?)
}

/// The limits themselves bound how many index entries this reads.
pub async fn load_user_quota_usage(connection: &impl ConnectionTrait, vc: &Vc, owner: &str) -> Result<UserQuotaUsage> {
    let (mut tally, owned) =
        (UserQuotaUsage::default(), || active_tasks_query(vc.id()).filter(task::Column::Owner.eq(owner)));
    if vc.maximums.active_tasks_per_user.is_some() {
        tally.active_tasks = owned().column(task::Column::Vc).count(connection).await?;
    }
    if vc.quota.gpus_per_user.is_some() {
        let sum = Expr::from(Func::sum(Expr::col(task::Column::Charge))).cast_as("bigint");
        let sum = owned().filter(task::Column::Charge.gt(0)).expr(sum).into_tuple::<Option<i64>>().one(connection);
        tally.charged_gpus = sum.await?.flatten().map_or(0, i64::unsigned_abs);
    }
    Ok(tally)
}

impl Store {
    pub async fn count_active_tasks(&self, permit: &Permit<VcId>) -> Result<u64> {
        count_active_tasks(&self.0.readers, *permit.subject()).await
    }

    /// What the owner of a new task has queued or running, if `vc` limits that.
    pub async fn charged_gpus(&self, permit: &Permit<NewTask>, vc: &Vc) -> Result<u64> {
        Ok(load_user_quota_usage(&self.0.readers, vc, permit.user()).await?.charged_gpus)
    }

    /// The live tasks with GPUs in these virtual clusters. There are no more of them than the cluster can run.
    pub async fn live_gpu_tasks(&self, permits: &[Permit<VcId>]) -> Result<Vec<GpuHolder>> {
        use task::Column::*;
        let vcs: HashSet<_> = permits.iter().map(|permit| permit.subject().0).collect();
        let rows: Vec<(i64, String, i64, bool, Vec<u8>)> = task::Entity::find()
            .select_only()
            .columns([Vc, Owner, Gpus, Preemptible, Status])
            .filter(State.is_in(TaskState::LIVE.map(i32::from)))
            .filter(ColumnTrait::gt(&Gpus, 0))
            .apply_if(permits.first().filter(|_| permits.len() == 1), |query, only| {
                query.filter(ColumnTrait::eq(&Vc, only.subject().0))
            })
            .into_tuple()
            .all(&self.0.readers)
            .await?;
        let holder = |(vc, owner, gpus, preemptible, status): (_, _, i64, _, Vec<u8>)| {
            let attempt = Task::decode(status.as_slice()).unwrap_or_default().attempts.pop().unwrap_or_default();
            let need = ResourceAmount { gpus: gpus.unsigned_abs(), ..ResourceAmount::default() };
            let nodes = attempt
                .replicas
                .into_iter()
                .map(|replica| (replica.node, replica.resources.unwrap_or_default().gpus().unsigned_abs().into()))
                .collect();
            GpuHolder {
                owner,
                demand: TaskDemand {
                    vc: VcId(vc),
                    requested: need,
                    gpu_type: attempt.gpu_type,
                    is_preemptible: preemptible,
                },
                gpus_by_node: nodes,
            }
        };
        Ok(rows.into_iter().filter(|(vc, ..)| vcs.contains(vc)).map(holder).collect())
    }
}
