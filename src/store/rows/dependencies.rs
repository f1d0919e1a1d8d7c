//! Records the outcome of a dependency, which is a job or a sweep (a set of jobs) that another job waits for.
//!
//! The outcome is recorded in the same commit that decides it. `tasks/dependencies.rs` later applies the outcome to the
//! waiting job.

use std::collections::{HashMap, HashSet};

use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QuerySelect, Set};
use uuid::Uuid;

use super::TASKS_PER_STATEMENT;
use crate::{
    domain::{Result, base::id::TaskId, spec::dependency::DependencyOutcome},
    proto::TaskState,
    store::db::{
        entities::{pending_dependency, pending_dependency::Column, sweep, task},
        padded_list::in_padded_list,
        row_source::RowSource,
        writer_connection::WriterTransaction,
    },
};

/// The outcome of a dependency, which has yet to be applied to the job that waits.
#[derive(Debug, Clone, Copy)]
pub struct ResolvedDependency {
    /// The job that waits.
    pub waiter: TaskId,
    /// The job or sweep that `waiter` waits for.
    pub awaited: TaskId,
    pub outcome: DependencyOutcome,
}

/// Returns those of `ids` that are the id of a task or of a sweep.
pub async fn existing_tasks_and_sweeps(source: &impl RowSource, ids: &[Uuid]) -> Result<HashSet<Uuid>> {
    let mut existing_ids = HashSet::new();
    for ids in ids.chunks(TASKS_PER_STATEMENT) {
        let tasks = task::Entity::find().select_only().column(task::Column::Id);
        existing_ids.extend(source.values::<Uuid>(tasks.filter(in_padded_list(task::Column::Id, ids))).await?);
        let sweeps = sweep::Entity::find().select_only().column(sweep::Column::Id);
        existing_ids.extend(source.values::<Uuid>(sweeps.filter(in_padded_list(sweep::Column::Id, ids))).await?);
    }
    Ok(existing_ids)
}

/// Returns two outcomes of the job or sweep `id`: the first for waiting jobs that need it to succeed, and the second
/// for all other waiting jobs. `None` means that the outcome is not decided yet.
async fn dependency_outcomes(
    transaction: &WriterTransaction<'_>,
    id: Uuid,
    ended_tasks: &HashMap<TaskId, TaskState>,
) -> Result<[Option<DependencyOutcome>; 2]> {
    if let Some(state) = ended_tasks.get(&TaskId(id)) {
        return Ok([DependencyOutcome::from_job_state(*state); 2]);
    }
    if let Some(sweep) = transaction.models(sweep::Entity::find_by_id(id)).await?.pop() {
        return Ok([false, true].map(|any_end| DependencyOutcome::from_sweep(&sweep.to_proto(), any_end)));
    }
    let state = task::Entity::find().select_only().column(task::Column::State).filter(task::Column::Id.eq(id));
    let outcome = match transaction.values(state).await?.pop() {
        Some(state) => DependencyOutcome::from_job_state(state),
        None => Some(DependencyOutcome::Deleted),
    };
    Ok([outcome; 2])
}

/// Records the outcome of each job or sweep in `candidate_ids`, if some job waits for it and the outcome is now
/// decided. Returns whether any outcome was recorded. `ended_tasks` holds the final states of the tasks that have
/// ended in this transaction, or that it has deleted.
pub async fn record_dependency_outcomes(
    transaction: &WriterTransaction<'_>,
    candidate_ids: HashSet<Uuid>,
    ended_tasks: &HashMap<TaskId, TaskState>,
) -> Result<bool> {
    let mut has_recorded = false;
    for candidate_ids in Vec::from_iter(candidate_ids).chunks(TASKS_PER_STATEMENT) {
        let undecided = pending_dependency::Entity::find()
            .select_only()
            .column(Column::Awaited)
            .distinct()
            .filter(Column::Outcome.is_null())
            .filter(in_padded_list(Column::Awaited, candidate_ids));
        for id in transaction.values(undecided).await? {
            let outcomes = dependency_outcomes(transaction, id, ended_tasks).await?;
            for (any_end, outcome) in [false, true].into_iter().zip(outcomes) {
                let Some(outcome) = outcome else { continue };
                let update = pending_dependency::Entity::update_many()
                    .set(pending_dependency::ActiveModel { outcome: Set(Some(outcome)), ..Default::default() });
                let update = update
                    .filter(Column::Awaited.eq(id))
                    .filter(Column::AnyEnd.eq(any_end))
                    .filter(Column::Outcome.is_null());
                has_recorded |= transaction.execute(update).await? > 0;
            }
        }
    }
    Ok(has_recorded)
}
