//! Resolves what a task is given beside its program: folders, storages and secrets. Whether the task's owner may have
//! them is checked when the task is submitted, and again before each attempt.
//!
//! A task can have three standard folders. The job folder (`/job`) and the work folder (`/work`) are in the owner's
//! home, which is the owner's folder on the virtual cluster's home storage. The data folder (`/data`) is on the virtual
//! cluster's data storage.

mod input_folders;
mod log_volumes;

use std::collections::BTreeMap;

pub use self::input_folders::InputLocation;
use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            path::{CODE_DIR, DATA_DIR, JOB_DIR, RelativePath, WORK_DIR, strip_folder_prefix},
        },
        spec::{ParsedMount, ParsedSpec, SecretSource},
        tenancy::{directory::Directory, storage::StorageLocation, vc::Vc},
    },
    proto::{Level, Storage, User},
};

/// The folders, storages and secrets that a task's replicas are given, all of which the owner may use.
#[derive(Debug, Clone, Default)]
pub struct TaskInputs {
    pub home: Option<HomeFolder>,
    /// The data folder, the spec's mounts and the log folders, in that order.
    pub volumes: Vec<TaskVolume>,
    /// The folders of the other jobs that the spec's `inputs` names.
    pub input_folders: Vec<InputLocation>,
    /// Where each secret comes from, by the name of its environment variable.
    pub secrets: BTreeMap<String, SecretSource>,
    /// Whether the spec asks for a Kubernetes Service to expose an endpoint.
    pub is_exposed: bool,
    /// The folder that holds the task's copy of its uploaded code.
    pub code_folder: Option<String>,
    /// Whether the task must be isolated from the rest of the machine if it runs as a local process. This is true
    /// unless the owner is a cluster admin.
    pub needs_confinement: bool,
}

/// The owner's folder on the home storage, with the task's job and work folders inside it.
///
/// Only the home as a whole may be mounted. The owner can put a symlink at any path inside the home, and a mount of
/// that path would follow the link.
#[derive(Debug, Clone)]
pub struct HomeFolder {
    pub storage: String,
    pub location: StorageLocation,
    /// The name of the owner's folder on the storage.
    pub folder: String,
    /// The job folder, relative to `folder`.
    pub job_path: RelativePath,
    /// The work folder, relative to `folder`.
    pub work_path: RelativePath,
}

/// A folder on a storage, or a bucket, that a task is given.
#[derive(Debug, Clone)]
pub struct TaskVolume {
    pub storage: String,
    pub location: StorageLocation,
    /// The Kubernetes Secret with a bucket's credentials. Empty if the storage has no such Secret.
    pub credentials_secret: String,
    pub sub_path: RelativePath,
    pub mount_path: String,
    pub read_only: bool,
    /// The environment variable that tells the task where the volume is.
    pub path_variable: String,
    /// The user whose home `sub_path` is relative to, or `None` if `sub_path` is relative to the storage's root. A
    /// folder in a home must not be mounted as a sub-path: see [`HomeFolder`].
    pub home_owner: Option<User>,
    /// Whether the task waits for a read-only folder that does not exist yet, instead of failing.
    pub should_wait_if_missing: bool,
}

impl TaskVolume {
    /// A writable volume that has no mount path, variable or credentials yet.
    pub(crate) fn new(storage: &str, location: StorageLocation, sub_path: RelativePath) -> Self {
        Self {
            storage: storage.to_owned(),
            location,
            credentials_secret: String::new(),
            sub_path,
            mount_path: String::new(),
            read_only: false,
            path_variable: String::new(),
            home_owner: None,
            should_wait_if_missing: false,
        }
    }
}

pub const JOB_DIR_VARIABLE: &str = "YARD_JOB_DIR";
pub const WORK_DIR_VARIABLE: &str = "YARD_WORK_DIR";
const DATA_DIR_VARIABLE: &str = "YARD_DATA_DIR";

/// The environment variable that tells a task where a storage is, such as `YARD_STORAGE_MY_DATA` for `my-data`.
pub fn storage_variable(storage: &str) -> String {
    format!("YARD_STORAGE_{}", storage.to_ascii_uppercase().replace('-', "_"))
}

