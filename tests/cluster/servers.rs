//! These tests run several servers on one PostgreSQL, and single servers whose database or cluster is out of reach.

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
    crash_injector::CrashInjector,
    postgres::{Postgres, start_database_proxy},
    proxy::{ALL_API_CALLS, ALWAYS, ApiCall, Fault},
    site::{Site, pod_name, start_recording_spec},
    support::*,
};

/// Returns whether the server's metrics say that it is the leader.
pub async fn is_leader(server: &Server) -> bool {
    server.metric("yard_leader").await == Some(1.0)
}

/// Starts the site's server as the leader, and then a follower that `configure_follower` has adjusted. Returns the
/// leader's client, the follower, and the follower's client.
async fn start_leader_and_follower(
    site: &mut Site,
    configure_follower: impl FnOnce(&mut Server),
) -> (Client, Server, Client) {
    site.server.config["telemetry"]["listen"] = json!(site.server.address_with_port(9090));
    let leader_client = site.server.start().await;
    wait_until("a leader", async || is_leader(&site.server).await).await;

    let mut follower = site.server.new_peer_server().with_metrics_port();
    configure_follower(&mut follower);
    let follower_client = follower.start().await;
    (leader_client, follower, follower_client)
}

#[tokio::test]
async fn servers_that_start_together_on_an_empty_database_migrate_it_once_and_one_leads() {
    let site = Site::new().await;
    site.server.set_token(&marshalyard::auth::new_token().unwrap());
    let mut servers = [(); 3].map(|()| site.server.new_peer_server().with_metrics_port());
    let clients = join_all(servers.iter_mut().map(Server::start)).await;

    assert_eq!(clients[2].run_and_get_log(script_spec("echo once")).await, "once\n");
    assert_eq!(join_all(servers.iter().map(is_leader)).await.iter().filter(|is_leader| **is_leader).count(), 1);
    assert_contains(servers[1].run_yard(&["doctor"]).await.expect_success(), "Servers: 3.");

    let mut local = site.server.serve_command("127.0.0.1:0");
    let refusal = FinishedCommand::run(local.args(["--launcher", "local"])).await.expect_failure();
    assert_contains(refusal, "only if all have --launcher kubernetes");
}

#[tokio::test]
async fn a_follower_serves_calls_streams_sessions_and_endpoints_and_is_woken_by_the_leaders_commits() {
    let mut site = Site::new().await;
    // A heartbeat also wakes a stream. With one heartbeat an hour, only a PostgreSQL notification can wake the
    // follower's streams.
    site.server.config["grpc"]["heartbeat"] = json!("1h");
    let (leader_client, follower, follower_client) = start_leader_and_follower(&mut site, |_| ()).await;
    let ana = follower_client.with_token(leader_client.add_member("ana", "USER", "default").await.token());

    let serve = format!(
        "mkdir /tmp/w; echo page >/tmp/w/index.html; httpd -h /tmp/w -p 8000; echo up; {WAIT_FOR_GATE}; echo done"
    );
    let id = ana.submit(json!({"script": serve, "ports": [{"name": "web", "port": 8000}]})).await;
    let log_follower = follower.yard_command(&["logs", "-f", &id]).spawn().unwrap();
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
    let dependent = ana.submit(json!({"script": "true", "after": [id]})).await;
    assert_contains(follower.run_yard(&["explain", &dependent]).await.expect_success(), &id[..8]);

    let stream = ana.tasks().watch_events(WatchEventsRequest::default()).await;
    site.open_gate(&task).await;
    assert_eq!(FinishedCommand::wait_for(log_follower).await.expect_success(), "up\ndone\n");
    ana.wait_for_state(&dependent, TaskState::Succeeded).await;

    // Disabling ana on the leader ends her stream on the follower.
    leader_client.call("UpdateUser", json!({"user": {"name": "ana", "disabled": true}})).await;
    assert_eq!(collect_stream(stream).await.unwrap_err().code(), tonic::Code::Unauthenticated);
    assert!(!is_leader(&follower).await);
}

