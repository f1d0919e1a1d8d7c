//! This module checks free text that users write, such as names, labels and paths.

use super::error::require;
use crate::domain::quoted;

/// Checks that `text` is short and has no control characters, so that it can be shown in tables and stored in indexes.
pub fn check_single_line(text: &str, max_bytes: usize) -> Result<(), String> {
    require(text.len() <= max_bytes, || format!("{} is longer than the limit of {max_bytes} bytes", quoted(text)))?;
    require(!text.contains(char::is_control), || format!("{} has a line break or control character", quoted(text)))
}
