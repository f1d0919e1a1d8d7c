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

use super::{
    Client, Failure, Result,
    spec_file::{OrNothing, Reader, Trail, find_field, scalar, value_kind},
};
use crate::{
    domain::{Error, quoted, spec::Spec, yaml},
    proto::{TaskKind, TaskSpec, descriptor},
};

#[derive(Default)]
pub struct Draft<M = TaskSpec> {
    pub message: M,
    file: String,
    /// The line in `file` of each field that no flag has overridden.
    lines: HashMap<String, u64>,
    /// The fields that flags have set or cleared.
    changed: BTreeSet<String>,
}

impl<M: prost::Name + Default + PartialEq> Draft<M> {
    pub fn of(message: M) -> Self {
        Self { message, ..Self::default() }
    }

    /// `-` is standard input. `hint` follows the complaint about a file that cannot be opened.
    pub fn open(path: &Path, hint: &str) -> Result<Self> {
        let name = path.display().to_string();
        if name == "-" {
            return Self::read("stdin", std::io::stdin());
        }
        Self::read(&name, File::open(path).map_err(|error| Failure::Input(format!("{name}: {error}{hint}")))?)
    }

    /// For a file that replaces what is stored: an empty one is more likely a failed export than a wish.
    pub fn open_filled(path: &Path) -> Result<Self> {
        let draft = Self::open(path, "")?;
        if draft.message == M::default() { Err(draft.blame("", "the file sets nothing")) } else { Ok(draft) }
    }

    pub fn read(name: &str, file: impl Read) -> Result<Self> {
        let trail = Trail::default();
        let read = yaml::read(file, |from| OrNothing(Reader::message(descriptor::<M>(), &trail)).deserialize(from));
        let mut draft = Self { file: name.to_owned(), lines: trail.lines.take(), ..Self::default() };
        match (read, trail.problem.take()) {
            (Ok(Some(Value::Message(message))), _) => draft.message = from_dynamic(&message)?,
            (Ok(_), _) => {}
            (Err(fault), _) if fault.is_root_cause => return Err(Failure::Input(fault.in_file(name))),
            (Err(_), Some((path, problem))) if path.is_empty() => {
                return Err(Failure::Input(format!("{name}:1: the file {problem}")));
            }
            (Err(_), Some((path, problem))) => return Err(draft.blame(&path, &problem)),
            (Err(syntax), None) => return Err(Failure::Input(syntax.in_file(name))),
        }
        Ok(draft)
    }

    /// Sets the field at `path`, such as `resources.memory` or `env.LR`. A list or a message is written as YAML.
    pub fn set(&mut self, path: &str, text: &str) -> Result<()> {
        self.put(path, Some(text))
    }

    pub fn unset(&mut self, path: &str) -> Result<()> {
        self.put(path, None)
    }

    /// The values of `--set`.
    pub fn assign(&mut self, assignments: &[String]) -> Result<()> {
        assignments.iter().try_for_each(|assignment| {
            let malformed = || Failure::Input(format!("{}: write KEY=VALUE, such as env.LR=0.1", quoted(assignment)));
            let (path, text) = assignment.split_once('=').ok_or_else(malformed)?;
            self.set(path, text)
        })
    }

    /// Sets the field of each flag that was given.
    pub fn set_flags<const N: usize>(&mut self, flags: [(&str, &Option<String>); N]) -> Result<()> {
        flags.into_iter().try_for_each(|(path, flag)| flag.iter().try_for_each(|text| self.set(path, text)))
    }

    fn put(&mut self, path: &str, text: Option<&str>) -> Result<()> {
        let mut message = DynamicMessage::new(descriptor::<M>());
        message.transcode_from(&self.message).map_err(|error| Failure::Input(error.to_string()))?;
        let field = put(&mut message, path, text)
            .map_err(|problem| Failure::Input(format!("{}: {problem}", path.escape_debug())))?;
        // Either replaces the other.
        match path {
            "command" => message.clear_field_by_name("script"),
            "script" => message.clear_field_by_name("command"),
            _ => {}
        }
        self.message = from_dynamic(&message)?;
        self.changed.insert(field);
        self.lines.retain(|field, _| !is_within(field, path) && !is_within(path, field));
        Ok(())
    }

    /// The paths for an update's mask.
    pub fn changed(&self) -> Vec<String> {
        self.changed.iter().cloned().collect()
    }

