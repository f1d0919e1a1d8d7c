//! Commands and connections inside a running job.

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

struct Session {
    send: mpsc::UnboundedSender<ExecRequest>,
    replies: Streaming<ExecResponse>,
    shown: String,
}

impl Session {
    async fn open(client: &Client, id: &str, script: &str, terminal: Option<TerminalSize>) -> Self {
        let ((send, requests), command) = (mpsc::unbounded(), ["sh", "-c", script].map(str::to_owned).into());
        send.unbounded_send(ExecRequest { task_id: id.into(), command, terminal, ..Default::default() }).unwrap();
        Self { send, replies: client.tasks().exec(requests).await.unwrap().into_inner(), shown: String::new() }
    }

    fn write(&self, text: &str) {
        // The server may have ended the stream.
        let _ = self.send.unbounded_send(ExecRequest { stdin: text.into(), ..Default::default() });
    }

    async fn shows(&mut self, text: &str) {
        while !self.shown.contains(text) {
            let reply = next_message(&mut self.replies)
                .await
                .unwrap()
                .unwrap_or_else(|| panic!("no {text:?} in {:?}", self.shown));
            self.shown += &String::from_utf8_lossy(&reply.stdout);
        }
    }

    async fn exit_code(&mut self) -> Result<i32, Status> {
        loop {
            if let Some(code) = next_message(&mut self.replies).await?.unwrap().exit_code {
                return Ok(code);
            }
        }
    }
}

async fn running(client: &Client, job: serde_json::Value) -> String {
    client.wait_for_state(&client.submit(job).await, TaskState::Running).await.id
}

/// Bytes of every value, which no buffer's size divides.
fn payload(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 257) as u8).collect()
}

#[tokio::test]
async fn a_command_has_the_jobs_environment_and_folder_and_its_own_outputs_and_exit_code() {
    let (site, client) = Site::started().await;
    client.call("SetSecret", json!({"name": "key", "value": "hidden"})).await;
    let job = json!({"script": "sleep 300", "env": {"A": "$(B) x"}, "secretEnv": {"K": "key"}, "workingDir": "/usr"});
    let id = running(&client, job).await;
    let script = r#"printf '[%s]' "$A" "$K" "$(pwd)" "$@" "$(cat)"; echo aside >&2; exit 7"#;
    let ran = site.server.run_yard(&["exec", &id[..8], "--", "sh", "-c", script, "sh", "a  b&c=%20", "", "$(A)"]).await;
    assert_eq!(
        (ran.exit_code, &*ran.stdout, &*ran.stderr),
        (Some(7), "[$(B) x][hidden][/usr][a  b&c=%20][][$(A)][]", "aside\n")
    );
    let missing = site.server.run_yard(&["exec", &id, "no-such-program", "-x"]).await;
    assert!(missing.exit_code != Some(0) && missing.stderr.contains("no-such-program"), "{missing:?}");
    assert_contains(
        site.server.run_yard(&["exec", &id, "--replica", "main-9", "true"]).await.expect_failure(),
        "has no replica \"main-9\"",
    );
    assert_eq!(client.log(&id).await, "");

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
    let (id, sent) = (running(&client, script_spec("sleep 300")).await, payload(40 << 20));
    let mut exec = site.server.yard_command(&["exec", &id, "cat"]).stdin(Stdio::piped()).spawn().unwrap();
    let (mut stdin, sent) = (exec.stdin.take().unwrap(), &sent);
    let write = async move { stdin.write_all(sent).await.unwrap() };
    let ((), output) = with_timeout("the echo", async { tokio::join!(write, exec.wait_with_output()) }).await;
    let output = output.unwrap();
    assert!(output.status.success() && output.stdout == *sent, "{} bytes, {:?}", output.stdout.len(), output.status);
}

