//! The background loops. They take no input but the store and the launcher, so recovery is the normal path.

mod admission;
mod attempt_reconciler;
mod commands;
mod dependencies;
mod doctor;
mod garbage_collector;
mod gauges;
mod group_expiry;
mod restore;
mod retention;

use std::{sync::Arc, time::Duration};

pub use admission::{ExplainQueryReceiver, ExplainQuerySender};
pub use retention::RetentionSettings;
use serde::Deserialize;

use crate::{
    domain::{
        Error, Result,
        base::{id::AttemptId, time::backoff, yaml},
        lifecycle::{Cause, RetryPolicy, TaskChange},
    },
    launcher::{LaunchError, Launcher, TaskProber},
    metrics::METRICS,
    proto::TaskState,
    scheduler,
    store::{LeaderTerm, SystemStore},
};

/// How often a loop that waits for room on a full disk looks again.
const DISK_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The `tasks` section of the configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TaskControlSettings {
    #[serde(deserialize_with = "yaml::duration")]
    pub start_deadline: Duration,
    /// How long some replicas of a job may hold their resources while another has no node.
    #[serde(deserialize_with = "yaml::duration")]
    pub placement_deadline: Duration,
    /// How long Kubernetes may leave a pod off the node that it is pinned to.
    #[serde(deserialize_with = "yaml::duration")]
    pub pin_deadline: Duration,
    /// How long after its grace period a replica may take to go.
    #[serde(deserialize_with = "yaml::duration")]
    pub stop_deadline: Duration,
    #[serde(deserialize_with = "yaml::count")]
    pub max_faults: u16,
    /// How long an attempt must run for the count of faults to start again.
    #[serde(deserialize_with = "yaml::duration")]
    pub fault_reset_after: Duration,
    #[serde(deserialize_with = "yaml::duration")]
    pub retry_backoff: Duration,
    /// For a notebook or a TensorBoard that answers.
    #[serde(deserialize_with = "yaml::duration")]
    pub probe_interval: Duration,
    /// Where a job can reach this server, if it can.
    pub report_address: Option<String>,
}

impl Default for TaskControlSettings {
    fn default() -> Self {
        Self {
            start_deadline: Duration::from_secs(15 * 60),
            stop_deadline: Duration::from_secs(2 * 60),
            max_faults: 5,
            fault_reset_after: Duration::from_secs(3600),
            retry_backoff: Duration::from_secs(1),
            probe_interval: Duration::from_secs(30),
            placement_deadline: Duration::from_secs(5 * 60),
            pin_deadline: Duration::from_secs(30),
            report_address: None,
        }
    }
}

impl TaskControlSettings {
    pub fn retry_rules(&self) -> RetryPolicy {
        RetryPolicy {
            max_faults: self.max_faults,
            initial_backoff: self.retry_backoff,
            fault_reset_after: self.fault_reset_after,
        }
    }
}

#[derive(Clone)]
pub struct Controller {
    pub store: SystemStore,
    pub launcher: Arc<dyn Launcher>,
    pub prober: Arc<dyn TaskProber>,
    pub settings: TaskControlSettings,
    pub scheduler_settings: scheduler::SchedulerSettings,
    pub log_limit_bytes: u64,
    pub retention: RetentionSettings,
    /// How long a provider's groups outlast the last token that listed them.
    pub session_lifetime: Duration,
}

impl Controller {
    /// Refuses live attempts that the launcher cannot see: it would take them for lost, and run them again.
    /// Since every start checks this, one task of each state speaks for all.
    pub async fn check_launcher_can_adopt(&self) -> Result<()> {
        for state in TaskState::LIVE {
            let Some(task) = self.store.task_ids_in_states(&[state]).await?.pop() else { continue };
            let number = self.store.get_task(task).await?.attempt_number();
            let Some(intent) = self.store.admitted_attempt(AttemptId { task, number }).await? else { continue };
            let other = (intent.launcher != self.launcher.name()).then(|| format!("--launcher {}", intent.launcher));
            if let Some(flag) =
                other.or_else(|| self.launcher.flag_needed_to_adopt(&intent.replicas.first()?.definition))
            {
                return Err(Error::internal(format!(
                    "task {task} is still live; start with {flag} until it has ended"
                )));
            }
        }
        Ok(())
    }

