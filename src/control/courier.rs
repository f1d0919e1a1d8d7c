//! Brings the replicas of a starting attempt what they wait for.

use std::{collections::HashSet, sync::Arc, time::Duration};

use futures::{StreamExt, future::ready, stream};
use tokio::time::{sleep, timeout};

use super::{Control, Retry, Setback, restore};
use crate::{
    domain::{
        id::AttemptId,
        lifecycle::{Cause, Change},
    },
    launcher::{Handle, LaunchError, Want, session::Inflow},
    proto::{Reason, ReplicaState, Task},
};

const AT_ONCE: usize = 8;
/// A delivery that is slower has lost its connection.
const BYTES_PER_SECOND: u64 = 256 << 10;
/// Failures in a row before the owner is told. One is usual: a pod's wait may end before its answer is out.
const QUIET_FAILURES: u32 = 3;

pub fn is_needed(task: &Task) -> bool {
    let has_peers = task.attempts.last().is_some_and(|attempt| attempt.replicas.len() > 1);
    has_peers || restore::is_due(task) || task.spec.as_ref().is_some_and(|spec| spec.code.is_some())
}

/// Runs until it is dropped.
pub async fn run(control: Arc<Control>, id: AttemptId) {
    let (mut changed, mut news) = (control.store.listen(Some(id.task)), control.launcher.news().attempts.listen(id));
    let (mut served, mut retry) = (HashSet::new(), Retry::default());
    loop {
        match round(&control, id, &mut served, retry.0 >= QUIET_FAILURES).await {
            Ok(()) => {
                retry = Retry::default();
                tokio::select! { () = changed.rung() => {}, () = news.rung() => {} }
            }
            Err(setback) => sleep(retry.after("prepare a replica", &setback)).await,
        }
    }
}

async fn round(
    control: &Control,
    id: AttemptId,
    served: &mut HashSet<(Handle, Want)>,
    warn: bool,
) -> Result<(), Setback> {
    let task = control.store.task(id.task).await?;
    let Some(attempt) = task.attempts.last().filter(|_| task.runs(id.number)) else { return Ok(()) };
    if restore::is_due(&task) {
        return Ok(restore::run(control, &task, id).await?);
    }
    let (mut wants, mut all_are_there) = (Vec::new(), true);
    for (replica, handle) in attempt.replicas.iter().zip(Handle::all(id.task, attempt)) {
        let may_wait = (ReplicaState::Created..ReplicaState::Running).contains(&replica.state());
        let want = if may_wait { control.launcher.want(&handle).await? } else { None };
        all_are_there &= want == Some(Want::Peers)
            || replica.start_time.is_some()
            || served.contains(&(handle.clone(), Want::Peers));
        wants.extend(want.map(|want| (handle, want)));
    }
    // A replica that has finished has no name any more, and had seen those of all the others.
    if attempt.replicas.iter().any(|replica| replica.reason() == Reason::Completed) {
        wants.iter_mut().filter(|(_, want)| *want == Want::Peers).for_each(|(_, want)| *want = Want::Release);
    }
    wants.retain(|want| !served.contains(want) && (want.1 != Want::Peers || all_are_there));
    let task = &task;
    let deliver = |(handle, want)| async move { (deliver(control, task, &handle, want).await, handle, want) };
    let (mut deliveries, mut outcome) = (stream::iter(wants).map(deliver).buffer_unordered(AT_ONCE), Ok(()));
    while let Some((delivered, handle, want)) = deliveries.next().await {
        match delivered {
            Ok(()) => drop(served.insert((handle, want))),
            Err(Setback::Launcher(error)) if warn && want == Want::Code => {
                let warnings = vec![format!("its code has not reached it yet: {error}")];
                control
                    .store
                    .apply(id.task, Change::Warn { attempt: id.number, replica: handle.replica, warnings })
                    .await?;
                outcome = Err(error.into());
            }
            Err(setback) => outcome = Err(setback),
        }
    }
    outcome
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
                return Ok(control
                    .store
                    .apply(replica.attempt.task, Change::Interrupt { attempt: replica.attempt.number, cause })
                    .await
                    .map(drop)?);
            };
            (code.size, code.chunks.scan((), |(), chunk| ready(chunk.ok().map(Inflow::Data))).boxed())
        }
    };
    let delivery = timeout(
        Duration::from_secs(30 + size / BYTES_PER_SECOND),
        control.launcher.deliver(replica, want, size, bytes),
    );
    Ok(delivery.await.unwrap_or_else(|_| Err(LaunchError::Transient("the transfer stalled".into())))?)
}
