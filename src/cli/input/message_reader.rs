//! Reads YAML or JSON into a protobuf message, guided by the message's descriptor.
//!
//! The descriptor says which type each field has, so scalars keep their text: `VERSION: 3.10` in `env` stays "3.10" and
//! does not become the number 3.1. A field that is added to the API works in files with no change here. The reader
//! also records the line of each field, for error messages.

use std::{cell::RefCell, collections::HashMap, fmt};

use prost_reflect::{DynamicMessage, FieldDescriptor, Kind, MapKey, MessageDescriptor, Value};
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeSeed, Error, IgnoredAny, MapAccess, SeqAccess, Visitor},
};
use serde_saphyr::Spanned;

use crate::domain::{
    base::yaml::{parse_whole_number, scalar_text, unknown_key_message},
    excerpt, quoted,
};

/// What the reader records for error messages while it reads a document.
#[derive(Default)]
pub struct ReadDiagnostics {
    /// The line of each field, by its path.
    pub line_by_field: RefCell<HashMap<String, u64>>,
    /// The path and the problem of the first value that could not be read.
    pub first_problem: RefCell<Option<(String, String)>>,
}

/// Reads one value of a known shape, such as a whole message or one of its fields.
#[derive(Clone)]
pub struct ProtoValueReader<'a> {
    shape: ValueShape,
    /// The path of the value in the document, such as `tolerations[1].effect`. It is empty for the document itself.
    path: String,
    diagnostics: &'a ReadDiagnostics,
}

/// The form that a value must have: a scalar or a message, a list, or a map.
#[derive(Clone)]
enum ValueShape {
    Single(Kind),
    List(Kind),
    /// A map from strings to values of this kind.
    Map(Kind),
}

impl<'a> ProtoValueReader<'a> {
    pub fn for_message(message: MessageDescriptor, diagnostics: &'a ReadDiagnostics) -> Self {
        Self { shape: ValueShape::Single(Kind::Message(message)), path: String::new(), diagnostics }
    }

    /// Creates a reader for one value of a map.
    pub fn for_map_value(kind: Kind, path: String, diagnostics: &'a ReadDiagnostics) -> Self {
        Self { shape: ValueShape::Single(kind), path, diagnostics }
    }

    pub fn for_field(field: &FieldDescriptor, path: String, diagnostics: &'a ReadDiagnostics) -> Self {
        let shape = match field.kind() {
            _ if field.is_map() => ValueShape::Map(map_value_kind(field)),
            kind if field.is_list() => ValueShape::List(kind),
            kind => ValueShape::Single(kind),
        };
        Self { shape, path, diagnostics }
    }

    fn child_path(&self, name: &str) -> String {
        let name = excerpt(name, 60);
        if self.path.is_empty() { name } else { format!("{}.{name}", self.path) }
    }

    /// Records a problem unless an earlier problem is already recorded, and returns the new problem as a serde error.
    fn record_error<E: Error>(&self, path: &str, problem: impl fmt::Display) -> E {
        self.diagnostics.first_problem.borrow_mut().get_or_insert_with(|| (path.to_owned(), problem.to_string()));
        E::custom(problem)
    }

    fn next_key_with_line<'de, A: MapAccess<'de>>(&self, map: &mut A) -> Result<Option<(String, u64)>, A::Error> {
        Ok(map.next_key::<Spanned<String>>()?.map(|key| (key.value, key.referenced.line())))
    }

    /// Reports that the document has `found`, such as "a list", in place of the expected shape, and says what to write.
    fn wrong_shape_error<E: Error>(&self, found: &str) -> E {
        let hint_with_keys;
        let hint = match &self.shape {
            ValueShape::List(_) if self.path == "command" => {
                "write a list such as [python, train.py], or use `script:` for a shell line"
            }
            _ if self.path.is_empty() => {
                "write `key: value` pairs, with a space after the colon. A program or a shell script to run goes after \
                 `--`, as in `yard run --code . -- bash job.sh`"
            }
            ValueShape::List(_) => "write a list, as [a, b] or with `- ` before each item",
            ValueShape::Map(Kind::Int32) => "write a count for each type, such as {a100: 8}, or {any: 8}",
            ValueShape::Map(_) => "write `key: value` pairs, with a space after the colon",
            ValueShape::Single(Kind::Message(message)) => {
                let keys = Vec::from_iter(message.fields().map(|field| field.name().to_owned())).join(", ");
                hint_with_keys =
                    format!("write `key: value` pairs, with a space after the colon. The keys here are {keys}");
                &hint_with_keys
            }
            ValueShape::Single(_) if self.path.ends_with("pod.patch") => "write it as text, below `patch: |`",
            ValueShape::Single(_) => "write one value, in quotes if it has `: ` in it or starts with [ or {",
        };
        self.record_error(&self.path, format!("is {found}; {hint}"))
    }

