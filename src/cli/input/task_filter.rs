//! Defines the flags by which `yard list` and `yard kill` select tasks.

use clap::builder::{NonEmptyStringValueParser, PossibleValuesParser, TypedValueParser};
use jiff::Timestamp;

use super::time_flag::{parse_time_flag, parse_until_flag};
use crate::{
    domain::base::time,
    proto::{TaskFilter, TaskKind, TaskState},
};

/// The conditions that a task must meet. An empty value is refused, so that an unset shell variable cannot widen the
/// selection.
#[derive(clap::Args)]
#[group(id = "filter", multiple = true)]
pub struct TaskFilterFlags {
    /// Include other users' tasks that you can see: tasks shared with you, and all tasks where you are a collaborator
    #[arg(short, long)]
    all: bool,
    /// Only this user's tasks, as far as you can see them
    #[arg(long, value_name = "USER", value_parser = NonEmptyStringValueParser::new())]
    owner: Option<String>,
    /// Only tasks in this virtual cluster
    #[arg(long, value_parser = NonEmptyStringValueParser::new())]
    vc: Option<String>,
    /// Only the jobs of this sweep, whoever owns it
    #[arg(long, value_name = "ID", value_parser = NonEmptyStringValueParser::new())]
    sweep: Option<String>,
    /// Only tasks whose name contains this text, in upper or lower case
    #[arg(long, value_name = "TEXT", value_parser = NonEmptyStringValueParser::new())]
    name: Option<String>,
    /// Only tasks of this kind
    #[arg(long, ignore_case = true, value_parser = kind_parser())]
    kind: Option<TaskKind>,
    /// Only tasks submitted since this time: a duration ago such as 2d, a date, or a time such as 2030-01-31T12:00
    #[arg(long, value_name = "WHEN", value_parser = parse_time_flag)]
    since: Option<Timestamp>,
    /// Only tasks submitted before this time, written like --since. A date alone includes that whole day
    #[arg(long, value_name = "WHEN", value_parser = parse_until_flag)]
    until: Option<Timestamp>,
    /// Only tasks in these states, such as queued,running
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = state_parser())]
    state: Vec<TaskState>,
    /// Only tasks with this label
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = parse_key_and_value)]
    label: Vec<(String, String)>,
    /// Only the jobs of sweeps that got this value from their matrix, parameter sets or search, such as LR=0.1
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_key_and_value)]
    param: Vec<(String, String)>,
}

/// Returns the parser for `--state`, which accepts the name of every `TaskState` except the unspecified value 0.
fn state_parser() -> impl TypedValueParser<Value = TaskState> {
    let words = (1..).map_while(|number| TaskState::try_from(number).ok()).map(TaskState::as_str);
    let parse_state =
        |word: String| TaskState::from_str_name(&format!("TASK_STATE_{}", word.to_uppercase())).unwrap_or_default();
    PossibleValuesParser::new(words).map(parse_state)
}

/// Returns the parser for `--kind`, which accepts the name of every `TaskKind` except the unspecified value 0.
fn kind_parser() -> impl TypedValueParser<Value = TaskKind> {
    let kinds = (1..).map_while(|number| TaskKind::try_from(number).ok());
    let parse_kind =
        |word: String| TaskKind::from_str_name(&format!("TASK_KIND_{}", word.to_uppercase())).unwrap_or_default();
    PossibleValuesParser::new(kinds.map(|kind| kind.as_str_name().trim_start_matches("TASK_KIND_"))).map(parse_kind)
}

/// Parses the value of a flag that is written `KEY=VALUE`.
pub fn parse_key_and_value(text: &str) -> Result<(String, String), &'static str> {
    text.split_once('=').map(|(key, value)| (key.to_owned(), value.to_owned())).ok_or("write KEY=VALUE")
}

impl TaskFilterFlags {
    pub fn to_filter(&self) -> TaskFilter {
        TaskFilter {
            states: self.state.iter().map(|state| i32::from(*state)).collect(),
            labels: self.label.iter().cloned().collect(),
            parameters: self.param.iter().cloned().collect(),
            all_owners: self.all,
            sweep_id: self.sweep.clone().unwrap_or_default(),
            name_contains: self.name.clone().unwrap_or_default(),
            owner: self.owner.clone().unwrap_or_default(),
            virtual_cluster: self.vc.clone().unwrap_or_default(),
            kind: self.kind.unwrap_or_default().into(),
            since: self.since.map(time::to_proto),
            until: self.until.map(time::to_proto),
            ..TaskFilter::default()
        }
    }
}
