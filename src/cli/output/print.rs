//! Prints replies and events, as proto JSON for programs or as lines and tables for people.

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use comfy_table::{Table, presets::NOTHING};
use console::{Style, style};
use prost_reflect::SerializeOptions;

use crate::{
    cli::{GlobalFlags, Result},
    domain::base::time,
    proto,
    proto::{Event, EventType, Task, TaskState},
};

/// The value of `--output`.
#[derive(Debug, Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum OutputFormat {
    #[default]
    Text,
    /// The server's replies as proto JSON
    Json,
}

/// The `strftime` format for a date, a time and a time zone.
pub const FULL_TIME_FORMAT: &str = "%F %T %Z";

impl GlobalFlags {
    pub fn is_json(&self) -> bool {
        self.output == OutputFormat::Json
    }

    /// Prints a reply as JSON if `-o json` was given, and otherwise as `format_text` formats it.
    pub fn print_reply<M: prost::Name>(&self, reply: &M, format_text: impl FnOnce(&M) -> String) -> Result<ExitCode> {
        if self.is_json() {
            pretty_json(reply)?;
        } else {
            stdout_line(format_text(reply))?;
        }
        Ok(ExitCode::SUCCESS)
    }

    /// Prints one of a command's several replies, as a line of JSON or as `format_text` formats it.
    pub fn print_reply_line<M: prost::Name>(&self, reply: M, format_text: impl FnOnce(M) -> String) -> Result<()> {
        if self.is_json() {
            json_line(&reply)?;
        } else {
            stdout_line(format_text(reply))?;
        }
        Ok(())
    }

    /// Prints the reply to a delete call, which as text is a line such as "Deleted group vision."
    pub fn print_deleted(&self, reply: &impl prost::Name, noun: &str, name: &str) -> Result<ExitCode> {
        self.print_reply(reply, |_| sanitize_for_terminal(&format!("Deleted {noun} {name}.")))
    }
}

/// Formats a table with aligned columns and no borders. Control characters in the cells are replaced.
pub fn format_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    format_dynamic_table(header.into(), rows.into_iter().map(Vec::from))
}

/// Formats a table like [`format_table`], for columns that are known only at run time.
pub fn format_dynamic_table(header: Vec<&str>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_preset(NOTHING)
        .add_row(header)
        .add_rows(rows.map(|row| Vec::from_iter(row.iter().map(|cell| sanitize_for_terminal(cell)))));
    for column in table.column_iter_mut() {
        column.set_padding((0, 2));
    }
    table.trim_fmt()
}

/// Formats a table like [`format_table`], without the columns that are empty in every row. The first `kept_columns`
/// columns always stay.
pub fn format_table_without_empty_columns(header: &[&str], rows: Vec<Vec<String>>, kept_columns: usize) -> String {
    let is_shown = |column: &usize| *column < kept_columns || rows.iter().any(|row| !row[*column].is_empty());
    let shown = Vec::from_iter((0..header.len()).filter(is_shown));
    let shown_cells = |row: &Vec<String>| shown.iter().map(|column| row[*column].clone()).collect();
    format_dynamic_table(shown.iter().map(|column| header[*column]).collect(), rows.iter().map(shown_cells))
}

/// Formats a `Name: value` line for each field whose value is not empty.
pub fn format_fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let lines = fields
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| format!("{:<10} {}", format!("{name}:"), sanitize_for_terminal(&value)));
    Vec::from_iter(lines).join("\n")
}

pub fn display_or_blank(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

/// Writes a line to stdout. Unlike `println!`, it returns an error instead of panicking when stdout is closed.
pub fn stdout_line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

/// Writes a line to stderr. A failed write is ignored, since it is no reason for the command to fail.
pub fn stderr_line(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// Prints a command's only reply as indented JSON.
pub fn pretty_json(reply: &impl prost::Name) -> io::Result<()> {
    stdout_line(format_args!("{:#}", proto::to_json(reply, &SerializeOptions::new())?))
}

/// Prints one of a command's several replies as JSON on a single line.
pub fn json_line(reply: &impl prost::Name) -> io::Result<()> {
    stdout_line(proto::to_json(reply, &SerializeOptions::new())?)
}

/// A JSON value that is serialized with the key `name` first in each object, where a reader looks for that key.
struct NameFirst<'a>(&'a serde_json::Value);

impl serde::Serialize for NameFirst<'_> {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        match self.0 {
            serde_json::Value::Object(fields) => {
                let mut fields = Vec::from_iter(fields.iter().map(|(key, value)| (key, NameFirst(value))));
                fields.sort_by_key(|(key, _)| *key != "name");
                serializer.collect_map(fields)
            }
            serde_json::Value::Array(items) => serializer.collect_seq(items.iter().map(NameFirst)),
            scalar => scalar.serialize(serializer),
        }
    }
}

