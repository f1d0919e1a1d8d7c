//! This loop measures what the running replicas use, stores the measurements, and warns the owners of idle GPUs.
//!
//! It pauses no task itself. It hands the tasks that are past their `gpu_idle_timeout` to the admission loop, which
//! alone knows whether another task could start on their GPUs.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;
use tokio::{
    sync::watch,
    time::{Instant, sleep},
};

use super::Controller;
use crate::{
    clock,
    domain::{
        Error, Result,
        base::{id::AttemptId, time},
        cluster::usage::MeasuredReplica,
        health::idle_gpus::{GpuIdleness, IdleGpuTracker},
        lifecycle::{MonitorFinding, TaskChange},
    },
    launcher::ReplicaHandle,
    proto::{MeasuredUsage, Task, TaskState},
    store::UsageSample,
};

/// A measurement expires after this many intervals. A longer gap between two rounds also restarts the idle timers.
const MAX_AGE_IN_INTERVALS: u32 = 3;

/// What the loop remembers from one round to the next.
#[derive(Default)]
struct UsageMonitor {
    idle_gpus: IdleGpuTracker,
    last_round_at: Option<Instant>,
    /// Whether the last round measured nothing, and so left no measurement in the store and no warning on a task.
    was_last_round_empty: bool,
}

/// Runs until it is dropped. After each round, `overdue_attempts` has the attempts that are past their
/// `gpu_idle_timeout`, with the attempt that has been idle longest first.
pub async fn run(control: &Controller, overdue_attempts: watch::Sender<Vec<AttemptId>>) {
    let mut monitor = UsageMonitor::default();
    loop {
        sleep(control.settings.usage_interval).await;
        match monitor.measure(control).await {
            Ok(overdue) if overdue.is_empty() => {}
            Ok(overdue) => drop(overdue_attempts.send_replace(overdue)),
            Err(error) => {
                tracing::warn!(%error, "cannot store what the replicas use");
                monitor = UsageMonitor::default();
            }
        }
    }
}

impl UsageMonitor {
    /// Makes one round of measurements, and returns the attempts that are past their `gpu_idle_timeout`.
    async fn measure(&mut self, control: &Controller) -> Result<Vec<AttemptId>> {
        let interval = control.settings.usage_interval;
        let max_age = interval * MAX_AGE_IN_INTERVALS;
        let measured = control.launcher.measure_usage().await;
        let period = self.last_round_at.replace(Instant::now()).map_or(interval, |last| last.elapsed().min(max_age));
        self.idle_gpus.begin_round(clock::now(), max_age.max(Duration::from_secs(5)));
        if measured.is_empty() && self.was_last_round_empty {
            return Ok(Vec::new());
        }

        let directory = control.store.directory().await?;
        let mut samples = Vec::new();
        let mut overdue = Vec::<(Timestamp, AttemptId)>::new();
        for (id, vc, mut task) in control.store.task_statuses_in(TaskState::Running).await? {
            let attempt = AttemptId { task: id, number: task.attempt_number() };
            let gpus = fill_in_usage(attempt, &mut task, &measured);
            let gpu_type = task.attempts.last().map(|attempt| attempt.gpu_type.clone()).unwrap_or_default();
            for replica in task.attempts.iter().flat_map(|attempt| &attempt.replicas) {
                let Some(usage) = replica.usage else { continue };
                let measured = MeasuredReplica { owner: task.owner.clone(), node: replica.node.clone(), usage };
                samples.push(UsageSample {
                    attempt,
                    replica: replica.name.clone(),
                    vc,
                    gpu_type: gpu_type.clone(),
                    measured,
                });
            }

            let idleness = match directory.vc_by_id(vc).and_then(|vc| vc.gpu_idle_timeout) {
                Some(timeout) => {
                    self.idle_gpus.observe(attempt, gpus, &task.measured_usage().unwrap_or_default(), timeout)
                }
                None => GpuIdleness::NotIdle,
            };
            let warned_since = time::from_proto(task.gpu_idle_time);
            let finding = match idleness {
                GpuIdleness::NotIdle if warned_since.is_some() => MonitorFinding::GpusNoLongerIdle,
                GpuIdleness::NearTimeout { since, pause_time } if warned_since != Some(since) => {
                    MonitorFinding::GpusIdle { since, pause_time }
                }
                GpuIdleness::PastTimeout { since } => {
                    overdue.push((since, attempt));
                    continue;
                }
                _ => continue,
            };
            match control.store.apply_change(id, TaskChange::RecordFinding { attempt: attempt.number, finding }).await {
                Ok(_) | Err(Error::NotFound(_)) => {}
                Err(error) => return Err(error),
            }
        }

        control.store.store_usage(&samples, period, time::saturating_add(clock::now(), max_age)).await?;
        self.was_last_round_empty = measured.is_empty();
        overdue.sort_by_key(|(since, _)| *since);
        Ok(overdue.into_iter().map(|(_, attempt)| attempt).collect())
    }
}

/// Sets the `usage` of each replica of the task's latest attempt, which is `id`. Returns how many GPUs they hold.
fn fill_in_usage(id: AttemptId, task: &mut Task, measured: &HashMap<ReplicaHandle, MeasuredUsage>) -> i64 {
    let Some(attempt) = task.attempts.last_mut() else { return 0 };
    let handles = ReplicaHandle::all_in_attempt(id.task, attempt);
    for (replica, handle) in attempt.replicas.iter_mut().zip(handles) {
        replica.usage = measured.get(&handle).copied();
    }
    attempt
        .replicas
        .iter()
        .filter_map(|replica| replica.resources.as_ref())
        .map(|resources| i64::from(resources.gpus()))
        .sum()
}
