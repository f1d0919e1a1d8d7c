//! Where event files are. A path in a spec is settled once, at submit, into a place that does not depend on any mount;
//! each attempt then asks again whether its owner may have that.

use std::collections::HashSet;

use crate::{
    domain::{
        Error, Result,
        base::{
            error::{AtField, require},
            id::TaskId,
            path,
            path::{JOB_DIR, RelativePath, WORK_DIR, YARD_DIR, strip_folder_prefix},
        },
        quoted,
        spec::{ParsedMount, check_single_line},
        submit::task_inputs::{TaskInputs, TaskVolume, resolve_volume},
        tenancy::{
            access::{Caller, TaskIdentity},
            directory::Directory,
            storage::StorageLocation,
            vc::{Vc, VcId},
        },
    },
    proto::{LogFolder, LogSource, TaskKind},
};

pub const LOG_DIR_VARIABLE: &str = "YARD_LOG_DIR";
pub const MAX_TENSORBOARD_SOURCES: usize = 256;
/// Leaves room for a number in a file's name.
const MAX_LABEL_BYTES: usize = 200;

pub fn is_url(text: &str) -> bool {
    text.split_once("://").is_some_and(|(scheme, _)| !scheme.is_empty() && scheme.chars().all(char::is_alphanumeric))
}

pub(crate) fn check_log_dir(text: &str) -> Result<(), String> {
    let Some((scheme, rest)) = text.split_once("://").filter(|_| is_url(text)) else {
        return path::parse_absolute(text).map(drop);
    };
    let has_password = rest.split('/').next().is_some_and(|host| host.contains('@') && host.contains(':'));
    require(!has_password, || "has a password in it; credentials belong in a Secret".into())?;
    require(!scheme.eq_ignore_ascii_case("file"), || "write the path without file://".into())?;
    check_single_line(text, 1024)
}

pub fn check_tensorboard_sources(sources: &[LogSource]) -> Result<()> {
    let few = require(sources.len() <= MAX_TENSORBOARD_SOURCES, || {
        format!("there are more than the limit of {MAX_TENSORBOARD_SOURCES}")
    });
    few.at_field("tensorboard.sources")?;
    let check = |source: &LogSource| {
        check_single_line(source.name(), 1024).at_field("name")?;
        if source.sweep.is_some() {
            let alone = LogSource { sweep: None, ..source.clone() } == LogSource::default();
            return require(alone, || "goes alone; its jobs are shown under their own names".into()).at_field("sweep");
        }
        match (&source.job, &source.storage, &source.path) {
            (Some(_), None, None) => Ok(()),
            (Some(_), ..) => Err(Error::invalid("job", "goes without `storage` and `path`")),
            (None, Some(_), _) => RelativePath::parse(source.path()).map(drop).at_field("path"),
            (None, None, Some(path)) => check_log_dir(path).at_field("path"),
            (None, None, None) => Err(Error::invalid("path", "give a `job`, a `sweep`, a `path` or a `storage`")),
        }
    };
    let mut numbered = sources.iter().enumerate();
    numbered.try_for_each(|(index, source)| check(source).map_err(|error| error.under_field(&source_field_path(index))))
}

pub fn source_field_path(index: usize) -> String {
    format!("tensorboard.sources[{index}]")
}

impl LogFolder {
    /// The job that a TensorBoard has it from.
    pub fn source_job(&self) -> Option<TaskIdentity> {
        let (owner, vc) = (self.job_owner.clone(), VcId(self.virtual_cluster_uid));
        Some(TaskIdentity { id: self.job_id.parse().ok()?, kind: TaskKind::Job, owner, vc })
    }
}

impl TaskInputs {
    /// The storage and folder that a path of the task's lies in, and whether the task can write there.
    pub fn locate_on_storage(&self, text: &str) -> Option<(LogFolder, bool)> {
        let path = path::parse_absolute(text).ok()?;
        let in_home = self.home.iter().flat_map(|home| {
            [(JOB_DIR, &home.job_path), (WORK_DIR, &home.work_path)]
                .map(|(at, folder)| (at, folder, &home.storage, home.folder.as_str(), true))
        });
        let on_volume = (self.volumes.iter().filter(|volume| !volume.location.is_bucket()))
            .map(|volume| (volume.mount_path.as_str(), &volume.sub_path, &volume.storage, "", !volume.read_only));
        let holders =
            in_home.chain(on_volume).filter_map(|holder| Some((strip_folder_prefix(&path, holder.0)?, holder)));
        let (rest, (_, folder, storage, home, writable)) = holders.min_by_key(|(rest, _)| rest.len())?;
        let path = [folder.as_str(), rest].join("/").trim_matches('/').to_owned();
        Some((LogFolder { storage: storage.clone(), home: home.to_owned(), path, ..LogFolder::default() }, writable))
    }

