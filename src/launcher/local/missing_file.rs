//! Tells a missing file, which is often normal, from other I/O errors.

use std::io::{self, ErrorKind};

/// Turns the error `NotFound` into `Ok(None)`, and keeps every other error.
pub fn none_if_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
