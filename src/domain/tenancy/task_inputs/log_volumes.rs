//! Finds the folders in which jobs write TensorBoard's event files, and mounts them for a TensorBoard.
//!
//! A path in a spec, such as `log_dir: /job/logs`, only has a meaning with that task's mounts, and a TensorBoard has
//! other mounts. So the path is resolved once, at submit, into a `LogFolder` that depends on no mount: a folder on a
//! storage, a folder on a node, or a URL. Each attempt then checks again that the task's owner may use that folder.

use super::{TaskInputs, TaskVolume, resolve_volume};
use crate::{
    domain::{
        Error, Result,
        artifacts::log_folders::{LOG_DIR_VARIABLE, source_mount_path},
        base::{
            error::AtField,
            id::{TaskId, VcId},
            path,
            path::{JOB_DIR, RelativePath, WORK_DIR, is_url, strip_folder_prefix},
        },
        quoted,
        spec::ParsedMount,
        tenancy::{
            access::{Caller, TaskIdentity},
            directory::Directory,
            storage::StorageLocation,
            vc::Vc,
        },
    },
    proto::{LogFolder, TaskKind},
};

impl LogFolder {
    /// Returns the job that writes to this folder, if a TensorBoard's source was given as a job.
    pub fn source_job(&self) -> Option<TaskIdentity> {
        Some(TaskIdentity {
            id: self.job_id.parse().ok()?,
            kind: TaskKind::Job,
            owner: self.job_owner.clone(),
            vc: VcId(self.virtual_cluster_uid),
        })
    }
}

/// A folder of a storage that is mounted in a task.
struct MountedFolder<'a> {
    mount_path: &'a str,
    storage: &'a str,
    /// The home folder that `sub_path` is relative to. If it is empty, `sub_path` is relative to the storage's root.
    home: &'a str,
    sub_path: &'a RelativePath,
    is_writable: bool,
}

impl TaskInputs {
    /// Returns the storage folder that one of the task's paths leads to, and whether the task can write there. If
    /// mounts are nested, the innermost one counts.
    pub fn locate_on_storage(&self, text: &str) -> Option<(LogFolder, bool)> {
        let path = path::parse_absolute(text).ok()?;
        let (below_mount, mount) = self
            .mounted_folders()
            .filter_map(|mount| Some((strip_folder_prefix(&path, mount.mount_path)?, mount)))
            .min_by_key(|(below_mount, _)| below_mount.len())?;
        let folder = LogFolder {
            storage: mount.storage.to_owned(),
            home: mount.home.to_owned(),
            path: [mount.sub_path.as_str(), below_mount].join("/").trim_matches('/').to_owned(),
            ..LogFolder::default()
        };
        Some((folder, mount.is_writable))
    }

