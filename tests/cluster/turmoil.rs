//! Chaos: clients and watchers go on while servers are killed and frozen, PostgreSQL crashes and the API server stands
//! still. `YARD_FAULTS` says how often, and `YARD_SEED` in which order.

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
    servers::leads,
    site::{Site, start_recording_spec, test_cluster_command},
    support::*,
};

const HANDOVER: Duration = Duration::from_secs(10);
/// After which a client tries another server.
const SILENCE: Duration = Duration::from_secs(2);
const WORK: &str = "for n in 1 2 3 4; do echo $YARD_ATTEMPT.$n; sleep 0.4; done";

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    KillAnyServer,
    KillLeader,
    FreezeLeader,
    CrashPostgres,
    PauseApi,
    KillLeaderWhileApiIsPaused,
}

use Fault::*;

const FAULTS: [Fault; 6] =
    [KillAnyServer, KillLeader, FreezeLeader, CrashPostgres, PauseApi, KillLeaderWhileApiIsPaused];

struct Installation {
    servers: [Server; 3],
    postgres: Postgres,
    handovers: BTreeMap<Fault, Vec<Duration>>,
}

/// Also a test that fails leaves the API server running.
struct Paused;

impl Paused {
    async fn api() -> Self {
        FinishedCommand::run(&mut test_cluster_command(&["pause"])).await.expect_success();
        Self
    }
}

impl Drop for Paused {
    fn drop(&mut self) {
        test_cluster_command(&["resume"]).as_std_mut().status().unwrap();
    }
}

impl Installation {
    /// Its place. `other_than` is not asked.
    async fn leader(&self, other_than: Option<usize>) -> usize {
        let mut found = None;
        wait_until("a leader", async || {
            for place in (0..3).filter(|place| Some(*place) != other_than) {
                found = found.or(leads(&self.servers[place]).await.then_some(place));
            }
            found.is_some()
        })
        .await;
        found.unwrap()
    }

    /// Returns its place, once another leads.
    async fn depose(&mut self, fault: Fault, signal: Signal) -> usize {
        let (leader, began) = (self.leader(None).await, Instant::now());
        self.servers[leader].signal(signal);
        self.leader(Some(leader)).await;
        self.handovers.entry(fault).or_default().push(began.elapsed());
        leader
    }

    async fn restart(&mut self, place: usize) {
        self.servers[place].crash().await;
        self.servers[place].start().await;
    }

    async fn suffer(&mut self, fault: Fault, rng: &mut Rng) {
        let a_while = sleep(Duration::from_millis(rng.u64(..3000)));
        match fault {
            KillAnyServer => self.restart(rng.usize(..3)).await,
            KillLeader | KillLeaderWhileApiIsPaused => {
                let paused = if fault == KillLeader { None } else { Some(Paused::api().await) };
                let leader = self.depose(fault, Signal::SIGKILL).await;
                a_while.await;
                drop(paused);
                self.restart(leader).await;
            }
            FreezeLeader => {
                let leader = self.depose(fault, Signal::SIGSTOP).await;
                sleep(Duration::from_millis(rng.u64(..3000))).await;
                self.servers[leader].signal(Signal::SIGCONT);
                wait_until("it to step down", async || !leads(&self.servers[leader]).await).await;
            }
            CrashPostgres => {
                self.postgres.crash().await;
                a_while.await;
                self.postgres.start().await;
                // Until each has noticed, the one that led would still be taken for the leader.
                wait_until("all to be back", async || {
                    self.servers[0].run_yard(&["doctor"]).await.stdout.contains("Servers: 3. Server")
                })
                .await;
            }
            PauseApi => {
                let _paused = Paused::api().await;
                a_while.await;
            }
        }
    }
}

/// One who calls whichever server answers.
struct Caller<'a> {
    clients: &'a [Client],
    rng: Rng,
    resumed: &'a Cell<usize>,
}

/// `None` if it is worth another try. Any other failure fails the test.
async fn patiently<T>(call: impl Future<Output = Result<T, Status>>) -> Option<T> {
    let outcome = timeout(SILENCE, call).await.ok()?;
    let may_pass = |status: &Status| status.code() == Code::Unavailable || std::error::Error::source(status).is_some();
    assert!(outcome.as_ref().err().is_none_or(may_pass), "{:?}", outcome.err());
    if outcome.is_err() {
        sleep(Duration::from_millis(100)).await;
    }
    outcome.ok()
}

impl<'a> Caller<'a> {
    fn any(&mut self) -> &'a Client {
        &self.clients[self.rng.usize(..self.clients.len())]
    }

    async fn call(&mut self, rpc: &str, request: Value) -> Value {
        loop {
            if let Some(reply) = patiently(self.any().try_call(rpc, request.clone())).await {
                return reply;
            }
        }
    }

    /// Adds the stream's messages to `seen` until it ends, and resumes it whenever it breaks.
    async fn follow(&mut self, rpc: &str, mut request: Value, seen: &RefCell<Vec<Value>>) {
        loop {
            let Some(mut stream) = patiently(self.any().open_stream(rpc, request.clone())).await else { continue };
            while let Some(message) = patiently(stream.message()).await {
                let Some(message) = message else { return };
                request["cursor"] = message["cursor"].clone();
                seen.borrow_mut().extend(message.get("heartbeat").is_none().then_some(message));
            }
            self.resumed.set(self.resumed.get() + 1);
        }
    }

    async fn run_job(&mut self) -> Job {
        let (attempts, is_killed) = (1 + usize::from(self.rng.u8(..4) == 0), self.rng.u8(..6) == 0);
        let mut spec = start_recording_spec(&format!("{WORK}; [ $YARD_ATTEMPT = {attempts} ]"));
        (spec["resources"], spec["maxRetries"]) = (json!({"gpus": self.rng.u8(1..3)}), json!(1));
        let request = json!({"spec": spec, "requestId": self.rng.u64(..).to_string()});
        let reply = self.call("SubmitJob", request).await;
        let (id, chunks) = (reply["job"]["task"]["id"].as_str().unwrap().to_owned(), RefCell::default());
        if is_killed {
            sleep(Duration::from_millis(self.rng.u64(..3000))).await;
            self.call("KillJob", json!({"id": id})).await;
        }
        self.follow("StreamLogs", json!({"taskId": id, "follow": true}), &chunks).await;
        let data = |chunk: Value| message_from_json::<marshalyard::proto::StreamLogsResponse>(chunk).data;
        Job {
            id,
            attempts,
            is_killed,
            log: String::from_utf8(chunks.take().into_iter().flat_map(data).collect()).unwrap(),
        }
    }
}

