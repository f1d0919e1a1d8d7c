//! Bytes out of a pod: its log beside `kubectl logs`, and a download through the gateway beside one that is direct.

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
    figures::{Series, mebibytes, show},
    rig::{Cluster, Rig},
    support::*,
};

const MIB: f64 = (1 << 20) as f64;
/// Follows each line's number.
const FILLER: &str = "epoch 3 step 1200 loss 0.4213 accuracy 0.8712 learning_rate 0.0003 images_per_second 1830.4";

/// Checks that numbered lines come in order, and that none is missing without a mark.
#[derive(Default)]
struct Lines {
    last: usize,
    after_mark: bool,
    marks: usize,
    rest: Vec<u8>,
}

impl Lines {
    fn take(&mut self, data: &[u8], is_mark: bool) {
        if is_mark {
            (self.after_mark, self.marks, self.rest) = (true, self.marks + 1, Vec::new());
            return;
        }
        self.rest.extend(data);
        let whole = self.rest.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
        for line in str::from_utf8(&self.rest[..whole]).unwrap().lines() {
            let Some(number) = line.split_once(' ').and_then(|(number, _)| number.parse().ok()) else { continue };
            assert!(number == self.last + 1 || (self.after_mark && number > self.last), "{number} after {}", self.last);
            (self.last, self.after_mark) = (number, false);
        }
        self.rest.drain(..whole);
    }
}

/// Bytes, with the times of the first and the last.
#[derive(Default)]
struct Flow(usize, Option<(Instant, Instant)>);

impl Flow {
    fn add(&mut self, bytes: usize) {
        let now = Instant::now();
        *self = Self(self.0 + bytes, Some((self.1.map_or(now, |(first, _)| first), now)));
    }

    fn rate(&self, since: Instant) -> f64 {
        self.0 as f64 / MIB / (self.1.unwrap().1 - since).as_secs_f64()
    }
}

/// Both follow the same pod at the same time, from before its first line. Returns the rates of kubectl and of us, the
/// percentages of the log that came, and the gaps.
async fn flood(
    cluster: &Cluster,
    namespace: &str,
    ana: &Client,
    count: usize,
    calls: &mut Series,
) -> ([f64; 4], usize) {
    let write = format!(r#"awk 'BEGIN {{ for (n = 1; n <= {count}; n++) print n, "{FILLER}" }}'"#);
    let id = ana.submit(script_spec(&format!("sleep 4; {write}"))).await;
    ana.wait_for_state(&id, TaskState::Running).await;
    let pod = cluster.pods(namespace).list_metadata(&Default::default()).await.unwrap().items[0].name_any();
    let mut kubectl = Command::new("kubectl");
    kubectl.args(["logs", "--follow", "--namespace", namespace, &pod]).env("KUBECONFIG", &cluster.kubeconfig);
    let mut kubectl = kubectl.stdout(Stdio::piped()).kill_on_drop(true).spawn().expect("kubectl is not on the PATH");
    let (mut theirs, mut ours, mut lines) = (Flow::default(), Flow::default(), Lines::default());
    let read_theirs = async {
        let (mut output, mut buffer) = (kubectl.stdout.take().unwrap(), vec![0; 1 << 16]);
        while let size @ 1.. = with_timeout("kubectl", output.read(&mut buffer)).await.unwrap() {
            theirs.add(size);
        }
    };
    let read_ours = async {
        let request = StreamLogsRequest { task_id: id.clone(), follow: true, ..Default::default() };
        let mut log = ana.tasks().stream_logs(request).await.unwrap().into_inner();
        while let Some(piece) = next_message(&mut log).await.unwrap() {
            lines.take(&piece.data, piece.gap);
            if !piece.gap && !piece.data.is_empty() {
                ours.add(piece.data.len());
            }
        }
    };
    let call = async {
        while !calls.time(ana.get(&id)).await.state().has_ended() {
            sleep(Duration::from_millis(20)).await;
        }
    };
    tokio::join!(read_theirs, read_ours, call);
    assert!(lines.last == count || lines.after_mark, "the log ends at line {}", lines.last);
    let since = theirs.1.unwrap().0.min(ours.1.unwrap().0);
    let written: usize = (1..=count).map(|number| number.to_string().len() + FILLER.len() + 2).sum();
    let share = |flow: &Flow| 100.0 * flow.0 as f64 / written as f64;
    ([theirs.rate(since), ours.rate(since), share(&theirs), share(&ours)], lines.marks)
}

pub async fn logs(rig: &Rig, cluster: &Cluster) {
    let (mut figures, mut calls, mut marks): ([Series; 4], Series, usize) = Default::default();
    let measure = async |namespace: &str| {
        let (_server, ana) = cluster.serve(namespace).await;
        for _ in 0..rig.size(3, 1) {
            let (round, marked) = flood(cluster, namespace, &ana, rig.size(1_000_000, 1000), &mut calls).await;
            figures.iter_mut().zip(round).for_each(|(series, figure)| series.add(figure));
            marks += marked;
        }
    };
    cluster.with_namespace(measure).await;
    let [theirs, ours, their_share, our_share] = figures.map(|series| series.median());
    show("kubectl logs --follow", theirs, "MiB/s");
    show("  of the log", their_share, "%");
    show("StreamLogs, which stores it first", ours, "MiB/s");
    show("  of the log", our_share, "%");
    show("  to kubectl's rate", ours / theirs, "times");
    println!("  {marks} marked gaps, and none unmarked");
    show("get meanwhile, p99", calls.percentile(99), "ms");
}

async fn fetch(visitor: &HttpTestClient, size: usize) -> f64 {
    let (began, mut received) = (Instant::now(), 0);
    let mut body = Body::new(visitor.send(Method::GET, "/file", Body::empty()).await.into_body()).into_data_stream();
    while let Some(data) = with_timeout("the download", body.next()).await {
        received += data.unwrap().len();
    }
    assert_eq!(received, size);
    size as f64 / MIB / began.elapsed().as_secs_f64()
}

pub async fn download(rig: &Rig, cluster: &Cluster) {
    let (size, mut direct, mut through) = (rig.size(1_000_000_000, 1_000_000), Series::default(), Series::default());
    let measure = async |namespace: &str| {
        let (server, ana) = cluster.serve(namespace).await;
        let serve = format!("mkdir /tmp/w; cd /tmp/w; truncate -s {size} file; httpd -p 8000; echo up; sleep 3600");
        let id =
            ana.submit(json!({"script": serve, "ports": [{"name": "web", "port": 8000}], "grace_period": "1s"})).await;
        ana.wait_for_log_text(&id, "up").await;
        let pod = cluster.pods(namespace).list(&Default::default()).await.unwrap().items.remove(0);
        let visitor = HttpTestClient::from_link(&server, &ana.create_open_link(&id, "web").await).await;
        let stranger = HttpTestClient::anonymous(&server, "http://pod")
            .via_address(&format!("{}:8000", pod.status.unwrap().pod_ip.unwrap()));
        // The first reading fills the page cache.
        fetch(&stranger, size).await;
        let before = mebibytes(&server, "VmHWM");
        for _ in 0..rig.size(5, 1) {
            direct.add(fetch(&stranger, size).await);
            through.add(fetch(&visitor, size).await);
        }
        mebibytes(&server, "VmHWM") - before
    };
    let growth = cluster.with_namespace(measure).await;
    show(&format!("{size} bytes straight from the pod"), direct.median(), "MiB/s");
    show("the same through the gateway", through.median(), "MiB/s");
    show("  to straight", through.median() / direct.median(), "times");
    show("growth of the server's peak memory", growth, "MiB");
}
