//! Updates many rows with few statements.
//!
//! Each row gets its own values, so the statement joins the table with a list of values:
//!
//! ```sql
//! UPDATE tasks SET state = new_values.column2
//! FROM (VALUES (1, 4), (7, 5)) AS new_values WHERE tasks.seq = new_values.column1
//! ```
//!
//! SQLite and PostgreSQL both name the columns of such a list `column1`, `column2` and so on.

use std::collections::BTreeMap;

use sea_orm::{
    ActiveModelTrait, ConnectionTrait, DbBackend, EntityTrait, Iterable, Statement,
    sea_query::{Alias, Expr, ExprTrait, IntoIden, Query, TableRef, ValueTuple},
};

use super::{bulk_insert::ROWS_PER_STATEMENT, pool::Transaction};
use crate::domain::Result;

/// The name of the list of values in a statement.
const VALUES_ALIAS: &str = "new_values";

/// A change to one row. In `expected` and `changes`, the columns that are not `Set` are ignored.
pub struct RowUpdate<A> {
    /// The values that the row must have now. They must include the row's primary key.
    pub expected: A,
    pub changes: A,
}

/// Returns the columns that are set in `model`.
pub(super) fn set_columns<A: ActiveModelTrait>(model: &A) -> impl Iterator<Item = <A::Entity as EntityTrait>::Column> {
    <A::Entity as EntityTrait>::Column::iter().filter(|column| model.get(*column).is_set())
}

/// Builds one statement for `updates`, which must not be empty and must all set the same columns.
fn update_statement<A: ActiveModelTrait>(backend: DbBackend, updates: &[RowUpdate<A>]) -> Statement {
    let expected_columns = Vec::from_iter(set_columns(&updates[0].expected));
    let changed_columns = Vec::from_iter(set_columns(&updates[0].changes));
    let to_values = |update: &RowUpdate<A>| {
        let expected = expected_columns.iter().map(|column| update.expected.get(*column).into_value());
        let changes = changed_columns.iter().map(|column| update.changes.get(*column).into_value());
        ValueTuple::Many(expected.chain(changes).flatten().collect())
    };

    let table = A::Entity::default();
    let mut statement = Query::update();
    let values = TableRef::ValuesList(updates.iter().map(to_values).collect(), VALUES_ALIAS.into_iden());
    statement.table(table).from(values);
    let mut value_columns = (1..).map(|number| Expr::col((VALUES_ALIAS, Alias::new(format!("column{number}")))));
    for (column, value) in expected_columns.iter().zip(&mut value_columns) {
        statement.and_where(Expr::col((table, *column)).eq(value));
    }
    statement.values(changed_columns.iter().copied().zip(value_columns));
    backend.build(&statement)
}

/// Puts the updates that set the same columns together, since they can share a statement. No group is empty.
pub(super) fn group_by_columns<A: ActiveModelTrait>(updates: Vec<RowUpdate<A>>) -> Vec<Vec<RowUpdate<A>>> {
    let mut updates_by_columns = BTreeMap::<_, Vec<_>>::new();
    for update in updates {
        let is_set = |column| (update.expected.get(column).is_set(), update.changes.get(column).is_set());
        let columns = Vec::from_iter(<A::Entity as EntityTrait>::Column::iter().map(is_set));
        updates_by_columns.entry(columns).or_default().push(update);
    }
    updates_by_columns.into_values().collect()
}

/// Builds the statements for `updates`. The number of rows in each statement is a power of two, so that a connection
/// can usually reuse a prepared statement.
fn update_statements<A: ActiveModelTrait>(backend: DbBackend, updates: Vec<RowUpdate<A>>) -> Vec<Statement> {
    let mut statements = Vec::new();
    for updates in group_by_columns(updates) {
        let mut remaining = updates.as_slice();
        while let Some(exponent) = Ord::min(remaining.len(), ROWS_PER_STATEMENT).checked_ilog2() {
            let (next, rest) = remaining.split_at(1 << exponent);
            statements.push(update_statement(backend, next));
            remaining = rest;
        }
    }
    statements
}

