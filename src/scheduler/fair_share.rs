//! This module measures each user's recent GPU usage in each virtual cluster. Under fair share, the user with less
//! recent usage goes first.
//!
//! Usage is counted in GPU-milliseconds, and decays exponentially: with a half-life of a day, 8 GPU-hours from
//! yesterday count as much as 4 from just now. `cycle/fair_share_order.rs` applies the order.

use std::{
    collections::{BTreeMap, HashMap},
    f64::consts::LN_2,
    ops::{AddAssign, SubAssign},
    time::Duration,
};

use jiff::Timestamp;

use super::{Millis, duration_to_millis};
use crate::domain::base::id::VcId;

/// Each GPU in use counts as if it had been in use this much longer than it has. An admission thus raises its owner's
/// usage at once, and users take turns even within one scheduling cycle.
const LIVE_USAGE_SURCHARGE_MILLIS: f64 = 60_000.0;

/// The factor by which `LiveAttemptSums::weighted_gpus` is scaled, so that an integer keeps an `f64`'s precision.
const WEIGHT_SCALE: f64 = (1u64 << 52) as f64;
/// How many decay time constants pass between two reference times. The weights grow by e to this power meanwhile.
const TIME_CONSTANTS_PER_REFERENCE_TIME: f64 = 16.0;

/// Sums over some live attempts, from which the attempts' usage at any time follows. The sums are integers, so they do
/// not depend on the order in which attempts were added and removed.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct LiveAttemptSums {
    gpus: i128,
    /// The sum over the attempts of `gpus * exp((admitted_at - reference_time) / decay_time_constant)`, scaled.
    weighted_gpus: i128,
}

impl AddAssign for LiveAttemptSums {
    fn add_assign(&mut self, other: Self) {
        self.gpus += other.gpus;
        self.weighted_gpus += other.weighted_gpus;
    }
}

impl SubAssign for LiveAttemptSums {
    fn sub_assign(&mut self, other: Self) {
        self.gpus -= other.gpus;
        self.weighted_gpus -= other.weighted_gpus;
    }
}

/// The GPUs that an ended attempt held, and when it held them.
#[derive(Debug, Clone, PartialEq)]
pub struct GpuUsageSpan {
    pub vc: VcId,
    pub owner: String,
    pub gpus: u64,
    pub start: Timestamp,
    pub end: Timestamp,
}

/// The decayed GPU usage of each user's ended attempts.
pub struct FairShareUsage {
    /// The milliseconds in which usage decays to 1/e of its value.
    decay_time_constant: f64,
    /// For each virtual cluster and owner, the usage and the time up to which it has been decayed.
    ended_usage_by_vc: HashMap<VcId, BTreeMap<String, (f64, Millis)>>,
}

impl FairShareUsage {
    pub fn new(half_life: Duration) -> Self {
        Self { decay_time_constant: duration_to_millis(half_life) as f64 / LN_2, ended_usage_by_vc: HashMap::new() }
    }

    /// What `usage` still counts for once `age` has passed.
    fn decayed_usage(&self, usage: f64, age: Millis) -> f64 {
        usage * (-age.max(0) as f64 / self.decay_time_constant).exp()
    }

    /// The usage from holding `gpus` for `duration`, as it counts at the end of that time.
    fn accrued_usage(&self, gpus: u64, duration: Millis) -> f64 {
        gpus as f64 * (self.decay_time_constant - self.decayed_usage(self.decay_time_constant, duration))
    }

    /// Adds an ended attempt to its owner's usage. Attempts may be recorded in any order.
    pub fn record_span(&mut self, span: &GpuUsageSpan) {
        let (start, end) = (span.start.as_millisecond(), span.end.as_millisecond());
        let recorded = self.ended_usage_by_vc.get(&span.vc).and_then(|users| users.get(&span.owner));
        let (usage, as_of) = recorded.copied().unwrap_or((0.0, end));

        // The recorded usage and the attempt's usage are both decayed to the later of `as_of` and `end`.
        let total = self.decayed_usage(usage, end - as_of)
            + self.decayed_usage(self.accrued_usage(span.gpus, end - start), as_of - end);
        self.ended_usage_by_vc.entry(span.vc).or_default().insert(span.owner.clone(), (total, end.max(as_of)));
    }

    /// What the ended attempts of one owner in one virtual cluster still count for at `now`.
    pub fn ended_attempts_usage(&self, vc: VcId, owner: &str, now: Millis) -> f64 {
        self.ended_usage_by_vc
            .get(&vc)
            .and_then(|users| users.get(owner))
            .map_or(0.0, |(usage, as_of)| self.decayed_usage(*usage, now - as_of))
    }

    /// The time to which a `LiveAttemptSums` refers if it is measured at `now`. Two such values can be combined only
    /// if they have the same reference time.
    pub fn reference_time(&self, now: Millis) -> Millis {
        let interval = (TIME_CONSTANTS_PER_REFERENCE_TIME * self.decay_time_constant) as Millis;
        now - now.rem_euclid(interval.max(1))
    }

    /// Measures, at the time `now`, an attempt that has held `gpus` since `admitted_at`.
    pub fn measure_live_attempt(&self, gpus: u64, admitted_at: Millis, now: Millis) -> LiveAttemptSums {
        let weight = ((admitted_at.min(now) - self.reference_time(now)) as f64 / self.decay_time_constant).exp();
        LiveAttemptSums { gpus: gpus.into(), weighted_gpus: (gpus as f64 * weight * WEIGHT_SCALE) as i128 }
    }

    /// What live attempts count for at `now`: the `accrued_usage` of each, and the surcharge for their GPUs.
    pub fn usage_from_sums(&self, attempts: LiveAttemptSums, now: Millis) -> f64 {
        let gpus = attempts.gpus as f64;
        let weighted_gpus = attempts.weighted_gpus as f64 / WEIGHT_SCALE;
        let decayed_gpus = self.decayed_usage(weighted_gpus, now - self.reference_time(now));
        (gpus - decayed_gpus) * self.decay_time_constant + gpus * LIVE_USAGE_SURCHARGE_MILLIS
    }
}
