//! Derives a bearer token's id, which the server stores in place of the token.

use sha2::{Digest, Sha256};

/// The prefix of every token that the server makes.
pub const TOKEN_PREFIX: &str = "yard_";

/// Hashes a token to get its id. Tokens are random and long, so a fast hash without salt is enough.
pub fn token_id(token: &str) -> String {
    hex::encode(Sha256::digest(token))
}

/// The start of an id, which is all that messages show. A user may send a token in place of an id by mistake, and
/// showing only the start of a token is harmless.
pub fn short_token_id(id: &str) -> &str {
    id.get(..12).unwrap_or(id)
}

/// Whether `text` could be a token's id, or a prefix of an id.
pub fn is_token_id(text: &str) -> bool {
    (4..=64).contains(&text.len()) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}
