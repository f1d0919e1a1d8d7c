//! A spec on its way to the server: the file, the flags over it, and where each value came from.

use std::{collections::HashMap, io::Read};

use prost_reflect::{DynamicMessage, MapKey, ReflectMessage, Value};
use serde::de::DeserializeSeed;

use super::{
    Failure, Result,
    spec_file::{OrNothing, Reader, Trail, find_field, scalar},
};
use crate::{
    domain::{Error, quoted, spec::Spec, yaml},
    proto::{TaskSpec, descriptor},
};

#[derive(Default)]
pub struct Draft {
    pub spec: TaskSpec,
    file: String,
    /// The line in `file` of each field that no flag has overridden.
    lines: HashMap<String, u64>,
}

impl Draft {
    pub fn read(name: &str, file: impl Read) -> Result<Self> {
        let trail = Trail::default();
        let read =
            yaml::read(file, |from| OrNothing(Reader::message(descriptor::<TaskSpec>(), &trail)).deserialize(from));
        let mut draft = Self { file: name.to_owned(), lines: trail.lines.take(), ..Self::default() };
        match (read, trail.problem.take()) {
            (Ok(Some(Value::Message(message))), _) => draft.spec = from_dynamic(&message)?,
            (Ok(_), _) => {}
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
        let mut message = DynamicMessage::new(descriptor::<TaskSpec>());
        message.transcode_from(&self.spec).map_err(|error| Failure::Input(error.to_string()))?;
        set(&mut message, path, text)
            .map_err(|problem| Failure::Input(format!("{}: {problem}", path.escape_debug())))?;
        self.spec = from_dynamic(&message)?;
        match path {
            "command" => self.spec.script = None,
            "script" => self.spec.command.clear(),
            _ => {}
        }
        self.lines.retain(|field, _| !is_within(field, path) && !is_within(path, field));
        Ok(())
    }

    /// Finds what the server would refuse, without needing one.
    pub fn check(&self) -> Result<()> {
        match Spec::parse(self.spec.clone()) {
            Ok(_) => Ok(()),
            Err(Error::Invalid { field, problem }) => Err(self.blame(&field, &problem)),
            Err(other) => Err(Failure::Input(other.to_string())),
        }
    }

    /// Names the line of the field, or of the nearest one around it.
    pub fn blame(&self, field: &str, problem: &str) -> Failure {
        let around = self.lines.iter().filter(|(path, _)| is_within(field, path));
        Failure::Input(match around.max_by_key(|(path, _)| path.len()) {
            Some((_, line)) => format!("{}:{line}: {field}: {problem}", self.file),
            None if self.spec == TaskSpec::default() && !self.file.is_empty() => format!("{}: {problem}", self.file),
            None => format!("{field}: {problem}"),
        })
    }

    pub fn gpus(&self) -> u16 {
        self.spec.resources.as_ref().and_then(|resources| resources.gpus().try_into().ok()).unwrap_or(0)
    }
}

fn is_within(path: &str, outer: &str) -> bool {
    path.strip_prefix(outer).is_some_and(|rest| rest.is_empty() || rest.starts_with(['.', '[']))
}

fn from_dynamic(message: &DynamicMessage) -> Result<TaskSpec> {
    message.transcode_to().map_err(|error| Failure::Input(error.to_string()))
}

fn set(message: &mut DynamicMessage, path: &str, text: &str) -> std::result::Result<(), String> {
    let (name, rest) = path.split_once('.').map_or((path, None), |(name, rest)| (name, Some(rest)));
    let field = find_field(&message.descriptor(), name)?;
    match (message.get_field_mut(&field), rest) {
        (Value::Map(entries), Some(key)) => {
            drop(entries.insert(MapKey::String(key.to_owned()), Value::String(text.to_owned())))
        }
        (Value::Message(inner), Some(rest)) => set(inner, rest, text)?,
        (_, Some(rest)) => return Err(format!("`{name}` has no part {}; set it whole", quoted(rest))),
        (whole @ (Value::Map(_) | Value::Message(_) | Value::List(_)), None) => {
            let trail = Trail::default();
            let read =
                yaml::read(text.as_bytes(), |from| Reader::field(&field, name.to_owned(), &trail).deserialize(from));
            *whole = read.map_err(|syntax| match trail.problem.take() {
                Some((at, problem)) if at == name => problem,
                Some((at, problem)) => format!("{at}: {problem}"),
                None => syntax.in_file("the value"),
            })?;
        }
        (value, None) => *value = scalar(&field.kind(), text.to_owned())?,
    }
    Ok(())
}

#[cfg(test)]
mod tests;
