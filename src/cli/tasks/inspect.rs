//! Implements `yard get`, which shows the details of a task or of a sweep.
//!
//! A sweep is a set of jobs submitted together. Each run of a task is an attempt, and each pod or process of an attempt
//! is a replica.

use std::process::ExitCode;

use jiff::Timestamp;

use super::{health, logs, sweep, sweep::TaskOrSweep};
use crate::{
    cli::{
        ApiClient, CliError, GlobalFlags, Result,
        output::{
            print,
            print::{FULL_TIME_FORMAT, display_or_blank, format_elapsed, format_local_time, format_table},
        },
    },
    domain::base::{overlay, time},
    proto::{Attempt, GetTaskRequest, ListMetricsRequest, Reason, Replica, Task, TaskKind, TaskSpec, TopologyDomains},
};

/// The arguments of `yard get`.
#[derive(clap::Args)]
pub struct GetArgs {
    /// The name or the id of a task or a sweep, or the id's first four or more characters
    id: String,
    /// Show the attempts (runs of the task) up to this number, instead of the newest attempts
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
    last_attempt: Option<i32>,
    /// Print only the definitions of the pods or local processes that were launched
    #[arg(long, conflicts_with = "output")]
    definition: bool,
    /// Print only the spec, as a file that can be edited and submitted again
    #[arg(long, conflicts_with_all = ["output", "definition"])]
    spec: bool,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl GetArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let id = match sweep::find_task_or_sweep(client, &self.id).await? {
            TaskOrSweep::Task(task) => task.id,
            TaskOrSweep::Sweep(_) if self.spec => {
                return Err(CliError::Message("a sweep keeps no spec; name one of its jobs".into()));
            }
            TaskOrSweep::Sweep(sweep) => return sweep::print_sweep(client, &self.global_flags, sweep).await,
        };
        let request = GetTaskRequest { id, last_attempt: self.last_attempt.unwrap_or_default() };
        let reply = client.check_reply(client.tasks().get_task(request).await)?;

