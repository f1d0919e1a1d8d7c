//! A sweep as the commands meet it: telling its id from a task's, showing it, and waiting for it.

use std::{process::ExitCode, time::Duration};

use tonic::Code;

use crate::{
    cli::{
        ApiClient, CliError, GlobalFlags, Result,
        client::is_retryable,
        output::{
            print,
            print::{FULL_TIME_FORMAT, abbreviate_id, format_local_time},
        },
    },
    domain::base::time::backoff,
    proto::{GetSweepRequest, GetSweepResponse, Sweep, Task},
};

/// What an id stands for.
pub enum TaskOrSweep {
    Task(Box<Task>),
    Sweep(Sweep),
}

pub async fn find_task_or_sweep(client: &ApiClient, id: &str) -> Result<TaskOrSweep> {
    let sweep = async || match client.jobs().get_sweep(GetSweepRequest { id: id.to_owned() }).await {
        Err(status) if status.code() == Code::NotFound => Ok(None),
        reply => client.check_reply(reply).map(|reply| reply.sweep),
    };
    match client.get_task(id).await {
        Err(failure) if failure.is_not_found() => sweep().await?.map(TaskOrSweep::Sweep).ok_or(failure),
        Ok(task) if task.id != id && sweep().await?.is_some() => {
            Err(CliError::Message(format!("a task and a sweep start with {id}; give more of the id")))
        }
        task => Ok(TaskOrSweep::Task(task?.into())),
    }
}

pub fn id_is_a_sweep_error(id: &str) -> CliError {
    CliError::Message(format!("{id} is a sweep; name its jobs, from `yard list --sweep {id}`"))
}

/// The `outcome` of a call about the task `id`. If there is no such task but such a sweep, its failure says that.
pub async fn with_sweep_hint<T>(client: &ApiClient, id: &str, outcome: Result<T>) -> Result<T> {
    let is_sweep = async || client.jobs().get_sweep(GetSweepRequest { id: id.to_owned() }).await.is_ok();
    match outcome {
        Err(failure) if failure.is_not_found() && is_sweep().await => Err(id_is_a_sweep_error(id)),
        outcome => outcome,
    }
}

fn format_job_counts(sweep: &Sweep) -> String {
    let counts = [
        (sweep.succeeded, "succeeded"),
        (sweep.failed, "failed"),
        (sweep.killed, "killed"),
        (sweep.count - sweep.ended_count(), "to go"),
    ];
    Vec::from_iter(counts.iter().filter(|(count, _)| *count > 0).map(|(count, what)| format!("{count} {what}")))
        .join(", ")
}

pub fn print_sweep(common: &GlobalFlags, sweep: Sweep) -> Result<ExitCode> {
    let fields = print::format_fields([
        ("Sweep", sweep.id.clone()),
        ("Owner", sweep.owner.clone()),
        ("VC", sweep.virtual_cluster.clone()),
        ("Submitted", format_local_time(sweep.create_time, FULL_TIME_FORMAT)),
        ("At once", print::display_or_blank(Some(sweep.max_parallel).filter(|most| *most > 0))),
        ("Jobs", format!("{}: {}", sweep.count, format_job_counts(&sweep))),
    ]);
    common.print_reply(&GetSweepResponse { sweep: Some(sweep) }, |_| fields)
}

/// It succeeds if all its jobs have.
pub async fn wait_for_sweep(client: &ApiClient, common: &GlobalFlags, id: &str) -> Result<ExitCode> {
    let (mut told, mut quiet) = (String::new(), 0);
    loop {
        match client
            .jobs()
            .get_sweep(GetSweepRequest { id: id.to_owned() })
            .await
            .map(|reply| reply.into_inner().sweep.unwrap_or_default())
        {
            Err(status) if is_retryable(&status) => print::report_connection_state(false),
            Err(status) => return Err(client.rpc_error(status)),
            Ok(sweep) => {
                print::report_connection_state(true);
                if told != format_job_counts(&sweep) {
                    (told, quiet) = (format_job_counts(&sweep), 0);
                    print::stderr_line(format_args!(
                        "{} {} sweep     {told}.",
                        format_local_time(Some(std::time::SystemTime::now().into()), "%H:%M:%S"),
                        abbreviate_id(id)
                    ));
                }
                if sweep.has_ended() {
                    if sweep.failed > 0 {
                        print::stderr_line(format_args!(
                            "To see why: yard list --sweep {} --state failed",
                            abbreviate_id(id)
                        ));
                    }
                    let code = if sweep.succeeded == sweep.count { ExitCode::SUCCESS } else { ExitCode::FAILURE };
                    common.is_json().then(|| print::json_line(&GetSweepResponse { sweep: Some(sweep) })).transpose()?;
                    return Ok(code);
                }
            }
        }
        quiet += 1;
        tokio::time::sleep(backoff(Duration::from_millis(200), Duration::from_secs(2), quiet / 4)).await;
    }
}
