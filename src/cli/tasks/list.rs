//! Implements `yard list`, which lists tasks or sweeps. A sweep is a set of jobs submitted together.

use std::{
    io::{self, BufWriter, Stdout},
    process::ExitCode,
};

use jiff::Timestamp;

use super::sweep::format_job_counts;
use crate::{
    cli::{
        ApiClient, GlobalFlags, Result, for_each_page,
        input::task_filter::TaskFilterFlags,
        output::{
            print,
            print::{abbreviate_id, format_elapsed, format_local_time, format_table},
            streamed_json::StreamedJson,
        },
    },
    domain::{base::time, excerpt},
    proto::{ListSweepsRequest, ListTasksRequest, ListTasksResponse, Sweep, Task, TaskFilter, TaskOrder},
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
        if self.sweeps {
            let mut jobs = client.jobs();
            let mut printer = ListPrinter::new(self, "sweeps");
            let next_page_token = for_each_page!(
                client,
                jobs.list_sweeps(ListSweepsRequest { filter: filter }),
                sweeps,
                self.limit,
                |page| page.sweeps.iter().try_for_each(|sweep| printer.add(sweep, &sweep.id, sweep_row))?
            );
            printer.finish(["ID", "NAME", "OWNER", "VC", "SUBMITTED", "JOBS", "PROGRESS"], next_page_token)?;
        } else {
            let mut tasks = client.tasks();
            let mut printer = ListPrinter::new(self, "tasks");
            let next_page_token = for_each_page!(
                client,
                tasks.list_tasks(ListTasksRequest { filter: filter }),
                tasks,
                self.limit,
                |page| page.tasks.iter().try_for_each(|task| printer.add(task, &task.id, task_row))?
            );
            let header =
                ["ID", "NAME", "KIND", "OWNER", "VC", "STATE", "GPUS", "PRIORITY", "AGE", "STARTED", "RAN", "MESSAGE"];
            printer.finish(header, next_page_token)?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// Prints the tasks or sweeps of a list. Ids and JSON are printed as the pages arrive. A table is printed at the end,
/// because the width of a column depends on all rows.
enum ListPrinter<const COLUMNS: usize> {
    Ids,
    Json { json: StreamedJson<BufWriter<Stdout>>, list_name: &'static str },
    Table(Vec<[String; COLUMNS]>),
}

impl<const COLUMNS: usize> ListPrinter<COLUMNS> {
    /// Chooses the format that `args` ask for. `list_name` is the reply's field that holds the items.
    fn new(args: &ListArgs, list_name: &'static str) -> Self {
        if args.quiet {
            Self::Ids
        } else if args.global_flags.is_json() {
            Self::Json { json: StreamedJson::new(BufWriter::new(io::stdout()), true), list_name }
        } else {
            Self::Table(Vec::new())
        }
    }

    fn add<M: prost::Name>(&mut self, item: &M, id: &str, to_row: fn(&M) -> [String; COLUMNS]) -> io::Result<()> {
        match self {
            Self::Ids => print::stdout_line(id)?,
            Self::Json { json, list_name } => json.add_item(list_name, item)?,
            Self::Table(rows) => rows.push(to_row(item)),
        }
        Ok(())
    }

    /// Ends the output. A `next_page_token` that is not empty means that the list was cut short by `--limit`.
    fn finish(self, header: [&str; COLUMNS], next_page_token: String) -> io::Result<()> {
        match self {
            Self::Ids => {}
            Self::Json { mut json, .. } => {
                // Only `next_page_token` is printed, so this message serves for a list of sweeps too.
                json.add_fields(&ListTasksResponse { next_page_token, ..Default::default() })?;
                return json.finish();
            }
            Self::Table(rows) => print::stdout_line(format_table(header, rows))?,
        }
        if !next_page_token.is_empty() {
            print::stderr_line("More tasks match; raise --limit, or add a filter such as --state or --name.");
        }
        Ok(())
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
