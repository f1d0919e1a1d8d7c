//! Runs a command beside a local replica's program, or connects to a port on this machine.

use std::{fmt::Display, io, net::Ipv4Addr, os::unix::process::ExitStatusExt, process::Stdio, time::Duration};

use async_trait::async_trait;
use futures::{Stream, StreamExt, TryStreamExt, stream};
use nix::{
    sys::signal::{Signal, killpg},
    unistd::Pid,
};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    process::{Child, Command},
    time::{sleep, timeout},
};
use tokio_util::{io::ReaderStream, sync::CancellationToken};

use super::{LocalLauncher, definition::ProcessDefinition, landlock::Rules};
use crate::{
    domain::quoted,
    launcher::{
        LaunchError, ReplicaHandle, ReplicaSessions,
        session::{
            CHUNK_BYTES, HALF_CLOSE_TIMEOUT, PortConnection, SessionInput, SessionInputStream, SessionOutput,
            SessionOutputStream, SessionPrivilege, SessionTarget, TerminalDimensions, with_input_task,
        },
    },
    plan::JUPYTER_TOKEN_VARIABLE,
};

/// How long to wait for more output after a command has exited. A process that the command left running may hold the
/// pipes open.
const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_millis(200);
/// How many chunks to read after a command has exited. The command's unread output fits in its pipes, so any output
/// beyond this limit comes from another process.
const MAX_CHUNKS_AFTER_EXIT: usize = 64;

#[async_trait]
impl ReplicaSessions for LocalLauncher {
    async fn open_session(
        &self,
        replica: &ReplicaHandle,
        target: SessionTarget,
        privilege: SessionPrivilege,
        input: SessionInputStream,
    ) -> Result<SessionOutputStream, LaunchError> {
        match target {
            SessionTarget::Port(port) => Ok(relay_socket(connect_to_localhost(port).await?, input)),
            SessionTarget::Command { argv, terminal } => {
                let definition = self
                    .run_blocking(replica, |launcher, replica| {
                        launcher.replica_folder(replica).mark_session_and_read_definition()
                    })
                    .await?;
                run_command(&definition, privilege, &argv, terminal, input)
            }
        }
    }

    async fn connect_to_port(&self, _: &ReplicaHandle, port: u16) -> Result<Box<dyn PortConnection>, LaunchError> {
        Ok(Box::new(connect_to_localhost(port).await?))
    }
}