struct Job {
    id: String,
    /// Unless it is killed.
    attempts: usize,
    is_killed: bool,
    /// As it was streamed.
    log: String,
}

impl Job {
    async fn check(&self, site: &Site, admin: &Client) {
        let (task, starts) = (admin.get(&self.id).await, site.recorded_starts(&self.id));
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
    let setting = |name, usual: u64| std::env::var(name).map_or(usual, |text| text.parse().unwrap());
    let (seed, faults) = (setting("YARD_SEED", 7), setting("YARD_FAULTS", 12) as usize);
    let (mut site, postgres, mut rng) = (Site::new_exclusive().await, Postgres::here().await, Rng::with_seed(seed));
    (site.server.config["database_url"], site.server.config["grpc"]["heartbeat"]) =
        (json!(postgres.url()), json!("500ms"));
    // So that a pause outlasts some requests, whose outcome is then unknown.
    site.server.config["kubernetes"]["request_timeout"] = json!("1s");
    site.server.set_token(&marshalyard::auth::new_token().unwrap());
    let mut servers = [(); 3].map(|()| site.server.new_peer_server().with_metrics_port());
    let clients = join_all(servers.iter_mut().map(Server::start)).await;
    let (admin, mut installation) = (&clients[0], Installation { servers, postgres, handovers: BTreeMap::new() });
    site.add_start_record_storage(admin).await;
    admin.update_vc(json!({"name": "default", "quota": {"gpus": {"any": 6}}}), "").await;

    let (is_calm, resumed, began) = (Cell::new(false), Cell::new(0), Instant::now());
    let mut caller = || Caller { clients: &clients, rng: rng.fork(), resumed: &resumed };
    let submitters = join_all([(); 6].map(|()| caller()).map(async |mut caller| {
        let mut jobs = Vec::new();
        while !is_calm.get() {
            jobs.push(caller.run_job().await);
        }
        jobs
    }));
    let watched = <[RefCell<Vec<Value>>; 3]>::default();
    let watchers = watched.each_ref().map(|seen| (caller(), seen));
    let mut watchers =
        join_all(watchers.map(async |(mut caller, seen)| caller.follow("WatchEvents", json!({}), seen).await));
    let mut order = Vec::from_iter(FAULTS.into_iter().cycle().take(faults));
    rng.shuffle(&mut order);
    let storm = async {
        for fault in order {
            sleep(Duration::from_millis(rng.u64(..2000))).await;
            installation.suffer(fault, &mut rng).await;
        }
        is_calm.set(true);
        sleep(WAIT_TIMEOUT).await;
    };
    let jobs = tokio::select! {
        jobs = submitters => Vec::from_iter(jobs.into_iter().flatten()),
        () = storm => panic!("some jobs have not ended"),
        _ = &mut watchers => panic!("the streams of all events have ended"),
    };

    let log =
        collect_stream(admin.open_stream("WatchEvents", json!({"replayOnly": true})).await.map(tonic::Response::new))
            .await
            .unwrap();
    let caught_up = wait_until("the watchers", async || watched.iter().all(|seen| seen.borrow().len() >= log.len()));
    tokio::select! { () = caught_up => {}, _ = watchers => unreachable!() }
    assert!(watched.iter().all(|seen| *seen.borrow() == log), "a resumed stream differs from the log");
    let stored = std::collections::BTreeSet::from_iter(log.iter().map(|it| it["event"]["taskId"].as_str().unwrap()));
    assert_eq!((stored.len(), stored), (jobs.len(), jobs.iter().map(|job| job.id.as_str()).collect()));
    for job in &jobs {
        job.check(&site, admin).await;
    }
    wait_until("every object to go", async || site.task_object_names().await.is_empty()).await;
    let usage = admin.call("GetVirtualCluster", json!({"name": "default"})).await["usage"]["gpus"][0].take();
    assert_eq!((usage.get("used"), &usage["available"]), (None, &json!("6")));

    let (jobs, events, resumed, seconds) = (jobs.len(), log.len(), resumed.get(), began.elapsed().as_secs());
    println!("seed {seed}: {faults} faults in {seconds} s; {jobs} jobs, {events} events, {resumed} streams resumed");
    for (fault, times) in &mut installation.handovers {
        times.sort();
        let (median, longest) = (times[times.len() / 2], times[times.len() - 1]);
        println!("{fault:?}: {} times; until another led, median {median:.1?} and at most {longest:.1?}", times.len());
        assert!(longest < HANDOVER);
    }
}
