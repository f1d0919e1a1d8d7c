//! Divides a task's time among its states, and counts the work that a job loses when an attempt is cut short.

use std::time::Duration;

use jiff::Timestamp;

use super::TaskTransition;
use crate::{
    domain::base::time,
    proto::{Task, TaskKind, TaskState, TimeSpent},
};

fn add_duration(total: &mut Option<prost_types::Duration>, added: Duration) {
    if !added.is_zero() {
        *total = time::duration_from_proto(*total).saturating_add(added).try_into().ok();
    }
}

impl Task {
    /// Whether the task's stopping attempt loses what it has done since its last checkpoint. Only a job does, and not
    /// if it has succeeded or was killed.
    pub fn loses_work_by_stopping(&self) -> bool {
        self.kind() == TaskKind::Job && !matches!(self.next_state(), TaskState::Succeeded | TaskState::Killed)
    }

    /// Returns how the task's time up to `now` divides, or `None` if that was not recorded from the task's start.
    pub fn time_spent_until(&self, now: Timestamp) -> Option<TimeSpent> {
        let mut spent = self.time_spent?;
        let counted_until = time::from_proto(spent.update_time).unwrap_or(now);
        let total = match self.state() {
            TaskState::Unapproved | TaskState::Queued => &mut spent.waiting,
            TaskState::Starting => &mut spent.starting,
            TaskState::Running => &mut spent.running,
            TaskState::Stopping => &mut spent.stopping,
            TaskState::Paused => &mut spent.paused,
            _ => return Some(spent),
        };
        add_duration(total, time::duration_until(now, counted_until));
        spent.update_time = Some(time::to_proto(now.max(counted_until)));
        Some(spent)
    }
}

impl TaskTransition<'_> {
    /// Counts the time up to `until` towards the task's present state.
    pub(super) fn count_time_until(&mut self, until: Timestamp) {
        self.task.time_spent = self.task.time_spent_until(until);
    }

    /// Records how long a job's stopping attempt ran after `checkpoint_time`, which is when the attempt last reported a
    /// checkpoint.
    pub(super) fn count_lost_work(&mut self, checkpoint_time: Option<Timestamp>) {
        let loses_work = self.task.loses_work_by_stopping();
        let Some(attempt) = self.task.attempts.last_mut().filter(|_| loses_work) else { return };
        let Some((start, stop)) = time::from_proto(attempt.start_time).zip(time::from_proto(attempt.stop_time)) else {
            return;
        };

        let lost = time::duration_until(stop, checkpoint_time.unwrap_or(start).max(start));
        add_duration(&mut attempt.lost_time, lost);
        if let Some(spent) = &mut self.task.time_spent {
            add_duration(&mut spent.lost, lost);
        }
    }
}
