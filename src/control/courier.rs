//! Brings the replicas of a starting attempt what they wait for.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt, future::ready, stream};
use jiff::Timestamp;
use tokio::{
    sync::Notify,
    time::{Instant, sleep, timeout},
};

use super::{Control, Retry, Setback, checkpoint_resume};
use crate::{
    domain::{id::AttemptId, lifecycle::Cause, time},
    launcher::{Handle, LaunchError, Want, session::Inflow},
    proto::{Reason, Replica, ReplicaState, Task},
};

const AT_ONCE: usize = 8;
/// A delivery that takes nothing for this long has lost its connection.
const STALL: Duration = Duration::from_secs(120);
/// The same for a mere signal, which the other replicas wait behind.
const SIGNAL_STALL: Duration = Duration::from_secs(20);
/// How long the first replica has to unpack code for all: this, and a second for so many packed bytes.
const HEAD_START: Duration = Duration::from_secs(3);
const BYTES_PER_SECOND: u64 = 8 << 20;
/// How long deliveries fail before the owner is told. Some failures are usual: a pod's wait may have ended, and a busy
/// kubelet takes many seconds to say so.
const QUIET: Duration = Duration::from_secs(45);

pub fn is_needed(task: &Task) -> bool {
    let has_peers = task.attempts.last().is_some_and(|attempt| attempt.replicas.len() > 1);
    has_peers || checkpoint_resume::is_due(task) || task.spec.as_ref().is_some_and(|spec| spec.code.is_some())
}

/// Runs until it is dropped.
pub async fn run(control: Arc<Control>, id: AttemptId) {
    let (mut changed, mut news) = (control.store.listen(Some(id.task)), control.launcher.news().attempts.listen(id));
    let (mut served, mut retry, mut failing_since) = (HashSet::new(), Retry::default(), None::<Instant>);
    loop {
        match round(&control, id, &mut served, failing_since.is_some_and(|then| then.elapsed() >= QUIET)).await {
            Ok(wait) => {
                (retry, failing_since) = (Retry::default(), None);
                tokio::select! { () = changed.rung() => {}, () = news.rung() => {}, () = sleep(wait) => {} }
            }
            Err(setback) => {
                failing_since.get_or_insert_with(Instant::now);
                // News may be that the delivery is no longer needed, and that another is.
                tokio::select! { () = news.rung() => {}, () = sleep(retry.after("prepare a replica", &setback)) => {} }
            }
        }
    }
}

/// How long the others still wait for the copy in the job folder. They get their own if they turn out not to share
/// that.
async fn head_start(control: &Control, task: &Task, first: &Replica) -> Result<Duration, Setback> {
    let Some(spec) = task.spec.as_ref().filter(|spec| spec.job_path.is_some() && spec.code.is_some()) else {
        return Ok(Duration::ZERO);
    };
    let Some(start) = time::from_proto(first.start_time) else { return Ok(Duration::MAX) };
    let size = control.store.code(&task.owner, spec.code()).await?.map_or(0, |code| code.size);
    Ok(time::until(time::after(start, HEAD_START + Duration::from_secs(size / BYTES_PER_SECOND)), Timestamp::now()))
}

/// Returns how long nothing needs doing, unless there is news.
async fn round(
    control: &Control,
    id: AttemptId,
    served: &mut HashSet<(Handle, Want)>,
    warn: bool,
) -> Result<Duration, Setback> {
    let task = control.store.task(id.task).await?;
    let Some(attempt) = task.attempts.last().filter(|_| task.runs(id.number)) else { return Ok(Duration::MAX) };
    if checkpoint_resume::is_due(&task) {
        return Ok(checkpoint_resume::run(control, &task, id).await.map(|()| Duration::MAX)?);
    }
    let (first, shares_code) = (&attempt.replicas[0], task.spec.as_ref().is_some_and(|spec| spec.job_path.is_some()));
    let (mut wants, mut all_are_there) = (Vec::new(), true);
    for (replica, handle) in attempt.replicas.iter().zip(Handle::all(id.task, attempt)) {
        let may_wait = (ReplicaState::Created..ReplicaState::Running).contains(&replica.state());
        let want = if may_wait { control.launcher.want(&handle).await? } else { None };
        // Those that share the code wait for their peers before they wait for that.
        let has_passed = replica.start_time.is_some() || (want == Some(Want::Code) && shares_code && replica != first);
        all_are_there &= want == Some(Want::Peers) || has_passed || served.contains(&(handle.clone(), Want::Peers));
        wants.extend(want.map(|want| (handle, want)));
    }
    // A replica that has finished has no name any more, and had seen those of all the others.
    if attempt.replicas.iter().any(|replica| replica.reason() == Reason::Completed) {
        wants.iter_mut().filter(|(_, want)| *want == Want::Peers).for_each(|(_, want)| *want = Want::Release);
    }
    wants.retain(|want| !served.contains(want) && (want.1 != Want::Peers || all_are_there));
    let task = &task;
    let wait = head_start(control, task, first).await?;
    wants.retain(|(handle, want)| *want != Want::Code || wait.is_zero() || handle.replica == first.name);
    let deliver = |(handle, want)| async move { (deliver(control, task, &handle, want).await, handle, want) };
    let (mut deliveries, mut outcome) = (stream::iter(wants).map(deliver).buffer_unordered(AT_ONCE), Ok(()));
    while let Some((delivered, handle, want)) = deliveries.next().await {
        match delivered {
            Ok(()) => drop(served.insert((handle, want))),
            Err(Setback::Launcher(error)) if warn && want == Want::Code => {
                let warnings = vec![format!("its code has not reached it yet: {error}")];
                control.warn(id, &handle.replica, warnings).await?;
                outcome = Err(error.into());
            }
            Err(setback) => outcome = Err(setback),
        }
    }
    outcome.map(|()| if wait.is_zero() { Duration::MAX } else { wait })
}

async fn deliver(control: &Control, task: &Task, replica: &Handle, want: Want) -> Result<(), Setback> {
    // Another replica may have unpacked it for all meanwhile.
    if want == Want::Code && control.launcher.want(replica).await? != Some(want) {
        return Ok(());
    }
    let (size, bytes) = match want {
        Want::Peers | Want::Release => (0, stream::empty().boxed()),
        Want::Code => {
            let Some(code) = control.store.code(&task.owner, task.spec.as_ref().map_or("", |spec| spec.code())).await?
            else {
                let cause = Cause::new(Reason::CommandNotStarted, "Its uploaded code is gone; submit it again.");
                return Ok(control.interrupt(replica.attempt, cause).await?);
            };
            // A delivery that ends short takes no effect, and is tried again.
            let chunks = code.chunks.inspect_err(|error| tracing::warn!(%error, "cannot read uploaded code"));
            (code.size, chunks.scan((), |(), chunk| ready(chunk.ok().map(Inflow::Data))).boxed())
        }
    };
    let (taken, stall) = (Arc::new(Notify::new()), if want == Want::Code { STALL } else { SIGNAL_STALL });
    let bytes = bytes.inspect({
        let taken = taken.clone();
        move |_| taken.notify_one()
    });
    tokio::select! {
        delivered = control.launcher.deliver(replica, want, size, bytes.boxed()) => Ok(delivered?),
        () = async { while timeout(stall, taken.notified()).await.is_ok() {} } => {
            Err(LaunchError::Transient("the transfer stalled".into()).into())
        }
    }
}
