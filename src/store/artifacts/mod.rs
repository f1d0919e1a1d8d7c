//! These modules store the inputs and outputs of tasks: uploaded code, logs, metrics and checkpoints.

mod activity;
pub(in crate::store) mod checkpoints;
pub(in crate::store) mod code;
mod continuation;
pub(in crate::store) mod logs;
pub(in crate::store) mod metric_summaries;
pub(in crate::store) mod metrics;
pub(in crate::store) mod replica_log_id;
pub(in crate::store) mod reports;
mod rungs;
