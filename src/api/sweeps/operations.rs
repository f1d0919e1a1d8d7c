//! Applies one operation, such as pause or delete, to every job of a sweep.
//!
//! The jobs are changed a page at a time, each page in a commit of its own, so that a large sweep does not hold up
//! other users' writes. A call that is cut off has therefore changed some of the jobs, and repeating the call changes
//! the rest.

use std::pin::pin;

use futures::TryStreamExt;

use crate::{
    api::Api,
    auth::{LookupMatches, LookupTarget},
    domain::{
        Error, Result,
        base::amount::format_count,
        tenancy::access::{Caller, TaskIdentity, TaskOperation},
    },
    store::SweepJobOrder,
};

/// What a call has done to a sweep.
pub struct SweepOperationOutcome {
    /// The operation as it was authorized. It differs from the request if a priority was outside the caller's range.
    pub operation: TaskOperation,
    /// How many jobs the operation applied to.
    pub job_count: i32,
}

/// Returns the order in which `operation` goes through a sweep's jobs.
fn job_order(operation: TaskOperation) -> SweepJobOrder {
    match operation {
        // The last jobs in the queue go first, so that no job starts in the place of a job that was stopped.
        TaskOperation::Kill | TaskOperation::Pause => SweepJobOrder::NewestFirst,
        _ => SweepJobOrder::OldestFirst,
    }
}

impl Api {
    /// Applies `operation` to each job of the sweep `id` whose state allows the operation. `field` names the request's
    /// field that held `id`.
    pub(in crate::api) async fn apply_sweep_operation(
        &self,
        caller: &Caller,
        (field, id): (&str, &str),
        operation: TaskOperation,
    ) -> Result<SweepOperationOutcome> {
        let matches = self.access.find_matches(caller, LookupTarget::Sweep, field, id).await;
        let select = LookupMatches::selector_for(operation);
        let (sweep, audit_entry) =
            self.select_task_and_audit_entry(caller, matches, select, id, |id| format!("sweep {id}")).await?;
        let checked = self.check_sweep_operation(caller, &sweep, operation).await;
        let operation = self.audit_if_refused(audit_entry.clone(), checked).await?;

        let mut job_count = 0;
        let mut pages = pin!(self.store.sweep_job_pages(caller.authorize_read(&sweep)?, job_order(operation)));
        while let Some(jobs) = pages.try_next().await? {
            let mut permits = Vec::new();
            for job in jobs.iter().filter(|job| operation.may_apply_in_state(job.state)) {
                permits.push(caller.authorize_operation(&sweep.job_identity(job.id), operation)?);
            }
            if !permits.is_empty() {
                job_count += self.store.apply_user_operations_where_possible(permits).await? as i32;
            }
        }

        // The store audits each job's change. A call that changed nothing would otherwise leave no entry.
        if job_count == 0 {
            self.store.record_audit_entry(audit_entry, None).await?;
        }
        Ok(SweepOperationOutcome { operation, job_count })
    }

    /// Checks that the caller may apply `operation` to the sweep now, and returns the operation as it is authorized.
    async fn check_sweep_operation(
        &self,
        caller: &Caller,
        sweep: &TaskIdentity,
        operation: TaskOperation,
    ) -> Result<TaskOperation> {
        let permit = caller.authorize_operation(sweep, operation)?;
        if operation == TaskOperation::Delete {
            let progress = self.store.get_sweep(&caller.authorize_read(sweep)?).await?;
            if !progress.has_ended() {
                let unfinished = format_count((progress.count - progress.ended_count()) as u64, "unfinished job");
                let id = sweep.id;
                let remedy = "kill the sweep and wait for it to end before you delete it";
                return Err(Error::refused(format!("sweep {id} has {unfinished}; {remedy}")));
            }
        }
        Ok(permit.subject().operation)
    }
}
