//! Builds a job that runs an earlier job again, either afresh or from where the earlier job stopped.
//!
//! A rerun takes the spec that the earlier job was submitted with, and gets a job folder of its own. A continuation
//! takes the earlier job's folders instead, and resumes from the newest checkpoint there. Its `submitted_spec` still
//! does not name those folders, so that spec stays safe to submit again.
//!
//! Continuations of one folder form a chain. For example, once job B has continued job A, only B can be continued.
//! Continuing A again would write older checkpoints over B's, or would even run beside B.

use jiff::Timestamp;
use uuid::Uuid;

use super::{ID_PLACEHOLDER, merge::merge_specs};
use crate::{
    domain::{
        Error, Result,
        base::{
            id::{TaskId, derive_uuid},
            path::{CODE_DIR, JOB_DIR, is_url, parse_absolute, strip_folder_prefix},
            time,
        },
        lifecycle::wrong_state_error,
        quoted,
    },
    proto::{Checkpoint, Mount, Task, TaskSpec},
};

/// Which job folder a rerun gets.
#[derive(Debug, Clone, Copy, PartialEq)]
enum RerunFolder {
    /// A folder that is named after the new job.
    Own,
    /// The folder that the caller's changes name.
    Chosen,
    /// The earlier job's folder.
    Continued,
}

/// What a new job takes from the job that it runs again.
#[derive(Debug, Clone)]
pub struct Rerun {
    earlier_job: Task,
    /// The earlier job's spec in effect.
    earlier_spec: TaskSpec,
    folder: RerunFolder,
}

/// A new job's claim to go on in the folder of an earlier job. The store checks the claim as it creates the job.
#[derive(Debug, Clone)]
pub struct FolderContinuation {
    /// Identifies the folder. All jobs that continue one folder have the same key.
    pub folder_key: Uuid,
    earlier_job: TaskId,
    earlier_create_time: Option<Timestamp>,
    /// The earlier job's copy of the code, if the new job has the same code and so works in that copy too.
    pub inherited_code_folder: Option<String>,
}

impl FolderContinuation {
    /// Checks the claim against `latest`, which is the newest job that has continued the same folder.
    pub fn check_follows(&self, latest: &Task) -> Result<()> {
        let is_earlier_job = latest.id == self.earlier_job.to_string();
        let is_older_and_ended =
            latest.state().has_ended() && time::from_proto(latest.create_time) < self.earlier_create_time;
        if is_earlier_job || is_older_and_ended {
            return Ok(());
        }
        Err(Error::refused(format!(
            "job {} has already continued the folder of job {}; continue that newer job once it has ended",
            latest.id, self.earlier_job
        )))
    }
}

/// Checks that `job` has ended, and that its checkpoints are in a place which another job can reach.
fn check_can_be_continued(job: &Task, spec: &TaskSpec) -> Result<()> {
    if !job.state().has_ended() {
        return Err(wrong_state_error(job, "only a job that has ended can be continued"));
    }
    let is_in_temporary_code = |folder: &str| job.code_folder().as_deref() == Some(CODE_DIR) && is_in(folder, CODE_DIR);
    let has_lasting_folder = match spec.checkpoint_folder() {
        Some(folder) => folder.starts_with('/') && !is_in_temporary_code(&folder),
        None => spec.job_path.is_some() || spec.checkpoint_dir.as_deref().is_some_and(is_url),
    };
    if has_lasting_folder {
        return Ok(());
    }
    Err(Error::refused(format!(
        "job {} kept its files on no storage, so no other job can continue it. A job that is to be continued needs a \
         virtual cluster with a home storage, or a checkpoint_dir on a mount",
        job.id
    )))
}

/// Refuses `changes` that would take a continuation away from the earlier job's folders.
fn check_folders_unchanged(changes: &TaskSpec) -> Result<()> {
    let fields = [
        ("virtual_cluster", &changes.virtual_cluster),
        ("job_path", &changes.job_path),
        ("work_path", &changes.work_path),
        ("log_dir", &changes.log_dir),
        ("checkpoint_dir", &changes.checkpoint_dir),
    ];
    match fields.into_iter().find(|(_, value)| value.is_some()) {
        Some((field, _)) => Err(Error::invalid(format!("spec.{field}"), "cannot change when a job is continued")),
        None => Ok(()),
    }
}

