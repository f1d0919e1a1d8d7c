//! Builds the containers that copy TensorBoard's event files out of a user's home, which is the user's personal folder
//! on a shared storage.
//!
//! A TensorBoard cannot mount a log folder in a home as a sub-path, because the home's owner could replace the folder
//! with a symlink into another home. Nor may the TensorBoard mount the whole home, which may be a teammate's. So a
//! helper container mounts the home, and copies the event files to an emptyDir volume that the TensorBoard mounts
//! instead.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::{Container, VolumeMount};

use super::{
    helper_container::helper_container,
    pod_security::user_security_context,
    volumes::{PodVolumesAndEnv, mount, read_only_mount, volume_source},
};
use crate::domain::{
    base::path::WORK_DIR,
    tenancy::task_inputs::{TaskInputs, TaskVolume},
};

const COPIER_SCRIPT: &str = include_str!("event_file_copier.sh");

/// The containers that copy event files. Each list has one container for each home that the TensorBoard reads from.
#[derive(Default)]
pub struct CopierContainers {
    /// The init containers, which make the first copies.
    pub init_containers: Vec<Container>,
    /// The containers that keep the copies current. They must not share a process namespace with the TensorBoard,
    /// which could then read the home through `/proc`.
    pub containers: Vec<Container>,
}

/// Builds the containers that copy each of the task's log folders that lies in a home, and mounts the copies in the
/// main container.
pub fn copier_containers(inputs: &TaskInputs, image: &str, volumes_and_env: &mut PodVolumesAndEnv) -> CopierContainers {
    // A home is identified by the name of its storage's volume and by its folder on that storage.
    let mut log_folders_by_home = BTreeMap::<_, Vec<&TaskVolume>>::new();
    for volume in &inputs.volumes {
        if let Some((owner, source)) = volume.home_owner.as_ref().zip(volume_source(&volume.location)) {
            let storage_volume = volumes_and_env.find_or_add_volume(source);
            log_folders_by_home.entry((storage_volume, &owner.home)).or_default().push(volume);
        }
    }

    let mut copiers = CopierContainers::default();
    for (index, ((storage_volume, home), log_folders)) in log_folders_by_home.into_iter().enumerate() {
        // The copier runs as the home's owner, because on a storage that squashes root nobody else can read the home.
        let security_context = log_folders[0].home_owner.as_ref().and_then(user_security_context);
        let home_mount = VolumeMount { sub_path: Some(home.clone()), ..read_only_mount(&storage_volume, WORK_DIR) };

        let mut mounts = vec![home_mount];
        let mut folder_arguments = Vec::new();
        for folder in log_folders {
            let copy_volume = volumes_and_env.add_empty_dir();
            volumes_and_env.mounts.push(read_only_mount(&copy_volume, &folder.mount_path));
            mounts.push(mount(&copy_volume, &folder.mount_path));

            let error_message = if folder.should_wait_if_missing {
                String::new()
            } else {
                format!("the home {home} has no folder {}", folder.sub_path)
            };
            folder_arguments.extend([folder.sub_path.joined_to(WORK_DIR), folder.mount_path.clone(), error_message]);
        }

        let copier = |mode: &str| {
            let name = format!("copy-{index}-{mode}");
            let arguments = [vec![mode.to_owned()], folder_arguments.clone()].concat();
            helper_container(&name, image, COPIER_SCRIPT, &arguments, mounts.clone(), security_context.clone())
        };
        copiers.init_containers.push(copier("once"));
        copiers.containers.push(copier("always"));
    }
    copiers
}
