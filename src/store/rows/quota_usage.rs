//! Counts active tasks, which are the tasks that have not ended, and the GPUs that count towards their owners' quotas.

use sea_orm::{
    ColumnTrait, EntityTrait, QueryFilter, QuerySelect, QueryTrait, Select,
    sea_query::{Expr, ExprTrait, Func},
};

use super::staged_jobs::count_staged_jobs;
use crate::{
    domain::{Result, base::id::VcId, tenancy::vc::Vc},
    store::db::{entities::task, row_source::RowSource},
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

/// Counts the active tasks in a virtual cluster, of one owner or of all. The staged jobs of sweeps count too.
pub async fn count_active_tasks(connection: &impl RowSource, vc: VcId, owner: Option<&str>) -> Result<u64> {
    let count = active_tasks_query(vc)
        .expr(Expr::cust("COUNT(*)"))
        .apply_if(owner, |query, owner| query.filter(ColumnTrait::eq(&task::Column::Owner, owner)));
    let created_tasks = connection.values::<i64>(count).await?.pop().map_or(0, i64::unsigned_abs);
    Ok(created_tasks + count_staged_jobs(connection, vc, owner).await?)
}

/// Counts the active tasks and the GPUs of `owner` in `vc`. Each count is made only if it has a limit, and that limit
/// bounds how many index entries the query reads.
pub async fn load_user_quota_usage(connection: &impl RowSource, vc: &Vc, owner: &str) -> Result<UserQuotaUsage> {
    let mut usage = UserQuotaUsage::default();
    if vc.maximums.active_tasks_per_user.is_some() {
        usage.active_tasks = count_active_tasks(connection, vc.id(), Some(owner)).await?;
    }
    if vc.quota.gpus_per_user.is_some() {
        let sum = Expr::from(Func::sum(Expr::col(task::Column::ChargedGpus))).cast_as("bigint");
        let owned = active_tasks_query(vc.id()).filter(task::Column::Owner.eq(owner));
        let sum = owned.filter(task::Column::ChargedGpus.gt(0)).expr(sum);
        usage.charged_gpus = connection.values::<Option<i64>>(sum).await?.pop().flatten().map_or(0, i64::unsigned_abs);
    }
    Ok(usage)
}