    /// Never returns. Dropping it stops every loop, and leaves the tasks running.
    pub async fn run(self, mut questions: ExplainQueryReceiver) {
        let mut roll = self.store.watch_membership();
        // The term in which this server has made sure that it does not act on a restored database.
        let mut restore_checked_term = None;
        let lead_or_follow = async {
            loop {
                let held_term = roll.borrow_and_update().term;
                let term = held_term.filter(|_| restore_checked_term == held_term);
                // A follower's is the term 0, in which nothing can be written.
                let control =
                    Arc::new(Self { store: self.store.fenced_by_term(term.unwrap_or_default()), ..self.clone() });
                METRICS.is_leader.set(held_term.is_some().into());
                tokio::select! {
                    () = self.finish_restore_check(held_term), if term != held_term => restore_checked_term = held_term,
                    () = control.run_leader_loops(), if term.is_some() => {}
                    () = admission::run(&control, &mut questions, term.is_some()) => {}
                    Ok(_) = roll.wait_for(|roll| roll.term != held_term) => {}
                }
                if term.is_some() {
                    tracing::warn!("this server no longer leads");
                }
            }
        };
        let sweep = async {
            restore::wait_for_restore_check(&self).await;
            garbage_collector::remove_orphaned_replicas(&self).await;
        };
        tokio::join!(lead_or_follow, sweep);
    }

    /// Returns once a leader may decide in `term`: the database has not gone back, or its tasks have been dealt with.
    async fn finish_restore_check(&self, term: Option<LeaderTerm>) {
        let control = Self { store: self.store.fenced_by_term(term.unwrap_or_default()), ..self.clone() };
        restore::wait_for_restore_check(&control).await;
        restore::reconcile_restored_tasks(&control).await;
    }

    async fn interrupt_attempt(&self, id: AttemptId, cause: Cause) -> Result<()> {
        self.store.apply_change(id.task, TaskChange::Interrupt { attempt: id.number, cause }).await.map(drop)
    }

    async fn record_warnings(&self, id: AttemptId, replica: &str, warnings: Vec<String>) -> Result<()> {
        self.store
            .apply_change(
                id.task,
                TaskChange::AddReplicaWarnings { attempt: id.number, replica: replica.into(), warnings },
            )
            .await
            .map(drop)
    }

    async fn run_leader_loops(self: &Arc<Self>) {
        tracing::info!(server = %self.store.server_id(), "this server leads");
        METRICS.leader_terms.inc();
        tokio::join!(
            garbage_collector::purge_deleted_tasks(self),
            garbage_collector::remove_expired_code(self),
            retention::run(self),
            commands::run(self),
            dependencies::run(self),
            group_expiry::run(self),
            restore::maintain_high_water_mark(self)
        );
    }
}

/// Why one turn of a loop failed. The next turn starts from what is stored.
#[derive(Debug, thiserror::Error)]
enum ControlLoopError {
    #[error(transparent)]
    Store(#[from] Error),
    #[error(transparent)]
    Launcher(#[from] LaunchError),
}

/// Counts failures in a row, and logs them.
#[derive(Default)]
struct RetryBackoff(u32);

impl RetryBackoff {
    fn delay_after_failure(&mut self, what: &str, error: &dyn std::fmt::Display) -> Duration {
        self.0 = self.0.saturating_add(1);
        tracing::warn!(%error, "cannot {what}; trying again");
        backoff(Duration::from_millis(100), Duration::from_secs(10), self.0)
    }
}
