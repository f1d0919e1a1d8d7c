//! How a pod's output reaches the server whole.
//!
//! The kubelet's log cannot promise that. It serves only the newest of the files that it rotates, the runtime drops what
//! it has not read when a container exits, and a line that has no end yet is held back. So each pod keeps its own copy:
//!
//! ```text
//! container `main`                     container `log-spool`
//! program --> pipe `output` ---------> sidecar.sh --> segments on an emptyDir <-- reader.sh <-- exec <-- server
//! kubectl logs <-- supervisor.sh <---- pipe `echo`
//! ```
//!
//! A segment is a file that is named after the offset of its first byte. The server reads from the offset that it has
//! stored, so a broken connection or a restart neither loses nor repeats a byte. The sidecar outlives the program, also
//! one that was killed for lack of memory, and exits only when the server releases it.
//!
//! The sidecar is an ordinary container that comes first in the pod. The kubelet starts the next container only after
//! the first one's `postStart` hook, by which time the busybox and the pipes are there. An init container would do the
//! same, but the kubelet takes up to a second to notice that one has finished.

mod frames;
mod reader;

use std::time::Duration;

use k8s_openapi::api::core::v1::Pod;
use kube::ResourceExt;
pub use reader::{SpoolReader, StoredSpoolPositions};
use serde_json::{Value, json};

use super::pod::{helper_container, user_security_context, volumes::PodVolumesAndEnv};
use crate::{
    domain::base::path::BUSYBOX_PATH,
    plan::{AttemptPlan, ReplicaProgram},
};

pub const SIDECAR_CONTAINER: &str = "log-spool";
/// A pod with this annotation has the sidecar and the supervisor.
pub const SPOOL_ANNOTATION: &str = "marshalyard.io/log-spool";
/// The termination message of a program that exited before anybody told it to stop.
pub const FINISHED_MESSAGE: &str = "yard-finished";
/// The termination message of a program that was told to stop.
pub const STOPPED_MESSAGE: &str = "yard-stopped";
/// How long a pod outlasts its program's grace period, for the server to read the last output.
pub const DRAIN_TIME: Duration = Duration::from_secs(5);

const SPOOL_DIR: &str = "/.yard/spool";
/// Offsets start here, so that all segments' names have the same length and a shell lists them in order.
const FIRST_OFFSET: u64 = 1_000_000_000_000_000;
const AWAIT_SIDECAR_SCRIPT: &str = "until [ -p /.yard/spool/release ]; do usleep 5000; done";

pub fn pod_has_spool(pod: &Pod) -> bool {
    pod.annotations().contains_key(SPOOL_ANNOTATION)
}

/// A script without its comments and indentation, since every pod's definition holds a copy.
fn minify_script(script: &str) -> String {
    let lines = script.lines().map(str::trim).filter(|line| !line.is_empty() && !line.starts_with('#'));
    Vec::from_iter(lines).join("\n")
}

/// The sidecar container. `tools` is the mount that it shares with the program's container.
pub fn sidecar_container(
    plan: &AttemptPlan,
    image: &str,
    log_limit: u64,
    tools: Value,
    parts: &mut PodVolumesAndEnv,
) -> Value {
    let mounts = json!([tools, {"name": parts.add_empty_dir(), "mountPath": SPOOL_DIR}]);
    let arguments = [FIRST_OFFSET.to_string(), log_limit.to_string()];
    let script = minify_script(include_str!("sidecar.sh"));
    let mut sidecar = helper_container(
        SIDECAR_CONTAINER,
        image,
        &script,
        &[&arguments[0], &arguments[1]],
        mounts,
        user_security_context(&plan.owner),
    );
    sidecar["lifecycle"] = json!({"postStart": {"exec": {"command": ["sh", "-c", AWAIT_SIDECAR_SCRIPT]}}});
    sidecar
}

/// The command line that runs `command`, which starts `program`, under the supervisor.
pub fn supervised_command(command: Vec<String>, program: &ReplicaProgram, grace_seconds: u64) -> Vec<String> {
    // A shell passes no signal on, so all of a script's processes get it.
    let target = if matches!(program, ReplicaProgram::Script(_)) { "all" } else { "program" };
    let script = minify_script(include_str!("supervisor.sh"));
    let supervisor = [BUSYBOX_PATH, "sh", "-c", &script, BUSYBOX_PATH, &grace_seconds.to_string(), target];
    supervisor.map(str::to_owned).into_iter().chain(command).collect()
}
