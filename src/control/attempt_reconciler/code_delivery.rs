//! This loop gives the replicas of a starting attempt what they wait for before their programs start.
//!
//! A replica may wait for its task's uploaded code. In a gang, which is an attempt with several replicas, each replica
//! may also wait for a signal to look up its peers' names. The signal is an empty delivery. It is sent once every
//! replica has reached that wait, so that the gang's programs start together. The server pushes the code and the signal
//! through the launcher, so that replicas need no route back to the server.
//!
//! Before any replica of a job's second or later attempt is launched, this loop also finds the checkpoint to resume
//! from.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, future::ready, stream};
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::checkpoint_resume;
use crate::{
    clock,
    control::{ControlLoopError, Controller, RetryBackoff},
    domain::{
        base::{id::AttemptId, time},
        lifecycle::Cause,
    },
    launcher::{AwaitedDelivery, LaunchError, ReplicaHandle, session::SessionInput},
    proto::{Reason, Replica, ReplicaState, Task},
};

const CONCURRENT_DELIVERIES: usize = 8;
/// A delivery of code counts as stalled, and fails, if the launcher accepts no bytes for this long.
const CODE_STALL_TIMEOUT: Duration = Duration::from_secs(120);
/// How long the delivery of a signal may take. The limit is shorter than for code, because the other replicas of the
/// gang wait meanwhile.
const SIGNAL_STALL_TIMEOUT: Duration = Duration::from_secs(20);
/// If a task has a job folder (`job_path`), its first replica unpacks the code there for all replicas. The other
/// replicas wait this long for the unpacking, plus the time that it takes to unpack the archive at
/// `UNPACK_BYTES_PER_SECOND`.
const SHARED_UNPACK_BASE_TIME: Duration = Duration::from_secs(3);
const UNPACK_BYTES_PER_SECOND: u64 = 8 << 20;
/// How long deliveries must fail before the task's owner is warned. Some failures are normal: a pod may have stopped
/// waiting already, and a busy kubelet takes many seconds to update the pod's status.
const FAILURE_WARNING_DELAY: Duration = Duration::from_secs(45);

/// Whether the task's latest attempt needs this loop while it starts.
pub fn needs_delivery(task: &Task) -> bool {
    let has_peers = task.attempts.last().is_some_and(|attempt| attempt.replicas.len() > 1);
    has_peers
        || checkpoint_resume::needs_checkpoint_lookup(task)
        || task.spec.as_ref().is_some_and(|spec| spec.code.is_some())
}

/// Makes the attempt's deliveries as they become due, and retries those that fail. Runs until it is dropped.
pub async fn run(control: Arc<Controller>, id: AttemptId) {
    let mut task_changes = control.store.subscribe_to_task_changes(Some(id.task));
    let mut replica_changes = control.launcher.notifications().attempt_changes.subscribe(id);
    let mut delivered = HashSet::new();
    let mut retry = RetryBackoff::default();
    let mut failing_since: Option<Instant> = None;
    loop {
        let should_warn = failing_since.is_some_and(|since| since.elapsed() >= FAILURE_WARNING_DELAY);
        match deliver_to_waiting_replicas(&control, id, &mut delivered, should_warn).await {
            Ok(wait) => {
                retry = RetryBackoff::default();
                failing_since = None;
                tokio::select! {
                    () = task_changes.notified() => {}
                    () = replica_changes.notified() => {}
                    () = sleep(wait) => {}
                }
            }
            Err(error) => {
                failing_since.get_or_insert_with(Instant::now);
                // A replica that has changed may no longer need the failed delivery, and may need another.
                tokio::select! {
                    () = replica_changes.notified() => {}
                    () = sleep(retry.delay_after_failure("prepare a replica", &error)) => {}
                }
            }
        }
    }
}

/// How much longer the other replicas wait for the first replica to unpack the code in the job folder. After that time
/// each replica is sent the code itself, because the replicas may turn out not to share that folder.
async fn shared_unpack_time_left(
    control: &Controller,
    task: &Task,
    first_replica: &Replica,
) -> Result<Duration, ControlLoopError> {
    let Some(spec) = task.spec.as_ref().filter(|spec| spec.job_path.is_some() && spec.code.is_some()) else {
        return Ok(Duration::ZERO);
    };
    let Some(started_at) = time::from_proto(first_replica.start_time) else { return Ok(Duration::MAX) };
    let size = control.store.open_code_archive(&task.owner, spec.code()).await?.map_or(0, |code| code.size);
    let unpack_time = SHARED_UNPACK_BASE_TIME + Duration::from_secs(size / UNPACK_BYTES_PER_SECOND);
    Ok(time::duration_until(time::saturating_add(started_at, unpack_time), clock::now()))
}

