//! Hides the parts of a replica's output that are meant for programs: the `YARD_REPORT` lines that carry metrics, and
//! the `YARD_RESULT` lines that carry a function's result to the Python client.

use memchr::memchr;

const MARKERS: [&[u8]; 2] = [b"YARD_REPORT", b"YARD_RESULT"];
/// The most spaces, tabs and colons between a marker and the opening brace.
const MAX_GAP_AFTER_MARKER: usize = 4;

/// Removes each report, from its marker to the end of its line, from one replica's output.
///
/// Output that has no line end yet, such as a progress bar, is passed on at once. Only what may be the start of a
/// marker is held back.
#[derive(Default)]
pub struct ReportHider {
    held_back: Vec<u8>,
    is_in_report: bool,
    /// Whether the current line has text before the report. Such a line keeps its line feed.
    has_text_on_line: bool,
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
            if self.is_in_report {
                let Some(line_end) = memchr(b'\n', rest) else { break };
                self.is_in_report = false;
                rest = &rest[if self.has_text_on_line { line_end } else { line_end + 1 }..];
                continue;
            }
            match starts_with_report(rest) {
                Some(true) => self.is_in_report = true,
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

    /// Returns what is still held back at the end of the output.
    pub fn finish(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.held_back)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reports_are_hidden_wherever_the_output_is_cut() {
        let output = "YARD_REPORT {1}\nYes\n9%\rYARD_REPORT: {2}\nYARD_RESULT {3}\nYARD_REPORT_TOKEN=x\nYARD";
        for cut in 0..output.len() {
            let mut hider = ReportHider::default();
            let (first, second) = output.as_bytes().split_at(cut);
            let shown = [hider.feed(first), hider.feed(second), hider.finish()].concat();
            assert_eq!(String::from_utf8(shown).unwrap(), "Yes\n9%\r\nYARD_REPORT_TOKEN=x\nYARD");
        }
    }
}
