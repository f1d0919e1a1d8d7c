//! Reads and writes the folder through which the server communicates with a replica's supervisor, the process that runs
//! the program.
//!
//! `definition.json` says what to run, `status.json` says how far the program has come, and the files `output.N` hold
//! what it wrote. Two named pipes carry only wake-ups. The notification pipe, whose file is named `bell`, tells the
//! server that the status or the output has changed. The stop pipe, named `stop`, asks the supervisor to stop the
//! program.
//!
//! The supervisor holds the notification pipe open from the moment that it is forked, so end-of-file on that pipe means
//! that the supervisor is gone. A process id could not prove that, because ids are reused.

use std::{
    fs::{self, File, OpenOptions},
    io::{self, ErrorKind, Read, Write},
    os::unix::fs::OpenOptionsExt,
    path::{Path, PathBuf},
};

use nix::{errno::Errno, fcntl::OFlag, sys::stat::Mode};
use serde::{Deserialize, Serialize};
use tokio::net::unix::pipe;

use super::{definition::ProcessDefinition, missing_file::none_if_not_found};
use crate::private_file;

/// A file of spaces that reserves disk space. If the disk is full when the program exits, the status `Exited` is
/// written over the spaces, and the file is renamed to `status.json`.
const SPARE_STATUS_FILE: &str = "status.spare";

/// The byte that a supervisor sends through the notification pipe after it has written its status.
pub const STATUS_CHANGED: u8 = b's';
/// The byte that a supervisor sends through the notification pipe after it has recorded output.
pub const OUTPUT_GREW: u8 = b'o';

/// How far a replica has come, as its supervisor writes it to `status.json`. Times are in Unix milliseconds.
#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum SupervisorStatus {
    /// The supervisor is preparing. It writes this status before it starts the program, so that the program never
    /// starts twice.
    Starting,
    /// The supervisor waits for the server to put the code archive in the folder.
    AwaitingCode,
    /// The program could not be started, or was stopped before its start.
    NotStarted {
        /// The number of a `Reason`.
        reason: i32,
        why: String,
    },
    /// The program has been running since the time `start`.
    Running {
        start: i64,
        /// The id of the program's process group.
        group: i32,
    },
    /// The program ran from `start` to `end`, and exited with `code`.
    Exited {
        start: i64,
        end: i64,
        code: i32,
        /// Whether the program was asked to stop before it exited.
        stopped: bool,
        /// Whether `code` is from the set-up script, so that the program never started.
        #[serde(default)]
        in_setup: bool,
    },
}

/// The path of one replica's folder.
#[derive(Clone)]
pub struct ReplicaFolder(pub PathBuf);

impl ReplicaFolder {
    /// Creates the folder and its files. Returns the supervisor's ends of the stop pipe and the notification pipe.
    pub fn create(&self, definition: &ProcessDefinition) -> io::Result<(File, File)> {
        fs::create_dir_all(&self.0)?;
        fs::write(self.0.join("definition.json"), serde_json::to_vec(definition)?)?;
        fs::write(self.0.join(SPARE_STATUS_FILE), [b' '; 4096])?;

        let create_pipe = |name, flags: OFlag| {
            let path = self.0.join(name);
            match nix::unistd::mkfifo(&path, Mode::S_IRUSR | Mode::S_IWUSR) {
                // Opened for both reading and writing, a pipe neither waits for the other side nor breaks without it.
                Ok(()) | Err(Errno::EEXIST) => open_with_flags(&path, true, true, flags),
                Err(error) => Err(error.into()),
            }
        };
        Ok((create_pipe("stop", OFlag::empty())?, create_pipe("bell", OFlag::O_NONBLOCK)?))
    }

    pub fn read_definition(&self) -> io::Result<ProcessDefinition> {
        Ok(serde_json::from_slice(&fs::read(self.0.join("definition.json"))?)?)
    }

    /// Records that a command is being run beside the program, by creating the file `entered`. Returns the definition,
    /// whose environment and working directory the command shares.
    pub fn mark_session_and_read_definition(&self) -> io::Result<ProcessDefinition> {
        fs::write(self.0.join("entered"), "")?;
        self.read_definition()
    }

