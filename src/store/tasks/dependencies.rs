//! Applies the outcomes of dependencies to the jobs that wait for them. A dependency is a job, or a sweep (a set of
//! jobs), that another job names in its `after` list.
//!
//! A dependency's outcome is recorded in the same commit that decides the outcome, such as the commit that ends the
//! awaited job. A later commit applies the outcome to the waiting job. So neither a crash nor a deletion loses the
//! outcome, and a long chain of jobs does not make a long transaction.

use sea_orm::{ColumnTrait, Condition, EntityTrait, QueryFilter, QuerySelect};

use crate::{
    domain::{Error, Result, base::id::TaskId, spec::dependency::DependencyOutcome},
    notify::Subscription,
    store::{
        SystemStore,
        db::entities::{pending_dependency, pending_dependency::Column},
        notifications::change_signal::ChangeSignal,
        rows::dependencies::ResolvedDependency,
        writer::batch::WriteOperation,
    },
};

impl SystemStore {
    /// Returns a subscription that is notified after a dependency's outcome is recorded.
    pub fn subscribe_to_resolved_dependencies(&self) -> Subscription<ChangeSignal> {
        self.store.inner.notifications.global_signals.subscribe(ChangeSignal::DependencyResolved)
    }

    /// Returns up to 128 recorded outcomes that have not been applied to their waiting jobs.
    pub async fn unapplied_dependency_outcomes(&self) -> Result<Vec<ResolvedDependency>> {
        let rows = pending_dependency::Entity::find()
            .filter(Column::Outcome.is_not_null())
            .limit(128)
            .all(&self.store.inner.readers)
            .await?;
        let resolved = |row: pending_dependency::Model| ResolvedDependency {
            waiter: TaskId(row.waiter),
            awaited: TaskId(row.awaited),
            outcome: row.outcome.unwrap_or(DependencyOutcome::Deleted),
        };
        Ok(rows.into_iter().map(resolved).collect())
    }

    /// Applies outcomes to their waiting jobs, and then deletes the dependencies' rows. Applying an outcome twice does
    /// no harm.
    pub async fn apply_dependency_outcomes(&self, dependencies: &[ResolvedDependency]) -> Result<()> {
        let writes = dependencies.iter().map(|resolved| self.write(WriteOperation::ResolveDependency(*resolved)));
        for outcome in futures::future::join_all(writes).await {
            if let Err(error) = outcome
                && !matches!(error, Error::NotFound(_))
            {
                return Err(error);
            }
        }

        let key = |resolved: &ResolvedDependency| {
            Condition::all().add(Column::Awaited.eq(resolved.awaited.0)).add(Column::Waiter.eq(resolved.waiter.0))
        };
        let keys = dependencies.iter().map(key).fold(Condition::any(), Condition::add);
        pending_dependency::Entity::delete_many().filter(keys).exec(self.store.inner.writer.pool()).await?;
        Ok(())
    }
}