/// Applies `updates`, each to a different row. Returns how many rows had their expected values and so were changed.
pub async fn update_rows<A: ActiveModelTrait>(transaction: &Transaction, updates: Vec<RowUpdate<A>>) -> Result<u64> {
    let mut changed_count = 0;
    for statement in update_statements(transaction.get_database_backend(), updates) {
        changed_count += transaction.execute_raw(statement).await?.rows_affected();
    }
    Ok(changed_count)
}

#[cfg(test)]
mod tests {
    use sea_orm::{QueryOrder, Set};

    use super::*;
    use crate::store::{
        Database,
        db::{
            bulk_insert::insert_rows,
            entities::{attempt, audit_record, task},
        },
    };

    #[tokio::test]
    async fn each_row_gets_its_own_values_unless_it_differs_from_what_was_expected() {
        let folder = tempfile::tempdir().unwrap();
        let pools = Database::Sqlite(folder.path().join("yard.db")).connect_task_database(None).await.unwrap();
        let transaction = pools.writer.begin_write().await.unwrap();
        let old_row = |seq| audit_record::Model { seq, vc: Some(0), user_name: "ana".into(), body: vec![0] };
        insert_rows(&transaction, (0..700).map(old_row).collect()).await.unwrap();

        // Every seventh update expects another user, and only every second update sets `vc`.
        let update = |seq: i64| {
            let user_name = Set(if seq % 7 == 0 { "ben" } else { "ana" }.to_owned());
            let mut changes = audit_record::ActiveModel { body: Set(seq.to_le_bytes().into()), ..Default::default() };
            if seq % 2 == 0 {
                changes.vc = Set(None);
            }
            RowUpdate {
                expected: audit_record::ActiveModel { seq: Set(seq), user_name, ..Default::default() },
                changes,
            }
        };
        // Each half has 350 rows, which are 256 + 64 + 16 + 8 + 4 + 2.
        assert_eq!(update_statements(DbBackend::Sqlite, (0..700).map(update).collect()).len(), 12);
        assert_eq!(update_rows(&transaction, (0..700).map(update).collect()).await.unwrap(), 600);

        let rows = audit_record::Entity::find().order_by_asc(audit_record::Column::Seq).all(&transaction).await;
        for (seq, row) in (0..700_i64).zip(rows.unwrap()) {
            let expected = match (seq % 7, seq % 2) {
                (0, _) => (Some(0), vec![0]),
                (_, 0) => (None, seq.to_le_bytes().into()),
                _ => (Some(0), seq.to_le_bytes().into()),
            };
            assert_eq!((row.vc, row.body), expected, "row {seq}");
        }
    }

    #[tokio::test]
    async fn no_update_of_tasks_or_attempts_scans_its_table() {
        let folder = tempfile::tempdir().unwrap();
        let pools = Database::Sqlite(folder.path().join("yard.db")).connect_task_database(None).await.unwrap();
        let task_update = |seq| RowUpdate {
            expected: task::ActiveModel { seq: Set(seq), version: Set(1), ..Default::default() },
            changes: task::ActiveModel { version: Set(2), ..Default::default() },
        };
        let attempt_update = |number| RowUpdate {
            expected: attempt::ActiveModel {
                task_id: Set(uuid::Uuid::nil()),
                number: Set(number),
                ..Default::default()
            },
            changes: attempt::ActiveModel { outcome: Set(None), ..Default::default() },
        };

        // These 511 updates make one statement of each size.
        for (table, statements) in [
            ("tasks", update_statements(DbBackend::Sqlite, (0..511).map(task_update).collect())),
            ("attempts", update_statements(DbBackend::Sqlite, (0..511).map(attempt_update).collect())),
        ] {
            for mut statement in statements {
                statement.sql.insert_str(0, "EXPLAIN QUERY PLAN ");
                let steps = pools.readers.query_all_raw(statement).await.unwrap();
                let plan = String::from_iter(steps.iter().map(|step| step.try_get::<String>("", "detail").unwrap()));
                assert!(plan.contains(&format!("SEARCH {table} USING")) && !plan.contains("AUTOMATIC"), "{plan}");
            }
        }
    }
}
