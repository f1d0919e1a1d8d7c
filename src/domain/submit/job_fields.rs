//! What submitting adds for uploaded code, sweeps and dependencies.

use std::collections::BTreeMap;

use super::{ID_PLACEHOLDER, ProposedTask};
use crate::{
    domain::{
        Result,
        artifacts::code,
        base::{
            error::{AtField, require},
            path::JOB_DIR,
        },
        spec::{default_task_name, dependency::Dependency, sweep::sweep_job_name},
        tenancy::access::Caller,
    },
    proto::TaskSpec,
};

/// Returns the folder of the task's copy.
pub fn apply_code_defaults(spec: &mut TaskSpec, proposal: &ProposedTask) -> Result<Option<String>> {
    spec.code.as_deref().map_or(Ok(()), code::check_code_id).at_field("code")?;
    let folder = code::code_folder(spec, &proposal.id_or_placeholder());
    // A dry run prints a `working_dir` that may have the placeholder for the id in it.
    let is_from_dry_run = spec.working_dir.is_some()
        && spec.working_dir == folder.as_ref().and(Some(format!("{JOB_DIR}/code-{ID_PLACEHOLDER}")));
    spec.working_dir = spec.working_dir.take().filter(|_| !is_from_dry_run).or(folder.clone());
    Ok(folder)
}

impl Caller {
    pub(super) fn resolve_job_fields(&self, spec: &mut TaskSpec, proposal: &ProposedTask) -> Result<()> {
        // So an empty one undoes that of a file or a template.
        spec.checkpoint_dir.take_if(|folder| folder.is_empty());
        for folder in [&mut spec.log_dir, &mut spec.checkpoint_dir].into_iter().flatten() {
            *folder = folder.replace(ID_PLACEHOLDER, &proposal.id_or_placeholder());
        }
        match proposal.sweep_member {
            Some(member) => {
                let name = spec.name.take().filter(|name| !name.is_empty()).unwrap_or_else(|| default_task_name(spec));
                spec.name = Some(if member.matrix_values.is_empty() {
                    name
                } else {
                    sweep_job_name(&name, member.matrix_values)
                });
            }
            None => {
                require(spec.matrix.is_empty(), || "makes several jobs; call SubmitJobs".into()).at_field("matrix")?;
                require(spec.max_parallel.is_none(), || "is for a sweep; give a `matrix`".into())
                    .at_field("max_parallel")?;
            }
        }
        // Of two entries for one job, the stricter counts.
        let mut after = BTreeMap::new();
        for (index, text) in spec.after.iter().enumerate() {
            let field = format!("after[{index}]");
            let Dependency { id, accepts_any_end: any_end } = Dependency::parse(text).at_field(&field)?;
            *after
                .entry(self.authorize_read(&proposal.referenced_task(&field, id)?.identity)?.subject().to_string())
                .or_insert(true) &= any_end;
        }
        spec.after =
            after.iter().map(|(id, &any_end)| Dependency { id, accepts_any_end: any_end }.to_string()).collect();
        Ok(())
    }
}
