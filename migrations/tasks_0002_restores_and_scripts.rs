//! Adds what notices a restore, the bounds for servers whose clocks differ, and the spec as it was submitted.
//! It also rewrites stored scripts, which a shell now runs with `-e`.

use prost::{Message, Name};
use sea_orm::ConnectionTrait;
use sea_orm_migration::{prelude::*, schema::*};

use crate::proto::{Reason, TaskSpec, TaskState, Template, VirtualCluster};

/// Makes a script go on after a failed command. It also turns a `#!` line into a comment, and moves no line.
const OLD_SCRIPT_BEHAVIOUR: &str = "set +e; ";
const TASKS_PER_QUERY: u64 = 500;
const MEASURE_CLOCK_LAG: &str = "UPDATE installation SET
    latest_create_nanos = coalesce((SELECT max(create_nanos) FROM tasks), 0),
    clock_lag_nanos = coalesce((SELECT max(latest - create_nanos) FROM
        (SELECT create_nanos, max(create_nanos) OVER (ORDER BY seq) AS latest FROM tasks) AS times), 0)";

#[derive(DeriveMigrationName)]
pub struct Migration;

#[async_trait::async_trait]
impl MigrationTrait for Migration {
    async fn up(&self, manager: &SchemaManager) -> Result<(), DbErr> {
        let columns = [
            ("installation", boolean("is_backup").default(false).take()),
            ("installation", big_integer_null("restore_time")),
            ("installation", big_integer_null("last_backup_event")),
            ("installation", big_integer("latest_create_nanos").default(0).take()),
            ("installation", big_integer("clock_lag_nanos").default(0).take()),
            ("tasks", blob_null("submitted_spec")),
        ];
        for (table, column) in columns {
            manager.alter_table(Table::alter().table(table).add_column(column).take()).await?;
        }
        let connection = manager.get_connection();
        connection.execute_unprepared(MEASURE_CLOCK_LAG).await?;
        let uncharge = Query::update()
            .table("tasks")
            .value("charge", 0i64)
            .and_where(Expr::col("state").eq(i32::from(TaskState::Queued)))
            .and_where(Expr::col("reason").eq(i32::from(Reason::ExceedsCapacity)))
            .take();
        connection.execute(&uncharge).await?;

        rewrite_unfinished_tasks(connection).await?;
        rewrite_entries(connection, |template: &mut Template| template.spec.iter_mut().collect()).await?;
        rewrite_entries(connection, |vc: &mut VirtualCluster| {
            vc.defaults.iter_mut().flat_map(|defaults| &mut defaults.job).collect()
        })
        .await
    }
}

/// Returns whether the spec has a script.
fn keep_script_behaviour(spec: &mut TaskSpec) -> bool {
    spec.script.as_mut().map(|script| script.insert_str(0, OLD_SCRIPT_BEHAVIOUR)).is_some()
}

/// A task that has ended never runs again, so its spec stays as it ran. A damaged spec stays as it is.
async fn rewrite_unfinished_tasks(connection: &impl ConnectionTrait) -> Result<(), DbErr> {
    let unfinished = [TaskState::Unapproved, TaskState::Queued, TaskState::Paused].into_iter().chain(TaskState::LIVE);
    for state in unfinished {
        let mut last_seq = 0i64;
        loop {
            let page = Query::select()
                .columns(["seq", "spec"])
                .from("tasks")
                .and_where(Expr::col("state").eq(i32::from(state)))
                .and_where(Expr::col("seq").gt(last_seq))
                .order_by("seq", Order::Asc)
                .limit(TASKS_PER_QUERY)
                .take();
            let rows = connection.query_all(&page).await?;
            if rows.is_empty() {
                break;
            }
            for row in rows {
                last_seq = row.try_get("", "seq")?;
                let Ok(mut spec) = TaskSpec::decode(&row.try_get::<Vec<u8>>("", "spec")?[..]) else { continue };
                if keep_script_behaviour(&mut spec) {
                    let mut update = Query::update();
                    update.table("tasks").value("spec", spec.encode_to_vec()).and_where(Expr::col("seq").eq(last_seq));
                    connection.execute(&update).await?;
                }
            }
        }
    }
    Ok(())
}

/// Rewrites the scripts in the specs that `specs_of` finds in each directory entry of the type `M`.
async fn rewrite_entries<M: Name + Default>(
    connection: &impl ConnectionTrait,
    specs_of: fn(&mut M) -> Vec<&mut TaskSpec>,
) -> Result<(), DbErr> {
    let is_of_kind = Expr::col("kind").eq(M::NAME);
    let entries = Query::select()
        .columns(["key", "body"])
        .from("directory")
        .and_where(is_of_kind.clone())
        .and_where(Expr::col("body").is_not_null())
        .take();
    for row in connection.query_all(&entries).await? {
        let Ok(mut entry) = M::decode(&row.try_get::<Vec<u8>>("", "body")?[..]) else { continue };
        let script_count = specs_of(&mut entry).into_iter().map(keep_script_behaviour).filter(|has| *has).count();
        if script_count > 0 {
            let update = Query::update()
                .table("directory")
                .value("body", entry.encode_to_vec())
                .and_where(is_of_kind.clone())
                .and_where(Expr::col("key").eq(row.try_get::<String>("", "key")?))
                .take();
            connection.execute(&update).await?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{domain::fixtures::message_from_json, store::migrations::Tasks};

    #[tokio::test]
    async fn the_scripts_of_templates_and_defaults_keep_their_behaviour() {
        let connection = sea_orm::Database::connect("sqlite::memory:").await.unwrap();
        Tasks::up(&connection, Some(1)).await.unwrap();
        let template: Template = message_from_json(serde_json::json!({"spec": {"script": "#!/bin/bash\nmake"}}));
        let vc: VirtualCluster = message_from_json(serde_json::json!({"defaults": {"job": {"script": "make"}}}));
        for (kind, body) in [(Template::NAME, template.encode_to_vec()), (VirtualCluster::NAME, vc.encode_to_vec())] {
            let mut insert = Query::insert();
            insert.into_table("directory").columns(["kind", "key", "revision", "body"]);
            connection.execute(insert.values_panic([kind.into(), "a".into(), 1.into(), body.into()])).await.unwrap();
        }
        Tasks::up(&connection, None).await.unwrap();
        let bodies = Query::select().column("body").from("directory").order_by("kind", Order::Asc).take();
        let rows = connection.query_all(&bodies).await.unwrap();
        let body = |index: usize| rows[index].try_get::<Vec<u8>>("", "body").unwrap();
        assert_eq!(Template::decode(&body(0)[..]).unwrap().spec.unwrap().script(), "set +e; #!/bin/bash\nmake");
        assert_eq!(
            VirtualCluster::decode(&body(1)[..]).unwrap().defaults.unwrap().job.unwrap().script(),
            "set +e; make"
        );
    }
}
