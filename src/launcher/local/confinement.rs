//! Decides which paths a confined local process may use. The processes of everyone but cluster admins are confined.
//!
//! All local tasks run as the server's user, so file permissions protect nothing. A confined process may read and run
//! the system's programs, and use its task's own folders and mounts, the GPUs and a few other devices, shared memory
//! and `/proc`. It cannot open anything else, such as the data folder or the server user's home, and it cannot signal
//! or trace a process that it has not started. The module `landlock` has the kernel enforce these rules.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::{
    folders_and_secrets::HostFolder,
    landlock::{Rights, Rules},
};

/// What every confined process may read and run. `resolv.conf` is often a link that leads out of `/etc`.
const SYSTEM_PATHS: &[&str] =
    &["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc", "/etc/resolv.conf", "/opt", "/nix/store", "/sys"];
/// The prefixes of the names of the devices in `/dev` that a confined process may use. No disk is among them.
const ALLOWED_DEVICE_PREFIXES: &[&str] =
    &["null", "zero", "full", "random", "urandom", "ptmx", "pts", "nvidia", "dri", "kfd", "dxg", "infiniband"];

/// The paths that one replica's processes may use when they are confined.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Confinement {
    /// Whether the replica's own program is confined. Even if it is not, a command that runs beside the program is
    /// confined unless a cluster admin runs it. Such a command may read the task's own folder and mounts, but not write
    /// to them.
    pub confines_program: bool,
    /// The task's own folder, inside the server's data folder.
    pub own_folder: PathBuf,
    /// The replica's `TMPDIR`. It is not in `own_folder`, since the path of a Unix socket must be short.
    pub temporary_folder: PathBuf,
    /// The mounted folders that the task may write to.
    pub writable: Vec<HostFolder>,
    /// The mounted folders that the task may only read.
    pub read_only: Vec<HostFolder>,
    /// The folders in the server's data folder through which the replica reads its inputs.
    #[serde(default)]
    pub input_folders: Vec<PathBuf>,
    /// Where the programs and libraries on the server's search paths are installed.
    pub program_folders: Vec<PathBuf>,
    /// The server's data and credentials, which stay forbidden even inside a folder that is allowed.
    pub private_paths: Vec<PathBuf>,
    /// The server user's home, which is forbidden apart from the mounted folders in it.
    pub server_home: Option<PathBuf>,
}

/// Returns the folders to allow so that the programs on a search path such as `PATH` can run. Most entries are returned
/// as they are. A `bin` folder beside a `lib` folder is replaced by their parent, unless the parent is the root.
pub fn installation_folders(search_path: &str) -> impl Iterator<Item = PathBuf> {
    std::env::split_paths(search_path).filter(|folder| folder.is_absolute()).map(|folder| {
        let installation = folder.parent().filter(|parent| folder.ends_with("bin") && parent.join("lib").is_dir());
        installation.filter(|parent| parent.parent().is_some()).unwrap_or(&folder).to_owned()
    })
}

impl Confinement {
    /// Creates the task's own folder and its temporary folder, which a confined process could not do itself.
    pub fn make_folders(&self) -> io::Result<()> {
        fs::create_dir_all(&self.own_folder)?;
        crate::private_file::make_folder(&self.temporary_folder)
    }

    /// Builds the Landlock rules for a process of this replica.
    pub fn landlock_rules(&self) -> io::Result<Rules> {
        let private_paths = self.real_private_paths();
        let mut rules = self.rules_for_folders_except(&private_paths)?;
        let home = self.server_home.as_ref().and_then(|home| home.canonicalize().ok());
        let mut private_and_home = private_paths;
        private_and_home.extend(home.filter(|home| home.parent().is_some()));

        // Many of these paths are links to others, or lie inside others.
        let paths = SYSTEM_PATHS.iter().map(Path::new).chain(self.program_folders.iter().map(PathBuf::as_path));
        let real_paths = BTreeSet::from_iter(paths.filter_map(|path| path.canonicalize().ok()));
        for path in &real_paths {
            if !path.ancestors().skip(1).any(|ancestor| real_paths.contains(ancestor)) {
                allow_except(&mut rules, path, Rights::Read, &private_and_home)?;
            }
        }
        allow_devices(&mut rules)?;
        Ok(rules)
    }

    fn real_private_paths(&self) -> Vec<PathBuf> {
        self.private_paths.iter().filter_map(|path| path.canonicalize().ok()).collect()
    }

    /// Builds the rules that allow only the task's own folders, its mounts and shared memory. Those rules are not
    /// enough to run a program.
    pub fn landlock_rules_for_folders(&self) -> io::Result<Rules> {
        self.rules_for_folders_except(&self.real_private_paths())
    }

    /// Builds the rules for the task's folders, its mounts and shared memory. No mount exposes the `private` paths,
    /// which must be canonical.
    fn rules_for_folders_except(&self, private: &[PathBuf]) -> io::Result<Rules> {
        let mut rules = Rules::new()?;

        // Data loaders pass batches through shared memory. The files there have random names, which other tasks cannot
        // learn because listing the folder is forbidden.
        if let Ok(shared_memory) = Path::new("/dev/shm").canonicalize() {
            rules.allow(&shared_memory, Rights::WriteWithoutListing)?;
        }

        let own_folder_rights = if self.confines_program { Rights::Write } else { Rights::Read };
        rules.allow(&self.own_folder.canonicalize()?, own_folder_rights)?;
        rules.allow(&self.temporary_folder.canonicalize()?, Rights::Write)?;
        for folder in self.input_folders.iter().filter_map(|folder| folder.canonicalize().ok()) {
            rules.allow(&folder, Rights::Read)?;
        }
        for (folders, rights) in [(&self.writable, own_folder_rights), (&self.read_only, Rights::Read)] {
            for path in folders.iter().filter_map(HostFolder::real_path) {
                allow_except(&mut rules, &path, rights, private)?;
            }
        }
        Ok(rules)
    }
}

/// Allows the harmless devices, the GPUs and `/proc`.
fn allow_devices(rules: &mut Rules) -> io::Result<()> {
    for entry in fs::read_dir("/dev")? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        if name == "tty" || ALLOWED_DEVICE_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
            rules.allow(&entry.path(), Rights::ReadWriteExisting)?;
        }
    }

    // CUDA names its threads by writing to `/proc`. For root, that right would include the kernel's settings.
    let proc_rights = if rustix::process::geteuid().is_root() { Rights::Read } else { Rights::ReadWriteExisting };
    rules.allow(Path::new("/proc"), proc_rights)
}

/// Allows `path` apart from the `forbidden` paths. A rule covers everything beneath its path, so a folder that holds a
/// forbidden path is allowed entry by entry. All paths must be canonical.
fn allow_except(rules: &mut Rules, path: &Path, rights: Rights, forbidden: &[PathBuf]) -> io::Result<()> {
    if forbidden.iter().any(|forbidden| path.starts_with(forbidden)) {
        return Ok(());
    }
    if !forbidden.iter().any(|forbidden| forbidden.starts_with(path)) {
        return rules.allow(path, rights);
    }
    fs::read_dir(path)?.try_for_each(|entry| allow_except(rules, &entry?.path(), rights, forbidden))
}
