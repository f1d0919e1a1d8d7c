//! This module makes sure that a database which was restored from a backup repeats no work.
//!
//! A backup may say that a job is queued although the job has long since finished. So the leader keeps a high-water
//! mark outside the database: the numbers of the newest event and the newest audit record. A database that is behind
//! that mark has been restored.
//!
//! After a restore, and before it decides anything, the leader adopts each unfinished task whose replicas all exist,
//! which lets the task run on. It pauses every other unfinished task with the reason `RESTORED`.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use super::{ControlLoopError, Controller, RetryBackoff, commands};
use crate::{
    domain::{Error, base::id::TaskId, lifecycle::TaskChange},
    launcher,
    launcher::ReplicaHandle,
    plan,
    proto::{Assignment, ReplicaState, Task, TaskState},
};

/// The least time between two writes of the high-water mark.
const HIGH_WATER_MARK_INTERVAL: Duration = Duration::from_millis(250);
/// How many restored tasks are handled at once. Changes that are in flight together share a commit.
const CONCURRENT_TASKS: usize = 64;

impl Controller {
    /// Saves the database's current high-water mark. Fails instead if the saved mark is ahead of the database, because
    /// that mark is the evidence of a restore.
    pub async fn raise_high_water_mark(&self) -> Result<(), Error> {
        self.store.check_high_water_mark(self.launcher.load_high_water_mark().await?).await?;
        self.save_high_water_mark().await
    }

    async fn save_high_water_mark(&self) -> Result<(), Error> {
        Ok(self.launcher.save_high_water_mark(self.store.restore_status().await?.mark).await?)
    }
}

/// Saves the high-water mark after each change. It never returns.
pub async fn maintain_high_water_mark(control: &Controller) {
    let mut task_changes = control.store.subscribe_to_task_changes(None);
    let mut directory_changes = control.store.watch_directory();
    let mut retry = RetryBackoff::default();
    loop {
        if let Err(error) = control.save_high_water_mark().await {
            sleep(retry.delay_after_failure("save the high-water mark", &error)).await;
            continue;
        }
        retry = RetryBackoff::default();
        sleep(HIGH_WATER_MARK_INTERVAL).await;
        tokio::select! {
            () = task_changes.notified() => {}
            Ok(()) = directory_changes.changed() => {}
        }
    }
}

/// Returns once the database is known not to be behind the high-water mark that the launcher has saved.
pub async fn wait_for_restore_check(control: &Controller) {
    let check = async || -> Result<(), ControlLoopError> {
        let mark = control.launcher.load_high_water_mark().await?;
        Ok(control.store.check_high_water_mark(mark).await?)
    };
    let mut retry = RetryBackoff::default();
    while let Err(error) = check().await {
        sleep(retry.delay_after_failure("tell whether the database was restored", &error)).await;
    }
}

/// Returns once every unfinished task from a backup has been adopted or paused.
pub async fn reconcile_restored_tasks(control: &Controller) {
    let mut retry = RetryBackoff::default();
    while let Err(error) = try_reconcile_restored_tasks(control).await {
        sleep(retry.delay_after_failure("compare the restored tasks with what runs", &error)).await;
    }
}

/// Makes one try of `reconcile_restored_tasks`. It does nothing unless a restore is still unfinished.
async fn try_reconcile_restored_tasks(control: &Controller) -> Result<(), ControlLoopError> {
    let Some(last_backup_event) = control.store.restore_status().await?.last_backup_event else { return Ok(()) };
    // The backup may have been made while a sweep was being created, and the rest of its jobs may have run since.
    control.store.create_all_staged_jobs().await?;
    let states = [[TaskState::Paused, TaskState::Unapproved, TaskState::Queued], TaskState::LIVE].concat();
    let mut restored = Vec::new();
    control
        .store
        .visit_tasks_in_states(&states, |task| {
            if task.rank.submission_order <= last_backup_event {
                restored.push(task.id);
            }
        })
        .await?;

    let mut namespaces =
        HashSet::<_>::from_iter(control.store.directory().await?.all_vcs().map(|vc| vc.message().namespace.clone()));
    for id in control.store.task_ids_in_states(&TaskState::LIVE).await? {
        namespaces.extend(control.store.get_task(id).await?.attempts.pop().map(|attempt| attempt.namespace));
    }
    let mut existing = HashMap::<TaskId, HashSet<ReplicaHandle>>::new();
    for replica in control.launcher.list_replicas(&Vec::from_iter(namespaces.iter().map(String::as_str))).await? {
        if plan::file_access_server(replica.attempt).is_none() {
            existing.entry(replica.attempt.task).or_default().insert(replica);
        }
    }

    let reconcile = |id| {
        let replicas = existing.remove(&id).unwrap_or_default();
        async move {
            match adopt_or_pause(control, id, replicas).await {
                Err(Error::NotFound(_)) => Ok(()),
                outcome => outcome,
            }
        }
    };
    stream::iter(restored).map(Ok).try_for_each_concurrent(CONCURRENT_TASKS, reconcile).await?;
    commands::mark_pending_commands_lost(control).await?;
    control.store.finish_restore().await?;
    tracing::warn!("the tasks of the restored database are adopted or paused; see `yard doctor`");
    Ok(())
}

/// Adopts the task's newest attempt if its replicas exist, and otherwise pauses the task. `existing` holds all of the
/// task's replicas that exist, whichever attempt they belong to.
async fn adopt_or_pause(control: &Controller, id: TaskId, existing: HashSet<ReplicaHandle>) -> Result<(), Error> {
    let task = control.store.get_task(id).await?;
    let newest_attempt = existing.iter().map(|replica| replica.attempt.number).max().unwrap_or(0);
    if newest_attempt == task.attempt_number() && is_stored_attempt_intact(id, &task, &existing) {
        return Ok(());
    }
    control.store.apply_change(id, TaskChange::PauseAfterRestore).await?;
    if newest_attempt <= task.attempt_number() {
        return Ok(());
    }

    // The newest attempt began after the backup. Its plan follows from the spec, except for the nodes, which are learnt
    // by observing the replicas.
    let directory = control.store.directory().await?;
    let Ok(mut plan) = plan::plan_next_attempt(&task, &directory, &Assignment::default()) else { return Ok(()) };
    plan.attempt.number = newest_attempt;
    let (attempt, _) = launcher::attempt_from_plan(&*control.launcher, &plan);
    if ReplicaHandle::all_in_attempt(id, &attempt).iter().all(|replica| existing.contains(replica)) {
        control
            .store
            .apply_change(id, TaskChange::ReleaseAttempt { attempt: task.attempt_number(), checkpoint_time: None })
            .await?;
        control.store.apply_change(id, TaskChange::AdoptAttempt(attempt.into())).await?;
    }
    Ok(())
}

/// Whether the stored attempt is starting or running, and each of its replicas exists or is stored as exited.
fn is_stored_attempt_intact(id: TaskId, task: &Task, existing: &HashSet<ReplicaHandle>) -> bool {
    let Some(attempt) = task.attempts.last() else { return false };
    let mut replicas = attempt.replicas.iter().zip(ReplicaHandle::all_in_attempt(id, attempt));
    matches!(task.state(), TaskState::Starting | TaskState::Running)
        && replicas.all(|(replica, handle)| replica.state() == ReplicaState::Exited || existing.contains(&handle))
}
