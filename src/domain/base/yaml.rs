//! How every YAML or JSON file is read: its limits, its errors, and its sizes and durations.

use std::{
    io::Read,
    num::NonZeroU32,
    path::{Path, PathBuf},
    str::FromStr,
    time::Duration,
};

use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error as _},
};
use serde_saphyr::{Spanned, UserMessageFormatter};

use super::{pasted_text, quantity, time};
use crate::domain::{excerpt, quoted};

pub const MAX_FILE_BYTES: usize = 1 << 20;

/// What to do about the parser's complaints.
const PARSER_ERROR_HINTS: [(&str, &str); 4] = [
    ("mapping values", "put text that has `: ` in quotes, or check the indentation"),
    ("expected mapping", "write `key: value` pairs, with a space after the colon"),
    ("tabs disallowed", "indent with spaces"),
    (r"`\u{0}'", "save the file as UTF-8"),
];

#[derive(Debug)]
pub struct YamlError {
    line: Option<u64>,
    problem: String,
    /// Whether `pasted_text` found this problem. If so, it is reported instead of the parser's errors, which follow
    /// from it.
    pub is_root_cause: bool,
}

impl From<pasted_text::PastedTextFault> for YamlError {
    fn from(fault: pasted_text::PastedTextFault) -> Self {
        Self { line: Some(fault.line), problem: fault.problem, is_root_cause: true }
    }
}

impl YamlError {
    /// In the form `job.yaml:3: the problem`.
    pub fn format_with_file_name(&self, name: &str) -> String {
        format!("{name}{}: {}", self.line.map(|line| format!(":{line}")).unwrap_or_default(), self.problem)
    }
}

impl From<serde_saphyr::Error> for YamlError {
    fn from(error: serde_saphyr::Error) -> Self {
        let problem = match error.original_error() {
            serde_saphyr::Error::SerdeUnknownField { field, expected, .. } => unknown_key_message(field, expected),
            // The bytes are in memory, so only decoding them can fail.
            serde_saphyr::Error::IOError { .. } => "the file is not UTF-8 text; save it as that".into(),
            other => other.render_with_formatter(&UserMessageFormatter),
        };
        let problem = excerpt(problem.rsplit_once(" at line ").map_or(&problem, |(problem, _)| problem), 600);
        let hint =
            PARSER_ERROR_HINTS.iter().find(|(sign, _)| problem.contains(sign)).map(|(_, hint)| format!("; {hint}"));
        Self {
            line: error.location().map(|at| at.line()),
            problem: problem + &hint.unwrap_or_default(),
            is_root_cause: false,
        }
    }
}

/// Reads settings, of which an empty file has none. A problem starts with the path of its key.
pub fn read_settings<T: DeserializeOwned + Default>(file: impl Read) -> Result<T, YamlError> {
    let mut track = serde_path_to_error::Track::new();
    let settings = parse_document(file, false, |from| {
        Option::deserialize(serde_path_to_error::Deserializer::new(from, &mut track))
    });
    settings.map(Option::unwrap_or_default).map_err(|error| {
        match track.path().to_string().trim_end_matches(['.', '?']) {
            "" => error,
            _ if error.is_root_cause => error,
            key => YamlError { problem: format!("{}: {}", excerpt(key, 200), error.problem), ..error },
        }
    })
}

/// Reads one document from `file`, in UTF-8 or with a byte-order mark in UTF-16.
pub fn read_document<T>(
    file: impl Read,
    with: impl for<'de, 'e> FnOnce(serde_saphyr::Deserializer<'de, 'e>) -> Result<T, serde_saphyr::Error>,
) -> Result<T, YamlError> {
    parse_document(file, true, with)
}

/// Where `with` does not know which type to expect, `yes` and `no` must stay text.
fn parse_document<T>(
    file: impl Read,
    strict_booleans: bool,
    with: impl for<'de, 'e> FnOnce(serde_saphyr::Deserializer<'de, 'e>) -> Result<T, serde_saphyr::Error>,
) -> Result<T, YamlError> {
    let whole_file = |problem| YamlError { line: None, problem, is_root_cause: false };
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(|error| whole_file(error.to_string()))?;
    if bytes.len() > MAX_FILE_BYTES {
        return Err(whole_file("the file is larger than the limit of 1Mi".into()));
    }
    let options = serde_saphyr::options! {
        strict_booleans: strict_booleans,
        null_as_string: true,
        with_snippet: false,
        budget: serde_saphyr::budget! {
            max_depth: 32,
            max_aliases: 10_000,
            max_total_scalar_bytes: 4 * MAX_FILE_BYTES,
            enforce_alias_anchor_ratio: false,
        },
        alias_limits: serde_saphyr::alias_limits! { max_total_replayed_events: 100_000 },
    };
    // Bytes that are no text are left for the parser to refuse.
    let mut text = String::new();
    let _ = encoding_rs_io::DecodeReaderBytes::new(bytes.as_slice()).read_to_string(&mut text);
    let text = text.trim_start_matches('\u{feff}');
    if let Some(fault) = pasted_text::find_fault_in_json(text) {
        return Err(fault.into());
    }
    serde_saphyr::with_deserializer_from_reader_with_options(bytes.as_slice(), options, with).map_err(|error| {
        let error = YamlError::from(error);
        pasted_text::find_fault_near_line(text, error.line.unwrap_or(1)).map_or(error, YamlError::from)
    })
}

