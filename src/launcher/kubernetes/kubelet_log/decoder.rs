//! Turns a pod's timestamped log back into the bytes that were written, and finds our place in it again.
//!
//! The kubelet can only resume at a whole second. Many lines may share a time, and stdout and stderr are stamped
//! apart, so times do not even ascend. Our place is therefore an anchor, the first line with the highest time so
//! far, and the lines and bytes that we have had since it began.
//!
//! At the end of a rotated file the kubelet goes on with the newest one. If it is far behind, it skips those between
//! without a word. That shows only as a leap in time after a line that came late.

use bytes::Buf;
use jiff::{SignedDuration, Timestamp};

use crate::launcher::ReplicaOutput;

/// More than lines are ever out of order by.
const MAX_TIMESTAMP_DISORDER: SignedDuration = SignedDuration::from_secs(2);
/// The least time between two rotations that a kubelet can be set to, in nanoseconds.
const MIN_ROTATION_INTERVAL_NANOS: i64 = 3_000_000_000;
const MAX_TIMESTAMP_BYTES: usize = 40;
pub const ROTATED_GAP_MESSAGE: &str = "output may be missing here: the node rotated the log before it was collected";

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct KubeletLogPosition {
    /// Unix nanoseconds; 0 before the first line.
    anchor_nanos: i64,
    lines_since_anchor: i64,
    /// Into the line that follows those.
    bytes_into_line: i64,
    /// When we last got any, in Unix nanoseconds.
    last_received_nanos: i64,
}

impl From<&[u8]> for KubeletLogPosition {
    fn from(mut bytes: &[u8]) -> Self {
        let [anchor, lines, bytes, received] = [(); 4].map(|()| bytes.try_get_i64_le().unwrap_or(0));
        Self { anchor_nanos: anchor, lines_since_anchor: lines, bytes_into_line: bytes, last_received_nanos: received }
    }
}

impl KubeletLogPosition {
    pub fn encode(self) -> Vec<u8> {
        [self.anchor_nanos, self.lines_since_anchor, self.bytes_into_line, self.last_received_nanos]
            .map(i64::to_le_bytes)
            .concat()
    }

