//! Turns the messages of a task's log into what a person reads.
//!
//! The output of each replica (one pod or process of a task) passes through up to three stages: reports are hidden,
//! progress bars are collapsed, and whole lines are filtered and given prefixes.

use std::collections::BTreeMap;

use regex_lite::Regex;

use super::{print::format_local_time, progress_bars::ProgressBarCollapser, report_lines::ReportHider};
use crate::proto::StreamLogsResponse;

/// A line longer than this is printed in parts.
const MAX_LINE_BYTES: usize = 64 << 10;
const TIMESTAMP_FORMAT: &str = "%FT%T%.3f%:z ";

/// What a view does to a log. By default it changes nothing.
#[derive(Clone, Default)]
pub struct LogViewOptions {
    pub hides_reports: bool,
    pub collapses_progress_bars: bool,
    /// Whether each line starts with the name of its replica. The lines of different replicas then never mix.
    pub shows_replica: bool,
    /// Whether each line starts with the time at which it was written.
    pub shows_time: bool,
    /// Only the lines that match this pattern are shown.
    pub pattern: Option<Regex>,
}

/// The output of one replica that is not shown yet.
#[derive(Default)]
struct ReplicaOutput {
    name: String,
    hider: ReportHider,
    collapser: ProgressBarCollapser,
    unfinished_line: Vec<u8>,
    /// Whether the last line that was shown ended with a carriage return, which a line feed may still follow.
    is_after_carriage_return: bool,
    /// When the replica's latest output was written.
    time: Option<prost_types::Timestamp>,
}

/// The view of one task's log.
#[derive(Default)]
pub struct LogView {
    options: LogViewOptions,
    attempt: i32,
    replicas: BTreeMap<String, ReplicaOutput>,
    has_read_gap: bool,
}

impl LogView {
    pub fn new(options: LogViewOptions) -> Self {
        Self { options, ..Self::default() }
    }

    /// Returns whether the view has a pattern, and some of the output that it should have searched is missing.
    pub fn is_search_incomplete(&self) -> bool {
        self.has_read_gap && self.options.pattern.is_some()
    }

    /// Takes one message, and returns the bytes that can be shown now.
    pub fn feed(&mut self, message: StreamLogsResponse) -> Vec<u8> {
        let mut shown = if message.attempt > self.attempt { self.finish() } else { Vec::new() };
        self.attempt = self.attempt.max(message.attempt);
        self.has_read_gap |= message.gap;

        let new_replica = || ReplicaOutput { name: message.replica.clone(), ..ReplicaOutput::default() };
        let replica = self.replicas.entry(message.replica.clone()).or_insert_with(new_replica);
        replica.time = message.time;
        let mut data = message.data;
        if self.options.hides_reports {
            data = replica.hider.feed(&data);
        }
        if self.options.collapses_progress_bars {
            data = replica.collapser.feed(&data);
        }
        shown.extend(replica.format_lines(data, &self.options));
        shown
    }

    /// Lets progress bars move from now on, and returns the latest state of each bar.
    pub fn stop_collapsing(&mut self) -> Vec<u8> {
        self.options.collapses_progress_bars = false;
        let mut shown = Vec::new();
        for replica in self.replicas.values_mut() {
            let data = replica.collapser.finish();
            shown.extend(replica.format_lines(data, &self.options));
        }
        shown
    }

    /// Returns all that is still held back, because the attempt or the log has ended.
    pub fn finish(&mut self) -> Vec<u8> {
        let mut shown = Vec::new();
        for mut replica in std::mem::take(&mut self.replicas).into_values() {
            let data = [replica.collapser.finish(), replica.hider.finish()].concat();
            shown.extend(replica.format_lines(data, &self.options));
            if !replica.unfinished_line.is_empty() {
                shown.extend(replica.format_lines(b"\n".into(), &self.options));
            }
        }
        shown
    }
}

impl ReplicaOutput {
    /// Returns the lines that `data` completes, filtered and with their prefixes. Without a prefix or a pattern, `data`
    /// is returned as it is.
    fn format_lines(&mut self, data: Vec<u8>, options: &LogViewOptions) -> Vec<u8> {
        if !options.shows_replica && !options.shows_time && options.pattern.is_none() {
            return data;
        }
        let mut prefix = String::new();
        if options.shows_time {
            prefix += &format_local_time(self.time, TIMESTAMP_FORMAT);
        }
        if options.shows_replica {
            prefix += &format!("[{}] ", self.name);
        }

        let line = &mut self.unfinished_line;
        let mut shown = Vec::new();
        for part in data.split_inclusive(|byte| b"\r\n".contains(byte)) {
            line.extend(part);
            // The line feed of a CRLF gets no prefix, since it ends a line that was already written with a prefix.
            if *line == b"\n" && self.is_after_carriage_return {
                shown.append(line);
            }
            self.is_after_carriage_return = false;
            if line.len() > MAX_LINE_BYTES && !line.ends_with(b"\n") {
                line.push(b'\n');
            }
            if line.ends_with(b"\n") || line.ends_with(b"\r") {
                let matches = |pattern: &Regex| pattern.is_match(&String::from_utf8_lossy(&line[..line.len() - 1]));
                if options.pattern.as_ref().is_none_or(matches) {
                    self.is_after_carriage_return = line.ends_with(b"\r");
                    shown.extend(prefix.bytes().chain(line.iter().copied()));
                }
                line.clear();
            }
        }
        shown
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_stay_whole_and_each_has_its_replicas_name() {
        let mut view = LogView::new(LogViewOptions { shows_replica: true, ..LogViewOptions::default() });
        let chunks = [
            (1, "a-0", "one "),
            (1, "b-0", "1%\r2%\r"),
            (1, "b-0", "\n\nlast"),
            (1, "a-0", "two\n"),
            (2, "a-0", "again"),
        ];
        let output = chunks.map(|(attempt, replica, data)| {
            view.feed(StreamLogsResponse { attempt, replica: replica.into(), data: data.into(), ..Default::default() })
        });
        let expected = "[b-0] 1%\r[b-0] 2%\r\n[b-0] \n[a-0] one two\n[b-0] last\n[a-0] again\n";
        assert_eq!(String::from_utf8([output.concat(), view.finish()].concat()).unwrap(), expected);
    }
}
