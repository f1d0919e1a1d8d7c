//! This module finds the metric reports in a replica's output, checks them, and combines the values that several
//! replicas report into one value.
//!
//! A replica reports by printing a line such as `YARD_REPORT {"step": 1, "metrics": {"loss": 0.5}}`. The output arrives
//! in chunks that may be cut anywhere, so the scanner carries an unfinished report over to the next chunk.

use std::collections::BTreeMap;

use memchr::{memchr, memmem};
use serde::Deserialize;

use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            text::check_single_line,
        },
        excerpt, quoted,
    },
    proto::Report,
};

/// The variable that gives a job's replica the token with which it can send reports through the API.
pub const REPORT_TOKEN_VARIABLE: &str = "YARD_REPORT_TOKEN";
/// The variable that gives a job's replica the server address to which it can send reports.
pub const REPORT_ADDRESS_VARIABLE: &str = "YARD_REPORT_ADDRESS";
/// The word that introduces a report. It need not start its line: a progress bar or a label may come before it.
pub const REPORT_MARKER: &[u8] = b"YARD_REPORT";
/// The most spaces, tabs and colons between the marker and the opening brace.
pub const MAX_GAP_AFTER_MARKER: usize = 4;
const MAX_LINE_BYTES: usize = 64 << 10;
pub const MAX_METRIC_NAMES: usize = 256;
/// The highest step that a report may have. A JSON number holds every step up to this limit exactly, and the difference
/// of two steps cannot overflow.
const MAX_STEP: i64 = 1 << 53;

/// How the values that several replicas report for one metric and step are combined. The numbers are stored, so they
/// must not change.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub enum Reduction {
    #[default]
    Average = 0,
    Sum = 1,
    Minimum = 2,
    Maximum = 3,
}

impl Reduction {
    const ALL: [Self; 4] = [Self::Average, Self::Sum, Self::Minimum, Self::Maximum];

    /// Converts a stored number. An unknown number counts as the default.
    pub fn from_number(number: i32) -> Self {
        Self::ALL.into_iter().find(|reduction| *reduction as i32 == number).unwrap_or_default()
    }

    pub fn as_str(self) -> &'static str {
        ["average", "sum", "minimum", "maximum"][self as usize]
    }

    pub fn parse(text: &str) -> Result<Self, String> {
        let word = match text {
            "mean" | "avg" => "average",
            "min" => "minimum",
            "max" => "maximum",
            word => word,
        };
        let reduction = Self::ALL.into_iter().find(|reduction| reduction.as_str() == word);
        reduction.ok_or_else(|| format!("{} is not one of average, sum, minimum, maximum", quoted(text)))
    }
}

/// The combined value of one metric at one step, over the replicas that have reported it so far.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct ReducedMetric {
    pub value: f64,
    /// The sum of the weights of the reported values. A value's weight is the `batches` of its report.
    pub weight: f64,
    pub replica_count: i32,
}

impl ReducedMetric {
    /// Combines one more replica's `value` into the metric.
    ///
    /// A NaN value makes the result NaN, so that diverged training is noticed. An average leaves out the values whose
    /// weight is 0, unless all weights are 0.
    pub fn with_value(self, reduction: Reduction, value: f64, weight: f64) -> Self {
        let weighted_average = |old_weight: f64, new_weight: f64| {
            // Equal values must not pick up a rounding error.
            if value == self.value {
                return value;
            }
            (self.value * old_weight + value * new_weight) / (old_weight + new_weight)
        };
        let reduced = match reduction {
            _ if self.replica_count == 0 => value,
            Reduction::Average => match (self.weight > 0.0, weight > 0.0) {
                (true, true) => weighted_average(self.weight, weight),
                (true, false) => self.value,
                (false, true) => value,
                (false, false) => weighted_average(self.replica_count.into(), 1.0),
            },
            _ if self.value.is_nan() || value.is_nan() => f64::NAN,
            Reduction::Sum => self.value + value,
            Reduction::Minimum => self.value.min(value),
            Reduction::Maximum => self.value.max(value),
        };
        Self { value: reduced, weight: self.weight + weight, replica_count: self.replica_count + 1 }
    }
}

