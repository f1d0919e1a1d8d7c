//! Writing what a batch has changed.

use std::{collections::HashMap, mem::take};

use sea_orm::{ConnectionTrait, DbBackend, EntityTrait, QueryTrait, Set, Statement};

use super::{Batch, Save};
use crate::{
    domain::{Result, high_water_mark::HighWaterMark, id::TaskId},
    store::{
        entities::{attempt, installation},
        insert::{insert, run, statements},
        pool::Transaction,
        rows, statistics, sweeps, waits,
    },
};

impl Batch {
    pub async fn save(&mut self, transaction: &Transaction) -> Result<()> {
        insert(transaction, take(&mut self.admitted)).await?;
        insert(transaction, take(&mut self.spans)).await?;
        for attempt in take(&mut self.released) {
            rows::release(transaction, attempt).await?;
        }
        for superseded in take(&mut self.superseded) {
            attempt::Entity::delete_by_id((superseded.task.0, superseded.number)).exec(transaction).await?;
        }
        // Deletions go first, since a new task may take over a deleted one's request id.
        for entry in self.entries.values().filter(|entry| entry.save == Save::Delete) {
            rows::delete(transaction, entry.record.id.0, entry.record.seq).await?;
        }
        self.save_sweep(transaction).await?;
        run(transaction, self.additions(transaction.get_database_backend())).await?;
        // Also a new task, if its parent was killed in this batch.
        for entry in self.entries.values_mut().filter(|entry| matches!(entry.save, Save::Status | Save::StateOnly)) {
            rows::update(transaction, &mut entry.record, entry.stored_version, entry.save == Save::Status).await?;
        }
        self.settle(transaction).await
    }

    /// New tasks, events and audit records.
    fn additions(&mut self, backend: DbBackend) -> Vec<Statement> {
        if self.journal.last == self.head.last_event && self.records.is_empty() {
            return Vec::new();
        }
        let (last_event, last_record) = (Set(self.journal.last), Set(self.head.last_record));
        let mut head = installation::ActiveModel { last_event, last_record, ..Default::default() };
        if !self.created.is_empty() || self.sweep.is_some() {
            let now = rows::nanos(self.now);
            head.latest_create_nanos = Set(self.head.latest_create_nanos.max(now));
            head.clock_lag_nanos = Set(self.head.clock_lag_nanos.max(self.head.latest_create_nanos - now));
        }
        statements(backend, take(&mut self.created))
            .chain(statements(backend, take(&mut self.labels)))
            .chain(statements(backend, take(&mut self.journal.events)))
            .chain(statements(backend, take(&mut self.records)))
            .chain([installation::Entity::update_many().set(head).build(backend)])
            .collect()
    }

    /// Counts what has ended towards its sweep, and notes its fate for those who wait.
    async fn settle(&mut self, transaction: &Transaction) -> Result<()> {
        let mut counts = HashMap::<_, sweeps::Counts>::new();
        for (id, entry) in &self.entries {
            let (end, is_deleted) = (self.ended.get(id).copied(), entry.save == Save::Delete);
            if let Some(sweep) = entry.record.sweep.filter(|_| end.is_some() || is_deleted) {
                counts.entry(sweep).or_default().add(end, is_deleted);
            }
        }
        for (sweep, counts) in &counts {
            sweeps::count(transaction, *sweep, counts).await?;
        }
        let mut suspects = take(&mut self.awaited);
        suspects.extend(counts.keys().copied().chain(self.ended.keys().map(|id| id.0)));
        insert(transaction, take(&mut self.waits)).await?;
        self.settles_waits = waits::settle(transaction, suspects, &self.ended).await?;
        for (sweep, _) in counts.iter().filter(|(_, counts)| counts.deleted > 0) {
            sweeps::drop_if_empty(transaction, *sweep).await?;
        }
        Ok(())
    }

    /// Where the database stands once the batch has been committed.
    pub fn mark(&self) -> HighWaterMark {
        HighWaterMark { last_event: self.journal.last, last_record: self.head.last_record }
    }

    pub fn settles_waits(&self) -> bool {
        self.settles_waits
    }

    pub fn outgrows_statistics(&self) -> bool {
        statistics::is_due(self.head.last_event, self.journal.last)
    }

    pub fn deletes(&self) -> bool {
        self.entries.values().any(|entry| entry.save == Save::Delete)
    }

    /// A sweep's id stands for its jobs, to which nobody can listen yet.
    pub fn changed(&self) -> impl Iterator<Item = TaskId> {
        let changed =
            self.entries.values().filter(|it| it.save != Save::Nothing || it.record.seq > self.head.last_event);
        changed.map(|entry| entry.record.id).chain(self.sweep.as_ref().map(|sweep| sweep.id))
    }
}
