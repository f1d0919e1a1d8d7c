//! Declares how a caller reaches into a running replica. A session is a two-way stream to a command that runs inside
//! the replica, or to one of the replica's ports.

use std::{io, time::Duration};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, future::ready, stream::BoxStream};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream};
use tokio_util::{
    io::{ReaderStream, StreamReader},
    task::AbortOnDropHandle,
};

use super::{LaunchError, ReplicaHandle};
use crate::{
    domain::tenancy::directory::Directory,
    proto::{Port, Task},
};

/// The most bytes that a session reads from a pipe or a socket at once.
pub const CHUNK_BYTES: usize = 64 << 10;
/// Once one direction of a port's connection has finished, this much silence ends the other direction.
pub const HALF_CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// Runs commands in running replicas, connects to their ports, and exposes those ports.
#[async_trait]
pub trait ReplicaSessions: Send + Sync {
    /// Starts a command, or connects to a port, inside a running replica.
    async fn open_session(
        &self,
        replica: &ReplicaHandle,
        target: SessionTarget,
        privilege: SessionPrivilege,
        input: SessionInputStream,
    ) -> Result<SessionOutputStream, LaunchError>;

    /// Connects to a port of a running replica by the most direct route.
    async fn connect_to_port(&self, replica: &ReplicaHandle, port: u16)
    -> Result<Box<dyn PortConnection>, LaunchError>;

    /// Opens a port of a running replica to everyone. A launcher that cannot do so refuses the task earlier, in
    /// `check_task_inputs`.
    async fn expose(&self, _replica: &ReplicaHandle, _port: &ExposedPort) -> Result<(), LaunchError> {
        Ok(())
    }

    /// Undoes `expose`. Does nothing if the port is not exposed.
    async fn unexpose(&self, _replica: &ReplicaHandle, _port: &ExposedPort) -> Result<(), LaunchError> {
        Ok(())
    }

    /// Returns the address at which users reach an exposed port.
    async fn exposed_address(
        &self,
        _replica: &ReplicaHandle,
        _port: &ExposedPort,
    ) -> Result<ExposedAddress, LaunchError> {
        Ok(ExposedAddress::Pending)
    }
}

/// A port that the task's spec opens to everyone, bypassing the gateway, which is the server's authenticating proxy.
#[derive(Debug, Clone)]
pub struct ExposedPort {
    /// The index of this port in the task's list of ports.
    pub port_index: usize,
    pub port: u16,
    /// The type of the Kubernetes Service that exposes the port.
    pub service_type: String,
}

impl ExposedPort {
    /// Returns `None` if the spec does not expose `port`.
    pub fn from_port(port_index: usize, port: &Port) -> Option<Self> {
        Some(Self { port_index, port: port.number(), service_type: port.expose.clone()? })
    }

    /// Returns each of the task's exposed ports, with the replica of the latest attempt that serves it. The ports
    /// that have been removed are included, because their Services may still exist.
    pub fn all_in_latest_attempt(task: &Task) -> Vec<(ReplicaHandle, Self)> {
        let with_replica = |(port_index, port): (_, Port)| {
            let exposed = Self::from_port(port_index, &port)?;
            Some((ReplicaHandle::in_latest_attempt(task, port.replica())?, exposed))
        };
        task.all_ports_by_position().filter_map(with_replica).collect()
    }
}

/// Where users reach an exposed port, or why they cannot yet.
#[derive(Debug, Clone, PartialEq)]
pub enum ExposedAddress {
    Url(String),
    /// The cluster has not assigned an address yet.
    Pending,
    /// The port is open on the nodes, but no node is ready to serve it.
    NoReadyNode,
}

/// The size of a terminal, in characters.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TerminalDimensions {
    pub columns: u16,
    pub rows: u16,
}

impl TerminalDimensions {
    /// Converts a size that a client has sent. A count that is not positive or is too large is replaced by 80 columns
    /// or 24 rows.
    pub fn new_or_default(columns: i64, rows: i64) -> Self {
        let valid_or = |count, default| u16::try_from(count).ok().filter(|count| *count > 0).unwrap_or(default);
        Self { columns: valid_or(columns, 80), rows: valid_or(rows, 24) }
    }
}

/// The privilege of the user who opens a session. The local launcher confines the commands of everyone but cluster
/// admins, so that those commands cannot reach the server's files or other users' tasks.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum SessionPrivilege {
    ClusterAdmin,
    User,
}

impl SessionPrivilege {
    pub fn for_user(directory: &Directory, user: &str) -> Self {
        if directory.is_cluster_admin(user) { Self::ClusterAdmin } else { Self::User }
    }
}

/// What a session connects to.
#[derive(Debug, Clone)]
pub enum SessionTarget {
    /// A new process, which gets a terminal if `terminal` is set.
    Command { argv: Vec<String>, terminal: Option<TerminalDimensions> },
    /// A port on the replica's loopback interface.
    Port(u16),
}

/// What a caller sends into a session.
#[derive(Debug, Clone, PartialEq)]
pub enum SessionInput {
    Data(Bytes),
    Resize(TerminalDimensions),
}

/// What a caller receives from a session.
#[derive(Debug, Clone, PartialEq)]
pub enum SessionOutput {
    /// A command's standard output, all that a terminal shows, or what a port sends.
    Data(Bytes),
    Stderr(Bytes),
    /// The port has finished sending, and may still take input.
    PortEof,
    /// The command's exit code, which is the last item of its session.
    Exit(i32),
}

/// The input of a session. The end of this stream ends the input, but not the session.
pub type SessionInputStream = BoxStream<'static, SessionInput>;
/// The output of a session. Dropping this stream ends the session.
pub type SessionOutputStream = BoxStream<'static, Result<SessionOutput, LaunchError>>;

/// Runs `send_input` in the background for as long as the returned stream is kept, whether or not the stream is read.
///
/// Neither direction waits for the other. Otherwise a program that echoes its input would stall with both pipes full.
pub fn with_input_task(
    send_input: impl Future<Output: Send> + Send + 'static,
    output: impl Stream<Item = Result<SessionOutput, LaunchError>> + Send + 'static,
) -> SessionOutputStream {
    let input_task = AbortOnDropHandle::new(tokio::spawn(async { drop(send_input.await) }));
    // The closure owns `input_task`, which keeps the task running for as long as the stream lives.
    output.inspect(move |_| _ = &input_task).boxed()
}

/// A two-way byte stream to a replica's port.
pub trait PortConnection: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> PortConnection for T {}

/// Returns a writer, and a session input that carries whatever is written to that writer.
pub fn input_pipe() -> (DuplexStream, SessionInputStream) {
    let (writer, reader) = tokio::io::duplex(4 * CHUNK_BYTES);
    let chunks = ReaderStream::with_capacity(reader, CHUNK_BYTES);
    let input = chunks.filter_map(|chunk| ready(chunk.ok().map(SessionInput::Data)));
    (writer, input.boxed())
}

/// Turns a session's output into a reader of its `Data` items. All other items are skipped.
pub fn output_reader(output: SessionOutputStream) -> impl AsyncRead + Send + Unpin {
    let data = |item| ready(Ok(if let SessionOutput::Data(data) = item { Some(data) } else { None }));
    StreamReader::new(output.try_filter_map(data).map_err(io::Error::other))
}
