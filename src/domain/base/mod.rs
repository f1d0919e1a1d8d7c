//! Ids, quantities, durations, paths, errors and limits, and how YAML files are read and messages are merged.

pub mod amount;
pub mod error;
pub mod high_water_mark;
pub mod id;
pub mod limits;
pub mod overlay;
pub(crate) mod pasted_text;
pub mod path;
pub mod quantity;
pub(crate) mod reply_size;
pub mod time;
pub mod yaml;
