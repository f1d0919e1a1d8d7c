//! Runs one command with access to a task's folders while the task itself is not running.
//!
//! The server cannot mount a task's storage. To list or copy the files of a task that has ended, for example, it starts
//! a short-lived file-access replica with the task's mounts, and runs the command in that replica.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use super::{
    LaunchError, Launcher, ObserveOptions, ReplicaHandle, StartParameters,
    session::{SessionOutputStream, SessionPrivilege, SessionTarget},
};
use crate::{
    domain::{
        base::{id::AttemptId, time::format_duration},
        lifecycle::Cause,
    },
    notify::Subscription,
    plan::AttemptPlan,
    proto::Reason,
};

const START_TIMEOUT: Duration = Duration::from_secs(120);

/// A file-access replica that is in use.
///
/// As long as the subscription in `changes` exists, the garbage collector does not treat the replica as an orphan. Once
/// this value is dropped, or after a crash, the replica is removed like any other orphan.
struct FileAccessReplica {
    launcher: Arc<dyn Launcher>,
    replica: ReplicaHandle,
    changes: Subscription<AttemptId>,
    /// The latest reason why the replica has not started, for the message of a timeout.
    last_wait_reason: String,
}

impl Drop for FileAccessReplica {
    fn drop(&mut self) {
        self.launcher.notifications().possible_orphans.add(self.replica.clone());
    }
}

impl FileAccessReplica {
    /// Starts the replica, and waits for its first output, which shows that its folders are ready.
    async fn start_and_wait_until_ready(&mut self, definition: &str) -> Result<(), LaunchError> {
        let failure = |reason, why: &str| {
            LaunchError::Permanent(Cause::new(reason, format!("the helper that reads the task's folders {why}")))
        };
        let lost_error = || failure(Reason::ReplicaLost, "was lost");

        while let Err(error) = self.launcher.start_replica(&self.replica, definition, &StartParameters::default()).await
        {
            self.last_wait_reason = match error {
                LaunchError::Permanent(cause) => return Err(failure(cause.reason, &cause.message)),
                retryable => retryable.to_string(),
            };
            sleep(Duration::from_secs(1)).await;
        }

        loop {
            let observation = self
                .launcher
                .observe_replica(&self.replica, ObserveOptions::default())
                .await?
                .ok_or_else(lost_error)?;
            if let Some(cause) = observation.end_cause {
                return Err(failure(cause.reason, &cause.message));
            }
            if observation.start_time.is_some() {
                return self.launcher.stream_output(&self.replica, &[]).next().await.map(drop).ok_or_else(lost_error);
            }
            self.last_wait_reason = observation.start_obstacle.map(|obstacle| obstacle.message).unwrap_or_default();
            self.changes.notified().await;
        }
    }
}

/// Starts the file-access replica that `plan` describes, and runs `argv` in it with no input. `plan` comes from
/// `plan_file_access`. The replica stays until the returned stream is dropped.
pub async fn run_command(
    launcher: &Arc<dyn Launcher>,
    plan: &AttemptPlan,
    argv: Vec<String>,
) -> Result<SessionOutputStream, LaunchError> {
    let definitions = launcher.define_replicas(plan);
    let replica =
        ReplicaHandle { attempt: plan.attempt, replica: plan.replicas[0].name(), namespace: definitions.namespace };
    let changes = launcher.notifications().attempt_changes.subscribe(plan.attempt);
    let mut file_access =
        FileAccessReplica { launcher: launcher.clone(), replica, changes, last_wait_reason: String::new() };

    let started = timeout(START_TIMEOUT, file_access.start_and_wait_until_ready(&definitions.replicas[0])).await;
    started.unwrap_or_else(|_| {
        let time_limit = format_duration(START_TIMEOUT);
        Err(LaunchError::permanent(format!(
            "the helper that reads the task's folders did not start within {time_limit}. {}",
            file_access.last_wait_reason
        )))
    })?;

    // The command is the server's own, so it runs with a cluster admin's privilege. The local launcher then confines
    // the command only if it confines the file-access replica too.
    let target = SessionTarget::Command { argv, terminal: None };
    let output = launcher
        .open_session(&file_access.replica, target, SessionPrivilege::ClusterAdmin, stream::empty().boxed())
        .await?;
    // The closure owns `file_access`, which keeps the replica for as long as the stream lives.
    Ok(output.inspect(move |_| _ = &file_access).boxed())
}
