//! Builds the init container `check`, which makes sure that a task's input folders exist.

use k8s_openapi::api::core::v1::{Container, SecurityContext};

use super::{
    helper_container::helper_container,
    volumes::{PodVolumesAndEnv, read_only_mount, volume_source},
};
use crate::domain::{
    base::path::YARD_DIR,
    tenancy::task_inputs::{TaskInputs, TaskVolume},
};

const CHECK_FOLDERS_SCRIPT: &str = include_str!("check_folders.sh");

/// The init container that checks that the sub-paths of read-only mounts exist, or `None` if the task has no such
/// mount.
///
/// Without this check the kubelet would create a missing folder, even on a storage that is read-only, and the task
/// would run on no data.
pub fn folder_check_container(
    inputs: &TaskInputs,
    image: &str,
    security_context: Option<SecurityContext>,
    volumes_and_env: &mut PodVolumesAndEnv,
) -> Option<Container> {
    let needs_check =
        |volume: &&TaskVolume| volume.read_only && !volume.sub_path.is_empty() && volume.home_owner.is_none();

    let mut mounts = Vec::new();
    let mut arguments = Vec::new();
    for volume in inputs.volumes.iter().filter(needs_check) {
        let Some(source) = volume_source(&volume.location) else { continue };
        let storage_root = format!("{YARD_DIR}/{}", mounts.len());
        mounts.push(read_only_mount(&volumes_and_env.find_or_add_volume(source), &storage_root));

        let error_message = if volume.should_wait_if_missing {
            String::new()
        } else {
            format!("storage {} has no folder {}", volume.storage, volume.sub_path)
        };
        arguments.extend([volume.sub_path.joined_to(&storage_root), error_message]);
    }

    if mounts.is_empty() {
        return None;
    }
    Some(helper_container("check", image, CHECK_FOLDERS_SCRIPT, &arguments, mounts, security_context))
}