        match &reply.task {
            Some(task) if self.definition => {
                let attempt = task
                    .attempts
                    .last()
                    .ok_or_else(|| CliError::Message("the task has launched nothing yet".into()))?;
                for replica in attempt.replicas.iter().filter(|replica| !replica.definition.is_empty()) {
                    let definition: serde_json::Value =
                        serde_json::from_str(&replica.definition).map_err(std::io::Error::from)?;
                    print::stdout_line(format_args!("{definition:#}"))?;
                }
            }
            Some(task) if self.spec => print_spec(task)?,
            Some(task) if !self.global_flags.is_json() => {
                let failure_tail = logs::format_failure_tail(client, task).await?;
                print_task_details(task, refused_reports_notice(client, task).await?, failure_tail)?
            }
            _ => print::pretty_json(&reply)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Returns a notice of how many of a job's report lines the server refused, or `None` if it refused none.
pub async fn refused_reports_notice(client: &ApiClient, task: &Task) -> Result<Option<String>> {
    if task.kind() != TaskKind::Job || task.attempts.is_empty() {
        return Ok(None);
    }
    let request = ListMetricsRequest { id: task.id.clone(), page_size: 1, ..ListMetricsRequest::default() };
    let reply = client.check_reply(client.jobs().list_metrics(request).await)?;
    let count = reply.refused_reports;
    Ok((count > 0).then(|| {
        format!("Refused reports: {count}. The last refusal: {}.", print::sanitize_for_terminal(&reply.last_refusal))
    }))
}

/// Prints a task's fields, a table of its replicas, and its spec. `refused_reports` is the notice about lines of
/// reported metrics that the server refused, if there were any. `failure_tail` is the end of a failed replica's log.
fn print_task_details(
    task: &Task,
    refused_reports: Option<String>,
    failure_tail: Option<String>,
) -> std::io::Result<()> {
    let git = task.spec.as_ref().and_then(|spec| spec.git.clone()).unwrap_or_default();
    let reason = Some(task.reason()).filter(|reason| *reason != Reason::Unspecified);
    let idle_time = |since| format!("for {}", format_elapsed(time::duration_until(Timestamp::now(), since)));
    let blank_if_zero = |count: i32| if count > 0 { count.to_string() } else { String::new() };
    let domains = task.attempts.last().and_then(|attempt| attempt.domains.as_ref());
    let now = Timestamp::now();
    let [time_spent, goodput] = health::time_fields(task, now);
    let fields = [
        ("ID", task.id.clone()),
        ("Name", task.name.clone()),
        ("Kind", task.kind().as_str().into()),
        ("Parent", task.parent_id.clone()),
        ("Sweep", task.sweep_id.clone()),
        (if task.continues { "Continues" } else { "Rerun of" }, task.rerun_of.clone()),
        ("Commit", format!("{}{}", git.commit(), if git.dirty() { ", with uncommitted changes" } else { "" })),
        ("Board", task.tensorboard_id.clone()),
        ("Owner", task.owner.clone()),
        ("VC", task.virtual_cluster.clone()),
        ("Priority", task.priority.to_string()),
        ("State", format!("{}{}", task.state().as_str(), if task.ready { ", ready" } else { "" })),
        ("Reason", reason.map(|reason| reason.as_str().to_owned()).unwrap_or_default()),
        ("Message", task.message.clone()),
        ("Exit code", display_or_blank(task.exit_code)),
        ("From", task.attempts.last().map(|attempt| attempt.latest_checkpoint().to_owned()).unwrap_or_default()),
        ("Placed in", domains.map(TopologyDomains::describe).unwrap_or_default()),
        ("Retries", blank_if_zero(task.retries)),
        ("Requeues", blank_if_zero(task.requeues)),
        ("Faults", blank_if_zero(task.faults)),
        ("Stalls", blank_if_zero(task.stalls)),
        ("Submitted", format_local_time(task.create_time, FULL_TIME_FORMAT)),
        ("Started", format_local_time(task.start_time, FULL_TIME_FORMAT)),
        ("Next try", format_local_time(task.retry_time, FULL_TIME_FORMAT)),
        ("Idle stop", format_local_time(task.idle_stop_time, FULL_TIME_FORMAT)),
        ("GPUs idle", time::from_proto(task.gpu_idle_time).map(idle_time).unwrap_or_default()),
        ("Ended", format_local_time(task.end_time, FULL_TIME_FORMAT)),
        ("Ran", task.run_time(now).map(format_elapsed).unwrap_or_default()),
        time_spent,
        goodput,
        ("Metrics", refused_reports.unwrap_or_default()),
    ];
    let notices = task.notices.iter().map(|notice| ("Notice", notice.clone()));
    print::stdout_line(print::format_fields(fields.into_iter().chain(notices)))?;

    if !task.attempts.is_empty() {
        let header = ["ATTEMPT", "REPLICA", "STATE", "NAMESPACE", "NODE", "EXIT", "MESSAGE"];
        print::stdout_line(format_args!("\n{}", format_table(header, task.attempts.iter().flat_map(replica_rows))))?;
    }
    for lines in [health::activity_table(task, now), health::stall_record(task), failure_tail].into_iter().flatten() {
        print::stdout_line(format_args!("\n{lines}"))?;
    }
    print_spec(task)
}

/// Prints the spec as it was submitted. The values that the server filled in follow as comments. They name this task's
/// own folders, so they must not take effect if the user submits the output as a new task.
fn print_spec(task: &Task) -> std::io::Result<()> {
    let (Some(submitted), Some(resolved)) = (task.submitted_spec.as_deref(), task.spec.as_deref()) else {
        return Ok(());
    };
    print::stdout_line(format_args!("\n# As submitted, with any updates:\n{}", print::format_yaml(submitted)?))?;

    let filled_in = overlay::difference(resolved, submitted).map_err(std::io::Error::other)?;
    if filled_in != TaskSpec::default() {
        let comments = String::from_iter(print::format_yaml(&filled_in)?.lines().map(|line| format!("\n#   {line}")));
        print::stdout_line(format_args!("\n# Filled in by the server:{comments}"))?;
    }
    Ok(())
}

fn replica_rows(attempt: &Attempt) -> impl Iterator<Item = [String; 7]> {
    attempt.replicas.iter().map(|replica| {
        let state = replica.state().as_str_name().trim_start_matches("REPLICA_STATE_").to_owned();
        let Replica { name, node, exit_code, message, .. } = replica.clone();
        [attempt.number.to_string(), name, state, attempt.namespace.clone(), node, display_or_blank(exit_code), message]
    })
}
