//! Validates and stores the submission of a sweep. `expansion.rs` makes the sweep's jobs from its specs.

use std::sync::Arc;

use prost::Message;
use uuid::Uuid;

use super::expansion::{SweepExpansion, UnexpandedSweepSpec, check_total_spec_size, move_error_under};
use crate::{
    api::Api,
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            id::TaskId,
        },
        spec::sweep::SweepParameters,
        submit::launch_checks::{check_request_id, check_spec_size},
        tenancy::access::Caller,
    },
    proto::{SubmitJobsRequest, SubmitJobsResponse, Task, TaskSpec},
    store::SweepRequest,
};

impl Api {
    /// Checks the specs and the size of the sweep. Jobs are only counted here, so an oversized matrix is refused before
    /// it is expanded.
    async fn validate_sweep_specs(&self, caller: &Caller, specs: &[TaskSpec]) -> Result<Vec<UnexpandedSweepSpec>> {
        let max_specs = self.limits.specs_per_batch;
        let max_jobs = self.limits.jobs_per_sweep;
        require((1..=max_specs).contains(&(specs.len() as u64)), || {
            format!("give from 1 to the limit of {max_specs} specs")
        })
        .at_field("specs")?;

        let max_parallel = specs.iter().find_map(|spec| spec.max_parallel);
        let mut sweep_specs = Vec::new();
        let mut job_count = 0u64;
        let mut total_bytes = 0;
        for (index, submitted_spec) in specs.iter().enumerate() {
            let request_field = format!("specs[{index}]");
            let sweep_spec = async {
                check_spec_size(submitted_spec, &self.limits).at_field("spec")?;
                require(submitted_spec.max_parallel.is_none() || submitted_spec.max_parallel == max_parallel, || {
                    "differs from an earlier spec's value; a sweep has only one".into()
                })
                .at_field("max_parallel")?;
                require(submitted_spec.tensorboard.is_none(), || {
                    "the jobs of a sweep cannot have their own TensorBoards; start one for the sweep".into()
                })
                .at_field("tensorboard")?;

                require(submitted_spec.search == specs[0].search, || {
                    "differs from the first spec's value; a sweep has only one".into()
                })
                .at_field("search")?;

                let parameters = SweepParameters::from_spec(submitted_spec)?;
                let spec = TaskSpec { max_parallel, ..submitted_spec.without_parameter_sources() };
                job_count = job_count.saturating_add(parameters.job_count());
                require(job_count <= max_jobs, || format!("makes more than the limit of {max_jobs} jobs in a sweep"))
                    .at_field(submitted_spec.sweep_field().unwrap_or("spec"))?;

                let referenced_tasks = self.load_referenced_tasks(caller, &spec).await?;
                let request_field = request_field.clone();
                Ok(UnexpandedSweepSpec { spec, parameters, referenced_tasks, rerun: None, request_field })
            };
            let sweep_spec = sweep_spec.await.map_err(move_error_under(&request_field))?;
            total_bytes += sweep_spec.parameters.job_count() * sweep_spec.spec.encoded_len() as u64;
            check_total_spec_size(total_bytes)?;
            sweep_specs.push(sweep_spec);
        }
        Ok(sweep_specs)
    }

    /// Expands and stores a sweep whose specs `load_specs` returns. With `validate_only` nothing is stored, and the
    /// reply describes the first job.
    async fn create_or_preview_sweep(
        self: &Arc<Self>,
        caller: &Caller,
        request: &SweepRequest,
        load_specs: impl Future<Output = Result<Vec<UnexpandedSweepSpec>>>,
    ) -> Result<SubmitJobsResponse> {
        check_request_id(&request.request_id)?;
        let slot = self.access.user_limiter.acquire_heavy_operation_slot(caller.user()).await?;
        let sweep_specs = load_specs.await?;

        let id = TaskId(Uuid::new_v4());
        let expansion = tokio::task::spawn_blocking({
            let api = self.clone();
            let caller = caller.clone();
            let request = request.clone();
            // `slot` limits how many heavy operations the user runs at once. The blocking task holds the slot, because
            // the blocking task keeps running if the call is cancelled.
            move || (SweepExpansion::new(&api, &caller, id, &sweep_specs, &request).run(), slot)
        });
        let (sweep, _slot) = expansion.await.map_err(Error::internal)?;
        let sweep = sweep?;
        let count = sweep.job_count();

        if request.validate_only {
            let Task { spec: first_spec, explanation: first_explanation, .. } =
                self.preview_task(caller, sweep.first_job()).await?;
            return Ok(SubmitJobsResponse {
                sweep_id: String::new(),
                count,
                first_spec: first_spec.map(|spec| *spec),
                first_explanation: first_explanation.map(|explanation| *explanation),
            });
        }
        self.store.submit_sweep(sweep).await?;
        Ok(SubmitJobsResponse { sweep_id: id.to_string(), count, ..Default::default() })
    }

    /// Returns the reply for the sweep that an earlier request with the same `request_id` created, if any. A repeated
    /// request gets that reply even if the request would be refused now, as long as the caller may still see the sweep.
    async fn find_sweep_by_request_id(
        &self,
        caller: &Caller,
        request: &SweepRequest,
    ) -> Result<Option<SubmitJobsResponse>> {
        if check_request_id(&request.request_id).is_err() {
            return Ok(None);
        }
        let Some(earlier) = self.store.find_repeated_sweep(caller, request).await? else {
            return Ok(None);
        };
        let hidden = |_| Error::AlreadyExists("that request_id has made a sweep that you may no longer see".into());
        let sweep = self.store.get_sweep(&caller.authorize_read(&earlier).map_err(hidden)?).await?;
        Ok(Some(SubmitJobsResponse { sweep_id: sweep.id, count: sweep.count, ..Default::default() }))
    }

    /// Creates the sweep whose specs `load_specs` returns, unless an earlier request with the same id has created it.
    pub(super) async fn create_sweep_once(
        self: &Arc<Self>,
        caller: &Caller,
        request: &SweepRequest,
        load_specs: impl Future<Output = Result<Vec<UnexpandedSweepSpec>>>,
    ) -> Result<SubmitJobsResponse> {
        if request.validate_only {
            return self.create_or_preview_sweep(caller, request, load_specs).await;
        }
        if let Some(earlier) = self.find_sweep_by_request_id(caller, request).await? {
            return Ok(earlier);
        }
        // If two calls with the same request id race, the store keeps only the first sweep. Both calls must return that
        // sweep, so it is looked up again.
        let created = self.create_or_preview_sweep(caller, request, load_specs).await?;
        Ok(self.find_sweep_by_request_id(caller, request).await?.unwrap_or(created))
    }

    /// Implements SubmitJobs.
    pub(in crate::api) async fn submit_sweep(
        self: &Arc<Self>,
        caller: &Caller,
        request: SubmitJobsRequest,
    ) -> Result<SubmitJobsResponse> {
        let load_specs = self.validate_sweep_specs(caller, &request.specs);
        let submitted = self.create_sweep_once(caller, &SweepRequest::for_specs(&request), load_specs).await;
        if request.validate_only {
            return submitted;
        }
        let vc = request.specs.first().map_or("", |spec| caller.vc_named_by(spec));
        self.audit_if_refused(caller.audit_entry_in_vc(vc, "a new sweep".into()), submitted).await
    }
}
