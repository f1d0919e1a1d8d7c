//! Validates, authorizes and stores the submission of a task of any kind.

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::Api;
use crate::{
    auth::LookupTarget,
    domain::{
        Error, Result,
        base::{error::AtField, id::TaskId},
        spec::{dependency, dependency::Dependency, inputs, output_folders::check_tensorboard_sources},
        submit::{
            NewTask, ProposedTask, ReferencedTask, Rerun,
            launch_checks::{check_request_id, check_spec_size},
        },
        tenancy::{
            access::{Caller, Permit},
            audit::AuditEntry,
        },
    },
    proto::{Task, TaskKind, TaskSpec},
    store::TaskSubmission,
};

/// The fields that the requests to submit a job and to launch a notebook, TensorBoard or shell have in common.
pub struct SubmissionRequest {
    pub kind: TaskKind,
    pub submitted_spec: TaskSpec,
    /// The client's idempotency key. A request that repeats the key gets the task that the first request created.
    pub request_id: String,
    pub validate_only: bool,
    /// The SSH key that a shell accepts. It is empty for other kinds of task.
    pub ssh_public_key: String,
    pub rerun: Option<Box<Rerun>>,
}

impl SubmissionRequest {
    pub fn new(kind: TaskKind, spec: Option<TaskSpec>, request_id: String, validate_only: bool) -> Self {
        Self {
            kind,
            submitted_spec: spec.unwrap_or_default(),
            request_id,
            validate_only,
            ssh_public_key: String::new(),
            rerun: None,
        }
    }

    /// Returns the audit entry to record if the submission is refused.
    pub fn refusal_audit_entry(&self, caller: &Caller) -> AuditEntry {
        caller.audit_entry_in_vc(caller.vc_named_by(&self.submitted_spec), "a new task".into())
    }
}

impl Api {
    /// Submits a task and returns it. With `validate_only` nothing is stored, and the task has no id and no state.
    ///
    /// The rare steps are boxed. Otherwise they would enlarge the future of every submission, which is copied at each
    /// layer of the middleware.
    pub(super) async fn submit_task(&self, caller: &Caller, submission: &SubmissionRequest) -> Result<Task> {
        if submission.validate_only {
            return Box::pin(self.preview_submission(caller, submission)).await;
        }
        match self.store_submission(caller, submission).await {
            Err(error) if error.is_refusal() => {
                Box::pin(self.answer_refused_submission(caller, submission, error)).await
            }
            outcome => outcome.map(Task::fitted_to_reply),
        }
    }

    /// Checks a submission, and returns the task that it would create.
    async fn preview_submission(&self, caller: &Caller, submission: &SubmissionRequest) -> Result<Task> {
        check_request_id(&submission.request_id)?;
        let permit = self.validate_and_authorize_submission(caller, None, submission).await?;
        self.preview_task(caller, &permit).await
    }

    /// Checks a submission, and creates its task.
    async fn store_submission(&self, caller: &Caller, submission: &SubmissionRequest) -> Result<Task> {
        let SubmissionRequest { submitted_spec, request_id, .. } = submission;
        check_request_id(request_id)?;
        let id = TaskId(uuid::Uuid::new_v4());
        let permit = self.validate_and_authorize_submission(caller, Some(id), submission).await?;
        let continued = submission.rerun.as_ref().filter(|_| permit.subject().continuation.is_some());
        let new_task = TaskSubmission::new(permit, request_id, submitted_spec);
        match continued {
            Some(rerun) => {
                let _slot = self.access.user_limiter.acquire_heavy_operation_slot(caller.user()).await?;
                Box::pin(self.store.submit_continuation(new_task, rerun)).await
            }
            None => self.store.submit_task(new_task).await,
        }
    }

    /// Audits and returns `refusal`, unless the submission repeats an earlier request. A repeated request gets the task
    /// that the first request created, as long as the caller may still see that task.
    async fn answer_refused_submission(
        &self,
        caller: &Caller,
        submission: &SubmissionRequest,
        refusal: Error,
    ) -> Result<Task> {
        let SubmissionRequest { kind, submitted_spec, request_id, .. } = submission;
        if check_request_id(request_id).is_ok()
            && let Some(earlier) = self.store.find_repeated_task(caller, request_id, *kind, submitted_spec).await?
            && let Ok(permit) = caller.authorize_read(&earlier)
        {
            return self.store.get_task(&permit).await.map(Task::fitted_to_reply);
        }
        self.audit_if_refused(submission.refusal_audit_entry(caller), Err(refusal)).await
    }

