//! Taking figures, and printing them.

use std::{
    fs,
    io::Write,
    time::{Duration, Instant},
};

use crate::support::Server;

#[derive(Default)]
pub struct Series(pub Vec<f64>);

impl Series {
    pub fn add(&mut self, value: f64) {
        self.0.push(value);
    }

    /// Adds the milliseconds that `work` takes.
    pub async fn time<T>(&mut self, work: impl Future<Output = T>) -> T {
        let began = Instant::now();
        let outcome = work.await;
        self.add(millis(began.elapsed()));
        outcome
    }

    /// By nearest rank.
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

pub fn show(what: &str, value: f64, unit: &str) {
    let decimals = [100.0, 10.0].iter().filter(|limit| value.abs() < **limit).count();
    println!("  {what:<68}{value:>9.decimals$} {unit}");
}

/// `key` is `VmRSS` for now, or `VmHWM` for the most so far.
pub fn mebibytes(server: &Server, key: &str) -> f64 {
    let status = fs::read_to_string(format!("/proc/{}/status", server.pid())).unwrap();
    let line = status.lines().find(|line| line.starts_with(key)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap() / 1024.0
}

/// In user and kernel mode, of all its threads.
pub fn cpu_seconds(server: &Server) -> f64 {
    const TICKS_PER_SECOND: f64 = 100.0;
    let stat = fs::read_to_string(format!("/proc/{}/stat", server.pid())).unwrap();
    let ticks = stat.rsplit_once(") ").unwrap().1.split(' ').skip(11).take(2);
    ticks.map(|ticks| ticks.parse::<f64>().unwrap()).sum::<f64>() / TICKS_PER_SECOND
}

pub fn describe_machine() {
    let processors = fs::read_to_string("/proc/cpuinfo").unwrap();
    let model = processors.lines().find_map(|line| line.strip_prefix("model name")?.split_once(": "));
    println!("{} cores of {}", std::thread::available_parallelism().unwrap(), model.map_or("no name", |it| it.1));
    let (mut file, mut syncs) = (tempfile::tempfile().unwrap(), Series::default());
    for _ in 0..50 {
        let began = Instant::now();
        file.write_all(&[1; 4096]).and_then(|()| file.sync_all()).unwrap();
        syncs.add(millis(began.elapsed()));
    }
    show("appending 4 KiB to a file and syncing it, p50", syncs.median(), "ms");
}
