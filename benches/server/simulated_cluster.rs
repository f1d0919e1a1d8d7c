//! This module measures the server at the size of the largest clusters. The real server, scheduler and store run on
//! SQLite, and the fake launcher stands in for Kubernetes.
//!
//! The fake cluster exists only in memory and must outlast a restart of the server. So the server runs in this process,
//! on a runtime of its own.

use std::{sync::Arc, time::Duration};

use marshalyard::{
    launcher::fake::{FakeLauncher, GPUS_PER_NODE, ReplicaScript},
    metrics::METRICS,
    server::{ServeFlags, Server, ServerSettings},
};
use serde_json::{Value, json};
use tokio::runtime::Runtime;

use crate::{
    environment::{Environment, poll_until, wait_for_sweep_to_succeed},
    figures::{print_figure, process_memory_mib, seconds_for},
    queue::submit_sweep_of,
    submit::measure_kubernetes,
    support::Client,
    targets::Target,
};

/// A server on simulated nodes, with the client of a user who is not an admin.
struct SimulatedCluster {
    launcher: Arc<FakeLauncher>,
    server: Server,
    runtime: Runtime,
    client: Client,
    folder: tempfile::TempDir,
}

/// Returns the spec of a job whose replicas each take one GPU.
fn job_spec() -> Value {
    json!({"image": "trainer", "command": ["train"], "resources": {"gpus": 1}})
}

async fn start_server(runtime: &Runtime, folder: &tempfile::TempDir, launcher: Arc<FakeLauncher>) -> Server {
    let flags = ServeFlags { listen: Some("127.0.0.1:0".into()), ..ServeFlags::default() };
    let settings = ServerSettings::load(flags, Some(folder.path().join("data"))).unwrap();
    runtime.spawn(async move { Server::start_with_launcher(&settings, launcher).await }).await.unwrap().unwrap()
}

impl SimulatedCluster {
    async fn start(gpus: usize) -> Self {
        let launcher = Arc::new(FakeLauncher::with_nodes(gpus.div_ceil(GPUS_PER_NODE as usize)));
        launcher.set_default_script(ReplicaScript::ExitAtOnceWhenStopped);
        let runtime = Runtime::new().unwrap();
        let folder = tempfile::tempdir().unwrap();
        let server = start_server(&runtime, &folder, launcher.clone()).await;
        let admin = Client::new(&server.address, server.admin_token.as_ref().unwrap());
        Self { client: admin.add_member("ana", "USER", "default").await, launcher, server, runtime, folder }
    }

    async fn stop(self) {
        self.runtime.spawn(self.server.stop()).await.unwrap();
        self.runtime.shutdown_background();
    }

    /// Waits until the user has a task in `state`. It polls CountTasks, which does not load the tasks.
    async fn wait_until_any_in(&self, state: &str) {
        let request = json!({"filter": {"states": [state]}});
        let has_any = async || !self.client.call("CountTasks", request.clone()).await["counts"][0]["count"].is_null();
        poll_until(state, has_any).await;
    }

    /// Starts `count` jobs that run until they are stopped, and waits until each job's first line of output is stored.
    /// Returns how many of the jobs started each second.
    async fn fill(&self, count: usize) -> f64 {
        let stored_chunks = || METRICS.log_lags.get_sample_count();
        let expected_chunks = stored_chunks() + count as u64;
        let start_all = async {
            submit_sweep_of(&self.client, job_spec(), count).await;
            poll_until("the jobs' first output", async || stored_chunks() >= expected_chunks).await;
        };
        count as f64 / seconds_for(start_all).await
    }

    /// Runs `count` jobs that end as soon as they have started. Returns how many of them ended each second.
    async fn measure_short_jobs(&self, count: usize) -> f64 {
        self.launcher.set_default_script(ReplicaScript::Exit { after: Duration::ZERO, code: 0 });
        let run_all = async {
            let sweep = submit_sweep_of(&self.client, job_spec(), count).await;
            wait_for_sweep_to_succeed(&self.client, &sweep).await;
        };
        count as f64 / seconds_for(run_all).await
    }

    /// Stops the server and starts another. Returns the seconds from that start until a new job has been admitted.
    async fn measure_new_leader(self) -> f64 {
        let Self { launcher, server, runtime, client, folder } = self;
        runtime.spawn(server.stop()).await.unwrap();

        let started_at = std::time::Instant::now();
        let server = start_server(&runtime, &folder, launcher.clone()).await;
        let client = Client::new(&server.address, client.token());
        let id = client.submit(job_spec()).await;
        poll_until("the job to be admitted", async || !client.get(&id).await.attempts.is_empty()).await;
        let seconds = started_at.elapsed().as_secs_f64();

        Self { launcher, server, runtime, client, folder }.stop().await;
        seconds
    }
}

