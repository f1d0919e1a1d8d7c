//! This module finds the checkpoint from which a job resumes in its second or a later attempt, or in the first
//! attempt of a job that continues another job. The lookup comes before the attempt's replicas are launched.
//!
//! If the job has a checkpoint folder and has run before, that folder is listed, and the listing is compared with the
//! stored checkpoints. The listing comes from a file-access replica, which mounts the job's folders but does not run
//! its program. Without a checkpoint folder, the newest stored checkpoint is used if the job itself reported that
//! checkpoint.

use std::{collections::BTreeSet, time::Duration};

use futures::TryStreamExt;
use tokio::time::{sleep, timeout};

use crate::{
    clock,
    control::Controller,
    domain::{
        Error, Result,
        artifacts::checkpoints::{CheckpointFolder, CheckpointListing, ReconciledCheckpoints, TENSORFLOW_STATE_FILE},
        base::{id::AttemptId, quantity::format_bytes},
        excerpt,
        lifecycle::{Cause, TaskChange},
    },
    launcher::{file_access, session::SessionOutput},
    plan,
    plan::AttemptPlan,
    proto::{Checkpoint, Reason, Task, TaskKind},
};

const LISTING_TIMEOUT: Duration = Duration::from_secs(240);
const MAX_LISTING_TRIES: u32 = 3;
const MAX_LISTING_BYTES: usize = 32 << 20;

/// The shell script that lists a checkpoint folder. Its header describes its arguments and its output.
const LIST_CHECKPOINTS_SCRIPT: &str = include_str!("list_checkpoints.sh");

/// Whether the task is a job whose attempt may resume from a checkpoint, which has not been determined yet.
pub fn needs_checkpoint_lookup(task: &Task) -> bool {
    task.kind() == TaskKind::Job
        && (task.attempt_number() > 1 || task.continues)
        && task.attempts.last().is_some_and(|attempt| attempt.latest_checkpoint.is_none())
}

/// Stores the checkpoint from which the attempt resumes, or interrupts the attempt if the job's checkpoint folder
/// cannot be read.
pub async fn resolve_resume_checkpoint(control: &Controller, task: &Task, id: AttemptId) -> Result<()> {
    let stored = control.store.list_checkpoints(id.task).await?;
    let has_run = task.start_time.is_some() || task.continues || !stored.is_empty();
    let folder = task.spec.as_ref().and_then(|spec| spec.checkpoint_folder()).filter(|_| has_run);
    let ReconciledCheckpoints { checkpoints, latest_path, warning } = match folder {
        None => {
            let latest_path = stored.first().filter(|newest| newest.reported).map(|newest| newest.path.clone());
            ReconciledCheckpoints { latest_path: latest_path.unwrap_or_default(), checkpoints: stored, warning: None }
        }
        Some(folder) => match reconcile_with_retries(control, task, &folder, &stored).await {
            Ok(reconciled) => {
                control.store.set_checkpoints(id.task, reconciled.checkpoints.clone()).await?;
                reconciled
            }
            // The job must not start from nothing, because it could overwrite the checkpoints that it has saved.
            Err(cause) => return control.interrupt_attempt(id, cause).await,
        },
    };

    // A checkpoint from TensorFlow's state file gives no resume step, because the number in its name may count saves
    // and not steps.
    let latest = checkpoints.iter().find(|checkpoint| checkpoint.path == latest_path && !checkpoint.from_state_file);
    control.store.record_resume_step(id, latest.and_then(|checkpoint| checkpoint.step)).await?;
    let change = TaskChange::SetStartCheckpoint { attempt: id.number, checkpoint: latest_path, warning };
    control.store.apply_change(id.task, change).await.map(drop)
}

