//! `yard list` and `yard get`.

use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use comfy_table::{Table, presets::NOTHING};
use jiff::Timestamp;

use super::{
    Client, Connection, Result,
    print::{self, Output, clock, plain, short},
};
use crate::{
    domain::{excerpt, time},
    proto::{Attempt, GetTaskRequest, ListTasksRequest, ListTasksResponse, Reason, Task, TaskFilter, TaskState},
};

const FULL_TIME: &str = "%F %T %Z";

#[derive(clap::Args)]
pub struct List {
    /// Only tasks in these states, such as queued,running
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = state())]
    state: Vec<TaskState>,
    /// Only tasks with this label
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = label)]
    label: Vec<(String, String)>,
    /// The most tasks to show
    #[arg(short = 'n', long, value_name = "N", default_value = "100", value_parser = clap::value_parser!(i32).range(1..))]
    limit: i32,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pub connection: Connection,
}

fn state() -> impl TypedValueParser<Value = TaskState> {
    let words = (1..).map_while(|number| TaskState::try_from(number).ok()).map(TaskState::word);
    let state =
        |word: String| TaskState::from_str_name(&format!("TASK_STATE_{}", word.to_uppercase())).unwrap_or_default();
    PossibleValuesParser::new(words).map(state)
}

fn label(text: &str) -> std::result::Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("write KEY=VALUE")
}

impl List {
    pub async fn execute(&self, client: &Client) -> Result<ExitCode> {
        let states = self.state.iter().map(|state| i32::from(*state)).collect();
        let filter = Some(TaskFilter { states, labels: self.label.iter().cloned().collect() });
        let mut all = ListTasksResponse::default();
        loop {
            let page_size = self.limit - all.tasks.len() as i32;
            let request = ListTasksRequest { page_size, page_token: all.next_page_token, filter: filter.clone() };
            let page = client.reply(client.tasks().list_tasks(request).await)?;
            all.tasks.extend(page.tasks);
            all.next_page_token = page.next_page_token;
            if all.next_page_token.is_empty() || all.tasks.len() >= self.limit as usize {
                break;
            }
        }
        if self.output.is_json() {
            print::json(&all)?;
            return Ok(ExitCode::SUCCESS);
        }
        let header = ["ID", "NAME", "OWNER", "STATE", "GPUS", "AGE", "MESSAGE"].map(String::from);
        print::line(columns([header].into_iter().chain(all.tasks.iter().map(row))))?;
        if !all.next_page_token.is_empty() {
            print::note("There are more; raise --limit, or filter by --state or --label.");
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn row(task: &Task) -> [String; 7] {
    let gpus = task.spec.as_ref().and_then(|spec| spec.resources.as_ref()?.gpus).unwrap_or(0);
    let age =
        time::from_proto(task.create_time).map(|created| match time::until(Timestamp::now(), created).as_secs() {
            seconds @ ..120 => format!("{seconds}s"),
            seconds @ ..7200 => format!("{}m", seconds / 60),
            seconds @ ..172_800 => format!("{}h", seconds / 3600),
            seconds => format!("{}d", seconds / 86_400),
        });
    let (name, message) = (excerpt(&task.name, 40), excerpt(&task.message, 70));
    [short(&task.id), &name, &task.owner, task.state().word(), &gpus.to_string(), &age.unwrap_or_default(), &message]
        .map(plain)
}

fn columns<const N: usize>(rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_preset(NOTHING).add_rows(rows);
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

#[derive(clap::Args)]
pub struct Get {
    /// The task's id, or its first four or more characters
    id: String,
    /// Show the attempts up to this one instead of the newest
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
    attempt: Option<i32>,
    /// Print only what was launched: the pod, or the local process
    #[arg(long, conflicts_with = "output")]
    definition: bool,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    pub connection: Connection,
}

impl Get {
    pub async fn execute(&self, client: &Client) -> Result<ExitCode> {
        let request = GetTaskRequest { id: self.id.clone(), last_attempt: self.attempt.unwrap_or_default() };
        let reply = client.reply(client.tasks().get_task(request).await)?;
        match &reply.task {
            Some(task) if self.definition => {
                let attempt = task
                    .attempts
                    .last()
                    .ok_or_else(|| super::Failure::Input("the task has launched nothing yet".into()))?;
                for replica in &attempt.replicas {
                    let definition: serde_json::Value =
                        serde_json::from_str(&replica.definition).map_err(std::io::Error::from)?;
                    print::line(format_args!("{definition:#}"))?;
                }
            }
            Some(task) if !self.output.is_json() => describe(task)?,
            _ => print::json(&reply)?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn describe(task: &Task) -> std::io::Result<()> {
    let reason = Some(task.reason()).filter(|reason| *reason != Reason::Unspecified);
    let count = |count: i32| if count > 0 { count.to_string() } else { String::new() };
    let fields = [
        ("ID", task.id.clone()),
        ("Name", task.name.clone()),
        ("Owner", task.owner.clone()),
        ("State", format!("{}{}", task.state().word(), if task.ready { ", ready" } else { "" })),
        (
            "Reason",
            reason.map(|reason| reason.as_str_name().trim_start_matches("REASON_").to_owned()).unwrap_or_default(),
        ),
        ("Message", task.message.clone()),
        ("Exit code", task.exit_code.map(|code| code.to_string()).unwrap_or_default()),
        ("Retries", count(task.retries)),
        ("Faults", count(task.faults)),
        ("Submitted", clock(task.create_time, FULL_TIME)),
        ("Started", clock(task.start_time, FULL_TIME)),
        ("Next try", clock(task.retry_time, FULL_TIME)),
        ("Ended", clock(task.end_time, FULL_TIME)),
    ];
    for (name, value) in fields.iter().filter(|(_, value)| !value.is_empty()) {
        print::line(format_args!("{:<11}{}", format!("{name}:"), plain(value)))?;
    }
    if !task.attempts.is_empty() {
        let header = ["ATTEMPT", "REPLICA", "STATE", "NAMESPACE", "NODE", "EXIT", "MESSAGE"].map(String::from);
        print::line(format_args!(
            "\n{}",
            columns([header].into_iter().chain(task.attempts.iter().flat_map(replica_rows)))
        ))?;
    }
    task.spec.iter().try_for_each(|spec| print::line(format_args!("\n{}", print::yaml(spec)?.trim_end_matches('\n'))))
}

fn replica_rows(attempt: &Attempt) -> impl Iterator<Item = [String; 7]> {
    attempt.replicas.iter().map(|replica| {
        let state = replica.state().as_str_name().trim_start_matches("REPLICA_STATE_");
        let exit_code = replica.exit_code.map(|code| code.to_string()).unwrap_or_default();
        [
            &attempt.number.to_string(),
            &replica.name,
            state,
            &attempt.namespace,
            &replica.node,
            &exit_code,
            &replica.message,
        ]
        .map(plain)
    })
}
