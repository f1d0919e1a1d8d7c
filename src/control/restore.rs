//! Makes sure that a restored database repeats no work.
//!
//! A backup may say that a job is queued although it has long since finished. So the leader keeps a high-water mark
//! outside the database, by which `store::restore` notices a restore. Before the leader then decides anything, it
//! adopts each unfinished task whose replicas all exist, and pauses every other one with the reason `RESTORED`.

use std::{
    collections::{HashMap, HashSet},
    time::Duration,
};

use futures::{StreamExt, TryStreamExt, stream};
use tokio::time::sleep;

use super::{Control, Retry, Setback, errands};
use crate::{
    domain::{Error, id::TaskId, lifecycle::Change},
    launcher::{self, Handle},
    plan,
    proto::{Assignment, ReplicaState, Task, TaskState},
};

/// The least time between two writes of the mark.
const MARK_INTERVAL: Duration = Duration::from_millis(250);
/// Changes in flight together share a commit.
const TASKS_AT_ONCE: usize = 64;

impl Control {
    /// Saves the high-water mark. Fails if the saved mark is ahead of the database, because that mark is the evidence
    /// of a restore.
    pub async fn raise_high_water_mark(&self) -> Result<(), Error> {
        self.store.check_against(self.launcher.load_high_water_mark().await?).await?;
        self.save_high_water_mark().await
    }

    async fn save_high_water_mark(&self) -> Result<(), Error> {
        Ok(self.launcher.save_high_water_mark(self.store.restore_status().await?.mark).await?)
    }
}

/// Saves the high-water mark after each change. It never returns.
pub async fn keep_mark_current(control: &Control) {
    let mut tasks_changed = control.store.listen(None);
    let mut directories = control.store.watch_directory();
    let mut retry = Retry::default();
    loop {
        if let Err(error) = control.save_high_water_mark().await {
            sleep(retry.after("save the high-water mark", &error)).await;
            continue;
        }
        retry = Retry::default();
        sleep(MARK_INTERVAL).await;
        tokio::select! {
            () = tasks_changed.rung() => {}
            Ok(()) = directories.changed() => {}
        }
    }
}

/// Returns once the database is known not to be behind the launcher's mark.
pub async fn wait_until_checked(control: &Control) {
    let check = async || -> Result<(), Setback> {
        let mark = control.launcher.load_high_water_mark().await?;
        Ok(control.store.check_against(mark).await?)
    };
    let mut retry = Retry::default();
    while let Err(setback) = check().await {
        sleep(retry.after("tell whether the database was restored", &setback)).await;
    }
}

/// Returns once no task from a backup is left that has been neither adopted nor paused.
pub async fn reconcile_tasks(control: &Control) {
    let mut retry = Retry::default();
    while let Err(setback) = try_reconcile_tasks(control).await {
        sleep(retry.after("compare the restored tasks with what runs", &setback)).await;
    }
}

async fn try_reconcile_tasks(control: &Control) -> Result<(), Setback> {
    let Some(last_backup_event) = control.store.restore_status().await?.last_backup_event else { return Ok(()) };
    let states = [[TaskState::Paused, TaskState::Unapproved, TaskState::Queued], TaskState::LIVE].concat();
    let mut restored = Vec::new();
    control
        .store
        .visit(&states, |task| restored.extend((task.rank.place <= last_backup_event).then_some(task.id)))
        .await?;

    let mut namespaces =
        HashSet::<_>::from_iter(control.store.directory().await?.all_vcs().map(|vc| vc.message().namespace.clone()));
    for id in control.store.in_states(&TaskState::LIVE).await? {
        namespaces.extend(control.store.task(id).await?.attempts.pop().map(|attempt| attempt.namespace));
    }
    let mut existing = HashMap::<TaskId, HashSet<Handle>>::new();
    for replica in control.launcher.inventory(&Vec::from_iter(namespaces.iter().map(String::as_str))).await? {
        if plan::visitor(replica.attempt).is_none() {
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
    stream::iter(restored).map(Ok).try_for_each_concurrent(TASKS_AT_ONCE, reconcile).await?;
    errands::give_up_pending(control).await?;
    control.store.finish_restore().await?;
    tracing::warn!("the tasks of the restored database are adopted or paused; see `yard doctor`");
    Ok(())
}

/// `existing` are the task's replicas that exist, of any attempt.
async fn adopt_or_pause(control: &Control, id: TaskId, existing: HashSet<Handle>) -> Result<(), Error> {
    let task = control.store.task(id).await?;
    let newest_attempt = existing.iter().map(|replica| replica.attempt.number).max().unwrap_or(0);
    if newest_attempt == task.attempt_number() && stored_attempt_goes_on(id, &task, &existing) {
        return Ok(());
    }
    control.store.apply(id, Change::PauseAfterRestore).await?;
    if newest_attempt <= task.attempt_number() {
        return Ok(());
    }

    // The attempt began after the backup. Its plan follows from the spec, apart from the nodes, which the replicas tell.
    let directory = control.store.directory().await?;
    let Ok(mut plan) = plan::next_attempt(&task, &directory, &Assignment::default()) else { return Ok(()) };
    plan.attempt.number = newest_attempt;
    let (attempt, _) = launcher::attempt_of(&*control.launcher, &plan);
    if Handle::all(id, &attempt).iter().all(|replica| existing.contains(replica)) {
        control.store.apply(id, Change::Release { attempt: task.attempt_number() }).await?;
        control.store.apply(id, Change::Adopt(attempt.into())).await?;
    }
    Ok(())
}

/// Whether the stored attempt is starting or running, and every replica of it that has not exited exists.
fn stored_attempt_goes_on(id: TaskId, task: &Task, existing: &HashSet<Handle>) -> bool {
    let Some(attempt) = task.attempts.last() else { return false };
    let mut replicas = attempt.replicas.iter().zip(Handle::all(id, attempt));
    matches!(task.state(), TaskState::Starting | TaskState::Running)
        && replicas.all(|(replica, handle)| replica.state() == ReplicaState::Exited || existing.contains(&handle))
}
