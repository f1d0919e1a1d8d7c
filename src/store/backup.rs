//! A copy of SQLite's two files while the server runs.
//!
//! The tasks are copied first, so the logs have all that those refer to, unless something was removed in between. A
//! lock on a file holds such removals back.

use std::{
    fs::{File, TryLockError},
    path::Path,
    time::Duration,
};

use sea_orm::{ConnectionTrait, DbBackend, Statement};

use super::{
    Database,
    connect::{beside, logs_file},
};
use crate::domain::{Error, Result};

const LOCK: &str = "backup";

impl Database {
    /// Makes the SQLite database `to`, which must not exist.
    pub async fn back_up(&self, to: &Path) -> Result<()> {
        let Self::Sqlite(from) = self else {
            return Err(Error::refused("this is for SQLite; back PostgreSQL up with pg_dump"));
        };
        let failed = |error| Error::internal(format!("cannot back {} up: {error}", from.display()));
        let lock = beside(from, LOCK).and_then(File::create).map_err(failed)?;
        lock.lock().map_err(failed)?;
        for (from, to) in [(from.clone(), to.to_owned()), (logs_file(from)?, logs_file(to)?)] {
            let name = to.to_str().ok_or_else(|| Error::refused("the folder's name is not UTF-8"))?;
            let copy = Statement::from_sql_and_values(DbBackend::Sqlite, "VACUUM INTO ?", [name.into()]);
            Self::Sqlite(from).pool(1, None).await?.execute_raw(copy).await?;
            File::open(&to).and_then(|copy| copy.sync_all()).map_err(failed)?;
        }
        Ok(())
    }

    /// Call it after a removal has been committed among the tasks, and before it is made among the logs.
    pub(super) async fn outwait_backup(&self) {
        let Self::Sqlite(file) = self else { return };
        let Ok(lock) = beside(file, LOCK).and_then(File::open) else { return };
        while let Err(TryLockError::WouldBlock) = lock.try_lock_shared() {
            tokio::time::sleep(Duration::from_millis(200)).await;
        }
    }
}
