//! Finds where a command's output really ends.
//!
//! If a command exits while its output is on the way, Kubernetes may drop that output and still report success. So
//! `exec_wrapper.sh` runs the command, ends both stdout and stderr with a trailer, and then stays alive. A trailer is a
//! marker, made of the byte 0xF5 and a random word, followed by the exit code in three digits. Once the trailer has
//! arrived, so has everything before it.

use std::mem::take;

use bytes::Bytes;
use memchr::memmem;

/// The first byte of a marker. This byte never occurs in UTF-8, so the scanner never mistakes ordinary text for the
/// start of a marker.
const MARKER_FIRST_BYTE: u8 = 0o365;
const EXIT_CODE_DIGITS: usize = 3;

/// Looks for the trailer in one output stream, stdout or stderr, of one command.
pub struct TrailerScanner {
    marker: Vec<u8>,
    /// The bytes that are held back because they may be the beginning of the trailer.
    withheld: Vec<u8>,
    /// The command's exit code, once the whole trailer has arrived.
    pub exit_code: Option<i32>,
}

impl TrailerScanner {
    /// Creates a scanner for the trailer with this random word, which `exec_wrapper.sh` was given too.
    pub fn new(word: &str) -> Self {
        Self { marker: [&[MARKER_FIRST_BYTE], word.as_bytes()].concat(), withheld: Vec::new(), exit_code: None }
    }

    /// Takes the next chunk of the stream, and returns the bytes that are certainly the command's own output.
    pub fn strip_trailer(&mut self, data: &[u8]) -> Bytes {
        let mut output = take(&mut self.withheld);
        if self.exit_code.is_none() {
            output.extend_from_slice(data);
        }

        let trailer_start =
            memmem::find(&output, &self.marker).unwrap_or_else(|| output.len() - self.partial_marker_length(&output));
        self.withheld = output.split_off(trailer_start);
        if let Some(digits) = self.withheld.get(self.marker.len()..self.marker.len() + EXIT_CODE_DIGITS) {
            self.exit_code = Some(String::from_utf8_lossy(digits).parse().unwrap_or(255));
            self.withheld.clear();
        }
        output.into()
    }

    /// The length of the longest beginning of the marker that `bytes` ends with.
    fn partial_marker_length(&self, bytes: &[u8]) -> usize {
        (1..self.marker.len()).rev().find(|length| bytes.ends_with(&self.marker[..*length])).unwrap_or(0)
    }

    /// Whether bytes are withheld that may still turn out not to be the marker.
    pub fn has_partial_marker(&self) -> bool {
        (1..self.marker.len()).contains(&self.withheld.len())
    }

    /// Releases a partial marker as ordinary output. Call it when nothing more has arrived for a while, because the
    /// command may be waiting for an answer to those bytes.
    pub fn flush_partial_marker(&mut self) -> Bytes {
        if self.has_partial_marker() { take(&mut self.withheld).into() } else { Bytes::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_output_and_the_code_are_the_same_wherever_they_are_cut() {
        let sent = b"a\xf5wo\xf5\xf5word007 and more";
        for size in 1..=sent.len() {
            let mut scanner = TrailerScanner::new("word");
            let passed = Vec::from_iter(sent.chunks(size).flat_map(|chunk| scanner.strip_trailer(chunk)));
            assert_eq!((&passed[..], scanner.exit_code), (&b"a\xf5wo\xf5"[..], Some(7)), "in chunks of {size}");
        }
        let mut scanner = TrailerScanner::new("word");
        assert_eq!(
            (&*scanner.strip_trailer(b"a\xf5w"), &*scanner.flush_partial_marker(), scanner.has_partial_marker()),
            (&b"a"[..], &b"\xf5w"[..], false)
        );
    }
}
