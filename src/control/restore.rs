//! Finds the checkpoint that a job's later attempt goes on from, before anything of that attempt is launched.

use std::{collections::BTreeSet, time::Duration};

use futures::TryStreamExt;
use jiff::Timestamp;
use tokio::time::timeout;

use super::Control;
use crate::{
    domain::{
        Result,
        checkpoints::{Folder, Listing, Reconciled, STATE_FILE},
        id::AttemptId,
        lifecycle::Change,
    },
    launcher::{session::Outflow, visit},
    plan::{self, Plan},
    proto::{Checkpoint, Task, TaskKind},
};

const PATIENCE: Duration = Duration::from_secs(300);
const MAX_LISTING_BYTES: usize = 32 << 20;

/// Takes the top, the state file, and folders. Prints that file, then each name, with a NUL after each. It only reads.
const LIST: &str = r#"[ -e "$1" ] || exit 0
cd -- "$1" || exit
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

pub fn is_due(task: &Task) -> bool {
    task.kind() == TaskKind::Job
        && task.attempts.last().is_some_and(|attempt| attempt.number > 1 && attempt.latest_checkpoint.is_none())
}

pub async fn run(control: &Control, task: &Task, id: AttemptId) -> Result<()> {
    let known = control.store.checkpoints(id.task).await?;
    let newest = known.first().filter(|newest| newest.reported).map(|newest| newest.path.clone()).unwrap_or_default();
    let has_run = task.start_time.is_some() || !known.is_empty();
    let (checkpoint, warning) = match task.spec.as_ref().and_then(|spec| spec.checkpoint_folder()).filter(|_| has_run) {
        None => (newest, None),
        Some(folder) => {
            let plan = plan::visit(task, "", &control.store.directory().await?, uuid::Uuid::new_v4().as_fields().0);
            let reconciled =
                async { reconcile(control, task, &plan.map_err(|error| error.to_string())?, &folder, &known).await };
            match timeout(PATIENCE, reconciled).await.unwrap_or_else(|_| Err("listing it took too long".into())) {
                Ok(Reconciled { checkpoints, latest, warning }) => {
                    control.store.set_checkpoints(id.task, checkpoints).await?;
                    (latest, warning)
                }
                // Starting from nothing would be worse.
                Err(why) => {
                    (newest, Some(format!("Its checkpoint_dir could not be read, so the reports are trusted: {why}")))
                }
            }
        }
    };
    control.store.apply(id.task, Change::Restore { attempt: id.number, checkpoint, warning }).await.map(drop)
}

async fn reconcile(
    control: &Control,
    task: &Task,
    plan: &Plan,
    folder: &str,
    known: &[Checkpoint],
) -> Result<Reconciled, String> {
    let spec = &task.spec.clone().unwrap_or_default();
    let at = &control.launcher.locate(plan.attempt.task, spec, &plan.supplies, folder).ok_or("it is on no storage")?;
    let folder = Folder { spec, at };
    let listing = list(control, plan, &at.real, folder.folders_to_list(known)).await?;
    Ok(folder.reconcile(known, &listing, task.attempt_number() - 1, Timestamp::now()))
}

async fn list(control: &Control, plan: &Plan, top: &str, folders: BTreeSet<String>) -> Result<Listing, String> {
    let argv =
        ["sh", "-c", LIST, "sh", top, STATE_FILE].map(str::to_owned).into_iter().chain(folders.clone()).collect();
    let mut outflows = visit::run(&control.launcher, plan, argv).await.map_err(|error| error.to_string())?;
    let (mut output, mut complaint) = (Vec::new(), String::new());
    loop {
        match outflows.try_next().await.map_err(|error| error.to_string())? {
            Some(Outflow::Data(_)) if output.len() > MAX_LISTING_BYTES => return Err("it has too many files".into()),
            Some(Outflow::Data(data)) => output.extend(data),
            Some(Outflow::Stderr(text)) => complaint = String::from_utf8_lossy(&text).trim().to_owned(),
            Some(Outflow::Exit(0)) => break,
            _ => return Err(complaint),
        }
    }
    let output = String::from_utf8_lossy(&output);
    let mut parts = output.split_terminator('\0').map(str::to_owned);
    Ok(Listing { folders, state_file: parts.next().unwrap_or_default(), names: parts.collect() })
}
