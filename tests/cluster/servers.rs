//! Several servers on one PostgreSQL, and one whose database or cluster is out of reach.

use std::sync::Arc;

use futures::future::join_all;
use marshalyard::{
    domain::lifecycle::TaskChange,
    launcher::{LaunchError, LeadershipCheck, StartParameters},
    proto::{TaskState, WatchEventsRequest},
    store::{Database, LeaderElection, Store},
};
use nix::sys::signal::Signal;
use sea_orm::{ConnectionTrait, TransactionTrait};
use serde_json::json;
use tokio_util::sync::CancellationToken;

use crate::{
    contract::recovery::half_launch,
    postgres::{Postgres, tap},
    proxy::{ALWAYS, CALLS, Call, Fault},
    site::{Site, pod_name, start_recording_spec},
    support::*,
    tripwire::Tripwire,
};

pub async fn leads(server: &Server) -> bool {
    server.metric("yard_leader").await == Some(1.0)
}

/// Starts the site's server as the leader, and then a second.
async fn pair(site: &mut Site, change: impl FnOnce(&mut Server)) -> (Client, Server, Client) {
    site.server.config["telemetry"]["listen"] = json!(site.server.address_with_port(9090));
    let first = site.server.start().await;
    wait_until("a leader", async || leads(&site.server).await).await;
    let mut follower = site.server.new_peer_server().with_metrics_port();
    change(&mut follower);
    let second = follower.start().await;
    (first, follower, second)
}

#[tokio::test]
async fn servers_that_start_together_on_an_empty_database_migrate_it_once_and_one_leads() {
    let site = Site::new().await;
    site.server.set_token(&marshalyard::auth::new_token().unwrap());
    let mut servers = [(); 3].map(|()| site.server.new_peer_server().with_metrics_port());
    let clients = join_all(servers.iter_mut().map(Server::start)).await;
    assert_eq!(clients[2].run_and_get_log(script_spec("echo once")).await, "once\n");
    assert_eq!(join_all(servers.iter().map(leads)).await.iter().filter(|leads| **leads).count(), 1);
    assert_contains(servers[1].run_yard(&["doctor"]).await.expect_success(), "Servers: 3.");
    let mut local = site.server.serve_command("127.0.0.1:0");
    assert_contains(
        FinishedCommand::run(local.args(["--launcher", "local"])).await.expect_failure(),
        "only if all have --launcher kubernetes",
    );
}

#[tokio::test]
async fn a_follower_serves_calls_streams_sessions_and_endpoints_and_is_woken_by_the_leaders_commits() {
    let mut site = Site::new().await;
    site.server.config["grpc"]["heartbeat"] = json!("1h");
    let (first, follower, second) = pair(&mut site, |_| ()).await;
    let ana = second.with_token(first.add_member("ana", "USER", "default").await.token());
    let serve = format!(
        "mkdir /tmp/w; echo page >/tmp/w/index.html; httpd -h /tmp/w -p 8000; echo up; {WAIT_FOR_GATE}; echo done"
    );
    let id = ana.submit(json!({"script": serve, "ports": [{"name": "web", "port": 8000}]})).await;
    let mut waiting = follower.yard_command(&["logs", "-f", &id]);
    let waiting = waiting.spawn().unwrap();
    ana.wait_for_log_text(&id, "up").await;
    let task = ana.wait_for_ready_attempt(&id, 1).await;

    let browser = HttpTestClient::from_link(&site.server, &ana.create_open_link(&id, "web").await).await;
    assert_eq!(&*browser.via_address(&follower.address).get("/").await, "page\n");
    assert_eq!(follower.run_yard(&["exec", &id, "echo", "inside"]).await.expect_success(), "inside\n");
    ana.call("AddCommand", json!({"id": id, "command": ["echo", "kept"]})).await;
    wait_until("the command", async || {
        ana.call("ListCommands", json!({"id": id})).await.to_string().contains("exitCode")
    })
    .await;
    let behind = ana.submit(json!({"script": "true", "after": [id]})).await;
    assert_contains(follower.run_yard(&["explain", &behind]).await.expect_success(), &id[..8]);

    let stream = ana.tasks().watch_events(WatchEventsRequest::default()).await;
    site.open_gate(&task).await;
    assert_eq!(FinishedCommand::wait_for(waiting).await.expect_success(), "up\ndone\n");
    ana.wait_for_state(&behind, TaskState::Succeeded).await;
    first.call("UpdateUser", json!({"user": {"name": "ana", "disabled": true}})).await;
    assert_eq!(collect_stream(stream).await.unwrap_err().code(), tonic::Code::Unauthenticated);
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
    assert_eq!(
        follower.run_yard(&["run", "--", "sh", "-c", "echo a; sleep 1; echo b"]).await.expect_success(),
        "a\nb\n"
    );
}