    /// Where `text` leads for a task that has these supplies. A `job` writes there, and so may have a node's folder.
    pub(crate) fn resolve_log_folder(&self, vc: &Vc, text: &str, job: Option<TaskId>) -> Result<LogFolder, String> {
        let folder = match (self.locate_on_storage(text), job) {
            _ if is_url(text) => LogFolder { url: text.to_owned(), ..LogFolder::default() },
            (Some((folder, false)), Some(_)) => {
                return Err(format!("{} lies on storage {}, which is mounted read-only", quoted(text), folder.storage));
            }
            (Some((folder, _)), _) => folder,
            (None, Some(job)) if !vc.message().node_log_root.is_empty() => {
                path::parse_mount_point(text)?;
                let root = path::parse_absolute(&vc.message().node_log_root)?;
                LogFolder { node_path: format!("{}/{job}", root.trim_end_matches('/')), ..LogFolder::default() }
            }
            (None, _) => {
                let home = self.home.iter().flat_map(|_| [JOB_DIR, WORK_DIR]);
                let usable =
                    |volume: &&TaskVolume| !volume.location.is_bucket() && (job.is_none() || !volume.read_only);
                let places: Vec<_> =
                    home.chain(self.volumes.iter().filter(usable).map(|volume| &*volume.mount_path)).collect();
                let remedy = match places.as_slice() {
                    [] => "Mount a storage, give a URL, or ask an admin for a home storage".to_owned(),
                    _ => format!("Put it in one of {}, or give a URL", places.join(", ")),
                };
                return Err(format!("{} is on no storage, so TensorBoard could not read it. {remedy}", quoted(text)));
            }
        };
        Ok(LogFolder { virtual_cluster_uid: vc.id().0, ..folder })
    }

    /// Gives a job the node's folder that it writes to, or a TensorBoard all that it reads.
    pub fn add_log_volumes(
        &mut self,
        owner: &Caller,
        vc: &Vc,
        log_dir: Option<&str>,
        folders: &[LogFolder],
    ) -> Result<()> {
        let directory = owner.directory();
        if let Some(path) = log_dir {
            for folder in folders.iter().filter(|folder| !folder.node_path.is_empty()) {
                let place = TaskVolume {
                    mount_path: path::parse_absolute(path).at_field("log_dir")?,
                    ..node_log_volume(vc, folder)?
                };
                self.volumes.push(TaskVolume { path_variable: LOG_DIR_VARIABLE.into(), ..place });
            }
            return Ok(());
        }
        let mut credentials: Vec<(&LogFolder, TaskVolume)> = Vec::new();
        for (index, folder) in folders.iter().enumerate() {
            let theirs = directory.vc_by_id(VcId(folder.virtual_cluster_uid));
            let gone = || Error::refused(format!("the virtual cluster of {} is deleted", quoted(&folder.name)));
            folder.source_job().iter().try_for_each(|job| owner.authorize_read(job).map(drop))?;
            if folder.url.is_empty() {
                let (path, variable) = (source_mount_path(index), format!("YARD_SOURCE_{index}"));
                let source = source_volume(owner, vc, theirs.ok_or_else(gone)?, folder)?;
                self.volumes.push(TaskVolume {
                    mount_path: path,
                    path_variable: variable,
                    read_only: true,
                    should_wait_if_missing: folder.awaited,
                    ..source
                });
                continue;
            }
            let Some(bucket) = bucket_with_credentials(directory, vc, &folder.url)? else { continue };
            let clash = |other: &TaskVolume| {
                other.location.storage_type() == bucket.location.storage_type()
                    && other.credentials_secret != bucket.credentials_secret
            };
            if let Some((first, other)) = credentials.iter().find(|(_, other)| clash(other)) {
                let [first, second] = [(*first, other), (folder, &bucket)]
                    .map(|(folder, bucket)| format!("{} on storage {}", quoted(&folder.name), bucket.storage));
                let problem = format!("{first} and {second} need different credentials; start a TensorBoard for each");
                return Err(Error::invalid("tensorboard.sources", problem));
            }
            credentials.push((folder, bucket));
        }
        self.volumes.extend(credentials.into_iter().map(|(_, bucket)| bucket));
        self.check_volumes(vc)
    }
}