#[tokio::test]
async fn a_server_that_gets_no_notifications_sees_each_edit_at_once_and_catches_up_with_tasks() {
    let mut site = Site::new().await;
    let url_without_notifications = start_database_proxy(&site.database_url, Default::default()).await;
    let (leader_client, follower, follower_client) = start_leader_and_follower(&mut site, |follower| {
        follower.config["database_url"] = json!(url_without_notifications);
        follower.config["grpc"]["heartbeat"] = json!("300ms");
    })
    .await;

    let ana = follower_client.with_token(leader_client.add_member("ana", "USER", "default").await.token());
    ana.call("WhoAmI", json!({})).await;

    // Each call sees the edit that the other server acknowledged just before it.
    for name in ["first", "second", "third"] {
        leader_client.add_storage("default", name, "/tmp").await;
        assert_contains(
            follower_client.call("ListStorages", json!({"virtualCluster": "default"})).await.to_string(),
            name,
        );
    }

    // A browser's session that one server has started works on the other server.
    let link = browser_sessions::create_link(&leader_client).await;
    let set_cookie = browser_sessions::redeem_link(&follower, &link, "http://yard.example").await.unwrap();
    let authorization = format!("Session {}", browser_sessions::PAGE_KEY);
    let headers = [("cookie", set_cookie.split(';').next().unwrap()), ("authorization", &authorization)];
    assert_eq!(browser_sessions::user_with_headers(&site.server, &headers).await.unwrap(), "admin");

    let run = follower.run_yard(&["run", "--", "sh", "-c", "echo a; sleep 1; echo b"]).await;
    assert_eq!(run.expect_success(), "a\nb\n");
}

#[tokio::test]
async fn a_leader_that_wakes_from_a_freeze_starts_no_pod_and_commits_nothing() {
    let mut site = Site::new().await;
    site.server.config["kubernetes"]["request_timeout"] = json!("10m");
    let proxy = site.add_proxy().await;
    let released = CancellationToken::new();
    // Clearing its environment makes the follower reach the cluster without the proxy.
    let (leader_client, follower, follower_client) =
        start_leader_and_follower(&mut site, |follower| follower.env.clear()).await;
    site.add_start_record_storage(&leader_client).await;
    leader_client.run_and_get_log(script_spec("true")).await;

    proxy.inject(ApiCall::CreatePod, ALWAYS, Fault::Delay(released.clone()));
    let id = leader_client.submit(start_recording_spec("echo once")).await;
    proxy.wait_for_fault_hits(1).await;

    // The leader freezes while its call to create the pod is held up. The follower takes over and runs the job.
    site.server.signal(Signal::SIGSTOP);
    let task = follower_client.wait_for_state(&id, TaskState::Succeeded).await;
    let events = follower_client.events(&id).await;

    // The new leader is frozen too, so that it cannot garbage-collect the late pod before the pod could start.
    follower.signal(Signal::SIGSTOP);
    released.cancel();
    wait_until("the old leader's pod to arrive", async || proxy.pods_created() == 2).await;
    let late_pod = site.pods.list(&Default::default()).await.unwrap().items.remove(0).spec.unwrap();
    assert_eq!((late_pod.scheduling_gates.unwrap().len(), late_pod.node_name), (1, None));

    site.server.signal(Signal::SIGCONT);
    wait_until("garbage collection", async || site.task_object_names().await.is_empty()).await;
    follower.signal(Signal::SIGCONT);

    assert_eq!(leader_client.run_and_get_log(script_spec("echo later")).await, "later\n");
    assert_eq!(
        (site.recorded_starts(&id), leader_client.get(&id).await, leader_client.events(&id).await),
        (vec!["1/0".into()], task, events)
    );
}

/// A term is one server's unbroken period as the leader. A store that is fenced by a term refuses writes once a later
/// term has begun.
#[tokio::test]
async fn a_write_in_a_term_that_is_over_is_refused() {
    let site = Site::new_without_pods().await;
    let database = site.database();
    let mut fenced_stores = Vec::new();
    for _ in 0..2 {
        let election = LeaderElection::join(&database, false).await.unwrap();
        let system = Store::open_as_server(&election, &database, RETRY_RULES).await.unwrap().system();
        election.become_candidate();
        let term = with_timeout("a term", system.watch_membership().wait_for(|membership| membership.term.is_some()))
            .await
            .unwrap()
            .term;
        fenced_stores.push(system.fenced_by_term(term.unwrap()));
    }
    let id = task_id_of(&store_task(&site.store().await, "admin", script_spec("true")).await);
    let kill = || TaskChange::Kill { by: "admin".into() };

    assert_contains(fenced_stores[0].apply_change(id, kill()).await.unwrap_err().to_string(), "no longer leads");
    assert!(fenced_stores[0].confirm_term().await.is_err() && fenced_stores[1].confirm_term().await.is_ok());
    assert_eq!(fenced_stores[1].apply_change(id, kill()).await.unwrap().state(), TaskState::Killed);
}

