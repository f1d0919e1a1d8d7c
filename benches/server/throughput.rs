//! This module measures how many one-line scripts a second go from their submission to their end, as local
//! processes. The baselines are a Slurm array, and `xargs`, which keeps no record of its scripts.

use serde_json::json;
use tokio::process::Command;

use crate::{
    environment::{Environment, start_with_user, wait_for_sweep_to_succeed},
    figures::{print_figure, seconds_for},
    queue::submit_sweep_of,
    support::Server,
    targets::Target,
};

/// How many scripts run at once.
pub const SLOTS: usize = 64;

/// Runs `command`, and returns its output.
async fn run_command(command: &mut Command) -> String {
    let output = command.output().await.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

async fn measure_yard(count: usize) -> f64 {
    let (_server, client) = start_with_user(Server::new(json!({}))).await;
    let run_sweep = async {
        let sweep = submit_sweep_of(&client, json!({"script": "echo done", "maxParallel": SLOTS}), count).await;
        wait_for_sweep_to_succeed(&client, &sweep).await;
    };
    count as f64 / seconds_for(run_sweep).await
}

async fn measure_xargs(count: usize) -> f64 {
    let script = format!("seq {count} | xargs -n 1 -P {SLOTS} sh -c 'echo done' >/dev/null");
    count as f64 / seconds_for(run_command(Command::new("sh").args(["-c", &script]))).await
}

async fn measure_slurm(count: usize) -> f64 {
    let seconds = run_command(Command::new("benches/slurm-array").args([count.to_string(), SLOTS.to_string()])).await;
    count as f64 / seconds.trim().parse::<f64>().unwrap()
}

pub async fn run(environment: &Environment, has_slurm: bool) {
    let count = environment.full_or_tiny(3000, 100);
    let rate = measure_yard(count).await;
    let work = format!("One-line scripts completed, {SLOTS} at a time");
    print_figure(&work, rate, "/s");
    print_figure("xargs", measure_xargs(count).await, "/s");
    if !has_slurm {
        return println!("  Slurm: not measured, since it needs --slurm");
    }
    let slurm_rate = measure_slurm(count).await;
    print_figure("a Slurm array", slurm_rate, "/s");
    environment.targets.add_ratio(&work, (rate, "/s"), ("A Slurm array", slurm_rate), Target::AtLeast(10.0));
}
