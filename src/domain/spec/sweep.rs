//! This module expands a spec into the jobs of a sweep. The jobs differ in their parameters, which they get as
//! environment variables.
//!
//! A spec gives sets of parameters by listing them in `parameter_sets`, or by drawing them from `search.parameters`.
//! Its `matrix` gives every combination of some more values. Each set runs with each combination, so 40 drawn sets and
//! `matrix: {SEED: [1, 2]}` make 80 jobs.

use std::collections::BTreeMap;

use super::search::{RandomParameters, check_search, parse_parameter_value, parse_parameter_values};
use crate::{
    domain::{
        Error, Result,
        base::error::{AtField, require},
        excerpt,
    },
    proto::{Search, Sweep, Task, TaskSpec},
};

const MAX_VARIABLES: usize = 64;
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

    /// Returns how many jobs have failed or were killed, other than by early stopping.
    pub fn unsuccessful_count(&self) -> i32 {
        self.failed + self.killed - self.stopped_early
    }
}

impl TaskSpec {
    /// Returns the name of a field that makes this spec a sweep, or `None` if the spec is for a single task.
    pub fn sweep_field(&self) -> Option<&'static str> {
        let fields = [
            ("matrix", !self.matrix.is_empty()),
            ("parameter_sets", !self.parameter_sets.is_empty()),
            ("search", self.search.is_some()),
        ];
        fields.into_iter().find_map(|(field, is_set)| is_set.then_some(field))
    }

    /// Returns the spec without the fields that give the jobs of a sweep their parameters.
    pub fn without_parameter_sources(&self) -> Self {
        let search = self.search.clone().map(|search| Search {
            trials: None,
            seed: None,
            parameters: BTreeMap::new(),
            ..search
        });
        Self { matrix: BTreeMap::new(), parameter_sets: Vec::new(), search, ..self.clone() }
    }

    /// Returns the spec without the settings that all jobs of a sweep share, so that it can be submitted as one job.
    pub fn without_sweep_settings(self) -> Self {
        Self { max_parallel: None, search: None, ..self }
    }
}

impl Task {
    /// Returns the name that `sweep_job_name` made this job's name from.
    pub fn name_without_parameters(&self) -> &str {
        let first_variable = self.parameters.keys().next();
        let parts = first_variable.and_then(|variable| self.name.split_once(&format!(" {variable}=")));
        parts.map_or(&self.name, |(name, _)| name)
    }
}

/// One job's parameters, as a map from environment variables to values.
pub type JobParameters = BTreeMap<String, String>;

/// The sets of parameters that run with every combination of a matrix.
enum ParameterSets {
    Listed(Vec<JobParameters>),
    Random(RandomParameters),
}

/// The checked parameters of all the jobs that one spec makes.
pub struct SweepParameters {
    sets: ParameterSets,
    /// The variables of the `matrix`, sorted by name, each with its values as text.
    matrix: Vec<(String, Vec<String>)>,
}

/// Checks `max_parallel`, `matrix`, `parameter_sets` and `search`.
pub(crate) fn check_sweep_fields(spec: &TaskSpec) -> Result<()> {
    let problem = || "must be at least 1; leave it out to run as many jobs as fit".into();
    require(spec.max_parallel.is_none_or(|limit| limit > 0), problem).at_field("max_parallel")?;
    SweepParameters::from_spec(spec).map(drop)
}

/// Checks the `variables` that the field `field` gives values to. The spec's `matrix` must not have any of them.
fn check_variables<'a>(
    spec: &TaskSpec,
    field: &str,
    mut variables: impl ExactSizeIterator<Item = &'a String>,
) -> Result<()> {
    require(variables.len() <= MAX_VARIABLES, || format!("there are more than the limit of {MAX_VARIABLES} variables"))
        .at_field(field)?;
    match variables.find(|name| field != "matrix" && spec.matrix.contains_key(*name)) {
        Some(name) => Err(Error::invalid(format!("{field}.{}", excerpt(name, 60)), "is in the matrix too")),
        None => Ok(()),
    }
}

/// Checks the spec's `parameter_sets`, and converts their values to text. A spec without any has one empty set.
fn parse_parameter_sets(spec: &TaskSpec) -> Result<Vec<JobParameters>> {
    let mut sets = Vec::new();
    for (index, set) in spec.parameter_sets.iter().enumerate() {
        let field = format!("parameter_sets[{index}]");
        check_variables(spec, &field, set.fields.keys())?;
        let mut parameters = JobParameters::new();
        for (name, value) in &set.fields {
            let text = parse_parameter_value(name, value).at_field(format_args!("{field}.{}", excerpt(name, 60)))?;
            parameters.insert(name.clone(), text);
        }
        sets.push(parameters);
    }
    Ok(if sets.is_empty() { vec![JobParameters::new()] } else { sets })
}

