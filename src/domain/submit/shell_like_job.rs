//! Builds the spec of a shell in which a user can look at what one of their jobs has done, and try its program by hand.

use super::merge::merge_specs;
use crate::{
    domain::{
        Error, Result,
        artifacts::{checkpoints::CHECKPOINT_DIR_VARIABLE, code::CODE_DIR_VARIABLE, log_folders::LOG_DIR_VARIABLE},
        base::path::CODE_DIR,
        lifecycle::wrong_state_error,
    },
    proto::{Task, TaskSpec},
};

/// The variable that holds the job's `setup` script. The shell does not run that script, which may be what failed.
const SETUP_VARIABLE: &str = "YARD_SETUP";

/// Returns the spec of a shell for `user` that has the image, environment, mounts, inputs, code and folders of `job`,
/// with `changes` laid over it. The shell gets none of the job's resources.
pub fn shell_spec_like_job(user: &str, job: &Task, changes: TaskSpec) -> Result<TaskSpec> {
    if job.owner != user {
        return Err(Error::PermissionDenied(format!("only the owner of job {} may start a shell like it", job.id)));
    }
    let spec = job.spec.clone().ok_or_else(|| wrong_state_error(job, "its stored spec is damaged"))?;

    // The shell works in the job's own copy of the code if that copy still exists, and otherwise gets a new copy.
    let kept_code_folder = job.code_folder().filter(|folder| folder != CODE_DIR && job.start_time.is_some());
    let needs_new_copy = spec.code.is_some() && kept_code_folder.is_none();
    let mut env = spec.env.clone();
    for (name, value) in [
        (CODE_DIR_VARIABLE, kept_code_folder),
        (CHECKPOINT_DIR_VARIABLE, spec.checkpoint_dir.clone()),
        (LOG_DIR_VARIABLE, spec.log_dir.clone()),
        (SETUP_VARIABLE, spec.setup.clone()),
    ] {
        env.extend(value.map(|value| (name.to_owned(), value)));
    }

    let like_job = TaskSpec {
        virtual_cluster: spec.virtual_cluster,
        image: spec.image,
        env,
        secret_env: spec.secret_env,
        mounts: spec.mounts,
        inputs: spec.inputs,
        code: spec.code.filter(|_| needs_new_copy),
        working_dir: spec.working_dir.filter(|folder| !needs_new_copy || Some(folder) != job.code_folder().as_ref()),
        job_path: spec.job_path,
        work_path: spec.work_path,
        data_path: spec.data_path,
        ..TaskSpec::default()
    };
    merge_specs(like_job, changes)
}
