//! These tests cover `yard exec` sessions and port forwarding into a running job.

use std::process::Stdio;

use futures::{StreamExt, channel::mpsc};
use marshalyard::proto::{ExecRequest, ExecResponse, TaskState, TerminalSize};
use serde_json::json;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};
use tonic::{Code, Status, Streaming};

use crate::{site::Site, support::*};

/// An open `Exec` stream that runs a shell script in a job.
struct ExecSession {
    requests: mpsc::UnboundedSender<ExecRequest>,
    replies: Streaming<ExecResponse>,
    /// All that `wait_for_output` has read from the command's stdout.
    output: String,
}

impl ExecSession {
    async fn open(client: &Client, id: &str, script: &str, terminal: Option<TerminalSize>) -> Self {
        let (sender, receiver) = mpsc::unbounded();
        let command = ["sh", "-c", script].map(str::to_owned).into();
        sender.unbounded_send(ExecRequest { task_id: id.into(), command, terminal, ..Default::default() }).unwrap();
        let replies = client.tasks().exec(receiver).await.unwrap().into_inner();
        Self { requests: sender, replies, output: String::new() }
    }

    /// Sends `text` to the command's stdin.
    fn write(&self, text: &str) {
        // The server may have ended the stream.
        let _ = self.requests.unbounded_send(ExecRequest { stdin: text.into(), ..Default::default() });
    }

    async fn wait_for_output(&mut self, text: &str) {
        while !self.output.contains(text) {
            let reply = next_message(&mut self.replies)
                .await
                .unwrap()
                .unwrap_or_else(|| panic!("no {text:?} in {:?}", self.output));
            self.output += &String::from_utf8_lossy(&reply.stdout);
        }
    }

    /// Reads replies until the command's exit code arrives.
    async fn exit_code(&mut self) -> Result<i32, Status> {
        loop {
            if let Some(code) = next_message(&mut self.replies).await?.unwrap().exit_code {
                return Ok(code);
            }
        }
    }
}

/// Submits a job, and returns its id once it is running.
async fn start_job(client: &Client, job: serde_json::Value) -> String {
    client.wait_for_state(&client.submit(job).await, TaskState::Running).await.id
}

/// Returns bytes of every value, in a cycle of 257 so that the pattern lines up with no buffer's size.
fn payload(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 257) as u8).collect()
}

#[tokio::test]
async fn a_command_has_the_jobs_environment_and_folder_and_its_own_outputs_and_exit_code() {
    let (site, client) = Site::started().await;
    client.call("SetSecret", json!({"name": "key", "value": "hidden"})).await;
    let job = json!({"script": "sleep 300", "env": {"A": "$(B) x"}, "secretEnv": {"K": "key"}, "workingDir": "/usr"});
    let id = start_job(&client, job).await;

    let script = r#"printf '[%s]' "$A" "$K" "$(pwd)" "$@" "$(cat)"; echo aside >&2; exit 7"#;
    let finished =
        site.server.run_yard(&["exec", &id[..8], "--", "sh", "-c", script, "sh", "a  b&c=%20", "", "$(A)"]).await;
    assert_eq!(
        (finished.exit_code, &*finished.stdout, &*finished.stderr),
        (Some(7), "[$(B) x][hidden][/usr][a  b&c=%20][][$(A)][]", "aside\n")
    );

    let missing = site.server.run_yard(&["exec", &id, "no-such-program", "-x"]).await;
    assert!(missing.exit_code != Some(0) && missing.stderr.contains("no-such-program"), "{missing:?}");
    assert_contains(
        site.server.run_yard(&["exec", &id, "--replica", "main-9", "true"]).await.expect_failure(),
        "has no replica \"main-9\"",
    );
    assert_eq!(client.log(&id).await, "");

    // The audit log names the program, and holds none of its output.
    let records = client.call("ListAuditRecords", json!({})).await.to_string();
    assert!(records.contains(&format!("task {id}, to run sh")) && !records.contains("aside"), "{records}");

    client.kill(&id).await;
    client.wait_for_state(&id, TaskState::Killed).await;
    assert_contains(
        site.server.run_yard(&["exec", &id, "true"]).await.expect_failure(),
        "is KILLED; only a replica that runs",
    );
}

