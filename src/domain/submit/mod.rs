//! From the spec that a caller sent to the one that is stored: their template and the virtual cluster's defaults go
//! under it, and the whole is checked as if they had written it.

mod idle;
mod research;
mod tensorboard;

use std::collections::BTreeMap;

use jiff::Timestamp;

use super::{
    Error, Result,
    access::{Caller, Permit, TaskHead},
    code,
    error::{AtField, require},
    id::TaskId,
    lifecycle::{End, State, Then},
    log_folders::source_field,
    overlay, path,
    probe::Images,
    quota::Demand,
    script,
    spec::Spec,
    supplies::{Supplies, standing},
    vc::Vc,
};
use crate::proto::{Level, LogFolder, Mount, Reason, Task, TaskKind, TaskSpec, TemplateScope};

const DEFAULT_PRIORITY: i32 = 100;
/// In a path, stands for the task's id.
const ID: &str = "{id}";

#[derive(Debug, Clone, Copy)]
pub struct Proposal<'a> {
    /// `None` if the task will not be stored.
    pub id: Option<TaskId>,
    pub kind: TaskKind,
    pub sent: &'a TaskSpec,
    /// The tasks of `TaskSpec::named_tasks`, by the text that names each.
    pub named: &'a BTreeMap<String, Named>,
    pub images: &'a Images,
    /// For a shell. It has been checked.
    pub ssh_public_key: &'a str,
    pub now: Timestamp,
    pub member: Option<Member<'a>>,
    /// What the owner should know of how `sent` came about.
    pub notices: &'a [String],
}

/// A job's part in a sweep.
#[derive(Debug, Clone, Copy)]
pub struct Member<'a> {
    pub sweep: TaskId,
    /// Its combination, which `sent` has in its `env` already.
    pub values: &'a [(String, String)],
}

#[derive(Debug, Clone)]
pub struct Named {
    pub head: TaskHead,
    /// Only for a source of a TensorBoard.
    pub task: Task,
}

impl Proposal<'_> {
    fn id_text(&self) -> String {
        self.id.map_or_else(|| ID.to_owned(), |id| id.to_string())
    }

    fn task(&self, field: &str, id: &str) -> Result<&Named> {
        self.named.get(id).ok_or_else(|| Error::invalid(field, "names no task"))
    }
}

impl TaskSpec {
    /// Each field that names a task, and its text.
    pub fn named_tasks(&self) -> impl Iterator<Item = (String, &str)> {
        let sources = self.tensorboard.iter().flat_map(|board| &board.sources).enumerate();
        let jobs = sources.filter_map(|(index, source)| Some((source_field(index) + ".job", source.job.as_deref()?)));
        self.parent.as_deref().map(|parent| ("parent".to_owned(), parent)).into_iter().chain(jobs)
    }

    /// For templates and defaults, which outlast any task.
    pub(super) fn check_names_no_task(&self) -> Result<()> {
        let has_sweep = self.tensorboard.iter().flat_map(|board| &board.sources).any(|source| source.sweep.is_some());
        let others = [("after", !self.after.is_empty()), ("tensorboard.sources", has_sweep)];
        let mut named = self
            .named_tasks()
            .map(|(field, _)| field)
            .chain(others.into_iter().filter(|(_, is_set)| *is_set).map(|(field, _)| field.into()));
        named.try_for_each(|field| Err(Error::invalid(field, "only a task's own spec can name another task")))?;
        let own = [
            ("code", self.code.is_some()),
            ("matrix", !self.matrix.is_empty()),
            ("max_parallel", self.max_parallel.is_some()),
        ];
        own.into_iter()
            .try_for_each(|(field, is_set)| require(!is_set, || "belongs in a task's own spec".into()).at(field))
    }
}

impl Task {
    /// The stored spec without what names this task's own folders, so that a new task made from it gets its own.
    /// It stands in for a `submitted_spec` that is not stored.
    pub fn spec_without_own_folders(&self) -> Option<TaskSpec> {
        let mut spec = self.spec.clone()?;
        if spec.working_dir == code::folder(&spec, &self.id) {
            spec.working_dir = None;
        }
        for path in
            [&mut spec.job_path, &mut spec.work_path, &mut spec.log_dir, &mut spec.checkpoint_dir].into_iter().flatten()
        {
            *path = path.replace(&self.id, ID);
        }
        Some(TaskSpec { max_parallel: None, ..spec })
    }
}

/// The subject of a permit to submit.
#[derive(Debug, Clone)]
pub struct NewTask {
    pub id: TaskId,
    pub kind: TaskKind,
    pub spec: Spec,
    /// The spec as the caller sent it, without what belongs to a sweep as a whole.
    pub submitted_spec: TaskSpec,
    pub demand: Demand,
    pub supplies: Supplies,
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
    pub fn all(&self) -> impl Iterator<Item = &Self> {
        [self].into_iter().chain(self.tensorboard.as_deref())
    }
}

