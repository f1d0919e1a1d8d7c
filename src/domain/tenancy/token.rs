//! Bearer tokens and their ids.

use sha2::{Digest, Sha256};

/// Starts every token that the server makes.
pub const TOKEN_PREFIX: &str = "yard_";

/// Tokens are random and long, so a fast hash without salt is enough.
pub fn token_id(token: &str) -> String {
    hex::encode(Sha256::digest(token))
}

/// As much of an id as is shown. Text that is given as one may be a token itself, and this much of that is harmless.
pub fn short_token_id(id: &str) -> &str {
    id.get(..12).unwrap_or(id)
}

/// Or the start of one.
pub fn is_token_id(text: &str) -> bool {
    (4..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
