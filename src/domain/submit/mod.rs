//! From the spec that a caller sent to the one that is stored: their template and the virtual cluster's defaults go
//! under it, and the whole is checked as if they had written it.

mod interactive;
#[cfg(test)]
mod interactive_tests;
mod job_fields;
pub mod storage_probe;
pub mod task_inputs;
mod tensorboard;

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{
    Error, Result,
    artifacts::{code, log_folders::source_field_path},
    base::{
        error::{AtField, require},
        id::TaskId,
        overlay, path,
    },
    lifecycle::{FinalState, LifecycleState, NextState},
    spec::{ParsedSpec, script},
    tenancy::{
        access::{Caller, Permit, TaskIdentity},
        quota::TaskDemand,
        vc::Vc,
    },
};
use crate::proto::{Level, LogFolder, Mount, Reason, Task, TaskKind, TaskSpec, TemplateScope};
use storage_probe::DefaultImages;
use task_inputs::{TaskInputs, require_owner_in_vc};

const DEFAULT_PRIORITY: i32 = 100;
/// In a path, stands for the task's id.
const ID_PLACEHOLDER: &str = "{id}";

#[derive(Debug, Clone, Copy)]
pub struct ProposedTask<'a> {
    /// `None` if the task will not be stored.
    pub id: Option<TaskId>,
    pub kind: TaskKind,
    pub sent_spec: &'a TaskSpec,
    /// The tasks of `TaskSpec::named_tasks`, by the text that names each.
    pub referenced_tasks: &'a BTreeMap<String, ReferencedTask>,
    pub images: &'a DefaultImages,
    /// For a shell. It has been checked.
    pub ssh_public_key: &'a str,
    pub now: Timestamp,
    pub sweep_member: Option<SweepMember<'a>>,
    /// What the owner should know of how `sent` came about.
    pub notices: &'a [String],
}

/// A job's part in a sweep.
#[derive(Debug, Clone, Copy)]
pub struct SweepMember<'a> {
    pub sweep: TaskId,
    /// Its combination, which `sent` has in its `env` already.
    pub matrix_values: &'a [(String, String)],
}

#[derive(Debug, Clone)]
pub struct ReferencedTask {
    pub identity: TaskIdentity,
    /// Only for a source of a TensorBoard.
    pub task: Task,
}

impl ProposedTask<'_> {
    fn id_or_placeholder(&self) -> String {
        self.id.map_or_else(|| ID_PLACEHOLDER.to_owned(), |id| id.to_string())
    }

    fn referenced_task(&self, field: &str, id: &str) -> Result<&ReferencedTask> {
        self.referenced_tasks.get(id).ok_or_else(|| Error::invalid(field, "names no task"))
    }
}

impl TaskSpec {
    /// Each field that names a task, and its text.
    pub fn task_references(&self) -> impl Iterator<Item = (String, &str)> {
        let sources = self.tensorboard.iter().flat_map(|board| &board.sources).enumerate();
        let jobs =
            sources.filter_map(|(index, source)| Some((source_field_path(index) + ".job", source.job.as_deref()?)));
        self.parent.as_deref().map(|parent| ("parent".to_owned(), parent)).into_iter().chain(jobs)
    }

    /// For templates and defaults, which outlast any task.
    pub(super) fn check_reusable_as_template(&self) -> Result<()> {
        let has_sweep = self.tensorboard.iter().flat_map(|board| &board.sources).any(|source| source.sweep.is_some());
        let others = [("after", !self.after.is_empty()), ("tensorboard.sources", has_sweep)];
        let mut named = self
            .task_references()
            .map(|(field, _)| field)
            .chain(others.into_iter().filter(|(_, is_set)| *is_set).map(|(field, _)| field.into()));
        named.try_for_each(|field| Err(Error::invalid(field, "only a task's own spec can name another task")))?;
        let own = [
            ("code", self.code.is_some()),
            ("matrix", !self.matrix.is_empty()),
            ("max_parallel", self.max_parallel.is_some()),
        ];
        own.into_iter()
            .try_for_each(|(field, is_set)| require(!is_set, || "belongs in a task's own spec".into()).at_field(field))
    }
}

