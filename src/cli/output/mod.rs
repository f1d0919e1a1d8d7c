//! Formats what the client prints: JSON, tables, charts, and logs with their progress bars collapsed.

pub(crate) mod browser;
pub(crate) mod chart;
pub(crate) mod csv;
pub(crate) mod log_view;
pub(crate) mod print;
pub(crate) mod progress_bars;
pub(crate) mod report_lines;
pub(crate) mod streamed_json;
