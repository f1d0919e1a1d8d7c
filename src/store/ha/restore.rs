//! Notices that the database has gone back in time, as it does when a backup is restored, and takes the first steps
//! after such a restore.
//!
//! A high-water mark is the numbers of the newest event and the newest audit record. A starting server compares the
//! database with the mark that the launcher keeps outside the database. A running server compares the database with the
//! highest mark that the server has read. If the database is behind, the running server refuses every call and
//! restarts, because its caches hold changes that the restore undid. `control::restore` deals with the tasks.

use sea_orm::{EntityTrait, QuerySelect, Set};

use crate::{
    clock,
    domain::{Result, base::high_water_mark::HighWaterMark, tenancy::audit::AuditEntry},
    store::{
        Store, SystemStore,
        db::{
            bulk_insert::insert_rows,
            entities::{browser_session, installation},
        },
        notifications::change_signal::ChangeSignal,
        rows::audit,
    },
};

/// How many numbers of events and audit records are skipped after a restore. The mark that is saved outside the
/// database can be out of date, and a number that a client holds as a cursor must never be used again.
const NUMBERING_GAP: i64 = 1 << 20;

/// What the `installation` row says about restores.
pub struct RestoreStatus {
    /// The numbers of the database's newest event and newest audit record.
    pub mark: HighWaterMark,
    /// Whether the database has ever been restored.
    pub was_restored: bool,
    /// The number of the restored backup's last event. It is set until the leader has dealt with each of the backup's
    /// unfinished tasks, by adopting the task (letting it run on) or pausing it.
    pub last_backup_event: Option<i64>,
}

impl Store {
    /// Waits until this server detects a restore, and returns the highest mark that the database had reached before.
    pub async fn wait_for_restore(&self) -> HighWaterMark {
        self.inner.directory_cache.restore_detector.wait_for_restore().await
    }
}

impl SystemStore {
    /// Takes the first steps after a restore, and returns whether there was a restore. The database counts as restored
    /// if it is marked as a backup or is behind `mark`.
    ///
    /// This method suspends every token but the admin's, ends all browser sessions, and leaves the tasks for the leader
    /// to adopt or pause.
    pub async fn handle_restore(&self, mark: HighWaterMark, admin_token_id: Option<String>) -> Result<bool> {
        let store = &self.store;
        let is_restored = |row: &installation::Model| row.is_backup || mark.is_ahead_of(row.high_water_mark());
        let detector = &store.inner.directory_cache.restore_detector;
        if !is_restored(&installation::Entity::find().require_one(&store.inner.readers).await?) {
            return Ok(false);
        }
        // This edit writes no audit record, so the database's mark does not move. If the server crashes after the edit,
        // its next start still detects the restore.
        self.edit_directory(None, move |edit| edit.suspend_tokens(admin_token_id.as_deref())).await?;

        let transaction = store.inner.writer.pool().begin_write().await?;
        let mut row = installation::Entity::find().lock_exclusive().require_one(&transaction).await?;
        if !is_restored(&row) {
            // Another server has handled the restore meanwhile.
            detector.expect_restore_time(row.restore_time);
            return Ok(true);
        }

        let now = clock::now();
        let highest = mark.max(row.high_water_mark());
        row.last_record = highest.last_record + NUMBERING_GAP;
        let audit_entry = AuditEntry::for_operator("Restore", "the database".into());
        insert_rows(&transaction, vec![audit::next_audit_row(&mut row, &audit_entry, None, now)]).await?;
        browser_session::Entity::delete_many().exec(&transaction).await?;

        let restored = installation::ActiveModel {
            is_backup: Set(false),
            restore_time: Set(Some(now.as_millisecond())),
            last_backup_event: Set(Some(row.last_event)),
            last_event: Set(highest.last_event + NUMBERING_GAP),
            last_record: Set(row.last_record),
            ..Default::default()
        };
        installation::Entity::update_many().set(restored).exec(&transaction).await?;
        detector.expect_restore_time(Some(now.as_millisecond()));
        transaction.commit().await?;
        store.inner.notifications.notify_other_servers(ChangeSignal::DirectoryChanged);
        Ok(true)
    }

    /// Reads the restore status. Fails if the database has gone back in time while this server ran.
    pub async fn restore_status(&self) -> Result<RestoreStatus> {
        let detector = &self.store.inner.directory_cache.restore_detector;
        let row = detector.read_installation_row(&self.store.inner.readers, false).await?;
        let was_restored = row.restore_time.is_some();
        Ok(RestoreStatus { mark: row.high_water_mark(), was_restored, last_backup_event: row.last_backup_event })
    }

    /// Fails, and makes the server restart, if the database is behind `mark`.
    pub async fn check_high_water_mark(&self, mark: HighWaterMark) -> Result<()> {
        self.store.inner.directory_cache.restore_detector.raise_expected_mark(mark);
        self.restore_status().await.map(drop)
    }

    /// Records that every task from the backup has been adopted or paused.
    pub async fn finish_restore(&self) -> Result<()> {
        let transaction = self.begin_task_transaction().await?;
        let finished = installation::ActiveModel { last_backup_event: Set(None), ..Default::default() };
        installation::Entity::update_many().set(finished).exec(&transaction).await?;
        Ok(transaction.commit().await?)
    }
}
