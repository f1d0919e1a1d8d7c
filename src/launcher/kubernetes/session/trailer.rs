//! Finding where a command's output ends. If a command exits while output is on its way, Kubernetes may drop that and
//! still report success. So a shell around the command ends each output with a mark and the exit code, and stays.

use std::mem::take;

use bytes::Bytes;
use memchr::memmem;

/// No UTF-8 text has it, so text is never held back.
const MARKER_FIRST_BYTE: u8 = 0o365;
const EXIT_CODE_DIGITS: usize = 3;

/// One output of one command.
pub struct TrailerScanner {
    marker: Vec<u8>,
    /// What may be the beginning of the mark.
    withheld: Vec<u8>,
    /// Once the output has ended.
    pub exit_code: Option<i32>,
}

impl TrailerScanner {
    pub fn new(word: &str) -> Self {
        Self { marker: [&[MARKER_FIRST_BYTE], word.as_bytes()].concat(), withheld: Vec::new(), exit_code: None }
    }

    /// Returns what is certainly the command's.
    pub fn strip_trailer(&mut self, data: &[u8]) -> Bytes {
        let mut all = take(&mut self.withheld);
        all.extend_from_slice(if self.exit_code.is_none() { data } else { &[] });
        let begun = || (1..self.marker.len()).rev().find(|length| all.ends_with(&self.marker[..*length])).unwrap_or(0);
        self.withheld = all.split_off(memmem::find(&all, &self.marker).unwrap_or_else(|| all.len() - begun()));
        if let Some(digits) = self.withheld.get(self.marker.len()..self.marker.len() + EXIT_CODE_DIGITS) {
            self.exit_code = Some(String::from_utf8_lossy(digits).parse().unwrap_or(255));
            self.withheld.clear();
        }
        all.into()
    }

    pub fn has_partial_marker(&self) -> bool {
        (1..self.marker.len()).contains(&self.withheld.len())
    }

    /// For when no more has come: the command may be waiting for an answer to it.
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
            let mut trailer = TrailerScanner::new("word");
            let passed = Vec::from_iter(sent.chunks(size).flat_map(|chunk| trailer.strip_trailer(chunk)));
            assert_eq!((&passed[..], trailer.exit_code), (&b"a\xf5wo\xf5"[..], Some(7)), "in chunks of {size}");
        }
        let mut trailer = TrailerScanner::new("word");
        assert_eq!(
            (&*trailer.strip_trailer(b"a\xf5w"), &*trailer.flush_partial_marker(), trailer.has_partial_marker()),
            (&b"a"[..], &b"\xf5w"[..], false)
        );
    }
}
