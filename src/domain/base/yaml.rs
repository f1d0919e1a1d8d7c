//! This module reads every YAML or JSON file: specs, the server's configuration and other settings.
//!
//! It bounds what a file can cost to parse, and rewords the parser's errors so that they say what to do. It also has
//! the functions that settings name in `#[serde(deserialize_with)]` for sizes, durations, counts and paths.

use std::{
    collections::BTreeMap,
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

/// Pairs of a phrase in the parser's error and the advice to append to that error.
const PARSER_ERROR_HINTS: [(&str, &str); 4] = [
    ("mapping values", "put text that has `: ` in quotes, or check the indentation"),
    ("expected mapping", "write `key: value` pairs, with a space after the colon"),
    ("tabs disallowed", "indent with spaces"),
    (r"`\u{0}'", "save the file as UTF-8"),
];

/// A problem with a file, and the line that it is on, if that is known.
#[derive(Debug)]
pub struct YamlError {
    line: Option<u64>,
    problem: String,
    /// Whether `pasted_text` found this problem. Such a problem causes the parser's errors, so it is reported instead
    /// of them.
    pub is_root_cause: bool,
}

impl From<pasted_text::PastedTextFault> for YamlError {
    fn from(fault: pasted_text::PastedTextFault) -> Self {
        Self { line: Some(fault.line), problem: fault.problem, is_root_cause: true }
    }
}

impl YamlError {
    /// Formats the error as `job.yaml:3: the problem`.
    pub fn format_with_file_name(&self, name: &str) -> String {
        match self.line {
            Some(line) => format!("{name}:{line}: {}", self.problem),
            None => format!("{name}: {}", self.problem),
        }
    }
}

impl From<serde_saphyr::Error> for YamlError {
    fn from(error: serde_saphyr::Error) -> Self {
        let problem = match error.original_error() {
            serde_saphyr::Error::SerdeUnknownField { field, expected, .. } => unknown_key_message(field, expected),
            // The bytes are in memory, so only decoding them can fail.
            serde_saphyr::Error::IOError { .. } => "the file is not UTF-8 text; save it as UTF-8".into(),
            other => other.render_with_formatter(&UserMessageFormatter),
        };
        // The parser's own mention of the line is cut off, because the line is reported separately.
        let problem = excerpt(problem.rsplit_once(" at line ").map_or(&problem, |(problem, _)| problem), 600);
        let hint =
            PARSER_ERROR_HINTS.iter().find(|(phrase, _)| problem.contains(phrase)).map(|(_, hint)| format!("; {hint}"));
        Self {
            line: error.location().map(|location| location.line()),
            problem: problem + &hint.unwrap_or_default(),
            is_root_cause: false,
        }
    }
}

/// Reads a file of settings. An empty file gives the defaults. An error's text starts with the path of the bad key.
pub fn read_settings<T: DeserializeOwned + Default>(file: impl Read) -> Result<T, YamlError> {
    let mut track = serde_path_to_error::Track::new();
    let settings = parse_document(file, false, |deserializer| {
        Option::deserialize(serde_path_to_error::Deserializer::new(deserializer, &mut track))
    });
    settings.map(Option::unwrap_or_default).map_err(|error| {
        match track.path().to_string().trim_end_matches(['.', '?']) {
            "" => error,
            _ if error.is_root_cause => error,
            key => YamlError { problem: format!("{}: {}", excerpt(key, 200), error.problem), ..error },
        }
    })
}

/// Reads one document from `file` with `deserialize`. The file is in UTF-8, or in UTF-16 with a byte-order mark.
pub fn read_document<T>(
    file: impl Read,
    deserialize: impl for<'de, 'e> FnOnce(serde_saphyr::Deserializer<'de, 'e>) -> Result<T, serde_saphyr::Error>,
) -> Result<T, YamlError> {
    parse_document(file, true, deserialize)
}

/// Parses `file` within the limits on size, depth and aliases.
///
/// `strict_booleans` keeps `yes` and `no` as text, which is needed where `deserialize` does not know which type to
/// expect.
fn parse_document<T>(
    file: impl Read,
    strict_booleans: bool,
    deserialize: impl for<'de, 'e> FnOnce(serde_saphyr::Deserializer<'de, 'e>) -> Result<T, serde_saphyr::Error>,
) -> Result<T, YamlError> {
    let file_error = |problem| YamlError { line: None, problem, is_root_cause: false };
    let mut bytes = Vec::new();
    file.take(MAX_FILE_BYTES as u64 + 1).read_to_end(&mut bytes).map_err(|error| file_error(error.to_string()))?;
    if bytes.len() > MAX_FILE_BYTES {
        return Err(file_error("the file is larger than the limit of 1Mi".into()));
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

    // Bytes that cannot be decoded are left for the parser to refuse.
    let mut text = String::new();
    let _ = encoding_rs_io::DecodeReaderBytes::new(bytes.as_slice()).read_to_string(&mut text);
    let text = text.trim_start_matches('\u{feff}');
    if let Some(fault) = pasted_text::find_fault_in_json(text) {
        return Err(fault.into());
    }

    serde_saphyr::with_deserializer_from_reader_with_options(bytes.as_slice(), options, deserialize).map_err(|error| {
        let error = YamlError::from(error);
        pasted_text::find_fault_near_line(text, error.line.unwrap_or(1)).map_or(error, YamlError::from)
    })
}

/// Returns a YAML scalar's text, but refuses text in curly quotes. Word processors and web pages make such quotes, and
/// YAML would take them as part of the value.
pub fn scalar_text(scalar: Spanned<String>) -> Result<String, String> {
    let Spanned { value, defined, .. } = scalar;
    // A scalar in straight quotes takes more characters in the file than its value has.
    let is_unquoted = defined.span().len() == value.chars().count() as u64;
    let has_curly_quotes =
        [('“', '”'), ('‘', '’')].iter().any(|(open, close)| value.starts_with(*open) && value.ends_with(*close));
    if is_unquoted && has_curly_quotes {
        Err(format!("{} is in curly quotes; write straight quotes", excerpt(&value, 60)))
    } else {
        Ok(value)
    }
}

/// Deserializes a path, and refuses one in curly quotes.
pub fn path<'de, D: Deserializer<'de>>(deserializer: D) -> Result<PathBuf, D::Error> {
    scalar_text(Deserialize::deserialize(deserializer)?).map(PathBuf::from).map_err(D::Error::custom)
}

/// Deserializes an optional [`path`].
pub fn some_path<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<PathBuf>, D::Error> {
    let path = Option::deserialize(deserializer)?.map(scalar_text).transpose().map_err(D::Error::custom)?;
    Ok(path.map(PathBuf::from))
}

/// Deserializes a size above zero, such as `16Gi`, into bytes.
pub fn size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    match quantity::parse_bytes(&String::deserialize(deserializer)?) {
        Ok(0) => Err(D::Error::custom("the size must be more than 0")),
        size => size.map_err(D::Error::custom),
    }
}

/// Deserializes a [`size`] into an optional field.
pub fn some_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    size(deserializer).map(Some)
}

