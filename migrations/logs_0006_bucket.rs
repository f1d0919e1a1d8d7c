//! Lets the text of logs be in a bucket. `store::db::entities` says what each column holds.

use sea_orm_migration::{prelude::*, schema::*};

use super::{create, index, table};

#[derive(DeriveMigrationName)]
pub struct Migration;

#[async_trait::async_trait]
impl MigrationTrait for Migration {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        for (table, column) in [
            ("log_chunks", uuid_null("object_id")),
            ("log_chunks", integer("object_start").default(0).take()),
            ("log_chunks", integer("object_end").default(0).take()),
            ("log_sources", boolean("is_in_bucket").default(false).take()),
        ] {
            manager.alter_table(Table::alter().table(table).add_column(column).take()).await?;
        }
        let objects = table("log_objects", &["task_id", "id"], [uuid("task_id"), uuid("id"), boolean("may_be_unused")]);
        let indexes = vec![
            index("log_sources", &["is_in_bucket", "task_id", "attempt"]),
            index("log_objects", &["may_be_unused"]),
        ];
        create(manager, vec![objects], indexes).await
    }
}
