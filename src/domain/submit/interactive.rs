//! What submitting adds for notebooks, shells and TensorBoards: where they start, and how long they may go unused.

use std::time::Duration;

use super::task_inputs::TaskInputs;
use crate::{
    domain::{
        Result,
        base::{
            error::{AtField, require},
            path::WORK_DIR,
            time::format_duration,
        },
        spec::ParsedSpec,
        tenancy::vc::Vc,
    },
    proto::{TaskKind, TaskSpec},
};

const DEFAULT_TENSORBOARD_IDLE_TIMEOUT: Duration = Duration::from_secs(30 * 60);
const EPHEMERAL_FILES_NOTICE: &str =
    "Its files are on no storage, so they will not last: download what you want to keep.";

/// Fills in `spec`, which was `parsed` before. Returns what the owner should know.
pub fn apply_interactive_defaults(
    kind: TaskKind,
    vc: &Vc,
    spec: &mut TaskSpec,
    parsed: &ParsedSpec,
    has: &TaskInputs,
) -> Result<Option<String>> {
    if kind != TaskKind::Tensorboard && spec.working_dir.is_none() {
        let own_mounts = has.volumes.iter().skip(parsed.folders().data.iter().count());
        let mut writable = own_mounts.filter(|volume| !volume.read_only && !volume.location.is_bucket());
        let mounted = writable.next().filter(|_| kind == TaskKind::Notebook).map(|volume| volume.mount_path.clone());
        spec.working_dir = has.home.as_ref().map(|_| WORK_DIR.to_owned()).or(mounted);
    }
    let most = vc.maximums.idle_timeout;
    let loses_files =
        kind == TaskKind::Notebook && !has.locate_on_storage(spec.working_dir()).is_some_and(|(_, writable)| writable);
    if loses_files && most.is_none() {
        spec.idle_timeout = Some("0".into());
        return Ok(Some(format!("{EPHEMERAL_FILES_NOTICE} It is not stopped when idle; kill it when you are done.")));
    }
    if spec.idle_timeout.is_none() {
        let usual = (kind == TaskKind::Tensorboard).then_some(DEFAULT_TENSORBOARD_IDLE_TIMEOUT);
        spec.idle_timeout = usual.into_iter().chain(most).min().map(format_duration);
    } else if let Some(most) = most {
        let problem = || format!("must be more than 0 and at most {} in {}", format_duration(most), vc.name());
        require(parsed.idle_timeout().is_some_and(|asked| asked <= most), problem).at_field("idle_timeout")?;
    }
    let idle_timeout = spec.idle_timeout();
    Ok(loses_files
        .then(|| format!("{EPHEMERAL_FILES_NOTICE} They are lost when it is paused after {idle_timeout} without use.")))
}
