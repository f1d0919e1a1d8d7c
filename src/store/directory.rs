//! The directory's rows, and the copy in memory that every check reads.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use sea_orm::{ColumnTrait, ConnectionTrait, EntityTrait, IntoActiveModel, QueryFilter, Set, sea_query::OnConflict};
use tokio::sync::{Mutex, watch};

use super::{
    Store, System, audit,
    entities::{entry, installation},
    feed::Signal,
    insert::{ROWS_PER_INSERT, insert},
    pool::Transaction,
    restore::RestoreDetector,
    usage::active_tasks,
};
use crate::domain::{
    Error, Result,
    access::Caller,
    audit::Deed,
    directory::{Directory, Row},
    edit::{Edit, Editor},
    external::Claimed,
};

/// How long the copy is believed. Only an edit by another process, whose signal was missed, takes so long to show.
pub const TRUST: Duration = Duration::from_millis(750);

// A stream may look just before the copy has grown old, and again `TRUST` later. Two seconds are promised.
const _: () = assert!(2 * TRUST.as_millis() < 2000);

#[derive(Default)]
pub struct Mirror {
    current: watch::Sender<Arc<Directory>>,
    /// The last look at the database: from when it counts, and how it went. Its lock makes callers share a look.
    looked: Mutex<Option<(Instant, Result<()>)>>,
    /// Edits wait here, where they can give up, so that the writer of tasks gets every other turn.
    turn: Arc<Mutex<()>>,
    pub(super) restore_detector: RestoreDetector,
}

impl Mirror {
    fn get(&self) -> Arc<Directory> {
        self.current.borrow().clone()
    }

    fn publish(&self, directory: Directory) -> Arc<Directory> {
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
    async fn catch_up(&self, connection: &impl ConnectionTrait) -> Result<Arc<Directory>> {
        let mut directory = Directory::clone(&self.get());
        let mut rows = Vec::new();
        if directory.revision() == 0 {
            // What was deleted before the last of these need never be read.
            rows = entry::Entity::find().filter(entry::Column::Body.is_not_null()).all(connection).await?;
        }
        let known = rows.iter().map(|row| row.revision).fold(directory.revision(), i64::max);
        rows.extend(entry::Entity::find().filter(entry::Column::Revision.gt(known)).all(connection).await?);
        for entry::Model { kind, key, revision, body } in rows {
            let row = Row { kind, key, body };
            if let Err(error) = directory.apply(revision, &row) {
                tracing::error!(kind = row.kind, key = ?row.key, error, "a stored entry is damaged, so it is left out");
            }
        }
        Ok(self.publish(directory))
    }

    /// Reads what has changed, unless the last look began less than `trust` before this call.
    pub(super) async fn look(&self, connection: &impl ConnectionTrait, trust: Duration) -> Result<Arc<Directory>> {
        let (asked, mut looked) = (Instant::now(), self.looked.lock().await);
        if looked.as_ref().is_none_or(|(since, _)| *since + trust <= asked) {
            let began = Instant::now();
            tracing::debug!("looking for changes to the directory");
            let outcome = self.newest(connection, false).await.map(drop);
            *looked = Some((if outcome.is_ok() { began } else { Instant::now() }, outcome));
        }
        looked.as_ref().map_or(Ok(()), |(_, outcome)| outcome.clone()).map(|()| self.get())
    }

    /// Takes the write lock. Until the transaction ends, what this returns is the newest.
    pub(super) async fn lock(&self, transaction: &Transaction) -> Result<(installation::Model, Arc<Directory>)> {
        self.newest(transaction, true).await
    }

    async fn newest(
        &self,
        connection: &impl ConnectionTrait,
        locks: bool,
    ) -> Result<(installation::Model, Arc<Directory>)> {
        let head = self.restore_detector.read_head(connection, locks).await?;
        let known = self.get();
        let directory = if known.revision() == head.revision { known } else { self.catch_up(connection).await? };
        Ok((head, directory))
    }
}

impl Store {
    /// At most `TRUST` old. It asks the database once in that time, however many call.
    pub async fn directory(&self) -> Result<Arc<Directory>> {
        self.directory_within(TRUST).await
    }

    /// With all that was committed before this call. Those who wait share a look, so there is only one at a time.
    pub async fn newest_directory(&self) -> Result<Arc<Directory>> {
        self.directory_within(Duration::ZERO).await
    }