async fn connect_to_localhost(port: u16) -> Result<TcpStream, LaunchError> {
    let connected = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await;
    let socket = connected
        .map_err(|error| LaunchError::permanent(format!("cannot connect to the task's port {port}: {error}")))?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

/// Relays a session through `socket`. The returned stream ends when both directions have ended.
fn relay_socket(socket: TcpStream, mut input: SessionInputStream) -> SessionOutputStream {
    let (reader, writer) = socket.into_split();
    let output_ended = CancellationToken::new();
    let input_ended = CancellationToken::new();

    let output_ended_for_input = output_ended.clone();
    let input_until_silence = async_stream::stream! {
        loop {
            let silence_after_output = async {
                output_ended_for_input.cancelled().await;
                sleep(HALF_CLOSE_TIMEOUT).await;
            };
            let item = tokio::select! {
                item = input.next() => item,
                () = silence_after_output => None,
            };
            let Some(item) = item else { break };
            yield item;
        }
    };
    let input_guard = input_ended.clone().drop_guard();
    let send_input = async move {
        let _ = write_input(input_until_silence.boxed(), writer, |_, _| {}).await;
        drop(input_guard);
    };

    let after_eof = async_stream::stream! {
        output_ended.cancel();
        yield Ok(SessionOutput::PortEof);
        input_ended.cancelled().await;
    };
    with_input_task(send_input, read_chunks(reader, SessionOutput::Data).err_into().chain(after_eof))
}

/// Returns the Landlock rules that limit which paths a session's command may use. Returns `None` if a cluster admin
/// runs the command, and the task's own program is not confined either.
fn session_landlock_rules(
    definition: &ProcessDefinition,
    privilege: SessionPrivilege,
) -> Result<Option<Rules>, LaunchError> {
    if privilege == SessionPrivilege::ClusterAdmin && definition.program_confinement().is_none() {
        return Ok(None);
    }

    let refused = |why: &dyn Display| LaunchError::permanent(format!("the command cannot be confined: {why}"));
    let confinement =
        definition.confinement.as_ref().ok_or_else(|| refused(&"an earlier version of the server started the task"))?;
    confinement.make_folders().and_then(|()| confinement.landlock_rules()).map(Some).map_err(|error| refused(&error))
}

/// Runs `argv` with the environment and the working directory of the replica's own program.
fn run_command(
    definition: &ProcessDefinition,
    privilege: SessionPrivilege,
    argv: &[String],
    terminal: Option<TerminalDimensions>,
    input: SessionInputStream,
) -> Result<SessionOutputStream, LaunchError> {
    let mut env = definition.env_with_secrets().map_err(LaunchError::Permanent)?;
    let rules = session_landlock_rules(definition, privilege)?;
    if rules.is_some() && definition.program_confinement().is_none() {
        // With Jupyter's token, the session could have the notebook run a command that is not confined.
        env.remove(JUPYTER_TOKEN_VARIABLE);
    }

    let (program, arguments) = argv.split_first().ok_or_else(|| LaunchError::permanent("there is no command"))?;
    let spawn_error =
        |error: &dyn std::error::Error| LaunchError::permanent(format!("could not run {}: {error}", quoted(program)));

    let Some(size) = terminal else {
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(env).current_dir(&definition.working_dir).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if let Some(rules) = rules {
            // SAFETY: `enforce` only makes system calls.
            unsafe { command.pre_exec(move || rules.enforce()) };
        }

        let mut child = command.spawn().map_err(|error| spawn_error(&error))?;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((stdin, stdout), stderr) = pipes.ok_or_else(|| io::Error::other("a pipe is missing"))?;
        let output =
            stream::select(read_chunks(stdout, SessionOutput::Data), read_chunks(stderr, SessionOutput::Stderr));
        return Ok(with_input_task(
            write_input(input, stdin, |_, _| {}),
            output_until_exit(ProcessGroupGuard(child), output),
        ));
    };

    let (pty, pts) = pty_process::open().map_err(|error| spawn_error(&error))?;
    let to_pty_size = |TerminalDimensions { columns, rows }| pty_process::Size::new(rows, columns);
    pty.resize(to_pty_size(size)).map_err(|error| spawn_error(&error))?;
    let mut command = pty_process::Command::new(program).args(arguments).env_clear().env("TERM", "xterm").envs(env);
    if let Some(rules) = rules {
        // SAFETY: `enforce` only makes system calls.
        command = unsafe { command.pre_exec(move || rules.enforce()) };
    }
    let child = command.current_dir(&definition.working_dir).spawn(pts).map_err(|error| spawn_error(&error))?;

    let (reader, writer) = pty.into_split();
    let send_input = write_input(input, writer, move |writer, size| drop(writer.resize(to_pty_size(size))));
    Ok(with_input_task(
        send_input,
        output_until_exit(ProcessGroupGuard(child), read_chunks(reader, SessionOutput::Data)),
    ))
}

/// Reads `reader` to its end, and makes an item of output from each chunk with `wrap`.
fn read_chunks(
    reader: impl AsyncRead,
    wrap: fn(bytes::Bytes) -> SessionOutput,
) -> impl Stream<Item = io::Result<SessionOutput>> {
    ReaderStream::with_capacity(reader, CHUNK_BYTES).map_ok(wrap)
}

/// Writes a session's input to `writer`, calls `resize` for each new terminal size, and shuts `writer` down at the end.
async fn write_input<W: AsyncWrite + Unpin>(
    mut input: SessionInputStream,
    mut writer: W,
    resize: impl Fn(&W, TerminalDimensions),
) -> io::Result<()> {
    while let Some(item) = input.next().await {
        match item {
            SessionInput::Data(data) => writer.write_all(&data).await?,
            SessionInput::Resize(size) => resize(&writer, size),
        }
    }
    writer.shutdown().await
}

/// A child that leads a process group. Dropping the guard before the child has exited kills the whole group.
struct ProcessGroupGuard(Child);

impl Drop for ProcessGroupGuard {
    fn drop(&mut self) {
        if let Some(leader) = self.0.id() {
            let _ = killpg(Pid::from_raw(leader as i32), Signal::SIGKILL);
        }
    }
}

/// Passes a command's output on until the command has exited, and ends with its exit code.
fn output_until_exit(
    mut group: ProcessGroupGuard,
    output: impl Stream<Item = io::Result<SessionOutput>> + Send + 'static,
) -> impl Stream<Item = Result<SessionOutput, LaunchError>> {
    // Reading from a closed terminal gives an error, so read errors are dropped.
    let mut output = output.filter_map(async |chunk| chunk.ok()).boxed().fuse();
    async_stream::try_stream! {
        let status = loop {
            tokio::select! {
                Some(chunk) = output.next() => yield chunk,
                status = group.0.wait() => break status,
            }
        }?;

        for _ in 0..MAX_CHUNKS_AFTER_EXIT {
            let Ok(Some(chunk)) = timeout(OUTPUT_DRAIN_TIMEOUT, output.next()).await else { break };
            yield chunk;
        }
        yield SessionOutput::Exit(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)));
    }
}
