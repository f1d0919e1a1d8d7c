//! Implements `yard logs`, and writes a task's log to stdout for `yard run` too.
//!
//! Each run of a task is an attempt, and each pod or process of an attempt is a replica. A task's log holds the output
//! of all its attempts and replicas.

use std::{collections::BTreeMap, pin::pin, process::ExitCode};

use futures::TryStreamExt;
use jiff::Timestamp;
use tokio::io::{AsyncWriteExt, Stdout};

use crate::{
    cli::{
        ApiClient, GlobalFlags, Result,
        client::resumable_streams,
        input::time_flag::parse_time_flag,
        output::{print, progress_bars::ProgressBarCollapser},
    },
    domain::base::time,
    proto::{StreamLogsRequest, Task},
};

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
    /// Print only the output of this replica (one pod or process of the task), such as worker-1, without its name
    /// before each line
    #[arg(long, value_name = "NAME")]
    replica: Option<String>,
    /// Print only this attempt; each retry or resume is a new attempt [default: all attempts, in order]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(i32).range(1..))]
    attempt: Option<i32>,
    /// Print every byte, including the states of a progress bar that were later overwritten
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
        };

        if self.global_flags.is_json() {
            resumable_streams::stream_logs(client, request)
                .try_for_each(async |message| Ok(print::json_line(&message)?))
                .await?;
        } else if self.raw {
            copy_log_to_stdout(client, &task, request).await?;
        } else {
            let mut output = LogOutput::new(&task, &request);
            let cursor = output.write_stored_log(client, request.clone()).await?;
            if self.follow {
                output.write_stream(client, StreamLogsRequest { cursor, ..request }).await?;
            }
            output.finish().await?;
        }
        Ok(ExitCode::SUCCESS)
    }
}

/// A line longer than this is printed in parts.
const MAX_LINE_BYTES: usize = 64 << 10;

/// Puts each replica's name before its lines, and keeps the lines of different replicas from mixing.
#[derive(Default)]
struct ReplicaNamePrefixer {
    /// The output that has no line end yet, by attempt and replica.
    unfinished_lines: BTreeMap<(i32, String), Vec<u8>>,
}

impl ReplicaNamePrefixer {
    /// Takes more output of one replica, and returns the lines that are now complete, each with its prefix.
    fn feed(&mut self, attempt: i32, replica: &str, data: &[u8]) -> Vec<u8> {
        let starts_new_attempt = self.unfinished_lines.keys().next().is_some_and(|(oldest, _)| *oldest < attempt);
        let mut output = if starts_new_attempt { self.finish() } else { Vec::new() };

        let line = self.unfinished_lines.entry((attempt, replica.to_owned())).or_default();
        for part in data.split_inclusive(|byte| b"\r\n".contains(byte)) {
            line.extend(part);
            // The line feed of a CRLF gets no prefix, since it ends a line that was already written with a prefix.
            if *line == b"\n" && output.ends_with(b"\r") {
                output.append(line);
            }
            if line.len() > MAX_LINE_BYTES && !line.ends_with(b"\n") {
                line.push(b'\n');
            }
            if line.ends_with(b"\n") || line.ends_with(b"\r") {
                output.extend(format!("[{replica}] ").bytes().chain(line.drain(..)));
            }
        }
        output
    }

    /// Returns all the unfinished lines, each with its prefix and a line feed.
    fn finish(&mut self) -> Vec<u8> {
        let unfinished = std::mem::take(&mut self.unfinished_lines).into_iter().filter(|(_, line)| !line.is_empty());
        unfinished
            .flat_map(|((_, replica), line)| [format!("[{replica}] ").into_bytes(), line, b"\n".into()].concat())
            .collect()
    }
}

/// Writes a task's log to stdout. The bytes are unchanged, except that lines of several replicas get name prefixes.
pub async fn copy_log_to_stdout(client: &ApiClient, task: &Task, request: StreamLogsRequest) -> Result<()> {
    let mut output = LogOutput::new(task, &request);
    output.write_stream(client, request).await?;
    output.finish().await
}

/// Writes a log to stdout.
struct LogOutput {
    stdout: Stdout,
    /// The prefixer, which is present only when the logs of several replicas are merged.
    prefixer: Option<ReplicaNamePrefixer>,
}

impl LogOutput {
    fn new(task: &Task, request: &StreamLogsRequest) -> Self {
        let is_merged =
            request.replica.is_empty() && task.spec.as_ref().is_some_and(|spec| spec.total_requested().replicas > 1);
        Self { stdout: tokio::io::stdout(), prefixer: is_merged.then(ReplicaNamePrefixer::default) }
    }

    async fn write_chunk(&mut self, attempt: i32, replica: &str, data: Vec<u8>) -> Result<()> {
        let prefixed = self.prefixer.as_mut().map(|prefixer| prefixer.feed(attempt, replica, &data));
        self.stdout.write_all(&prefixed.unwrap_or(data)).await?;
        Ok(self.stdout.flush().await?)
    }

    /// Writes the log stream that `request` asks for until the stream ends. Progress bars are not collapsed.
    async fn write_stream(&mut self, client: &ApiClient, request: StreamLogsRequest) -> Result<()> {
        let mut messages = pin!(resumable_streams::stream_logs(client, request));
        while let Some(message) = messages.try_next().await? {
            self.write_chunk(message.attempt, &message.replica, message.data).await?;
        }
        Ok(())
    }

    /// Writes the log that is stored so far, with only the last state of each progress bar. Returns the cursor from
    /// which a later stream continues the log.
    async fn write_stored_log(&mut self, client: &ApiClient, request: StreamLogsRequest) -> Result<String> {
        let mut messages = pin!(resumable_streams::stream_logs(client, StreamLogsRequest { follow: false, ..request }));
        let mut collapsers = BTreeMap::<(i32, String), ProgressBarCollapser>::new();
        let mut cursor = String::new();
        loop {
            let message = messages.try_next().await?;
            // Write out what is held back for earlier attempts, or for all attempts at the end of the stream.
            let is_attempt_over = |attempt: i32| message.as_ref().is_none_or(|message| message.attempt > attempt);
            while let Some(entry) = collapsers.first_entry().filter(|entry| is_attempt_over(entry.key().0)) {
                let ((attempt, replica), mut collapser) = entry.remove_entry();
                self.write_chunk(attempt, &replica, collapser.finish()).await?;
            }

            let Some(message) = message else { return Ok(cursor) };
            let collapsed =
                collapsers.entry((message.attempt, message.replica.clone())).or_default().feed(&message.data);
            self.write_chunk(message.attempt, &message.replica, collapsed).await?;
            cursor = message.cursor;
        }
    }

    /// Writes the unfinished lines that the prefixer still holds, and flushes stdout.
    async fn finish(mut self) -> Result<()> {
        self.stdout.write_all(&self.prefixer.as_mut().map(ReplicaNamePrefixer::finish).unwrap_or_default()).await?;
        Ok(self.stdout.flush().await?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_stay_whole_and_each_has_its_replicas_name() {
        let mut prefixer = ReplicaNamePrefixer::default();
        let chunks = [(1, "a-0", "one "), (1, "b-0", "1%\r2%\r\n\nlast"), (1, "a-0", "two\n"), (2, "a-0", "again")];
        let output = chunks.map(|(attempt, replica, data)| prefixer.feed(attempt, replica, data.as_bytes())).concat();
        let expected = "[b-0] 1%\r[b-0] 2%\r\n[b-0] \n[a-0] one two\n[b-0] last\n[a-0] again\n";
        assert_eq!(String::from_utf8([output, prefixer.finish()].concat()).unwrap(), expected);
    }
}
