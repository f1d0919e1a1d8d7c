//! Job folders, storages and secrets for a plain process. Nothing can be mounted for it, so its variables name the
//! folders where they really are.

use std::{
    collections::BTreeMap,
    fs, io,
    path::{Path, PathBuf},
};

use serde::{Deserialize, Serialize};

use super::folder::unless_missing;
use crate::{
    domain::{
        directory::Directory,
        lifecycle::Cause,
        path::{CODE_DIR, JOB_DIR, RelativePath, WORK_DIR, absolute, within},
        spec::SecretSource,
        storage::Location,
        supplies::{JOB_VARIABLE, Supplies, WORK_VARIABLE},
    },
    launcher::{lost_secret, secret_object},
    private_file,
    proto::{Check, Reason, Storage, TaskSpec},
};

/// A folder that a process is given.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Place {
    /// The storage's folder, which must exist.
    root: String,
    /// What no symlink may lead out of.
    fence: String,
    pub path: String,
    create: bool,
}

/// What a pod would have at `mounted`, and `variable` names.
pub struct Mapping<'a> {
    pub variable: &'a str,
    mounted: &'a str,
    pub place: Place,
    pub read_only: bool,
}

pub fn check(supplies: &Supplies) -> Result<(), String> {
    if supplies.exposed {
        return Err("`expose` makes a Kubernetes Service, and this server runs no pods".into());
    }
    let storages = supplies.volumes.iter().map(|volume| (&volume.storage, &volume.location));
    for (name, location) in supplies.home.iter().map(|home| (&home.storage, &home.location)).chain(storages) {
        if let Location::Claim(_) | Location::Nfs { .. } = location {
            return Err(format!(
                "storage {name} is of type {}, which needs --launcher kubernetes",
                location.kind().word()
            ));
        }
    }
    match supplies.secrets.iter().find(|(_, source)| matches!(source, SecretSource::Shared { .. })) {
        Some((variable, _)) => {
            Err(format!("secret_env.{variable} names a Kubernetes Secret, and this server runs no pods"))
        }
        None => Ok(()),
    }
}

pub fn examine(directory: &Directory) -> Vec<Check> {
    let fault = |storage: &Storage| {
        let (problem, fix) = match Location::of(storage).ok()? {
            Location::HostPath(path) if !std::path::Path::new(&path).is_dir() => {
                (format!("{path} is no folder"), "Make the folder.")
            }
            Location::Claim(_) | Location::Nfs { .. } => {
                ("it needs --launcher kubernetes".into(), "Give it a folder's URL.")
            }
            _ => return None,
        };
        Some(Check::fault("storages", format!("{} in {}: {problem}.", storage.name, storage.virtual_cluster), fix))
    };
    Check::of_storages(directory, directory.all_storages().filter_map(fault).collect())
}

/// Of two with one variable, the last counts.
pub fn mappings(supplies: &Supplies) -> Vec<Mapping<'_>> {
    let mut mappings = Vec::new();
    if let Some(home) = &supplies.home
        && let Location::HostPath(root) = &home.location
    {
        let fence = format!("{}/{}", root.trim_end_matches('/'), home.folder);
        for (variable, mounted, path) in [(JOB_VARIABLE, JOB_DIR, &home.job), (WORK_VARIABLE, WORK_DIR, &home.work)] {
            let place = Place { root: root.clone(), fence: fence.clone(), path: path.below(&fence), create: true };
            mappings.push(Mapping { variable, mounted, place, read_only: false });
        }
    }
    for volume in supplies.volumes.iter().rev() {
        if let Location::HostPath(root) = &volume.location {
            let fence = volume
                .home_of
                .as_ref()
                .map_or(root.clone(), |user| format!("{}/{}", root.trim_end_matches('/'), user.home));
            let (path, create) = (volume.sub_path.below(&fence), !volume.read_only || volume.awaited);
            let place = Place { root: root.clone(), fence, path, create };
            mappings.push(Mapping {
                variable: &volume.variable,
                mounted: &volume.path,
                place,
                read_only: volume.read_only,
            });
        }
    }
    mappings
}

/// Where a path of a container's is, if it lies on one of the mappings.
pub fn locate(mappings: &[Mapping], path: &str) -> Option<Place> {
    let path = absolute(path).ok()?;
    let holding = mappings.iter().filter_map(|mapping| Some((within(&path, mapping.mounted)?, &mapping.place)));
    let (rest, place) = holding.min_by_key(|(rest, _)| rest.len())?;
    Some(Place { path: format!("{}/{rest}", place.path).trim_end_matches('/').to_owned(), ..place.clone() })
}

/// As `locate`, and also for what lies in the task's `own` folder: its code, and a path that stays relative.
pub fn find(mappings: &[Mapping], own: &Path, spec: &TaskSpec, path: &str) -> Option<Place> {
    let (path, fence) = (spec.resolve(path), own.to_string_lossy().into_owned());
    let is_own =
        !path.starts_with('/') || (spec.code.is_some() && spec.job_path.is_none() && within(&path, CODE_DIR).is_some());
    if !is_own {
        return locate(mappings, &path);
    }
    let path = RelativePath::parse(path.trim_start_matches('/')).ok()?.below(&fence);
    Some(Place { root: "/".into(), fence, path, create: true })
}

impl Place {
    /// One that the spec names on no storage.
    pub fn anywhere(path: &str) -> Self {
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

    pub fn prepare(&self) -> Result<(), Cause> {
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
pub struct Vault {
    pub folder: PathBuf,
    pub installation: String,
}

impl Vault {
    fn file(&self, user: &str, name: &str) -> PathBuf {
        self.folder.join(secret_object(&self.installation, user, name))
    }

    pub fn keep(&self, user: &str, name: &str, value: Option<&str>) -> io::Result<()> {
        let Some(value) = value else { return unless_missing(fs::remove_file(self.file(user, name))).map(drop) };
        private_file::write(&self.file(user, name), value)
    }

    /// From the names of `user`'s secrets to their values.
    pub fn read(&self, user: &str, names: &BTreeMap<String, String>) -> Result<BTreeMap<String, String>, Cause> {
        let read = |name| fs::read_to_string(self.file(user, name)).map_err(|_| lost_secret(name));
        names.iter().map(|(variable, name)| Ok((variable.clone(), read(name)?))).collect()
    }
}