/// Whether `path` is `folder` or lies inside it.
fn is_in(path: &str, folder: &str) -> bool {
    let [path, folder] = [path, folder].map(|text| parse_absolute(text).unwrap_or_else(|_| text.to_owned()));
    strip_folder_prefix(&path, &folder).is_some()
}

impl Rerun {
    /// Prepares a rerun of `earlier_job`, whose `submitted_spec` must be loaded. Returns the rerun, and the spec that
    /// `user` submits for it, which is the earlier spec with `changes` laid over it.
    pub fn prepare(user: &str, mut earlier_job: Task, changes: &TaskSpec, continues: bool) -> Result<(Self, TaskSpec)> {
        let (Some(earlier_spec), Some(mut base)) = (earlier_job.spec.clone(), earlier_job.submitted_spec.take()) else {
            return Err(wrong_state_error(&earlier_job, "its stored spec is damaged, so it cannot run again"));
        };
        let id = &earlier_job.id;
        if earlier_job.owner != user && continues {
            return Err(Error::PermissionDenied(format!(
                "only the owner of job {id} may continue it; its admins can fetch its checkpoint with `yard cp`"
            )));
        }
        if earlier_job.owner != user && earlier_spec.code.is_some() && changes.code.is_none() {
            return Err(Error::PermissionDenied(format!(
                "only the owner of job {id} may use its uploaded code; rerun it with code of your own"
            )));
        }
        if continues {
            check_can_be_continued(&earlier_job, &earlier_spec)?;
            check_folders_unchanged(changes)?;
        }

        // The earlier spec may name other tasks by names or prefixes, which can stand for different tasks by now.
        base.parent = None;
        base.after.clone_from(&earlier_job.awaited);
        base.inputs.clone_from(&earlier_spec.inputs);
        // The inputs are dependencies anyway, and an input that `changes` replaces must not be waited for.
        base.after.retain(|entry| !base.inputs.values().any(|input| input == entry));
        base.virtual_cluster.clone_from(&earlier_spec.virtual_cluster);
        base.mounts.retain(|mount| {
            let is_replacement = |other: &Mount| other.path == mount.path && other.storage == mount.storage;
            !changes.mounts.iter().any(is_replacement)
        });
        // New code takes the place of the earlier code, so a working folder inside the code still applies.
        let working_dir = changes.working_dir.clone().or_else(|| base.code.as_ref().and(base.working_dir.clone()));
        let spec = merge_specs(*base, TaskSpec { working_dir, ..changes.clone() })?;

        let folder = match (continues, &changes.job_path) {
            (true, _) => RerunFolder::Continued,
            (false, Some(_)) => RerunFolder::Chosen,
            (false, None) => RerunFolder::Own,
        };
        Ok((Self { earlier_job, earlier_spec: *earlier_spec, folder }, spec))
    }

    pub fn earlier_job_id(&self) -> TaskId {
        self.earlier_job.id.parse().unwrap_or_default()
    }

    /// Sets the folders in the new job's `spec`, which has been merged with its template and defaults.
    pub(super) fn choose_folders(&self, spec: &mut TaskSpec) {
        let earlier = &self.earlier_spec;
        match self.folder {
            RerunFolder::Own => drop(spec.job_path.take_if(|path| !path.contains(ID_PLACEHOLDER))),
            RerunFolder::Chosen => {}
            RerunFolder::Continued => {
                spec.job_path.clone_from(&earlier.job_path);
                spec.work_path.clone_from(&earlier.work_path);
                spec.log_dir.clone_from(&earlier.log_dir);
                // A relative `checkpoint_dir` would follow the working folder into a new copy of the code.
                spec.checkpoint_dir = earlier.checkpoint_folder().or_else(|| earlier.checkpoint_dir.clone());
            }
        }
    }

