//! Implements RerunSweep, which submits a new sweep with one job for each chosen job of an earlier sweep.

use std::{collections::HashSet, sync::Arc};

use super::expansion::UnexpandedSweepSpec;
use crate::{
    api::Api,
    auth::{LookupMatches, LookupTarget},
    domain::{
        Error, Result,
        base::{error::AtField, id::TaskId},
        excerpt,
        spec::sweep::SweepParameters,
        submit::{Rerun, launch_checks::check_spec_size},
        tenancy::access::{Caller, TaskIdentity},
    },
    proto::{RerunSweepRequest, SubmitJobsResponse, Task, TaskSpec, TaskState},
    store::SweepRequest,
};

/// Refuses `changes` that would give `job` other parameters, or compare it by another rule.
fn check_parameters_unchanged(changes: &TaskSpec, job: &Task) -> Result<()> {
    let changed_parameter = job.parameters.keys().find(|name| changes.env.contains_key(*name));
    let changed_variable = changed_parameter.map(|name| format!("env.{}", excerpt(name, 60)));
    match changes.sweep_field().map(str::to_owned).or(changed_variable) {
        Some(field) => Err(Error::invalid(
            format!("spec.{field}"),
            "a rerun keeps the sweep's parameters and its search; submit a new sweep to change them",
        )),
        None => Ok(()),
    }
}

impl Api {
    pub(in crate::api) async fn rerun_sweep(
        self: &Arc<Self>,
        caller: &Caller,
        request: RerunSweepRequest,
    ) -> Result<SubmitJobsResponse> {
        let matches = self.access.find_matches(caller, LookupTarget::Sweep, "id", &request.id).await;
        let select = LookupMatches::only_visible_match;
        let describe_target = |id| format!("a rerun of sweep {id}");
        let (sweep, audit_entry) =
            self.select_task_and_audit_entry(caller, matches, select, &request.id, describe_target).await?;

        let submit = async {
            let related_sweeps = self.store.sweep_with_reruns(&caller.authorize_read(&sweep)?).await?;
            let first_sweep = self.store.get_sweep(&caller.authorize_read(&sweep)?).await?.rerun_of.parse();
            let sweep_request = SweepRequest::for_rerun(&request, first_sweep.unwrap_or(sweep.id));
            let load_specs = self.load_rerun_specs(caller, &sweep, &related_sweeps, &request);
            self.create_sweep_once(caller, &sweep_request, load_specs).await
        };
        self.audit_if_refused(audit_entry, submit.await).await
    }

    /// Returns the jobs of `related_sweeps` that no later job among them has rerun, oldest first.
    async fn latest_run_of_each_trial(&self, caller: &Caller, related_sweeps: &[TaskId]) -> Result<Vec<Task>> {
        let mut jobs = Vec::new();
        for sweep in related_sweeps {
            jobs.extend(self.all_sweep_jobs(caller, *sweep).await?);
        }
        let rerun_ids = HashSet::<_>::from_iter(jobs.iter().map(|job| job.rerun_of.clone()));
        Ok(jobs.into_iter().rev().filter(|job| !rerun_ids.contains(&job.id)).collect())
    }

    /// Returns one spec for each job that `request` asks to rerun.
    async fn load_rerun_specs(
        &self,
        caller: &Caller,
        sweep: &TaskIdentity,
        related_sweeps: &[TaskId],
        request: &RerunSweepRequest,
    ) -> Result<Vec<UnexpandedSweepSpec>> {
        let changes = request.spec.clone().unwrap_or_default();
        check_spec_size(&changes, &self.limits).at_field("spec")?;
        // The new jobs join the earlier sweep's ranking, so whoever can see that sweep must be able to see them too.
        if request.only_failed && sweep.owner != caller.user() {
            return Err(Error::PermissionDenied(format!("only the owner of sweep {} may add reruns to it", sweep.id)));
        }
        if request.only_failed && changes.virtual_cluster.is_some() {
            return Err(Error::invalid(
                "spec.virtual_cluster",
                "a rerun of failed jobs stays in their virtual cluster",
            ));
        }

        let mut jobs = self.latest_run_of_each_trial(caller, related_sweeps).await?;
        jobs.retain(|job| !request.only_failed || job.state() == TaskState::Failed);
        if jobs.is_empty() {
            return Err(Error::refused(format!("sweep {} has no failed job that has not been rerun", sweep.id)));
        }

        let mut specs = Vec::new();
        for job in jobs {
            check_parameters_unchanged(&changes, &job)?;
            let identity = sweep.job_identity(job.id.parse().map_err(Error::internal)?);
            let earlier_job = self.store.get_task_with_submitted_spec(&caller.authorize_read(&identity)?).await?;
            let (rerun, spec) = Rerun::prepare(caller.user(), earlier_job, &changes, false)?;

            let TaskSpec { max_parallel, search, .. } = *job.spec.unwrap_or_default();
            let spec = TaskSpec { max_parallel: changes.max_parallel.or(max_parallel), search, ..spec };
            let referenced_tasks =
                self.load_referenced_tasks(caller, &spec).await.map_err(|error| error.under_field("spec"))?;
            specs.push(UnexpandedSweepSpec {
                spec,
                parameters: SweepParameters::for_one_job(job.parameters),
                referenced_tasks,
                rerun: Some(rerun),
                request_field: "spec".into(),
            });
        }
        Ok(specs)
    }
}
