//! Ways into a running task.

use std::sync::Arc;

use futures::{Stream, StreamExt};

use crate::{
    domain::{
        Error, Result,
        access::{Inside, Permit},
        lifecycle::refusal,
        quoted,
    },
    launcher::{
        Handle, LaunchError, Launcher,
        session::{Inflows, Outflow, Target},
    },
    proto::{ReplicaState, Task},
    store::{Store, Subject},
};

pub struct Gateway {
    pub store: Store,
    pub launcher: Arc<dyn Launcher>,
}

/// A replica that runs, and that the caller may enter.
pub struct Door {
    permit: Permit<Inside>,
    handle: Handle,
}

fn runs(task: &Task, handle: &Handle) -> bool {
    let mut replicas = task.attempts.iter().flat_map(|attempt| &attempt.replicas);
    task.runs(handle.attempt.number)
        && replicas.any(|replica| replica.name == handle.replica && replica.state() == ReplicaState::Running)
}

impl Gateway {
    /// The replica of that name; for `""`, the first.
    pub async fn door(&self, permit: Permit<Inside>, replica: &str) -> Result<Door> {
        let task = self.store.task(&permit.reading()).await?;
        let handles = task.attempts.last().map(|attempt| Handle::all(permit.subject().0, attempt)).unwrap_or_default();
        match handles.iter().find(|handle| replica.is_empty() || handle.replica == replica) {
            Some(handle) if runs(&task, handle) => Ok(Door { handle: handle.clone(), permit }),
            None if !handles.is_empty() => {
                Err(Error::NotFound(format!("task {} has no replica {}", task.id, quoted(replica))))
            }
            _ => Err(refusal(&task, "only a replica that runs can be entered")),
        }
    }

    /// The session ends with the replica, at the latest.
    pub async fn open(
        &self,
        door: Door,
        target: Target,
        inflows: Inflows,
    ) -> Result<impl Stream<Item = Result<Outflow>> + use<>> {
        let (store, permit, handle) = (self.store.clone(), door.permit.reading(), door.handle);
        let mut changed = store.listen(&Subject::Task(permit.clone()));
        let mut outflows = self.launcher.open(&handle, target, inflows).await.map_err(failure)?;
        let ended = async move {
            loop {
                match store.task(&permit).await {
                    Ok(task) if !runs(&task, &handle) => return refusal(&task, "its replica has stopped"),
                    Err(error) if error.is_refusal() => return error,
                    // A session does not need the database.
                    _ => changed.rung().await,
                }
            }
        };
        Ok(async_stream::try_stream! {
            let mut ended = std::pin::pin!(ended);
            loop {
                let next = tokio::select! {
                    biased;
                    outflow = outflows.next() => outflow.transpose().map_err(failure),
                    error = &mut ended => Err(error),
                };
                let Some(outflow) = next? else { break };
                yield outflow;
            }
        })
    }
}

fn failure(error: LaunchError) -> Error {
    match error {
        LaunchError::Permanent(cause) => Error::Refused { reason: cause.reason, message: cause.message },
        passing => Error::Launcher(passing.to_string()),
    }
}
