//! Several servers on one PostgreSQL, and one whose database or cluster is out of reach.

use std::sync::Arc;

use futures::future::join_all;
use marshalyard::{
    domain::lifecycle::Change,
    launcher::{Clearance, Given, LaunchError},
    proto::{TaskState, WatchEventsRequest},
    store::{Database, Seat, Store},
};
use nix::sys::signal::Signal;
use sea_orm::{ConnectionTrait, TransactionTrait};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::{
    contract::recovery::half_launch,
    postgres::{Postgres, tap},
    proxy::{ALWAYS, CALLS, Call, Fault},
    site::{Site, noting, pod_name},
    support::*,
    tripwire::Tripwire,
};

pub async fn leads(server: &Server) -> bool {
    server.metric("yard_leader").await == Some(1.0)
}

/// Starts the site's server as the leader, and then a second.
async fn pair(site: &mut Site, change: impl FnOnce(&mut Server)) -> (Client, Server, Client) {
    site.server.config["telemetry"]["listen"] = json!(site.server.address_of(9090));
    let first = site.server.start().await;
    until("a leader", async || leads(&site.server).await).await;
    let mut follower = site.server.replica().watched();
    change(&mut follower);
    let second = follower.start().await;
    (first, follower, second)
}

#[tokio::test]
async fn servers_that_start_together_on_an_empty_database_migrate_it_once_and_one_leads() {
    let site = Site::new().await;
    site.server.set_token(&marshalyard::auth::new_token().unwrap());
    let mut servers = [(); 3].map(|()| site.server.replica().watched());
    let clients = join_all(servers.iter_mut().map(Server::start)).await;
    assert_eq!(clients[2].output_of(script("echo once")).await, "once\n");
    assert_eq!(join_all(servers.iter().map(leads)).await.iter().filter(|leads| **leads).count(), 1);
    assert_contains(servers[1].run(&["doctor"]).await.ok(), "Servers: 3.");
    let mut local = site.server.serve("127.0.0.1:0");
    assert_contains(
        Ran::of(local.args(["--launcher", "local"])).await.error(),
        "only if all have --launcher kubernetes",
    );
}

#[tokio::test]
async fn a_follower_serves_calls_streams_sessions_and_endpoints_and_is_woken_by_the_leaders_commits() {
    let mut site = Site::new().await;
    site.server.config["grpc"]["heartbeat"] = json!("1h");
    let (first, follower, second) = pair(&mut site, |_| ()).await;
    let ana = second.with_token(first.add_member("ana", "USER", "default").await.token());
    let serve =
        format!("mkdir /tmp/w; echo page >/tmp/w/index.html; httpd -h /tmp/w -p 8000; echo up; {GATE}; echo done");
    let id = ana.submit(json!({"script": serve, "ports": [{"name": "web", "port": 8000}]})).await;
    let mut waiting = follower.yard(&["logs", "-f", &id]);
    let waiting = waiting.spawn().unwrap();
    ana.has_logged(&id, "up").await;
    let task = ana.runs_attempt(&id, 1).await;

    let browser = Visitor::through(&site.server, &ana.link(&id, "web").await).await;
    assert_eq!(&*browser.via(&follower.address).get("/").await, "page\n");
    assert_eq!(follower.run(&["exec", &id, "echo", "inside"]).await.ok(), "inside\n");
    ana.call("AddCommand", json!({"id": id, "command": ["echo", "kept"]})).await;
    until("the command", async || ana.call("ListCommands", json!({"id": id})).await.to_string().contains("exitCode"))
        .await;
    let behind = ana.submit(json!({"script": "true", "after": [id]})).await;
    assert_contains(follower.run(&["explain", &behind]).await.ok(), &id[..8]);

    let stream = ana.tasks().watch_events(WatchEventsRequest::default()).await;
    site.open_gate(&task).await;
    assert_eq!(Ran::after(waiting).await.ok(), "up\ndone\n");
    ana.reaches(&behind, TaskState::Succeeded).await;
    first.call("UpdateUser", json!({"user": {"name": "ana", "disabled": true}})).await;
    assert_eq!(collect(stream).await.unwrap_err().code(), tonic::Code::Unauthenticated);
    assert!(!leads(&follower).await);
}

#[tokio::test]
async fn a_server_that_hears_no_notification_is_only_later() {
    let mut site = Site::new().await;
    let deaf = tap(&site.database_url, Default::default()).await;
    let (first, follower, second) = pair(&mut site, |follower| {
        (follower.config["database_url"], follower.config["grpc"]["heartbeat"]) = (json!(deaf), json!("300ms"));
    })
    .await;
    let ana = second.with_token(first.add_member("ana", "USER", "default").await.token());
    ana.call("WhoAmI", json!({})).await;
    assert_eq!(follower.run(&["run", "--", "sh", "-c", "echo a; sleep 1; echo b"]).await.ok(), "a\nb\n");
}