    /// Whether a command was ever run beside the program, and may have left processes behind.
    pub fn has_had_session(&self) -> bool {
        self.0.join("entered").exists()
    }

    /// Reads the status, if one was written. A damaged file reads as `Starting`, since it shows only that the program
    /// may have started.
    pub fn read_status(&self) -> io::Result<Option<SupervisorStatus>> {
        let status = none_if_not_found(fs::read(self.0.join("status.json")))?;
        Ok(status.map(|status| serde_json::from_slice(&status).unwrap_or(SupervisorStatus::Starting)))
    }

    /// Replaces the status atomically. The status `Exited` can be written even if the disk is full.
    pub fn write_status(&self, status: &SupervisorStatus) -> io::Result<()> {
        let path = self.0.join("status.json");
        let json = serde_json::to_vec(status)?;
        if let SupervisorStatus::Running { .. } = status {
            // This status needs no sync. After a power cut, an old or damaged status reads as "may have started".
            return private_file::replace_without_sync(&path, &json);
        }
        match private_file::replace(&path, &json) {
            Err(error)
                if error.kind() == ErrorKind::StorageFull && matches!(status, SupervisorStatus::Exited { .. }) =>
            {
                // Writing over the spare file's contents takes no new disk space.
                let mut spare = open_with_flags(&self.0.join(SPARE_STATUS_FILE), false, true, OFlag::empty())?;
                spare.write_all(&json)?;
                spare.sync_data()?;
                fs::rename(self.0.join(SPARE_STATUS_FILE), path)
            }
            written => written,
        }
    }

    /// The folder that holds the copies and symlinks through which the replica reads its inputs.
    pub fn inputs_path(&self) -> PathBuf {
        self.0.join("inputs")
    }

    pub fn code_archive_path(&self) -> PathBuf {
        self.0.join("code")
    }

    /// The path of the output file with this number.
    pub fn segment_path(&self, number: u64) -> PathBuf {
        self.0.join(format!("output.{number}"))
    }

    /// When the newest output file was last written to.
    pub fn last_output_time(&self) -> Option<jiff::Timestamp> {
        let newest = self.segment_numbers().ok()?.into_iter().max()?;
        fs::metadata(self.segment_path(newest)).ok()?.modified().ok()?.try_into().ok()
    }

    /// The numbers of the output files, in no particular order.
    pub fn segment_numbers(&self) -> io::Result<Vec<u64>> {
        let number = |entry: fs::DirEntry| entry.file_name().to_str()?.strip_prefix("output.")?.parse().ok();
        Ok(fs::read_dir(&self.0)?.flatten().filter_map(number).collect())
    }

    /// Opens the server's end of the notification pipe, or returns `None` if no supervisor holds the other end.
    ///
    /// The check consumes any notifications that are waiting, so read the status afterwards.
    pub fn open_notification_pipe(&self) -> io::Result<Option<pipe::Receiver>> {
        let opened = open_with_flags(&self.0.join("bell"), true, false, OFlag::O_NONBLOCK);
        let Some(mut file) = none_if_not_found(opened)? else { return Ok(None) };
        match file.read_to_end(&mut Vec::new()) {
            Ok(_) => Ok(None),
            Err(error) if error.kind() == ErrorKind::WouldBlock => pipe::Receiver::from_file(file).map(Some),
            Err(error) => Err(error),
        }
    }

    /// Asks the supervisor to stop the program. Does nothing if there is no supervisor.
    pub fn request_stop(&self) -> io::Result<()> {
        let opened = open_with_flags(&self.0.join("stop"), false, true, OFlag::O_NONBLOCK);
        let Err(error) = opened.and_then(|mut stop_pipe| stop_pipe.write(b".")) else { return Ok(()) };
        match error.raw_os_error().map(Errno::from_raw) {
            // The pipe is missing, has no reader, or is full of earlier requests.
            Some(Errno::ENOENT | Errno::ENXIO | Errno::EPIPE | Errno::EAGAIN) => Ok(()),
            _ => Err(error),
        }
    }
}

fn open_with_flags(path: &Path, read: bool, write: bool, flags: OFlag) -> io::Result<File> {
    OpenOptions::new().read(read).write(write).custom_flags(flags.bits()).open(path)
}
