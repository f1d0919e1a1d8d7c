//! Running one command among a task's folders while the task does not run.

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

/// While it listens, its replica is no stray. Afterwards, or after a crash, that is swept like any other.
struct FileAccessReplica {
    launcher: Arc<dyn Launcher>,
    replica: ReplicaHandle,
    changes: Subscription<AttemptId>,
    /// The last thing that held it up.
    last_obstacle: String,
}

impl Drop for FileAccessReplica {
    fn drop(&mut self) {
        self.launcher.notifications().possible_orphans.add(self.replica.clone());
    }
}

impl FileAccessReplica {
    async fn start_and_wait_until_ready(&mut self, definition: &str) -> Result<(), LaunchError> {
        let failed = |reason, why: &str| {
            LaunchError::Permanent(Cause::new(reason, format!("the helper that reads its folders {why}")))
        };
        let lost = || failed(Reason::ReplicaLost, "was lost");
        while let Err(error) = self.launcher.start_replica(&self.replica, definition, &StartParameters::default()).await
        {
            self.last_obstacle = match error {
                LaunchError::Permanent(cause) => return Err(failed(cause.reason, &cause.message)),
                passing => passing.to_string(),
            };
            sleep(Duration::from_secs(1)).await;
        }
        loop {
            let seen =
                self.launcher.observe_replica(&self.replica, ObserveOptions::default()).await?.ok_or_else(lost)?;
            if let Some(verdict) = seen.end_cause {
                return Err(failed(verdict.reason, &verdict.message));
            } else if seen.start_time.is_some() {
                return self.launcher.stream_output(&self.replica, &[]).next().await.map(drop).ok_or_else(lost);
            }
            self.last_obstacle = seen.start_obstacle.map(|obstacle| obstacle.message).unwrap_or_default();
            self.changes.notified().await;
        }
    }
}

/// `plan` is from `plan::visit`. The command has no input.
pub async fn run_command(
    launcher: &Arc<dyn Launcher>,
    plan: &AttemptPlan,
    argv: Vec<String>,
) -> Result<SessionOutputStream, LaunchError> {
    let definitions = launcher.define_replicas(plan);
    let replica =
        ReplicaHandle { attempt: plan.attempt, replica: plan.replicas[0].name(), namespace: definitions.namespace };
    let news = launcher.notifications().attempt_changes.subscribe(plan.attempt);
    let mut visitor =
        FileAccessReplica { launcher: launcher.clone(), replica, changes: news, last_obstacle: String::new() };
    timeout(START_TIMEOUT, visitor.start_and_wait_until_ready(&definitions.replicas[0])).await.unwrap_or_else(
        |_| {
            let patience = format_duration(START_TIMEOUT);
            Err(LaunchError::permanent(format!(
                "the helper that reads its folders did not start within {patience}. {}",
                visitor.last_obstacle
            )))
        },
    )?;
    // The command is the server's own, and is confined if the helper is.
    let target = SessionTarget::Command { argv, terminal: None };
    let outflows = launcher
        .open_session(&visitor.replica, target, SessionPrivilege::ClusterAdmin, stream::empty().boxed())
        .await?;
    Ok(outflows.inspect(move |_| _ = &visitor).boxed())
}
