//! Turns the spec that a caller sent into the task that is stored, and checks that the caller may submit it.
//!
//! The sent spec is merged over its template and the virtual cluster's defaults, and the result is checked as if the
//! caller had written all of it. So a template grants nothing: if an admin's template asks for 8 GPUs where the maximum
//! is 4, a job that uses the template is refused.
//!
//! [`Caller::authorize_submit`] is the entry point, and `build_new_task` has the steps in order.

mod input_folders;
mod interactive;
#[cfg(test)]
mod interactive_tests;
mod job_fields;
pub mod launch_checks;
mod merge;
mod rerun;
mod shell_like_job;
pub mod storage_probe;
mod tensorboard;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use jiff::Timestamp;

use self::storage_probe::DefaultImages;
pub use self::{
    rerun::{FolderContinuation, Rerun},
    shell_like_job::shell_spec_like_job,
};
use super::{
    Error, Result,
    base::{error::AtField, id::TaskId, path::RelativePath},
    lifecycle::{FinalState, LifecycleState, NextState},
    spec::{ParsedSpec, script, sweep::JobParameters},
    tenancy::{
        access::{Caller, Permit, TaskIdentity},
        directory::Directory,
        quota::TaskDemand,
        task_inputs::{TaskInputs, require_owner_in_vc},
        vc::Vc,
    },
};
use crate::proto::{InputFolder, Level, LogFolder, Reason, Task, TaskKind, TaskSpec, TemplateScope};

/// The text that stands for the task's id in a path.
const ID_PLACEHOLDER: &str = "{id}";

/// A request to submit one task, with everything from the store and the server that is needed to check the request.
#[derive(Debug, Clone, Copy)]
pub struct ProposedTask<'a> {
    /// The id that the task will have, or `None` in a dry run, which stores nothing.
    pub id: Option<TaskId>,
    pub kind: TaskKind,
    pub sent_spec: &'a TaskSpec,
    /// The tasks that the spec names, keyed by the text that names each of them.
    pub referenced_tasks: &'a BTreeMap<String, ReferencedTask>,
    pub images: &'a DefaultImages,
    /// A shell's public key, which has been validated already. Empty for other kinds of task.
    pub ssh_public_key: &'a str,
    pub now: Timestamp,
    pub sweep_member: Option<SweepMember<'a>>,
    pub rerun: Option<&'a Rerun>,
    /// Warnings for the owner about how `sent_spec` was put together.
    pub notices: &'a [String],
}

/// A job's place in a sweep, which is a set of jobs that are submitted together.
#[derive(Debug, Clone, Copy)]
pub struct SweepMember<'a> {
    pub sweep: TaskId,
    /// The job's parameters. `sent_spec` has these values in its `env` already.
    pub parameters: &'a JobParameters,
}

/// A task or a sweep that a spec names as its parent, as a dependency, as an input, or as a TensorBoard's source.
#[derive(Debug, Clone)]
pub struct ReferencedTask {
    pub identity: TaskIdentity,
    /// The whole task. It is loaded only for a TensorBoard's source, and for an input that is a job.
    pub task: Task,
    /// The jobs of an input that is a sweep.
    pub sweep_jobs: Vec<Task>,
}

impl ReferencedTask {
    pub fn new(identity: TaskIdentity, task: Task) -> Self {
        Self { identity, task, sweep_jobs: Vec::new() }
    }
}

impl ProposedTask<'_> {
    fn id_or_placeholder(&self) -> String {
        self.id.map_or_else(|| ID_PLACEHOLDER.to_owned(), |id| id.to_string())
    }

    /// Finds the task that `id` names. `field` is the spec's field to blame if there is no such task.
    fn referenced_task(&self, field: &str, id: &str) -> Result<&ReferencedTask> {
        self.referenced_tasks.get(id).ok_or_else(|| Error::invalid(field, "names no task"))
    }
}

impl Task {
    /// Returns the stored spec with this task's id in its folder paths replaced by `{id}`, and without a `working_dir`
    /// that is the task's code folder, so that a new task made from the spec gets folders of its own. The result stands
    /// in for `submitted_spec` where the task has none stored.
    pub fn spec_without_own_folders(&self) -> Option<TaskSpec> {
        let mut spec = *self.spec.clone()?;
        if spec.working_dir == self.code_folder() {
            spec.working_dir = None;
        }
        let paths = [&mut spec.job_path, &mut spec.work_path, &mut spec.log_dir, &mut spec.checkpoint_dir];
        for path in paths.into_iter().flatten() {
            *path = path.replace(&self.id, ID_PLACEHOLDER);
        }
        Some(spec.without_sweep_settings())
    }
}

