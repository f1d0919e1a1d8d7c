//! Caches the directory in memory for every permission check to read, and takes the store's write lock.
//!
//! The directory holds the users, groups, tokens, access-control entries, virtual clusters and the like. Its edits are
//! numbered, and an edit's number is called a revision.
//!
//! Each row of the directory carries the revision of the edit that last changed it, so the cache catches up by reading
//! the rows above its own revision. The newest revision is in the `installation` row, whose lock is the write lock. So
//! whoever takes the write lock also gets the newest directory.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use sea_orm::{ColumnTrait, EntityTrait, QueryFilter};
use tokio::sync::{Mutex, watch};

use super::db::{
    entities::{directory_entry, installation},
    restore_detector::RestoreDetector,
    row_source::RowSource,
};
use crate::domain::{
    Result,
    tenancy::directory::{Directory, DirectoryRow},
};

/// This server's copy of the directory.
#[derive(Default)]
pub struct DirectoryCache {
    current: watch::Sender<Arc<Directory>>,
    /// When the last refresh began (or ended, if it failed), and its outcome. The lock makes concurrent callers share a
    /// refresh.
    last_refresh: Mutex<Option<(Instant, Result<()>)>>,
    /// Lets only one edit of the directory at a time wait for the write lock, so that the task writer gets at least
    /// every second turn at that lock. The other edits queue here, where they can still be cancelled.
    pub edit_lock: Arc<Mutex<()>>,
    /// Checks each read of the `installation` row for signs that the database was restored from a backup.
    pub restore_detector: RestoreDetector,
}

impl DirectoryCache {
    /// Returns the cached directory, however old it is, without asking the database.
    pub fn cached(&self) -> Arc<Directory> {
        self.current.borrow().clone()
    }

    pub fn subscribe(&self) -> watch::Receiver<Arc<Directory>> {
        self.current.subscribe()
    }

    /// Puts `directory` into the cache, unless the cache already has the same revision or a later one. Returns
    /// `directory` either way.
    pub fn publish_if_newer(&self, directory: Directory) -> Arc<Directory> {
        let directory = Arc::new(directory);
        self.current.send_if_modified(|current| {
            let is_newer = directory.revision() > current.revision();
            if is_newer {
                *current = directory.clone();
            }
            is_newer
        });
        directory
    }

    /// Brings the cache up to date. The last query reads every row that has changed, so the result is a consistent
    /// snapshot of the directory.
    async fn load_changed_rows(&self, connection: &impl RowSource) -> Result<Arc<Directory>> {
        let mut directory = Directory::clone(&self.cached());
        let mut rows = Vec::new();
        if directory.revision() == 0 {
            // The first load skips deleted entries, which are the rows with no body. The second query then reads only
            // the changes, including deletions, that are newer than every row found here.
            let entries = directory_entry::Entity::find().filter(directory_entry::Column::Body.is_not_null());
            rows = connection.models(entries).await?;
        }
        let loaded_revision = rows.iter().map(|row| row.revision).fold(directory.revision(), i64::max);
        let changes = directory_entry::Entity::find().filter(directory_entry::Column::Revision.gt(loaded_revision));
        rows.extend(connection.models(changes).await?);

        for directory_entry::Model { kind, key, revision, body } in rows {
            let row = DirectoryRow { kind, key, body };
            if let Err(error) = directory.apply_row(revision, &row) {
                tracing::error!(kind = row.kind, key = ?row.key, error, "ignoring a damaged entry of the directory");
            }
        }
        Ok(self.publish_if_newer(directory))
    }

    /// Returns the directory. The cache is refreshed first, unless the last refresh began less than `max_age` before
    /// this call. If the last refresh failed, its error is returned until `max_age` after the failure.
    pub async fn refresh_if_older_than(
        &self,
        connection: &impl RowSource,
        max_age: Duration,
    ) -> Result<Arc<Directory>> {
        let called_at = Instant::now();
        let mut last_refresh = self.last_refresh.lock().await;
        if last_refresh.as_ref().is_none_or(|(since, _)| *since + max_age <= called_at) {
            let began = Instant::now();
            tracing::debug!("looking for changes to the directory");
            let outcome = self.read_installation_and_directory(connection, false).await.map(drop);
            *last_refresh = Some((if outcome.is_ok() { began } else { Instant::now() }, outcome));
        }

        match &*last_refresh {
            Some((_, Err(error))) => Err(error.clone()),
            _ => Ok(self.cached()),
        }
    }

    /// Takes the store's write lock, which is the lock on the `installation` row. Returns that row and the directory.
    /// No other transaction can change either of them until `transaction` ends.
    pub async fn take_write_lock(&self, transaction: &impl RowSource) -> Result<(installation::Model, Arc<Directory>)> {
        self.read_installation_and_directory(transaction, true).await
    }

    /// Reads the `installation` row, and brings the cache up to that row's revision. With `take_lock`, it also takes
    /// the write lock.
    async fn read_installation_and_directory(
        &self,
        connection: &impl RowSource,
        take_lock: bool,
    ) -> Result<(installation::Model, Arc<Directory>)> {
        let installation_row = self.restore_detector.read_installation_row(connection, take_lock).await?;
        let cached = self.cached();
        let directory = if cached.revision() == installation_row.revision {
            cached
        } else {
            self.load_changed_rows(connection).await?
        };
        Ok((installation_row, directory))
    }
}
