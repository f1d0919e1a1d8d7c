//! Implements the calls on a whole sweep, which is the group of jobs that one SubmitJobs call creates. This file
//! gives a sweep's jobs to another task, as an input or as the sources of a TensorBoard.

mod expansion;
mod operations;
mod queries;
mod rerun;
mod submit;

use std::collections::HashSet;

use super::Api;
use crate::{
    auth::LookupTarget,
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            id::TaskId,
        },
        spec::{
            inputs::check_input_folder_count,
            output_folders::{MAX_TENSORBOARD_SOURCES, check_tensorboard_sources, source_field_path},
        },
        submit::ReferencedTask,
        tenancy::access::{Caller, TaskIdentity},
    },
    proto::{LogSource, Task, TaskSpec},
    store::TaskListQuery,
};

impl Api {
    /// Returns all of the sweep's jobs, newest first.
    async fn all_sweep_jobs(&self, caller: &Caller, sweep: TaskId) -> Result<Vec<Task>> {
        let mut jobs = Vec::new();
        let permit = caller.authorize_search();
        let mut query =
            TaskListQuery { sweep: Some(sweep), max_rows: 1000, max_bytes: 16 << 20, ..TaskListQuery::default() };
        loop {
            let page = self.store.list_tasks(&permit, &query).await?;
            jobs.extend(page.tasks);
            query.before_seq = page.next_cursor;
            if page.next_cursor.is_none() {
                return Ok(jobs);
            }
        }
    }

    /// Loads the job, or the sweep with its jobs, that the input in `field` names by `id`.
    pub(in crate::api) async fn load_input(&self, caller: &Caller, field: &str, id: &str) -> Result<ReferencedTask> {
        let identity = self.access.resolve(caller, LookupTarget::JobOrSweep, field, id).await?;
        let permit = caller.authorize_read(&identity)?;
        match self.store.get_task(&permit).await {
            Err(Error::NotFound(_)) => {}
            job => return Ok(ReferencedTask::new(identity, job?)),
        }

        // A sweep that reruns failed jobs stands for the whole search, with each rerun in the place of its failed job.
        let related_sweeps = self.store.sweep_with_reruns(&permit).await?;
        let mut sweep_jobs: Vec<Task> = Vec::new();
        let mut replaced_ids = HashSet::new();
        for id in related_sweeps.into_iter().skip_while(|id| *id != identity.id) {
            let permit = caller.authorize_read(&TaskIdentity { id, ..identity.clone() })?;
            check_input_folder_count(self.store.get_sweep(&permit).await?.count as usize).at_field(field)?;
            for job in self.all_sweep_jobs(caller, id).await? {
                replaced_ids.insert(job.rerun_of.clone());
                sweep_jobs.extend(Some(job).filter(|job| !replaced_ids.contains(&job.id)));
            }
        }
        Ok(ReferencedTask { identity, task: Task::default(), sweep_jobs })
    }

    /// Returns the spec with each sweep among its TensorBoard sources replaced by the sweep's jobs, and notices for the
    /// user about jobs that were left out.
    pub(in crate::api) async fn expand_sweep_log_sources(
        &self,
        caller: &Caller,
        submitted_spec: &TaskSpec,
    ) -> Result<(TaskSpec, Vec<String>)> {
        let mut spec = submitted_spec.clone();
        let mut notices = Vec::new();
        let Some(tensorboard) = &mut spec.tensorboard else { return Ok((spec, notices)) };
        check_tensorboard_sources(&tensorboard.sources)?;

        for (index, source) in std::mem::take(&mut tensorboard.sources).into_iter().enumerate() {
            let Some(id) = &source.sweep else {
                tensorboard.sources.push(source);
                continue;
            };

            let field = source_field_path(index) + ".sweep";
            let permit = self.access.authorize_sweep_read(caller, &field, id).await?;
            let count = self.store.get_sweep(&permit).await?.count as usize;
            let limit = MAX_TENSORBOARD_SOURCES;
            let too_many = || {
                format!(
                    "the sweep has {count} jobs, and the limit is {limit} sources; name some of them, or their folder"
                )
            };
            require(tensorboard.sources.len() + count <= limit, too_many).at_field(&field)?;

            let mut jobs = self.all_sweep_jobs(caller, *permit.subject()).await?;
            require(jobs.iter().any(|job| !job.log_folders.is_empty()), || {
                "none of the sweep's jobs has a log_dir; add one to the spec, and run the sweep again".into()
            })
            .at_field(&field)?;
            jobs.retain(Task::has_logs_to_show);
            if jobs.is_empty() {
                return Err(Error::refused(format!("no job of sweep {} has run, so it has no logs", permit.subject())));
            }

            let left_out = count - jobs.len();
            if left_out > 0 {
                notices.push(format!(
                    "The TensorBoard leaves out {left_out} of the sweep's {count} jobs, which have no logs so far."
                ));
            }
            let job_sources = jobs.into_iter().rev().map(|job| LogSource { job: Some(job.id), ..LogSource::default() });
            tensorboard.sources.extend(job_sources);
        }
        Ok((spec, notices))
    }
}