    /// Returns the earlier job's copy of the code, if a job with this `spec` goes on in that copy.
    fn inherited_code_folder(&self, spec: &TaskSpec) -> Option<String> {
        let has_same_code = self.folder == RerunFolder::Continued && spec.code == self.earlier_spec.code;
        self.earlier_job.code_folder().filter(|_| has_same_code && self.earlier_spec.job_path.is_some())
    }

    /// Returns the folder of the new job's code, given the folder that a job which continues nothing would get.
    ///
    /// A continuation with new code gets a new copy beside the earlier copy. If its `working_dir` lies in the earlier
    /// copy, that folder is moved to the new copy.
    pub(super) fn choose_code_folder(&self, spec: &mut TaskSpec, own_folder: Option<String>) -> Option<String> {
        let folder = self.inherited_code_folder(spec).or(own_folder)?;
        // A spec always refers to the code as `/job/code`, so that prefix becomes the copy which this job uses.
        let first_copy = format!("{JOB_DIR}/code");
        if let Some(below_copy) = spec.working_dir.as_deref().and_then(|path| strip_folder_prefix(path, &first_copy)) {
            spec.working_dir = Some(format!("{folder}/{below_copy}").trim_end_matches('/').to_owned());
        }
        Some(folder)
    }

    /// Returns the new job's claim to the earlier job's folder, or `None` if the new job starts afresh.
    pub(super) fn folder_continuation(&self, spec: &TaskSpec) -> Option<FolderContinuation> {
        let Task { virtual_cluster, owner, create_time, .. } = &self.earlier_job;
        let folder = self.earlier_spec.job_path.as_deref().unwrap_or(spec.checkpoint_dir());
        (self.folder == RerunFolder::Continued).then(|| FolderContinuation {
            folder_key: derive_uuid(format!("{virtual_cluster}\n{owner}\n{folder}")),
            earlier_job: self.earlier_job_id(),
            earlier_create_time: time::from_proto(*create_time),
            inherited_code_folder: self.inherited_code_folder(spec),
        })
    }

    /// Warns the owner of a job that starts afresh, but whose `checkpoint_dir` is the same folder as the earlier job's.
    pub(super) fn folder_notice(&self, spec: &TaskSpec) -> Option<String> {
        let folder = spec.checkpoint_folder().or_else(|| spec.checkpoint_dir.clone())?;
        let is_outside_job_folder =
            is_url(&folder) || (folder.starts_with('/') && !is_in(&folder, JOB_DIR) && !is_in(&folder, CODE_DIR));
        let is_shared = is_outside_job_folder && spec.checkpoint_dir == self.earlier_spec.checkpoint_dir;
        (is_shared && self.folder != RerunFolder::Continued).then(|| {
            format!(
                "This job may overwrite the checkpoints of job {}, because both have the checkpoint_dir {}. Put {{id}} \
                 in that path to keep them apart.",
                self.earlier_job.id,
                quoted(&folder)
            )
        })
    }

    /// Rewrites one of the earlier job's checkpoints for the list of the job that continues it with `spec`.
    pub fn inherit_checkpoint(&self, spec: &TaskSpec, checkpoint: Checkpoint) -> Checkpoint {
        // A relative path is resolved against the working folder. If the result lies outside `checkpoint_dir`, the path
        // is resolved against `checkpoint_dir` instead.
        let in_working_dir = self.earlier_spec.resolve_in_working_dir(&checkpoint.path);
        let starts_in_working_dir = !is_url(&checkpoint.path)
            && self.earlier_spec.checkpoint_folder().is_none_or(|folder| is_in(&in_working_dir, &folder));
        let is_resolved_differently = spec.working_dir != self.earlier_spec.working_dir
            || spec.checkpoint_dir != self.earlier_spec.checkpoint_dir;
        Checkpoint {
            path: if starts_in_working_dir && is_resolved_differently { in_working_dir } else { checkpoint.path },
            attempt: checkpoint.attempt - self.earlier_job.attempt_number(),
            ..checkpoint
        }
    }
}