#[tokio::test]
async fn while_the_database_is_down_calls_are_unavailable_and_tasks_run_on() {
    let mut site = Site::new().await;
    let mut postgres = Postgres::start_on_loopback().await;
    site.server.config["database_url"] = json!(postgres.url());
    let client = site.server.start().await;
    let id = client.submit(script_spec(&format!("echo before; {WAIT_FOR_GATE}; echo during"))).await;
    let task = client.wait_for_ready_attempt(&id, 1).await;
    let log_follower = site.server.yard_command(&["logs", "-f", &id]).spawn().unwrap();
    site.server.run_yard(&["exec", &id, "true"]).await.expect_success();
    wait_until("the stream", async || site.server.log().contains("StreamLogs")).await;

    postgres.crash().await;
    for (rpc, request) in [("SubmitJob", json!({"spec": script_spec("true")})), ("GetJob", json!({"id": id}))] {
        assert_contains(client.call_expecting_error(rpc, request).await, "Unavailable: the database is unavailable");
    }
    assert_contains(site.server.run_yard(&["doctor"]).await.stdout, "FAULT  database");
    let load_balancer = HttpTestClient::anonymous(&site.server, "http://yard");
    let status_of = async |path| load_balancer.request(http::Method::GET, path, "").await.status;
    assert_eq!([status_of("/healthz").await, status_of("/readyz").await], [200, 503]);
    site.open_gate(&task).await;

    postgres.start().await;
    assert_eq!(FinishedCommand::wait_for(log_follower).await.expect_success(), "before\nduring\n");
    let task = client.wait_for_state(&id, TaskState::Succeeded).await;
    assert_eq!((task.attempts.len(), client.list().await.len()), (1, 1));
    wait_until("the server to be ready", async || status_of("/readyz").await == 200).await;
}

#[tokio::test]
async fn a_missing_database_is_reported_with_advice_to_create_it() {
    let site = Site::new_without_pods().await;
    let (address, _) = site.database_url.rsplit_once('/').unwrap();
    let refusal = LeaderElection::join(&Database::Postgres(format!("{address}/absent")), false).await.err().unwrap();
    assert_contains(refusal.to_string(), "database \"absent\" does not exist; create it");
}

#[tokio::test]
async fn tables_are_analyzed_as_they_grow_without_waiting_for_autovacuum() {
    let site = Site::new_without_pods().await;
    let store = site.store().await;
    let database = site.connection().await;
    for table in ["tasks", "events"] {
        database.execute_unprepared(&format!("ALTER TABLE {table} SET (autovacuum_enabled = off)")).await.unwrap();
    }

    join_all((0..1024).map(|_| store_task(&store, "ana", script_spec("x")))).await;

    let analyzed_tables = "SELECT FROM pg_class WHERE relname IN ('tasks', 'events') AND reltuples = 1024";
    wait_until("statistics", async || database.execute_unprepared(analyzed_tables).await.unwrap().rows_affected() == 2)
        .await;
}

#[tokio::test]
async fn a_database_that_falls_silent_in_the_middle_of_a_write_is_given_up_and_reached_anew() {
    let mut site = Site::new().await;
    let crash_injector = Arc::<CrashInjector>::default();
    site.server.config["database_url"] = json!(start_database_proxy(&site.database_url, crash_injector.clone()).await);
    let client = site.server.start().await;
    let database = site.connection().await;
    let terms_led = || site.server.log().matches("this server leads").count();
    wait_until("the server to lead", async || terms_led() == 1).await;

    // Holding this lock stops the server's next write halfway.
    let lock = database.begin().await.unwrap();
    lock.execute_unprepared("SELECT * FROM installation FOR UPDATE").await.unwrap();
    let waiters = "SELECT FROM pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'";
    let fall_silent = async {
        wait_until("the write", async || database.execute_unprepared(waiters).await.unwrap().rows_affected() > 0).await;
        crash_injector.silence.send_replace(());
        // The server's transaction now gets the lock. Its connection is silent, so the transaction stays open.
        lock.commit().await.unwrap();
    };
    let (outcome, ()) = tokio::join!(client.try_call("SubmitJob", json!({"spec": script_spec("true")})), fall_silent);
    // The call normally fails as unavailable. It succeeds only if the stalled write was a background write of the
    // server, and the call was queued behind that write.
    assert!(outcome.as_ref().err().is_none_or(|status| status.code() == tonic::Code::Unavailable), "{outcome:?}");

    // Until the server has rejoined the leader election, it may tell callers to try again.
    wait_until("the server to lead again", async || terms_led() > 1).await;
    assert_eq!(site.server.run_yard(&["run", "--", "echo", "again"]).await.expect_success(), "again\n");
}