#[tokio::test]
async fn a_command_that_echoes_passes_on_more_than_any_buffer_holds_unchanged() {
    let (site, client) = Site::started().await;
    let id = start_job(&client, script_spec("sleep 300")).await;
    let sent = payload(40 << 20);

    let mut exec = site.server.yard_command(&["exec", &id, "cat"]).stdin(Stdio::piped()).spawn().unwrap();
    let mut stdin = exec.stdin.take().unwrap();
    let sent = &sent;
    let write = async move { stdin.write_all(sent).await.unwrap() };
    let ((), output) = with_timeout("the echo", async { tokio::join!(write, exec.wait_with_output()) }).await;

    let output = output.unwrap();
    assert!(output.status.success() && output.stdout == *sent, "{} bytes, {:?}", output.stdout.len(), output.status);
}

#[tokio::test]
async fn a_reader_that_stalls_while_a_command_ends_gets_all_of_its_output() {
    let (site, client) = Site::started().await;
    let id = start_job(&client, script_spec("sleep 300")).await;

    // The command should end while the buffers between it and the reader are full. The output size that does this
    // depends on those buffers, so several sizes are tried.
    let read_after_stall = async |mebibytes: usize| {
        let size = mebibytes << 20;
        let exec = site
            .server
            .yard_command(&["exec", &id, "--", "head", "-c", &size.to_string(), "/dev/zero"])
            .spawn()
            .unwrap();
        tokio::time::sleep(std::time::Duration::from_secs(12)).await;
        let output = with_timeout("the output", exec.wait_with_output()).await.unwrap();
        assert_eq!((output.status.code(), output.stdout.len()), (Some(0), size));
    };
    futures::future::join_all([1, 8, 16, 20, 24, 28].map(read_after_stall)).await;
}

#[tokio::test]
async fn a_command_that_closes_its_output_gets_all_its_input_and_one_that_leaves_input_unread_ends() {
    let (site, client) = Site::started().await;
    let id = start_job(&client, script_spec("sleep 300")).await;
    let file = site.server.folder.path().join("input");
    std::fs::write(&file, payload(16 << 20)).unwrap();
    let run_with_input = async |script| {
        FinishedCommand::run(
            site.server.yard_command(&["exec", &id, "sh", "-c", script]).stdin(std::fs::File::open(&file).unwrap()),
        )
        .await
    };

    run_with_input("exec cat >copy 2>&1").await.expect_success();
    assert_eq!(site.server.run_yard(&["exec", &id, "wc", "-c", "copy"]).await.expect_success(), "16777216 copy\n");

    for _ in 0..5 {
        let finished = run_with_input("echo early; exit 5").await;
        assert_eq!((finished.exit_code, &*finished.stdout), (Some(5), "early\n"), "{finished:?}");
    }

    // A directory can be opened as stdin, but cannot be read.
    let unreadable =
        FinishedCommand::run(site.server.yard_command(&["exec", &id, "cat"]).stdin(std::fs::File::open("/").unwrap()))
            .await;
    assert_contains(unreadable.expect_failure(), "cannot read standard input");
}

#[tokio::test]
async fn a_terminal_has_its_size_follows_a_resize_and_turns_ctrl_c_into_a_signal() {
    let (_site, client) = Site::started().await;
    let id = start_job(&client, script_spec("sleep 300")).await;
    let script = "trap 'exit 42' INT; while :; do echo \"$TERM $(stty size).\"; sleep 0.1; done";
    let mut session = ExecSession::open(&client, &id, script, Some(TerminalSize { columns: 101, rows: 33 })).await;
    session.wait_for_output("xterm 33 101.\r\n").await;

    let terminal = Some(TerminalSize { columns: 60, rows: 20 });
    session.requests.unbounded_send(ExecRequest { terminal, ..Default::default() }).unwrap();
    session.wait_for_output("xterm 20 60.").await;

    session.write("\x03");
    assert_eq!(session.exit_code().await.unwrap(), 42);
}

