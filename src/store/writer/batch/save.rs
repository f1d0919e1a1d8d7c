//! Writing what a batch has changed.

use std::{collections::HashMap, mem::take};

use sea_orm::{ConnectionTrait, DbBackend, EntityTrait, QueryTrait, Set, Statement};

use super::{SaveAction, WriteBatch};
use crate::{
    domain::{
        Result,
        base::{high_water_mark::HighWaterMark, id::TaskId},
    },
    store::{
        db::{
            bulk_insert::{execute_statements, insert_rows, insert_statements},
            entities::{attempt, installation},
            planner_statistics,
            pool::Transaction,
        },
        tasks::{dependencies, rows, sweeps},
    },
};

impl WriteBatch {
    pub async fn save(&mut self, transaction: &Transaction) -> Result<()> {
        insert_rows(transaction, take(&mut self.admitted_attempts)).await?;
        insert_rows(transaction, take(&mut self.new_gpu_usage_rows)).await?;
        for attempt in take(&mut self.ended_attempts) {
            rows::save_attempt_outcome(transaction, attempt).await?;
        }
        for superseded in take(&mut self.superseded_attempts) {
            attempt::Entity::delete_by_id((superseded.task.0, superseded.number)).exec(transaction).await?;
        }
        // Deletions go first, since a new task may take over a deleted one's request id.
        for entry in self.tasks.values().filter(|entry| entry.save_action == SaveAction::Delete) {
            rows::delete_task_rows(transaction, entry.record.id.0, entry.record.seq).await?;
        }
        self.save_sweep(transaction).await?;
        execute_statements(transaction, self.take_insert_statements(transaction.get_database_backend())).await?;
        // Also a new task, if its parent was killed in this batch.
        for entry in self
            .tasks
            .values_mut()
            .filter(|entry| matches!(entry.save_action, SaveAction::Status | SaveAction::StateOnly))
        {
            rows::update_task_row(
                transaction,
                &mut entry.record,
                entry.stored_version,
                entry.save_action == SaveAction::Status,
            )
            .await?;
        }
        self.save_task_outcomes(transaction).await
    }

    /// New tasks, events and audit records.
    fn take_insert_statements(&mut self, backend: DbBackend) -> Vec<Statement> {
        if self.event_buffer.last_seq == self.installation_row.last_event && self.new_audit_rows.is_empty() {
            return Vec::new();
        }
        let (last_event, last_record) = (Set(self.event_buffer.last_seq), Set(self.installation_row.last_record));
        let mut head = installation::ActiveModel { last_event, last_record, ..Default::default() };
        if !self.new_task_rows.is_empty() || self.new_sweep.is_some() {
            let now = rows::unix_nanos(self.now);
            head.latest_create_nanos = Set(self.installation_row.latest_create_nanos.max(now));
            head.clock_lag_nanos =
                Set(self.installation_row.clock_lag_nanos.max(self.installation_row.latest_create_nanos - now));
        }
        insert_statements(backend, take(&mut self.new_task_rows))
            .chain(insert_statements(backend, take(&mut self.new_label_rows)))
            .chain(insert_statements(backend, take(&mut self.event_buffer.events)))
            .chain(insert_statements(backend, take(&mut self.new_audit_rows)))
            .chain([installation::Entity::update_many().set(head).build(backend)])
            .collect()
    }

    /// Counts what has ended towards its sweep, and notes its fate for those who wait.
    async fn save_task_outcomes(&mut self, transaction: &Transaction) -> Result<()> {
        let mut counts = HashMap::<_, sweeps::SweepCountDelta>::new();
        for (id, entry) in &self.tasks {
            let (end, is_deleted) = (self.ended_tasks.get(id).copied(), entry.save_action == SaveAction::Delete);
            if let Some(sweep) = entry.record.sweep.filter(|_| end.is_some() || is_deleted) {
                counts.entry(sweep).or_default().count_job(end, is_deleted);
            }
        }
        for (sweep, counts) in &counts {
            sweeps::add_to_sweep_counts(transaction, *sweep, counts).await?;
        }
        let mut suspects = take(&mut self.awaited_ids);
        suspects.extend(counts.keys().copied().chain(self.ended_tasks.keys().map(|id| id.0)));
        insert_rows(transaction, take(&mut self.new_dependency_rows)).await?;
        self.has_resolved_dependencies =
            dependencies::record_dependency_outcomes(transaction, suspects, &self.ended_tasks).await?;
        for (sweep, _) in counts.iter().filter(|(_, counts)| counts.deleted > 0) {
            sweeps::delete_sweep_if_empty(transaction, *sweep).await?;
        }
        Ok(())
    }

    /// Where the database stands once the batch has been committed.
    pub fn high_water_mark(&self) -> HighWaterMark {
        HighWaterMark { last_event: self.event_buffer.last_seq, last_record: self.installation_row.last_record }
    }

    pub fn has_resolved_dependencies(&self) -> bool {
        self.has_resolved_dependencies
    }

    pub fn should_analyze_tables(&self) -> bool {
        planner_statistics::is_analyze_due(self.installation_row.last_event, self.event_buffer.last_seq)
    }

    pub fn has_deletions(&self) -> bool {
        self.tasks.values().any(|entry| entry.save_action == SaveAction::Delete)
    }

    /// A sweep's id stands for its jobs, to which nobody can listen yet.
    pub fn changed_task_ids(&self) -> impl Iterator<Item = TaskId> {
        let changed = self
            .tasks
            .values()
            .filter(|it| it.save_action != SaveAction::Nothing || it.record.seq > self.installation_row.last_event);
        changed.map(|entry| entry.record.id).chain(self.new_sweep.as_ref().map(|sweep| sweep.id))
    }
}
