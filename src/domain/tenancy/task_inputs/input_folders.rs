//! Finds the folders of the jobs that are a task's `inputs`, and checks that the task's owner may read those jobs.

use super::{TaskInputs, TaskVolume};
use crate::{
    domain::{
        Error, Result,
        base::{
            id::{TaskId, VcId},
            path::{RelativePath, YARD_DIR},
        },
        spec::inputs::input_variable,
        tenancy::{
            access::{Caller, TaskIdentity},
            storage::StorageLocation,
            vc::Vc,
        },
    },
    proto::{InputFolder, TaskKind},
};

/// The location of one job's folder that a task reads as an input.
#[derive(Debug, Clone)]
pub struct InputLocation {
    /// The input's name in the spec.
    pub name: String,
    pub variable: String,
    pub job: TaskId,
    /// Whether the input is a sweep, whose folder holds this folder under the name `job`.
    pub is_in_sweep: bool,
    /// The job's folder in its owner's home. Without one, the job has only what the launcher keeps for it.
    pub volume: Option<TaskVolume>,
}

impl TaskInputs {
    /// Adds the input folders of a task that `owner` runs in `vc`.
    pub fn add_input_folders(&mut self, owner: &Caller, vc: &Vc, folders: &[InputFolder]) -> Result<()> {
        for (index, folder) in folders.iter().enumerate() {
            let job = TaskIdentity {
                id: folder.job_id.parse().map_err(Error::internal)?,
                kind: TaskKind::Job,
                owner: folder.job_owner.clone(),
                vc: VcId(folder.virtual_cluster_uid),
            };
            owner.authorize_read(&job).map(drop)?;

            let variable = input_variable(&folder.input);
            let mut volume = None;
            if !folder.storage.is_empty() {
                volume = Some(TaskVolume {
                    mount_path: format!("{YARD_DIR}/input-{index}"),
                    path_variable: variable.clone(),
                    read_only: true,
                    // A job of a sweep may have ended without ever starting, so its missing folder is no error.
                    should_wait_if_missing: folder.in_sweep,
                    ..job_folder_volume(owner, vc, &job, folder)?
                });
            }
            let name = folder.input.clone();
            self.input_folders.push(InputLocation {
                name,
                variable,
                job: job.id,
                is_in_sweep: folder.in_sweep,
                volume,
            });
        }
        Ok(())
    }

    /// Yields the input folders that lie in a home.
    pub fn input_volumes(&self) -> impl Iterator<Item = &TaskVolume> {
        self.input_folders.iter().filter_map(|input| input.volume.as_ref())
    }
}

/// Returns the volume through which a task of `reader` in `reader_vc` reads the folder of `job`.
fn job_folder_volume(reader: &Caller, reader_vc: &Vc, job: &TaskIdentity, folder: &InputFolder) -> Result<TaskVolume> {
    let directory = reader.directory();
    let refuse = |problem: &str| Error::refused(format!("job {} cannot be an input, because {problem}", job.id));
    let job_vc = directory.vc_by_id(job.vc).ok_or_else(|| refuse("its virtual cluster is deleted"))?;
    let job_owner = directory.user(&job.owner).ok_or_else(|| refuse("its owner is deleted"))?;
    let storage = directory.storages.get(&[job_vc.name(), &folder.storage]);
    let storage = storage.ok_or_else(|| refuse("the storage of its folder is deleted"))?;

    let location = StorageLocation::from_storage(storage)?;
    if matches!(location, StorageLocation::VolumeClaim(_))
        && reader_vc.message().namespace != job_vc.message().namespace
    {
        return Err(refuse("its folder is on a volume claim in another namespace"));
    }
    reader_vc.check_volume(&storage.name, &location)?;

    let sub_path = RelativePath::parse(&folder.path).map_err(Error::internal)?.relative_to(&job_owner.home);
    if sub_path.is_empty() && job.owner != reader.user() {
        return Err(refuse("its folder is the whole home of its owner"));
    }
    Ok(TaskVolume { home_owner: Some(job_owner.clone()), ..TaskVolume::new(&storage.name, location, sub_path) })
}
