//! This module collects measurements and prints them.

use std::{
    fs,
    io::Write,
    time::{Duration, Instant},
};

use crate::support::Server;

/// Repeated measurements of one quantity.
#[derive(Default)]
pub struct Series(pub Vec<f64>);

impl Series {
    pub fn add(&mut self, value: f64) {
        self.0.push(value);
    }

    /// Awaits `work`, and adds the milliseconds that it took to the series.
    pub async fn time<T>(&mut self, work: impl Future<Output = T>) -> T {
        let started_at = Instant::now();
        let outcome = work.await;
        self.add(millis(started_at.elapsed()));
        outcome
    }

    /// Returns a percentile by the nearest-rank method.
    pub fn percentile(&self, percent: usize) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[(sorted.len() * percent).div_ceil(100).max(1) - 1]
    }

    pub fn median(&self) -> f64 {
        self.percentile(50)
    }
}

pub fn millis(time: Duration) -> f64 {
    time.as_secs_f64() * 1000.0
}

/// Formats a figure, with fewer decimals for larger values.
pub fn format_figure(value: f64) -> String {
    let decimals = [100.0, 10.0].iter().filter(|limit| value.abs() < **limit).count();
    format!("{value:.decimals$}")
}

/// Prints one line of the report.
pub fn print_figure(label: &str, value: f64, unit: &str) {
    println!("  {label:<68}{:>9} {unit}", format_figure(value));
}

/// Awaits `work`, and returns the seconds that it took.
pub async fn seconds_for(work: impl Future) -> f64 {
    let started_at = Instant::now();
    work.await;
    started_at.elapsed().as_secs_f64()
}

/// Returns a memory figure from `/proc/PID/status`, in MiB, or `None` if the process has exited. `key` is, for example,
/// `VmRSS` for the resident memory now or `VmHWM` for its peak so far.
pub fn process_memory_mib(pid: impl std::fmt::Display, key: &str) -> Option<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
    let line = status.lines().find(|line| line.starts_with(key))?;
    Some(line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0)
}

/// Returns a memory figure of the server, as `process_memory_mib` does.
pub fn memory_mib(server: &Server, key: &str) -> f64 {
    process_memory_mib(server.pid(), key).unwrap()
}

/// Returns the CPU time that all of the server's threads have used, in user and kernel mode.
pub fn cpu_seconds(server: &Server) -> f64 {
    const TICKS_PER_SECOND: f64 = 100.0;
    let stat = fs::read_to_string(format!("/proc/{}/stat", server.pid())).unwrap();

    // The 12th and 13th fields after the command's name are `utime` and `stime`.
    let ticks = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    ticks.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / TICKS_PER_SECOND
}

/// Prints the machine's processors, and how long its disk takes to sync.
pub fn describe_machine() {
    let processors = fs::read_to_string("/proc/cpuinfo").unwrap();
    let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    let model = model.map_or("no name", |(_, name)| name);
    println!("{} cores of {model}", std::thread::available_parallelism().unwrap());

    // The commit of one new job appends about 72 KiB to SQLite's write-ahead log: a page for each table and each index.
    for kibibytes in [4, 72] {
        let mut file = tempfile::tempfile().unwrap();
        let mut syncs = Series::default();
        for _ in 0..50 {
            let started_at = Instant::now();
            file.write_all(&vec![1; kibibytes << 10]).and_then(|()| file.sync_all()).unwrap();
            syncs.add(millis(started_at.elapsed()));
        }
        print_figure(&format!("appending {kibibytes} KiB to a file and syncing it, p50"), syncs.median(), "ms");
    }
}
