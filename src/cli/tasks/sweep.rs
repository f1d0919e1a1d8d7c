//! Finds out whether an id names a task or a sweep, prints a sweep, and waits for a sweep to end.
//!
//! A sweep is a set of jobs submitted together.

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

/// The task or sweep that an id refers to.
pub enum TaskOrSweep {
    Task(Box<Task>),
    Sweep(Sweep),
}

/// Looks up an id, or a prefix of one. A prefix that matches both a task and a sweep is an error.
pub async fn find_task_or_sweep(client: &ApiClient, id: &str) -> Result<TaskOrSweep> {
    let find_sweep = async || match client.jobs().get_sweep(GetSweepRequest { id: id.to_owned() }).await {
        Err(status) if status.code() == Code::NotFound => Ok(None),
        reply => client.check_reply(reply).map(|reply| reply.sweep),
    };
    match client.get_task(id).await {
        Err(error) if error.is_not_found() => find_sweep().await?.map(TaskOrSweep::Sweep).ok_or(error),
        Ok(task) if task.id != id && find_sweep().await?.is_some() => {
            Err(CliError::Message(format!("a task and a sweep start with {id}; give more of the id")))
        }
        task => Ok(TaskOrSweep::Task(task?.into())),
    }
}

/// Builds the error for a sweep's id that was given to a command which takes only tasks.
pub fn id_is_a_sweep_error(id: &str) -> CliError {
    CliError::Message(format!("{id} is a sweep; name its jobs, from `yard list --sweep {id}`"))
}

/// Returns the `outcome` of a call about the task `id`, but replaces NOT_FOUND with a hint if `id` names a sweep.
pub async fn with_sweep_hint<T>(client: &ApiClient, id: &str, outcome: Result<T>) -> Result<T> {
    let is_sweep = async || client.jobs().get_sweep(GetSweepRequest { id: id.to_owned() }).await.is_ok();
    match outcome {
        Err(error) if error.is_not_found() && is_sweep().await => Err(id_is_a_sweep_error(id)),
        outcome => outcome,
    }
}

/// Formats a sweep's progress, such as "3 succeeded, 1 failed, 4 to go".
fn format_job_counts(sweep: &Sweep) -> String {
    let counts = [
        (sweep.succeeded, "succeeded"),
        (sweep.failed, "failed"),
        (sweep.killed, "killed"),
        (sweep.count - sweep.ended_count(), "to go"),
    ];
    Vec::from_iter(counts.iter().filter(|(count, _)| *count > 0).map(|(count, label)| format!("{count} {label}")))
        .join(", ")
}

pub fn print_sweep(global_flags: &GlobalFlags, sweep: Sweep) -> Result<ExitCode> {
    let fields = print::format_fields([
        ("Sweep", sweep.id.clone()),
        ("Owner", sweep.owner.clone()),
        ("VC", sweep.virtual_cluster.clone()),
        ("Submitted", format_local_time(sweep.create_time, FULL_TIME_FORMAT)),
        ("At once", print::display_or_blank(Some(sweep.max_parallel).filter(|limit| *limit > 0))),
        ("Jobs", format!("{}: {}", sweep.count, format_job_counts(&sweep))),
    ]);
    global_flags.print_reply(&GetSweepResponse { sweep: Some(sweep) }, |_| fields)
}

/// Polls a sweep until it ends, and prints its progress whenever that changes. The exit code is 0 only if all its jobs
/// succeeded.
pub async fn wait_for_sweep(client: &ApiClient, global_flags: &GlobalFlags, id: &str) -> Result<ExitCode> {
    let mut printed_counts = String::new();
    let mut polls_since_change = 0;
    loop {
        let reply = client.jobs().get_sweep(GetSweepRequest { id: id.to_owned() }).await;
        match reply.map(|reply| reply.into_inner().sweep.unwrap_or_default()) {
            Err(status) if is_retryable(&status) => print::report_connection_state(false),
            Err(status) => return Err(client.rpc_error(status)),
            Ok(sweep) => {
                print::report_connection_state(true);
                let counts = format_job_counts(&sweep);
                if counts != printed_counts {
                    printed_counts = counts;
                    polls_since_change = 0;
                    print::stderr_line(format_args!(
                        "{} {} sweep     {printed_counts}.",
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
                    if global_flags.is_json() {
                        print::json_line(&GetSweepResponse { sweep: Some(sweep) })?;
                    }
                    return Ok(code);
                }
            }
        }

        polls_since_change += 1;
        tokio::time::sleep(backoff(Duration::from_millis(200), Duration::from_secs(2), polls_since_change / 4)).await;
    }
}
