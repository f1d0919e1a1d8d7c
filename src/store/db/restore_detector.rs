//! Notices that the database has gone back in time while this process ran, as it does when a backup is restored.
//! `ha/restore.rs` deals with the restore.
//!
//! The database's progress is measured by its high-water mark: the numbers of its newest event and its newest audit
//! record.

use parking_lot::Mutex;
use sea_orm::{EntityTrait, QuerySelect};
use tokio_util::sync::CancellationToken;

use super::{entities::installation, row_source::RowSource};
use crate::domain::{Error, Result, base::high_water_mark::HighWaterMark};

impl installation::Model {
    pub fn high_water_mark(&self) -> HighWaterMark {
        HighWaterMark { last_event: self.last_event, last_record: self.last_record }
    }
}

/// Remembers how far this process has seen the database advance, so that it can tell when the database goes back.
#[derive(Default)]
pub struct RestoreDetector {
    seen: Mutex<DatabaseProgress>,
    /// Cancelled, permanently, once a restore has been detected.
    detected: CancellationToken,
}

/// The furthest state of the database that this process has seen.
#[derive(Clone, Copy, Default)]
struct DatabaseProgress {
    mark: HighWaterMark,
    /// The `restore_time` column, once it has been read. It changes when another server has dealt with a restore.
    restore_time: Option<Option<i64>>,
}

impl RestoreDetector {
    /// Reads the `installation` row, and fails if the database has gone back in time. With `take_lock` it also locks
    /// the row, and that lock is the store's write lock.
    pub async fn read_installation_row(
        &self,
        connection: &impl RowSource,
        take_lock: bool,
    ) -> Result<installation::Model> {
        // The progress is copied before the row is read. Otherwise a concurrent commit could raise the mark after the
        // read, and the row would seem to be behind.
        let before = *self.seen.lock();
        let query = installation::Entity::find();
        let query = if take_lock { query.lock_exclusive() } else { query };
        let row = connection
            .models(query)
            .await?
            .pop()
            .ok_or_else(|| Error::internal("the installation's row is missing"))?;

        let another_server_handled_a_restore = before.restore_time.is_some_and(|seen| seen != row.restore_time)
            && self.seen.lock().restore_time != Some(row.restore_time);
        if before.mark.is_ahead_of(row.high_water_mark()) || another_server_handled_a_restore {
            self.detected.cancel();
        }
        if self.detected.is_cancelled() {
            return Err(Error::Restored);
        }

        self.raise_expected_mark(row.high_water_mark());
        self.seen.lock().restore_time.get_or_insert(row.restore_time);
        Ok(row)
    }

    /// Notes that the database has reached `mark`, so that a later read which is behind that mark counts as a restore.
    pub fn raise_expected_mark(&self, mark: HighWaterMark) {
        let mut seen = self.seen.lock();
        seen.mark = seen.mark.max(mark);
    }

    /// Notes the `restore_time` of a restore that this process knows about, so that the changed column is not mistaken
    /// for a new restore.
    pub fn expect_restore_time(&self, restore_time: Option<i64>) {
        self.seen.lock().restore_time = Some(restore_time);
    }

    /// Waits until a restore is detected, and returns the highest mark that the database had reached.
    pub async fn wait_for_restore(&self) -> HighWaterMark {
        self.detected.cancelled().await;
        self.seen.lock().mark
    }
}