    /// Names the line of the field, or of the nearest one around it.
    pub fn blame(&self, field: &str, problem: &str) -> Failure {
        let around = self.lines.iter().filter(|(path, _)| is_within(field, path));
        Failure::Input(match around.max_by_key(|(path, _)| path.len()) {
            Some((_, line)) => format!("{}:{line}: {field}: {problem}", self.file),
            None if self.message == M::default() && !self.file.is_empty() => format!("{}: {problem}", self.file),
            None => format!("{field}: {problem}"),
        })
    }

    /// The server's complaint about a field, if that is what `status` is. The request had this message at `place`.
    pub fn complaint(&self, place: &str, status: &Status) -> Option<Failure> {
        let violation = status.get_details_bad_request()?.field_violations.into_iter().next()?;
        let inside = violation.field.strip_prefix(place).and_then(|rest| rest.strip_prefix('.'));
        Some(self.blame(inside.unwrap_or(&violation.field), &violation.description))
    }

    pub fn reply<T>(&self, client: &Client, place: &str, reply: std::result::Result<Response<T>, Status>) -> Result<T> {
        let failure = |status| self.complaint(place, &status).unwrap_or_else(|| client.failure(status));
        reply.map(Response::into_inner).map_err(failure)
    }
}

impl Draft {
    /// Finds much of what the server would refuse, without needing one.
    pub fn check(&self, kind: TaskKind) -> Result<()> {
        let is_whole = kind == TaskKind::Job && self.message.template.is_none();
        let parse = if is_whole { Spec::parse } else { Spec::parse_part };
        match kind.check_fields(&self.message).and_then(|()| parse(self.message.clone())) {
            Ok(_) => Ok(()),
            Err(Error::Invalid { field, problem }) => Err(self.blame(&field, &problem)),
            Err(other) => Err(Failure::Input(other.to_string())),
        }
    }

    pub fn gpus(&self) -> u16 {
        self.message.total().gpus.try_into().unwrap_or(u16::MAX)
    }
}

fn is_within(path: &str, outer: &str) -> bool {
    path.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
}

fn from_dynamic<M: prost::Message + Default>(message: &DynamicMessage) -> Result<M> {
    message.transcode_to().map_err(|error| Failure::Input(error.to_string()))
}

/// The value of the field `name`, written as YAML.
fn read_value(name: &str, text: &str, reader: impl FnOnce(&Trail) -> Reader) -> std::result::Result<Value, String> {
    let trail = Trail::default();
    yaml::read(text.as_bytes(), |from| reader(&trail).deserialize(from)).map_err(|syntax| match trail.problem.take() {
        Some((at, problem)) if at == name => problem,
        Some((at, problem)) => format!("{at}: {problem}"),
        None => syntax.in_file("the value"),
    })
}

/// With no `text`, clears it. Returns the path of the field that has changed, which for a map's key is the map.
fn put(message: &mut DynamicMessage, path: &str, text: Option<&str>) -> std::result::Result<String, String> {
    let (name, rest) = path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)));
    let field = find_field(&message.descriptor(), name)?;
    match (message.get_field_mut(&field), rest, text) {
        (Value::Map(entries), Some(rest), Some(text)) if let Kind::Message(inner) = value_kind(&field) => {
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
                (Value::Message(entry), Some(below)) => drop(put(entry, below, Some(text))?),
                (entry, _) => {
                    *entry =
                        read_value(name, text, |trail| Reader::value(Kind::Message(inner), name.to_owned(), trail))?
                }
            }
        }
        (Value::Map(entries), Some(key), Some(text)) => {
            drop(entries.insert(MapKey::String(key.to_owned()), scalar(&value_kind(&field), text.to_owned())?));
        }
        (Value::Map(entries), Some(key), None) => {
            drop(entries.remove(&MapKey::String(key.to_owned())).ok_or("is not set")?)
        }
        (Value::Message(inner), Some(rest), _) => return Ok(format!("{}.{}", field.name(), put(inner, rest, text)?)),
        (_, Some(rest), _) => return Err(format!("`{name}` has no part {}; set it whole", quoted(rest))),
        (_, None, None) => message.clear_field(&field),
        (whole @ (Value::Map(_) | Value::Message(_) | Value::List(_)), None, Some(text)) => {
            *whole = read_value(name, text, |trail| Reader::field(&field, name.to_owned(), trail))?;
        }
        (value, None, Some(text)) => *value = scalar(&field.kind(), text.to_owned())?,
    }
    Ok(field.name().to_owned())
}

#[cfg(test)]
mod tests;
