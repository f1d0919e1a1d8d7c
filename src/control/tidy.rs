//! Removes what is left over: replicas of attempts that are not live, the logs and folders of deleted tasks, and
//! code that no task uses.

use std::{collections::HashSet, time::Duration};

use tokio::time::sleep;

use super::{Control, Retry, Setback};
use crate::{
    domain::{Error, spec::replicas::MAIN},
    launcher::{Handle, Look},
    plan,
    proto::{ReplicaState, Task},
};

/// How often the sweep asks whether the tasks of a restored database have been adopted.
const ADOPTION_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long another server's visit is left alone.
const VISIT: Duration = Duration::from_secs(10);

/// Every server does this, since each knows what it may have left.
pub async fn sweep(control: &Control) {
    let (strays, mut retry) = (&control.launcher.news().strays, Retry::default());
    let (mut visits, mut again) = (HashSet::new(), tokio::time::interval(VISIT));
    loop {
        let replicas = tokio::select! {
        strays = strays.take() => strays,
        _ = again.tick(), if !visits.is_empty() => {
        again.reset();
        std::mem::take(&mut visits)
        }
        };
        for replica in replicas {
            let swept = match is_anothers_visit(control, &replica).await {
                Ok(true) => {
                    visits.insert(replica);
                    continue;
                }
                Ok(false) => sweep_one(control, &replica).await,
                Err(setback) => Err(setback),
            };
            match swept {
                Ok(()) => retry = Retry::default(),
                Err(setback) => {
                    strays.add(replica);
                    sleep(retry.after("remove a left-over replica", &setback)).await;
                }
            }
        }
    }
}

/// Whether it is there, for another server that is there too.
async fn is_anothers_visit(control: &Control, replica: &Handle) -> Result<bool, Setback> {
    let Some(server) = plan::visitor(replica.attempt).filter(|server| *server != control.store.server()) else {
        return Ok(false);
    };
    Ok(control.store.servers().await?.contains(&server)
        && control.launcher.observe(replica, Look::default()).await?.is_some())
}

/// Intent is stored before anything is launched, so an attempt that is not live now never will be.
async fn sweep_one(control: &Control, replica: &Handle) -> Result<(), Setback> {
    let mut restore = control.store.restore_status().await?;
    while restore.last_backup_event.is_some() {
        // The leader may yet adopt this replica.
        sleep(ADOPTION_POLL_INTERVAL).await;
        restore = control.store.restore_status().await?;
    }
    let task = control.store.task(replica.attempt.task).await;
    let is_live = task.as_ref().is_ok_and(|task| task.runs(replica.attempt.number));
    if is_live || (restore.was_restored && is_running_but_not_stored(control, replica, &task).await?) {
        return Ok(());
    }
    match task {
        Ok(_) | Err(Error::NotFound(_)) => {
            if replica.replica.strip_suffix("-0").is_some_and(|role| role != MAIN) {
                control.launcher.disperse(replica).await?;
            }
            Ok(control.launcher.remove(replica, false).await.map(drop)?)
        }
        Err(error) => Err(error.into()),
    }
}

/// Whether the replica still runs although the store has no record of its attempt. After a restore, that is someone's
/// work from after the backup.
async fn is_running_but_not_stored(
    control: &Control,
    replica: &Handle,
    task: &Result<Task, Error>,
) -> Result<bool, Setback> {
    let is_unknown = match task {
        Ok(task) => replica.attempt.number > task.attempt_number(),
        Err(error) => matches!(error, Error::NotFound(_)),
    };
    if !is_unknown || plan::visitor(replica.attempt).is_some() {
        return Ok(false);
    }
    let seen = control.launcher.observe(replica, Look::default()).await?;
    Ok(seen.is_some_and(|seen| seen.state != ReplicaState::Exited))
}

pub async fn expire(control: &Control) {
    let expiry = control.retention.code;
    loop {
        if let Err(error) = control.store.expire_code(expiry).await {
            tracing::warn!(%error, "cannot remove expired code");
        }
        sleep((expiry / 4).min(Duration::from_secs(600))).await;
    }
}

pub async fn purge(control: &Control) {
    let (mut deletions, mut retry) = (control.store.listen_for_deletions(), Retry::default());
    loop {
        match purge_some(control).await {
            Ok(0) => deletions.rung().await,
            Ok(_) => retry = Retry::default(),
            Err(error) => sleep(retry.after("purge deleted tasks", &error)).await,
        }
    }
}

async fn purge_some(control: &Control) -> Result<usize, Error> {
    let deleted = control.store.deleted().await?;
    for &task in &deleted {
        // A folder that cannot be removed now would block the others for ever.
        if let Err(error) = control.launcher.forget(task).await {
            tracing::warn!(%task, %error, "cannot remove a deleted task's folder; remove it by hand");
        }
        control.store.purge(task).await?;
    }
    Ok(deleted.len())
}
