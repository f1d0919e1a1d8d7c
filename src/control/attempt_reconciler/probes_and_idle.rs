//! Looks after a notebook, a shell or a TensorBoard while it runs: whether it answers, and whether anyone uses it.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::{Instant, timeout};

use crate::{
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
        submit::task_inputs::require_owner_in_vc,
        tenancy::access::Caller,
    },
    launcher::{ProbedActivity, ReplicaHandle},
    proto::{LogFolder, Reason, Task, TaskKind, TaskState},
    store::TaskActivity,
};

const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// Failures in a row that end readiness.
const PROBE_FAILURE_THRESHOLD: u32 = 3;
/// How long before an idle task is stopped it is warned, unless its timeout is short.
const IDLE_WARNING_PERIOD: Duration = Duration::from_secs(5 * 60);
const MIN_PROBE_INTERVAL: Duration = Duration::from_millis(100);

struct InteractiveTaskMonitor {
    control: Arc<Controller>,
    id: AttemptId,
    activity: Arc<TaskActivity>,
    started_at: Instant,
    last_used_at: Instant,
    /// Of the last probe, if it was answered.
    last_probe_result: Option<ProbedActivity>,
    consecutive_failures: u32,
}

/// Runs until it is dropped.
pub async fn run(control: Arc<Controller>, id: AttemptId) {
    let (presence, began, mut retry) = (control.store.task_activity(id.task), Instant::now(), RetryBackoff::default());
    let mut directories = control.store.watch_directory();
    let mut attendant = InteractiveTaskMonitor {
        control,
        id,
        activity: presence,
        started_at: began,
        last_used_at: began,
        last_probe_result: None,
        consecutive_failures: 0,
    };
    loop {
        let wait = attendant.check_task().await.inspect(|_| retry = RetryBackoff::default());
        let _ = timeout(
            wait.unwrap_or_else(|error| retry.delay_after_failure("look after a task", &error)),
            directories.changed(),
        )
        .await;
    }
}

impl InteractiveTaskMonitor {
    async fn record_finding(&self, finding: MonitorFinding) -> Result<()> {
        self.control
            .store
            .apply_change(self.id.task, TaskChange::RecordFinding { attempt: self.id.number, finding })
            .await
            .map(drop)
    }

    /// Returns how long to wait for the next look.
    async fn check_task(&mut self) -> Result<Duration> {
        let task = self.control.store.get_task(self.id.task).await?;
        if let Err(why) =
            require_owner_in_vc(&*self.control.store.directory().await?, &task.virtual_cluster, &task.owner)
        {
            return self
                .record_finding(MonitorFinding::OwnerLostAccess(why.to_string()))
                .await
                .map(|()| self.control.settings.probe_interval);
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

        let idle_timeout = ParsedSpec::parse_partial(task.spec.clone().unwrap_or_default())?.idle_timeout();
        let (earlier, signs) = (std::mem::replace(&mut self.last_probe_result, answer.clone().ok()), answer.ok());
        if let Some(idle_timeout) = idle_timeout {
            // Without an answer nobody knows what its kernels do.
            let stirs = signs.as_ref().is_none_or(|signs| signs.is_busy) || signs != earlier;
            let is_used = stirs | self.is_parent_job_active(&task).await? | self.activity.was_used_since_last_check();
            self.enforce_idle_timeout(&task, idle_timeout, is_used).await?;
        }
        let usual = self.control.settings.probe_interval.min(idle_timeout.unwrap_or(Duration::MAX) / 10);
        Ok(match self.consecutive_failures {
            0 => usual.max(MIN_PROBE_INTERVAL),
            // Most programs answer within a few seconds of their start.
            failures => backoff(2 * MIN_PROBE_INTERVAL, usual, failures / 20).max(MIN_PROBE_INTERVAL),
        })
    }

    /// A TensorBoard would go on showing what a job writes, also once that is no longer shared with its owner.
    async fn check_log_folder_access(&self, task: &Task) -> Result<()> {
        let owner = Caller::from_user_name(self.control.store.directory().await?, &task.owner);
        let mut theirs =
            task.log_folders.iter().filter(|folder| folder.job_owner != task.owner).filter_map(LogFolder::source_job);
        let Some(job) = theirs.find(|job| !owner.as_ref().is_ok_and(|owner| owner.authorize_read(job).is_ok())) else {
            return Ok(());
        };
        let cause = Cause::new(Reason::NotAllowed, format!("Its owner may no longer read job {}.", job.id));
        self.control.interrupt_attempt(self.id, cause).await
    }

    async fn probe(&self, task: &Task) -> Result<ProbedActivity, String> {
        // A shell has nothing that could stop answering.
        if task.kind() == TaskKind::Shell && task.ready {
            return Ok(ProbedActivity::default());
        }
        let replica = ReplicaHandle::in_latest_attempt(task, "").ok_or("it has no replica")?;
        let late = |_| Err(format!("no answer came within {}", format_duration(PROBE_TIMEOUT)));
        timeout(PROBE_TIMEOUT, self.control.prober.probe(task, &replica)).await.unwrap_or_else(late)
    }

    async fn enforce_start_deadline(&self, why: &str) -> Result<()> {
        let deadline = self.control.settings.start_deadline;
        if self.started_at.elapsed() >= deadline {
            let message = format!("It did not answer within {}: {why}. See its log.", format_duration(deadline));
            let cause = Cause::new(Reason::StartDeadline, message);
            self.control.interrupt_attempt(self.id, cause).await?;
        }
        Ok(())
    }

    /// Whether `task` is the own TensorBoard of a job that is queued or live.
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

    async fn enforce_idle_timeout(&mut self, task: &Task, idle_timeout: Duration, is_used: bool) -> Result<()> {
        if is_used {
            self.last_used_at = Instant::now();
        }
        let (unused, warning, now) =
            (self.last_used_at.elapsed(), IDLE_WARNING_PERIOD.min(idle_timeout / 2), Timestamp::now());
        match time::from_proto(task.idle_stop_time) {
            Some(_) if unused < idle_timeout - warning => self.record_finding(MonitorFinding::UsedAgain).await,
            Some(stop) if stop <= now => self.record_finding(MonitorFinding::IdleTimeoutExpired(idle_timeout)).await,
            None if unused >= idle_timeout - warning => {
                self.record_finding(MonitorFinding::IdleWarning(unused, time::saturating_add(now, warning))).await
            }
            _ => Ok(()),
        }
    }
}
