//! What is done to a sweep as a unit: submitting it, killing it, and showing it in a TensorBoard.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use prost::Message;
use uuid::Uuid;

use super::{Api, submit::check_request_id};
use crate::{
    domain::{
        Error, Result,
        artifacts::log_folders::{MAX_TENSORBOARD_SOURCES, check_tensorboard_sources, source_field_path},
        base::{
            error::{AtField, require},
            id::TaskId,
            quantity::format_bytes,
        },
        spec::sweep::{MAX_SWEEP_BYTES, SweepMatrix},
        submit::{ProposedTask, ReferencedTask, SweepMember},
        tenancy::access::{Caller, TaskIdentity, TaskOperation},
    },
    proto::{LogSource, SubmitJobsRequest, SubmitJobsResponse, Task, TaskKind, TaskSpec},
    store::{SweepSubmission, TaskListQuery},
};

/// Each is a row in the one commit, for which all other writes wait.
const MAX_LABEL_AND_DEPENDENCY_ROWS: usize = 500_000;

/// One spec of a request, without its matrix.
struct UnexpandedSweepSpec {
    spec: TaskSpec,
    matrix: SweepMatrix,
    referenced_tasks: BTreeMap<String, ReferencedTask>,
}

/// Names a field of the spec at `index` as the request has it.
fn prefix_field_with_spec_index(index: usize) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Invalid { field, problem } if field == "spec" => Error::invalid(format!("specs[{index}]"), problem),
        Error::Invalid { field, problem } => {
            Error::invalid(format!("specs[{index}].{}", field.strip_prefix("spec.").unwrap_or(&field)), problem)
        }
        other => other,
    }
}

fn check_total_spec_size(bytes: u64) -> Result<()> {
    let problem = || format!("the jobs' specs together are larger than the limit of {}", format_bytes(MAX_SWEEP_BYTES));
    require(bytes <= MAX_SWEEP_BYTES, problem).at_field("specs")
}

impl Api {
    /// Counts before it expands anything.
    async fn validate_sweep_specs(&self, caller: &Caller, specs: &[TaskSpec]) -> Result<Vec<UnexpandedSweepSpec>> {
        let (most_specs, most_jobs) = (self.limits.specs_per_batch, self.limits.jobs_per_sweep);
        require((1..=most_specs).contains(&(specs.len() as u64)), || {
            format!("give from 1 to the limit of {most_specs}")
        })
        .at_field("specs")?;
        let (cap, mut parts, mut jobs, mut bytes) =
            (specs.iter().find_map(|spec| spec.max_parallel), Vec::new(), 0u64, 0);
        for (index, sent) in specs.iter().enumerate() {
            let part = async {
                self.check_spec_size(sent).at_field("spec")?;
                require(sent.max_parallel.is_none() || sent.max_parallel == cap, || {
                    "differs from an earlier spec's".into()
                })
                .at_field("max_parallel")?;
                require(sent.tensorboard.is_none(), || {
                    "the jobs of a sweep have none of their own; start one for the sweep".into()
                })
                .at_field("tensorboard")?;
                let (matrix, spec) = (
                    SweepMatrix::from_spec(sent)?,
                    TaskSpec { matrix: BTreeMap::new(), max_parallel: cap, ..sent.clone() },
                );
                jobs = jobs.saturating_add(matrix.job_count());
                require(jobs <= most_jobs, || format!("makes more than the limit of {most_jobs} jobs in a sweep"))
                    .at_field("matrix")?;
                Ok(UnexpandedSweepSpec {
                    referenced_tasks: self.load_referenced_tasks(caller, &spec).await?,
                    spec,
                    matrix,
                })
            };
            let part = part.await.map_err(prefix_field_with_spec_index(index))?;
            bytes += part.matrix.job_count() * part.spec.encoded_len() as u64;
            check_total_spec_size(bytes)?;
            parts.push(part);
        }
        Ok(parts)
    }

