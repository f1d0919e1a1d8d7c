//! This loop monitors a notebook, a shell or a TensorBoard while it runs.
//!
//! It probes whether the task answers, which decides the task's readiness. It stops a task that nobody has used for its
//! idle timeout, after a warning. It also checks that the owner still has the access that the task needs.

use std::{sync::Arc, time::Duration};

use tokio::time::{Instant, timeout};

use crate::{
    clock,
    control::{Controller, RetryBackoff},
    domain::{
        Error, Result,
        base::{
            id::AttemptId,
            time,
            time::{backoff, format_duration},
        },
        lifecycle::{Cause, MonitorFinding, TaskChange},
        spec::ParsedSpec,
        tenancy::{access::Caller, task_inputs::require_owner_in_vc},
    },
    launcher::{ProbedActivity, ReplicaHandle},
    proto::{LogFolder, Reason, Task, TaskKind, TaskState},
    store::TaskActivity,
};

const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// After this many failed probes in a row, a task is no longer ready.
const PROBE_FAILURE_THRESHOLD: u32 = 3;
/// The time between the warning to an idle task's owner and the stop. It is never more than half of the idle timeout.
const IDLE_WARNING_PERIOD: Duration = Duration::from_secs(5 * 60);
const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(100);

/// What the loop remembers about one attempt between checks.
struct InteractiveTaskMonitor {
    control: Arc<Controller>,
    id: AttemptId,
    /// The record of users' connections to the task.
    activity: Arc<TaskActivity>,
    started_at: Instant,
    last_used_at: Instant,
    /// What the last probe reported, or `None` if it failed.
    last_probe_result: Option<ProbedActivity>,
    consecutive_failures: u32,
}

/// Checks the task of the attempt `id` again and again, until the future is dropped.
pub async fn run(control: Arc<Controller>, id: AttemptId) {
    let activity = control.store.task_activity(id.task);
    let started_at = Instant::now();
    let mut retry = RetryBackoff::default();
    let mut directory_changes = control.store.watch_directory();
    let mut monitor = InteractiveTaskMonitor {
        control,
        id,
        activity,
        started_at,
        last_used_at: started_at,
        last_probe_result: None,
        consecutive_failures: 0,
    };
    loop {
        let wait = match monitor.check_task().await {
            Ok(wait) => {
                retry = RetryBackoff::default();
                wait
            }
            Err(error) => retry.delay_after_failure("check a task's readiness and idle time", &error),
        };
        // A change to users or virtual clusters may take access from the owner, so the task is checked again at once.
        let _ = timeout(wait, directory_changes.changed()).await;
    }
}

impl InteractiveTaskMonitor {
    /// Stores what a check has found, which may change the task's readiness or stop the task.
    async fn record_finding(&self, finding: MonitorFinding) -> Result<()> {
        let change = TaskChange::RecordFinding { attempt: self.id.number, finding };
        self.control.store.apply_change(self.id.task, change).await.map(drop)
    }

    /// Checks the owner's access, the task's readiness and its idleness. Returns how long to wait for the next check.
    async fn check_task(&mut self) -> Result<Duration> {
        let task = self.control.store.get_task(self.id.task).await?;
        if let Err(why) =
            require_owner_in_vc(&*self.control.store.directory().await?, &task.virtual_cluster, &task.owner)
        {
            self.record_finding(MonitorFinding::OwnerLostAccess(why.to_string())).await?;
            return Ok(self.control.settings.probe_interval);
        }
        self.check_log_folder_access(&task).await?;

        let answer = self.probe(&task).await;
        self.consecutive_failures = if answer.is_ok() { 0 } else { self.consecutive_failures.saturating_add(1) };
        match &answer {
            Ok(_) if !task.ready => self.record_finding(MonitorFinding::ProbeSucceeded).await?,
            Err(why) if task.ready && self.consecutive_failures >= PROBE_FAILURE_THRESHOLD => {
                self.record_finding(MonitorFinding::ProbeFailed(why.clone())).await?
            }
            Err(why) if task.attempts.iter().all(|attempt| attempt.ready_time.is_none()) => {
                self.enforce_start_deadline(why).await?
            }
            _ => {}
        }

        let idle_timeout = ParsedSpec::parse_partial(*task.spec.clone().unwrap_or_default())?.idle_timeout();
        let previous_result = std::mem::replace(&mut self.last_probe_result, answer.ok());
        if let Some(idle_timeout) = idle_timeout {
            // A task that does not answer counts as used, because nobody knows whether a notebook's kernels are still
            // computing.
            let result = &self.last_probe_result;
            let is_busy_or_silent = result.as_ref().is_none_or(|result| result.is_busy);
            let probe_shows_use = is_busy_or_silent || *result != previous_result;
            // `was_used_since_last_check` is called even if the task is known to be in use, because the call also
            // resets the record of connections.
            let is_parent_job_active = self.is_parent_job_active(&task).await?;
            let had_connections = self.activity.was_used_since_last_check();
            let is_used = probe_shows_use || is_parent_job_active || had_connections;
            self.enforce_idle_timeout(&task, idle_timeout, is_used).await?;
        }

        let interval = self.control.settings.probe_interval.min(idle_timeout.unwrap_or(Duration::MAX) / 10);
        Ok(match self.consecutive_failures {
            0 => interval.max(MIN_PROBE_INTERVAL),
            // Most programs answer within a few seconds of their start, so the delay starts short, and grows only after
            // every 20 failed probes.
            failures => backoff(2 * MIN_PROBE_INTERVAL, interval, failures / 20).max(MIN_PROBE_INTERVAL),
        })
    }

