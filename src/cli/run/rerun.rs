//! Implements `yard rerun`, which submits an earlier job or sweep again with the changes that its flags make.

use std::process::ExitCode;

use super::{RunArgs, submit::InterruptSignals};
use crate::{
    cli::{
        ApiClient, CliError, Result,
        tasks::sweep::{TaskOrSweep, find_task_or_sweep, list_jobs},
    },
    proto::{RerunJobRequest, RerunSweepRequest, SubmitJobResponse, TaskKind},
};

/// The arguments of `yard rerun`.
#[derive(clap::Args)]
#[command(mut_args(adapt_run_flag))]
pub struct RerunArgs {
    /// The name or the id of a job or a sweep, or the id's first four or more characters
    id: String,
    /// Go on from the folder, the newest checkpoint and the metrics of the job, which must have ended
    #[arg(long = "continue", conflicts_with = "failed")]
    continues: bool,
    /// Rerun only the sweep's failed jobs. The sweep's ranking includes the new jobs
    #[arg(long)]
    failed: bool,
    #[command(flatten)]
    pub run: RunArgs,
}

/// Adapts the help of a flag that `yard rerun` shares with `yard run`.
fn adapt_run_flag(flag: clap::Arg) -> clap::Arg {
    match flag.get_id().as_str() {
        "local" => flag.hide(true),
        "file" => flag.help("A file in YAML or JSON with the fields of the spec to change"),
        _ => flag,
    }
}

impl RerunArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        if self.run.local {
            return Err(CliError::Message(
                "a rerun needs the server that has the earlier job; leave out --local".into(),
            ));
        }
        let id = &self.id;
        match find_task_or_sweep(client, id).await? {
            TaskOrSweep::Task(_) if self.failed => {
                Err(CliError::Message(format!("--failed is for a sweep, and {id} is a single task")))
            }
            TaskOrSweep::Sweep(_) if self.continues => {
                Err(CliError::Message(format!("{id} is a sweep; continue one of its jobs, from `yard metrics {id}`")))
            }
            TaskOrSweep::Task(job) => {
                let changes = self.run.flags.build_draft_over(TaskKind::Job, job.spec.as_deref())?;
                let submit = async |spec, request_id, validate_only| {
                    let id = job.id.clone();
                    let request = RerunJobRequest { id, spec, continues: self.continues, request_id, validate_only };
                    Ok(client.jobs().rerun_job(request).await?.map(|reply| SubmitJobResponse { job: reply.job }))
                };
                self.run.run_job(client, &changes, &mut InterruptSignals::listen()?, submit).await
            }
            TaskOrSweep::Sweep(sweep) => {
                let first_spec = list_jobs(client, &sweep).await?.pop().and_then(|job| job.spec);
                let changes = self.run.flags.build_draft_over(TaskKind::Job, first_spec.as_deref())?;
                let submit = async |spec, request_id, validate_only| {
                    let id = sweep.id.clone();
                    let request = RerunSweepRequest { id, spec, only_failed: self.failed, request_id, validate_only };
                    Ok(client.jobs().rerun_sweep(request).await?.map(|reply| reply.submitted.unwrap_or_default()))
                };
                self.run.run_sweep(client, &changes, &mut InterruptSignals::listen()?, submit).await
            }
        }
    }
}