    fn expand_sweep(
        &self,
        caller: &Caller,
        sweep: TaskId,
        parts: &[UnexpandedSweepSpec],
        request: &SubmitJobsRequest,
    ) -> Result<SweepSubmission> {
        let (mut jobs, mut bytes, mut entries, now) = (None::<SweepSubmission>, 0, 0, Timestamp::now());
        let is_real = !request.validate_only;
        for (index, UnexpandedSweepSpec { spec, matrix, referenced_tasks: named }) in parts.iter().enumerate() {
            for number in 0..matrix.job_count() {
                let (values, mut sent) = (&matrix.combination(number), spec.clone());
                sent.env.extend(values.clone());
                let (id, member) =
                    (is_real.then(|| TaskId(Uuid::new_v4())), Some(SweepMember { sweep, matrix_values: values }));
                let proposal = ProposedTask {
                    id,
                    kind: TaskKind::Job,
                    sent_spec: &sent,
                    referenced_tasks: named,
                    images: &self.images,
                    ssh_public_key: "",
                    now,
                    sweep_member: member,
                    notices: &[],
                };
                let job = caller
                    .authorize_submit(&proposal)
                    .and_then(|job| self.check_launchable(job.subject()).map(|()| job))
                    .map_err(prefix_field_with_spec_index(index))?;
                let stored = job.subject().spec.message();
                (bytes, entries) =
                    (bytes + stored.encoded_len() as u64, entries + stored.labels.len() + stored.after.len());
                let too_many = || {
                    format!(
                        "the jobs' labels and entries of `after` together are more than the limit of {MAX_LABEL_AND_DEPENDENCY_ROWS}"
                    )
                };
                check_total_spec_size(bytes)
                    .and(require(entries <= MAX_LABEL_AND_DEPENDENCY_ROWS, too_many).at_field("specs"))?;
                match &mut jobs {
                    Some(jobs) => jobs.add_job(&job)?,
                    None => jobs = Some(SweepSubmission::new(sweep, job, &request.request_id, &request.specs)),
                }
            }
        }
        jobs.ok_or_else(|| Error::invalid("specs", "there is nothing to run"))
    }

    async fn create_or_preview_sweep(
        self: &Arc<Self>,
        caller: &Caller,
        request: &SubmitJobsRequest,
    ) -> Result<SubmitJobsResponse> {
        check_request_id(&request.request_id)?;
        let (turn, parts) = (
            self.access.user_limiter.acquire_heavy_operation_slot(caller.user()).await?,
            self.validate_sweep_specs(caller, &request.specs).await?,
        );
        let (api, owner, id, asked) = (self.clone(), caller.clone(), TaskId(Uuid::new_v4()), request.clone());
        let expanded = tokio::task::spawn_blocking(move || (api.expand_sweep(&owner, id, &parts, &asked), turn));
        let (sweep, _turn) = expanded.await.map_err(Error::internal)?;
        let (count, sweep) = sweep.map(|sweep| (sweep.job_count(), sweep))?;
        if request.validate_only {
            let Task { spec: first_spec, explanation: first_explanation, .. } =
                self.preview_task(caller, sweep.first_job()).await?;
            return Ok(SubmitJobsResponse { sweep_id: String::new(), count, first_spec, first_explanation });
        }
        self.store.submit_sweep(sweep).await?;
        Ok(SubmitJobsResponse { sweep_id: id.to_string(), count, ..Default::default() })
    }

