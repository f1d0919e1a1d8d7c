//! How a TensorBoard gets event files that lie in a home.
//!
//! The log folder cannot be its sub-path, since the home's owner could make that a symlink into another home. Nor can
//! it have the whole home, which may be a teammate's. So a container of the helper image has the home, and copies.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    helper_container, user_security_context,
    volumes::{PodVolumesAndEnv, volume_source},
};
use crate::domain::{
    base::path::WORK_DIR,
    submit::task_inputs::{TaskInputs, TaskVolume},
};

const COPIER_SCRIPT: &str = include_str!("event_file_copier.sh");

/// The init containers that make the first copies, and the containers that keep them current: one of each for a home.
/// They must not share their processes with the TensorBoard, which could read the home through `/proc`.
pub fn copier_containers(supplies: &TaskInputs, image: &str, parts: &mut PodVolumesAndEnv) -> (Vec<Value>, Vec<Value>) {
    let mut by_home = BTreeMap::<_, Vec<&TaskVolume>>::new();
    for volume in &supplies.volumes {
        if let Some((user, source)) = volume.home_owner.as_ref().zip(volume_source(&volume.location)) {
            by_home.entry((parts.find_or_add_volume(source), &user.home)).or_default().push(volume);
        }
    }
    let pair = |(number, ((homes, home), volumes)): (usize, ((String, &String), Vec<&TaskVolume>))| {
        let mut mounts = vec![json!({"name": homes, "mountPath": WORK_DIR, "subPath": home, "readOnly": true})];
        // Where root is squashed, only the home's owner can read it.
        let (mut arguments, security) = (Vec::new(), volumes[0].home_owner.as_ref().and_then(user_security_context));
        for volume in volumes {
            let copy = parts.add_empty_dir();
            parts.mounts.push(json!({"name": copy, "mountPath": volume.mount_path, "readOnly": true}));
            mounts.push(json!({"name": copy, "mountPath": volume.mount_path}));
            let missing = format!("the home {home} has no folder {}", volume.sub_path);
            arguments.extend([volume.sub_path.joined_to(WORK_DIR), volume.mount_path.clone()]);
            arguments.push(if volume.should_wait_if_missing { String::new() } else { missing });
        }
        let [first, rest] = ["once", "always"].map(|mode| {
            let arguments = Vec::from_iter([mode].into_iter().chain(arguments.iter().map(String::as_str)));
            helper_container(
                &format!("copy-{number}-{mode}"),
                image,
                COPIER_SCRIPT,
                &arguments,
                json!(mounts),
                security.clone(),
            )
        });
        (first, rest)
    };
    by_home.into_iter().enumerate().map(pair).unzip()
}
