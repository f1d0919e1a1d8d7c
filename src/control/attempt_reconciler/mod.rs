//! The attempt reconciler takes one task's live attempt from admission until its last replica is gone. An attempt is
//! one run of a task, and is live while it is starting, running or stopping.
//!
//! The server may crash between any two steps, and a call to the launcher may time out and still take effect. So the
//! reconciler does not follow a fixed sequence of steps. Each pass compares the stored attempt with what the launcher
//! reports, and takes the next step: it creates missing replicas, stores what it observes, enforces deadlines, or stops
//! and removes replicas. Every step can be repeated, so a new leader simply starts a new reconciler.
//!
//! For example, a job of 4 replicas is admitted, and the server crashes after it has created 2 of them. The next
//! reconciler finds all 4 still stored as pending, and starts all 4, which adopts the 2 that exist. Later a replica
//! fails, and storing that observation moves the task to STOPPING. The reconciler signals the other 3, waits until they
//! have exited and all 4 logs are stored, and removes the replicas. Only then does it release the attempt's GPUs.
//!
//! The reconciler does not decide what an observation means for the task. `domain::lifecycle` does that.

pub(crate) mod checkpoint_resume;
pub(crate) mod code_delivery;
mod deadlines;
mod early_stopping;
pub(crate) mod exposed_ports;
mod launch;
pub(crate) mod log_collector;
pub(crate) mod probes_and_idle;
mod stall_monitor;

