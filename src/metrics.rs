//! Defines the Prometheus metrics of this process. No label takes its values from a caller, so the number of series is
//! bounded.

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

/// The names and values of the labels of one series.
pub type MetricLabels = Vec<(&'static str, String)>;

/// The metrics that all parts of the process record into.
pub static METRICS: LazyLock<ProcessMetrics> = LazyLock::new(|| ProcessMetrics {
    call_counts: Family::default(),
    call_durations: Family::new_with_constructor(|| Histogram::new(exponential_buckets(0.001, 4.0, 8))),
    queue_wait_durations: Histogram::new(exponential_buckets(0.01, 4.0, 13)),
    launch_durations: Histogram::new(exponential_buckets(0.25, 2.0, 13)),
    is_leader: Gauge::default(),
    leader_terms: Counter::default(),
    stale_watches: Mutex::default(),
});

/// The metrics that are kept in memory. `build_registry` has the help text of each metric.
pub struct ProcessMetrics {
    call_counts: Family<MetricLabels, Counter>,
    call_durations: Family<MetricLabels, Histogram, fn() -> Histogram>,
    pub queue_wait_durations: Histogram,
    pub launch_durations: Histogram,
    pub is_leader: Gauge,
    pub leader_terms: Counter,
    /// For each broken Kubernetes watch, the time since which it has been stale. The key is the number in the watch's
    /// [`StaleWatchGuard`].
    stale_watches: Mutex<HashMap<u64, Instant>>,
}

impl ProcessMetrics {
    /// Counts one gRPC call by its method and status code, and records its duration.
    pub fn record_call(&self, method: &str, code: &str, elapsed: Duration) {
        let method = ("method", method.to_owned());
        self.call_counts.get_or_create(&vec![method.clone(), ("code", code.to_owned())]).inc();
        self.call_durations.get_or_create(&vec![method]).observe(elapsed.as_secs_f64());
    }

    /// Returns how long the stalest Kubernetes watch has been broken, or zero if all watches are current.
    pub fn max_watch_staleness(&self) -> Duration {
        self.stale_watches.lock().values().map(Instant::elapsed).max().unwrap_or_default()
    }

    /// Builds the registry for one scrape.
    pub fn build_registry(&self) -> Registry {
        let staleness = Gauge::<f64, AtomicU64>::default();
        staleness.set(self.max_watch_staleness().as_secs_f64());

        let mut registry = Registry::with_prefix("yard");
        registry.register("calls", "Calls that were answered, and streams that were opened", self.call_counts.clone());
        registry.register(
            "call_duration_seconds",
            "Until the reply, or until the stream opened",
            self.call_durations.clone(),
        );
        registry.register(
            "queue_wait_seconds",
            "From submission, or the last attempt's end, to admission",
            self.queue_wait_durations.clone(),
        );
        registry.register(
            "launch_duration_seconds",
            "From admission until all replicas ran",
            self.launch_durations.clone(),
        );
        registry.register("watch_staleness_seconds", "How long a watch of Kubernetes has been broken", staleness);
        registry.register("leader", "1 while this server runs the control loops", self.is_leader.clone());
        registry.register("leader_terms", "How often this server has begun to lead", self.leader_terms.clone());
        registry
    }
}

/// Marks a Kubernetes watch as stale until the guard is dropped.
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