#[tokio::test]
async fn a_leader_that_wakes_from_a_freeze_starts_no_pod_and_commits_nothing() {
    let mut site = Site::new().await;
    site.server.config["kubernetes"]["request_timeout"] = json!("10m");
    let (proxy, released) = (site.add_proxy().await, CancellationToken::new());
    let (first, follower, second) = pair(&mut site, |follower| follower.env.clear()).await;
    site.add_notes(&first).await;
    first.output_of(script("true")).await;
    proxy.inject(Call::CreatePod, ALWAYS, Fault::Delay(released.clone()));
    let id = first.submit(noting("echo once")).await;
    proxy.has_hit(1).await;

    site.server.signal(Signal::SIGSTOP);
    let (task, events) = (second.reaches(&id, TaskState::Succeeded).await, second.events(&id).await);
    // So that no sweep comes before the kubelet.
    follower.signal(Signal::SIGSTOP);
    released.cancel();
    until("its pod to arrive", async || proxy.created() == 2).await;
    let late = site.pods.list(&Default::default()).await.unwrap().items.remove(0).spec.unwrap();
    assert_eq!((late.scheduling_gates.unwrap().len(), late.node_name), (1, None));
    site.server.signal(Signal::SIGCONT);
    until("the sweep", async || site.objects().await.is_empty()).await;
    follower.signal(Signal::SIGCONT);

    assert_eq!(first.output_of(script("echo later")).await, "later\n");
    assert_eq!((site.starts(&id), first.get(&id).await, first.events(&id).await), (vec!["1/0".into()], task, events));
}

#[tokio::test]
async fn a_write_in_a_term_that_is_over_is_refused() {
    let site = Site::new().await;
    let (database, mut terms) = (site.database(), Vec::new());
    for _ in 0..2 {
        let seat = Seat::take(&database, false).await.unwrap();
        let system = Store::open_from(&seat, &database, RULES).await.unwrap().system();
        seat.stand();
        let term = in_time("a term", system.watch_roll().wait_for(|roll| roll.term.is_some())).await.unwrap().term;
        terms.push(system.in_term(term.unwrap()));
    }
    let id = id_of(&store_task(&site.store().await, "admin", script("true")).await);
    let kill = || Change::Kill { by: "admin".into() };
    assert_contains(terms[0].apply(id, kill()).await.unwrap_err().to_string(), "no longer leads");
    assert!(terms[0].confirm_term().await.is_err() && terms[1].confirm_term().await.is_ok());
    assert_eq!(terms[1].apply(id, kill()).await.unwrap().state(), TaskState::Killed);
}

#[tokio::test]
async fn while_the_database_is_down_calls_are_unavailable_and_tasks_run_on() {
    let (mut site, mut postgres) = (Site::new().await, Postgres::here().await);
    site.server.config["database_url"] = json!(postgres.url());
    let client = site.server.start().await;
    let id = client.submit(script(&format!("echo before; {GATE}; echo during"))).await;
    let (task, follow) = (client.runs_attempt(&id, 1).await, site.server.yard(&["logs", "-f", &id]).spawn().unwrap());
    site.server.run(&["exec", &id, "true"]).await.ok();
    until("the stream", async || site.server.log().contains("StreamLogs")).await;

    postgres.crash().await;
    for (rpc, request) in [("SubmitJob", json!({"spec": script("true")})), ("GetJob", json!({"id": id}))] {
        assert_contains(client.refusal(rpc, request).await, "Unavailable: the database is unavailable");
    }
    assert_contains(site.server.run(&["doctor"]).await.stdout, "FAULT  database");
    site.open_gate(&task).await;

    postgres.start().await;
    assert_eq!(Ran::after(follow).await.ok(), "before\nduring\n");
    let task = client.reaches(&id, TaskState::Succeeded).await;
    assert_eq!((task.attempts.len(), client.list().await.len()), (1, 1));
}

#[tokio::test]
async fn a_database_that_does_not_exist_is_asked_for() {
    let site = Site::new().await;
    let (address, _) = site.database_url.rsplit_once('/').unwrap();
    let refusal = Seat::take(&Database::Postgres(format!("{address}/absent")), false).await.err().unwrap();
    assert_contains(refusal.to_string(), "database \"absent\" does not exist; create it");
}

#[tokio::test]
async fn tables_are_analyzed_as_they_grow_without_waiting_for_autovacuum() {
    let site = Site::new().await;
    let (store, database) = (site.store().await, site.connection().await);
    for table in ["tasks", "events"] {
        database.execute_unprepared(&format!("ALTER TABLE {table} SET (autovacuum_enabled = off)")).await.unwrap();
    }
    join_all((0..1024).map(|_| store_task(&store, "ana", script("x")))).await;
    let known = "SELECT FROM pg_class WHERE relname IN ('tasks', 'events') AND reltuples = 1024";
    until("statistics", async || database.execute_unprepared(known).await.unwrap().rows_affected() == 2).await;
}

