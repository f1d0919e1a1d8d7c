//! Implements `yard logs`, and writes a task's log to stdout for `yard run` too.
//!
//! Each run of a task is an attempt, and each pod or process of an attempt is a replica. A task's log holds the output
//! of all its attempts and replicas.

use std::{collections::VecDeque, pin::pin, process::ExitCode};

use futures::TryStreamExt;
use jiff::Timestamp;
use regex_lite::Regex;
use tokio::io::AsyncWriteExt;

use crate::{
    cli::{
        ApiClient, GlobalFlags, Result,
        client::resumable_streams,
        input::time_flag::parse_time_flag,
        output::{
            log_view::{LogView, LogViewOptions},
            print,
        },
    },
    domain::base::time,
    proto::{StreamLogsRequest, Task, TaskState},
};

/// How many lines of the replica that failed first are shown with a task's failure.
const FAILURE_TAIL_LINES: u32 = 10;
/// The factor by which `read_tail` multiplies the number of lines that it requests, when filtering leaves too few.
const TAIL_GROWTH_FACTOR: i64 = 16;
/// The log has a line of its own about missing output, but `--grep` usually filters that line out.
const INCOMPLETE_SEARCH_WARNING: &str =
    "Output is missing from this log, and was not searched. Run the command without --grep to see where and why.";

/// The arguments of `yard logs`.
#[derive(clap::Args)]
pub struct LogsArgs {
    /// The task's name, its id, or the id's first four or more characters
    id: String,
    /// Keep printing new output until the task ends
    #[arg(short, long)]
    follow: bool,
    /// Print only the last N lines
    #[arg(long, value_name = "N")]
    tail: Option<u32>,
    /// Print only output since this time: a duration ago such as 10m, or a time such as 2030-01-31T12:00
    #[arg(long, value_name = "WHEN", value_parser = parse_time_flag)]
    since: Option<Timestamp>,
    /// Print only the output of this replica (one pod or process of the task), such as worker-1. The lines then do not
    /// start with the replica's name
    #[arg(long, value_name = "NAME")]
    replica: Option<String>,
    /// Print only this attempt; each retry or resume is a new attempt [default: all attempts, in order]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
    attempt: Option<i32>,
    /// Start each line with the time at which it was written
    #[arg(short, long)]
    timestamps: bool,
    /// Print only the lines that match this regular expression. It cannot be combined with --output
    #[arg(long, value_name = "PATTERN", value_parser = Regex::new, conflicts_with = "output")]
    grep: Option<Regex>,
    /// Also print the YARD_REPORT lines by which the job reports its metrics
    #[arg(long)]
    reports: bool,
    /// Print every byte, including reports and the states of a progress bar that were later overwritten
    #[arg(long)]
    raw: bool,
    #[command(flatten)]
    pub global_flags: GlobalFlags,
}

