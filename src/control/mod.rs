//! The control loops run in the background and make the running replicas agree with the tasks in the store.
//!
//! Their only inputs are the store and the launcher, so recovery from a crash takes the same path as normal work.
//! `admission` decides which tasks start, and `attempt_reconciler` takes each admitted attempt from launch to removal.
//! When several servers share a database, only the leader decides anything.

mod admission;
mod attempt_reconciler;
mod commands;
mod dependencies;
mod doctor;
mod dry_runs;
mod garbage_collector;
mod gauges;
mod group_expiry;
mod log_mover;
mod node_health;
mod notifications;
mod restore;
mod retention;
mod staged_sweeps;
#[cfg(test)]
mod tests;
mod usage_monitor;

use std::{sync::Arc, time::Duration};

pub use admission::{ExplainQueryReceiver, ExplainQuerySender};
pub use retention::RetentionSettings;
use serde::Deserialize;
use tokio::sync::watch;

use crate::{
    domain::{
        Error, Result,
        base::{id::AttemptId, time::backoff, yaml},
        health::sick_nodes::SickNodeDetector,
        lifecycle::{Cause, RetryPolicy, TaskChange},
    },
    launcher::{LaunchError, Launcher, TaskProber},
    messaging::NotificationSender,
    metrics::METRICS,
    proto::TaskState,
    scheduler,
    store::{LeaderTerm, Membership, SystemStore},
};

/// How often a loop that waits for space on a full disk checks again.
const DISK_CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The `tasks` section of the configuration.
#[derive(Debug, Clone, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct TaskControlSettings {
    /// How long an admitted attempt may take to start.
    #[serde(deserialize_with = "yaml::duration")]
    pub start_deadline: Duration,
    /// How long some replicas of a job may hold their resources while another has no node.
    #[serde(deserialize_with = "yaml::duration")]
    pub placement_deadline: Duration,
    /// How long a pod that is pinned to one node may wait while Kubernetes cannot place it there.
    #[serde(deserialize_with = "yaml::duration")]
    pub pin_deadline: Duration,
    /// How long a replica may take to stop once its grace period is over.
    #[serde(deserialize_with = "yaml::duration")]
    pub stop_deadline: Duration,
    /// How many faults a task survives. A fault is an unannounced eviction, a lost pod or a lost node.
    #[serde(deserialize_with = "yaml::count")]
    pub max_faults: u16,
    /// How many stalls in a row a job survives without saving a later checkpoint.
    #[serde(deserialize_with = "yaml::count")]
    pub max_stalls: u16,
    /// How long an attempt must run for the count of faults to start again.
    #[serde(deserialize_with = "yaml::duration")]
    pub fault_reset_after: Duration,
    /// The first delay before a task is retried.
    #[serde(deserialize_with = "yaml::duration")]
    pub retry_backoff: Duration,
    /// How often a notebook or a TensorBoard is probed while it answers.
    #[serde(deserialize_with = "yaml::duration")]
    pub probe_interval: Duration,
    /// How often the replicas' use of GPUs, CPU and memory is measured.
    #[serde(deserialize_with = "yaml::duration")]
    pub usage_interval: Duration,
    /// The address at which jobs can reach this server, if they can.
    pub report_address: Option<String>,
}