/// Returns the seconds that a job of `replicas` takes from its submission until all replicas run, and from its kill
/// until it has ended.
async fn measure_large_job(gpus: usize, replicas: usize) -> [f64; 2] {
    let cluster = SimulatedCluster::start(gpus).await;
    let mut spec = job_spec();
    spec["jax"] = json!({"processes": replicas});
    let mut id = String::new();
    let start = async {
        id = cluster.client.submit(spec).await;
        cluster.wait_until_any_in("TASK_STATE_RUNNING").await;
    };
    let start_seconds = seconds_for(start).await;
    let end = async {
        cluster.client.kill(&id).await;
        cluster.wait_until_any_in("TASK_STATE_KILLED").await;
    };
    let end_seconds = seconds_for(end).await;
    assert!(cluster.launcher.is_empty());
    cluster.stop().await;
    [start_seconds, end_seconds]
}

async fn compare_large_jobs(environment: &Environment, gpus: usize) {
    let sizes = [environment.full_or_tiny(410, 2), environment.full_or_tiny(4096, 20)];
    let small = measure_large_job(gpus, sizes[0]).await;
    let large = measure_large_job(gpus, sizes[1]).await;
    for (index, step) in ["submit until all run", "kill until gone"].into_iter().enumerate() {
        print_figure(&format!("{step}, {} replicas", sizes[0]), small[index], "s");
        print_figure(&format!("{step}, {} replicas", sizes[1]), large[index], "s");
        environment.targets.add_ratio(
            &format!("A job of {} replicas, from {step}", sizes[1]),
            (large[index], "s"),
            (&format!("{} replicas", sizes[0]), small[index]),
            Target::AtMost(12.0),
        );
    }
}

pub async fn run(environment: &Environment) {
    let gpus = environment.full_or_tiny(40_000, 200);

    // Long jobs take all but these GPUs, which are left for short jobs and for the job that a new leader admits.
    let free_gpus = environment.full_or_tiny(1000, 100);
    let long_jobs = gpus - free_gpus;
    let cluster = SimulatedCluster::start(gpus).await;
    print_figure(&format!("starting {long_jobs} jobs on {gpus} GPUs"), cluster.fill(long_jobs).await, "/s");
    let completed_per_second = cluster.measure_short_jobs(environment.full_or_tiny(10_000, 100)).await;
    print_figure(&format!("short jobs completed beside {long_jobs} running jobs"), completed_per_second, "/s");
    let memory = process_memory_mib("self", "VmRSS").unwrap();
    print_figure("memory, with the fake cluster and the client", memory, "MiB");
    environment.targets.add_value(&format!("Memory with {long_jobs} live"), (memory, "MiB"), Target::AtMost(1024.0));

    let seconds = cluster.measure_new_leader().await;
    let few_long_jobs = (long_jobs / 10).next_multiple_of(100);
    let cluster = SimulatedCluster::start(gpus).await;
    cluster.fill(few_long_jobs).await;
    let few_jobs_seconds = cluster.measure_new_leader().await;
    print_figure(&format!("a new leader with {few_long_jobs} live, until it admits a job"), few_jobs_seconds, "s");
    print_figure(&format!("a new leader with {long_jobs} live, until it admits a job"), seconds, "s");
    environment.targets.add_ratio(
        &format!("A new leader with {long_jobs} live, until it admits a job"),
        (seconds, "s"),
        (&format!("With {few_long_jobs}"), few_jobs_seconds),
        Target::AtMost(12.0),
    );

    compare_large_jobs(environment, gpus).await;

    let Some(cluster) = &environment.cluster else {
        return println!("  Kubernetes Jobs: not measured, since no cluster was given");
    };
    let baseline = cluster.with_namespace(async |name| measure_kubernetes(environment, cluster, name).await).await;
    print_figure("suspended Kubernetes Jobs created", baseline.per_second, "/s");
    environment.targets.add_ratio(
        &format!("Short jobs completed beside {long_jobs} running jobs"),
        (completed_per_second, "/s"),
        ("Kubernetes Jobs created", baseline.per_second),
        Target::AtLeast(1.0),
    );
}
