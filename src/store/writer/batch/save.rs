//! Writes what a batch has changed into its transaction, and tells the writer whom to notify after the commit.

use std::{
    collections::{HashMap, HashSet},
    mem::take,
};

use sea_orm::{EntityTrait, Set};

use super::{BatchTask, SaveAction, SweepWrite, WriteBatch};
use crate::{
    domain::{
        Error, Result,
        base::{high_water_mark::HighWaterMark, id::TaskId},
    },
    proto::{Reason, Replica, TaskState},
    store::{
        db::{
            entities::{attempt, installation},
            planner_statistics,
            writer_connection::WriterTransaction,
        },
        rows::{
            code_uploads, dependencies, replicas::ReplicaRowChanges, sweeps, task_deletion,
            task_status::ReplicaStorage, tasks, tasks::RowUpdateExtent,
        },
    },
};

impl BatchTask {
    /// Returns the replicas that have a row each after this batch. An attempt with several replicas gets those rows
    /// when it is admitted, and keeps them while it is live. Otherwise the replicas are stored in the task's status.
    fn replicas_for_rows(&self) -> &[Replica] {
        let task = &self.record.task;
        let replicas = task.attempts.last().map_or(&[][..], |attempt| &attempt.replicas);
        let uses_rows = if self.has_new_attempt { replicas.len() > 1 } else { !self.stored_replicas.is_empty() };
        if uses_rows && task.state().is_live() { replicas } else { &[] }
    }
}

impl WriteBatch {
    /// Writes all of the batch's changes. The caller commits.
    pub async fn save(&mut self, transaction: &WriterTransaction<'_>) -> Result<()> {
        transaction.insert_rows(take(&mut self.admitted_attempts)).await?;
        transaction.insert_rows(take(&mut self.new_usage_rows)).await?;
        transaction.update_rows(take(&mut self.ended_attempts)).await?;
        for superseded in take(&mut self.superseded_attempts) {
            transaction.execute(attempt::Entity::delete_by_id((superseded.task.0, superseded.number))).await?;
        }

        // Deletions go before the new tasks' inserts, since a new task may reuse the request id of a deleted task.
        self.save_deletions(transaction).await?;
        self.save_sweep(transaction).await?;
        self.save_counters(transaction).await?;
        self.insert_new_rows(transaction).await?;

        // Updates follow the inserts, because a new task needs an update too if its parent was killed later in this
        // batch.
        self.save_changed_tasks(transaction).await?;
        self.restart_code_retention(transaction).await?;
        self.save_task_outcomes(transaction).await
    }

    async fn save_deletions(&mut self, transaction: &WriterTransaction<'_>) -> Result<()> {
        let seqs = Vec::from_iter(self.deleted_tasks().map(|record| record.seq));
        let former_parents = task_deletion::delete_task_rows(transaction, &seqs).await?;
        // A child that this batch has created is not in the database yet.
        for row in &mut self.new_task_rows {
            row.parent = row.parent.and_then(|parent| former_parents.nearest_remaining_task(parent));
        }
        Ok(())
    }

    /// Updates the row of each changed task. Fails if any of those rows has changed since the batch loaded it.
    async fn save_changed_tasks(&mut self, transaction: &WriterTransaction<'_>) -> Result<()> {
        let mut row_updates = Vec::new();
        let mut ids = Vec::new();
        let mut replica_changes = ReplicaRowChanges::default();
        for entry in self.tasks.values() {
            let extent = match entry.save_action {
                SaveAction::Nothing | SaveAction::Delete => continue,
                SaveAction::StateOnly => RowUpdateExtent::StateOnly,
                SaveAction::Status => {
                    let replicas = entry.replicas_for_rows();
                    replica_changes.add_task(entry.record.seq, &entry.stored_replicas, replicas);
                    let storage = if replicas.is_empty() { ReplicaStorage::InStatus } else { ReplicaStorage::InRows };
                    RowUpdateExtent::Status(storage)
                }
            };
            row_updates.push(tasks::task_row_update(&entry.record, entry.stored_version, extent));
            ids.push(entry.record.id);
            if let Some(updates) = self.spec_updates.get(&entry.record.id) {
                tasks::update_spec_rows(transaction, &entry.record, updates).await?;
            }
        }

        replica_changes.save(transaction).await?;
        if transaction.update_rows(row_updates).await? != ids.len() as u64 {
            let ids = Vec::from_iter(ids.iter().map(TaskId::to_string)).join(", ");
            return Err(Error::internal(format!(
                "something other than the task writer has changed one of these tasks in the database: {ids}"
            )));
        }
        Ok(())
    }

    /// Restarts the retention period of the uploaded code of each task that has ended in this batch.
    async fn restart_code_retention(&self, transaction: &WriterTransaction<'_>) -> Result<()> {
        let ended = self.ended_tasks.keys().filter_map(|id| Some(&self.tasks.get(id)?.record.task));
        let uploads = ended.filter_map(|task| Some((&task.owner, task.spec.as_ref()?.code.as_ref()?)));
        for (owner, code) in HashSet::<_>::from_iter(uploads) {
            code_uploads::record_upload_use(transaction, owner, code, self.now).await?;
        }
        Ok(())
    }

