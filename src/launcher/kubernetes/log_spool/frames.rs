//! Decodes what `reader.sh` prints, and tracks the position in the spool. The spool is a pod's own copy of its output,
//! which is kept in files called segments.
//!
//! The reader prints a series of frames, each of which starts with a header line:
//!
//! | Header | Meaning |
//! |---|---|
//! | `data OFFSET LENGTH TIME` | `LENGTH` bytes of output follow. Their segment was last written at Unix time `TIME`. |
//! | `end OFFSET` | The output ends at `OFFSET`. |
//! | `released` | The server has asked the reader to end the sidecar container, and the reader is doing so. |
//!
//! An offset beyond the current position means that output is missing, and the log gets a gap message that says so. For
//! example, if `data 100 8 5` and its 8 bytes are followed by `data 200 2 6`, the message goes between the two frames.

use bytes::{Buf, Bytes};
use jiff::Timestamp;

use crate::launcher::{ReplicaOutput, kubernetes::pod::spool_sidecar::FIRST_OFFSET};

const MAX_HEADER_BYTES: usize = 128;
/// The line that is put into the log where the reader's offsets jump ahead.
const NOT_SPOOLED_GAP_MESSAGE: &str =
    "output is missing here: the node's disk was full, or unread output exceeded limits.log_size_per_task";

/// How far a pod's spool has been read.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct SpoolPosition {
    /// The offset of the next byte to read.
    pub offset: u64,
    /// Whether the output ends at `offset`.
    pub is_end: bool,
}

impl SpoolPosition {
    pub const START: Self = Self { offset: FIRST_OFFSET, is_end: false };

    /// Reads a position that `encode` wrote. Any other bytes, such as none at all, mean the start of the spool.
    pub fn decode(bytes: &[u8]) -> Self {
        match bytes.split_first_chunk() {
            Some((offset, &[is_end])) => Self { offset: u64::from_le_bytes(*offset), is_end: is_end == 1 },
            _ => Self::START,
        }
    }

    /// Returns the form in which the position is stored with the replica's log.
    pub fn encode(self) -> Vec<u8> {
        [&self.offset.to_le_bytes()[..], &[self.is_end.into()]].concat()
    }
}

/// Decodes the output of one run of `reader.sh`.
pub struct FrameDecoder {
    /// The position after everything that has been decoded so far.
    pub position: SpoolPosition,
    /// Whether the reader has printed `released`, which confirms that it is ending the sidecar container.
    pub is_released: bool,
    /// The part of a header line that has come so far.
    partial_header: Vec<u8>,
    /// How many bytes of the current `data` frame are still to come.
    unread_bytes: u64,
    /// The latest time at which the current frame's bytes can have been written, in Unix milliseconds.
    latest_write_millis: i64,
}

/// The error for input that should have been a header line, but is not a valid header.
#[derive(Debug, PartialEq)]
pub struct BadFrameHeader;

impl FrameDecoder {
    pub fn new(position: SpoolPosition) -> Self {
        Self { position, is_released: false, partial_header: Vec::new(), unread_bytes: 0, latest_write_millis: 0 }
    }

    /// Consumes one header, or bytes of one `data` frame, from the front of `input`. Returns what the consumed bytes
    /// add to the log, if anything: text, a gap message or a new position.
    pub fn decode(&mut self, input: &mut Bytes, now: Timestamp) -> Result<Option<ReplicaOutput>, BadFrameHeader> {
        let mut output = ReplicaOutput::default();
        if self.unread_bytes > 0 {
            let data = input.split_to(input.len().min(self.unread_bytes as usize));
            self.unread_bytes -= data.len() as u64;
            self.position.offset += data.len() as u64;
            output.text.push(self.latest_write_millis.min(now.as_millisecond()), &data);
        } else {
            let Some(header) = self.take_header(input)? else { return Ok(None) };
            let previous_position = self.position;
            self.apply_header(&header).ok_or(BadFrameHeader)?;
            if self.position == previous_position {
                return Ok(None);
            }
            let has_skipped_output = self.position.offset > previous_position.offset;
            output.gap_message = has_skipped_output.then_some(NOT_SPOOLED_GAP_MESSAGE);
        }
        Ok(Some(ReplicaOutput { position: self.position.encode(), is_last: self.position.is_end, ..output }))
    }

    /// Consumes `input` up to the end of a header line. Returns the header once the whole line has arrived.
    fn take_header(&mut self, input: &mut Bytes) -> Result<Option<String>, BadFrameHeader> {
        let line_end = memchr::memchr(b'\n', input);
        self.partial_header.extend(input.split_to(line_end.unwrap_or(input.len())));
        if self.partial_header.len() > MAX_HEADER_BYTES {
            return Err(BadFrameHeader);
        }
        if line_end.is_none() {
            return Ok(None);
        }

        input.advance(1);
        String::from_utf8(std::mem::take(&mut self.partial_header)).map(Some).map_err(|_| BadFrameHeader)
    }

    /// Updates the decoder from a header. Returns `None` if the header is malformed or its offset goes backwards.
    fn apply_header(&mut self, header: &str) -> Option<()> {
        let parse_offset = |offset: &str| offset.parse().ok().filter(|offset| *offset >= self.position.offset);
        match Vec::from_iter(header.split(' '))[..] {
            ["data", offset, length, seconds] => {
                self.position.offset = parse_offset(offset)?;
                self.unread_bytes = length.parse::<u32>().ok()?.into();
                // The segment's modification time is in whole seconds, so the write may have been up to a second later.
                self.latest_write_millis = seconds.parse::<i64>().ok()?.saturating_add(1).saturating_mul(1000);
            }
            ["end", offset] => self.position = SpoolPosition { offset: parse_offset(offset)?, is_end: true },
            ["released"] => self.is_released = true,
            _ => return None,
        }
        Some(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Decodes `printed` from offset 100. Returns the log, with `<gap>` for each gap, and the final position.
    fn decode_in_pieces(printed: &[u8], piece_size: usize) -> Result<(String, SpoolPosition), BadFrameHeader> {
        let mut decoder = FrameDecoder::new(SpoolPosition { offset: 100, is_end: false });
        let mut log = String::new();
        for mut piece in printed.chunks(piece_size).map(Bytes::copy_from_slice) {
            while !piece.is_empty() {
                let Some(output) = decoder.decode(&mut piece, Timestamp::UNIX_EPOCH)? else { continue };
                assert_eq!(SpoolPosition::decode(&output.position), decoder.position);
                assert_eq!(output.is_last, decoder.position.is_end);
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
