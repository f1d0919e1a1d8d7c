//! This module checks a spec's `search`, and draws the parameters of its trials. A trial is one job of the search.
//!
//! Each value is derived from a hash of the seed, the trial's number and the parameter's name. So a search always has
//! the same trials, and adding trials or parameters to a search changes none of the values that it had.

use std::collections::BTreeMap;

use prost_types::{ListValue, Value, value::Kind};
use sha2::{Digest, Sha256};

use super::{check_argument, check_env_name};
use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            text::check_single_line,
        },
        excerpt,
    },
    proto::{ParameterRange, Search},
};

const MAX_METRIC_NAME_BYTES: usize = 128;
const MAX_REDUCTION_FACTOR: i32 = 100;

/// A checked `ParameterRange`. Each pair is the lowest and the highest value.
enum Distribution {
    Choice(Vec<String>),
    Uniform(f64, f64),
    LogUniform(f64, f64),
    Integer(i64, i64),
}

/// The parameters that a search draws at random.
pub struct RandomParameters {
    /// How many sets of values the search draws.
    pub trials: u64,
    seed: i64,
    distributions: BTreeMap<String, Distribution>,
}

/// Checks one value of the parameter `name`, and converts it to the text that a job gets.
pub(super) fn parse_parameter_value(name: &str, value: &Value) -> Result<String, String> {
    check_env_name(name)?;
    match &value.kind {
        Some(Kind::StringValue(text)) => check_argument(text, name.len() + 1).map(|()| text.clone()),
        Some(Kind::NumberValue(number)) => Ok(number.to_string()),
        Some(Kind::BoolValue(flag)) => Ok(flag.to_string()),
        _ => Err("each value must be text, a number, true or false".to_owned()),
    }
}

/// Checks a list of values of the parameter `name`, and converts them to text.
pub(super) fn parse_parameter_values(name: &str, list: &ListValue) -> Result<Vec<String>, String> {
    require(!list.values.is_empty(), || "has no values, so there would be no job".into())?;
    list.values.iter().map(|value| parse_parameter_value(name, value)).collect()
}

fn parse_bounds<T: PartialOrd + Copy>(bounds: &[T]) -> Result<(T, T), String> {
    match *bounds {
        [low, high] if low <= high => Ok((low, high)),
        _ => Err("write the lowest and the highest value, in that order, such as [1, 8]".into()),
    }
}

fn parse_finite_bounds(bounds: &[f64]) -> Result<(f64, f64), String> {
    require(bounds.iter().all(|bound| bound.is_finite()), || "the bounds must be finite numbers".into())?;
    parse_bounds(bounds)
}

impl Distribution {
    fn parse(name: &str, range: &ParameterRange) -> Result<Self, String> {
        check_env_name(name)?;
        match (&range.choice, &range.uniform[..], &range.log_uniform[..], &range.integer[..]) {
            (Some(choices), [], [], []) => parse_parameter_values(name, choices).map(Self::Choice),
            (None, bounds @ [_, ..], [], []) => parse_finite_bounds(bounds).map(|(low, high)| Self::Uniform(low, high)),
            (None, [], bounds @ [_, ..], []) => {
                let (low, high) = parse_finite_bounds(bounds)?;
                require(low > 0.0, || "the bounds of log_uniform must be more than 0".into())?;
                Ok(Self::LogUniform(low, high))
            }
            (None, [], [], bounds @ [_, ..]) => parse_bounds(bounds).map(|(low, high)| Self::Integer(low, high)),
            _ => Err("give exactly one of choice, uniform, log_uniform and integer".into()),
        }
    }

    /// Turns 64 random bits into a value.
    fn draw(&self, random_bits: u64) -> String {
        let fraction = random_bits as f64 / u64::MAX as f64;
        let interpolate = |low: f64, high: f64| low * (1.0 - fraction) + high * fraction;
        let index_below = |count: u128| (u128::from(random_bits) * count) >> 64;
        match *self {
            Self::Choice(ref values) => values[index_below(values.len() as u128) as usize].clone(),
            Self::Uniform(low, high) => format_drawn_number(interpolate(low, high), low, high),
            Self::LogUniform(low, high) => format_drawn_number(interpolate(low.ln(), high.ln()).exp(), low, high),
            Self::Integer(low, high) => {
                (i128::from(low) + index_below(u128::from(high.abs_diff(low)) + 1) as i128).to_string()
            }
        }
    }
}

/// Formats a number that was drawn from `low` to `high`, so that it is easy to read and to type again.
///
/// The number gets four significant digits, or more if the range is narrow for the size of its numbers. So a narrow
/// range, such as 0.999 to 0.9999, still has hundreds of distinct values.
fn format_drawn_number(number: f64, low: f64, high: f64) -> String {
    let extra_digits = (number.abs() / (high - low)).log10().clamp(0.0, 12.0) as usize;
    let rounded = format!("{number:.*e}", 3 + extra_digits).parse().unwrap_or(number);
    f64::clamp(rounded, low, high).to_string()
}

