//! Checks a spec's `inputs`, which name the jobs and sweeps whose folders a task reads.

use std::collections::{BTreeMap, BTreeSet};

use super::dependency::Dependency;
use crate::domain::{
    Result,
    base::error::{AtField, require},
    excerpt,
};

const MAX_INPUTS: usize = 16;
const MAX_NAME_BYTES: usize = 63;
/// How many jobs the inputs of one task may have in all. The path of each job's folder is a part of the pod.
const MAX_INPUT_FOLDERS: usize = 256;

/// Returns the variable that tells a task where an input is, such as `YARD_INPUT_RAW_DATA` for `raw-data`.
pub fn input_variable(name: &str) -> String {
    format!("YARD_INPUT_{}", name.to_ascii_uppercase().replace('-', "_"))
}

/// Returns the field path that error messages use for the input `name`.
pub fn input_field_path(name: &str) -> String {
    format!("inputs.{}", excerpt(name, MAX_NAME_BYTES))
}

/// Checks the form of each input. Whether the jobs exist is checked later.
pub fn check_inputs(inputs: &BTreeMap<String, String>) -> Result<()> {
    require(inputs.len() <= MAX_INPUTS, || format!("there are more than the limit of {MAX_INPUTS} inputs"))
        .at_field("inputs")?;
    let mut variables = BTreeSet::new();
    for (name, job) in inputs {
        let field = input_field_path(name);
        let has_valid_characters = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        require(has_valid_characters && (1..=MAX_NAME_BYTES).contains(&name.len()), || {
            format!("the name of an input has 1 to {MAX_NAME_BYTES} letters, digits, dashes and underscores")
        })
        .at_field(&field)?;
        let variable = input_variable(name);
        require(variables.insert(variable.clone()), || format!("another input has the variable {variable} too"))
            .at_field(&field)?;
        Dependency::parse(job).at_field(&field)?;
    }
    Ok(())
}

pub fn check_input_folder_count(count: usize) -> Result<(), String> {
    require(count <= MAX_INPUT_FOLDERS, || {
        format!(
            "{count} jobs are more than the limit of {MAX_INPUT_FOLDERS} for inputs; use `after`, and let the jobs \
             write to one folder"
        )
    })
}