/// A task that has passed every check and is ready to be stored. The store takes it as a `Permit<NewTask>`.
#[derive(Debug, Clone)]
pub struct NewTask {
    pub id: TaskId,
    pub kind: TaskKind,
    /// The spec in effect, with the template and all defaults merged in.
    pub spec: ParsedSpec,
    /// The spec as the caller sent it, without the settings that belong to a sweep as a whole.
    pub submitted_spec: TaskSpec,
    /// The resources that the task counts against its virtual cluster's quota.
    pub demand: TaskDemand,
    /// The folders, storages and secrets that the task is given.
    pub inputs: TaskInputs,
    pub parent: Option<TaskId>,
    pub sweep: Option<TaskId>,
    /// The job's parameters in its sweep.
    pub parameters: JobParameters,
    /// The job that this job reruns or continues.
    pub rerun_of: Option<TaskId>,
    pub continuation: Option<FolderContinuation>,
    pub log_folders: Vec<LogFolder>,
    pub input_folders: Vec<InputFolder>,
    /// Warnings for the owner, which become the task's first warning events.
    pub notices: Vec<String>,
    pub ssh_public_key: String,
    /// The TensorBoard that a job with a `log_dir` gets as its child, and that is stored together with the job.
    pub tensorboard: Option<Box<NewTask>>,
}

impl NewTask {
    /// This task, followed by its own TensorBoard if it has one.
    pub fn self_and_own_tensorboard(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.tensorboard.as_deref())
    }
}

/// Builds the fields of a task that follow from what was submitted, apart from `submitted_spec`. `lifecycle::submit`
/// then gives the task its first state.
pub fn initial_task(owner: &str, new_task: &NewTask) -> Task {
    let spec = new_task.spec.message();
    Task {
        id: new_task.id.to_string(),
        kind: new_task.kind.into(),
        name: spec.name().to_owned(),
        owner: owner.to_owned(),
        virtual_cluster: spec.virtual_cluster().to_owned(),
        priority: spec.priority(),
        spec: Some(spec.clone().into()),
        parent_id: spec.parent().to_owned(),
        tensorboard_id: new_task.tensorboard.as_ref().map(|tensorboard| tensorboard.id.to_string()).unwrap_or_default(),
        log_folders: new_task.log_folders.clone(),
        input_folders: new_task.input_folders.clone(),
        notices: new_task.notices.clone(),
        ssh_public_key: new_task.ssh_public_key.clone(),
        sweep_id: new_task.sweep.map(|sweep| sweep.to_string()).unwrap_or_default(),
        awaited: spec.after.clone(),
        parameters: new_task.parameters.clone(),
        rerun_of: new_task.rerun_of.map(|job| job.to_string()).unwrap_or_default(),
        continues: new_task.continuation.is_some(),
        inherited_code_folder: new_task
            .continuation
            .as_ref()
            .and_then(|continuation| continuation.inherited_code_folder.clone())
            .unwrap_or_default(),
        ..Task::default()
    }
}

/// Refuses a new child for a task that has been killed. A kill also ends a task's descendants, and a child that was
/// submitted afterwards would keep running.
pub fn check_parent_not_killed(parent: &Task) -> Result<()> {
    match LifecycleState::from_task(parent) {
        LifecycleState::Ended(FinalState::Killed) | LifecycleState::Stopping(NextState::End(FinalState::Killed)) => {
            Err(Error::refused(format!("the task's parent {} has been killed", parent.id)))
        }
        _ => Ok(()),
    }
}

impl Caller {
    /// Builds the task that `proposal` describes, and checks that the task is valid and that the caller may submit it.
    pub fn authorize_submit(&self, proposal: &ProposedTask) -> Result<Permit<NewTask>> {
        self.build_new_task(proposal, false)
            .map(|task| self.issue_permit(task))
            .map_err(|error| error.under_field("spec"))
    }

    /// The virtual cluster that the spec names, or else the one in the spec's template, if that is a personal template
    /// of the caller. Empty if neither names a virtual cluster.
    pub fn vc_named_by<'a>(&'a self, spec: &'a TaskSpec) -> &'a str {
        let from_template = || {
            let template = self.find_template(TemplateScope::User, "", spec.template.as_ref()?).ok()?;
            template.spec.as_ref()?.virtual_cluster.as_deref()
        };
        spec.virtual_cluster.as_deref().or_else(from_template).unwrap_or_default()
    }

