//! Serves the directory from `DirectoryCache`, and commits edits to it.
//!
//! The directory is the users, groups, tokens, SSH keys, names of secrets, access-control entries, virtual clusters,
//! storages and templates. An edit runs on the newest directory under the store's write lock, so that, for example, two
//! concurrent edits cannot together remove the last admin.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use sea_orm::{EntityTrait, IntoActiveModel, Set, sea_query::OnConflict};
use tokio::sync::watch;

use crate::{
    clock,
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
            bulk_insert::{ROWS_PER_STATEMENT, insert_rows},
            entities::{directory_entry, installation},
        },
        notifications::change_signal::ChangeSignal,
        rows::{audit, objects_in_use::check_deletions},
    },
};

/// How long the cache is used without asking the database. An edit takes this long to become visible only if another
/// process made it and no notification of it arrived.
pub const DIRECTORY_MAX_AGE: Duration = Duration::from_millis(750);

// An edit must take effect within two seconds. A stream may read the cache just before the cache expires, and not again
// until `DIRECTORY_MAX_AGE` later, so the worst delay is twice that age.
const _: () = assert!(2 * DIRECTORY_MAX_AGE.as_millis() < 2000);

/// Keeps only the last of several rows for one entry, because PostgreSQL refuses to write a row twice in one statement.
fn last_row_of_each_entry(rows: Vec<DirectoryRow>) -> Vec<DirectoryRow> {
    BTreeMap::from_iter(rows.into_iter().map(|row| ((row.kind.clone(), row.key.clone()), row))).into_values().collect()
}

impl Store {
    /// Returns a directory that is at most `DIRECTORY_MAX_AGE` old. The database is asked at most once in that time,
    /// however many callers there are.
    pub async fn directory(&self) -> Result<Arc<Directory>> {
        self.directory_with_max_age(DIRECTORY_MAX_AGE).await
    }

    /// Returns a directory with every edit that any server has acknowledged. A load balancer may send a client's edit
    /// to one server, and the client's next call to another. A server that is alone uses its cache.
    pub async fn directory_for_call(&self) -> Result<Arc<Directory>> {
        let is_only_server = self.inner.membership.borrow().servers.len() == 1;
        if is_only_server { self.directory().await } else { self.newest_directory().await }
    }

    /// Returns a directory with every edit that was committed before this call. Callers that wait share a refresh, so
    /// only one refresh runs at a time.
    pub async fn newest_directory(&self) -> Result<Arc<Directory>> {
        self.directory_with_max_age(Duration::ZERO).await
    }

    async fn directory_with_max_age(&self, max_age: Duration) -> Result<Arc<Directory>> {
        if self.inner.membership.borrow().is_database_unreachable {
            return Err(Error::DatabaseUnavailable("PostgreSQL does not answer".into()));
        }
        self.inner.directory_cache.refresh_if_older_than(&self.inner.readers, max_age).await
    }

    /// Watches the directory. The value changes with each edit by this process, and with each edit by another process
    /// once a refresh or a write has noticed that edit.
    pub fn watch_directory(&self) -> watch::Receiver<Arc<Directory>> {
        self.inner.directory_cache.subscribe()
    }