impl Task {
    /// The stored spec without what names this task's own folders, so that a new task made from it gets its own.
    /// It stands in for a `submitted_spec` that is not stored.
    pub fn spec_without_own_folders(&self) -> Option<TaskSpec> {
        let mut spec = self.spec.clone()?;
        if spec.working_dir == code::code_folder(&spec, &self.id) {
            spec.working_dir = None;
        }
        for path in
            [&mut spec.job_path, &mut spec.work_path, &mut spec.log_dir, &mut spec.checkpoint_dir].into_iter().flatten()
        {
            *path = path.replace(&self.id, ID_PLACEHOLDER);
        }
        Some(TaskSpec { max_parallel: None, ..spec })
    }
}

/// The subject of a permit to submit.
#[derive(Debug, Clone)]
pub struct NewTask {
    pub id: TaskId,
    pub kind: TaskKind,
    pub spec: ParsedSpec,
    /// The spec as the caller sent it, without what belongs to a sweep as a whole.
    pub submitted_spec: TaskSpec,
    pub demand: TaskDemand,
    pub inputs: TaskInputs,
    pub parent: Option<TaskId>,
    pub sweep: Option<TaskId>,
    pub log_folders: Vec<LogFolder>,
    pub notices: Vec<String>,
    pub ssh_public_key: String,
    /// A job's own.
    pub tensorboard: Option<Box<NewTask>>,
}

impl NewTask {
    /// It, and what is stored with it.
    pub fn with_own_tensorboard(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.tensorboard.as_deref())
    }
}

/// A child that came after the kill would outlive it.
pub fn check_parent_not_killed(parent: &Task) -> Result<()> {
    match LifecycleState::from_task(parent) {
        LifecycleState::Ended(FinalState::Killed) | LifecycleState::Stopping(NextState::End(FinalState::Killed)) => {
            Err(Error::refused(format!("its parent {} has been killed", parent.id)))
        }
        _ => Ok(()),
    }
}

impl Caller {
    pub fn authorize_submit(&self, proposal: &ProposedTask) -> Result<Permit<NewTask>> {
        self.build_new_task(proposal, false)
            .map(|task| self.issue_permit(task))
            .map_err(|error| error.under_field("spec"))
    }

    /// The name that the spec gives, or else its owner's template. Empty if neither does.
    pub fn vc_named_by<'a>(&'a self, sent: &'a TaskSpec) -> &'a str {
        let own = || self.find_template(TemplateScope::User, "", sent.template.as_ref()?).ok()?.spec.as_ref();
        sent.virtual_cluster.as_deref().or_else(|| own()?.virtual_cluster.as_deref()).unwrap_or_default()
    }

    /// A spec that names none goes where the first task that it names is, if the caller may.
    fn choose_vc<'a>(&'a self, proposal: &ProposedTask<'a>) -> Result<&'a Vc> {
        let first = proposal.sent_spec.task_references().find_map(|(_, id)| proposal.referenced_tasks.get(id));
        let beside = first.and_then(|named| self.directory().vc_by_id(named.identity.vc));
        match (self.vc_named_by(proposal.sent_spec), beside) {
            ("", Some(vc)) if self.level_on(vc.name()) >= Level::User => Ok(vc),
            (name, _) => self.resolve_vc(name),
        }
    }

