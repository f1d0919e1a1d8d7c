//! Creates the jobs of a sweep (a set of jobs submitted together) without holding all of their rows in memory.
//!
//! A sweep's submission is the only write in its batch, so no later write needs the sweep's jobs in memory. Another
//! thread turns the jobs into statements, a few at a time, while the database runs the earlier statements.

use std::sync::Arc;

use jiff::Timestamp;
use sea_orm::{ConnectionTrait, DbBackend, Statement};
use tokio::sync::mpsc;

use super::{EventBuffer, WriteBatch, create};
use crate::{
    domain::{Error, Result, tenancy::quota::VcQuota},
    store::{
        db::{
            bulk_insert::{ROWS_PER_INSERT, insert_rows, insert_statements},
            pool::Transaction,
        },
        rows::tasks,
        writer::submission::SweepSubmission,
    },
};

/// Turns a sweep's jobs into insert statements, on a blocking thread.
struct SweepStatementBuilder {
    sweep: Arc<SweepSubmission>,
    quota: VcQuota,
    /// The GPUs that count towards the owner's quota so far.
    charged_gpus: u64,
    event_buffer: EventBuffer,
    now: Timestamp,
}

impl SweepStatementBuilder {
    /// Sends the statements for all jobs, and returns the number of the last event. Fails if the receiver has gone.
    fn send_statements(mut self, backend: DbBackend, sender: &mpsc::Sender<Statement>) -> Result<i64> {
        let account = &self.sweep.prerequisites.account;
        for jobs in self.sweep.jobs.chunks(ROWS_PER_INSERT) {
            let mut task_rows = Vec::new();
            let mut label_rows = Vec::new();
            let mut dependency_rows = Vec::new();
            for job in jobs {
                let prepared = job.decode()?;
                let approval = self.quota.decide_approval(&account.1, self.charged_gpus, prepared.quota_gpus());
                let (record, row) =
                    create::initialize_task(prepared, account, Some(approval), &mut self.event_buffer, self.now);
                self.charged_gpus += record.charged_gpus().unwrap_or(0);
                label_rows.extend(tasks::label_rows(&record));
                dependency_rows.extend(tasks::dependency_rows(&record));
                task_rows.push(row);
            }

            let events = std::mem::take(&mut self.event_buffer.events);
            let statements = insert_statements(backend, task_rows)
                .chain(insert_statements(backend, events))
                .chain(insert_statements(backend, label_rows))
                .chain(insert_statements(backend, dependency_rows));
            for statement in statements {
                sender.blocking_send(statement).map_err(Error::internal)?;
            }
        }
        Ok(self.event_buffer.last_seq)
    }
}

impl WriteBatch {
    /// Checks a sweep and accepts it into the batch. Its jobs are created later, by `save_sweep`.
    pub(super) fn apply_sweep_submission(&mut self, sweep: &Arc<SweepSubmission>) -> Result<()> {
        // A repeated request does nothing here. The caller finds the earlier sweep by its request id, and compares the
        // specs.
        if !self.is_repeated_sweep {
            self.check_prerequisites(&sweep.prerequisites)?;
            self.record_audit_entry(sweep.audit_entry(), sweep.prerequisites.account.0);
            self.awaited_ids.extend(&sweep.prerequisites.awaited_ids);
            self.new_sweep = Some(sweep.clone());
        }
        Ok(())
    }

    /// Inserts the batch's new sweep, if it has one, with all of the sweep's jobs and their events.
    pub(super) async fn save_sweep(&mut self, transaction: &Transaction) -> Result<()> {
        let Some(sweep) = self.new_sweep.clone() else { return Ok(()) };
        let account = &sweep.prerequisites.account;
        let first_seq = self.event_buffer.last_seq + 1;
        let builder = SweepStatementBuilder {
            sweep: sweep.clone(),
            quota: self.submission_vc(&sweep.prerequisites)?.quota.clone(),
            charged_gpus: self.user_quota_usage.get(account).map_or(0, |usage| usage.charged_gpus),
            event_buffer: EventBuffer { last_seq: self.event_buffer.last_seq, events: Vec::new() },
            now: self.now,
        };

        let (sender, mut statements) = mpsc::channel(4);
        let backend = transaction.get_database_backend();
        let builder_task = tokio::task::spawn_blocking(move || builder.send_statements(backend, &sender));
        while let Some(statement) = statements.recv().await {
            transaction.execute_raw(statement).await?;
        }
        self.event_buffer.last_seq = builder_task.await.map_err(Error::internal)??;

        insert_rows(transaction, vec![sweep.to_row(first_seq..=self.event_buffer.last_seq, self.now)]).await
    }
}
