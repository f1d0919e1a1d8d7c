//! Each user's recent use of GPUs in each virtual cluster, in GPU-milliseconds that fade.

use std::{
    collections::{BTreeMap, HashMap},
    f64::consts::LN_2,
    time::Duration,
};

use jiff::Timestamp;

use super::{Millis, duration_to_millis};
use crate::domain::tenancy::vc::VcId;

/// GPUs in use count as if they had been for so much longer. Then users take turns even within one round.
const LIVE_USAGE_SURCHARGE_MILLIS: f64 = 60_000.0;

/// An attempt that has ended.
#[derive(Debug, Clone, PartialEq)]
pub struct GpuUsageSpan {
    pub vc: VcId,
    pub owner: String,
    pub gpus: u64,
    pub start: Timestamp,
    pub end: Timestamp,
}

pub struct FairShareUsage {
    /// In so long, use fades to 1/e.
    decay_time_constant: f64,
    /// What it came to, and when.
    ended_usage_by_vc: HashMap<VcId, BTreeMap<String, (f64, Millis)>>,
}

impl FairShareUsage {
    pub fn new(half_life: Duration) -> Self {
        Self { decay_time_constant: duration_to_millis(half_life) as f64 / LN_2, ended_usage_by_vc: HashMap::new() }
    }

    fn decayed_usage(&self, used: f64, age: Millis) -> f64 {
        used * (-age.max(0) as f64 / self.decay_time_constant).exp()
    }

    fn accrued_usage(&self, gpus: u64, length: Millis) -> f64 {
        gpus as f64 * (self.decay_time_constant - self.decayed_usage(self.decay_time_constant, length))
    }

    pub fn record_span(&mut self, span: &GpuUsageSpan) {
        let (start, end) = (span.start.as_millisecond(), span.end.as_millisecond());
        let (used, then) = self
            .ended_usage_by_vc
            .get(&span.vc)
            .and_then(|users| users.get(&span.owner))
            .copied()
            .unwrap_or((0.0, end));
        let sum = self.decayed_usage(used, end - then)
            + self.decayed_usage(self.accrued_usage(span.gpus, end - start), then - end);
        self.ended_usage_by_vc.entry(span.vc).or_default().insert(span.owner.clone(), (sum, end.max(then)));
    }

    pub fn ended_attempts_usage(&self, vc: VcId, owner: &str, now: Millis) -> f64 {
        self.ended_usage_by_vc
            .get(&vc)
            .and_then(|users| users.get(owner))
            .map_or(0.0, |(used, then)| self.decayed_usage(*used, now - then))
    }

    /// Of an attempt that has been live for `length`.
    pub fn live_attempt_usage(&self, gpus: u64, length: Millis) -> f64 {
        self.accrued_usage(gpus, length) + gpus as f64 * LIVE_USAGE_SURCHARGE_MILLIS
    }
}
