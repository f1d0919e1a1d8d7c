//! This module quarantines the nodes that `domain::health::sick_nodes` finds sick, and ends each quarantine on time.

use std::time::Duration;

use tokio::time::{Instant, sleep, timeout};

use super::{Controller, RetryBackoff};
use crate::{
    clock,
    domain::{
        Error, Result,
        base::time,
        health::sick_nodes::{JobRun, RunOutcome, SickNode},
        tenancy::{audit::AuditEntry, edit::DirectoryEdit},
    },
    proto::{Reason, Task, TaskState},
};

/// How often running jobs are taken as evidence.
const RUNNING_JOBS_INTERVAL: Duration = Duration::from_secs(5 * 60);

/// Takes a task's latest attempt as evidence about its nodes, and quarantines the nodes that it shows to be sick.
pub async fn record_attempt(control: &Controller, task: &Task) {
    // Most attempts succeed while no failure is on record, and are then not worth describing.
    let is_relevant = task.reason() != Reason::Completed || control.sick_nodes.lock().has_failures();
    if is_relevant && let Some(run) = JobRun::from_task(task) {
        record_run(control, &run).await;
    }
}

async fn record_run(control: &Controller, run: &JobRun) {
    let sick_nodes = control.sick_nodes.lock().record(run, &control.scheduler_settings.quarantine, clock::now());
    for node in sick_nodes {
        let name = node.name.clone();
        let reason = node.reason.clone();
        match quarantine(control, node).await {
            Ok(()) => tracing::warn!(node = name, reason, "a node is quarantined"),
            Err(error) => tracing::warn!(node = name, reason, %error, "a node seems sick, and was not quarantined"),
        }
    }
}

async fn quarantine(control: &Controller, node: SickNode) -> Result<()> {
    let name = node.name.clone();
    let nodes = control.launcher.capacity().borrow().clone().unwrap_or_default().node_names();
    let settings = control.scheduler_settings.quarantine;
    let audit_entry = AuditEntry::for_operator("QuarantineNode", format!("node {name}: {}", node.reason));
    control.store.edit_directory(Some(audit_entry), move |edit| edit.quarantine_node(&nodes, node, &settings)).await?;
    control.sick_nodes.lock().forget_node(&name);
    Ok(())
}

/// Runs until it is dropped.
pub async fn run(control: &Controller) {
    let mut directory_changes = control.store.watch_directory();
    let mut retry = RetryBackoff::default();
    let mut running_jobs_recorded_at = Instant::now();
    let mut closed_nodes = Vec::new();
    loop {
        // Jobs that were running when a node was closed may still fail on it, which says nothing about the node after
        // its repair.
        let directory = directory_changes.borrow_and_update().clone();
        let was_closed = std::mem::take(&mut closed_nodes);
        closed_nodes.extend(directory.node_restrictions().map(|restriction| restriction.node.clone()));
        for node in was_closed.iter().filter(|node| !closed_nodes.contains(node)) {
            control.sick_nodes.lock().forget_node(node);
        }

        let pass = async {
            if running_jobs_recorded_at.elapsed() >= RUNNING_JOBS_INTERVAL {
                record_running_jobs(control).await?;
                running_jobs_recorded_at = Instant::now();
            }
            release_expired_nodes(control).await
        };
        match pass.await {
            Ok(until_next_expiry) => {
                retry = RetryBackoff::default();
                let _ = timeout(until_next_expiry.min(RUNNING_JOBS_INTERVAL), directory_changes.changed()).await;
            }
            Err(error) => sleep(retry.delay_after_failure("check the quarantined nodes", &error)).await,
        }
    }
}

/// Records the running attempts of the jobs that have failed before or that run on a suspected node, since a long job
/// may not end for weeks.
async fn record_running_jobs(control: &Controller) -> Result<()> {
    let mut jobs = control.sick_nodes.lock().jobs_awaiting_good_run();
    let suspected_nodes = control.sick_nodes.lock().suspected_nodes();
    if !suspected_nodes.is_empty() {
        for (id, _, task) in control.store.task_statuses_in(TaskState::Running).await? {
            let mut replicas = task.attempts.last().into_iter().flat_map(|attempt| &attempt.replicas);
            jobs.extend(replicas.any(|replica| suspected_nodes.contains(&replica.node)).then_some(id));
        }
    }

    for job in jobs {
        let run = match control.store.get_task(job).await {
            Ok(task) => JobRun::from_task(&task),
            Err(Error::NotFound(_)) => None,
            Err(error) => return Err(error),
        };
        if let Some(run) = run.filter(|run| run.outcome == RunOutcome::Running) {
            record_run(control, &run).await;
        }
    }
    Ok(())
}

/// Ends the quarantines that have expired, and returns how long it is until the next one expires.
async fn release_expired_nodes(control: &Controller) -> Result<Duration> {
    let directory = control.store.watch_directory().borrow().clone();
    let mut until_next_expiry = Duration::MAX;
    for restriction in directory.node_restrictions() {
        let Some(expiry) = time::from_proto(restriction.expire_time) else { continue };
        let time_left = time::duration_until(expiry, clock::now());
        if time_left.is_zero() {
            let node = restriction.node.clone();
            let audit_entry = AuditEntry::for_operator("EndQuarantine", format!("node {node}"));
            let expire = move |edit: &mut DirectoryEdit| {
                edit.expire_quarantine(&node);
                Ok(())
            };
            control.store.edit_directory(Some(audit_entry), expire).await?;
        } else {
            until_next_expiry = until_next_expiry.min(time_left);
        }
    }
    Ok(until_next_expiry)
}