/// Makes every delivery that is due, and adds the successful deliveries to `delivered`. Returns how long to wait for
/// the next pass if nothing changes. With `should_warn`, a failed delivery of code is recorded as a warning for the
/// task's owner.
async fn deliver_to_waiting_replicas(
    control: &Controller,
    id: AttemptId,
    delivered: &mut HashSet<(ReplicaHandle, AwaitedDelivery)>,
    should_warn: bool,
) -> Result<Duration, ControlLoopError> {
    let task = control.store.get_task(id.task).await?;
    let Some(attempt) = task.attempts.last().filter(|_| task.is_live_attempt(id.number)) else {
        return Ok(Duration::MAX);
    };
    if checkpoint_resume::needs_checkpoint_lookup(&task) {
        checkpoint_resume::resolve_resume_checkpoint(control, &task, id).await?;
        return Ok(Duration::MAX);
    }

    let first_replica = &attempt.replicas[0];
    let shares_code = task.spec.as_ref().is_some_and(|spec| spec.job_path.is_some());
    let mut due = Vec::new();
    let mut have_all_reached_peer_wait = true;
    for (replica, handle) in attempt.replicas.iter().zip(ReplicaHandle::all_in_attempt(id.task, attempt)) {
        let may_wait = (ReplicaState::Created..ReplicaState::Running).contains(&replica.state());
        let awaited = if may_wait { control.launcher.awaited_delivery(&handle).await? } else { None };
        // A replica that shares the first replica's code waits for its peers before it waits for the code.
        let is_past_peer_wait = replica.start_time.is_some()
            || (awaited == Some(AwaitedDelivery::Code) && shares_code && replica != first_replica);
        have_all_reached_peer_wait &= awaited == Some(AwaitedDelivery::ResolvePeers)
            || is_past_peer_wait
            || delivered.contains(&(handle.clone(), AwaitedDelivery::ResolvePeers));
        due.extend(awaited.map(|delivery| (handle, delivery)));
    }

    // The host name of a replica that has completed no longer resolves. But that replica had resolved the names of all
    // its peers, so the other replicas need not look up any name.
    if attempt.replicas.iter().any(|replica| replica.reason() == Reason::Completed) {
        for (_, delivery) in &mut due {
            if *delivery == AwaitedDelivery::ResolvePeers {
                *delivery = AwaitedDelivery::SkipPeerResolution;
            }
        }
    }
    due.retain(|handle_and_delivery| !delivered.contains(handle_and_delivery));
    due.retain(|(_, delivery)| *delivery != AwaitedDelivery::ResolvePeers || have_all_reached_peer_wait);

    let task = &task;
    let unpack_wait = shared_unpack_time_left(control, task, first_replica).await?;
    due.retain(|(handle, delivery)| {
        *delivery != AwaitedDelivery::Code || unpack_wait.is_zero() || handle.replica == first_replica.name
    });

    let deliver = |(handle, delivery)| async move {
        let result = deliver_to_replica(control, task, &handle, delivery).await;
        (result, handle, delivery)
    };
    let mut results = stream::iter(due).map(deliver).buffer_unordered(CONCURRENT_DELIVERIES);
    let mut outcome = Ok(());
    while let Some((result, handle, delivery)) = results.next().await {
        match result {
            Ok(()) => _ = delivered.insert((handle, delivery)),
            Err(ControlLoopError::Launcher(error)) if should_warn && delivery == AwaitedDelivery::Code => {
                let warnings = vec![format!("its code has not reached it yet: {error}")];
                control.record_warnings(id, &handle.replica, warnings).await?;
                outcome = Err(error.into());
            }
            Err(error) => outcome = Err(error),
        }
    }
    outcome.map(|()| if unpack_wait.is_zero() { Duration::MAX } else { unpack_wait })
}

/// Sends one replica its code or a signal, and fails if the transfer stalls.
async fn deliver_to_replica(
    control: &Controller,
    task: &Task,
    replica: &ReplicaHandle,
    delivery: AwaitedDelivery,
) -> Result<(), ControlLoopError> {
    // Another replica may have unpacked the code for all replicas meanwhile.
    if delivery == AwaitedDelivery::Code && control.launcher.awaited_delivery(replica).await? != Some(delivery) {
        return Ok(());
    }
    let (size, bytes) = match delivery {
        AwaitedDelivery::ResolvePeers | AwaitedDelivery::SkipPeerResolution => (0, stream::empty().boxed()),
        AwaitedDelivery::Code => {
            let Some(code) =
                control.store.open_code_archive(&task.owner, task.spec.as_ref().map_or("", |spec| spec.code())).await?
            else {
                let cause = Cause::new(Reason::CommandNotStarted, "Its uploaded code is gone; submit the task again.");
                return Ok(control.interrupt_attempt(replica.attempt, cause).await?);
            };
            // A read error ends the stream early. A delivery that is too short takes no effect, and is tried again.
            let chunks = code.chunks.inspect_err(|error| tracing::warn!(%error, "cannot read uploaded code"));
            (code.size, chunks.scan((), |(), chunk| ready(chunk.ok().map(SessionInput::Data))).boxed())
        }
    };

    let stall_timeout = if delivery == AwaitedDelivery::Code { CODE_STALL_TIMEOUT } else { SIGNAL_STALL_TIMEOUT };
    let progress = Arc::new(Notify::new());
    let bytes = bytes.inspect({
        let progress = progress.clone();
        move |_| progress.notify_one()
    });
    // This future ends once no chunk has been taken from `bytes` for `stall_timeout`.
    let stalled = async { while timeout(stall_timeout, progress.notified()).await.is_ok() {} };
    tokio::select! {
        result = control.launcher.deliver_to_replica(replica, delivery, size, bytes.boxed()) => Ok(result?),
        () = stalled => Err(LaunchError::Transient("the transfer stalled".into()).into()),
    }
}
