//! Turns the messages of a task's log into what a person reads.
//!
//! The output of each replica (one pod or process of a task) passes through up to three stages: reports are hidden,
//! progress bars are collapsed, and whole lines are filtered and given prefixes.

use std::collections::BTreeMap;

use regex_lite::Regex;

use super::{
    print::format_local_time,
    progress_bars::{ProgressBarCollapser, TimedOutput},
    report_lines::ReportHider,
};
use crate::proto::StreamLogsResponse;

/// A line longer than this is printed in parts.
const MAX_LINE_BYTES: usize = 64 << 10;
const TIMESTAMP_FORMAT: &str = "%FT%T%.3f%:z ";

/// What a view does to a log. By default it changes nothing.
#[derive(Clone, Default)]
pub struct LogViewOptions {
    pub hides_reports: bool,
    pub collapses_progress_bars: bool,
    /// Whether an attempt's output starts on a new line even if the attempt before did not end its last line.
    pub separates_attempts: bool,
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
    /// Whether the last line ended with a carriage return, which a line feed may still follow.
    is_after_carriage_return: bool,
    was_last_line_shown: bool,
    /// When the replica's latest output was written.
    time: Option<prost_types::Timestamp>,
}

/// The view of one task's log.
#[derive(Default)]
pub struct LogView {
    options: LogViewOptions,
    attempt: i32,
    replicas: BTreeMap<String, ReplicaOutput>,
    has_missing_output: bool,
    /// The last byte that the view has returned.
    last_shown_byte: Option<u8>,
}

impl LogView {
    pub fn new(options: LogViewOptions) -> Self {
        Self { options, ..Self::default() }
    }

    /// Returns whether the view has a pattern, and some of the output that it should have searched is missing.
    pub fn is_search_incomplete(&self) -> bool {
        self.has_missing_output && self.options.pattern.is_some()
    }

    /// Takes one message, and returns the bytes that can be shown now.
    pub fn feed(&mut self, message: StreamLogsResponse) -> Vec<u8> {
        let mut shown = if message.attempt > self.attempt { self.finish_attempt() } else { Vec::new() };
        self.attempt = self.attempt.max(message.attempt);
        self.has_missing_output |= message.gap;

        let new_replica = || ReplicaOutput { name: message.replica.clone(), ..ReplicaOutput::default() };
        let replica = self.replicas.entry(message.replica.clone()).or_insert_with(new_replica);
        replica.time = message.time;
        let data = if self.options.hides_reports { replica.hider.feed(&message.data) } else { message.data };
        let output = TimedOutput { data, time: message.time };
        let parts = if self.options.collapses_progress_bars { replica.collapser.feed(&output) } else { vec![output] };
        replica.append_parts(parts, &self.options, &mut shown);
        self.record_last_byte(shown)
    }

    /// Returns what is left of the current attempt's output, before the next attempt's output begins.
    fn finish_attempt(&mut self) -> Vec<u8> {
        let mut shown = self.finish();
        if self.options.separates_attempts && self.last_shown_byte.is_some_and(|byte| byte != b'\n') {
            shown.push(b'\n');
        }
        shown
    }

    /// Updates `last_shown_byte`, and returns `shown` as it is.
    fn record_last_byte(&mut self, shown: Vec<u8>) -> Vec<u8> {
        self.last_shown_byte = shown.last().copied().or(self.last_shown_byte);
        shown
    }

    /// Turns off the collapsing of progress bars, so that live output shows each redraw. Returns the output that the
    /// collapsing has held back.
    pub fn stop_collapsing(&mut self) -> Vec<u8> {
        self.options.collapses_progress_bars = false;
        let mut shown = Vec::new();
        for replica in self.replicas.values_mut() {
            let parts = replica.collapser.finish();
            replica.append_parts(parts, &self.options, &mut shown);
        }
        self.record_last_byte(shown)
    }

    /// Returns all that is still held back, because the attempt or the log has ended.
    pub fn finish(&mut self) -> Vec<u8> {
        let mut shown = Vec::new();
        for mut replica in std::mem::take(&mut self.replicas).into_values() {
            let mut parts = replica.collapser.finish();
            parts.push(TimedOutput { data: replica.hider.finish(), time: replica.time });
            replica.append_parts(parts, &self.options, &mut shown);
            if !replica.unfinished_line.is_empty() {
                let line_feed = TimedOutput { data: b"\n".into(), time: replica.time };
                replica.append_parts(vec![line_feed], &self.options, &mut shown);
            }
        }
        self.record_last_byte(shown)
    }
}