    fn read_message<'de, A: MapAccess<'de>>(
        &self,
        descriptor: MessageDescriptor,
        mut map: A,
    ) -> Result<Value, A::Error> {
        let mut message = DynamicMessage::new(descriptor.clone());
        while let Some((key, line)) = self.next_key_with_line(&mut map)? {
            // Top-level keys that start with `x-` are ignored, so that a file has a place to define YAML anchors.
            if self.path.is_empty() && key.starts_with("x-") {
                map.next_value::<IgnoredAny>()?;
                continue;
            }

            let field = find_field(&descriptor, &key);
            let path = self.child_path(field.as_ref().map_or(&key, FieldDescriptor::name));
            self.diagnostics.line_by_field.borrow_mut().insert(path.clone(), line);
            let field = field.map_err(|problem| self.record_error(&path, problem))?;
            if message.has_field(&field) {
                return Err(self.record_error(&path, "is given twice"));
            }

            let reader = OptionalValueReader(Self::for_field(&field, path, self.diagnostics));
            if let Some(value) = map.next_value_seed(reader)? {
                message.set_field(&field, value);
            }
        }
        Ok(Value::Message(message))
    }

    fn read_map<'de, A: MapAccess<'de>>(&self, kind: &Kind, mut map: A) -> Result<Value, A::Error> {
        let mut entries = HashMap::new();
        while let Some((key, line)) = self.next_key_with_line(&mut map)? {
            let path = self.child_path(&key);
            self.diagnostics.line_by_field.borrow_mut().insert(path.clone(), line);
            let reader = Self { shape: ValueShape::Single(kind.clone()), path, ..*self };
            entries.insert(MapKey::String(key), map.next_value_seed(reader)?);
        }
        Ok(Value::Map(entries))
    }
}

/// Finds a field by its proto name or its JSON name. For an unknown key, the error suggests what was meant.
pub fn find_field(message: &MessageDescriptor, key: &str) -> Result<FieldDescriptor, String> {
    message.get_field_by_name(key).or_else(|| message.get_field_by_json_name(key)).ok_or_else(|| {
        let has_key_as_subfield = |field: &FieldDescriptor| {
            !field.is_map()
                && !field.is_list()
                && field.kind().as_message().is_some_and(|inner| inner.get_field_by_name(key).is_some())
        };
        let fields: Vec<_> = message.fields().collect();
        match fields.iter().find(|field| has_key_as_subfield(field)) {
            Some(parent) => format!("unknown key; it belongs under `{}`", parent.name()),
            None => unknown_key_message(key, &fields.iter().map(FieldDescriptor::name).collect::<Vec<_>>()),
        }
    })
}

/// Returns the protobuf type of the values of the map field `map`.
pub fn map_value_kind(map: &FieldDescriptor) -> Kind {
    map.kind().as_message().map_or(Kind::String, |entry| entry.map_entry_value_field().kind())
}

/// Parses `text` as a scalar of the given protobuf type.
pub fn parse_scalar(kind: &Kind, text: String) -> Result<Value, String> {
    let not_a_number = || format!("{} is not a whole number; write one such as 0, 1 or 2", quoted(&text));
    match kind {
        Kind::Int32 => parse_whole_number(&text).map(Value::I32).ok_or_else(not_a_number),
        Kind::Int64 => parse_whole_number(&text).map(Value::I64).ok_or_else(not_a_number),
        Kind::Double => text
            .trim()
            .parse()
            .map(Value::F64)
            .map_err(|_| format!("{} is not a number; write one such as 0.5 or 1e-3", quoted(&text))),
        Kind::Bool => match text.trim().to_ascii_lowercase().as_str() {
            "true" | "yes" | "on" => Ok(Value::Bool(true)),
            "false" | "no" | "off" => Ok(Value::Bool(false)),
            _ => Err(format!("{} is neither true nor false", quoted(&text))),
        },
        Kind::Enum(values) => {
            // The first value is the one for "not set", whose name has the prefix that all the names share.
            let prefix = values.default_value().name().trim_end_matches("UNSPECIFIED").to_owned();
            let name = text.trim().to_ascii_uppercase();
            let found =
                values.get_value_by_name(&name).or_else(|| values.get_value_by_name(&format!("{prefix}{name}")));
            found.map(|value| Value::EnumNumber(value.number())).ok_or_else(|| {
                let names =
                    values.values().skip(1).map(|value| value.name().trim_start_matches(&prefix).to_lowercase());
                format!("{} is not one of {}", quoted(&text), Vec::from_iter(names).join(", "))
            })
        }
        Kind::String => Ok(Value::String(text)),
        _ => Err("cannot be written as text".into()),
    }
}

