//! Builds a request message from a file and the flags that override it.
//!
//! A draft remembers which line of the file set each field. When the client or the server refuses a field, the error
//! can then point at its source, as in `job.yaml:3: resources.memory: "16GB" is not a quantity`.

use std::{
    collections::{BTreeSet, HashMap},
    fs::File,
    io::Read,
    path::Path,
};

use prost_reflect::{DynamicMessage, Kind, MapKey, ReflectMessage, Value};
use serde::de::DeserializeSeed;
use tonic::{Response, Status};
use tonic_types::StatusExt;

use super::message_reader::{
    OptionalValueReader, ProtoValueReader, ReadDiagnostics, find_field, map_value_kind, parse_scalar,
};
use crate::{
    cli::{ApiClient, CliError, Result},
    domain::{Error, base::yaml, quoted, spec::ParsedSpec},
    proto::{TaskKind, TaskSpec, descriptor},
};

/// A message that is being prepared for the server, with a record of where its values came from.
#[derive(Default)]
pub struct MessageDraft<M = TaskSpec> {
    pub message: M,
    /// The name of the file that the message was read from, or empty if there was no file.
    file_name: String,
    /// For each field that came from the file and that no flag has overridden, its line number, by the field's path.
    line_by_field: HashMap<String, u64>,
    /// The fields that flags have set or cleared.
    changed_fields: BTreeSet<String>,
}

impl<M: prost::Name + Default + PartialEq> MessageDraft<M> {
    pub fn from_message(message: M) -> Self {
        Self { message, ..Self::default() }
    }

    /// Reads a YAML or JSON file, or standard input for `-`. If the file cannot be opened, `hint` is added to the
    /// error.
    pub fn from_file(path: &Path, hint: &str) -> Result<Self> {
        let name = path.display().to_string();
        if name == "-" {
            return Self::from_reader("stdin", std::io::stdin());
        }
        let file = File::open(path).map_err(|error| CliError::Message(format!("{name}: {error}{hint}")))?;
        Self::from_reader(&name, file)
    }

    /// Reads a file that will replace stored settings. An empty file is refused, since it is probably a failed export.
    pub fn from_non_empty_file(path: &Path) -> Result<Self> {
        let draft = Self::from_file(path, "")?;
        if draft.message == M::default() { Err(draft.field_error("", "the file sets nothing")) } else { Ok(draft) }
    }

    /// Reads YAML or JSON from `file`. Errors call the file `name`.
    pub fn from_reader(name: &str, file: impl Read) -> Result<Self> {
        let diagnostics = ReadDiagnostics::default();
        let document = yaml::read_document(file, |deserializer| {
            OptionalValueReader(ProtoValueReader::for_message(descriptor::<M>(), &diagnostics))
                .deserialize(deserializer)
        });

        let mut draft =
            Self { file_name: name.to_owned(), line_by_field: diagnostics.line_by_field.take(), ..Self::default() };
        match (document, diagnostics.first_problem.take()) {
            (Ok(Some(Value::Message(message))), _) => draft.message = from_dynamic_message(&message)?,
            (Ok(_), _) => {}
            (Err(error), _) if error.is_root_cause => return Err(CliError::Message(error.format_with_file_name(name))),
            (Err(_), Some((path, problem))) if path.is_empty() => {
                return Err(CliError::Message(format!("{name}:1: the file {problem}")));
            }
            (Err(_), Some((path, problem))) => return Err(draft.field_error(&path, &problem)),
            (Err(error), None) => return Err(CliError::Message(error.format_with_file_name(name))),
        }
        Ok(draft)
    }

    /// Sets the field at `path`, such as `resources.memory` or `env.LR`. A list or a message is written as YAML.
    pub fn set_field(&mut self, path: &str, text: &str) -> Result<()> {
        self.set_or_clear_field(path, Some(text))
    }

    pub fn unset_field(&mut self, path: &str) -> Result<()> {
        self.set_or_clear_field(path, None)
    }

    /// Applies `KEY=VALUE` assignments, which are the values of `--set`.
    pub fn apply_assignments(&mut self, assignments: &[String]) -> Result<()> {
        for assignment in assignments {
            let malformed =
                || CliError::Message(format!("{}: write KEY=VALUE, such as env.LR=0.1", quoted(assignment)));
            let (path, text) = assignment.split_once('=').ok_or_else(malformed)?;
            self.set_field(path, text)?;
        }
        Ok(())
    }

