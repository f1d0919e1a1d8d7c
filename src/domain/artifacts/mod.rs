//! This module covers what a task brings or produces: uploaded code, logs, log folders, metric reports and checkpoints.

pub mod checkpoints;
pub mod code;
pub mod early_stopping;
pub mod log_folders;
pub mod log_search;
pub mod log_text;
pub mod report;
