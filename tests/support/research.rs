//! This module creates and reads back code uploads, sweeps (batches of jobs that are submitted together), metrics and
//! checkpoints.

use flate2::{Compression, write::GzEncoder};
use marshalyard::proto::*;
use serde_json::{Value, json};
use tonic::Status;

use super::{Client, message_from_json};

/// Builds a gzipped tar archive from file names and contents. Names are not checked, so a test can use invalid ones.
pub fn tar_gz_archive(files: &[(&str, &[u8])]) -> Vec<u8> {
    let mut archive = tar::Builder::new(GzEncoder::new(Vec::new(), Compression::fast()));
    for (name, contents) in files {
        let mut header = tar::Header::new_gnu();
        header.as_old_mut().name[..name.len()].copy_from_slice(name.as_bytes());
        header.set_size(contents.len() as u64);
        header.set_mode(0o644);
        header.set_cksum();
        archive.append(&header, *contents).unwrap();
    }
    archive.into_inner().unwrap().finish().unwrap()
}

/// Prepends two shell functions to `script`. `report STEP FIELDS` prints those JSON fields in a `YARD_REPORT` line,
/// which is how a job reports metrics and checkpoints through its log. `loss STEP VALUE` reports the metric `loss`.
pub fn with_report_functions(script: &str) -> String {
    let functions =
        r#"report() { echo "YARD_REPORT {\"step\": $1, $2}"; }; loss() { report $1 "\"metrics\": {\"loss\": $2}"; }"#;
    format!("{functions}\n{script}")
}

/// Formats each point of `series` as `STEP=VALUE`, with spaces between.
pub fn format_points(series: &MetricSeries) -> String {
    Vec::from_iter(series.points.iter().map(|point| format!("{}={}", point.step, point.value))).join(" ")
}

impl Client {
    /// Uploads `archive` in messages of 1 MiB, and returns the upload's id.
    pub async fn upload_code(&self, archive: &[u8]) -> Result<String, Status> {
        let messages = Vec::from_iter(
            archive.chunks(1 << 20).map(|data| UploadCodeRequest { data: data.into(), ..Default::default() }),
        );
        Ok(self.tasks().upload_code(futures::stream::iter(messages)).await?.into_inner().id)
    }

    /// Submits a JSON array of specs as one sweep, and returns the sweep's id.
    pub async fn submit_sweep(&self, specs: Value) -> String {
        self.call("SubmitJobs", json!({"specs": specs})).await["sweepId"].as_str().unwrap().into()
    }

    /// Calls RerunJob with a request written as JSON, and returns the new job.
    pub async fn rerun(&self, request: Value) -> Result<Task, Status> {
        let reply = self.jobs().rerun_job(message_from_json::<RerunJobRequest>(request)).await?;
        Ok(reply.into_inner().job.unwrap().task.unwrap())
    }

    /// Returns the jobs of a sweep, oldest first.
    pub async fn sweep_jobs(&self, sweep: &str) -> Vec<Task> {
        let request: ListTasksRequest = message_from_json(json!({"filter": {"sweepId": sweep}, "pageSize": 1000}));
        self.tasks().list_tasks(request).await.unwrap().into_inner().tasks.into_iter().rev().collect()
    }

    /// Returns a job's series for the metric `name`, which is empty if the job has no such metric.
    pub async fn metric_series(&self, id: &str, name: &str) -> MetricSeries {
        let request: ListMetricsRequest = message_from_json(json!({"id": id, "names": [name], "pageSize": 1000}));
        self.jobs().list_metrics(request).await.unwrap().into_inner().series.pop().unwrap_or_default()
    }

    /// Lists a job's checkpoints on one line, each as `NAME@STEP`. A checkpoint that exists in the job's checkpoint
    /// folder, but that the job never reported, is shown as `NAME?`.
    pub async fn checkpoint_summary(&self, id: &str) -> String {
        let request: ListCheckpointsRequest = message_from_json(json!({"id": id}));
        let describe = |checkpoint: &Checkpoint| {
            let name = checkpoint.path.rsplit('/').next().unwrap();
            if checkpoint.reported { format!("{name}@{}", checkpoint.step()) } else { format!("{name}?") }
        };
        let checkpoints = self.jobs().list_checkpoints(request).await.unwrap().into_inner().checkpoints;
        Vec::from_iter(checkpoints.iter().map(describe)).join(" ")
    }
}
