//! Gives a submitted notebook, shell or TensorBoard its default working directory and idle timeout.

use std::time::Duration;

use crate::{
    domain::{
        Result,
        base::{
            error::{AtField, require},
            path::WORK_DIR,
            time::format_duration,
        },
        spec::ParsedSpec,
        tenancy::{task_inputs::TaskInputs, vc::Vc},
    },
    proto::{TaskKind, TaskSpec},
};

const DEFAULT_TENSORBOARD_IDLE_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const EPHEMERAL_FILES_NOTICE: &str =
    "This task's files are on no storage, so they will not last: download what you want to keep.";

/// Fills in the spec's `working_dir` and `idle_timeout`, and checks the timeout against the virtual cluster's maximum.
/// Returns a warning for the owner if a notebook's files will not last.
///
/// `parsed` and `inputs` were made from `spec` as it is before this call.
pub fn apply_interactive_defaults(
    kind: TaskKind,
    vc: &Vc,
    spec: &mut TaskSpec,
    parsed: &ParsedSpec,
    inputs: &TaskInputs,
) -> Result<Option<String>> {
    if kind != TaskKind::Tensorboard && spec.working_dir.is_none() {
        spec.working_dir = default_working_dir(kind, parsed, inputs);
    }

    let max_idle_timeout = vc.maximums.idle_timeout;
    let loses_files = kind == TaskKind::Notebook
        && !inputs.locate_on_storage(spec.working_dir()).is_some_and(|(_, is_writable)| is_writable);
    // A pause would lose this notebook's files, so the notebook is paused when idle only if the virtual cluster has a
    // maximum idle timeout. Otherwise even an `idle_timeout` that the spec sets is turned off.
    if loses_files && max_idle_timeout.is_none() {
        spec.idle_timeout = Some("0".into());
        return Ok(Some(format!(
            "{EPHEMERAL_FILES_NOTICE} The task is not stopped when idle; kill it when you are done."
        )));
    }

    if spec.idle_timeout.is_none() {
        let default = (kind == TaskKind::Tensorboard).then_some(DEFAULT_TENSORBOARD_IDLE_TIMEOUT);
        spec.idle_timeout = default.into_iter().chain(max_idle_timeout).min().map(format_duration);
    } else if let Some(maximum) = max_idle_timeout {
        let problem = || format!("must be more than 0 and at most {} in {}", format_duration(maximum), vc.name());
        require(parsed.idle_timeout().is_some_and(|timeout| timeout <= maximum), problem).at_field("idle_timeout")?;
    }

    let idle_timeout = spec.idle_timeout();
    Ok(loses_files.then(|| {
        format!("{EPHEMERAL_FILES_NOTICE} The files are lost when the task is paused after {idle_timeout} without use.")
    }))
}

/// Returns the work folder, `/work`, if the task has one. Otherwise a notebook starts in the first of its mounts that
/// it can write to, and other kinds of task get no default.
fn default_working_dir(kind: TaskKind, parsed: &ParsedSpec, inputs: &TaskInputs) -> Option<String> {
    if inputs.home.is_some() {
        return Some(WORK_DIR.to_owned());
    }
    if kind != TaskKind::Notebook {
        return None;
    }

    // The data folder, `/data`, if there is one, is the first volume. The spec's mounts follow it.
    let mut mounts = inputs.volumes.iter().skip(usize::from(parsed.folders().data.is_some()));
    let writable = mounts.find(|volume| !volume.read_only && !volume.location.is_bucket());
    writable.map(|volume| volume.mount_path.clone())
}
