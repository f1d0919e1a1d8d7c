//! The files that the server keeps for clients on its own machine: the admin's token and its address.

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

pub fn file_error(path: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::internal(format!("{}: {error}", path.display()))
}

/// Specs and logs can hold secrets, so the folder is the server's alone.
pub fn create_private_folder(folder: &Path) -> Result<()> {
    private_file::make_folder(folder)
        .map_err(|error| format!("cannot make {} a folder: {error}", folder.display()))
        .at_field("data_dir")
}

/// `None` if the file is missing.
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

/// Of several servers that share the folder, clients find the first. That lasts while it holds what this returns.
pub fn record_address(folder: &Path, address: &str) -> Result<File> {
    let lock = File::open(folder).map_err(file_error(folder))?;
    if !matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) {
        write_private_line(folder, ADDRESS_FILE, address)?;
    }
    Ok(lock)
}

pub fn write_private_line(folder: &Path, name: &str, line: &str) -> Result<()> {
    let path = folder.join(name);
    private_file::write(&path, format!("{line}\n")).map_err(file_error(&path))
}
