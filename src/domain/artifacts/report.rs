//! What replicas report: finding it in their output, checking it, and reducing the values of several to one.

use std::collections::BTreeMap;

use memchr::{memchr, memmem};
use serde::Deserialize;

use crate::{
    domain::{
        Error, Result,
        base::error::{AtField, require},
        excerpt, quoted,
        spec::check_single_line,
    },
    proto::Report,
};

pub const REPORT_TOKEN_VARIABLE: &str = "YARD_REPORT_TOKEN";
pub const REPORT_ADDRESS_VARIABLE: &str = "YARD_REPORT_ADDRESS";
/// It need not start its line: a progress bar or a launcher's label may stand before it.
const REPORT_MARKER: &[u8] = b"YARD_REPORT";
/// Of spaces and colons between that and the brace.
const MAX_GAP_AFTER_MARKER: usize = 4;
const MAX_LINE_BYTES: usize = 64 << 10;
pub const MAX_METRIC_NAMES: usize = 256;
/// So that JSON's numbers hold it, and no difference of two overflows.
const MAX_STEP: i64 = 1 << 53;

/// These numbers are stored.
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

    pub fn from_number(number: i32) -> Self {
        Self::ALL.into_iter().find(|known| *known as i32 == number).unwrap_or_default()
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
        let known = Self::ALL.into_iter().find(|known| known.as_str() == word);
        known.ok_or_else(|| format!("{} is not one of average, sum, minimum, maximum", quoted(text)))
    }
}

/// The values of one name at one step, as far as they have come.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct ReducedMetric {
    pub value: f64,
    pub weight: f64,
    pub replica_count: i32,
}

impl ReducedMetric {
    /// NaN spreads, so that a divergence shows. An average leaves out what has no weight, unless nothing has.
    pub fn with_value(self, how: Reduction, value: f64, weight: f64) -> Self {
        let mix = |ours: f64, theirs: f64| match ours + theirs {
            _ if value == self.value => value,
            all => (self.value * ours + value * theirs) / all,
        };
        let value = match how {
            _ if self.replica_count == 0 => value,
            Reduction::Average => match (self.weight > 0.0, weight > 0.0) {
                (true, true) => mix(self.weight, weight),
                (true, false) => self.value,
                (false, true) => value,
                (false, false) => mix(self.replica_count.into(), 1.0),
            },
            _ if self.value.is_nan() || value.is_nan() => f64::NAN,
            Reduction::Sum => self.value + value,
            Reduction::Minimum => self.value.min(value),
            Reduction::Maximum => self.value.max(value),
        };
        Self { value, weight: self.weight + weight, replica_count: self.replica_count + 1 }
    }
}

impl Report {
    pub fn check(&self) -> Result<()> {
        let step = self.step.ok_or_else(|| Error::invalid("step", "is missing"))?;
        require((0..=MAX_STEP).contains(&step), || format!("must be from 0 to {MAX_STEP}")).at_field("step")?;
        require(self.metrics.len().max(self.reduce.len()) <= MAX_METRIC_NAMES, || {
            format!("there are more than the limit of {MAX_METRIC_NAMES}")
        })
        .at_field("metrics")?;
        require(!self.metrics.is_empty() || !self.checkpoint.is_empty(), || "give some, or a `checkpoint`".into())
            .at_field("metrics")?;
        for name in self.metrics.keys() {
            require(!name.is_empty(), || "a name is empty".into())
                .and_then(|()| check_single_line(name, 128))
                .at_field("metrics")?;
        }
        for (name, how) in &self.reduce {
            Reduction::parse(how).at_field(format_args!("reduce.{}", excerpt(name, 60)))?;
        }
        require((0.0..=1e18).contains(&self.batches()), || "must be from 0 to 1e18".into()).at_field("batches")?;
        check_single_line(&self.checkpoint, 1024).at_field("checkpoint")
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ReportLine {
    step: Option<f64>,
    /// JavaScript writes NaN as null.
    #[serde(default)]
    metrics: BTreeMap<String, Option<f64>>,
    batches: Option<f64>,
    #[serde(default)]
    reduce: BTreeMap<String, String>,
    checkpoint: Option<String>,
}

/// As JSON5, since Python writes NaN and Infinity bare.
fn parse_report_line(json: &[u8]) -> Result<Report, String> {
    require(json.len() <= MAX_LINE_BYTES, || "it is longer than the limit of 64Ki".into())?;
    // What follows it on its line may be another process's.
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

fn skip_marker(text: &[u8]) -> &[u8] {
    let after = &text[REPORT_MARKER.len()..];
    &after[after.iter().take(MAX_GAP_AFTER_MARKER).take_while(|byte| b" \t:".contains(byte)).count()..]
}

/// The reports that end in `output`, or why each is none. `pending` carries from one call to the next what may be the
/// beginning of another.
pub fn scan_for_reports(pending: &mut Vec<u8>, output: &[u8], is_last: bool) -> Vec<Result<Report, String>> {
    let all = [pending.as_slice(), output].concat();
    let (mut rest, mut found) = (all.as_slice(), Vec::new());
    while let Some(start) = memmem::find(rest, REPORT_MARKER) {
        let line = skip_marker(&rest[start..]);
        if line.first().map_or(is_last, |first| *first != b'{') {
            rest = line;
            continue;
        }
        let Some(end) = memchr(b'\n', line).or((is_last || line.len() > MAX_LINE_BYTES).then_some(line.len())) else {
            *pending = rest[start..].to_vec();
            return found;
        };
        // Processes that share an output may each write their text before either writes its line end.
        let end = memmem::find_iter(&line[..end], REPORT_MARKER)
            .find(|next| skip_marker(&line[*next..]).starts_with(b"{"))
            .unwrap_or(end);
        found.push(parse_report_line(&line[..end]).map_err(|why| format!("a YARD_REPORT line was left out: {why}")));
        rest = &line[end..];
    }
    let begun = (1..REPORT_MARKER.len()).rev().find(|length| rest.ends_with(&REPORT_MARKER[..*length]));
    *pending = REPORT_MARKER[..begun.unwrap_or(0)].to_vec();
    found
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
        for (how, values, expected) in cases {
            let reduced = values
                .iter()
                .fold(ReducedMetric::default(), |sum, (value, weight)| sum.with_value(how, *value, *weight));
            assert_eq!(reduced.value.to_string(), expected.to_string(), "{how:?} of {values:?}");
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
        assert!(matches!(found.as_slice(), [Err(why)] if why.contains("64Ki")) && pending.is_empty());
        let deep = [REPORT_MARKER, b" {\"metrics\": {\"a\": ", &[b'['; 60_000], b"\n"].concat();
        assert!(matches!(scan_for_reports(&mut pending, &deep, false).as_slice(), [Err(_)]));
    }
}