impl Report {
    /// Checks the report's step, metric names, reductions, batch count and checkpoint path.
    pub fn check(&self) -> Result<()> {
        let step = self.step.ok_or_else(|| Error::invalid("step", "is missing"))?;
        require((0..=MAX_STEP).contains(&step), || format!("must be from 0 to {MAX_STEP}")).at_field("step")?;

        require(self.metrics.len().max(self.reduce.len()) <= MAX_METRIC_NAMES, || {
            format!("there are more than the limit of {MAX_METRIC_NAMES} metrics")
        })
        .at_field("metrics")?;
        require(!self.metrics.is_empty() || !self.checkpoint.is_empty(), || {
            "give at least one metric, or a `checkpoint`".into()
        })
        .at_field("metrics")?;
        for name in self.metrics.keys() {
            require(!name.is_empty(), || "a name is empty".into())
                .and_then(|()| check_single_line(name, 128))
                .at_field("metrics")?;
        }
        for (name, reduction) in &self.reduce {
            Reduction::parse(reduction).at_field(format_args!("reduce.{}", excerpt(name, 60)))?;
        }

        require((0.0..=1e18).contains(&self.batches()), || "must be from 0 to 1e18".into()).at_field("batches")?;
        check_single_line(&self.checkpoint, 1024).at_field("checkpoint")
    }
}

/// The JSON object that follows the marker.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ReportLine {
    step: Option<f64>,
    /// The value of each metric. `None` stands for NaN, which JavaScript writes as null.
    #[serde(default)]
    metrics: BTreeMap<String, Option<f64>>,
    batches: Option<f64>,
    #[serde(default)]
    reduce: BTreeMap<String, String>,
    checkpoint: Option<String>,
}

/// Parses and checks the text after a marker. The text is read as JSON5, because Python writes a bare NaN or Infinity.
fn parse_report_line(json: &[u8]) -> Result<Report, String> {
    require(json.len() <= MAX_LINE_BYTES, || "the line is longer than the limit of 64Ki".into())?;
    // Text after the object is ignored, because another process may have written it.
    let line: ReportLine =
        serde_path_to_error::deserialize(&mut json5::Deserializer::from_str(&String::from_utf8_lossy(json)))
            .map_err(|error| excerpt(&error.to_string(), 200))?;
    require(line.step.is_none_or(|step| step.fract() == 0.0), || "step: must be a whole number".into())?;

    let report = Report {
        step: line.step.map(|step| step as i64),
        metrics: line.metrics.into_iter().map(|(name, value)| (name, value.unwrap_or(f64::NAN))).collect(),
        batches: line.batches,
        reduce: line.reduce,
        checkpoint: line.checkpoint.unwrap_or_default(),
    };
    report.check().map(|()| report).map_err(|error| error.to_string())
}

/// Returns `text` without the marker that it starts with, and without the spaces, tabs and colons after the marker.
fn skip_marker(text: &[u8]) -> &[u8] {
    let after_marker = &text[REPORT_MARKER.len()..];
    let gap = after_marker.iter().take(MAX_GAP_AFTER_MARKER).take_while(|byte| b" \t:".contains(byte)).count();
    &after_marker[gap..]
}

