//! Lists tasks in pages, newest first, at a cost that does not grow with history.
//!
//! A task's `seq` is the number of its first event, so it grows in the order of submission. Every index that a list
//! scans is sorted by `seq`. A list first turns its cursor and its filters on time and sweep into a range of `seq`s. It
//! then scans one index for each requested state and each partition of the tasks that the caller may see
//! (`visibility.rs`). Last, it merges the `seq`s that the scans found, and loads only the tasks that fit the page.
//!
//! No index serves every filter. A search for the few notebooks among a million jobs examines `MAX_EXAMINED_ROWS`
//! candidates at a time, and after `SEARCH_TIME_LIMIT` returns a short page with a cursor from which to continue.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::{Range, RangeInclusive},
    time::{Duration, Instant},
};

use jiff::Timestamp;
use sea_orm::{
    ColumnTrait, ConnectionTrait, EntityTrait, QueryFilter, QuerySelect, sea_query,
    sea_query::{Expr, ExprTrait, Order, SelectStatement},
};

use super::visibility::{VisibilityPartition, visible_partitions};
use crate::{
    domain::{
        Error, Result,
        base::id::{TaskId, VcId},
        tenancy::access::{Permit, VisibleTasks},
    },
    proto::{Task, TaskKind, TaskState},
    store::{
        Store,
        db::{
            entities::{installation, label, sweep, task},
            padded_list::in_padded_list,
            text_search::{contains, contains_ignoring_case},
        },
        rows::{
            staged_jobs::hidden_seq_ranges,
            task_record::TaskRecordRow,
            tasks::{parameter_entry, unix_nanos},
        },
    },
};

/// No index serves every combination of conditions. One query examines at most this many candidates.
const MAX_EXAMINED_ROWS: u64 = 2000;
/// After this long, a search returns a short page, so that the call does not miss its deadline.
const SEARCH_TIME_LIMIT: Duration = Duration::from_secs(5);

/// The filters and limits of one page. A task must pass all filters that are set.
#[derive(Debug, Clone, Default)]
pub struct TaskListQuery {
    pub kind: Option<TaskKind>,
    pub owner: Option<String>,
    pub vc: Option<VcId>,
    pub sweep: Option<TaskId>,
    /// The task must be in one of these states. An empty set allows every state.
    pub states: BTreeSet<TaskState>,
    pub labels: BTreeMap<String, String>,
    /// The values that a job must have among its parameters in its sweep.
    pub parameters: BTreeMap<String, String>,
    pub name: Option<String>,
    pub name_contains: Option<String>,
    pub created_since: Option<Timestamp>,
    pub created_before: Option<Timestamp>,
    /// The `next_cursor` of the previous page.
    pub before_seq: Option<i64>,
    pub max_rows: u64,
    /// The most bytes of tasks on a page. A page still holds its first task, however large that is.
    pub max_bytes: u64,
}

impl TaskListQuery {
    /// Returns the state that each scan is limited to. An index on the state is sorted by `seq` only within one state,
    /// so each state gets its own scan.
    pub(super) fn states_to_scan(&self) -> Vec<Option<TaskState>> {
        if self.states.is_empty() { vec![None] } else { self.states.iter().copied().map(Some).collect() }
    }
}

/// Returns how many of the tasks with these sizes in bytes fit on one page.
pub(super) fn count_fitting_tasks(query: &TaskListQuery, sizes: impl Iterator<Item = u64>) -> usize {
    let mut bytes = 0;
    let fits = |(position, size): &(usize, u64)| {
        bytes += size;
        *position == 0 || (*position < query.max_rows as usize && bytes <= query.max_bytes)
    };
    sizes.enumerate().take_while(fits).count()
}

/// One page of a list. It may be short, or even empty, although more tasks follow.
pub struct TaskPage {
    pub tasks: Vec<Task>,
    /// The `before_seq` of the next page, or `None` at the end of the list.
    pub next_cursor: Option<i64>,
    /// The `seq` of the page's last task, from which a list of older tasks can go on.
    pub last_seq: Option<i64>,
}

/// The `seq`s in which a list looks for tasks.
pub(super) struct SearchedSeqs {
    pub range: Range<i64>,
    /// The parts of `range` to leave out, because they belong to sweeps that are not whole yet.
    pub hidden: Vec<RangeInclusive<i64>>,
}

