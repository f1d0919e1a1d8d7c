//! Lists tasks in another order than that of their submission.
//!
//! An index for each order would slow every submission. So the database reads all tasks that match, and keeps the first
//! few in the order. It does so for each index scan of the list, and the results of the scans are merged here.

use std::{cmp::Reverse, collections::BTreeMap};

use sea_orm::{
    ConnectionTrait, DbBackend,
    sea_query::{Expr, ExprTrait, Func, Order},
};

use super::{
    list::{IndexScan, TaskListQuery, TaskPage, count_fitting_tasks, task_column},
    visibility::visible_partitions,
};
use crate::{
    clock,
    domain::{
        Result,
        tenancy::access::{Permit, VisibleTasks},
    },
    proto::TaskOrder,
    store::{Store, db::entities::task::Column},
};

/// A task's place in an order. An order uses either `number` or `name`, and the other is the same for all tasks.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct SortKey {
    /// A number such as the task's count of GPUs. The highest comes first.
    number: Reverse<i64>,
    name: String,
    /// The task's `seq`. The newest task comes first.
    seq: Reverse<i64>,
}

/// Returns the number by which `order` sorts, or `None` for the order of names. A task that lacks the number gets -1.
fn number_expression(order: TaskOrder) -> Option<Expr> {
    let or_else = |value: Expr, missing: i64| Expr::from(Func::coalesce([value, Expr::val(missing)]));
    let number = match order {
        TaskOrder::Unspecified | TaskOrder::Name => return None,
        TaskOrder::Started => task_column(Column::StartTime),
        TaskOrder::Ended => task_column(Column::EndTime),
        TaskOrder::Duration => {
            let running_time = Expr::val(clock::now().as_millisecond()).sub(task_column(Column::RunningSince));
            task_column(Column::RunTime).add(or_else(running_time, 0))
        }
        TaskOrder::Gpus => task_column(Column::Gpus),
        TaskOrder::Priority => task_column(Column::Priority),
    };
    Some(or_else(number, -1))
}

impl Store {
    /// Works as `list_tasks` does, but in `order`. The cursor of such a list is the number of tasks on earlier pages.
    pub async fn list_sorted_tasks(
        &self,
        permit: &Permit<VisibleTasks>,
        query: &TaskListQuery,
        order: TaskOrder,
    ) -> Result<TaskPage> {
        let offset = query.before_seq.unwrap_or(0).unsigned_abs();
        let whole_list = TaskListQuery { before_seq: None, ..query.clone() };
        let row_limit = Ord::min(offset + query.max_rows + 1, i64::MAX.unsigned_abs());
        let sizes = self.load_sizes_by_sort_key(permit, &whole_list, order, row_limit).await?;

        let following = Vec::from_iter(sizes.into_iter().skip(offset as usize).map(|(key, size)| (key.seq.0, size)));
        let count = count_fitting_tasks(query, following.iter().map(|(_, size)| *size));
        let seqs = Vec::from_iter(following[..count].iter().map(|(seq, _)| *seq));
        let mut tasks_by_seq = self.load_listed_tasks(query, &seqs).await?;
        Ok(TaskPage {
            tasks: seqs.iter().filter_map(|seq| tasks_by_seq.remove(seq)).collect(),
            next_cursor: (count < following.len()).then(|| offset as i64 + count as i64),
            last_seq: None,
        })
    }

    /// Returns a map from sort key to task size in bytes. The map has at least the first `count` matching tasks.
    async fn load_sizes_by_sort_key(
        &self,
        permit: &Permit<VisibleTasks>,
        query: &TaskListQuery,
        order: TaskOrder,
        count: u64,
    ) -> Result<BTreeMap<SortKey, u64>> {
        let readers = &self.inner.list_readers;
        let number = number_expression(order);
        // PostgreSQL must compare names by their bytes, as SQLite and the merge do.
        let name = match readers.get_database_backend() {
            DbBackend::Postgres => Expr::cust_with_expr(r#"$1 COLLATE "C""#, task_column(Column::Name)),
            _ => task_column(Column::Name),
        };
        let seqs = self.seqs_to_search(query).await?;

        let mut sizes = BTreeMap::new();
        for partition in &visible_partitions(permit, query.owner.as_deref(), query.vc) {
            for state in query.states_to_scan() {
                let scan = IndexScan::new(query, partition, state, &seqs);
                let mut select = scan.matching_keys_query(None);
                let direction = if number.is_some() { Order::Desc } else { Order::Asc };
                select.expr_as(number.clone().unwrap_or_else(|| name.clone()), "sort_key").clear_order_by();
                select
                    .order_by("sort_key", direction)
                    .order_by_expr(task_column(Column::Seq), Order::Desc)
                    .limit(count);

                for row in readers.query_all(&select).await? {
                    let seq = Reverse(row.try_get_by_index(0)?);
                    let key = match number {
                        Some(_) => SortKey { number: Reverse(row.try_get_by_index(2)?), name: String::new(), seq },
                        None => SortKey { number: Reverse(0), name: row.try_get_by_index(2)?, seq },
                    };
                    sizes.insert(key, row.try_get_by_index::<i64>(1)?.unsigned_abs());
                }
            }
        }
        Ok(sizes)
    }
}