    /// Where to ask the kubelet to begin.
    pub fn since_time(self) -> Option<Timestamp> {
        Timestamp::from_nanosecond(self.anchor_nanos.into())
            .ok()
            .filter(|_| self.anchor_nanos > 0)?
            .checked_sub(MAX_TIMESTAMP_DISORDER)
            .ok()
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum DecoderMode {
    /// The anchor is still to come.
    SeekingAnchor,
    /// So much is still to be passed over.
    SkippingRepeated {
        lines: i64,
        bytes: i64,
    },
    /// The rest of a line whose beginning was rotated away, and of which we may have had any part.
    DroppingPartialLine,
    Live,
}

/// Reads one response.
pub struct KubeletLogDecoder {
    pub position: KubeletLogPosition,
    mode: DecoderMode,
    partial_timestamp: Vec<u8>,
    /// The time of the line under way, in Unix milliseconds, once its stamp has been read.
    line_time_millis: Option<i64>,
    has_kubelet_error: bool,
    /// When the response began, in Unix nanoseconds. No rotation before that can have made it skip.
    opened_at_nanos: i64,
    /// The anchor came so late that whole files may have come and gone since it was written.
    pub is_behind: bool,
    /// The time of the last line before a leap. `feed` stops there, for its caller to take this.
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

    /// Whether everything before the point that the response has reached is accounted for.
    pub fn has_caught_up(&self) -> bool {
        matches!(self.mode, DecoderMode::Live | DecoderMode::DroppingPartialLine)
    }

    /// Whether the kubelet wrote an error into the response. It has no stamp, and is not the job's output.
    pub fn has_failed(&self) -> bool {
        self.has_kubelet_error || !self.partial_timestamp.is_empty()
    }

    /// Whether that error came from the container runtime, which the kubelet asks only at the end of the file.
    pub fn has_runtime_error(&self) -> bool {
        self.has_kubelet_error && self.partial_timestamp == b"rpc"
    }

    /// Takes all of `bytes`, or those up to a leap.
    pub fn decode(&mut self, bytes: &mut &[u8], now: Timestamp) -> ReplicaOutput {
        let (mut output, now) = (ReplicaOutput::default(), now.as_nanosecond() as i64);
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

    fn read_timestamp<'a>(&mut self, bytes: &'a [u8], now: i64, output: &mut ReplicaOutput) -> &'a [u8] {
        let end = bytes.iter().take(MAX_TIMESTAMP_BYTES).position(|byte| matches!(byte, b' ' | b'\n'));
        if end.is_none() && self.partial_timestamp.len() + bytes.len() < MAX_TIMESTAMP_BYTES {
            self.partial_timestamp.extend(bytes);
            return &[];
        }
        let (stamp, rest) = bytes.split_at(end.unwrap_or(0));
        self.partial_timestamp.extend(stamp);
        let time = str::from_utf8(&self.partial_timestamp).ok().and_then(|stamp| stamp.parse::<Timestamp>().ok());
        let Some((time, text)) = time.zip(rest.strip_prefix(b" ")) else {
            // A response can begin inside a long line. Later, only an error has no stamp.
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
            if self.is_behind && time - self.position.anchor_nanos >= MIN_ROTATION_INTERVAL_NANOS {
                self.time_before_jump = Timestamp::from_nanosecond(self.position.anchor_nanos.into()).ok();
            }
            self.is_behind = now - time.max(self.opened_at_nanos) >= MIN_ROTATION_INTERVAL_NANOS;
            let torn = self.position.bytes_into_line > 0 && time <= self.position.last_received_nanos;
            let in_place = self.mode == DecoderMode::Live;
            output.gap_message = output.gap_message.or((!in_place).then_some(ROTATED_GAP_MESSAGE));
            self.mode = if torn && !in_place { DecoderMode::DroppingPartialLine } else { DecoderMode::Live };
            self.position =
                KubeletLogPosition { anchor_nanos: time, lines_since_anchor: 0, bytes_into_line: 0, ..self.position };
        } else if time == self.position.anchor_nanos && self.mode == DecoderMode::SeekingAnchor {
            self.skip_repeated(self.position.lines_since_anchor, self.position.bytes_into_line);
        }
        text
    }

    fn skip_repeated(&mut self, lines: i64, bytes: i64) {
        self.mode =
            if (lines, bytes) == (0, 0) { DecoderMode::Live } else { DecoderMode::SkippingRepeated { lines, bytes } };
    }

    fn read_text<'a>(&mut self, bytes: &'a [u8], time: i64, output: &mut ReplicaOutput) -> &'a [u8] {
        let mut length = bytes.iter().position(|byte| *byte == b'\n').map_or(bytes.len(), |end| end + 1);
        if let DecoderMode::SkippingRepeated { lines: 0, bytes } = self.mode {
            length = length.min(bytes as usize);
        }
        let (text, rest) = bytes.split_at(length);
        let whole = text.ends_with(b"\n");
        if whole {
            self.line_time_millis = None;
        }
        match self.mode {
            DecoderMode::SeekingAnchor => {}
            DecoderMode::SkippingRepeated { lines: 0, bytes } => self.skip_repeated(0, bytes - length as i64),
            DecoderMode::SkippingRepeated { lines, bytes } => self.skip_repeated(lines - i64::from(whole), bytes),
            DecoderMode::DroppingPartialLine | DecoderMode::Live => {
                if self.mode == DecoderMode::Live {
                    output.text.push(time, text);
                }
                self.position.bytes_into_line += length as i64;
                if whole {
                    (self.mode, self.position.lines_since_anchor, self.position.bytes_into_line) =
                        (DecoderMode::Live, self.position.lines_since_anchor + 1, 0);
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

    /// Feeds responses one after another, as reconnects would.
    fn decode_responses(responses: &[&[u8]], piece: usize) -> Vec<u8> {
        let (mut collected, mut position) = (Vec::new(), Vec::new());
        for response in responses {
            let mut decoder = KubeletLogDecoder::new(position.as_slice().into(), NOW);
            for mut piece in response.chunks(piece) {
                let output = decoder.decode(&mut piece, NOW);
                collected.extend(output.gap_message.map_or(&b""[..], |_| b"<gap>"));
                collected.extend(output.text.data());
                position = output.position;
            }
        }
        collected
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn responses_that_break_anywhere_add_up_to_the_output_exactly_once(
            lines in prop::collection::vec((1..4i64, prop::collection::vec(prop::sample::select(b"a \r\0\xff".to_vec()), 0..60)), 1..12),
            breaks in prop::collection::vec(any::<prop::sample::Index>(), 0..4),
            piece in 1..90usize,
        ) {
            let lines: Vec<_> = lines.into_iter().map(|(second, text)| (second, [text, vec![b'\n']].concat())).collect();
            let log: Vec<u8> = lines.iter().flat_map(|(second, text)| timestamped_line(*second, text)).collect();
            let mut responses: Vec<_> = breaks.iter().map(|at| &log[..at.index(log.len())]).collect();
            responses.extend([&log[..], &log[..]]);
            prop_assert_eq!(decode_responses(&responses, piece), lines.into_iter().flat_map(|(_, text)| text).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_rotation_between_responses_is_marked() {
        let before = [timestamped_line(1, b"a\n"), timestamped_line(1, b"b\n")].concat();
        assert_eq!(decode_responses(&[&before, &timestamped_line(5, b"z\n")], 7), b"a\nb\n<gap>z\n");
    }

    #[test]
    fn a_leap_in_time_counts_only_after_a_line_that_began_late_and_costs_no_output() {
        let at = |second| Timestamp::from_second(second).unwrap();
        for (began, leap) in [(2, None), (30, Some(at(1)))] {
            let mut decoder = KubeletLogDecoder::new(KubeletLogPosition::default(), at(1));
            decoder.decode(&mut timestamped_line(1, b"10%\r").as_slice(), at(began));
            let bytes = [b"100%\n".to_vec(), timestamped_line(25, b"saved\n")].concat();
            let mut rest = bytes.as_slice();
            let before = decoder.decode(&mut rest, at(31));
            assert_eq!(decoder.time_before_jump.take(), leap);
            assert_eq!([before.text.data(), decoder.decode(&mut rest, at(31)).text.data()].concat(), b"100%\nsaved\n");
        }
    }

    #[test]
    fn a_line_that_a_rotation_tore_is_not_repeated() {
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