/// A child that came after the kill would outlive it.
pub fn check_parent(parent: &Task) -> Result<()> {
    match State::of(parent) {
        State::Ended(End::Killed) | State::Stopping(Then::End(End::Killed)) => {
            Err(Error::refused(format!("its parent {} has been killed", parent.id)))
        }
        _ => Ok(()),
    }
}

impl Caller {
    pub fn may_submit(&self, proposal: &Proposal) -> Result<Permit<NewTask>> {
        self.resolve(proposal, false).map(|task| self.permit(task)).map_err(|error| error.within("spec"))
    }

    /// The name that the spec gives, or else its owner's template. Empty if neither does.
    pub fn vc_named_by<'a>(&'a self, sent: &'a TaskSpec) -> &'a str {
        let own = || self.template(TemplateScope::User, "", sent.template.as_ref()?).ok()?.spec.as_ref();
        sent.virtual_cluster.as_deref().or_else(|| own()?.virtual_cluster.as_deref()).unwrap_or_default()
    }

    /// A spec that names none goes where the first task that it names is, if the caller may.
    fn vc_for<'a>(&'a self, proposal: &Proposal<'a>) -> Result<&'a Vc> {
        let first = proposal.sent.named_tasks().find_map(|(_, id)| proposal.named.get(id));
        let beside = first.and_then(|named| self.directory().vc_by_id(named.head.vc));
        match (self.vc_named_by(proposal.sent), beside) {
            ("", Some(vc)) if self.level(vc.name()) >= Level::User => Ok(vc),
            (name, _) => self.vc(name),
        }
    }

    fn merged(&self, vc: &Vc, proposal: &Proposal) -> Result<TaskSpec> {
        let &Proposal { kind, sent, .. } = proposal;
        kind.check_fields(sent)?;
        let template = sent.template.as_ref().filter(|name| !name.is_empty());
        let template = template.map(|name| self.template(TemplateScope::Unspecified, vc.name(), name)).transpose();
        let template = template.map_err(|missing| Error::invalid("template", missing.to_string()))?;
        let template = template.and_then(|template| template.spec.clone()).map(|spec| kind.share_of(spec));

        let mut spec = self.with_mount_paths(vc, sent.clone());
        for base in template.into_iter().chain(vc.defaults(kind).cloned()) {
            spec = lay_over(self.with_mount_paths(vc, base), spec)?;
        }
        spec.rename_master()?;
        spec.check_roles_of(sent)?;
        vc.count(kind, &mut spec);
        spec.virtual_cluster = Some(vc.name().to_owned());
        spec.priority = Some(self.level(vc.name()).clamp_priority(spec.priority.unwrap_or(DEFAULT_PRIORITY)));
        spec.max_run_time = spec.max_run_time.or_else(|| vc.message().maximums.as_ref()?.run_time.clone());
        if kind != TaskKind::Job && spec.name().is_empty() {
            spec.name = Some(kind.word().into());
        }
        Ok(spec)
    }

