//! This chaos test checks that no fault loses or repeats work.
//!
//! Three servers share one PostgreSQL. Six clients submit, kill and follow jobs, and three more watch all events.
//! Meanwhile servers are killed and frozen, PostgreSQL crashes, and the Kubernetes API server is paused. `YARD_FAULTS`
//! sets the number of faults, and `YARD_SEED` their order. A second test runs the jobs on three more nodes, and cuts
//! those nodes off too.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::{Duration, Instant},
};

use fastrand::Rng;
use futures::future::join_all;
use marshalyard::proto::TaskState;
use nix::sys::signal::Signal;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};
use tonic::{Code, Status};

use crate::{
    postgres::Postgres,
    servers::is_leader,
    site::{Site, start_recording_spec, test_cluster_command},
    support::*,
    workers::WorkerNodes,
};

/// Another server must take over from a killed or frozen leader within this time.
const MAX_HANDOVER_TIME: Duration = Duration::from_secs(10);
/// How long a client waits for an answer before it tries again, on a server picked at random.
const CALL_TIMEOUT: Duration = Duration::from_secs(2);
/// The script of every job, which prints four lines in each attempt.
const JOB_SCRIPT: &str = "for n in 1 2 3 4; do echo $YARD_ATTEMPT.$n; sleep 0.4; done";

/// The kinds of fault that the test causes. "Api" is the Kubernetes API server, and "freeze" means SIGSTOP.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillAnyServer,
    KillLeader,
    FreezeLeader,
    CrashPostgres,
    PauseApi,
    KillLeaderWhileApiIsPaused,
    /// A node is cut off for too short a time to count as lost, so its jobs must not notice.
    CutOffNode,
}

use Fault::*;

/// The faults that need no worker nodes.
const FAULTS: [Fault; 6] =
    [KillAnyServer, KillLeader, FreezeLeader, CrashPostgres, PauseApi, KillLeaderWhileApiIsPaused];

/// The servers and the database that the faults are applied to.
struct Installation {
    servers: [Server; 3],
    postgres: Postgres,
    /// The nodes that run the jobs, if the test has booted any.
    workers: Option<WorkerNodes>,
    /// For each kind of fault, how long each change of leader took.
    handovers: BTreeMap<Fault, Vec<Duration>>,
}

/// A guard that keeps the Kubernetes API server paused. Dropping the guard resumes the API server, even if the test
/// fails.
struct ApiServerPause;

impl ApiServerPause {
    async fn begin() -> Self {
        FinishedCommand::run(&mut test_cluster_command(&["pause"])).await.expect_success();
        Self
    }
}

impl Drop for ApiServerPause {
    fn drop(&mut self) {
        test_cluster_command(&["resume"]).as_std_mut().status().unwrap();
    }
}

impl Installation {
    /// Waits until a server leads, and returns its index. The server at index `other_than` is not asked.
    async fn wait_for_leader(&self, other_than: Option<usize>) -> usize {
        let mut found = None;
        wait_until("a leader", async || {
            for index in (0..3).filter(|index| Some(*index) != other_than) {
                found = found.or(is_leader(&self.servers[index]).await.then_some(index));
            }
            found.is_some()
        })
        .await;
        found.unwrap()
    }

    /// Sends `signal` to the leader, and records how long it takes until another server leads. Returns the old leader's
    /// index.
    async fn depose_leader(&mut self, fault: Fault, signal: Signal) -> usize {
        let leader = self.wait_for_leader(None).await;
        let began = Instant::now();
        self.servers[leader].signal(signal);
        self.wait_for_leader(Some(leader)).await;
        self.handovers.entry(fault).or_default().push(began.elapsed());
        leader
    }

    async fn restart(&mut self, index: usize) {
        self.servers[index].crash().await;
        self.servers[index].start().await;
    }