    /// Inserts the new tasks, labels, events and audit records that the batch has collected so far.
    pub(super) async fn insert_new_rows(&mut self, transaction: &WriterTransaction<'_>) -> Result<()> {
        transaction.insert_rows(take(&mut self.new_task_rows)).await?;
        transaction.insert_rows(take(&mut self.new_label_rows)).await?;
        transaction.insert_rows(take(&mut self.event_buffer.events)).await?;
        transaction.insert_rows(take(&mut self.new_audit_rows)).await
    }

    /// Advances the counters in the `installation` row. Call this before the batch's last `insert_new_rows`, which
    /// empties the lists that this method reads.
    async fn save_counters(&self, transaction: &WriterTransaction<'_>) -> Result<()> {
        if self.event_buffer.last_seq == self.installation_row.last_event && self.new_audit_rows.is_empty() {
            return Ok(());
        }

        let mut counters = installation::ActiveModel {
            last_event: Set(self.event_buffer.last_seq),
            last_record: Set(self.installation_row.last_record),
            ..Default::default()
        };
        if !self.new_task_rows.is_empty() || self.sweep_write.is_some() {
            let now = tasks::unix_nanos(self.now);
            counters.latest_create_nanos = Set(self.installation_row.latest_create_nanos.max(now));
            // Servers' clocks differ, so lists need to know how far a task's time can be behind an earlier task's time.
            counters.clock_lag_nanos =
                Set(self.installation_row.clock_lag_nanos.max(self.installation_row.latest_create_nanos - now));
        }
        transaction.execute(installation::Entity::update_many().set(counters)).await.map(drop)
    }

    /// Counts ended and deleted jobs towards their sweeps, and records the outcomes that other jobs wait for.
    async fn save_task_outcomes(&mut self, transaction: &WriterTransaction<'_>) -> Result<()> {
        let mut counts = HashMap::<_, sweeps::SweepCountDelta>::new();
        for (id, entry) in &self.tasks {
            let end_state = self.ended_tasks.get(id).copied();
            let is_deleted = entry.save_action == SaveAction::Delete;
            if let Some(sweep) = entry.record.sweep
                && (end_state.is_some() || is_deleted)
            {
                counts.entry(sweep).or_default().count_job(end_state, entry.record.task.reason(), is_deleted);
            }
        }
        if let Some(SweepWrite::StagedPage(page)) = &self.sweep_write {
            // The jobs of a damaged page count as failed and deleted, so that their sweep can still end.
            let is_deleted = true;
            for _ in 0..page.lost_job_count {
                counts.entry(page.sweep.0).or_default().count_job(
                    Some(TaskState::Failed),
                    Reason::Unreadable,
                    is_deleted,
                );
            }
        }
        for (sweep, counts) in &counts {
            sweeps::add_to_sweep_counts(transaction, *sweep, counts).await?;
        }

        // A job or sweep that a new task waits for may have ended long ago. So it is checked too, along with the tasks
        // that ended in this batch and their sweeps.
        let mut candidate_ids = HashSet::from_iter(self.new_dependency_rows.iter().map(|row| row.awaited));
        candidate_ids.extend(counts.keys().copied().chain(self.ended_tasks.keys().map(|id| id.0)));
        transaction.insert_rows(take(&mut self.new_dependency_rows)).await?;
        // A new task may wait for a job that this same batch has deleted, and whose row is gone by now.
        let mut final_states = self.ended_tasks.clone();
        final_states.extend(self.deleted_tasks().map(|record| (record.id, record.task.state())));
        self.has_resolved_dependencies =
            dependencies::record_dependency_outcomes(transaction, candidate_ids, &final_states).await?;

        for (sweep, _) in counts.iter().filter(|(_, counts)| counts.deleted > 0) {
            sweeps::delete_sweep_if_empty(transaction, *sweep).await?;
        }
        Ok(())
    }

    /// Returns the numbers of the newest event and the newest audit record, as they will be once the batch is
    /// committed.
    pub fn high_water_mark(&self) -> HighWaterMark {
        HighWaterMark { last_event: self.event_buffer.last_seq, last_record: self.installation_row.last_record }
    }

    /// Returns whether `save` recorded the outcome of a job or sweep that some job waits for.
    pub fn has_resolved_dependencies(&self) -> bool {
        self.has_resolved_dependencies
    }

    /// Returns whether this batch has grown the tables enough that PostgreSQL's planner statistics need an update.
    pub fn should_analyze_tables(&self) -> bool {
        planner_statistics::is_analyze_due(self.installation_row.last_event, self.event_buffer.last_seq)
    }

    pub fn has_deletions(&self) -> bool {
        self.deleted_tasks().next().is_some()
    }

    /// Returns the ids whose subscribers must be notified. A sweep's id stands for its new jobs: no stream follows one
    /// of those jobs yet, and a stream that follows all tasks wakes on any id.
    pub fn changed_task_ids(&self) -> impl Iterator<Item = TaskId> {
        // Tasks and events are numbered from one counter.
        let is_new = |entry: &BatchTask| entry.record.seq > self.installation_row.last_event;
        let changed =
            self.tasks.values().filter(move |entry| entry.save_action != SaveAction::Nothing || is_new(entry));
        let sweep = self.sweep_write.as_ref().map(|write| match write {
            SweepWrite::NewSweep(sweep) => sweep.id,
            SweepWrite::StagedPage(page) => page.sweep,
        });
        changed.map(|entry| entry.record.id).chain(sweep)
    }
}
