//! Divides the process's limit on open files, so that clients cannot use up the file descriptors that the server needs
//! for its database and for launching tasks.

use nix::sys::resource::{Resource, getrlimit};

/// The fewest file descriptors that are kept for the database, the launcher and the server's own files.
const MIN_FILES_FOR_SERVER: u64 = 128;
/// The fewest file descriptors that clients get, however low the limit is.
const MIN_FILES_FOR_CLIENTS: u64 = 24;

/// The file descriptors that clients may cause to be open.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct OpenFileBudget {
    /// The share for connections to the server's ports.
    pub connections: u64,
    /// The share for sessions: the commands that clients run in tasks, and the connections forwarded to tasks.
    pub sessions: u64,
}

impl OpenFileBudget {
    pub fn for_this_process() -> Self {
        Self::from_limit(getrlimit(Resource::RLIMIT_NOFILE).map_or(1024, |(soft_limit, _)| soft_limit))
    }

    fn from_limit(limit: u64) -> Self {
        let limit = limit.min(u32::MAX.into());
        let reserve = MIN_FILES_FOR_SERVER.max(limit / 4);
        let for_clients = limit.saturating_sub(reserve).max(MIN_FILES_FOR_CLIENTS);
        Self { connections: for_clients - for_clients / 3, sessions: for_clients / 3 }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_quarter_of_the_limit_and_at_least_128_files_are_kept_from_clients() {
        assert_eq!(OpenFileBudget::from_limit(1024), OpenFileBudget { connections: 512, sessions: 256 });
        assert_eq!(OpenFileBudget::from_limit(256), OpenFileBudget { connections: 86, sessions: 42 });
    }
}