    fn merge_template_and_defaults(&self, vc: &Vc, proposal: &ProposedTask) -> Result<TaskSpec> {
        let &ProposedTask { kind, sent_spec: sent, .. } = proposal;
        kind.check_no_unused_fields(sent)?;
        let template = sent.template.as_ref().filter(|name| !name.is_empty());
        let template = template.map(|name| self.find_template(TemplateScope::Unspecified, vc.name(), name)).transpose();
        let template = template.map_err(|missing| Error::invalid("template", missing.to_string()))?;
        let template = template.and_then(|template| template.spec.clone()).map(|spec| kind.adapt_template(spec));

        let mut spec = self.with_mount_paths(vc, sent.clone());
        for base in template.into_iter().chain(vc.defaults(kind).cloned()) {
            spec = merge_specs(self.with_mount_paths(vc, base), spec)?;
        }
        spec.rename_master_to_chief()?;
        spec.check_sent_roles_exist(sent)?;
        vc.apply_quota_resource_defaults(kind, &mut spec);
        spec.virtual_cluster = Some(vc.name().to_owned());
        spec.priority = Some(self.level_on(vc.name()).clamp_priority(spec.priority.unwrap_or(DEFAULT_PRIORITY)));
        spec.max_run_time = spec.max_run_time.or_else(|| vc.message().maximums.as_ref()?.run_time.clone());
        if kind != TaskKind::Job && spec.name().is_empty() {
            spec.name = Some(kind.as_str().into());
        }
        Ok(spec)
    }

    /// `is_own` is for the TensorBoard of a job that is being submitted.
    fn build_new_task(&self, proposal: &ProposedTask, is_own: bool) -> Result<NewTask> {
        let (id, kind, directory) = (proposal.id.unwrap_or_default(), proposal.kind, self.directory());
        let (vc, owner) = require_owner_in_vc(directory, self.choose_vc(proposal)?.name(), self.user())?;
        let mut spec = self.merge_template_and_defaults(vc, proposal)?;
        fill_folder_paths(&mut spec, vc, &owner.home, proposal)?;
        let code = job_fields::apply_code_defaults(&mut spec, proposal)?;
        if kind == TaskKind::Job {
            self.resolve_job_fields(&mut spec, proposal)?;
        }
        let parent = spec
            .parent
            .as_deref()
            .map(|id| proposal.referenced_task("parent", id))
            .transpose()?
            .map(|named| &named.identity);
        parent.iter().try_for_each(|parent| self.require_owner_or_admin(parent, "make it a parent"))?;
        spec.parent = parent.map(|parent| parent.id.to_string());
        for (index, port) in spec.ports.iter().enumerate() {
            kind.check_port_name(port).at_field(format_args!("ports[{index}].name"))?;
        }

        let (mut log_folders, mut notice) = (Vec::new(), None);
        if kind != TaskKind::Job {
            let parsed = ParsedSpec::parse_partial(spec.clone())?;
            let seen = TaskInputs::resolve(directory, vc, owner, &parsed)?;
            notice = interactive::apply_interactive_defaults(kind, vc, &mut spec, &parsed, &seen)?;
            if kind == TaskKind::Tensorboard {
                log_folders = self.resolve_tensorboard_sources(vc, &mut spec, &seen, proposal, is_own)?;
            }
        }
        spec.image = spec.image.or_else(|| proposal.images.for_kind(kind).cloned());
        let spec = if kind == TaskKind::Job { ParsedSpec::parse(spec) } else { ParsedSpec::parse_partial(spec) }?;
        script::check_script_variables(spec.message())?;
        vc.check_maximums(&spec)?;
        vc.check_quota_resources_nonzero(kind, &spec)?;
        let (mut supplies, log_dir) =
            (TaskInputs::resolve(directory, vc, owner, &spec)?, spec.message().log_dir.as_deref());
        log_folders.extend(
            log_dir.map(|text| supplies.resolve_log_folder(vc, text, Some(id))).transpose().at_field("log_dir")?,
        );
        supplies.add_log_volumes(self, vc, log_dir, &log_folders)?;
        supplies.code_folder = code;
        let has_use = kind != TaskKind::Job || log_dir.is_some() || proposal.sent_spec.tensorboard.is_none();
        require(has_use, || "a job has none without a `log_dir`".into()).at_field("tensorboard")?;
        let demand = spec.demand(vc.id());
        if let Some(excess) = vc.quota.describe_excess(&demand) {
            let message = format!("this task could never start in {}: {excess}. Ask for less", vc.name());
            return Err(Error::Refused { reason: Reason::ExceedsCapacity, message });
        }
        let borrows =
            demand.charged_gpus() > 0 && vc.quota.is_unlimited() && directory.borrowing_vcs().contains(&vc.id());
        let borrowing = borrows.then(|| {
            format!(
                "{} has no quota, so this task borrows its GPUs, and is preempted when a team with a quota needs them.",
                vc.name()
            )
        });
        let notices = notice.into_iter().chain(borrowing).chain(proposal.notices.to_vec()).collect();
        let parent = parent.map(|parent| parent.id);
        let sweep = proposal.sweep_member.map(|member| member.sweep);
        let ssh_public_key = proposal.ssh_public_key.to_owned();
        let mut task = NewTask {
            id,
            kind,
            spec,
            submitted_spec: TaskSpec { max_parallel: None, ..proposal.sent_spec.clone() },
            demand,
            inputs: supplies,
            parent,
            sweep,
            log_folders,
            notices,
            ssh_public_key,
            tensorboard: None,
        };
        if task.spec.message().log_dir.is_some() && sweep.is_none() {
            task.tensorboard = Some(self.build_own_tensorboard(vc, &task, proposal)?.into());
        }
        Ok(task)
    }

