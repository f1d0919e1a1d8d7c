//! Gives a local process its job folders, storages and personal secrets.
//!
//! Nothing can be mounted for a plain process, so its variables name the folders where they really are. For example, a
//! pod finds its job folder at `/job`, while a local process finds the folder's path on this machine in
//! `$YARD_JOB_DIR`.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::missing_file::none_if_not_found;
use crate::{
    domain::{
        base::{
            id::TaskId,
            path::{CODE_DIR, JOB_DIR, RelativePath, WORK_DIR, parse_absolute, strip_folder_prefix},
        },
        lifecycle::Cause,
        spec::SecretSource,
        tenancy::{
            directory::Directory,
            storage::StorageLocation,
            task_inputs::{JOB_DIR_VARIABLE, TaskInputs, WORK_DIR_VARIABLE},
        },
    },
    launcher::{missing_secret_cause, personal_secret_object_name},
    private_file,
    proto::{Check, Reason, Storage, TaskSpec},
};

/// A folder on this machine that a task uses.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HostFolder {
    /// The root folder of the storage on which `path` lies. It must exist already.
    root: String,
    /// The folder that `path` must stay inside after all symlinks are resolved, such as the owner's home.
    fence: String,
    pub path: String,
    /// Whether to create the folder if it is missing.
    create: bool,
}

/// Maps a path at which a pod would have a mount to the folder on this machine that stands in for the mount.
pub struct MountMapping<'a> {
    /// The environment variable that tells the program where the folder is.
    pub variable: &'a str,
    container_path: &'a str,
    pub host_folder: HostFolder,
    pub is_read_only: bool,
}

/// The task's own folder, in which the task works unless its spec names another.
pub fn task_folder(data_dir: &Path, task: TaskId) -> PathBuf {
    data_dir.join("work").join(task.to_string())
}

/// Refuses the inputs that only Kubernetes can provide: exposed ports, volume claims, NFS and Kubernetes Secrets.
pub fn check_inputs_supported(inputs: &TaskInputs) -> Result<(), String> {
    if inputs.is_exposed {
        return Err("`expose` makes a Kubernetes Service, and this server runs no pods".into());
    }

    let storages =
        inputs.volumes.iter().chain(inputs.input_volumes()).map(|volume| (&volume.storage, &volume.location));
    for (name, location) in inputs.home.iter().map(|home| (&home.storage, &home.location)).chain(storages) {
        if let StorageLocation::VolumeClaim(_) | StorageLocation::Nfs { .. } = location {
            return Err(format!(
                "storage {name} is of type {}, which needs --launcher kubernetes",
                location.storage_type().as_str()
            ));
        }
    }

    match inputs.secrets.iter().find(|(_, source)| matches!(source, SecretSource::Kubernetes { .. })) {
        Some((variable, _)) => {
            Err(format!("secret_env.{variable} names a Kubernetes Secret, and this server runs no pods"))
        }
        None => Ok(()),
    }
}

/// Checks for `yard doctor` that local processes can use each storage.
pub fn check_storages(directory: &Directory) -> Vec<Check> {
    let fault = |storage: &Storage| {
        let (problem, fix) = match StorageLocation::from_storage(storage).ok()? {
            StorageLocation::HostPath(path) if !Path::new(&path).is_dir() => {
                (format!("{path} is not a folder"), "Make the folder.")
            }
            StorageLocation::VolumeClaim(_) | StorageLocation::Nfs { .. } => (
                "this type of storage needs --launcher kubernetes".into(),
                "Set the storage's URL to a folder on this machine.",
            ),
            _ => return None,
        };
        Some(Check::fault("storages", format!("{} in {}: {problem}.", storage.name, storage.virtual_cluster), fix))
    };
    Check::storage_checks_or_fine(directory, directory.all_storages().filter_map(fault).collect())
}

/// Maps the task's job folder, work folder and volumes, leaving out any that do not lie on a host path. If two mappings
/// have the same environment variable, the later mapping gives its value.
pub fn mount_mappings(inputs: &TaskInputs) -> Vec<MountMapping<'_>> {
    let mut mappings = Vec::new();
    if let Some(home) = &inputs.home
        && let StorageLocation::HostPath(root) = &home.location
    {
        let home_path = format!("{}/{}", root.trim_end_matches('/'), home.folder);
        for (variable, container_path, path) in
            [(JOB_DIR_VARIABLE, JOB_DIR, &home.job_path), (WORK_DIR_VARIABLE, WORK_DIR, &home.work_path)]
        {
            let host_folder = HostFolder {
                root: root.clone(),
                fence: home_path.clone(),
                path: path.joined_to(&home_path),
                create: true,
            };
            mappings.push(MountMapping { variable, container_path, host_folder, is_read_only: false });
        }
    }

    for volume in inputs.volumes.iter().rev().chain(inputs.input_volumes()) {
        if let StorageLocation::HostPath(root) = &volume.location {
            let fence = volume
                .home_owner
                .as_ref()
                .map_or(root.clone(), |user| format!("{}/{}", root.trim_end_matches('/'), user.home));
            let path = volume.sub_path.joined_to(&fence);
            let create = !volume.read_only || volume.should_wait_if_missing;
            let host_folder = HostFolder { root: root.clone(), fence, path, create };
            mappings.push(MountMapping {
                variable: &volume.path_variable,
                container_path: &volume.mount_path,
                host_folder,
                is_read_only: volume.read_only,
            });
        }
    }
    mappings
}

