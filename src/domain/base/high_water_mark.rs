//! A high-water mark records how far a database has advanced.
//!
//! A copy of the mark is kept outside the database, so that a server can tell when the database has gone back in time,
//! as it does when a backup is restored.

use serde::{Deserialize, Serialize};

/// The numbers of a database's newest event and newest audit record. Every change of a task, and every change that a
/// user makes, raises at least one of the two numbers.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct HighWaterMark {
    pub last_event: i64,
    pub last_record: i64,
}

impl HighWaterMark {
    /// Whether this mark includes an event or an audit record that a database at `other` lacks.
    pub fn is_ahead_of(self, other: Self) -> bool {
        self.last_event > other.last_event || self.last_record > other.last_record
    }

    /// Returns the mark that has the higher of each number.
    pub fn max(self, other: Self) -> Self {
        Self { last_event: self.last_event.max(other.last_event), last_record: self.last_record.max(other.last_record) }
    }
}
