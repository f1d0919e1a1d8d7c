//! Implements the operations on a whole sweep: submitting it, killing it, and showing it in a TensorBoard.
//!
//! A sweep is the group of jobs that one SubmitJobs call creates. Each spec in the call may have a `matrix`, which
//! lists values for environment variables. The spec then makes one job for each combination of those values.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use prost::Message;
use uuid::Uuid;

use super::Api;
use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            id::TaskId,
            quantity::format_bytes,
        },
        spec::{
            output_folders::{MAX_TENSORBOARD_SOURCES, check_tensorboard_sources, source_field_path},
            sweep::{MAX_SWEEP_BYTES, SweepMatrix},
        },
        submit::{
            ProposedTask, ReferencedTask, SweepMember,
            launch_checks::{check_request_id, check_spec_size},
        },
        tenancy::access::{Caller, TaskIdentity, TaskOperation},
    },
    proto::{LogSource, SubmitJobsRequest, SubmitJobsResponse, Task, TaskKind, TaskSpec},
    store::{SweepSubmission, TaskListQuery},
};

/// The maximum number of labels and dependencies, summed over all jobs of a sweep. Each label or dependency is a row in
/// the sweep's single commit, and all other writes wait for that commit.
const MAX_LABEL_AND_DEPENDENCY_ROWS: usize = 500_000;

/// One spec of a request, with its matrix split off.
struct UnexpandedSweepSpec {
    spec: TaskSpec,
    matrix: SweepMatrix,
    referenced_tasks: BTreeMap<String, ReferencedTask>,
}

/// Returns a function that rewrites an error's field from `spec.x` to `specs[index].x`, as the request names it.
fn prefix_field_with_spec_index(index: usize) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Invalid { field, problem } if field == "spec" => Error::invalid(format!("specs[{index}]"), problem),
        Error::Invalid { field, problem } => {
            Error::invalid(format!("specs[{index}].{}", field.strip_prefix("spec.").unwrap_or(&field)), problem)
        }
        other => other,
    }
}

fn check_total_spec_size(total_bytes: u64) -> Result<()> {
    let problem = || format!("the jobs' specs together are larger than the limit of {}", format_bytes(MAX_SWEEP_BYTES));
    require(total_bytes <= MAX_SWEEP_BYTES, problem).at_field("specs")
}

