//! Collapses the progress bars in a stored log, so that only the last state of each bar remains, as on a terminal.
//!
//! A bar redraws its line after a carriage return, so `10%\r20%\r30%\n` becomes `30%\n`. Nested bars also move the
//! cursor up to the line of the outer bar.

use std::collections::VecDeque;

use prost_types::Timestamp;

const CURSOR_UP: &[u8] = b"\x1b[A";
/// How many lines above the cursor are held back, because a nested bar may still redraw them. This applies only after
/// the output has moved the cursor up.
const HELD_BACK_LINES: usize = 8;
/// A line longer than this is not a progress bar, and is passed on in parts.
const MAX_LINE_BYTES: usize = 64 << 10;

/// A part of a replica's output, with the time at which that part was written.
#[derive(Clone, Default)]
pub struct TimedOutput {
    pub data: Vec<u8>,
    pub time: Option<Timestamp>,
}

/// Collapses the progress bars in the output of one replica (one pod or process of a task).
#[derive(Default)]
pub struct ProgressBarCollapser {
    /// The lines that may still change, without their line feeds.
    pending_lines: VecDeque<TimedOutput>,
    /// The index in `pending_lines` of the cursor's line.
    cursor_row: usize,
    /// Whether the output has ever moved the cursor up.
    has_nested_bars: bool,
}

impl ProgressBarCollapser {
    /// Takes more output, and returns the lines that can no longer change.
    pub fn feed(&mut self, output: &TimedOutput) -> Vec<TimedOutput> {
        for &byte in &output.data {
            self.push_byte(byte, output.time);
        }

        let held_count = if self.has_nested_bars { HELD_BACK_LINES } else { 0 };
        let final_count = self.cursor_row.saturating_sub(held_count);
        self.cursor_row -= final_count;
        let mut final_lines = Vec::from_iter(self.pending_lines.drain(..final_count));
        final_lines.iter_mut().for_each(|line| line.data.push(b'\n'));

        // So much pending output cannot be a progress bar, so it is passed on to keep the memory bounded.
        if self.pending_lines.iter().any(|line| line.data.len() > MAX_LINE_BYTES)
            || self.pending_lines.len() > 100 * HELD_BACK_LINES
        {
            final_lines.extend(self.finish());
        }
        final_lines
    }

    fn push_byte(&mut self, byte: u8, time: Option<Timestamp>) {
        if self.pending_lines.is_empty() {
            self.pending_lines.push_back(TimedOutput::default());
        }
        // A line feed that only passes over a bar's line does not change when that line was written.
        let current_line = &mut self.pending_lines[self.cursor_row];
        if byte != b'\n' || current_line.data.is_empty() {
            current_line.time = time;
        }

        if byte == b'\n' {
            self.cursor_row += 1;
        }
        if self.pending_lines.len() == self.cursor_row {
            self.pending_lines.push_back(TimedOutput { data: Vec::new(), time });
        }

        let line = &mut self.pending_lines[self.cursor_row].data;
        match byte {
            b'\n' => {}
            b'\r' => line.push(byte),
            _ => {
                // A carriage return overwrites only text. Binary output is kept unchanged.
                if line.ends_with(b"\r") && !line.contains(&0) && str::from_utf8(line).is_ok() {
                    line.clear();
                }
                line.push(byte);
            }
        }

        if self.cursor_row > 0 && line.ends_with(CURSOR_UP) {
            line.truncate(line.len() - CURSOR_UP.len());
            self.cursor_row -= 1;
            self.has_nested_bars = true;
        }
    }

    /// Returns all the output that is still held back.
    pub fn finish(&mut self) -> Vec<TimedOutput> {
        self.cursor_row = 0;
        let mut lines = Vec::from(std::mem::take(&mut self.pending_lines));
        lines.iter_mut().rev().skip(1).for_each(|line| line.data.push(b'\n'));
        lines
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn collapse_in_chunks(output: &[u8], chunk_size: usize) -> Vec<u8> {
        let mut collapser = ProgressBarCollapser::default();
        let feed = |chunk: &[u8]| collapser.feed(&TimedOutput { data: chunk.to_vec(), time: None });
        let collapsed = Vec::from_iter(output.chunks(chunk_size).flat_map(feed));
        collapsed.into_iter().chain(collapser.finish()).flat_map(|line| line.data).collect()
    }

    #[test]
    fn only_the_last_state_of_a_bar_is_kept_wherever_the_output_is_cut() {
        let cases: [(&[u8], &[u8]); 5] = [
            (b"start\n\r10%\r20%\r30%\nend", b"start\n30%\nend"),
            (b"10%\r20%\r", b"20%\r"),
            (b"one\r\ntwo\r\r\n\n", b"one\r\ntwo\r\r\n\n"),
            (b"\xff\0\rdata\n", b"\xff\0\rdata\n"),
            (b"", b""),
        ];
        for (output, expected) in cases {
            (1..=output.len()).for_each(|size| assert_eq!(collapse_in_chunks(output, size), expected));
        }
    }

    #[test]
    fn nested_bars_take_one_line_each() {
        let inner = String::from_iter((0..=100).map(|percent| format!("\n\rbatch {percent}%\x1b[A")));
        let output = format!("\repoch 0{inner}\repoch 1{inner}\repoch 2\n");
        assert_eq!(collapse_in_chunks(output.as_bytes(), 50), b"epoch 2\nbatch 100%");
    }
}
