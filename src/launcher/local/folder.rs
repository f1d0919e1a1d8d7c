//! The folder that a keeper and the server share.
//!
//! `definition.json` is what to run, `status.json` how far that has come, and `output.N` what it wrote.
//! Two named pipes carry only wake-ups: `bell` to the server, `stop` to the keeper. The keeper holds `bell` open
//! from the moment that it is forked, so end-of-file there means that it is gone. No process id is trusted for that.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use nix::{errno::Errno, fcntl::OFlag, sys::stat::Mode};
use serde::{Deserialize, Serialize};
use tokio::net::unix::pipe;

use super::definition::Definition;
use crate::private_file;

/// A file of blanks that becomes the last status if the disk is full by then.
const SPARE_STATUS: &str = "status.spare";

pub const STATUS_CHANGED: u8 = b's';
pub const OUTPUT_GREW: u8 = b'o';

/// Times are Unix milliseconds.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    /// Written before the program is started, so that it never starts twice.
    Starting,
    /// Until the server has put its archive in `code`.
    AwaitingCode,
    NotStarted {
        /// A `Reason`.
        reason: i32,
        why: String,
    },
    Running {
        start: i64,
        group: i32,
    },
    Exited {
        start: i64,
        end: i64,
        code: i32,
        stopped: bool,
    },
}

#[derive(Clone)]
pub struct Folder(pub PathBuf);

impl Folder {
    /// Returns the keeper's ends of `stop` and `bell`.
    pub fn create(&self, definition: &Definition) -> io::Result<(File, File)> {
        fs::create_dir_all(&self.0)?;
        fs::write(self.0.join("definition.json"), serde_json::to_vec(definition)?)?;
        fs::write(self.0.join(SPARE_STATUS), [b' '; 4096])?;
        // Opened both ways, a pipe neither waits for the other side nor breaks without it.
        let pipe = |name, flags: OFlag| match nix::unistd::mkfifo(&self.0.join(name), Mode::S_IRUSR | Mode::S_IWUSR) {
            Ok(()) | Err(Errno::EEXIST) => open(&self.0.join(name), true, true, flags),
            Err(error) => Err(error.into()),
        };
        Ok((pipe("stop", OFlag::empty())?, pipe("bell", OFlag::O_NONBLOCK)?))
    }

    pub fn definition(&self) -> io::Result<Definition> {
        Ok(serde_json::from_slice(&fs::read(self.0.join("definition.json"))?)?)
    }

    /// Notes that a command is run beside the program, and returns what that is to share with it.
    pub fn enter(&self) -> io::Result<Definition> {
        fs::write(self.0.join("entered"), "")?;
        self.definition()
    }

    pub fn was_entered(&self) -> bool {
        self.0.join("entered").exists()
    }

    /// A damaged status tells only that the program may have started.
    pub fn status(&self) -> io::Result<Option<Status>> {
        let status = unless_missing(fs::read(self.0.join("status.json")))?;
        Ok(status.map(|status| serde_json::from_slice(&status).unwrap_or(Status::Starting)))
    }

    pub fn set_status(&self, status: &Status) -> io::Result<()> {
        let (path, json) = (self.0.join("status.json"), serde_json::to_vec(status)?);
        match private_file::replace(&path, &json) {
            Err(error) if error.kind() == ErrorKind::StorageFull && matches!(status, Status::Exited { .. }) => {
                // Writing over the spare file's blanks takes no new space.
                let mut spare = open(&self.0.join(SPARE_STATUS), false, true, OFlag::empty())?;
                spare.write_all(&json)?;
                spare.sync_data()?;
                fs::rename(self.0.join(SPARE_STATUS), path)
            }
            written => written,
        }
    }

    pub fn code(&self) -> PathBuf {
        self.0.join("code")
    }

    pub fn segment(&self, number: u64) -> PathBuf {
        self.0.join(format!("output.{number}"))
    }

    pub fn last_output(&self) -> Option<jiff::Timestamp> {
        let newest = self.segments().ok()?.into_iter().max()?;
        fs::metadata(self.segment(newest)).ok()?.modified().ok()?.try_into().ok()
    }

    /// The numbers of the output files.
    pub fn segments(&self) -> io::Result<Vec<u64>> {
        let number = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("output.")?.parse().ok();
        Ok(fs::read_dir(&self.0)?.flatten().filter_map(number).collect())
    }

    /// The server's end of `bell`, if a keeper holds the other. Read the status afterwards: a ring may be swallowed.
    pub fn listen(&self) -> io::Result<Option<pipe::Receiver>> {
        let Some(mut bell) = unless_missing(open(&self.0.join("bell"), true, false, OFlag::O_NONBLOCK))? else {
            return Ok(None);
        };
        match bell.read_to_end(&mut Vec::new()) {
            Ok(_) => Ok(None),
            Err(error) if error.kind() == ErrorKind::WouldBlock => pipe::Receiver::from_file(bell).map(Some),
            Err(error) => Err(error),
        }
    }

    /// Does nothing if there is no keeper.
    pub fn ask_to_stop(&self) -> io::Result<()> {
        let asked = open(&self.0.join("stop"), false, true, OFlag::O_NONBLOCK).and_then(|mut stop| stop.write(b"."));
        match asked.map_err(|error| (error.raw_os_error().map(Errno::from_raw), error)) {
            Ok(_) | Err((Some(Errno::ENOENT | Errno::ENXIO | Errno::EPIPE | Errno::EAGAIN), _)) => Ok(()),
            Err((_, error)) => Err(error),
        }
    }
}

fn open(path: &Path, read: bool, write: bool, flags: OFlag) -> io::Result<File> {
    OpenOptions::new().read(read).write(write).custom_flags(flags.bits()).open(path)
}

pub fn unless_missing<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
