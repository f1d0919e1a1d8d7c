//! This module measures work on a whole sweep, and compares it with making one call for each job. It also measures the
//! memory that `yard` takes to export a job's metrics.

use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use crate::{
    environment::{Environment, start_with_busy_gpu, wait_for_sweep_to_succeed},
    figures::{print_figure, process_memory_mib, seconds_for},
    queue::{submit_sweep, submit_sweep_of},
    support::*,
    throughput::SLOTS,
};

/// Calls the RPC `name` once for each of `jobs`, one call after another, and returns the seconds that one call takes.
async fn seconds_per_call(client: &Client, name: &str, jobs: &[String], mut request: Value) -> f64 {
    let call_for_each_job = async {
        for id in jobs {
            request["id"] = json!(id);
            client.call(name, request.clone()).await;
        }
    };
    seconds_for(call_for_each_job).await / jobs.len() as f64
}

/// Runs `yard` with `arguments` for a sweep of `count` jobs. Prints its time, and how much faster it is than one call
/// for each job, if one such call takes `seconds_per_job`.
async fn measure_command(server: &Server, arguments: &[&str], count: usize, seconds_per_job: f64) {
    let seconds = seconds_for(async { server.run_yard(arguments).await.expect_success() }).await;
    print_figure(&format!("yard {}, for a sweep of {count}", arguments[0]), seconds, "s");
    print_figure("  one call for each job", seconds_per_job * count as f64, "s");
    print_figure("  faster by", seconds_per_job * count as f64 / seconds, "times");
}

/// Submits a sweep whose jobs each report a metric, and waits for its end. Returns its id.
async fn run_reporting_sweep(client: &Client, count: usize) -> String {
    let spec = json!({"script": with_report_functions("loss 1 $SEED; loss 2 $WIDTH"), "maxParallel": SLOTS});
    let sweep = submit_sweep_of(client, spec, count).await;
    wait_for_sweep_to_succeed(client, &sweep).await;
    sweep
}

/// Returns the ids of the sweep's newest jobs, of which there are at most 1,000.
async fn sample_jobs(client: &Client, sweep: &str) -> Vec<String> {
    client.sweep_jobs(sweep).await.into_iter().map(|job| job.id).collect()
}

/// Has a job report `count` points, and returns the peak memory of `yard` while it exports them as JSON, in MiB.
async fn measure_export(server: &Server, client: &Client, count: usize) -> f64 {
    let script = format!(r#"seq {count} | sed 's/.*/YARD_REPORT {{"step": &, "metrics": {{"loss": 0.&}}}}/'"#);
    let sweep = client.submit_sweep(json!([script_spec(&script)])).await;
    wait_for_sweep_to_succeed(client, &sweep).await;

    let job = &sample_jobs(client, &sweep).await[0];
    let mut export = server.yard_command(&["metrics", job, "-o", "json"]).spawn().unwrap();
    let pid = export.id().unwrap();
    let mut stdout = export.stdout.take().unwrap();
    let mut output = Vec::new();
    let mut peak_mib = 0.0;
    while stdout.read_buf(&mut output).await.unwrap() > 0 {
        peak_mib = process_memory_mib(pid, "VmHWM").unwrap_or(peak_mib);
    }
    assert!(export.wait().await.unwrap().success());
    assert_eq!(String::from_utf8(output).unwrap().matches("\"step\"").count(), count);
    peak_mib
}

pub async fn run(environment: &Environment) {
    let count = environment.full_or_tiny(10_000, 100);
    let sample_size = environment.full_or_tiny(1000, 100);
    let (server, client, _) = start_with_busy_gpu(json!({})).await;

    let sample = sample_jobs(&client, &submit_sweep(&client, sample_size).await).await;
    let sweep = submit_sweep(&client, count).await;
    for (command, rpc) in [("pause", "PauseJob"), ("resume", "ResumeJob"), ("kill", "KillJob")] {
        measure_command(&server, &[command, &sweep], count, seconds_per_call(&client, rpc, &sample, json!({})).await)
            .await;
    }
    let seconds_per_deletion = seconds_per_call(&client, "DeleteTask", &sample, json!({})).await;

    let ended_sweep = run_reporting_sweep(&client, count).await;
    let sample = sample_jobs(&client, &ended_sweep).await;
    let seconds_per_summary = seconds_per_call(&client, "ListMetrics", &sample, json!({"maxPoints": 1})).await;
    measure_command(&server, &["metrics", &ended_sweep], count, seconds_per_summary).await;
    measure_command(&server, &["delete", &ended_sweep], count, seconds_per_deletion).await;

    for points in [environment.full_or_tiny(10_000, 1000), environment.full_or_tiny(1_000_000, 2000)] {
        let peak_mib = measure_export(&server, &client, points).await;
        print_figure(&format!("memory of yard metrics -o json, for {points} points"), peak_mib, "MiB");
    }
}
