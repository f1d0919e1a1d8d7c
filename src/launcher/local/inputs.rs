//! Gives a local replica the folders of its `inputs`, so that the replica cannot change them through the inputs'
//! paths.
//!
//! Landlock can only add rights, so it cannot protect a folder inside a folder that the replica may write to, such as
//! its owner's home. The replica of a cluster admin is not confined at all. In both cases the replica gets a copy of
//! the input, which is removed with the replica. In every other case it reads the input in place.

use std::{
    collections::BTreeMap,
    io,
    path::{Path, PathBuf},
    process::Command,
};

use serde::{Deserialize, Serialize};

use super::folders_and_secrets::{MountMapping, locate_on_mounts, task_folder};
use crate::plan::AttemptPlan;

/// Where one local replica finds its inputs.
#[derive(Default)]
pub struct LocalInputs {
    /// The variable of each input, with the path of the input's folder.
    pub variables: BTreeMap<String, String>,
    pub entries: Vec<InputEntry>,
    /// The folders in the server's data folder that the replica must be able to read: the folder that holds `entries`,
    /// and the folders of the jobs that had no folder in a home.
    pub readable_folders: Vec<PathBuf>,
}

/// A copy of a job's folder, or a symlink to that folder, which is created before the replica's program starts.
#[derive(Debug, Serialize, Deserialize)]
pub struct InputEntry {
    pub job_folder: PathBuf,
    pub path: PathBuf,
    pub is_copy: bool,
}

impl LocalInputs {
    /// Locates the inputs of a replica of `plan`, whose copies and symlinks are kept in `entries_dir`.
    pub fn locate(plan: &AttemptPlan, data_dir: &Path, mappings: &[MountMapping], entries_dir: &Path) -> Self {
        let is_writable = |folder: &Path| {
            !plan.inputs.needs_confinement
                || mappings.iter().any(|mapping| !mapping.is_read_only && folder.starts_with(&mapping.host_folder.path))
        };

        let mut located = Self { readable_folders: vec![entries_dir.to_owned()], ..Self::default() };
        for input in &plan.inputs.input_folders {
            let in_home = input.volume.as_ref().and_then(|volume| locate_on_mounts(mappings, &volume.mount_path));
            let job_folder = match in_home {
                Some(folder) => PathBuf::from(folder.path),
                None => {
                    located.readable_folders.push(task_folder(data_dir, input.job));
                    task_folder(data_dir, input.job)
                }
            };

            let is_copy = is_writable(&job_folder);
            let mut input_folder = entries_dir.join(&input.name);
            if input.is_in_sweep {
                located.entries.push(InputEntry {
                    job_folder,
                    path: input_folder.join(input.job.to_string()),
                    is_copy,
                });
            } else if is_copy {
                located.entries.push(InputEntry { job_folder, path: input_folder.clone(), is_copy });
            } else {
                input_folder = job_folder;
            }
            located.variables.insert(input.variable.clone(), input_folder.to_string_lossy().into_owned());
        }
        located
    }
}

impl InputEntry {
    /// Creates the copy or the symlink. A copy has no write permission, and is empty if the job made no folder.
    pub fn create(&self) -> io::Result<()> {
        self.path.parent().map_or(Ok(()), std::fs::create_dir_all)?;
        if !self.is_copy {
            return std::os::unix::fs::symlink(&self.job_folder, &self.path);
        }

        std::fs::create_dir(&self.path)?;
        if self.job_folder.exists() {
            // Where the file system can share blocks between files, as XFS and Btrfs can, `cp` copies no data.
            run_to_success(Command::new("cp").arg("-RPp").arg(self.job_folder.join(".")).arg(&self.path))?;
        }
        run_to_success(Command::new("chmod").args(["-R", "a-w"]).arg(&self.path))
    }
}

/// Runs `command`. If it fails, the error is the first line of its standard error.
fn run_to_success(command: &mut Command) -> io::Result<()> {
    let output = command.output()?;
    if output.status.success() {
        return Ok(());
    }
    Err(io::Error::other(String::from_utf8_lossy(&output.stderr).lines().next().unwrap_or_default()))
}
