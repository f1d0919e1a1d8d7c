//! Finds the git commit that an uploaded folder was taken from.

use std::path::Path;

use super::code_files::{git_command_in, is_ignored_by_git};
use crate::proto::GitVersion;

/// Returns the commit of the repository that holds `folder`, and whether the folder differs from that commit. Returns
/// `None` if git is missing, if the repository has no commit, or if the folder is no part of a repository.
pub fn find_git_version(folder: &Path) -> Option<GitVersion> {
    let run_git = |arguments: &[&str]| {
        let output = git_command_in(folder).arg("--no-optional-locks").args(arguments).output().ok()?;
        output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
    };
    let commit = run_git(&["rev-parse", "--verify", "HEAD"])?;
    if is_ignored_by_git(&folder.canonicalize().ok()?) {
        return None;
    }
    let changes = run_git(&["status", "--porcelain", "--untracked-files=normal", "--", "."])?;
    Some(GitVersion { commit: Some(commit), dirty: Some(!changes.is_empty()) })
}
