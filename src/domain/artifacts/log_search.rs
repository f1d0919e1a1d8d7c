//! Finds the lines of a log that contain a text.
//!
//! A log arrives in chunks that may be cut anywhere, and the chunks of several replicas alternate. So the search keeps
//! the end of each replica's unfinished line, which is enough to find a text that a cut has split.

use std::collections::HashMap;

use memchr::memmem::Finder;

use crate::proto::LogMatch;

/// How many bytes on each side of the text a match shows.
const CONTEXT_BYTES: usize = 200;

/// The line that a replica has begun and not ended.
struct OpenLine {
    /// The offset in the log at which the line begins.
    start_offset: i64,
    /// The last bytes of the line.
    tail: Vec<u8>,
    has_matched: bool,
}

/// A search of one log for one text, in which the letters A to Z match in either case.
pub struct LogSearch {
    lowercase_text: Finder<'static>,
    /// The open line of each attempt's replica.
    open_lines: HashMap<(i32, String), OpenLine>,
}

impl LogSearch {
    pub fn new(text: &str) -> Self {
        Self { lowercase_text: Finder::new(&text.to_ascii_lowercase()).into_owned(), open_lines: HashMap::new() }
    }

    /// Searches the next chunk of a replica's output, which begins at `offset` in the log. A line matches only once.
    pub fn feed(&mut self, attempt: i32, replica: &str, mut offset: i64, data: &[u8]) -> Vec<LogMatch> {
        let key = (attempt, replica.to_owned());
        let text_length = self.lowercase_text.needle().len();
        let mut open_line = self.open_lines.remove(&key);
        let mut matches = Vec::new();
        for part in data.split_inclusive(|byte| *byte == b'\n') {
            let new_line = || OpenLine { start_offset: offset, tail: Vec::new(), has_matched: false };
            let mut line = open_line.take().unwrap_or_else(new_line);
            line.tail.extend_from_slice(part);
            offset += part.len() as i64;

            if !line.has_matched
                && let Some(position) = self.lowercase_text.find(&line.tail.to_ascii_lowercase())
            {
                line.has_matched = true;
                let end = line.tail.len().min(position + text_length + CONTEXT_BYTES);
                let excerpt = line.tail[position.saturating_sub(CONTEXT_BYTES)..end].trim_ascii_end();
                matches.push(LogMatch {
                    cursor: line.start_offset.to_string(),
                    attempt,
                    replica: replica.to_owned(),
                    excerpt: String::from_utf8_lossy(excerpt).into_owned(),
                });
            }
            if !part.ends_with(b"\n") {
                line.tail = line.tail[line.tail.len().saturating_sub(text_length + CONTEXT_BYTES)..].to_vec();
                open_line = Some(line);
            }
        }
        self.open_lines.extend(open_line.map(|line| (key, line)));
        matches
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_line_matches_once_wherever_the_output_is_cut() {
        let output = b"fine\nan Error, and an error\nerr\nor\nlast ERROR";
        for size in 1..=output.len() {
            let mut search = LogSearch::new("erroR");
            let mut cursors = Vec::new();
            for (offset, chunk) in (0..).step_by(size).zip(output.chunks(size)) {
                cursors.extend(search.feed(1, "worker-0", offset, chunk).into_iter().map(|found| found.cursor));
                assert_eq!(search.feed(1, "worker-1", 0, b"or\n"), []);
            }
            assert_eq!(cursors, ["5", "35"]);
        }
    }
}
