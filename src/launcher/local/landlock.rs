//! Uses Linux's Landlock to limit a process and its descendants to a list of paths and rights.

use std::{
    fs::File,
    io,
    os::{fd::AsRawFd, unix::fs::OpenOptionsExt},
    path::Path,
};

use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, Ruleset, RulesetAttr, RulesetCreated,
    RulesetCreatedAttr, Scope,
};
use nix::fcntl::OFlag;
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

/// The first Landlock ABI that blocks signals to processes outside the sandbox. Linux 6.12 has it.
const REQUIRED_ABI: ABI = ABI::V6;
/// This ABI also blocks connecting to a Unix socket by its path. It is used where the kernel has it.
const PREFERRED_ABI: ABI = ABI::V9;

/// What a rule allows beneath its path.
#[derive(Debug, Clone, Copy)]
pub enum Rights {
    /// Reading, listing and running.
    Read,
    /// Reading, and also writing and ioctl on the files that exist. Nothing can be created or deleted.
    ReadWriteExisting,
    /// Everything but creating device files.
    Write,
    /// The same as `Write`, but folders cannot be listed.
    WriteWithoutListing,
}

impl Rights {
    fn access_flags(self) -> BitFlags<AccessFs> {
        let write = AccessFs::from_all(PREFERRED_ABI) & !(AccessFs::MakeBlock | AccessFs::MakeChar);
        match self {
            Self::Read => AccessFs::from_read(REQUIRED_ABI),
            Self::ReadWriteExisting => {
                AccessFs::from_read(REQUIRED_ABI) | AccessFs::WriteFile | AccessFs::Truncate | AccessFs::IoctlDev
            }
            Self::Write => write,
            Self::WriteWithoutListing => write & !AccessFs::ReadDir,
        }
    }
}

/// A set of rules that is not in force yet.
pub struct Rules(RulesetCreated);

impl Rules {
    /// Creates rules that allow nothing. Fails if the kernel cannot enforce everything in `REQUIRED_ABI`.
    pub fn new() -> io::Result<Self> {
        let create = || {
            Ruleset::default()
                .set_compatibility(CompatLevel::HardRequirement)
                .handle_access(AccessFs::from_all(REQUIRED_ABI))?
                .scope(Scope::from_all(REQUIRED_ABI))?
                .set_compatibility(CompatLevel::BestEffort)
                .handle_access(AccessFs::from_all(PREFERRED_ABI))?
                .create()
        };
        create().map(Self).map_err(|_| io::Error::other("confinement needs Linux 6.12 or later with Landlock enabled"))
    }

    /// Grants `rights` beneath the canonical `path`. Does nothing if the path is missing, or if any part of it is a
    /// symlink by the time it is opened.
    pub fn allow(&mut self, path: &Path, rights: Rights) -> io::Result<()> {
        let Ok(opened) = File::options().read(true).custom_flags(OFlag::O_PATH.bits()).open(path) else {
            return Ok(());
        };
        if std::fs::read_link(format!("/proc/self/fd/{}", opened.as_raw_fd()))? != path {
            return Ok(());
        }
        (&mut self.0).add_rule(PathBeneath::new(opened, rights.access_flags())).map(drop).map_err(io::Error::other)
    }

    /// Confines the calling thread permanently, and drops its capabilities, with which root could undo the confinement.
    /// This function only makes system calls, so it may run between `fork` and `exec`.
    pub fn enforce(&self) -> io::Result<()> {
        self.0.try_clone()?.restrict_self().map_err(|_| io::Error::last_os_error())?;
        let none = CapabilitySet::empty();
        Ok(set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?)
    }
}
