//! Finds out whether an id names a task or a sweep, prints a sweep, and waits for a sweep to end.
//!
//! A sweep is a set of jobs submitted together.

use std::{
    collections::HashSet,
    process::ExitCode,
    time::{Duration, Instant},
};

use super::search_metric::warn_if_no_trial_reported_metric;
use crate::{
    cli::{
        ApiClient, CliError, GlobalFlags, Result, all_pages,
        client::is_retryable,
        output::{
            print,
            print::{FULL_TIME_FORMAT, abbreviate_id, format_local_time},
        },
    },
    domain::{
        base::{
            amount::format_count,
            time::{self, backoff},
        },
        quoted,
    },
    proto::{
        CountTasksRequest, GetSweepRequest, GetSweepResponse, ListSweepsRequest, Sweep, Task, TaskFilter, TaskState,
    },
};

/// The task or sweep that an id refers to.
pub enum TaskOrSweep {
    Task(Box<Task>),
    Sweep(Sweep),
}

impl TaskOrSweep {
    pub fn as_task(&self) -> Option<&Task> {
        match self {
            Self::Task(task) => Some(task),
            Self::Sweep(_) => None,
        }
    }
}

/// The most task ids that the server takes in one call.
pub const MAX_IDS_PER_CALL: usize = 1000;
/// How often a command that waits for a sweep counts the sweep's paused jobs.
const PAUSE_CHECK_INTERVAL: Duration = Duration::from_secs(5);

/// Looks up an id, a prefix of one, or a name, once among tasks and once among sweeps. Fails if both find nothing.
async fn find_candidates(client: &ApiClient, id: &str) -> Result<(Option<Task>, Option<Sweep>)> {
    let task = match client.get_task(id).await {
        Ok(task) if task.id == id => return Ok((Some(task), None)),
        Err(error) if !error.is_not_found() => return Err(error),
        task => task,
    };
    let sweep = match client.check_reply(client.jobs().get_sweep(GetSweepRequest { id: id.to_owned() }).await) {
        Ok(reply) => reply.sweep.unwrap_or_default(),
        Err(error) if error.is_not_found() => return Ok((Some(task?), None)),
        Err(error) => return Err(error),
    };
    // A job without parameters has the same name as its sweep. If the name found such a job, the user means the sweep.
    let is_job_named_after_sweep = |task: &Task| task.sweep_id == sweep.id && task.name == id;
    let Some(task) = task.ok().filter(|task| !is_job_named_after_sweep(task)) else { return Ok((None, Some(sweep))) };
    let problem = match (task.name == id, sweep.name == id) {
        (true, true) => return Ok((Some(task), Some(sweep))),
        (false, false) => format!("a task and a sweep start with {id}"),
        _ => format!("{id} is both a name and the start of an id"),
    };
    Err(CliError::Message(format!("{problem}; give more of the id")))
}

/// Chooses between a task and a sweep that have the same name. If only one of the two is unfinished, that one is
/// chosen, and otherwise the newer one. The server chooses among tasks by the same rule.
fn choose_task_or_sweep(task: Option<Task>, sweep: Option<Sweep>) -> TaskOrSweep {
    let Some(sweep) = sweep else { return TaskOrSweep::Task(task.unwrap_or_default().into()) };
    let sweep_precedence = (!sweep.has_ended(), time::from_proto(sweep.create_time));
    match task.filter(|task| (!task.state().has_ended(), time::from_proto(task.create_time)) > sweep_precedence) {
        Some(task) => TaskOrSweep::Task(task.into()),
        None => TaskOrSweep::Sweep(sweep),
    }
}

/// Looks up an id, a prefix of one, or a name. A prefix that matches both a task and a sweep is an error.
pub async fn find_task_or_sweep(client: &ApiClient, id: &str) -> Result<TaskOrSweep> {
    let (task, sweep) = find_candidates(client, id).await?;
    Ok(choose_task_or_sweep(task, sweep))
}

/// Looks up the target of a kill or a delete. If a sweep shares its name with other sweeps or with tasks, the lookup
/// fails unless exactly one of them all is unfinished. The server applies that rule to a name that only tasks have.
pub async fn find_task_or_sweep_to_destroy(client: &ApiClient, id: &str) -> Result<TaskOrSweep> {
    let (task, sweep) = find_candidates(client, id).await?;
    if sweep.as_ref().is_some_and(|sweep| sweep.name == id && sweep.id != id) {
        check_name_is_unambiguous(client, id).await?;
    }
    Ok(choose_task_or_sweep(task, sweep))
}

/// Fails if several of the caller's tasks and sweeps have this name, unless exactly one of them is unfinished. The jobs
/// of a sweep with this name count as a part of their sweep.
async fn check_name_is_unambiguous(client: &ApiClient, name: &str) -> Result<()> {
    let filter = TaskFilter { name: name.to_owned(), ..TaskFilter::default() };
    let mut tasks = client.list_all_tasks(filter.clone()).await?;
    let mut jobs = client.jobs();
    let sweeps = all_pages!(client, jobs.list_sweeps(ListSweepsRequest { filter: Some(filter) }), sweeps).sweeps;
    let sweep_ids = HashSet::<_>::from_iter(sweeps.iter().map(|sweep| &sweep.id));
    tasks.retain(|task| !sweep_ids.contains(&task.sweep_id));

    let unfinished_count = tasks.iter().filter(|task| !task.state().has_ended()).count()
        + sweeps.iter().filter(|sweep| !sweep.has_ended()).count();
    if tasks.len() + sweeps.len() > 1 && unfinished_count != 1 {
        return Err(CliError::Message(format!("you have several tasks or sweeps named {}; give an id", quoted(name))));
    }
    Ok(())
}