    /// Interrupts a TensorBoard whose owner may no longer read one of the jobs that it shows. The TensorBoard would
    /// otherwise go on showing what that job writes.
    async fn check_log_folder_access(&self, task: &Task) -> Result<()> {
        let owner = Caller::from_user_name(self.control.store.directory().await?, &task.owner);
        let mut jobs_of_others =
            task.log_folders.iter().filter(|folder| folder.job_owner != task.owner).filter_map(LogFolder::source_job);
        let unreadable =
            jobs_of_others.find(|job| !owner.as_ref().is_ok_and(|owner| owner.authorize_read(job).is_ok()));
        let Some(job) = unreadable else { return Ok(()) };
        let cause = Cause::new(Reason::NotAllowed, format!("Its owner may no longer read job {}.", job.id));
        self.control.interrupt_attempt(self.id, cause).await
    }

    /// Probes the task once. An error says, for the task's owner, how the probe failed.
    async fn probe(&self, task: &Task) -> Result<ProbedActivity, String> {
        // A shell has nothing that could stop answering.
        if task.kind() == TaskKind::Shell && task.ready {
            return Ok(ProbedActivity::default());
        }
        let replica = ReplicaHandle::in_latest_attempt(task, "").ok_or("the task has no replica")?;
        let timed_out = |_| Err(format!("no answer came within {}", format_duration(PROBE_TIMEOUT)));
        timeout(PROBE_TIMEOUT, self.control.prober.probe(task, &replica)).await.unwrap_or_else(timed_out)
    }

    /// Interrupts a task that has never answered, once `start_deadline` has passed. `why` is the last probe's error.
    async fn enforce_start_deadline(&self, why: &str) -> Result<()> {
        let deadline = self.control.settings.start_deadline;
        if self.started_at.elapsed() >= deadline {
            let message = format!("It did not answer within {}: {why}. See its log.", format_duration(deadline));
            let cause = Cause::new(Reason::StartDeadline, message);
            self.control.interrupt_attempt(self.id, cause).await?;
        }
        Ok(())
    }

    /// Whether `task` is a job's own TensorBoard, and that job is queued or live.
    async fn is_parent_job_active(&self, task: &Task) -> Result<bool> {
        let parent = task.parent_id.parse().ok().filter(|_| task.kind() == TaskKind::Tensorboard);
        let Some(parent) = parent else { return Ok(false) };
        match self.control.store.get_task(parent).await {
            Err(Error::NotFound(_)) => Ok(false),
            job => job.map(|job| {
                job.tensorboard_id == task.id && (job.state() == TaskState::Queued || job.state().is_live())
            }),
        }
    }

    /// Warns about a task that has nearly reached its idle timeout, withdraws the warning if the task is used again,
    /// and stops the task at the time that the warning announced.
    async fn enforce_idle_timeout(&mut self, task: &Task, idle_timeout: Duration, is_used: bool) -> Result<()> {
        if is_used {
            self.last_used_at = Instant::now();
        }
        let idle_time = self.last_used_at.elapsed();
        let warning_period = IDLE_WARNING_PERIOD.min(idle_timeout / 2);
        let is_warning_due = idle_time >= idle_timeout - warning_period;
        let now = clock::now();

        let finding = match time::from_proto(task.idle_stop_time) {
            Some(_) if !is_warning_due => MonitorFinding::UsedAgain,
            Some(stop_time) if stop_time <= now => MonitorFinding::IdleTimeoutExpired(idle_timeout),
            None if is_warning_due => MonitorFinding::IdleWarning(idle_time, time::saturating_add(now, warning_period)),
            _ => return Ok(()),
        };
        self.record_finding(finding).await
    }
}
