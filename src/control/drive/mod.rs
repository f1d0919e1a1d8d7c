//! Drives one task's live attempt: launch what is stored, store what is seen, enforce deadlines, leave nothing behind.

mod deadline;
mod launch;

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, stream};
use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{Control, Retry, Setback, attend, collect::Collectors, courier, expose};
use crate::{
    domain::{
        Error,
        id::{AttemptId, TaskId},
        lifecycle::{self, Change, Sighting},
        spec::Spec,
        time,
    },
    launcher::{Exposure, Handle},
    metrics::METRICS,
    proto::{Attempt, Replica, ReplicaState, Task, TaskKind, TaskState},
};

/// Calls to the launcher that one attempt has in flight.
const AT_ONCE: usize = 8;

/// The outcomes, in the order of `items`.
async fn each<T, F: Future>(items: Vec<T>, work: impl FnMut(T) -> F) -> Vec<F::Output> {
    stream::iter(items).map(work).buffered(AT_ONCE).collect().await
}

/// Runs until it is dropped.
pub async fn run(control: Arc<Control>, id: TaskId) {
    let turns = async {
        let (mut bell, mut retry) = (control.store.listen(Some(id)), Retry::default());
        loop {
            let turn = AssertUnwindSafe(drive(&control, id)).catch_unwind().await;
            match turn.unwrap_or_else(|_| Err(Error::internal("the driver panicked"))) {
                Ok(()) | Err(Error::NotFound(_)) => {
                    retry = Retry::default();
                    bell.rung().await
                }
                Err(error) => sleep(retry.after("drive a task", &error)).await,
            }
        }
    };
    turns.instrument(tracing::info_span!("task", %id)).await;
}

