//! A message on its way to the server: the file, the flags over it, and where each value came from.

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

#[derive(Default)]
pub struct MessageDraft<M = TaskSpec> {
    pub message: M,
    file_name: String,
    /// The line in `file` of each field that no flag has overridden.
    line_by_field: HashMap<String, u64>,
    /// The fields that flags have set or cleared.
    changed_fields: BTreeSet<String>,
}

impl<M: prost::Name + Default + PartialEq> MessageDraft<M> {
    pub fn from_message(message: M) -> Self {
        Self { message, ..Self::default() }
    }

    /// `-` is standard input. `hint` follows the complaint about a file that cannot be opened.
    pub fn from_file(path: &Path, hint: &str) -> Result<Self> {
        let name = path.display().to_string();
        if name == "-" {
            return Self::from_reader("stdin", std::io::stdin());
        }
        Self::from_reader(&name, File::open(path).map_err(|error| CliError::Message(format!("{name}: {error}{hint}")))?)
    }

    /// For a file that replaces what is stored: an empty one is more likely a failed export than a wish.
    pub fn from_non_empty_file(path: &Path) -> Result<Self> {
        let draft = Self::from_file(path, "")?;
        if draft.message == M::default() { Err(draft.field_error("", "the file sets nothing")) } else { Ok(draft) }
    }

