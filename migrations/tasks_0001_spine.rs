//! Tasks, their attempts and events, and who may call. `store::entities` says what each column holds.

use sea_orm_migration::{prelude::*, schema::*};

use super::{create, index, table};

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
            text("owner"),
            integer("state"),
            integer("reason"),
            big_integer("version"),
            text_null("request_id"),
            big_integer("gpus"),
            big_integer("cpu_millis"),
            big_integer("memory_bytes"),
            big_integer("replicas"),
            big_integer_null("retry_time"),
            big_integer("size"),
            blob("request_digest"),
            blob("status"),
            blob("spec"),
        ];
        let tables = vec![
            table("installation", &["row"], [integer("row"), uuid("id"), big_integer("last_event")]),
            table("users", &["name"], [text("name"), boolean("is_admin")]),
            table("tokens", &["hash"], [blob("hash"), text("user_name")]),
            table("tasks", &["seq"], tasks),
            table("labels", &["key", "value", "task_seq"], [text("key"), text("value"), big_integer("task_seq")]),
            table(
                "attempts",
                &["task_id", "number"],
                [uuid("task_id"), integer("number"), blob_null("outcome"), blob("intent")],
            ),
            table(
                "events",
                &["seq"],
                [big_integer("seq"), uuid("task_id"), text("owner"), integer("kind"), blob("body")],
            ),
            table("deleted_tasks", &["id"], [uuid("id")]),
        ];
        let indexes = vec![
            index("tasks", &["id"]).unique().take(),
            index("tasks", &["owner", "request_id"]).unique().take(),
            index("tasks", &["state", "seq"]),
            index("tasks", &["owner", "seq"]),
            index("tasks", &["owner", "state", "seq"]),
            index("labels", &["task_seq"]),
            index("events", &["task_id", "seq"]),
            index("events", &["owner", "seq"]),
        ];
        create(manager, tables, indexes).await
    }
}
