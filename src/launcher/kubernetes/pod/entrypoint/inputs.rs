//! Gives a pod the folders of the jobs that are its `inputs`.
//!
//! Those folders are inside users' homes. Only a whole home is safe to mount, because its owner could replace a
//! subfolder with a symlink. So the task's own home is mounted a second time, read-only. Another user's home must stay
//! hidden from the task, so an init container copies the folders out of it. An input that is a sweep is a folder with a
//! symlink for each of the sweep's jobs.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::VolumeMount;

use super::{Entrypoint, TOOLS_DIR};
use crate::{
    domain::{
        base::path::{WORK_DIR, YARD_DIR},
        tenancy::task_inputs::{InputLocation, TaskVolume},
    },
    launcher::kubernetes::pod::{
        escape_variable_expansion,
        helper_container::helper_container,
        pod_security::user_security_context,
        volumes::{PodVolumesAndEnv, env_var, mount, read_only_mount, volume_source},
    },
    plan::AttemptPlan,
};

const COPY_INPUTS_SCRIPT: &str = include_str!("copy_inputs.sh");

impl Entrypoint {
    /// Adds the mounts, variables, init containers and steps for the plan's inputs.
    pub(super) fn add_inputs(&mut self, plan: &AttemptPlan, image: &str, volumes_and_env: &mut PodVolumesAndEnv) {
        // A home is identified by the name of its storage's volume and by its folder on that storage.
        let mut inputs_by_home = BTreeMap::<_, Vec<(&InputLocation, &TaskVolume)>>::new();
        for input in &plan.inputs.input_folders {
            let Some(volume) = &input.volume else { continue };
            if let Some((owner, source)) = volume.home_owner.as_ref().zip(volume_source(&volume.location)) {
                let storage_volume = volumes_and_env.find_or_add_volume(source);
                inputs_by_home.entry((storage_volume, &owner.home)).or_default().push((input, volume));
            }
        }

        let mut variables = BTreeMap::new();
        for (index, ((storage_volume, home), inputs)) in inputs_by_home.into_iter().enumerate() {
            let home_at =
                |path: &str| VolumeMount { sub_path: Some(home.clone()), ..read_only_mount(&storage_volume, path) };
            // The input folders have the same paths below this root as they have in the home.
            let root = format!("{YARD_DIR}/input-{index}");
            if *home == plan.owner.home {
                volumes_and_env.mounts.push(home_at(&root));
            } else {
                let copy_volume = volumes_and_env.add_empty_dir();
                volumes_and_env.mounts.push(read_only_mount(&copy_volume, &root));
                let mounts = vec![home_at(WORK_DIR), mount(&copy_volume, &root)];
                let folders = inputs.iter().map(|(_, volume)| volume.sub_path.to_string());
                let arguments = Vec::from_iter([root.clone()].into_iter().chain(folders));
                // On a storage that squashes root, only the home's owner can read the home.
                let security = inputs[0].1.home_owner.as_ref().and_then(user_security_context);
                let name = format!("input-{index}");
                let copier = helper_container(&name, image, COPY_INPUTS_SCRIPT, &arguments, mounts, security);
                self.init_containers.push(copier);
            }

            for (input, volume) in inputs {
                let job_folder = volume.sub_path.joined_to(&root);
                if input.is_in_sweep {
                    let sweep_folder = format!("{TOOLS_DIR}/inputs/{}", input.name);
                    if variables.insert(&input.variable, sweep_folder.clone()).is_none() {
                        self.add_step("make", &sweep_folder, "");
                    }
                    self.add_step("show", &job_folder, &format!("{sweep_folder}/{}", input.job));
                } else {
                    let message = format!("the folder of job {}, its input {}, is gone", input.job, input.name);
                    self.add_step("require_input", &job_folder, &message);
                    variables.insert(&input.variable, job_folder);
                }
            }
        }
        let variables = variables.into_iter().map(|(name, path)| env_var(name, escape_variable_expansion(&path)));
        volumes_and_env.env.extend(variables);
    }
}
