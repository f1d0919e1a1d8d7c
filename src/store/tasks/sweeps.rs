//! Submits and finds sweeps. A sweep is a set of jobs that were submitted together.

use std::sync::Arc;

use sea_orm::{ColumnTrait, EntityTrait, QueryFilter};

use crate::{
    domain::{
        Error, Result,
        base::id::{IdPrefix, TaskId, VcId},
        quoted,
        tenancy::access::{Caller, Permit, TaskIdentity},
    },
    proto::{Sweep, TaskSpec},
    store::{
        Store,
        db::entities::{sweep, sweep::Column},
        rows::{sweeps::find_sweep_by_request_key, tasks::request_key},
        writer::{
            batch::WriteOperation,
            submission::{SweepSubmission, digest_specs},
        },
    },
};

impl Store {
    /// Creates a sweep with all its jobs in one commit. Does nothing if its request id has created a sweep already.
    pub async fn submit_sweep(&self, submission: SweepSubmission) -> Result<()> {
        self.inner.writer.write_tasks(WriteOperation::SubmitSweep(Arc::new(submission))).await.map(drop)
    }

    /// Finds the sweep that the caller has created under this request id. Fails if that sweep was created from specs
    /// other than `sent_specs`.
    pub async fn find_repeated_sweep(
        &self,
        caller: &Caller,
        request_id: &str,
        sent_specs: &[TaskSpec],
    ) -> Result<Option<TaskIdentity>> {
        match find_sweep_by_request_key(&self.inner.readers, request_key(caller.user(), request_id)).await? {
            Some(earlier) if earlier.request_digest != digest_specs(sent_specs) => Err(Error::AlreadyExists(format!(
                "request_id {} has made a sweep from other specs; use a new request_id",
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
