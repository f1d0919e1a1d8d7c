//! How far a database has come. A copy is kept outside the database, so that a server can tell when the database has
//! gone back in time, as it does when a backup is restored.

use serde::{Deserialize, Serialize};

/// The numbers of a database's newest event and newest audit record. Every change of a task, and every change that a
/// user makes, raises at least one of them.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct HighWaterMark {
    pub last_event: i64,
    pub last_record: i64,
}

impl HighWaterMark {
    /// Whether a database that stands at `other` lacks something that it had at this mark.
    pub fn is_ahead_of(self, other: Self) -> bool {
        self.last_event > other.last_event || self.last_record > other.last_record
    }

    /// The higher of each number.
    pub fn max(self, other: Self) -> Self {
        Self { last_event: self.last_event.max(other.last_event), last_record: self.last_record.max(other.last_record) }
    }
}
