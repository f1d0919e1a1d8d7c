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

use crate::launcher::Output;

/// More than lines are ever out of order by.
const DISORDER: SignedDuration = SignedDuration::from_secs(2);
/// The least time between two rotations that a kubelet can be set to, in nanoseconds.
const FILE_LIFE: i64 = 3_000_000_000;
const MAX_STAMP: usize = 40;
pub const ROTATED: &str = "output may be missing here: the node rotated the log before it was collected";

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Position {
    /// Unix nanoseconds; 0 before the first line.
    anchor: i64,
    lines: i64,
    /// Into the line that follows those.
    bytes: i64,
    /// When we last got any, in Unix nanoseconds.
    received: i64,
}

impl From<&[u8]> for Position {
    fn from(mut bytes: &[u8]) -> Self {
        let [anchor, lines, bytes, received] = [(); 4].map(|()| bytes.try_get_i64_le().unwrap_or(0));
        Self { anchor, lines, bytes, received }
    }
}

impl Position {
    pub fn encode(self) -> Vec<u8> {
        [self.anchor, self.lines, self.bytes, self.received].map(i64::to_le_bytes).concat()
    }

    /// Where to ask the kubelet to begin.
    pub fn since(self) -> Option<Timestamp> {
        Timestamp::from_nanosecond(self.anchor.into()).ok().filter(|_| self.anchor > 0)?.checked_sub(DISORDER).ok()
    }
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Mode {
    /// The anchor is still to come.
    Seeking,
    /// So much is still to be passed over.
    Replaying {
        lines: i64,
        bytes: i64,
    },
    /// The rest of a line whose beginning was rotated away, and of which we may have had any part.
    Dropping,
    Live,
}

/// Reads one response.
pub struct Decoder {
    pub position: Position,
    mode: Mode,
    stamp: Vec<u8>,
    /// The time of the line under way, in Unix milliseconds, once its stamp has been read.
    line: Option<i64>,
    failed: bool,
    /// When the response began, in Unix nanoseconds. No rotation before that can have made it skip.
    opened: i64,
    /// The anchor came so late that whole files may have come and gone since it was written.
    pub is_behind: bool,
    /// The time of the last line before a leap. `feed` stops there, for its caller to take this.
    pub leap: Option<Timestamp>,
}

impl Decoder {
    pub fn new(position: Position, now: Timestamp) -> Self {
        let mode = if position.anchor == 0 { Mode::Live } else { Mode::Seeking };
        Self {
            position,
            mode,
            stamp: Vec::new(),
            line: None,
            failed: false,
            opened: now.as_nanosecond() as i64,
            is_behind: false,
            leap: None,
        }
    }

    /// Whether everything before the point that the response has reached is accounted for.
    pub fn has_caught_up(&self) -> bool {
        matches!(self.mode, Mode::Live | Mode::Dropping)
    }

    /// Whether the kubelet wrote an error into the response. It has no stamp, and is not the job's output.
    pub fn has_failed(&self) -> bool {
        self.failed || !self.stamp.is_empty()
    }

    /// Whether that error came from the container runtime, which the kubelet asks only at the end of the file.
    pub fn lost_its_container(&self) -> bool {
        self.failed && self.stamp == b"rpc"
    }

    /// Takes all of `bytes`, or those up to a leap.
    pub fn feed(&mut self, bytes: &mut &[u8], now: Timestamp) -> Output {
        let (mut output, now) = (Output::default(), now.as_nanosecond() as i64);
        while !bytes.is_empty() && self.leap.is_none() {
            *bytes = match self.line {
                _ if self.failed => &[],
                None => self.read_stamp(bytes, now, &mut output),
                Some(time) => self.read_text(bytes, time, &mut output),
            };
        }
        if !output.text.data().is_empty() {
            self.position.received = now;
        }
        Output { position: self.position.encode(), ..output }
    }

