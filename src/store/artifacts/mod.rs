//! What tasks bring and produce: uploaded code, logs, metrics and checkpoints.

pub(crate) mod checkpoints;
pub(crate) mod code;
pub(crate) mod logs;
pub(crate) mod metrics;
pub(crate) mod reports;
