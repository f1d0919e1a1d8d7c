//! What submitting adds for notebooks, shells and TensorBoards: where they start, and how long they may go unused.

use std::time::Duration;

use crate::{
    domain::{
        Result,
        error::{AtField, require},
        path::WORK_DIR,
        spec::Spec,
        supplies::Supplies,
        time::format_duration,
        vc::Vc,
    },
    proto::{TaskKind, TaskSpec},
};

const TENSORBOARD_IDLE: Duration = Duration::from_secs(30 * 60);
const FILES_DO_NOT_LAST: &str = "Its files are on no storage, so they will not last: download what you want to keep.";

/// Fills in `spec`, which was `parsed` before. Returns what the owner should know.
pub fn settle(kind: TaskKind, vc: &Vc, spec: &mut TaskSpec, parsed: &Spec, has: &Supplies) -> Result<Option<String>> {
    if kind != TaskKind::Tensorboard && spec.working_dir.is_none() {
        let own_mounts = has.volumes.iter().skip(parsed.folders().data.iter().count());
        let mut writable = own_mounts.filter(|volume| !volume.read_only && !volume.location.is_bucket());
        let mounted = writable.next().filter(|_| kind == TaskKind::Notebook).map(|volume| volume.path.clone());
        spec.working_dir = has.home.as_ref().map(|_| WORK_DIR.to_owned()).or(mounted);
    }
    let most = vc.most.idle_timeout;
    let loses_files =
        kind == TaskKind::Notebook && !has.holding(spec.working_dir()).is_some_and(|(_, writable)| writable);
    if loses_files && most.is_none() {
        spec.idle_timeout = Some("0".into());
        return Ok(Some(format!("{FILES_DO_NOT_LAST} It is not stopped when idle; kill it when you are done.")));
    }
    if spec.idle_timeout.is_none() {
        let usual = (kind == TaskKind::Tensorboard).then_some(TENSORBOARD_IDLE);
        spec.idle_timeout = usual.into_iter().chain(most).min().map(format_duration);
    } else if let Some(most) = most {
        let problem = || format!("must be more than 0 and at most {} in {}", format_duration(most), vc.name());
        require(parsed.idle_timeout().is_some_and(|asked| asked <= most), problem).at("idle_timeout")?;
    }
    let idle_timeout = spec.idle_timeout();
    Ok(loses_files
        .then(|| format!("{FILES_DO_NOT_LAST} They are lost when it is paused after {idle_timeout} without use.")))
}
