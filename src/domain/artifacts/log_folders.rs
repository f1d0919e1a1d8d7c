//! This module names log folders, which hold TensorBoard's event files. It defines the variable that tells a job its
//! log folder, and the mount path and the name that a TensorBoard gives each log folder.

use std::collections::HashSet;

use crate::{domain::base::path::YARD_DIR, proto::LogFolder};

pub const LOG_DIR_VARIABLE: &str = "YARD_LOG_DIR";
/// The longest name for a log folder. The limit leaves room in a file name for the suffix that makes the name unique.
const MAX_NAME_BYTES: usize = 200;

/// Returns the path at which a TensorBoard's log folder is mounted. `index` is the folder's position in the task.
pub fn source_mount_path(index: usize) -> String {
    format!("{YARD_DIR}/sources/{index}")
}

/// Gives each folder a unique name that is valid as a file name. For a folder at a URL, the name also has no `,` or
/// `:`, which are separators in TensorBoard's `--logdir_spec`.
///
/// Folders that share a name get the start of their job's id as a suffix, and a number if that is not enough.
pub(crate) fn assign_unique_names(folders: &mut [LogFolder]) {
    for folder in folders.iter_mut() {
        let reserved: &[char] = if folder.url.is_empty() { &['/'] } else { &['/', ',', ':'] };
        let mut name = folder.name.replace(reserved, "_");
        name.truncate(name.floor_char_boundary(MAX_NAME_BYTES));
        folder.name = if name.trim_matches('.').is_empty() { "logs".into() } else { name };
    }

    let names: Vec<_> = folders.iter().map(|folder| folder.name.clone()).collect();
    let mut taken_names = HashSet::new();
    for folder in folders {
        let is_shared = names.iter().filter(|name| **name == folder.name).count() > 1;
        if let Some(job_id_prefix) = folder.job_id.get(..8).filter(|_| is_shared) {
            folder.name = format!("{}-{job_id_prefix}", folder.name);
        }
        let numbered = (2..).map(|number| format!("{}-{number}", folder.name));
        let unique_name =
            [folder.name.clone()].into_iter().chain(numbered).find(|name| taken_names.insert(name.clone()));
        folder.name = unique_name.unwrap_or_default();
    }
}
