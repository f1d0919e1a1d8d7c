//! Records at submit which folders a spec's `inputs` stand for, so that a task can still start after the jobs that
//! wrote them have been deleted.

use super::ProposedTask;
use crate::{
    domain::{
        Error, Result,
        base::error::AtField,
        spec::{
            dependency::Dependency,
            inputs::{check_input_folder_count, input_field_path},
        },
        tenancy::access::Caller,
    },
    proto::{InputFolder, TaskSpec},
};

impl Caller {
    /// Returns the folder of each job that `inputs` names by itself or through its sweep, and rewrites `inputs` with
    /// full ids.
    pub(super) fn resolve_input_folders(
        &self,
        spec: &mut TaskSpec,
        proposal: &ProposedTask,
    ) -> Result<Vec<InputFolder>> {
        let mut folders = Vec::new();
        for (name, text) in &mut spec.inputs {
            let field = input_field_path(name);
            let Dependency { id, condition } = Dependency::parse(text).at_field(&field)?;
            let input = proposal.referenced_task(&field, id)?;
            let vc = self.directory().vc_by_id(input.identity.vc);
            let vc = vc.ok_or_else(|| Error::invalid(&field, "the job's virtual cluster is deleted"))?;

            let in_sweep = input.task.id.is_empty();
            let jobs = if in_sweep { &input.sweep_jobs[..] } else { std::slice::from_ref(&input.task) };
            for job in jobs {
                let job_path = job.spec.as_ref().and_then(|spec| spec.job_path.clone());
                folders.push(InputFolder {
                    input: name.clone(),
                    in_sweep,
                    job_id: job.id.clone(),
                    job_owner: job.owner.clone(),
                    virtual_cluster_uid: vc.id().0,
                    storage: if job_path.is_some() { vc.message().home_storage.clone() } else { String::new() },
                    path: job_path.unwrap_or_default(),
                });
            }
            check_input_folder_count(folders.len()).at_field(&field)?;
            *text = Dependency { id: &input.identity.id.to_string(), condition }.to_string();
        }
        Ok(folders)
    }
}