fn check_total_row_count(rows: usize) -> Result<()> {
    let limit = MAX_LABEL_AND_DEPENDENCY_ROWS;
    let problem = || format!("the jobs' labels and entries of `after` together are more than the limit of {limit}");
    require(rows <= limit, problem).at_field("specs")
}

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

                let matrix = SweepMatrix::from_spec(submitted_spec)?;
                let spec = TaskSpec { matrix: BTreeMap::new(), max_parallel, ..submitted_spec.clone() };
                job_count = job_count.saturating_add(matrix.job_count());
                require(job_count <= max_jobs, || format!("makes more than the limit of {max_jobs} jobs in a sweep"))
                    .at_field("matrix")?;

                let referenced_tasks = self.load_referenced_tasks(caller, &spec).await?;
                Ok(UnexpandedSweepSpec { spec, matrix, referenced_tasks })
            };
            let sweep_spec = sweep_spec.await.map_err(prefix_field_with_spec_index(index))?;
            total_bytes += sweep_spec.matrix.job_count() * sweep_spec.spec.encoded_len() as u64;
            check_total_spec_size(total_bytes)?;
            sweep_specs.push(sweep_spec);
        }
        Ok(sweep_specs)
    }

    /// Makes one job for each combination of values in each spec's matrix, and checks and authorizes every job.
    fn expand_sweep(
        &self,
        caller: &Caller,
        sweep: TaskId,
        sweep_specs: &[UnexpandedSweepSpec],
        request: &SubmitJobsRequest,
    ) -> Result<SweepSubmission> {
        let now = Timestamp::now();
        let mut submission = None::<SweepSubmission>;
        let mut total_bytes = 0;
        let mut row_count = 0;
        for (index, UnexpandedSweepSpec { spec, matrix, referenced_tasks }) in sweep_specs.iter().enumerate() {
            for number in 0..matrix.job_count() {
                let matrix_values = &matrix.combination(number);
                let mut submitted_spec = spec.clone();
                submitted_spec.env.extend(matrix_values.clone());
                let proposal = ProposedTask {
                    id: (!request.validate_only).then(|| TaskId(Uuid::new_v4())),
                    kind: TaskKind::Job,
                    sent_spec: &submitted_spec,
                    referenced_tasks,
                    images: &self.images,
                    ssh_public_key: "",
                    now,
                    sweep_member: Some(SweepMember { sweep, matrix_values }),
                    notices: &[],
                };
                let job = caller
                    .authorize_submit(&proposal)
                    .and_then(|job| self.check_launchable(job.subject()).map(|()| job))
                    .map_err(prefix_field_with_spec_index(index))?;

                let stored_spec = job.subject().spec.message();
                total_bytes += stored_spec.encoded_len() as u64;
                row_count += stored_spec.labels.len() + stored_spec.after.len();
                check_total_spec_size(total_bytes)?;
                check_total_row_count(row_count)?;

                match &mut submission {
                    Some(submission) => submission.add_job(&job)?,
                    None => submission = Some(SweepSubmission::new(sweep, job, &request.request_id, &request.specs)),
                }
            }
        }
        submission.ok_or_else(|| Error::invalid("specs", "there is nothing to run"))
    }

    /// Validates, expands and stores a sweep. With `validate_only` nothing is stored, and the reply describes the first
    /// job.
    async fn create_or_preview_sweep(
        self: &Arc<Self>,
        caller: &Caller,
        request: &SubmitJobsRequest,
    ) -> Result<SubmitJobsResponse> {
        check_request_id(&request.request_id)?;
        let slot = self.access.user_limiter.acquire_heavy_operation_slot(caller.user()).await?;
        let sweep_specs = self.validate_sweep_specs(caller, &request.specs).await?;

        let id = TaskId(Uuid::new_v4());
        let expansion = tokio::task::spawn_blocking({
            let api = self.clone();
            let caller = caller.clone();
            let request = request.clone();
            // `slot` limits how many heavy operations the user runs at once. The blocking task holds the slot, because
            // the blocking task keeps running if the call is cancelled.
            move || (api.expand_sweep(&caller, id, &sweep_specs, &request), slot)
        });
        let (sweep, _slot) = expansion.await.map_err(Error::internal)?;
        let sweep = sweep?;
        let count = sweep.job_count();

        if request.validate_only {
            let Task { spec: first_spec, explanation: first_explanation, .. } =
                self.preview_task(caller, sweep.first_job()).await?;
            return Ok(SubmitJobsResponse { sweep_id: String::new(), count, first_spec, first_explanation });
        }
        self.store.submit_sweep(sweep).await?;
        Ok(SubmitJobsResponse { sweep_id: id.to_string(), count, ..Default::default() })
    }

    /// Returns the reply for the sweep that an earlier request with the same `request_id` created, if any. A repeated
    /// request gets that reply even if the request would be refused now, as long as the caller may still see the sweep.
    async fn find_sweep_by_request_id(
        &self,
        caller: &Caller,
        request: &SubmitJobsRequest,
    ) -> Result<Option<SubmitJobsResponse>> {
        if check_request_id(&request.request_id).is_err() {
            return Ok(None);
        }
        let Some(earlier) = self.store.find_repeated_sweep(caller, &request.request_id, &request.specs).await? else {
            return Ok(None);
        };
        let hidden = |_| Error::AlreadyExists("that request_id has made a sweep that you may no longer see".into());
        let sweep = self.store.get_sweep(&caller.authorize_read(&earlier).map_err(hidden)?).await?;
        Ok(Some(SubmitJobsResponse { sweep_id: sweep.id, count: sweep.count, ..Default::default() }))
    }

    /// Implements SubmitJobs.
    pub(super) async fn submit_sweep(
        self: &Arc<Self>,
        caller: &Caller,
        request: SubmitJobsRequest,
    ) -> Result<SubmitJobsResponse> {
        if request.validate_only {
            return self.create_or_preview_sweep(caller, &request).await;
        }

        let submitted = async {
            if let Some(earlier) = self.find_sweep_by_request_id(caller, &request).await? {
                return Ok(earlier);
            }
            // If two calls with the same request id race, the store keeps only the first sweep. Both calls must return
            // that sweep, so it is looked up again.
            let created = self.create_or_preview_sweep(caller, &request).await?;
            Ok(self.find_sweep_by_request_id(caller, &request).await?.unwrap_or(created))
        };
        let vc = request.specs.first().map_or("", |spec| caller.vc_named_by(spec));
        self.audit_if_refused(caller.audit_entry_in_vc(vc, "a new sweep".into()), submitted.await).await
    }

    /// Returns a page of the sweep's jobs, newest first, and the cursor of the next page.
    async fn sweep_jobs_page(
        &self,
        caller: &Caller,
        sweep: TaskId,
        before: Option<i64>,
    ) -> Result<(Vec<Task>, Option<i64>)> {
        let query = TaskListQuery {
            sweep: Some(sweep),
            before_seq: before,
            max_rows: 1000,
            max_bytes: 16 << 20,
            ..TaskListQuery::default()
        };
        self.store.list_tasks(&caller.authorize_search(), &query).await.map(|page| (page.tasks, page.next_cursor))
    }

    /// Kills the sweep's unfinished jobs, and returns their number. The last jobs in the queue go first, so that no job
    /// starts in the place of a job that was killed.
    pub(super) async fn kill_sweep(&self, caller: &Caller, id: &str) -> Result<usize> {
        let matches = self.access.find_sweep_matches("sweep_id", id).await;
        let (sweep, audit_entry) =
            self.select_task_and_audit_entry(caller, matches, id, |id| format!("sweep {id}")).await?;
        self.audit_if_refused(audit_entry.clone(), caller.authorize_operation(&sweep, TaskOperation::Kill)).await?;

        let mut killed = 0;
        let mut before = None;
        loop {
            let (jobs, next_cursor) = self.sweep_jobs_page(caller, sweep.id, before).await?;
            let mut permits = Vec::new();
            for job in jobs.iter().filter(|job| !job.state().has_ended()) {
                let identity =
                    TaskIdentity { id: job.id.parse().map_err(Error::internal)?, kind: job.kind(), ..sweep.clone() };
                permits.push(caller.authorize_operation(&identity, TaskOperation::Kill)?);
            }
            match self.store.kill_tasks(permits).await {
                // A job has ended and been deleted since the page was read, so read the page again.
                Err(Error::NotFound(_)) => continue,
                count => killed += count?,
            }
            before = next_cursor;
            if next_cursor.is_none() {
                break;
            }
        }

        // The store audits each kill. A call that killed nothing would otherwise leave no entry.
        if killed == 0 {
            self.store.record_audit_entry(audit_entry, None).await?;
        }
        Ok(killed)
    }

    /// Returns the spec with each sweep among its TensorBoard sources replaced by the sweep's jobs, and notices for the
    /// user about jobs that were left out.
    pub(super) async fn expand_sweep_log_sources(
        &self,
        caller: &Caller,
        submitted_spec: &TaskSpec,
    ) -> Result<(TaskSpec, Vec<String>)> {
        let mut spec = submitted_spec.clone();
        let mut notices = Vec::new();
        let Some(tensorboard) = &mut spec.tensorboard else { return Ok((spec, notices)) };
        check_tensorboard_sources(&tensorboard.sources)?;

        for (index, source) in std::mem::take(&mut tensorboard.sources).into_iter().enumerate() {
            let Some(id) = &source.sweep else {
                tensorboard.sources.push(source);
                continue;
            };

            let field = source_field_path(index) + ".sweep";
            let permit = self.access.authorize_sweep_read(caller, &field, id).await?;
            let count = self.store.get_sweep(&permit).await?.count as usize;
            let limit = MAX_TENSORBOARD_SOURCES;
            let too_many = || {
                format!(
                    "the sweep's jobs ({count}) pass the limit of {limit} sources; name some of them, or their folder"
                )
            };
            require(tensorboard.sources.len() + count <= limit, too_many).at_field(&field)?;

            let (mut jobs, mut before) = self.sweep_jobs_page(caller, *permit.subject(), None).await?;
            while before.is_some() {
                let (page, next_cursor) = self.sweep_jobs_page(caller, *permit.subject(), before).await?;
                jobs.extend(page);
                before = next_cursor;
            }
            require(jobs.iter().any(|job| !job.log_folders.is_empty()), || {
                "none of the sweep's jobs has a log_dir; add one to the spec, and run the sweep again".into()
            })
            .at_field(&field)?;
            jobs.retain(Task::has_logs_to_show);
            if jobs.is_empty() {
                return Err(Error::refused(format!("no job of sweep {} has run, so it has no logs", permit.subject())));
            }

            let left_out = count - jobs.len();
            if left_out > 0 {
                notices
                    .push(format!("It leaves out {left_out} of the sweep's {count} jobs, which have no logs so far."));
            }
            let job_sources = jobs.into_iter().rev().map(|job| LogSource { job: Some(job.id), ..LogSource::default() });
            tensorboard.sources.extend(job_sources);
        }
        Ok((spec, notices))
    }
}
