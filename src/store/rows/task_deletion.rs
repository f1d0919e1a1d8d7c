//! Deletes the rows that belong to tasks, with a few statements for any number of tasks.

use std::collections::HashMap;

use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QuerySelect, Set};
use uuid::Uuid;

use super::{TASKS_PER_STATEMENT, replicas::delete_replica_rows};
use crate::{
    domain::Result,
    store::db::{
        entities::{attempt, deleted_task, job_command, label, task},
        padded_list::in_padded_list,
        row_source::RowSource,
        writer_connection::WriterTransaction,
    },
};

/// The parent that each deleted task had, by the deleted task's id.
#[derive(Default)]
pub struct ParentsOfDeletedTasks(HashMap<Uuid, Option<Uuid>>);

impl ParentsOfDeletedTasks {
    /// Returns `id` if that task was not deleted, and otherwise the task's nearest ancestor that was not deleted.
    pub fn nearest_remaining_task(&self, mut id: Uuid) -> Option<Uuid> {
        while let Some(parent) = self.0.get(&id) {
            id = (*parent)?;
        }
        Some(id)
    }
}

/// Deletes the rows of the tasks that have these `seq`s, and lists the tasks in `deleted_tasks` for garbage collection.
/// A deleted task's children become children of its nearest remaining ancestor. Its events stay, so that no event
/// stream has a gap.
pub async fn delete_task_rows(transaction: &WriterTransaction<'_>, seqs: &[i64]) -> Result<ParentsOfDeletedTasks> {
    use task::Column::{Id, Parent, Seq};
    let mut parents = ParentsOfDeletedTasks::default();
    for seqs in seqs.chunks(TASKS_PER_STATEMENT) {
        let query = task::Entity::find().select_only().columns([Id, Parent]).filter(in_padded_list(Seq, seqs));
        parents.0.extend(transaction.rows(query, |row| Ok((row.column::<Uuid>()?, row.column()?))).await?);
        transaction.execute(task::Entity::delete_many().filter(in_padded_list(Seq, seqs))).await?;
        transaction.execute(label::Entity::delete_many().filter(in_padded_list(label::Column::TaskSeq, seqs))).await?;
    }
    // Only a damaged task can have ended and still have such rows.
    delete_replica_rows(transaction, seqs).await?;

    for ids in Vec::from_iter(parents.0.keys().copied()).chunks(TASKS_PER_STATEMENT) {
        let commands = in_padded_list(job_command::Column::TaskId, ids);
        transaction.execute(job_command::Entity::delete_many().filter(commands)).await?;
        let attempts = in_padded_list(attempt::Column::TaskId, ids);
        transaction.execute(attempt::Entity::delete_many().filter(attempts)).await?;
        transaction.insert_rows(ids.iter().map(|&id| deleted_task::Model { id }).collect()).await?;

        // Few deleted tasks have children, so one UPDATE for each such parent is cheap enough.
        let with_children = task::Entity::find().select_only().column(Parent).filter(in_padded_list(Parent, ids));
        for id in transaction.values(with_children.distinct()).await? {
            let new_parent =
                task::ActiveModel { parent: Set(parents.nearest_remaining_task(id)), ..Default::default() };
            transaction.execute(task::Entity::update_many().set(new_parent).filter(Parent.eq(id))).await?;
        }
    }
    Ok(parents)
}
