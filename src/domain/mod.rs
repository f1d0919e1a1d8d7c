//! This module holds Marshalyard's vocabulary and rules. It is pure: it does no I/O, reads no clock and has no async
//! code.

pub mod artifacts;
pub mod base;
pub mod cluster;
#[cfg(test)]
pub mod fixtures;
pub mod health;
pub mod lifecycle;
pub mod notification;
pub mod spec;
pub mod submit;
pub mod tenancy;

pub use base::error::{Error, Result};

/// The address that the server listens on, and that clients try, when no other is configured.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:50051";
/// The file in the server's data folder that holds the admin's token.
pub const ADMIN_TOKEN_FILE: &str = "admin.token";
/// The file in the server's data folder that says where the server last listened.
pub const ADDRESS_FILE: &str = "address";

/// Cuts `text` to `limit` characters and marks a cut with `…`, for messages that quote input of any length.
pub fn excerpt(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Puts `text` in quotes for a message, shortened and with control characters escaped.
pub fn quoted(text: &str) -> String {
    format!("{:?}", excerpt(text, 60))
}

/// Lists the first few distinct names in sorted order, and says how many more there are.
pub fn summarize_names<'a>(names: impl IntoIterator<Item = &'a String>) -> String {
    const MAX_NAMED: usize = 5;
    let names = std::collections::BTreeSet::from_iter(names);
    let listed = Vec::from_iter(names.iter().take(MAX_NAMED).map(|name| name.as_str())).join(", ");
    if names.len() > MAX_NAMED { format!("{listed} and {} more", names.len() - MAX_NAMED) } else { listed }
}
