//! Tasks with what belongs to them, the directory and the audit log. `store::entities` says what each column holds.

use sea_orm_migration::{prelude::*, schema::*};

use super::{create, index, table};

/// Without statistics SQLite takes a condition to leave ten rows, and so one index to be as good as another.
/// These are of a large installation: its rows, then how many share each further column of the index.
const SQLITE_STATISTICS: &str = "
    ANALYZE sqlite_schema;
    INSERT INTO sqlite_stat1 (tbl, idx, stat) VALUES
        ('tasks', 'tasks_by_id', '10000000 1'),
        ('tasks', 'tasks_by_request_key', '10000000 1'),
        ('tasks', 'tasks_by_state_seq', '10000000 1000000 1'),
        ('tasks', 'tasks_by_owner_seq', '10000000 100000 1'),
        ('tasks', 'tasks_by_owner_state_seq', '10000000 100000 10000 1'),
        ('tasks', 'tasks_by_vc_seq', '10000000 300000 1'),
        ('tasks', 'tasks_by_vc_state_seq', '10000000 300000 30000 1'),
        ('tasks', 'tasks_by_create_nanos_seq', '10000000 2 1'),
        ('tasks', 'tasks_by_vc_owner_charge', '10000 300 30 10'),
        ('tasks', 'tasks_by_end_time', '10000000 1'),
        ('tasks', 'tasks_by_log_end_time', '10000000 1'),
        ('tasks', 'tasks_by_parent', '1000000 2'),
        ('tasks', 'tasks_by_code_owner', '10000 10 10'),
        ('events', 'events_by_task_seq_seq', '100000000 10 1'),
        ('events', 'events_by_owner_seq', '100000000 1000000 1'),
        ('events', 'events_by_vc_seq', '100000000 3000000 1');
    ANALYZE sqlite_schema";

#[derive(DeriveMigrationName)]
pub struct Migration;

