//! Identifies the replica that a piece of output or a report came from.

use crate::domain::base::id::AttemptId;

/// Identifies one replica of one attempt, as the source of output and reports.
#[derive(Debug, Clone)]
pub struct ReplicaLogId {
    pub attempt: AttemptId,
    pub replica: String,
}

impl ReplicaLogId {
    /// Returns the key of the replica's rows in `log_source` and `replica_progress`.
    pub(super) fn primary_key(&self) -> (uuid::Uuid, i32, String) {
        (self.attempt.task.0, self.attempt.number, self.replica.clone())
    }
}
