//! These tests check that a script reacts to a stop in the same way, in whatever order its processes get the signal.
//!
//! In a pod whose containers share their processes, the supervisor signals the script's processes one after another.
//! The tests run the supervisor's script in such a setting, without Kubernetes, and force the worst order.

use tokio::process::Command;

use crate::support::*;

const SUPERVISOR_SCRIPT: &str = include_str!("../../src/launcher/kubernetes/pod/spool_sidecar/supervisor.sh");

/// Replaces the shell's `kill` with a function that signals children before their parents, and pauses after each.
const SLOW_KILL: &str = r#"kill() {
  [ "$1" != -0 ] || { command kill "$@"; return; }
  signal=$1
  shift
  for pid in $(printf '%s\n' "$@" | sort -rn); do command kill "$signal" "$pid"; sleep 0.1; done
}"#;

/// Stands in for the pod and its sidecar. It runs the script `$2` under the supervisor `$0` with the grace period `$1`,
/// and sends the supervisor SIGTERM once the file `up` exists.
const POD: &str = r#"mkfifo output echo timer
cat >echo <output &
unshare --mount busybox sh -c "$0" busybox "$1" all 0 "" busybox sh -ec "$2" &
until [ -e up ]; do sleep 0.05; done
kill -TERM $!
wait $!"#;

/// A command that tells `POD` that the script is ready to be stopped, and then waits.
const LONG_COMMAND: &str = "sh -c 'touch up; exec sleep 300'";

/// Runs `script` under the supervisor, stops it, and returns the supervisor's exit code and output.
async fn run_and_stop(script: &str, grace_seconds: &str) -> FinishedCommand {
    let folder = tempfile::tempdir().unwrap();
    let supervisor = SUPERVISOR_SCRIPT.replace("/.yard/tools", ".").replace("/dev/termination-log", "termination-log");

    let mut pod = Command::new("unshare");
    pod.args(["--pid", "--kill-child", "--mount-proc", "sh", "-c", POD]);
    pod.args([&format!("{SLOW_KILL}\n{supervisor}"), grace_seconds, script]);
    FinishedCommand::run(pod.current_dir(&folder).kill_on_drop(true)).await
}

#[tokio::test]
async fn a_script_saves_on_sigterm_even_if_its_child_gets_the_signal_first() {
    let stopped = run_and_stop(&format!("trap 'echo saved; exit 0' TERM; {LONG_COMMAND}; echo went on"), "200").await;
    assert_eq!(stopped.expect_success().replace("Terminated\n", ""), "saved\n");
}

#[tokio::test]
async fn a_script_does_not_go_on_after_its_grace_period_even_if_its_child_is_killed_first() {
    let stopped = run_and_stop(&format!("trap '' TERM; {LONG_COMMAND} || echo went on"), "1").await;
    assert_eq!((stopped.exit_code, stopped.stdout.as_str()), (Some(137), ""));
}