use std::{collections::HashSet, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures::{FutureExt, StreamExt, stream};
use tokio::time::{Instant, sleep, timeout_at};
use tokio_util::task::AbortOnDropHandle;
use tracing::Instrument;

use super::{ControlLoopError, Controller, RetryBackoff, node_health};
use crate::{
    clock,
    domain::{
        Error,
        artifacts::early_stopping::EarlyStoppingRule,
        base::{
            id::{AttemptId, TaskId},
            time,
        },
        lifecycle,
        lifecycle::{ReplicaObservation, TaskChange},
    },
    launcher::{ExposedPort, ReplicaHandle},
    metrics::METRICS,
    proto::{Attempt, Replica, ReplicaState, Task, TaskKind, TaskState},
};
use deadlines::SpecTimeLimits;
use log_collector::LogCollectors;

/// How many calls to the launcher one attempt has in flight at once.
const CONCURRENT_LAUNCHER_CALLS: usize = 8;

/// Runs `work` on several items at once, and returns the outcomes in the order of `items`.
async fn map_concurrently<T, F: Future>(items: Vec<T>, work: impl FnMut(T) -> F) -> Vec<F::Output> {
    stream::iter(items).map(work).buffered(CONCURRENT_LAUNCHER_CALLS).collect().await
}

/// Reconciles each live attempt of a task in turn, and starts again after an error or a panic. Runs until it is
/// dropped.
pub async fn run(control: Arc<Controller>, id: TaskId) {
    let reconcile_attempts = async {
        let mut task_changes = control.store.subscribe_to_task_changes(Some(id));
        let mut retry = RetryBackoff::default();
        loop {
            let outcome = AssertUnwindSafe(reconcile_live_attempt(&control, id)).catch_unwind().await;
            match outcome.unwrap_or_else(|_| Err(Error::internal("the attempt reconciler panicked"))) {
                Ok(()) | Err(Error::NotFound(_)) => {
                    retry = RetryBackoff::default();
                    task_changes.notified().await
                }
                Err(error) => sleep(retry.delay_after_failure("reconcile a task's attempt", &error)).await,
            }
        }
    };
    reconcile_attempts.instrument(tracing::info_span!("task", %id)).await;
}

/// Reconciles the task's live attempt, if it has one, until that attempt is no longer live.
async fn reconcile_live_attempt(control: &Arc<Controller>, id: TaskId) -> Result<(), Error> {
    let mut task_changes = control.store.subscribe_to_task_changes(Some(id));
    // A reconciler spends its life waiting in this function. The steps are boxed, so that their large futures take no
    // memory meanwhile.
    let Some(mut reconciler) = Box::pin(AttemptReconciler::for_live_attempt(control, id)).await? else { return Ok(()) };
    let mut replica_changes = control.launcher.notifications().attempt_changes.subscribe(reconciler.id);
    let mut retry = RetryBackoff::default();
    let mut node_changes = control.launcher.capacity();

    while reconciler.task.is_live_attempt(reconciler.id.number) {
        let wait = match Box::pin(reconciler.reconcile_once()).await {
            Ok(wait) => {
                retry = RetryBackoff::default();
                wait
            }
            Err(error) => {
                // A failed pass may store its error in the task, and that write notifies this loop too. So the delay is
                // cut short only if the task's state changes.
                let retry_at = Instant::now() + retry.delay_after_failure("reconcile a task's attempt", &error);
                let state = reconciler.task.state();
                while reconciler.task.state() == state && timeout_at(retry_at, task_changes.notified()).await.is_ok() {
                    Box::pin(reconciler.reload_task()).await;
                }
                Duration::ZERO
            }
        };
        tokio::select! {
            biased;
            () = task_changes.notified() => Box::pin(reconciler.reload_task()).await,
            () = replica_changes.notified() => {}
            Ok(()) = node_changes.changed(), if reconciler.task.state() == TaskState::Stopping => {}
            () = reconciler.log_collectors.wait_for_all_to_finish() => {}
            () = sleep(wait) => Box::pin(reconciler.reload_task()).await,
        }
    }
    Ok(())
}

/// How far this reconciler has come with stopping the attempt. The phase is not stored, so a new reconciler repeats the
/// steps.
#[derive(Debug, Clone, Copy, PartialEq)]
enum ReconcilerPhase {
    /// The replicas have not been told to stop. They are starting or running.
    BeforeStop,
    /// The replicas have been told to stop.
    StopSignalled,
    /// The replicas have exited, their logs are stored, and the launcher has been told to remove them.
    Removing,
}

/// What the reconciler keeps in memory about one live attempt.
struct AttemptReconciler {
    control: Arc<Controller>,
    id: AttemptId,
    /// The task as it was last read from the store or written to it.
    task: Task,
    /// The handle of each replica, in the order of the attempt's replicas.
    handles: Vec<ReplicaHandle>,
    /// The positions in `handles` of the replicas that the launcher has reported as gone.
    removed_positions: HashSet<usize>,
    time_limits: SpecTimeLimits,
    log_collectors: LogCollectors,
    /// The attempt as it was admitted, with its replicas' definitions. It is kept only while replicas remain to launch.
    /// The box keeps the field small after that.
    admitted_attempt: Option<Box<Attempt>>,
    /// The `code_delivery` loop, which runs while the task is STARTING if the task needs it.
    delivery_loop: Option<AbortOnDropHandle<()>>,
    /// The `probes_and_idle` loop, which runs while a task that is not a job is RUNNING.
    probe_loop: Option<AbortOnDropHandle<()>>,
    /// The `exposed_ports` loop, which runs while a task that exposes ports is RUNNING.
    port_exposure_loop: Option<AbortOnDropHandle<()>>,
    /// The `early_stopping` loop, which runs while a trial of a search with early stopping is RUNNING.
    early_stopping_loop: Option<AbortOnDropHandle<()>>,
    /// The `stall_monitor` loop, which runs while a job with a `stall_timeout` is RUNNING.
    stall_loop: Option<AbortOnDropHandle<()>>,
    phase: ReconcilerPhase,
    /// When this server began the phase. Deadlines count from this time, because a server's downtime is no replica's
    /// fault.
    phase_started_at: Instant,
    /// Since when Kubernetes has been unable to place a replica on the node that the replica is pinned to. It is `None`
    /// while there is no such replica.
    unplaceable_since: Option<Instant>,
    /// When the job's chief replica was first seen to have succeeded. Since then the job has only been waiting for its
    /// evaluator replica.
    chief_succeeded_at: Option<Instant>,
    /// Whether the attempt's outcome has been counted in the metrics, and taken as evidence about its nodes.
    has_recorded_outcome: bool,
}

impl Drop for AttemptReconciler {
    /// Hands the replicas to the garbage collector, because a call to create a replica may time out and still take
    /// effect after the reconciler has gone.
    fn drop(&mut self) {
        for replica in self.handles.drain(..) {
            self.control.launcher.notifications().possible_orphans.add(replica);
        }
    }
}

impl AttemptReconciler {
    /// Reads the task, and returns a reconciler for its live attempt. Returns `None` if the task has no live attempt.
    async fn for_live_attempt(control: &Arc<Controller>, id: TaskId) -> Result<Option<Box<Self>>, Error> {
        let task = control.store.get_task(id).await?;
        let Some(attempt) = task.attempts.last().filter(|_| task.state().is_live()) else { return Ok(None) };
        Ok(Some(Box::new(Self {
            control: control.clone(),
            id: AttemptId { task: id, number: attempt.number },
            handles: ReplicaHandle::all_in_attempt(id, attempt),
            removed_positions: HashSet::new(),
            time_limits: SpecTimeLimits::from_task(&task),
            log_collectors: LogCollectors::default(),
            admitted_attempt: None,
            delivery_loop: None,
            probe_loop: None,
            port_exposure_loop: None,
            early_stopping_loop: None,
            stall_loop: None,
            phase: ReconcilerPhase::BeforeStop,
            phase_started_at: Instant::now(),
            unplaceable_since: None,
            chief_succeeded_at: None,
            has_recorded_outcome: false,
            task,
        })))
    }

    /// Reads the task again. It retries instead of failing, so that the log collectors keep running meanwhile.
    async fn reload_task(&mut self) {
        let mut retry = RetryBackoff::default();
        let task = loop {
            match self.control.store.get_task(self.id.task).await {
                Ok(task) => break task,
                Err(Error::NotFound(_)) => break Task::default(),
                Err(error) => sleep(retry.delay_after_failure("read a task", &error)).await,
            }
        };
        self.set_task(task);
    }

    /// Keeps a newer version of the task, whose spec a user may have updated.
    fn set_task(&mut self, task: Task) {
        if task.spec != self.task.spec {
            let time_limits = SpecTimeLimits::from_task(&task);
            if time_limits.stall_timeout != self.time_limits.stall_timeout {
                self.stall_loop = None;
            }
            self.time_limits = time_limits;
        }
        self.task = task;
    }

    /// The task's latest attempt.
    fn attempt(&self) -> Option<&Attempt> {
        self.task.attempts.last()
    }

    /// Each replica's position in the attempt, its stored state, and its handle.
    fn replicas(&self) -> impl Iterator<Item = (usize, &Replica, &ReplicaHandle)> {
        let replicas = self.attempt().into_iter().flat_map(|attempt| &attempt.replicas);
        replicas.zip(&self.handles).enumerate().map(|(position, (replica, handle))| (position, replica, handle))
    }

    /// The position and the handle of each replica that is not stored as exited.
    fn unexited_replicas(&self) -> Vec<(usize, ReplicaHandle)> {
        let unexited = self.replicas().filter(|(_, replica, _)| replica.state() != ReplicaState::Exited);
        unexited.map(|(position, _, handle)| (position, handle.clone())).collect()
    }

    /// Enters a phase, or enters the current phase again, and starts the phase's deadline anew.
    fn begin_phase(&mut self, phase: ReconcilerPhase) {
        self.phase = phase;
        self.phase_started_at = Instant::now();
    }

    /// Makes one pass: it launches and observes replicas, enforces deadlines, and takes a stopping attempt further.
    /// Returns how long to wait for the next pass if nothing changes.
    async fn reconcile_once(&mut self) -> Result<Duration, ControlLoopError> {
        // A deadline is enforced only if it had expired before this pass began. Such a pass bypasses the launcher's
        // cache, so that no attempt is ended on stale observations.
        let is_overdue = self.time_until_deadline().is_zero();
        let launch_outcome = self.launch_pending_replicas().await;
        if launch_outcome.is_ok() {
            self.observe_replicas(is_overdue).await?;
        }

        self.unplaceable_since =
            self.unplaceable_pinned_replica().map(|_| self.unplaceable_since.unwrap_or_else(Instant::now));
        if self.task.has_chief_succeeded() {
            self.chief_succeeded_at.get_or_insert_with(Instant::now);
        }
        if is_overdue && self.time_until_deadline().is_zero() {
            self.handle_missed_deadline().await?;
        }
        // A launch error is returned only now, so that the start deadline also ends an attempt that never launches.
        let has_more_to_launch = launch_outcome?;

        self.sync_background_loops();
        if self.task.state() == TaskState::Stopping {
            self.stop_and_remove_replicas().await?;
        }
        Ok(if has_more_to_launch { Duration::ZERO } else { self.time_until_deadline() })
    }

    /// Starts the background loops that the task needs in its current state, and stops the others.
    fn sync_background_loops(&mut self) {
        fn spawn_or_abort(
            handle: &mut Option<AbortOnDropHandle<()>>,
            is_needed: bool,
            work: impl Future<Output = ()> + Send + 'static,
        ) {
            if !is_needed {
                *handle = None;
            } else if handle.is_none() {
                *handle = Some(AbortOnDropHandle::new(tokio::spawn(work.in_current_span())));
            }
        }

        let is_starting = self.task.state() == TaskState::Starting;
        let is_running = self.task.state() == TaskState::Running;
        spawn_or_abort(
            &mut self.delivery_loop,
            is_starting && code_delivery::needs_delivery(&self.task),
            code_delivery::run(self.control.clone(), self.id),
        );
        spawn_or_abort(
            &mut self.probe_loop,
            is_running && self.task.kind() != TaskKind::Job,
            probes_and_idle::run(self.control.clone(), self.id),
        );
        spawn_or_abort(
            &mut self.port_exposure_loop,
            is_running && !ExposedPort::all_in_latest_attempt(&self.task).is_empty(),
            exposed_ports::run(self.control.clone(), self.id),
        );
        spawn_or_abort(
            &mut self.early_stopping_loop,
            is_running && EarlyStoppingRule::for_trial(&self.task).is_some(),
            early_stopping::run(self.control.clone(), self.id.task),
        );
        let stall_timeout = self.time_limits.stall_timeout;
        spawn_or_abort(
            &mut self.stall_loop,
            is_running && stall_timeout.is_some() && !self.task.is_exempt_from_stall_timeout(),
            stall_monitor::run(self.control.clone(), self.id, stall_timeout.unwrap_or_default()),
        );
    }

    /// Stores a change. Most observations change nothing, so the change is first tried on a copy of the task, and is
    /// written only if it makes a difference.
    async fn commit_change(&mut self, change: TaskChange) -> Result<(), Error> {
        let mut changed = self.task.clone();
        lifecycle::apply(&mut changed, change.clone(), self.control.settings.retry_policy(), clock::now())?;
        if changed == self.task {
            return Ok(());
        }

        let was_starting = self.task.state() == TaskState::Starting;
        let task = self.control.store.apply_change(self.id.task, change).await?;
        self.set_task(task);
        if was_starting
            && let Some(attempt) = self.attempt()
            && attempt.start_time.is_some()
            && let Some(admitted_at) = time::from_proto(attempt.create_time)
        {
            METRICS.launch_durations.observe(time::duration_until(clock::now(), admitted_at).as_secs_f64());
        }
        Ok(())
    }

    /// Stores observations, each of which comes with its replica's position in the attempt.
    async fn record_observations(&mut self, observations: Vec<(usize, ReplicaObservation)>) -> Result<(), Error> {
        self.commit_change(TaskChange::Observe { attempt: self.id.number, observations }).await
    }

    /// Takes a stopping attempt as far as it can go now: it signals the replicas, removes them, and releases the
    /// attempt's resources. A reachable replica is removed only once the outcomes and the whole logs of all replicas
    /// are stored.
    async fn stop_and_remove_replicas(&mut self) -> Result<(), ControlLoopError> {
        self.abandon_unreachable_replicas().await?;
        let unexited = self.unexited_replicas();
        if self.phase == ReconcilerPhase::BeforeStop {
            let launcher = &self.control.launcher;
            let stop = |(_, handle)| async move { launcher.stop_replica(&handle).await };
            map_concurrently(unexited.clone(), stop).await.into_iter().collect::<Result<(), _>>()?;
            for (handle, port) in ExposedPort::all_in_latest_attempt(&self.task) {
                self.control.launcher.unexpose(&handle, &port).await?;
            }
            self.begin_phase(ReconcilerPhase::StopSignalled);
        }
        if !unexited.is_empty() || !self.log_collectors.is_done() {
            return Ok(());
        }
        if self.phase == ReconcilerPhase::StopSignalled {
            // A trial may end before its last reports were compared, and later trials are compared with those too.
            early_stopping::compare_trial(&self.control, &self.task).await?;
        }

        let are_all_gone = self.remove_remaining_replicas().await?;
        if self.phase == ReconcilerPhase::StopSignalled {
            self.begin_phase(ReconcilerPhase::Removing);
        }

        if are_all_gone {
            if self.handles.len() > 1 {
                self.control.launcher.delete_peer_service(&self.handles[0]).await?;
            }
            self.release_attempt().await?;
        }
        Ok(())
    }

    /// Tells the launcher to remove each replica that is not yet known to be gone. Returns whether all are gone now.
    async fn remove_remaining_replicas(&mut self) -> Result<bool, ControlLoopError> {
        let remaining =
            Vec::from_iter((0..self.handles.len()).filter(|position| !self.removed_positions.contains(position)));
        let remove = |position: usize| self.control.launcher.remove_replica(&self.handles[position], false);
        let outcomes = map_concurrently(remaining.clone(), remove).await;
        let removed = remaining.into_iter().zip(&outcomes).filter(|(_, is_gone)| **is_gone == Ok(true));
        self.removed_positions.extend(removed.map(|(position, _)| position));

        match outcomes.into_iter().find_map(Result::err) {
            Some(error) => Err(error.into()),
            None => Ok(self.removed_positions.len() == self.handles.len()),
        }
    }

    /// Ends an attempt whose replicas are gone.
    async fn release_attempt(&mut self) -> Result<(), Error> {
        let checkpoint_time = if self.task.loses_work_by_stopping() {
            self.control.store.checkpoint_progress(self.id).await?.last_time
        } else {
            None
        };
        // The release ends this reconciler, so the outcome must be recorded first.
        if !std::mem::replace(&mut self.has_recorded_outcome, true) {
            METRICS.record_attempt_end(
                &self.task.virtual_cluster,
                self.attempt().map(Attempt::reason).unwrap_or_default(),
            );
            node_health::record_attempt(&self.control, &self.task).await;
        }
        self.commit_change(TaskChange::ReleaseAttempt { attempt: self.id.number, checkpoint_time }).await
    }
}
