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

use super::definition::ProcessDefinition;
use crate::private_file;

/// A file of blanks that becomes the last status if the disk is full by then.
const SPARE_STATUS_FILE: &str = "status.spare";

pub const STATUS_CHANGED: u8 = b's';
pub const OUTPUT_GREW: u8 = b'o';

/// Times are Unix milliseconds.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SupervisorStatus {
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
pub struct ReplicaFolder(pub PathBuf);

impl ReplicaFolder {
    /// Returns the keeper's ends of `stop` and `bell`.
    pub fn create(&self, definition: &ProcessDefinition) -> io::Result<(File, File)> {
        fs::create_dir_all(&self.0)?;
        fs::write(self.0.join("definition.json"), serde_json::to_vec(definition)?)?;
        fs::write(self.0.join(SPARE_STATUS_FILE), [b' '; 4096])?;
        // Opened both ways, a pipe neither waits for the other side nor breaks without it.
        let pipe = |name, flags: OFlag| match nix::unistd::mkfifo(&self.0.join(name), Mode::S_IRUSR | Mode::S_IWUSR) {
            Ok(()) | Err(Errno::EEXIST) => open_with_flags(&self.0.join(name), true, true, flags),
            Err(error) => Err(error.into()),
        };
        Ok((pipe("stop", OFlag::empty())?, pipe("bell", OFlag::O_NONBLOCK)?))
    }

    pub fn read_definition(&self) -> io::Result<ProcessDefinition> {
        Ok(serde_json::from_slice(&fs::read(self.0.join("definition.json"))?)?)
    }

    /// Notes that a command is run beside the program, and returns what that is to share with it.
    pub fn mark_session_and_read_definition(&self) -> io::Result<ProcessDefinition> {
        fs::write(self.0.join("entered"), "")?;
        self.read_definition()
    }

    pub fn has_had_session(&self) -> bool {
        self.0.join("entered").exists()
    }

    /// A damaged status tells only that the program may have started.
    pub fn read_status(&self) -> io::Result<Option<SupervisorStatus>> {
        let status = none_if_not_found(fs::read(self.0.join("status.json")))?;
        Ok(status.map(|status| serde_json::from_slice(&status).unwrap_or(SupervisorStatus::Starting)))
    }

    pub fn write_status(&self, status: &SupervisorStatus) -> io::Result<()> {
        let (path, json) = (self.0.join("status.json"), serde_json::to_vec(status)?);
        match private_file::replace(&path, &json) {
            Err(error)
                if error.kind() == ErrorKind::StorageFull && matches!(status, SupervisorStatus::Exited { .. }) =>
            {
                // Writing over the spare file's blanks takes no new space.
                let mut spare = open_with_flags(&self.0.join(SPARE_STATUS_FILE), false, true, OFlag::empty())?;
                spare.write_all(&json)?;
                spare.sync_data()?;
                fs::rename(self.0.join(SPARE_STATUS_FILE), path)
            }
            written => written,
        }
    }

    pub fn code_archive_path(&self) -> PathBuf {
        self.0.join("code")
    }

    pub fn segment_path(&self, number: u64) -> PathBuf {
        self.0.join(format!("output.{number}"))
    }

    pub fn last_output_time(&self) -> Option<jiff::Timestamp> {
        let newest = self.segment_numbers().ok()?.into_iter().max()?;
        fs::metadata(self.segment_path(newest)).ok()?.modified().ok()?.try_into().ok()
    }

    /// The numbers of the output files.
    pub fn segment_numbers(&self) -> io::Result<Vec<u64>> {
        let number = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("output.")?.parse().ok();
        Ok(fs::read_dir(&self.0)?.flatten().filter_map(number).collect())
    }

    /// The server's end of `bell`, if a keeper holds the other. Read the status afterwards: a ring may be swallowed.
    pub fn open_notification_pipe(&self) -> io::Result<Option<pipe::Receiver>> {
        let Some(mut bell) = none_if_not_found(open_with_flags(&self.0.join("bell"), true, false, OFlag::O_NONBLOCK))?
        else {
            return Ok(None);
        };
        match bell.read_to_end(&mut Vec::new()) {
            Ok(_) => Ok(None),
            Err(error) if error.kind() == ErrorKind::WouldBlock => pipe::Receiver::from_file(bell).map(Some),
            Err(error) => Err(error),
        }
    }

    /// Does nothing if there is no keeper.
    pub fn request_stop(&self) -> io::Result<()> {
        let asked =
            open_with_flags(&self.0.join("stop"), false, true, OFlag::O_NONBLOCK).and_then(|mut stop| stop.write(b"."));
        match asked.map_err(|error| (error.raw_os_error().map(Errno::from_raw), error)) {
            Ok(_) | Err((Some(Errno::ENOENT | Errno::ENXIO | Errno::EPIPE | Errno::EAGAIN), _)) => Ok(()),
            Err((_, error)) => Err(error),
        }
    }
}

fn open_with_flags(path: &Path, read: bool, write: bool, flags: OFlag) -> io::Result<File> {
    OpenOptions::new().read(read).write(write).custom_flags(flags.bits()).open(path)
}

pub fn none_if_not_found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        result => result.map(Some),
    }
}
