//! Sweeps: submitting one, finding it, and counting its jobs as they end.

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

/// Jobs of one account.
pub struct SweepSubmission {
    pub(crate) id: TaskId,
    first_job: Permit<NewTask>,
    pub(crate) jobs: Vec<EncodedPreparedTask>,
    pub(crate) prerequisites: SubmissionPrerequisites,
    request_key: Option<Uuid>,
    request_digest: Vec<u8>,
}

fn digest_specs(sent: &[TaskSpec]) -> Vec<u8> {
    sent.iter()
        .fold(Sha256::new(), |hash, spec| hash.chain_update(spec.encode_length_delimited_to_vec()))
        .finalize()
        .to_vec()
}

impl SweepSubmission {
    /// An empty `request_id` is none.
    pub fn new(id: TaskId, first: Permit<NewTask>, request_id: &str, sent: &[TaskSpec]) -> Self {
        let (jobs, needs) = (
            vec![PreparedTask::from_new_task(first.user(), first.subject()).encode()],
            SubmissionPrerequisites::for_task(&first),
        );
        let request = request_key(first.user(), request_id);
        Self {
            id,
            first_job: first,
            jobs,
            prerequisites: needs,
            request_key: request,
            request_digest: digest_specs(sent),
        }
    }

    pub fn add_job(&mut self, job: &Permit<NewTask>) -> Result<()> {
        let (new, one) = (job.subject(), &self.prerequisites.vc_name);
        let other = new.spec.message().virtual_cluster();
        let problem = || format!("a sweep is in one virtual cluster, not in {one} and {other}");
        require(new.demand.vc == self.prerequisites.account.0, problem).at_field("specs")?;
        self.prerequisites.add_task(new);
        self.jobs.push(PreparedTask::from_new_task(job.user(), new).encode());
        Ok(())
    }

    pub fn first_job(&self) -> &Permit<NewTask> {
        &self.first_job
    }

    pub fn job_count(&self) -> i32 {
        self.jobs.len() as i32
    }

    pub(crate) fn audit_entry(&self) -> AuditEntry {
        self.first_job.audit_entry(format!("sweep {}, of {} jobs", self.id, self.job_count()))
    }

    pub(crate) async fn is_repeated_request(&self, transaction: &Transaction) -> Result<bool> {
        Ok(find_by_request_key(transaction, self.request_key).await?.is_some())
    }

    pub(crate) fn to_row(&self, seqs: RangeInclusive<i64>, now: Timestamp) -> sweep::Model {
        sweep::Model {
            id: self.id.0,
            vc: self.prerequisites.account.0.0,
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

    /// Without its virtual cluster's name.
    pub(crate) fn to_proto(&self) -> Sweep {
        let Self { max_parallel, count, succeeded, failed, killed, .. } = *self;
        let create_time = Timestamp::from_millisecond(self.create_time).ok().map(time::to_proto);
        let (id, owner) = (self.id.to_string(), self.owner.clone());
        Sweep { id, owner, virtual_cluster: String::new(), create_time, max_parallel, count, succeeded, failed, killed }
    }
}

async fn find_by_request_key(connection: &impl ConnectionTrait, request: Option<Uuid>) -> Result<Option<sweep::Model>> {
    let Some(request) = request else { return Ok(None) };
    Ok(sweep::Entity::find().filter(ColumnTrait::eq(&Column::RequestKey, request)).one(connection).await?)
}

impl Store {
    /// Does nothing if its request id has made a sweep already.
    pub async fn submit_sweep(&self, submission: SweepSubmission) -> Result<()> {
        self.0.writer.write_tasks(WriteOperation::SubmitSweep(Arc::new(submission))).await.map(drop)
    }

    /// The sweep that the caller has made under this request id. An error if that was from other specs.
    pub async fn find_repeated_sweep(
        &self,
        caller: &Caller,
        request_id: &str,
        sent: &[TaskSpec],
    ) -> Result<Option<TaskIdentity>> {
        match find_by_request_key(&self.0.readers, request_key(caller.user(), request_id)).await? {
            Some(earlier) if earlier.request_digest != digest_specs(sent) => Err(Error::AlreadyExists(format!(
                "request_id {} has made a sweep from other specs; use a new one",
                quoted(request_id)
            ))),
            earlier => Ok(earlier.map(|sweep| sweep.to_task_identity())),
        }
    }

    /// As `heads`.
    pub async fn find_sweeps_by_prefix(&self, prefix: &IdPrefix) -> Result<Vec<TaskIdentity>> {
        let query = sweep::Entity::find().filter(ColumnTrait::between(
            &Column::Id,
            *prefix.id_range().start(),
            *prefix.id_range().end(),
        ));
        Ok(query.all(&self.0.readers).await?.iter().map(sweep::Model::to_task_identity).collect())
    }

    pub async fn get_sweep(&self, permit: &Permit<TaskId>) -> Result<Sweep> {
        let row = sweep::Entity::find_by_id(permit.subject().0).one(&self.0.readers).await?;
        let row = row.ok_or_else(|| Error::NotFound(format!("there is no sweep {}", permit.subject())))?;
        let vc = self.directory().await?.vc_by_id(VcId(row.vc)).map(|vc| vc.name().to_owned());
        Ok(Sweep { virtual_cluster: vc.unwrap_or_default(), ..row.to_proto() })
    }
}

/// What one commit adds to a sweep's.
#[derive(Default)]
pub(crate) struct SweepCountDelta {
    succeeded: i32,
    failed: i32,
    killed: i32,
    pub deleted: i32,
}

impl SweepCountDelta {
    pub fn count_job(&mut self, end: Option<TaskState>, is_deleted: bool) {
        self.succeeded += i32::from(end == Some(TaskState::Succeeded));
        self.failed += i32::from(end == Some(TaskState::Failed));
        self.killed += i32::from(end == Some(TaskState::Killed));
        self.deleted += i32::from(is_deleted);
    }
}

pub(crate) async fn add_to_sweep_counts(transaction: &Transaction, id: Uuid, more: &SweepCountDelta) -> Result<()> {
    let columns = [
        (Column::Succeeded, more.succeeded),
        (Column::Failed, more.failed),
        (Column::Killed, more.killed),
        (Column::Deleted, more.deleted),
    ];
    let update = sweep::Entity::update_many().filter(ColumnTrait::eq(&Column::Id, id));
    let update =
        columns.into_iter().fold(update, |update, (column, more)| update.col_expr(column, Expr::col(column).add(more)));
    Ok(update.exec(transaction).await.map(drop)?)
}

pub(crate) async fn delete_sweep_if_empty(transaction: &Transaction, id: Uuid) -> Result<()> {
    let is_empty = Expr::col(Column::Deleted).eq(Expr::col(Column::Count));
    Ok(sweep::Entity::delete_many()
        .filter(ColumnTrait::eq(&Column::Id, id))
        .filter(is_empty)
        .exec(transaction)
        .await
        .map(drop)?)
}
