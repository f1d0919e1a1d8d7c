//! A log spool is a pod's own copy of its output. This module builds the two parts that write the spool. The supervisor
//! is a script that runs the task's program, and pipes the output to the sidecar. The sidecar is a container that
//! writes the spool's files. The module `log_spool` explains the spool, and reads it.
//!
//! The sidecar is an ordinary container that comes first in the pod. The kubelet starts the next container only after
//! the sidecar's `postStart` hook. By then, the sidecar has set up the pipes and the copy of busybox that the
//! supervisor needs. An init container could set these up too, but the kubelet takes up to a second to notice that an
//! init container has finished.

use std::time::Duration;

use k8s_openapi::api::core::v1::{Container, ExecAction, Lifecycle, LifecycleHandler, Pod, VolumeMount};
use kube::ResourceExt;

use super::{
    helper_container::helper_container,
    pod_security::user_security_context,
    program_grace_seconds,
    script::minify_script,
    volumes::{PodVolumesAndEnv, mount},
};
use crate::{
    domain::{base::path::BUSYBOX_PATH, lifecycle::keep_on_failure::KEPT_NOTICE_START},
    plan::{AttemptPlan, ReplicaProgram},
};

pub const SIDECAR_CONTAINER: &str = "log-spool";
/// The annotation that marks a pod as having the sidecar and the supervisor.
pub const SPOOL_ANNOTATION: &str = "marshalyard.io/log-spool";
/// The termination message of a program that exited before anybody told it to stop.
pub const FINISHED_MESSAGE: &str = "yard-finished";
/// The termination message of a program that was told to stop.
pub const STOPPED_MESSAGE: &str = "yard-stopped";
/// How long a pod outlasts its program's grace period, for the server to read the last output.
pub const DRAIN_TIME: Duration = Duration::from_secs(5);

const SPOOL_DIR: &str = "/.yard/spool";
/// The offset of a spool's first byte. Each file of the spool is named after its offset. This number is so large that
/// all the names have the same length, and a shell therefore lists the files in order.
pub const FIRST_OFFSET: u64 = 1_000_000_000_000_000;

const SIDECAR_SCRIPT: &str = include_str!("sidecar.sh");
const SUPERVISOR_SCRIPT: &str = include_str!("supervisor.sh");
/// The sidecar's `postStart` hook. It waits for the FIFO `release`, which is the last thing that the sidecar sets up.
const AWAIT_SIDECAR_SCRIPT: &str = "until [ -p /.yard/spool/release ]; do usleep 5000; done";

pub fn pod_has_spool(pod: &Pod) -> bool {
    pod.annotations().contains_key(SPOOL_ANNOTATION)
}

/// Builds the sidecar container, and adds the spool's volume to the pod.
///
/// `log_limit` is how many bytes of unread output the spool may hold. `tools_mount` is the mount of `/.yard/tools`,
/// through which the sidecar shares busybox and the pipes with the main container.
pub fn sidecar_container(
    plan: &AttemptPlan,
    image: &str,
    log_limit: u64,
    tools_mount: VolumeMount,
    volumes_and_env: &mut PodVolumesAndEnv,
) -> Container {
    let mounts = vec![tools_mount, mount(&volumes_and_env.add_empty_dir(), SPOOL_DIR)];
    let arguments = [FIRST_OFFSET.to_string(), log_limit.to_string()];
    let security_context = user_security_context(&plan.owner);

    let await_sidecar = ExecAction { command: Some(["sh", "-c", AWAIT_SIDECAR_SCRIPT].map(str::to_owned).into()) };
    let post_start = LifecycleHandler { exec: Some(await_sidecar), ..LifecycleHandler::default() };
    Container {
        lifecycle: Some(Lifecycle { post_start: Some(post_start), ..Lifecycle::default() }),
        ..helper_container(SIDECAR_CONTAINER, image, SIDECAR_SCRIPT, &arguments, mounts, security_context)
    }
}

/// Returns the command line that runs `command` under the supervisor. `program` is what `command` starts.
pub fn supervised_command(command: Vec<String>, program: &ReplicaProgram, plan: &AttemptPlan) -> Vec<String> {
    // A shell does not pass SIGTERM on, so the supervisor sends the signal to all of a script's processes.
    let signal_target = if matches!(program, ReplicaProgram::Script(_)) { "all" } else { "program" };
    let script = minify_script(SUPERVISOR_SCRIPT);
    let grace_seconds = program_grace_seconds(plan).to_string();
    let keep_seconds = plan.keep_on_failure.as_secs().min(i32::MAX as u64).to_string();
    let shell = [BUSYBOX_PATH, "sh", "-c", &script, BUSYBOX_PATH];
    let arguments = [grace_seconds.as_str(), signal_target, &keep_seconds, KEPT_NOTICE_START];
    shell.into_iter().chain(arguments).map(str::to_owned).chain(command).collect()
}
