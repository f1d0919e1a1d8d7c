//! Brings the replicas of a starting attempt what they wait for.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, future::ready, stream};
use jiff::Timestamp;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::checkpoint_resume;
use crate::{
    control::{ControlLoopError, Controller, RetryBackoff},
    domain::{
        base::{id::AttemptId, time},
        lifecycle::Cause,
    },
    launcher::{AwaitedDelivery, LaunchError, ReplicaHandle, session::SessionInput},
    proto::{Reason, Replica, ReplicaState, Task},
};

const CONCURRENT_DELIVERIES: usize = 8;
/// A delivery that takes nothing for this long has lost its connection.
const CODE_STALL_TIMEOUT: Duration = Duration::from_secs(120);
/// The same for a mere signal, which the other replicas wait behind.
const SIGNAL_STALL_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the first replica has to unpack code for all: this, and a second for so many packed bytes.
const SHARED_UNPACK_BASE_TIME: Duration = Duration::from_secs(3);
const UNPACK_BYTES_PER_SECOND: u64 = 8 << 20;
/// How long deliveries fail before the owner is told. Some failures are usual: a pod's wait may have ended, and a busy
/// kubelet takes many seconds to say so.
const FAILURE_WARNING_DELAY: Duration = Duration::from_secs(45);

pub fn needs_delivery(task: &Task) -> bool {
    let has_peers = task.attempts.last().is_some_and(|attempt| attempt.replicas.len() > 1);
    has_peers
        || checkpoint_resume::needs_checkpoint_lookup(task)
        || task.spec.as_ref().is_some_and(|spec| spec.code.is_some())
}

/// Runs until it is dropped.
pub async fn run(control: Arc<Controller>, id: AttemptId) {
    let (mut changed, mut news) = (
        control.store.subscribe_to_task_changes(Some(id.task)),
        control.launcher.notifications().attempt_changes.subscribe(id),
    );
    let (mut served, mut retry, mut failing_since) = (HashSet::new(), RetryBackoff::default(), None::<Instant>);
    loop {
        match deliver_to_waiting_replicas(
            &control,
            id,
            &mut served,
            failing_since.is_some_and(|then| then.elapsed() >= FAILURE_WARNING_DELAY),
        )
        .await
        {
            Ok(wait) => {
                (retry, failing_since) = (RetryBackoff::default(), None);
                tokio::select! { () = changed.notified() => {}, () = news.notified() => {}, () = sleep(wait) => {} }
            }
            Err(setback) => {
                failing_since.get_or_insert_with(Instant::now);
                // News may be that the delivery is no longer needed, and that another is.
                tokio::select! { () = news.notified() => {}, () = sleep(retry.delay_after_failure("prepare a replica", &setback)) => {} }
            }
        }
    }
}

/// How long the others still wait for the copy in the job folder. They get their own if they turn out not to share
/// that.
async fn shared_unpack_time_left(
    control: &Controller,
    task: &Task,
    first: &Replica,
) -> Result<Duration, ControlLoopError> {
    let Some(spec) = task.spec.as_ref().filter(|spec| spec.job_path.is_some() && spec.code.is_some()) else {
        return Ok(Duration::ZERO);
    };
    let Some(start) = time::from_proto(first.start_time) else { return Ok(Duration::MAX) };
    let size = control.store.open_code_archive(&task.owner, spec.code()).await?.map_or(0, |code| code.size);
    Ok(time::duration_until(
        time::saturating_add(start, SHARED_UNPACK_BASE_TIME + Duration::from_secs(size / UNPACK_BYTES_PER_SECOND)),
        Timestamp::now(),
    ))
}