    async fn directory_within(&self, trust: Duration) -> Result<Arc<Directory>> {
        if self.0.roll.borrow().cut_off {
            return Err(Error::Unavailable("PostgreSQL does not answer".into()));
        }
        self.0.mirror.look(&self.0.readers, trust).await
    }

    /// Changes with each edit of this process, and with each of another that `directory` or a write has noticed.
    pub fn watch_directory(&self) -> watch::Receiver<Arc<Directory>> {
        self.0.mirror.current.subscribe()
    }

    /// Commits what `rule` does together with the record of `deed`.
    pub async fn edit<T: Send + 'static>(
        &self,
        caller: &Caller,
        deed: Deed,
        rule: impl FnOnce(&mut Editor) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let caller = caller.clone();
        self.system_edit(Some(deed), move |edit| Editor::run(&caller, edit, rule)).await
    }

    /// The directory, once it knows what `claimed` says.
    pub async fn enrol(&self, claimed: &Claimed) -> Result<Arc<Directory>> {
        let known = self.directory().await?;
        if claimed.updated_user(&known, Timestamp::now()).is_some() {
            let deed = claimed.is_news_to(&known).then(|| Deed::of_enrolment(claimed));
            let claimed = claimed.clone();
            self.system_edit(deed, move |edit| edit.enrol(&claimed)).await?;
        }
        Ok(self.0.mirror.get())
    }

    async fn system_edit<T: Send + 'static>(
        &self,
        deed: Option<Deed>,
        rule: impl FnOnce(&mut Edit) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (store, turn) = (self.clone(), self.0.mirror.turn.clone().lock_owned().await);
        // Apart from the caller, who may give up between the commit and the copy's update.
        tokio::spawn(async move {
            let _turn = turn;
            store.commit_edit(deed, rule).await
        })
        .await
        .map_err(Error::internal)?
    }

    async fn commit_edit<T>(&self, deed: Option<Deed>, rule: impl FnOnce(&mut Edit) -> Result<T>) -> Result<T> {
        let transaction = self.0.writer.connection().begin().await?;
        let (mut head, directory) = self.0.mirror.lock(&transaction).await?;
        let now = Timestamp::now();
        let mut edit = Edit::new(directory, now);
        let outcome = rule(&mut edit)?;
        if let Some(vc) = edit.retired()
            && let active @ 1.. = active_tasks(&transaction, vc).await?
        {
            return Err(Error::refused(format!("it still has tasks that have not ended ({active}); kill them first")));
        }
        let target = edit.target().map(str::to_owned);
        let (rows, directory) = edit.finish()?;
        // Many first calls of one user come at once, and one of them enrols.
        let deed = deed.filter(|deed| !(rows.is_empty() && deed.is_enrolment()));
        head.revision = directory.revision();
        let newest = OnConflict::columns([entry::Column::Kind, entry::Column::Key])
            .update_columns([entry::Column::Revision, entry::Column::Body])
            .to_owned();
        for rows in rows.chunks(ROWS_PER_INSERT) {
            let stored = |Row { kind, key, body }| entry::Model { kind, key, revision: head.revision, body };
            let rows = entry::Entity::insert_many(rows.iter().cloned().map(|row| stored(row).into_active_model()));
            rows.on_conflict(newest.clone()).exec_without_returning(&transaction).await?;
        }

        let deed = deed.map(|deed| deed.settled(target.as_deref(), &directory));
        insert(&transaction, deed.iter().map(|deed| audit::row(&mut head, deed, None, now)).collect()).await?;
        let mark = head.mark();
        let head = installation::ActiveModel {
            revision: Set(head.revision),
            last_record: Set(head.last_record),
            ..Default::default()
        };
        installation::Entity::update_many().set(head).exec(&transaction).await?;
        transaction.commit().await?;
        self.0.mirror.restore_detector.raise_expected_mark(mark);
        self.0.mirror.publish(directory);
        self.0.feed.pass_on(Signal::Directory);
        Ok(outcome)
    }
}

impl System {
    pub async fn directory(&self) -> Result<Arc<Directory>> {
        self.0.directory().await
    }

    pub fn watch_directory(&self) -> watch::Receiver<Arc<Directory>> {
        self.0.watch_directory()
    }

    /// An edit by the operator or the server itself.
    pub async fn edit<T: Send + 'static>(
        &self,
        deed: Option<Deed>,
        rule: impl FnOnce(&mut Edit) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        self.0.system_edit(deed, rule).await
    }
}
