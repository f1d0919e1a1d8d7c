//! Stores how each trial of a search compared with the other trials at each rung. A rung is a step at which trials are
//! compared, so that the worse trials can be stopped early.

use sea_orm::{ColumnTrait, EntityTrait, PaginatorTrait, QueryFilter, QueryOrder};

use crate::{
    domain::{
        Result,
        artifacts::early_stopping::{EarlyStoppingRule, RungResult},
        base::id::TaskId,
    },
    store::{
        SystemStore,
        db::{
            bulk_insert::insert_rows,
            entities::{metric_point, rung_result, rung_result::Column, sweep},
        },
        rows::reports::lock_task_reports,
    },
};

impl From<rung_result::Model> for RungResult {
    fn from(rung_result::Model { step, value, better_trials, compared_trials, .. }: rung_result::Model) -> Self {
        Self { step, value: value.unwrap_or(f64::NAN), better_trials, compared_trials }
    }
}

impl SystemStore {
    /// Returns the trial's result at the highest rung at which it has been compared.
    pub async fn last_rung_result(&self, trial: TaskId) -> Result<Option<RungResult>> {
        let results = rung_result::Entity::find().filter(Column::TaskId.eq(trial.0)).order_by_desc(Column::Step);
        Ok(results.one(self.store.inner.logs.readers()).await?.map(RungResult::from))
    }

    /// Compares a trial of the sweep `sweep_id` with the trials that have reached the rung at `step`, and stores the
    /// result. Returns `None` if the trial has not reported the rule's metric at that step or later.
    ///
    /// If the trial reruns the failed trial `replaced_trial`, its result takes the place of that trial's result.
    ///
    /// Two trials that reach a rung at the same moment may not see each other. That can only let one more trial go on.
    pub async fn record_rung_result(
        &self,
        trial: TaskId,
        replaced_trial: Option<TaskId>,
        sweep_id: TaskId,
        rule: &EarlyStoppingRule,
        step: i64,
    ) -> Result<Option<RungResult>> {
        let points = metric_point::Entity::find()
            .filter(metric_point::Column::TaskId.eq(trial.0))
            .filter(metric_point::Column::Name.eq(&rule.metric))
            .filter(metric_point::Column::Step.gte(step))
            .order_by_asc(metric_point::Column::Step);
        let Some(point) = points.one(self.store.inner.logs.readers()).await? else { return Ok(None) };
        let sweep = sweep::Entity::find_by_id(sweep_id.0).one(&self.store.inner.readers).await?;
        let sweep_id = sweep.and_then(|sweep| sweep.rerun_of).unwrap_or(sweep_id.0);

        let transaction = self.begin_log_transaction().await?;
        lock_task_reports(&transaction, trial).await?;
        if let Some(stored) = rung_result::Entity::find_by_id((trial.0, step)).one(&transaction).await? {
            return Ok(Some(stored.into()));
        }
        if let Some(replaced) = replaced_trial {
            let replaced_result = rung_result::Entity::delete_by_id((replaced.0, step));
            replaced_result.filter(Column::SweepId.eq(sweep_id)).exec(&transaction).await?;
        }
        let others = || rung_result::Entity::find().filter(Column::SweepId.eq(sweep_id)).filter(Column::Step.eq(step));
        let is_better = if rule.maximize { Column::Value.gt(point.value) } else { Column::Value.lt(point.value) };
        let row = rung_result::Model {
            task_id: trial.0,
            step,
            sweep_id,
            value: point.value,
            better_trials: others().filter(is_better).count(&transaction).await? as i64,
            compared_trials: others().count(&transaction).await? as i64 + 1,
        };
        insert_rows(&transaction, vec![row.clone()]).await?;
        transaction.commit().await?;
        Ok(Some(row.into()))
    }
}
