//! Adds CPU, memory and labels to the record of usage, and lets audit records expire. `store::db::entities` says what
//! each column holds.

use sea_orm_migration::{prelude::*, schema::*};

#[derive(DeriveMigrationName)]
pub struct Migration;

#[async_trait::async_trait]
impl MigrationTrait for Migration {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        for (table, column) in [
            ("spans", big_integer("cpu_millis").default(0).take()),
            ("spans", big_integer("memory_bytes").default(0).take()),
            ("spans", text("labels").default("{}").take()),
            ("installation", big_integer("last_expired_record").default(0).take()),
        ] {
            manager.alter_table(Table::alter().table(table).add_column(column).take()).await?;
        }
        Ok(())
    }
}
