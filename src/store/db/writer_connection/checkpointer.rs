//! Copies SQLite's write-ahead log into the database file, mostly without holding up the task writer, which is the
//! thread that commits changes to tasks.
//!
//! SQLite appends each commit to the log. A checkpoint copies the log's pages to the database file, and the log starts
//! again from its beginning only if a checkpoint has copied all of it. By default, the connection that has just
//! committed makes the checkpoint, so all writes wait for tens of milliseconds. Here another thread copies and syncs
//! the bulk of the log while commits go on. The writer then copies only the few pages that were added meanwhile.

use std::{
    path::{Path, PathBuf},
    ptr::null_mut,
    thread::JoinHandle,
};

use rusqlite::{Connection, OpenFlags, ffi};

use crate::store::db::connect::{CHECKPOINT_WAL_PAGES, WAL_KEPT_BYTES};

/// If at most this many pages remain to be copied, the writer copies them, so that the log can start again.
const SHORT_CHECKPOINT_PAGES: i64 = 1024;
/// Once the log has this many pages, the background thread is not keeping up, and the writer copies all that remain.
const FORCED_CHECKPOINT_WAL_PAGES: i64 = 4 * CHECKPOINT_WAL_PAGES;

/// Copies the log's pages up to the oldest reader's snapshot, without waiting for readers or writers.
const PASSIVE_CHECKPOINT_SQL: &str = "PRAGMA wal_checkpoint(PASSIVE)";
/// Returns whether a checkpoint is blocked, how many pages the log has, and how many of those have been copied.
const WAL_STATUS_SQL: &str = "PRAGMA wal_checkpoint(NOOP)";

/// Opens an existing database for commits and checkpoints that are synced to disk.
pub fn open_connection(file: &Path) -> rusqlite::Result<Connection> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(file, flags)?;
    connection.execute_batch(&format!("PRAGMA synchronous = FULL; PRAGMA journal_size_limit = {WAL_KEPT_BYTES}"))?;
    Ok(connection)
}

/// Copies the log to the database file through a new connection, and syncs that file.
///
/// SQLite syncs the file only if the checkpoint has copied the whole log, which a concurrent commit prevents. Without
/// the explicit sync, the writer's next checkpoint would have to sync these pages while all writes wait.
fn checkpoint_and_sync(file: &Path) -> rusqlite::Result<()> {
    let connection = open_connection(file)?;
    connection.execute_batch(PASSIVE_CHECKPOINT_SQL)?;
    sync_database_file(&connection)
}

/// Syncs the database file through SQLite's own descriptor. A `File` cannot be used for this, because closing a
/// descriptor releases all of the process's POSIX locks on that file, including SQLite's.
fn sync_database_file(connection: &Connection) -> rusqlite::Result<()> {
    let mut sqlite_file = null_mut::<ffi::sqlite3_file>();
    // SAFETY: This file control stores one pointer in `sqlite_file`. That pointer is valid while the connection is
    // open, and no other thread can use the connection while it is borrowed here.
    let code = unsafe {
        let file_address = (&raw mut sqlite_file).cast();
        ffi::sqlite3_file_control(connection.handle(), c"main".as_ptr(), ffi::SQLITE_FCNTL_FILE_POINTER, file_address);
        let sync = sqlite_file.as_ref().and_then(|file| file.pMethods.as_ref()).and_then(|methods| methods.xSync);
        sync.map_or(ffi::SQLITE_MISUSE, |sync| sync(sqlite_file, ffi::SQLITE_SYNC_NORMAL))
    };
    if code == ffi::SQLITE_OK { Ok(()) } else { Err(rusqlite::Error::SqliteFailure(ffi::Error::new(code), None)) }
}

/// Makes the checkpoints of one database.
pub struct Checkpointer {
    file: PathBuf,
    /// The thread of the latest checkpoint in the background.
    thread: Option<JoinHandle<()>>,
}

impl Checkpointer {
    pub fn new(file: &Path) -> Self {
        Self { file: file.to_owned(), thread: None }
    }

    /// Makes a checkpoint if the log is long and no background checkpoint is running. The checkpoint runs on `writer`
    /// if few pages remain or the log is far too long, and otherwise on a background thread. `writer` must not be in a
    /// transaction.
    ///
    /// A checkpoint that fails, as on a full disk, loses nothing, and is tried again after the next commit.
    pub fn checkpoint_if_due(&mut self, writer: &Connection) {
        if self.thread.as_ref().is_some_and(|thread| !thread.is_finished()) {
            return;
        }
        let read_pages = |row: &rusqlite::Row| Ok((row.get::<_, i64>(1)?, row.get::<_, i64>(2)?));
        let measured = writer.prepare_cached(WAL_STATUS_SQL).and_then(|mut query| query.query_row([], read_pages));
        let Ok((wal_pages, copied_pages)) = measured else { return };
        if wal_pages < CHECKPOINT_WAL_PAGES {
            return;
        }

        if wal_pages - copied_pages <= SHORT_CHECKPOINT_PAGES || wal_pages >= FORCED_CHECKPOINT_WAL_PAGES {
            let _ = writer.execute_batch(PASSIVE_CHECKPOINT_SQL);
        } else {
            let file = self.file.clone();
            let checkpoint = move || drop(checkpoint_and_sync(&file));
            self.thread = std::thread::Builder::new().name("checkpoint".into()).spawn(checkpoint).ok();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_background_checkpoint_syncs_the_file_while_the_writer_is_in_a_transaction() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("yard.db");
        let writer = Connection::open(&file).unwrap();
        writer.execute_batch("PRAGMA journal_mode = WAL; CREATE TABLE t (body)").unwrap();
        writer.execute_batch("INSERT INTO t VALUES (zeroblob(1 << 20)); BEGIN IMMEDIATE").unwrap();

        assert_eq!(checkpoint_and_sync(&file), Ok(()));
        assert!(file.metadata().unwrap().len() > 1 << 20);
        writer.execute_batch("INSERT INTO t VALUES (1); COMMIT").unwrap();
    }

    #[test]
    fn commits_are_synced_and_the_log_stays_short_while_they_go_on() {
        let folder = tempfile::tempdir().unwrap();
        let file = folder.path().join("yard.db");
        Connection::open(&file).unwrap().execute_batch("PRAGMA journal_mode = WAL; CREATE TABLE t (body)").unwrap();
        let writer = open_connection(&file).unwrap();
        writer.execute_batch("PRAGMA wal_autocheckpoint = 0").unwrap();
        assert_eq!(writer.query_row("PRAGMA synchronous", [], |row| row.get(0)), Ok(2));

        // Each commit has about 256 pages, so these commits would fill the log one and a half times.
        let mut checkpointer = Checkpointer::new(&file);
        for _ in 0..CHECKPOINT_WAL_PAGES * 3 / 2 / 256 {
            writer.execute_batch("INSERT INTO t VALUES (zeroblob(1 << 20))").unwrap();
            if let Some(thread) = checkpointer.thread.take() {
                thread.join().unwrap();
            }
            checkpointer.checkpoint_if_due(&writer);
        }
        let wal_pages: i64 = writer.query_row(WAL_STATUS_SQL, [], |row| row.get(1)).unwrap();
        assert!(wal_pages < CHECKPOINT_WAL_PAGES, "{wal_pages}");
    }
}