#[tokio::test]
async fn a_leader_that_wakes_from_a_freeze_starts_no_pod_and_commits_nothing() {
    let mut site = Site::new().await;
    site.server.config["kubernetes"]["request_timeout"] = json!("10m");
    let (proxy, released) = (site.add_proxy().await, CancellationToken::new());
    let (first, follower, second) = pair(&mut site, |follower| follower.env.clear()).await;
    site.add_start_record_storage(&first).await;
    first.run_and_get_log(script_spec("true")).await;
    proxy.inject(Call::CreatePod, ALWAYS, Fault::Delay(released.clone()));
    let id = first.submit(start_recording_spec("echo once")).await;
    proxy.has_hit(1).await;

    site.server.signal(Signal::SIGSTOP);
    let (task, events) = (second.wait_for_state(&id, TaskState::Succeeded).await, second.events(&id).await);
    // So that no sweep comes before the kubelet.
    follower.signal(Signal::SIGSTOP);
    released.cancel();
    wait_until("its pod to arrive", async || proxy.created() == 2).await;
    let late = site.pods.list(&Default::default()).await.unwrap().items.remove(0).spec.unwrap();
    assert_eq!((late.scheduling_gates.unwrap().len(), late.node_name), (1, None));
    site.server.signal(Signal::SIGCONT);
    wait_until("the sweep", async || site.task_object_names().await.is_empty()).await;
    follower.signal(Signal::SIGCONT);

    assert_eq!(first.run_and_get_log(script_spec("echo later")).await, "later\n");
    assert_eq!(
        (site.recorded_starts(&id), first.get(&id).await, first.events(&id).await),
        (vec!["1/0".into()], task, events)
    );
}

#[tokio::test]
async fn a_write_in_a_term_that_is_over_is_refused() {
    let site = Site::new().await;
    let (database, mut terms) = (site.database(), Vec::new());
    for _ in 0..2 {
        let seat = LeaderElection::join(&database, false).await.unwrap();
        let system = Store::open_as_server(&seat, &database, RETRY_RULES).await.unwrap().system();
        seat.become_candidate();
        let term =
            with_timeout("a term", system.watch_membership().wait_for(|roll| roll.term.is_some())).await.unwrap().term;
        terms.push(system.fenced_by_term(term.unwrap()));
    }
    let id = task_id_of(&store_task(&site.store().await, "admin", script_spec("true")).await);
    let kill = || TaskChange::Kill { by: "admin".into() };
    assert_contains(terms[0].apply_change(id, kill()).await.unwrap_err().to_string(), "no longer leads");
    assert!(terms[0].confirm_term().await.is_err() && terms[1].confirm_term().await.is_ok());
    assert_eq!(terms[1].apply_change(id, kill()).await.unwrap().state(), TaskState::Killed);
}

#[tokio::test]
async fn while_the_database_is_down_calls_are_unavailable_and_tasks_run_on() {
    let (mut site, mut postgres) = (Site::new().await, Postgres::here().await);
    site.server.config["database_url"] = json!(postgres.url());
    let client = site.server.start().await;
    let id = client.submit(script_spec(&format!("echo before; {WAIT_FOR_GATE}; echo during"))).await;
    let (task, follow) =
        (client.wait_for_ready_attempt(&id, 1).await, site.server.yard_command(&["logs", "-f", &id]).spawn().unwrap());
    site.server.run_yard(&["exec", &id, "true"]).await.expect_success();
    wait_until("the stream", async || site.server.log().contains("StreamLogs")).await;

    postgres.crash().await;
    for (rpc, request) in [("SubmitJob", json!({"spec": script_spec("true")})), ("GetJob", json!({"id": id}))] {
        assert_contains(client.call_expecting_error(rpc, request).await, "Unavailable: the database is unavailable");
    }
    assert_contains(site.server.run_yard(&["doctor"]).await.stdout, "FAULT  database");
    site.open_gate(&task).await;

    postgres.start().await;
    assert_eq!(FinishedCommand::wait_for(follow).await.expect_success(), "before\nduring\n");
    let task = client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!((task.attempts.len(), client.list().await.len()), (1, 1));
}

#[tokio::test]
async fn a_database_that_does_not_exist_is_asked_for() {
    let site = Site::new().await;
    let (address, _) = site.database_url.rsplit_once('/').unwrap();
    let refusal = LeaderElection::join(&Database::Postgres(format!("{address}/absent")), false).await.err().unwrap();
    assert_contains(refusal.to_string(), "database \"absent\" does not exist; create it");
}

#[tokio::test]
async fn tables_are_analyzed_as_they_grow_without_waiting_for_autovacuum() {
    let site = Site::new().await;
    let (store, database) = (site.store().await, site.connection().await);
    for table in ["tasks", "events"] {
        database.execute_unprepared(&format!("ALTER TABLE {table} SET (autovacuum_enabled = off)")).await.unwrap();
    }
    join_all((0..1024).map(|_| store_task(&store, "ana", script_spec("x")))).await;
    let known = "SELECT FROM pg_class WHERE relname IN ('tasks', 'events') AND reltuples = 1024";
    wait_until("statistics", async || database.execute_unprepared(known).await.unwrap().rows_affected() == 2).await;
}

