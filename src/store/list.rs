//! Pages of tasks, newest first. Each query walks one index from the page's key, so history costs nothing.

use std::collections::{BTreeMap, BTreeSet};

use sea_orm::{
    ColumnTrait, ConnectionTrait, EntityTrait, QueryFilter, QueryOrder,
    sea_query::{self, Expr, ExprTrait, Order, SelectStatement},
};

use super::{
    Store,
    entities::{label, task},
};
use crate::{
    domain::{
        Error, Result,
        access::{Permit, Visible},
    },
    proto::{Task, TaskKind, TaskState},
};

#[derive(Debug, Clone, Default)]
pub struct Query {
    pub kind: Option<TaskKind>,
    /// Any of these; empty for all.
    pub states: BTreeSet<TaskState>,
    pub labels: BTreeMap<String, String>,
    /// The `next` of the page before.
    pub before: Option<i64>,
    pub max_rows: u64,
    /// A page holds at least one task, however large.
    pub max_bytes: u64,
}

pub struct Page {
    pub tasks: Vec<Task>,
    pub next: Option<i64>,
}

impl Store {
    pub async fn list(&self, permit: &Permit<Visible>, query: &Query) -> Result<Page> {
        // An index is in order only within one state, so each state gets its own walk.
        let states: Vec<_> =
            if query.states.is_empty() { vec![None] } else { query.states.iter().copied().map(Some).collect() };
        let mut sizes = BTreeMap::new();
        for state in states {
            for row in self.0.readers.query_all(&keys(query, permit.subject(), state)).await? {
                sizes.insert(row.try_get_by_index::<i64>(0)?, row.try_get_by_index::<i64>(1)?.unsigned_abs());
            }
        }
        let mut bytes = 0;
        let fits = |(position, (_, size)): &(usize, (&i64, &u64))| {
            bytes += **size;
            *position == 0 || (*position < query.max_rows as usize && bytes <= query.max_bytes)
        };
        let page: Vec<i64> = sizes.iter().rev().enumerate().take_while(fits).map(|(_, (seq, _))| *seq).collect();
        let next = page.last().copied().filter(|_| page.len() < sizes.len());

        let rows = task::Entity::find().filter(task::Column::Seq.is_in(page)).order_by_desc(task::Column::Seq);
        let mut tasks = Vec::new();
        for row in rows.all(&self.0.readers).await? {
            match self.settle(row).await {
                // Its state may have changed since the keys were read.
                Ok(task) if query.states.is_empty() || query.states.contains(&task.state()) => tasks.push(task),
                Ok(_) | Err(Error::NotFound(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Page { tasks, next })
    }
}

/// The `seq` and `size` of one more task than a page may hold.
fn keys(query: &Query, visible: &Visible, state: Option<TaskState>) -> SelectStatement {
    let column = |column: task::Column| Expr::col((task::Entity, column));
    let labelled = |key: &str, value: &str| label::Column::Key.eq(key).and(label::Column::Value.eq(value));
    let label_seq = || Expr::col((label::Entity, label::Column::TaskSeq));
    let mut select = sea_query::Query::select();
    select.exprs([column(task::Column::Seq), column(task::Column::Size)]);

    // Ended tasks pile up, so a label is the better guide among them. Other states are small by themselves.
    let mut labels = query.labels.iter();
    let guide = if state.is_none_or(TaskState::has_ended) { labels.next() } else { None };
    let seq = if let Some((key, value)) = guide {
        // SQLite keeps the order of a CROSS JOIN; PostgreSQL goes by its statistics.
        select.from(label::Entity).cross_join(task::Entity);
        select.and_where(labelled(key, value)).and_where(column(task::Column::Seq).eq(label_seq()));
        label_seq()
    } else {
        select.from(task::Entity);
        column(task::Column::Seq)
    };
    for (key, value) in labels {
        let mut has = sea_query::Query::select();
        has.expr(Expr::cust("1")).from(label::Entity);
        select.and_where(Expr::exists(
            has.and_where(labelled(key, value)).and_where(label_seq().eq(column(task::Column::Seq))).take(),
        ));
    }
    select
        .and_where_option(query.before.map(|before| seq.clone().lt(before)))
        .and_where_option(visible.owner.as_ref().map(|owner| task::Column::Owner.eq(owner)))
        .and_where_option(state.map(|state| task::Column::State.eq(i32::from(state))))
        .and_where_option(query.kind.map(|kind| task::Column::Kind.eq(i32::from(kind))))
        .order_by_expr(seq, Order::Desc)
        .limit(query.max_rows + 1)
        .take()
}

#[cfg(test)]
mod tests {
    use sea_orm::DbBackend;

    use super::*;
    use crate::store::Database;

    #[tokio::test]
    async fn every_list_walks_an_index_in_order() {
        let folder = tempfile::tempdir().unwrap();
        let database = Database::Sqlite(folder.path().join("yard.db")).tasks().await.unwrap().readers;
        for labels in 0..3 {
            for owner in [None, Some("ana".to_owned())] {
                for state in [None, Some(TaskState::Running), Some(TaskState::Failed)] {
                    let labels = (0..labels).map(|n| (n.to_string(), "v".to_owned())).collect();
                    let query =
                        Query { labels, kind: Some(TaskKind::Job), before: Some(9), max_rows: 9, ..Query::default() };
                    let mut statement =
                        DbBackend::Sqlite.build(&keys(&query, &Visible { owner: owner.clone() }, state));
                    statement.sql.insert_str(0, "EXPLAIN QUERY PLAN ");
                    for step in database.query_all_raw(statement).await.unwrap() {
                        let step: String = step.try_get("", "detail").unwrap();
                        assert!(
                            !step.contains("SCAN") && !step.contains("TEMP"),
                            "{step}: {query:?} {owner:?} {state:?}"
                        );
                    }
                }
            }
        }
    }
}
