//! Adds a summary of each job's reports. `store::db::entities` says what each column holds.

use sea_orm_migration::{prelude::*, schema::*};

use super::table;

#[derive(DeriveMigrationName)]
pub struct Migration;

#[async_trait::async_trait]
impl MigrationTrait for Migration {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        let columns =
            [uuid("task_id"), boolean("has_several_step_counts"), big_integer("refused_count"), text("last_refusal")];
        manager.create_table(table("report_status", &["task_id"], columns)).await
    }
}