#[tokio::test]
async fn while_the_cluster_is_out_of_reach_submits_and_reads_work_and_nothing_is_lost() {
    let mut site = Site::new().await;
    site.server.config["telemetry"]["listen"] = json!(site.server.address_with_port(9090));
    let proxy = site.add_proxy().await;
    let client = site.server.start().await;
    let id = client.submit(script_spec(&format!("{WAIT_FOR_GATE}; echo during"))).await;
    let task = client.wait_for_ready_attempt(&id, 1).await;

    for call in ALL_API_CALLS {
        proxy.inject(call, ALWAYS, Fault::refuse(503, "down"));
    }
    for call in ALL_API_CALLS {
        proxy.break_responses(call);
    }
    let waiting = client.submit(script_spec("true")).await;
    site.open_gate(&task).await;
    let staleness = async || site.server.metric("yard_watch_staleness_seconds").await.unwrap();
    wait_until("the watch to count as stale", async || staleness().await > 2.0).await;
    assert_contains(site.server.run_yard(&["doctor"]).await.stdout, "The Kubernetes API failed: down (503)");
    assert_eq!(client.get(&id).await.state(), TaskState::Running);

    proxy.clear_faults();
    for id in [&id, &waiting] {
        assert_eq!(client.wait_for_state(id, TaskState::Succeeded).await.attempts.len(), 1);
    }
    assert_eq!(client.log(&id).await, "during\n");
    wait_until("the watch to count as current", async || staleness().await == 0.0).await;
}

#[tokio::test]
async fn the_doctor_reports_a_pod_that_the_store_records_and_the_cluster_lacks() {
    let (site, client) = Site::started().await;
    let task = client.wait_for_ready_attempt(&client.submit(script_spec("sleep 300")).await, 1).await;

    // While this lock blocks all writes, the server cannot record that the pod is lost.
    let lock = site.connection().await.begin().await.unwrap();
    lock.execute_unprepared("SELECT * FROM installation FOR UPDATE").await.unwrap();
    site.destroy(&task).await;

    let report = site.server.run_yard(&["doctor"]).await.stdout;
    assert_contains(report, &format!("but do not exist: {}.", pod_name(&task)));
}

/// A leadership check that always gives the same answer.
struct FixedLeadership(bool);

#[async_trait::async_trait]
impl LeadershipCheck for FixedLeadership {
    async fn confirm_still_leader(&self) -> Result<(), LaunchError> {
        if self.0 { Ok(()) } else { Err(LaunchError::Transient("deposed".into())) }
    }
}

#[tokio::test]
async fn a_pod_keeps_its_scheduling_gate_until_a_leader_removes_it() {
    let site = Site::new().await;
    let store = site.store().await;
    let task = store_task(&store, "admin", script_spec("true")).await;
    let launcher = site.launcher(&store).await;
    let replica = half_launch(&store, &*launcher, &task, 1, 0).await.remove(0);
    let intent = store.system().admitted_attempt(replica.attempt).await.unwrap().unwrap();

    for (is_leader, gates) in [(false, 1), (true, 0)] {
        let parameters = StartParameters {
            leadership_check: Some(Arc::new(FixedLeadership(is_leader))),
            ..StartParameters::default()
        };
        let started = launcher.start_replica(&replica, &intent.replicas[0].definition, &parameters).await;
        let pod = site.pods.get(&replica.object_name()).await.unwrap().spec.unwrap();
        assert_eq!((started.is_ok(), pod.scheduling_gates.unwrap_or_default().len()), (is_leader, gates));
    }
}
