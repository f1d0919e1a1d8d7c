//! What passes between a caller and a command or a port inside a replica.

use std::{io, time::Duration};

use bytes::Bytes;
use futures::{Stream, StreamExt, TryStreamExt, future::ready, stream::BoxStream};
use tokio::io::{AsyncRead, AsyncWrite, DuplexStream};
use tokio_util::{
    io::{ReaderStream, StreamReader},
    task::AbortOnDropHandle,
};

use super::LaunchError;
use crate::domain::tenancy::directory::Directory;

pub const CHUNK_BYTES: usize = 64 << 10;
/// Once one side of a port's connection has finished, this much silence ends the other.
pub const HALF_CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct TerminalDimensions {
    pub columns: u16,
    pub rows: u16,
}

impl TerminalDimensions {
    /// A count that no terminal has becomes the usual one.
    pub fn new_or_default(columns: i64, rows: i64) -> Self {
        let fit = |count, usual| u16::try_from(count).ok().filter(|count| *count > 0).unwrap_or(usual);
        Self { columns: fit(columns, 80), rows: fit(rows, 24) }
    }
}

/// Whom a session is for. The local launcher confines the commands of everyone but cluster admins.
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

#[derive(Debug, Clone)]
pub enum SessionTarget {
    Command {
        argv: Vec<String>,
        terminal: Option<TerminalDimensions>,
    },
    /// On the replica's loopback.
    Port(u16),
}

#[derive(Debug, Clone, PartialEq)]
pub enum SessionInput {
    Data(Bytes),
    Resize(TerminalDimensions),
}

#[derive(Debug, Clone, PartialEq)]
pub enum SessionOutput {
    /// A command's standard output, all that a terminal shows, or what a port sends.
    Data(Bytes),
    Stderr(Bytes),
    /// A port has finished sending, and may still take input.
    PortEof,
    /// The last of a command.
    Exit(i32),
}

/// Its end is the end of the input, not of the session.
pub type SessionInputStream = BoxStream<'static, SessionInput>;
/// Dropping it ends the session.
pub type SessionOutputStream = BoxStream<'static, Result<SessionOutput, LaunchError>>;

/// Runs `feed` for as long as `outflows` is kept, whether or not that is read. Neither direction waits for the other,
/// or a program that echoes would stall with both its pipes full.
pub fn with_input_task(
    feed: impl Future<Output: Send> + Send + 'static,
    outflows: impl Stream<Item = Result<SessionOutput, LaunchError>> + Send + 'static,
) -> SessionOutputStream {
    let feed = AbortOnDropHandle::new(tokio::spawn(async { drop(feed.await) }));
    outflows.inspect(move |_| _ = &feed).boxed()
}

pub trait PortConnection: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> PortConnection for T {}

/// Inflows, and what writes them.
pub fn input_pipe() -> (DuplexStream, SessionInputStream) {
    let (to, from) = tokio::io::duplex(4 * CHUNK_BYTES);
    (
        to,
        ReaderStream::with_capacity(from, CHUNK_BYTES)
            .filter_map(|chunk| ready(chunk.ok().map(SessionInput::Data)))
            .boxed(),
    )
}

/// Reads the `Data` of `outflows`.
pub fn output_reader(outflows: SessionOutputStream) -> impl AsyncRead + Send + Unpin {
    let data = |outflow| ready(Ok(if let SessionOutput::Data(data) = outflow { Some(data) } else { None }));
    StreamReader::new(outflows.try_filter_map(data).map_err(io::Error::other))
}
