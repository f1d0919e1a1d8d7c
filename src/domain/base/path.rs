//! Paths on storages and in containers. They are compared by component, never as text.

use std::fmt;

use sha2::{Digest, Sha256};

use super::error::require;
use crate::domain::{quoted, spec::check_single_line};

/// Where a pod has the job folders, and what Marshalyard needs to provide them.
pub const JOB_DIR: &str = "/job";
pub const WORK_DIR: &str = "/work";
pub const DATA_DIR: &str = "/data";
/// Uploaded code, for a task that has no job folder.
pub const CODE_DIR: &str = "/code";
pub const YARD_DIR: &str = "/.yard";
/// In a pod that has an entrance, whatever its image has.
pub const BUSYBOX_PATH: &str = "/.yard/tools/busybox";

/// Where a launcher has one of a task's paths.
#[derive(Debug, Clone, PartialEq)]
pub struct ResolvedTaskPath {
    /// What the task is told.
    pub task_path: String,
    /// The same without the launcher's own symlinks.
    pub real_path: String,
}

/// A path that cannot leave the folder that it starts in: names joined by single slashes, or none.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct RelativePath(String);

impl RelativePath {
    /// Backslashes count as slashes.
    pub fn parse(text: &str) -> Result<Self, String> {
        let slashed = text.replace('\\', "/");
        let has_drive = matches!(slashed.as_bytes(), [letter, b':', b'/', ..] if letter.is_ascii_alphabetic());
        let absolute = has_drive || slashed.starts_with('/') || slashed.split('/').next() == Some("~");
        require(!absolute, || format!("{} is absolute; write a relative path, such as runs/first", quoted(text)))?;
        normalize_components(&slashed).map(Self)
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `base`, followed by this.
    pub fn joined_to(&self, base: &str) -> String {
        if self.is_empty() { base.to_owned() } else { format!("{}/{}", base.trim_end_matches('/'), self.0) }
    }

    /// Where it leads inside `home`. A path that does not start with the home is taken to start in it.
    pub fn relative_to(&self, home: &str) -> Self {
        Self(strip_folder_prefix(&self.0, home).unwrap_or(&self.0).to_owned())
    }
}

impl fmt::Display for RelativePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if self.is_empty() { "." } else { &self.0 })
    }
}

fn normalize_components(text: &str) -> Result<String, String> {
    check_single_line(text, 1024)?;
    let names: Vec<_> = text.split('/').filter(|name| !matches!(*name, "" | ".")).collect();
    require(!names.contains(&".."), || format!("{} has `..` in it, which could lead anywhere", quoted(text)))?;
    require(names.iter().all(|name| name.len() <= 255), || "has a name longer than the limit of 255 bytes".into())?;
    Ok(names.join("/"))
}

/// In its one spelling, which has no `.` and no doubled or final slash.
pub fn parse_absolute(text: &str) -> Result<String, String> {
    require(text.starts_with('/'), || format!("{} must start with /", quoted(text)))?;
    Ok(format!("/{}", normalize_components(text)?))
}

/// A place to mount a storage at.
pub fn parse_mount_point(text: &str) -> Result<String, String> {
    let path = parse_absolute(text)?;
    let taken =
        path == "/" || ["/proc", "/sys", "/dev", YARD_DIR].iter().any(|own| strip_folder_prefix(&path, own).is_some());
    require(!taken, || format!("nothing can be mounted at {}", quoted(&path)))?;
    require(!path.contains(':'), || format!("{} has a colon, which Kubernetes does not allow", quoted(&path)))?;
    Ok(path)
}

/// The rest of `path`, if that is `folder` or lies in it.
pub fn strip_folder_prefix<'a>(path: &'a str, folder: &str) -> Option<&'a str> {
    match path.strip_prefix(folder.trim_end_matches('/'))? {
        "" => Some(""),
        rest => rest.strip_prefix('/'),
    }
}

/// The name of a user's home folder. A name that any file system keeps apart from all others is its own home; any
/// other gets a hash behind a `~`, which no such name has.
pub fn home_folder_name(user: &str) -> String {
    let simple = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let kept = |c: char| simple(c) || "._@-".contains(c);
    if user.starts_with(simple) && user.ends_with(simple) && user.chars().all(kept) && user.len() <= 128 {
        return user.to_owned();
    }
    let likeness: String = user.to_ascii_lowercase().chars().map(|c| if kept(c) { c } else { '_' }).take(64).collect();
    format!("{}~{}", likeness.trim_start_matches(['.', '-']), hex::encode(&Sha256::digest(user)[..8]))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn a6_paths_are_compared_by_component() {
        let in_home = |text| RelativePath::parse(text).unwrap().relative_to("al").joined_to("al");
        assert_eq!(["alice/x", "al/x", "al", "", "a..b"].map(in_home), ["al/alice/x", "al/x", "al", "al", "al/a..b"]);
        let on_data = |path| strip_folder_prefix(path, "/data");
        assert_eq!(["/data2/logs", "/data/logs", "/data"].map(on_data), [None, Some("logs"), Some("")]);
    }

    #[test]
    fn a_relative_path_has_one_spelling_and_cannot_leave() {
        for text in [r"runs\a b", "./runs//a b/", r"runs\.\a b\"] {
            assert_eq!(RelativePath::parse(text).unwrap().as_str(), "runs/a b");
        }
        for text in ["/x", r"\x", r"C:\x", "~/x", "..", r"a\..\b", "a/../../b", "a\0", &"n".repeat(256)] {
            assert!(RelativePath::parse(text).is_err(), "{text}");
        }
    }

    #[test]
    fn no_two_users_share_a_home_even_where_case_is_ignored() {
        let (long, longer) = ("a".repeat(200), "a".repeat(201));
        let names = ["ana", "Ana", "ana.", "ana@example.com", "ana@other.com", "CORP/ana", r"CORP\ana", "corp_ana"];
        let odd = ["..", ".", "-rf", "模型", "型模", "lost+found", &home_folder_name("Ana"), &long, &longer];
        let homes: HashSet<_> = names.iter().chain(&odd).map(|name| home_folder_name(name).to_lowercase()).collect();
        assert_eq!(homes.len(), names.len() + odd.len());
        for home in homes {
            let inside = RelativePath::parse(&home).unwrap();
            assert!(inside.as_str() == home && !home.contains('/') && !home.starts_with(['.', '-']), "{home}");
        }
        assert_eq!(home_folder_name("ana@example.com"), "ana@example.com");
        assert_eq!(home_folder_name("CORP/ana").split_once('~').unwrap().0, "corp_ana");
    }
}
