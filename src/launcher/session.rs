//! What passes between a caller and a command or a port inside a replica.

use bytes::Bytes;
use futures::{Stream, StreamExt, stream::BoxStream};
use tokio_util::task::AbortOnDropHandle;

use super::LaunchError;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Size {
    pub columns: u16,
    pub rows: u16,
}

#[derive(Debug, Clone)]
pub enum Target {
    Command {
        argv: Vec<String>,
        terminal: Option<Size>,
    },
    /// On the replica's loopback.
    Port(u16),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Inflow {
    Data(Bytes),
    Resize(Size),
}

#[derive(Debug, Clone, PartialEq)]
pub enum Outflow {
    /// A command's standard output, all that a terminal shows, or what a port sends.
    Data(Bytes),
    Stderr(Bytes),
    /// The last of a command.
    Exit(i32),
}

/// Its end is the end of the input, not of the session.
pub type Inflows = BoxStream<'static, Inflow>;
/// Dropping it ends the session.
pub type Outflows = BoxStream<'static, Result<Outflow, LaunchError>>;

/// Runs `feed` for as long as `outflows` is kept, whether or not that is read. Neither direction waits for the other,
/// or a program that echoes would stall with both its pipes full.
pub fn with_feed(
    feed: impl Future<Output: Send> + Send + 'static,
    outflows: impl Stream<Item = Result<Outflow, LaunchError>> + Send + 'static,
) -> Outflows {
    let feed = AbortOnDropHandle::new(tokio::spawn(async { drop(feed.await) }));
    outflows.inspect(move |_| _ = &feed).boxed()
}