impl Store {
    /// Returns one page of the tasks that match `query` and that the caller may see, newest first.
    pub async fn list_tasks(&self, permit: &Permit<VisibleTasks>, query: &TaskListQuery) -> Result<TaskPage> {
        let started = Instant::now();
        let mut seqs = self.seqs_to_search(query).await?;
        let mut sizes = BTreeMap::new();
        let lowest_examined = loop {
            let lowest_examined = self.search_seq_range(permit, query, &seqs, &mut sizes).await?;
            let is_full = sizes.len() as u64 >= query.max_rows || sizes.values().sum::<u64>() >= query.max_bytes;
            match lowest_examined {
                Some(lowest_examined) if !is_full && started.elapsed() < SEARCH_TIME_LIMIT => {
                    seqs.range.end = lowest_examined
                }
                lowest_examined => break lowest_examined,
            }
        };
        self.load_task_page(query, &sizes, lowest_examined).await
    }

    /// Returns the `seq`s of every task which the query's times, sweep and cursor allow.
    pub(super) async fn seqs_to_search(&self, query: &TaskListQuery) -> Result<SearchedSeqs> {
        let mut seqs = 0..query.before_seq.unwrap_or(i64::MAX);
        if query.created_since.is_some() || query.created_before.is_some() {
            let lag = installation::Entity::find().require_one(&self.inner.list_readers).await?.clock_lag_nanos;
            if let Some(since) = query.created_since {
                seqs.start = self.first_seq_since(unix_nanos(since), lag).await?.unwrap_or(i64::MAX);
            }
            if let Some(until) = query.created_before {
                seqs.end =
                    Ord::min(seqs.end, self.last_seq_until(unix_nanos(until), lag).await?.map_or(0, |seq| seq + 1));
            }
        }
        if let Some(id) = query.sweep {
            let sweep = sweep::Entity::find_by_id(id.0).one(&self.inner.list_readers).await?;
            let sweep_seqs = sweep.map_or(0..0, |sweep| sweep.first_seq..sweep.last_seq + 1);
            seqs = Ord::max(seqs.start, sweep_seqs.start)..Ord::min(seqs.end, sweep_seqs.end);
        }
        Ok(SearchedSeqs { range: seqs, hidden: hidden_seq_ranges(&self.inner.list_readers).await? })
    }

    /// Finds the newest matching tasks in a range of `seq`s, and adds each task's `seq` and size in bytes to `found`.
    ///
    /// If a scan stopped at `MAX_EXAMINED_ROWS`, returns the lowest `seq` that all scans have examined. Otherwise
    /// returns `None`.
    async fn search_seq_range(
        &self,
        permit: &Permit<VisibleTasks>,
        query: &TaskListQuery,
        seqs: &SearchedSeqs,
        found: &mut BTreeMap<i64, u64>,
    ) -> Result<Option<i64>> {
        let mut sizes = BTreeMap::new();
        let mut lowest_examined = None;
        for partition in &visible_partitions(permit, query.owner.as_deref(), query.vc) {
            for state in query.states_to_scan() {
                let scan = IndexScan::new(query, partition, state, seqs);
                if scan.has_unindexed_filter() {
                    let (mut candidates, _) = scan.candidate_query();
                    let last_candidate = candidates.offset(MAX_EXAMINED_ROWS - 1).limit(1).take();
                    let row = self.inner.list_readers.query_one(&last_candidate).await?;
                    let last_seq = row.map(|row| row.try_get_by_index::<i64>(0)).transpose()?;
                    lowest_examined = Ord::max(lowest_examined, last_seq);
                }
                for row in self.inner.list_readers.query_all(&scan.matching_keys_query(lowest_examined)).await? {
                    sizes.insert(row.try_get_by_index::<i64>(0)?, row.try_get_by_index::<i64>(1)?.unsigned_abs());
                }
            }
        }

        // The matches below `lowest_examined` are left out, because at least one scan did not get that far.
        found.extend(sizes.split_off(&lowest_examined.unwrap_or(0)));
        Ok(lowest_examined)
    }

