//! This module measures a long queue on SQLite: how fast the queue fills, how fast it is read, how much memory it
//! takes, and how long the server takes to restart with it. The queue is made of ten sweeps, and a sweep is a set of
//! jobs that one request submits.

use std::time::{Duration, Instant};

use marshalyard::proto::{ExplainTaskRequest, ListTasksRequest, TaskState};
use serde_json::{Value, json};

use crate::{
    environment::{Environment, start_with_busy_gpu, start_with_user, training_spec},
    figures::{Series, memory_mib, print_figure},
    support::*,
    targets::Target,
};

const SWEEPS: usize = 10;
const PAGE_SIZE: i32 = 100;
/// The three kinds of read that `measure_reads` times, in the order of its results.
const READ_LABELS: [&str; 3] = ["get", "a page of queued jobs", "a page of the oldest sweep's"];

/// Submits a sweep of `training_spec` jobs, and returns its id.
pub async fn submit_sweep(client: &Client, jobs: usize) -> String {
    submit_sweep_of(client, training_spec(), jobs).await
}

/// Submits a sweep, and returns its id. `jobs` is the number of jobs, and must be a multiple of `PAGE_SIZE`.
pub async fn submit_sweep_of(client: &Client, mut spec: Value, jobs: usize) -> String {
    let values = |count: usize| Value::from_iter((0..count).map(|value| value.to_string()));
    spec["matrix"] = json!({"SEED": values(PAGE_SIZE as usize), "WIDTH": values(jobs / PAGE_SIZE as usize)});
    let request = json!({"specs": [spec], "requestId": uuid::Uuid::new_v4().to_string()});
    client.call("SubmitJobs", request).await["sweepId"].as_str().unwrap().to_owned()
}

fn list_queued_request(page_size: i32, page_token: &str) -> ListTasksRequest {
    let filter = message_from_json(
        json!({"states": ["TASK_STATE_QUEUED"], "virtualCluster": "default", "kind": "TASK_KIND_JOB"}),
    );
    ListTasksRequest { page_size, page_token: page_token.into(), filter: Some(filter) }
}

/// Calls `visit` with the token and the task ids of each page of queued jobs, newest first.
pub async fn visit_queue_pages(client: &Client, page_size: i32, mut visit: impl FnMut(&str, Vec<String>)) {
    let mut token = String::new();
    loop {
        let page = client.tasks().list_tasks(list_queued_request(page_size, &token)).await.unwrap().into_inner();
        visit(&token, page.tasks.into_iter().map(|task| task.id).collect());
        token = page.next_page_token;
        if token.is_empty() {
            return;
        }
    }
}

/// Returns the length of the queue that the task `id` waits in, once the scheduler has seen every commit.
async fn queue_length(client: &Client, id: &str) -> usize {
    let explained = client.tasks().explain_task(ExplainTaskRequest { id: id.into() }).await;
    explained.unwrap().into_inner().explanation.unwrap().queue_length as usize
}

/// Times three kinds of read in a queue of `task_count` jobs: getting a random job, listing a random page, and listing
/// the first page of `sweep`. Prints the figures, and returns the p99 of each kind in the order of `READ_LABELS`.
async fn measure_reads(environment: &Environment, client: &Client, task_count: usize, sweep: &str) -> [f64; 3] {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut ids = Vec::new();
    let mut tokens = Vec::new();
    let sample_page = |token: &str, page: Vec<String>| {
        if page.len() >= PAGE_SIZE as usize {
            tokens.push(token.to_owned());
        }
        ids.extend(rng.choose_multiple(page, 20));
    };
    visit_queue_pages(client, 1000, sample_page).await;

    let mut times = <[Series; 3]>::default();
    let mut sweep_request = list_queued_request(PAGE_SIZE, "");
    sweep_request.filter.as_mut().unwrap().sweep_id = sweep.into();
    for _ in 0..environment.full_or_tiny(2000, 5) {
        times[0].time(client.get(rng.choice(&ids).unwrap())).await;
        let requests = [list_queued_request(PAGE_SIZE, rng.choice(&tokens).unwrap()), sweep_request.clone()];
        for (times, request) in times[1..].iter_mut().zip(requests) {
            let page = times.time(client.tasks().list_tasks(request)).await.unwrap().into_inner();
            assert_eq!(page.tasks.len(), PAGE_SIZE as usize);
        }
    }

    [0, 1, 2].map(|read| {
        let label = READ_LABELS[read];
        let times = &times[read];
        print_figure(&format!("{label} among {task_count}, p50"), times.median(), "ms");
        print_figure(&format!("{label} among {task_count}, p99"), times.percentile(99), "ms");
        times.percentile(99)
    })
}