/// Formats a message as YAML in the form of a spec file, without the last line feed.
pub fn format_yaml(message: &impl prost::Name) -> io::Result<String> {
    let options = SerializeOptions::new().use_proto_field_name(true).stringify_64_bit_integers(false);
    let yaml = serde_saphyr::to_string(&NameFirst(&proto::to_json(message, &options)?)).map_err(io::Error::other)?;
    Ok(yaml.strip_suffix('\n').unwrap_or(&yaml).to_owned())
}

/// Replaces control characters with spaces, so that text from a job or a cluster cannot control the terminal.
pub fn sanitize_for_terminal(text: &str) -> String {
    text.replace(char::is_control, " ")
}

/// Returns the first eight characters of an id, which is how the client shows ids.
pub fn abbreviate_id(id: &str) -> &str {
    id.get(..8).unwrap_or(id)
}

/// Returns the colour in which a task's state is printed.
pub fn state_style(state: TaskState) -> Style {
    match state {
        TaskState::Running | TaskState::Succeeded => Style::new().green(),
        TaskState::Failed | TaskState::Killed => Style::new().red(),
        _ => Style::new().yellow(),
    }
}

/// Formats a time in this machine's time zone. A missing time gives an empty string.
pub fn format_local_time(time: Option<prost_types::Timestamp>, format: &str) -> String {
    time::from_proto(time)
        .map(|time| time.to_zoned(jiff::tz::TimeZone::system()).strftime(format).to_string())
        .unwrap_or_default()
}

/// Formats a duration by its two largest units, such as `2h05m`.
pub fn format_elapsed(duration: Duration) -> String {
    match duration.as_secs() {
        seconds @ ..60 => format!("{seconds}s"),
        seconds @ ..3600 => format!("{}m{:02}s", seconds / 60, seconds % 60),
        seconds @ ..86_400 => format!("{}h{:02}m", seconds / 3600, seconds / 60 % 60),
        seconds => format!("{}d{:02}h", seconds / 86_400, seconds / 3600 % 24),
    }
}

/// Formats an event as one line. `on_stderr` says whether the line goes to stderr or to stdout, since colour is used
/// only if that stream is a terminal.
pub fn format_event(event: &Event, time_format: &str, on_stderr: bool) -> String {
    let (label, colour) = match event.r#type() {
        EventType::State => (event.state().as_str(), state_style(event.state())),
        EventType::Warning => ("warning", Style::new().yellow().bold()),
        EventType::Replica => ("replica", Style::new().dim()),
        EventType::Readiness => ("readiness", Style::new().dim()),
        EventType::Priority => ("priority", Style::new().dim()),
        EventType::Updated => ("updated", Style::new().dim()),
        EventType::Deleted => ("deleted", Style::new().dim()),
        EventType::Unspecified => ("event", Style::new().dim()),
    };
    let colour = if on_stderr { colour.for_stderr() } else { colour };
    format!(
        "{} {} {:<9} {}",
        format_local_time(event.time, time_format),
        abbreviate_id(&event.task_id),
        colour.apply_to(label),
        sanitize_for_terminal(&event.message)
    )
}

/// Prints an event on stderr, with its time of day.
pub fn event_to_stderr(event: &Event) {
    stderr_line(format_event(event, "%H:%M:%S", true));
}

/// Warns that a task is paused, for a command that is about to wait for the task to end.
pub fn warn_if_paused(task: &Task) {
    if task.state() == TaskState::Paused {
        stderr_line(format_args!("{} is PAUSED; waiting until it is resumed and ends.", abbreviate_id(&task.id)));
    }
}

/// Reports that the connection was lost or restored. Each change is printed once, however many streams notice it.
pub fn report_connection_state(is_connected: bool) {
    static IS_CONNECTED: AtomicBool = AtomicBool::new(true);
    if IS_CONNECTED.swap(is_connected, Ordering::Relaxed) != is_connected {
        let message = if is_connected {
            "Connected again."
        } else {
            "Lost the server; tasks keep running. Trying to reconnect…"
        };
        stderr_line(style(message).for_stderr().dim());
    }
}

/// Returns the command's exit code for a task that has ended: 0 if the task succeeded, otherwise the task's own `code`,
/// or 1 if that code is missing or is not from 1 to 255.
pub fn task_exit_code(state: TaskState, code: Option<i32>) -> ExitCode {
    let failure_code = code.and_then(|code| u8::try_from(code).ok()).filter(|code| *code != 0);
    if state == TaskState::Succeeded {
        ExitCode::SUCCESS
    } else {
        failure_code.map_or(ExitCode::FAILURE, ExitCode::from)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_space_follows_even_a_long_field_name() {
        let fields = [("Name", "train".to_owned()), ("Paused", String::new()), ("Max parallel", "2".to_owned())];
        assert_eq!(format_fields(fields), "Name:      train\nMax parallel: 2");
    }
}
