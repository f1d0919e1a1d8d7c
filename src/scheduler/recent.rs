//! Each user's recent use of GPUs in each virtual cluster, in GPU-milliseconds that fade.

use std::{
    collections::{BTreeMap, HashMap},
    f64::consts::LN_2,
    time::Duration,
};

use jiff::Timestamp;

use super::{Millis, millis};
use crate::domain::vc::VcId;

/// GPUs in use count as if they had been for so much longer. Then users take turns even within one round.
const HEAD_START: f64 = 60_000.0;

/// An attempt that has ended.
#[derive(Debug, Clone, PartialEq)]
pub struct Span {
    pub vc: VcId,
    pub owner: String,
    pub gpus: u64,
    pub start: Timestamp,
    pub end: Timestamp,
}

pub struct Recent {
    /// In so long, use fades to 1/e.
    life: f64,
    /// What it came to, and when.
    past: HashMap<VcId, BTreeMap<String, (f64, Millis)>>,
}

impl Recent {
    pub fn new(half_life: Duration) -> Self {
        Self { life: millis(half_life) as f64 / LN_2, past: HashMap::new() }
    }

    fn faded(&self, used: f64, age: Millis) -> f64 {
        used * (-age.max(0) as f64 / self.life).exp()
    }

    fn accrued(&self, gpus: u64, length: Millis) -> f64 {
        gpus as f64 * (self.life - self.faded(self.life, length))
    }

    pub fn add(&mut self, span: &Span) {
        let (start, end) = (span.start.as_millisecond(), span.end.as_millisecond());
        let (used, then) =
            self.past.get(&span.vc).and_then(|users| users.get(&span.owner)).copied().unwrap_or((0.0, end));
        let sum = self.faded(used, end - then) + self.faded(self.accrued(span.gpus, end - start), then - end);
        self.past.entry(span.vc).or_default().insert(span.owner.clone(), (sum, end.max(then)));
    }

    pub fn of_past(&self, vc: VcId, owner: &str, now: Millis) -> f64 {
        self.past.get(&vc).and_then(|users| users.get(owner)).map_or(0.0, |(used, then)| self.faded(*used, now - then))
    }

    /// Of an attempt that has been live for `length`.
    pub fn of_live(&self, gpus: u64, length: Millis) -> f64 {
        self.accrued(gpus, length) + gpus as f64 * HEAD_START
    }
}