/// Checks a search, and returns its random parameters if it has any.
pub(super) fn check_search(search: &Search) -> Result<Option<RandomParameters>> {
    check_single_line(search.metric(), MAX_METRIC_NAME_BYTES).at_field("metric")?;
    let needs_metric = search.early_stopping.is_some() || search.maximize.is_some();
    require(!needs_metric || !search.metric().is_empty(), || "name the metric by which trials are compared".into())
        .at_field("metric")?;
    if let Some(early_stopping) = &search.early_stopping {
        require(early_stopping.min_step() >= 1, || "give the first step at which to compare trials, from 1".into())
            .at_field("early_stopping.min_step")?;
        let is_in_range = |factor| (2..=MAX_REDUCTION_FACTOR).contains(&factor);
        require(early_stopping.reduction_factor.is_none_or(is_in_range), || {
            format!("write a whole number from 2 to {MAX_REDUCTION_FACTOR}")
        })
        .at_field("early_stopping.reduction_factor")?;
    }

    if search.parameters.is_empty() {
        return match (search.trials, search.seed) {
            (None, None) => Ok(None),
            _ => Err(Error::invalid("parameters", "name the parameters to draw, or leave out `trials` and `seed`")),
        };
    }
    require(search.trials() >= 1, || "say how many trials to draw, at least 1".into()).at_field("trials")?;
    let mut distributions = BTreeMap::new();
    for (name, range) in &search.parameters {
        let field = format!("parameters.{}", excerpt(name, 60));
        distributions.insert(name.clone(), Distribution::parse(name, range).at_field(field)?);
    }
    Ok(Some(RandomParameters { trials: search.trials().unsigned_abs().into(), seed: search.seed(), distributions }))
}

impl RandomParameters {
    /// Returns each parameter's value for the trial with this number.
    pub fn draw(&self, trial: u64) -> BTreeMap<String, String> {
        let draw_parameter = |(name, distribution): (&String, &Distribution)| {
            let hash = Sha256::digest(format!("{} {trial} {name}", self.seed));
            let random_bits = u64::from_be_bytes(std::array::from_fn(|index| hash[index]));
            (name.clone(), distribution.draw(random_bits))
        };
        self.distributions.iter().map(draw_parameter).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use serde_json::json;

    use super::*;
    use crate::domain::fixtures::message_from_json;

    /// Returns the first 1,000 values that a search with this seed draws from `range`.
    fn draw_values(seed: i64, range: serde_json::Value) -> Vec<String> {
        let search = message_from_json(json!({"trials": 1000, "seed": seed, "parameters": {"X": range}}));
        let parameters = check_search(&search).unwrap().unwrap();
        (0..1000).map(|trial| parameters.draw(trial).remove("X").unwrap()).collect()
    }

    #[test]
    fn real_numbers_stay_in_their_range_and_half_of_them_lie_below_its_middle() {
        for (range, low, middle, high) in [
            (json!({"uniform": [-1, 3]}), -1.0, 1.0, 3.0),
            (json!({"uniform": [0.999, 0.9999]}), 0.999, 0.99945, 0.9999),
            (json!({"uniform": [-1e308, 1e308]}), -1e308, 0.0, 1e308),
            (json!({"log_uniform": [1e-5, 1e-1]}), 1e-5, 1e-3, 1e-1),
        ] {
            let texts = draw_values(1, range);
            let numbers = Vec::from_iter(texts.iter().map(|text| text.parse::<f64>().unwrap()));

            assert!(numbers.iter().all(|number| (low..=high).contains(number)), "{numbers:?}");
            assert!((450..550).contains(&numbers.iter().filter(|number| **number < middle).count()), "{low}");
            assert!(BTreeSet::from_iter(texts).len() > 500, "{low}");
        }
    }

    #[test]
    fn every_choice_and_every_whole_number_is_drawn() {
        for (range, expected) in [
            (json!({"choice": [2, "adam", true]}), "2 adam true"),
            (json!({"integer": [-1, 2]}), "-1 0 1 2"),
            (json!({"uniform": [0, 0]}), "0"),
        ] {
            assert_eq!(Vec::from_iter(BTreeSet::from_iter(draw_values(1, range))).join(" "), expected);
        }
        assert!(
            draw_values(1, json!({"integer": [i64::MIN, i64::MAX]})).iter().all(|text| text.parse::<i64>().is_ok())
        );
    }

    #[test]
    fn only_the_same_seed_gives_the_same_values() {
        let draw_with_seed = |seed| draw_values(seed, json!({"uniform": [0, 1]}));
        assert_eq!(draw_with_seed(1), draw_with_seed(1));
        assert_ne!(draw_with_seed(1), draw_with_seed(2));
    }

    #[test]
    fn a_search_that_cannot_work_is_refused_with_its_field() {
        let with_range = |range| json!({"trials": 1, "parameters": {"X": range}});
        for (search, message) in [
            (with_range(json!({})), "parameters.X: give exactly one"),
            (with_range(json!({"choice": [1], "integer": [1, 2]})), "parameters.X: give exactly one"),
            (with_range(json!({"uniform": [2, 1]})), "parameters.X: write the lowest and the highest"),
            (with_range(json!({"uniform": [0, "Infinity"]})), "parameters.X: the bounds must be finite"),
            (with_range(json!({"log_uniform": [0, 1]})), "parameters.X: the bounds of log_uniform"),
            (json!({"parameters": {"X": {"choice": [1]}}}), "trials: say how many"),
            (json!({"trials": 3}), "parameters: name the parameters"),
            (json!({"early_stopping": {"min_step": 1}}), "metric: name the metric"),
            (json!({"metric": "loss", "early_stopping": {}}), "early_stopping.min_step"),
            (json!({"metric": "m", "early_stopping": {"min_step": 1, "reduction_factor": 1}}), "early_stopping.reduc"),
        ] {
            let error = check_search(&message_from_json(search)).map(drop).unwrap_err().to_string();
            assert!(error.starts_with(message), "{error}");
        }
    }
}
