//! Sets space aside on SQLite's disk, so that the commands which free space still work when the disk is full.
//!
//! Killing or deleting a task is itself a write. So the server keeps a file of `RESERVE_BYTES` beside the database.
//! When the disk is nearly full, work that would take more space is refused (`check_space`), and every other write
//! first gives a part of that file back to the file system (`release_space_if_low`). The file grows back to its full
//! size before new work is accepted.
//!
//! A task that keeps filling the disk would take the released space. So space is also allocated past the end of the
//! task database's write-ahead log. That space lets the server commit the kill of such a task.

use std::{
    fs::File,
    io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use nix::sys::statvfs::fstatvfs;
use parking_lot::Mutex;

use super::sqlite_files::companion_file_path;
use crate::domain::{Error, Result, base::quantity::format_bytes};

const RESERVE_BYTES: u64 = 32 << 20;
/// With less than this much free space in addition to the reserve, the disk counts as full.
const MIN_FREE_BYTES: u64 = 8 << 20;
/// How much the reserve gives back at a time. It is enough for one write, such as a kill or a deletion.
const RELEASE_STEP_BYTES: u64 = 2 << 20;

/// How much space is allocated past the end of the write-ahead log.
const WAL_HEADROOM_BYTES: u64 = 4 << 20;
/// The least time between two allocations of `WAL_HEADROOM_BYTES`.
const WAL_HEADROOM_INTERVAL: Duration = Duration::from_secs(1);

/// The reserve file beside one SQLite database.
pub struct DiskReserve {
    database_path: PathBuf,
    state: Mutex<DiskReserveState>,
}

struct DiskReserveState {
    file: File,
    length: u64,
    wal_extended_at: Option<Instant>,
}

fn free_bytes(file: &File) -> u64 {
    #[cfg(test)]
    if super::simulated_faults::is_disk_full() {
        return 0;
    }
    // If the file system does not report its free space, the disk counts as having room. A write to a full disk then
    // fails with the database's own error.
    fstatvfs(file).map_or(u64::MAX, |disk| disk.blocks_available().saturating_mul(disk.fragment_size()))
}

/// What allocating space does to a file's length.
enum FileLengthEffect {
    Grow,
    Keep,
}

/// Allocates disk space for the first `bytes` of `file`.
#[cfg(target_os = "linux")]
fn allocate(file: &File, bytes: u64, length: FileLengthEffect) -> io::Result<()> {
    use nix::fcntl::{FallocateFlags, fallocate, posix_fallocate};
    match length {
        FileLengthEffect::Grow => Ok(posix_fallocate(file, 0, bytes as i64)?),
        FileLengthEffect::Keep => Ok(fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, 0, bytes as i64)?),
    }
}

#[cfg(not(target_os = "linux"))]
fn allocate(_: &File, _: u64, _: FileLengthEffect) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

impl DiskReserve {
    /// Opens the reserve beside the SQLite file `database`, and releases a part of the reserve if the disk is too full
    /// for the server to start.
    pub fn open(database: &Path) -> io::Result<Self> {
        let file =
            File::options().write(true).create(true).truncate(false).open(companion_file_path(database, "reserve")?)?;
        let length = file.metadata()?.len();
        let reserve = Self {
            database_path: database.to_owned(),
            state: Mutex::new(DiskReserveState { file, length, wal_extended_at: None }),
        };
        reserve.release_space_if_low();
        Ok(reserve)
    }

    /// Fails unless the disk has room for `extra_bytes`, and then for more tasks, logs or uploads. If there is room, it
    /// refills the reserve.
    pub fn check_space(&self, extra_bytes: u64) -> Result<()> {
        let DiskReserveState { file, length, wal_extended_at } = &mut *self.state.lock();
        let needed = MIN_FREE_BYTES + RESERVE_BYTES.saturating_sub(*length) + extra_bytes;
        let free = free_bytes(file);
        if free < needed {
            let folder = self.database_path.parent().unwrap_or(&self.database_path).display();
            let free = format_bytes(free);
            let needed = format_bytes(needed);
            return Err(Error::DiskFull(format!("{folder} has {free} free, and the server needs {needed}")));
        }

        if *length < RESERVE_BYTES && allocate(file, RESERVE_BYTES, FileLengthEffect::Grow).is_ok() {
            *length = RESERVE_BYTES;
        }
        if wal_extended_at.is_none_or(|time| time.elapsed() >= WAL_HEADROOM_INTERVAL) {
            *wal_extended_at = Some(Instant::now());
            // Not every file system can do this, and the reserve works without it.
            let _ = self.extend_write_ahead_log();
        }
        Ok(())
    }

    /// Gives a part of the reserve back if the next write might not fit.
    pub fn release_space_if_low(&self) {
        let DiskReserveState { file, length, .. } = &mut *self.state.lock();
        let shorter = length.saturating_sub(RELEASE_STEP_BYTES);
        if *length > 0 && free_bytes(file) < RELEASE_STEP_BYTES && file.set_len(shorter).is_ok() {
            *length = shorter;
        }
    }

    /// Allocates space past the end of the task database's write-ahead log, without changing that file's length.
    fn extend_write_ahead_log(&self) -> io::Result<()> {
        let mut path = self.database_path.canonicalize()?.into_os_string();
        path.push("-wal");
        let log = File::options().write(true).open(path)?;
        let end = log.metadata()?.len() + WAL_HEADROOM_BYTES;
        allocate(&log, end, FileLengthEffect::Keep)
    }
}