#[tokio::test]
async fn a_database_that_falls_silent_in_the_middle_of_a_write_is_given_up_and_reached_anew() {
    let (mut site, tripwire) = (Site::new().await, Arc::<Tripwire>::default());
    site.server.config["database_url"] = json!(tap(&site.database_url, tripwire.clone()).await);
    let (client, database) = (site.server.start().await, site.connection().await);
    let terms_led = || site.server.log().matches("this server leads").count();
    until("the server to lead", async || terms_led() == 1).await;
    let lock = database.begin().await.unwrap();
    lock.execute_unprepared("SELECT * FROM installation FOR UPDATE").await.unwrap();
    let waiters = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    let fall_silent = async {
        until("the write", async || database.execute_unprepared(waiters).await.unwrap().rows_affected() > 0).await;
        tripwire.silence.send_replace(());
        // The server's transaction now gets the lock, and nobody ends it.
        lock.commit().await.unwrap();
    };
    let (outcome, ()) = tokio::join!(client.try_call("SubmitJob", json!({"spec": script("true")})), fall_silent);
    // It succeeds only if it was queued behind a write of the server's own.
    assert!(outcome.as_ref().err().is_none_or(|status| status.code() == tonic::Code::Unavailable), "{outcome:?}");
    // Until it has its seat again, calls may be told to come back.
    until("it to lead again", async || terms_led() > 1).await;
    assert_eq!(site.server.run(&["run", "--", "echo", "again"]).await.ok(), "again\n");
}

#[tokio::test]
async fn while_the_cluster_is_out_of_reach_submits_and_reads_work_and_nothing_is_lost() {
    let mut site = Site::new().await;
    site.server.config["telemetry"]["listen"] = json!(site.server.address_of(9090));
    let (proxy, client) = (site.add_proxy().await, site.server.start().await);
    let id = client.submit(script(&format!("{GATE}; echo during"))).await;
    let task = client.runs_attempt(&id, 1).await;

    CALLS.into_iter().for_each(|call| proxy.inject(call, ALWAYS, Fault::refuse(503, "down")));
    CALLS.into_iter().for_each(|call| proxy.break_open(call));
    let waiting = client.submit(script("true")).await;
    site.open_gate(&task).await;
    let staleness = async || site.server.metric("yard_watch_staleness_seconds").await.unwrap();
    until("the watch to count as stale", async || staleness().await > 2.0).await;
    assert_contains(site.server.run(&["doctor"]).await.stdout, "The Kubernetes API failed: down (503)");
    assert_eq!(client.get(&id).await.state(), TaskState::Running);

    proxy.heal();
    for id in [&id, &waiting] {
        assert_eq!(client.reaches(id, TaskState::Succeeded).await.attempts.len(), 1);
    }
    assert_eq!(client.log(&id).await, "during\n");
    until("the watch to count as current", async || staleness().await == 0.0).await;
}

#[tokio::test]
async fn the_doctor_sees_a_pod_that_the_store_believes_in_and_the_cluster_lacks() {
    let (site, client) = Site::started().await;
    let task = client.runs_attempt(&client.submit(script("sleep 300")).await, 1).await;
    // A frozen store takes no note of the loss.
    let lock = site.connection().await.begin().await.unwrap();
    lock.execute_unprepared("SELECT * FROM installation FOR UPDATE").await.unwrap();
    site.destroy(&task).await;
    let said = site.server.run(&["doctor"]).await.stdout;
    assert_contains(said, &format!("but do not exist: {}.", pod_name(&task)));
}

struct Leads(bool);

#[async_trait::async_trait]
impl Clearance for Leads {
    async fn check(&self) -> Result<(), LaunchError> {
        if self.0 { Ok(()) } else { Err(LaunchError::Transient("deposed".into())) }
    }
}

#[tokio::test]
async fn a_pod_keeps_its_gate_until_a_server_that_leads_lifts_it() {
    let site = Site::new().await;
    let store = site.store().await;
    let (task, launcher) = (store_task(&store, "admin", script("true")).await, site.launcher(&store).await);
    let replica = half_launch(&store, &*launcher, &task, 1, 0).await.remove(0);
    let intent = store.system().intent(replica.attempt).await.unwrap().unwrap();
    for (leads, gates) in [(false, 1), (true, 0)] {
        let given = Given { clearance: Some(Arc::new(Leads(leads))), ..Given::default() };
        let started = launcher.start(&replica, &intent.replicas[0].definition, &given).await;
        let pod = site.pods.get(&replica.object_name()).await.unwrap().spec.unwrap();
        assert_eq!((started.is_ok(), pod.scheduling_gates.unwrap_or_default().len()), (leads, gates));
    }
}
