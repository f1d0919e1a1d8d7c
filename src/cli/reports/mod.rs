//! Holds the commands that show what jobs have reported: their metrics and their checkpoints.

pub(crate) mod checkpoints;
pub(crate) mod metrics;
mod ranking;
