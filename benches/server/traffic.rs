//! This module measures how fast bytes leave a pod. It compares `StreamLogs` with `kubectl logs`, and a download
//! through the gateway with a download straight from the pod.

use std::{
    process::Stdio,
    time::{Duration, Instant},
};

use axum::body::Body;
use futures::StreamExt;
use http::Method;
use marshalyard::proto::StreamLogsRequest;
use serde_json::json;
use tokio::{io::AsyncReadExt, process::Command, time::sleep};

use crate::{
    environment::{Cluster, Environment, object_from_json},
    figures::{Series, memory_mib, print_figure},
    launch::force_delete_pods,
    support::*,
    targets::Target,
};

const MIB: f64 = (1 << 20) as f64;
/// The text that follows the number on each line of the log.
const FILLER: &str = "epoch 3 step 1200 loss 0.4213 accuracy 0.8712 learning_rate 0.0003 images_per_second 1830.4";

const PAUSE_AFTER_READY: Duration = Duration::from_millis(700);

/// Checks that numbered lines arrive in order, and that none is missing.
#[derive(Default)]
struct LineChecker {
    last_number: usize,
    partial_line: Vec<u8>,
}

impl LineChecker {
    /// Checks the data of the log stream's next message.
    fn check(&mut self, data: &[u8]) {
        self.partial_line.extend(data);
        let complete_length =
            self.partial_line.iter().rposition(|byte| *byte == b'\n').map_or(0, |newline| newline + 1);
        for line in str::from_utf8(&self.partial_line[..complete_length]).unwrap().lines() {
            let Some(number) = line.split_once(' ').and_then(|(number, _)| number.parse().ok()) else { continue };
            assert_eq!(number, self.last_number + 1);
            self.last_number = number;
        }
        self.partial_line.drain(..complete_length);
    }
}

/// How many bytes a reader has received, and when the first byte and the last byte arrived.
#[derive(Default)]
struct Transfer {
    bytes: usize,
    bytes_of_first_read: usize,
    first_at: Option<Instant>,
    last_at: Option<Instant>,
}

impl Transfer {
    /// Counts the data of one read, unless it is only the line that comes before the timed part of the log.
    fn add(&mut self, data: &[u8]) {
        if data == b"ready\n" {
            return;
        }
        let now = Instant::now();
        self.bytes += data.len();
        if self.first_at.is_none() {
            self.first_at = Some(now);
            self.bytes_of_first_read = data.len();
        }
        self.last_at = Some(now);
    }

    /// Returns the MiB per second that arrived after the first read.
    fn rate(&self) -> f64 {
        (self.bytes - self.bytes_of_first_read) as f64
            / MIB
            / (self.last_at.unwrap() - self.first_at.unwrap()).as_secs_f64()
    }

    /// Returns the percentage that was received of the log that `log_script` writes.
    fn share_of_log(&self, line_count: usize) -> f64 {
        let written_bytes: usize = (1..=line_count).map(|number| number.to_string().len() + FILLER.len() + 2).sum();
        100.0 * self.bytes as f64 / written_bytes as f64
    }
}

