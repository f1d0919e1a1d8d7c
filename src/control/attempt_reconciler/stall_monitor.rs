//! This loop stops a running job that has made no progress for its `stall_timeout`. `domain::health::stall` has the
//! rule.
//!
//! A silent job and a job that the server cannot hear look the same in the database. So while a job is silent, the loop
//! keeps confirming that the launcher has none of the job's output left to hand over. Any failure to confirm that, any
//! error of the store, and any pause of the server itself starts the time again.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, stream};
use tokio::{
    io::AsyncReadExt,
    time::{Instant, sleep, timeout},
};

use crate::{
    clock,
    control::{ControlLoopError, Controller},
    domain::{
        base::id::AttemptId,
        excerpt,
        health::{
            stall::StallDetector,
            stall_report::{InspectedReplica, ProcessListing, StallReport},
        },
        lifecycle::TaskChange,
    },
    launcher::{
        LaunchError, ReplicaHandle,
        session::{SessionPrivilege, SessionTarget, output_reader},
    },
    proto::{Replica, ReplicaState, Task},
};

const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(30);
/// How long a replica's output may take to reach the store before the server counts as unable to see the job.
const OUTPUT_TIMEOUT: Duration = Duration::from_secs(10);
/// How long the listing of one replica's processes may take.
const LISTING_TIMEOUT: Duration = Duration::from_secs(20);
const MAX_LISTING_BYTES: u64 = 1 << 20;
const MAX_STORED_LISTING_CHARS: usize = 16_000;
const CONCURRENT_REPLICAS: usize = 32;

const LIST_PROCESSES_SCRIPT: &str = include_str!("list_processes.sh");

/// Watches the attempt `id` until the future is dropped, or until it has stopped the attempt.
pub async fn run(control: Arc<Controller>, id: AttemptId, stall_timeout: Duration) {
    let interval = MAX_CHECK_INTERVAL.min(stall_timeout / 10);
    while let Err(error) = stop_attempt_once_stalled(&control, id, stall_timeout, interval).await {
        tracing::info!(%error, "cannot see whether a job makes progress, so its stall_timeout starts again");
        sleep(interval).await;
    }
}

/// Fails as soon as the server cannot see the job.
async fn stop_attempt_once_stalled(
    control: &Controller,
    id: AttemptId,
    stall_timeout: Duration,
    interval: Duration,
) -> Result<(), ControlLoopError> {
    let mut detector = StallDetector::new(clock::now());
    for check in 0.. {
        let started_at = Instant::now();
        let started_by_wall_clock = clock::now();
        sleep(interval).await;
        control.store.check_disk_space()?;
        if !detector.observe(control.store.replica_activity(id).await?, clock::now()) {
            // One replica is enough to show that the way to the cluster is open, and the replicas take turns.
            let running = running_replicas(id, &control.store.get_task(id.task).await?);
            let probed = running.get(check % running.len().max(1)).cloned();
            wait_for_stored_output(control, probed).await?;
        }

        // The wall clock also counts the time for which the server's machine was suspended.
        let elapsed = started_at.elapsed().max(clock::now().duration_since(started_by_wall_clock).unsigned_abs());
        if elapsed > interval + OUTPUT_TIMEOUT.min(stall_timeout) {
            return Err(LaunchError::Transient("the server has been too slow to check the job".into()).into());
        }
        if detector.find_stall(stall_timeout, clock::now()).is_some()
            && confirm_and_stop(control, id, stall_timeout, &mut detector).await?
        {
            break;
        }
    }
    Ok(())
}

/// Stops an attempt that seems stalled, if it still does once all of its output is known to be stored. Returns whether
/// it did.
async fn confirm_and_stop(
    control: &Controller,
    id: AttemptId,
    stall_timeout: Duration,
    detector: &mut StallDetector,
) -> Result<bool, ControlLoopError> {
    let task = control.store.get_task(id.task).await?;
    let running = running_replicas(id, &task);
    let privilege = SessionPrivilege::for_user(&*control.store.directory().await?, &task.owner);
    let listings = stream::iter(running.clone()).map(|(_, handle)| list_processes(control, handle, privilege));
    let listings: Vec<_> = listings.buffered(CONCURRENT_REPLICAS).collect().await;

    wait_for_stored_output(control, running.clone()).await?;
    detector.observe(control.store.replica_activity(id).await?, clock::now());
    let Some(kind) = detector.find_stall(stall_timeout, clock::now()) else { return Ok(false) };

    let activity = detector.activity();
    let inspected = running.iter().zip(listings).map(|((replica, _), processes)| {
        let position = activity.binary_search_by(|one| one.replica.cmp(&replica.name));
        InspectedReplica { replica, activity: position.map(|at| activity[at].clone()).unwrap_or_default(), processes }
    });
    let mut report = StallReport::new(kind, stall_timeout, &Vec::from_iter(inspected));
    report.stacks.values_mut().for_each(|stack| *stack = excerpt(stack, MAX_STORED_LISTING_CHARS));
    let has_later_checkpoint = control.store.checkpoint_progress(id).await?.has_later_step;
    let change = TaskChange::Stall { attempt: id.number, report: report.into(), has_later_checkpoint };
    control.store.apply_change(id.task, change).await?;
    Ok(true)
}

fn running_replicas(id: AttemptId, task: &Task) -> Vec<(Replica, ReplicaHandle)> {
    let Some(attempt) = task.attempts.last().filter(|attempt| attempt.number == id.number) else { return Vec::new() };
    let replicas = attempt.replicas.iter().cloned().zip(ReplicaHandle::all_in_attempt(id.task, attempt));
    replicas.filter(|(replica, _)| replica.state() == ReplicaState::Running).collect()
}

/// Waits until all that `replicas` have written so far is in the store.
async fn wait_for_stored_output(
    control: &Controller,
    replicas: impl IntoIterator<Item = (Replica, ReplicaHandle)>,
) -> Result<(), LaunchError> {
    let wait = |(_, handle): (Replica, ReplicaHandle)| async move {
        let timed_out = |_| Err(LaunchError::Transient(format!("the output of {} does not arrive", handle.replica)));
        timeout(OUTPUT_TIMEOUT, control.launcher.wait_for_stored_output(&handle)).await.unwrap_or_else(timed_out)
    };
    stream::iter(Vec::from_iter(replicas)).map(Ok).try_for_each_concurrent(CONCURRENT_REPLICAS, wait).await
}

/// Returns as much of the listing as the replica gives in time. An image without a shell gives none.
async fn list_processes(control: &Controller, replica: ReplicaHandle, privilege: SessionPrivilege) -> ProcessListing {
    let mut output = Vec::new();
    let read = async {
        let name = replica.object_name();
        let argv = ["env", "YARD_LISTING=1", "sh", "-c", LIST_PROCESSES_SCRIPT, "sh", &name].map(str::to_owned).into();
        let target = SessionTarget::Command { argv, terminal: None };
        let session = control.launcher.open_session(&replica, target, privilege, stream::empty().boxed()).await?;
        Ok::<_, LaunchError>(output_reader(session).take(MAX_LISTING_BYTES).read_to_end(&mut output).await?)
    };
    if let Ok(Err(error)) = timeout(LISTING_TIMEOUT, read).await {
        tracing::debug!(replica = replica.replica, %error, "cannot list a replica's processes");
    }
    ProcessListing(String::from_utf8_lossy(&output).into_owned())
}
