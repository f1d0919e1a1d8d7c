//! Adds the results by which a search stops trials early, and marks the jobs that continue another job's reports.
//! `store::db::entities` says what each column holds.

use sea_orm_migration::{prelude::*, schema::*};

use super::{create, index, table};

#[derive(DeriveMigrationName)]
pub struct Migration;

#[async_trait::async_trait]
impl MigrationTrait for Migration {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        let has_copied_reports = boolean("has_copied_reports").default(false).take();
        manager.alter_table(Table::alter().table("report_status").add_column(has_copied_reports).take()).await?;

        let columns = [
            uuid("task_id"),
            big_integer("step"),
            uuid("sweep_id"),
            double_null("value"),
            big_integer("better_trials"),
            big_integer("compared_trials"),
        ];
        let tables = vec![table("rung_results", &["task_id", "step"], columns)];
        create(manager, tables, vec![index("rung_results", &["sweep_id", "step", "value"])]).await
    }
}