impl<'de> DeserializeSeed<'de> for ProtoValueReader<'_> {
    type Value = Value;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Value, D::Error> {
        match &self.shape {
            ValueShape::Single(kind) if kind.as_message().is_none() => match Spanned::deserialize(deserializer) {
                Ok(scalar) => scalar_text(scalar)
                    .and_then(|text| parse_scalar(kind, text))
                    .map_err(|problem| self.record_error(&self.path, problem)),
                // The parser reports a wrong shape like any other error, so only the error's text identifies it.
                Err(error) if error.to_string().contains("expected string") => {
                    Err(self.wrong_shape_error("a list or a map"))
                }
                Err(error) => Err(error),
            },
            // In a sweep's `matrix`, each variable's values are a `ListValue`, which a file writes as a plain list.
            ValueShape::Single(Kind::Message(list)) if list.full_name() == "google.protobuf.ListValue" => {
                let texts =
                    deserializer.deserialize_any(Self { shape: ValueShape::List(Kind::String), ..self.clone() })?;
                let texts = texts.as_list().into_iter().flatten().filter_map(Value::as_str);
                let mut message = DynamicMessage::new(list.clone());
                message
                    .transcode_from(&prost_types::ListValue { values: texts.map(Into::into).collect() })
                    .map_err(D::Error::custom)?;
                Ok(Value::Message(message))
            }
            // Each of a sweep's `parameter_sets` is a `Struct`, which a file writes as a plain map.
            ValueShape::Single(Kind::Message(set)) if set.full_name() == "google.protobuf.Struct" => {
                let texts =
                    deserializer.deserialize_any(Self { shape: ValueShape::Map(Kind::String), ..self.clone() })?;
                let entries = texts.as_map().into_iter().flatten();
                let fields = entries.filter_map(|(key, text)| Some((key.as_str()?.to_owned(), text.as_str()?.into())));
                let mut message = DynamicMessage::new(set.clone());
                message.transcode_from(&prost_types::Struct { fields: fields.collect() }).map_err(D::Error::custom)?;
                Ok(Value::Message(message))
            }
            _ => deserializer.deserialize_any(self),
        }
    }
}

impl<'de> Visitor<'de> for ProtoValueReader<'_> {
    type Value = Value;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list or a map")
    }

    fn visit_str<E: Error>(self, _: &str) -> Result<Value, E> {
        Err(self.wrong_shape_error("a single value"))
    }

    fn visit_bool<E: Error>(self, _: bool) -> Result<Value, E> {
        self.visit_str("")
    }

    fn visit_i64<E: Error>(self, _: i64) -> Result<Value, E> {
        self.visit_str("")
    }

    fn visit_u64<E: Error>(self, _: u64) -> Result<Value, E> {
        self.visit_str("")
    }

    fn visit_f64<E: Error>(self, _: f64) -> Result<Value, E> {
        self.visit_str("")
    }

    fn visit_unit<E: Error>(self) -> Result<Value, E> {
        Err(self.wrong_shape_error("empty"))
    }

    fn visit_map<A: MapAccess<'de>>(self, map: A) -> Result<Value, A::Error> {
        match &self.shape {
            ValueShape::Single(Kind::Message(message)) => self.read_message(message.clone(), map),
            ValueShape::Map(kind) => self.read_map(kind, map),
            _ => Err(self.wrong_shape_error("a map")),
        }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Value, A::Error> {
        let ValueShape::List(kind) = &self.shape else { return Err(self.wrong_shape_error("a list")) };
        let item_reader =
            |index| Self { shape: ValueShape::Single(kind.clone()), path: format!("{}[{index}]", self.path), ..self };
        let mut items = Vec::new();
        while let Some(value) = list.next_element_seed(item_reader(items.len()))? {
            items.push(value);
        }
        Ok(Value::List(items))
    }
}

/// Reads a value that may be absent. A field with nothing after its colon is not set.
pub struct OptionalValueReader<'a>(pub ProtoValueReader<'a>);

impl<'de> DeserializeSeed<'de> for OptionalValueReader<'_> {
    type Value = Option<Value>;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        deserializer.deserialize_option(self)
    }
}

impl<'de> Visitor<'de> for OptionalValueReader<'_> {
    type Value = Option<Value>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a value")
    }

    fn visit_none<E: Error>(self) -> Result<Self::Value, E> {
        Ok(None)
    }

    fn visit_some<D: Deserializer<'de>>(self, deserializer: D) -> Result<Self::Value, D::Error> {
        self.0.deserialize(deserializer).map(Some)
    }
}