/// Looks up a task's virtual cluster and its owner. Fails unless the owner is an enabled user of the virtual cluster.
pub fn require_owner_in_vc<'a>(directory: &'a Directory, vc: &str, owner: &str) -> Result<(&'a Vc, &'a User)> {
    let Some(user) = directory.user(owner).filter(|user| !user.disabled) else {
        return Err(Error::PermissionDenied(format!("its owner {owner} is disabled")));
    };
    match directory.vc(vc) {
        Some(found) if Level::from_ace(directory.highest_grant(owner, vc)) >= Level::User => Ok((found, user)),
        _ => Err(Error::PermissionDenied(format!("its owner {owner} is no longer a user of {vc}"))),
    }
}

impl TaskInputs {
    /// Finds the inputs that `spec` asks for, and checks that `owner` may have them in `vc`. Also checks that the
    /// virtual cluster allows the spec's image, its placement and its exposed endpoints.
    pub fn resolve(directory: &Directory, vc: &Vc, owner: &User, spec: &ParsedSpec) -> Result<Self> {
        spec.message().image.iter().try_for_each(|image| vc.check_image_registry(image))?;
        for (requirements, _) in spec.replicas().requirements_with_counts() {
            vc.check_replica_requirements(requirements)?;
        }
        for service_type in spec.message().exposed_service_types() {
            vc.check_exposure(service_type)?;
        }

        let needs_confinement = !directory.is_cluster_admin(&owner.name);
        let mut inputs = Self { home: resolve_home(directory, vc, owner, spec)?, needs_confinement, ..Self::default() };
        let mut reserved_folders = if inputs.home.is_some() { vec![JOB_DIR, WORK_DIR] } else { Vec::new() };
        if spec.message().code.is_some() {
            reserved_folders.push(CODE_DIR);
        }
        if let Some(sub_path) = spec.folders().data.clone() {
            let storage = find_vc_storage(directory, vc, &vc.message().data_storage, "data").at_field("data_path")?;
            let mount =
                ParsedMount { storage: storage.name.clone(), path: Some(DATA_DIR.into()), sub_path, read_only: false };
            let volume = resolve_volume(directory, vc, &mount)?;
            inputs.volumes.push(TaskVolume { path_variable: DATA_DIR_VARIABLE.into(), ..volume });
            reserved_folders.push(DATA_DIR);
        }
        for (index, mount) in spec.mounts().iter().enumerate() {
            let volume = resolve_volume(directory, vc, mount)
                .and_then(|volume| inputs.check_no_conflict(volume, &reserved_folders))
                .map_err(|error| error.under_field(&format!("mounts[{index}]")))?;
            inputs.volumes.push(volume);
        }

        for (variable, source) in spec.secrets() {
            check_secret(directory, vc, owner, variable, source)?;
        }
        inputs.check_volumes(vc)?;
        Ok(Self {
            secrets: spec.secrets().clone(),
            is_exposed: spec.message().exposed_service_types().next().is_some(),
            ..inputs
        })
    }

    /// Checks that the pods of `vc` may mount the home and every volume.
    pub(crate) fn check_volumes(&self, vc: &Vc) -> Result<()> {
        self.home.iter().try_for_each(|home| vc.check_volume(&home.storage, &home.location))?;
        self.volumes.iter().try_for_each(|volume| vc.check_volume(&volume.storage, &volume.location))
    }

    /// Returns `volume`, unless it is mounted inside a reserved folder or its credentials conflict with an earlier
    /// volume's.
    fn check_no_conflict(&self, volume: TaskVolume, reserved_folders: &[&str]) -> Result<TaskVolume> {
        if let Some(folder) =
            reserved_folders.iter().find(|folder| strip_folder_prefix(&volume.mount_path, folder).is_some())
        {
            return Err(Error::invalid(
                "path",
                format!("{folder} is one of the job folders; mount the storage elsewhere"),
            ));
        }

        // A program can find only one set of credentials for each kind of object store.
        let has_other_credentials = |other: &&TaskVolume| {
            other.location.storage_type() == volume.location.storage_type()
                && other.credentials_secret != volume.credentials_secret
        };
        match self.volumes.iter().find(has_other_credentials) {
            Some(other) => {
                let problem = format!(
                    "{} and {} need different credentials; use only one of them",
                    other.storage, volume.storage
                );
                Err(Error::invalid("storage", problem))
            }
            None => Ok(volume),
        }
    }
}

