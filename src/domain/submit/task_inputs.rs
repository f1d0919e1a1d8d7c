//! What a task is given beside its program: folders, storages and secrets. Whether its owner may have them is checked
//! when it is submitted, and again before each attempt.

use std::collections::BTreeMap;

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

#[derive(Debug, Clone, Default)]
pub struct TaskInputs {
    pub home: Option<HomeFolder>,
    /// The data folder, the spec's mounts, and log folders.
    pub volumes: Vec<TaskVolume>,
    /// By the name of the variable.
    pub secrets: BTreeMap<String, SecretSource>,
    /// Whether it asks for a Service.
    pub is_exposed: bool,
    /// Where its copy of its uploaded code is.
    pub code_folder: Option<String>,
    /// Whether the task must be kept from the rest of the machine, if it runs as a local process.
    /// Only a cluster admin's tasks need not be.
    pub needs_confinement: bool,
}

/// The owner's folder on the home storage. Only this may be mounted: they can put a symlink at any path inside it.
#[derive(Debug, Clone)]
pub struct HomeFolder {
    pub storage: String,
    pub location: StorageLocation,
    pub folder: String,
    /// These two start inside `folder`.
    pub job_path: RelativePath,
    pub work_path: RelativePath,
}

#[derive(Debug, Clone)]
pub struct TaskVolume {
    pub storage: String,
    pub location: StorageLocation,
    /// For a bucket, the Kubernetes Secret with its credentials. May be empty.
    pub credentials_secret: String,
    pub sub_path: RelativePath,
    pub mount_path: String,
    pub read_only: bool,
    /// Tells the task where it is.
    pub path_variable: String,
    /// Whose home `sub_path` starts in, if anyone's. Then it must not be mounted as a sub-path: see `Home`.
    pub home_owner: Option<User>,
    /// Whether a read-only folder that is missing is waited for.
    pub should_wait_if_missing: bool,
}

impl TaskVolume {
    /// It has no path and no variable yet.
    pub(crate) fn new(storage: &str, location: StorageLocation, sub_path: RelativePath) -> Self {
        let (secret, path, read_only, variable, home_of, awaited) = Default::default();
        Self {
            storage: storage.to_owned(),
            location,
            credentials_secret: secret,
            sub_path,
            mount_path: path,
            read_only,
            path_variable: variable,
            home_owner: home_of,
            should_wait_if_missing: awaited,
        }
    }
}

pub const JOB_DIR_VARIABLE: &str = "YARD_JOB_DIR";
pub const WORK_DIR_VARIABLE: &str = "YARD_WORK_DIR";
const DATA_DIR_VARIABLE: &str = "YARD_DATA_DIR";

pub fn storage_variable(storage: &str) -> String {
    format!("YARD_STORAGE_{}", storage.to_ascii_uppercase().replace('-', "_"))
}

/// The task's virtual cluster and its owner, while the one is a user of the other.
pub fn require_owner_in_vc<'a>(directory: &'a Directory, vc: &str, owner: &str) -> Result<(&'a Vc, &'a User)> {
    let user = directory.user(owner).filter(|user| !user.disabled);
    let user = user.ok_or_else(|| Error::PermissionDenied(format!("its owner {owner} is disabled")))?;
    let found = directory.vc(vc).filter(|_| Level::from_ace(directory.highest_grant(owner, vc)) >= Level::User);
    Ok((found.ok_or_else(|| Error::PermissionDenied(format!("its owner {owner} is no longer a user of {vc}")))?, user))
}

