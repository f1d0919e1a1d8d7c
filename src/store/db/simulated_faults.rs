//! Lets a test with a paused clock take the database down, fill its disk, or replace the leader. Such a test runs the
//! whole store on its own thread, so the faults of one test do not reach another.

use std::cell::Cell;

use sea_orm::{DbErr, RuntimeErr};

thread_local! {
    static DATABASE_STATE: Cell<DatabaseState> = const { Cell::new(DatabaseState::Up) };
    static NEWEST_TERM: Cell<i64> = const { Cell::new(1) };
    static IS_DISK_FULL: Cell<bool> = const { Cell::new(false) };
}

/// Whether the database answers.
#[derive(Clone, Copy, PartialEq)]
pub enum DatabaseState {
    Up,
    /// The database goes down after this many more commits and then one last commit, which takes effect but whose reply
    /// is lost.
    DownAfterCommits(usize),
    Down,
}

pub fn set_database_state(state: DatabaseState) {
    DATABASE_STATE.set(state);
}

/// Sets the term of the newest leader, which outside of tests is always 1 on SQLite.
pub fn set_newest_term(term: i64) {
    NEWEST_TERM.set(term);
}

pub fn newest_term() -> i64 {
    NEWEST_TERM.get()
}

pub fn set_disk_full(is_full: bool) {
    IS_DISK_FULL.set(is_full);
}

pub(super) fn is_disk_full() -> bool {
    IS_DISK_FULL.get()
}

/// Fails while the database is down.
pub(super) fn check_is_up() -> Result<(), DbErr> {
    match DATABASE_STATE.get() {
        DatabaseState::Down => Err(DbErr::Conn(RuntimeErr::Internal("a test has taken the database down".into()))),
        _ => Ok(()),
    }
}

/// Counts a commit that has taken effect. Fails if the commit's reply is lost.
pub(super) fn count_commit() -> Result<(), DbErr> {
    if let DatabaseState::DownAfterCommits(commits) = DATABASE_STATE.get() {
        DATABASE_STATE.set(commits.checked_sub(1).map_or(DatabaseState::Down, DatabaseState::DownAfterCommits));
    }
    check_is_up()
}