/// Finds the virtual cluster's home or data storage. `purpose` is "home" or "data", for the error message.
fn find_vc_storage<'a>(directory: &'a Directory, vc: &Vc, name: &str, purpose: &str) -> Result<&'a Storage, String> {
    directory
        .storages
        .get(&[vc.name(), name])
        .ok_or_else(|| format!("virtual cluster {} has no {purpose} storage", vc.name()))
}

/// Finds the owner's home, if the spec has a job folder or a work folder.
fn resolve_home(directory: &Directory, vc: &Vc, owner: &User, spec: &ParsedSpec) -> Result<Option<HomeFolder>> {
    let folders = spec.folders();
    if folders.job.is_none() && folders.work.is_none() {
        return Ok(None);
    }

    let field = if folders.job.is_some() { "job_path" } else { "work_path" };
    let storage = find_vc_storage(directory, vc, &vc.message().home_storage, "home").at_field(field)?;
    let relative_to_home = |path: &Option<RelativePath>| path.clone().unwrap_or_default().relative_to(&owner.home);
    Ok(Some(HomeFolder {
        storage: storage.name.clone(),
        location: StorageLocation::from_storage(storage)?,
        folder: owner.home.clone(),
        job_path: relative_to_home(&folders.job),
        work_path: relative_to_home(&folders.work),
    }))
}

/// Finds the storage that `mount` names. Refuses a storage that overlaps the users' homes of any virtual cluster.
pub(crate) fn resolve_volume(directory: &Directory, vc: &Vc, mount: &ParsedMount) -> Result<TaskVolume> {
    let Some(storage) = directory.storages.get(&[vc.name(), &mount.storage]) else {
        let names: Vec<_> =
            directory.storages.values_under(&[vc.name()]).take(10).map(|storage| storage.name.as_str()).collect();
        let available = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        let missing = Error::not_found_in_vc("storage", &mount.storage, vc.name());
        return Err(Error::invalid("storage", format!("{missing}; it has {available}")));
    };

    let location = StorageLocation::from_storage(storage)?;
    if directory.home_locations().any(|(other_vc, homes)| vc.locations_overlap(&location, other_vc, homes)) {
        let name = &storage.name;
        return Err(Error::PermissionDenied(format!(
            "storage {name} holds users' homes, and cannot be mounted; your home is at {WORK_DIR}"
        )));
    }

    Ok(TaskVolume {
        credentials_secret: storage.credentials_secret.clone(),
        mount_path: mount.path.clone().unwrap_or_else(|| storage.mount_path.clone()),
        read_only: mount.read_only || storage.read_only,
        path_variable: storage_variable(&storage.name),
        ..TaskVolume::new(&storage.name, location, mount.sub_path.clone())
    })
}

/// Checks the source of one secret variable. A personal secret must exist and be the owner's, and a Kubernetes Secret
/// must be allowed by the virtual cluster.
///
/// No message quotes the secret's name, because someone may have written the secret's value in place of its name.
fn check_secret(directory: &Directory, vc: &Vc, owner: &User, variable: &str, source: &SecretSource) -> Result<()> {
    match source {
        SecretSource::Personal(name) => require(directory.secrets.get(&[&owner.name, name]).is_some(), || {
            format!("{} has no personal secret of that name; see `yard secret list`", owner.name)
        })
        .at_field(format_args!("secret_env.{variable}")),
        SecretSource::Kubernetes { secret, .. } if vc.message().allowed_secrets.contains(secret) => Ok(()),
        SecretSource::Kubernetes { .. } => Err(Error::PermissionDenied(format!(
            "secret_env.{variable}: that Secret is not allowed in virtual cluster {}; ask a cluster admin",
            vc.name()
        ))),
    }
}
