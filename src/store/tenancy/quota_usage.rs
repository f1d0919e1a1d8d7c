//! Derives how much of each quota is in use from the tasks that have not ended. No separate count is stored.

use std::collections::HashSet;

use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QuerySelect, QueryTrait};

use crate::{
    domain::{
        Result,
        base::{amount::ResourceAmount, id::VcId},
        cluster::usage::GpuHolder,
        submit::NewTask,
        tenancy::{access::Permit, quota::TaskDemand, vc::Vc},
    },
    proto::TaskState,
    store::{
        Store,
        db::{entities::task, row_source::RowSource},
        rows::{
            quota_usage::{count_active_tasks, load_user_quota_usage},
            task_status::EncodedStatus,
        },
    },
};

impl Store {
    /// Counts the virtual cluster's tasks that have not ended.
    pub async fn count_active_tasks(&self, permit: &Permit<VcId>) -> Result<u64> {
        count_active_tasks(&self.inner.readers, *permit.subject(), None).await
    }

    /// Returns how many GPUs already count towards the quota of the user who submits a new task. Returns 0 if `vc` has
    /// no quota per user.
    pub async fn charged_gpus(&self, permit: &Permit<NewTask>, vc: &Vc) -> Result<u64> {
        Ok(load_user_quota_usage(&self.inner.readers, vc, permit.user()).await?.charged_gpus)
    }

    /// Returns the live (starting, running or stopping) tasks that hold GPUs in the virtual clusters of `permits`. The
    /// query needs no limit, because the cluster's size bounds the number of such tasks.
    pub async fn live_gpu_tasks(&self, permits: &[Permit<VcId>]) -> Result<Vec<GpuHolder>> {
        use task::Column::*;
        let vcs: HashSet<_> = permits.iter().map(|permit| permit.subject().0).collect();
        let readers = &self.inner.readers;
        let live = task::Entity::find()
            .select_only()
            .columns([Vc, Owner, Gpus, Preemptible])
            .filter(State.is_in(TaskState::LIVE))
            .filter(ColumnTrait::gt(&Gpus, 0))
            .apply_if(permits.first().filter(|_| permits.len() == 1), |query, only| {
                query.filter(ColumnTrait::eq(&Vc, only.subject().0))
            });
        let rows = readers.rows(EncodedStatus::select(live, readers.backend()), |row| {
            Ok((row.column()?, row.column()?, row.column()?, row.column()?, EncodedStatus::read(row)?))
        });
        let rows = rows.await?;

        let to_gpu_holder = |(vc, owner, gpus, preemptible, status): (_, _, i64, _, EncodedStatus)| {
            let attempt = status.decode().unwrap_or_default().attempts.pop().unwrap_or_default();
            let requested = ResourceAmount { gpus: gpus.unsigned_abs(), ..ResourceAmount::default() };
            let gpus_by_node = attempt
                .replicas
                .into_iter()
                .map(|replica| (replica.node, replica.resources.unwrap_or_default().gpus().unsigned_abs().into()))
                .collect();
            GpuHolder {
                owner,
                demand: TaskDemand { vc: VcId(vc), requested, gpu_type: attempt.gpu_type, is_preemptible: preemptible },
                gpus_by_node,
            }
        };
        Ok(rows.into_iter().filter(|(vc, ..)| vcs.contains(vc)).map(to_gpu_holder).collect())
    }
}
