//! Adds what finds tasks and sweeps by name, sorts tasks, lists sweeps, and links a rerun to what it runs again.
//! `store::db::entities` says what each column holds.

use prost::Message;
use sea_orm::{ConnectionTrait, DbBackend};
use sea_orm_migration::{prelude::*, schema::*};

use super::{create, index};
use crate::{
    domain::base::time,
    proto::{Task, TaskSpec},
};

const TASKS_PER_QUERY: u64 = 500;

/// Tells SQLite's query planner how selective the new indexes of a large installation are, as the first migration does.
const SQLITE_STATISTICS: &str = "
    INSERT INTO sqlite_stat1 (tbl, idx, stat) VALUES
        ('tasks', 'tasks_by_name_owner_state_seq', '10000000 100 10 5 1'),
        ('tasks', 'tasks_by_continued_folder_seq', '10000 2 1');
    ANALYZE sqlite_schema";

#[derive(DeriveMigrationName)]
pub struct Migration;

#[async_trait::async_trait]
impl MigrationTrait for Migration {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        let columns = [
            ("tasks", text("name").default("").take()),
            ("tasks", text("parameters").default("").take()),
            ("tasks", big_integer_null("start_time")),
            ("tasks", big_integer_null("run_time")),
            ("tasks", big_integer_null("running_since")),
            ("tasks", uuid_null("continued_folder")),
            ("sweeps", text("name").default("").take()),
            ("sweeps", integer("stopped_early").default(0).take()),
            ("sweeps", uuid_null("rerun_of")),
        ];
        for (table, column) in columns {
            manager.alter_table(Table::alter().table(table).add_column(column).take()).await?;
        }
        fill_task_columns(manager.get_connection()).await?;

        let indexes = vec![
            index("tasks", &["name", "owner", "state", "seq"]),
            index("tasks", &["continued_folder", "seq"]).and_where(Expr::col("continued_folder").is_not_null()).take(),
            index("sweeps", &["name", "owner", "first_seq"]),
            index("sweeps", &["owner", "first_seq"]),
            index("sweeps", &["vc", "first_seq"]),
            index("sweeps", &["first_seq"]),
            index("sweeps", &["rerun_of"]).and_where(Expr::col("rerun_of").is_not_null()).take(),
        ];
        create(manager, Vec::new(), indexes).await?;
        if manager.get_database_backend() == DbBackend::Sqlite {
            manager.get_connection().execute_unprepared(SQLITE_STATISTICS).await?;
        }
        Ok(())
    }
}

/// Fills the columns of each task's name and times from its spec and its status. A damaged task gets no name or times.
async fn fill_task_columns(connection: &impl ConnectionTrait) -> Result<(), DbErr> {
    let mut last_seq = 0i64;
    loop {
        let page = Query::select()
            .columns(["seq", "spec", "status"])
            .from("tasks")
            .and_where(Expr::col("seq").gt(last_seq))
            .order_by("seq", Order::Asc)
            .limit(TASKS_PER_QUERY)
            .take();
        let rows = connection.query_all(&page).await?;
        if rows.is_empty() {
            return Ok(());
        }

        let page_start = last_seq;
        let mut columns = ["name", "start_time", "run_time", "running_since"].map(|name| (name, CaseStatement::new()));
        for row in rows {
            last_seq = row.try_get("", "seq")?;
            let spec = TaskSpec::decode(&row.try_get::<Vec<u8>>("", "spec")?[..]).unwrap_or_default();
            let task = Task::decode(&row.try_get::<Vec<u8>>("", "status")?[..]).unwrap_or_default();
            let running_since = task.running_since();
            let values = [
                Expr::val(spec.name().replace(char::is_control, " ")),
                Expr::val(time::from_proto(task.start_time).map(|start| start.as_millisecond())),
                Expr::val(task.run_time(running_since.unwrap_or_default()).map(|time| time.as_millis() as i64)),
                Expr::val(running_since.map(|start| start.as_millisecond())),
            ];
            for ((_, by_seq), value) in columns.iter_mut().zip(values) {
                *by_seq = std::mem::take(by_seq).case(Expr::col("seq").eq(last_seq), value);
            }
        }
        let is_in_page = Expr::col("seq").between(page_start + 1, last_seq);
        let values = columns.map(|(name, by_seq)| (name, by_seq.into()));
        connection.execute(Query::update().table("tasks").values(values).and_where(is_in_page)).await?;
    }
}
