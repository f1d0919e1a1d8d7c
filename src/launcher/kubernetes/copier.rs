//! How a TensorBoard gets event files that lie in a home.
//!
//! The log folder cannot be its sub-path, since the home's owner could make that a symlink into another home. Nor can
//! it have the whole home, which may be a teammate's. So a container of the helper image has the home, and copies.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    pod::{helper, identity},
    volumes::{Parts, source},
};
use crate::domain::{
    path::WORK_DIR,
    supplies::{Supplies, Volume},
};

const COPY: &str = include_str!("copier.sh");

/// The init containers that make the first copies, and the containers that keep them current: one of each for a home.
/// They must not share their processes with the TensorBoard, which could read the home through `/proc`.
pub fn containers(supplies: &Supplies, image: &str, parts: &mut Parts) -> (Vec<Value>, Vec<Value>) {
    let mut by_home = BTreeMap::<_, Vec<&Volume>>::new();
    for volume in &supplies.volumes {
        if let Some((user, source)) = volume.home_of.as_ref().zip(source(&volume.location)) {
            by_home.entry((parts.volume(source), &user.home)).or_default().push(volume);
        }
    }
    let pair = |(number, ((homes, home), volumes)): (usize, ((String, &String), Vec<&Volume>))| {
        let mut mounts = vec![json!({"name": homes, "mountPath": WORK_DIR, "subPath": home, "readOnly": true})];
        // Where root is squashed, only the home's owner can read it.
        let (mut arguments, security) = (Vec::new(), volumes[0].home_of.as_ref().and_then(identity));
        for volume in volumes {
            let copy = parts.empty_dir();
            parts.mounts.push(json!({"name": copy, "mountPath": volume.path, "readOnly": true}));
            mounts.push(json!({"name": copy, "mountPath": volume.path}));
            let missing = format!("the home {home} has no folder {}", volume.sub_path);
            arguments.extend([volume.sub_path.below(WORK_DIR), volume.path.clone()]);
            arguments.push(if volume.awaited { String::new() } else { missing });
        }
        let [first, rest] = ["once", "always"].map(|mode| {
            let arguments = Vec::from_iter([mode].into_iter().chain(arguments.iter().map(String::as_str)));
            helper(&format!("copy-{number}-{mode}"), image, COPY, &arguments, json!(mounts), security.clone())
        });
        (first, rest)
    };
    by_home.into_iter().enumerate().map(pair).unzip()
}