impl ReplicaOutput {
    /// Appends to `shown` each line that ends in `parts`, filtered and prefixed. Without a prefix or a pattern, the
    /// parts are appended as they are.
    fn append_parts(&mut self, parts: Vec<TimedOutput>, options: &LogViewOptions, shown: &mut Vec<u8>) {
        if !options.shows_replica && !options.shows_time && options.pattern.is_none() {
            parts.iter().for_each(|part| shown.extend_from_slice(&part.data));
            return;
        }
        // Formatting a time is slow, so parts with the same time share one prefix.
        for parts_with_same_time in parts.chunk_by(|earlier, later| earlier.time == later.time) {
            let mut prefix = String::new();
            if options.shows_time {
                prefix += &format_local_time(parts_with_same_time[0].time, TIMESTAMP_FORMAT);
            }
            if options.shows_replica {
                prefix += &format!("[{}] ", self.name);
            }
            for part in parts_with_same_time {
                self.append_lines(&part.data, &prefix, options, shown);
            }
        }
    }

    /// Appends to `shown` each line that ends in `data` and matches the pattern, with `prefix` before the line.
    fn append_lines(&mut self, data: &[u8], prefix: &str, options: &LogViewOptions, shown: &mut Vec<u8>) {
        let line = &mut self.unfinished_line;
        for part in data.split_inclusive(|byte| b"\r\n".contains(byte)) {
            line.extend(part);
            // The line feed of a CRLF belongs to the line before it, so it is shown or filtered out with that line.
            if *line == b"\n" && self.is_after_carriage_return {
                line.clear();
                shown.extend(self.was_last_line_shown.then_some(b'\n'));
            }
            self.is_after_carriage_return = false;
            if line.len() > MAX_LINE_BYTES && !line.ends_with(b"\n") {
                line.push(b'\n');
            }
            if line.ends_with(b"\n") || line.ends_with(b"\r") {
                let matches = |pattern: &Regex| pattern.is_match(&String::from_utf8_lossy(&line[..line.len() - 1]));
                self.is_after_carriage_return = line.ends_with(b"\r");
                self.was_last_line_shown = options.pattern.as_ref().is_none_or(matches);
                if self.was_last_line_shown {
                    shown.extend(prefix.bytes().chain(line.iter().copied()));
                }
                line.clear();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Shows a log whose messages are `chunks`. Each chunk is written one second after the previous chunk.
    fn show(options: LogViewOptions, chunks: &[&str]) -> String {
        let mut view = LogView::new(options);
        let mut shown = Vec::new();
        for (seconds, chunk) in (0..).zip(chunks) {
            let time = Some(prost_types::Timestamp { seconds, nanos: 0 });
            shown.extend(view.feed(StreamLogsResponse { data: chunk.as_bytes().into(), time, ..Default::default() }));
        }
        String::from_utf8([shown, view.finish()].concat()).unwrap()
    }

    #[test]
    fn a_line_that_is_held_back_for_nested_bars_keeps_its_own_time() {
        let options = LogViewOptions { collapses_progress_bars: true, shows_time: true, ..LogViewOptions::default() };
        let shown = show(options, &["epoch 1\n\rbatch 1\x1b[A", "\n\rbatch 2\n", "saved\n", "\n", "done\n"]);
        let expected = (0..).zip(["epoch 1", "batch 2", "saved", "", "done"]).map(|(seconds, text)| {
            let time = format_local_time(Some(prost_types::Timestamp { seconds, nanos: 0 }), TIMESTAMP_FORMAT);
            format!("{time}{text}\n")
        });
        assert_eq!(shown, String::from_iter(expected));
    }

    #[test]
    fn the_line_feed_of_a_crlf_is_filtered_out_with_its_line() {
        let options = LogViewOptions { pattern: Regex::new("^$|two").ok(), ..LogViewOptions::default() };
        assert_eq!(show(options, &["one\r\ntwo\r", "\nthree\r", "\n\r\n"]), "two\r\n\r\n");
    }

    #[test]
    fn each_attempt_starts_on_a_new_line_unless_the_view_is_raw() {
        let show_attempts = |options| {
            let mut view = LogView::new(options);
            let output = [(1, "one"), (2, ""), (3, "three\n"), (4, "four")].map(|(attempt, data)| {
                view.feed(StreamLogsResponse { attempt, data: data.into(), ..Default::default() })
            });
            String::from_utf8([output.concat(), view.finish()].concat()).unwrap()
        };
        for collapses_progress_bars in [false, true] {
            let options = LogViewOptions { separates_attempts: true, collapses_progress_bars, ..Default::default() };
            assert_eq!(show_attempts(options), "one\nthree\nfour");
        }
        assert_eq!(show_attempts(LogViewOptions::default()), "onethree\nfour");
    }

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