#[tokio::test]
async fn a_database_that_falls_silent_in_the_middle_of_a_write_is_given_up_and_reached_anew() {
    let (mut site, tripwire) = (Site::new().await, Arc::<Tripwire>::default());
    site.server.config["database_url"] = json!(tap(&site.database_url, tripwire.clone()).await);
    let (client, database) = (site.server.start().await, site.connection().await);
    let terms_led = || site.server.log().matches("this server leads").count();
    wait_until("the server to lead", async || terms_led() == 1).await;
    let lock = database.begin().await.unwrap();
    lock.execute_unprepared("SELECT * FROM installation FOR UPDATE").await.unwrap();
    let waiters = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    let fall_silent = async {
        wait_until("the write", async || database.execute_unprepared(waiters).await.unwrap().rows_affected() > 0).await;
        tripwire.silence.send_replace(());
        // The server's transaction now gets the lock, and nobody ends it.
        lock.commit().await.unwrap();
    };
    let (outcome, ()) = tokio::join!(client.try_call("SubmitJob", json!({"spec": script_spec("true")})), fall_silent);
    // It succeeds only if it was queued behind a write of the server's own.
    assert!(outcome.as_ref().err().is_none_or(|status| status.code() == tonic::Code::Unavailable), "{outcome:?}");
    // Until it has its seat again, calls may be told to come back.
    wait_until("it to lead again", async || terms_led() > 1).await;
    assert_eq!(site.server.run_yard(&["run", "--", "echo", "again"]).await.expect_success(), "again\n");
}

#[tokio::test]
async fn while_the_cluster_is_out_of_reach_submits_and_reads_work_and_nothing_is_lost() {
    let mut site = Site::new().await;
    site.server.config["telemetry"]["listen"] = json!(site.server.address_with_port(9090));
    let (proxy, client) = (site.add_proxy().await, site.server.start().await);
    let id = client.submit(script_spec(&format!("{WAIT_FOR_GATE}; echo during"))).await;
    let task = client.wait_for_ready_attempt(&id, 1).await;

    CALLS.into_iter().for_each(|call| proxy.inject(call, ALWAYS, Fault::refuse(503, "down")));
    CALLS.into_iter().for_each(|call| proxy.break_open(call));
    let waiting = client.submit(script_spec("true")).await;
    site.open_gate(&task).await;
    let staleness = async || site.server.metric("yard_watch_staleness_seconds").await.unwrap();
    wait_until("the watch to count as stale", async || staleness().await > 2.0).await;
    assert_contains(site.server.run_yard(&["doctor"]).await.stdout, "The Kubernetes API failed: down (503)");
    assert_eq!(client.get(&id).await.state(), TaskState::Running);

    proxy.heal();
    for id in [&id, &waiting] {
        assert_eq!(client.wait_for_state(id, TaskState::Succeeded).await.attempts.len(), 1);
    }
    assert_eq!(client.log(&id).await, "during\n");
    wait_until("the watch to count as current", async || staleness().await == 0.0).await;
}

#[tokio::test]
async fn the_doctor_sees_a_pod_that_the_store_believes_in_and_the_cluster_lacks() {
    let (site, client) = Site::started().await;
    let task = client.wait_for_ready_attempt(&client.submit(script_spec("sleep 300")).await, 1).await;
    // A frozen store takes no note of the loss.
    let lock = site.connection().await.begin().await.unwrap();
    lock.execute_unprepared("SELECT * FROM installation FOR UPDATE").await.unwrap();
    site.destroy(&task).await;
    let said = site.server.run_yard(&["doctor"]).await.stdout;
    assert_contains(said, &format!("but do not exist: {}.", pod_name(&task)));
}

struct Leads(bool);

#[async_trait::async_trait]
impl LeadershipCheck for Leads {
    async fn confirm_still_leader(&self) -> Result<(), LaunchError> {
        if self.0 { Ok(()) } else { Err(LaunchError::Transient("deposed".into())) }
    }
}

#[tokio::test]
async fn a_pod_keeps_its_gate_until_a_server_that_leads_lifts_it() {
    let site = Site::new().await;
    let store = site.store().await;
    let (task, launcher) = (store_task(&store, "admin", script_spec("true")).await, site.launcher(&store).await);
    let replica = half_launch(&store, &*launcher, &task, 1, 0).await.remove(0);
    let intent = store.system().admitted_attempt(replica.attempt).await.unwrap().unwrap();
    for (leads, gates) in [(false, 1), (true, 0)] {
        let given = StartParameters { leadership_check: Some(Arc::new(Leads(leads))), ..StartParameters::default() };
        let started = launcher.start_replica(&replica, &intent.replicas[0].definition, &given).await;
        let pod = site.pods.get(&replica.object_name()).await.unwrap().spec.unwrap();
        assert_eq!((started.is_ok(), pod.scheduling_gates.unwrap_or_default().len()), (leads, gates));
    }
}
