//! Stores sweeps: it submits and finds them, and counts their jobs as the jobs end.

use std::{ops::RangeInclusive, sync::Arc};

use jiff::Timestamp;
use prost::Message;
use sea_orm::{
    ColumnTrait, ConnectionTrait, EntityTrait, QueryFilter,
    sea_query::{Expr, ExprTrait},
};
use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::rows::request_key;
use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            id::{IdPrefix, TaskId},
            time,
        },
        quoted,
        submit::NewTask,
        tenancy::{
            access::{Caller, Permit, TaskIdentity},
            audit::AuditEntry,
            vc::VcId,
        },
    },
    proto::{Sweep, TaskKind, TaskSpec, TaskState},
    store::{
        Store,
        db::{
            entities::{sweep, sweep::Column},
            pool::Transaction,
        },
        writer::{
            batch::WriteOperation,
            prepared_task::{EncodedPreparedTask, PreparedTask, SubmissionPrerequisites},
        },
    },
};

/// The authorized jobs of a new sweep. They all have one owner and one virtual cluster.
pub struct SweepSubmission {
    pub(in crate::store) id: TaskId,
    first_job: Permit<NewTask>,
    pub(in crate::store) jobs: Vec<EncodedPreparedTask>,
    pub(in crate::store) prerequisites: SubmissionPrerequisites,
    request_key: Option<Uuid>,
    request_digest: Vec<u8>,
}

/// Hashes the specs as the client sent them, to recognize a repeated request.
fn digest_specs(sent_specs: &[TaskSpec]) -> Vec<u8> {
    sent_specs
        .iter()
        .fold(Sha256::new(), |hash, spec| hash.chain_update(spec.encode_length_delimited_to_vec()))
        .finalize()
        .to_vec()
}

impl SweepSubmission {
    /// Starts a submission with its first job. An empty `request_id` means that the request has none.
    pub fn new(id: TaskId, first_job: Permit<NewTask>, request_id: &str, sent_specs: &[TaskSpec]) -> Self {
        let jobs = vec![PreparedTask::from_new_task(first_job.user(), first_job.subject()).encode()];
        let prerequisites = SubmissionPrerequisites::for_task(&first_job);
        let request_key = request_key(first_job.user(), request_id);
        Self { id, first_job, jobs, prerequisites, request_key, request_digest: digest_specs(sent_specs) }
    }

    /// Adds a job. Fails if it is in another virtual cluster than the first job.
    pub fn add_job(&mut self, job: &Permit<NewTask>) -> Result<()> {
        let new_task = job.subject();
        let sweep_vc = &self.prerequisites.vc_name;
        let job_vc = new_task.spec.message().virtual_cluster();
        let problem = || format!("a sweep is in one virtual cluster, not in {sweep_vc} and {job_vc}");
        require(new_task.demand.vc == self.prerequisites.account.0, problem).at_field("specs")?;

        self.prerequisites.add_task(new_task);
        self.jobs.push(PreparedTask::from_new_task(job.user(), new_task).encode());
        Ok(())
    }

    pub fn first_job(&self) -> &Permit<NewTask> {
        &self.first_job
    }

    pub fn job_count(&self) -> i32 {
        self.jobs.len() as i32
    }

    pub(in crate::store) fn audit_entry(&self) -> AuditEntry {
        self.first_job.audit_entry(format!("sweep {}, of {} jobs", self.id, self.job_count()))
    }

    pub(in crate::store) async fn is_repeated_request(&self, transaction: &Transaction) -> Result<bool> {
        Ok(find_by_request_key(transaction, self.request_key).await?.is_some())
    }

    /// Builds the sweep's row. `seqs` are the numbers of the events that creating its jobs made.
    pub(in crate::store) fn to_row(&self, seqs: RangeInclusive<i64>, now: Timestamp) -> sweep::Model {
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
            request_digest: self.request_digest.clone(),
        }
    }
}

impl sweep::Model {
    fn to_task_identity(&self) -> TaskIdentity {
        TaskIdentity { id: TaskId(self.id), kind: TaskKind::Unspecified, owner: self.owner.clone(), vc: VcId(self.vc) }
    }

    /// Converts the row to a message. The virtual cluster's name is left empty, because the row has only its id.
    pub(in crate::store) fn to_proto(&self) -> Sweep {
        let Self { max_parallel, count, succeeded, failed, killed, .. } = *self;
        let create_time = Timestamp::from_millisecond(self.create_time).ok().map(time::to_proto);
        let id = self.id.to_string();
        let owner = self.owner.clone();
        Sweep { id, owner, virtual_cluster: String::new(), create_time, max_parallel, count, succeeded, failed, killed }
    }
}