/// Tries `reconcile_checkpoints` a few times. The error is the cause with which the attempt ends.
async fn reconcile_with_retries(
    control: &Controller,
    task: &Task,
    folder: &str,
    stored: &[Checkpoint],
) -> Result<ReconciledCheckpoints, Cause> {
    let mut tries = 0;
    loop {
        tries += 1;
        let error = match timeout(LISTING_TIMEOUT, reconcile_checkpoints(control, task, folder, stored)).await {
            Ok(Ok(reconciled)) => return Ok(reconciled),
            Ok(Err(error)) => error,
            Err(_) => Error::refused("listing the folder took too long"),
        };
        let is_over_namespace_quota = matches!(error, Error::Refused { reason: Reason::NamespaceQuota, .. });
        if is_over_namespace_quota || tries == MAX_LISTING_TRIES {
            let reason = if is_over_namespace_quota { Reason::NamespaceQuota } else { Reason::CheckpointsUnreadable };
            return Err(Cause::new(
                reason,
                format!("Its checkpoint_dir could not be read: {}", error.client_message()),
            ));
        }
        tracing::warn!(%error, "cannot list a job's checkpoints; trying again");
        sleep(Duration::from_secs(1)).await;
    }
}

/// Lists the checkpoint folder, and brings the `stored` checkpoints into line with what is there.
async fn reconcile_checkpoints(
    control: &Controller,
    task: &Task,
    folder: &str,
    stored: &[Checkpoint],
) -> Result<ReconciledCheckpoints> {
    let directory = control.store.directory().await?;
    let random_id = uuid::Uuid::new_v4().as_fields().1;
    let plan = &plan::plan_file_access(task, "", &task.owner, &directory, control.store.server_id(), random_id)?;
    let spec = &task.spec.clone().unwrap_or_default();
    let location = &control
        .launcher
        .locate_path(plan.attempt.task, spec, &plan.inputs, folder)
        .ok_or_else(|| Error::refused("the folder is on no storage"))?;
    let folder = CheckpointFolder { spec, location };

    let listing = list_checkpoint_folders(control, plan, &location.real_path, folder.folders_to_list(stored)).await?;
    let current_attempt = AttemptId { number: task.attempt_number(), ..plan.attempt };
    let last_resumed = control.store.last_resumed_attempt(current_attempt).await?;
    Ok(folder.reconcile(stored, &listing, last_resumed, clock::now()))
}

/// Runs `LIST_CHECKPOINTS_SCRIPT` in a file-access replica, for `folders` under `root`.
async fn list_checkpoint_folders(
    control: &Controller,
    plan: &AttemptPlan,
    root: &str,
    folders: BTreeSet<String>,
) -> Result<CheckpointListing> {
    let argv = ["sh", "-c", LIST_CHECKPOINTS_SCRIPT, "sh", root, TENSORFLOW_STATE_FILE]
        .map(str::to_owned)
        .into_iter()
        .chain(folders.clone())
        .collect();
    let mut outputs = file_access::run_command(&control.launcher, plan, argv).await?;
    let mut stdout = Vec::new();
    let mut stderr = String::new();
    loop {
        match outputs.try_next().await? {
            Some(SessionOutput::Data(_)) if stdout.len() > MAX_LISTING_BYTES => {
                let limit = format_bytes(MAX_LISTING_BYTES as u64);
                return Err(Error::refused(format!("its files' names are longer than the limit of {limit} together")));
            }
            Some(SessionOutput::Data(data)) => stdout.extend(data),
            Some(SessionOutput::Stderr(text)) => stderr = excerpt(&(stderr + &String::from_utf8_lossy(&text)), 300),
            Some(SessionOutput::Exit(0)) => break,
            _ if !stderr.trim().is_empty() => return Err(Error::refused(stderr.trim())),
            Some(SessionOutput::Exit(code)) => {
                return Err(Error::refused(format!("listing the folder ended with exit code {code}")));
            }
            _ => return Err(Error::refused("listing the folder was cut short")),
        }
    }

    let stdout = String::from_utf8_lossy(&stdout);
    let mut parts = stdout.split_terminator('\0').map(str::to_owned);
    Ok(CheckpointListing {
        listed_folders: folders,
        state_file_text: parts.next().unwrap_or_default(),
        entries: parts.collect(),
    })
}
