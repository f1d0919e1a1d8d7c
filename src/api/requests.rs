//! The steps that the services of all task kinds share: submit, get and list.

use prost::Message;

use super::Api;
use crate::{
    domain::{
        Error, Result,
        access::Caller,
        error::{AtField, require},
        id::position,
        quantity::format_bytes,
        spec::{Spec, check_labels, check_line},
    },
    proto::{Reason, Task, TaskFilter, TaskKind, TaskSpec, TaskState},
    store::{Query, Submission},
};

const DEFAULT_PAGE_ROWS: u64 = 100;

impl Api {
    pub(super) async fn submit(
        &self,
        caller: &Caller,
        kind: TaskKind,
        sent: TaskSpec,
        request_id: &str,
        validate_only: bool,
    ) -> Result<Task> {
        check_line(request_id, 128).at("request_id")?;
        let spec = self.resolve(sent.clone())?;
        let permit = caller.may_submit();
        if validate_only {
            let (name, owner) = (spec.message().name().to_owned(), permit.user().to_owned());
            return Ok(Task { kind: kind.into(), name, owner, spec: Some(spec.message().clone()), ..Task::default() });
        }
        self.store.submit(&permit, Submission::new(kind, spec).with_request_id(request_id, &sent)).await
    }

    fn resolve(&self, mut spec: TaskSpec) -> Result<Spec> {
        let (size, limit) = (spec.encoded_len() as u64, self.limits.spec_size);
        require(size <= limit, || format!("it has {size} bytes, more than the limit of {}", format_bytes(limit)))
            .at("spec")?;
        spec.image = spec.image.or_else(|| self.default_image.clone());
        let spec = Spec::parse(spec).map_err(|error| error.within("spec"))?;
        match self.fixed_capacity.as_ref().and_then(|capacity| capacity.excess(spec.need())) {
            Some(excess) => Err(Error::Refused {
                reason: Reason::ExceedsCapacity,
                message: format!(
                    "this task could never start: {excess}. Ask for fewer, or start the server with --local-gpus"
                ),
            }),
            None => Ok(spec),
        }
    }

    pub(super) async fn get(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        id: &str,
        last_attempt: i32,
    ) -> Result<Task> {
        let last_attempt = attempt_number(last_attempt).at("last_attempt")?;
        let permit = self.access.task(caller, kind, "id", id).await?;
        self.store.task_in_full(&permit, last_attempt).await
    }

    /// A page of tasks, and the token of the next.
    pub(super) async fn list(
        &self,
        caller: &Caller,
        kind: Option<TaskKind>,
        filter: TaskFilter,
        page_size: i32,
        page_token: &str,
    ) -> Result<(Vec<Task>, String)> {
        let rows = u64::try_from(page_size).map_err(|_| Error::invalid("page_size", "must not be negative"))?;
        check_labels(&filter.labels).map_err(|error| error.within("filter"))?;
        let state = |number: &i32| {
            let state = TaskState::try_from(*number).ok().filter(|state| *state != TaskState::Unspecified);
            state.ok_or_else(|| Error::invalid("filter.states", format!("{number} is not a state")))
        };
        let query = Query {
            kind,
            states: filter.states.iter().map(state).collect::<Result<_>>()?,
            labels: filter.labels,
            before: position(page_token).at("page_token")?,
            max_rows: if rows == 0 { DEFAULT_PAGE_ROWS } else { rows }.min(self.limits.page_rows),
            max_bytes: self.limits.page_size,
        };
        let page = self.store.list(&caller.may_see(), &query).await?;
        Ok((page.tasks, page.next.map(|next| next.to_string()).unwrap_or_default()))
    }
}

/// `None` for 0, which is how a request leaves the number out.
pub fn attempt_number(number: i32) -> Result<Option<i32>, String> {
    require(number >= 0, || format!("{number} is no attempt; they count from 1"))?;
    Ok((number > 0).then_some(number))
}
