//! This module checks the form of the fields that name a job's output: `log_dir`, `checkpoint_dir` and
//! `tensorboard.sources`.

use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            path,
            path::{RelativePath, is_url},
            text::check_single_line,
        },
    },
    proto::LogSource,
};

pub const MAX_TENSORBOARD_SOURCES: usize = 256;

/// Checks a `checkpoint_dir`, which is an absolute path, a relative path or a URL.
pub(super) fn check_checkpoint_dir(text: &str) -> Result<(), String> {
    require(!text.starts_with(['$', '~']), || {
        "`$` and `~` are not expanded; write a path such as /job/checkpoints".into()
    })?;
    if text.starts_with('/') || is_url(text) { check_log_dir(text) } else { RelativePath::parse(text).map(drop) }
}

/// Checks a log folder that a user wrote, which is an absolute path or a URL without a password.
pub(super) fn check_log_dir(text: &str) -> Result<(), String> {
    let Some((scheme, rest)) = text.split_once("://").filter(|_| is_url(text)) else {
        return path::parse_absolute(text).map(drop);
    };
    let has_password = rest.split('/').next().is_some_and(|host| host.contains('@') && host.contains(':'));
    require(!has_password, || "has a password in it; credentials belong in a Secret".into())?;
    require(!scheme.eq_ignore_ascii_case("file"), || "write the path without file://".into())?;
    check_single_line(text, 1024)
}

/// Checks the form of `tensorboard.sources`. Whether the jobs and storages exist is checked later.
pub fn check_tensorboard_sources(sources: &[LogSource]) -> Result<()> {
    require(sources.len() <= MAX_TENSORBOARD_SOURCES, || {
        format!("there are more than the limit of {MAX_TENSORBOARD_SOURCES} sources")
    })
    .at_field("tensorboard.sources")?;
    for (index, source) in sources.iter().enumerate() {
        check_source(source).map_err(|error| error.under_field(&source_field_path(index)))?;
    }
    Ok(())
}

fn check_source(source: &LogSource) -> Result<()> {
    check_single_line(source.name(), 1024).at_field("name")?;
    if source.sweep.is_some() {
        let has_only_sweep = LogSource { sweep: None, ..source.clone() } == LogSource::default();
        return require(has_only_sweep, || {
            "cannot be combined with other fields; a sweep's jobs are shown under their own names".into()
        })
        .at_field("sweep");
    }
    match (&source.job, &source.storage, &source.path) {
        (Some(_), None, None) => Ok(()),
        (Some(_), ..) => Err(Error::invalid("job", "cannot be combined with `storage` or `path`")),
        (None, Some(_), _) => RelativePath::parse(source.path()).map(drop).at_field("path"),
        (None, None, Some(path)) => check_log_dir(path).at_field("path"),
        (None, None, None) => Err(Error::invalid("path", "give a `job`, a `sweep`, a `path` or a `storage`")),
    }
}

/// Returns the field path that error messages use for the TensorBoard source with the given index.
pub fn source_field_path(index: usize) -> String {
    format!("tensorboard.sources[{index}]")
}