/// Translates a path inside a container to this machine, if the path lies on one of the mappings. The innermost mapping
/// wins.
pub fn locate_on_mounts(mappings: &[MountMapping], path: &str) -> Option<HostFolder> {
    let path = parse_absolute(path).ok()?;
    let containing_mounts = mappings
        .iter()
        .filter_map(|mapping| Some((strip_folder_prefix(&path, mapping.container_path)?, &mapping.host_folder)));
    let (rest, host_folder) = containing_mounts.min_by_key(|(rest, _)| rest.len())?;
    Some(HostFolder {
        path: format!("{}/{rest}", host_folder.path).trim_end_matches('/').to_owned(),
        ..host_folder.clone()
    })
}

/// Like `locate_on_mounts`, but also translates the paths that belong in the task's own folder: a path that is still
/// relative after the spec's `working_dir` has been applied, and the code of a task that has no job folder.
pub fn locate_on_mounts_or_task_folder(
    mappings: &[MountMapping],
    task_folder: &Path,
    spec: &TaskSpec,
    path: &str,
) -> Option<HostFolder> {
    let path = spec.resolve_in_working_dir(path);
    let is_in_task_folder = !path.starts_with('/')
        || (spec.code.is_some() && spec.job_path.is_none() && strip_folder_prefix(&path, CODE_DIR).is_some());
    if !is_in_task_folder {
        return locate_on_mounts(mappings, &path);
    }

    let fence = task_folder.to_string_lossy().into_owned();
    let path = RelativePath::parse(path.trim_start_matches('/')).ok()?.joined_to(&fence);
    Some(HostFolder { root: "/".into(), fence, path, create: true })
}

impl HostFolder {
    /// A folder that the spec names and that lies on no storage, so that it may be anywhere.
    pub fn unrestricted(path: &str) -> Self {
        Self { root: "/".into(), fence: "/".into(), path: path.to_owned(), create: true }
    }

    /// The folder that holds this folder, with the same `root` and `fence`.
    pub fn parent(&self) -> Self {
        Self { path: self.path.rsplit_once('/').map_or("/", |(parent, _)| parent).to_owned(), ..self.clone() }
    }

    /// The canonical path, if the folder exists and no symlink leads out of the enclosing folder `fence`.
    pub fn real_path(&self) -> Option<PathBuf> {
        let fence = Path::new(&self.fence).canonicalize().ok()?;
        Path::new(&self.path).canonicalize().ok().filter(|path| path.starts_with(fence))
    }

    /// Creates the folder if `create` is set, and otherwise checks that it can be listed. Fails if the storage is
    /// missing, or if a symlink leads out of `fence`.
    pub fn create_or_check(&self) -> Result<(), Cause> {
        let prepare = || {
            // This checks the storage's folder without listing it, which a confined thread may not do.
            fs::metadata(Path::new(&self.root).join("."))?;
            fs::create_dir_all(&self.fence)?;
            let existing = Path::new(&self.path).ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("/"));
            if !existing.canonicalize()?.starts_with(Path::new(&self.fence).canonicalize()?) {
                return Err(io::Error::other(format!("a symlink leads out of {}", self.fence)));
            }
            if self.create { fs::create_dir_all(&self.path) } else { fs::read_dir(&self.path).map(drop) }
        };
        prepare().map_err(|error| {
            Cause::new(Reason::VolumeProblem, format!("cannot set up its folder {}: {error}", self.path))
        })
    }
}

/// The values of personal secrets, each in a file of its own inside the data folder.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PersonalSecretFiles {
    pub folder: PathBuf,
    /// The id of the server's database, which is part of what each file's name is derived from.
    pub installation: String,
}

impl PersonalSecretFiles {
    fn secret_path(&self, user: &str, name: &str) -> PathBuf {
        self.folder.join(personal_secret_object_name(&self.installation, user, name))
    }

    /// Writes the value of a user's secret. A `value` of `None` deletes the secret.
    pub fn set_secret(&self, user: &str, name: &str, value: Option<&str>) -> io::Result<()> {
        let Some(value) = value else {
            return none_if_not_found(fs::remove_file(self.secret_path(user, name))).map(drop);
        };
        private_file::write(&self.secret_path(user, name), value)
    }

    /// Takes a map from variables to the names of `user`'s secrets, and returns a map from the same variables to the
    /// secrets' values.
    pub fn read_secrets(
        &self,
        user: &str,
        names: &BTreeMap<String, String>,
    ) -> Result<BTreeMap<String, String>, Cause> {
        let read = |name| fs::read_to_string(self.secret_path(user, name)).map_err(|_| missing_secret_cause(name));
        names.iter().map(|(variable, name)| Ok((variable.clone(), read(name)?))).collect()
    }
}
