//! The vocabulary and the rules. Pure: no I/O, no clock, no async.

pub mod access;
pub mod amount;
pub mod audit;
pub mod checkpoints;
pub mod code;
pub mod dependency;
pub mod diagnosis;
pub mod directory;
pub mod edit;
pub mod error;
pub mod external;
#[cfg(test)]
pub mod fixtures;
pub mod high_water_mark;
pub mod id;
pub mod kind;
pub mod lifecycle;
pub mod limits;
pub mod log;
pub mod log_folders;
pub mod node;
pub mod overlay;
mod pasted_text;
pub mod path;
pub mod ports;
pub mod probe;
pub mod quantity;
pub mod quota;
mod reply_size;
pub mod report;
pub mod script;
pub mod shape;
pub mod spec;
pub mod ssh;
pub mod storage;
pub mod submit;
pub mod supplies;
pub mod sweep;
pub mod time;
pub mod token;
pub mod usage;
pub mod vc;
pub mod yaml;

pub use error::{Error, Result};

/// The address that the server listens on, and that clients try, unless told another.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:50051";
/// The file in the data folder that holds the admin's token.
pub const ADMIN_TOKEN_FILE: &str = "admin.token";
/// The file in the data folder that says where the server last listened.
pub const ADDRESS_FILE: &str = "address";

/// At most `limit` characters of `text`, for messages that quote input of any length.
pub fn excerpt(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// `text` in quotes, shortened and with control characters escaped.
pub fn quoted(text: &str) -> String {
    format!("{:?}", excerpt(text, 60))
}

/// The first few in order, and how many more there are.
pub fn summarize_names<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    const MAX_NAMED: usize = 5;
    let names = std::collections::BTreeSet::from_iter(names);
    let first = Vec::from_iter(names.iter().take(MAX_NAMED).map(|name| name.as_str())).join(", ");
    if names.len() > MAX_NAMED { format!("{first} and {} more", names.len() - MAX_NAMED) } else { first }
}