/// Returns all jobs of the sweep, newest first.
pub async fn list_jobs(client: &ApiClient, sweep: &Sweep) -> Result<Vec<Task>> {
    client.list_all_tasks(TaskFilter { sweep_id: sweep.id.clone(), ..TaskFilter::default() }).await
}

/// Formats a sweep's progress, such as "3 succeeded, 1 failed, 4 to go".
pub fn format_job_counts(sweep: &Sweep) -> String {
    let counts = [
        (sweep.succeeded, "succeeded"),
        (sweep.failed, "failed"),
        (sweep.stopped_early, "stopped early"),
        (sweep.killed - sweep.stopped_early, "killed"),
        (sweep.count - sweep.ended_count(), "to go"),
    ];
    Vec::from_iter(counts.iter().filter(|(count, _)| *count > 0).map(|(count, label)| format!("{count} {label}")))
        .join(", ")
}

/// Says how many of the sweep's jobs are paused, such as "3 jobs". Returns `None` if no job is paused.
async fn describe_paused_jobs(client: &ApiClient, sweep: &Sweep) -> Result<Option<String>> {
    let states = vec![TaskState::Paused.into()];
    let filter = Some(TaskFilter { sweep_id: sweep.id.clone(), states, ..TaskFilter::default() });
    let reply = client.check_reply(client.tasks().count_tasks(CountTasksRequest { filter }).await)?;
    let Some(paused) = reply.counts.into_iter().find(|paused| paused.count > 0) else { return Ok(None) };
    let jobs = format_count(paused.count.unsigned_abs(), "job");
    Ok(Some(if paused.has_more { format!("more than {jobs}") } else { jobs }))
}

/// Warns if some of the sweep's jobs are paused, unless `has_warned` says that this warning has been given since the
/// jobs were paused.
async fn warn_once_of_paused_jobs(client: &ApiClient, sweep: &Sweep, has_warned: &mut bool) {
    // A failed count only delays the warning until the next check.
    let Ok(paused_jobs) = describe_paused_jobs(client, sweep).await else { return };
    if let Some(jobs) = paused_jobs.as_ref().filter(|_| !*has_warned) {
        let short_id = abbreviate_id(&sweep.id);
        print::stderr_line(format_args!(
            "Sweep {short_id} has {jobs} PAUSED, so it will not end until you run `yard resume {short_id}`."
        ));
    }
    *has_warned = paused_jobs.is_some();
}

pub async fn print_sweep(client: &ApiClient, global_flags: &GlobalFlags, sweep: Sweep) -> Result<ExitCode> {
    let paused_jobs = if global_flags.is_json() { None } else { describe_paused_jobs(client, &sweep).await? };
    let fields = print::format_fields([
        ("Sweep", sweep.id.clone()),
        ("Name", sweep.name.clone()),
        ("Rerun of", sweep.rerun_of.clone()),
        ("Owner", sweep.owner.clone()),
        ("VC", sweep.virtual_cluster.clone()),
        ("Submitted", format_local_time(sweep.create_time, FULL_TIME_FORMAT)),
        ("Max parallel", print::display_or_blank(Some(sweep.max_parallel).filter(|limit| *limit > 0))),
        ("Jobs", format!("{}: {}", sweep.count, format_job_counts(&sweep))),
        ("Paused", paused_jobs.unwrap_or_default()),
    ]);
    global_flags.print_reply(&GetSweepResponse { sweep: Some(sweep) }, |_| fields)
}

/// Polls a sweep until it ends, and prints its progress whenever that changes. The exit code is 0 only if each of its
/// jobs succeeded or was stopped early.
pub async fn wait_for_sweep(client: &ApiClient, global_flags: &GlobalFlags, id: &str) -> Result<ExitCode> {
    let mut printed_counts = String::new();
    let mut polls_since_change = 0;
    let mut next_pause_check = Instant::now();
    let mut has_warned_of_pause = false;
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
                    warn_if_no_trial_reported_metric(client, &sweep).await;
                    let code = if sweep.unsuccessful_count() == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE };
                    if global_flags.is_json() {
                        print::json_line(&GetSweepResponse { sweep: Some(sweep) })?;
                    }
                    return Ok(code);
                }
                if Instant::now() >= next_pause_check {
                    warn_once_of_paused_jobs(client, &sweep, &mut has_warned_of_pause).await;
                    next_pause_check = Instant::now() + PAUSE_CHECK_INTERVAL;
                }
            }
        }

        polls_since_change += 1;
        tokio::time::sleep(backoff(Duration::from_millis(200), Duration::from_secs(2), polls_since_change / 4)).await;
    }
}