    /// `is_own` is for the TensorBoard of a job that is being submitted.
    fn resolve(&self, proposal: &Proposal, is_own: bool) -> Result<NewTask> {
        let (id, kind, directory) = (proposal.id.unwrap_or_default(), proposal.kind, self.directory());
        let (vc, owner) = standing(directory, self.vc_for(proposal)?.name(), self.user())?;
        let mut spec = self.merged(vc, proposal)?;
        fill_folders(&mut spec, vc, &owner.home, proposal)?;
        let code = research::settle_code(&mut spec, proposal)?;
        if kind == TaskKind::Job {
            self.settle_job(&mut spec, proposal)?;
        }
        let parent = spec.parent.as_deref().map(|id| proposal.task("parent", id)).transpose()?.map(|named| &named.head);
        parent.iter().try_for_each(|parent| self.manage(parent, "make it a parent"))?;
        spec.parent = parent.map(|parent| parent.id.to_string());
        for (index, port) in spec.ports.iter().enumerate() {
            kind.check_port_name(port).at(format_args!("ports[{index}].name"))?;
        }

        let (mut log_folders, mut notice) = (Vec::new(), None);
        if kind != TaskKind::Job {
            let parsed = Spec::parse_part(spec.clone())?;
            let seen = Supplies::of(directory, vc, owner, &parsed)?;
            notice = idle::settle(kind, vc, &mut spec, &parsed, &seen)?;
            if kind == TaskKind::Tensorboard {
                log_folders = self.settle_sources(vc, &mut spec, &seen, proposal, is_own)?;
            }
        }
        spec.image = spec.image.or_else(|| proposal.images.for_kind(kind).cloned());
        let spec = if kind == TaskKind::Job { Spec::parse(spec) } else { Spec::parse_part(spec) }?;
        script::check_variables(spec.message())?;
        vc.check_maximums(&spec)?;
        vc.check_counted(kind, &spec)?;
        let (mut supplies, log_dir) = (Supplies::of(directory, vc, owner, &spec)?, spec.message().log_dir.as_deref());
        log_folders.extend(log_dir.map(|text| supplies.log_folder(vc, text, Some(id))).transpose().at("log_dir")?);
        supplies.add_logs(self, vc, log_dir, &log_folders)?;
        supplies.code = code;
        let has_use = kind != TaskKind::Job || log_dir.is_some() || proposal.sent.tensorboard.is_none();
        require(has_use, || "a job has none without a `log_dir`".into()).at("tensorboard")?;
        let demand = spec.demand(vc.id());
        if let Some(excess) = vc.quota.excess(&demand) {
            let message = format!("this task could never start in {}: {excess}. Ask for less", vc.name());
            return Err(Error::Refused { reason: Reason::ExceedsCapacity, message });
        }
        let borrows = demand.charge() > 0 && vc.quota.is_unlimited() && directory.borrowing_vcs().contains(&vc.id());
        let borrowing = borrows.then(|| {
            format!(
                "{} has no quota, so this task borrows its GPUs, and is preempted when a team with a quota needs them.",
                vc.name()
            )
        });
        let notices = notice.into_iter().chain(borrowing).chain(proposal.notices.to_vec()).collect();
        let parent = parent.map(|parent| parent.id);
        let sweep = proposal.member.map(|member| member.sweep);
        let ssh_public_key = proposal.ssh_public_key.to_owned();
        let mut task = NewTask {
            id,
            kind,
            spec,
            submitted_spec: TaskSpec { max_parallel: None, ..proposal.sent.clone() },
            demand,
            supplies,
            parent,
            sweep,
            log_folders,
            notices,
            ssh_public_key,
            tensorboard: None,
        };
        if task.spec.message().log_dir.is_some() && sweep.is_none() {
            task.tensorboard = Some(self.own_tensorboard(vc, &task, proposal)?.into());
        }
        Ok(task)
    }

    /// Gives each mount the path that it merges by. What is wrong with one is left for the check of the whole.
    fn with_mount_paths(&self, vc: &Vc, mut spec: TaskSpec) -> TaskSpec {
        for mount in &mut spec.mounts {
            let default = || Some(self.storage(vc.name(), mount.storage()).ok()?.mount_path.clone());
            mount.path = mount.path.as_ref().map(|text| path::absolute(text).unwrap_or(text.clone())).or_else(default);
        }
        spec
    }
}

fn lay_over(mut base: TaskSpec, mut top: TaskSpec) -> Result<TaskSpec> {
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
    base.rename_master().and(top.rename_master())?;
    base.env.retain(|name, _| !top.secret_env.contains_key(name));
    base.secret_env.retain(|name, _| !top.env.contains_key(name));
    let paths: std::collections::HashSet<_> = top.mounts.iter().filter_map(|mount| mount.path.clone()).collect();
    let is_covered = |mount: &Mount| mount.path.as_ref().is_some_and(|path| paths.contains(path));
    // The caller's own come first, so that an error's index is the one in their file.
    top.mounts.extend(base.mounts.drain(..).filter(|mount| !is_covered(mount)));
    overlay::merge(&base, &top)
}

/// Writes the three paths as they lie on their storages.
fn fill_folders(spec: &mut TaskSpec, vc: &Vc, home: &str, proposal: &Proposal) -> Result<()> {
    if !vc.message().data_storage.is_empty() {
        spec.data_path.get_or_insert_default();
    }
    if !vc.message().home_storage.is_empty() {
        let day = proposal.now.strftime("%y%m%d");
        spec.job_path = spec.job_path.take().filter(|path| !path.is_empty());
        spec.job_path.get_or_insert_with(|| format!("{home}/jobs/{day}/{ID}"));
        spec.work_path.get_or_insert_default();
    }
    let (job_path, work_path, data_path) = (spec.job_path.take(), spec.work_path.take(), spec.data_path.take());
    if [&job_path, &work_path, &data_path].iter().all(|path| path.is_none()) {
        return Ok(());
    }
    let folders =
        Spec::parse_part(TaskSpec { job_path, work_path, data_path, ..TaskSpec::default() })?.folders().clone();
    let id = proposal.id_text();
    let in_home = |path: path::RelativePath| path.inside(home).below(home).replace(ID, &id);
    (spec.job_path, spec.work_path) = (folders.job.map(in_home), folders.work.map(in_home));
    spec.data_path = folders.data.map(|path| path.to_string());
    Ok(())
}

#[cfg(test)]
mod service_tests;
#[cfg(test)]
mod tests;