#[async_trait::async_trait]
impl MigrationTrait for Migration {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        // Blobs come last: SQLite reads a row only as far as the last column that is asked for.
        let tasks = [
            big_integer("seq"),
            uuid("id"),
            integer("kind"),
            big_integer("vc"),
            text("owner"),
            integer("state"),
            integer("reason"),
            big_integer("version"),
            uuid_null("request_key"),
            big_integer("create_nanos"),
            integer("priority"),
            boolean("preemptible"),
            big_integer("gpus"),
            big_integer_null("end_time"),
            big_integer_null("log_end_time"),
            big_integer_null("max_run_time"),
            big_integer_null("charge"),
            big_integer_null("retry_time"),
            big_integer("size"),
            uuid_null("parent"),
            uuid_null("sweep"),
            integer_null("max_parallel"),
            text_null("code"),
            blob("shape"),
            blob("request_digest"),
            blob("status"),
            blob("spec"),
        ];
        let tables = vec![
            table(
                "installation",
                &["row"],
                [
                    integer("row"),
                    uuid("id"),
                    big_integer("last_event"),
                    big_integer("pruned_event"),
                    big_integer("last_record"),
                    big_integer("revision"),
                    blob("secret_key"),
                ],
            ),
            table(
                "directory",
                &["kind", "key"],
                [text("kind"), text("key"), big_integer("revision"), blob_null("body")],
            ),
            table("audit", &["seq"], [big_integer("seq"), big_integer_null("vc"), text("user_name"), blob("body")]),
            table("tasks", &["seq"], tasks),
            table(
                "labels",
                &["key", "value", "task_seq"],
                [text("key"), text("value"), big_integer("task_seq"), big_integer("vc"), text("owner")],
            ),
            table(
                "attempts",
                &["task_id", "number"],
                [uuid("task_id"), integer("number"), blob_null("outcome"), blob("intent")],
            ),
            table(
                "events",
                &["seq"],
                [
                    big_integer("seq"),
                    big_integer("task_seq"),
                    uuid("task_id"),
                    big_integer("vc"),
                    text("owner"),
                    integer("kind"),
                    blob("body"),
                ],
            ),
            table(
                "sweeps",
                &["id"],
                [
                    uuid("id"),
                    big_integer("vc"),
                    text("owner"),
                    uuid_null("request_key"),
                    big_integer("create_time"),
                    big_integer("first_seq"),
                    big_integer("last_seq"),
                    integer("max_parallel"),
                    integer("count"),
                    integer("succeeded"),
                    integer("failed"),
                    integer("killed"),
                    integer("deleted"),
                    blob("request_digest"),
                ],
            ),
            table(
                "waits",
                &["awaited", "waiter"],
                [uuid("awaited"), uuid("waiter"), boolean("any_end"), integer_null("fate")],
            ),
            table(
                "uploads",
                &["id"],
                [
                    uuid("id"),
                    text("owner"),
                    text("code"),
                    big_integer("size"),
                    boolean("whole"),
                    big_integer("use_time"),
                ],
            ),
            table(
                "spans",
                &["seq"],
                [
                    big_integer("seq"),
                    big_integer("vc"),
                    text("vc_name"),
                    text("owner"),
                    text("gpu_type"),
                    boolean("preemptible"),
                    big_integer("gpus"),
                    big_integer("start_time"),
                    big_integer("end_time"),
                ],
            ),
            table("leadership", &["row"], [integer("row"), big_integer("term"), integer("server")]),
            table("deleted_tasks", &["id"], [uuid("id")]),
            table(
                "commands",
                &["task_id", "number"],
                [uuid("task_id"), integer("number"), integer("state"), text_null("request_id"), blob("body")],
            ),
            table(
                "passes",
                &["hash"],
                [
                    text("hash"),
                    uuid("task_id"),
                    text("endpoint"),
                    text("user_name"),
                    text("token_id"),
                    boolean("is_link"),
                    big_integer("expire_time"),
                ],
            ),
        ];
        let indexes = vec![
            index("tasks", &["id"]).unique().take(),
            index("tasks", &["request_key"]).unique().and_where(Expr::col("request_key").is_not_null()).take(),
            index("tasks", &["state", "seq"]),
            index("tasks", &["owner", "seq"]),
            index("tasks", &["owner", "state", "seq"]),
            index("tasks", &["vc", "seq"]),
            index("tasks", &["vc", "state", "seq"]),
            index("tasks", &["create_nanos", "seq"]),
            index("tasks", &["vc", "owner", "charge"]).and_where(Expr::col("charge").is_not_null()).take(),
            index("tasks", &["parent"]).and_where(Expr::col("parent").is_not_null()).take(),
            index("tasks", &["code", "owner"]).and_where(Expr::col("code").is_not_null()).take(),
            index("tasks", &["end_time"]).and_where(Expr::col("end_time").is_not_null()).take(),
            index("tasks", &["log_end_time"]).and_where(Expr::col("log_end_time").is_not_null()).take(),
            index("sweeps", &["request_key"]).unique().take(),
            index("waits", &["fate"]).and_where(Expr::col("fate").is_not_null()).take(),
            index("waits", &["awaited", "any_end", "fate"]),
            index("uploads", &["owner", "code"]),
            index("uploads", &["use_time"]),
            index("labels", &["task_seq"]),
            index("labels", &["owner", "key", "value", "task_seq"]),
            index("labels", &["vc", "key", "value", "task_seq"]),
            index("events", &["task_seq", "seq"]),
            index("events", &["owner", "seq"]),
            index("events", &["vc", "seq"]),
            index("spans", &["end_time", "seq"]),
            index("spans", &["vc", "end_time"]),
            index("commands", &["state"]),
            index("commands", &["task_id", "request_id"]).unique().take(),
            index("passes", &["expire_time"]),
            index("directory", &["revision"]),
            index("audit", &["vc", "seq"]),
            index("audit", &["user_name", "seq"]),
        ];
        create(manager, tables, indexes).await?;
        if manager.get_database_backend() == sea_orm::DbBackend::Sqlite {
            manager.get_connection().execute_unprepared(SQLITE_STATISTICS).await?;
        }
        Ok(())
    }
}
