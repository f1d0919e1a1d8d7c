//! Implements ListSweeps and ListTrials. A trial is one job of a sweep, seen as its parameters and its result.

use std::pin::pin;

use futures::TryStreamExt;

use crate::{
    api::{Api, task_queries::query_from_filter},
    auth::LookupTarget,
    domain::{
        Error, Result,
        base::{
            error::AtField,
            id::{TaskId, parse_cursor},
            overlay,
            text::check_single_line,
        },
        tenancy::access::{Caller, Permit, TaskIdentity},
    },
    proto::{ListSweepsRequest, ListSweepsResponse, ListTrialsRequest, ListTrialsResponse, Task, Trial},
    store::{ReportedMetrics, SweepJobOrder, TaskListQuery},
};

/// The fields of a `TaskFilter` that apply to sweeps.
const SWEEP_FILTER_FIELDS: [&str; 7] =
    ["all_owners", "owner", "virtual_cluster", "since", "until", "name", "name_contains"];
/// The metric that ranks a sweep if nothing else says which.
const FALLBACK_METRIC: &str = "loss";

/// Returns the permit to read one job of `sweep`.
fn authorize_job_read(caller: &Caller, sweep: &TaskIdentity, id: TaskId) -> Result<Permit<TaskId>> {
    caller.authorize_read(&sweep.job_identity(id))
}

impl Api {
    pub(in crate::api) async fn list_sweeps(
        &self,
        caller: &Caller,
        request: ListSweepsRequest,
    ) -> Result<ListSweepsResponse> {
        let filter = request.filter.unwrap_or_default();
        let set_fields = overlay::set_field_names(&filter)?;
        if let Some(field) = set_fields.iter().find(|field| !SWEEP_FILTER_FIELDS.contains(&field.as_str())) {
            return Err(Error::invalid(format!("filter.{field}"), "applies only to a list of tasks"));
        }
        let query = TaskListQuery {
            before_seq: parse_cursor(&request.page_token).at_field("page_token")?,
            max_rows: self.effective_page_size(request.page_size)?,
            ..query_from_filter(caller, None, filter).map_err(|error| error.under_field("filter"))?
        };

        let (sweeps, next_cursor) = self.store.list_sweeps(&caller.authorize_search(), &query).await?;
        Ok(ListSweepsResponse { sweeps, next_page_token: next_cursor.map(|next| next.to_string()).unwrap_or_default() })
    }

    pub(in crate::api) async fn list_trials(
        &self,
        caller: &Caller,
        request: ListTrialsRequest,
    ) -> Result<ListTrialsResponse> {
        check_single_line(&request.metric, 128).at_field("metric")?;
        let query = TaskListQuery {
            before_seq: parse_cursor(&request.page_token).at_field("page_token")?,
            max_rows: self.effective_page_size(request.page_size)?,
            max_bytes: self.limits.page_bytes,
            ..TaskListQuery::default()
        };
        let sweep = self.access.resolve(caller, LookupTarget::Sweep, "sweep_id", &request.sweep_id).await?;
        let related_sweeps = self.store.sweep_with_reruns(&caller.authorize_read(&sweep)?).await?;
        let _slot = self.access.user_limiter.acquire_heavy_operation_slot(caller.user()).await?;

        let (jobs, next_cursor) = self.trial_jobs_page(caller, &related_sweeps, query).await?;
        let search = jobs.first().and_then(|job| job.spec.as_ref()?.search.clone()).unwrap_or_default();
        let metric = match [&request.metric, search.metric()].into_iter().find(|name| !name.is_empty()) {
            Some(name) => name.to_owned(),
            None => self.default_ranking_metric(caller, &sweep, &related_sweeps).await?,
        };

        let authorize = |job: &Task| authorize_job_read(caller, &sweep, job.id.parse().map_err(Error::internal)?);
        let permits = jobs.iter().map(authorize).collect::<Result<Vec<_>>>()?;
        let mut last_points = self.store.last_metric_points(&permits, &metric).await?;
        let mut trials = Vec::new();
        for (job, permit) in jobs.into_iter().zip(&permits) {
            let last_point = last_points.remove(permit.subject());
            let Task { id, name, state, reason, parameters, rerun_of, .. } = job;
            trials.push(Trial { id, name, state, reason, parameters, rerun_of, last_point });
        }
        Ok(ListTrialsResponse {
            trials,
            next_page_token: next_cursor.map(|next| next.to_string()).unwrap_or_default(),
            maximize: search.maximize() && metric == search.metric(),
            metric,
        })
    }

    /// Returns one page of the jobs of `sweeps`, which are sorted newest first, and the cursor of the next page. A page
    /// holds the jobs of only one sweep.
    async fn trial_jobs_page(
        &self,
        caller: &Caller,
        sweeps: &[TaskId],
        query: TaskListQuery,
    ) -> Result<(Vec<Task>, Option<i64>)> {
        for (index, sweep) in sweeps.iter().enumerate() {
            let query = TaskListQuery { sweep: Some(*sweep), ..query.clone() };
            let page = self.store.list_tasks(&caller.authorize_search(), &query).await?;
            if !page.tasks.is_empty() || page.next_cursor.is_some() {
                let has_older_sweeps = index + 1 < sweeps.len();
                return Ok((page.tasks, page.next_cursor.or(page.last_seq.filter(|_| has_older_sweeps))));
            }
        }
        Ok((Vec::new(), None))
    }

    /// Finds the first job that has metrics. Returns the metric's name if it has only one, or else `FALLBACK_METRIC`.
    async fn default_ranking_metric(&self, caller: &Caller, sweep: &TaskIdentity, sweeps: &[TaskId]) -> Result<String> {
        for related in sweeps.iter().rev() {
            let permit = caller.authorize_read(&TaskIdentity { id: *related, ..sweep.clone() })?;
            let mut pages = pin!(self.store.sweep_job_pages(permit, SweepJobOrder::OldestFirst));
            while let Some(jobs) = pages.try_next().await? {
                let permits = jobs.iter().map(|job| authorize_job_read(caller, sweep, job.id));
                match self.store.metric_names_of_first_reporting_job(&permits.collect::<Result<Vec<_>>>()?).await? {
                    Some(ReportedMetrics::One(name)) => return Ok(name),
                    Some(ReportedMetrics::Several) => return Ok(FALLBACK_METRIC.into()),
                    None => {}
                }
            }
        }
        Ok(FALLBACK_METRIC.into())
    }
}
