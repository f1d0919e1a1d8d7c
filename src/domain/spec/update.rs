//! This module defines which fields of a stored task's spec a user can update, and checks their new values.

use std::collections::BTreeSet;

use prost_types::FieldMask;

use super::ParsedSpec;
use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            overlay,
        },
        quoted,
    },
    proto::{TaskKind, TaskSpec},
};

/// The fields that only describe a task, and so can change even after the task has ended.
const DESCRIPTIVE_FIELDS: [&str; 2] = ["name", "labels"];
/// The fields that limit how long and how often a task runs.
const LIMIT_FIELDS: [&str; 4] = ["max_run_time", "max_retries", "max_requeues", "stall_timeout"];

/// New values for some fields of a task's spec.
#[derive(Debug, Clone, PartialEq)]
pub struct SpecUpdate {
    /// The names of the fields to change.
    fields: BTreeSet<String>,
    /// A spec that has the new values, and no other field.
    values: TaskSpec,
}

impl SpecUpdate {
    /// Builds the update that takes the fields in `mask` from `spec`. Without a mask, it takes the fields that are set.
    pub fn new(spec: &TaskSpec, mask: Option<FieldMask>) -> Result<Self> {
        let fields = match mask.filter(|mask| !mask.paths.is_empty()) {
            Some(mask) => BTreeSet::from_iter(mask.paths),
            None => BTreeSet::from_iter(overlay::set_field_names(spec)?),
        };
        let updatable = [&DESCRIPTIVE_FIELDS[..], &LIMIT_FIELDS].concat();
        let choices = || format!("you can change {}", updatable.join(", "));
        require(!fields.is_empty(), || format!("the update names no field; {}", choices())).at_field("spec")?;
        if let Some(field) = fields.iter().find(|field| !updatable.contains(&field.as_str())) {
            return Err(Error::invalid("update_mask", format!("{} cannot change; {}", quoted(field), choices())));
        }

        let mut update = Self { fields, values: spec.clone() };
        update.values = update.applied_to(&TaskSpec::default())?;
        Ok(update)
    }

    /// Checks the new values for a task of this kind, and returns them parsed. If the update clears `max_run_time`, the
    /// task gets `default_max_run_time`, as a new task would.
    pub fn complete_and_parse(&mut self, kind: TaskKind, default_max_run_time: Option<String>) -> Result<ParsedSpec> {
        require(!self.fields.contains("name") || !self.values.name().is_empty(), || "is empty".into())
            .at_field("name")?;
        if self.fields.contains("max_run_time") && self.values.max_run_time.is_none() {
            self.values.max_run_time = default_max_run_time;
        }
        kind.check_no_unused_fields(&self.values)?;
        ParsedSpec::parse_partial(self.values.clone())
    }

    /// Returns `spec` with the new values.
    pub fn applied_to(&self, spec: &TaskSpec) -> Result<TaskSpec> {
        let mask = FieldMask { paths: self.fields.iter().cloned().collect() };
        overlay::apply_update(spec, &self.values, Some(mask))
    }

    /// Whether the update changes how long or how often the task runs.
    pub fn changes_limits(&self) -> bool {
        LIMIT_FIELDS.iter().any(|field| self.fields.contains(*field))
    }

    /// Describes the new values, such as `max_retries to 3, max_run_time to 24h`.
    pub fn describe(&self) -> String {
        let values = &self.values;
        let describe_field = |field: &String| {
            let value = match field.as_str() {
                "name" => quoted(values.name()),
                "max_run_time" => values.max_run_time.clone().unwrap_or_else(|| "no limit".into()),
                "stall_timeout" => values.stall_timeout.clone().unwrap_or_else(|| "no limit".into()),
                "max_retries" => values.max_retries().to_string(),
                "max_requeues" => values.max_requeues().to_string(),
                _ => {
                    let labels = values.labels.iter().map(|(key, value)| format!("{key}={value}"));
                    quoted(&Vec::from_iter(labels).join(" "))
                }
            };
            format!("{field} to {value}")
        };
        Vec::from_iter(self.fields.iter().map(describe_field)).join(", ")
    }
}
