//! Classifies the database's errors: a full disk, a transient failure, or an internal error.

use std::borrow::Cow;

use sea_orm::{DbErr, RuntimeErr, sqlx};

use crate::domain::Error;

/// SQLite's codes for a full disk and for shared memory that cannot grow, and PostgreSQL's for a full disk.
const DISK_FULL_CODES: [&str; 3] = ["13", "4874", "53100"];

/// PostgreSQL's code for a write to a server that is read-only, as the old primary is after a failover.
pub const READ_ONLY_CODE: &str = "25006";

/// Returns the code with which the database itself refused a statement, or `None` for any other kind of error.
pub fn database_error_code(error: &DbErr) -> Option<Cow<'_, str>> {
    let (DbErr::Conn(RuntimeErr::SqlxError(cause))
    | DbErr::Exec(RuntimeErr::SqlxError(cause))
    | DbErr::Query(RuntimeErr::SqlxError(cause))) = error
    else {
        return None;
    };
    cause.as_database_error()?.code()
}

impl From<rusqlite::Error> for Error {
    fn from(error: rusqlite::Error) -> Self {
        let code = error.sqlite_extended_error_code().map(|code| code.to_string());
        if code.is_some_and(|code| DISK_FULL_CODES.contains(&&*code)) {
            Self::DiskFull(error.to_string())
        } else {
            Self::internal(error)
        }
    }
}

impl From<DbErr> for Error {
    fn from(error: DbErr) -> Self {
        if database_error_code(&error).is_some_and(|code| DISK_FULL_CODES.contains(&&*code)) {
            return Self::DiskFull(error.to_string());
        }

        let is_transient = match &error {
            DbErr::ConnectionAcquire(_) | DbErr::Conn(_) => true,
            DbErr::Exec(RuntimeErr::SqlxError(cause)) | DbErr::Query(RuntimeErr::SqlxError(cause)) => match &**cause {
                sqlx::Error::Io(_)
                | sqlx::Error::PoolTimedOut
                | sqlx::Error::PoolClosed
                | sqlx::Error::Tls(_)
                | sqlx::Error::Protocol(_) => true,
                // PostgreSQL's codes for a broken connection, a standby, a transaction that timed out or conflicted
                // with another, a lack of resources, and a shutdown.
                sqlx::Error::Database(cause) => cause.code().is_some_and(|code| {
                    code.len() == 5
                        && ["08", "25006", "25P03", "40", "53", "57"].iter().any(|class| code.starts_with(class))
                }),
                _ => false,
            },
            _ => false,
        };
        if is_transient { Self::DatabaseUnavailable(error.to_string()) } else { Self::internal(error) }
    }
}
