//! Makes the jobs of a sweep from its specs, and checks and authorizes every job.
//!
//! One spec may make many jobs, such as one for each combination of the values in its `matrix`. `domain::spec::sweep`
//! works out each job's parameters. A large sweep is split into parts, which are expanded on several threads at once.

use std::{
    collections::BTreeMap,
    num::NonZero,
    panic::resume_unwind,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering},
    },
    thread,
};

use jiff::Timestamp;
use prost::Message;
use uuid::Uuid;

use crate::{
    api::Api,
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            id::TaskId,
            quantity::format_bytes,
        },
        spec::sweep::{MAX_SWEEP_BYTES, SweepParameters},
        submit::{NewTask, ProposedTask, ReferencedTask, Rerun, SweepMember},
        tenancy::access::{Caller, Permit},
    },
    proto::{TaskKind, TaskSpec},
    store::{SweepRequest, SweepSubmission},
};

/// The maximum number of labels and dependencies, summed over all jobs of a sweep. Each label or dependency is a row of
/// its own in the database.
const MAX_LABEL_AND_DEPENDENCY_ROWS: u64 = 500_000;
/// The maximum number of threads that expand one sweep: the number of cores, limited to between 2 and 4. The minimum is
/// 2 so that tests cover the joining of a sweep's parts even on one core.
static MAX_THREADS: LazyLock<usize> =
    LazyLock::new(|| thread::available_parallelism().map_or(1, NonZero::get).clamp(2, 4));
/// Each part of a sweep, except for the last part, has at least this many jobs.
const MIN_JOBS_PER_THREAD: usize = 500;

/// One spec of a request, with its jobs' parameters split off.
pub(super) struct UnexpandedSweepSpec {
    pub spec: TaskSpec,
    pub parameters: SweepParameters,
    pub referenced_tasks: BTreeMap<String, ReferencedTask>,
    pub rerun: Option<Rerun>,
    /// The path of the request's field that errors in the spec are reported under, such as `specs[0]`.
    pub request_field: String,
}

/// A job that has yet to be made.
struct PlannedJob<'a> {
    id: TaskId,
    spec: &'a UnexpandedSweepSpec,
    /// The job's number among the jobs of `spec`.
    number: u64,
}

/// The expansion of one sweep.
pub(super) struct SweepExpansion<'a> {
    api: &'a Api,
    caller: &'a Caller,
    sweep: TaskId,
    specs: &'a [UnexpandedSweepSpec],
    request: &'a SweepRequest,
    now: Timestamp,
    /// The size of the specs of the jobs that all threads have made so far.
    spec_bytes: AtomicU64,
    /// The number of labels and dependencies of the same jobs.
    row_count: AtomicU64,
}

/// Returns a function that rewrites an error's field from `spec.x` or `x` to `x` under `request_field`.
pub(super) fn move_error_under(request_field: &str) -> impl Fn(Error) -> Error {
    move |error| match error {
        Error::Invalid { field, problem } if field == "spec" => Error::invalid(request_field, problem),
        Error::Invalid { field, problem } => {
            Error::invalid(format!("{request_field}.{}", field.strip_prefix("spec.").unwrap_or(&field)), problem)
        }
        other => other,
    }
}

/// Returns ids for a sweep's jobs, in order. The jobs that one commit creates then share a few pages of the database's
/// index of ids, where they would otherwise each change a page of their own.
fn sorted_random_ids(count: u64) -> impl Iterator<Item = TaskId> {
    let mut ids = Vec::from_iter((0..count).map(|_| Uuid::new_v4()));
    ids.sort_unstable();
    ids.into_iter().map(TaskId)
}

pub(super) fn check_total_spec_size(total_bytes: u64) -> Result<()> {
    let problem = || format!("the jobs' specs together are larger than the limit of {}", format_bytes(MAX_SWEEP_BYTES));
    require(total_bytes <= MAX_SWEEP_BYTES, problem).at_field("specs")
}

