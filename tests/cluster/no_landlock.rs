//! This test runs the local launcher, which runs tasks as plain processes, as if the kernel had no Landlock to confine
//! them. The test is in this suite because it needs `strace`.

use std::process::Stdio;

use serde_json::json;
use tokio::process::Command;

use crate::support::*;

/// The flags with which `strace` makes Landlock's first system call fail. With `--daemonize`, the traced command keeps
/// the process id that the test has spawned.
const STRACE_FLAGS: &str = "--daemonize --follow-forks --seccomp-bpf --output=/dev/null \
    --trace=landlock_create_ruleset --inject=landlock_create_ruleset:error=ENOSYS";

#[tokio::test]
async fn a_kernel_that_cannot_confine_runs_only_the_tasks_of_cluster_admins() {
    let mut server = Server::new(json!({}));
    let serve = server.serve_command("127.0.0.1:0");
    let mut traced = Command::new("strace");
    traced.args(STRACE_FLAGS.split(' ')).arg(serve.as_std().get_program()).args(serve.as_std().get_args());
    traced.env("HOME", server.folder.path()).env_remove("XDG_DATA_HOME").env_remove("XDG_STATE_HOME");
    traced.current_dir(server.folder.path()).stdout(Stdio::piped()).kill_on_drop(true);
    server.start_with_command(traced).await;
    let admin = Client::new(&server.address, &server.token());
    let ana = admin.add_member("ana", "USER", "default").await;

    let refusal = ana.call_expecting_error("SubmitJob", json!({"spec": script_spec("echo ran")})).await;
    assert_contains(refusal, "Linux 6.12 or later with Landlock enabled");
    assert_eq!(admin.run_and_get_log(script_spec("echo ran")).await, "ran\n");
}
