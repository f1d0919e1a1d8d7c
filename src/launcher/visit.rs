//! Running one command among a task's folders while the task does not run.

use std::{sync::Arc, time::Duration};

use futures::{StreamExt, stream};
use tokio::time::{sleep, timeout};

use super::{
    Given, Handle, LaunchError, Launcher, Look,
    session::{Outflows, Privilege, Target},
};
use crate::{
    bell::Bell,
    domain::{id::AttemptId, lifecycle::Cause, time::format_duration},
    plan::Plan,
    proto::Reason,
};

const PATIENCE: Duration = Duration::from_secs(120);

/// While it listens, its replica is no stray. Afterwards, or after a crash, that is swept like any other.
struct Visitor {
    launcher: Arc<dyn Launcher>,
    replica: Handle,
    news: Bell<AttemptId>,
    /// The last thing that held it up.
    obstacle: String,
}

impl Drop for Visitor {
    fn drop(&mut self) {
        self.launcher.news().strays.add(self.replica.clone());
    }
}

impl Visitor {
    async fn arrive(&mut self, definition: &str) -> Result<(), LaunchError> {
        let failed = |reason, why: &str| {
            LaunchError::Permanent(Cause::new(reason, format!("the helper that reads its folders {why}")))
        };
        let lost = || failed(Reason::ReplicaLost, "was lost");
        while let Err(error) = self.launcher.start(&self.replica, definition, &Given::default()).await {
            self.obstacle = match error {
                LaunchError::Permanent(cause) => return Err(failed(cause.reason, &cause.message)),
                passing => passing.to_string(),
            };
            sleep(Duration::from_secs(1)).await;
        }
        loop {
            let seen = self.launcher.observe(&self.replica, Look::default()).await?.ok_or_else(lost)?;
            if let Some(verdict) = seen.verdict {
                return Err(failed(verdict.reason, &verdict.message));
            } else if seen.start_time.is_some() {
                return self.launcher.output(&self.replica, &[]).next().await.map(drop).ok_or_else(lost);
            }
            self.obstacle = seen.obstacle.map(|obstacle| obstacle.message).unwrap_or_default();
            self.news.rung().await;
        }
    }
}

/// `plan` is from `plan::visit`. The command has no input.
pub async fn run(launcher: &Arc<dyn Launcher>, plan: &Plan, argv: Vec<String>) -> Result<Outflows, LaunchError> {
    let definitions = launcher.define(plan);
    let replica = Handle { attempt: plan.attempt, replica: plan.replicas[0].name(), namespace: definitions.namespace };
    let news = launcher.news().attempts.listen(plan.attempt);
    let mut visitor = Visitor { launcher: launcher.clone(), replica, news, obstacle: String::new() };
    timeout(PATIENCE, visitor.arrive(&definitions.replicas[0])).await.unwrap_or_else(|_| {
        let patience = format_duration(PATIENCE);
        Err(LaunchError::refused(format!(
            "the helper that reads its folders did not start within {patience}. {}",
            visitor.obstacle
        )))
    })?;
    // The command is the server's own, and is confined if the helper is.
    let target = Target::Command { argv, terminal: None };
    let outflows = launcher.open(&visitor.replica, target, Privilege::ClusterAdmin, stream::empty().boxed()).await?;
    Ok(outflows.inspect(move |_| _ = &visitor).boxed())
}