    /// Reads as many of the newest tasks in `sizes` as a page holds. `sizes` maps each matching task's `seq` to its
    /// size in bytes.
    async fn load_task_page(
        &self,
        query: &TaskListQuery,
        sizes: &BTreeMap<i64, u64>,
        lowest_examined: Option<i64>,
    ) -> Result<TaskPage> {
        let count = count_fitting_tasks(query, sizes.values().rev().copied());
        let page = Vec::from_iter(sizes.keys().rev().take(count).copied());
        let next_cursor = page.last().copied().filter(|_| page.len() < sizes.len()).or(lowest_examined);
        let tasks = self.load_listed_tasks(query, &page).await?.into_values().rev().collect();
        Ok(TaskPage { tasks, next_cursor, last_seq: page.last().copied() })
    }

    /// Reads the tasks that have these `seq`s, and that still exist in one of the query's states.
    pub(super) async fn load_listed_tasks(&self, query: &TaskListQuery, seqs: &[i64]) -> Result<BTreeMap<i64, Task>> {
        let mut tasks = BTreeMap::new();
        for row in TaskRecordRow::load(&self.inner.list_readers, in_padded_list(task::Column::Seq, seqs)).await? {
            let seq = row.seq;
            match self.decode_or_fail_task(row).await {
                // The task's state may have changed since the index was scanned.
                Ok(task) if query.states.is_empty() || query.states.contains(&task.state()) => {
                    tasks.insert(seq, task);
                }
                Ok(_) | Err(Error::NotFound(_)) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(tasks)
    }

    /// Returns the lowest `seq` of a task that was created at `since` or later.
    ///
    /// Tasks are numbered in the order of their times, give or take `lag`, which is the largest difference seen between
    /// servers' clocks. So the lowest `seq` belongs to a task that was created at most `lag` after the earliest match.
    async fn first_seq_since(&self, since: i64, lag: i64) -> Result<Option<i64>> {
        let earliest =
            self.aggregate_created_between(ColumnTrait::min(&task::Column::CreateNanos), since, i64::MAX).await?;
        let Some(earliest) = earliest else { return Ok(None) };
        // Adding 0 makes the database use the index on the time, and not walk the primary key.
        self.aggregate_created_between(
            task_column(task::Column::Seq).add(0).min(),
            earliest,
            earliest.saturating_add(lag),
        )
        .await
    }

    /// Returns the highest `seq` of a task that was created before `until`, by the reasoning of `first_seq_since`.
    async fn last_seq_until(&self, until: i64, lag: i64) -> Result<Option<i64>> {
        let latest = self
            .aggregate_created_between(ColumnTrait::max(&task::Column::CreateNanos), i64::MIN, until.saturating_sub(1))
            .await?;
        let Some(latest) = latest else { return Ok(None) };
        self.aggregate_created_between(task_column(task::Column::Seq).add(0).max(), latest.saturating_sub(lag), latest)
            .await
    }

    /// Computes the aggregate `function` over the tasks that were created from `earliest` to `latest`.
    async fn aggregate_created_between(&self, function: Expr, earliest: i64, latest: i64) -> Result<Option<i64>> {
        let query = task::Entity::find().select_only().expr(function);
        let query = query.filter(ColumnTrait::between(&task::Column::CreateNanos, earliest, latest));
        Ok(query.into_tuple::<Option<i64>>().one(&self.inner.list_readers).await?.flatten())
    }
}

/// One scan of one index, newest task first, over the `seq`s from `first_seq` up to but not including `before_seq`.
pub(super) struct IndexScan<'a> {
    query: &'a TaskListQuery,
    partition: &'a VisibilityPartition,
    state: Option<TaskState>,
    first_seq: i64,
    before_seq: i64,
    hidden_seqs: &'a [RangeInclusive<i64>],
}

pub(super) fn task_column(column: task::Column) -> Expr {
    Expr::col((task::Entity, column))
}

fn label_task_seq_column() -> Expr {
    Expr::col((label::Entity, label::Column::TaskSeq))
}

fn label_condition((key, value): (&String, &String)) -> Expr {
    label::Column::Key.eq(key).and(label::Column::Value.eq(value))
}

impl<'a> IndexScan<'a> {
    pub fn new(
        query: &'a TaskListQuery,
        partition: &'a VisibilityPartition,
        state: Option<TaskState>,
        seqs: &'a SearchedSeqs,
    ) -> Self {
        Self {
            query,
            partition,
            state,
            first_seq: seqs.range.start,
            before_seq: seqs.range.end,
            hidden_seqs: &seqs.hidden,
        }
    }

