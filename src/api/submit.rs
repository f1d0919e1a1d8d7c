//! Submitting a task of any kind.

use std::collections::BTreeMap;

use jiff::Timestamp;
use prost::Message;

use super::Api;
use crate::{
    domain::{
        Error, Result,
        access::{Caller, Permit},
        amount::{Amount, Resource},
        audit::Deed,
        dependency::{self, Dependency},
        error::{AtField, require},
        id::TaskId,
        log_folders::check_sources,
        quantity::format_bytes,
        quoted,
        spec::check_line,
        submit::{Named, NewTask, Proposal},
        time::format_duration,
    },
    proto::{Reason, Task, TaskKind, TaskSpec},
    store::Submission,
};

/// A request to submit or launch.
pub struct Launch {
    pub kind: TaskKind,
    pub sent: TaskSpec,
    pub request_id: String,
    pub validate_only: bool,
    pub ssh_public_key: String,
}

impl Launch {
    pub fn new(kind: TaskKind, spec: Option<TaskSpec>, request_id: String, validate_only: bool) -> Self {
        Self { kind, sent: spec.unwrap_or_default(), request_id, validate_only, ssh_public_key: String::new() }
    }

    /// For one that is refused.
    pub fn deed(&self, caller: &Caller) -> Deed {
        caller.deed_in(caller.vc_named_by(&self.sent), "a new task".into())
    }
}

pub fn check_request_id(id: &str) -> Result<()> {
    check_line(id, 128).at("request_id")
}

impl Api {
    /// With `validate_only`, the task has no id and no state.
    pub(super) async fn launch(&self, caller: &Caller, launch: Launch) -> Result<Task> {
        let Launch { kind, sent, request_id, .. } = &launch;
        if launch.validate_only {
            check_request_id(request_id)?;
            return self.preview(caller, &self.resolve(caller, None, &launch).await?).await;
        }
        let submitted = async {
            check_request_id(request_id)?;
            let permit = self.resolve(caller, Some(TaskId(uuid::Uuid::new_v4())), &launch).await?;
            self.store.submit(Submission::new(permit, request_id, sent)).await
        };
        let refusal = match submitted.await {
            Err(error) if error.is_refusal() => error,
            outcome => return outcome.map(Task::fitted_to_reply),
        };
        // A repeat gets its task even if the rules have changed since, as long as its owner may see that.
        if check_request_id(request_id).is_ok()
            && let Some(earlier) = self.store.repeated(caller, request_id, *kind, sent).await?
            && let Ok(permit) = caller.may_read(&earlier)
        {
            return self.store.task(&permit).await.map(Task::fitted_to_reply);
        }
        self.audited(launch.deed(caller), Err(refusal)).await
    }

    pub(super) async fn named_by(&self, caller: &Caller, sent: &TaskSpec) -> Result<BTreeMap<String, Named>> {
        sent.tensorboard.iter().try_for_each(|board| check_sources(&board.sources))?;
        let mut named = BTreeMap::new();
        for (field, id) in Vec::from_iter(sent.named_tasks()) {
            let head = self.access.task(caller, None, &field, id).await?;
            let task =
                if field == "parent" { Task::default() } else { self.store.task(&caller.may_read(&head)?).await? };
            named.insert(id.to_owned(), Named { task, head });
        }
        dependency::check_all(&sent.after)?;
        for (index, Dependency { id, .. }) in sent.after.iter().flat_map(|text| Dependency::parse(text)).enumerate() {
            let head = self.access.job_or_sweep(caller, &format!("after[{index}]"), id).await?;
            named.entry(id.to_owned()).or_insert(Named { head, task: Task::default() });
        }
        Ok(named)
    }

    async fn resolve(&self, caller: &Caller, id: Option<TaskId>, launch: &Launch) -> Result<Permit<NewTask>> {
        let Launch { kind, sent, ssh_public_key, .. } = launch;
        self.check_size(sent).at("spec")?;
        let (sent, notices) = &self.with_jobs_of_sweeps(caller, sent).await.map_err(|error| error.within("spec"))?;
        let named = &self.named_by(caller, sent).await.map_err(|error| error.within("spec"))?;
        let (images, now) = (&self.images, Timestamp::now());
        let permit = caller.may_submit(&Proposal {
            id,
            kind: *kind,
            sent,
            named,
            images,
            ssh_public_key,
            now,
            member: None,
            notices,
        })?;
        permit.subject().all().try_for_each(|task| self.check_launchable(task))?;
        Ok(permit)
    }

    pub(super) fn check_launchable(&self, NewTask { id, spec, supplies, demand, .. }: &NewTask) -> Result<()> {
        let (message, replicas, most) = (spec.message(), demand.need.replicas, self.limits.replicas);
        require(replicas <= most, || format!("{replicas} replicas are more than the limit of {most}"))
            .at(format_args!("spec.{}", message.framework().unwrap_or("roles")))?;
        if let Some(folder) =
            message.checkpoint_folder().filter(|folder| self.launcher.locate(*id, message, supplies, folder).is_none())
        {
            let remedy = if supplies.home.is_some() {
                "Put it in /job, or on a mount"
            } else {
                "Put it on a mount, or have an admin give the virtual cluster a home storage"
            };
            let problem = format!("{} is on no storage, so it would not last. {remedy}", quoted(&folder));
            return Err(Error::invalid("spec.checkpoint_dir", problem));
        }
        self.check_size(spec.message()).at("spec")?;
        let longest = self.limits.grace_period;
        require(spec.grace_period() <= longest, || format!("is more than the limit of {}", format_duration(longest)))
            .at("spec.grace_period")?;
        self.launcher.check(supplies).map_err(Error::refused)?;
        self.fixed_capacity.map_or(Ok(()), |capacity| check_capacity(demand.need, capacity))
    }

    pub(super) fn check_size(&self, spec: &TaskSpec) -> Result<(), String> {
        let (size, limit) = (spec.encoded_len() as u64, self.limits.spec_size);
        require(size <= limit, || format!("it has {size} bytes, more than the limit of {}", format_bytes(limit)))
    }
}

fn check_capacity(need: Amount, capacity: Amount) -> Result<()> {
    let Some(resource) = need.lacks(capacity) else { return Ok(()) };
    let [need, have] = [need, capacity].map(|amount| resource.words(amount.of(resource)));
    let remedy = match resource {
        Resource::Replicas => "raise local.max_replicas in the server's configuration",
        _ => "start the server with --local-gpus",
    };
    let problem = format!("this task could never start: it needs {need}, and this machine has {have}");
    Err(Error::Refused { reason: Reason::ExceedsCapacity, message: format!("{problem}. Ask for fewer, or {remedy}") })
}
