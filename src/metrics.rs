//! Defines the Prometheus metrics that this process keeps in memory. `control::gauges` has the others.
//! No label takes its values from a caller, so the number of series is bounded.

use std::{
    collections::HashMap,
    sync::{
        LazyLock,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use prometheus::{
    Gauge, GaugeVec, Histogram, HistogramOpts, HistogramVec, IntCounter, IntCounterVec, IntGauge, Opts, Registry,
    core::Collector, exponential_buckets, proto::MetricFamily,
};

use crate::proto::Reason;

/// The metrics that all parts of the process record into.
pub static METRICS: LazyLock<ProcessMetrics> = LazyLock::new(ProcessMetrics::new);

/// A set of metrics whose names start with `yard_`.
pub struct MetricRegistry(Registry);

impl Default for MetricRegistry {
    fn default() -> Self {
        Self(Registry::new_custom(Some("yard".into()), None).expect("the prefix is valid"))
    }
}

impl MetricRegistry {
    fn add<M: Collector + Clone + 'static>(&self, metric: prometheus::Result<M>) -> M {
        let metric = metric.expect("the metric's name and labels are valid");
        self.0.register(Box::new(metric.clone())).expect("the metric's name is unique");
        metric
    }

    pub fn add_gauge(&self, name: &str, help: &str) -> Gauge {
        self.add(Gauge::new(name, help))
    }

    pub fn add_gauges(&self, name: &str, help: &str, labels: &[&str]) -> GaugeVec {
        self.add(GaugeVec::new(Opts::new(name, help), labels))
    }

    fn add_counters(&self, name: &str, help: &str, labels: &[&str]) -> IntCounterVec {
        self.add(IntCounterVec::new(Opts::new(name, help), labels))
    }

    fn add_histogram(&self, name: &str, help: &str, buckets: Vec<f64>) -> Histogram {
        self.add(Histogram::with_opts(HistogramOpts::new(name, help).buckets(buckets)))
    }

    /// Returns the present values of all the metrics.
    pub fn gather(&self) -> Vec<MetricFamily> {
        self.0.gather()
    }
}

/// The bounds of `count` buckets, each of which is `factor` times the previous bound.
fn buckets(first_bound: f64, factor: f64, count: usize) -> Vec<f64> {
    exponential_buckets(first_bound, factor, count).expect("the bounds ascend")
}

/// The metrics that are kept in memory. `ProcessMetrics::new` has the help text of each metric.
pub struct ProcessMetrics {
    registry: MetricRegistry,
    call_counts: IntCounterVec,
    call_durations: HistogramVec,
    pub queue_wait_durations: Histogram,
    pub launch_durations: Histogram,
    pub cycle_durations: Histogram,
    pub commit_durations: Histogram,
    pub log_lags: Histogram,
    ended_attempts: IntCounterVec,
    pub preemptions: IntCounterVec,
    pub is_leader: IntGauge,
    pub leader_terms: IntCounter,
    watch_staleness: Gauge,
    /// For each broken Kubernetes watch, the time since which it has been stale. The key is the number in the watch's
    /// [`StaleWatchGuard`].
    stale_watches: Mutex<HashMap<u64, Instant>>,
}

impl ProcessMetrics {
    fn new() -> Self {
        let registry = MetricRegistry::default();

        // Prometheus sees no increase in a counter that first appears with the value 1.
        let ended_attempts = registry.add_counters("attempts_ended_total", "Attempts that have ended", &["reason"]);
        for reason in (1..).map_while(|number| Reason::try_from(number).ok()) {
            ended_attempts.with_label_values(&[reason.as_str()]);
        }

        let call_durations = HistogramOpts::new("call_duration_seconds", "Until the reply, or until the stream opened");
        Self {
            call_counts: registry.add_counters(
                "calls_total",
                "Calls that were answered, and streams that were opened",
                &["method", "code"],
            ),
            call_durations: registry
                .add(HistogramVec::new(call_durations.buckets(buckets(0.001, 4.0, 8)), &["method"])),
            queue_wait_durations: registry.add_histogram(
                "queue_wait_seconds",
                "From submission, or the last attempt's end, to admission",
                buckets(0.01, 4.0, 13),
            ),
            launch_durations: registry.add_histogram(
                "launch_duration_seconds",
                "From admission until all replicas ran",
                buckets(0.25, 2.0, 13),
            ),
            cycle_durations: registry.add_histogram(
                "scheduler_cycle_seconds",
                "The time of one scheduling cycle",
                buckets(0.001, 2.0, 13),
            ),
            commit_durations: registry.add_histogram(
                "commit_duration_seconds",
                "The time to store one batch of changes to tasks",
                buckets(0.001, 2.0, 14),
            ),
            log_lags: registry.add_histogram(
                "log_lag_seconds",
                "From the writing of a replica's output until it was stored",
                buckets(0.25, 2.0, 12),
            ),
            ended_attempts,
            preemptions: registry.add_counters(
                "preemptions_total",
                "Attempts that were preempted",
                &["virtual_cluster"],
            ),
            is_leader: registry.add(IntGauge::new("leader", "1 while this server runs the control loops")),
            leader_terms: registry
                .add(IntCounter::new("leader_terms_total", "How often this server has begun to lead")),
            watch_staleness: registry
                .add_gauge("watch_staleness_seconds", "How long a watch of Kubernetes has been broken"),
            stale_watches: Mutex::default(),
            registry,
        }
    }

    /// Counts one gRPC call by its method and status code, and records its duration.
    pub fn record_call(&self, method: &str, code: &str, elapsed: Duration) {
        self.call_counts.with_label_values(&[method, code]).inc();
        self.call_durations.with_label_values(&[method]).observe(elapsed.as_secs_f64());
    }

    /// Counts an attempt of a task in the virtual cluster `vc` that has ended for `reason`.
    pub fn record_attempt_end(&self, vc: &str, reason: Reason) {
        self.ended_attempts.with_label_values(&[reason.as_str()]).inc();
        if reason == Reason::Preempted {
            self.preemptions.with_label_values(&[vc]).inc();
        }
    }

    /// Returns how long the stalest Kubernetes watch has been broken, or zero if all watches are current.
    pub fn max_watch_staleness(&self) -> Duration {
        self.stale_watches.lock().values().map(Instant::elapsed).max().unwrap_or_default()
    }

    /// Returns the present values of all the metrics.
    pub fn gather(&self) -> Vec<MetricFamily> {
        self.watch_staleness.set(self.max_watch_staleness().as_secs_f64());
        self.registry.gather()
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