    /// Takes pairs of a field's path and a flag's value, and sets the field of each flag that was given.
    pub fn apply_flags<const N: usize>(&mut self, flags: [(&str, &Option<String>); N]) -> Result<()> {
        for (path, flag) in flags {
            if let Some(text) = flag {
                self.set_field(path, text)?;
            }
        }
        Ok(())
    }

    fn set_or_clear_field(&mut self, path: &str, text: Option<&str>) -> Result<()> {
        let mut message = DynamicMessage::new(descriptor::<M>());
        message.transcode_from(&self.message).map_err(|error| CliError::Message(error.to_string()))?;
        let changed_field = set_or_clear_dynamic_field(&mut message, path, text)
            .map_err(|problem| CliError::Message(format!("{}: {problem}", path.escape_debug())))?;
        // A spec has only one of these fields, so changing one clears the others.
        const PROGRAM_FIELDS: [&str; 3] = ["command", "args", "script"];
        if PROGRAM_FIELDS.contains(&path) {
            for other in PROGRAM_FIELDS.into_iter().filter(|field| *field != path) {
                message.clear_field_by_name(other);
            }
        }

        self.message = from_dynamic_message(&message)?;
        self.changed_fields.insert(changed_field);
        self.line_by_field.retain(|field, _| !is_field_within(field, path) && !is_field_within(path, field));
        Ok(())
    }

    /// Returns the paths of the fields that flags have changed, for the field mask of an update.
    pub fn changed_paths(&self) -> Vec<String> {
        self.changed_fields.iter().cloned().collect()
    }

    /// Builds an error about `field`. The error names the line of the file that set the field, or else the line of the
    /// nearest enclosing field.
    pub fn field_error(&self, field: &str, problem: &str) -> CliError {
        let enclosing = self.line_by_field.iter().filter(|(path, _)| is_field_within(field, path));
        let nearest = enclosing.max_by_key(|(path, _)| path.len());
        // An item of a list has no line of its own, so the line of its first field stands for it.
        let item = field.rfind(']').map_or("", |end| &field[..=end]);
        let in_item = self.line_by_field.iter().filter(|(path, _)| !item.is_empty() && is_field_within(path, item));
        let first_in_item =
            in_item.min_by_key(|(_, line)| **line).filter(|_| nearest.is_none_or(|(path, _)| path.len() < item.len()));
        CliError::Message(match first_in_item.or(nearest) {
            Some((_, line)) => format!("{}:{line}: {field}: {problem}", self.file_name),
            None if self.message == M::default() && !self.file_name.is_empty() => {
                format!("{}: {problem}", self.file_name)
            }
            None => format!("{field}: {problem}"),
        })
    }

    /// Builds an error about a field, if `status` names a field that the server refused. `request_path` is the path of
    /// this message within the request, such as `spec`.
    pub fn field_error_from_status(&self, request_path: &str, status: &Status) -> Option<CliError> {
        let violation = status.get_details_bad_request()?.field_violations.into_iter().next()?;
        let path_in_message = violation.field.strip_prefix(request_path).and_then(|rest| rest.strip_prefix('.'));
        Some(self.field_error(path_in_message.unwrap_or(&violation.field), &violation.description))
    }

    /// Works like [`ApiClient::check_reply`], but reports a refused field with its line in the file.
    pub fn check_reply<T>(
        &self,
        client: &ApiClient,
        request_path: &str,
        reply: std::result::Result<Response<T>, Status>,
    ) -> Result<T> {
        let to_error =
            |status| self.field_error_from_status(request_path, &status).unwrap_or_else(|| client.rpc_error(status));
        reply.map(Response::into_inner).map_err(to_error)
    }
}

impl MessageDraft {
    /// Checks the spec without calling a server. This check finds most of the problems that the server would refuse.
    pub fn validate(&self, kind: TaskKind) -> Result<()> {
        // The spec may be incomplete if it names a template or is not a job's. The server then fills in the rest from
        // the template, or from the defaults for notebooks, shells and TensorBoards.
        let is_complete = kind == TaskKind::Job && self.message.template.is_none();
        let parse = if is_complete { ParsedSpec::parse } else { ParsedSpec::parse_partial };
        match kind.check_no_unused_fields(&self.message).and_then(|()| parse(self.message.clone())) {
            Ok(_) => Ok(()),
            Err(Error::Invalid { field, problem }) => Err(self.field_error(&field, &problem)),
            Err(other) => Err(CliError::Message(other.to_string())),
        }
    }

