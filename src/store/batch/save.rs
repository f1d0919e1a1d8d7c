//! Writing what a batch has changed.

use std::{
    collections::{HashMap, HashSet},
    mem::take,
};

use sea_orm::{EntityTrait, Set};

use super::{Batch, Entry, Origin, Save};
use crate::{
    domain::{Result, id::TaskId},
    store::{
        entities::installation,
        pool::Transaction,
        rows::{self, insert},
        sweeps, waits,
    },
};

impl Batch {
    pub async fn save(&mut self, transaction: &Transaction) -> Result<()> {
        insert(transaction, take(&mut self.admitted)).await?;
        insert(transaction, take(&mut self.spans)).await?;
        for attempt in take(&mut self.released) {
            rows::release(transaction, attempt).await?;
        }
        // Deletions go first, since a new task may take over a deleted one's request id.
        let (mut tasks, mut labels) = (Vec::new(), Vec::new());
        for (id, Entry { record, origin, save, .. }) in &mut self.entries {
            match (&*origin, &*save) {
                (Origin::Stored(_), Save::Nothing) => {}
                (Origin::Stored(_), Save::Delete) => rows::delete(transaction, id.0, record.seq).await?,
                (&Origin::Stored(version), save) => {
                    rows::update(transaction, record, version, *save == Save::Status).await?
                }
                (Origin::New(row), Save::Nothing) => {
                    labels.extend(rows::labels(record));
                    tasks.push((**row).clone());
                }
                // Its parent was killed in this batch.
                (Origin::New(row), _) => {
                    labels.extend(rows::labels(record));
                    insert(transaction, vec![(**row).clone()]).await?;
                    rows::update(transaction, record, row.version, true).await?;
                }
            }
        }
        // In the order of most indexes, which is several times as fast for a sweep.
        tasks.sort_by_key(|row| row.seq);
        labels.sort_by_key(|row| row.task_seq);
        insert(transaction, tasks).await?;
        insert(transaction, labels).await?;
        insert(transaction, take(&mut self.sweeps)).await?;
        self.settle(transaction).await?;
        if !self.events.is_empty() || !self.records.is_empty() {
            insert(transaction, take(&mut self.events)).await?;
            insert(transaction, take(&mut self.records)).await?;
            let (last_event, last_record) = (Set(self.head.last_event), Set(self.head.last_record));
            let head = installation::ActiveModel { last_event, last_record, ..Default::default() };
            installation::Entity::update_many().set(head).exec(transaction).await?;
        }
        Ok(())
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
        let mut suspects = HashSet::from_iter(self.waits.iter().map(|wait| wait.awaited));
        suspects.extend(counts.keys().copied().chain(self.ended.keys().map(|id| id.0)));
        insert(transaction, take(&mut self.waits)).await?;
        self.settles_waits = waits::settle(transaction, suspects, &self.ended).await?;
        for (sweep, _) in counts.iter().filter(|(_, counts)| counts.deleted > 0) {
            sweeps::drop_if_empty(transaction, *sweep).await?;
        }
        Ok(())
    }

    pub fn settles_waits(&self) -> bool {
        self.settles_waits
    }

    pub fn deletes(&self) -> bool {
        self.entries.values().any(|entry| entry.save == Save::Delete)
    }

    pub fn changed(&self) -> impl Iterator<Item = TaskId> {
        let changed = |entry: &Entry| entry.save != Save::Nothing || matches!(entry.origin, Origin::New(_));
        self.entries.iter().filter(move |(_, entry)| changed(entry)).map(|(id, _)| *id)
    }
}
