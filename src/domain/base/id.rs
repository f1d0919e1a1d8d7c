//! Task ids, their prefixes, and cursors.

use std::{fmt, ops::RangeInclusive, str::FromStr};

use sha2::{Digest, Sha256};
use uuid::Uuid;

use crate::domain::quoted;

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

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct AttemptId {
    pub task: TaskId,
    pub number: i32,
}

/// A UUID that looks random, and is the same for the same `seed`.
pub fn derive_uuid(seed: impl AsRef<[u8]>) -> Uuid {
    let mut random = [0; 16];
    random.copy_from_slice(&Sha256::digest(seed)[..16]);
    uuid::Builder::from_random_bytes(random).into_uuid()
}

impl AttemptId {
    pub fn replica_id(self, name: &str) -> Uuid {
        derive_uuid(format!("{} {} {name}", self.task, self.number))
    }
}

/// A whole id or its beginning, as a user typed it.
#[derive(Debug, Clone, PartialEq)]
pub struct IdPrefix {
    text: String,
    id_range: RangeInclusive<Uuid>,
}

impl IdPrefix {
    pub fn id_range(&self) -> &RangeInclusive<Uuid> {
        &self.id_range
    }
}

impl FromStr for IdPrefix {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let digits = text.replace('-', "");
        let fill = |digit: &str| Uuid::parse_str(&(digits.clone() + &digit.repeat(32 - digits.len()))).ok();
        let ids = (4..=32).contains(&digits.len()).then(|| Some(fill("0")?..=fill("f")?)).flatten();
        let problem = || format!("{} is not a task id; give the id or its first four or more characters", quoted(text));
        Ok(Self { id_range: ids.ok_or_else(problem)?, text: text.to_owned() })
    }
}

impl fmt::Display for IdPrefix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// Reads a cursor or page token. Each is a position in some sequence; empty means none.
pub fn parse_cursor(text: &str) -> Result<Option<i64>, String> {
    match text.parse::<i64>() {
        _ if text.is_empty() => Ok(None),
        Ok(position @ 0..) => Ok(Some(position)),
        _ => Err(format!("{} did not come from this call; pass the value from its last reply", quoted(text))),
    }
}

/// Tells apart the servers that share a database at one time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct ServerId(pub u16);

impl ServerId {
    /// It has 14 bits.
    pub fn from_random(random: u32) -> Self {
        Self((random >> 18) as u16)
    }
}

impl std::fmt::Display for ServerId {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(out)
    }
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
    fn short_or_foreign_text_is_no_prefix() {
        for text in ["", "3f2", "3f-2", "resnet", "%%%%", "模型模型", &"a".repeat(33)] {
            assert!(text.parse::<IdPrefix>().unwrap_err().contains("four or more"), "{text}");
        }
    }
}
