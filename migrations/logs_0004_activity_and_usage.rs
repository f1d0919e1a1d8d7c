//! Adds when each replica was last active, and what replicas are measured to use. `store::db::entities` says what each
//! column holds.

use sea_orm_migration::{prelude::*, schema::*};

use super::{create, table};

#[derive(DeriveMigrationName)]
pub struct Migration;

#[async_trait::async_trait]
impl MigrationTrait for Migration {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        for (table, column) in [("log_sources", "output_time"), ("reporters", "step_time")] {
            manager.alter_table(Table::alter().table(table).add_column(big_integer_null(column)).take()).await?;
        }

        let replica_usage = [
            uuid("task_id"),
            integer("attempt"),
            text("replica"),
            big_integer("vc"),
            text("owner"),
            text("node"),
            big_integer("expire_time"),
            blob("body"),
        ];
        let gpu_utilization = [
            big_integer("hour"),
            big_integer("vc"),
            text("owner"),
            text("gpu_type"),
            big_integer("measured_millis"),
            big_integer("busy_millis"),
        ];
        let tables = vec![
            table("replica_usage", &["task_id", "attempt", "replica"], replica_usage),
            table("gpu_utilization", &["hour", "vc", "owner", "gpu_type"], gpu_utilization),
        ];
        create(manager, tables, Vec::new()).await
    }
}
