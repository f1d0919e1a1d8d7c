//! Backs up SQLite's two files, the task database and the log database, while the server runs. Both copies show the
//! same moment.
//!
//! `VACUUM INTO` would copy the two files at different moments. So the backup opens a connection to each new file, and
//! attaches the original file under the name `live`. Both connections begin their read transactions while the log
//! database is locked against writes, so their snapshots match.

use std::{fs::File, path::Path};

use sea_orm::{
    sqlx,
    sqlx::{
        AssertSqlSafe, Connection, SqliteConnection,
        sqlite::{SqliteAutoVacuum, SqliteConnectOptions, SqliteJournalMode},
    },
};

use crate::{
    domain::{Error, Result},
    store::db::{
        connect::{Database, PoolKind},
        sqlite_files::log_database_path,
    },
};

/// Lists the original's schema with the tables first, because indexes are quicker to build once the rows are there.
const SELECT_LIVE_SCHEMA: &str =
    "SELECT type, name, sql FROM live.sqlite_schema WHERE sql IS NOT NULL ORDER BY type <> 'table'";

/// An open read transaction on one original SQLite file. It runs on a connection to the new file that will hold the
/// copy.
struct SqliteSnapshot {
    copy_connection: SqliteConnection,
    /// The type, name and `CREATE` statement of each object in the original.
    schema: Vec<(String, String, String)>,
}

impl SqliteSnapshot {
    /// Creates the file `to`, and starts to read `from`. The copy will show `from` as it is at this moment.
    async fn begin(from: &Path, to: &Path, auto_vacuum: SqliteAutoVacuum) -> sqlx::Result<Self> {
        let options =
            SqliteConnectOptions::new().filename(to).create_if_missing(true).journal_mode(SqliteJournalMode::Off);
        let mut copy = SqliteConnection::connect_with(&options.auto_vacuum(auto_vacuum)).await?;
        sqlx::query("ATTACH ? AS live").bind(std::path::absolute(from)?.to_string_lossy()).execute(&mut copy).await?;
        sqlx::query("BEGIN").execute(&mut copy).await?;
        Ok(Self { schema: sqlx::query_as(SELECT_LIVE_SCHEMA).fetch_all(&mut copy).await?, copy_connection: copy })
    }

    /// Copies the snapshot's schema and rows into the new file, and closes that file.
    async fn write_copy(mut self) -> sqlx::Result<()> {
        for (kind, name, create) in self.schema {
            let fill = format!(r#"DELETE FROM main."{name}"; INSERT INTO main."{name}" SELECT * FROM live."{name}""#);
            // SQLite creates its internal `sqlite_` tables itself. `ANALYZE` makes it create `sqlite_stat1`, so that
            // the query planner's statistics can be copied.
            let statements = match (kind.as_str(), name.as_str()) {
                (_, "sqlite_stat1") => format!("ANALYZE main.sqlite_schema; {fill}"),
                (_, internal_name) if internal_name.starts_with("sqlite_") => continue,
                // `is_backup` tells the first server that starts on the copy that a backup was restored.
                ("table", "installation") if create.contains("is_backup") => {
                    format!("{create}; {fill}; UPDATE main.installation SET is_backup = TRUE")
                }
                ("table", _) => format!("{create}; {fill}"),
                _ => create,
            };
            sqlx::raw_sql(AssertSqlSafe(statements)).execute(&mut self.copy_connection).await?;
        }
        sqlx::query("COMMIT").execute(&mut self.copy_connection).await?;
        self.copy_connection.close().await
    }
}

impl Database {
    /// Copies the database to the SQLite file `to`, which must not exist. The copy is not migrated.
    pub async fn back_up(&self, to: &Path) -> Result<()> {
        let Self::Sqlite(from) = self else {
            return Err(Error::refused("this command backs up only SQLite; back PostgreSQL up with pg_dump"));
        };
        let failed = |error: sqlx::Error| Error::internal(format!("cannot back {} up: {error}", from.display()));
        let logs = log_database_path(from)?;
        let copied_logs = log_database_path(to)?;

        let lock = Self::Sqlite(logs.clone()).open_pool(PoolKind::Writers(1), None).await?.begin_write().await?;
        let (task_snapshot, log_snapshot) = tokio::try_join!(
            SqliteSnapshot::begin(from, to, SqliteAutoVacuum::None),
            SqliteSnapshot::begin(&logs, &copied_logs, SqliteAutoVacuum::Incremental)
        )
        .map_err(failed)?;
        lock.commit().await?;

        for (snapshot, file) in [(task_snapshot, to), (log_snapshot, &copied_logs)] {
            snapshot.write_copy().await.map_err(failed)?;
            File::open(file).and_then(|file| file.sync_all()).map_err(|error| failed(error.into()))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use sea_orm::{ConnectionTrait, DbBackend, Statement};

    use super::*;

    async fn query_text(connection: &impl ConnectionTrait, sql: &str) -> String {
        let row = connection.query_one_raw(Statement::from_string(DbBackend::Sqlite, sql)).await.unwrap();
        row.unwrap().try_get_by_index(0).unwrap()
    }

    #[tokio::test]
    async fn both_files_are_of_one_moment_and_keep_their_indexes_and_statistics() {
        let folder = tempfile::tempdir().unwrap();
        let open = async |name: &str| {
            let database = Database::Sqlite(folder.path().join(name));
            (
                database.connect_task_database(None).await.unwrap().writer,
                database.connect_log_database(None).await.unwrap().writer,
                database,
            )
        };
        let (tasks, logs, database) = open("live.db").await;
        for file in [&tasks, &logs] {
            file.execute_unprepared("CREATE TABLE counter AS SELECT 0 AS count").await.unwrap();
        }
        let count = async {
            for file in [&tasks, &logs].into_iter().cycle() {
                file.execute_unprepared("UPDATE counter SET count = count + 1").await.unwrap();
            }
        };
        let compare = async {
            for name in ["1.db", "2.db", "3.db"] {
                database.back_up(&folder.path().join(name)).await.unwrap();
                let (copied_tasks, copied_logs, _) = open(name).await;
                let read_counter =
                    async |file| query_text(file, "SELECT count || '' FROM counter").await.parse::<i64>().unwrap();
                assert!((0..=1).contains(&(read_counter(&copied_tasks).await - read_counter(&copied_logs).await)));
                for sql in [
                    "SELECT group_concat(sql ORDER BY name) FROM sqlite_schema",
                    "SELECT group_concat(idx || stat ORDER BY idx) FROM sqlite_stat1",
                ] {
                    assert_eq!(query_text(&copied_tasks, sql).await, query_text(&tasks, sql).await);
                }
            }
        };
        tokio::select! { () = compare => {}, () = count => unreachable!() }
    }
}