    /// Returns the label whose index the scan uses, if any. Ended tasks accumulate, so a scan that may include them is
    /// faster by the label's index than by the state's index. The other states have few tasks, so the state's index is
    /// enough for them.
    fn indexed_label(&self) -> Option<(&String, &String)> {
        let piles_up = self.state.is_none_or(TaskState::has_ended) && self.partition.task_ids.is_none();
        self.query.labels.first_key_value().filter(|_| piles_up)
    }

    /// Returns whether the query has a filter that the scan's index may not serve. The scan may then have to skip an
    /// unbounded number of tasks.
    fn has_unindexed_filter(&self) -> bool {
        let has_other_filters = !self.query.labels.is_empty()
            || self.query.kind.is_some()
            || self.query.name.is_some()
            || self.query.name_contains.is_some()
            || !self.query.parameters.is_empty()
            || !self.partition.unindexed_conditions("tasks").is_empty();
        has_other_filters && self.partition.task_ids.is_none()
    }

    /// Builds the query for the `seq` of each candidate, newest first. A candidate is a task that the scan's index
    /// finds, before the other filters are applied. Also returns the SQL expression for the `seq`.
    fn candidate_query(&self) -> (SelectStatement, Expr) {
        let mut select = sea_query::Query::select();
        let mut seq = if let Some(label) = self.indexed_label() {
            select
                .from(label::Entity)
                .and_where(label_condition(label))
                .and_where_option(self.partition.indexed_condition("labels"));
            label_task_seq_column()
        } else {
            select.from(task::Entity).and_where_option(self.partition.indexed_condition("tasks"));
            task_column(task::Column::Seq)
        };
        if self.partition.task_ids.is_some() {
            // A few tasks are quickest to fetch by id and then sort. Adding 0 keeps the planner from scanning by `seq`
            // instead.
            seq = seq.add(0);
        } else if self.indexed_label().is_none() {
            select.and_where_option(self.state.map(|state| task::Column::State.eq(state)));
        }
        select.expr(seq.clone()).and_where(seq.clone().gte(self.first_seq)).and_where(seq.clone().lt(self.before_seq));
        for hidden in self.hidden_seqs {
            // Adding 0 keeps the query planner from splitting the scan in two.
            select.and_where(seq.clone().add(0).not_between(*hidden.start(), *hidden.end()));
        }
        (select.order_by_expr(seq.clone(), Order::Desc).take(), seq)
    }

    /// Builds the query for the `seq` and `size` of the matching tasks that are not below `lowest_examined`. It asks
    /// for one more task than a page may hold.
    pub fn matching_keys_query(&self, lowest_examined: Option<i64>) -> SelectStatement {
        let first_seq = Ord::max(lowest_examined.unwrap_or(0), self.first_seq);
        let (mut select, _) = Self { first_seq, ..*self }.candidate_query();
        let uses_label_index = self.indexed_label().is_some();
        if uses_label_index {
            // A CROSS JOIN makes SQLite read the labels first. PostgreSQL chooses the order by its statistics.
            select.cross_join(task::Entity).and_where(task_column(task::Column::Seq).eq(label_task_seq_column()));
        }
        for label in self.query.labels.iter().skip(uses_label_index.into()) {
            let mut has_label = sea_query::Query::select();
            has_label.expr(Expr::cust("1")).from(label::Entity).and_where(label_condition(label));
            select.and_where(Expr::exists(
                has_label.and_where(label_task_seq_column().eq(task_column(task::Column::Seq))).take(),
            ));
        }

        // Adding 0 keeps the query planner from using an index on these columns in place of the scan's index.
        let state = task_column(task::Column::State).add(0);
        let time = || task_column(task::Column::CreateNanos).add(0);
        let conditions = [
            self.state.map(|wanted| state.eq(wanted)),
            self.query.kind.map(|kind| task::Column::Kind.eq(kind)),
            self.query.name.as_deref().map(|name| task::Column::Name.eq(name)),
            self.query
                .name_contains
                .as_deref()
                .map(|text| contains_ignoring_case(task_column(task::Column::Name), text)),
            // The times are checked too, because the range of `seq`s may include tasks from outside them if servers'
            // clocks have ever differed.
            self.query.created_since.map(|since| time().gte(unix_nanos(since))),
            self.query.created_before.map(|until| time().lt(unix_nanos(until))),
        ];
        for condition in conditions.into_iter().flatten().chain(self.partition.unindexed_conditions("tasks")) {
            select.and_where(condition);
        }
        for parameter in &self.query.parameters {
            select.and_where(contains(task_column(task::Column::Parameters), Expr::val(parameter_entry(parameter))));
        }
        select.expr(task_column(task::Column::Size)).limit(self.query.max_rows + 1).take()
    }
}

#[cfg(test)]
mod tests {
    use sea_orm::DbBackend;

