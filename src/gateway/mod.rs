//! Ways into a running task: commands and ports, HTTP at an origin for each endpoint, and SSH.

mod endpoints;
mod file_access;
mod http_auth;
mod origin;
mod probe;
mod proxy;
mod ssh;
mod upstream;

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, TryStreamExt};
pub use origin::{EndpointOrigin, GatewaySettings};
use tokio_util::sync::CancellationToken;

use self::upstream::UpstreamClients;
use crate::{
    auth::AccessControl,
    domain::{
        Error, Result,
        base::id::TaskId,
        lifecycle::wrong_state_error,
        tenancy::access::{ExecAccess, Permit},
    },
    launcher::{
        Launcher, ReplicaHandle,
        session::{SessionInputStream, SessionOutputStream, SessionPrivilege, SessionTarget},
    },
    store::Store,
};

/// How long after a replica's end its last output may take to arrive.
const FINAL_OUTPUT_GRACE_PERIOD: Duration = Duration::from_secs(1);

/// A local command has three pipes, and a descriptor that tells of its exit.
const FILE_DESCRIPTORS_PER_COMMAND: u32 = 4;

pub struct Gateway {
    store: Store,
    launcher: Arc<dyn Launcher>,
    access: Arc<AccessControl>,
    settings: GatewaySettings,
    upstream: UpstreamClients,
    shutdown: CancellationToken,
}

/// A replica that runs, and that the caller may enter.
#[derive(Clone)]
pub struct AuthorizedReplica {
    permit: Permit<ExecAccess>,
    handle: ReplicaHandle,
    /// A shell's own public key.
    ssh_public_key: String,
    privilege: SessionPrivilege,
}

impl Gateway {
    pub fn new(
        store: Store,
        launcher: Arc<dyn Launcher>,
        access: Arc<AccessControl>,
        settings: GatewaySettings,
        shutdown: CancellationToken,
    ) -> Self {
        Self { store, upstream: UpstreamClients::new(&launcher), launcher, access, settings, shutdown }
    }

    /// The replica of that name; for `""`, the first.
    pub async fn authorize_replica(&self, permit: Permit<ExecAccess>, replica: &str) -> Result<AuthorizedReplica> {
        let task = self.store.get_task(&permit.reading()).await?;
        task.replica(replica)?;
        let privilege = SessionPrivilege::for_user(&*self.store.directory().await?, permit.user());
        match ReplicaHandle::in_latest_attempt(&task, replica).filter(|handle| handle.is_running_in(&task)) {
            Some(handle) => Ok(AuthorizedReplica { permit, handle, ssh_public_key: task.ssh_public_key, privilege }),
            None => Err(wrong_state_error(&task, "only a replica that runs can be entered")),
        }
    }

    /// A command counts as use of the task for as long as it runs, and a port while it carries something.
    pub async fn open_session(
        &self,
        door: &AuthorizedReplica,
        target: SessionTarget,
        inflows: SessionInputStream,
    ) -> Result<SessionOutputStream> {
        let file_count = if matches!(target, SessionTarget::Port(_)) { 1 } else { FILE_DESCRIPTORS_PER_COMMAND };
        let files = self.access.user_limiter.acquire_session_files(door.permit.user(), file_count)?;
        let presence = self.store.task_activity(door.handle.attempt.task);
        let (stay, incoming) =
            (matches!(target, SessionTarget::Command { .. }).then(|| presence.clone().begin_use()), presence.clone());
        let inflows = inflows.inspect(move |_| incoming.record_use()).boxed();
        let outflows = self.launcher.open_session(&door.handle, target, door.privilege, inflows).await?;
        Ok(outflows.inspect_ok(move |_| (presence.record_use(), &stay, &files).0).boxed())
    }

    /// Why a session through `door` must end, once it must.
    pub fn wait_for_session_end(&self, door: &AuthorizedReplica) -> impl Future<Output = Error> + use<> {
        self.wait_for_replica_stop(door.permit.reading(), door.handle.clone())
    }

    fn wait_for_replica_stop(
        &self,
        permit: Permit<TaskId>,
        replica: ReplicaHandle,
    ) -> impl Future<Output = Error> + use<> {
        let store = self.store.clone();
        async move {
            let mut changed = store.subscribe_to_task(&permit);
            loop {
                // Most requests are over by now, and have cost no read.
                tokio::time::sleep(FINAL_OUTPUT_GRACE_PERIOD).await;
                match store.get_task(&permit).await {
                    Ok(task) if !replica.is_running_in(&task) => {
                        return wrong_state_error(&task, "its replica has stopped");
                    }
                    Ok(_) => changed.notified().await,
                    Err(error) if error.is_refusal() => return error,
                    // A session does not need the database. The ring that led to this read will not come again.
                    Err(_) => {}
                }
            }
        }
    }
}
