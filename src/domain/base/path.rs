//! This module parses and compares paths on storages and in containers.
//!
//! Paths are compared by component, never as text, so `/data2` is not inside `/data`.

use std::fmt;

use sha2::{Digest, Sha256};

use super::{error::require, text::check_single_line};
use crate::domain::quoted;

/// The path in a pod of the task's job folder, which the spec's `job_path` names.
pub const JOB_DIR: &str = "/job";
/// The path in a pod of the task's work folder, which the spec's `work_path` names.
pub const WORK_DIR: &str = "/work";
/// The path in a pod of the task's data folder, which the spec's `data_path` names.
pub const DATA_DIR: &str = "/data";
/// The path in a pod of the uploaded code, if the task has no job folder.
pub const CODE_DIR: &str = "/code";
/// The folder in a pod for Marshalyard's own tools and mounts.
pub const YARD_DIR: &str = "/.yard";
/// The path of BusyBox in a pod that starts through Marshalyard's entrypoint, whatever the pod's image contains.
pub const BUSYBOX_PATH: &str = "/.yard/tools/busybox";

/// One of a task's paths, as resolved by the launcher, which runs tasks as pods or as local processes.
#[derive(Debug, Clone, PartialEq)]
pub struct ResolvedTaskPath {
    /// The path that the task is given.
    pub task_path: String,
    /// The same location, without the launcher's own symlinks.
    pub real_path: String,
}

/// A path that cannot leave the folder that it starts in. It is empty, or consists of names joined by single slashes.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RelativePath(String);

impl RelativePath {
    /// Parses and normalizes a relative path. Backslashes count as slashes.
    pub fn parse(text: &str) -> Result<Self, String> {
        let with_slashes = text.replace('\\', "/");
        let has_drive = matches!(with_slashes.as_bytes(), [letter, b':', b'/', ..] if letter.is_ascii_alphabetic());
        let is_absolute = has_drive || with_slashes.starts_with('/') || with_slashes.split('/').next() == Some("~");
        require(!is_absolute, || format!("{} is absolute; write a relative path, such as runs/first", quoted(text)))?;
        normalize_components(&with_slashes).map(Self)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns `base` with this path appended.
    pub fn joined_to(&self, base: &str) -> String {
        if self.is_empty() { base.to_owned() } else { format!("{}/{}", base.trim_end_matches('/'), self.0) }
    }

    /// Returns this path relative to the folder `home`. A path that does not start with `home` is taken to be relative
    /// to `home` already.
    pub fn relative_to(&self, home: &str) -> Self {
        Self(strip_folder_prefix(&self.0, home).unwrap_or(&self.0).to_owned())
    }
}

impl fmt::Display for RelativePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_empty() { "." } else { &self.0 })
    }
}

/// Drops the empty and `.` components of a path, and refuses `..` and names that are too long.
fn normalize_components(text: &str) -> Result<String, String> {
    check_single_line(text, 1024)?;
    let names: Vec<_> = text.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    require(!names.contains(&".."), || format!("{} has `..` in it, which could lead anywhere", quoted(text)))?;
    require(names.iter().all(|name| name.len() <= 255), || "has a name longer than the limit of 255 bytes".into())?;
    Ok(names.join("/"))
}

/// Parses an absolute path into its normal form, which has no `.` component and no doubled or trailing slash.
pub fn parse_absolute(text: &str) -> Result<String, String> {
    require(text.starts_with('/'), || format!("{} must start with /", quoted(text)))?;
    Ok(format!("/{}", normalize_components(text)?))
}

/// Parses an absolute path at which a volume may be mounted.
pub fn parse_mount_point(text: &str) -> Result<String, String> {
    let path = parse_absolute(text)?;
    let is_reserved = path == "/"
        || ["/proc", "/sys", "/dev", YARD_DIR].iter().any(|reserved| strip_folder_prefix(&path, reserved).is_some());
    require(!is_reserved, || format!("nothing can be mounted at {}", quoted(&path)))?;
    require(!path.contains(':'), || format!("{} has a colon, which Kubernetes does not allow", quoted(&path)))?;
    Ok(path)
}

/// Returns `path` relative to `folder`, or `None` if `path` is neither that folder nor inside it.
pub fn strip_folder_prefix<'a>(path: &'a str, folder: &str) -> Option<&'a str> {
    match path.strip_prefix(folder.trim_end_matches('/'))? {
        "" => Some(""),
        rest => rest.strip_prefix('/'),
    }
}

/// Returns the name of a user's home folder, which differs for every user even on a file system that ignores case.
///
/// A plain lower-case user name is used as it is. Any other name is simplified and gets a `~` and a hash. No plain name
/// has a `~`, so the two forms cannot collide.
pub fn home_folder_name(user: &str) -> String {
    let is_letter_or_digit = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_allowed = |c: char| is_letter_or_digit(c) || "._@-".contains(c);
    if user.starts_with(is_letter_or_digit)
        && user.ends_with(is_letter_or_digit)
        && user.chars().all(is_allowed)
        && user.len() <= 128
    {
        return user.to_owned();
    }
    let simplified: String =
        user.to_ascii_lowercase().chars().map(|c| if is_allowed(c) { c } else { '_' }).take(64).collect();
    format!("{}~{}", simplified.trim_start_matches(['.', '-']), hex::encode(&Sha256::digest(user)[..8]))
}

/// Whether `text` is a URL, such as `s3://bucket/logs`, and not a path.
pub fn is_url(text: &str) -> bool {
    text.split_once("://").is_some_and(|(scheme, _)| !scheme.is_empty() && scheme.chars().all(char::is_alphanumeric))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn paths_are_compared_by_component() {
        let in_home = |text| RelativePath::parse(text).unwrap().relative_to("al").joined_to("al");
        assert_eq!(["alice/x", "al/x", "al", "", "a..b"].map(in_home), ["al/alice/x", "al/x", "al", "al", "al/a..b"]);
        let on_data = |path| strip_folder_prefix(path, "/data");
        assert_eq!(["/data2/logs", "/data/logs", "/data"].map(on_data), [None, Some("logs"), Some("")]);
    }

    #[test]
    fn a_relative_path_has_one_spelling_and_cannot_leave_its_folder() {
        for text in [r"runs\a b", "./runs//a b/", r"runs\.\a b\"] {
            assert_eq!(RelativePath::parse(text).unwrap().as_str(), "runs/a b");
        }
        for text in ["/x", r"\x", r"C:\x", "~/x", "..", r"a\..\b", "a/../../b", "a\0", &"n".repeat(256)] {
            assert!(RelativePath::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn no_two_users_share_a_home_even_where_case_is_ignored() {
        let long = "a".repeat(200);
        let longer = "a".repeat(201);
        let names = ["ana", "Ana", "ana.", "ana@example.com", "ana@other.com", "CORP/ana", r"CORP\ana", "corp_ana"];
        let odd_names = ["..", ".", "-rf", "模型", "型模", "lost+found", &home_folder_name("Ana"), &long, &longer];
        let homes: HashSet<_> =
            names.iter().chain(&odd_names).map(|name| home_folder_name(name).to_lowercase()).collect();
        assert_eq!(homes.len(), names.len() + odd_names.len());
        for home in homes {
            let parsed = RelativePath::parse(&home).unwrap();
            assert!(parsed.as_str() == home && !home.contains('/') && !home.starts_with(['.', '-']), "{home}");
        }
        assert_eq!(home_folder_name("ana@example.com"), "ana@example.com");
        assert_eq!(home_folder_name("CORP/ana").split_once('~').unwrap().0, "corp_ana");
    }
}
