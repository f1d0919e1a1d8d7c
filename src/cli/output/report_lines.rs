//! Hides the parts of a replica's output that are meant for programs: the `YARD_REPORT` lines that carry metrics, and
//! the `YARD_RESULT` lines that carry a function's result to the Python client.

use memchr::memchr;

use crate::domain::artifacts::report::{MAX_GAP_AFTER_MARKER, REPORT_MARKER};

const MARKERS: [&[u8]; 2] = [REPORT_MARKER, b"YARD_RESULT"];

/// Removes each report, from its marker to the end of its JSON object, from one replica's output. A line that holds
/// nothing else is removed too.
///
/// Output that has no line end yet, such as a progress bar, is passed on at once. Only what may be the start of a
/// marker is held back.
#[derive(Default)]
pub struct ReportHider {
    held_back: Vec<u8>,
    position: Position,
    /// Whether the current line has text before the report. Such a line keeps its line feed.
    has_text_on_line: bool,
}

/// Where in the output the next byte lies.
#[derive(Default, Clone, Copy)]
enum Position {
    #[default]
    InText,
    /// In a report, but outside its strings.
    InReport {
        open_braces: usize,
    },
    InString {
        open_braces: usize,
        quote: u8,
        is_escaped: bool,
    },
    /// In the white space after a report that began its line.
    AfterReport,
}

impl Position {
    /// Returns the position after one more byte of a report. The byte is not a line feed.
    fn after_report_byte(self, byte: u8) -> Self {
        match (self, byte) {
            (Self::InReport { open_braces }, b'{') => Self::InReport { open_braces: open_braces + 1 },
            (Self::InReport { open_braces: 1 }, b'}') => Self::AfterReport,
            (Self::InReport { open_braces }, b'}') => Self::InReport { open_braces: open_braces - 1 },
            (Self::InReport { open_braces }, b'"' | b'\'') => {
                Self::InString { open_braces, quote: byte, is_escaped: false }
            }
            (Self::InString { open_braces, quote, is_escaped: false }, _) if byte == quote => {
                Self::InReport { open_braces }
            }
            (Self::InString { open_braces, quote, is_escaped }, _) => {
                Self::InString { open_braces, quote, is_escaped: !is_escaped && byte == b'\\' }
            }
            (unchanged, _) => unchanged,
        }
    }
}

/// Returns whether `text` starts with a report, or `None` if that depends on what follows `text`.
fn starts_with_report(text: &[u8]) -> Option<bool> {
    if MARKERS.iter().any(|marker| marker.starts_with(text)) {
        return None;
    }
    let Some(after_marker) = MARKERS.iter().find_map(|marker| text.strip_prefix(*marker)) else { return Some(false) };
    let gap = after_marker.iter().take_while(|byte| b" \t:".contains(byte)).count();
    if gap > MAX_GAP_AFTER_MARKER { Some(false) } else { after_marker.get(gap).map(|byte| *byte == b'{') }
}

impl ReportHider {
    /// Takes more output, and returns the part of it that is known to belong to no report.
    pub fn feed(&mut self, data: &[u8]) -> Vec<u8> {
        let text = [&self.finish(), data].concat();
        let mut rest = text.as_slice();
        let mut shown = Vec::with_capacity(rest.len());
        while !rest.is_empty() {
            if !matches!(self.position, Position::InText) {
                if self.hides_byte(rest[0]) {
                    rest = &rest[1..];
                }
                continue;
            }
            match starts_with_report(rest) {
                Some(true) => self.position = Position::InReport { open_braces: 0 },
                Some(false) => {
                    let next_candidate = memchr(b'Y', &rest[1..]).map_or(rest.len(), |offset| offset + 1);
                    let (plain, after_plain) = rest.split_at(next_candidate);
                    shown.extend_from_slice(plain);
                    self.has_text_on_line = !plain.ends_with(b"\n");
                    rest = after_plain;
                }
                None => {
                    self.held_back = rest.to_vec();
                    break;
                }
            }
        }
        shown
    }

    /// Takes the next byte in or after a report, and returns whether to hide it. A line feed ends even a report whose
    /// object is not closed.
    fn hides_byte(&mut self, byte: u8) -> bool {
        let is_after_report = matches!(self.position, Position::AfterReport);
        let is_text = is_after_report && (self.has_text_on_line || !byte.is_ascii_whitespace());
        if is_text || byte == b'\n' {
            self.position = Position::InText;
            return !is_text && !self.has_text_on_line;
        }
        self.position = self.position.after_report_byte(byte);
        true
    }

    /// Returns what is still held back at the end of the output.
    pub fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held_back)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_reports_are_hidden_wherever_the_output_is_cut() {
        for (output, expected) in [
            ("YARD_REPORT {1}\r\nYes\n9%\rYARD_REPORT: {2}\nYARD_RESULT {3}\n", "Yes\n9%\r\n"),
            ("YARD_REPORT_TOKEN=x\nYARD", "YARD_REPORT_TOKEN=x\nYARD"),
            ("YARD_REPORT {\"a\": {\"}\\\"\": '{'}} Traceback\n", "Traceback\n"),
            ("9%YARD_REPORT {1}\r10%YARD_REPORT {2}YARD_REPORT {3} done\n", "9%\r10% done\n"),
            ("YARD_REPORT {\"never closed\nnext\n", "next\n"),
        ] {
            for cut in 0..output.len() {
                let mut hider = ReportHider::default();
                let (first, second) = output.as_bytes().split_at(cut);
                let shown = [hider.feed(first), hider.feed(second), hider.finish()].concat();
                assert_eq!(String::from_utf8(shown).unwrap(), expected);
            }
        }
    }
}