    /// Chooses the task's virtual cluster. A spec that names none takes the virtual cluster of its parent, or else of
    /// its first TensorBoard source that is a job, if the caller is a user there.
    fn choose_vc<'a>(&'a self, proposal: &ProposedTask<'a>) -> Result<&'a Vc> {
        let first_reference =
            proposal.sent_spec.task_references().find_map(|(_, id)| proposal.referenced_tasks.get(id));
        let referenced_vc = first_reference.and_then(|task| self.directory().vc_by_id(task.identity.vc));
        match (self.vc_named_by(proposal.sent_spec), referenced_vc) {
            ("", Some(vc)) if self.level_on(vc.name()) >= Level::User => Ok(vc),
            (name, _) => self.resolve_vc(name),
        }
    }

    /// Completes and checks the proposed task. `is_child_tensorboard` is true for the TensorBoard of a job that is
    /// being submitted.
    fn build_new_task(&self, proposal: &ProposedTask, is_child_tensorboard: bool) -> Result<NewTask> {
        let id = proposal.id.unwrap_or_default();
        let kind = proposal.kind;
        let directory = self.directory();
        let (vc, owner) = require_owner_in_vc(directory, self.choose_vc(proposal)?.name(), self.user())?;

        // Complete the spec.
        let mut spec = self.merge_template_and_defaults(vc, proposal)?;
        if let Some(rerun) = proposal.rerun {
            rerun.choose_folders(&mut spec);
        }
        fill_folder_paths(&mut spec, vc, &owner.home, proposal)?;
        let code_folder = job_fields::apply_code_defaults(&mut spec, proposal)?;
        if kind == TaskKind::Job {
            self.resolve_job_fields(&mut spec, proposal)?;
        }
        let input_folders = self.resolve_input_folders(&mut spec, proposal)?;
        let parent = self.resolve_parent(&spec, proposal)?;
        spec.parent = parent.map(|parent| parent.to_string());
        for (index, port) in spec.ports.iter().enumerate() {
            kind.check_port_name(port).at_field(format_args!("ports[{index}].name"))?;
        }

        // The defaults of an interactive task depend on what it mounts, so its inputs are resolved once beforehand.
        let mut log_folders = Vec::new();
        let mut notices = Vec::new();
        if kind != TaskKind::Job {
            let parsed = ParsedSpec::parse_partial(spec.clone())?;
            let inputs = TaskInputs::resolve(directory, vc, owner, &parsed)?;
            notices.extend(interactive::apply_interactive_defaults(kind, vc, &mut spec, &parsed, &inputs)?);
            if kind == TaskKind::Tensorboard {
                log_folders =
                    self.resolve_tensorboard_sources(vc, &mut spec, &inputs, proposal, is_child_tensorboard)?;
            }
        }
        spec.image = spec.image.or_else(|| proposal.images.for_kind(kind).cloned());

        // Validate the complete spec.
        let spec = if kind == TaskKind::Job { ParsedSpec::parse(spec)? } else { ParsedSpec::parse_partial(spec)? };
        script::check_script_variables(spec.message())?;
        spec.message().check_memory_units()?;
        vc.check_maximums(&spec)?;
        vc.check_quota_resources_nonzero(kind, &spec)?;

        // Find the folders, storages and secrets that the task is given.
        let mut inputs = TaskInputs::resolve(directory, vc, owner, &spec)?;
        let log_dir = spec.message().log_dir.as_deref();
        if let Some(log_dir) = log_dir {
            log_folders.push(inputs.resolve_log_folder(vc, log_dir, Some(id)).at_field("log_dir")?);
        }
        inputs.add_log_volumes(self, vc, log_dir, &log_folders)?;
        inputs.add_input_folders(self, vc, &input_folders)?;
        inputs.code_folder = code_folder;
        if kind == TaskKind::Job && log_dir.is_none() && proposal.sent_spec.tensorboard.is_some() {
            return Err(Error::invalid("tensorboard", "a job has no TensorBoard without a `log_dir`"));
        }

        // Compare the task with the quota.
        let demand = spec.demand(vc.id());
        if let Some(excess) = vc.quota.describe_excess(&demand) {
            let message = format!("this task could never start in {}: {excess}. Ask for less", vc.name());
            return Err(Error::Refused { reason: Reason::ExceedsCapacity, message });
        }
        notices.extend(borrowing_notice(directory, vc, &demand));
        notices.extend(priority_notice(proposal.sent_spec, spec.message()));
        notices.extend(proposal.rerun.and_then(|rerun| rerun.folder_notice(spec.message())));
        notices.extend_from_slice(proposal.notices);
        let continuation = proposal.rerun.and_then(|rerun| rerun.folder_continuation(spec.message()));

        let mut task = NewTask {
            id,
            kind,
            spec,
            submitted_spec: proposal.sent_spec.clone().without_sweep_settings(),
            demand,
            inputs,
            parent,
            sweep: proposal.sweep_member.map(|member| member.sweep),
            parameters: proposal.sweep_member.map(|member| member.parameters.clone()).unwrap_or_default(),
            rerun_of: proposal.rerun.map(Rerun::earlier_job_id),
            continuation,
            log_folders,
            input_folders,
            notices,
            ssh_public_key: proposal.ssh_public_key.to_owned(),
            tensorboard: None,
        };
        if task.spec.message().log_dir.is_some() && task.sweep.is_none() {
            task.tensorboard = Some(self.build_child_tensorboard(vc, &task, proposal)?.into());
        }
        Ok(task)
    }

