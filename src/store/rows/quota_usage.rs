//! Counts active tasks, which are the tasks that have not ended, and the GPUs that count towards their owners' quotas.

use sea_orm::{
    ColumnTrait, ConnectionTrait, EntityTrait, PaginatorTrait, QueryFilter, QuerySelect, Select,
    sea_query::{Expr, ExprTrait, Func},
};

use crate::{
    domain::{Result, base::id::VcId, tenancy::vc::Vc},
    store::db::entities::task,
};

/// How much of the per-user limits one user is using in one virtual cluster. A field is loaded only if the virtual
/// cluster has the matching limit, and is 0 otherwise.
#[derive(Debug, Clone, Copy, Default)]
pub struct UserQuotaUsage {
    pub active_tasks: u64,
    /// The GPUs that count towards the user's quota.
    pub charged_gpus: u64,
}

/// Selects a virtual cluster's active tasks. A task's `charged_gpus` is null only once the task has ended.
pub(super) fn active_tasks_query(vc: VcId) -> Select<task::Entity> {
    task::Entity::find().select_only().filter(task::Column::Vc.eq(vc.0)).filter(task::Column::ChargedGpus.is_not_null())
}

pub async fn count_active_tasks(connection: &impl ConnectionTrait, vc: VcId) -> Result<u64> {
    Ok(active_tasks_query(vc).column(task::Column::Vc).count(connection).await?)
}

/// Counts the active tasks and the GPUs of `owner` in `vc`. Each count is made only if it has a limit, and that limit
/// bounds how many index entries the query reads.
pub async fn load_user_quota_usage(connection: &impl ConnectionTrait, vc: &Vc, owner: &str) -> Result<UserQuotaUsage> {
    let mut usage = UserQuotaUsage::default();
    let owned = || active_tasks_query(vc.id()).filter(task::Column::Owner.eq(owner));
    if vc.maximums.active_tasks_per_user.is_some() {
        usage.active_tasks = owned().column(task::Column::Vc).count(connection).await?;
    }
    if vc.quota.gpus_per_user.is_some() {
        let sum = Expr::from(Func::sum(Expr::col(task::Column::ChargedGpus))).cast_as("bigint");
        let sum = owned().filter(task::Column::ChargedGpus.gt(0)).expr(sum).into_tuple::<Option<i64>>().one(connection);
        usage.charged_gpus = sum.await?.flatten().map_or(0, i64::unsigned_abs);
    }
    Ok(usage)
}