    /// Yields the job folder (`/job`), the work folder (`/work`), and every volume that is not a bucket.
    fn mounted_folders(&self) -> impl Iterator<Item = MountedFolder<'_>> {
        let home_folders = self.home.iter().flat_map(|home| {
            [(JOB_DIR, &home.job_path), (WORK_DIR, &home.work_path)].map(|(mount_path, sub_path)| MountedFolder {
                mount_path,
                storage: &home.storage,
                home: home.folder.as_str(),
                sub_path,
                is_writable: true,
            })
        });
        let volumes = self.volumes.iter().filter(|volume| !volume.location.is_bucket()).map(|volume| MountedFolder {
            mount_path: &volume.mount_path,
            storage: &volume.storage,
            home: "",
            sub_path: &volume.sub_path,
            is_writable: !volume.read_only,
        });
        home_folders.chain(volumes)
    }

    /// Resolves a path or a URL, as a task with these inputs sees it, into a log folder.
    ///
    /// `writing_job` is the job that will write to the folder, and `None` for a TensorBoard, which only reads. A job
    /// whose path is on no storage gets a folder on its node, if the virtual cluster has a `node_log_root`, which is
    /// the folder on every node that holds such logs.
    pub(crate) fn resolve_log_folder(
        &self,
        vc: &Vc,
        text: &str,
        writing_job: Option<TaskId>,
    ) -> Result<LogFolder, String> {
        let folder = match (self.locate_on_storage(text), writing_job) {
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
                let usable_mounts = self.mounted_folders().filter(|mount| writing_job.is_none() || mount.is_writable);
                let mount_paths = Vec::from_iter(usable_mounts.map(|mount| mount.mount_path));
                let remedy = match mount_paths.as_slice() {
                    [] => "Mount a storage, give a URL, or ask an admin for a home storage".to_owned(),
                    _ => format!("Put it in one of {}, or give a URL", mount_paths.join(", ")),
                };
                return Err(format!("{} is on no storage, so TensorBoard could not read it. {remedy}", quoted(text)));
            }
        };
        Ok(LogFolder { virtual_cluster_uid: vc.id().0, ..folder })
    }

    /// Adds the volumes for a task's log folders. `log_dir` is set for a job, which needs a volume only if its log
    /// folder is on a node's own disk. Without a `log_dir`, the task gets a volume for each of `folders`, which only a
    /// TensorBoard has.
    pub fn add_log_volumes(
        &mut self,
        owner: &Caller,
        vc: &Vc,
        log_dir: Option<&str>,
        folders: &[LogFolder],
    ) -> Result<()> {
        let Some(log_dir) = log_dir else { return self.add_source_volumes(owner, vc, folders) };
        for folder in folders.iter().filter(|folder| !folder.node_path.is_empty()) {
            let mount_path = path::parse_absolute(log_dir).at_field("log_dir")?;
            let volume = node_log_volume(vc, folder)?;
            self.volumes.push(TaskVolume { mount_path, path_variable: LOG_DIR_VARIABLE.into(), ..volume });
        }
        Ok(())
    }

    /// Adds a read-only volume for each folder that a TensorBoard reads, and the credentials for each URL.
    fn add_source_volumes(&mut self, owner: &Caller, vc: &Vc, folders: &[LogFolder]) -> Result<()> {
        let directory = owner.directory();
        let mut buckets: Vec<(&LogFolder, TaskVolume)> = Vec::new();
        for (index, folder) in folders.iter().enumerate() {
            if let Some(job) = folder.source_job() {
                owner.authorize_read(&job).map(drop)?;
            }

            if folder.url.is_empty() {
                let folder_vc = directory.vc_by_id(VcId(folder.virtual_cluster_uid)).ok_or_else(|| {
                    Error::refused(format!("the virtual cluster of {} is deleted", quoted(&folder.name)))
                })?;
                let volume = source_volume(owner, vc, folder_vc, folder)?;
                self.volumes.push(TaskVolume {
                    mount_path: source_mount_path(index),
                    path_variable: format!("YARD_SOURCE_{index}"),
                    read_only: true,
                    should_wait_if_missing: folder.awaited,
                    ..volume
                });
            } else if let Some(bucket) = bucket_with_credentials(directory, vc, &folder.url)? {
                check_same_credentials(&buckets, folder, &bucket)?;
                buckets.push((folder, bucket));
            }
        }

        self.volumes.extend(buckets.into_iter().map(|(_, bucket)| bucket));
        self.check_volumes(vc)
    }
}

/// Refuses a `bucket` that needs other credentials than an earlier bucket of the same storage type.
fn check_same_credentials(
    earlier_buckets: &[(&LogFolder, TaskVolume)],
    folder: &LogFolder,
    bucket: &TaskVolume,
) -> Result<()> {
    let conflict = earlier_buckets.iter().find(|(_, earlier)| {
        earlier.location.storage_type() == bucket.location.storage_type()
            && earlier.credentials_secret != bucket.credentials_secret
    });
    let Some((earlier_folder, earlier_bucket)) = conflict else { return Ok(()) };

    let [first, second] = [(*earlier_folder, earlier_bucket), (folder, bucket)]
        .map(|(folder, bucket)| format!("{} on storage {}", quoted(&folder.name), bucket.storage));
    let problem = format!("{first} and {second} need different credentials; start a TensorBoard for each");
    Err(Error::invalid("tensorboard.sources", problem))
}

