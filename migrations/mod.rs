//! The schema, for SQLite and PostgreSQL alike. Tasks and logs migrate apart, since on SQLite they are two files.

mod logs_0001_chunks;
mod logs_0002_report_status;
mod logs_0003_rungs;
mod logs_0004_activity_and_usage;
mod logs_0005_last_seen;
mod logs_0006_bucket;
mod tasks_0001_tables;
mod tasks_0002_restores_and_scripts;
mod tasks_0003_names_and_reruns;
mod tasks_0004_deliveries;
mod tasks_0005_usage_and_audit_retention;
mod tasks_0006_replicas_and_staged_pages;
mod tasks_0007_staged_references;

use sea_orm_migration::prelude::*;

pub struct Tasks;

impl MigratorTrait for Tasks {
    fn migrations() -> Vec<Box<dyn MigrationTrait>> {
        vec![
            Box::new(tasks_0001_tables::Migration),
            Box::new(tasks_0002_restores_and_scripts::Migration),
            Box::new(tasks_0003_names_and_reruns::Migration),
            Box::new(tasks_0004_deliveries::Migration),
            Box::new(tasks_0005_usage_and_audit_retention::Migration),
            Box::new(tasks_0006_replicas_and_staged_pages::Migration),
            Box::new(tasks_0007_staged_references::Migration),
        ]
    }

    fn migration_table_name() -> DynIden {
        "task_migrations".into_iden()
    }
}

pub struct Logs;

impl MigratorTrait for Logs {
    fn migrations() -> Vec<Box<dyn MigrationTrait>> {
        vec![
            Box::new(logs_0001_chunks::Migration),
            Box::new(logs_0002_report_status::Migration),
            Box::new(logs_0003_rungs::Migration),
            Box::new(logs_0004_activity_and_usage::Migration),
            Box::new(logs_0005_last_seen::Migration),
            Box::new(logs_0006_bucket::Migration),
        ]
    }

    fn migration_table_name() -> DynIden {
        "log_migrations".into_iden()
    }
}

fn table(
    name: &'static str,
    key: &[&'static str],
    columns: impl IntoIterator<Item = ColumnDef>,
) -> TableCreateStatement {
    let mut table = Table::create().table(name).take();
    for column in columns {
        table.col(column);
    }
    table.primary_key(&mut with_columns(Index::create(), key)).take()
}

fn index(table: &'static str, columns: &[&'static str]) -> IndexCreateStatement {
    with_columns(Index::create().name(format!("{table}_by_{}", columns.join("_"))).table(table).take(), columns)
}

fn with_columns(mut index: IndexCreateStatement, columns: &[&'static str]) -> IndexCreateStatement {
    for column in columns {
        index.col(*column);
    }
    index
}

async fn create(
    manager: &SchemaManager<'_>,
    tables: Vec<TableCreateStatement>,
    indexes: Vec<IndexCreateStatement>,
) -> Result<(), DbErr> {
    for table in tables {
        manager.create_table(table).await?;
    }
    for index in indexes {
        manager.create_index(index).await?;
    }
    Ok(())
}
