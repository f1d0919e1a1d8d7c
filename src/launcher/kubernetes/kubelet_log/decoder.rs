//! Turns a pod's timestamped log back into the bytes that the program wrote, and finds where an earlier read stopped.
//!
//! The kubelet can resume a log only at a whole second, so a resumed response repeats some lines. A timestamp cannot
//! identify a line either: many lines may share one, and stdout and stderr are stamped separately, so timestamps do not
//! even ascend. A position is therefore an anchor, which is the first line with the highest timestamp so far, and the
//! number of lines and bytes read since the anchor began. After lines with the times 5, 7, 6 and 7, for example, the
//! anchor is the first 7, and three lines have been read since it began. The decoder skips a resumed response up to the
//! anchor, and then skips those three lines.
//!
//! At the end of a rotated file, the kubelet goes on with the newest file. If the reader is far behind, the files in
//! between are skipped silently. The only sign of skipped files is that a line arrives long after it was written, and
//! the next line's timestamp is much later.

use bytes::Buf;
use jiff::{SignedDuration, Timestamp};

use crate::launcher::ReplicaOutput;

/// An upper bound on how far the timestamps of lines are out of order.
const MAX_TIMESTAMP_DISORDER: SignedDuration = SignedDuration::from_secs(2);
/// The shortest time between two log rotations that a kubelet's configuration allows.
const MIN_ROTATION_INTERVAL_NANOS: i64 = 3_000_000_000;
/// A line has no timestamp unless a space occurs within this many bytes of its start.
const MAX_TIMESTAMP_BYTES: usize = 40;
pub const ROTATED_GAP_MESSAGE: &str = "output may be missing here: the node rotated the log before it was collected";

/// How far a kubelet's log has been read.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct KubeletLogPosition {
    /// The anchor's timestamp in Unix nanoseconds, or 0 before the first line.
    anchor_nanos: i64,
    /// How many whole lines have been read from the anchor on, including the anchor itself.
    lines_since_anchor: i64,
    /// How many bytes have been read of the line after those whole lines.
    bytes_into_line: i64,
    /// When the server last received any output, in Unix nanoseconds.
    last_received_nanos: i64,
}

/// Decodes the result of `encode`. Empty input gives the start of the log.
impl From<&[u8]> for KubeletLogPosition {
    fn from(mut bytes: &[u8]) -> Self {
        let mut next_field = || bytes.try_get_i64_le().unwrap_or(0);
        Self {
            anchor_nanos: next_field(),
            lines_since_anchor: next_field(),
            bytes_into_line: next_field(),
            last_received_nanos: next_field(),
        }
    }
}

impl KubeletLogPosition {
    pub fn encode(self) -> Vec<u8> {
        [self.anchor_nanos, self.lines_since_anchor, self.bytes_into_line, self.last_received_nanos]
            .map(i64::to_le_bytes)
            .concat()
    }

    /// The time from which to request the log so that the response includes the anchor. `None` asks for the whole log.
    pub fn since_time(self) -> Option<Timestamp> {
        if self.anchor_nanos <= 0 {
            return None;
        }
        let anchor = Timestamp::from_nanosecond(self.anchor_nanos.into()).ok()?;
        anchor.checked_sub(MAX_TIMESTAMP_DISORDER).ok()
    }
}

/// What the decoder does with the text that it reads next.
#[derive(Debug, Clone, Copy, PartialEq)]
enum DecoderMode {
    /// Skips text, because the response has not reached the anchor yet.
    SeekingAnchor,
    /// Skips this many lines and then this many bytes, which an earlier response has delivered.
    SkippingRepeated { lines: i64, bytes: i64 },
    /// Skips the rest of a line whose beginning was rotated away, because an earlier response may have delivered any
    /// part of that line.
    DroppingPartialLine,
    /// Passes text on as new output.
    Live,
}