async fn drive(control: &Arc<Control>, id: TaskId) -> Result<(), Error> {
    let mut changed = control.store.listen(Some(id));
    let task = control.store.task(id).await?;
    let Some(attempt) = task.attempts.last().filter(|_| task.state().is_live()) else { return Ok(()) };
    let mut driver = Driver {
        control: control.clone(),
        id: AttemptId { task: id, number: attempt.number },
        handles: Handle::all(id, attempt),
        spec: Spec::parse_part(task.spec.clone().unwrap_or_default()).ok(),
        collectors: Collectors::default(),
        intent: None,
        courier: None,
        attendant: None,
        exposer: None,
        phase: (Phase::Launching, Instant::now()),
        refused: None,
        chief_succeeded_at: None,
        task,
    };
    let (mut news, mut retry) = (control.launcher.news().attempts.listen(driver.id), Retry::default());
    let mut nodes = control.launcher.capacity();
    while driver.task.runs(driver.id.number) {
        let wait = match driver.step().await {
            Ok(wait) => {
                retry = Retry::default();
                wait
            }
            Err(setback) => {
                // Recording a setback rings the bell too, so only a change of state cuts the wait short.
                let (until, state) = (Instant::now() + retry.after("drive a task", &setback), driver.task.state());
                while driver.task.state() == state && timeout_at(until, changed.rung()).await.is_ok() {
                    driver.reload().await;
                }
                Duration::ZERO
            }
        };
        tokio::select! {
            biased;
            () = changed.rung() => driver.reload().await,
            () = news.rung() => {}
            Ok(()) = nodes.changed(), if driver.task.state() == TaskState::Stopping => {}
            () = driver.collectors.one_finished() => {}
            () = sleep(wait) => driver.reload().await,
        }
    }
    Ok(())
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Phase {
    Launching,
    Signalled,
    Removing,
}

struct Driver {
    control: Arc<Control>,
    id: AttemptId,
    task: Task,
    handles: Vec<Handle>,
    spec: Option<Spec>,
    collectors: Collectors,
    /// With its definitions, while some replicas are still to be launched.
    intent: Option<Attempt>,
    /// Runs while the task is STARTING, if it needs one.
    courier: Option<AbortOnDropHandle<()>>,
    /// These two run while the task is RUNNING, if it needs them.
    attendant: Option<AbortOnDropHandle<()>>,
    exposer: Option<AbortOnDropHandle<()>>,
    /// Deadlines count from when this server began a phase: its own downtime is no replica's fault.
    phase: (Phase, Instant),
    /// Since when a replica has been `misplaced`.
    refused: Option<Instant>,
    /// Since when the job has only been waiting for its evaluator.
    chief_succeeded_at: Option<Instant>,
}

impl Drop for Driver {
    /// A create that timed out may land at any moment, also while nobody listens.
    fn drop(&mut self) {
        self.handles.drain(..).for_each(|replica| self.control.launcher.news().strays.add(replica));
    }
}

impl Driver {
    /// The collectors go on meanwhile.
    async fn reload(&mut self) {
        let mut retry = Retry::default();
        self.task = loop {
            match self.control.store.task(self.id.task).await {
                Ok(task) => break task,
                Err(Error::NotFound(_)) => break Task::default(),
                Err(error) => sleep(retry.after("read a task", &error)).await,
            }
        }
    }

    fn attempt(&self) -> Option<&Attempt> {
        self.task.attempts.last()
    }

    fn replicas(&self) -> impl Iterator<Item = (usize, &Replica, &Handle)> {
        let replicas = self.attempt().into_iter().flat_map(|attempt| &attempt.replicas);
        replicas.zip(&self.handles).enumerate().map(|(position, (replica, handle))| (position, replica, handle))
    }

    fn unended(&self) -> Vec<(usize, Handle)> {
        let unended = self.replicas().filter(|(_, replica, _)| replica.state() != ReplicaState::Exited);
        unended.map(|(position, _, handle)| (position, handle.clone())).collect()
    }

    /// Returns how long nothing needs doing, unless there is news.
    async fn step(&mut self) -> Result<Duration, Setback> {
        let overdue = self.time_left().is_zero();
        let launched = self.launch().await;
        if launched.is_ok() {
            self.observe(overdue).await?;
        }
        self.refused = self.misplaced().map(|_| self.refused.unwrap_or_else(Instant::now));
        if self.task.has_chief_succeeded() {
            self.chief_succeeded_at.get_or_insert_with(Instant::now);
        }
        if overdue && self.time_left().is_zero() {
            self.expire().await?;
        }
        let has_more = launched?;
        self.keep_company();
        if self.task.state() == TaskState::Stopping {
            self.stop().await?;
        }
        Ok(if has_more { Duration::ZERO } else { self.time_left() })
    }

    fn keep_company(&mut self) {
        fn keep(
            slot: &mut Option<AbortOnDropHandle<()>>,
            needed: bool,
            work: impl Future<Output = ()> + Send + 'static,
        ) {
            *slot = needed
                .then(|| slot.take().unwrap_or_else(|| AbortOnDropHandle::new(tokio::spawn(work.in_current_span()))));
        }
        let (runs, control) = (self.task.state() == TaskState::Running, || self.control.clone());
        let starts = self.task.state() == TaskState::Starting;
        keep(&mut self.courier, starts && courier::is_needed(&self.task), courier::run(control(), self.id));
        keep(&mut self.attendant, runs && self.task.kind() != TaskKind::Job, attend::run(control(), self.id));
        keep(&mut self.exposer, runs && !Exposure::all(&self.task).is_empty(), expose::run(control(), self.id));
    }

    /// Writes only what changes the task: most news is none.
    async fn commit(&mut self, change: Change) -> Result<(), Error> {
        let mut changed = self.task.clone();
        lifecycle::apply(&mut changed, change.clone(), self.control.settings.retry_rules(), Timestamp::now())?;
        if changed != self.task {
            let before = std::mem::replace(&mut self.task, self.control.store.apply(self.id.task, change).await?);
            let admitted = time::from_proto(self.attempt().and_then(|attempt| attempt.create_time));
            let has_started =
                before.state() == TaskState::Starting && self.attempt().is_some_and(|it| it.start_time.is_some());
            if let Some(admitted) = admitted.filter(|_| has_started) {
                METRICS.launch_times.observe(time::until(Timestamp::now(), admitted).as_secs_f64());
            }
        }
        Ok(())
    }

    async fn record(&mut self, sightings: Vec<(usize, Sighting)>) -> Result<(), Error> {
        self.commit(Change::Observe { attempt: self.id.number, sightings }).await
    }

    /// The outcome and the whole log are stored before anything is removed.
    async fn stop(&mut self) -> Result<(), Setback> {
        self.abandon_unreachable_replicas().await?;
        let unended = self.unended();
        if self.phase.0 == Phase::Launching {
            let launcher = &self.control.launcher;
            let stop = |(_, handle)| async move { launcher.stop(&handle).await };
            each(unended.clone(), stop).await.into_iter().collect::<Result<(), _>>()?;
            for (handle, exposure) in Exposure::all(&self.task) {
                self.control.launcher.conceal(&handle, &exposure).await?;
            }
            self.phase = (Phase::Signalled, Instant::now());
        }
        if !unended.is_empty() || !self.collectors.is_done() {
            return Ok(());
        }
        let launcher = &self.control.launcher;
        let removed = each(self.handles.clone(), |handle| async move { launcher.remove(&handle, false).await }).await;
        let gone = removed.into_iter().try_fold(true, |all, gone| gone.map(|gone| all && gone))?;
        if self.phase.0 == Phase::Signalled {
            self.phase = (Phase::Removing, Instant::now());
        }
        if gone {
            if let [first, _, ..] = self.handles.as_slice() {
                self.control.launcher.disperse(first).await?;
            }
            self.commit(Change::Release { attempt: self.id.number }).await?;
        }
        Ok(())
    }
}