    /// Causes one fault, and then undoes it.
    async fn inject_fault(&mut self, fault: Fault, rng: &mut Rng) {
        // This timer starts now, although it is awaited later.
        let outage = sleep(Duration::from_millis(rng.u64(..3000)));
        match fault {
            KillAnyServer => self.restart(rng.usize(..3)).await,
            KillLeader | KillLeaderWhileApiIsPaused => {
                let paused = if fault == KillLeader { None } else { Some(ApiServerPause::begin().await) };
                let leader = self.depose_leader(fault, Signal::SIGKILL).await;
                outage.await;
                drop(paused);
                self.restart(leader).await;
            }
            FreezeLeader => {
                let leader = self.depose_leader(fault, Signal::SIGSTOP).await;
                sleep(Duration::from_millis(rng.u64(..3000))).await;
                self.servers[leader].signal(Signal::SIGCONT);
                wait_until("the old leader to step down", async || !is_leader(&self.servers[leader]).await).await;
            }
            CrashPostgres => {
                self.postgres.crash().await;
                outage.await;
                self.postgres.start().await;
                // A server that has not noticed the crash yet may still report that it leads, so the next fault must
                // wait until all servers have rejoined.
                wait_until("all servers to be back", async || {
                    self.servers[0].run_yard(&["doctor"]).await.stdout.contains("Servers: 3. Server")
                })
                .await;
            }
            CutOffNode => {
                let workers = self.workers.as_ref().unwrap();
                let node = rng.choice(workers.names()).unwrap();
                workers.unplug(&node).await;
                sleep(Duration::from_millis(rng.u64(..10_000))).await;
                workers.plug_in(&node).await;
            }
            PauseApi => {
                let _paused = ApiServerPause::begin().await;
                outage.await;
            }
        }
    }
}

/// A client that retries on servers picked at random until one answers.
struct RetryingClient<'a> {
    clients: &'a [Client],
    rng: Rng,
    /// How often a stream has been resumed, counted over all clients.
    resumed: &'a Cell<usize>,
}

/// Awaits a call, and returns `None` if the call timed out or is worth another try. Any other failure fails the test.
async fn await_retryable<T>(call: impl Future<Output = Result<T, Status>>) -> Option<T> {
    let outcome = timeout(CALL_TIMEOUT, call).await.ok()?;
    let is_transient =
        |status: &Status| status.code() == Code::Unavailable || std::error::Error::source(status).is_some();
    assert!(outcome.as_ref().err().is_none_or(is_transient), "{:?}", outcome.err());

    if outcome.is_err() {
        sleep(Duration::from_millis(100)).await;
    }
    outcome.ok()
}