    /// Returns the id of the spec's parent, if it has one. The caller must be the parent's owner or an admin.
    fn resolve_parent(&self, spec: &TaskSpec, proposal: &ProposedTask) -> Result<Option<TaskId>> {
        let Some(id) = spec.parent.as_deref() else { return Ok(None) };
        let parent = &proposal.referenced_task("parent", id)?.identity;
        self.require_owner_or_admin(parent, "make it a parent")?;
        Ok(Some(parent.id))
    }
}

/// Returns a warning for the owner if the task did not get the priority that its spec asked for.
fn priority_notice(sent_spec: &TaskSpec, spec: &TaskSpec) -> Option<String> {
    let wanted = sent_spec.priority.filter(|wanted| *wanted != spec.priority())?;
    Some(format!("You may not set the priority {wanted}, so the task has the priority {}.", spec.priority()))
}

/// Returns a warning for the owner if the task can only borrow its GPUs, because its virtual cluster has no quota while
/// others do. Such a task may be preempted although its spec is not `preemptible`.
fn borrowing_notice(directory: &Directory, vc: &Vc, demand: &TaskDemand) -> Option<String> {
    let borrows = demand.charged_gpus() > 0 && vc.quota.is_unlimited() && directory.borrowing_vcs().contains(&vc.id());
    borrows.then(|| {
        format!(
            "The virtual cluster {} has no quota, so this task borrows its GPUs, and is preempted when a team with a \
             quota needs them.",
            vc.name()
        )
    })
}

/// Fills in the defaults of `job_path`, `work_path` and `data_path`, and rewrites each as a path from the root of its
/// storage. The job and work folders always end up inside `home`, the owner's folder on the home storage.
fn fill_folder_paths(spec: &mut TaskSpec, vc: &Vc, home: &str, proposal: &ProposedTask) -> Result<()> {
    if !vc.message().data_storage.is_empty() {
        spec.data_path.get_or_insert_default();
    }
    if !vc.message().home_storage.is_empty() {
        let day = proposal.now.strftime("%y%m%d");
        spec.job_path = spec.job_path.take().filter(|path| !path.is_empty());
        spec.job_path.get_or_insert_with(|| format!("{home}/jobs/{day}/{ID_PLACEHOLDER}"));
        spec.work_path.get_or_insert_default();
    }

    let job_path = spec.job_path.take();
    let work_path = spec.work_path.take();
    let data_path = spec.data_path.take();
    if job_path.is_none() && work_path.is_none() && data_path.is_none() {
        return Ok(());
    }
    let parsed = ParsedSpec::parse_partial(TaskSpec { job_path, work_path, data_path, ..TaskSpec::default() })?;
    let folders = parsed.folders().clone();

    let id = proposal.id_or_placeholder();
    let in_home = |path: RelativePath| path.relative_to(home).joined_to(home).replace(ID_PLACEHOLDER, &id);
    spec.job_path = folders.job.map(in_home);
    spec.work_path = folders.work.map(in_home);
    spec.data_path = folders.data.map(|path| path.to_string());
    Ok(())
}