    /// Loads the tasks and sweeps that a spec refers to, keyed by each id as it is written in the spec. A TensorBoard's
    /// source jobs and the inputs are loaded whole. For `parent` and `after`, only the `identity` is loaded.
    pub(super) async fn load_referenced_tasks(
        &self,
        caller: &Caller,
        submitted_spec: &TaskSpec,
    ) -> Result<BTreeMap<String, ReferencedTask>> {
        submitted_spec
            .tensorboard
            .iter()
            .try_for_each(|tensorboard| check_tensorboard_sources(&tensorboard.sources))?;

        let mut referenced_tasks = BTreeMap::new();
        for (field, id) in Vec::from_iter(submitted_spec.task_references()) {
            let identity = self.access.resolve_task(caller, None, &field, id).await?;
            let task = if field == "parent" {
                Task::default()
            } else {
                self.store.get_task(&caller.authorize_read(&identity)?).await?
            };
            referenced_tasks.insert(id.to_owned(), ReferencedTask::new(identity, task));
        }

        dependency::check_dependencies(&submitted_spec.after)?;
        for (index, Dependency { id, .. }) in
            submitted_spec.after.iter().flat_map(|text| Dependency::parse(text)).enumerate()
        {
            let identity =
                self.access.resolve(caller, LookupTarget::JobOrSweep, &format!("after[{index}]"), id).await?;
            referenced_tasks.entry(id.to_owned()).or_insert(ReferencedTask::new(identity, Task::default()));
        }

        inputs::check_inputs(&submitted_spec.inputs)?;
        for (name, text) in &submitted_spec.inputs {
            let field = inputs::input_field_path(name);
            let id = Dependency::parse(text).at_field(&field)?.id;
            referenced_tasks.insert(id.to_owned(), self.load_input(caller, &field, id).await?);
        }
        Ok(referenced_tasks)
    }

    /// Checks a submission, and returns the permit to store its task. `id` is the new task's id, or `None` with
    /// `validate_only`.
    async fn validate_and_authorize_submission(
        &self,
        caller: &Caller,
        id: Option<TaskId>,
        submission: &SubmissionRequest,
    ) -> Result<Permit<NewTask>> {
        let SubmissionRequest { kind, submitted_spec, ssh_public_key, .. } = submission;
        check_spec_size(submitted_spec, &self.limits).at_field("spec")?;
        let (submitted_spec, notices) =
            &self.expand_sweep_log_sources(caller, submitted_spec).await.map_err(|error| error.under_field("spec"))?;
        let referenced_tasks =
            &self.load_referenced_tasks(caller, submitted_spec).await.map_err(|error| error.under_field("spec"))?;

        let permit = caller.authorize_submit(&ProposedTask {
            id,
            kind: *kind,
            sent_spec: submitted_spec,
            referenced_tasks,
            images: &self.images,
            ssh_public_key,
            now: Timestamp::now(),
            sweep_member: None,
            rerun: submission.rerun.as_deref(),
            notices,
        })?;
        permit.subject().self_and_own_tensorboard().try_for_each(|task| self.check_launchable(task))?;
        Ok(permit)
    }

    /// Checks that a task is within the server's limits, and that the launcher could run it.
    pub(super) fn check_launchable(&self, task: &NewTask) -> Result<()> {
        let locate = |path: &str| self.launcher.locate_path(task.id, task.spec.message(), &task.inputs, path);
        task.check_within_limits(&self.limits)?;
        task.check_checkpoints_are_kept(|path| locate(path).is_some())?;
        self.launcher.check_task_inputs(&task.inputs).map_err(Error::refused)?;
        self.launcher.check_spec(&task.spec).map_err(|error| error.under_field("spec"))?;
        self.fixed_capacity.map_or(Ok(()), |capacity| task.check_fits_machine(capacity))
    }
}
