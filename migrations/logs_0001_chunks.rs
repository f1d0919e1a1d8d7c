//! What is bulky: logs, what jobs report, and uploaded code. `store::entities` says what each column holds.

use sea_orm_migration::{prelude::*, schema::*};

use super::{create, index, table};

#[derive(DeriveMigrationName)]
pub struct Migration;

#[async_trait::async_trait]
impl MigrationTrait for Migration {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        let chunks = [
            uuid("task_id"),
            big_integer("end_offset"),
            integer("attempt"),
            text("replica"),
            integer("kind"),
            big_integer("size"),
            big_integer("lines"),
            big_integer("last_time"),
            blob("body"),
        ];
        let sources = [
            uuid("task_id"),
            integer("attempt"),
            text("replica"),
            boolean("complete"),
            blob("position"),
            blob("pending"),
        ];
        let points = [
            uuid("task_id"),
            text("name"),
            big_integer("step"),
            integer("attempt"),
            double_null("value"),
            double("weight"),
            integer("replicas"),
            big_integer("time"),
        ];
        let tables = vec![
            table("log_chunks", &["task_id", "end_offset"], chunks),
            table("log_sources", &["task_id", "attempt", "replica"], sources),
            table(
                "reporters",
                &["task_id", "attempt", "replica"],
                [uuid("task_id"), integer("attempt"), text("replica"), big_integer("step"), text("names")],
            ),
            table(
                "series",
                &["task_id", "name"],
                [uuid("task_id"), text("name"), integer("reduction"), big_integer("points")],
            ),
            table("points", &["task_id", "name", "step"], points),
            table(
                "checkpoints",
                &["task_id", "path"],
                [
                    uuid("task_id"),
                    text("path"),
                    boolean("reported"),
                    boolean("from_state_file"),
                    integer("attempt"),
                    big_integer_null("step"),
                    big_integer("time"),
                ],
            ),
            table("code_chunks", &["upload", "number"], [uuid("upload"), integer("number"), blob("body")]),
        ];
        let indexes = vec![
            index("log_chunks", &["task_id", "attempt", "end_offset"]),
            index("log_chunks", &["task_id", "last_time"]),
        ];
        create(manager, tables, indexes).await
    }
}
