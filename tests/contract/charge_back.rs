//! These tests cover the CPU and memory hours, the labels and the prices in `yard usage`.

use marshalyard::proto::TaskState;
use serde_json::{Value, json};

use crate::{site::Site, support::*};

#[tokio::test]
async fn ended_and_running_tasks_are_summed_by_label_and_priced() {
    let mut site = Site::new_without_pods().await;
    site.server.config["local"] = json!({"gpus": 2});
    site.server.config["prices"] = json!({"gpu_hour": {"any": 3000}, "cpu_hour": 100, "memory_gib_hour": 10});
    let admin = site.server.start().await;
    let job = |script: &str, project: &str, gpus: u8| {
        let resources = json!({"gpus": gpus, "cpu": "500m", "memory": "2Gi"});
        json!({"script": script, "labels": {"project": project}, "resources": resources})
    };
    admin.run_and_get_log(job("sleep 0.2", "1e5", 2)).await;
    admin.run_and_get_log(job("sleep 0.2", "cpu-only", 0)).await;
    admin.wait_for_state(&admin.submit(job("sleep 300", "running", 2)).await, TaskState::Running).await;

    let reply = admin.call("ListUsage", json!({"labelKeys": ["project"], "includeTasksWithoutGpus": true})).await;
    let records = reply["records"].as_array().unwrap();
    assert_eq!(records.len(), 3, "{reply}");
    for record in records {
        let amount = |field: &str| record[field].as_f64().unwrap_or_default();
        let gpus = if record["labels"]["project"] == "cpu-only" { 0.0 } else { 2.0 };
        let hours = amount("cpuHours") / 0.5;
        for (field, per_hour) in [("gpuHours", gpus), ("memoryGibHours", 2.0), ("cost", gpus * 3000.0 + 50.0 + 20.0)] {
            assert!((amount(field) / hours - per_hour).abs() < 1e-6, "{field} in {record}");
        }
    }

    let this_month = jiff::Zoned::now().strftime("%Y-%m").to_string();
    let month_csv = async |month| {
        site.server.run_yard(&["usage", "--month", month, "--by", "label:project", "--csv"]).await.expect_success()
    };
    let csv = month_csv(&this_month).await;
    assert_contains(&csv, "label:project,gpu_hours,preemptible_gpu_hours,cpu_hours,memory_gib_hours,cost");
    let projects = Vec::from_iter(csv.lines().skip(1).map(|line| line.split(',').next().unwrap()));
    assert_eq!(projects, ["'1e5", "cpu-only", "running"]);
    assert_eq!(month_csv("2020-01").await.lines().count(), 1);

    // A program that does not ask for the tasks without GPUs gets one record for all labels.
    let records: Value = admin.call("ListUsage", json!({})).await["records"].take();
    assert!(records[0]["labels"].is_null() && records[1].is_null(), "{records}");
}

#[tokio::test]
async fn a_gpu_type_without_a_price_gets_an_empty_cost_and_a_warning() {
    let mut site = Site::new_without_pods().await;
    site.server.config["local"] = json!({"gpus": 1});
    site.server.config["prices"] = json!({"gpu_hour": {"a100": 2.5}});
    site.server.start().await.run_and_get_log(json!({"script": "sleep 0.1", "resources": {"gpus": 1}})).await;

    let usage = site.server.run_yard(&["usage", "--csv"]).await;
    assert_contains(&usage.stderr, "Some rows have no cost");
    assert_contains(&usage.stderr, "for GPUs that have no type");
    let last_cells = Vec::from_iter(usage.stdout.lines().map(|line| line.rsplit(',').next().unwrap()));
    assert_eq!(last_cells, ["cost", ""]);
}