/// Deserializes a duration above zero, such as `90m`.
pub fn duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    let duration = duration_or_zero(deserializer)?;
    if duration.is_zero() {
        return Err(D::Error::custom("the duration must be more than 0"));
    }
    Ok(duration)
}

/// Deserializes a [`duration`] into an optional field.
pub fn some_duration<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
    duration(deserializer).map(Some)
}

/// Deserializes a duration that may be zero.
pub fn duration_or_zero<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
    time::parse_duration(&String::deserialize(deserializer)?).map_err(D::Error::custom)
}

/// Resolves a `folder` that is named in `file`. A relative path starts in the file's own folder, and `~` is `home`.
pub fn resolve_relative_to_file(file: &Path, folder: &Path, home: Option<PathBuf>) -> PathBuf {
    match (folder.strip_prefix("~"), home) {
        (Ok(below_home), Some(home)) => home.join(below_home),
        _ => file.parent().unwrap_or(file).join(folder),
    }
}

/// Parses a whole number such as `2`, and also the `2.0` that some programs write.
pub fn parse_whole_number<T: FromStr>(text: &str) -> Option<T> {
    let text = text.trim();
    text.strip_suffix(".0").unwrap_or(text).parse().ok()
}

/// Deserializes a whole number from 0 to 65535.
pub fn count<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u16, D::Error> {
    let text = String::deserialize(deserializer)?;
    parse_whole_number(&text)
        .ok_or_else(|| D::Error::custom(format!("{} is not a whole number from 0 to 65535", quoted(&text))))
}

/// Deserializes a map of booleans, which may be quoted or capitalized, as Kubernetes writes a condition's status.
pub fn boolean_map<'de, D: Deserializer<'de>>(deserializer: D) -> Result<BTreeMap<String, bool>, D::Error> {
    let parse = |(key, text): (String, Option<String>)| match text.unwrap_or_default().to_lowercase().parse() {
        Ok(value) => Ok((key, value)),
        Err(_) => Err(D::Error::custom(format!("{} must be true or false", quoted(&key)))),
    };
    BTreeMap::<String, Option<String>>::deserialize(deserializer)?.into_iter().map(parse).collect()
}

/// Deserializes a whole number from 1 to `u32::MAX`.
pub fn positive<'de, D: Deserializer<'de>>(deserializer: D) -> Result<u64, D::Error> {
    let text = String::deserialize(deserializer)?;
    let count = parse_whole_number::<NonZeroU32>(&text).map(|count| count.get().into());
    count.ok_or_else(|| D::Error::custom(format!("{} is not a whole number from 1 to {}", quoted(&text), u32::MAX)))
}

/// Deserializes a [`positive`] number into an optional field.
pub fn some_positive<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    positive(deserializer).map(Some)
}

/// Builds the message for an unknown `key`. It suggests the most similar of the `valid_keys`, or lists all of them.
pub fn unknown_key_message(key: &str, valid_keys: &[&str]) -> String {
    if key.starts_with('\u{a0}') {
        return "the line is indented with no-break spaces; use plain spaces".into();
    }

    let similarity = |name: &str| strsim::normalized_damerau_levenshtein(&key.to_lowercase(), name);
    let is_likely_meant = |name: &str| similarity(name) >= 0.5 || key.starts_with(name) || name.starts_with(key);
    match valid_keys.iter().max_by(|a, b| similarity(a).total_cmp(&similarity(b))) {
        Some(nearest) if is_likely_meant(nearest) => format!("unknown key; did you mean `{nearest}`?"),
        _ => format!("unknown key; the keys here are {}", valid_keys.join(", ")),
    }
}
