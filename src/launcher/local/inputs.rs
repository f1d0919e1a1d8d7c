//! Finds the folders of a local task's `inputs` on this machine.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use super::folders_and_secrets::{MountMapping, locate_on_mounts, task_folder};
use crate::plan::AttemptPlan;

/// The folder, in a task's own folder, that has one folder of symlinks for each input that is a sweep.
const SWEEP_LINKS_DIR: &str = ".yard-inputs";

/// Where a local task finds its inputs.
#[derive(Default)]
pub struct LocalInputs {
    /// The variable of each input, with the path of the input's folder.
    pub variables: BTreeMap<String, String>,
    /// A symlink for each job of a sweep, as a map from path to target.
    pub links: BTreeMap<PathBuf, PathBuf>,
    /// The inputs that lie in the server's data folder, because their jobs had no folder in a home.
    pub task_folders: Vec<PathBuf>,
}

impl LocalInputs {
    pub fn locate(plan: &AttemptPlan, data_dir: &Path, mappings: &[MountMapping]) -> Self {
        let mut located = Self::default();
        for input in &plan.inputs.input_folders {
            let in_home = input.volume.as_ref().and_then(|volume| locate_on_mounts(mappings, &volume.mount_path));
            let mut folder = match in_home {
                Some(folder) => PathBuf::from(folder.path),
                None => {
                    located.task_folders.push(task_folder(data_dir, input.job));
                    task_folder(data_dir, input.job)
                }
            };
            if input.is_in_sweep {
                let sweep_folder = task_folder(data_dir, plan.attempt.task).join(SWEEP_LINKS_DIR).join(&input.name);
                located.links.insert(sweep_folder.join(input.job.to_string()), folder);
                folder = sweep_folder;
            }
            located.variables.insert(input.variable.clone(), folder.to_string_lossy().into_owned());
        }
        located
    }
}