#[tokio::test]
async fn a_reader_that_stalls_while_a_command_ends_gets_all_of_its_output() {
    let (site, client) = Site::started().await;
    let id = running(&client, script_spec("sleep 300")).await;
    // Which of these leaves the buffers on the way full depends on their sizes.
    let read = async |mebibytes: usize| {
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
    futures::future::join_all([1, 8, 16, 20, 24, 28].map(read)).await;
}

#[tokio::test]
async fn a_command_that_closes_its_output_gets_all_its_input_and_one_that_leaves_input_unread_ends() {
    let (site, client) = Site::started().await;
    let (id, file) = (running(&client, script_spec("sleep 300")).await, site.server.folder.path().join("input"));
    std::fs::write(&file, payload(16 << 20)).unwrap();
    let fed = async |script| {
        FinishedCommand::run(
            site.server.yard_command(&["exec", &id, "sh", "-c", script]).stdin(std::fs::File::open(&file).unwrap()),
        )
        .await
    };
    fed("exec cat >copy 2>&1").await.expect_success();
    assert_eq!(site.server.run_yard(&["exec", &id, "wc", "-c", "copy"]).await.expect_success(), "16777216 copy\n");
    for _ in 0..5 {
        let ran = fed("echo early; exit 5").await;
        assert_eq!((ran.exit_code, &*ran.stdout), (Some(5), "early\n"), "{ran:?}");
    }
    let unreadable =
        FinishedCommand::run(site.server.yard_command(&["exec", &id, "cat"]).stdin(std::fs::File::open("/").unwrap()))
            .await;
    assert_contains(unreadable.expect_failure(), "cannot read standard input");
}

#[tokio::test]
async fn a_terminal_has_its_size_follows_a_resize_and_turns_ctrl_c_into_a_signal() {
    let (_site, client) = Site::started().await;
    let id = running(&client, script_spec("sleep 300")).await;
    let watch = "trap 'exit 42' INT; while :; do echo \"$TERM $(stty size).\"; sleep 0.1; done";
    let mut session = Session::open(&client, &id, watch, Some(TerminalSize { columns: 101, rows: 33 })).await;
    session.shows("xterm 33 101.\r\n").await;
    let terminal = Some(TerminalSize { columns: 60, rows: 20 });
    session.send.unbounded_send(ExecRequest { terminal, ..Default::default() }).unwrap();
    session.shows("xterm 20 60.").await;
    session.write("\x03");
    assert_eq!(session.exit_code().await.unwrap(), 42);
}

#[tokio::test]
async fn a_session_ends_with_its_job_and_when_its_caller_loses_the_right_to_it() {
    let (site, admin) = Site::started().await;
    let ana = admin.add_member("ana", "ADMIN", "default").await;
    let id = running(&admin.add_member("owner", "USER", "default").await, script_spec("sleep 300")).await;
    let mut session =
        Session::open(&ana, &id, "while read -r line; do echo $line >>typed; echo got $line; done", None).await;
    session.write("before\n");
    session.shows("got before").await;
    admin.grant("ana", "COLLABORATOR", "default").await;
    session.write("after\n");
    assert_eq!(session.exit_code().await.unwrap_err().code(), Code::PermissionDenied);
    assert_eq!(site.server.run_yard(&["exec", &id, "cat", "typed"]).await.expect_success(), "before\n");

    let mut session = Session::open(&admin, &id, "echo up; exec sleep 300", None).await;
    session.shows("up").await;
    admin.kill(&id).await;
    // The container's end may reach the command before it reaches us.
    let end = session.exit_code().await.map_err(|status| status.code());
    assert!(matches!(end, Ok(137 | 143) | Err(Code::FailedPrecondition)), "{end:?}");
}

#[tokio::test]
async fn a_caller_who_stops_reading_cannot_go_on_writing_after_a_revocation() {
    let (site, admin) = Site::started().await;
    let ana = admin.add_member("ana", "ADMIN", "default").await;
    let id = running(&admin.add_member("owner", "USER", "default").await, script_spec("sleep 300")).await;
    // Its own connection, which the unread output fills.
    let deaf = Client::new(&site.server.address, ana.token());
    let listen = "yes & while read -r line; do echo $line >>typed; done; echo ended >>typed";
    let session = Session::open(&deaf, &id, listen, None).await;
    let typed = async || site.server.run_yard(&["exec", &id, "cat", "typed"]).await.stdout;
    session.write("before\n");
    wait_until("the first line", async || typed().await == "before\n").await;
    admin.revoke("ana", "default").await;
    session.write("after\n");
    // The local launcher kills the command, and in a pod its input ends.
    let is_over = "grep -q ended typed || ! grep -qs 'yes [&] while' /proc/[0-9]*/cmdline";
    wait_until("the session to end", async || {
        site.server.run_yard(&["exec", &id, "sh", "-c", is_over]).await.exit_code == Some(0)
    })
    .await;
    assert_eq!(typed().await.replace("ended\n", ""), "before\n");
}

#[tokio::test]
async fn a_forwarded_port_reaches_the_job_and_a_closed_one_says_so() {
    let (site, client) = Site::started().await;
    let (id, port) = site.echoing_job(&client).await;
    let mut forward = site.server.yard_command(&["forward", &id, &format!("0:{port}")]).spawn().unwrap();
    let address = with_timeout("an address", BufReader::new(forward.stdout.take().unwrap()).lines().next_line()).await;
    let (address, sent) = (address.unwrap().unwrap(), payload(8 << 20));
    let echo = async |_| {
        let ((mut from, mut to), mut back) =
            (TcpStream::connect(&address).await.unwrap().into_split(), vec![0; sent.len()]);
        let write = async {
            to.write_all(&sent).await?;
            to.shutdown().await
        };
        tokio::try_join!(write, from.read_exact(&mut back)).unwrap();
        assert!(back == sent);
    };
    with_timeout("two echoes", futures::stream::iter(0..2).for_each_concurrent(None, echo)).await;

    let mut tunnel = client.open_stream("Tunnel", json!({"taskId": id, "port": port, "data": "aGk="})).await.unwrap();
    assert_eq!(
        [next_message(&mut tunnel).await.unwrap(), next_message(&mut tunnel).await.unwrap()],
        [Some(json!({})), Some(json!({"data": "aGk="}))]
    );
    let closed = async {
        collect_stream(Ok(client
            .open_stream("Tunnel", json!({"taskId": id, "port": site.closed_port()}))
            .await?
            .into()))
        .await
    };
    let status = closed.await.unwrap_err();
    assert_eq!(status.code(), Code::FailedPrecondition);
    assert_contains(status.message(), "refused");
}
