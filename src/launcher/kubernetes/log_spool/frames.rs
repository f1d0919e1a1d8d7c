//! Decodes what `reader.sh` prints, and keeps the position in the spool.

use bytes::{Buf, Bytes};
use jiff::Timestamp;

use super::FIRST_OFFSET;
use crate::launcher::ReplicaOutput;

const MAX_HEADER_BYTES: usize = 128;
const NOT_SPOOLED_GAP_MESSAGE: &str =
    "output is missing here: the node's disk was full, or unread output exceeded limits.log_size_per_task";

/// How far a pod's spool has been read.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SpoolPosition {
    pub offset: u64,
    /// Whether the output ends at `offset`.
    pub is_end: bool,
}

impl SpoolPosition {
    pub const START: Self = Self { offset: FIRST_OFFSET, is_end: false };

    /// Anything but the result of `encode` is the start.
    pub fn decode(bytes: &[u8]) -> Self {
        match bytes.split_first_chunk() {
            Some((offset, &[is_end])) => Self { offset: u64::from_le_bytes(*offset), is_end: is_end == 1 },
            _ => Self::START,
        }
    }

    pub fn encode(self) -> Vec<u8> {
        [&self.offset.to_le_bytes()[..], &[self.is_end.into()]].concat()
    }
}

/// Decodes the output of one run of `reader.sh`.
pub struct FrameDecoder {
    pub position: SpoolPosition,
    /// Whether the reader has confirmed that it ends the sidecar.
    pub is_released: bool,
    /// The part of a header line that has come so far.
    header: Vec<u8>,
    /// How many bytes of the current run are still to come.
    unread_bytes: u64,
    /// The latest time at which the current run can have been written, in Unix milliseconds.
    latest_write_millis: i64,
}

/// The reader printed something that is not a header where one was due.
#[derive(Debug, PartialEq)]
pub struct BadFrameHeader;

impl FrameDecoder {
    pub fn new(position: SpoolPosition) -> Self {
        Self { position, is_released: false, header: Vec::new(), unread_bytes: 0, latest_write_millis: 0 }
    }

    /// Consumes one header or one run of bytes from the front of `input`. Returns what that adds to the log, if anything.
    pub fn decode(&mut self, input: &mut Bytes, now: Timestamp) -> Result<Option<ReplicaOutput>, BadFrameHeader> {
        let mut output = ReplicaOutput::default();
        if self.unread_bytes > 0 {
            let data = input.split_to(input.len().min(self.unread_bytes as usize));
            self.unread_bytes -= data.len() as u64;
            self.position.offset += data.len() as u64;
            output.text.push(self.latest_write_millis.min(now.as_millisecond()), &data);
        } else {
            let Some(header) = self.take_header(input)? else { return Ok(None) };
            let before = self.position;
            self.apply_header(&header).ok_or(BadFrameHeader)?;
            if self.position == before {
                return Ok(None);
            }
            output.gap_message = (self.position.offset > before.offset).then_some(NOT_SPOOLED_GAP_MESSAGE);
        }
        Ok(Some(ReplicaOutput { position: self.position.encode(), ..output }))
    }

    fn take_header(&mut self, input: &mut Bytes) -> Result<Option<String>, BadFrameHeader> {
        let line_end = memchr::memchr(b'\n', input);
        self.header.extend(input.split_to(line_end.unwrap_or(input.len())));
        if self.header.len() > MAX_HEADER_BYTES {
            return Err(BadFrameHeader);
        } else if line_end.is_none() {
            return Ok(None);
        }
        input.advance(1);
        String::from_utf8(std::mem::take(&mut self.header)).map(Some).map_err(|_| BadFrameHeader)
    }

    fn apply_header(&mut self, header: &str) -> Option<()> {
        let not_earlier = |offset: &str| offset.parse().ok().filter(|offset| *offset >= self.position.offset);
        match Vec::from_iter(header.split(' '))[..] {
            ["data", offset, length, seconds] => {
                self.position.offset = not_earlier(offset)?;
                self.unread_bytes = length.parse::<u32>().ok()?.into();
                // A file's time is in whole seconds.
                self.latest_write_millis = seconds.parse::<i64>().ok()?.saturating_add(1).saturating_mul(1000);
            }
            ["end", offset] => self.position = SpoolPosition { offset: not_earlier(offset)?, is_end: true },
            ["released"] => self.is_released = true,
            _ => return None,
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn decode_in_pieces(printed: &[u8], piece_size: usize) -> Result<(String, SpoolPosition), BadFrameHeader> {
        let mut decoder = FrameDecoder::new(SpoolPosition { offset: 100, is_end: false });
        let mut log = String::new();
        for mut piece in printed.chunks(piece_size).map(Bytes::copy_from_slice) {
            while !piece.is_empty() {
                let Some(output) = decoder.decode(&mut piece, Timestamp::UNIX_EPOCH)? else { continue };
                assert_eq!(SpoolPosition::decode(&output.position), decoder.position);
                log.extend(output.gap_message.map(|_| "<gap>"));
                log.push_str(str::from_utf8(output.text.data()).unwrap());
            }
        }
        Ok((log, decoder.position))
    }

    #[test]
    fn the_log_is_the_same_wherever_the_readers_output_is_cut_and_skipped_offsets_are_gaps() {
        let printed = b"data 100 8 5\nend 108\ndata 108 1 5\n\rdata 200 2 6\nokend 203\n";
        for piece_size in 1..=printed.len() {
            let expected = ("end 108\n\r<gap>ok<gap>".to_owned(), SpoolPosition { offset: 203, is_end: true });
            assert_eq!(decode_in_pieces(printed, piece_size), Ok(expected));
        }
    }

    #[test]
    fn a_header_that_is_unknown_endless_or_goes_back_is_refused() {
        for printed in [&b"sh: not found\n"[..], &[b'x'; 200], b"data 99 1 5\n"] {
            assert_eq!(decode_in_pieces(printed, 64), Err(BadFrameHeader));
        }
    }
}
