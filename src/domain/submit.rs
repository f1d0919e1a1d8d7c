//! From the spec that a caller sent to the one that is stored: their template and the virtual cluster's defaults go
//! under it, and the whole is checked as if they had written it.

use jiff::Timestamp;

use super::{
    Error, Result,
    access::{Caller, Permit},
    id::TaskId,
    overlay, path,
    quota::Demand,
    spec::{Spec, check_part},
    supplies::{Supplies, standing},
    vc::Vc,
};
use crate::proto::{Mount, Reason, TaskKind, TaskSpec, TemplateScope};

const DEFAULT_PRIORITY: i32 = 100;
/// In a job or work path, stands for the task's id.
const ID: &str = "{id}";

#[derive(Debug, Clone)]
pub struct Proposal<'a> {
    /// `None` if the task will not be stored.
    pub id: Option<TaskId>,
    pub kind: TaskKind,
    pub sent: &'a TaskSpec,
    /// For a spec that gets none from anywhere else.
    pub image: Option<&'a str>,
    pub now: Timestamp,
}

/// The subject of a permit to submit.
#[derive(Debug, Clone)]
pub struct NewTask {
    pub id: TaskId,
    pub kind: TaskKind,
    pub spec: Spec,
    pub demand: Demand,
    pub supplies: Supplies,
}

impl Caller {
    pub fn may_submit(&self, proposal: &Proposal) -> Result<Permit<NewTask>> {
        self.resolve(proposal).map(|task| self.permit(task)).map_err(|error| error.within("spec"))
    }

    /// The name that the spec gives, or else its owner's template. Empty if neither does.
    pub fn vc_named_by<'a>(&'a self, sent: &'a TaskSpec) -> &'a str {
        let own = || self.template(TemplateScope::User, "", sent.template.as_ref()?).ok()?.spec.as_ref();
        sent.virtual_cluster.as_deref().or_else(|| own()?.virtual_cluster.as_deref()).unwrap_or_default()
    }

    fn resolve(&self, proposal: &Proposal) -> Result<NewTask> {
        let &Proposal { id, kind, sent, .. } = proposal;
        let (vc, owner) = standing(self.directory(), self.vc(self.vc_named_by(sent))?.name(), self.user())?;
        let template = sent.template.as_ref().filter(|name| !name.is_empty());
        let template = template.map(|name| self.template(TemplateScope::Unspecified, vc.name(), name)).transpose();
        let template = template.map_err(|missing| Error::invalid("template", missing.to_string()))?;

        let mut spec = self.with_mount_paths(vc, sent.clone());
        for base in template.and_then(|template| template.spec.as_ref()).into_iter().chain(vc.defaults(kind)) {
            spec = lay_over(self.with_mount_paths(vc, base.clone()), spec)?;
        }
        spec.virtual_cluster = Some(vc.name().to_owned());
        spec.priority = Some(self.level(vc.name()).clamp_priority(spec.priority.unwrap_or(DEFAULT_PRIORITY)));
        spec.image = spec.image.or_else(|| proposal.image.map(str::to_owned));
        spec.max_run_time = spec.max_run_time.or_else(|| vc.message().maximums.as_ref()?.run_time.clone());
        fill_folders(&mut spec, vc, &owner.home, proposal)?;

        let spec = Spec::parse(spec)?;
        vc.check_maximums(&spec)?;
        vc.check_counted(kind, &spec)?;
        let supplies = Supplies::of(self.directory(), vc, owner, kind, &spec)?;
        let demand = spec.demand(vc.id());
        if let Some(excess) = vc.quota.excess(&demand) {
            let message = format!("this task could never start in {}: {excess}. Ask for less", vc.name());
            return Err(Error::Refused { reason: Reason::ExceedsCapacity, message });
        }
        Ok(NewTask { id: id.unwrap_or_default(), kind, spec, demand, supplies })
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
    let folders = check_part(TaskSpec { job_path, work_path, data_path, ..TaskSpec::default() })?.folders().clone();
    let id = proposal.id.map_or_else(|| ID.to_owned(), |id| id.to_string());
    let in_home = |path: path::RelativePath| path.inside(home).below(home).replace(ID, &id);
    (spec.job_path, spec.work_path) = (folders.job.map(in_home), folders.work.map(in_home));
    spec.data_path = folders.data.map(|path| path.to_string());
    Ok(())
}

#[cfg(test)]
mod tests;