fn check_total_row_count(rows: u64) -> Result<()> {
    let limit = MAX_LABEL_AND_DEPENDENCY_ROWS;
    let problem = || format!("the jobs' labels and entries of `after` together are more than the limit of {limit}");
    require(rows <= limit, problem).at_field("specs")
}

fn no_jobs_error() -> Error {
    Error::invalid("specs", "there is nothing to run")
}

impl<'a> SweepExpansion<'a> {
    pub fn new(
        api: &'a Api,
        caller: &'a Caller,
        sweep: TaskId,
        specs: &'a [UnexpandedSweepSpec],
        request: &'a SweepRequest,
    ) -> Self {
        Self { api, caller, sweep, specs, request, now: Timestamp::now(), spec_bytes: 0.into(), row_count: 0.into() }
    }

    /// Makes all the jobs, and blocks meanwhile. If several jobs are invalid, the error is that of the first.
    pub fn run(&self) -> Result<SweepSubmission> {
        let ids = sorted_random_ids(self.specs.iter().map(|spec| spec.parameters.job_count()).sum());
        let numbered = self.specs.iter().flat_map(|spec| (0..spec.parameters.job_count()).map(move |n| (spec, n)));
        let jobs = Vec::from_iter(ids.zip(numbered).map(|(id, (spec, number))| PlannedJob { id, spec, number }));

        let mut parts = jobs.chunks(jobs.len().div_ceil(*MAX_THREADS).max(MIN_JOBS_PER_THREAD));
        let first_part = parts.next().unwrap_or_default();
        thread::scope(|scope| {
            let other_threads = Vec::from_iter(parts.map(|part| scope.spawn(|| self.expand_part(part))));
            let mut submission = self.expand_part(first_part)?;
            for thread in other_threads {
                submission.append(thread.join().unwrap_or_else(|panic| resume_unwind(panic))?)?;
            }
            Ok(submission)
        })
    }

    /// Makes some consecutive jobs of the sweep.
    fn expand_part(&self, jobs: &[PlannedJob]) -> Result<SweepSubmission> {
        let (first_job, other_jobs) = jobs.split_first().ok_or_else(no_jobs_error)?;
        let mut submission = SweepSubmission::new(self.sweep, self.make_job(first_job)?, self.request.clone())?;
        for job in other_jobs {
            submission.add_job(&self.make_job(job)?)?;
        }
        Ok(submission)
    }

    /// Makes one job, checks and authorizes it, and counts it towards the limits of the whole sweep.
    fn make_job(&self, planned: &PlannedJob) -> Result<Permit<NewTask>> {
        let UnexpandedSweepSpec { spec, parameters, referenced_tasks, rerun, request_field } = planned.spec;
        let parameters = &parameters.job_parameters(planned.number);
        let mut submitted_spec = spec.clone();
        submitted_spec.env.extend(parameters.clone());
        let proposal = ProposedTask {
            id: Some(planned.id).filter(|_| !self.request.validate_only),
            kind: TaskKind::Job,
            sent_spec: &submitted_spec,
            referenced_tasks,
            images: &self.api.images,
            ssh_public_key: "",
            now: self.now,
            sweep_member: Some(SweepMember { sweep: self.sweep, parameters }),
            rerun: rerun.as_ref(),
            notices: &[],
        };
        let job = self.caller.authorize_submit(&proposal).map_err(move_error_under(request_field))?;
        self.api.check_launchable(job.subject()).map_err(move_error_under(request_field))?;

        let stored_spec = job.subject().spec.message();
        let add_to = |total: &AtomicU64, count: usize| total.fetch_add(count as u64, Ordering::Relaxed) + count as u64;
        check_total_spec_size(add_to(&self.spec_bytes, stored_spec.encoded_len()))?;
        check_total_row_count(add_to(&self.row_count, stored_spec.labels.len() + stored_spec.after.len()))?;
        Ok(job)
    }
}
