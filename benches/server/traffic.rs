//! This module measures how fast bytes leave a pod. It compares `StreamLogs` with `kubectl logs`, and a download
//! through the gateway with a download straight from the pod.

use std::{
    process::Stdio,
    time::{Duration, Instant},
};

use axum::body::Body;
use futures::StreamExt;
use http::Method;
use kube::ResourceExt;
use marshalyard::proto::{StreamLogsRequest, TaskState};
use serde_json::json;
use tokio::{io::AsyncReadExt, process::Command, time::sleep};

use crate::{
    environment::{Cluster, Environment},
    figures::{Series, memory_mib, print_figure},
    support::*,
};

const MIB: f64 = (1 << 20) as f64;
/// The text that follows the number on each line of the log.
const FILLER: &str = "epoch 3 step 1200 loss 0.4213 accuracy 0.8712 learning_rate 0.0003 images_per_second 1830.4";

/// Checks that numbered lines arrive in order, and that lines are missing only where the stream marked a gap.
#[derive(Default)]
struct LineChecker {
    last_number: usize,
    is_after_gap: bool,
    gaps: usize,
    partial_line: Vec<u8>,
}

impl LineChecker {
    /// Checks the next message of the log stream. `is_gap` says that the message marks missing lines.
    fn check(&mut self, data: &[u8], is_gap: bool) {
        if is_gap {
            self.is_after_gap = true;
            self.gaps += 1;
            self.partial_line = Vec::new();
            return;
        }

        self.partial_line.extend(data);
        let complete_length =
            self.partial_line.iter().rposition(|byte| *byte == b'\n').map_or(0, |newline| newline + 1);
        for line in str::from_utf8(&self.partial_line[..complete_length]).unwrap().lines() {
            let Some(number) = line.split_once(' ').and_then(|(number, _)| number.parse().ok()) else { continue };
            let is_in_order = number == self.last_number + 1 || (self.is_after_gap && number > self.last_number);
            assert!(is_in_order, "{number} after {}", self.last_number);
            self.last_number = number;
            self.is_after_gap = false;
        }
        self.partial_line.drain(..complete_length);
    }
}

/// How many bytes a reader has received, and when the first byte and the last byte arrived.
#[derive(Default)]
struct Transfer {
    bytes: usize,
    first_at: Option<Instant>,
    last_at: Option<Instant>,
}

impl Transfer {
    fn add(&mut self, bytes: usize) {
        let now = Instant::now();
        self.bytes += bytes;
        self.first_at.get_or_insert(now);
        self.last_at = Some(now);
    }

    /// Returns the MiB per second from `since` until the last byte.
    fn rate(&self, since: Instant) -> f64 {
        self.bytes as f64 / MIB / (self.last_at.unwrap() - since).as_secs_f64()
    }
}

/// Runs a job that writes `line_count` lines, and follows its log with both kubectl and `StreamLogs` from before the
/// first line. Meanwhile this function adds the latency of `GetTask` calls to `get_latencies`.
///
/// Returns four figures and the number of marked gaps. The figures are, in order, the MiB per second of kubectl and of
/// `StreamLogs`, and the percentage of the log that kubectl and that `StreamLogs` received.
async fn follow_large_log(
    cluster: &Cluster,
    namespace: &str,
    client: &Client,
    line_count: usize,
    get_latencies: &mut Series,
) -> ([f64; 4], usize) {
    let write_lines = format!(r#"awk 'BEGIN {{ for (n = 1; n <= {line_count}; n++) print n, "{FILLER}" }}'"#);
    let id = client.submit(script_spec(&format!("sleep 4; {write_lines}"))).await;
    client.wait_for_state(&id, TaskState::Running).await;

    let pod = cluster.pods(namespace).list_metadata(&Default::default()).await.unwrap().items[0].name_any();
    let mut kubectl = Command::new("kubectl");
    kubectl.args(["logs", "--follow", "--namespace", namespace, &pod]).env("KUBECONFIG", &cluster.kubeconfig);
    let mut kubectl = kubectl.stdout(Stdio::piped()).kill_on_drop(true).spawn().expect("kubectl is not on the PATH");

    let mut via_kubectl = Transfer::default();
    let mut via_yard = Transfer::default();
    let mut lines = LineChecker::default();
    let read_kubectl = async {
        let mut output = kubectl.stdout.take().unwrap();
        let mut buffer = vec![0; 1 << 16];
        while let size @ 1.. = with_timeout("kubectl", output.read(&mut buffer)).await.unwrap() {
            via_kubectl.add(size);
        }
    };
    let read_yard = async {
        let request = StreamLogsRequest { task_id: id.clone(), follow: true, ..Default::default() };
        let mut log = client.tasks().stream_logs(request).await.unwrap().into_inner();
        while let Some(message) = next_message(&mut log).await.unwrap() {
            lines.check(&message.data, message.gap);
            if !message.gap && !message.data.is_empty() {
                via_yard.add(message.data.len());
            }
        }
    };
    let poll_task = async {
        while !get_latencies.time(client.get(&id)).await.state().has_ended() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::join!(read_kubectl, read_yard, poll_task);
    assert!(lines.last_number == line_count || lines.is_after_gap, "the log ends at line {}", lines.last_number);

    let first_byte_at = via_kubectl.first_at.unwrap().min(via_yard.first_at.unwrap());
    let written_bytes: usize = (1..=line_count).map(|number| number.to_string().len() + FILLER.len() + 2).sum();
    let share = |transfer: &Transfer| 100.0 * transfer.bytes as f64 / written_bytes as f64;
    let figures =
        [via_kubectl.rate(first_byte_at), via_yard.rate(first_byte_at), share(&via_kubectl), share(&via_yard)];
    (figures, lines.gaps)
}

/// Measures how fast a large log can be followed.
pub async fn logs(environment: &Environment, cluster: &Cluster) {
    let mut figures = <[Series; 4]>::default();
    let mut get_latencies = Series::default();
    let mut total_gaps = 0;
    let measure = async |namespace: &str| {
        let (_server, client) = cluster.start_server(namespace).await;
        for _ in 0..environment.full_or_tiny(3, 1) {
            let line_count = environment.full_or_tiny(1_000_000, 1000);
            let (round_figures, gaps) =
                follow_large_log(cluster, namespace, &client, line_count, &mut get_latencies).await;
            figures.iter_mut().zip(round_figures).for_each(|(series, figure)| series.add(figure));
            total_gaps += gaps;
        }
    };
    cluster.with_namespace(measure).await;

    let [kubectl_rate, yard_rate, kubectl_share, yard_share] = figures.map(|series| series.median());
    print_figure("kubectl logs --follow", kubectl_rate, "MiB/s");
    print_figure("  of the log", kubectl_share, "%");
    print_figure("StreamLogs, which stores it first", yard_rate, "MiB/s");
    print_figure("  of the log", yard_share, "%");
    print_figure("  to kubectl's rate", yard_rate / kubectl_rate, "times");
    println!("  {total_gaps} marked gaps, and none unmarked");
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
