//! Decides when a task's GPUs have been idle for its virtual cluster's `gpu_idle_timeout`.
//!
//! A task is idle only while every one of its GPUs is measured, and shows no use at all. Any other measurement, and any
//! gap in the measurements, starts the time again, so that missing data is never idleness.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;

use crate::{
    domain::base::{id::AttemptId, time},
    proto::MeasuredUsage,
};

/// The time between the warning to the owner and the earliest pause. It is never more than half of the timeout.
const WARNING_PERIOD: Duration = Duration::from_secs(10 * 60);

/// Whether a task's GPUs are near or past their `gpu_idle_timeout`.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum GpuIdleness {
    /// The GPUs are in use, are not measured, or have been idle only briefly.
    NotIdle,
    /// The owner must be warned. The task may be paused from `pause_time` on.
    NearTimeout { since: Timestamp, pause_time: Timestamp },
    /// The task may be paused.
    PastTimeout { since: Timestamp },
}

/// The idle period of one attempt.
struct IdlePeriod {
    since: Timestamp,
    /// When the task may be paused. It is fixed at the warning, so that lowering the timeout pauses no task unwarned.
    pause_time: Option<Timestamp>,
}

/// Remembers since when each attempt's GPUs have been idle, from one round of measurements to the next.
#[derive(Default)]
pub struct IdleGpuTracker {
    periods: HashMap<AttemptId, IdlePeriod>,
    /// The periods of the previous round that the present round has not continued yet.
    previous_periods: HashMap<AttemptId, IdlePeriod>,
    last_round_at: Option<Timestamp>,
}

impl IdleGpuTracker {
    /// Begins a round of measurements. Every idle period ends if the previous round is more than `max_gap` ago.
    pub fn begin_round(&mut self, now: Timestamp, max_gap: Duration) {
        let is_unbroken =
            self.last_round_at.replace(now).is_some_and(|last| time::duration_until(now, last) <= max_gap);
        self.previous_periods = std::mem::take(&mut self.periods);
        self.previous_periods.retain(|_, _| is_unbroken);
    }

    /// Takes the round's measurement of an attempt that holds `gpus` GPUs.
    pub fn observe(&mut self, attempt: AttemptId, gpus: i64, usage: &MeasuredUsage, timeout: Duration) -> GpuIdleness {
        let is_idle = gpus > 0 && usage.gpus >= gpus && usage.gpu_utilization == 0.0;
        let Some(now) = self.last_round_at.filter(|_| is_idle) else { return GpuIdleness::NotIdle };
        let period = self.previous_periods.remove(&attempt).unwrap_or(IdlePeriod { since: now, pause_time: None });
        let IdlePeriod { since, pause_time } = self.periods.entry(attempt).or_insert(period);

        let warning_period = WARNING_PERIOD.min(timeout / 2);
        if time::duration_until(now, *since) < timeout - warning_period {
            *pause_time = None;
            return GpuIdleness::NotIdle;
        }
        let pause_time = *pause_time.get_or_insert(time::saturating_add(now, warning_period));
        let pause_time = pause_time.max(time::saturating_add(*since, timeout));
        if now < pause_time {
            GpuIdleness::NearTimeout { since: *since, pause_time }
        } else {
            GpuIdleness::PastTimeout { since: *since }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs one round a minute for a task of two GPUs, under a timeout of four minutes. In `rounds`, `i` is idle, `b`
    /// is busy, `h` has only one GPU measured, `-` has no measurement, and `x` is a round that did not take place. In
    /// the result, `w` is a warning and `P` is past the timeout.
    fn verdicts(rounds: &str) -> String {
        let mut tracker = IdleGpuTracker::default();
        let verdict = |(minute, round): (i64, char)| {
            if round != 'x' {
                tracker.begin_round(Timestamp::from_second(minute * 60).unwrap(), Duration::from_secs(90));
            }
            let (gpus, gpu_utilization) = match round {
                'i' => (2, 0.0),
                'b' => (2, 0.5),
                'h' => (1, 0.0),
                _ => return '.',
            };
            let usage = MeasuredUsage { gpus, gpu_utilization, ..MeasuredUsage::default() };
            match tracker.observe(
                AttemptId { task: Default::default(), number: 1 },
                2,
                &usage,
                Duration::from_secs(240),
            ) {
                GpuIdleness::NotIdle => '.',
                GpuIdleness::NearTimeout { .. } => 'w',
                GpuIdleness::PastTimeout { .. } => 'P',
            }
        };
        (0..).zip(rounds.chars()).map(verdict).collect()
    }

    #[test]
    fn raising_the_timeout_after_the_warning_delays_the_pause() {
        let mut tracker = IdleGpuTracker::default();
        let attempt = AttemptId { task: Default::default(), number: 1 };
        let time = |minute: i64| Timestamp::from_second(minute * 60).unwrap();
        let verdicts = [(0, 60), (50, 60), (61, 65)].map(|(minute, timeout_minutes)| {
            tracker.begin_round(time(minute), Duration::MAX);
            tracker.observe(attempt, 1, &MeasuredUsage::of_gpu(0.0, 0), Duration::from_secs(timeout_minutes * 60))
        });
        assert_eq!(verdicts[2], GpuIdleness::NearTimeout { since: time(0), pause_time: time(65) });
    }

    #[test]
    fn only_an_unbroken_run_of_complete_and_idle_measurements_reaches_the_timeout() {
        assert_eq!(verdicts("iiiiii"), "..wwPP");
        for interruption in ['b', 'h', '-', 'x'] {
            assert_eq!(verdicts(&format!("iiii{interruption}iiiii")), "..ww...wwP", "{interruption}");
        }
    }
}
