//! The gateway gives users access to running tasks. It runs commands in the tasks, connects to their ports, serves SSH,
//! and proxies HTTP to their endpoints. An endpoint is a named port of a task, and has a web origin of its own.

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

/// How many file descriptors are reserved for a command. With the local launcher, a command takes three pipes, and one
/// more descriptor reports its exit.
const FILE_DESCRIPTORS_PER_COMMAND: u32 = 4;

/// Connects users to the replicas of tasks, through the launcher, which runs the replicas as pods or as local
/// processes.
pub struct Gateway {
    store: Store,
    launcher: Arc<dyn Launcher>,
    access: Arc<AccessControl>,
    settings: GatewaySettings,
    upstream: UpstreamClients,
    shutdown: CancellationToken,
}

/// A running replica in which the caller may run commands and open ports.
#[derive(Clone)]
pub struct AuthorizedReplica {
    permit: Permit<ExecAccess>,
    handle: ReplicaHandle,
    /// The public key that the task was launched with, if the task is a shell.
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

    /// Looks up the running replica named `replica_name`. An empty name stands for the task's first replica.
    pub async fn find_running_replica(
        &self,
        permit: Permit<ExecAccess>,
        replica_name: &str,
    ) -> Result<AuthorizedReplica> {
        let task = self.store.get_task(&permit.to_read_permit()).await?;
        task.replica(replica_name)?;
        let privilege = SessionPrivilege::for_user(&*self.store.directory().await?, permit.user());
        match ReplicaHandle::in_latest_attempt(&task, replica_name).filter(|handle| handle.is_running_in(&task)) {
            Some(handle) => Ok(AuthorizedReplica { permit, handle, ssh_public_key: task.ssh_public_key, privilege }),
            None => Err(wrong_state_error(&task, "only a replica that runs can be entered")),
        }
    }

    /// Runs a command in the replica, or connects to one of its ports.
    ///
    /// Use of the task postpones its idle timeout. A command counts as use for as long as it runs, and a port
    /// connection counts only while it carries data.
    pub async fn open_session(
        &self,
        replica: &AuthorizedReplica,
        target: SessionTarget,
        inputs: SessionInputStream,
    ) -> Result<SessionOutputStream> {
        let descriptor_count = if matches!(target, SessionTarget::Port(_)) { 1 } else { FILE_DESCRIPTORS_PER_COMMAND };
        let descriptor_permits =
            self.access.user_limiter.acquire_session_files(replica.permit.user(), descriptor_count)?;

        let activity = self.store.task_activity(replica.handle.attempt.task);
        let use_guard = matches!(target, SessionTarget::Command { .. }).then(|| activity.clone().begin_use());
        let input_activity = activity.clone();
        let inputs = inputs.inspect(move |_| input_activity.record_use()).boxed();

        let outputs = self.launcher.open_session(&replica.handle, target, replica.privilege, inputs).await?;
        let outputs = outputs.inspect_ok(move |_| {
            activity.record_use();
            // The closure owns the guard and the permits, so they last as long as the stream.
            let _held = (&use_guard, &descriptor_permits);
        });
        Ok(outputs.boxed())
    }

    /// Waits until sessions in the replica must end, and returns the reason.
    pub fn wait_for_session_end(&self, replica: &AuthorizedReplica) -> impl Future<Output = Error> + use<> {
        self.wait_for_replica_stop(replica.permit.to_read_permit(), replica.handle.clone())
    }

    /// Waits until the replica has stopped or its task can no longer be read, and returns the reason.
    fn wait_for_replica_stop(
        &self,
        permit: Permit<TaskId>,
        replica: ReplicaHandle,
    ) -> impl Future<Output = Error> + use<> {
        let store = self.store.clone();
        async move {
            let mut task_changes = store.subscribe_to_task(&permit);
            loop {
                // Most requests end during this sleep, and so never cause a read of the store.
                tokio::time::sleep(FINAL_OUTPUT_GRACE_PERIOD).await;
                match store.get_task(&permit).await {
                    Ok(task) if !replica.is_running_in(&task) => {
                        return wrong_state_error(&task, "its replica has stopped");
                    }
                    Ok(_) => task_changes.notified().await,
                    Err(error) if error.is_refusal() => return error,
                    // A session can outlast a database outage. Read again after the sleep, without waiting for a
                    // notification, because the notification that led to this read will not be repeated.
                    Err(_) => {}
                }
            }
        }
    }
}