/// Where a TensorBoard has the folder that is its source of that number.
pub fn source_mount_path(index: usize) -> String {
    format!("{YARD_DIR}/sources/{index}")
}

fn node_log_volume(vc: &Vc, folder: &LogFolder) -> Result<TaskVolume> {
    let root = path::parse_absolute(&vc.message().node_log_root).ok();
    let rest = root.as_ref().and_then(|root| RelativePath::parse(strip_folder_prefix(&folder.node_path, root)?).ok());
    let (root, sub_path) = root.zip(rest).ok_or_else(|| {
        Error::PermissionDenied(format!("{} is no longer below the node_log_root of {}", folder.node_path, vc.name()))
    })?;
    Ok(TaskVolume::new("node_log_root", StorageLocation::HostPath(root), sub_path))
}

/// `ours` is the TensorBoard's virtual cluster, and `theirs` the folder's.
fn source_volume(reader: &Caller, ours: &Vc, theirs: &Vc, folder: &LogFolder) -> Result<TaskVolume> {
    let (directory, sub_path) = (reader.directory(), RelativePath::parse(&folder.path).at_field("path")?);
    let source = if !folder.node_path.is_empty() {
        node_log_volume(theirs, folder)?
    } else if folder.home.is_empty() {
        resolve_volume(
            directory,
            theirs,
            &ParsedMount { storage: folder.storage.clone(), path: None, sub_path, read_only: true },
        )?
    } else {
        let storage = directory.storages.get(&[theirs.name(), &folder.storage]);
        let storage = storage.ok_or_else(|| Error::not_found_in_vc("storage", &folder.storage, theirs.name()))?;
        let user = if folder.job_id.is_empty() { reader.user() } else { &folder.job_owner };
        let user = directory.user(user).ok_or_else(|| Error::user_not_found(user))?;
        TaskVolume {
            home_owner: Some(user.clone()),
            ..TaskVolume::new(&storage.name, StorageLocation::from_storage(storage)?, sub_path)
        }
    };
    let problem = match source.location {
        StorageLocation::Bucket { .. } => "has become a bucket",
        StorageLocation::VolumeClaim(_) if ours.message().namespace != theirs.message().namespace => {
            "is a claim in another namespace; start the TensorBoard in that virtual cluster"
        }
        _ => return Ok(source),
    };
    Err(Error::refused(format!(
        "{} is on storage {} of {}, which {problem}",
        quoted(&folder.name),
        source.storage,
        theirs.name()
    )))
}

/// The bucket of `vc` that holds `url` most closely, if that has a Secret.
fn bucket_with_credentials(directory: &Directory, vc: &Vc, url: &str) -> Result<Option<TaskVolume>> {
    let holding =
        directory.storages.values_under(&[vc.name()]).filter_map(|storage| {
            match StorageLocation::from_storage(storage) {
                Ok(StorageLocation::Bucket { url: bucket, .. }) => {
                    Some((strip_folder_prefix(url, &bucket)?.len(), storage))
                }
                _ => None,
            }
        });
    let closest = holding.min_by_key(|(rest, _)| *rest).filter(|(_, storage)| !storage.credentials_secret.is_empty());
    let mount = |storage| ParsedMount { storage, path: None, sub_path: RelativePath::default(), read_only: true };
    closest.map(|(_, storage)| resolve_volume(directory, vc, &mount(storage.name.clone()))).transpose()
}

/// Makes each name one that TensorBoard keeps apart: a file's name, or for a URL a label in `--logdir_spec`.
pub(crate) fn assign_unique_names(folders: &mut [LogFolder]) {
    for folder in folders.iter_mut() {
        let reserved: &[char] = if folder.url.is_empty() { &['/'] } else { &['/', ',', ':'] };
        let mut name = folder.name.replace(reserved, "_");
        name.truncate(name.floor_char_boundary(MAX_LABEL_BYTES));
        folder.name = if name.trim_matches('.').is_empty() { "logs".into() } else { name };
    }
    let names: Vec<_> = folders.iter().map(|folder| folder.name.clone()).collect();
    let mut taken = HashSet::new();
    for folder in folders {
        let is_shared = names.iter().filter(|name| **name == folder.name).count() > 1;
        if let Some(job) = folder.job_id.get(..8).filter(|_| is_shared) {
            folder.name = format!("{}-{job}", folder.name);
        }
        let numbered = (2..).map(|number| format!("{}-{number}", folder.name));
        let free = [folder.name.clone()].into_iter().chain(numbered).find(|name| taken.insert(name.clone()));
        folder.name = free.unwrap_or_default();
    }
}