    /// Runs `apply_edit` on the newest directory for `caller`, and commits its changes together with `audit_entry`.
    pub async fn edit_directory<T: Send + 'static>(
        &self,
        caller: &Caller,
        audit_entry: AuditEntry,
        apply_edit: impl FnOnce(&mut DirectoryEditor) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let caller = caller.clone();
        self.run_directory_edit(Some(audit_entry), move |edit| DirectoryEditor::run(&caller, edit, apply_edit)).await
    }

    /// Runs `apply_edit` as `edit_directory` does, but commits nothing. Also returns the directory that would result.
    pub async fn preview_directory_edit<T>(
        &self,
        caller: &Caller,
        apply_edit: impl FnOnce(&mut DirectoryEditor) -> Result<T>,
    ) -> Result<(T, Directory)> {
        let mut edit = DirectoryEdit::new(self.directory_for_call().await?, clock::now());
        let outcome = DirectoryEditor::run(caller, &mut edit, apply_edit)?;
        check_deletions(&self.inner.readers, &edit).await?;
        Ok((outcome, edit.finish()?.1))
    }

    /// Creates or updates the user that credentials from another identity system describe, if needed, and returns the
    /// resulting directory.
    pub async fn enrol_external_user(&self, identity: &ExternalIdentity) -> Result<Arc<Directory>> {
        let directory = self.directory_for_call().await?;
        if identity.updated_user(&directory, clock::now()).is_some() {
            let audit_entry = identity.has_changes_for(&directory).then(|| AuditEntry::for_enrolment(identity));
            let identity = identity.clone();
            self.run_directory_edit(audit_entry, move |edit| edit.enrol_external_user(&identity)).await?;
        }
        Ok(self.inner.directory_cache.cached())
    }

    /// Waits for this server's earlier edits, and then commits this edit.
    pub(super) async fn run_directory_edit<T: Send + 'static>(
        &self,
        audit_entry: Option<AuditEntry>,
        apply_edit: impl FnOnce(&mut DirectoryEdit) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let store = self.clone();
        let edit_guard = self.inner.directory_cache.edit_lock.clone().lock_owned().await;
        // The edit runs in its own Tokio task, so that the cache is updated after the commit even if the caller is
        // cancelled in between.
        tokio::spawn(async move {
            let _edit_guard = edit_guard;
            store.commit_directory_edit(audit_entry, apply_edit).await
        })
        .await
        .map_err(Error::internal)?
    }

    /// Runs `apply_edit` under the write lock, and commits the changed entries with the audit record. Then updates the
    /// cache and notifies the other servers.
    async fn commit_directory_edit<T>(
        &self,
        audit_entry: Option<AuditEntry>,
        apply_edit: impl FnOnce(&mut DirectoryEdit) -> Result<T>,
    ) -> Result<T> {
        let transaction = self.inner.writer.pool().begin_write().await?;
        let (mut installation_row, directory) = self.inner.directory_cache.take_write_lock(&transaction).await?;

        let now = clock::now();
        let mut edit = DirectoryEdit::new(directory, now);
        let outcome = apply_edit(&mut edit)?;
        check_deletions(&transaction, &edit).await?;
        let target = edit.audit_target().map(str::to_owned);
        let detail = edit.audit_detail().map(str::to_owned);
        let details_by_vc = edit.audit_details_by_vc().to_vec();
        let (rows, directory) = edit.finish()?;
        let rows = last_row_of_each_entry(rows);
        // A new external user may make many calls at once, and each call tries to enrol (create) the user. Only the
        // call that changes the directory leaves an audit record.
        let audit_entry = audit_entry.filter(|audit_entry| !(rows.is_empty() && audit_entry.is_enrolment()));

        installation_row.revision = directory.revision();
        let replace_existing = OnConflict::columns([directory_entry::Column::Kind, directory_entry::Column::Key])
            .update_columns([directory_entry::Column::Revision, directory_entry::Column::Body])
            .to_owned();
        for rows in rows.chunks(ROWS_PER_STATEMENT) {
            let revision = installation_row.revision;
            let to_model = |DirectoryRow { kind, key, body }| directory_entry::Model { kind, key, revision, body };
            let models = rows.iter().cloned().map(|row| to_model(row).into_active_model());
            let insert = directory_entry::Entity::insert_many(models).on_conflict(replace_existing.clone());
            insert.exec_without_returning(&transaction).await?;
        }

        let mut audit_entries = Vec::new();
        if let Some(entry) = audit_entry {
            for (vc, detail) in details_by_vc {
                let target = format!("virtual cluster {vc}");
                let vc_entry = entry.clone().in_vc(directory.vc(&vc));
                audit_entries.push(vc_entry.with_result(Some(&target), Some(detail), &directory));
            }
            audit_entries.push(entry.with_result(target.as_deref(), detail, &directory));
        }
        let to_audit_row = |entry| audit::next_audit_row(&mut installation_row, entry, None, now);
        insert_rows(&transaction, Vec::from_iter(audit_entries.iter().map(to_audit_row))).await?;
        let mark = installation_row.high_water_mark();
        let counters = installation::ActiveModel {
            revision: Set(installation_row.revision),
            last_record: Set(installation_row.last_record),
            ..Default::default()
        };
        installation::Entity::update_many().set(counters).exec(&transaction).await?;
        transaction.commit().await?;

        self.inner.directory_cache.restore_detector.raise_expected_mark(mark);
        self.inner.directory_cache.publish_if_newer(directory);
        self.inner.notifications.notify_other_servers(ChangeSignal::DirectoryChanged);
        Ok(outcome)
    }
}

impl SystemStore {
    pub async fn directory(&self) -> Result<Arc<Directory>> {
        self.store.directory().await
    }

    pub fn watch_directory(&self) -> watch::Receiver<Arc<Directory>> {
        self.store.watch_directory()
    }

    /// Commits an edit by the operator or by the server itself, with no permission check.
    pub async fn edit_directory<T: Send + 'static>(
        &self,
        audit_entry: Option<AuditEntry>,
        apply_edit: impl FnOnce(&mut DirectoryEdit) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.store.run_directory_edit(audit_entry, apply_edit).await
    }
}