/// Decodes one response of the kubelet's log endpoint.
pub struct KubeletLogDecoder {
    pub position: KubeletLogPosition,
    mode: DecoderMode,
    /// The bytes read so far of the current line's timestamp. After a kubelet error, it holds the error's first word.
    partial_timestamp: Vec<u8>,
    /// The time of the current line in Unix milliseconds, once its timestamp has been read.
    line_time_millis: Option<i64>,
    has_kubelet_error: bool,
    /// When the response began, in Unix nanoseconds. A rotation before that time cannot make the response skip a file.
    opened_at_nanos: i64,
    /// Whether the anchor arrived so long after it was written that whole log files may have been rotated away
    /// meanwhile.
    pub is_behind: bool,
    /// The previous anchor's time, after a jump in the timestamps that may mean that a log file was skipped. `decode`
    /// stops at the jump until its caller has taken this value.
    pub time_before_jump: Option<Timestamp>,
}

impl KubeletLogDecoder {
    pub fn new(position: KubeletLogPosition, now: Timestamp) -> Self {
        let mode = if position.anchor_nanos == 0 { DecoderMode::Live } else { DecoderMode::SeekingAnchor };
        Self {
            position,
            mode,
            partial_timestamp: Vec::new(),
            line_time_millis: None,
            has_kubelet_error: false,
            opened_at_nanos: now.as_nanosecond() as i64,
            is_behind: false,
            time_before_jump: None,
        }
    }

    /// Whether the response has passed all the text that earlier responses delivered.
    pub fn has_caught_up(&self) -> bool {
        matches!(self.mode, DecoderMode::Live | DecoderMode::DroppingPartialLine)
    }

    /// Whether the kubelet wrote an error into the response. Such an error has no timestamp, and is not the job's
    /// output.
    pub fn has_failed(&self) -> bool {
        self.has_kubelet_error || !self.partial_timestamp.is_empty()
    }

    /// Whether the error in the response came from the container runtime. The kubelet asks the runtime only at the end
    /// of the file, so no output was lost.
    pub fn has_runtime_error(&self) -> bool {
        self.has_kubelet_error && self.partial_timestamp == b"rpc"
    }

    /// Consumes `bytes` up to their end or up to a jump in the timestamps, and returns the output that no earlier
    /// response has delivered.
    pub fn decode(&mut self, bytes: &mut &[u8], now: Timestamp) -> ReplicaOutput {
        let mut output = ReplicaOutput::default();
        let now = now.as_nanosecond() as i64;
        while !bytes.is_empty() && self.time_before_jump.is_none() {
            *bytes = match self.line_time_millis {
                _ if self.has_kubelet_error => &[],
                None => self.read_timestamp(bytes, now, &mut output),
                Some(time) => self.read_text(bytes, time, &mut output),
            };
        }

        if !output.text.data().is_empty() {
            self.position.last_received_nanos = now;
        }
        ReplicaOutput { position: self.position.encode(), ..output }
    }

