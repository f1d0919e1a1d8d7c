//! A sweep's jobs. It has a batch to itself, so that they need not be kept for later writes: another thread turns them
//! into statements, a few at a time, while the database runs those before.

use std::sync::Arc;

use jiff::Timestamp;
use sea_orm::{ConnectionTrait, DbBackend, Statement};
use tokio::sync::mpsc;

use super::{EventBuffer, WriteBatch, create};
use crate::{
    domain::{Error, Result, tenancy::quota::VcQuota},
    store::{
        SweepSubmission,
        db::{
            bulk_insert::{ROWS_PER_INSERT, insert_rows, insert_statements},
            pool::Transaction,
        },
        tasks::rows,
    },
};

struct SweepStatementBuilder {
    sweep: Arc<SweepSubmission>,
    quota: VcQuota,
    /// The GPUs that count towards the owner's quota so far.
    charged_gpus: u64,
    event_buffer: EventBuffer,
    now: Timestamp,
}

impl SweepStatementBuilder {
    /// Returns the number of the last event, unless nobody takes the statements any more.
    fn send_statements(mut self, backend: DbBackend, to: &mpsc::Sender<Statement>) -> Result<i64> {
        let account = &self.sweep.prerequisites.account;
        for jobs in self.sweep.jobs.chunks(ROWS_PER_INSERT) {
            let (mut tasks, mut labels, mut waits) = (Vec::new(), Vec::new(), Vec::new());
            for job in jobs {
                let outline = job.decode()?;
                let approval = self.quota.decide_approval(&account.1, self.charged_gpus, outline.quota_gpus());
                let (record, row) =
                    create::initialize_task(outline, account, Some(approval), &mut self.event_buffer, self.now);
                self.charged_gpus += record.charged_gpus().unwrap_or(0);
                labels.extend(rows::label_rows(&record));
                waits.extend(rows::dependency_rows(&record));
                tasks.push(row);
            }
            let events = std::mem::take(&mut self.event_buffer.events);
            let all = insert_statements(backend, tasks).chain(insert_statements(backend, events));
            for statement in all.chain(insert_statements(backend, labels)).chain(insert_statements(backend, waits)) {
                to.blocking_send(statement).map_err(Error::internal)?;
            }
        }
        Ok(self.event_buffer.last_seq)
    }
}

impl WriteBatch {
    pub(super) fn apply_sweep_submission(&mut self, sweep: &Arc<SweepSubmission>) -> Result<()> {
        // The caller finds an earlier one by its request id, and compares.
        if !self.is_repeated_sweep {
            self.check_prerequisites(&sweep.prerequisites)?;
            self.record_audit_entry(sweep.audit_entry(), sweep.prerequisites.account.0);
            self.awaited_ids.extend(&sweep.prerequisites.awaited_ids);
            self.new_sweep = Some(sweep.clone());
        }
        Ok(())
    }

    pub(super) async fn save_sweep(&mut self, transaction: &Transaction) -> Result<()> {
        let Some(sweep) = self.new_sweep.clone() else { return Ok(()) };
        let (account, first) = (&sweep.prerequisites.account, self.event_buffer.last_seq + 1);
        let expansion = SweepStatementBuilder {
            sweep: sweep.clone(),
            quota: self.submission_vc(&sweep.prerequisites)?.quota.clone(),
            charged_gpus: self.user_quota_usage.get(account).map_or(0, |tally| tally.charged_gpus),
            event_buffer: EventBuffer { last_seq: self.event_buffer.last_seq, events: Vec::new() },
            now: self.now,
        };
        let ((to, mut statements), backend) = (mpsc::channel(4), transaction.get_database_backend());
        let expanded = tokio::task::spawn_blocking(move || expansion.send_statements(backend, &to));
        while let Some(statement) = statements.recv().await {
            transaction.execute_raw(statement).await?;
        }
        self.event_buffer.last_seq = expanded.await.map_err(Error::internal)??;
        insert_rows(transaction, vec![sweep.to_row(first..=self.event_buffer.last_seq, self.now)]).await
    }
}