    /// Returns the number of GPUs that all the spec's replicas request together.
    pub fn total_gpus(&self) -> u16 {
        self.message.total_requested().gpus.try_into().unwrap_or(u16::MAX)
    }
}

/// Returns whether `path` is the field `outer` or lies inside it.
fn is_field_within(path: &str, outer: &str) -> bool {
    path.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
}

fn from_dynamic_message<M: prost::Message + Default>(message: &DynamicMessage) -> Result<M> {
    message.transcode_to().map_err(|error| CliError::Message(error.to_string()))
}

/// Parses `text` as the YAML value of the field `name`.
fn parse_yaml_value(
    name: &str,
    text: &str,
    make_reader: impl FnOnce(&ReadDiagnostics) -> ProtoValueReader,
) -> std::result::Result<Value, String> {
    let diagnostics = ReadDiagnostics::default();
    yaml::read_document(text.as_bytes(), |deserializer| make_reader(&diagnostics).deserialize(deserializer)).map_err(
        |error| match diagnostics.first_problem.take() {
            Some((path, problem)) if path == name => problem,
            Some((path, problem)) => format!("{path}: {problem}"),
            None => error.format_with_file_name("the value"),
        },
    )
}

/// Sets the field at `path` to `text`, or clears the field if `text` is `None`.
///
/// Returns the path of the changed field. If `path` names a key of a map, the map's own path is returned, since a field
/// mask cannot name a key.
fn set_or_clear_dynamic_field(
    message: &mut DynamicMessage,
    path: &str,
    text: Option<&str>,
) -> std::result::Result<String, String> {
    let (name, rest) = path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)));
    let field = find_field(&message.descriptor(), name)?;
    match (message.get_field_mut(&field), rest, text) {
        (Value::Map(entries), Some(rest), Some(text)) if let Kind::Message(value_type) = map_value_kind(&field) => {
            // A dot normally separates the map's key from a path inside the entry. The exception is a sweep's `matrix`,
            // whose keys are variable names that may contain dots, and whose values are protobuf `ListValue`s.
            let (key, path_in_entry) = match rest.split_once('.') {
                Some((key, path)) if value_type.package_name() != "google.protobuf" => (key, Some(path)),
                _ => (rest, None),
            };
            let entry = entries
                .entry(MapKey::String(key.to_owned()))
                .or_insert_with(|| Value::Message(DynamicMessage::new(value_type.clone())));
            match (entry, path_in_entry) {
                (Value::Message(entry), Some(path)) => {
                    set_or_clear_dynamic_field(entry, path, Some(text))?;
                }
                (entry, _) => {
                    *entry = parse_yaml_value(name, text, |diagnostics| {
                        ProtoValueReader::for_map_value(Kind::Message(value_type), name.to_owned(), diagnostics)
                    })?;
                }
            }
        }
        (Value::Map(entries), Some(key), Some(text)) => {
            let value = parse_scalar(&map_value_kind(&field), text.to_owned())?;
            entries.insert(MapKey::String(key.to_owned()), value);
        }
        (Value::Map(entries), Some(key), None) => {
            entries.remove(&MapKey::String(key.to_owned())).ok_or("is not set")?;
        }
        (Value::Message(inner), Some(rest), _) => {
            return Ok(format!("{}.{}", field.name(), set_or_clear_dynamic_field(inner, rest, text)?));
        }
        (_, Some(rest), _) => return Err(format!("`{name}` has no part {}; set it whole", quoted(rest))),
        (_, None, None) => message.clear_field(&field),
        (value @ (Value::Map(_) | Value::Message(_) | Value::List(_)), None, Some(text)) => {
            *value = parse_yaml_value(name, text, |diagnostics| {
                ProtoValueReader::for_field(&field, name.to_owned(), diagnostics)
            })?;
        }
        (value, None, Some(text)) => *value = parse_scalar(&field.kind(), text.to_owned())?,
    }
    Ok(field.name().to_owned())
}

#[cfg(test)]
mod tests;
