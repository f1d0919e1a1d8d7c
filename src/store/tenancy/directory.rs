//! The directory's rows, and the copy in memory that every check reads.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use sea_orm::{ColumnTrait, ConnectionTrait, EntityTrait, IntoActiveModel, QueryFilter, Set, sea_query::OnConflict};
use tokio::sync::{Mutex, watch};

use super::{audit, quota_usage::count_active_tasks};
use crate::{
    domain::{
        Error, Result,
        tenancy::{
            access::Caller,
            audit::AuditEntry,
            directory::{Directory, DirectoryRow},
            edit::{DirectoryEdit, DirectoryEditor},
            external_identity::ExternalIdentity,
        },
    },
    store::{
        Store, SystemStore,
        db::{
            bulk_insert::{ROWS_PER_INSERT, insert_rows},
            entities::{directory_entry, installation},
            pool::Transaction,
        },
        ha::restore::RestoreDetector,
        notifications::ChangeSignal,
    },
};

/// How long the copy is believed. Only an edit by another process, whose signal was missed, takes so long to show.
pub const DIRECTORY_MAX_AGE: Duration = Duration::from_millis(750);

// A stream may look just before the copy has grown old, and again `TRUST` later. Two seconds are promised.
const _: () = assert!(2 * DIRECTORY_MAX_AGE.as_millis() < 2000);

#[derive(Default)]
pub struct DirectoryCache {
    current: watch::Sender<Arc<Directory>>,
    /// The last look at the database: from when it counts, and how it went. Its lock makes callers share a look.
    last_refresh: Mutex<Option<(Instant, Result<()>)>>,
    /// Edits wait here, where they can give up, so that the writer of tasks gets every other turn.
    edit_lock: Arc<Mutex<()>>,
    pub(crate) restore_detector: RestoreDetector,
}

impl DirectoryCache {
    fn cached(&self) -> Arc<Directory> {
        self.current.borrow().clone()
    }

    fn publish_if_newer(&self, directory: Directory) -> Arc<Directory> {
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

    /// The last query reads every row that has changed, so the result is the directory of one moment.
    async fn load_changed_rows(&self, connection: &impl ConnectionTrait) -> Result<Arc<Directory>> {
        let mut directory = Directory::clone(&self.cached());
        let mut rows = Vec::new();
        if directory.revision() == 0 {
            // What was deleted before the last of these need never be read.
            rows = directory_entry::Entity::find()
                .filter(directory_entry::Column::Body.is_not_null())
                .all(connection)
                .await?;
        }
        let known = rows.iter().map(|row| row.revision).fold(directory.revision(), i64::max);
        rows.extend(
            directory_entry::Entity::find().filter(directory_entry::Column::Revision.gt(known)).all(connection).await?,
        );
        for directory_entry::Model { kind, key, revision, body } in rows {
            let row = DirectoryRow { kind, key, body };
            if let Err(error) = directory.apply_row(revision, &row) {
                tracing::error!(kind = row.kind, key = ?row.key, error, "a stored entry is damaged, so it is left out");
            }
        }
        Ok(self.publish_if_newer(directory))
    }

    /// Reads what has changed, unless the last look began less than `trust` before this call.
    pub(crate) async fn refresh_if_older_than(
        &self,
        connection: &impl ConnectionTrait,
        trust: Duration,
    ) -> Result<Arc<Directory>> {
        let (asked, mut looked) = (Instant::now(), self.last_refresh.lock().await);
        if looked.as_ref().is_none_or(|(since, _)| *since + trust <= asked) {
            let began = Instant::now();
            tracing::debug!("looking for changes to the directory");
            let outcome = self.read_installation_and_directory(connection, false).await.map(drop);
            *looked = Some((if outcome.is_ok() { began } else { Instant::now() }, outcome));
        }
        looked.as_ref().map_or(Ok(()), |(_, outcome)| outcome.clone()).map(|()| self.cached())
    }

    /// Takes the write lock. Until the transaction ends, what this returns is the newest.
    pub(crate) async fn take_write_lock(
        &self,
        transaction: &Transaction,
    ) -> Result<(installation::Model, Arc<Directory>)> {
        self.read_installation_and_directory(transaction, true).await
    }

    async fn read_installation_and_directory(
        &self,
        connection: &impl ConnectionTrait,
        locks: bool,
    ) -> Result<(installation::Model, Arc<Directory>)> {
        let head = self.restore_detector.read_installation_row(connection, locks).await?;
        let known = self.cached();
        let directory =
            if known.revision() == head.revision { known } else { self.load_changed_rows(connection).await? };
        Ok((head, directory))
    }
}

impl Store {
    /// At most `TRUST` old. It asks the database once in that time, however many call.
    pub async fn directory(&self) -> Result<Arc<Directory>> {
        self.directory_with_max_age(DIRECTORY_MAX_AGE).await
    }

    /// With all that was committed before this call. Those who wait share a look, so there is only one at a time.
    pub async fn newest_directory(&self) -> Result<Arc<Directory>> {
        self.directory_with_max_age(Duration::ZERO).await
    }