impl SweepParameters {
    pub fn from_spec(spec: &TaskSpec) -> Result<Self> {
        check_variables(spec, "matrix", spec.matrix.keys())?;
        let mut matrix = Vec::new();
        for (name, list) in &spec.matrix {
            let values = parse_parameter_values(name, list).at_field(format_args!("matrix.{}", excerpt(name, 60)))?;
            matrix.push((name.clone(), values));
        }

        let mut random_parameters = None;
        if let Some(search) = &spec.search {
            check_variables(spec, "search.parameters", search.parameters.keys())?;
            random_parameters = check_search(search).map_err(|error| error.under_field("search"))?;
        }
        let sets = match random_parameters {
            None => ParameterSets::Listed(parse_parameter_sets(spec)?),
            Some(random_parameters) if spec.parameter_sets.is_empty() => ParameterSets::Random(random_parameters),
            Some(_) => return Err(Error::invalid("parameter_sets", "give these or `search.parameters`, not both")),
        };
        Ok(Self { sets, matrix })
    }

    /// Returns the parameters of a spec that makes a single job.
    pub fn for_one_job(parameters: JobParameters) -> Self {
        Self { sets: ParameterSets::Listed(vec![parameters]), matrix: Vec::new() }
    }

    /// Returns the number of jobs, capped at `u64::MAX`.
    pub fn job_count(&self) -> u64 {
        let set_count = match &self.sets {
            ParameterSets::Listed(sets) => sets.len() as u64,
            ParameterSets::Random(random_parameters) => random_parameters.trials,
        };
        self.matrix.iter().fold(set_count, |count, (_, values)| count.saturating_mul(values.len() as u64))
    }

    /// Returns the parameters of the job with the given number, counting from 0. From one job to the next, the matrix's
    /// variable whose name sorts last changes fastest, and the set of parameters changes slowest.
    pub fn job_parameters(&self, mut number: u64) -> JobParameters {
        let mut parameters = JobParameters::new();
        for (name, values) in self.matrix.iter().rev() {
            let value_count = values.len() as u64;
            parameters.insert(name.clone(), values[(number % value_count) as usize].clone());
            number /= value_count;
        }
        parameters.extend(match &self.sets {
            ParameterSets::Listed(sets) => sets[number as usize].clone(),
            ParameterSets::Random(random_parameters) => random_parameters.draw(number),
        });
        parameters
    }
}

/// Names a job of a sweep after the sweep and the job's own values, such as `train LR=0.1 SEED=2`.
pub(crate) fn sweep_job_name(name: &str, values: &JobParameters) -> String {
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
        let matrix = SweepParameters::from_spec(&message_from_json(
            json!({"matrix": {"LR": [0.1, "1e-5"], "SEED": [1, true, "a\nb"]}}),
        ))
        .unwrap();
        let names =
            Vec::from_iter((0..matrix.job_count()).map(|number| sweep_job_name("t", &matrix.job_parameters(number))));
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
    fn each_listed_set_runs_with_each_combination_of_the_matrix() {
        let spec = json!({"parameter_sets": [{"A": 1, "B": "x"}, {"A": 2}], "matrix": {"SEED": [7, 8]}});
        let sweep = SweepParameters::from_spec(&message_from_json(spec)).unwrap();

        let names = (0..sweep.job_count()).map(|number| sweep_job_name("t", &sweep.job_parameters(number)));
        assert_eq!(Vec::from_iter(names), ["t A=1 B=x SEED=7", "t A=1 B=x SEED=8", "t A=2 SEED=7", "t A=2 SEED=8"]);
    }

    #[test]
    fn a_variable_cannot_get_its_values_from_two_fields() {
        let search = json!({"trials": 1, "parameters": {"A": {"choice": [1]}}});
        for (spec, message) in [
            (json!({"matrix": {"A": [1]}, "parameter_sets": [{"A": 2}]}), "parameter_sets[0].A: is in the matrix too"),
            (json!({"matrix": {"A": [1]}, "search": search}), "search.parameters.A: is in the matrix too"),
            (json!({"parameter_sets": [{"B": 2}], "search": search}), "parameter_sets: give these or"),
        ] {
            let error = check_sweep_fields(&message_from_json(spec)).unwrap_err().to_string();
            assert!(error.starts_with(message), "{error}");
        }
    }

    #[test]
    fn a_matrix_with_a_bad_name_or_bad_values_is_refused_and_a_vast_matrix_is_only_counted() {
        for values in [json!({"A": []}), json!({"A": [[1]]}), json!({"A": [null]}), json!({"1 A": [1]})] {
            assert!(SweepParameters::from_spec(&message_from_json(json!({"matrix": values}))).is_err());
        }
        let vast = serde_json::Map::from_iter((0..64).map(|number| (format!("V{number}"), json!([1, 2, 3]))));
        assert_eq!(
            SweepParameters::from_spec(&message_from_json(json!({"matrix": vast}))).unwrap().job_count(),
            u64::MAX
        );
    }
}
