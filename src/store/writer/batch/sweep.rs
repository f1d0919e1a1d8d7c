//! Stores a new sweep (a set of jobs submitted together), and creates its jobs.
//!
//! A small sweep's jobs are created in the commit that stores the sweep. A large sweep's jobs are only staged in that
//! commit, and each later commit creates one page of them. `tasks/staged_sweeps.rs` explains staging.
//!
//! Both writes have a batch to themselves, so no later write of the batch needs the new jobs in memory.

use std::sync::Arc;

use jiff::Timestamp;
use sea_orm::EntityTrait;

use super::WriteBatch;
use crate::{
    domain::{Result, lifecycle::Approval},
    scheduler::UserInVc,
    store::{
        db::{entities::staged_page, writer_connection::WriterTransaction},
        rows::tasks::unix_nanos,
        writer::{
            prepared_task::PreparedTask,
            submission::SweepSubmission,
            sweep_pages::{DecodedStagedPage, decode_page},
        },
    },
};

/// What a batch has to save for a sweep.
pub enum SweepWrite {
    NewSweep(Arc<SweepSubmission>),
    StagedPage(Arc<DecodedStagedPage>),
}

impl WriteBatch {
    /// Checks a sweep and accepts it into the batch. Its jobs are created or staged later, by `save_sweep`.
    pub(super) fn apply_sweep_submission(&mut self, sweep: &Arc<SweepSubmission>) -> Result<()> {
        // A repeated request does nothing here. The caller finds the earlier sweep by its request id, and compares the
        // specs.
        if !self.is_repeated_sweep_write {
            self.check_prerequisites(&sweep.prerequisites)?;
            self.record_audit_entry(sweep.audit_entry(), sweep.prerequisites.account.0);
            self.sweep_write = Some(SweepWrite::NewSweep(sweep.clone()));
        }
        Ok(())
    }

    /// Creates the jobs of a staged page, unless another server has just done so.
    pub(super) fn apply_staged_page(&mut self, page: &Arc<DecodedStagedPage>) {
        if self.is_repeated_sweep_write {
            return;
        }
        let needs_no_approval = matches!(self.approval_for_gpus(&page.account, page.quota_gpus), Approval::Given);
        let prepared_rows = page.rows_if_approved.lock().take().filter(|_| needs_no_approval);
        if let Some(rows_of_all_jobs) = prepared_rows {
            rows_of_all_jobs.into_iter().for_each(|rows| self.add_new_task_rows(rows, &page.account));
        } else {
            // The jobs of a damaged page are in `lost_job_count`.
            for (seq, job) in (page.first_seq..).zip(decode_page(&page.body).unwrap_or_default()) {
                self.create_sweep_job(job, &page.account, seq, page.create_time);
            }
        }
        self.sweep_write = Some(SweepWrite::StagedPage(page.clone()));
    }

    fn create_sweep_job(&mut self, job: PreparedTask, account: &UserInVc, seq: i64, create_time: Timestamp) {
        let approval = self.approval_for_gpus(account, job.quota_gpus());
        let (_, rows) = job.into_rows(account.0, Some(approval), seq, create_time);
        self.add_new_task_rows(rows, account);
    }

    /// Inserts the batch's new sweep with its jobs or its staged pages, or deletes the staged page whose jobs the batch
    /// has created.
    pub(super) async fn save_sweep(&mut self, transaction: &WriterTransaction<'_>) -> Result<()> {
        let sweep = match &self.sweep_write {
            None => return Ok(()),
            Some(SweepWrite::StagedPage(page)) => {
                return transaction.execute(staged_page::Entity::delete_by_id(page.first_seq)).await.map(drop);
            }
            Some(SweepWrite::NewSweep(sweep)) => sweep.clone(),
        };

        let first_seq = self.event_buffer.last_seq + 1;
        if sweep.is_staged() {
            self.stage_jobs(transaction, &sweep).await?;
        } else {
            for page in &sweep.pages.closed_pages {
                for job in decode_page(&page.body)? {
                    self.create_sweep_job(job, &sweep.prerequisites.account, self.event_buffer.last_seq + 1, self.now);
                }
                self.insert_new_rows(transaction).await?;
            }
        }
        transaction.insert_rows(vec![sweep.to_row(first_seq..=self.event_buffer.last_seq, self.now)]).await
    }

    /// Inserts the sweep's pages, and sets a number aside for each job's `seq`. No event ever gets one of those
    /// numbers.
    async fn stage_jobs(&mut self, transaction: &WriterTransaction<'_>, sweep: &SweepSubmission) -> Result<()> {
        let (vc, owner) = &sweep.prerequisites.account;
        let mut rows = Vec::new();
        for page in &sweep.pages.closed_pages {
            let referenced_ids = Vec::from_iter(page.referenced_ids.iter().flat_map(|id| id.0.into_bytes()));
            rows.push(staged_page::Model {
                first_seq: self.event_buffer.last_seq + 1,
                sweep: sweep.id.0,
                vc: vc.0,
                owner: owner.clone(),
                job_count: page.job_count as i32,
                create_nanos: unix_nanos(self.now),
                body: page.body.clone(),
                referenced_ids: Some(referenced_ids).filter(|bytes| !bytes.is_empty()),
            });
            self.event_buffer.last_seq += page.job_count as i64;
        }
        transaction.insert_rows(rows).await
    }
}
