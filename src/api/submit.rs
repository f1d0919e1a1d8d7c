//! Submitting a task of any kind.

use std::collections::BTreeMap;

use jiff::Timestamp;
use prost::Message;

use super::Api;
use crate::{
    domain::{
        Error, Result,
        artifacts::log_folders::check_tensorboard_sources,
        base::{
            amount::{ResourceAmount, ResourceDimension},
            error::{AtField, require},
            id::TaskId,
            quantity::format_bytes,
            time::format_duration,
        },
        quoted,
        spec::{check_single_line, dependency, dependency::Dependency},
        submit::{NewTask, ProposedTask, ReferencedTask},
        tenancy::{
            access::{Caller, Permit},
            audit::AuditEntry,
        },
    },
    proto::{Reason, Task, TaskKind, TaskSpec},
    store::TaskSubmission,
};

/// A request to submit or launch.
pub struct SubmissionRequest {
    pub kind: TaskKind,
    pub submitted_spec: TaskSpec,
    pub request_id: String,
    pub validate_only: bool,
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

    /// For one that is refused.
    pub fn refusal_audit_entry(&self, caller: &Caller) -> AuditEntry {
        caller.audit_entry_in_vc(caller.vc_named_by(&self.submitted_spec), "a new task".into())
    }
}

pub fn check_request_id(id: &str) -> Result<()> {
    check_single_line(id, 128).at_field("request_id")
}

impl Api {
    /// With `validate_only`, the task has no id and no state.
    pub(super) async fn submit_task(&self, caller: &Caller, launch: SubmissionRequest) -> Result<Task> {
        let SubmissionRequest { kind, submitted_spec: sent, request_id, .. } = &launch;
        if launch.validate_only {
            check_request_id(request_id)?;
            return self
                .preview_task(caller, &self.validate_and_authorize_submission(caller, None, &launch).await?)
                .await;
        }
        let submitted = async {
            check_request_id(request_id)?;
            let permit =
                self.validate_and_authorize_submission(caller, Some(TaskId(uuid::Uuid::new_v4())), &launch).await?;
            self.store.submit_task(TaskSubmission::new(permit, request_id, sent)).await
        };
        let refusal = match submitted.await {
            Err(error) if error.is_refusal() => error,
            outcome => return outcome.map(Task::fitted_to_reply),
        };
        // A repeat gets its task even if the rules have changed since, as long as its owner may see that.
        if check_request_id(request_id).is_ok()
            && let Some(earlier) = self.store.find_repeated_task(caller, request_id, *kind, sent).await?
            && let Ok(permit) = caller.authorize_read(&earlier)
        {
            return self.store.get_task(&permit).await.map(Task::fitted_to_reply);
        }
        self.audit_if_refused(launch.refusal_audit_entry(caller), Err(refusal)).await
    }

    pub(super) async fn load_referenced_tasks(
        &self,
        caller: &Caller,
        sent: &TaskSpec,
    ) -> Result<BTreeMap<String, ReferencedTask>> {
        sent.tensorboard.iter().try_for_each(|board| check_tensorboard_sources(&board.sources))?;
        let mut named = BTreeMap::new();
        for (field, id) in Vec::from_iter(sent.task_references()) {
            let head = self.access.resolve_task(caller, None, &field, id).await?;
            let task = if field == "parent" {
                Task::default()
            } else {
                self.store.get_task(&caller.authorize_read(&head)?).await?
            };
            named.insert(id.to_owned(), ReferencedTask { task, identity: head });
        }
        dependency::check_dependencies(&sent.after)?;
        for (index, Dependency { id, .. }) in sent.after.iter().flat_map(|text| Dependency::parse(text)).enumerate() {
            let head = self.access.resolve_job_or_sweep(caller, &format!("after[{index}]"), id).await?;
            named.entry(id.to_owned()).or_insert(ReferencedTask { identity: head, task: Task::default() });
        }
        Ok(named)
    }

    async fn validate_and_authorize_submission(
        &self,
        caller: &Caller,
        id: Option<TaskId>,
        launch: &SubmissionRequest,
    ) -> Result<Permit<NewTask>> {
        let SubmissionRequest { kind, submitted_spec: sent, ssh_public_key, .. } = launch;
        self.check_spec_size(sent).at_field("spec")?;
        let (sent, notices) =
            &self.expand_sweep_log_sources(caller, sent).await.map_err(|error| error.under_field("spec"))?;
        let named = &self.load_referenced_tasks(caller, sent).await.map_err(|error| error.under_field("spec"))?;
        let (images, now) = (&self.images, Timestamp::now());
        let permit = caller.authorize_submit(&ProposedTask {
            id,
            kind: *kind,
            sent_spec: sent,
            referenced_tasks: named,
            images,
            ssh_public_key,
            now,
            sweep_member: None,
            notices,
        })?;
        permit.subject().with_own_tensorboard().try_for_each(|task| self.check_launchable(task))?;
        Ok(permit)
    }

    pub(super) fn check_launchable(&self, NewTask { id, spec, inputs: supplies, demand, .. }: &NewTask) -> Result<()> {
        let (message, replicas, most) = (spec.message(), demand.requested.replicas, self.limits.replicas);
        require(replicas <= most, || format!("{replicas} replicas are more than the limit of {most}"))
            .at_field(format_args!("spec.{}", message.framework().unwrap_or("roles")))?;
        if let Some(folder) = message
            .checkpoint_folder()
            .filter(|folder| self.launcher.locate_path(*id, message, supplies, folder).is_none())
        {
            let remedy = if supplies.home.is_some() {
                "Put it in /job, or on a mount"
            } else {
                "Put it on a mount, or have an admin give the virtual cluster a home storage"
            };
            let problem = format!("{} is on no storage, so it would not last. {remedy}", quoted(&folder));
            return Err(Error::invalid("spec.checkpoint_dir", problem));
        }
        self.check_spec_size(spec.message()).at_field("spec")?;
        let longest = self.limits.grace_period;
        require(spec.grace_period() <= longest, || format!("is more than the limit of {}", format_duration(longest)))
            .at_field("spec.grace_period")?;
        self.launcher.check_task_inputs(supplies).map_err(Error::refused)?;
        self.fixed_capacity.map_or(Ok(()), |capacity| check_fits_fixed_capacity(demand.requested, capacity))
    }

    pub(super) fn check_spec_size(&self, spec: &TaskSpec) -> Result<(), String> {
        let (size, limit) = (spec.encoded_len() as u64, self.limits.spec_size);
        require(size <= limit, || format!("it has {size} bytes, more than the limit of {}", format_bytes(limit)))
    }
}

fn check_fits_fixed_capacity(need: ResourceAmount, capacity: ResourceAmount) -> Result<()> {
    let Some(resource) = need.first_lacking_resource(capacity) else { return Ok(()) };
    let [need, have] = [need, capacity].map(|amount| resource.format_with_unit(amount.get(resource)));
    let remedy = match resource {
        ResourceDimension::Replicas => "raise local.max_replicas in the server's configuration",
        _ => "start the server with --local-gpus",
    };
    let problem = format!("this task could never start: it needs {need}, and this machine has {have}");
    Err(Error::Refused { reason: Reason::ExceedsCapacity, message: format!("{problem}. Ask for fewer, or {remedy}") })
}