/// Returns the volume for a log folder on a node. The folder must still be below the `node_log_root` of `vc`.
fn node_log_volume(vc: &Vc, folder: &LogFolder) -> Result<TaskVolume> {
    let root = path::parse_absolute(&vc.message().node_log_root).ok();
    let below_root =
        root.as_ref().and_then(|root| RelativePath::parse(strip_folder_prefix(&folder.node_path, root)?).ok());
    let (root, sub_path) = root.zip(below_root).ok_or_else(|| {
        Error::PermissionDenied(format!("{} is no longer below the node_log_root of {}", folder.node_path, vc.name()))
    })?;
    Ok(TaskVolume::new("node_log_root", StorageLocation::HostPath(root), sub_path))
}

/// Returns the volume through which a TensorBoard in `reader_vc` reads a folder that belongs to `folder_vc`.
fn source_volume(reader: &Caller, reader_vc: &Vc, folder_vc: &Vc, folder: &LogFolder) -> Result<TaskVolume> {
    let directory = reader.directory();
    let sub_path = RelativePath::parse(&folder.path).at_field("path")?;
    let volume = if !folder.node_path.is_empty() {
        node_log_volume(folder_vc, folder)?
    } else if folder.home.is_empty() {
        resolve_volume(
            directory,
            folder_vc,
            &ParsedMount { storage: folder.storage.clone(), path: None, sub_path, read_only: true },
        )?
    } else {
        let storage = directory.storages.get(&[folder_vc.name(), &folder.storage]);
        let storage = storage.ok_or_else(|| Error::not_found_in_vc("storage", &folder.storage, folder_vc.name()))?;
        let user = if folder.job_id.is_empty() { reader.user() } else { &folder.job_owner };
        let user = directory.user(user).ok_or_else(|| Error::user_not_found(user))?;
        TaskVolume {
            home_owner: Some(user.clone()),
            ..TaskVolume::new(&storage.name, StorageLocation::from_storage(storage)?, sub_path)
        }
    };

    let problem = match volume.location {
        StorageLocation::Bucket { .. } => "has become a bucket",
        StorageLocation::VolumeClaim(_) if reader_vc.message().namespace != folder_vc.message().namespace => {
            "is a volume claim in another namespace; start the TensorBoard in that virtual cluster"
        }
        _ => return Ok(volume),
    };
    Err(Error::refused(format!(
        "{} is on storage {} of {}, which {problem}",
        quoted(&folder.name),
        volume.storage,
        folder_vc.name()
    )))
}

/// Finds the bucket of `vc` whose URL is the longest prefix of `url`, and returns its volume if the bucket has a
/// Secret.
fn bucket_with_credentials(directory: &Directory, vc: &Vc, url: &str) -> Result<Option<TaskVolume>> {
    let containing_buckets = directory.storages.values_under(&[vc.name()]).filter_map(|storage| {
        let Ok(StorageLocation::Bucket { url: bucket_url, .. }) = StorageLocation::from_storage(storage) else {
            return None;
        };
        Some((strip_folder_prefix(url, &bucket_url)?.len(), storage))
    });
    match containing_buckets.min_by_key(|(remaining_length, _)| *remaining_length) {
        Some((_, storage)) if !storage.credentials_secret.is_empty() => {
            let mount = ParsedMount {
                storage: storage.name.clone(),
                path: None,
                sub_path: RelativePath::default(),
                read_only: true,
            };
            resolve_volume(directory, vc, &mount).map(Some)
        }
        _ => Ok(None),
    }
}