/// Returns a script that gives its reader time to connect, and then writes `line_count` numbered lines as fast as it
/// can. The line `ready` comes first, to wake a reader that polls slowly. The numbered lines begin `PAUSE_AFTER_READY`
/// later.
fn log_script(line_count: usize) -> String {
    let write_lines = format!(r#"awk 'BEGIN {{ for (n = 1; n <= {line_count}; n++) print n, "{FILLER}" }}'"#);
    format!("sleep 3; echo ready; sleep {}; {write_lines}", PAUSE_AFTER_READY.as_secs_f64())
}

/// Runs `log_script` in a bare pod, and follows the pod's log with kubectl.
async fn follow_with_kubectl(cluster: &Cluster, namespace: &str, line_count: usize) -> Transfer {
    let pods = cluster.pods(namespace);
    let pod = json!({"metadata": {"name": "bare"}, "spec": cluster.pod_spec(&["sh", "-c", &log_script(line_count)])});
    pods.create(&Default::default(), &object_from_json(pod)).await.unwrap();
    let has_started = async || pods.get("bare").await.unwrap().status.unwrap().phase.unwrap() != "Pending";
    wait_until("the bare pod to start", has_started).await;

    let mut kubectl = Command::new("kubectl");
    kubectl.args(["logs", "--follow", "--namespace", namespace, "bare"]).env("KUBECONFIG", &cluster.kubeconfig);
    let mut kubectl = kubectl.stdout(Stdio::piped()).kill_on_drop(true).spawn().expect("kubectl is not on the PATH");
    let mut output = kubectl.stdout.take().unwrap();
    let mut buffer = vec![0; 1 << 16];
    let mut transfer = Transfer::default();
    while let size @ 1.. = with_timeout("kubectl", output.read(&mut buffer)).await.unwrap() {
        transfer.add(&buffer[..size]);
    }
    force_delete_pods(&pods).await;
    transfer
}

/// Runs `log_script` as a job, and follows the job's log with `StreamLogs`, which must deliver every line. Meanwhile
/// this function adds the latency of `GetTask` calls to `get_latencies`.
async fn follow_with_stream_logs(client: &Client, line_count: usize, get_latencies: &mut Series) -> Transfer {
    let id = client.submit(script_spec(&log_script(line_count))).await;
    let mut transfer = Transfer::default();
    let mut lines = LineChecker::default();
    let read_log = async {
        let request = StreamLogsRequest { task_id: id.clone(), follow: true, ..Default::default() };
        let mut log = client.tasks().stream_logs(request).await.unwrap().into_inner();
        while let Some(message) = next_message(&mut log).await.unwrap() {
            assert!(!message.gap, "the log has a gap after line {}", lines.last_number);
            if !message.data.is_empty() {
                lines.check(&message.data);
                transfer.add(&message.data);
            }
        }
    };
    let poll_task = async {
        while !get_latencies.time(client.get(&id)).await.state().has_ended() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::join!(read_log, poll_task);
    assert_eq!(lines.last_number, line_count);
    transfer
}

/// Measures how fast a large log can be followed. kubectl and `StreamLogs` take turns, so neither slows the other.
pub async fn logs(environment: &Environment, cluster: &Cluster) {
    let line_count = environment.full_or_tiny(1_000_000, 1000);
    let mut kubectl_rates = Series::default();
    let mut kubectl_shares = Series::default();
    let mut yard_rates = Series::default();
    let mut get_latencies = Series::default();
    let measure = async |namespace: &str| {
        let (_server, client) = cluster.start_server(namespace).await;
        for _ in 0..environment.full_or_tiny(3, 1) {
            let via_kubectl = follow_with_kubectl(cluster, namespace, line_count).await;
            kubectl_rates.add(via_kubectl.rate());
            kubectl_shares.add(via_kubectl.share_of_log(line_count));
            yard_rates.add(follow_with_stream_logs(&client, line_count, &mut get_latencies).await.rate());
        }
    };
    cluster.with_namespace(measure).await;

    print_figure("kubectl logs --follow", kubectl_rates.median(), "MiB/s");
    print_figure("  of the log", kubectl_shares.median(), "%");
    print_figure("StreamLogs, which stores the log first, with every line", yard_rates.median(), "MiB/s");
    environment.targets.add_ratio(
        "One job that logs flat out",
        (yard_rates.median(), "MiB/s"),
        ("kubectl logs -f", kubectl_rates.median()),
        Target::AtLeast(5.0),
    );
    print_figure("get meanwhile, p99", get_latencies.percentile(99), "ms");
}

/// Downloads `/file`, checks that it has `size` bytes, and returns the rate in MiB per second.
async fn download_rate(client: &HttpTestClient, size: usize) -> f64 {
    let started_at = Instant::now();
    let mut received = 0;
    let mut body = Body::new(client.send(Method::GET, "/file", Body::empty()).await.into_body()).into_data_stream();
    while let Some(data) = with_timeout("the download", body.next()).await {
        received += data.unwrap().len();
    }
    assert_eq!(received, size);
    size as f64 / MIB / started_at.elapsed().as_secs_f64()
}

/// Measures the download of a large file from a pod, both directly and through the gateway.
pub async fn download(environment: &Environment, cluster: &Cluster) {
    let size = environment.full_or_tiny(1_000_000_000, 1_000_000);
    let mut direct = Series::default();
    let mut proxied = Series::default();
    let measure = async |namespace: &str| {
        let (server, client) = cluster.start_server(namespace).await;
        let script = format!("mkdir /tmp/w; cd /tmp/w; truncate -s {size} file; httpd -p 8000; echo up; sleep 3600");
        let id = client
            .submit(json!({"script": script, "ports": [{"name": "web", "port": 8000}], "grace_period": "1s"}))
            .await;
        client.wait_for_log_text(&id, "up").await;

        let pod = cluster.pods(namespace).list(&Default::default()).await.unwrap().items.remove(0);
        let gateway_client = HttpTestClient::from_link(&server, &client.create_open_link(&id, "web").await).await;
        let pod_client = HttpTestClient::anonymous(&server, "http://pod")
            .via_address(&format!("{}:8000", pod.status.unwrap().pod_ip.unwrap()));

        // The first download fills the page cache.
        download_rate(&pod_client, size).await;
        let peak_before = memory_mib(&server, "VmHWM");
        for _ in 0..environment.full_or_tiny(5, 1) {
            direct.add(download_rate(&pod_client, size).await);
            proxied.add(download_rate(&gateway_client, size).await);
        }
        memory_mib(&server, "VmHWM") - peak_before
    };
    let growth = cluster.with_namespace(measure).await;

    print_figure(&format!("{size} bytes straight from the pod"), direct.median(), "MiB/s");
    print_figure("the same through the gateway", proxied.median(), "MiB/s");
    print_figure("  to straight", proxied.median() / direct.median(), "times");
    print_figure("growth of the server's peak memory", growth, "MiB");
}
