//! Drives one task's live attempt: launch what is stored, store what is seen, enforce deadlines, leave nothing behind.

pub(crate) mod checkpoint_resume;
pub(crate) mod code_delivery;
mod deadlines;
pub(crate) mod exposed_ports;
mod launch;
pub(crate) mod log_collector;
pub(crate) mod probes_and_idle;

use std::{panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, stream};
use jiff::Timestamp;
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{ControlLoopError, Controller, RetryBackoff};
use crate::{
    domain::{
        Error,
        base::{
            id::{AttemptId, TaskId},
            time,
        },
        lifecycle,
        lifecycle::{ReplicaObservation, TaskChange},
        spec::ParsedSpec,
    },
    launcher::{ExposedPort, ReplicaHandle},
    metrics::METRICS,
    proto::{Attempt, Replica, ReplicaState, Task, TaskKind, TaskState},
};
use log_collector::LogCollectors;

/// Calls to the launcher that one attempt has in flight.
const CONCURRENT_LAUNCHER_CALLS: usize = 8;

/// The outcomes, in the order of `items`.
async fn map_concurrently<T, F: Future>(items: Vec<T>, work: impl FnMut(T) -> F) -> Vec<F::Output> {
    stream::iter(items).map(work).buffered(CONCURRENT_LAUNCHER_CALLS).collect().await
}

/// Runs until it is dropped.
pub async fn run(control: Arc<Controller>, id: TaskId) {
    let turns = async {
        let (mut bell, mut retry) = (control.store.subscribe_to_task_changes(Some(id)), RetryBackoff::default());
        loop {
            let turn = AssertUnwindSafe(reconcile_live_attempt(&control, id)).catch_unwind().await;
            match turn.unwrap_or_else(|_| Err(Error::internal("the driver panicked"))) {
                Ok(()) | Err(Error::NotFound(_)) => {
                    retry = RetryBackoff::default();
                    bell.notified().await
                }
                Err(error) => sleep(retry.delay_after_failure("drive a task", &error)).await,
            }
        }
    };
    turns.instrument(tracing::info_span!("task", %id)).await;
}