async fn find_by_request_key(connection: &impl ConnectionTrait, key: Option<Uuid>) -> Result<Option<sweep::Model>> {
    let Some(key) = key else { return Ok(None) };
    Ok(sweep::Entity::find().filter(ColumnTrait::eq(&Column::RequestKey, key)).one(connection).await?)
}

impl Store {
    /// Creates a sweep with all its jobs in one commit. Does nothing if its request id has created a sweep already.
    pub async fn submit_sweep(&self, submission: SweepSubmission) -> Result<()> {
        self.inner.writer.write_tasks(WriteOperation::SubmitSweep(Arc::new(submission))).await.map(drop)
    }

    /// Finds the sweep that the caller has created under this request id. Fails if that sweep came from other specs.
    pub async fn find_repeated_sweep(
        &self,
        caller: &Caller,
        request_id: &str,
        sent_specs: &[TaskSpec],
    ) -> Result<Option<TaskIdentity>> {
        match find_by_request_key(&self.inner.readers, request_key(caller.user(), request_id)).await? {
            Some(earlier) if earlier.request_digest != digest_specs(sent_specs) => Err(Error::AlreadyExists(format!(
                "request_id {} has made a sweep from other specs; use a new one",
                quoted(request_id)
            ))),
            earlier => Ok(earlier.map(|sweep| sweep.to_task_identity())),
        }
    }

    /// Finds the sweeps whose ids start with `prefix`, so that the caller's rights to them can be checked.
    pub async fn find_sweeps_by_prefix(&self, prefix: &IdPrefix) -> Result<Vec<TaskIdentity>> {
        let query = sweep::Entity::find().filter(ColumnTrait::between(
            &Column::Id,
            *prefix.id_range().start(),
            *prefix.id_range().end(),
        ));
        Ok(query.all(&self.inner.readers).await?.iter().map(sweep::Model::to_task_identity).collect())
    }

    pub async fn get_sweep(&self, permit: &Permit<TaskId>) -> Result<Sweep> {
        let row = sweep::Entity::find_by_id(permit.subject().0).one(&self.inner.readers).await?;
        let row = row.ok_or_else(|| Error::NotFound(format!("there is no sweep {}", permit.subject())))?;
        let vc = self.directory().await?.vc_by_id(VcId(row.vc)).map(|vc| vc.name().to_owned());
        Ok(Sweep { virtual_cluster: vc.unwrap_or_default(), ..row.to_proto() })
    }
}

/// What one commit adds to a sweep's counts of jobs.
#[derive(Default)]
pub(in crate::store) struct SweepCountDelta {
    succeeded: i32,
    failed: i32,
    killed: i32,
    pub deleted: i32,
}

impl SweepCountDelta {
    /// Counts a job that this commit has ended (in `end_state`), deleted, or both.
    pub fn count_job(&mut self, end_state: Option<TaskState>, is_deleted: bool) {
        self.succeeded += i32::from(end_state == Some(TaskState::Succeeded));
        self.failed += i32::from(end_state == Some(TaskState::Failed));
        self.killed += i32::from(end_state == Some(TaskState::Killed));
        self.deleted += i32::from(is_deleted);
    }
}

pub(in crate::store) async fn add_to_sweep_counts(
    transaction: &Transaction,
    id: Uuid,
    delta: &SweepCountDelta,
) -> Result<()> {
    let columns = [
        (Column::Succeeded, delta.succeeded),
        (Column::Failed, delta.failed),
        (Column::Killed, delta.killed),
        (Column::Deleted, delta.deleted),
    ];
    let mut update = sweep::Entity::update_many().filter(ColumnTrait::eq(&Column::Id, id));
    for (column, increment) in columns {
        update = update.col_expr(column, Expr::col(column).add(increment));
    }
    Ok(update.exec(transaction).await.map(drop)?)
}

/// Deletes the sweep's row if all of its jobs have been deleted.
pub(in crate::store) async fn delete_sweep_if_empty(transaction: &Transaction, id: Uuid) -> Result<()> {
    let is_empty = Expr::col(Column::Deleted).eq(Expr::col(Column::Count));
    sweep::Entity::delete_many().filter(ColumnTrait::eq(&Column::Id, id)).filter(is_empty).exec(transaction).await?;
    Ok(())
}
