//! Logs as compressed chunks, and how far each replica's output has been collected.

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
        let sources = [uuid("task_id"), integer("attempt"), text("replica"), boolean("complete"), blob("position")];
        let tables = vec![
            table("log_chunks", &["task_id", "end_offset"], chunks),
            table("log_sources", &["task_id", "attempt", "replica"], sources),
        ];
        let indexes = vec![
            index("log_chunks", &["task_id", "attempt", "end_offset"]),
            index("log_chunks", &["task_id", "last_time"]),
        ];
        create(manager, tables, indexes).await
    }
}
