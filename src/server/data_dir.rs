//! Keeps the files in the data folder that clients on the same machine read: the admin's token and the server's
//! address.

use std::{
    fs::{File, TryLockError},
    io,
    path::Path,
};

use crate::{
    domain::{ADDRESS_FILE, ADMIN_TOKEN_FILE, Error, Result, base::error::AtField},
    private_file, text_file,
};

const MIN_TOKEN_CHARS: usize = 32;

/// Returns a function that turns an I/O error into an internal error that names `path`.
pub fn file_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::internal(format!("{}: {error}", path.display()))
}

/// Creates a data folder that only the server's user can open, because specs and logs can hold secrets.
pub fn create_private_folder(folder: &Path) -> Result<()> {
    private_file::make_folder(folder)
        .map_err(|error| format!("cannot create the folder {}: {error}", folder.display()))
        .at_field("data_dir")
}

/// Reads the token in `path`. Returns `None` if the file is missing.
pub fn read_admin_token(path: &Path) -> Result<Option<String>> {
    if !path.exists() {
        return Ok(None);
    }
    let token = text_file::read(path).map_err(Error::Internal)?.trim().to_owned();
    if token.len() < MIN_TOKEN_CHARS || !token.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Error::internal(format!(
            "{} holds no usable token, which is one word of {MIN_TOKEN_CHARS} or more characters; \
             the server makes a new one if there is no {ADMIN_TOKEN_FILE} and no admin_token_file",
            path.display()
        )));
    }
    Ok(Some(token))
}

/// Writes the server's address into the folder, unless another running server has already done so.
///
/// The first server to get here locks the folder through the returned file. No other server replaces the address for as
/// long as that file stays open.
pub fn record_address(folder: &Path, address: &str) -> Result<File> {
    let lock = File::open(folder).map_err(file_error(folder))?;
    if !matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
        write_private_line(folder, ADDRESS_FILE, address)?;
    }
    Ok(lock)
}

/// Writes a file of one line that only the server's user can read.
pub fn write_private_line(folder: &Path, name: &str, line: &str) -> Result<()> {
    let path = folder.join(name);
    private_file::write(&path, format!("{line}\n")).map_err(file_error(&path))
}
