//! Job folders, storages and secrets for a plain process. Nothing can be mounted for it, so its variables name the
//! folders where they really are.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::replica_folder::none_if_not_found;
use crate::{
    domain::{
        base::path::{CODE_DIR, JOB_DIR, RelativePath, WORK_DIR, parse_absolute, strip_folder_prefix},
        lifecycle::Cause,
        spec::SecretSource,
        submit::task_inputs::{JOB_DIR_VARIABLE, TaskInputs, WORK_DIR_VARIABLE},
        tenancy::{directory::Directory, storage::StorageLocation},
    },
    launcher::{missing_secret_cause, personal_secret_object_name},
    private_file,
    proto::{Check, Reason, Storage, TaskSpec},
};

/// A folder that a process is given.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct HostFolder {
    /// The storage's folder, which must exist.
    root: String,
    /// What no symlink may lead out of.
    fence: String,
    pub path: String,
    create: bool,
}

/// What a pod would have at `mounted`, and `variable` names.
pub struct MountMapping<'a> {
    pub variable: &'a str,
    container_path: &'a str,
    pub host_folder: HostFolder,
    pub is_read_only: bool,
}

pub fn check_inputs_supported(supplies: &TaskInputs) -> Result<(), String> {
    if supplies.is_exposed {
        return Err("`expose` makes a Kubernetes Service, and this server runs no pods".into());
    }
    let storages = supplies.volumes.iter().map(|volume| (&volume.storage, &volume.location));
    for (name, location) in supplies.home.iter().map(|home| (&home.storage, &home.location)).chain(storages) {
        if let StorageLocation::VolumeClaim(_) | StorageLocation::Nfs { .. } = location {
            return Err(format!(
                "storage {name} is of type {}, which needs --launcher kubernetes",
                location.storage_type().as_str()
            ));
        }
    }
    match supplies.secrets.iter().find(|(_, source)| matches!(source, SecretSource::Kubernetes { .. })) {
        Some((variable, _)) => {
            Err(format!("secret_env.{variable} names a Kubernetes Secret, and this server runs no pods"))
        }
        None => Ok(()),
    }
}

pub fn check_storages(directory: &Directory) -> Vec<Check> {
    let fault = |storage: &Storage| {
        let (problem, fix) = match StorageLocation::from_storage(storage).ok()? {
            StorageLocation::HostPath(path) if !std::path::Path::new(&path).is_dir() => {
                (format!("{path} is no folder"), "Make the folder.")
            }
            StorageLocation::VolumeClaim(_) | StorageLocation::Nfs { .. } => {
                ("it needs --launcher kubernetes".into(), "Give it a folder's URL.")
            }
            _ => return None,
        };
        Some(Check::fault("storages", format!("{} in {}: {problem}.", storage.name, storage.virtual_cluster), fix))
    };
    Check::storage_checks_or_fine(directory, directory.all_storages().filter_map(fault).collect())
}

/// Of two with one variable, the last counts.
pub fn mount_mappings(supplies: &TaskInputs) -> Vec<MountMapping<'_>> {
    let mut mappings = Vec::new();
    if let Some(home) = &supplies.home
        && let StorageLocation::HostPath(root) = &home.location
    {
        let fence = format!("{}/{}", root.trim_end_matches('/'), home.folder);
        for (variable, mounted, path) in
            [(JOB_DIR_VARIABLE, JOB_DIR, &home.job_path), (WORK_DIR_VARIABLE, WORK_DIR, &home.work_path)]
        {
            let place =
                HostFolder { root: root.clone(), fence: fence.clone(), path: path.joined_to(&fence), create: true };
            mappings.push(MountMapping { variable, container_path: mounted, host_folder: place, is_read_only: false });
        }
    }
    for volume in supplies.volumes.iter().rev() {
        if let StorageLocation::HostPath(root) = &volume.location {
            let fence = volume
                .home_owner
                .as_ref()
                .map_or(root.clone(), |user| format!("{}/{}", root.trim_end_matches('/'), user.home));
            let (path, create) =
                (volume.sub_path.joined_to(&fence), !volume.read_only || volume.should_wait_if_missing);
            let place = HostFolder { root: root.clone(), fence, path, create };
            mappings.push(MountMapping {
                variable: &volume.path_variable,
                container_path: &volume.mount_path,
                host_folder: place,
                is_read_only: volume.read_only,
            });
        }
    }
    mappings
}

