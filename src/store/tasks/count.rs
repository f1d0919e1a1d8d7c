//! Counts the tasks in each state, with the same index scans as a list.

use std::collections::HashSet;

use sea_orm::ConnectionTrait;

use super::{
    list::{IndexScan, TaskListQuery},
    visibility::visible_partitions,
};
use crate::{
    domain::{
        Result,
        tenancy::access::{Permit, VisibleTasks},
    },
    proto::StateCount,
    store::Store,
};

/// Counting stops at this many tasks in one state, so that the time of a count does not grow with history.
const MAX_COUNT: u64 = 10_000;

impl Store {
    /// Counts the tasks that match `query` and that the caller may see, for each of the query's states.
    pub async fn count_tasks(&self, permit: &Permit<VisibleTasks>, query: &TaskListQuery) -> Result<Vec<StateCount>> {
        let query = &TaskListQuery { max_rows: MAX_COUNT, ..query.clone() };
        let seqs = self.seqs_to_search(query).await?;
        let partitions = visible_partitions(permit, query.owner.as_deref(), query.vc);

        let mut counts = Vec::new();
        for &state in &query.states {
            // A task can be in several partitions, so the database cannot do the counting.
            let mut found = HashSet::<i64>::new();
            for partition in &partitions {
                let scan = IndexScan::new(query, partition, Some(state), &seqs);
                for row in self.inner.list_readers.query_all(&scan.matching_keys_query(None)).await? {
                    found.insert(row.try_get_by_index(0)?);
                }
            }
            let count = found.len() as u64;
            counts.push(StateCount {
                state: state.into(),
                count: count.min(MAX_COUNT) as i64,
                has_more: count > MAX_COUNT,
            });
        }
        Ok(counts)
    }
}
