//! This module expands a spec's `matrix` into the jobs of a sweep, one job for each combination of values.

use prost_types::{ListValue, value::Kind};

use super::{check_argument, check_env_name};
use crate::{
    domain::{
        Error, Result,
        base::error::{AtField, require},
        excerpt,
    },
    proto::{Sweep, TaskSpec},
};

const MAX_MATRIX_VARIABLES: usize = 64;
/// The limit on the total size of the specs of a sweep's jobs. All these specs are in memory at once, because they
/// are stored in one commit.
pub const MAX_SWEEP_BYTES: u64 = 128 << 20;

impl Sweep {
    pub fn ended_count(&self) -> i32 {
        self.succeeded + self.failed + self.killed
    }

    pub fn has_ended(&self) -> bool {
        self.ended_count() >= self.count
    }
}

/// The variables of a checked `matrix`, sorted by name, each with its values as text.
pub struct SweepMatrix(Vec<(String, Vec<String>)>);

/// Checks one variable of a matrix, and converts its values to text.
fn parse_matrix_values(name: &str, list: &ListValue) -> Result<Vec<String>, String> {
    check_env_name(name)?;
    require(!list.values.is_empty(), || "has no values, so there would be no job".into())?;
    let to_text = |value: &prost_types::Value| match &value.kind {
        Some(Kind::StringValue(text)) => check_argument(text, name.len() + 1).map(|()| text.clone()),
        Some(Kind::NumberValue(number)) => Ok(number.to_string()),
        Some(Kind::BoolValue(flag)) => Ok(flag.to_string()),
        _ => Err("each value must be text, a number, true or false".to_owned()),
    };
    list.values.iter().map(to_text).collect()
}

/// Checks `max_parallel` and `matrix`.
pub(crate) fn check_sweep_fields(spec: &TaskSpec) -> Result<()> {
    let problem = || "must be at least 1; leave it out to run as many jobs as fit".into();
    require(spec.max_parallel.is_none_or(|limit| limit > 0), problem).at_field("max_parallel")?;
    SweepMatrix::from_spec(spec).map(drop)
}

impl SweepMatrix {
    pub fn from_spec(spec: &TaskSpec) -> Result<Self> {
        if spec.matrix.len() > MAX_MATRIX_VARIABLES {
            return Err(Error::invalid(
                "matrix",
                format!("there are more than the limit of {MAX_MATRIX_VARIABLES} variables"),
            ));
        }

        let mut variables = Vec::new();
        for (name, list) in &spec.matrix {
            let values = parse_matrix_values(name, list).at_field(format_args!("matrix.{}", excerpt(name, 60)))?;
            variables.push((name.clone(), values));
        }
        Ok(Self(variables))
    }

    /// Returns the number of combinations, capped at `u64::MAX`. A matrix without variables has one combination.
    pub fn job_count(&self) -> u64 {
        self.0.iter().fold(1, |count, (_, values)| count.saturating_mul(values.len() as u64))
    }

    /// Returns each variable's name and value for the job with the given number, counting from 0. From one job to the
    /// next, the variable whose name sorts last changes fastest.
    pub fn combination(&self, mut number: u64) -> Vec<(String, String)> {
        let mut combination = Vec::new();
        for (name, values) in self.0.iter().rev() {
            let value_count = values.len() as u64;
            combination.push((name.clone(), values[(number % value_count) as usize].clone()));
            number /= value_count;
        }
        combination.reverse();
        combination
    }
}

/// Names a job of a sweep after the sweep and the job's own values, such as `train LR=0.1 SEED=2`.
pub(crate) fn sweep_job_name(name: &str, values: &[(String, String)]) -> String {
    let suffix =
        String::from_iter(values.iter().map(|(variable, value)| format!(" {variable}={}", excerpt(value, 40))));
    excerpt(&format!("{name}{}", suffix.replace(char::is_control, " ")), 255)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::domain::fixtures::message_from_json;

    #[test]
    fn every_combination_comes_once_and_in_order() {
        let matrix = SweepMatrix::from_spec(&message_from_json(
            json!({"matrix": {"LR": [0.1, "1e-5"], "SEED": [1, true, "a\nb"]}}),
        ))
        .unwrap();
        let names =
            Vec::from_iter((0..matrix.job_count()).map(|number| sweep_job_name("t", &matrix.combination(number))));
        let expected = [
            "t LR=0.1 SEED=1",
            "t LR=0.1 SEED=true",
            "t LR=0.1 SEED=a b",
            "t LR=1e-5 SEED=1",
            "t LR=1e-5 SEED=true",
            "t LR=1e-5 SEED=a b",
        ];
        assert_eq!(names, expected);
    }

    #[test]
    fn a_matrix_with_a_bad_name_or_bad_values_is_refused_and_a_vast_matrix_is_only_counted() {
        for values in [json!({"A": []}), json!({"A": [[1]]}), json!({"A": [null]}), json!({"1 A": [1]})] {
            assert!(SweepMatrix::from_spec(&message_from_json(json!({"matrix": values}))).is_err());
        }
        let vast = serde_json::Map::from_iter((0..64).map(|number| (format!("V{number}"), json!([1, 2, 3]))));
        assert_eq!(SweepMatrix::from_spec(&message_from_json(json!({"matrix": vast}))).unwrap().job_count(), u64::MAX);
    }
}