/// Where a path of a container's is, if it lies on one of the mappings.
pub fn locate_on_mounts(mappings: &[MountMapping], path: &str) -> Option<HostFolder> {
    let path = parse_absolute(path).ok()?;
    let holding = mappings
        .iter()
        .filter_map(|mapping| Some((strip_folder_prefix(&path, mapping.container_path)?, &mapping.host_folder)));
    let (rest, place) = holding.min_by_key(|(rest, _)| rest.len())?;
    Some(HostFolder { path: format!("{}/{rest}", place.path).trim_end_matches('/').to_owned(), ..place.clone() })
}

/// As `locate`, and also for what lies in the task's `own` folder: its code, and a path that stays relative.
pub fn locate_on_mounts_or_task_folder(
    mappings: &[MountMapping],
    own: &Path,
    spec: &TaskSpec,
    path: &str,
) -> Option<HostFolder> {
    let (path, fence) = (spec.resolve_in_working_dir(path), own.to_string_lossy().into_owned());
    let is_own = !path.starts_with('/')
        || (spec.code.is_some() && spec.job_path.is_none() && strip_folder_prefix(&path, CODE_DIR).is_some());
    if !is_own {
        return locate_on_mounts(mappings, &path);
    }
    let path = RelativePath::parse(path.trim_start_matches('/')).ok()?.joined_to(&fence);
    Some(HostFolder { root: "/".into(), fence, path, create: true })
}

impl HostFolder {
    /// One that the spec names on no storage.
    pub fn unrestricted(path: &str) -> Self {
        Self { root: "/".into(), fence: "/".into(), path: path.to_owned(), create: true }
    }

    pub fn parent(&self) -> Self {
        Self { path: self.path.rsplit_once('/').map_or("/", |(parent, _)| parent).to_owned(), ..self.clone() }
    }

    /// The canonical path, if the folder exists and no symlink leads it out of its fence.
    pub fn real_path(&self) -> Option<PathBuf> {
        let fence = Path::new(&self.fence).canonicalize().ok()?;
        Path::new(&self.path).canonicalize().ok().filter(|path| path.starts_with(fence))
    }

    pub fn create_or_check(&self) -> Result<(), Cause> {
        let prepare = || {
            // A confined thread may not list the storage itself.
            fs::metadata(Path::new(&self.root).join("."))?;
            fs::create_dir_all(&self.fence)?;
            let existing = Path::new(&self.path).ancestors().find(|folder| folder.exists()).unwrap_or(Path::new("/"));
            if !existing.canonicalize()?.starts_with(Path::new(&self.fence).canonicalize()?) {
                return Err(io::Error::other(format!("a symlink leads out of {}", self.fence)));
            }
            if self.create { fs::create_dir_all(&self.path) } else { fs::read_dir(&self.path).map(drop) }
        };
        prepare().map_err(|error| {
            Cause::new(Reason::VolumeProblem, format!("cannot have its folder {}: {error}", self.path))
        })
    }
}

/// The values of personal secrets, one to a file, in a folder of the data folder.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct PersonalSecretFiles {
    pub folder: PathBuf,
    pub installation: String,
}

impl PersonalSecretFiles {
    fn secret_path(&self, user: &str, name: &str) -> PathBuf {
        self.folder.join(personal_secret_object_name(&self.installation, user, name))
    }

    pub fn set_secret(&self, user: &str, name: &str, value: Option<&str>) -> io::Result<()> {
        let Some(value) = value else {
            return none_if_not_found(fs::remove_file(self.secret_path(user, name))).map(drop);
        };
        private_file::write(&self.secret_path(user, name), value)
    }

    /// From the names of `user`'s secrets to their values.
    pub fn read_secrets(
        &self,
        user: &str,
        names: &BTreeMap<String, String>,
    ) -> Result<BTreeMap<String, String>, Cause> {
        let read = |name| fs::read_to_string(self.secret_path(user, name)).map_err(|_| missing_secret_cause(name));
        names.iter().map(|(variable, name)| Ok((variable.clone(), read(name)?))).collect()
    }
}