/// Returns how long nothing needs doing, unless there is news.
async fn deliver_to_waiting_replicas(
    control: &Controller,
    id: AttemptId,
    served: &mut HashSet<(ReplicaHandle, AwaitedDelivery)>,
    warn: bool,
) -> Result<Duration, ControlLoopError> {
    let task = control.store.get_task(id.task).await?;
    let Some(attempt) = task.attempts.last().filter(|_| task.is_live_attempt(id.number)) else {
        return Ok(Duration::MAX);
    };
    if checkpoint_resume::needs_checkpoint_lookup(&task) {
        return Ok(checkpoint_resume::resolve_resume_checkpoint(control, &task, id).await.map(|()| Duration::MAX)?);
    }
    let (first, shares_code) = (&attempt.replicas[0], task.spec.as_ref().is_some_and(|spec| spec.job_path.is_some()));
    let (mut wants, mut all_are_there) = (Vec::new(), true);
    for (replica, handle) in attempt.replicas.iter().zip(ReplicaHandle::all_in_attempt(id.task, attempt)) {
        let may_wait = (ReplicaState::Created..ReplicaState::Running).contains(&replica.state());
        let want = if may_wait { control.launcher.awaited_delivery(&handle).await? } else { None };
        // Those that share the code wait for their peers before they wait for that.
        let has_passed =
            replica.start_time.is_some() || (want == Some(AwaitedDelivery::Code) && shares_code && replica != first);
        all_are_there &= want == Some(AwaitedDelivery::ResolvePeers)
            || has_passed
            || served.contains(&(handle.clone(), AwaitedDelivery::ResolvePeers));
        wants.extend(want.map(|want| (handle, want)));
    }
    // A replica that has finished has no name any more, and had seen those of all the others.
    if attempt.replicas.iter().any(|replica| replica.reason() == Reason::Completed) {
        wants
            .iter_mut()
            .filter(|(_, want)| *want == AwaitedDelivery::ResolvePeers)
            .for_each(|(_, want)| *want = AwaitedDelivery::SkipPeerResolution);
    }
    wants.retain(|want| !served.contains(want) && (want.1 != AwaitedDelivery::ResolvePeers || all_are_there));
    let task = &task;
    let wait = shared_unpack_time_left(control, task, first).await?;
    wants.retain(|(handle, want)| *want != AwaitedDelivery::Code || wait.is_zero() || handle.replica == first.name);
    let deliver =
        |(handle, want)| async move { (deliver_to_replica(control, task, &handle, want).await, handle, want) };
    let (mut deliveries, mut outcome) =
        (stream::iter(wants).map(deliver).buffer_unordered(CONCURRENT_DELIVERIES), Ok(()));
    while let Some((delivered, handle, want)) = deliveries.next().await {
        match delivered {
            Ok(()) => drop(served.insert((handle, want))),
            Err(ControlLoopError::Launcher(error)) if warn && want == AwaitedDelivery::Code => {
                let warnings = vec![format!("its code has not reached it yet: {error}")];
                control.record_warnings(id, &handle.replica, warnings).await?;
                outcome = Err(error.into());
            }
            Err(setback) => outcome = Err(setback),
        }
    }
    outcome.map(|()| if wait.is_zero() { Duration::MAX } else { wait })
}

async fn deliver_to_replica(
    control: &Controller,
    task: &Task,
    replica: &ReplicaHandle,
    want: AwaitedDelivery,
) -> Result<(), ControlLoopError> {
    // Another replica may have unpacked it for all meanwhile.
    if want == AwaitedDelivery::Code && control.launcher.awaited_delivery(replica).await? != Some(want) {
        return Ok(());
    }
    let (size, bytes) = match want {
        AwaitedDelivery::ResolvePeers | AwaitedDelivery::SkipPeerResolution => (0, stream::empty().boxed()),
        AwaitedDelivery::Code => {
            let Some(code) =
                control.store.open_code_archive(&task.owner, task.spec.as_ref().map_or("", |spec| spec.code())).await?
            else {
                let cause = Cause::new(Reason::CommandNotStarted, "Its uploaded code is gone; submit it again.");
                return Ok(control.interrupt_attempt(replica.attempt, cause).await?);
            };
            // A delivery that ends short takes no effect, and is tried again.
            let chunks = code.chunks.inspect_err(|error| tracing::warn!(%error, "cannot read uploaded code"));
            (code.size, chunks.scan((), |(), chunk| ready(chunk.ok().map(SessionInput::Data))).boxed())
        }
    };
    let (taken, stall) = (
        Arc::new(Notify::new()),
        if want == AwaitedDelivery::Code { CODE_STALL_TIMEOUT } else { SIGNAL_STALL_TIMEOUT },
    );
    let bytes = bytes.inspect({
        let taken = taken.clone();
        move |_| taken.notify_one()
    });
    tokio::select! {
        delivered = control.launcher.deliver_to_replica(replica, want, size, bytes.boxed()) => Ok(delivered?),
        () = async { while timeout(stall, taken.notified()).await.is_ok() {} } => {
            Err(LaunchError::Transient("the transfer stalled".into()).into())
        }
    }
}
