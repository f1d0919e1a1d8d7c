//! Adds the tasks that the jobs of a staged page refer to. `store::db::entities` says what the column holds.

use sea_orm_migration::{prelude::*, schema::*};

#[derive(DeriveMigrationName)]
pub struct Migration;

#[async_trait::async_trait]
impl MigrationTrait for Migration {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        manager.alter_table(Table::alter().table("staged_pages").add_column(blob_null("referenced_ids")).take()).await
    }
}