#[tokio::test]
async fn a_session_ends_with_its_job_and_when_its_caller_loses_the_right_to_it() {
    let (site, admin) = Site::started().await;
    let ana = admin.add_member("ana", "ADMIN", "default").await;
    let id = start_job(&admin.add_member("owner", "USER", "default").await, script_spec("sleep 300")).await;
    let mut session =
        ExecSession::open(&ana, &id, "while read -r line; do echo $line >>typed; echo got $line; done", None).await;
    session.write("before\n");
    session.wait_for_output("got before").await;

    // Lowering ana from ADMIN to COLLABORATOR takes away her right to run a session in another user's job.
    admin.grant("ana", "COLLABORATOR", "default").await;
    session.write("after\n");
    assert_eq!(session.exit_code().await.unwrap_err().code(), Code::PermissionDenied);
    assert_eq!(site.server.run_yard(&["exec", &id, "cat", "typed"]).await.expect_success(), "before\n");

    let mut session = ExecSession::open(&admin, &id, "echo up; exec sleep 300", None).await;
    session.wait_for_output("up").await;
    admin.kill(&id).await;

    // The command may die with its container before the server notices that the job has ended.
    let end = session.exit_code().await.map_err(|status| status.code());
    assert!(matches!(end, Ok(137 | 143) | Err(Code::FailedPrecondition)), "{end:?}");
}

#[tokio::test]
async fn a_caller_who_stops_reading_cannot_go_on_writing_after_a_revocation() {
    let (site, admin) = Site::started().await;
    let ana = admin.add_member("ana", "ADMIN", "default").await;
    let id = start_job(&admin.add_member("owner", "USER", "default").await, script_spec("sleep 300")).await;

    // This client has its own connection, because the unread output fills that connection.
    let stalled_client = Client::new(&site.server.address, ana.token());
    let script = "yes & while read -r line; do echo $line >>typed; done; echo ended >>typed";
    let session = ExecSession::open(&stalled_client, &id, script, None).await;
    let typed_lines = async || site.server.run_yard(&["exec", &id, "cat", "typed"]).await.stdout;
    session.write("before\n");
    wait_until("the first line", async || typed_lines().await == "before\n").await;

    admin.revoke("ana", "default").await;
    session.write("after\n");

    // The local launcher kills the command. In a pod, the command's input ends instead.
    let has_ended_script = "grep -q ended typed || ! grep -qs 'yes [&] while' /proc/[0-9]*/cmdline";
    wait_until("the session to end", async || {
        site.server.run_yard(&["exec", &id, "sh", "-c", has_ended_script]).await.exit_code == Some(0)
    })
    .await;
    assert_eq!(typed_lines().await.replace("ended\n", ""), "before\n");
}

#[tokio::test]
async fn a_forwarded_port_reaches_the_job_and_a_closed_one_says_so() {
    let (site, client) = Site::started().await;
    let (id, port) = site.echoing_job(&client).await;
    let mut forward = site.server.yard_command(&["forward", &id, &format!("0:{port}")]).spawn().unwrap();
    let address = with_timeout("an address", BufReader::new(forward.stdout.take().unwrap()).lines().next_line()).await;
    let address = address.unwrap().unwrap();
    let sent = payload(8 << 20);

    let echo = async |_| {
        let (mut reader, mut writer) = TcpStream::connect(&address).await.unwrap().into_split();
        let mut received = vec![0; sent.len()];
        let write = async {
            writer.write_all(&sent).await?;
            writer.shutdown().await
        };
        tokio::try_join!(write, reader.read_exact(&mut received)).unwrap();
        assert!(received == sent);
    };
    with_timeout("two echoes", futures::stream::iter(0..2).for_each_concurrent(None, echo)).await;

    let mut tunnel = client.open_stream("Tunnel", json!({"taskId": id, "port": port, "data": "aGk="})).await.unwrap();
    assert_eq!(
        [next_message(&mut tunnel).await.unwrap(), next_message(&mut tunnel).await.unwrap()],
        [Some(json!({})), Some(json!({"data": "aGk="}))]
    );

    let tunnel_to_closed_port = async {
        let tunnel = client.open_stream("Tunnel", json!({"taskId": id, "port": site.closed_port()})).await?;
        collect_stream(Ok(tunnel.into())).await
    };
    let status = tunnel_to_closed_port.await.unwrap_err();
    assert_eq!(status.code(), Code::FailedPrecondition);
    assert_contains(status.message(), "refused");
}
