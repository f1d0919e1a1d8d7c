//! Uploads, sweeps and reports, as tests make and read them.

use flate2::{Compression, write::GzEncoder};
use marshalyard::proto::*;
use serde_json::{Value, json};
use tonic::Status;

use super::{Client, message_from_json};

/// Of files with these names and contents. No name is checked.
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

/// A script that has `report STEP REST` and `loss STEP VALUE`.
pub fn with_report_functions(script: &str) -> String {
    let report =
        r#"report() { echo "YARD_REPORT {\"step\": $1, $2}"; }; loss() { report $1 "\"metrics\": {\"loss\": $2}"; }"#;
    format!("{report}\n{script}")
}

/// Each as `STEP=VALUE`.
pub fn format_points(series: &MetricSeries) -> String {
    Vec::from_iter(series.points.iter().map(|point| format!("{}={}", point.step, point.value))).join(" ")
}

impl Client {
    pub async fn upload_code(&self, archive: &[u8]) -> Result<String, Status> {
        let messages = Vec::from_iter(
            archive.chunks(1 << 20).map(|data| UploadCodeRequest { data: data.into(), ..Default::default() }),
        );
        Ok(self.tasks().upload_code(futures::stream::iter(messages)).await?.into_inner().id)
    }

    pub async fn submit_sweep(&self, specs: Value) -> String {
        self.call("SubmitJobs", json!({"specs": specs})).await["sweepId"].as_str().unwrap().into()
    }

    /// Oldest first.
    pub async fn sweep_jobs(&self, sweep: &str) -> Vec<Task> {
        let request: ListTasksRequest = message_from_json(json!({"filter": {"sweepId": sweep}, "pageSize": 1000}));
        self.tasks().list_tasks(request).await.unwrap().into_inner().tasks.into_iter().rev().collect()
    }

    /// Empty if the job has none of that name.
    pub async fn metric_series(&self, id: &str, name: &str) -> MetricSeries {
        let request: ListMetricsRequest = message_from_json(json!({"id": id, "names": [name], "pageSize": 1000}));
        self.jobs().list_metrics(request).await.unwrap().into_inner().series.pop().unwrap_or_default()
    }

    /// Each as `NAME@STEP`, or `NAME?` if nobody reported it.
    pub async fn checkpoint_summary(&self, id: &str) -> String {
        let request: ListCheckpointsRequest = message_from_json(json!({"id": id}));
        let line = |it: &Checkpoint| {
            let name = it.path.rsplit('/').next().unwrap();
            if it.reported { format!("{name}@{}", it.step()) } else { format!("{name}?") }
        };
        Vec::from_iter(self.jobs().list_checkpoints(request).await.unwrap().into_inner().checkpoints.iter().map(line))
            .join(" ")
    }
}
