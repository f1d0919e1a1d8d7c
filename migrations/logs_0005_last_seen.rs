//! Adds the time of each user's latest call. `store::db::entities` says what each column holds.

use sea_orm_migration::{prelude::*, schema::*};

use super::table;

#[derive(DeriveMigrationName)]
pub struct Migration;

#[async_trait::async_trait]
impl MigrationTrait for Migration {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        manager.create_table(table("last_seen", &["user_name"], [text("user_name"), big_integer("time")])).await
    }
}
