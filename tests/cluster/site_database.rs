//! These methods give a test direct access to its site's PostgreSQL database.

use std::path::Path;

use marshalyard::store::{Database, Store};
use sea_orm::{ConnectionTrait, DatabaseConnection, DbBackend, Statement};

use crate::{
    site::{Site, required_env},
    support::*,
};

impl Site {
    pub fn database(&self) -> Database {
        Database::Postgres(self.database_url.clone())
    }

    /// Opens the site's database as a `Store`, without a server.
    pub async fn store(&self) -> Store {
        Store::open(&self.database(), RETRY_RULES).await.unwrap()
    }

    /// Connects to the site's database, for raw SQL.
    pub async fn connection(&self) -> DatabaseConnection {
        sea_orm::Database::connect(&self.database_url).await.unwrap()
    }

    /// Writes the database to `dump.sql` in `folder`, as plain SQL statements that can be loaded without psql.
    pub async fn export(&self, folder: &Path) {
        let mut pg_dump = tokio::process::Command::new(required_env("YARD_TEST_POSTGRES_BIN") + "/pg_dump");
        pg_dump.args(["--no-owner", "--inserts", &self.database_url]);
        let dump = FinishedCommand::run(&mut pg_dump).await.expect_success();

        let is_sql = |line: &&str| !line.starts_with("--") && !line.starts_with('\\');
        let sql = Vec::from_iter(dump.lines().filter(is_sql)).join("\n");
        std::fs::write(folder.join("dump.sql"), sql + "\n").unwrap();
    }

    /// Loads the file that `export` wrote to `folder`.
    pub async fn import(&self, folder: &Path) {
        let dump = std::fs::read_to_string(folder.join("dump.sql")).unwrap();
        self.connection().await.execute_unprepared(&dump).await.unwrap();
    }

    async fn run_postgres_program(&self, name: &str, arguments: &[&str]) {
        let mut program = tokio::process::Command::new(format!("{}/{name}", required_env("YARD_TEST_POSTGRES_BIN")));
        program.args(["--dbname", &self.database_url]).args(arguments).current_dir(&self.server.folder);
        FinishedCommand::run(&mut program).await.expect_success();
    }

    /// Dumps the database to a file in the server's folder.
    pub async fn back_up(&self) {
        self.run_postgres_program("pg_dump", &["--format=custom", "--file=backup"]).await;
    }

    /// Restores the database from the file that `back_up` wrote.
    pub async fn restore(&self) {
        self.run_postgres_program("pg_restore", &["--clean", "--single-transaction", "backup"]).await;
    }

    /// Returns everything in the database as one string, to search in. Binary columns are decoded and appended as text.
    pub async fn dump(&self) -> String {
        let sql = "SELECT string_agg(query_to_xml(format('TABLE %I', tablename), true, false, '')::text, '') \
                   FROM pg_tables, set_config('xmlbinary', 'hex', true) WHERE schemaname = 'public'";
        let row =
            self.connection().await.query_one_raw(Statement::from_string(DbBackend::Postgres, sql)).await.unwrap();
        let xml: String = row.unwrap().try_get_by_index(0).unwrap();

        let blobs: Vec<_> = xml.split(['<', '>']).filter_map(|text| hex::decode(text).ok()).flatten().collect();
        xml + &String::from_utf8_lossy(&blobs)
    }
}
