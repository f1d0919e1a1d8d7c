//! Implements `yard list`, which lists tasks or sweeps. A sweep is a set of jobs submitted together.

use std::process::ExitCode;

use jiff::Timestamp;

use super::sweep::format_job_counts;
use crate::{
    cli::{
        ApiClient, GlobalFlags, Result, all_pages,
        input::task_filter::TaskFilterFlags,
        output::{
            print,
            print::{abbreviate_id, format_elapsed, format_local_time, format_table},
        },
    },
    domain::{base::time, excerpt},
    proto::{ListSweepsRequest, ListTasksRequest, Sweep, Task, TaskFilter, TaskOrder},
};

/// The `strftime` format of the times in a list.
const LIST_TIME_FORMAT: &str = "%m-%d %H:%M";

/// The value of `--sort`.
#[derive(Clone, Copy, clap::ValueEnum)]
enum SortKey {
    Submitted,
    Name,
    Started,
    Ended,
    Duration,
    Gpus,
    Priority,
}

impl From<SortKey> for TaskOrder {
    fn from(key: SortKey) -> Self {
        match key {
            SortKey::Submitted => Self::Unspecified,
            SortKey::Name => Self::Name,
            SortKey::Started => Self::Started,
            SortKey::Ended => Self::Ended,
            SortKey::Duration => Self::Duration,
            SortKey::Gpus => Self::Gpus,
            SortKey::Priority => Self::Priority,
        }
    }
}

/// The arguments of `yard list`.
#[derive(clap::Args)]
pub struct ListArgs {
    #[command(flatten)]
    filter: TaskFilterFlags,
    /// List sweeps instead of tasks
    #[arg(long, conflicts_with_all = ["sweep", "kind", "state", "label", "param", "sort"])]
    sweeps: bool,
    /// The order of the list. Names are in ascending order; otherwise the latest or the largest comes first
    #[arg(long, value_name = "KEY", default_value = "submitted")]
    sort: SortKey,
    /// Print only the ids, one on each line
    #[arg(short, long, conflicts_with = "output")]
    quiet: bool,
    /// The maximum number of tasks to list
    #[arg(short = 'n', long, value_name = "N", default_value = "100")]
    #[arg(value_parser = clap::value_parser!(i32).range(1..))]
    limit: i32,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl ListArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let filter = Some(TaskFilter { order: TaskOrder::from(self.sort).into(), ..self.filter.to_filter() });
        let next_page_token = if self.sweeps {
            let mut jobs = client.jobs();
            let reply = all_pages!(client, jobs.list_sweeps(ListSweepsRequest { filter: filter }), sweeps, self.limit);
            let header = ["ID", "NAME", "OWNER", "VC", "SUBMITTED", "JOBS", "PROGRESS"];
            let ids = reply.sweeps.iter().map(|sweep| &sweep.id);
            self.print_list(&reply, ids, || format_table(header, reply.sweeps.iter().map(sweep_row)))?;
            reply.next_page_token
        } else {
            let mut tasks = client.tasks();
            let reply = all_pages!(client, tasks.list_tasks(ListTasksRequest { filter: filter }), tasks, self.limit);
            let header =
                ["ID", "NAME", "KIND", "OWNER", "VC", "STATE", "GPUS", "PRIORITY", "AGE", "STARTED", "RAN", "MESSAGE"];
            let ids = reply.tasks.iter().map(|task| &task.id);
            self.print_list(&reply, ids, || format_table(header, reply.tasks.iter().map(task_row)))?;
            reply.next_page_token
        };

        if !next_page_token.is_empty() && !self.global_flags.is_json() {
            print::stderr_line("More tasks match; raise --limit, or add a filter such as --state or --name.");
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Prints a reply as its `ids`, as JSON, or as the table that `format_text` returns.
    fn print_list<'a>(
        &self,
        reply: &impl prost::Name,
        mut ids: impl Iterator<Item = &'a String>,
        format_text: impl FnOnce() -> String,
    ) -> Result<()> {
        if self.quiet {
            return Ok(ids.try_for_each(print::stdout_line)?);
        }
        self.global_flags.print_reply(reply, |_| format_text()).map(drop)
    }
}

fn task_row(task: &Task) -> [String; 12] {
    let now = Timestamp::now();
    let gpus = task.spec.as_ref().map_or(0, |spec| spec.total_requested().gpus);
    let age = time::from_proto(task.create_time).map(|created| match time::duration_until(now, created).as_secs() {
        seconds @ ..120 => format!("{seconds}s"),
        seconds @ ..7200 => format!("{}m", seconds / 60),
        seconds @ ..172_800 => format!("{}h", seconds / 3600),
        seconds => format!("{}d", seconds / 86_400),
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
        format_local_time(task.start_time, LIST_TIME_FORMAT),
        task.run_time(now).map(format_elapsed).unwrap_or_default(),
        excerpt(message, message_width),
    ]
}

fn sweep_row(sweep: &Sweep) -> [String; 7] {
    [
        abbreviate_id(&sweep.id).into(),
        excerpt(&sweep.name, 40),
        sweep.owner.clone(),
        sweep.virtual_cluster.clone(),
        format_local_time(sweep.create_time, LIST_TIME_FORMAT),
        sweep.count.to_string(),
        format_job_counts(sweep),
    ]
}
