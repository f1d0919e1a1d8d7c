//! This module parses and formats durations as people write them, and converts timestamps to and from protobuf.

use std::time::Duration;

use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};

use crate::domain::quoted;

const MAX_DURATION_DAYS: u64 = 3650;

/// Parses a duration such as `30s`, `90m`, `1h30m`, `1.5h` or `2d`. Only zero may go without a unit.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let problem = |fault: &str| format!("{} {fault}; write it like 30s, 90m, 1h30m or 2d", quoted(text));
    let text = text.trim();
    match text.parse::<f64>() {
        Ok(0.0) => return Ok(Duration::ZERO),
        Ok(_) => return Err(problem("has no unit")),
        // Tools disagree on whether 1:30 is hours or minutes.
        Err(_) if text.matches(':').count() == 1 => return Err(problem("is ambiguous")),
        Err(_) => {}
    }

    let signed = text.parse::<Span>().and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    match Duration::try_from(signed.map_err(|_| problem("is not a duration"))?) {
        Ok(duration) if duration.as_secs() <= MAX_DURATION_DAYS * 86_400 => Ok(duration),
        Ok(_) => Err(problem(&format!("is more than the limit of {MAX_DURATION_DAYS}d"))),
        Err(_) => Err(problem("is negative")),
    }
}

/// Formats a duration in the form `1h30m`.
pub fn format_duration(duration: Duration) -> String {
    format!("{:#}", SignedDuration::try_from(duration).unwrap_or(SignedDuration::MAX)).replace(' ', "")
}

/// Formats a duration as `format_duration` does, rounded to whole seconds.
pub fn format_whole_seconds(duration: Duration) -> String {
    format_duration(Duration::from_secs(duration.as_secs_f64().round() as u64))
}

/// Converts a protobuf duration. An absent or negative duration counts as zero.
pub fn duration_from_proto(duration: Option<prost_types::Duration>) -> Duration {
    duration.and_then(|duration| duration.try_into().ok()).unwrap_or_default()
}

pub fn to_proto(time: Timestamp) -> prost_types::Timestamp {
    std::time::SystemTime::from(time).into()
}

/// Converts a protobuf timestamp. Returns `None` if it is absent or out of range.
pub fn from_proto(time: Option<prost_types::Timestamp>) -> Option<Timestamp> {
    time.and_then(|time| Timestamp::new(time.seconds, time.nanos).ok())
}

pub fn saturating_add(time: Timestamp, duration: Duration) -> Timestamp {
    time.checked_add(duration).unwrap_or(Timestamp::MAX)
}

/// Returns how long it is from `now` until `time`, or zero if `time` has passed.
pub fn duration_until(time: Timestamp, now: Timestamp) -> Duration {
    time.duration_since(now).try_into().unwrap_or_default()
}

/// Returns how long to wait after `failures` failed tries. The wait starts at `initial` and doubles up to `max`.
pub fn backoff(initial: Duration, max: Duration, failures: u32) -> Duration {
    let factor = 2u32.saturating_pow(failures.saturating_sub(1));
    initial.saturating_mul(factor).min(max.max(initial))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_people_write_them() {
        for (text, seconds) in
            [("90m", 5400), ("1h30m", 5400), ("1.5h", 5400), ("2d", 172_800), ("12 hours", 43_200), ("0", 0)]
        {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(seconds)), "{text}");
        }
        assert_eq!(format_duration(Duration::from_secs(5400)), "1h30m");
    }

    #[test]
    fn unclear_durations_are_refused() {
        for (text, fault) in [
            ("3600", "has no unit"),
            ("1:30", "ambiguous"),
            ("-5m", "negative"),
            ("1mo", "not a duration"),
            ("", "not a duration"),
            ("99999d", "limit"),
        ] {
            assert!(parse_duration(text).unwrap_err().contains(fault), "{text}: {:?}", parse_duration(text));
        }
    }

    #[test]
    fn backoff_doubles_up_to_its_bound() {
        let wait = |failures| backoff(Duration::from_secs(1), Duration::from_secs(5), failures).as_secs();
        assert_eq!([1, 2, 3, 4, u32::MAX].map(wait), [1, 2, 4, 5, 5]);
    }
}
