//! Defines the submission of a task and of a sweep (a set of jobs submitted together), as they are queued for the task
//! writer.
//!
//! A client may send a request id, so that a retry creates nothing twice. The `request_key` is a hash of the user and
//! that id, and finds the earlier request. The `request_digest` is a hash of the specs, and shows whether both requests
//! asked for the same thing.

use std::ops::RangeInclusive;

use jiff::Timestamp;
use prost::Message;
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::{
    prepared_task::{PreparedTask, SubmissionPrerequisites},
    sweep_pages::SweepPages,
};
use crate::{
    domain::{
        Error, Result,
        base::{
            amount::format_count,
            error::{AtField, require},
            id::TaskId,
        },
        quoted,
        submit::{NewTask, initial_task},
        tenancy::{access::Permit, audit::AuditEntry},
    },
    proto::{RerunSweepRequest, SubmitJobsRequest, TaskKind, TaskSpec},
    store::{
        db::{entities::sweep, writer_connection::WriterTransaction},
        rows::{sweeps::find_sweep_by_request_key, tasks::request_key},
    },
};

/// About how many bytes a new task takes in the database besides its status and its specs: its event, its other columns
/// and its entries in indexes.
const OVERHEAD_BYTES_PER_TASK: usize = 1024;

/// An authorized new task, with what the writer needs to check it and to recognize a repeated request.
pub struct TaskSubmission {
    pub(in crate::store) permit: Box<Permit<NewTask>>,
    pub(super) task: PreparedTask,
    /// The TensorBoard that is created with the job, if the job asks for one.
    pub(super) own_tensorboard: Option<Box<PreparedTask>>,
    pub(super) prerequisites: SubmissionPrerequisites,
    request_id: String,
    pub(super) request_key: Option<Uuid>,
    pub(super) request_digest: Vec<u8>,
}

/// Hashes a spec as the client sent it. Repeated requests are compared by this digest, so a retry still matches after a
/// template or a default has changed.
pub(in crate::store) fn digest_spec(kind: TaskKind, sent_spec: &TaskSpec) -> Vec<u8> {
    Sha256::new_with_prefix(kind.as_str_name()).chain_update(sent_spec.encode_to_vec()).finalize().to_vec()
}

impl TaskSubmission {
    /// Prepares a submission. An empty `request_id` means that the request has no id.
    pub fn new(permit: Permit<NewTask>, request_id: &str, sent_spec: &TaskSpec) -> Self {
        let request_key = request_key(permit.user(), request_id);
        let request_digest = request_key.map(|_| digest_spec(permit.subject().kind, sent_spec)).unwrap_or_default();
        let prepare = |new_task: &NewTask| PreparedTask::from_new_task(permit.user(), new_task);
        Self {
            task: prepare(permit.subject()),
            own_tensorboard: permit.subject().tensorboard.as_ref().map(|tensorboard| prepare(tensorboard).into()),
            prerequisites: SubmissionPrerequisites::for_task(&permit),
            permit: Box::new(permit),
            request_id: request_id.to_owned(),
            request_key,
            request_digest,
        }
    }

    /// Returns the error for a request id that was used with another spec. The message does not name the earlier task,
    /// because the caller may no longer be allowed to see that task.
    pub(super) fn request_id_conflict(&self) -> Error {
        let request = quoted(&self.request_id);
        Error::AlreadyExists(format!("request_id {request} has made a task from another spec; use a new request_id"))
    }
}

/// The authorized jobs of a new sweep. They all have one owner and one virtual cluster.
pub struct SweepSubmission {
    pub(in crate::store) id: TaskId,
    first_job: Permit<NewTask>,
    pub(in crate::store) pages: SweepPages,
    pub(super) prerequisites: SubmissionPrerequisites,
    request_key: Option<Uuid>,
    request: SweepRequest,
}

/// The parts of a request for a sweep that do not belong to any of its jobs.
#[derive(Clone)]
pub struct SweepRequest {
    /// The client's id for the request, or empty if the request has none.
    pub request_id: String,
    pub validate_only: bool,
    /// A hash of what the request asks for, as the client sent it.
    pub(in crate::store) digest: Vec<u8>,
    /// If the request reruns failed jobs, the sweep that first ran them.
    rerun_of: Option<TaskId>,
}

