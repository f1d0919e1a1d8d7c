//! Packs the jobs of a sweep into compressed pages, and unpacks a stored page into rows. The task writer creates the
//! tasks of one page at a time.
//!
//! A sweep's jobs differ in little but their ids and parameters, so a job takes only a few dozen bytes of a page.

use std::{collections::BTreeSet, mem::take};

use jiff::Timestamp;
use parking_lot::Mutex;

use super::prepared_task::PreparedTask;
use crate::{
    domain::{
        Error, Result,
        base::id::{TaskId, VcId},
        lifecycle::Approval,
    },
    scheduler::UserInVc,
    store::{db::entities::staged_page, rows::new_task::NewTaskRows},
};

/// A page is full once it has this many jobs, or this many bytes before compression. Other writes wait while the tasks
/// of one page are created.
const MAX_JOBS_PER_PAGE: usize = 256;
const MAX_BYTES_PER_PAGE: usize = 512 << 10;

/// Some consecutive jobs of a sweep.
pub struct SweepPage {
    pub job_count: usize,
    /// The jobs as `PreparedTask::encode_into` writes them, compressed with zstd.
    pub body: Vec<u8>,
    /// The tasks and sweeps that the jobs name as their `parent` or in their `after`.
    pub referenced_ids: BTreeSet<TaskId>,
}

/// Decodes the `body` of a page.
pub fn decode_page(body: &[u8]) -> Result<Vec<PreparedTask>> {
    PreparedTask::decode_all(&zstd::decode_all(body).map_err(Error::internal)?)
}

/// The pages of one sweep.
#[derive(Default)]
pub struct SweepPages {
    pub closed_pages: Vec<SweepPage>,
    /// The jobs that are in no page yet, their number, and the tasks and sweeps that they refer to.
    open_page: Vec<u8>,
    open_job_count: usize,
    open_referenced_ids: BTreeSet<TaskId>,
    pub job_count: usize,
    /// The size of all jobs before compression.
    pub uncompressed_bytes: usize,
}

impl SweepPages {
    pub fn add_job(&mut self, job: PreparedTask) -> Result<()> {
        self.open_referenced_ids.extend(job.referenced_ids());
        job.encode_into(&mut self.open_page)?;
        self.open_job_count += 1;
        self.job_count += 1;
        let is_full = self.open_job_count >= MAX_JOBS_PER_PAGE || self.open_page.len() >= MAX_BYTES_PER_PAGE;
        if is_full { self.close_page() } else { Ok(()) }
    }

    /// Adds the jobs of `later_pages` after all the jobs that have been added so far.
    pub fn append(&mut self, mut later_pages: Self) -> Result<()> {
        self.close_page()?;
        later_pages.close_page()?;
        self.closed_pages.extend(later_pages.closed_pages);
        self.job_count += later_pages.job_count;
        self.uncompressed_bytes += later_pages.uncompressed_bytes;
        Ok(())
    }

    /// Makes a page of the jobs that are in none yet. Call this after the last job.
    pub fn close_page(&mut self) -> Result<()> {
        if self.open_job_count > 0 {
            let mut body = zstd::bulk::compress(&self.open_page, 1).map_err(Error::internal)?;
            body.shrink_to_fit();
            self.closed_pages.push(SweepPage {
                job_count: take(&mut self.open_job_count),
                body,
                referenced_ids: take(&mut self.open_referenced_ids),
            });
            self.uncompressed_bytes += self.open_page.len();
            self.open_page.clear();
        }
        Ok(())
    }
}

/// A stored page that has been decoded, so that the writer can create its tasks.
pub struct DecodedStagedPage {
    /// The `seq` of the page's first job, which is also the key of the page's row.
    pub first_seq: i64,
    pub sweep: TaskId,
    pub account: UserInVc,
    pub create_time: Timestamp,
    /// The GPUs that all of the jobs together will count towards their owner's quota.
    pub quota_gpus: u64,
    /// The jobs' rows for the usual case, in which no job needs approval. They are built beforehand to save the
    /// writer's time, and the writer takes them out.
    pub rows_if_approved: Mutex<Option<Vec<NewTaskRows>>>,
    /// The page's `body`, from which the writer builds the rows itself if it cannot use `rows_if_approved`.
    pub body: Vec<u8>,
    /// How many jobs are lost because the page is damaged. They count as failed and deleted.
    pub lost_job_count: usize,
}

impl DecodedStagedPage {
    pub fn from_row(row: staged_page::Model) -> Self {
        let jobs = decode_page(&row.body).unwrap_or_else(|error| {
            tracing::error!(sweep = %row.sweep, %error, "a stored page of jobs is damaged, so they count as failed");
            Vec::new()
        });
        let vc = VcId(row.vc);
        let create_time = Timestamp::from_nanosecond(row.create_nanos.into()).unwrap_or_default();
        let approved_rows = |(seq, job): (i64, PreparedTask)| {
            let (_, rows) = job.into_rows(vc, Some(Approval::Given), seq, create_time);
            rows
        };
        Self {
            first_seq: row.first_seq,
            sweep: TaskId(row.sweep),
            account: (vc, row.owner),
            create_time,
            quota_gpus: jobs.iter().map(PreparedTask::quota_gpus).fold(0, u64::saturating_add),
            lost_job_count: (row.job_count.unsigned_abs() as usize).saturating_sub(jobs.len()),
            rows_if_approved: Mutex::new(Some((row.first_seq..).zip(jobs).map(approved_rows).collect())),
            body: row.body,
        }
    }
}
