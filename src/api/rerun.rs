//! Implements RerunJob. `domain::submit::rerun` decides what the new job takes from the earlier job.

use super::{Api, submit::SubmissionRequest};
use crate::{
    domain::{
        Result,
        base::error::AtField,
        submit::{Rerun, launch_checks::check_spec_size},
        tenancy::access::Caller,
    },
    proto::{RerunJobRequest, Task, TaskKind},
};

impl Api {
    pub(super) async fn rerun_job(&self, caller: &Caller, request: RerunJobRequest) -> Result<Task> {
        let RerunJobRequest { id, spec, continues, request_id, validate_only } = request;
        let changes = spec.unwrap_or_default();
        let (earlier, audit_entry) = self
            .resolve_task_with_audit_entry(caller, Some(TaskKind::Job), ("id", &id), |id| {
                format!("a rerun of task {id}")
            })
            .await?;

        let prepare = async {
            check_spec_size(&changes, &self.limits).at_field("spec")?;
            let earlier_job = self.store.get_task_with_submitted_spec(&caller.authorize_read(&earlier)?).await?;
            Rerun::prepare(caller.user(), earlier_job, &changes, continues)
        };
        let (rerun, spec) = self.audit_if_refused(audit_entry, prepare.await).await?;

        let submission = SubmissionRequest::new(TaskKind::Job, Some(spec), request_id, validate_only);
        self.submit_task(caller, &SubmissionRequest { rerun: Some(rerun.into()), ..submission }).await
    }
}
