//! This module defines the ids of tasks, attempts, servers and virtual clusters, and parses the id prefixes and
//! cursors that clients send.

use std::{fmt, ops::RangeInclusive, str::FromStr};

use sha2::{Digest, Sha256};
use uuid::Uuid;

use super::text::check_single_line;
use crate::domain::quoted;

/// The id of a task, or of a sweep, which is a set of jobs that were submitted together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct TaskId(pub Uuid);

impl fmt::Display for TaskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

impl FromStr for TaskId {
    type Err = uuid::Error;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        text.parse().map(Self)
    }
}

/// Identifies one attempt of a task. An attempt is one try at running the task.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct AttemptId {
    pub task: TaskId,
    /// The attempt's number within its task, counting from 1.
    pub number: i32,
}

/// Derives a UUID that looks random, but is always the same for the same `seed`.
pub fn derive_uuid(seed: impl AsRef<[u8]>) -> Uuid {
    let mut bytes = [0; 16];
    bytes.copy_from_slice(&Sha256::digest(seed)[..16]);
    uuid::Builder::from_random_bytes(bytes).into_uuid()
}

impl AttemptId {
    /// Derives the id of this attempt's replica with the given name, such as `worker-0`.
    pub fn replica_id(self, name: &str) -> Uuid {
        derive_uuid(format!("{} {} {name}", self.task, self.number))
    }
}

/// A whole task id or the beginning of one, as a user typed it.
#[derive(Debug, Clone, PartialEq)]
pub struct IdPrefix {
    text: String,
    id_range: RangeInclusive<Uuid>,
}

impl IdPrefix {
    /// Returns the range of all ids that start with this prefix.
    pub fn id_range(&self) -> &RangeInclusive<Uuid> {
        &self.id_range
    }
}

impl FromStr for IdPrefix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let digits = text.replace('-', "");
        let pad_with = |filler: &str| Uuid::parse_str(&(digits.clone() + &filler.repeat(32 - digits.len()))).ok();
        if (4..=32).contains(&digits.len())
            && let Some(lowest) = pad_with("0")
            && let Some(highest) = pad_with("f")
        {
            return Ok(Self { id_range: lowest..=highest, text: text.to_owned() });
        }
        Err(format!("{} is not a task id; give the id or its first four or more characters", quoted(text)))
    }
}

impl fmt::Display for IdPrefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Checks text that names a task or a sweep: an id, the beginning of an id, or a name.
pub fn check_id_or_name(text: &str) -> Result<(), String> {
    /// The longest name has 256 characters of four bytes each.
    const MAX_NAME_BYTES: usize = 1024;
    if text.trim().is_empty() {
        return Err("is empty; give an id, its first four or more characters, or a name".into());
    }
    check_single_line(text.trim(), MAX_NAME_BYTES)
}

/// Parses a cursor or a page token, which is a position in some sequence. Empty text gives `None`.
pub fn parse_cursor(text: &str) -> Result<Option<i64>, String> {
    match text.parse::<i64>() {
        _ if text.is_empty() => Ok(None),
        Ok(position @ 0..) => Ok(Some(position)),
        _ => Err(format!("{} did not come from this call; pass the value from its last reply", quoted(text))),
    }
}

/// An id that tells apart the servers that share a database at the same time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct ServerId(pub u16);

impl ServerId {
    /// Makes an id from the top 14 bits of `random`. The id must fit in 14 bits, because it becomes part of the attempt
    /// number of a file-access replica, which lets users read a stopped task's files. See `plan::file_access`.
    pub fn from_random(random: u32) -> Self {
        Self((random >> 18) as u16)
    }
}

impl fmt::Display for ServerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// The id of a virtual cluster. Unlike a name, an id is never used again after its virtual cluster is deleted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct VcId(pub i64);

impl VcId {
    /// In a set of ids, this id stands for every virtual cluster, including those that were deleted.
    pub const ANY: Self = Self(0);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_covers_the_ids_that_start_with_it() {
        let id: Uuid = "3f2a9c10-77b1-4c2e-9d3a-0123456789ab".parse().unwrap();
        for prefix in ["3f2a", "3F2A9", " 3f2a9c10-7\n", "3f2a9c1077b1", &id.to_string()] {
            assert!(prefix.parse::<IdPrefix>().unwrap().id_range().contains(&id), "{prefix}");
        }
        assert!(!"3f2b".parse::<IdPrefix>().unwrap().id_range().contains(&id));
    }

    #[test]
    fn text_of_the_wrong_length_or_with_other_than_hex_digits_is_not_a_prefix() {
        for text in ["", "3f2", "3f-2", "resnet", "%%%%", "模型模型", &"a".repeat(33)] {
            assert!(text.parse::<IdPrefix>().unwrap_err().contains("four or more"), "{text}");
        }
    }
}