/// A scalar's text. To YAML, the quotes that a word processor or a web page has made are part of that.
pub fn scalar_text(scalar: Spanned<String>) -> Result<String, String> {
    let Spanned { value, defined, .. } = scalar;
    let is_bare = defined.span().len() == value.chars().count() as u64;
    let is_curly =
        [('“', '”'), ('‘', '’')].iter().any(|(open, close)| value.starts_with(*open) && value.ends_with(*close));
    if is_bare && is_curly {
        Err(format!("{} is in curly quotes; write straight ones", excerpt(&value, 60)))
    } else {
        Ok(value)
    }
}

pub fn path<'de, D: Deserializer<'de>>(from: D) -> Result<PathBuf, D::Error> {
    scalar_text(Deserialize::deserialize(from)?).map(PathBuf::from).map_err(D::Error::custom)
}

pub fn some_path<'de, D: Deserializer<'de>>(from: D) -> Result<Option<PathBuf>, D::Error> {
    let path = Option::deserialize(from)?.map(scalar_text).transpose().map_err(D::Error::custom)?;
    Ok(path.map(PathBuf::from))
}

pub fn size<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    match quantity::parse_bytes(&String::deserialize(from)?) {
        Ok(0) => Err(D::Error::custom("the size must be more than 0")),
        size => size.map_err(D::Error::custom),
    }
}

pub fn some_size<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    size(from).map(Some)
}

pub fn duration<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    Some(duration_or_zero(from)?)
        .filter(|duration| !duration.is_zero())
        .ok_or_else(|| D::Error::custom("the duration must be more than 0"))
}

pub fn some_duration<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    duration(from).map(Some)
}

pub fn duration_or_zero<'de, D: Deserializer<'de>>(from: D) -> Result<Duration, D::Error> {
    time::parse_duration(&String::deserialize(from)?).map_err(D::Error::custom)
}

/// A folder as a file means it: from where that file is, or with `~` from `home`.
pub fn resolve_relative_to_file(file: &Path, folder: &Path, home: Option<PathBuf>) -> PathBuf {
    match (folder.strip_prefix("~"), home) {
        (Ok(below), Some(home)) => home.join(below),
        _ => file.parent().unwrap_or(file).join(folder),
    }
}

/// Reads `2`, and also the `2.0` that some programs write.
pub fn parse_whole_number<T: FromStr>(text: &str) -> Option<T> {
    let text = text.trim();
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}

pub fn count<'de, D: Deserializer<'de>>(from: D) -> Result<u16, D::Error> {
    let text = String::deserialize(from)?;
    parse_whole_number(&text)
        .ok_or_else(|| D::Error::custom(format!("{} is not a whole number from 0 to 65535", quoted(&text))))
}

pub fn positive<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    let text = String::deserialize(from)?;
    let count = parse_whole_number::<NonZeroU32>(&text).map(|count| count.get().into());
    count.ok_or_else(|| D::Error::custom(format!("{} is not a whole number from 1 to {}", quoted(&text), u32::MAX)))
}

pub fn some_positive<'de, D: Deserializer<'de>>(from: D) -> Result<Option<u64>, D::Error> {
    positive(from).map(Some)
}

/// Says that `key` is not among `known`, and which of them is nearest.
pub fn unknown_key_message(key: &str, known: &[&str]) -> String {
    if key.starts_with('\u{a0}') {
        return "the line is indented with no-break spaces; use plain ones".into();
    }
    let distance = |name: &&&str| strsim::normalized_damerau_levenshtein(&key.to_lowercase(), name);
    let nearest = known.iter().max_by(|a, b| distance(a).total_cmp(&distance(b)));
    match nearest.filter(|nearest| distance(nearest) >= 0.5 || key.starts_with(**nearest) || nearest.starts_with(key)) {
        Some(nearest) => format!("unknown key; did you mean `{nearest}`?"),
        None => format!("unknown key; the keys here are {}", known.join(", ")),
    }
}
