//! A queue of ten sweeps on SQLite: filling it, reading it, its memory, and starting again with it.

use std::time::{Duration, Instant};

use marshalyard::proto::{ExplainTaskRequest, ListTasksRequest, TaskState};
use serde_json::{Value, json};

use crate::{
    figures::{Series, mebibytes, show},
    rig::{Rig, serve, serve_full, training},
    support::*,
};

const SWEEPS: usize = 10;
const PAGE: i32 = 100;
const READS: [&str; 3] = ["get", "a page of queued jobs", "a page of the oldest sweep's"];

/// `jobs` is a multiple of `PAGE`. Returns its id.
pub async fn submit_sweep(client: &Client, jobs: usize) -> String {
    let values = |count: usize| Value::from_iter((0..count).map(|value| value.to_string()));
    let mut spec = training();
    spec["matrix"] = json!({"SEED": values(PAGE as usize), "WIDTH": values(jobs / PAGE as usize)});
    let request = json!({"specs": [spec], "requestId": uuid::Uuid::new_v4().to_string()});
    client.call("SubmitJobs", request).await["sweepId"].as_str().unwrap().to_owned()
}

fn queued(page_size: i32, page_token: &str) -> ListTasksRequest {
    let filter = message_from_json(
        json!({"states": ["TASK_STATE_QUEUED"], "virtualCluster": "default", "kind": "TASK_KIND_JOB"}),
    );
    ListTasksRequest { page_size, page_token: page_token.into(), filter: Some(filter) }
}

/// Each page of the queue as its token and the ids on it, newest first.
pub async fn walk(client: &Client, page_size: i32, mut visit: impl FnMut(&str, Vec<String>)) {
    let mut token = String::new();
    loop {
        let page = client.tasks().list_tasks(queued(page_size, &token)).await.unwrap().into_inner();
        visit(&token, page.tasks.into_iter().map(|task| task.id).collect());
        token = page.next_page_token;
        if token.is_empty() {
            return;
        }
    }
}

/// As the scheduler has it, once it has heard of all that was committed.
async fn length(client: &Client, id: &str) -> usize {
    let explained = client.tasks().explain_task(ExplainTaskRequest { id: id.into() }).await;
    explained.unwrap().into_inner().explanation.unwrap().queue_length as usize
}

/// The p99 of a get and of a page, at random places in the queue, and of a page of `sweep`.
async fn reads(rig: &Rig, client: &Client, tasks: usize, sweep: &str) -> [f64; 3] {
    let (mut random, mut ids, mut tokens) = (fastrand::Rng::with_seed(1), Vec::new(), Vec::new());
    let note = |token: &str, page: Vec<String>| {
        tokens.extend((page.len() >= PAGE as usize).then(|| token.to_owned()));
        ids.extend(random.choose_multiple(page, 20));
    };
    walk(client, 1000, note).await;
    let (mut times, mut of_sweep) = (<[Series; 3]>::default(), queued(PAGE, ""));
    of_sweep.filter.as_mut().unwrap().sweep_id = sweep.into();
    for _ in 0..rig.size(2000, 5) {
        times[0].time(client.get(random.choice(&ids).unwrap())).await;
        for (times, request) in
            times[1..].iter_mut().zip([queued(PAGE, random.choice(&tokens).unwrap()), of_sweep.clone()])
        {
            let page = times.time(client.tasks().list_tasks(request)).await.unwrap().into_inner();
            assert_eq!(page.tasks.len(), PAGE as usize);
        }
    }
    [0, 1, 2].map(|read| {
        let (what, times) = (READS[read], &times[read]);
        show(&format!("{what} among {tasks}, p50"), times.median(), "ms");
        show(&format!("{what} among {tasks}, p99"), times.percentile(99), "ms");
        times.percentile(99)
    })
}

/// From the start of the process, after `kill -9`, until the head of the queue is given the GPU that was freed.
async fn restart(server: &mut Server, ana: &Client, holder: &mut String) -> Duration {
    server.crash().await;
    let began = Instant::now();
    server.start().await;
    let ana = Client::new(&server.address, ana.token());
    ana.kill(holder).await;
    let admitted = async || {
        let live = ana.list_task_ids(json!({"states": ["TASK_STATE_STARTING", "TASK_STATE_RUNNING"]})).await.pop();
        live.map(|id| *holder = id).is_some()
    };
    wait_until("the next job", admitted).await;
    began.elapsed()
}

pub async fn run(rig: &Rig) {
    let (jobs, settle) = (rig.size(100_000, PAGE as usize), Duration::from_secs(rig.size(5, 0) as u64));
    let (empty, _) = serve(Server::new(json!({}))).await;
    tokio::time::sleep(settle).await;
    show("memory, idle", mebibytes(&empty, "VmRSS"), "MiB");
    show("  without the pages of files", mebibytes(&empty, "RssAnon"), "MiB");
    drop(empty);

    let (mut server, ana, mut holder) = serve_full(json!({})).await;
    let head = ana.submit(training()).await;
    let (mut rates, mut among_few, mut oldest) = (Series::default(), [0.0; 3], String::new());
    for number in 1..=SWEEPS {
        let began = Instant::now();
        let sweep = submit_sweep(&ana, jobs).await;
        assert_eq!(length(&ana, &head).await, number * jobs + 1);
        rates.add(jobs as f64 / began.elapsed().as_secs_f64());
        if number == 1 {
            (among_few, oldest) = (reads(rig, &ana, jobs, &sweep).await, sweep);
        }
    }
    show(&format!("a sweep of {jobs} until all are queued, median of {SWEEPS}"), rates.median(), "/s");
    show("  the first", rates.0[0], "/s");
    show("  the last", rates.0[SWEEPS - 1], "/s");
    let (all, among_all) = (SWEEPS * jobs, reads(rig, &ana, SWEEPS * jobs, &oldest).await);
    for (read, what) in READS.iter().enumerate() {
        show(&format!("p99 of {what}, to that among {jobs}"), among_all[read] / among_few[read], "times");
    }
    tokio::time::sleep(settle).await;
    show(&format!("memory with {all} queued"), mebibytes(&server, "VmRSS"), "MiB");
    show("  at most, while they were submitted", mebibytes(&server, "VmHWM"), "MiB");

    let mut restarts = Series::default();
    for _ in 0..rig.size(3, 1) {
        restarts.add(restart(&mut server, &ana, &mut holder).await.as_secs_f64());
        Client::new(&server.address, ana.token()).wait_for_state(&holder, TaskState::Running).await;
    }
    show("  after a restart", mebibytes(&server, "VmRSS"), "MiB");
    show(&format!("a restart with {all} queued, until a job is admitted"), restarts.median(), "s");
}
