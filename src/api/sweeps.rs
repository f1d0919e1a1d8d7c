//! What is done to a sweep as a unit: submitting it, killing it, and showing it in a TensorBoard.

use std::{collections::BTreeMap, sync::Arc};

use jiff::Timestamp;
use prost::Message;
use uuid::Uuid;

use super::{Api, submit::check_request_id};
use crate::{
    domain::{
        Error, Result,
        access::{Caller, Command, TaskHead},
        error::{AtField, require},
        id::TaskId,
        log_folders::{MAX_SOURCES, check_sources, source_field},
        quantity::format_bytes,
        submit::{Member, Named, Proposal},
        sweep::{MAX_SWEEP_BYTES, Matrix},
    },
    proto::{LogSource, SubmitJobsRequest, SubmitJobsResponse, Task, TaskKind, TaskSpec},
    store::{Query, SweepSubmission},
};

/// Each is a row in the one commit, for which all other writes wait.
const MAX_ENTRIES: usize = 500_000;

/// One spec of a request, without its matrix.
struct Part {
    spec: TaskSpec,
    matrix: Matrix,
    named: BTreeMap<String, Named>,
}

/// Names a field of the spec at `index` as the request has it.
fn in_specs(index: usize) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Invalid { field, problem } if field == "spec" => Error::invalid(format!("specs[{index}]"), problem),
        Error::Invalid { field, problem } => {
            Error::invalid(format!("specs[{index}].{}", field.strip_prefix("spec.").unwrap_or(&field)), problem)
        }
        other => other,
    }
}

fn check_bytes(bytes: u64) -> Result<()> {
    let problem = || format!("the jobs' specs together are larger than the limit of {}", format_bytes(MAX_SWEEP_BYTES));
    require(bytes <= MAX_SWEEP_BYTES, problem).at("specs")
}

impl Api {
    /// Counts before it expands anything.
    async fn parts(&self, caller: &Caller, specs: &[TaskSpec]) -> Result<Vec<Part>> {
        let (most_specs, most_jobs) = (self.limits.specs_per_batch, self.limits.jobs_per_sweep);
        require((1..=most_specs).contains(&(specs.len() as u64)), || {
            format!("give from 1 to the limit of {most_specs}")
        })
        .at("specs")?;
        let (cap, mut parts, mut jobs, mut bytes) =
            (specs.iter().find_map(|spec| spec.max_parallel), Vec::new(), 0u64, 0);
        for (index, sent) in specs.iter().enumerate() {
            let part = async {
                self.check_size(sent).at("spec")?;
                require(sent.max_parallel.is_none() || sent.max_parallel == cap, || {
                    "differs from an earlier spec's".into()
                })
                .at("max_parallel")?;
                require(sent.tensorboard.is_none(), || {
                    "the jobs of a sweep have none of their own; start one for the sweep".into()
                })
                .at("tensorboard")?;
                let (matrix, spec) =
                    (Matrix::of(sent)?, TaskSpec { matrix: BTreeMap::new(), max_parallel: cap, ..sent.clone() });
                jobs = jobs.saturating_add(matrix.jobs());
                require(jobs <= most_jobs, || format!("makes more than the limit of {most_jobs} jobs in a sweep"))
                    .at("matrix")?;
                Ok(Part { named: self.named_by(caller, &spec).await?, spec, matrix })
            };
            let part = part.await.map_err(in_specs(index))?;
            bytes += part.matrix.jobs() * part.spec.encoded_len() as u64;
            check_bytes(bytes)?;
            parts.push(part);
        }
        Ok(parts)
    }

    fn expand(
        &self,
        caller: &Caller,
        sweep: TaskId,
        parts: &[Part],
        request: &SubmitJobsRequest,
    ) -> Result<SweepSubmission> {
        let (mut jobs, mut bytes, mut entries, now) = (None::<SweepSubmission>, 0, 0, Timestamp::now());
        let is_real = !request.validate_only;
        for (index, Part { spec, matrix, named }) in parts.iter().enumerate() {
            for number in 0..matrix.jobs() {
                let (values, mut sent) = (&matrix.combination(number), spec.clone());
                sent.env.extend(values.clone());
                let (id, member) = (is_real.then(|| TaskId(Uuid::new_v4())), Some(Member { sweep, values }));
                let proposal = Proposal {
                    id,
                    kind: TaskKind::Job,
                    sent: &sent,
                    named,
                    images: &self.images,
                    ssh_public_key: "",
                    now,
                    member,
                    notices: &[],
                };
                let job = caller
                    .may_submit(&proposal)
                    .and_then(|job| self.check_launchable(job.subject()).map(|()| job))
                    .map_err(in_specs(index))?;
                let stored = job.subject().spec.message();
                (bytes, entries) =
                    (bytes + stored.encoded_len() as u64, entries + stored.labels.len() + stored.after.len());
                let too_many = || {
                    format!("the jobs' labels and entries of `after` together are more than the limit of {MAX_ENTRIES}")
                };
                check_bytes(bytes).and(require(entries <= MAX_ENTRIES, too_many).at("specs"))?;
                match &mut jobs {
                    Some(jobs) => jobs.add(&job)?,
                    None => jobs = Some(SweepSubmission::new(sweep, job, &request.request_id, &request.specs)),
                }
            }
        }
        jobs.ok_or_else(|| Error::invalid("specs", "there is nothing to run"))
    }

