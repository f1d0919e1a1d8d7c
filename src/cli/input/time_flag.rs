//! Parses the value of a flag such as `--since` into a point in time.

use std::ops::Range;

use jiff::{
    Timestamp,
    civil::{Date, DateTime},
    tz::TimeZone,
};

use crate::domain::{base::time, quoted};

/// Works as `parse_time_flag` does, except that a date without a time means the end of that day.
pub fn parse_until_flag(text: &str) -> std::result::Result<Timestamp, String> {
    match Date::strptime("%F", text).and_then(Date::tomorrow) {
        Ok(next_day) => parse_time_flag(&next_day.to_string()),
        Err(_) => parse_time_flag(text),
    }
}

/// Parses a month such as `2030-01` into its start and its end in this machine's time zone.
pub fn parse_month_flag(text: &str) -> std::result::Result<Range<Timestamp>, String> {
    let start_of = |day: Date| day.to_zoned(TimeZone::system()).map(|time| time.timestamp());
    let month = Date::strptime("%F", format!("{}-01", text.trim()))
        .and_then(|first| Ok(start_of(first)?..start_of(first.last_of_month().tomorrow()?)?));
    month.map_err(|_| format!("{} is not a month; write it like 2030-01", quoted(text)))
}

/// Parses a date, a time, or a duration such as `2d`, which means that long ago. A time with no offset is in this
/// machine's time zone.
pub fn parse_time_flag(text: &str) -> std::result::Result<Timestamp, String> {
    let parse_local_time = || text.parse::<DateTime>()?.to_zoned(TimeZone::system()).map(|time| time.timestamp());
    if let Ok(timestamp) = text.parse::<Timestamp>().or_else(|_| parse_local_time()) {
        return Ok(timestamp);
    }

    let looks_like_a_date = text.trim_start_matches('-').contains('-');
    if looks_like_a_date {
        return Err(format!(
            "{} is not a date or a time; write it like 2030-01-31, 2030-01-31T12:00 or 2030-01-31T12:00Z",
            quoted(text)
        ));
    }
    Ok(Timestamp::now() - time::parse_duration(text)?)
}
