//! A moment as people type it in a flag.

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};

use crate::domain::{base::time, quoted};

/// A time with no offset is in this machine's zone.
pub fn parse_time_flag(text: &str) -> std::result::Result<Timestamp, String> {
    let local = || text.parse::<DateTime>()?.to_zoned(TimeZone::system()).map(|time| time.timestamp());
    let ago = || match text.trim_start_matches('-').contains('-') {
        true => Err(format!(
            "{} is not a date or a time; write it like 2030-01-31, 2030-01-31T12:00 or 2030-01-31T12:00Z",
            quoted(text)
        )),
        false => Ok(Timestamp::now() - time::parse_duration(text)?),
    };
    text.parse::<Timestamp>().or_else(|_| local()).or_else(|_| ago())
}
