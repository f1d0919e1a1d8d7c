//! This module holds the basics that everything else uses: ids, quantities, durations, paths, errors and limits, the
//! reading of YAML files, and the merging of messages.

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
pub mod text;
pub mod time;
pub mod yaml;