impl LogsArgs {
    pub async fn execute(&self, client: &ApiClient) -> Result<ExitCode> {
        let task = client.get_task(&self.id).await?;
        if self.follow {
            print::warn_if_paused(&task);
        }

        let request = StreamLogsRequest {
            // The full id is used, since a prefix may have become ambiguous by the time of a reconnect.
            task_id: task.id.clone(),
            follow: self.follow,
            tail: self.tail.map(i64::from),
            since: self.since.map(time::to_proto),
            replica: self.replica.clone().unwrap_or_default(),
            attempt: self.attempt.unwrap_or_default(),
            cursor: String::new(),
            end_cursor: String::new(),
            timestamps: self.timestamps,
        };

        if self.global_flags.is_json() {
            resumable_streams::stream_logs(client, request)
                .try_for_each(async |message| Ok(print::json_line(&message)?))
                .await?;
            return Ok(ExitCode::SUCCESS);
        }

        let options = LogViewOptions {
            hides_reports: !self.reports && !self.raw,
            collapses_progress_bars: !self.raw,
            separates_attempts: !self.raw,
            shows_replica: has_several_replicas(&task, &request),
            shows_time: self.timestamps,
            pattern: self.grep.clone(),
        };
        let (mut view, cursor) = match self.tail {
            Some(count) => {
                let will_continue = self.follow && !task.state().has_ended();
                let unfinished_line = if will_continue { UnfinishedLine::HoldBack } else { UnfinishedLine::Show };
                let tail = read_tail(client, request.clone(), options, count, unfinished_line).await?;
                if tail.view.is_search_incomplete() {
                    print::stderr_line(INCOMPLETE_SEARCH_WARNING);
                }
                write_to_stdout(&tail.text).await?;
                (tail.view, tail.cursor)
            }
            None => {
                let mut view = LogView::new(options);
                let stored_log = StreamLogsRequest { follow: false, ..request.clone() };
                let cursor = write_stream(client, stored_log, &mut view).await?;
                write_to_stdout(&view.stop_collapsing()).await?;
                (view, cursor)
            }
        };
        if self.follow {
            // If the log was empty, there is no cursor, and `tail` would skip lines that have been stored since then.
            // Only `--tail 0` has to skip stored lines without a cursor.
            let tail = request.tail.filter(|lines| *lines == 0);
            write_stream(client, StreamLogsRequest { cursor, tail, ..request }, &mut view).await?;
        }
        write_to_stdout(&view.finish()).await?;
        Ok(ExitCode::SUCCESS)
    }
}

/// Whether the log that `request` asks for has the output of several replicas.
fn has_several_replicas(task: &Task, request: &StreamLogsRequest) -> bool {
    request.replica.is_empty() && task.spec.as_ref().is_some_and(|spec| spec.total_requested().replicas > 1)
}

async fn write_to_stdout(bytes: &[u8]) -> Result<()> {
    let mut stdout = tokio::io::stdout();
    stdout.write_all(bytes).await?;
    Ok(stdout.flush().await?)
}

/// Writes the log stream that `request` asks for through `view`, until the stream ends. Returns the cursor from which
/// a later stream continues the log.
async fn write_stream(client: &ApiClient, request: StreamLogsRequest, view: &mut LogView) -> Result<String> {
    let mut messages = pin!(resumable_streams::stream_logs(client, request));
    let mut cursor = String::new();
    while let Some(message) = messages.try_next().await? {
        cursor.clone_from(&message.cursor);
        let has_warned = view.is_search_incomplete();
        write_to_stdout(&view.feed(message)).await?;
        if view.is_search_incomplete() && !has_warned {
            print::stderr_line(INCOMPLETE_SEARCH_WARNING);
        }
    }
    Ok(cursor)
}

/// Writes a task's log to stdout without its reports. The lines of several replicas get name prefixes.
pub async fn copy_log_to_stdout(client: &ApiClient, task: &Task, request: StreamLogsRequest) -> Result<()> {
    let shows_replica = has_several_replicas(task, &request);
    let options = LogViewOptions { hides_reports: true, separates_attempts: true, shows_replica, ..Default::default() };
    let mut view = LogView::new(options);
    write_stream(client, request, &mut view).await?;
    write_to_stdout(&view.finish()).await
}

/// The last lines of a stored log, and what is needed to go on after them.
struct LogTail {
    text: Vec<u8>,
    view: LogView,
    cursor: String,
}

/// What `read_tail` does with a last line that has no line feed yet.
#[derive(Clone, Copy, PartialEq)]
enum UnfinishedLine {
    Show,
    /// Later output continues the line. A view that filters lines or gives them prefixes holds it back until then.
    HoldBack,
}

/// Returns the last `count` lines of a stored log, as a view with `options` shows them, made safe for a terminal.
pub async fn read_last_lines(
    client: &ApiClient,
    request: StreamLogsRequest,
    options: LogViewOptions,
    count: u32,
) -> Result<Vec<String>> {
    let tail = read_tail(client, request, options, count, UnfinishedLine::Show).await?;
    Ok(String::from_utf8_lossy(&tail.text).lines().map(print::sanitize_for_terminal).collect())
}