    async fn new_sweep(self: &Arc<Self>, caller: &Caller, request: &SubmitJobsRequest) -> Result<SubmitJobsResponse> {
        check_request_id(&request.request_id)?;
        let (turn, parts) = (self.access.shares.turn(caller.user()).await?, self.parts(caller, &request.specs).await?);
        let (api, owner, id, asked) = (self.clone(), caller.clone(), TaskId(Uuid::new_v4()), request.clone());
        let expanded = tokio::task::spawn_blocking(move || (api.expand(&owner, id, &parts, &asked), turn));
        let (sweep, _turn) = expanded.await.map_err(Error::internal)?;
        let (count, sweep) = sweep.map(|sweep| (sweep.count(), sweep))?;
        if request.validate_only {
            let Task { spec: first_spec, explanation: first_explanation, .. } =
                self.preview(caller, sweep.first()).await?;
            return Ok(SubmitJobsResponse { sweep_id: String::new(), count, first_spec, first_explanation });
        }
        self.store.submit_sweep(sweep).await?;
        Ok(SubmitJobsResponse { sweep_id: id.to_string(), count, ..Default::default() })
    }

    /// What the request's id has made, even if the rules have changed since, as long as its owner may see that.
    async fn repeated(&self, caller: &Caller, request: &SubmitJobsRequest) -> Result<Option<SubmitJobsResponse>> {
        if check_request_id(&request.request_id).is_err() {
            return Ok(None);
        }
        let Some(earlier) = self.store.repeated_sweep(caller, &request.request_id, &request.specs).await? else {
            return Ok(None);
        };
        let unseen = |_| Error::AlreadyExists("that request_id has made a sweep that you may no longer see".into());
        let sweep = self.store.sweep(&caller.may_read(&earlier).map_err(unseen)?).await?;
        Ok(Some(SubmitJobsResponse { sweep_id: sweep.id, count: sweep.count, ..Default::default() }))
    }

    pub(super) async fn submit_sweep(
        self: &Arc<Self>,
        caller: &Caller,
        request: SubmitJobsRequest,
    ) -> Result<SubmitJobsResponse> {
        if request.validate_only {
            return self.new_sweep(caller, &request).await;
        }
        let submitted = async {
            if let Some(earlier) = self.repeated(caller, &request).await? {
                return Ok(earlier);
            }
            // Of two at once, the store has kept the first.
            let own = self.new_sweep(caller, &request).await?;
            Ok(self.repeated(caller, &request).await?.unwrap_or(own))
        };
        let vc = request.specs.first().map_or("", |spec| caller.vc_named_by(spec));
        self.audited(caller.deed_in(vc, "a new sweep".into()), submitted.await).await
    }

    /// Some of the sweep's jobs, newest first, and where the next start.
    async fn jobs_of(&self, caller: &Caller, sweep: TaskId, before: Option<i64>) -> Result<(Vec<Task>, Option<i64>)> {
        let query = Query { sweep: Some(sweep), before, max_rows: 1000, max_bytes: 16 << 20, ..Query::default() };
        self.store.list(&caller.may_search(), &query).await.map(|page| (page.tasks, page.next))
    }

    /// The last in the queue go first, so that none starts in the place of one that was killed.
    pub(super) async fn kill_sweep(&self, caller: &Caller, id: &str) -> Result<usize> {
        let (sweep, deed) =
            self.aim_among(caller, self.access.sweeps("sweep_id", id).await, id, |id| format!("sweep {id}")).await?;
        self.audited(deed.clone(), caller.may_order(&sweep, Command::Kill)).await?;
        let (mut killed, mut before) = (0, None);
        loop {
            let (jobs, next) = self.jobs_of(caller, sweep.id, before).await?;
            let head = |job: &Task| {
                Ok::<_, Error>(TaskHead {
                    id: job.id.parse().map_err(Error::internal)?,
                    kind: job.kind(),
                    ..sweep.clone()
                })
            };
            let orders = jobs
                .iter()
                .filter(|job| !job.state().has_ended())
                .map(|job| caller.may_order(&head(job)?, Command::Kill));
            match self.store.kill(orders.collect::<Result<_>>()?).await {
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
            self.store.record(deed, None).await?;
        }
        Ok(killed)
    }

    /// `sent` with each sweep among its sources replaced by its jobs, and what its owner should know of that.
    pub(super) async fn with_jobs_of_sweeps(
        &self,
        caller: &Caller,
        sent: &TaskSpec,
    ) -> Result<(TaskSpec, Vec<String>)> {
        let (mut spec, mut notices) = (sent.clone(), Vec::new());
        let Some(board) = &mut spec.tensorboard else { return Ok((spec, notices)) };
        check_sources(&board.sources)?;
        for (index, source) in std::mem::take(&mut board.sources).into_iter().enumerate() {
            let (field, Some(id)) = (source_field(index) + ".sweep", &source.sweep) else {
                board.sources.push(source);
                continue;
            };
            let permit = self.access.readable_sweep(caller, &field, id).await?;
            let count = self.store.sweep(&permit).await?.count as usize;
            let too_many = || {
                format!("its {count} jobs pass the limit of {MAX_SOURCES} sources; name some of them, or their folder")
            };
            require(board.sources.len() + count <= MAX_SOURCES, too_many).at(&field)?;
            let (mut jobs, mut before) = self.jobs_of(caller, *permit.subject(), None).await?;
            while before.is_some() {
                let (more, next) = self.jobs_of(caller, *permit.subject(), before).await?;
                jobs.extend(more);
                before = next;
            }
            require(jobs.iter().any(|job| !job.log_folders.is_empty()), || "none of its jobs has a log_dir".into())
                .at(&field)?;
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
