//! Adds the queue of notifications. `store::db::entities` says what each column holds.

use sea_orm::ConnectionTrait;
use sea_orm_migration::{prelude::*, schema::*};

use super::{create, index, table};

#[derive(DeriveMigrationName)]
pub struct Migration;

#[async_trait::async_trait]
impl MigrationTrait for Migration {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        for column in ["notified_event", "notified_quarantine_nanos", "last_delivery"] {
            let column = big_integer(column).default(0).take();
            manager.alter_table(Table::alter().table("installation").add_column(column).take()).await?;
        }
        // Nobody has asked to be told about the events that exist already.
        let skip_events = Query::update().table("installation").value("notified_event", Expr::col("last_event")).take();
        manager.get_connection().execute(&skip_events).await?;

        let columns = [
            uuid("id"),
            big_integer("seq"),
            text("channel"),
            text("channel_owner"),
            boolean("is_pending"),
            boolean("has_error"),
            big_integer("create_time"),
            uuid_null("task_id"),
            big_integer("task_vc"),
            blob("status"),
            blob("notification"),
        ];
        let indexes = vec![
            index("deliveries", &["is_pending", "channel", "seq"]),
            index("deliveries", &["channel_owner", "seq"]),
            index("deliveries", &["create_time"]),
        ];
        create(manager, vec![table("deliveries", &["id"], columns)], indexes).await
    }
}
