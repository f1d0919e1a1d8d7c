//! Ways into a running task: commands and ports, HTTP at an origin for each endpoint, and SSH.

mod endpoints;
mod folders;
mod origin;
mod probe;
mod proxy;
mod ssh;
mod upstream;
mod visitor;

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};
pub use origin::{Origin, Settings};
use tokio_util::sync::CancellationToken;

use self::upstream::Upstream;
use crate::{
    auth::Access,
    domain::{
        Error, Result,
        access::{Inside, Permit},
        id::TaskId,
        lifecycle::refusal,
    },
    launcher::{
        Handle, Launcher,
        session::{Inflows, Outflows, Privilege, Target},
    },
    store::Store,
};

/// How long after a replica's end its last output may take to arrive.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// A local command has three pipes, and a descriptor that tells of its exit.
const FILES_PER_COMMAND: u32 = 4;

pub struct Gateway {
    store: Store,
    launcher: Arc<dyn Launcher>,
    access: Arc<Access>,
    settings: Settings,
    upstream: Upstream,
    shutdown: CancellationToken,
}

/// A replica that runs, and that the caller may enter.
#[derive(Clone)]
pub struct Door {
    permit: Permit<Inside>,
    handle: Handle,
    /// A shell's own public key.
    key: String,
    privilege: Privilege,
}

impl Gateway {
    pub fn new(
        store: Store,
        launcher: Arc<dyn Launcher>,
        access: Arc<Access>,
        settings: Settings,
        shutdown: CancellationToken,
    ) -> Self {
        Self { store, upstream: Upstream::new(&launcher), launcher, access, settings, shutdown }
    }

    /// The replica of that name; for `""`, the first.
    pub async fn door(&self, permit: Permit<Inside>, replica: &str) -> Result<Door> {
        let task = self.store.task(&permit.reading()).await?;
        task.replica(replica)?;
        let privilege = Privilege::of(&*self.store.directory().await?, permit.user());
        match Handle::of(&task, replica).filter(|handle| handle.runs_in(&task)) {
            Some(handle) => Ok(Door { permit, handle, key: task.ssh_public_key, privilege }),
            None => Err(refusal(&task, "only a replica that runs can be entered")),
        }
    }

    /// A command counts as use of the task for as long as it runs, and a port while it carries something.
    pub async fn open(&self, door: &Door, target: Target, inflows: Inflows) -> Result<Outflows> {
        let file_count = if matches!(target, Target::Port(_)) { 1 } else { FILES_PER_COMMAND };
        let files = self.access.shares.session_files(door.permit.user(), file_count)?;
        let presence = self.store.presence(door.handle.attempt.task);
        let (stay, incoming) =
            (matches!(target, Target::Command { .. }).then(|| presence.clone().stay()), presence.clone());
        let inflows = inflows.inspect(move |_| incoming.touch()).boxed();
        let outflows = self.launcher.open(&door.handle, target, door.privilege, inflows).await?;
        Ok(outflows.inspect_ok(move |_| (presence.touch(), &stay, &files).0).boxed())
    }

    /// Why a session through `door` must end, once it must.
    pub fn closed(&self, door: &Door) -> impl Future<Output = Error> + use<> {
        self.stopped(door.permit.reading(), door.handle.clone())
    }

    fn stopped(&self, permit: Permit<TaskId>, replica: Handle) -> impl Future<Output = Error> + use<> {
        let store = self.store.clone();
        async move {
            let mut changed = store.listen_to_task(&permit);
            loop {
                // Most requests are over by now, and have cost no read.
                tokio::time::sleep(LAST_WORDS).await;
                match store.task(&permit).await {
                    Ok(task) if !replica.runs_in(&task) => return refusal(&task, "its replica has stopped"),
                    Ok(_) => changed.rung().await,
                    Err(error) if error.is_refusal() => return error,
                    // A session does not need the database. The ring that led to this read will not come again.
                    Err(_) => {}
                }
            }
        }
    }
}
