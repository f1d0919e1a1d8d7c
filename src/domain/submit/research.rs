//! What submitting adds for uploaded code, sweeps and dependencies.

use std::collections::BTreeMap;

use super::{ID, Proposal};
use crate::{
    domain::{
        Result,
        access::Caller,
        code,
        dependency::Dependency,
        error::{AtField, require},
        path::JOB_DIR,
        spec::default_name,
        sweep::job_name,
    },
    proto::TaskSpec,
};

/// Returns the folder of the task's copy.
pub fn settle_code(spec: &mut TaskSpec, proposal: &Proposal) -> Result<Option<String>> {
    spec.code.as_deref().map_or(Ok(()), code::check_id).at("code")?;
    let folder = code::folder(spec, &proposal.id_text());
    // A dry run prints a `working_dir` that may have the placeholder for the id in it.
    let is_from_dry_run =
        spec.working_dir.is_some() && spec.working_dir == folder.as_ref().and(Some(format!("{JOB_DIR}/code-{ID}")));
    spec.working_dir = spec.working_dir.take().filter(|_| !is_from_dry_run).or(folder.clone());
    Ok(folder)
}

impl Caller {
    pub(super) fn settle_job(&self, spec: &mut TaskSpec, proposal: &Proposal) -> Result<()> {
        // So an empty one undoes that of a file or a template.
        spec.checkpoint_dir.take_if(|folder| folder.is_empty());
        for folder in [&mut spec.log_dir, &mut spec.checkpoint_dir].into_iter().flatten() {
            *folder = folder.replace(ID, &proposal.id_text());
        }
        match proposal.member {
            Some(member) => {
                let name = spec.name.take().filter(|name| !name.is_empty()).unwrap_or_else(|| default_name(spec));
                spec.name = Some(if member.values.is_empty() { name } else { job_name(&name, member.values) });
            }
            None => {
                require(spec.matrix.is_empty(), || "makes several jobs; call SubmitJobs".into()).at("matrix")?;
                require(spec.max_parallel.is_none(), || "is for a sweep; give a `matrix`".into()).at("max_parallel")?;
            }
        }
        // Of two entries for one job, the stricter counts.
        let mut after = BTreeMap::new();
        for (index, text) in spec.after.iter().enumerate() {
            let field = format!("after[{index}]");
            let Dependency { id, any_end } = Dependency::parse(text).at(&field)?;
            *after.entry(self.may_read(&proposal.task(&field, id)?.head)?.subject().to_string()).or_insert(true) &=
                any_end;
        }
        spec.after = after.iter().map(|(id, &any_end)| Dependency { id, any_end }.to_string()).collect();
        Ok(())
    }
}
