//! What the client writes: proto JSON for programs, lines and tables for people.

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
    sync::atomic::{AtomicBool, Ordering},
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

#[derive(Debug, Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum OutputFormat {
    #[default]
    Text,
    /// The proto JSON of each reply
    Json,
}

pub const FULL_TIME_FORMAT: &str = "%F %T %Z";

impl GlobalFlags {
    pub fn is_json(&self) -> bool {
        self.output == OutputFormat::Json
    }

    /// Prints the reply, as JSON or as `text` has it.
    pub fn print_reply<M: prost::Name>(&self, reply: &M, text: impl FnOnce(&M) -> String) -> Result<ExitCode> {
        if self.is_json() { pretty_json(reply) } else { stdout_line(text(reply)) }?;
        Ok(ExitCode::SUCCESS)
    }

    pub fn print_deleted(&self, reply: &impl prost::Name, what: &str, name: &str) -> Result<ExitCode> {
        self.print_reply(reply, |_| sanitize_for_terminal(&format!("Deleted {what} {name}.")))
    }
}

pub fn format_table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    format_dynamic_table(header.into(), rows.into_iter().map(Vec::from))
}

/// For columns that are known only at run time.
pub fn format_dynamic_table(header: Vec<&str>, rows: impl Iterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table
        .load_preset(NOTHING)
        .add_row(header)
        .add_rows(rows.map(|row| Vec::from_iter(row.iter().map(|cell| sanitize_for_terminal(cell)))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// A line for each that has a value.
pub fn format_fields<'a>(fields: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let given = fields.into_iter().filter(|(_, value)| !value.is_empty());
    Vec::from_iter(given.map(|(name, value)| format!("{:<11}{}", format!("{name}:"), sanitize_for_terminal(&value))))
        .join("\n")
}

pub fn display_or_blank(value: Option<impl Display>) -> String {
    value.map(|value| value.to_string()).unwrap_or_default()
}

pub fn stdout_line(text: impl Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

/// A line on stderr. Failing to write it is no reason to fail.
pub fn stderr_line(text: impl Display) {
    let _ = writeln!(io::stderr(), "{text}");
}

/// A single reply, indented.
pub fn pretty_json(reply: &impl prost::Name) -> io::Result<()> {
    stdout_line(format_args!("{:#}", proto::to_json(reply, &SerializeOptions::new())?))
}

/// One of several replies, on one line.
pub fn json_line(reply: &impl prost::Name) -> io::Result<()> {
    stdout_line(proto::to_json(reply, &SerializeOptions::new())?)
}

/// A message as a spec file would write it, but for the last line end.
pub fn format_yaml(message: &impl prost::Name) -> io::Result<String> {
    let options = SerializeOptions::new().use_proto_field_name(true).stringify_64_bit_integers(false);
    let yaml = serde_saphyr::to_string(&proto::to_json(message, &options)?).map_err(io::Error::other)?;
    Ok(yaml.strip_suffix('\n').unwrap_or(&yaml).to_owned())
}

/// Keeps text from a job or a cluster from steering the terminal.
pub fn sanitize_for_terminal(text: &str) -> String {
    text.replace(char::is_control, " ")
}

pub fn abbreviate_id(id: &str) -> &str {
    id.get(..8).unwrap_or(id)
}

pub fn state_style(state: TaskState) -> Style {
    match state {
        TaskState::Running | TaskState::Succeeded => Style::new().green(),
        TaskState::Failed | TaskState::Killed => Style::new().red(),
        _ => Style::new().yellow(),
    }
}

pub fn format_local_time(time: Option<prost_types::Timestamp>, format: &str) -> String {
    time::from_proto(time)
        .map(|time| time.to_zoned(jiff::tz::TimeZone::system()).strftime(format).to_string())
        .unwrap_or_default()
}

/// `on_stderr` decides whose terminal the colours depend on.
pub fn format_event(event: &Event, time_format: &str, on_stderr: bool) -> String {
    let (word, colour) = match event.r#type() {
        EventType::State => (event.state().as_str(), state_style(event.state())),
        EventType::Warning => ("warning", Style::new().yellow().bold()),
        EventType::Replica => ("replica", Style::new().dim()),
        EventType::Readiness => ("readiness", Style::new().dim()),
        EventType::Priority => ("priority", Style::new().dim()),
        EventType::Deleted => ("deleted", Style::new().dim()),
        EventType::Unspecified => ("event", Style::new().dim()),
    };
    let colour = if on_stderr { colour.for_stderr() } else { colour };
    format!(
        "{} {} {:<9} {}",
        format_local_time(event.time, time_format),
        abbreviate_id(&event.task_id),
        colour.apply_to(word),
        sanitize_for_terminal(&event.message)
    )
}

pub fn event_to_stderr(what: &Event) {
    stderr_line(format_event(what, "%H:%M:%S", true));
}

/// For a command that is about to wait for the task.
pub fn warn_if_paused(task: &Task) {
    if task.state() == TaskState::Paused {
        stderr_line(format_args!("{} is PAUSED; waiting until it is resumed and ends.", abbreviate_id(&task.id)));
    }
}

/// Tells of a lost connection and of its return once, however many streams notice.
pub fn report_connection_state(up: bool) {
    static IS_CONNECTED: AtomicBool = AtomicBool::new(true);
    if IS_CONNECTED.swap(up, Ordering::Relaxed) != up {
        let news = if up { "Connected again." } else { "Lost the server; tasks run on. Trying to reconnect…" };
        stderr_line(style(news).for_stderr().dim());
    }
}

/// The job's own exit code, or 1 if it did not succeed and has none.
pub fn task_exit_code(state: TaskState, code: Option<i32>) -> ExitCode {
    let own = code.and_then(|code| u8::try_from(code).ok()).filter(|code| *code != 0);
    if state == TaskState::Succeeded { ExitCode::SUCCESS } else { own.map_or(ExitCode::FAILURE, ExitCode::from) }
}
