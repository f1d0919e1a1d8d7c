//! A command beside a local replica's program, or a connection to one of this machine's ports.

use std::{fmt::Display, io, net::Ipv4Addr, os::unix::process::ExitStatusExt, process::Stdio, time::Duration};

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

use super::{definition::ProcessDefinition, landlock::Rules};
use crate::{
    domain::quoted,
    launcher::{
        LaunchError,
        session::{
            CHUNK_BYTES, HALF_CLOSE_TIMEOUT, SessionInput, SessionInputStream, SessionOutput, SessionOutputStream,
            SessionPrivilege, TerminalDimensions, with_input_task,
        },
    },
    plan::JUPYTER_TOKEN_VARIABLE,
};

/// How long what a command left running may hold its output open.
const OUTPUT_DRAIN_TIMEOUT: Duration = Duration::from_millis(200);

pub async fn connect_to_localhost(port: u16) -> Result<TcpStream, LaunchError> {
    let connected = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await;
    let socket =
        connected.map_err(|error| LaunchError::permanent(format!("cannot connect to its port {port}: {error}")))?;
    socket.set_nodelay(true)?;
    Ok(socket)
}

/// Ends when both directions have.
pub fn relay_socket(socket: TcpStream, mut inflows: SessionInputStream) -> SessionOutputStream {
    let ((from, to), finished, fed) = (socket.into_split(), CancellationToken::new(), CancellationToken::new());
    let (quiet, feeding) = (finished.clone(), fed.clone().drop_guard());
    let inflows = async_stream::stream! {
        loop {
            let silence = async { quiet.cancelled().await; sleep(HALF_CLOSE_TIMEOUT).await };
            let Some(inflow) = (tokio::select! { inflow = inflows.next() => inflow, () = silence => None }) else { break };
            yield inflow;
        }
    };
    let feed = async move { (write_input(inflows.boxed(), to, |_, _| {}).await, drop(feeding)) };
    let rest = async_stream::stream! {
        finished.cancel();
        yield Ok(SessionOutput::PortEof);
        fed.cancelled().await;
    };
    with_input_task(feed, read_chunks(from, SessionOutput::Data).err_into().chain(rest))
}

/// The rules for a session, unless both the task and the session are a cluster admin's.
fn session_landlock_rules(
    definition: &ProcessDefinition,
    privilege: SessionPrivilege,
) -> Result<Option<Rules>, LaunchError> {
    if privilege == SessionPrivilege::ClusterAdmin && definition.program_confinement().is_none() {
        return Ok(None);
    }
    let refused = |why: &dyn Display| LaunchError::permanent(format!("the command cannot be confined: {why}"));
    let confinement = definition.confinement.as_ref().ok_or_else(|| refused(&"an earlier version started the task"))?;
    confinement.make_folders().and_then(|()| confinement.landlock_rules()).map(Some).map_err(|error| refused(&error))
}

/// With the environment and the folder of the replica's own program.
pub fn run_command(
    definition: &ProcessDefinition,
    privilege: SessionPrivilege,
    argv: &[String],
    terminal: Option<TerminalDimensions>,
    inflows: SessionInputStream,
) -> Result<SessionOutputStream, LaunchError> {
    let mut env = definition.env_with_secrets().map_err(LaunchError::Permanent)?;
    let rules = session_landlock_rules(definition, privilege)?;
    if rules.is_some() && definition.program_confinement().is_none() {
        // With Jupyter's token, the session could have the notebook run a command that is not confined.
        env.remove(JUPYTER_TOKEN_VARIABLE);
    }
    let (program, arguments) = argv.split_first().ok_or_else(|| LaunchError::permanent("there is no command"))?;
    let failed =
        |error: &dyn std::error::Error| LaunchError::permanent(format!("could not run {}: {error}", quoted(program)));
    let Some(size) = terminal else {
        let mut command = Command::new(program);
        command.args(arguments).env_clear().envs(env).current_dir(&definition.working_dir).process_group(0);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        if let Some(rules) = rules {
            // SAFETY: `enforce` only makes system calls.
            unsafe { command.pre_exec(move || rules.enforce()) };
        }
        let mut child = command.spawn().map_err(|error| failed(&error))?;
        let pipes = child.stdin.take().zip(child.stdout.take()).zip(child.stderr.take());
        let ((stdin, stdout), stderr) = pipes.ok_or_else(|| io::Error::other("a pipe is missing"))?;
        let output =
            stream::select(read_chunks(stdout, SessionOutput::Data), read_chunks(stderr, SessionOutput::Stderr));
        return Ok(with_input_task(
            write_input(inflows, stdin, |_, _| {}),
            output_until_exit(ProcessGroupGuard(child), output),
        ));
    };
    let (pty, pts) = pty_process::open().map_err(|error| failed(&error))?;
    let size_of = |TerminalDimensions { columns, rows }| pty_process::Size::new(rows, columns);
    pty.resize(size_of(size)).map_err(|error| failed(&error))?;
    let mut command = pty_process::Command::new(program).args(arguments).env_clear().env("TERM", "xterm").envs(env);
    if let Some(rules) = rules {
        // SAFETY: `enforce` only makes system calls.
        command = unsafe { command.pre_exec(move || rules.enforce()) };
    }
    let child = command.current_dir(&definition.working_dir).spawn(pts).map_err(|error| failed(&error))?;
    let (from, to) = pty.into_split();
    let feed = write_input(inflows, to, move |to, size| drop(to.resize(size_of(size))));
    Ok(with_input_task(feed, output_until_exit(ProcessGroupGuard(child), read_chunks(from, SessionOutput::Data))))
}

fn read_chunks(
    from: impl AsyncRead,
    wrap: fn(bytes::Bytes) -> SessionOutput,
) -> impl Stream<Item = io::Result<SessionOutput>> {
    ReaderStream::with_capacity(from, CHUNK_BYTES).map_ok(wrap)
}

async fn write_input<W: AsyncWrite + Unpin>(
    mut inflows: SessionInputStream,
    mut to: W,
    resize: impl Fn(&W, TerminalDimensions),
) -> io::Result<()> {
    while let Some(inflow) = inflows.next().await {
        match inflow {
            SessionInput::Data(data) => to.write_all(&data).await?,
            SessionInput::Resize(size) => resize(&to, size),
        }
    }
    to.shutdown().await
}

/// A child that leads a process group, which is killed if it is dropped before it has exited.
struct ProcessGroupGuard(Child);

impl Drop for ProcessGroupGuard {
    fn drop(&mut self) {
        if let Some(leader) = self.0.id() {
            let _ = killpg(Pid::from_raw(leader as i32), Signal::SIGKILL);
        }
    }
}

fn output_until_exit(
    mut group: ProcessGroupGuard,
    output: impl Stream<Item = io::Result<SessionOutput>> + Send + 'static,
) -> impl Stream<Item = Result<SessionOutput, LaunchError>> {
    // A terminal that has been closed reads as an error.
    let mut output = output.filter_map(async |chunk| chunk.ok()).boxed().fuse();
    async_stream::try_stream! {
        let status = loop {
            tokio::select! {
                Some(chunk) = output.next() => yield chunk,
                status = group.0.wait() => break status,
            }
        }?;
        // All that it wrote fits in its pipes, so anything past this much is another process's.
        for _ in 0..64 {
            let Ok(Some(chunk)) = timeout(OUTPUT_DRAIN_TIMEOUT, output.next()).await else { break };
            yield chunk;
        }
        yield SessionOutput::Exit(status.code().unwrap_or_else(|| 128 + status.signal().unwrap_or(0)));
    }
}
