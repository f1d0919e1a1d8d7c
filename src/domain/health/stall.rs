//! Decides whether a running job has stalled, which means that it has made no progress for its `stall_timeout`.
//!
//! Progress is judged for the job as a whole, because in many jobs only one replica prints. A new step in a report is
//! progress, and so is any output. But a hung job often keeps printing, as a watchdog that warns every minute does. So
//! once a job has reported a step, output alone keeps it alive for only [`STEPLESS_TIMEOUT_FACTOR`] times the timeout,
//! which leaves room for an evaluation that prints and reports nothing.
//!
//! The detector compares no clock of a node with the server's clock. It only notes, by the server's clock, when the
//! replicas' activity last differed from the observation before. A server that cannot see the job starts a new
//! detector, so that such time never counts.

use std::time::Duration;

use jiff::Timestamp;

use crate::domain::base::time;

/// A job that has reported steps stalls after this multiple of its `stall_timeout` without a new step, even if it
/// prints.
pub const STEPLESS_TIMEOUT_FACTOR: u32 = 4;

/// When one replica last showed signs of life.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct ReplicaActivity {
    pub replica: String,
    pub output_time: Option<Timestamp>,
    /// When the replica last reported a new step.
    pub step_time: Option<Timestamp>,
    pub step: Option<i64>,
}

/// What a stalled job has stopped doing.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum StallKind {
    /// No replica has written output or reported a step.
    NoActivity,
    /// The job has written output, but has reported no new step.
    NoNewStep,
}

/// Follows the activity of one attempt for as long as the server can see the attempt without a break.
pub struct StallDetector {
    activity: Vec<ReplicaActivity>,
    /// When any activity was last seen to change.
    active_at: Timestamp,
    /// When a step was last seen to advance.
    stepped_at: Timestamp,
}

impl StallDetector {
    pub fn new(now: Timestamp) -> Self {
        Self { activity: Vec::new(), active_at: now, stepped_at: now }
    }

    /// Takes the present activity of the attempt's replicas, which must always come in the same order. Returns whether
    /// anything has changed since the previous observation.
    pub fn observe(&mut self, activity: Vec<ReplicaActivity>, now: Timestamp) -> bool {
        let step_times = |activity: &[ReplicaActivity]| Vec::from_iter(activity.iter().filter_map(|one| one.step_time));
        if step_times(&activity) != step_times(&self.activity) {
            self.stepped_at = now;
        }
        let has_changed = activity != self.activity;
        if has_changed {
            self.active_at = now;
            self.activity = activity;
        }
        has_changed
    }

    pub fn activity(&self) -> &[ReplicaActivity] {
        &self.activity
    }

    /// Returns how the job has stalled, or `None` if it has made progress within `timeout`.
    pub fn find_stall(&self, timeout: Duration, now: Timestamp) -> Option<StallKind> {
        let has_reported_steps = self.activity.iter().any(|replica| replica.step.is_some());
        if time::duration_until(now, self.active_at) >= timeout {
            Some(StallKind::NoActivity)
        } else if has_reported_steps && time::duration_until(now, self.stepped_at) >= timeout * STEPLESS_TIMEOUT_FACTOR
        {
            Some(StallKind::NoNewStep)
        } else {
            None
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Observes one replica once a minute, and returns the first stall under a timeout of ten minutes, with its minute.
    /// The replica writes output until the minute `last_output`, and reports steps until the minute `last_step`.
    fn first_stall(last_output: Option<i64>, last_step: Option<i64>) -> Option<(i64, StallKind)> {
        let at = |minute: i64| Timestamp::from_second(minute * 60).unwrap();
        let mut detector = StallDetector::new(at(0));
        (0..100).find_map(|minute| {
            let step = last_step.map(|last| last.min(minute));
            let output_time = last_output.map(|last| at(last.min(minute)));
            let activity = ReplicaActivity { replica: "main-0".into(), output_time, step_time: step.map(at), step };
            detector.observe(vec![activity], at(minute));
            Some((minute, detector.find_stall(Duration::from_secs(600), at(minute))?))
        })
    }

    #[test]
    fn a_job_stalls_when_it_is_silent_or_prints_for_long_without_the_steps_that_it_used_to_report() {
        for (last_output, last_step, expected) in [
            (None, None, Some((10, StallKind::NoActivity))),
            (Some(5), None, Some((15, StallKind::NoActivity))),
            (Some(5), Some(20), Some((30, StallKind::NoActivity))),
            (Some(100), None, None),
            (None, Some(100), None),
            (Some(100), Some(5), Some((45, StallKind::NoNewStep))),
        ] {
            assert_eq!(first_stall(last_output, last_step), expected, "{last_output:?} {last_step:?}");
        }
    }
}