/// Crashes and restarts the server, and kills `running_job`. Returns the time from the start of the process until the
/// head of the queue is given the freed GPU. The job that gets the GPU becomes the new `running_job`.
async fn measure_restart(server: &mut Server, client: &Client, running_job: &mut String) -> Duration {
    server.crash().await;
    let started_at = Instant::now();
    server.start().await;

    let client = Client::new(&server.address, client.token());
    client.kill(running_job).await;
    let is_next_job_admitted = async || {
        let live = client.list_task_ids(json!({"states": ["TASK_STATE_STARTING", "TASK_STATE_RUNNING"]})).await.pop();
        let Some(id) = live else { return false };
        *running_job = id;
        true
    };
    wait_until("the next job", is_next_job_admitted).await;
    started_at.elapsed()
}

/// Measures an idle server, fills its queue, reads the queue, and then restarts the server.
pub async fn run(environment: &Environment) {
    let jobs_per_sweep = environment.full_or_tiny(100_000, PAGE_SIZE as usize);
    let settling_time = Duration::from_secs(environment.full_or_tiny(5, 0) as u64);
    let (idle_server, _) = start_with_user(Server::new(json!({}))).await;
    tokio::time::sleep(settling_time).await;
    print_figure("memory, idle", memory_mib(&idle_server, "VmRSS"), "MiB");
    print_figure("  without the pages of files", memory_mib(&idle_server, "RssAnon"), "MiB");
    drop(idle_server);

    let (mut server, client, mut running_job) = start_with_busy_gpu(json!({})).await;
    let first_in_queue = client.submit(training_spec()).await;
    let mut rates = Series::default();
    let mut short_queue_p99 = [0.0; 3];
    let mut oldest_sweep = String::new();
    for number in 1..=SWEEPS {
        let started_at = Instant::now();
        let sweep = submit_sweep(&client, jobs_per_sweep).await;
        assert_eq!(queue_length(&client, &first_in_queue).await, number * jobs_per_sweep + 1);
        rates.add(jobs_per_sweep as f64 / started_at.elapsed().as_secs_f64());
        if number == 1 {
            short_queue_p99 = measure_reads(environment, &client, jobs_per_sweep, &sweep).await;
            oldest_sweep = sweep;
        }
    }
    let work = format!("A sweep of {jobs_per_sweep}, until all are queued");
    print_figure(&format!("{work}, median of {SWEEPS}"), rates.median(), "/s");
    environment.targets.add_value(&work, (rates.median(), "/s"), Target::AtLeast(25_000.0));
    print_figure("  the first", rates.0[0], "/s");
    print_figure("  the last", rates.0[SWEEPS - 1], "/s");

    let total_jobs = SWEEPS * jobs_per_sweep;
    let long_queue_p99 = measure_reads(environment, &client, total_jobs, &oldest_sweep).await;

    for (read, label) in READ_LABELS.iter().enumerate() {
        let ratio = long_queue_p99[read] / short_queue_p99[read];
        print_figure(&format!("p99 of {label}, to that among {jobs_per_sweep}"), ratio, "times");
    }

    tokio::time::sleep(settling_time).await;
    let work = format!("Memory with {total_jobs} queued");
    let memory = memory_mib(&server, "VmRSS");
    print_figure(&work, memory, "MiB");
    environment.targets.add_value(&work, (memory, "MiB"), Target::AtMost(250.0));
    print_figure("  at most, while they were submitted", memory_mib(&server, "VmHWM"), "MiB");

    let mut restarts = Series::default();
    for _ in 0..environment.full_or_tiny(3, 1) {
        restarts.add(measure_restart(&mut server, &client, &mut running_job).await.as_secs_f64());
        Client::new(&server.address, client.token()).wait_for_state(&running_job, TaskState::Running).await;
    }
    print_figure("  after a restart", memory_mib(&server, "VmRSS"), "MiB");
    print_figure(&format!("a restart with {total_jobs} queued, until a job is admitted"), restarts.median(), "s");
}
