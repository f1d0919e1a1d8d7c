//! Who waits for whom. A fate is noted in the commit that decides it, and told to the waiting job afterwards, so that
//! neither a crash nor a deletion loses it and a long chain is no long transaction.

use std::collections::{HashMap, HashSet};

use sea_orm::{ColumnTrait, Condition, EntityTrait, QueryFilter, QuerySelect, Set};
use uuid::Uuid;

use crate::{
    domain::{Error, Result, base::id::TaskId, spec::dependency::DependencyOutcome},
    notify::Subscription,
    proto::TaskState,
    store::{
        SystemStore,
        db::{
            entities::{pending_dependency, pending_dependency::Column, sweep, task},
            pool::Transaction,
        },
        notifications::ChangeSignal,
        writer::batch::WriteOperation,
    },
};

/// What a waiting job is to be told.
#[derive(Debug, Clone, Copy)]
pub struct ResolvedDependency {
    pub waiter: TaskId,
    pub awaited: TaskId,
    pub outcome: DependencyOutcome,
}

/// For those who need its success, and for those who take any end.
async fn dependency_outcomes(
    transaction: &Transaction,
    id: Uuid,
    ended: &HashMap<TaskId, TaskState>,
) -> Result<[Option<DependencyOutcome>; 2]> {
    if let Some(state) = ended.get(&TaskId(id)) {
        return Ok([DependencyOutcome::from_job_state(*state); 2]);
    }
    if let Some(sweep) = sweep::Entity::find_by_id(id).one(transaction).await? {
        return Ok([false, true].map(|any_end| DependencyOutcome::from_sweep(&sweep.to_proto(), any_end)));
    }
    let state = task::Entity::find().select_only().column(task::Column::State).filter(task::Column::Id.eq(id));
    let state = state.into_tuple::<i32>().one(transaction).await?;
    Ok([state.map_or(Some(DependencyOutcome::Deleted), |state| {
        DependencyOutcome::from_job_state(state.try_into().unwrap_or_default())
    }); 2])
}

/// Notes the fates of those `suspects` that have one now. Returns whether anyone is to be told.
pub(crate) async fn record_dependency_outcomes(
    transaction: &Transaction,
    suspects: HashSet<Uuid>,
    ended: &HashMap<TaskId, TaskState>,
) -> Result<bool> {
    let mut any = false;
    for suspects in Vec::from_iter(suspects).chunks(1000) {
        let open = pending_dependency::Entity::find()
            .select_only()
            .column(Column::Awaited)
            .distinct()
            .filter(Column::Fate.is_null());
        for id in open.filter(Column::Awaited.is_in(suspects.to_vec())).into_tuple::<Uuid>().all(transaction).await? {
            for (any_end, fate) in [false, true].into_iter().zip(dependency_outcomes(transaction, id, ended).await?) {
                let Some(fate) = fate else { continue };
                let update = pending_dependency::Entity::update_many()
                    .set(pending_dependency::ActiveModel { fate: Set(Some(fate as i32)), ..Default::default() });
                let update = update
                    .filter(Column::Awaited.eq(id))
                    .filter(Column::AnyEnd.eq(any_end))
                    .filter(Column::Fate.is_null());
                any |= update.exec(transaction).await?.rows_affected > 0;
            }
        }
    }
    Ok(any)
}

impl SystemStore {
    /// Rings after a fate is noted.
    pub fn subscribe_to_resolved_dependencies(&self) -> Subscription<ChangeSignal> {
        self.0.0.notifications.global_signals.subscribe(ChangeSignal::DependencyResolved)
    }

    /// Some of what is still to be told.
    pub async fn unapplied_dependency_outcomes(&self) -> Result<Vec<ResolvedDependency>> {
        let rows = pending_dependency::Entity::find()
            .filter(Column::Fate.is_not_null())
            .limit(128)
            .all(&self.0.0.readers)
            .await?;
        let told = |row: pending_dependency::Model| ResolvedDependency {
            waiter: TaskId(row.waiter),
            awaited: TaskId(row.awaited),
            outcome: DependencyOutcome::from_number(row.fate.unwrap_or(0)),
        };
        Ok(rows.into_iter().map(told).collect())
    }

    /// Telling it twice does no harm.
    pub async fn apply_dependency_outcomes(&self, all: &[ResolvedDependency]) -> Result<()> {
        for outcome in
            futures::future::join_all(all.iter().map(|told| self.write(WriteOperation::ResolveDependency(*told)))).await
        {
            if let Err(error) = outcome
                && !matches!(error, Error::NotFound(_))
            {
                return Err(error);
            }
        }
        let key = |told: &ResolvedDependency| {
            Condition::all().add(Column::Awaited.eq(told.awaited.0)).add(Column::Waiter.eq(told.waiter.0))
        };
        let keys = all.iter().map(key).fold(Condition::any(), Condition::add);
        Ok(pending_dependency::Entity::delete_many().filter(keys).exec(self.0.0.writer.pool()).await.map(drop)?)
    }
}
