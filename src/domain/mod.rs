//! The vocabulary and the rules. Pure: no I/O, no clock, no async.

pub mod access;
pub mod amount;
pub mod error;
pub mod id;
pub mod lifecycle;
pub mod limits;
pub mod log;
pub mod quantity;
pub mod spec;
pub mod time;
pub mod yaml;

pub use error::{Error, Result};

/// The address that the server listens on, and that clients try, unless told another.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:50051";
/// The file in the data folder that holds the admin's token.
pub const TOKEN_FILE: &str = "admin.token";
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
