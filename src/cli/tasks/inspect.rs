//! Implements `yard list` and `yard get`, which show tasks and their details.
//!
//! `yard get` also shows a sweep, which is a set of jobs submitted together. Each run of a task is an attempt, and each
//! pod or process of an attempt is a replica.

use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use jiff::Timestamp;

use super::{metrics, sweep, sweep::TaskOrSweep};
use crate::{
    cli::{
        ApiClient, CliError, GlobalFlags, Result, all_pages,
        input::time_flag::parse_time_flag,
        output::{
            print,
            print::{FULL_TIME_FORMAT, abbreviate_id, display_or_blank, format_local_time, format_table},
        },
    },
    domain::{
        base::{overlay, time},
        excerpt,
    },
    proto::{
        Attempt, GetTaskRequest, ListTasksRequest, Reason, Replica, Task, TaskFilter, TaskKind, TaskSpec, TaskState,
    },
};

/// The arguments of `yard list`.
#[derive(clap::Args)]
pub struct ListArgs {
    /// Also list other users' tasks that you can see: tasks shared with you, and all tasks where you are a collaborator
    #[arg(short, long)]
    all: bool,
    /// List this user's tasks, as far as you can see them
    #[arg(long, value_name = "USER")]
    owner: Option<String>,
    /// List only tasks in this virtual cluster
    #[arg(long)]
    vc: Option<String>,
    /// List only the jobs of this sweep, whoever owns it
    #[arg(long, value_name = "ID")]
    sweep: Option<String>,
    /// List only tasks of this kind
    #[arg(long, ignore_case = true, value_parser = kind_parser())]
    kind: Option<TaskKind>,
    /// List only tasks submitted since this time: a duration ago such as 2d, or a time such as 2030-01-31T12:00
    #[arg(long, value_name = "WHEN", value_parser = parse_time_flag)]
    since: Option<Timestamp>,
    /// List only tasks submitted before this time, written like --since
    #[arg(long, value_name = "WHEN", value_parser = parse_time_flag)]
    until: Option<Timestamp>,
    /// List only tasks in these states, such as queued,running
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = state_parser())]
    state: Vec<TaskState>,
    /// List only tasks with this label
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = parse_label)]
    label: Vec<(String, String)>,
    /// The maximum number of tasks to list
    #[arg(short = 'n', long, value_name = "N", default_value = "100")]
    #[arg(value_parser = clap::value_parser!(i32).range(1..))]
    limit: i32,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

/// Returns the parser for `--state`, which accepts the name of every `TaskState` except the unspecified value 0.
fn state_parser() -> impl TypedValueParser<Value = TaskState> {
    let words = (1..).map_while(|number| TaskState::try_from(number).ok()).map(TaskState::as_str);
    let parse_state =
        |word: String| TaskState::from_str_name(&format!("TASK_STATE_{}", word.to_uppercase())).unwrap_or_default();
    PossibleValuesParser::new(words).map(parse_state)
}

/// Returns the parser for `--kind`, which accepts the name of every `TaskKind` except the unspecified value 0.
fn kind_parser() -> impl TypedValueParser<Value = TaskKind> {
    let kinds = (1..).map_while(|number| TaskKind::try_from(number).ok());
    let parse_kind =
        |word: String| TaskKind::from_str_name(&format!("TASK_KIND_{}", word.to_uppercase())).unwrap_or_default();
    PossibleValuesParser::new(kinds.map(|kind| kind.as_str_name().trim_start_matches("TASK_KIND_"))).map(parse_kind)
}

fn parse_label(text: &str) -> std::result::Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("write KEY=VALUE")
}

impl ListArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let filter = TaskFilter {
            states: self.state.iter().map(|state| i32::from(*state)).collect(),
            labels: self.label.iter().cloned().collect(),
            all_owners: self.all,
            sweep_id: self.sweep.clone().unwrap_or_default(),
            owner: self.owner.clone().unwrap_or_default(),
            virtual_cluster: self.vc.clone().unwrap_or_default(),
            kind: self.kind.unwrap_or_default().into(),
            since: self.since.map(time::to_proto),
            until: self.until.map(time::to_proto),
        };
        let mut tasks = client.tasks();
        let reply = all_pages!(client, tasks.list_tasks(ListTasksRequest { filter: Some(filter) }), tasks, self.limit);

        let header = ["ID", "NAME", "KIND", "OWNER", "VC", "STATE", "GPUS", "PRIORITY", "AGE", "MESSAGE"];
        let exit_code =
            self.global_flags.print_reply(&reply, |reply| format_table(header, reply.tasks.iter().map(task_row)));
        if !reply.next_page_token.is_empty() && !self.global_flags.is_json() {
            print::stderr_line("There are more tasks; raise --limit, or filter by --state or --label.");
        }
        exit_code
    }
}

