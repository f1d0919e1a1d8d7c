//! Finds the checkpoint that a job's later attempt goes on from, before anything of that attempt is launched.

use std::{collections::BTreeSet, time::Duration};

use futures::TryStreamExt;
use jiff::Timestamp;
use tokio::time::{sleep, timeout};

use crate::{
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

/// Takes the absolute top, the state file, and folders. Prints that file, then each name, with a NUL after each.
/// It only reads. The top is missing only if a folder above it can be searched.
const LIST_CHECKPOINTS_SCRIPT: &str = r#"top=$1
until [ -e "${top:-/}" ]; do top=${top%/*}; done
cd -- "${top:-/}" || exit
[ "$top" = "$1" ] || exit 0
[ ! -f "$2" ] || head -c 1048576 -- "$2" | tr -d '\000'
printf '\0'
shift 2
is_filled() {
  for inner in "$1"/* "$1"/.[!.]*; do [ ! -e "$inner" ] || return 0; done
  [ ! -r "$1" ]
}
for folder; do
  [ ! -d "./$folder" ] || [ -r "./$folder" ] || { echo "cannot read $PWD/$folder" >&2; exit 1; }
  for name in "${folder:+$folder/}"* "${folder:+$folder/}".[!.]*; do
    if [ -f "$name" ] || { [ -d "$name" ] && is_filled "$name"; }; then printf '%s\0' "$name"; fi
  done
done"#;

pub fn needs_checkpoint_lookup(task: &Task) -> bool {
    task.kind() == TaskKind::Job
        && task.attempts.last().is_some_and(|attempt| attempt.number > 1 && attempt.latest_checkpoint.is_none())
}

pub async fn resolve_resume_checkpoint(control: &Controller, task: &Task, id: AttemptId) -> Result<()> {
    let known = control.store.list_checkpoints(id.task).await?;
    let has_run = task.start_time.is_some() || !known.is_empty();
    let ReconciledCheckpoints { checkpoints, latest_path: latest, warning } =
        match task.spec.as_ref().and_then(|spec| spec.checkpoint_folder()).filter(|_| has_run) {
            None => {
                let latest = known.first().filter(|newest| newest.reported).map(|newest| newest.path.clone());
                ReconciledCheckpoints { latest_path: latest.unwrap_or_default(), checkpoints: known, warning: None }
            }
            Some(folder) => match reconcile_with_retries(control, task, &folder, &known).await {
                Ok(reconciled) => {
                    control.store.set_checkpoints(id.task, reconciled.checkpoints.clone()).await.map(|()| reconciled)?
                }
                // A job that started from nothing could write over all that it has saved.
                Err(cause) => return control.interrupt_attempt(id, cause).await,
            },
        };
    // The number in a name may only count saves.
    let step = checkpoints.iter().find(|it| it.path == latest && !it.from_state_file).and_then(|it| it.step);
    control.store.record_resume_step(id, step).await?;
    control
        .store
        .apply_change(id.task, TaskChange::SetStartCheckpoint { attempt: id.number, checkpoint: latest, warning })
        .await
        .map(drop)
}

async fn reconcile_with_retries(
    control: &Controller,
    task: &Task,
    folder: &str,
    known: &[Checkpoint],
) -> Result<ReconciledCheckpoints, Cause> {
    let mut tries = 0;
    loop {
        tries += 1;
        let late = |_| Err(Error::refused("listing it took too long"));
        let error = match timeout(LISTING_TIMEOUT, reconcile_checkpoints(control, task, folder, known))
            .await
            .unwrap_or_else(late)
        {
            Ok(reconciled) => return Ok(reconciled),
            Err(error) => error,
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

async fn reconcile_checkpoints(
    control: &Controller,
    task: &Task,
    folder: &str,
    known: &[Checkpoint],
) -> Result<ReconciledCheckpoints> {
    let plan = &plan::plan_file_access(
        task,
        "",
        &control.store.directory().await?,
        control.store.server_id(),
        uuid::Uuid::new_v4().as_fields().1,
    )?;
    let spec = &task.spec.clone().unwrap_or_default();
    let at = &control
        .launcher
        .locate_path(plan.attempt.task, spec, &plan.inputs, folder)
        .ok_or_else(|| Error::refused("it is on no storage"))?;
    let folder = CheckpointFolder { spec, location: at };
    let listing = list_checkpoint_folders(control, plan, &at.real_path, folder.folders_to_list(known)).await?;
    let last = control.store.last_resumed_attempt(AttemptId { number: task.attempt_number(), ..plan.attempt }).await?;
    Ok(folder.reconcile(known, &listing, last, Timestamp::now()))
}

async fn list_checkpoint_folders(
    control: &Controller,
    plan: &AttemptPlan,
    top: &str,
    folders: BTreeSet<String>,
) -> Result<CheckpointListing> {
    let argv = ["sh", "-c", LIST_CHECKPOINTS_SCRIPT, "sh", top, TENSORFLOW_STATE_FILE]
        .map(str::to_owned)
        .into_iter()
        .chain(folders.clone())
        .collect();
    let mut outflows = file_access::run_command(&control.launcher, plan, argv).await?;
    let (mut output, mut complaint) = (Vec::new(), String::new());
    loop {
        match outflows.try_next().await? {
            Some(SessionOutput::Data(_)) if output.len() > MAX_LISTING_BYTES => {
                let limit = format_bytes(MAX_LISTING_BYTES as u64);
                return Err(Error::refused(format!("its files' names are longer than the limit of {limit} together")));
            }
            Some(SessionOutput::Data(data)) => output.extend(data),
            Some(SessionOutput::Stderr(text)) => {
                complaint = excerpt(&(complaint + &String::from_utf8_lossy(&text)), 300)
            }
            Some(SessionOutput::Exit(0)) => break,
            _ if !complaint.trim().is_empty() => return Err(Error::refused(complaint.trim())),
            Some(SessionOutput::Exit(code)) => {
                return Err(Error::refused(format!("listing it ended with exit code {code}")));
            }
            _ => return Err(Error::refused("listing it was cut short")),
        }
    }
    let output = String::from_utf8_lossy(&output);
    let mut parts = output.split_terminator('\0').map(str::to_owned);
    Ok(CheckpointListing {
        listed_folders: folders,
        state_file_text: parts.next().unwrap_or_default(),
        entries: parts.collect(),
    })
}
