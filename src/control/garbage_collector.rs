//! The garbage collector removes three kinds of leftovers: orphaned replicas, the logs and folders of deleted tasks,
//! and uploaded code that no task uses.
//!
//! A replica is orphaned if its attempt is not live, that is, not starting, running or stopping. A file-access replica,
//! which a server starts briefly to read a task's folders, is removed in the same way once it is no longer in use.

use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    time::Duration,
};

use tokio::time::sleep;

use super::{ControlLoopError, Controller, RetryBackoff};
use crate::{
    domain::{Error, base::id::AttemptId, spec::replicas::MAIN_ROLE},
    launcher::{ObserveOptions, ReplicaHandle},
    plan,
    proto::ReplicaState,
};

/// After a restore from a backup, how often the garbage collector asks whether the leader has finished matching the
/// stored tasks with the replicas that exist.
const ADOPTION_POLL_INTERVAL: Duration = Duration::from_millis(500);
/// How long another server's file-access replica is left alone before it is checked again.
const FILE_ACCESS_RECHECK_INTERVAL: Duration = Duration::from_secs(10);

/// Checks each replica that is reported as a possible orphan, and removes the replicas that really are orphaned. Runs
/// until it is dropped.
///
/// Every server runs this, not only the leader, because each server knows which replicas it may have left behind.
pub async fn remove_orphaned_replicas(control: &Controller) {
    let possible_orphans = &control.launcher.notifications().possible_orphans;
    let mut retry = RetryBackoff::default();
    let mut other_servers_replicas = HashSet::new();
    let mut recheck = tokio::time::interval(FILE_ACCESS_RECHECK_INTERVAL);
    loop {
        let replicas = tokio::select! {
            replicas = possible_orphans.wait_and_take() => replicas,
            _ = recheck.tick(), if !other_servers_replicas.is_empty() => {
                recheck.reset();
                std::mem::take(&mut other_servers_replicas)
            }
        };
        // Reading a task takes time in proportion to its replicas, so an attempt's replicas share one read.
        let mut attempt_statuses = HashMap::new();
        for replica in replicas {
            let outcome = match is_other_servers_file_access(control, &replica).await {
                Ok(true) => {
                    other_servers_replicas.insert(replica);
                    continue;
                }
                Ok(false) => remove_if_orphaned(control, &replica, &mut attempt_statuses).await,
                Err(error) => Err(error),
            };
            match outcome {
                Ok(()) => retry = RetryBackoff::default(),
                Err(error) => {
                    possible_orphans.add(replica);
                    sleep(retry.delay_after_failure("remove an orphaned replica", &error)).await;
                }
            }
        }
    }
}

/// Whether the replica exists, and is a file-access replica of another server that is still connected to the database.
async fn is_other_servers_file_access(control: &Controller, replica: &ReplicaHandle) -> Result<bool, ControlLoopError> {
    let Some(server) = plan::file_access_server(replica.attempt).filter(|server| *server != control.store.server_id())
    else {
        return Ok(false);
    };
    Ok(control.store.connected_servers().await?.contains(&server)
        && control.launcher.observe_replica(replica, ObserveOptions::default()).await?.is_some())
}

/// What the store says about the attempt of a replica that may be orphaned.
#[derive(Clone, Copy, PartialEq)]
enum AttemptStatus {
    Live,
    /// The attempt has ended or was never stored. It cannot become live, because an attempt is stored before anything
    /// is launched for it.
    NotLive,
    /// The database was restored, and has no record of the attempt. A replica of such an attempt is someone's work that
    /// began after the backup, and must be left running.
    MissingAfterRestore,
}

/// Waits until any restore of the database has been handled, and then reads the attempt's status.
async fn read_attempt_status(control: &Controller, attempt: AttemptId) -> Result<AttemptStatus, Error> {
    let mut restore = control.store.restore_status().await?;
    while restore.last_backup_event.is_some() {
        // The database was restored, and the leader may yet adopt this attempt into one of the restored tasks.
        sleep(ADOPTION_POLL_INTERVAL).await;
        restore = control.store.restore_status().await?;
    }

    let is_missing = match control.store.get_task(attempt.task).await {
        Ok(task) if task.is_live_attempt(attempt.number) => return Ok(AttemptStatus::Live),
        Ok(task) => attempt.number > task.attempt_number(),
        Err(Error::NotFound(_)) => true,
        Err(error) => return Err(error),
    };
    let is_users_work = plan::file_access_server(attempt).is_none();
    Ok(if restore.was_restored && is_missing && is_users_work {
        AttemptStatus::MissingAfterRestore
    } else {
        AttemptStatus::NotLive
    })
}

/// Removes a replica if it is orphaned. `attempt_statuses` caches each attempt's status. Every entry must have been
/// read after this replica was reported, or a stale `Live` would hide an orphan.
async fn remove_if_orphaned(
    control: &Controller,
    replica: &ReplicaHandle,
    attempt_statuses: &mut HashMap<AttemptId, AttemptStatus>,
) -> Result<(), ControlLoopError> {
    let status = match attempt_statuses.entry(replica.attempt) {
        Entry::Occupied(known) => *known.get(),
        Entry::Vacant(unknown) => *unknown.insert(read_attempt_status(control, replica.attempt).await?),
    };
    let is_orphaned = match status {
        AttemptStatus::Live => false,
        AttemptStatus::NotLive => true,
        AttemptStatus::MissingAfterRestore => {
            let observation = control.launcher.observe_replica(replica, ObserveOptions::default()).await?;
            observation.is_none_or(|observation| observation.state == ReplicaState::Exited)
        }
    };
    if !is_orphaned {
        return Ok(());
    }

    // A distributed job has a peer service, which is deleted along with the first replica of any role.
    if replica.replica.strip_suffix("-0").is_some_and(|role| role != MAIN_ROLE) {
        control.launcher.delete_peer_service(replica).await?;
    }
    Ok(control.launcher.remove_replica(replica, false).await.map(drop)?)
}

/// Removes uploaded code that no task has used for `retention.code`. Runs until it is dropped.
pub async fn remove_expired_code(control: &Controller) {
    let expiry = control.retention.code;
    loop {
        if let Err(error) = control.store.expire_code_uploads(expiry).await {
            tracing::warn!(%error, "cannot remove expired code");
        }
        sleep((expiry / 4).min(Duration::from_secs(600))).await;
    }
}

/// Removes the data of tasks that users have deleted. Runs until it is dropped.
pub async fn purge_deleted_tasks(control: &Controller) {
    let mut deletions = control.store.subscribe_to_deletions();
    let mut retry = RetryBackoff::default();
    loop {
        match purge_deleted_batch(control).await {
            Ok(0) => deletions.notified().await,
            Ok(_) => retry = RetryBackoff::default(),
            Err(error) => sleep(retry.delay_after_failure("purge deleted tasks", &error)).await,
        }
    }
}

/// Purges one batch of deleted tasks, and returns how many the batch had.
async fn purge_deleted_batch(control: &Controller) -> Result<usize, Error> {
    let deleted = control.store.unpurged_deleted_tasks().await?;
    for &task in &deleted {
        // The task is purged even if its folder cannot be removed, because the task would otherwise hold up the other
        // deleted tasks for ever.
        if let Err(error) = control.launcher.remove_task_data(task).await {
            tracing::warn!(%task, %error, "cannot remove a deleted task's folder; remove it by hand");
        }
    }
    control.store.purge_deleted_tasks(&deleted).await?;
    Ok(deleted.len())
}