    pub fn from_reader(name: &str, file: impl Read) -> Result<Self> {
        let trail = ReadDiagnostics::default();
        let read = yaml::read_document(file, |from| {
            OptionalValueReader(ProtoValueReader::for_message(descriptor::<M>(), &trail)).deserialize(from)
        });
        let mut draft =
            Self { file_name: name.to_owned(), line_by_field: trail.line_by_field.take(), ..Self::default() };
        match (read, trail.first_problem.take()) {
            (Ok(Some(Value::Message(message))), _) => draft.message = from_dynamic_message(&message)?,
            (Ok(_), _) => {}
            (Err(fault), _) if fault.is_root_cause => return Err(CliError::Message(fault.format_with_file_name(name))),
            (Err(_), Some((path, problem))) if path.is_empty() => {
                return Err(CliError::Message(format!("{name}:1: the file {problem}")));
            }
            (Err(_), Some((path, problem))) => return Err(draft.field_error(&path, &problem)),
            (Err(syntax), None) => return Err(CliError::Message(syntax.format_with_file_name(name))),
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

    /// The values of `--set`.
    pub fn apply_assignments(&mut self, assignments: &[String]) -> Result<()> {
        assignments.iter().try_for_each(|assignment| {
            let malformed =
                || CliError::Message(format!("{}: write KEY=VALUE, such as env.LR=0.1", quoted(assignment)));
            let (path, text) = assignment.split_once('=').ok_or_else(malformed)?;
            self.set_field(path, text)
        })
    }

    /// Sets the field of each flag that was given.
    pub fn apply_flags<const N: usize>(&mut self, flags: [(&str, &Option<String>); N]) -> Result<()> {
        flags.into_iter().try_for_each(|(path, flag)| flag.iter().try_for_each(|text| self.set_field(path, text)))
    }

    fn set_or_clear_field(&mut self, path: &str, text: Option<&str>) -> Result<()> {
        let mut message = DynamicMessage::new(descriptor::<M>());
        message.transcode_from(&self.message).map_err(|error| CliError::Message(error.to_string()))?;
        let field = set_or_clear_dynamic_field(&mut message, path, text)
            .map_err(|problem| CliError::Message(format!("{}: {problem}", path.escape_debug())))?;
        // Either replaces the other.
        match path {
            "command" => message.clear_field_by_name("script"),
            "script" => message.clear_field_by_name("command"),
            _ => {}
        }
        self.message = from_dynamic_message(&message)?;
        self.changed_fields.insert(field);
        self.line_by_field.retain(|field, _| !is_field_within(field, path) && !is_field_within(path, field));
        Ok(())
    }

    /// The paths for an update's mask.
    pub fn changed_paths(&self) -> Vec<String> {
        self.changed_fields.iter().cloned().collect()
    }

    /// Names the line of the field, or of the nearest one around it.
    pub fn field_error(&self, field: &str, problem: &str) -> CliError {
        let around = self.line_by_field.iter().filter(|(path, _)| is_field_within(field, path));
        CliError::Message(match around.max_by_key(|(path, _)| path.len()) {
            Some((_, line)) => format!("{}:{line}: {field}: {problem}", self.file_name),
            None if self.message == M::default() && !self.file_name.is_empty() => {
                format!("{}: {problem}", self.file_name)
            }
            None => format!("{field}: {problem}"),
        })
    }

    /// The server's complaint about a field, if that is what `status` is. The request had this message at `place`.
    pub fn field_error_from_status(&self, place: &str, status: &Status) -> Option<CliError> {
        let violation = status.get_details_bad_request()?.field_violations.into_iter().next()?;
        let inside = violation.field.strip_prefix(place).and_then(|rest| rest.strip_prefix('.'));
        Some(self.field_error(inside.unwrap_or(&violation.field), &violation.description))
    }

    pub fn check_reply<T>(
        &self,
        client: &ApiClient,
        place: &str,
        reply: std::result::Result<Response<T>, Status>,
    ) -> Result<T> {
        let failure = |status| self.field_error_from_status(place, &status).unwrap_or_else(|| client.rpc_error(status));
        reply.map(Response::into_inner).map_err(failure)
    }
}

impl MessageDraft {
    /// Finds much of what the server would refuse, without needing one.
    pub fn validate(&self, kind: TaskKind) -> Result<()> {
        let is_whole = kind == TaskKind::Job && self.message.template.is_none();
        let parse = if is_whole { ParsedSpec::parse } else { ParsedSpec::parse_partial };
        match kind.check_no_unused_fields(&self.message).and_then(|()| parse(self.message.clone())) {
            Ok(_) => Ok(()),
            Err(Error::Invalid { field, problem }) => Err(self.field_error(&field, &problem)),
            Err(other) => Err(CliError::Message(other.to_string())),
        }
    }

    pub fn total_gpus(&self) -> u16 {
        self.message.total_requested().gpus.try_into().unwrap_or(u16::MAX)
    }
}

fn is_field_within(path: &str, outer: &str) -> bool {
    path.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
}

fn from_dynamic_message<M: prost::Message + Default>(message: &DynamicMessage) -> Result<M> {
    message.transcode_to().map_err(|error| CliError::Message(error.to_string()))
}

/// The value of the field `name`, written as YAML.
fn parse_yaml_value(
    name: &str,
    text: &str,
    reader: impl FnOnce(&ReadDiagnostics) -> ProtoValueReader,
) -> std::result::Result<Value, String> {
    let trail = ReadDiagnostics::default();
    yaml::read_document(text.as_bytes(), |from| reader(&trail).deserialize(from)).map_err(|syntax| {
        match trail.first_problem.take() {
            Some((at, problem)) if at == name => problem,
            Some((at, problem)) => format!("{at}: {problem}"),
            None => syntax.format_with_file_name("the value"),
        }
    })
}

/// With no `text`, clears it. Returns the path of the field that has changed, which for a map's key is the map.
fn set_or_clear_dynamic_field(
    message: &mut DynamicMessage,
    path: &str,
    text: Option<&str>,
) -> std::result::Result<String, String> {
    let (name, rest) = path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)));
    let field = find_field(&message.descriptor(), name)?;
    match (message.get_field_mut(&field), rest, text) {
        (Value::Map(entries), Some(rest), Some(text)) if let Kind::Message(inner) = map_value_kind(&field) => {
            // A variable of a matrix may have a dot in its name.
            let (key, below) = rest
                .split_once('.')
                .filter(|_| inner.package_name() != "google.protobuf")
                .map_or((rest, None), |(key, below)| (key, Some(below)));
            match (
                entries
                    .entry(MapKey::String(key.to_owned()))
                    .or_insert_with(|| Value::Message(DynamicMessage::new(inner.clone()))),
                below,
            ) {
                (Value::Message(entry), Some(below)) => drop(set_or_clear_dynamic_field(entry, below, Some(text))?),
                (entry, _) => {
                    *entry = parse_yaml_value(name, text, |trail| {
                        ProtoValueReader::for_map_value(Kind::Message(inner), name.to_owned(), trail)
                    })?
                }
            }
        }
        (Value::Map(entries), Some(key), Some(text)) => {
            drop(
                entries.insert(MapKey::String(key.to_owned()), parse_scalar(&map_value_kind(&field), text.to_owned())?),
            );
        }
        (Value::Map(entries), Some(key), None) => {
            drop(entries.remove(&MapKey::String(key.to_owned())).ok_or("is not set")?)
        }
        (Value::Message(inner), Some(rest), _) => {
            return Ok(format!("{}.{}", field.name(), set_or_clear_dynamic_field(inner, rest, text)?));
        }
        (_, Some(rest), _) => return Err(format!("`{name}` has no part {}; set it whole", quoted(rest))),
        (_, None, None) => message.clear_field(&field),
        (whole @ (Value::Map(_) | Value::Message(_) | Value::List(_)), None, Some(text)) => {
            *whole = parse_yaml_value(name, text, |trail| ProtoValueReader::for_field(&field, name.to_owned(), trail))?;
        }
        (value, None, Some(text)) => *value = parse_scalar(&field.kind(), text.to_owned())?,
    }
    Ok(field.name().to_owned())
}

#[cfg(test)]
mod tests;
