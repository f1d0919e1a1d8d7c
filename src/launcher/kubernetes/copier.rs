//! How a TensorBoard gets event files that lie in a home.
//!
//! The log folder cannot be its sub-path, since the home's owner could make that a symlink into another home. Nor can it
//! have the whole home, which may be a teammate's. So a container of the helper image has the home, and copies.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::{
    pod::helper,
    volumes::{Parts, source},
};
use crate::domain::supplies::{Supplies, Volume};

/// Takes `once` or `always`, then for each source its folder, its copy, and what to say if it is missing: nothing, if
/// it may yet come. Event files only grow, so each round appends what is new.
const COPY: &str = r#"grow='to=$1; shift
for file; do
  size=$(stat -c %s "$file") || continue
  have=$(stat -c %s "$to/$file" 2>/dev/null) || { mkdir -p "$to/${file%/*}"; have=0; }
  [ "$size" -ge "$have" ] || { rm "$to/$file"; have=0; }
  [ "$size" = "$have" ] || tail -c +$((have + 1)) "$file" >>"$to/$file"
done'
round() {
  while [ $# -gt 0 ]; do
    if cd "$1" 2>/dev/null; then
      find . -type f \( -name '*tfevents*' -o -path '*/plugins/*' \) -exec sh -c "$grow" sh "$2" {} +
    elif [ "$mode" = once ] && [ -n "$3" ]; then
      printf 'yard-folder: %s' "$3" >/dev/termination-log
      exit 1
    fi
    shift 3
  done
}
mode=$1
shift
trap 'exit 0' TERM
umask 022
while round "$@"; [ "$mode" = always ]; do sleep 3 & wait $!; done"#;

/// The init containers that make the first copies, and the containers that keep them current: one of each for a home.
/// They must not share their processes with the TensorBoard, which could read the home through `/proc`.
pub fn containers(supplies: &Supplies, image: &str, parts: &mut Parts) -> (Vec<Value>, Vec<Value>) {
    let mut by_home = BTreeMap::<_, Vec<&Volume>>::new();
    for volume in &supplies.volumes {
        if let Some((home, source)) = volume.home.as_ref().zip(source(&volume.location)) {
            by_home.entry((parts.volume(source), home)).or_default().push(volume);
        }
    }
    let pair = |(number, ((homes, home), volumes)): (usize, ((String, &String), Vec<&Volume>))| {
        let mut mounts = vec![json!({"name": homes, "mountPath": "/home", "subPath": home, "readOnly": true})];
        let mut arguments = Vec::new();
        for volume in volumes {
            let copy = parts.empty_dir();
            parts.mounts.push(json!({"name": copy, "mountPath": volume.path, "readOnly": true}));
            mounts.push(json!({"name": copy, "mountPath": volume.path}));
            let missing = format!("the home {home} has no {}", volume.sub_path);
            arguments.extend([volume.sub_path.below("/home"), volume.path.clone()]);
            arguments.push(if volume.awaited { String::new() } else { missing });
        }
        let [first, rest] = ["once", "always"].map(|mode| {
            let arguments = Vec::from_iter([mode].into_iter().chain(arguments.iter().map(String::as_str)));
            helper(&format!("copy-{number}-{mode}"), image, COPY, &arguments, json!(mounts), None)
        });
        (first, rest)
    };
    by_home.into_iter().enumerate().map(pair).unzip()
}