impl<'a> RetryingClient<'a> {
    fn random_client(&mut self) -> &'a Client {
        &self.clients[self.rng.usize(..self.clients.len())]
    }

    /// Repeats a unary call until a server answers, and returns the reply.
    async fn call(&mut self, rpc: &str, request: Value) -> Value {
        loop {
            if let Some(reply) = await_retryable(self.random_client().try_call(rpc, request.clone())).await {
                return reply;
            }
        }
    }

    /// Adds the stream's messages, except heartbeats, to `received` until the stream ends. Resumes the stream from its
    /// last cursor whenever it breaks.
    async fn follow(&mut self, rpc: &str, mut request: Value, received: &RefCell<Vec<Value>>) {
        loop {
            let Some(mut stream) = await_retryable(self.random_client().open_stream(rpc, request.clone())).await else {
                continue;
            };
            while let Some(message) = await_retryable(stream.message()).await {
                let Some(message) = message else { return };
                request["cursor"] = message["cursor"].clone();
                if message.get("heartbeat").is_none() {
                    received.borrow_mut().push(message);
                }
            }
            self.resumed.set(self.resumed.get() + 1);
        }
    }

    /// Submits a job and follows its log to the end. One job in four needs a retry, and one in six is killed.
    async fn run_job(&mut self, is_on_workers: bool) -> Job {
        let attempts = 1 + usize::from(self.rng.u8(..4) == 0);
        let is_killed = self.rng.u8(..6) == 0;
        let mut spec = start_recording_spec(&format!("{JOB_SCRIPT}; [ $YARD_ATTEMPT = {attempts} ]"));
        // Worker nodes have no GPUs. Each has room for two jobs, so the six clients' jobs need all three nodes.
        let cpu = format!("{}m", std::thread::available_parallelism().unwrap().get() * 400);
        spec["resources"] = if is_on_workers { json!({"cpu": cpu}) } else { json!({"gpus": self.rng.u8(1..3)}) };
        spec["maxRetries"] = json!(1);

        let request = json!({"spec": spec, "requestId": self.rng.u64(..).to_string()});
        let reply = self.call("SubmitJob", request).await;
        let id = reply["job"]["task"]["id"].as_str().unwrap().to_owned();
        if is_killed {
            sleep(Duration::from_millis(self.rng.u64(..3000))).await;
            self.call("KillJob", json!({"id": id})).await;
        }

        let chunks = RefCell::default();
        self.follow("StreamLogs", json!({"taskId": id, "follow": true}), &chunks).await;
        let data = |chunk: Value| message_from_json::<marshalyard::proto::StreamLogsResponse>(chunk).data;
        let log = String::from_utf8(chunks.take().into_iter().flat_map(data).collect()).unwrap();
        Job { id, attempts, is_killed, log }
    }
}

/// What a client expects of a job that it submitted, and what it saw.
struct Job {
    id: String,
    /// How many attempts the job needs, unless it is killed.
    attempts: usize,
    is_killed: bool,
    /// The log as it was streamed during the faults.
    log: String,
}

impl Job {
    /// Asserts that the job has ended, that no attempt ran twice, and that the streamed log equals the stored log.
    async fn check(&self, site: &Site, admin: &Client) {
        let task = admin.get(&self.id).await;
        let starts = site.recorded_starts(&self.id);

        assert!(task.state().has_ended() && task.faults == 0, "{task:?}");
        assert!(
            starts.windows(2).all(|pair| pair[0] != pair[1]) && starts.len() <= task.attempts.len(),
            "{starts:?} {task:?}"
        );
        assert_eq!(self.log, admin.log(&self.id).await);
        if !self.is_killed {
            let lines = (1..=self.attempts).flat_map(|attempt| (1..=4).map(move |line| format!("{attempt}.{line}\n")));
            assert_eq!(
                (task.state(), starts.len(), &self.log),
                (TaskState::Succeeded, self.attempts, &lines.collect()),
                "{task:?}"
            );
        }
    }
}

#[tokio::test]
async fn no_fault_loses_or_repeats_work() {
    run_chaos(false).await;
}

#[tokio::test]
#[ignore = "it takes too long for the suite; docs/reference/testing.md has its command"]
async fn no_fault_on_three_nodes_loses_or_repeats_work() {
    run_chaos(true).await;
}

