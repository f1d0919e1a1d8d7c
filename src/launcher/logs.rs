//! Declares how a launcher hands a replica's output to the server.

use async_trait::async_trait;
use futures::stream::BoxStream;

use super::{LaunchError, ReplicaHandle};
use crate::domain::artifacts::log_text::LogText;

/// The most bytes of output that one `ReplicaOutput` holds.
pub const MAX_OUTPUT_BYTES: usize = 256 << 10;

/// Streams what replicas write, in a way that can be resumed after the server restarts.
#[async_trait]
pub trait ReplicaLogs: Send + Sync {
    /// Streams what a started replica writes after `position`, which is empty or comes from an earlier `ReplicaOutput`.
    ///
    /// The stream ends when there will be no more output. It may stay open until `acknowledge_stored_output` has been
    /// called with the last position.
    fn stream_output(&self, replica: &ReplicaHandle, position: &[u8]) -> BoxStream<'static, ReplicaOutput>;

    /// Tells the launcher that the output up to `position` is stored, and will not be asked for again.
    async fn acknowledge_stored_output(&self, _replica: &ReplicaHandle, _position: &[u8]) {}

    /// Returns once all that a running replica has written before this call is stored. Fails if the replica cannot be
    /// reached. A launcher whose output does not cross a network need not wait.
    async fn wait_for_stored_output(&self, _replica: &ReplicaHandle) -> Result<(), LaunchError> {
        Ok(())
    }
}

/// A chunk of a replica's output, of at most `MAX_OUTPUT_BYTES`.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ReplicaOutput {
    /// If output is missing before `text`, the message that tells the user so.
    pub gap_message: Option<&'static str>,
    pub text: LogText,
    /// Where to resume after this chunk, in an encoding that only the launcher understands.
    pub position: Vec<u8>,
    /// Whether this chunk is known to be the last. If so, the server stores the chunk without waiting for more output.
    pub is_last: bool,
}