    /// What the request's id has made, even if the rules have changed since, as long as its owner may see that.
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
        let unseen = |_| Error::AlreadyExists("that request_id has made a sweep that you may no longer see".into());
        let sweep = self.store.get_sweep(&caller.authorize_read(&earlier).map_err(unseen)?).await?;
        Ok(Some(SubmitJobsResponse { sweep_id: sweep.id, count: sweep.count, ..Default::default() }))
    }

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
            // Of two at once, the store has kept the first.
            let own = self.create_or_preview_sweep(caller, &request).await?;
            Ok(self.find_sweep_by_request_id(caller, &request).await?.unwrap_or(own))
        };
        let vc = request.specs.first().map_or("", |spec| caller.vc_named_by(spec));
        self.audit_if_refused(caller.audit_entry_in_vc(vc, "a new sweep".into()), submitted.await).await
    }

    /// Some of the sweep's jobs, newest first, and where the next start.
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

    /// The last in the queue go first, so that none starts in the place of one that was killed.
    pub(super) async fn kill_sweep(&self, caller: &Caller, id: &str) -> Result<usize> {
        let (sweep, deed) = self
            .pick_candidate_for_change(caller, self.access.find_sweep_matches("sweep_id", id).await, id, |id| {
                format!("sweep {id}")
            })
            .await?;
        self.audit_if_refused(deed.clone(), caller.authorize_operation(&sweep, TaskOperation::Kill)).await?;
        let (mut killed, mut before) = (0, None);
        loop {
            let (jobs, next) = self.sweep_jobs_page(caller, sweep.id, before).await?;
            let head = |job: &Task| {
                Ok::<_, Error>(TaskIdentity {
                    id: job.id.parse().map_err(Error::internal)?,
                    kind: job.kind(),
                    ..sweep.clone()
                })
            };
            let orders = jobs
                .iter()
                .filter(|job| !job.state().has_ended())
                .map(|job| caller.authorize_operation(&head(job)?, TaskOperation::Kill));
            match self.store.kill_tasks(orders.collect::<Result<_>>()?).await {
                // One has ended and been deleted since.
                Err(Error::NotFound(_)) => continue,
                count => killed += count?,
            }
            before = next;
            if next.is_none() {
                break;
            }
        }
        if killed == 0 {
            self.store.record_audit_entry(deed, None).await?;
        }
        Ok(killed)
    }

    /// `sent` with each sweep among its sources replaced by its jobs, and what its owner should know of that.
    pub(super) async fn expand_sweep_log_sources(
        &self,
        caller: &Caller,
        sent: &TaskSpec,
    ) -> Result<(TaskSpec, Vec<String>)> {
        let (mut spec, mut notices) = (sent.clone(), Vec::new());
        let Some(board) = &mut spec.tensorboard else { return Ok((spec, notices)) };
        check_tensorboard_sources(&board.sources)?;
        for (index, source) in std::mem::take(&mut board.sources).into_iter().enumerate() {
            let (field, Some(id)) = (source_field_path(index) + ".sweep", &source.sweep) else {
                board.sources.push(source);
                continue;
            };
            let permit = self.access.authorize_sweep_read(caller, &field, id).await?;
            let count = self.store.get_sweep(&permit).await?.count as usize;
            let too_many = || {
                format!(
                    "its {count} jobs pass the limit of {MAX_TENSORBOARD_SOURCES} sources; name some of them, or their folder"
                )
            };
            require(board.sources.len() + count <= MAX_TENSORBOARD_SOURCES, too_many).at_field(&field)?;
            let (mut jobs, mut before) = self.sweep_jobs_page(caller, *permit.subject(), None).await?;
            while before.is_some() {
                let (more, next) = self.sweep_jobs_page(caller, *permit.subject(), before).await?;
                jobs.extend(more);
                before = next;
            }
            require(jobs.iter().any(|job| !job.log_folders.is_empty()), || "none of its jobs has a log_dir".into())
                .at_field(&field)?;
            jobs.retain(Task::has_logs_to_show);
            if jobs.is_empty() {
                return Err(Error::refused(format!("no job of sweep {} has run, so it has no logs", permit.subject())));
            }
            let left_out = count - jobs.len();
            notices.extend(
                (left_out > 0).then(|| {
                    format!("It leaves out {left_out} of the sweep's {count} jobs, which have no logs so far.")
                }),
            );
            board
                .sources
                .extend(jobs.into_iter().rev().map(|job| LogSource { job: Some(job.id), ..LogSource::default() }));
        }
        Ok((spec, notices))
    }
}