impl Default for TaskControlSettings {
    fn default() -> Self {
        Self {
            start_deadline: Duration::from_secs(15 * 60),
            stop_deadline: Duration::from_secs(2 * 60),
            max_faults: 5,
            max_stalls: 3,
            usage_interval: Duration::from_secs(30),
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
    /// The settings that decide whether and when a task is retried.
    pub fn retry_policy(&self) -> RetryPolicy {
        RetryPolicy {
            max_faults: self.max_faults,
            max_stalls: self.max_stalls,
            initial_backoff: self.retry_backoff,
            fault_reset_after: self.fault_reset_after,
        }
    }
}

/// The store, the launcher and the settings that all control loops share.
#[derive(Clone)]
pub struct Controller {
    pub store: SystemStore,
    pub launcher: Arc<dyn Launcher>,
    /// Asks notebooks, shells and TensorBoards whether they are healthy and in use.
    pub prober: Arc<dyn TaskProber>,
    pub settings: TaskControlSettings,
    pub scheduler_settings: scheduler::SchedulerSettings,
    /// The limit on the size of a stored log.
    pub log_limit_bytes: u64,
    pub retention: RetentionSettings,
    /// How long a user keeps an identity provider's groups after the last token that listed them.
    pub session_lifetime: Duration,
    pub sender: Arc<NotificationSender>,
    /// The recent failures of jobs, from which sick nodes are found.
    pub sick_nodes: Arc<parking_lot::Mutex<SickNodeDetector>>,
    /// The GPUs that the latest scheduling cycle has left free.
    pub free_gpus: Arc<parking_lot::Mutex<Vec<scheduler::FreeGpus>>>,
}

impl Controller {
    /// Fails if this launcher cannot find the replicas of a live attempt, as when another kind of launcher started
    /// them. The server would otherwise count that attempt as lost, and run the task again. Every start of a server
    /// makes this check, so it is enough to sample one task in each live state.
    pub async fn check_launcher_can_adopt(&self) -> Result<()> {
        for state in TaskState::LIVE {
            let Some(task) = self.store.task_ids_in_states(&[state]).await?.pop() else { continue };
            let number = self.store.get_task(task).await?.attempt_number();
            let Some(admitted) = self.store.admitted_attempt(AttemptId { task, number }).await? else { continue };
            let needed_flag = if admitted.launcher == self.launcher.name() {
                admitted.replicas.first().and_then(|replica| self.launcher.flag_needed_to_adopt(&replica.definition))
            } else {
                Some(format!("--launcher {}", admitted.launcher))
            };
            if let Some(flag) = needed_flag {
                return Err(Error::internal(format!(
                    "task {task} is still live; start with {flag} until it has ended"
                )));
            }
        }
        Ok(())
    }

    /// Runs all control loops, and never returns. Dropping the future stops the loops, and leaves the tasks running.
    pub async fn run(self, explain_queries: ExplainQueryReceiver) {
        let membership = self.store.watch_membership();
        self.run_as_member(membership, explain_queries).await
    }

    /// Does the work of `run`. `membership` tells whether this server leads.
    async fn run_as_member(
        self,
        mut membership: watch::Receiver<Membership>,
        mut explain_queries: ExplainQueryReceiver,
    ) {
        // A term is one server's unbroken period as the leader. This variable holds the last term in which this server
        // completed `finish_restore_check`.
        let mut restore_checked_term = None;
        let lead_or_follow = async {
            loop {
                let held_term = membership.borrow_and_update().term;
                // A new leader acts as a follower until its restore check is done.
                let term = held_term.filter(|_| restore_checked_term == held_term);
                let control = Arc::new(self.fenced_by_term(term));
                METRICS.is_leader.set(held_term.is_some().into());
                // The attempts whose GPUs have been idle for too long go from the usage monitor to the admission loop.
                let (idle_sender, idle_attempts) = watch::channel(Vec::new());
                tokio::select! {
                    () = self.finish_restore_check(held_term), if term != held_term => restore_checked_term = held_term,
                    () = control.run_leader_loops(idle_sender), if term.is_some() => {}
                    () = admission::run(&control, &mut explain_queries, idle_attempts, term.is_some()) => {}
                    Ok(_) = membership.wait_for(|membership| membership.term != held_term) => {}
                }
                if term.is_some() {
                    tracing::warn!("this server no longer leads");
                }
            }
        };
        let remove_orphans = async {
            restore::wait_for_restore_check(&self).await;
            garbage_collector::remove_orphaned_replicas(&self).await;
        };
        tokio::join!(lead_or_follow, remove_orphans);
    }

    /// Returns a copy of the controller whose writes commit only while `term` is the current leader's term, so that a
    /// former leader cannot write. A follower passes `None` and gets the term 0, in which nothing can be written.
    fn fenced_by_term(&self, term: Option<LeaderTerm>) -> Self {
        Self { store: self.store.fenced_by_term(term.unwrap_or_default()), ..self.clone() }
    }

    /// Returns once a leader may make decisions in `term`: either the database was not restored from a backup, or the
    /// restored tasks have been adopted or paused.
    async fn finish_restore_check(&self, term: Option<LeaderTerm>) {
        let control = self.fenced_by_term(term);
        restore::wait_for_restore_check(&control).await;
        restore::reconcile_restored_tasks(&control).await;
    }

    /// Records that the attempt must end early because of `cause`. The attempt's reconciler then stops the replicas.
    async fn interrupt_attempt(&self, id: AttemptId, cause: Cause) -> Result<()> {
        self.store.apply_change(id.task, TaskChange::Interrupt { attempt: id.number, cause }).await.map(drop)
    }

    /// Stores warnings about one replica for the task's owner to see.
    async fn record_warnings(&self, id: AttemptId, replica: &str, warnings: Vec<String>) -> Result<()> {
        let change = TaskChange::AddReplicaWarnings { attempt: id.number, replica: replica.into(), warnings };
        self.store.apply_change(id.task, change).await.map(drop)
    }

    /// Runs the loops that only the leader runs.
    async fn run_leader_loops(self: &Arc<Self>, idle_attempts: watch::Sender<Vec<AttemptId>>) {
        tracing::info!(server = %self.store.server_id(), "this server leads");
        METRICS.leader_terms.inc();
        tokio::join!(
            garbage_collector::purge_deleted_tasks(self),
            garbage_collector::remove_expired_code(self),
            retention::run(self),
            log_mover::run(self),
            staged_sweeps::run(self),
            commands::run(self),
            dependencies::run(self),
            group_expiry::run(self),
            node_health::run(self),
            notifications::run(self),
            usage_monitor::run(self, idle_attempts),
            restore::maintain_high_water_mark(self)
        );
    }
}

/// Why one pass of a control loop failed. The next pass starts again from what is stored.
#[derive(Debug, thiserror::Error)]
enum ControlLoopError {
    #[error(transparent)]
    Store(#[from] Error),
    #[error(transparent)]
    Launcher(#[from] LaunchError),
}

/// Counts a loop's consecutive failures, so that the loop waits longer after each failure.
#[derive(Default)]
struct RetryBackoff {
    failures: u32,
}

impl RetryBackoff {
    /// Logs a failure to do `action`, and returns how long to wait before the next try.
    fn delay_after_failure(&mut self, action: &str, error: &dyn std::fmt::Display) -> Duration {
        self.failures = self.failures.saturating_add(1);
        tracing::warn!(%error, "cannot {action}; trying again");
        backoff(Duration::from_millis(100), Duration::from_secs(10), self.failures)
    }
}