/// Reads the last `count` lines of a stored log that a view with `options` shows. The server counts hidden lines too,
/// so the log is read from further back until enough lines are shown.
async fn read_tail(
    client: &ApiClient,
    request: StreamLogsRequest,
    options: LogViewOptions,
    count: u32,
    unfinished_line: UnfinishedLine,
) -> Result<LogTail> {
    // `None` asks for the whole log.
    let mut requested_lines = Some(i64::from(count));
    loop {
        let stored_log = StreamLogsRequest { tail: requested_lines, follow: false, ..request.clone() };
        let mut messages = pin!(resumable_streams::stream_logs(client, stored_log));
        let mut view = LogView::new(options.clone());
        let mut lines = VecDeque::new();
        let mut cursor = String::new();
        let mut received_line_feeds = 0;
        let mut has_gap = false;
        while let Some(message) = messages.try_next().await? {
            cursor.clone_from(&message.cursor);
            received_line_feeds += memchr::memchr_iter(b'\n', &message.data).count() as i64;
            has_gap |= message.gap;
            keep_last_lines(&mut lines, &view.feed(message), count);
        }
        keep_last_lines(&mut lines, &view.stop_collapsing(), count);
        if unfinished_line == UnfinishedLine::Show {
            keep_last_lines(&mut lines, &view.finish(), count);
        }

        let has_enough_lines = lines.len() >= count as usize;
        let tail = LogTail { text: lines.into_iter().flatten().collect(), view, cursor };
        if has_enough_lines {
            return Ok(tail);
        }
        requested_lines = match requested_lines {
            // The log may have earlier lines. The comparison allows for a last line that has no line feed.
            Some(requested) if received_line_feeds + 1 >= requested => {
                Some(requested.saturating_mul(TAIL_GROWTH_FACTOR))
            }
            // Lost lines count towards `tail` but are not sent, so a short reply does not rule out earlier lines.
            Some(_) if has_gap => None,
            _ => return Ok(tail),
        };
    }
}

/// Appends `text` to `lines`, and drops all but the last `count` lines.
fn keep_last_lines(lines: &mut VecDeque<Vec<u8>>, text: &[u8], count: u32) {
    for part in text.split_inclusive(|byte| *byte == b'\n') {
        match lines.back_mut().filter(|line| !line.ends_with(b"\n")) {
            Some(unfinished_line) => unfinished_line.extend(part),
            None => lines.push_back(part.to_vec()),
        }
    }
    lines.drain(..lines.len().saturating_sub(count as usize));
}

/// Returns the last lines of the replica that failed first, with a heading, if the task has failed and that replica
/// wrote anything.
pub async fn format_failure_tail(client: &ApiClient, task: &Task) -> Result<Option<String>> {
    let has_failed = task.state() == TaskState::Failed;
    let Some(attempt) = task.attempts.last().filter(|attempt| has_failed && !attempt.failed_replica.is_empty()) else {
        return Ok(None);
    };
    let request = StreamLogsRequest {
        task_id: task.id.clone(),
        replica: attempt.failed_replica.clone(),
        attempt: attempt.number,
        ..StreamLogsRequest::default()
    };
    let options = LogViewOptions { hides_reports: true, collapses_progress_bars: true, ..LogViewOptions::default() };
    let lines = read_last_lines(client, request, options, FAILURE_TAIL_LINES).await?;
    let lines = String::from_iter(lines.iter().map(|line| format!("\n  {line}")));
    Ok((!lines.is_empty()).then(|| format!("The last lines of {}:{lines}", attempt.failed_replica)))
}

/// Prints `format_failure_tail` on stderr.
pub async fn print_failure_tail(client: &ApiClient, task: &Task) -> Result<()> {
    format_failure_tail(client, task).await?.into_iter().for_each(print::stderr_line);
    Ok(())
}
