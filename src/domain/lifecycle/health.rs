//! Acts on the verdicts of `domain::health` about a running task: that a job has stalled, or that GPUs are idle.

use jiff::Timestamp;

use super::{Cause, RetryPolicy, TaskTransition, build_event};
use crate::{
    domain::{base::time, health::stall_report::StallReport},
    proto::{Event, EventType, Reason, Task},
};

impl Task {
    /// Whether the task is silent by design, because its work is complete or a failed replica is kept for inspection.
    pub fn is_exempt_from_stall_timeout(&self) -> bool {
        self.has_chief_succeeded() || self.kept_failure().is_some()
    }
}

impl TaskTransition<'_> {
    /// Records `report` in the running attempt, and stops the attempt. `has_later_checkpoint` says that the attempt has
    /// reported a later checkpoint than the one that it started from, so that the count of stalls starts again.
    pub(super) fn stop_stalled_attempt(
        &mut self,
        report: StallReport,
        has_later_checkpoint: bool,
        policy: RetryPolicy,
    ) {
        let StallReport { message, suspect, blames_node, mut stacks } = report;
        let Some(attempt) = self.task.attempts.last_mut() else { return };
        let mut node = String::new();
        for replica in &mut attempt.replicas {
            replica.stacks = stacks.remove(&replica.name).unwrap_or_default();
            if replica.name == suspect {
                node.clone_from(&replica.node);
            }
        }
        attempt.failed_replica.clone_from(&suspect);
        attempt.failed_node = if blames_node { node.clone() } else { String::new() };
        if has_later_checkpoint {
            self.task.stalls = 0;
        }

        let warning = build_event(self.task, EventType::Warning, Reason::Stalled, message.clone(), self.now);
        self.events.push(Event { replica: suspect, node, ..warning });
        self.interrupt_attempt(&Cause::new(Reason::Stalled, message), policy);
    }

    /// Warns the owner, unless the owner has been warned of the same idle period.
    pub(super) fn warn_of_idle_gpus(&mut self, since: Timestamp, pause_time: Timestamp) {
        if self.task.gpu_idle_time.replace(time::to_proto(since)) == Some(time::to_proto(since)) {
            return;
        }
        let message = format!(
            "The task's GPUs have been idle for {}. Unless they are used within {}, the task will be {} as soon as \
             another task needs them.",
            time::format_whole_seconds(time::duration_until(self.now, since)),
            time::format_whole_seconds(time::duration_until(pause_time, self.now)),
            if self.task.can_be_resumed() { "paused" } else { "killed" }
        );
        self.emit_event(EventType::Warning, Reason::GpusIdle, message);
    }

    /// Frees the GPUs of a task whose owner has been warned that they are idle.
    pub(super) fn free_idle_gpus(&mut self) {
        let Some(since) = time::from_proto(self.task.gpu_idle_time) else { return };
        let idle_time = time::format_whole_seconds(time::duration_until(self.now, since));
        self.pause_or_kill(
            Reason::GpusIdle,
            &format!("its GPUs were idle for {idle_time} and another task needs them"),
        );
    }
}
