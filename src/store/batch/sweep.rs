//! A sweep's jobs. It has a batch to itself, so that they need not be kept for later writes: another thread turns them
//! into statements, a few at a time, while the database runs those before.

use std::sync::Arc;

use jiff::Timestamp;
use sea_orm::{ConnectionTrait, DbBackend, Statement};
use tokio::sync::mpsc;

use super::{Batch, Journal, create};
use crate::{
    domain::{Error, Result, quota::Quota},
    store::{
        SweepSubmission,
        insert::{ROWS_PER_INSERT, insert, statements},
        pool::Transaction,
        rows,
    },
};

struct Expansion {
    sweep: Arc<SweepSubmission>,
    quota: Quota,
    /// The GPUs that count towards the owner's quota so far.
    charged: u64,
    journal: Journal,
    now: Timestamp,
}

impl Expansion {
    /// Returns the number of the last event, unless nobody takes the statements any more.
    fn run(mut self, backend: DbBackend, to: &mpsc::Sender<Statement>) -> Result<i64> {
        let account = &self.sweep.needs.account;
        for jobs in self.sweep.jobs.chunks(ROWS_PER_INSERT) {
            let (mut tasks, mut labels, mut waits) = (Vec::new(), Vec::new(), Vec::new());
            for job in jobs {
                let outline = job.unpack()?;
                let approval = self.quota.approval(&account.1, self.charged, outline.charge());
                let (record, row) = create::begin(outline, account, Some(approval), &mut self.journal, self.now);
                self.charged += record.charge().unwrap_or(0);
                labels.extend(rows::labels(&record));
                waits.extend(rows::waits(&record));
                tasks.push(row);
            }
            let events = std::mem::take(&mut self.journal.events);
            let all = statements(backend, tasks).chain(statements(backend, events));
            for statement in all.chain(statements(backend, labels)).chain(statements(backend, waits)) {
                to.blocking_send(statement).map_err(Error::internal)?;
            }
        }
        Ok(self.journal.last)
    }
}

impl Batch {
    pub(super) fn submit_sweep(&mut self, sweep: &Arc<SweepSubmission>) -> Result<()> {
        // The caller finds an earlier one by its request id, and compares.
        if !self.repeats_sweep {
            self.check_new(&sweep.needs)?;
            self.record(sweep.deed(), sweep.needs.account.0);
            self.awaited.extend(&sweep.needs.awaited);
            self.sweep = Some(sweep.clone());
        }
        Ok(())
    }

    pub(super) async fn save_sweep(&mut self, transaction: &Transaction) -> Result<()> {
        let Some(sweep) = self.sweep.clone() else { return Ok(()) };
        let (account, first) = (&sweep.needs.account, self.journal.last + 1);
        let expansion = Expansion {
            sweep: sweep.clone(),
            quota: self.vc_of(&sweep.needs)?.quota.clone(),
            charged: self.tallies.get(account).map_or(0, |tally| tally.charged_gpus),
            journal: Journal { last: self.journal.last, events: Vec::new() },
            now: self.now,
        };
        let ((to, mut statements), backend) = (mpsc::channel(4), transaction.get_database_backend());
        let expanded = tokio::task::spawn_blocking(move || expansion.run(backend, &to));
        while let Some(statement) = statements.recv().await {
            transaction.execute_raw(statement).await?;
        }
        self.journal.last = expanded.await.map_err(Error::internal)??;
        insert(transaction, vec![sweep.row(first..=self.journal.last, self.now)]).await
    }
}