impl TaskInputs {
    pub fn resolve(directory: &Directory, vc: &Vc, owner: &User, spec: &ParsedSpec) -> Result<Self> {
        spec.replicas().requirements_with_counts().try_for_each(|(seat, _)| vc.check_placement(&seat.placement))?;
        spec.message().exposed_service_types().try_for_each(|service_type| vc.check_exposure(service_type))?;
        let needs_confinement = !directory.is_cluster_admin(&owner.name);
        let mut supplies =
            Self { home: resolve_home(directory, vc, owner, spec)?, needs_confinement, ..Self::default() };
        let mut taken = if supplies.home.is_some() { vec![JOB_DIR, WORK_DIR] } else { Vec::new() };
        taken.extend(spec.message().code.as_ref().map(|_| CODE_DIR));
        if let Some(sub_path) = spec.folders().data.clone() {
            let storage = find_vc_storage(directory, vc, &vc.message().data_storage, "data").at_field("data_path")?;
            let mount =
                ParsedMount { storage: storage.name.clone(), path: Some(DATA_DIR.into()), sub_path, read_only: false };
            supplies
                .volumes
                .push(TaskVolume { path_variable: DATA_DIR_VARIABLE.into(), ..resolve_volume(directory, vc, &mount)? });
            taken.push(DATA_DIR);
        }
        for (index, mount) in spec.mounts().iter().enumerate() {
            let volume =
                resolve_volume(directory, vc, mount).and_then(|volume| supplies.check_no_conflict(volume, &taken));
            supplies.volumes.push(volume.map_err(|error| error.under_field(&format!("mounts[{index}]")))?);
        }
        for (variable, source) in spec.secrets() {
            check_secret(directory, vc, owner, variable, source)?;
        }
        supplies.check_volumes(vc)?;
        Ok(Self {
            secrets: spec.secrets().clone(),
            is_exposed: spec.message().exposed_service_types().next().is_some(),
            ..supplies
        })
    }

    pub(crate) fn check_volumes(&self, vc: &Vc) -> Result<()> {
        self.home.iter().try_for_each(|home| vc.check_volume(&home.storage, &home.location))?;
        self.volumes.iter().try_for_each(|volume| vc.check_volume(&volume.storage, &volume.location))
    }

    fn check_no_conflict(&self, volume: TaskVolume, taken: &[&str]) -> Result<TaskVolume> {
        if let Some(folder) = taken.iter().find(|folder| strip_folder_prefix(&volume.mount_path, folder).is_some()) {
            return Err(Error::invalid("path", format!("{folder} is one of the job folders; mount it elsewhere")));
        }
        // A program finds one set of credentials for each kind of store.
        let clash = |other: &&TaskVolume| {
            other.location.storage_type() == volume.location.storage_type()
                && other.credentials_secret != volume.credentials_secret
        };
        match self.volumes.iter().find(clash) {
            Some(other) => {
                let problem = format!("{} and {} need different credentials; use one", other.storage, volume.storage);
                Err(Error::invalid("storage", problem))
            }
            None => Ok(volume),
        }
    }
}

fn find_vc_storage<'a>(directory: &'a Directory, vc: &Vc, name: &str, role: &str) -> Result<&'a Storage, String> {
    directory
        .storages
        .get(&[vc.name(), name])
        .ok_or_else(|| format!("virtual cluster {} has no {role} storage", vc.name()))
}

fn resolve_home(directory: &Directory, vc: &Vc, owner: &User, spec: &ParsedSpec) -> Result<Option<HomeFolder>> {
    let (job, work) = (&spec.folders().job, &spec.folders().work);
    if job.is_none() && work.is_none() {
        return Ok(None);
    }
    let field = if job.is_some() { "job_path" } else { "work_path" };
    let storage = find_vc_storage(directory, vc, &vc.message().home_storage, "home").at_field(field)?;
    let [job, work] = [job, work].map(|path| path.clone().unwrap_or_default().relative_to(&owner.home));
    let (location, folder) = (StorageLocation::from_storage(storage)?, owner.home.clone());
    Ok(Some(HomeFolder { storage: storage.name.clone(), location, folder, job_path: job, work_path: work }))
}

pub(crate) fn resolve_volume(directory: &Directory, vc: &Vc, mount: &ParsedMount) -> Result<TaskVolume> {
    let Some(storage) = directory.storages.get(&[vc.name(), &mount.storage]) else {
        let names: Vec<_> =
            directory.storages.values_under(&[vc.name()]).take(10).map(|known| known.name.as_str()).collect();
        let known = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        let missing = Error::not_found_in_vc("storage", &mount.storage, vc.name());
        return Err(Error::invalid("storage", format!("{missing}; it has {known}")));
    };
    let location = StorageLocation::from_storage(storage)?;
    if directory.home_locations().any(|(other, homes)| vc.locations_overlap(&location, other, homes)) {
        let name = &storage.name;
        return Err(Error::PermissionDenied(format!(
            "storage {name} holds users' homes, and cannot be mounted; yours is {WORK_DIR}"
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

/// No message quotes what the variable names: someone may have put the secret itself there.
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
