//! Collapses the progress bars in a stored log, so that only the last state of each bar remains, as on a terminal.
//!
//! A bar redraws its line after a carriage return, so `10%\r20%\r30%\n` becomes `30%\n`. Nested bars also move the
//! cursor up to the line of the outer bar.

use std::collections::VecDeque;

const CURSOR_UP: &[u8] = b"\x1b[A";
/// How many lines above the cursor are held back, because a nested bar may still redraw them. This applies only after
/// the output has moved the cursor up.
const HELD_BACK_LINES: usize = 8;
/// A line longer than this is not a progress bar, and is passed on in parts.
const MAX_LINE_BYTES: usize = 64 << 10;

/// Collapses the progress bars in the output of one replica (one pod or process of a task).
#[derive(Default)]
pub struct ProgressBarCollapser {
    /// The lines that may still change, without their line feeds.
    pending_lines: VecDeque<Vec<u8>>,
    /// The index in `pending_lines` of the cursor's line.
    cursor_row: usize,
    /// Whether the output has ever moved the cursor up.
    has_nested_bars: bool,
}

impl ProgressBarCollapser {
    /// Takes more output, and returns the lines that can no longer change.
    pub fn feed(&mut self, data: &[u8]) -> Vec<u8> {
        for &byte in data {
            self.push_byte(byte);
        }

        let held_count = if self.has_nested_bars { HELD_BACK_LINES } else { 0 };
        let final_count = self.cursor_row.saturating_sub(held_count);
        self.cursor_row -= final_count;
        let mut output =
            Vec::from_iter(self.pending_lines.drain(..final_count).flat_map(|line| line.into_iter().chain([b'\n'])));

        // So much pending output cannot be a progress bar, so it is passed on to keep the memory bounded.
        if self.pending_lines.iter().any(|line| line.len() > MAX_LINE_BYTES)
            || self.pending_lines.len() > 100 * HELD_BACK_LINES
        {
            output.extend(self.finish());
        }
        output
    }

    fn push_byte(&mut self, byte: u8) {
        if byte == b'\n' {
            self.cursor_row += 1;
        }
        if self.pending_lines.len() <= self.cursor_row {
            self.pending_lines.resize(self.cursor_row + 1, Vec::new());
        }

        let line = &mut self.pending_lines[self.cursor_row];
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
    pub fn finish(&mut self) -> Vec<u8> {
        self.cursor_row = 0;
        Vec::from(std::mem::take(&mut self.pending_lines)).join(&b'\n')
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn collapse_in_chunks(output: &[u8], chunk_size: usize) -> Vec<u8> {
        let mut collapser = ProgressBarCollapser::default();
        let collapsed = Vec::from_iter(output.chunks(chunk_size).flat_map(|chunk| collapser.feed(chunk)));
        [collapsed, collapser.finish()].concat()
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
