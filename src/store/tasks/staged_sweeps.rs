//! Creates the tasks of a large sweep in many small commits, so that other writes do not wait for the whole sweep.
//!
//! Inserting 100,000 tasks takes seconds, and all writes share one lock. But a sweep must exist whole or not at all. So
//! the first commit *stages* the sweep: it checks the owner's limits, and stores the sweep's row and all its jobs as a
//! few megabytes of compressed pages. From then on the sweep is certain to become whole. Each later commit creates the
//! tasks of one page, and deletes that page. If the server crashes in between, the leader creates the rest.
//!
//! No call shows a part of a sweep as if it were the whole. Lists leave the sweep and its jobs out until it is whole,
//! and a call that names the sweep first waits for it. Staged jobs count towards their owner's limit on active tasks.
//! The jobs' events are numbered as the tasks are created, so the first jobs may start before the last are created.
//!
//! Staged jobs may name other tasks as their `parent` or in their `after`. The task writer creates such jobs before it
//! kills or deletes a task that they name, so the result is the same as if the whole sweep had been created at once.

use std::{pin::pin, sync::Arc};

use futures::{StreamExt, TryStreamExt, stream};
use sea_orm::{ColumnTrait, EntityTrait, QueryFilter, QueryOrder, QuerySelect, QueryTrait};
use uuid::Uuid;

use crate::{
    domain::{
        Error, Result,
        tenancy::access::{Permit, VisibleTasks},
    },
    notify::Subscription,
    store::{
        Store, SystemStore,
        db::{
            entities::{staged_page, staged_page::Column},
            row_source::RowSource,
        },
        notifications::change_signal::ChangeSignal,
        writer::{batch::WriteOperation, submission::SweepSubmission, sweep_pages::DecodedStagedPage},
    },
};

/// How many pages are read and decoded ahead, while the writer commits an earlier page.
const PAGES_DECODED_AHEAD: usize = 2;

impl Store {
    /// Stores a sweep, and creates its jobs. Does nothing if its request id has created a sweep already.
    pub async fn submit_sweep(&self, mut submission: SweepSubmission) -> Result<()> {
        submission.pages.close_page()?;
        if !submission.is_staged() {
            return self.inner.writer.write_tasks(WriteOperation::SubmitSweep(Arc::new(submission))).await.map(drop);
        }

        // A staged sweep cannot be undone, so it must not be stored unless its tasks will fit.
        self.inner.writer.pool().check_disk_space_for(submission.estimated_stored_bytes())?;
        let store = self.clone();
        let stage_and_create = async move {
            let id = submission.id;
            let staged = store.inner.writer.write_tasks(WriteOperation::SubmitSweep(Arc::new(submission))).await;
            // The leader is told even after an error, since a commit whose reply was lost may have happened.
            store.inner.notifications.notify_all_servers(ChangeSignal::SweepStaged);
            staged?;
            if let Err(error) = store.create_staged_jobs(Some(id.0)).await {
                tracing::warn!(sweep = %id, %error, "a sweep is stored, and the leader will create its other jobs");
            }
            Ok(())
        };
        // The work has a Tokio task of its own, so that it goes on if the caller is cancelled.
        tokio::spawn(stage_and_create).await.map_err(Error::internal)?
    }

    /// Waits until every stored sweep is whole. Call this before listing tasks if the list must not leave out a sweep
    /// that is still being created.
    pub async fn wait_for_staged_sweeps(&self, _permit: &Permit<VisibleTasks>) -> Result<()> {
        self.create_staged_jobs(None).await
    }

    /// Creates the staged jobs of one sweep, or of all sweeps if `sweep` is `None`.
    pub(super) async fn create_staged_jobs(&self, sweep: Option<Uuid>) -> Result<()> {
        let readers = &self.inner.readers;
        let page_keys = staged_page::Entity::find()
            .select_only()
            .column(Column::FirstSeq)
            .apply_if(sweep, |query, sweep| query.filter(Column::Sweep.eq(sweep)))
            .order_by_asc(Column::FirstSeq);
        if readers.values::<i64>(page_keys.clone().limit(1)).await?.is_empty() {
            return Ok(());
        }

        let _only_creator = self.inner.staged_jobs_lock.lock().await;
        let load_page = |first_seq: i64| {
            let readers = readers.clone();
            let load = async move {
                let row = staged_page::Entity::find_by_id(first_seq).one(&readers).await?;
                Ok::<_, Error>(row.map(DecodedStagedPage::from_row))
            };
            tokio::spawn(load)
        };
        let pages = stream::iter(readers.values::<i64>(page_keys).await?).map(load_page).buffered(PAGES_DECODED_AHEAD);
        let mut pages = pin!(pages.map_err(Error::internal));
        // Only one page at a time waits for the writer, so that other writes get their turn between any two pages.
        while let Some(loaded) = pages.try_next().await? {
            if let Some(page) = loaded? {
                self.inner.writer.write_tasks(WriteOperation::CreateStagedJobs(Arc::new(page))).await?;
            }
        }
        Ok(())
    }
}

impl SystemStore {
    /// Returns a subscription that is notified after any server has staged a sweep.
    pub fn subscribe_to_staged_sweeps(&self) -> Subscription<ChangeSignal> {
        self.store.inner.notifications.global_signals.subscribe(ChangeSignal::SweepStaged)
    }

    /// Creates all jobs that are still staged.
    pub async fn create_all_staged_jobs(&self) -> Result<()> {
        self.store.create_staged_jobs(None).await
    }
}
