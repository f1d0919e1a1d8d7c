//! Looks after a notebook, a shell or a TensorBoard while it runs: whether it answers, and whether anyone uses it.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;
use tokio::time::{Instant, timeout};

use super::{Control, Retry};
use crate::{
    domain::{
        Error, Result,
        access::Caller,
        id::AttemptId,
        lifecycle::{Cause, Change, Finding},
        spec::Spec,
        supplies::standing,
        time::{self, backoff, format_duration},
    },
    launcher::{Handle, Signs},
    proto::{LogFolder, Reason, Task, TaskKind, TaskState},
    store::Presence,
};

const PROBE_TIMEOUT: Duration = Duration::from_secs(10);
/// Failures in a row that end readiness.
const MAX_FAILURES: u32 = 3;
/// How long before an idle task is stopped it is warned, unless its timeout is short.
const WARNING: Duration = Duration::from_secs(5 * 60);
const SHORTEST_WAIT: Duration = Duration::from_millis(100);

struct Attendant {
    control: Arc<Control>,
    id: AttemptId,
    presence: Arc<Presence>,
    began: Instant,
    last_used: Instant,
    /// Of the last probe, if it was answered.
    signs: Option<Signs>,
    failures: u32,
}

/// Runs until it is dropped.
pub async fn run(control: Arc<Control>, id: AttemptId) {
    let (presence, began, mut retry) = (control.store.presence(id.task), Instant::now(), Retry::default());
    let mut directories = control.store.watch_directory();
    let mut attendant = Attendant { control, id, presence, began, last_used: began, signs: None, failures: 0 };
    loop {
        let wait = attendant.look().await.inspect(|_| retry = Retry::default());
        let _ =
            timeout(wait.unwrap_or_else(|error| retry.after("look after a task", &error)), directories.changed()).await;
    }
}

impl Attendant {
    async fn note(&self, finding: Finding) -> Result<()> {
        self.control.store.apply(self.id.task, Change::Note { attempt: self.id.number, finding }).await.map(drop)
    }

    /// Returns how long to wait for the next look.
    async fn look(&mut self) -> Result<Duration> {
        let task = self.control.store.task(self.id.task).await?;
        if let Err(why) = standing(&*self.control.store.directory().await?, &task.virtual_cluster, &task.owner) {
            return self.note(Finding::OwnerLeft(why.to_string())).await.map(|()| self.control.settings.probe_interval);
        }
        self.check_sources(&task).await?;
        let answer = self.probe(&task).await;
        self.failures = if answer.is_ok() { 0 } else { self.failures.saturating_add(1) };
        match &answer {
            Ok(_) if !task.ready => self.note(Finding::Answers).await?,
            Err(why) if task.ready && self.failures >= MAX_FAILURES => self.note(Finding::Silent(why.clone())).await?,
            Err(why) if task.attempts.iter().all(|attempt| attempt.ready_time.is_none()) => self.give_up(why).await?,
            _ => {}
        }

        let idle_timeout = Spec::parse_part(task.spec.clone().unwrap_or_default())?.idle_timeout();
        let (earlier, signs) = (std::mem::replace(&mut self.signs, answer.clone().ok()), answer.ok());
        if let Some(idle_timeout) = idle_timeout {
            // Without an answer nobody knows what its kernels do.
            let stirs = signs.as_ref().is_none_or(|signs| signs.busy) || signs != earlier;
            let is_used = stirs | self.job_goes_on(&task).await? | self.presence.was_used();
            self.count_idleness(&task, idle_timeout, is_used).await?;
        }
        let usual = self.control.settings.probe_interval.min(idle_timeout.unwrap_or(Duration::MAX) / 10);
        Ok(match self.failures {
            0 => usual.max(SHORTEST_WAIT),
            // Most programs answer within a few seconds of their start.
            failures => backoff(2 * SHORTEST_WAIT, usual, failures / 20).max(SHORTEST_WAIT),
        })
    }

    /// A TensorBoard would go on showing what a job writes, also once that is no longer shared with its owner.
    async fn check_sources(&self, task: &Task) -> Result<()> {
        let owner = Caller::named(self.control.store.directory().await?, &task.owner);
        let mut theirs =
            task.log_folders.iter().filter(|folder| folder.job_owner != task.owner).filter_map(LogFolder::job);
        let Some(job) = theirs.find(|job| !owner.as_ref().is_ok_and(|owner| owner.may_read(job).is_ok())) else {
            return Ok(());
        };
        let cause = Cause::new(Reason::NotAllowed, format!("Its owner may no longer read job {}.", job.id));
        self.control.interrupt(self.id, cause).await
    }

    async fn probe(&self, task: &Task) -> Result<Signs, String> {
        // A shell has nothing that could stop answering.
        if task.kind() == TaskKind::Shell && task.ready {
            return Ok(Signs::default());
        }
        let replica = Handle::of(task, "").ok_or("it has no replica")?;
        let late = |_| Err(format!("no answer came within {}", format_duration(PROBE_TIMEOUT)));
        timeout(PROBE_TIMEOUT, self.control.prober.probe(task, &replica)).await.unwrap_or_else(late)
    }

    async fn give_up(&self, why: &str) -> Result<()> {
        let deadline = self.control.settings.start_deadline;
        if self.began.elapsed() >= deadline {
            let message = format!("It did not answer within {}: {why}. See its log.", format_duration(deadline));
            let cause = Cause::new(Reason::StartDeadline, message);
            self.control.interrupt(self.id, cause).await?;
        }
        Ok(())
    }

    /// Whether `task` is the own TensorBoard of a job that is queued or live.
    async fn job_goes_on(&self, task: &Task) -> Result<bool> {
        let parent = task.parent_id.parse().ok().filter(|_| task.kind() == TaskKind::Tensorboard);
        let Some(parent) = parent else { return Ok(false) };
        match self.control.store.task(parent).await {
            Err(Error::NotFound(_)) => Ok(false),
            job => job.map(|job| {
                job.tensorboard_id == task.id && (job.state() == TaskState::Queued || job.state().is_live())
            }),
        }
    }

    async fn count_idleness(&mut self, task: &Task, idle_timeout: Duration, is_used: bool) -> Result<()> {
        if is_used {
            self.last_used = Instant::now();
        }
        let (unused, warning, now) = (self.last_used.elapsed(), WARNING.min(idle_timeout / 2), Timestamp::now());
        match time::from_proto(task.idle_stop_time) {
            Some(_) if unused < idle_timeout - warning => self.note(Finding::UsedAgain).await,
            Some(stop) if stop <= now => self.note(Finding::Expired(idle_timeout)).await,
            None if unused >= idle_timeout - warning => {
                self.note(Finding::Idle(unused, time::after(now, warning))).await
            }
            _ => Ok(()),
        }
    }
}