    use super::*;
    use crate::{
        domain::lifecycle::RetryPolicy,
        store::{Database, db::connect::READERS_PER_POOL},
    };

    #[tokio::test]
    async fn authentication_and_the_read_of_one_task_go_on_while_every_connection_for_lists_is_busy() {
        let folder = tempfile::tempdir().unwrap();
        let retry_policy = RetryPolicy {
            max_faults: 0,
            max_stalls: 0,
            initial_backoff: Duration::ZERO,
            fault_reset_after: Duration::ZERO,
        };
        let store = Store::open(&Database::Sqlite(folder.path().join("yard.db")), retry_policy).await.unwrap();
        let mut slow_lists = Vec::new();
        for _ in 0..READERS_PER_POOL {
            slow_lists.push(store.inner.list_readers.begin_with_options(Default::default()).await.unwrap());
        }

        let query = TaskListQuery::default();
        let mut search = std::pin::pin!(store.load_listed_tasks(&query, &[1]));
        let other_reads = async {
            store.newest_directory().await.unwrap();
            assert!(matches!(store.load_task(TaskId(uuid::Uuid::nil())).await, Err(Error::NotFound(_))));
        };
        tokio::select! {
            biased;
            _ = &mut search => panic!("the search did not wait for a connection"),
            () = other_reads => {}
        }

        drop(slow_lists);
        assert!(search.await.unwrap().is_empty());
    }

    #[tokio::test]
    async fn every_list_scans_the_index_of_what_its_caller_can_see() {
        let folder = tempfile::tempdir().unwrap();
        let database =
            Database::Sqlite(folder.path().join("yard.db")).connect_task_database(None).await.unwrap().readers;
        let owner = Some("ana".to_owned());
        let vc = Some(VcId(2));
        let all = VisibilityPartition::default;
        for (partition, expected_index) in [
            (all(), "SEARCH"),
            (VisibilityPartition { owner: owner.clone(), allowed_vcs: Some(vec![VcId(2)]), ..all() }, "owner=?"),
            (VisibilityPartition { owner: owner.clone(), vc, ..all() }, "vc=?"),
            (
                VisibilityPartition { owner, vc, task_ids: Some(vec![uuid::Uuid::nil(), uuid::Uuid::max()]), ..all() },
                "id=?",
            ),
        ] {
            for labels in 0..3 {
                for state in [None, Some(TaskState::Running), Some(TaskState::Failed)] {
                    let labels = (0..labels).map(|n| (n.to_string(), "v".to_owned())).collect();
                    let kind = Some(TaskKind::Job);
                    let created_since = Some(Timestamp::UNIX_EPOCH);
                    let query = TaskListQuery { labels, kind, created_since, max_rows: 9, ..TaskListQuery::default() };
                    let seqs = SearchedSeqs { range: 0..9, hidden: vec![2..=3, 8..=i64::MAX] };
                    let scan = IndexScan::new(&query, &partition, state, &seqs);
                    let mut statement = DbBackend::Sqlite.build(&scan.matching_keys_query(Some(1)));
                    statement.sql.insert_str(0, "EXPLAIN QUERY PLAN ");
                    let steps = database.query_all_raw(statement).await.unwrap();
                    let steps: Vec<String> = steps.iter().map(|step| step.try_get("", "detail").unwrap()).collect();
                    let by_state = state.is_some() && partition.task_ids.is_none() && scan.indexed_label().is_none();
                    assert_eq!(steps[0].contains("state=?"), by_state, "{steps:?} {partition:?} {query:?}");
                    let sorts = partition.task_ids.is_none() && steps.concat().contains("TEMP");
                    assert!(
                        steps[0].contains(expected_index) && !steps.concat().contains("SCAN") && !sorts,
                        "{steps:?} {partition:?} {query:?}"
                    );
                }
            }
        }
    }
}