async fn run_chaos(is_on_workers: bool) {
    let setting = |name, default: u64| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let seed = setting("YARD_SEED", 7);
    let faults = setting("YARD_FAULTS", 12) as usize;

    let mut site = Site::new_exclusive().await;
    let postgres = Postgres::start_on_loopback().await;
    let mut rng = Rng::with_seed(seed);
    site.server.config["database_url"] = json!(postgres.url());
    site.server.config["grpc"]["heartbeat"] = json!("500ms");
    // With this short timeout, some requests time out while the API server is paused. The Marshalyard server then does
    // not know whether they took effect.
    site.server.config["kubernetes"]["request_timeout"] = json!("1s");
    site.server.set_token(&marshalyard::auth::new_token().unwrap());
    let mut servers = [(); 3].map(|()| site.server.new_peer_server().with_metrics_port());
    let clients = join_all(servers.iter_mut().map(Server::start)).await;
    let admin = &clients[0];
    let workers = if is_on_workers { Some(WorkerNodes::boot(&site, admin, 3, &[]).await) } else { None };
    let mut installation = Installation { servers, postgres, workers, handovers: BTreeMap::new() };
    site.add_start_record_storage(admin).await;
    admin.update_vc(json!({"name": "default", "quota": {"gpus": {"any": 6}}}), "").await;

    // The clients keep working until the last fault is over.
    let faults_are_over = Cell::new(false);
    let resumed = Cell::new(0);
    let began = Instant::now();
    let mut client = || RetryingClient { clients: &clients, rng: rng.fork(), resumed: &resumed };
    let submitters = join_all([(); 6].map(|()| client()).map(async |mut client| {
        let mut jobs = Vec::new();
        while !faults_are_over.get() {
            jobs.push(client.run_job(is_on_workers).await);
        }
        jobs
    }));
    let watched = <[RefCell<Vec<Value>>; 3]>::default();
    let watchers = watched.each_ref().map(|received| (client(), received));
    let mut watchers =
        join_all(watchers.map(async |(mut client, received)| client.follow("WatchEvents", json!({}), received).await));

    let kinds = FAULTS.into_iter().chain(is_on_workers.then_some(CutOffNode));
    let mut order = Vec::from_iter(kinds.cycle().take(faults));
    rng.shuffle(&mut order);
    let inject_faults = async {
        for fault in order {
            sleep(Duration::from_millis(rng.u64(..2000))).await;
            installation.inject_fault(fault, &mut rng).await;
        }
        faults_are_over.set(true);
        sleep(WAIT_TIMEOUT).await;
    };
    let jobs = tokio::select! {
        jobs = submitters => Vec::from_iter(jobs.into_iter().flatten()),
        () = inject_faults => panic!("some jobs have not ended"),
        _ = &mut watchers => panic!("the streams of all events have ended"),
    };

    // Every watcher has received exactly the stored events.
    let replay = admin.open_stream("WatchEvents", json!({"replayOnly": true})).await;
    let log = collect_stream(replay.map(tonic::Response::new)).await.unwrap();
    let caught_up =
        wait_until("the watchers", async || watched.iter().all(|received| received.borrow().len() >= log.len()));
    tokio::select! {
        () = caught_up => {}
        _ = watchers => unreachable!(),
    }
    assert!(watched.iter().all(|received| *received.borrow() == log), "a resumed stream differs from the log");

    // Every acknowledged job exists once, and there is no other job.
    let stored_ids =
        std::collections::BTreeSet::from_iter(log.iter().map(|message| message["event"]["taskId"].as_str().unwrap()));
    assert_eq!((stored_ids.len(), stored_ids), (jobs.len(), jobs.iter().map(|job| job.id.as_str()).collect()));
    for job in &jobs {
        job.check(&site, admin).await;
    }

    // No object is left, and no quota is in use.
    wait_until("every object to go", async || site.task_object_names().await.is_empty()).await;
    let usage = admin.call("GetVirtualCluster", json!({"name": "default"})).await["usage"]["gpus"][0].take();
    assert_eq!((usage.get("used"), &usage["available"]), (None, &json!("6")));

    let nodes = log.iter().filter_map(|message| message["event"]["node"].as_str());
    assert!(!is_on_workers || std::collections::BTreeSet::from_iter(nodes).len() == 3, "a node has run no job");

    let jobs = jobs.len();
    let events = log.len();
    let resumed = resumed.get();
    let seconds = began.elapsed().as_secs();
    println!("seed {seed}: {faults} faults in {seconds} s; {jobs} jobs, {events} events, {resumed} streams resumed");
    for (fault, times) in &mut installation.handovers {
        times.sort();
        let median = times[times.len() / 2];
        let longest = times[times.len() - 1];
        println!("{fault:?}: {} times; until another led, median {median:.1?} and at most {longest:.1?}", times.len());
        assert!(longest < MAX_HANDOVER_TIME);
    }
}
