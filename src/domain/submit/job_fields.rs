//! Completes the fields of a submitted spec that concern uploaded code, sweeps and dependencies. A sweep is a set of
//! jobs that are submitted together, such as one job for each combination of the values in a `matrix`.

use std::collections::BTreeMap;

use super::{ID_PLACEHOLDER, ProposedTask};
use crate::{
    domain::{
        Error, Result,
        artifacts::code,
        base::{
            error::{AtField, require},
            path::JOB_DIR,
        },
        spec::{default_task_name, dependency::Dependency, inputs::input_field_path, sweep::sweep_job_name},
        tenancy::access::Caller,
    },
    proto::TaskSpec,
};

/// Returns the folder for the task's copy of its uploaded code, if it has any, and makes that folder the default
/// `working_dir`.
pub fn apply_code_defaults(spec: &mut TaskSpec, proposal: &ProposedTask) -> Result<Option<String>> {
    if let Some(code_id) = &spec.code {
        code::check_code_id(code_id).at_field("code")?;
    }
    require(spec.git.is_none() || spec.code.is_some(), || "describes `code`, and the spec has none".into())
        .at_field("git")?;
    let own_folder = code::code_folder(spec, &proposal.id_or_placeholder());
    let folder = match proposal.rerun {
        Some(rerun) => rerun.choose_code_folder(spec, own_folder),
        None => own_folder,
    };

    // A spec that a dry run printed has no task id yet, so its `working_dir` may still have the placeholder `{id}`.
    let is_from_dry_run = folder.is_some() && spec.working_dir == Some(format!("{JOB_DIR}/code-{ID_PLACEHOLDER}"));
    if spec.working_dir.is_none() || is_from_dry_run {
        spec.working_dir.clone_from(&folder);
    }
    Ok(folder)
}

impl Caller {
    /// Completes the fields that only a job has: its log and checkpoint folders, its name in a sweep, and `after`.
    pub(super) fn resolve_job_fields(&self, spec: &mut TaskSpec, proposal: &ProposedTask) -> Result<()> {
        // An empty `checkpoint_dir` lets a caller undo the value from a spec file or a template.
        spec.checkpoint_dir.take_if(|folder| folder.is_empty());
        for folder in [&mut spec.log_dir, &mut spec.checkpoint_dir].into_iter().flatten() {
            *folder = folder.replace(ID_PLACEHOLDER, &proposal.id_or_placeholder());
        }

        match proposal.sweep_member {
            Some(member) => {
                let name = spec.name.take().filter(|name| !name.is_empty()).unwrap_or_else(|| default_task_name(spec));
                spec.name =
                    Some(if member.parameters.is_empty() { name } else { sweep_job_name(&name, member.parameters) });
            }
            None => {
                if let Some(field) = spec.sweep_field() {
                    return Err(Error::invalid(field, "makes several jobs; call SubmitJobs"));
                }
                require(spec.max_parallel.is_none(), || "is for a sweep; give a `matrix`".into())
                    .at_field("max_parallel")?;
            }
        }

        spec.after = self.resolve_dependencies(spec, proposal)?;
        Ok(())
    }

    /// Returns the entries of `after` and `inputs` with full ids, one entry for each dependency. The caller must be
    /// able to read every dependency.
    fn resolve_dependencies(&self, spec: &TaskSpec, proposal: &ProposedTask) -> Result<Vec<String>> {
        let after = spec.after.iter().enumerate().map(|(index, text)| (format!("after[{index}]"), text));
        let inputs = spec.inputs.iter().map(|(name, text)| (input_field_path(name), text));
        let mut conditions = BTreeMap::new();
        for (field, text) in after.chain(inputs) {
            let Dependency { id, condition } = Dependency::parse(text).at_field(&field)?;
            let permit = self.authorize_read(&proposal.referenced_task(&field, id)?.identity)?;
            let combined = conditions.entry(permit.subject().to_string()).or_insert(condition);
            *combined = combined.and(condition).ok_or_else(|| {
                Error::invalid(&field, format!("{} would have to both succeed and fail", permit.subject()))
            })?;
        }
        Ok(conditions.iter().map(|(id, &condition)| Dependency { id, condition }.to_string()).collect())
    }
}
