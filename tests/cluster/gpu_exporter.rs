//! This test reads the use of GPUs from a pod that serves the documented format of NVIDIA's DCGM exporter. The cluster
//! has no real GPU, so it cannot run the exporter itself.

use k8s_openapi::api::core::v1::Pod;
use marshalyard::proto::{Reason, Task, TaskState};
use serde_json::json;

use crate::{
    site::{ALL_GPUS_LOCK, Site, kubectl, pod_name},
    support::*,
};

/// Makes the exporter report one GPU of the task's pod with this utilization.
async fn serve_utilization(site: &Site, task: &Task, percent: u8) {
    let labels = format!(
        r#"gpu="0",UUID="GPU-604ac76c",device="nvidia0",modelName="NVIDIA H100 80GB HBM3",Hostname="test-node",{}"#,
        format_args!(r#"container="main",namespace="{}",pod="{}""#, site.namespace(), pod_name(task))
    );
    let page = format!(
        "# HELP DCGM_FI_DEV_GPU_UTIL GPU utilization (in %).\n# TYPE DCGM_FI_DEV_GPU_UTIL gauge\n\
         DCGM_FI_DEV_GPU_UTIL{{{labels}}} {percent}\n\
         # HELP DCGM_FI_DEV_FB_USED Framebuffer memory used (in MiB).\n# TYPE DCGM_FI_DEV_FB_USED gauge\n\
         DCGM_FI_DEV_FB_USED{{{labels}}} 40960\n"
    );
    let write = r#"printf %s "$0" >/tmp/new && mv /tmp/new /tmp/metrics"#;
    kubectl(&["exec", "-n", site.namespace(), "exporter", "--", "sh", "-c", write, &page]).await;
}

#[tokio::test]
async fn the_exporters_figures_are_shown_and_an_idle_job_is_paused_for_a_job_that_waits_for_its_quota() {
    let _gpus = ALL_GPUS_LOCK.lock().await;
    let mut site = Site::new().await;
    site.server.config["kubernetes"]["gpu_exporter"] = json!({"namespace": site.namespace()});
    site.server.config["tasks"]["usage_interval"] = json!("500ms");
    let admin = site.server.start().await;
    admin.update_vc(json!({"name": "default", "quota": {"gpus": {"any": 1}}, "gpuIdleTimeout": "2s"}), "").await;
    let job = json!({"script": "sleep 600", "resources": {"gpus": 1}, "gracePeriod": "0"});
    let holder = admin.wait_for_state(&admin.submit(job.clone()).await, TaskState::Running).await;
    let waiting = admin.submit(job).await;

    let image = &site.server.config["kubernetes"]["helper_image"];
    let container = json!({"name": "exporter", "image": image, "command": ["httpd", "-f", "-p", "9400", "-h", "/tmp"]});
    let metadata = json!({"name": "exporter", "labels": {"app": "nvidia-dcgm-exporter"}});
    let spec = json!({"containers": [container], "terminationGracePeriodSeconds": 0});
    site.create::<Pod>(json!({"metadata": metadata, "spec": spec})).await;
    let phase = async || json!(site.pods.get("exporter").await.unwrap().status)["phase"].clone();
    wait_until("the exporter to run", async || phase().await == "Running").await;

    serve_utilization(&site, &holder, 93).await;
    let measured = admin.wait_for_task(&holder.id, "measured", |task| task.measured_usage().is_some()).await;
    assert_eq!(measured.measured_usage().unwrap().formatted_columns(), ["93%", "40.0Gi", "", ""]);
    let record = &admin.call("ListUsage", json!({})).await["records"][0];
    let utilization = record["busyGpuHours"].as_f64().unwrap() / record["measuredGpuHours"].as_f64().unwrap();
    assert!((utilization - 0.93).abs() < 0.01, "{record}");
    assert_eq!(admin.warnings(&holder.id).await, [""; 0]);

    serve_utilization(&site, &holder, 0).await;
    admin.wait_for_state(&waiting, TaskState::Running).await;
    assert_eq!(admin.get(&holder.id).await.reason(), Reason::GpusIdle);
    assert_contains(&admin.warnings(&holder.id).await[0], "GPUs have been idle");
}
