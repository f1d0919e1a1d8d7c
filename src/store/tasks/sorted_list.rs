//! Lists tasks in another order than that of their submission.
//!
//! An index for each order would slow every submission. So the matching tasks are read as an ordinary list and sorted
//! in memory, and a list that is too long for that is refused.

use std::cmp::Reverse;

use prost::Message;

use super::list::{TaskListQuery, TaskPage};
use crate::{
    clock,
    domain::{
        Error, Result,
        base::time,
        tenancy::access::{Permit, VisibleTasks},
    },
    proto::{Task, TaskOrder},
    store::Store,
};

const MAX_SORTED_TASKS: u64 = 10_000;
const MAX_SORTED_BYTES: u64 = 64 << 20;

/// Sorts `tasks`, and keeps tasks that are equal in `order` in the order that they had.
fn sort_tasks(tasks: &mut [Task], order: TaskOrder) {
    let now = clock::now();
    match order {
        TaskOrder::Unspecified => {}
        TaskOrder::Name => tasks.sort_by(|left, right| left.name.cmp(&right.name)),
        TaskOrder::Started => tasks.sort_by_key(|task| Reverse(time::from_proto(task.start_time))),
        TaskOrder::Ended => tasks.sort_by_key(|task| Reverse(time::from_proto(task.end_time))),
        TaskOrder::Duration => tasks.sort_by_cached_key(|task| Reverse(task.run_time(now))),
        TaskOrder::Gpus => {
            tasks.sort_by_cached_key(|task| Reverse(task.spec.as_ref().map(|spec| spec.total_requested().gpus)))
        }
        TaskOrder::Priority => tasks.sort_by_key(|task| Reverse(task.priority)),
    }
}

impl Store {
    /// Works as `list_tasks` does, but in `order`. The cursor of such a list is the number of tasks on earlier pages.
    pub async fn list_sorted_tasks(
        &self,
        permit: &Permit<VisibleTasks>,
        query: &TaskListQuery,
        order: TaskOrder,
    ) -> Result<TaskPage> {
        let whole_list = TaskListQuery {
            before_seq: None,
            max_rows: MAX_SORTED_TASKS,
            max_bytes: MAX_SORTED_BYTES,
            ..query.clone()
        };
        let TaskPage { mut tasks, next_cursor, .. } = self.list_tasks(permit, &whole_list).await?;
        if next_cursor.is_some() {
            return Err(Error::refused(format!(
                "the list is too long to sort, since the limit is {MAX_SORTED_TASKS} tasks; filter it by time, state \
                 or sweep"
            )));
        }
        sort_tasks(&mut tasks, order);

        let task_count = tasks.len();
        let offset = query.before_seq.unwrap_or(0) as usize;
        let mut page = Vec::new();
        let mut bytes = 0;
        for task in tasks.into_iter().skip(offset).take(query.max_rows as usize) {
            bytes += task.encoded_len() as u64;
            if bytes > query.max_bytes && !page.is_empty() {
                break;
            }
            page.push(task);
        }
        let next_offset = Some(offset + page.len()).filter(|next| *next < task_count);
        Ok(TaskPage { tasks: page, next_cursor: next_offset.map(|next| next as i64), last_seq: None })
    }
}
