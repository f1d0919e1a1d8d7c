//! Holds the commands that show what jobs have reported: their metrics and their checkpoints.

pub(crate) mod checkpoints;
mod metric_series;
pub(crate) mod metrics;
mod ranking;
pub(crate) mod search_metric;
