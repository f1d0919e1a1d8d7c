//! What this process counts, for Prometheus. No label takes its values from a caller.

use std::{
    collections::HashMap,
    sync::{
        LazyLock, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

use crate::bell::lock;

pub type Labels = Vec<(&'static str, String)>;

pub static METRICS: LazyLock<Metrics> = LazyLock::new(|| Metrics {
    calls: Family::default(),
    call_times: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 8))),
    queue_waits: Histogram::new(exponential_buckets(0.01, 4.0, 13)),
    launch_times: Histogram::new(exponential_buckets(0.25, 2.0, 13)),
    leader: Gauge::default(),
    terms: Counter::default(),
    broken_watches: Mutex::default(),
});

pub struct Metrics {
    calls: Family<Labels, Counter>,
    call_times: Family<Labels, Histogram, fn() -> Histogram>,
    pub queue_waits: Histogram,
    pub launch_times: Histogram,
    pub leader: Gauge,
    pub terms: Counter,
    /// Since when each has not been current.
    broken_watches: Mutex<HashMap<u64, Instant>>,
}

impl Metrics {
    pub fn count_call(&self, method: &str, code: &str, elapsed: Duration) {
        let method = ("method", method.to_owned());
        self.calls.get_or_create(&vec![method.clone(), ("code", code.to_owned())]).inc();
        self.call_times.get_or_create(&vec![method]).observe(elapsed.as_secs_f64());
    }

    /// Of the watch that has not been current for longest.
    pub fn staleness(&self) -> Duration {
        lock(&self.broken_watches).values().map(Instant::elapsed).max().unwrap_or_default()
    }

    pub fn registry(&self) -> Registry {
        let (mut all, staleness) = (Registry::with_prefix("yard"), Gauge::<f64, AtomicU64>::default());
        staleness.set(self.staleness().as_secs_f64());
        all.register("calls", "Calls that were answered, and streams that were opened", self.calls.clone());
        all.register("call_duration_seconds", "Until the reply, or until the stream opened", self.call_times.clone());
        all.register(
            "queue_wait_seconds",
            "From submission, or the last attempt's end, to admission",
            self.queue_waits.clone(),
        );
        all.register("launch_duration_seconds", "From admission until all replicas ran", self.launch_times.clone());
        all.register("watch_staleness_seconds", "How long a watch of Kubernetes has been broken", staleness);
        all.register("leader", "1 while this server runs the control loops", self.leader.clone());
        all.register("leader_terms", "How often this server has begun to lead", self.terms.clone());
        all
    }
}

/// A watch counts as not current for as long as this lasts.
pub struct Stale(u64);

impl Stale {
    pub fn from_now() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        let key = NEXT.fetch_add(1, Relaxed);
        lock(&METRICS.broken_watches).insert(key, Instant::now());
        Self(key)
    }
}

impl Drop for Stale {
    fn drop(&mut self) {
        lock(&METRICS.broken_watches).remove(&self.0);
    }
}
