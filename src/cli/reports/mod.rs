//! Holds the commands that show what jobs have reported: their metrics and their checkpoints.

pub(crate) mod checkpoints;
mod metric_export;
pub(crate) mod metrics;
mod ranking;
