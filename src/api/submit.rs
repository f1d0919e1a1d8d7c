//! Validates, authorizes and stores the submission of a task of any kind.

use std::collections::BTreeMap;

use jiff::Timestamp;
use prost::Message;

use super::Api;
use crate::{
    domain::{
        Error, Result,
        base::{
            amount::{ResourceAmount, ResourceDimension},
            error::{AtField, require},
            id::TaskId,
            quantity::format_bytes,
            text::check_single_line,
            time::format_duration,
        },
        quoted,
        spec::{dependency, dependency::Dependency, output_folders::check_tensorboard_sources},
        submit::{NewTask, ProposedTask, ReferencedTask},
        tenancy::{
            access::{Caller, Permit},
            audit::AuditEntry,
        },
    },
    proto::{Reason, Task, TaskKind, TaskSpec},
    store::TaskSubmission,
};

/// The fields that the requests to submit a job and to launch a notebook, TensorBoard or shell have in common.
pub struct SubmissionRequest {
    pub kind: TaskKind,
    pub submitted_spec: TaskSpec,
    pub request_id: String,
    pub validate_only: bool,
    /// The key that a shell accepts. It is empty for other kinds.
    pub ssh_public_key: String,
}

impl SubmissionRequest {
    pub fn new(kind: TaskKind, spec: Option<TaskSpec>, request_id: String, validate_only: bool) -> Self {
        Self {
            kind,
            submitted_spec: spec.unwrap_or_default(),
            request_id,
            validate_only,
            ssh_public_key: String::new(),
        }
    }

    /// Returns the audit entry to record if the submission is refused.
    pub fn refusal_audit_entry(&self, caller: &Caller) -> AuditEntry {
        caller.audit_entry_in_vc(caller.vc_named_by(&self.submitted_spec), "a new task".into())
    }
}

pub fn check_request_id(id: &str) -> Result<()> {
    check_single_line(id, 128).at_field("request_id")
}

impl Api {
    /// Submits a task and returns it. With `validate_only` nothing is stored, and the task has no id and no state.
    pub(super) async fn submit_task(&self, caller: &Caller, submission: SubmissionRequest) -> Result<Task> {
        let SubmissionRequest { kind, submitted_spec, request_id, .. } = &submission;
        if submission.validate_only {
            check_request_id(request_id)?;
            let permit = self.validate_and_authorize_submission(caller, None, &submission).await?;
            return self.preview_task(caller, &permit).await;
        }

        let submitted = async {
            check_request_id(request_id)?;
            let id = TaskId(uuid::Uuid::new_v4());
            let permit = self.validate_and_authorize_submission(caller, Some(id), &submission).await?;
            self.store.submit_task(TaskSubmission::new(permit, request_id, submitted_spec)).await
        };
        let refusal = match submitted.await {
            Err(error) if error.is_refusal() => error,
            outcome => return outcome.map(Task::fitted_to_reply),
        };

        // A repeated request gets the task that it created, even if it would be refused now, as long as the caller may
        // still see that task.
        if check_request_id(request_id).is_ok()
            && let Some(earlier) = self.store.find_repeated_task(caller, request_id, *kind, submitted_spec).await?
            && let Ok(permit) = caller.authorize_read(&earlier)
        {
            return self.store.get_task(&permit).await.map(Task::fitted_to_reply);
        }
        self.audit_if_refused(submission.refusal_audit_entry(caller), Err(refusal)).await
    }

    /// Loads the tasks and sweeps that a spec refers to, keyed by the id as the spec writes it. For `parent` and
    /// `after`, only the identity is loaded.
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
            referenced_tasks.insert(id.to_owned(), ReferencedTask { task, identity });
        }

        dependency::check_dependencies(&submitted_spec.after)?;
        for (index, Dependency { id, .. }) in
            submitted_spec.after.iter().flat_map(|text| Dependency::parse(text)).enumerate()
        {
            let identity = self.access.resolve_job_or_sweep(caller, &format!("after[{index}]"), id).await?;
            referenced_tasks.entry(id.to_owned()).or_insert(ReferencedTask { identity, task: Task::default() });
        }
        Ok(referenced_tasks)
    }

    /// Checks a submission, and returns the permit to store its task. `id` is `None` for a preview.
    async fn validate_and_authorize_submission(
        &self,
        caller: &Caller,
        id: Option<TaskId>,
        submission: &SubmissionRequest,
    ) -> Result<Permit<NewTask>> {
        let SubmissionRequest { kind, submitted_spec, ssh_public_key, .. } = submission;
        self.check_spec_size(submitted_spec).at_field("spec")?;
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
            notices,
        })?;
        permit.subject().with_own_tensorboard().try_for_each(|task| self.check_launchable(task))?;
        Ok(permit)
    }

    /// Checks that a task is within the server's limits, and that the launcher could run it.
    pub(super) fn check_launchable(&self, task: &NewTask) -> Result<()> {
        let NewTask { id, spec, inputs, demand, .. } = task;
        let message = spec.message();

        let replicas = demand.requested.replicas;
        let max_replicas = self.limits.replicas;
        require(replicas <= max_replicas, || format!("{replicas} replicas are more than the limit of {max_replicas}"))
            .at_field(format_args!("spec.{}", message.framework_name().unwrap_or("roles")))?;

        if let Some(folder) = message.checkpoint_folder()
            && self.launcher.locate_path(*id, message, inputs, &folder).is_none()
        {
            let remedy = if inputs.home.is_some() {
                "Put it in /job, or on a mount"
            } else {
                "Put it on a mount, or have an admin give the virtual cluster a home storage"
            };
            let problem = format!("{} is on no storage, so the checkpoints would be lost. {remedy}", quoted(&folder));
            return Err(Error::invalid("spec.checkpoint_dir", problem));
        }

        self.check_spec_size(spec.message()).at_field("spec")?;
        let max_grace_period = self.limits.grace_period;
        require(spec.grace_period() <= max_grace_period, || {
            format!("is more than the limit of {}", format_duration(max_grace_period))
        })
        .at_field("spec.grace_period")?;

        self.launcher.check_task_inputs(inputs).map_err(Error::refused)?;
        self.fixed_capacity.map_or(Ok(()), |capacity| check_fits_fixed_capacity(demand.requested, capacity))
    }

    pub(super) fn check_spec_size(&self, spec: &TaskSpec) -> Result<(), String> {
        let size = spec.encoded_len() as u64;
        let limit = self.limits.spec_size;
        require(size <= limit, || format!("the spec has {size} bytes, more than the limit of {}", format_bytes(limit)))
    }
}

/// Refuses a task that needs more than the local machine has.
fn check_fits_fixed_capacity(needed: ResourceAmount, capacity: ResourceAmount) -> Result<()> {
    let Some(resource) = needed.first_lacking_resource(capacity) else { return Ok(()) };
    let [needed, available] = [needed, capacity].map(|amount| resource.format_with_unit(amount.get(resource)));
    let remedy = match resource {
        ResourceDimension::Replicas => "raise local.max_replicas in the server's configuration",
        _ => "start the server with --local-gpus",
    };
    let problem = format!("this task could never start: it needs {needed}, and this machine has {available}");
    Err(Error::Refused { reason: Reason::ExceedsCapacity, message: format!("{problem}. Ask for fewer, or {remedy}") })
}