async fn reconcile_live_attempt(control: &Arc<Controller>, id: TaskId) -> Result<(), Error> {
    let mut changed = control.store.subscribe_to_task_changes(Some(id));
    let task = control.store.get_task(id).await?;
    let Some(attempt) = task.attempts.last().filter(|_| task.state().is_live()) else { return Ok(()) };
    let mut driver = AttemptReconciler {
        control: control.clone(),
        id: AttemptId { task: id, number: attempt.number },
        handles: ReplicaHandle::all_in_attempt(id, attempt),
        spec: ParsedSpec::parse_partial(task.spec.clone().unwrap_or_default()).ok(),
        log_collectors: LogCollectors::default(),
        intent: None,
        delivery_loop: None,
        probe_loop: None,
        port_exposure_loop: None,
        phase: (ReconcilerPhase::Launching, Instant::now()),
        misplaced_since: None,
        chief_succeeded_at: None,
        task,
    };
    let (mut news, mut retry) =
        (control.launcher.notifications().attempt_changes.subscribe(driver.id), RetryBackoff::default());
    let mut nodes = control.launcher.capacity();
    while driver.task.is_live_attempt(driver.id.number) {
        let wait = match driver.reconcile_once().await {
            Ok(wait) => {
                retry = RetryBackoff::default();
                wait
            }
            Err(setback) => {
                // Recording a setback rings the bell too, so only a change of state cuts the wait short.
                let (until, state) =
                    (Instant::now() + retry.delay_after_failure("drive a task", &setback), driver.task.state());
                while driver.task.state() == state && timeout_at(until, changed.notified()).await.is_ok() {
                    driver.reload_task().await;
                }
                Duration::ZERO
            }
        };
        tokio::select! {
            biased;
            () = changed.notified() => driver.reload_task().await,
            () = news.notified() => {}
            Ok(()) = nodes.changed(), if driver.task.state() == TaskState::Stopping => {}
            () = driver.log_collectors.wait_for_any_to_finish() => {}
            () = sleep(wait) => driver.reload_task().await,
        }
    }
    Ok(())
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum ReconcilerPhase {
    Launching,
    StopSignalled,
    Removing,
}

struct AttemptReconciler {
    control: Arc<Controller>,
    id: AttemptId,
    task: Task,
    handles: Vec<ReplicaHandle>,
    spec: Option<ParsedSpec>,
    log_collectors: LogCollectors,
    /// With its definitions, while some replicas are still to be launched.
    intent: Option<Attempt>,
    /// Runs while the task is STARTING, if it needs one.
    delivery_loop: Option<AbortOnDropHandle<()>>,
    /// These two run while the task is RUNNING, if it needs them.
    probe_loop: Option<AbortOnDropHandle<()>>,
    port_exposure_loop: Option<AbortOnDropHandle<()>>,
    /// Deadlines count from when this server began a phase: its own downtime is no replica's fault.
    phase: (ReconcilerPhase, Instant),
    /// Since when a replica has been `misplaced`.
    misplaced_since: Option<Instant>,
    /// Since when the job has only been waiting for its evaluator.
    chief_succeeded_at: Option<Instant>,
}

impl Drop for AttemptReconciler {
    /// A create that timed out may land at any moment, also while nobody listens.
    fn drop(&mut self) {
        self.handles.drain(..).for_each(|replica| self.control.launcher.notifications().possible_orphans.add(replica));
    }
}

impl AttemptReconciler {
    /// The collectors go on meanwhile.
    async fn reload_task(&mut self) {
        let mut retry = RetryBackoff::default();
        self.task = loop {
            match self.control.store.get_task(self.id.task).await {
                Ok(task) => break task,
                Err(Error::NotFound(_)) => break Task::default(),
                Err(error) => sleep(retry.delay_after_failure("read a task", &error)).await,
            }
        }
    }

    fn attempt(&self) -> Option<&Attempt> {
        self.task.attempts.last()
    }

    fn replicas(&self) -> impl Iterator<Item = (usize, &Replica, &ReplicaHandle)> {
        let replicas = self.attempt().into_iter().flat_map(|attempt| &attempt.replicas);
        replicas.zip(&self.handles).enumerate().map(|(position, (replica, handle))| (position, replica, handle))
    }

    fn unexited_replicas(&self) -> Vec<(usize, ReplicaHandle)> {
        let unended = self.replicas().filter(|(_, replica, _)| replica.state() != ReplicaState::Exited);
        unended.map(|(position, _, handle)| (position, handle.clone())).collect()
    }

    /// Returns how long nothing needs doing, unless there is news.
    async fn reconcile_once(&mut self) -> Result<Duration, ControlLoopError> {
        let overdue = self.time_until_deadline().is_zero();
        let launched = self.launch_pending_replicas().await;
        if launched.is_ok() {
            self.observe_replicas(overdue).await?;
        }
        self.misplaced_since = self.misplaced_replica().map(|_| self.misplaced_since.unwrap_or_else(Instant::now));
        if self.task.has_chief_succeeded() {
            self.chief_succeeded_at.get_or_insert_with(Instant::now);
        }
        if overdue && self.time_until_deadline().is_zero() {
            self.handle_missed_deadline().await?;
        }
        let has_more = launched?;
        self.sync_background_loops();
        if self.task.state() == TaskState::Stopping {
            self.stop_and_remove_replicas().await?;
        }
        Ok(if has_more { Duration::ZERO } else { self.time_until_deadline() })
    }

    fn sync_background_loops(&mut self) {
        fn spawn_or_abort(
            slot: &mut Option<AbortOnDropHandle<()>>,
            needed: bool,
            work: impl Future<Output = ()> + Send + 'static,
        ) {
            *slot = needed
                .then(|| slot.take().unwrap_or_else(|| AbortOnDropHandle::new(tokio::spawn(work.in_current_span()))));
        }
        let (runs, control) = (self.task.state() == TaskState::Running, || self.control.clone());
        let starts = self.task.state() == TaskState::Starting;
        spawn_or_abort(
            &mut self.delivery_loop,
            starts && code_delivery::needs_delivery(&self.task),
            code_delivery::run(control(), self.id),
        );
        spawn_or_abort(
            &mut self.probe_loop,
            runs && self.task.kind() != TaskKind::Job,
            probes_and_idle::run(control(), self.id),
        );
        spawn_or_abort(
            &mut self.port_exposure_loop,
            runs && !ExposedPort::all_in_latest_attempt(&self.task).is_empty(),
            exposed_ports::run(control(), self.id),
        );
    }

    /// Writes only what changes the task: most news is none.
    async fn commit_change(&mut self, change: TaskChange) -> Result<(), Error> {
        let mut changed = self.task.clone();
        lifecycle::apply(&mut changed, change.clone(), self.control.settings.retry_rules(), Timestamp::now())?;
        if changed != self.task {
            let before =
                std::mem::replace(&mut self.task, self.control.store.apply_change(self.id.task, change).await?);
            let admitted = time::from_proto(self.attempt().and_then(|attempt| attempt.create_time));
            let has_started =
                before.state() == TaskState::Starting && self.attempt().is_some_and(|it| it.start_time.is_some());
            if let Some(admitted) = admitted.filter(|_| has_started) {
                METRICS.launch_durations.observe(time::duration_until(Timestamp::now(), admitted).as_secs_f64());
            }
        }
        Ok(())
    }

    async fn record_observations(&mut self, sightings: Vec<(usize, ReplicaObservation)>) -> Result<(), Error> {
        self.commit_change(TaskChange::Observe { attempt: self.id.number, observations: sightings }).await
    }

    /// The outcome and the whole log are stored before anything is removed.
    async fn stop_and_remove_replicas(&mut self) -> Result<(), ControlLoopError> {
        self.abandon_unreachable_replicas().await?;
        let unended = self.unexited_replicas();
        if self.phase.0 == ReconcilerPhase::Launching {
            let launcher = &self.control.launcher;
            let stop = |(_, handle)| async move { launcher.stop_replica(&handle).await };
            map_concurrently(unended.clone(), stop).await.into_iter().collect::<Result<(), _>>()?;
            for (handle, exposure) in ExposedPort::all_in_latest_attempt(&self.task) {
                self.control.launcher.unexpose(&handle, &exposure).await?;
            }
            self.phase = (ReconcilerPhase::StopSignalled, Instant::now());
        }
        if !unended.is_empty() || !self.log_collectors.is_done() {
            return Ok(());
        }
        let launcher = &self.control.launcher;
        let removed =
            map_concurrently(
                self.handles.clone(),
                |handle| async move { launcher.remove_replica(&handle, false).await },
            )
            .await;
        let gone = removed.into_iter().try_fold(true, |all, gone| gone.map(|gone| all && gone))?;
        if self.phase.0 == ReconcilerPhase::StopSignalled {
            self.phase = (ReconcilerPhase::Removing, Instant::now());
        }
        if gone {
            if let [first, _, ..] = self.handles.as_slice() {
                self.control.launcher.delete_peer_service(first).await?;
            }
            self.commit_change(TaskChange::ReleaseAttempt { attempt: self.id.number }).await?;
        }
        Ok(())
    }
}
