//! What this process counts, for Prometheus. No label takes its values from a caller.

use std::{
    collections::HashMap,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use prometheus_client::{
    metrics::{
        counter::Counter,
        family::Family,
        gauge::Gauge,
        histogram::{Histogram, exponential_buckets},
    },
    registry::Registry,
};

pub type MetricLabels = Vec<(&'static str, String)>;

pub static METRICS: LazyLock<ProcessMetrics> = LazyLock::new(|| ProcessMetrics {
    call_counts: Family::default(),
    call_durations: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 8))),
    queue_wait_durations: Histogram::new(exponential_buckets(0.01, 4.0, 13)),
    launch_durations: Histogram::new(exponential_buckets(0.25, 2.0, 13)),
    is_leader: Gauge::default(),
    leader_terms: Counter::default(),
    stale_watches: Mutex::default(),
});

pub struct ProcessMetrics {
    call_counts: Family<MetricLabels, Counter>,
    call_durations: Family<MetricLabels, Histogram, fn() -> Histogram>,
    pub queue_wait_durations: Histogram,
    pub launch_durations: Histogram,
    pub is_leader: Gauge,
    pub leader_terms: Counter,
    /// Since when each has not been current.
    stale_watches: Mutex<HashMap<u64, Instant>>,
}

impl ProcessMetrics {
    pub fn record_call(&self, method: &str, code: &str, elapsed: Duration) {
        let method = ("method", method.to_owned());
        self.call_counts.get_or_create(&vec![method.clone(), ("code", code.to_owned())]).inc();
        self.call_durations.get_or_create(&vec![method]).observe(elapsed.as_secs_f64());
    }

    /// Of the watch that has not been current for longest.
    pub fn max_watch_staleness(&self) -> Duration {
        self.stale_watches.lock().values().map(Instant::elapsed).max().unwrap_or_default()
    }

    pub fn build_registry(&self) -> Registry {
        let (mut all, staleness) = (Registry::with_prefix("yard"), Gauge::<f64, AtomicU64>::default());
        staleness.set(self.max_watch_staleness().as_secs_f64());
        all.register("calls", "Calls that were answered, and streams that were opened", self.call_counts.clone());
        all.register(
            "call_duration_seconds",
            "Until the reply, or until the stream opened",
            self.call_durations.clone(),
        );
        all.register(
            "queue_wait_seconds",
            "From submission, or the last attempt's end, to admission",
            self.queue_wait_durations.clone(),
        );
        all.register("launch_duration_seconds", "From admission until all replicas ran", self.launch_durations.clone());
        all.register("watch_staleness_seconds", "How long a watch of Kubernetes has been broken", staleness);
        all.register("leader", "1 while this server runs the control loops", self.is_leader.clone());
        all.register("leader_terms", "How often this server has begun to lead", self.leader_terms.clone());
        all
    }
}

/// A watch counts as not current for as long as this lasts.
pub struct StaleWatchGuard(u64);

impl StaleWatchGuard {
    pub fn from_now() -> Self {
        static NEXT_KEY: AtomicU64 = AtomicU64::new(0);
        let key = NEXT_KEY.fetch_add(1, Relaxed);
        METRICS.stale_watches.lock().insert(key, Instant::now());
        Self(key)
    }
}

impl Drop for StaleWatchGuard {
    fn drop(&mut self) {
        METRICS.stale_watches.lock().remove(&self.0);
    }
}