fn task_row(task: &Task) -> [String; 10] {
    let gpus = task.spec.as_ref().map_or(0, |spec| spec.total_requested().gpus);
    let age = time::from_proto(task.create_time).map(|created| {
        match time::duration_until(Timestamp::now(), created).as_secs() {
            seconds @ ..120 => format!("{seconds}s"),
            seconds @ ..7200 => format!("{}m", seconds / 60),
            seconds @ ..172_800 => format!("{}h", seconds / 3600),
            seconds => format!("{}d", seconds / 86_400),
        }
    });
    let message = task.explanation.as_ref().map_or(&task.message, |explanation| &explanation.summary);
    let message_width = if task.explanation.is_some() { 110 } else { 70 };
    [
        abbreviate_id(&task.id).into(),
        excerpt(&task.name, 40),
        task.kind().as_str().into(),
        task.owner.clone(),
        task.virtual_cluster.clone(),
        task.state().as_str().into(),
        gpus.to_string(),
        task.priority.to_string(),
        age.unwrap_or_default(),
        excerpt(message, message_width),
    ]
}

/// The arguments of `yard get`.
#[derive(clap::Args)]
pub struct GetArgs {
    /// The id of a task or a sweep, or its first four or more characters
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
        let request = GetTaskRequest { id: self.id.clone(), last_attempt: self.last_attempt.unwrap_or_default() };
        let reply = match client.tasks().get_task(request).await {
            Err(status)
                if status.code() == tonic::Code::NotFound
                    && let TaskOrSweep::Sweep(sweep) = sweep::find_task_or_sweep(client, &self.id).await? =>
            {
                if self.spec {
                    return Err(CliError::Message("a sweep keeps no spec; name one of its jobs".into()));
                }
                return sweep::print_sweep(&self.global_flags, sweep);
            }
            reply => client.check_reply(reply)?,
        };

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
                print_task_details(task, metrics::refused_reports_notice(client, task).await?)?
            }
            _ => print::pretty_json(&reply)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Prints a task's fields, a table of its replicas, and its spec. `refused_reports` is the notice about lines of
/// reported metrics that the server refused, if there were any.
fn print_task_details(task: &Task, refused_reports: Option<String>) -> std::io::Result<()> {
    let reason = Some(task.reason()).filter(|reason| *reason != Reason::Unspecified);
    let blank_if_zero = |count: i32| if count > 0 { count.to_string() } else { String::new() };
    let fields = [
        ("ID", task.id.clone()),
        ("Name", task.name.clone()),
        ("Kind", task.kind().as_str().into()),
        ("Parent", task.parent_id.clone()),
        ("Sweep", task.sweep_id.clone()),
        ("Board", task.tensorboard_id.clone()),
        ("Owner", task.owner.clone()),
        ("VC", task.virtual_cluster.clone()),
        ("Priority", task.priority.to_string()),
        ("State", format!("{}{}", task.state().as_str(), if task.ready { ", ready" } else { "" })),
        (
            "Reason",
            reason.map(|reason| reason.as_str_name().trim_start_matches("REASON_").to_owned()).unwrap_or_default(),
        ),
        ("Message", task.message.clone()),
        ("Exit code", display_or_blank(task.exit_code)),
        ("From", task.attempts.last().map(|attempt| attempt.latest_checkpoint().to_owned()).unwrap_or_default()),
        ("Retries", blank_if_zero(task.retries)),
        ("Faults", blank_if_zero(task.faults)),
        ("Submitted", format_local_time(task.create_time, FULL_TIME_FORMAT)),
        ("Started", format_local_time(task.start_time, FULL_TIME_FORMAT)),
        ("Next try", format_local_time(task.retry_time, FULL_TIME_FORMAT)),
        ("Idle stop", format_local_time(task.idle_stop_time, FULL_TIME_FORMAT)),
        ("Ended", format_local_time(task.end_time, FULL_TIME_FORMAT)),
        ("Metrics", refused_reports.unwrap_or_default()),
    ];
    let notices = task.notices.iter().map(|notice| ("Notice", notice.clone()));
    print::stdout_line(print::format_fields(fields.into_iter().chain(notices)))?;

    if !task.attempts.is_empty() {
        let header = ["ATTEMPT", "REPLICA", "STATE", "NAMESPACE", "NODE", "EXIT", "MESSAGE"];
        print::stdout_line(format_args!("\n{}", format_table(header, task.attempts.iter().flat_map(replica_rows))))?;
    }
    print_spec(task)
}

/// Prints the spec as it was submitted. The values that the server filled in follow as comments. They name this task's
/// own folders, so they must not take effect if the user submits the output as a new task.
fn print_spec(task: &Task) -> std::io::Result<()> {
    let (Some(submitted), Some(resolved)) = (&task.submitted_spec, &task.spec) else { return Ok(()) };
    print::stdout_line(format_args!("\n# As submitted:\n{}", print::format_yaml(submitted)?))?;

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
