//! Adds the rows of live attempts' replicas, and the pages of staged sweeps. `store::db::entities` says what each
//! column holds.
//!
//! No task is rewritten. A status whose replicas have no rows holds the replicas itself, as every earlier status does.

use sea_orm_migration::{prelude::*, schema::*};

use super::{create, table};

#[derive(DeriveMigrationName)]
pub struct Migration;

#[async_trait::async_trait]
impl MigrationTrait for Migration {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        let staged_pages = [
            big_integer("first_seq"),
            uuid("sweep"),
            big_integer("vc"),
            text("owner"),
            integer("job_count"),
            big_integer("create_nanos"),
            blob("body"),
        ];
        let tables = vec![
            table("replicas", &["task_seq", "position"], [big_integer("task_seq"), integer("position"), blob("body")]),
            table("staged_pages", &["first_seq"], staged_pages),
        ];
        create(manager, tables, Vec::new()).await
    }
}
