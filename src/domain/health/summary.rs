//! Describes how a running task is doing, for `yard explain`.

use jiff::Timestamp;

use crate::{
    domain::base::time::{self, format_duration},
    proto::{Reason, Replica, Task},
};

impl Task {
    /// Returns sentences about where the latest attempt runs, when it last made progress, and how busy its GPUs are.
    /// The replicas must have their activity and usage filled in.
    pub fn describe_health(&self, now: Timestamp) -> Vec<String> {
        let Some(attempt) = self.attempts.last() else { return Vec::new() };
        let age = |time: Timestamp| time::format_whole_seconds(time::duration_until(now, time));
        let latest = |time_of: fn(&Replica) -> Option<prost_types::Timestamp>| {
            attempt.replicas.iter().filter_map(|replica| time::from_proto(time_of(replica))).max()
        };
        let step = attempt.replicas.iter().filter_map(|replica| replica.last_step).max();
        let stall_timeout = self.spec.as_ref().and_then(|spec| time::parse_duration(spec.stall_timeout()).ok());

        let sentences = [
            attempt.domains.as_ref().map(|domains| format!("Its replicas are in {}.", domains.describe())),
            latest(|replica| replica.last_output_time).map(|time| format!("It last wrote output {} ago.", age(time))),
            (latest(|replica| replica.last_step_time).zip(step))
                .map(|(time, step)| format!("Its latest step, {step}, was {} ago.", age(time))),
            (stall_timeout.filter(|timeout| !timeout.is_zero()))
                .map(|timeout| format!("It counts as stalled after {} without progress.", format_duration(timeout))),
            (self.attempts.iter().rfind(|attempt| attempt.reason() == Reason::Stalled))
                .map(|attempt| format!("Attempt {} stalled, and `yard get` says how.", attempt.number)),
            (self.measured_usage().filter(|usage| usage.gpus > 0))
                .map(|usage| format!("Its GPUs are {:.0}% busy.", usage.gpu_utilization)),
            time::from_proto(self.gpu_idle_time).map(|since| {
                format!("Its GPUs have been idle for {}, so it may be paused for a waiting task.", age(since))
            }),
        ];
        sentences.into_iter().flatten().collect()
    }
}