/// Returns each report that ends in this chunk of `output`, or a warning for each malformed report.
///
/// `pending` carries what may be the beginning of a report from one call to the next. `is_last` says that no more
/// output follows.
pub fn scan_for_reports(pending: &mut Vec<u8>, output: &[u8], is_last: bool) -> Vec<Result<Report, String>> {
    let buffer = [pending.as_slice(), output].concat();
    let mut rest = buffer.as_slice();
    let mut reports = Vec::new();
    while let Some(start) = memmem::find(rest, REPORT_MARKER) {
        let line = skip_marker(&rest[start..]);
        let may_be_report = match line.first() {
            Some(first) => *first == b'{',
            None => !is_last,
        };
        if !may_be_report {
            rest = line;
            continue;
        }

        let line_end = match memchr(b'\n', line) {
            Some(newline) => newline,
            None if is_last || line.len() > MAX_LINE_BYTES => line.len(),
            None => {
                *pending = rest[start..].to_vec();
                return reports;
            }
        };
        // Two reports can be on one line: processes that share an output may each write their text before either
        // writes its newline.
        let report_end = memmem::find_iter(&line[..line_end], REPORT_MARKER)
            .find(|next_marker| skip_marker(&line[*next_marker..]).starts_with(b"{"))
            .unwrap_or(line_end);
        let report = parse_report_line(&line[..report_end]);
        reports.push(report.map_err(|problem| format!("a YARD_REPORT line was left out: {problem}")));
        rest = &line[report_end..];
    }

    // The chunk may end in the middle of a marker.
    let partial_length = (1..REPORT_MARKER.len()).rev().find(|length| rest.ends_with(&REPORT_MARKER[..*length]));
    *pending = REPORT_MARKER[..partial_length.unwrap_or(0)].to_vec();
    reports
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_reduction_treats_nan_and_missing_weight_as_documented() {
        let nan = f64::NAN;
        let cases: [(_, &[_], _); 10] = [
            (Reduction::Average, &[(1.0, 1.0), (4.0, 2.0), (7.0, 1.0)], 4.0),
            (Reduction::Average, &[(nan, 0.0), (2.0, 5.0), (9.0, 0.0)], 2.0),
            (Reduction::Average, &[(1.0, 0.0), (2.0, 0.0), (6.0, 0.0)], 3.0),
            (Reduction::Average, &[(1.0, 1.0), (nan, 1.0), (1.0, 1.0)], nan),
            (Reduction::Average, &[(0.1, 1.0), (0.1, 2.0), (0.1, 7.0)], 0.1),
            (Reduction::Sum, &[(1.0, 0.0), (2.0, 9.0)], 3.0),
            (Reduction::Minimum, &[(1.0, 1.0), (-2.0, 0.0)], -2.0),
            (Reduction::Minimum, &[(nan, 1.0), (1.0, 1.0)], nan),
            (Reduction::Maximum, &[(1.0, 1.0), (f64::INFINITY, 1.0)], f64::INFINITY),
            (Reduction::Maximum, &[(1.0, 1.0), (nan, 1.0)], nan),
        ];
        for (reduction, values, expected) in cases {
            let reduced = values.iter().fold(ReducedMetric::default(), |metric, (value, weight)| {
                metric.with_value(reduction, *value, *weight)
            });
            assert_eq!(reduced.value.to_string(), expected.to_string(), "{reduction:?} of {values:?}");
        }
    }

    #[test]
    fn the_same_reports_are_found_wherever_the_output_is_cut() {
        let output = b"\xff 50%\rYARD_REPORT {\"step\": 1, \"metrics\": {\"loss\": NaN}}\r\nYARD_REPORT is a word\n\
            YARD_REPORT {\"step\": 2.0, \"metrics\": {\"a\": -Infinity}}\
            YARD_REPORT {\"step\": 3, \"checkpoint\": \"YARD_REPORTS\"}rank 1\n\n\
            YARD_REPORT {\"step\": 4, \"loss\": 1}\nYARD_REPORT:  {\"step\": 5, \"metrics\": {\"a\": 1e-5}}";
        for size in 1..output.len() {
            let mut pending = Vec::new();
            let mut found =
                Vec::from_iter(output.chunks(size).flat_map(|chunk| scan_for_reports(&mut pending, chunk, false)));
            found.extend(scan_for_reports(&mut pending, b"", true));
            let steps = Vec::from_iter(found.iter().map(|report| report.as_ref().ok().map(Report::step)));
            assert_eq!(steps, [Some(1), Some(2), Some(3), None, Some(5)], "in chunks of {size}: {found:?}");
        }
    }

    #[test]
    fn a_line_that_is_endless_or_deep_costs_one_warning_and_no_memory() {
        let mut pending = Vec::new();
        let found = scan_for_reports(&mut pending, &[REPORT_MARKER, b"{", &[b' '; MAX_LINE_BYTES]].concat(), false);
        assert!(matches!(found.as_slice(), [Err(problem)] if problem.contains("64Ki")) && pending.is_empty());
        let deep = [REPORT_MARKER, b" {\"metrics\": {\"a\": ", &[b'['; 60_000], b"\n"].concat();
        assert!(matches!(scan_for_reports(&mut pending, &deep, false).as_slice(), [Err(_)]));
    }
}
