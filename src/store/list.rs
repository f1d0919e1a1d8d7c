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

/// No index serves a label together with another condition. Past so many candidates, a page ends short.
const MAX_EXAMINED: u64 = 2000;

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
        let (mut sizes, mut floor) = (BTreeMap::new(), None);
        for state in states {
            let walk = Walk { query, visible: permit.subject(), state };
            if !query.labels.is_empty() {
                let limit = self.0.readers.query_one(&walk.guide().0.offset(MAX_EXAMINED - 1).limit(1).take()).await?;
                floor = Ord::max(floor, limit.map(|row| row.try_get_by_index::<i64>(0)).transpose()?);
            }
            for row in self.0.readers.query_all(&walk.keys(floor)).await? {
                sizes.insert(row.try_get_by_index::<i64>(0)?, row.try_get_by_index::<i64>(1)?.unsigned_abs());
            }
        }
        let sizes = sizes.split_off(&floor.unwrap_or(0));
        let mut bytes = 0;
        let fits = |(position, (_, size)): &(usize, (&i64, &u64))| {
            bytes += **size;
            *position == 0 || (*position < query.max_rows as usize && bytes <= query.max_bytes)
        };
        let page: Vec<i64> = sizes.iter().rev().enumerate().take_while(fits).map(|(_, (seq, _))| *seq).collect();
        let next = page.last().copied().filter(|_| page.len() < sizes.len()).or(floor);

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

/// One pass down one index.
struct Walk<'a> {
    query: &'a Query,
    visible: &'a Visible,
    state: Option<TaskState>,
}

fn column(column: task::Column) -> Expr {
    Expr::col((task::Entity, column))
}

fn label_seq() -> Expr {
    Expr::col((label::Entity, label::Column::TaskSeq))
}

fn labelled((key, value): (&String, &String)) -> Expr {
    label::Column::Key.eq(key).and(label::Column::Value.eq(value))
}

impl Walk<'_> {
    /// Ended tasks pile up, so a label is the better guide among them. Other states are small by themselves.
    fn guiding_label(&self) -> Option<(&String, &String)> {
        self.query.labels.first_key_value().filter(|_| self.state.is_none_or(TaskState::has_ended))
    }

    fn owner_and_state(&self, select: &mut SelectStatement) {
        select.and_where_option(self.visible.owner.as_ref().map(|owner| task::Column::Owner.eq(owner)));
        select.and_where_option(self.state.map(|state| task::Column::State.eq(i32::from(state))));
    }

    /// The `seq` of each candidate in order, from the index alone; and the column that it comes from.
    fn guide(&self) -> (SelectStatement, Expr) {
        let mut select = sea_query::Query::select();
        let seq = if let Some(label) = self.guiding_label() {
            select.from(label::Entity).and_where(labelled(label));
            label_seq()
        } else {
            self.owner_and_state(select.from(task::Entity));
            column(task::Column::Seq)
        };
        select.expr(seq.clone()).and_where_option(self.query.before.map(|before| seq.clone().lt(before)));
        (select.order_by_expr(seq.clone(), Order::Desc).take(), seq)
    }

    /// The `seq` and `size` of one more task than a page may hold, none of them below `floor`.
    fn keys(&self, floor: Option<i64>) -> SelectStatement {
        let (mut select, seq) = self.guide();
        let guided = self.guiding_label().is_some();
        if guided {
            // SQLite keeps the order of a CROSS JOIN; PostgreSQL goes by its statistics.
            self.owner_and_state(select.cross_join(task::Entity).and_where(column(task::Column::Seq).eq(label_seq())));
        }
        for label in self.query.labels.iter().skip(guided.into()) {
            let mut has = sea_query::Query::select();
            has.expr(Expr::cust("1")).from(label::Entity).and_where(labelled(label));
            select.and_where(Expr::exists(has.and_where(label_seq().eq(column(task::Column::Seq))).take()));
        }
        select
            .expr(column(task::Column::Size))
            .and_where_option(floor.map(|floor| seq.gte(floor)))
            .and_where_option(self.query.kind.map(|kind| task::Column::Kind.eq(i32::from(kind))))
            .limit(self.query.max_rows + 1)
            .take()
    }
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
                    let mut statement = DbBackend::Sqlite.build(
                        &Walk { query: &query, visible: &Visible { owner: owner.clone() }, state }.keys(Some(1)),
                    );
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