impl SweepRequest {
    pub fn for_specs(request: &SubmitJobsRequest) -> Self {
        let add_spec = |hash: Sha256, spec: &TaskSpec| hash.chain_update(spec.encode_length_delimited_to_vec());
        Self {
            request_id: request.request_id.clone(),
            validate_only: request.validate_only,
            digest: request.specs.iter().fold(Sha256::new(), add_spec).finalize().to_vec(),
            rerun_of: None,
        }
    }

    /// Describes a request to rerun jobs that the sweep `first_sweep` first ran.
    pub fn for_rerun(request: &RerunSweepRequest, first_sweep: TaskId) -> Self {
        Self {
            request_id: request.request_id.clone(),
            validate_only: request.validate_only,
            digest: Sha256::digest(request.encode_to_vec()).to_vec(),
            rerun_of: request.only_failed.then_some(first_sweep),
        }
    }
}

impl SweepSubmission {
    /// Starts a submission with its first job.
    pub fn new(id: TaskId, first_job: Permit<NewTask>, request: SweepRequest) -> Result<Self> {
        let mut pages = SweepPages::default();
        pages.add_job(PreparedTask::from_new_task(first_job.user(), first_job.subject()))?;
        let prerequisites = SubmissionPrerequisites::for_task(&first_job);
        let request_key = request_key(first_job.user(), &request.request_id);
        Ok(Self { id, first_job, pages, prerequisites, request_key, request })
    }

    /// Adds a job. Fails if the job is not in the first job's virtual cluster.
    pub fn add_job(&mut self, job: &Permit<NewTask>) -> Result<()> {
        let new_task = job.subject();
        self.check_same_vc(new_task)?;
        self.prerequisites.add_task(new_task);
        self.pages.add_job(PreparedTask::from_new_task(job.user(), new_task))
    }

    /// Adds the jobs of a later part of the same sweep. Fails if they are not in the first job's virtual cluster.
    pub fn append(&mut self, later_part: Self) -> Result<()> {
        self.check_same_vc(later_part.first_job.subject())?;
        self.prerequisites.append(later_part.prerequisites);
        self.pages.append(later_part.pages)
    }

    fn check_same_vc(&self, job: &NewTask) -> Result<()> {
        let sweep_vc = &self.prerequisites.vc_name;
        let job_vc = job.spec.message().virtual_cluster();
        let problem = || format!("all jobs of a sweep must be in one virtual cluster, not in {sweep_vc} and {job_vc}");
        require(job.demand.vc == self.prerequisites.account.0, problem).at_field("specs")
    }

    pub fn first_job(&self) -> &Permit<NewTask> {
        &self.first_job
    }

    pub fn job_count(&self) -> i32 {
        self.pages.job_count as i32
    }

    /// Whether the jobs are created in later commits than the sweep itself.
    pub(in crate::store) fn is_staged(&self) -> bool {
        self.pages.closed_pages.len() > 1
    }

    /// Estimates how much the database will grow by the sweep's tasks.
    pub(in crate::store) fn estimated_stored_bytes(&self) -> u64 {
        (self.pages.uncompressed_bytes + self.pages.job_count * OVERHEAD_BYTES_PER_TASK) as u64
    }

    pub(super) fn audit_entry(&self) -> AuditEntry {
        self.first_job.audit_entry(format!("sweep {}, of {}", self.id, format_count(self.job_count() as u64, "job")))
    }

    /// Returns whether the same user has already created a sweep with this request id.
    pub(super) async fn is_repeated_request(&self, transaction: &WriterTransaction<'_>) -> Result<bool> {
        Ok(find_sweep_by_request_key(transaction, self.request_key).await?.is_some())
    }

    /// Builds the sweep's row. `seqs` is a range that has the `seq` of each of the sweep's jobs, and of no other task.
    pub(super) fn to_row(&self, seqs: RangeInclusive<i64>, now: Timestamp) -> sweep::Model {
        let (vc, _) = &self.prerequisites.account;
        sweep::Model {
            id: self.id.0,
            vc: vc.0,
            owner: self.first_job.user().to_owned(),
            request_key: self.request_key,
            create_time: now.as_millisecond(),
            first_seq: *seqs.start(),
            last_seq: *seqs.end(),
            max_parallel: self.first_job.subject().spec.message().max_parallel(),
            count: self.job_count(),
            succeeded: 0,
            failed: 0,
            killed: 0,
            deleted: 0,
            request_digest: self.request.digest.clone(),
            name: initial_task(self.first_job.user(), self.first_job.subject()).name_without_parameters().to_owned(),
            stopped_early: 0,
            rerun_of: self.request.rerun_of.map(|sweep| sweep.0),
        }
    }
}