    /// Gives each mount the path that it merges by. What is wrong with one is left for the check of the whole.
    fn with_mount_paths(&self, vc: &Vc, mut spec: TaskSpec) -> TaskSpec {
        for mount in &mut spec.mounts {
            let default = || Some(self.find_storage(vc.name(), mount.storage()).ok()?.mount_path.clone());
            mount.path =
                mount.path.as_ref().map(|text| path::parse_absolute(text).unwrap_or(text.clone())).or_else(default);
        }
        spec
    }
}

fn merge_specs(mut base: TaskSpec, mut top: TaskSpec) -> Result<TaskSpec> {
    if !top.command.is_empty() || top.script.is_some() {
        (base.command, base.script) = (Vec::new(), None);
    }
    if top.code.is_some() {
        base.working_dir = None;
    }
    // One way of having replicas replaces another.
    if top.roles.values().any(|role| role.count.is_some())
        || top.framework().is_some_and(|own| Some(own) != base.framework())
    {
        (base.tensorflow, base.pytorch, base.jax) = (None, None, None);
        base.roles.values_mut().for_each(|role| role.count = None);
    }
    base.rename_master_to_chief().and(top.rename_master_to_chief())?;
    base.env.retain(|name, _| !top.secret_env.contains_key(name));
    base.secret_env.retain(|name, _| !top.env.contains_key(name));
    let paths: std::collections::HashSet<_> = top.mounts.iter().filter_map(|mount| mount.path.clone()).collect();
    let is_covered = |mount: &Mount| mount.path.as_ref().is_some_and(|path| paths.contains(path));
    // The caller's own come first, so that an error's index is the one in their file.
    top.mounts.extend(base.mounts.drain(..).filter(|mount| !is_covered(mount)));
    overlay::merge(&base, &top)
}

/// Writes the three paths as they lie on their storages.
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
    let (job_path, work_path, data_path) = (spec.job_path.take(), spec.work_path.take(), spec.data_path.take());
    if [&job_path, &work_path, &data_path].iter().all(|path| path.is_none()) {
        return Ok(());
    }
    let folders = ParsedSpec::parse_partial(TaskSpec { job_path, work_path, data_path, ..TaskSpec::default() })?
        .folders()
        .clone();
    let id = proposal.id_or_placeholder();
    let in_home = |path: path::RelativePath| path.relative_to(home).joined_to(home).replace(ID_PLACEHOLDER, &id);
    (spec.job_path, spec.work_path) = (folders.job.map(in_home), folders.work.map(in_home));
    spec.data_path = folders.data.map(|path| path.to_string());
    Ok(())
}

#[cfg(test)]
mod tests;
