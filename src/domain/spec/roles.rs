//! This module has the well-known names of roles, and the limits on how many replicas a role may have. A role is a
//! named group of a task's replicas, such as its workers.

use crate::domain::{
    Result,
    base::error::{AtField, require},
};

/// The only role of a task that is not distributed.
pub const MAIN_ROLE: &str = "main";
/// The role whose replicas come first in rank order, if a job has this role.
pub const CHIEF_ROLE: &str = "chief";
pub const WORKER_ROLE: &str = "worker";
pub const EVALUATOR_ROLE: &str = "evaluator";
/// The most replicas that a job may have and still give each replica a list of all addresses. The total size of these
/// lists grows with the square of the number of replicas.
pub const MAX_LISTED_PEERS: usize = 512;
/// The most replicas in a role, whatever limit an admin sets. Together with `MAX_ROLE_NAME_BYTES`, this bound keeps a
/// pod's name within 63 characters.
const MAX_REPLICA_COUNT: i32 = 65_536;
const MAX_ROLE_NAME_BYTES: usize = 12;

/// Returns a role's or a replica's name with `master`, TensorFlow's older word, replaced by `chief`.
pub fn canonical_name(name: &str) -> String {
    match name.strip_prefix("master") {
        Some(rest) if rest.is_empty() || rest.starts_with('-') => format!("{CHIEF_ROLE}{rest}"),
        _ => name.to_owned(),
    }
}

/// Checks the name of a role that a job defines for itself, without a framework.
pub fn check_custom_role_name(name: &str) -> Result<(), String> {
    let is_word = (1..=MAX_ROLE_NAME_BYTES).contains(&name.len()) && name.bytes().all(|c| c.is_ascii_lowercase());
    require(is_word && name != MAIN_ROLE, || {
        format!("a role's name must be up to {MAX_ROLE_NAME_BYTES} lower-case letters, and not `{MAIN_ROLE}`")
    })
}

/// Checks and returns the number of replicas in `field`. An unset count defaults to `min`.
pub fn check_replica_count(count: Option<i32>, min: i32, field: &str) -> Result<i32> {
    let count = count.unwrap_or(min);
    require(count >= min, || format!("{count} is out of range; write at least {min}")).at_field(field)?;
    require(count <= MAX_REPLICA_COUNT, || {
        format!("{count} is more than the limit of {MAX_REPLICA_COUNT} replicas in a job")
    })
    .at_field(field)?;
    Ok(count)
}
