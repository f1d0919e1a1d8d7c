//! Finding where a command's output ends. If a command exits while output is on its way, Kubernetes may drop that and
//! still report success. So a shell around the command ends each output with a mark and the exit code, and stays.

use std::mem::take;

use bytes::Bytes;
use memchr::memmem;

/// No UTF-8 text has it, so text is never held back.
const FIRST_BYTE: u8 = 0o365;
const CODE_DIGITS: usize = 3;

/// One output of one command.
pub struct Trailer {
    mark: Vec<u8>,
    /// What may be the beginning of the mark.
    held: Vec<u8>,
    /// Once the output has ended.
    pub code: Option<i32>,
}

impl Trailer {
    pub fn new(word: &str) -> Self {
        Self { mark: [&[FIRST_BYTE], word.as_bytes()].concat(), held: Vec::new(), code: None }
    }

    /// Returns what is certainly the command's.
    pub fn pass(&mut self, data: &[u8]) -> Bytes {
        let mut all = take(&mut self.held);
        all.extend_from_slice(if self.code.is_none() { data } else { &[] });
        let begun = || (1..self.mark.len()).rev().find(|length| all.ends_with(&self.mark[..*length])).unwrap_or(0);
        self.held = all.split_off(memmem::find(&all, &self.mark).unwrap_or_else(|| all.len() - begun()));
        if let Some(digits) = self.held.get(self.mark.len()..self.mark.len() + CODE_DIGITS) {
            self.code = Some(String::from_utf8_lossy(digits).parse().unwrap_or(255));
            self.held.clear();
        }
        all.into()
    }

    pub fn is_holding(&self) -> bool {
        (1..self.mark.len()).contains(&self.held.len())
    }

    /// For when no more has come: the command may be waiting for an answer to it.
    pub fn release(&mut self) -> Bytes {
        if self.is_holding() { take(&mut self.held).into() } else { Bytes::new() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_output_and_the_code_are_the_same_wherever_they_are_cut() {
        let sent = b"a\xf5wo\xf5\xf5word007 and more";
        for size in 1..=sent.len() {
            let mut trailer = Trailer::new("word");
            let passed = Vec::from_iter(sent.chunks(size).flat_map(|chunk| trailer.pass(chunk)));
            assert_eq!((&passed[..], trailer.code), (&b"a\xf5wo\xf5"[..], Some(7)), "in chunks of {size}");
        }
        let mut trailer = Trailer::new("word");
        assert_eq!(
            (&*trailer.pass(b"a\xf5w"), &*trailer.release(), trailer.is_holding()),
            (&b"a"[..], &b"\xf5w"[..], false)
        );
    }
}
