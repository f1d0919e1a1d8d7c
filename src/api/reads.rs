//! The reads that the services share: a task, and a page of tasks.

use jiff::Timestamp;

use super::Api;
use crate::{
    domain::{
        Error, Result,
        access::Caller,
        error::{AtField, require},
        id::position,
        spec::{check_line, check_tags},
        time,
    },
    proto::{Task, TaskFilter, TaskKind, TaskState},
    store::Query,
};

impl Api {
    pub(super) async fn get(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        id: &str,
        last_attempt: i32,
    ) -> Result<Task> {
        let last_attempt = attempt_number(last_attempt).at("last_attempt")?;
        let permit = self.access.readable(caller, kind, "id", id).await?;
        self.store.task_in_full(&permit, last_attempt).await.map(Task::fitted_to_reply)
    }

    /// A page of tasks, and the token of the next.
    pub(super) async fn list(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        mut filter: TaskFilter,
        page_size: i32,
        page_token: &str,
    ) -> Result<(Vec<Task>, String)> {
        let sweep = match filter.sweep_id.as_str() {
            "" => None,
            id => Some(self.access.readable_sweep(caller, "filter.sweep_id", id).await?),
        };
        filter.all_owners |= sweep.is_some();
        let query = Query {
            sweep: sweep.map(|sweep| *sweep.subject()),
            before: position(page_token).at("page_token")?,
            max_rows: self.page_rows(page_size)?,
            max_bytes: self.limits.page_bytes,
            ..query(caller, kind, filter).map_err(|error| error.within("filter"))?
        };

        let mut page = self.store.list(&caller.may_search(), &query).await?;
        self.explain_briefly(&mut page.tasks).await;
        let tasks = page.tasks.into_iter().map(Task::fitted_to_reply).collect();
        Ok((tasks, page.next.map(|next| next.to_string()).unwrap_or_default()))
    }
}

fn query(caller: &Caller, kind: Option<TaskKind>, filter: TaskFilter) -> Result<Query> {
    // A label that no task can have is a mistake.
    check_tags("labels", &filter.labels)?;
    check_line(&filter.owner, 256).at("owner")?;
    let state = |number: &i32| {
        let state = TaskState::try_from(*number).ok().filter(|state| *state != TaskState::Unspecified);
        state.ok_or_else(|| Error::invalid("states", format!("{number} is not a state")))
    };
    let asked =
        TaskKind::try_from(filter.kind).ok().filter(|asked| [None, Some(*asked)].contains(&kind) || filter.kind == 0);
    let asked =
        asked.ok_or_else(|| Error::invalid("kind", format!("{} is not a kind that this call lists", filter.kind)))?;
    let vc = Some(filter.virtual_cluster.as_str()).filter(|name| !name.is_empty());
    Ok(Query {
        kind: kind.or(Some(asked).filter(|asked| *asked != TaskKind::Unspecified)),
        owner: match filter.owner.as_str() {
            "" => (!filter.all_owners).then(|| caller.user().to_owned()),
            owner => Some(owner.to_owned()),
        },
        vc: vc.map(|name| caller.vc(name)).transpose()?.map(|vc| vc.id()),
        states: filter.states.iter().map(state).collect::<Result<_>>()?,
        since: moment(filter.since).at("since")?,
        until: moment(filter.until).at("until")?,
        labels: filter.labels,
        ..Query::default()
    })
}

pub fn moment(time: Option<prost_types::Timestamp>) -> Result<Option<Timestamp>, String> {
    time.map(|time| time::from_proto(Some(time)).ok_or("is not a valid time".to_owned())).transpose()
}

/// `None` for 0, which is how a request leaves the number out.
pub fn attempt_number(number: i32) -> Result<Option<i32>, String> {
    require(number >= 0, || format!("{number} is no attempt; they count from 1"))?;
    Ok((number > 0).then_some(number))
}
