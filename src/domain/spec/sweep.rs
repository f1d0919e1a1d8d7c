//! From a spec with a `matrix` to its jobs.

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
/// Of the specs of a sweep's jobs together, which are held in memory for one commit.
pub const MAX_SWEEP_BYTES: u64 = 128 << 20;

impl Sweep {
    pub fn ended_count(&self) -> i32 {
        self.succeeded + self.failed + self.killed
    }

    pub fn has_ended(&self) -> bool {
        self.ended_count() >= self.count
    }
}

/// Each variable with its values.
pub struct SweepMatrix(Vec<(String, Vec<String>)>);

fn parse_matrix_values(name: &str, list: &ListValue) -> Result<Vec<String>, String> {
    check_env_name(name)?;
    require(!list.values.is_empty(), || "has no values, so there would be no job".into())?;
    let text = |value: &prost_types::Value| match &value.kind {
        Some(Kind::StringValue(text)) => check_argument(text, name.len() + 1).map(|()| text.clone()),
        Some(Kind::NumberValue(number)) => Ok(number.to_string()),
        Some(Kind::BoolValue(truth)) => Ok(truth.to_string()),
        _ => Err("each value must be text, a number, true or false".to_owned()),
    };
    list.values.iter().map(text).collect()
}

pub(crate) fn check_sweep_fields(spec: &TaskSpec) -> Result<()> {
    let problem = || "must be at least 1; leave it out to run as many as fit".into();
    require(spec.max_parallel.is_none_or(|most| most > 0), problem).at_field("max_parallel")?;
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
        let variable = |(name, list): (&String, _)| {
            Ok((name.clone(), parse_matrix_values(name, list).at_field(format_args!("matrix.{}", excerpt(name, 60)))?))
        };
        spec.matrix.iter().map(variable).collect::<Result<_>>().map(Self)
    }

    /// 1 without variables. It saturates.
    pub fn job_count(&self) -> u64 {
        self.0.iter().fold(1, |count, (_, values)| count.saturating_mul(values.len() as u64))
    }

    /// The values of the job with that number. By name, the last variable changes fastest.
    pub fn combination(&self, mut number: u64) -> Vec<(String, String)> {
        let mut pick = |(name, values): &(String, Vec<String>)| {
            let value = &values[(number % values.len() as u64) as usize];
            number /= values.len() as u64;
            (name.clone(), value.clone())
        };
        let mut values = Vec::from_iter(self.0.iter().rev().map(&mut pick));
        values.reverse();
        values
    }
}

/// `name`, and what sets this job apart.
pub(crate) fn sweep_job_name(name: &str, values: &[(String, String)]) -> String {
    let values = values.iter().map(|(name, value)| format!(" {name}={}", excerpt(value, 40)));
    excerpt(&(name.to_owned() + &String::from_iter(values).replace(char::is_control, " ")), 255)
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
    fn a_matrix_that_makes_no_jobs_or_no_variables_is_refused_and_a_vast_one_is_only_counted() {
        for values in [json!({"A": []}), json!({"A": [[1]]}), json!({"A": [null]}), json!({"1 A": [1]})] {
            assert!(SweepMatrix::from_spec(&message_from_json(json!({"matrix": values}))).is_err());
        }
        let vast = serde_json::Map::from_iter((0..64).map(|number| (format!("V{number}"), json!([1, 2, 3]))));
        assert_eq!(SweepMatrix::from_spec(&message_from_json(json!({"matrix": vast}))).unwrap().job_count(), u64::MAX);
    }
}