    async fn directory_with_max_age(&self, trust: Duration) -> Result<Arc<Directory>> {
        if self.0.membership.borrow().is_database_unreachable {
            return Err(Error::DatabaseUnavailable("PostgreSQL does not answer".into()));
        }
        self.0.directory_cache.refresh_if_older_than(&self.0.readers, trust).await
    }

    /// Changes with each edit of this process, and with each of another that `directory` or a write has noticed.
    pub fn watch_directory(&self) -> watch::Receiver<Arc<Directory>> {
        self.0.directory_cache.current.subscribe()
    }

    /// Commits what `rule` does together with the record of `deed`.
    pub async fn edit_directory<T: Send + 'static>(
        &self,
        caller: &Caller,
        deed: AuditEntry,
        rule: impl FnOnce(&mut DirectoryEditor) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let caller = caller.clone();
        self.run_directory_edit(Some(deed), move |edit| DirectoryEditor::run(&caller, edit, rule)).await
    }

    /// The directory, once it knows what `claimed` says.
    pub async fn enrol_external_user(&self, claimed: &ExternalIdentity) -> Result<Arc<Directory>> {
        let known = self.directory().await?;
        if claimed.updated_user(&known, Timestamp::now()).is_some() {
            let deed = claimed.has_changes_for(&known).then(|| AuditEntry::for_enrolment(claimed));
            let claimed = claimed.clone();
            self.run_directory_edit(deed, move |edit| edit.enrol_external_user(&claimed)).await?;
        }
        Ok(self.0.directory_cache.cached())
    }

    async fn run_directory_edit<T: Send + 'static>(
        &self,
        deed: Option<AuditEntry>,
        rule: impl FnOnce(&mut DirectoryEdit) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (store, turn) = (self.clone(), self.0.directory_cache.edit_lock.clone().lock_owned().await);
        // Apart from the caller, who may give up between the commit and the copy's update.
        tokio::spawn(async move {
            let _turn = turn;
            store.commit_directory_edit(deed, rule).await
        })
        .await
        .map_err(Error::internal)?
    }

    async fn commit_directory_edit<T>(
        &self,
        deed: Option<AuditEntry>,
        rule: impl FnOnce(&mut DirectoryEdit) -> Result<T>,
    ) -> Result<T> {
        let transaction = self.0.writer.pool().begin_write().await?;
        let (mut head, directory) = self.0.directory_cache.take_write_lock(&transaction).await?;
        let now = Timestamp::now();
        let mut edit = DirectoryEdit::new(directory, now);
        let outcome = rule(&mut edit)?;
        if let Some(vc) = edit.deleted_vc()
            && let active @ 1.. = count_active_tasks(&transaction, vc).await?
        {
            return Err(Error::refused(format!("it still has tasks that have not ended ({active}); kill them first")));
        }
        let target = edit.audit_target().map(str::to_owned);
        let (rows, directory) = edit.finish()?;
        // Many first calls of one user come at once, and one of them enrols.
        let deed = deed.filter(|deed| !(rows.is_empty() && deed.is_enrolment()));
        head.revision = directory.revision();
        let newest = OnConflict::columns([directory_entry::Column::Kind, directory_entry::Column::Key])
            .update_columns([directory_entry::Column::Revision, directory_entry::Column::Body])
            .to_owned();
        for rows in rows.chunks(ROWS_PER_INSERT) {
            let stored =
                |DirectoryRow { kind, key, body }| directory_entry::Model { kind, key, revision: head.revision, body };
            let rows =
                directory_entry::Entity::insert_many(rows.iter().cloned().map(|row| stored(row).into_active_model()));
            rows.on_conflict(newest.clone()).exec_without_returning(&transaction).await?;
        }

        let deed = deed.map(|deed| deed.with_result(target.as_deref(), &directory));
        insert_rows(&transaction, deed.iter().map(|deed| audit::next_audit_row(&mut head, deed, None, now)).collect())
            .await?;
        let mark = head.high_water_mark();
        let head = installation::ActiveModel {
            revision: Set(head.revision),
            last_record: Set(head.last_record),
            ..Default::default()
        };
        installation::Entity::update_many().set(head).exec(&transaction).await?;
        transaction.commit().await?;
        self.0.directory_cache.restore_detector.raise_expected_mark(mark);
        self.0.directory_cache.publish_if_newer(directory);
        self.0.notifications.notify_other_servers(ChangeSignal::DirectoryChanged);
        Ok(outcome)
    }
}

impl SystemStore {
    pub async fn directory(&self) -> Result<Arc<Directory>> {
        self.0.directory().await
    }

    pub fn watch_directory(&self) -> watch::Receiver<Arc<Directory>> {
        self.0.watch_directory()
    }

    /// An edit by the operator or the server itself.
    pub async fn edit_directory<T: Send + 'static>(
        &self,
        deed: Option<AuditEntry>,
        rule: impl FnOnce(&mut DirectoryEdit) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.0.run_directory_edit(deed, rule).await
    }
}