    fn read_stamp<'a>(&mut self, bytes: &'a [u8], now: i64, output: &mut Output) -> &'a [u8] {
        let end = bytes.iter().take(MAX_STAMP).position(|byte| matches!(byte, b' ' | b'\n'));
        if end.is_none() && self.stamp.len() + bytes.len() < MAX_STAMP {
            self.stamp.extend(bytes);
            return &[];
        }
        let (stamp, rest) = bytes.split_at(end.unwrap_or(0));
        self.stamp.extend(stamp);
        let time = str::from_utf8(&self.stamp).ok().and_then(|stamp| stamp.parse::<Timestamp>().ok());
        let Some((time, text)) = time.zip(rest.strip_prefix(b" ")) else {
            // A response can begin inside a long line. Later, only an error has no stamp.
            self.failed = self.mode != Mode::Seeking;
            if !self.failed {
                self.stamp.clear();
            }
            self.line = Some(0);
            return rest;
        };
        self.stamp.clear();
        self.line = Some(time.as_millisecond());
        let time = time.as_nanosecond() as i64;
        if time > self.position.anchor {
            if self.is_behind && time - self.position.anchor >= FILE_LIFE {
                self.leap = Timestamp::from_nanosecond(self.position.anchor.into()).ok();
            }
            self.is_behind = now - time.max(self.opened) >= FILE_LIFE;
            let torn = self.position.bytes > 0 && time <= self.position.received;
            let in_place = self.mode == Mode::Live;
            output.gap = output.gap.or((!in_place).then_some(ROTATED));
            self.mode = if torn && !in_place { Mode::Dropping } else { Mode::Live };
            self.position = Position { anchor: time, lines: 0, bytes: 0, ..self.position };
        } else if time == self.position.anchor && self.mode == Mode::Seeking {
            self.replay(self.position.lines, self.position.bytes);
        }
        text
    }

    fn replay(&mut self, lines: i64, bytes: i64) {
        self.mode = if (lines, bytes) == (0, 0) { Mode::Live } else { Mode::Replaying { lines, bytes } };
    }

    fn read_text<'a>(&mut self, bytes: &'a [u8], time: i64, output: &mut Output) -> &'a [u8] {
        let mut length = bytes.iter().position(|byte| *byte == b'\n').map_or(bytes.len(), |end| end + 1);
        if let Mode::Replaying { lines: 0, bytes } = self.mode {
            length = length.min(bytes as usize);
        }
        let (text, rest) = bytes.split_at(length);
        let whole = text.ends_with(b"\n");
        if whole {
            self.line = None;
        }
        match self.mode {
            Mode::Seeking => {}
            Mode::Replaying { lines: 0, bytes } => self.replay(0, bytes - length as i64),
            Mode::Replaying { lines, bytes } => self.replay(lines - i64::from(whole), bytes),
            Mode::Dropping | Mode::Live => {
                if self.mode == Mode::Live {
                    output.text.push(time, text);
                }
                self.position.bytes += length as i64;
                if whole {
                    (self.mode, self.position.lines, self.position.bytes) = (Mode::Live, self.position.lines + 1, 0);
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

    fn line(second: i64, text: &[u8]) -> Vec<u8> {
        [format!("{:.9} ", Timestamp::from_second(second).unwrap()).as_bytes(), text].concat()
    }

    /// Feeds responses one after another, as reconnects would.
    fn collect(responses: &[&[u8]], piece: usize) -> Vec<u8> {
        let (mut collected, mut position) = (Vec::new(), Vec::new());
        for response in responses {
            let mut decoder = Decoder::new(position.as_slice().into(), NOW);
            for mut piece in response.chunks(piece) {
                let output = decoder.feed(&mut piece, NOW);
                collected.extend(output.gap.map_or(&b""[..], |_| b"<gap>"));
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
            let log: Vec<u8> = lines.iter().flat_map(|(second, text)| line(*second, text)).collect();
            let mut responses: Vec<_> = breaks.iter().map(|at| &log[..at.index(log.len())]).collect();
            responses.extend([&log[..], &log[..]]);
            prop_assert_eq!(collect(&responses, piece), lines.into_iter().flat_map(|(_, text)| text).collect::<Vec<_>>());
        }
    }

    #[test]
    fn a_rotation_between_responses_is_marked() {
        let before = [line(1, b"a\n"), line(1, b"b\n")].concat();
        assert_eq!(collect(&[&before, &line(5, b"z\n")], 7), b"a\nb\n<gap>z\n");
    }

    #[test]
    fn a_leap_in_time_counts_only_after_a_line_that_began_late_and_costs_no_output() {
        let at = |second| Timestamp::from_second(second).unwrap();
        for (began, leap) in [(2, None), (30, Some(at(1)))] {
            let mut decoder = Decoder::new(Position::default(), at(1));
            decoder.feed(&mut line(1, b"10%\r").as_slice(), at(began));
            let bytes = [b"100%\n".to_vec(), line(25, b"saved\n")].concat();
            let mut rest = bytes.as_slice();
            let before = decoder.feed(&mut rest, at(31));
            assert_eq!(decoder.leap.take(), leap);
            assert_eq!([before.text.data(), decoder.feed(&mut rest, at(31)).text.data()].concat(), b"100%\nsaved\n");
        }
    }

    #[test]
    fn a_line_that_a_rotation_tore_is_not_repeated() {
        let after = [line(5, b"20%\r30%\n"), line(6, b"done\n")].concat();
        assert_eq!(collect(&[&line(1, b"10%\r20%\r"), &after], 7), b"10%\r20%\r<gap>done\n");
    }

    #[test]
    fn a_response_may_begin_inside_an_older_line() {
        let resumed = [b"end of a long line\n".to_vec(), line(3, b"a\n"), line(4, b"b\n")].concat();
        assert_eq!(collect(&[&line(3, b"a\n"), &resumed], 7), b"a\nb\n");
    }

    #[test]
    fn the_kubelets_own_errors_are_not_output() {
        let mut decoder = Decoder::new(Position::default(), NOW);
        let output = decoder.feed(&mut [&line(1, b"a\n")[..], b"rpc error: code = NotFound"].concat().as_slice(), NOW);
        assert_eq!((output.text.data(), decoder.has_failed(), decoder.lost_its_container()), (&b"a\n"[..], true, true));
    }
}
