//! Names the files that belong to a SQLite database: the log database, the lock file that keeps other servers out, and
//! the file that reserves disk space.

use std::path::{Path, PathBuf};

use crate::domain::{Error, Result};

pub const LOGS_EXTENSION: &str = "logs.db";

/// Returns the path of the file that holds the log tables, such as `yard.logs.db` for `yard.db`.
pub fn log_database_path(database: &Path) -> Result<PathBuf> {
    Ok(resolve_database_path(database).map_err(Error::internal)?.with_extension(LOGS_EXTENSION))
}

/// Returns the path of a file beside the SQLite database, such as `yard.db.lock` for the extension `lock`.
pub fn companion_file_path(database: &Path, extension: &str) -> std::io::Result<PathBuf> {
    Ok(resolve_database_path(database)?.with_added_extension(extension))
}

/// Follows symlinks, so that a database has the same lock and the same log database by whichever path it is opened.
pub fn resolve_database_path(file: &Path) -> std::io::Result<PathBuf> {
    if file.exists() { file.canonicalize() } else { std::path::absolute(file) }
}