    /// Reads the timestamp at the start of a line, or as much of it as `bytes` holds. Returns the bytes that remain.
    fn read_timestamp<'a>(&mut self, bytes: &'a [u8], now: i64, output: &mut ReplicaOutput) -> &'a [u8] {
        let end = bytes.iter().take(MAX_TIMESTAMP_BYTES).position(|byte| matches!(byte, b' ' | b'\n'));
        if end.is_none() && self.partial_timestamp.len() + bytes.len() < MAX_TIMESTAMP_BYTES {
            self.partial_timestamp.extend(bytes);
            return &[];
        }

        let (timestamp, rest) = bytes.split_at(end.unwrap_or(0));
        self.partial_timestamp.extend(timestamp);
        let time =
            str::from_utf8(&self.partial_timestamp).ok().and_then(|timestamp| timestamp.parse::<Timestamp>().ok());
        let Some((time, text)) = time.zip(rest.strip_prefix(b" ")) else {
            // A response can begin inside a long line, before the anchor. From the anchor on, only a kubelet error has
            // no timestamp.
            self.has_kubelet_error = self.mode != DecoderMode::SeekingAnchor;
            if !self.has_kubelet_error {
                self.partial_timestamp.clear();
            }
            self.line_time_millis = Some(0);
            return rest;
        };
        self.partial_timestamp.clear();
        self.line_time_millis = Some(time.as_millisecond());

        let time = time.as_nanosecond() as i64;
        if time > self.position.anchor_nanos {
            self.move_anchor(time, now, output);
        } else if time == self.position.anchor_nanos && self.mode == DecoderMode::SeekingAnchor {
            self.skip_repeated(self.position.lines_since_anchor, self.position.bytes_into_line);
        }
        text
    }

    /// Makes the line that begins here the anchor, and notes any sign that output before the line was lost.
    fn move_anchor(&mut self, time: i64, now: i64, output: &mut ReplicaOutput) {
        if self.is_behind && time - self.position.anchor_nanos >= MIN_ROTATION_INTERVAL_NANOS {
            self.time_before_jump = Timestamp::from_nanosecond(self.position.anchor_nanos.into()).ok();
        }
        self.is_behind = now - time.max(self.opened_at_nanos) >= MIN_ROTATION_INTERVAL_NANOS;

        // If a newer line comes before the old position was found, a rotation has taken that position away.
        let is_position_lost = self.mode != DecoderMode::Live;
        if is_position_lost {
            output.gap_message.get_or_insert(ROTATED_GAP_MESSAGE);
        }
        let may_be_partly_delivered = self.position.bytes_into_line > 0 && time <= self.position.last_received_nanos;
        self.mode = if is_position_lost && may_be_partly_delivered {
            DecoderMode::DroppingPartialLine
        } else {
            DecoderMode::Live
        };
        self.position =
            KubeletLogPosition { anchor_nanos: time, lines_since_anchor: 0, bytes_into_line: 0, ..self.position };
    }

    /// Sets how much repeated text is left to skip, and switches to `DecoderMode::Live` if none is left.
    fn skip_repeated(&mut self, lines: i64, bytes: i64) {
        self.mode =
            if (lines, bytes) == (0, 0) { DecoderMode::Live } else { DecoderMode::SkippingRepeated { lines, bytes } };
    }

    /// Reads text up to the end of the current line at most, and skips or outputs it. Returns the bytes that remain.
    fn read_text<'a>(&mut self, bytes: &'a [u8], time: i64, output: &mut ReplicaOutput) -> &'a [u8] {
        let mut length = bytes.iter().position(|byte| *byte == b'\n').map_or(bytes.len(), |end| end + 1);
        if let DecoderMode::SkippingRepeated { lines: 0, bytes } = self.mode {
            length = length.min(bytes as usize);
        }
        let (text, rest) = bytes.split_at(length);
        let ends_line = text.ends_with(b"\n");
        if ends_line {
            self.line_time_millis = None;
        }

        match self.mode {
            DecoderMode::SeekingAnchor => {}
            DecoderMode::SkippingRepeated { lines: 0, bytes } => self.skip_repeated(0, bytes - length as i64),
            DecoderMode::SkippingRepeated { lines, bytes } => self.skip_repeated(lines - i64::from(ends_line), bytes),
            DecoderMode::DroppingPartialLine | DecoderMode::Live => {
                if self.mode == DecoderMode::Live {
                    output.text.push(time, text);
                }
                self.position.bytes_into_line += length as i64;
                if ends_line {
                    self.mode = DecoderMode::Live;
                    self.position.lines_since_anchor += 1;
                    self.position.bytes_into_line = 0;
                }
            }
        }
        rest
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;

    const NOW: Timestamp = Timestamp::constant(100, 0);

    fn timestamped_line(second: i64, text: &[u8]) -> Vec<u8> {
        [format!("{:.9} ", Timestamp::from_second(second).unwrap()).as_bytes(), text].concat()
    }

    /// Decodes responses one after another, as after reconnects, and returns the output with `<gap>` at each gap.
    fn decode_responses(responses: &[&[u8]], chunk_size: usize) -> Vec<u8> {
        let mut collected = Vec::new();
        let mut position = Vec::new();
        for response in responses {
            let mut decoder = KubeletLogDecoder::new(position.as_slice().into(), NOW);
            for mut chunk in response.chunks(chunk_size) {
                let output = decoder.decode(&mut chunk, NOW);
                collected.extend(output.gap_message.map_or(&b""[..], |_| b"<gap>"));
                collected.extend(output.text.data());
                position = output.position;
            }
        }
        collected
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(7),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn responses_that_break_anywhere_add_up_to_the_output_exactly_once(
            lines in prop::collection::vec(
                (1..4i64, prop::collection::vec(prop::sample::select(b"a \r\0\xff".to_vec()), 0..60)),
                1..12,
            ),
            breaks in prop::collection::vec(any::<prop::sample::Index>(), 0..4),
            chunk_size in 1..90usize,
        ) {
            let lines: Vec<_> =
                lines.into_iter().map(|(second, text)| (second, [text, vec![b'\n']].concat())).collect();
            let log: Vec<u8> = lines.iter().flat_map(|(second, text)| timestamped_line(*second, text)).collect();
            let mut responses: Vec<_> = breaks.iter().map(|at| &log[..at.index(log.len())]).collect();
            responses.extend([&log[..], &log[..]]);

            let written: Vec<_> = lines.into_iter().flat_map(|(_, text)| text).collect();
            prop_assert_eq!(decode_responses(&responses, chunk_size), written);
        }
    }

    #[test]
    fn a_rotation_between_responses_is_marked() {
        let before = [timestamped_line(1, b"a\n"), timestamped_line(1, b"b\n")].concat();
        assert_eq!(decode_responses(&[&before, &timestamped_line(5, b"z\n")], 7), b"a\nb\n<gap>z\n");
    }

    #[test]
    fn a_jump_in_time_counts_only_after_a_line_that_arrived_late_and_loses_no_output() {
        let at = |second| Timestamp::from_second(second).unwrap();
        for (arrival_second, expected_jump) in [(2, None), (30, Some(at(1)))] {
            let mut decoder = KubeletLogDecoder::new(KubeletLogPosition::default(), at(1));
            decoder.decode(&mut timestamped_line(1, b"10%\r").as_slice(), at(arrival_second));
            let bytes = [b"100%\n".to_vec(), timestamped_line(25, b"saved\n")].concat();
            let mut rest = bytes.as_slice();
            let before = decoder.decode(&mut rest, at(31));
            assert_eq!(decoder.time_before_jump.take(), expected_jump);
            assert_eq!([before.text.data(), decoder.decode(&mut rest, at(31)).text.data()].concat(), b"100%\nsaved\n");
        }
    }

    #[test]
    fn a_line_that_a_rotation_split_is_not_repeated() {
        let after = [timestamped_line(5, b"20%\r30%\n"), timestamped_line(6, b"done\n")].concat();
        assert_eq!(decode_responses(&[&timestamped_line(1, b"10%\r20%\r"), &after], 7), b"10%\r20%\r<gap>done\n");
    }

    #[test]
    fn a_response_may_begin_inside_an_older_line() {
        let resumed =
            [b"end of a long line\n".to_vec(), timestamped_line(3, b"a\n"), timestamped_line(4, b"b\n")].concat();
        assert_eq!(decode_responses(&[&timestamped_line(3, b"a\n"), &resumed], 7), b"a\nb\n");
    }

    #[test]
    fn the_kubelets_own_errors_are_not_output() {
        let mut decoder = KubeletLogDecoder::new(KubeletLogPosition::default(), NOW);
        let output = decoder
            .decode(&mut [&timestamped_line(1, b"a\n")[..], b"rpc error: code = NotFound"].concat().as_slice(), NOW);
        assert_eq!((output.text.data(), decoder.has_failed(), decoder.has_runtime_error()), (&b"a\n"[..], true, true));
    }
}
