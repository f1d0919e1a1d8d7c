//! Implements the reads that all task services share: one task, a page of tasks, and the counts of tasks.

use jiff::Timestamp;

use super::Api;
use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            id::parse_cursor,
            text::check_single_line,
            time,
        },
        spec::check_text_map,
        tenancy::access::Caller,
    },
    proto::{StateCount, Task, TaskFilter, TaskKind, TaskOrder, TaskState},
    store::TaskListQuery,
};

impl Api {
    /// Returns a task with its attempts up to the number `last_attempt`, or with its newest attempts if `last_attempt`
    /// is 0. A `kind` of `None` accepts every kind.
    pub(super) async fn get_task(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        id: &str,
        last_attempt: i32,
    ) -> Result<Task> {
        let last_attempt = parse_attempt_number(last_attempt).at_field("last_attempt")?;
        let permit = self.access.authorize_task_read(caller, kind, "id", id).await?;
        self.store.get_task_with_attempts(&permit, last_attempt).await.map(Task::fitted_to_reply)
    }

    /// Returns a page of tasks and the token of the next page. A `kind` of `None` lists every kind.
    pub(super) async fn list_tasks(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        filter: TaskFilter,
        page_size: i32,
        page_token: &str,
    ) -> Result<(Vec<Task>, String)> {
        let order = TaskOrder::try_from(filter.order)
            .map_err(|_| Error::invalid("filter.order", format!("{} is not an order", filter.order)))?;
        let query = TaskListQuery {
            before_seq: parse_cursor(page_token).at_field("page_token")?,
            max_rows: self.effective_page_size(page_size)?,
            max_bytes: self.limits.page_bytes,
            ..self.task_query(caller, kind, filter).await?
        };

        let mut page = if order == TaskOrder::Unspecified {
            self.store.list_tasks(&caller.authorize_search(), &query).await?
        } else {
            let _slot = self.access.user_limiter.acquire_heavy_operation_slot(caller.user()).await?;
            self.store.list_sorted_tasks(&caller.authorize_search(), &query, order).await?
        };
        self.add_brief_explanations(&mut page.tasks).await;
        let tasks = page.tasks.into_iter().map(Task::fitted_to_reply).collect();
        Ok((tasks, page.next_cursor.map(|next| next.to_string()).unwrap_or_default()))
    }

    pub(super) async fn count_tasks(&self, caller: &Caller, filter: TaskFilter) -> Result<Vec<StateCount>> {
        let mut query = self.task_query(caller, None, filter).await?;
        if query.states.is_empty() {
            query.states = (1..).map_while(|number| TaskState::try_from(number).ok()).collect();
        }
        let _slot = self.access.user_limiter.acquire_heavy_operation_slot(caller.user()).await?;
        self.store.count_tasks(&caller.authorize_search(), &query).await
    }

    /// Checks a request's filter, looks up the filter's sweep, and returns the query.
    async fn task_query(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        mut filter: TaskFilter,
    ) -> Result<TaskListQuery> {
        let sweep = match filter.sweep_id.as_str() {
            "" => None,
            id => Some(*self.access.authorize_sweep_read(caller, "filter.sweep_id", id).await?.subject()),
        };
        filter.all_owners |= sweep.is_some();
        let query = query_from_filter(caller, kind, filter).map_err(|error| error.under_field("filter"))?;
        Ok(TaskListQuery { sweep, ..query })
    }
}

/// Checks a request's filter, and turns it into a query. Without an owner or `all_owners`, the query is for the
/// caller's own tasks.
pub(super) fn query_from_filter(caller: &Caller, kind: Option<TaskKind>, filter: TaskFilter) -> Result<TaskListQuery> {
    // A filter with an invalid label is a mistake, so the caller gets an error and not an empty list.
    check_text_map("labels", &filter.labels)?;
    check_text_map("parameters", &filter.parameters)?;
    check_single_line(&filter.name, 1024).at_field("name")?;
    check_single_line(&filter.name_contains, 1024).at_field("name_contains")?;
    check_single_line(&filter.owner, 256).at_field("owner")?;
    let parse_state = |number: &i32| {
        let state = TaskState::try_from(*number).ok().filter(|state| *state != TaskState::Unspecified);
        state.ok_or_else(|| Error::invalid("states", format!("{number} is not a state")))
    };
    let filter_kind = TaskKind::try_from(filter.kind)
        .ok()
        .filter(|filter_kind| *filter_kind == TaskKind::Unspecified || kind.is_none_or(|kind| kind == *filter_kind))
        .ok_or_else(|| Error::invalid("kind", format!("{} is not a kind that this call lists", filter.kind)))?;
    let vc = Some(filter.virtual_cluster.as_str()).filter(|name| !name.is_empty());

    Ok(TaskListQuery {
        kind: kind.or(Some(filter_kind).filter(|filter_kind| *filter_kind != TaskKind::Unspecified)),
        owner: match filter.owner.as_str() {
            "" => (!filter.all_owners).then(|| caller.user().to_owned()),
            owner => Some(owner.to_owned()),
        },
        vc: vc.map(|name| caller.resolve_vc(name)).transpose()?.map(|vc| vc.id()),
        states: filter.states.iter().map(parse_state).collect::<Result<_>>()?,
        created_since: parse_timestamp(filter.since).at_field("since")?,
        created_before: parse_timestamp(filter.until).at_field("until")?,
        labels: filter.labels,
        parameters: filter.parameters,
        name: Some(filter.name).filter(|name| !name.is_empty()),
        name_contains: Some(filter.name_contains).filter(|text| !text.is_empty()),
        ..TaskListQuery::default()
    })
}

/// Converts an optional time from a request. Fails if the time is set but invalid.
pub fn parse_timestamp(time: Option<prost_types::Timestamp>) -> Result<Option<Timestamp>, String> {
    time.map(|time| time::from_proto(Some(time)).ok_or("is not a valid time".to_owned())).transpose()
}

/// Checks an attempt number from a request. Returns `None` for 0, which means that the request left the number out.
pub fn parse_attempt_number(number: i32) -> Result<Option<i32>, String> {
    require(number >= 0, || format!("{number} is not an attempt number; attempts count from 1"))?;
    Ok((number > 0).then_some(number))
}
